"""The decisions of an install: what a folder is, what it lacks, and what may be removed.

`envfix install` imports this module and the recipes carry it, so that all build the same venv.
It uses only the standard library of Python 3.8.
"""

from __future__ import annotations

import ast
import base64
import contextlib
import csv
import hashlib
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any, Iterable

# Measured on torch's wheels with their NVIDIA libraries, which unpack to 1.7 to 2 times their size.
_UNPACKED_RATIO = 2
# For indexes that give no sizes: about the largest download seen of each kind.
_GUESSED_BYTES = (("torch$", 10**9), ("nvidia-|triton$", 3 * 10**8), ("", 10**7))
_PENDING, _RECORD, _OWNED = "pending.json", "installed.json", "owned"
# How pip and uv start a script: directly, or through sh if the path is long or has spaces.
_SCRIPT_HEADER = re.compile(
    r"""#!(/\S*/bin/python[\w.]*)|"""
    r"""#!/bin/sh\n'{3}exec' ('/.*'|"/[^"]*"|/[^\s'"\\]*) "\$0" "\$@"\n' '{3}"""
)
_PRELOADER = "envfix_cuda_libraries"
_PRELOADER_CODE = """
# Written by envfix. These packages do not look for CUDA's libraries in NVIDIA's wheels, so the
# libraries are opened just before one of them is imported. Until then, this costs nothing.
import sys


class Preloader:
    def find_spec(self, name, path=None, target=None):
        if name in MODULES and not MODULES[name].get("opened"):
            import ctypes, glob, os

            MODULES[name]["opened"] = True
            files = {}
            for pattern in MODULES[name]["libraries"]:
                for folder in filter(os.path.isdir, sys.path):
                    for file in sorted(glob.glob(os.path.join(glob.escape(folder), pattern))):
                        files.setdefault(os.path.basename(file), file)
            for _ in range(2):  # a library may need one that comes later
                for library, file in list(files.items()):
                    try:
                        ctypes.CDLL(file)
                        del files[library]
                    except OSError:
                        pass  # the package reports what it lacks

    def invalidate_caches(self):
        pass


sys.meta_path.insert(0, Preloader())
"""


class StepError(Exception):
    def __init__(self, exit_code: int, message: str, hint: str) -> None:
        super().__init__(message)
        self.exit_code, self.message, self.hint = exit_code, message, hint


