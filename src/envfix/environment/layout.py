"""Where an environment keeps its packages, worked out from its files as `site` would."""

import ast
import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from envfix.environment.locate import behind_launcher, interpreter_of
from envfix.errors import InputError
from envfix.system.text import read_text

_VERSIONED = re.compile(r"python(3\.\d+t?)m?")


@dataclass(frozen=True)
class Layout:
    prefix: Path
    kind: Literal["venv", "conda", "system"]
    interpreter: Path
    """It may be gone, as when a venv has outlived the Python that it was made from."""
    python: str
    """`3.11`, or `3.13t`."""
    base: Path
    """The prefix of the Python that a venv was made from; otherwise `prefix`."""
    sites: tuple[Path, ...]
    """The environment's own folders of packages. Installers write to the first."""
    path: tuple[Path, ...]
    """Every folder of packages on `sys.path`, in its order, with links resolved."""
    mapped: tuple[Path, ...] = ()
    """Packages that editable installs import from elsewhere."""
    user_site: Path | None = None
    windows: bool = False

    @property
    def name(self) -> Path:
        """What to give `--env`."""
        return self.interpreter if self.kind == "system" else self.prefix

    @property
    def os(self) -> Literal["linux", "windows"]:
        return "windows" if self.windows else "linux"

    def package(self, name: str) -> Path | None:
        """The folder that `import name` would take."""
        folders = [*(folder / name for folder in self.path), *self.mapped]
        return next((f for f in folders if f.name == name and (f / "__init__.py").is_file()), None)


def read_layout(env: Path | None, environ: Mapping[str, str] = os.environ) -> Layout:
    """Read `--env`. No `.pth` file is run, and no package is imported."""
    interpreter = _real_interpreter(env)
    folder = interpreter.parent
    prefix = next((p for p in (folder, folder.parent) if (p / "pyvenv.cfg").is_file()), None)
    config = _config(prefix / "pyvenv.cfg") if prefix else {}
    real = Path(os.path.realpath(interpreter))
    home = Path(config["home"]) if "home" in config else real.parent
    base = home.parent if home.name == "bin" else home
    if prefix and real.parent.name == "bin" and not real.is_relative_to(prefix.resolve()):
        base = real.parent.parent
    kind: Literal["venv", "conda", "system"] = "venv"
    if not prefix:
        prefix, kind = base, "conda" if (base / "conda-meta").is_dir() else "system"
    prefix = prefix.resolve()
    windows = interpreter.suffix == ".exe"
    python = _version(real, prefix, config)
    own = list(_sites(prefix, python, windows, kind == "venv"))
    shared = kind != "venv" or config.get("include-system-site-packages", "").lower() == "true"
    user = _user_site(python, windows, environ) if shared else None
    sites = [*filter(None, [user]), *own]
    if kind == "venv":
        sites = [*own, *sites, *(_sites(base, python, windows, False) if shared else ())]
    path = [Path(p) for p in environ.get("PYTHONPATH", "").split(os.pathsep) if p]
    mapped: list[Path] = []
    for site in dict.fromkeys(sites):
        path += [site, *_added_by_pth(site)]
        mapped += _mapped_by_finders(site)
    return Layout(
        prefix=prefix,
        kind=kind,
        interpreter=interpreter,
        python=python,
        base=base,
        sites=_existing(own),
        path=_existing(path),
        mapped=tuple(Path(os.path.realpath(p)) for p in mapped if os.path.exists(p)),
        user_site=Path(os.path.realpath(user)) if user else None,
        windows=windows,
    )


