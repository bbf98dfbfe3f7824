"""Find the environment or the interpreter that a flag, or its absence, means."""

import contextlib
import os
import re
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from envfix.errors import InputError
from envfix.model.plan import OLDEST_PYTHON_MINOR, PYTHON_PATTERN
from envfix.model.versions import python_minor
from envfix.system import process

_RUNPOD_VOLUME = Path("/workspace")
_ASK_VERSION = (
    "import sys, sysconfig; free = sysconfig.get_config_var('Py_GIL_DISABLED'); "
    "print('%d.%d' % sys.version_info[:2] + ('t' if free else ''))"
)


@dataclass(frozen=True)
class Python:
    version: str
    """`3.11`, or `3.13t` for a free-threaded build."""
    interpreter: Path | None = None


def own_python() -> Python:
    threading = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
    return Python(f"3.{sys.version_info.minor}{threading}", Path(sys.executable))


def choose_python(flag: str) -> Python:
    """Read `--python`: a version, or an interpreter by path or by name."""
    if match := re.fullmatch(r"(\d+\.\d+)(?:\.\d+)?(t?)", flag):
        python = Python(match[1] + match[2])
    elif match := re.fullmatch(r"python(3\.\d+t?)", flag):
        python = _by_name(flag, match[1])
    elif found := _interpreter(flag):
        python = Python(_version_of(found), found)
    else:
        raise InputError(
            f"`--python {flag}` is neither a version nor an interpreter",
            "give a version such as `3.11`, or the path of a Python",
        )
    known = PYTHON_PATTERN.fullmatch(python.version)
    if not known or python_minor(python.version) < OLDEST_PYTHON_MINOR:
        raise InputError(f"envfix builds for Python 3.8 and later, not {python.version}")
    return python


def _by_name(name: str, version: str) -> Python:
    """The name gives the version even where no such command works; uv can then get one."""
    if found := _interpreter(name):
        with contextlib.suppress(InputError):
            return Python(_version_of(found), found)
        # pyenv has a shim for every installed version, which runs only while that is selected.
        if real := behind_launcher(found, PYENV_VERSION=version):
            return Python(_version_of(real), real)
    return Python(version)


def behind_launcher(launcher: Path, **variables: str) -> Path | None:
    """The interpreter that a shim starts. With `-I -S`, it reads nothing of its environment."""
    command = [str(launcher), "-I", "-S", "-c", "import sys; print(sys.executable)"]
    try:
        said = process.run(command, timeout=30, env={**os.environ, **variables}).stdout
    except OSError:
        return None
    answer = Path(said.strip().rpartition("\n")[2])
    return answer if answer.is_file() else None


def python_of_venv(root: Path) -> Python | None:
    """The Python of the venv in this folder, if there is a working one."""
    interpreter = _interpreter_in(root) if (root / "pyvenv.cfg").is_file() else None
    return Python(_version_of(interpreter), interpreter) if interpreter else None


def interpreter_of(env: Path | None) -> Path:
    """Read `--env`: a venv, a conda prefix or an interpreter. The default is the active one."""
    if env is None:
        if active := active_interpreter():
            return active
        raise InputError("no Python environment is active", "name one with `--env`")
    if found := _interpreter(str(env)):
        return found
    what = "has no Python interpreter" if env.exists() else "does not exist"
    raise InputError(f"`{env}` {what}", "`--env` takes a venv, a conda prefix or an interpreter")


def is_environment(path: Path) -> bool:
    marks = ("pyvenv.cfg", "conda-meta", "bin/python", "bin/python3")
    return any((path / mark).exists() for mark in marks) or (
        path.is_file() and path.parent.name in ("bin", "Scripts") and path.name.startswith("python")
    )


def active_interpreter() -> Path | None:
    """The Python that the user's shell would run, but not a venv that is there for envfix alone."""
    prefixes = (os.environ.get(name) for name in ("VIRTUAL_ENV", "CONDA_PREFIX"))
    found = [_interpreter_in(Path(prefix)) for prefix in prefixes if prefix]
    for folder in filter(None, os.environ.get("PATH", "").split(os.pathsep)):
        names = (shutil.which(name, path=folder) for name in ("python", "python3"))
        found += [Path(name).absolute() for name in names if name]
    return next((path for path in found if path and not _is_envfix_alone(path)), None)


def install_folder(env: Path | None) -> Path:
    """Read `--env` for an install. The default is `.venv`; on RunPod, on the pod's volume."""
    if env is None:
        on_volume = Path.cwd().is_relative_to(_RUNPOD_VOLUME)
        if "RUNPOD_POD_ID" in os.environ and _RUNPOD_VOLUME.is_dir() and not on_volume:
            return _RUNPOD_VOLUME / ".venv"
        return Path.cwd() / ".venv"
    env = Path(os.path.abspath(env.expanduser()))
    in_venv = env.is_file() and (env.parent.parent / "pyvenv.cfg").is_file()
    return env.parent.parent if in_venv and env.name.startswith("python") else env


def lasting_pythons(venv: Path) -> Path | None:
    """A restart wipes all of a pod but its volume, so a venv there needs its Python there too."""
    on_volume = "RUNPOD_POD_ID" in os.environ and venv.is_relative_to(_RUNPOD_VOLUME)
    return _RUNPOD_VOLUME / ".python" if on_volume else None


def _is_envfix_alone(interpreter: Path) -> bool:
    own = sys.prefix != sys.base_prefix and interpreter.parent.parent == Path(sys.prefix)
    return own and not (Path(sysconfig.get_path("purelib")) / "torch").exists()


def _interpreter(text: str) -> Path | None:
    # Links are not followed: a venv's interpreter is a link that leads out of the venv.
    path = Path(text).expanduser()
    if path.is_dir():
        return _interpreter_in(path)
    found = str(path) if path.is_file() else shutil.which(text)
    return Path(found).absolute() if found else None


def _interpreter_in(prefix: Path) -> Path | None:
    names = ("bin/python", "bin/python3", "Scripts/python.exe", "python.exe")
    return next(((prefix / n).absolute() for n in names if os.path.isfile(prefix / n)), None)


def _version_of(interpreter: Path) -> str:
    try:
        finished = process.run([interpreter, "-E", "-c", _ASK_VERSION], timeout=30)
    except OSError as error:
        raise InputError(f"cannot run `{interpreter}`: {error.strerror}") from error
    version = finished.stdout.strip().rpartition("\n")[2]
    if finished.returncode != 0 or not re.fullmatch(r"\d\.\d+t?", version):
        said = finished.stderr.strip().partition("\n")[0]
        raise InputError(f"`{interpreter}` is not a working Python" + (f": {said}" if said else ""))
    return version
