"""Install the lock in `lock.json` into a notebook's own Python, and smoke-test it.

A notebook carries this file, with the ones that it names, and has no envfix.
"""

from __future__ import annotations

import hashlib
import importlib
import importlib.machinery
import importlib.util
import json
import os
import re
import runpy
import site
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from functools import lru_cache
from importlib import metadata
from pathlib import Path
from typing import Any

_HERE = Path(__file__).parent
_MANIFEST = "envfix-wheelhouse.json"
_DATASET_DEPTH = 5
# A running kernel cannot change these under itself, although most are pure Python.
_KERNEL = {"comm", "ipykernel", "ipython", "jupyter-client", "matplotlib-inline", "traitlets"}
_RESOLVE = "envfix resolve --format kaggle"


class StopError(Exception):
    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return [f"envfix: {self}"]


def install() -> None:
    lock = _lock()
    _check_image(lock)
    if _run(sys.executable, "-I", _HERE / "host_check.py") == 1:
        raise StopError("the lock does not fit this GPU. Choose the accelerator that it is for")
    packages = [package for package in lock["packages"] if not _is_installed(package)]
    leftovers = []
    if any(package["name"] == "torch" for package in packages):
        leftovers = [name for name in lock["clashes"] if _version(name)]
        shared = {lock["clashes"][name] for name in leftovers}
        packages += [p for p in lock["packages"] if p["name"] in shared and p not in packages]
    # What was imported stays in memory, which a second run of this cell must still know.
    replaced = vars(sys).setdefault("envfix_replaced", {})
    replaced.update(_imported([*(package["name"] for package in packages), *leftovers]))
    if packages:
        with tempfile.TemporaryDirectory() as scratch:
            if lock["wheelhouse"]:
                packages = _from_wheelhouse(lock, packages, Path(scratch))
            _replace(lock, packages, leftovers, Path(scratch))
    _preload(lock.get("preloads", []))
    _forget(replaced)
    if (_HERE / "extensions.json").exists():
        _compile()
    if "settings" in lock:  # a repair had given them to the environment that was frozen
        _run(sys.executable, "-I", _HERE / "settings_steps.py", _HERE / "lock.json")
        os.environ.update(lock["settings"]["values"])
    _say(f"The locked packages are in place: {len(packages)} had to be installed.")


def smoke_test() -> None:
    lock = _lock()
    flags = ["--cpu"] if lock["cpu"] else []
    if lock["uses_gpu"] and "KAGGLE_KERNEL_RUN_TYPE" in os.environ:
        flags.append("--require-gpu")  # a notebook can be started without its accelerator
    if _run(sys.executable, _HERE / "smoke.py", *flags):
        raise StopError("the smoke test did not pass; its report is above")


def _compile() -> None:
    plan = ("--plan", _HERE / "extensions.json")
    if _run(sys.executable, _HERE / "envfix-build.py", "--uv", "", *plan):
        raise StopError("an extension could not be compiled; the reason is above")
    # This kernel started before the file that sets `CUDA_HOME` was there.
    site.addpackage(sysconfig.get_path("platlib"), "envfix-cuda.pth", None)
    importlib.invalidate_caches()


def _preload(packages: list[dict[str, Any]]) -> None:
    """This kernel has started already, so it has not run the `.pth` file."""
    if packages:
        _steps()["write_preloads"](Path(sysconfig.get_path("purelib")), packages)
        importlib.invalidate_caches()
        importlib.import_module("envfix_cuda_libraries")


def _check_image(lock: dict[str, Any]) -> None:
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    wanted = {"Python": lock["python"], **lock["image"]}
    found = {name: python if name == "Python" else _version(name) for name in wanted}
    if changed := [name for name in wanted if found[name] != wanted[name]]:
        name, torch = changed[0], _version("torch")
        raise StopError(
            f"the image has changed: this notebook is locked for {name} {wanted[name]}, and the "
            f"image has {found[name] or 'none'}. Nothing was installed. Pin the notebook to its "
            f"original environment, or lock again: {_RESOLVE} --python {python}"
            + (f" torch=={torch}" if torch else "")
        )
    for name, version in lock["libraries"].items():
        if _version(name) != version:
            _say(f"note: the image has {name} {_version(name) or 'missing'}, not {version}")


def _version(name: str) -> str | None:
    """For torch, with the local version that its metadata can lack."""
    try:
        found = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return None
    source = Path(str(found.locate_file("torch/version.py")))
    if name == "torch" and source.exists():
        match = re.search(r"__version__ = ['\"](.+)['\"]", source.read_text(encoding="utf-8"))
        return match[1] if match else found.version
    return found.version


def _is_installed(package: dict[str, Any]) -> bool:
    version = _version(package["name"])
    if version and package["commit"]:
        origin = metadata.distribution(package["name"]).read_text("direct_url.json")
        return package["commit"] in (origin or "")
    return bool(version and _steps()["same_version"](version, package["version"]))