class Venv:
    def __init__(self, root: Path, python: str, packages: list[dict[str, Any]]) -> None:
        """`python` and `packages` are those of `plan.json`."""
        self.root, self.version = root, python
        self.packages = {package["name"]: package for package in packages}
        self.state = root / ".envfix"
        self._saved = self.state / "activation"
        if os.name == "nt":
            self.python = root / "Scripts" / "python.exe"
            self.site = root / "Lib" / "site-packages"
        else:
            self.python = root / "bin" / "python"
            self.site = root / "lib" / f"python{python}" / "site-packages"

    @property
    def owned(self) -> bool:
        """envfix or `setup.sh` made this venv."""
        return (self.state / _OWNED).exists()

    def must_create(self) -> bool:
        """Whether the venv has yet to be made, or mended. Refuses a folder that is in the way."""
        elsewhere = "name another folder for the environment"
        config = self.root / "pyvenv.cfg"
        if not config.is_file():
            empty = self.root.is_dir() and set(os.listdir(self.root)) <= {".envfix", ".envfix-lock"}
            if self.owned or empty or not os.path.lexists(self.root):
                return True
            raise StepError(2, f"`{self.root}` exists and is not a venv", elsewhere)
        found = re.search(
            r"^version\w*\s*=\s*(\d+\.\d+)", config.read_text("utf-8", "replace"), re.M
        )
        if found and found[1] != self.version.rstrip("t"):
            raise StepError(
                2,
                f"`{self.root}` is a venv of Python {found[1]}, and the plan is for {self.version}",
                f"{elsewhere}, or resolve again with `--python {found[1]}`",
            )
        if self.owned:
            return not (self.python.exists() and (self.state / _RECORD).exists())
        if not self.python.exists():
            raise StepError(2, f"the interpreter of the venv `{self.root}` is gone", elsewhere)
        return False

    def make_folder(self) -> None:
        """As root, make it for the owner of the project that it is in."""
        for folder in reversed((self.root, *self.root.parents)):
            if not folder.exists():
                folder.mkdir(exist_ok=True)
                _give(folder, folder.parent.stat())

    def claim(self) -> None:
        """Mark the folder before making the venv, so that an interrupted run is recognised."""
        self.make_folder()
        self.state.mkdir(exist_ok=True)
        (self.state / _OWNED).touch()
        # Making a venv again overwrites its activation, which may hold the user's settings.
        if (self.state / _RECORD).exists() and not self._saved.exists():
            self._saved.mkdir()
            for script in self.python.parent.glob("activate*"):
                script.replace(self._saved / script.name)
        for link in self.python.parent.glob("python*"):
            if link.is_symlink():
                link.unlink()

    def must_mend(self) -> bool:
        return self._saved.exists() or bool(relocated_files(self.root))

    def mend(self) -> None:
        """Put back the activation that `claim` saved, and adapt a venv that was moved or copied."""
        if self._saved.exists():
            for script in self._saved.iterdir():
                script.replace(self.python.parent / script.name)
            self._saved.rmdir()
        files = relocated_files(self.root)
        editable = [name for name, package in self.packages.items() if package.get("editable")]
        if files and editable:  # they still lead to the project's old place
            self.begin(editable)
        for path, data in files.items():
            _write_whole(path, data)

    def hand_over(self, since: float) -> None:
        """In another user's venv, give them the files that this run made."""
        if not (self.root.exists() and is_foreign(self.root)):
            return
        owner = self.root.stat()
        for parent, folders, files in os.walk(self.root):
            for path in (Path(parent, name) for name in (*folders, *files)):
                status = path.lstat()
                # A hard link may be the same file as one in this user's cache.
                alone = status.st_nlink == 1 or path.name in folders
                if alone and status.st_uid == os.geteuid() and status.st_ctime >= since:
                    _give(path, owner)

    def installed(self) -> dict[str, Path]:
        """The `.dist-info` folder of each installed package."""
        return {_name(info): info for info in sorted(self.site.glob("*.dist-info"))}

    def to_install(self) -> list[str]:
        """The plan's packages that are absent, another build, damaged, or were interrupted.

        Those with a build recipe are left to the builder, which knows more about them.
        """
        installed, record, pending = self.installed(), self._read(_RECORD), self._read(_PENDING)

        def sound(name: str, package: dict[str, Any]) -> bool:
            info = installed.get(name)
            if not info or name in pending or _damaged(info):
                return False
            # An installer takes `2.8.0+cpu` for `==2.8.0`, so compare here, and to the letter.
            if package.get("version") and not same_version(_version(info), package["version"]):
                return False
            return _origin(record.get(name, {})) == _origin(package)

        return [n for n, p in self.packages.items() if not p.get("build") and not sound(n, p)]

    def to_remove(self) -> list[str]:
        """What an earlier plan put into a venv of ours and this one does not have."""
        earlier = {*self._read(_RECORD), *self._read(_PENDING)} if self.owned else set()
        return sorted((earlier - set(self.packages)) & set(self.installed()))

    def check_space(self, names: list[str], cache: Path) -> None:
        """Installers unpack into `cache`, then link from there if it is on the same disk."""
        needed = _UNPACKED_RATIO * sum(_download_size(self.packages[name]) for name in names)
        for folder, advice in (
            (self.root, "put the environment on a larger disk"),
            (cache, "point `UV_CACHE_DIR` and `TMPDIR` at a larger disk"),
        ):
            existing = next(path for path in (folder, *folder.parents) if path.exists())
            free = shutil.disk_usage(existing).free
            if free < needed:
                raise StepError(
                    3,
                    f"the install needs about {needed / 1e9:.1f} GB in `{folder}`, "
                    f"which has {free / 1e9:.1f} GB free",
                    f"free some space, or {advice}; if the wheels are cached already, "
                    "set `ENVFIX_NO_SPACE_CHECK=1`",
                )

    def begin(self, names: list[str]) -> list[str]:
        """Note what is about to be installed. Returns those that replace an installed copy."""
        self._write(_RECORD, self._read(_RECORD))
        pending = self._read(_PENDING)
        for name, info in self.installed().items():
            whole = (info / "RECORD").exists() and (info / "METADATA").exists()
            if name in pending and not whole:
                shutil.rmtree(info)  # no installer can remove it
        self._write(_PENDING, {**pending, **dict.fromkeys(names, True)})
        installed = self.installed()
        return [name for name in names if name in installed]

    def end(self) -> None:
        """Record that the plan's packages are in place."""
        stale: dict[str, Any] = {name: {} for name in self.to_remove()}
        self._write(_RECORD, {**stale, **self.packages})
        (self.state / _PENDING).unlink(missing_ok=True)
        link_nvrtc(self.site)
        write_preloads(self.site, self.packages.values())

    def recorded(self) -> dict[str, Any]:
        """The packages of the plan that was last installed here."""
        return self._read(_RECORD)

    def pip_wheel(self) -> Path | None:
        """Python's own copy of pip, if this venv of ours has no sound one.

        Without one, `pip install` in the activated venv would change another environment.
        """
        if not self.owned or "pip" in self.packages:
            return None
        prefix = self.python.resolve().parent.parent
        folders = (f"lib/python{self.version}/ensurepip/_bundled", "share/python-wheels")
        wheel = next((wheel for f in folders for wheel in (prefix / f).glob("pip-*.whl")), None)
        info = self.installed().get("pip")
        if not wheel or not info or _damaged(info, sizes=True):
            return wheel
        # Installed by its path, it makes `uv pip freeze` print a line that works nowhere else.
        origin = info / "direct_url.json"
        return wheel if origin.exists() and wheel.parent.name in origin.read_text() else None

    def remove_pip(self) -> None:
        """No installer can remove one that is half there."""
        for folder in (self.site / "pip", *self.site.glob("pip-*.dist-info")):
            shutil.rmtree(folder, ignore_errors=True)

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.state / name).read_bytes())["packages"])
        except (OSError, ValueError, KeyError, TypeError):
            return {}

    def _write(self, name: str, packages: dict[str, Any]) -> None:
        self.state.mkdir(exist_ok=True)
        _write_whole(self.state / name, json.dumps({"format": 1, "packages": packages}).encode())