def _real_interpreter(env: Path | None) -> Path:
    if env and (root := env.expanduser().absolute()).joinpath("pyvenv.cfg").is_file():
        windows = (root / "Scripts").is_dir() and not (root / "bin").is_dir()
        return root / ("Scripts/python.exe" if windows else "bin/python")
    if env and env.is_symlink() and (env.parent.parent / "pyvenv.cfg").is_file():
        return env.absolute()  # it may lead nowhere
    interpreter = interpreter_of(env)
    refusal = InputError(
        f"`{interpreter}` is not a Python interpreter", "name the environment's folder"
    )
    if not re.match("python|pypy", interpreter.name, re.IGNORECASE):
        raise refusal
    try:
        with interpreter.open("rb") as file:
            if file.read(2) != b"#!" or (interpreter.parent.parent / "pyvenv.cfg").is_file():
                return interpreter
    except OSError as error:
        raise InputError(f"cannot read `{interpreter}`: {error.strerror}") from error
    if not (real := behind_launcher(interpreter)):
        raise refusal
    return real


def _config(path: Path) -> dict[str, str]:
    pairs = (line.partition("=") for line in read_text(path).splitlines())
    return {key.strip().lower(): value.strip() for key, _, value in pairs}


def _version(real: Path, prefix: Path, config: Mapping[str, str]) -> str:
    folders = [m[1] for p in prefix.glob("lib/python3*") if (m := _VERSIONED.fullmatch(p.name))]
    if named := _VERSIONED.fullmatch(real.name):
        return named[1]
    if stated := re.match(r"3\.\d+", config.get("version") or config.get("version_info", "")):
        return stated[0] + ("t" if f"{stated[0]}t" in folders else "")
    folders += [f"3.{dll.stem[7:]}" for dll in prefix.glob("python3[0-9]*.dll")]
    if folders:  # conda links `python3.1` to `python3.11`
        return max(folders, key=lambda version: int(re.sub(r"\D", "", version[2:])))
    raise InputError(
        f"`{real}` is not a Python 3 interpreter",
        "`--env` takes a venv, a conda prefix or an interpreter",
    )


def _sites(prefix: Path, python: str, windows: bool, venv: bool) -> Iterator[Path]:
    if windows:
        yield prefix / "Lib/site-packages"
    elif not venv and (prefix / "lib/python3/dist-packages").is_dir():  # Debian's layout
        for folder in (f"local/lib/python{python}", "lib/python3", f"lib/python{python}"):
            yield prefix / folder / "dist-packages"
    else:
        local = ("local/lib64", "local/lib") if prefix == Path("/usr") else ()  # Red Hat's
        for folder in (*local, "lib64", "lib"):
            yield prefix / folder / f"python{python}/site-packages"


def _user_site(python: str, windows: bool, environ: Mapping[str, str]) -> Path | None:
    if environ.get("PYTHONNOUSERSITE", "0") not in ("", "0"):
        return None
    chosen = environ.get("PYTHONUSERBASE")
    if windows:
        base = Path(chosen or Path(environ.get("APPDATA", "~")) / "Python")
        return base / f"Python{python.replace('.', '')}/site-packages"
    return Path(chosen or os.path.expanduser("~/.local")) / f"lib/python{python}/site-packages"


def _added_by_pth(site: Path) -> Iterator[Path]:
    for file in sorted(site.glob("[!.]*.pth")):
        for line in _text(file).splitlines():
            if not line.startswith(("#", "import ", "import\t")) and line.strip():
                yield site / line.rstrip()
            elif added := re.search(r"""^import .*\baddsitedir\(r?(["'])(.+?)\1\)""", line):
                yield site / added[2]


def _mapped_by_finders(site: Path) -> Iterator[Path]:
    """setuptools keeps an editable install's folders in a literal of its import hook."""
    for finder in sorted(site.glob("__editable__*finder.py")):
        literal = re.search(r"^MAPPING\b[^=]*= *(\{.*\})$", _text(finder), re.MULTILINE)
        with contextlib.suppress(ValueError, SyntaxError, TypeError, AttributeError, MemoryError):
            yield from map(Path, ast.literal_eval(literal[1] if literal else "{}").values())


def _text(path: Path) -> str:
    try:
        return read_text(path) if path.is_file() else ""
    except InputError:
        return ""  # `site` passes over what it cannot read


def _existing(folders: list[Path]) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(Path(os.path.realpath(f)) for f in folders if os.path.isdir(f)))