def _replace(
    lock: dict[str, Any], packages: list[dict[str, Any]], leftovers: list[str], scratch: Path
) -> None:
    if not importlib.util.find_spec("pip"):
        _run(sys.executable, "-m", "ensurepip")
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    if leftovers:
        _say(f"Removing what belongs to the image's own torch: {', '.join(leftovers)}")
        if _run(*pip, "uninstall", "--quiet", "--yes", *leftovers):
            raise StopError("pip could not remove them; its message is above")
    groups: dict[tuple[str, ...], list[str]] = {}
    for package in packages:
        # pip cannot uninstall what the system's package manager put there.
        foreign = _version(package["name"]) and not _files(package["name"])
        flags = (*package["flags"], "--ignore-installed" if foreign else "--force-reinstall")
        groups.setdefault(flags, []).append(package["line"])
    _say(f"Installing {', '.join(package['name'] for package in packages)}")
    for flags, lines in groups.items():
        listing = scratch / "requirements.txt"
        listing.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        if _run(*pip, "install", "--quiet", "--no-cache-dir", "--no-deps", *flags, "-r", listing):
            offline = f". With the internet off, use `{_RESOLVE} --wheelhouse`"
            raise StopError(
                f"pip failed; its message is above{'' if lock['wheelhouse'] else offline}"
            )
    _steps()["link_nvrtc"](Path(sysconfig.get_path("purelib")))
    importlib.invalidate_caches()
    if hidden := [package["name"] for package in packages if not _is_installed(package)]:
        raise StopError(f"another copy of {', '.join(hidden)} comes first on `sys.path`")


def _from_wheelhouse(
    lock: dict[str, Any], packages: list[dict[str, Any]], scratch: Path
) -> list[dict[str, Any]]:
    """Check each wheel, and link it to its true name: Kaggle drops `+` from uploaded names."""
    folder, wheels = _find_wheelhouse(lock), lock["wheelhouse"]["wheels"]
    uploaded = {path.name.replace("+", ""): path for path in folder.iterdir()}
    linked = []
    for package in packages:
        wheel = wheels[package["name"]]
        path = uploaded.get(wheel["file"].replace("+", ""))
        if not path or _sha256(path) != wheel["sha256"]:
            fault = "does not have the locked hash" if path else "is missing"
            raise StopError(f"{wheel['file']} in {folder} {fault}. Upload the wheelhouse again")
        (scratch / wheel["file"]).symlink_to(path.absolute())
        line = f"{package['name']} @ {(scratch / wheel['file']).as_uri()}"
        linked.append({**package, "line": line, "flags": ["--no-index"]})
    return linked


def _find_wheelhouse(lock: dict[str, Any]) -> Path:
    root = Path(os.environ.get("ENVFIX_WHEELHOUSE") or "/kaggle/input")
    fault = f"there is no wheelhouse under {root}. Attach its dataset to the notebook"
    for path in _manifests(root):
        try:
            manifest = json.loads(path.read_bytes())
            python = manifest["python"]
        except (ValueError, KeyError, TypeError):
            manifest, python = None, lock["python"]
        if manifest == lock["wheelhouse"]:
            return path.parent
        what = "another lock" if python == lock["python"] else f"Python {python}"
        fault = (
            f"the wheelhouse in {path.parent} is for {what}. Upload the one that was made with "
            "this notebook"
        )
    raise StopError(fault)


def _manifests(root: Path) -> Iterator[Path]:
    """The shallowest first, as a competition's data can hold millions of files."""
    for depth in range(_DATASET_DEPTH):
        yield from sorted(root.glob("*/" * depth + _MANIFEST))


def _imported(names: list[str]) -> dict[str, list[str]]:
    """The modules that the kernel has imported from these packages, by `name==version`."""
    loaded = {
        str(vars(module).get("__file__")): key
        for key, module in list(sys.modules.items())
        if hasattr(module, "__dict__")
    }
    modules = {name: [loaded[path] for path in _files(name) if path in loaded] for name in names}
    return {f"{name}=={_version(name)}": keys for name, keys in modules.items() if keys}


def _forget(replaced: dict[str, list[str]]) -> None:
    """Have later cells import the new copies, or stop if only a new process can."""

    def compiled(key: str) -> bool:
        loader = getattr(sys.modules.get(key), "__loader__", None)
        return isinstance(loader, importlib.machinery.ExtensionFileLoader)

    names = {pin: pin.partition("=")[0] for pin in replaced}
    if stuck := [
        pin for pin in names if names[pin] in _KERNEL or any(map(compiled, replaced[pin]))
    ]:
        raise StopError(
            f"restart the kernel, then run all cells again. The lock is installed, but the kernel "
            f"had already loaded {' '.join(stuck)}. A saved run cannot restart its kernel, so "
            "import nothing before this cell there, or add those versions to the requirements"
        )
    if replaced:
        for key in (key for keys in replaced.values() for key in keys):
            sys.modules.pop(key, None)
        _say(
            f"Later cells import the locked {', '.join(names.values())}. If an earlier cell "
            "imported the old one, restart the kernel and run all cells again."
        )
        replaced.clear()


def _files(name: str) -> list[str]:
    if not _version(name) or not metadata.distribution(name).read_text("RECORD"):
        return []
    return [str(file.locate()) for file in metadata.files(name) or ()]


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for chunk in iter(lambda: file.read(2**20), b""):
            digest.update(chunk)
    return digest.hexdigest()


def _run(*command: str | Path) -> int:
    """A child's output reaches a notebook only through `sys.stdout`."""
    env = {**os.environ, "PIP_CONSTRAINT": os.devnull, "PIP_ROOT_USER_ACTION": "ignore"}
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as child:
        for line in child.stdout or ():
            _say(line.rstrip())
    return child.returncode


def _say(line: str) -> None:
    sys.stdout.write(f"{line}\n")
    sys.stdout.flush()


def _lock() -> Any:
    return json.loads((_HERE / "lock.json").read_bytes())


@lru_cache
def _steps() -> dict[str, Any]:
    return runpy.run_path(str(_HERE / "venv_steps.py"))


if __name__ == "__main__":
    try:
        install()
    except StopError as error:
        sys.exit(f"error: {error}")