def _write_whole(path: Path, data: bytes) -> None:
    """An interruption leaves the old file as it was. The new one has its mode."""
    draft = path.with_name(".envfix-partial")
    draft.write_bytes(data)
    if path.exists():
        shutil.copymode(path, draft)
    draft.replace(path)


def is_foreign(folder: Path) -> bool:
    """Whether it, or the folder that it will be made in, belongs to another user."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    return os.name != "nt" and existing.stat().st_uid not in (os.geteuid(), 0)


def _give(path: Path, owner: os.stat_result) -> None:
    if os.name != "nt" and owner.st_uid:
        with contextlib.suppress(OSError):  # only root may
            os.lchown(path, owner.st_uid, owner.st_gid)


def former_place(root: Path) -> str | None:
    """Where a venv's activation believes that it is, if that is somewhere else."""
    named = re.findall(
        r"^\s*(?:export )?VIRTUAL_ENV=(['\"]?/.*)", _script(root / "bin/activate"), re.M
    )
    try:
        place = shlex.split(named[0])[0]
    except (IndexError, ValueError):
        return None
    return None if "$" in named[0].split("'")[0] or _is_same(place, root) else place


def relocated_files(root: Path) -> dict[Path, bytes]:
    """The files that name a venv's former place, as they should be. All other lines are kept."""
    former, quoted = former_place(root), _quote(str(root))
    changed = {}
    # The activation comes last, since it is what shows that the venv was moved.
    for path in sorted(root.glob("bin/*"), key=lambda path: path.name == "activate"):
        text = new = _script(path)
        if former and path.stem == "activate" and path.suffix not in (".bat", ".ps1"):
            forms = "|".join(map(re.escape, (_quote(former), f'"{former}"', former)))
            new = re.sub(rf"(?<![^\s=(])(?:{forms})(?![^\s;)])", quoted.replace("\\", r"\\"), text)
        elif header := _SCRIPT_HEADER.match(text):
            python = Path(header[1] or shlex.split(header[2])[0])
            home = str(python.parent.parent)
            if home == former or (not python.parent.exists() and python.name.startswith("python")):
                new = _header(root / "bin" / python.name) + text[header.end() :]
        if new != text:
            changed[path] = os.fsencode(new)
    return {**_records_with(root, changed), **changed} if changed else {}


def _records_with(root: Path, scripts: dict[Path, bytes]) -> dict[Path, bytes]:
    """The RECORDs that list these scripts, with their new hashes and sizes."""
    records = {}
    for record in root.glob("lib/*/site-packages/*.dist-info/RECORD"):
        old = new = record.read_bytes()
        for path, data in scripts.items():
            start = os.fsencode(f"../../../bin/{path.name},")
            if start in new:
                digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=")
                row = b"%ssha256=%s,%d" % (start, digest, len(data))
                new = re.sub(re.escape(start) + rb"[^\r\n]*", row, new)
        if new != old:
            records[record] = new
    return records


def _script(path: Path) -> str:
    """Empty for a link, a large file or one that cannot be read."""
    with contextlib.suppress(OSError):
        if path.is_file() and not path.is_symlink() and path.stat().st_size < 2**20:
            return os.fsdecode(path.read_bytes())
    return ""


def _header(python: Path) -> str:
    if re.fullmatch(r"[\w./+-]{1,125}", str(python)):  # the kernel's limit is 127 bytes
        return f"#!{python}"
    return f"#!/bin/sh\n'''exec' {_quote(str(python))} \"$0\" \"$@\"\n' '''"


def _quote(text: str) -> str:
    """Always in quotes, which sh, csh, fish and nushell all read alike."""
    return "'" + text.replace("'", "'\"'\"'") + "'"


def _is_same(place: str, root: Path) -> bool:
    return os.path.exists(place) and root.samefile(place)


def link_project(site: Path, folder: Path, import_paths: Iterable[str]) -> None:
    """Put a project's folders on `sys.path`. They are relative to the plan's `folder`."""
    file = site / "envfix-project.pth"
    text = "".join(f"{(folder / path).resolve()}\n" for path in import_paths)
    if not text:
        file.unlink(missing_ok=True)
    elif not file.is_file() or file.read_bytes() != os.fsencode(text):
        file.write_bytes(os.fsencode(text))


def preload_files(modules: dict[str, Any]) -> dict[str, str]:
    """By name, the files that make Python open CUDA libraries before it imports these modules."""
    table = f"FORMAT = 1\nMODULES = {dict(sorted(modules.items()))!a}\n"
    return {
        f"{_PRELOADER}.py": table + _PRELOADER_CODE,
        f"{_PRELOADER}.pth": f"import {_PRELOADER}\n",
    }


def read_preloads(site: Path) -> dict[str, Any]:
    try:
        text = (site / f"{_PRELOADER}.py").read_text(encoding="utf-8")
        return dict(ast.literal_eval(text.partition("\nMODULES = ")[2].partition("\n")[0]))
    except (OSError, ValueError, SyntaxError, TypeError):
        return {}


def write_preloads(site: Path, packages: Iterable[dict[str, Any]]) -> None:
    """What `envfix fix` has added for other modules stays."""
    before = read_preloads(site)
    modules = dict(before)
    for row in (package["preloads"] for package in packages if package.get("preloads")):
        modules[row["module"]] = {"libraries": list(row["libraries"]), "on_cpu": row["on_cpu"]}
    if modules != before:
        for name, text in preload_files(modules).items():
            _write_whole(site / name, text.encode())


def link_nvrtc(site: Path) -> None:
    """cuDNN 9 looks for NVRTC in `nvidia/nvrtc`, and its wheel installs to `nvidia/cuda_nvrtc`."""
    link = site / "nvidia" / "nvrtc"
    if link.with_name("cuda_nvrtc").is_dir() and not os.path.lexists(link) and os.name != "nt":
        link.symlink_to("cuda_nvrtc")


def _version(info: Path) -> str:
    return info.stem.rpartition("-")[2]


def _name(info: Path) -> str:
    return re.sub(r"[-_.]+", "-", info.stem.rpartition("-")[0]).lower()


def same_version(one: str, other: str) -> bool:
    def parts(version: str) -> list[str]:
        padded = re.sub(r"^([\d.]*?\d)(\.0+)+(?![\d.])", r"\1", version.lower())
        return [part.lstrip("0") for part in re.findall(r"\d+|[a-z]+", padded)]

    return parts(one) == parts(other)


def _origin(package: dict[str, Any]) -> list[Any]:
    return [package.get(key) for key in ("url", "path", "editable")]


def _damaged(info: Path, sizes: bool = False) -> bool:
    """A file is gone or, with `sizes`, was cut short, as by a full disk."""
    try:
        with (info / "RECORD").open(encoding="utf-8", newline="") as record:
            rows = [row for row in csv.reader(record) if row and not row[0].endswith(".pyc")]
        site = str(info.parent)
        found = [(os.lstat(os.path.join(site, row[0])).st_size, row) for row in rows]
        if not sizes:
            return False
        finished = any(row[0].endswith("/INSTALLER") for row in rows)
        return not finished or any(size < int(row[2] or 0) for size, row in found)
    except (OSError, ValueError, IndexError, csv.Error):
        return True


def _download_size(package: dict[str, Any]) -> int:
    guess = next(size for pattern, size in _GUESSED_BYTES if re.match(pattern, package["name"]))
    return int(package.get("size") or guess)


def _main(step: str, root: str, plan_file: str, *arguments: str) -> list[Any]:
    plan = json.loads(Path(plan_file).read_bytes())
    venv = Venv(Path(root), plan["python"], plan["packages"])
    if step == "state":
        if venv.must_create():
            return ["absent"]
        stale = venv.to_install() or venv.to_remove() or venv.must_mend() or venv.pip_wheel()
        return ["stale" if stale else "ready"]
    if step == "foreign":
        return ["yes"] * is_foreign(venv.root)
    if step == "check-space":
        venv.check_space(venv.to_install(), Path(arguments[0]))
    elif step == "hand-over":  # `setup.sh` wrote this file when it started
        venv.hand_over(os.stat(__file__).st_mtime - 1)
    elif step == "link-project":
        folder, paths = Path(plan_file).parent, plan["project"]["import_paths"]
        if arguments:  # an image has the project in a folder of its own
            folder = Path(arguments[0])
            paths = [path[len(plan["project"]["path"]) :].lstrip("/") for path in paths]
        link_project(venv.site, folder, paths)
    elif step == "begin":
        return venv.begin(venv.to_install())
    else:
        result = getattr(venv, step.replace("-", "_"))()
        return result if isinstance(result, list) else [result] if result else []
    return []


if __name__ == "__main__":
    try:
        sys.stdout.writelines(f"{line}\n" for line in _main(*sys.argv[1:]))
    except StepError as error:
        sys.stderr.write(f"error: {error.message}\n\nhint: {error.hint}\n")
        sys.exit(error.exit_code)
    except OSError as error:
        sys.stderr.write(f"error: {error}\n")
        sys.exit(3)
