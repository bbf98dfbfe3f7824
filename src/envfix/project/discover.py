"""Find the dependency file of a folder, and what its neighbours say of the project."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from envfix.catalog.packages import torch_family
from envfix.errors import InputError
from envfix.project.entries import Requirements, listing
from envfix.project.pyproject import dynamic_files, requires_python
from envfix.project.requirements import read_project
from envfix.project.toml_file import pyproject_in
from envfix.system.text import read_text

_NAMES = re.compile(
    r".*requirements.*\.(txt|in)|pyproject\.toml|(.*environment|env|conda)([-_.].*)?\.ya?ml",
    re.IGNORECASE,
)
_SIDE_FILE = re.compile(r"(^|[-_.])(dev|tests?|testing|docs?|lint|ci|build)([-_.]|$)", re.I)
_LOCKS = {"uv": "uv.lock", "poetry": "poetry.lock"}


def dependency_file(path: Path) -> Path:
    """`path` itself, or the one file from which the project in that folder is installed."""
    if not path.is_dir():
        return path
    paths = [p for p in path.iterdir() if _NAMES.fullmatch(p.name)]
    paths += [p for p in path.glob("requirements/**/*") if p.suffix in (".txt", ".in")]
    read = {p: _try_reading(p) for p in sorted(paths) if p.is_file()}
    candidates = [p for p, found in read.items() if not found or _matters(p, found)]
    included = {
        file.resolve() for p in candidates if (found := read[p]) for file in found.files[1:]
    }
    roots = [p for p in candidates if p.resolve() not in included] or candidates or list(read)
    if len(roots) == 1:
        return roots[0]
    if not roots:
        raise InputError(
            f"there is no requirements file, `pyproject.toml` or `environment.yml` in `{path}`",
            "name the file that lists the dependencies",
        )
    names = [str(p) for p in candidates or roots]
    raise InputError(
        f"`{path}` has several dependency files: {listing(names, most=40)}",
        "name the one that you install from",
        {"files": names},
    )


def _try_reading(path: Path) -> Requirements | None:
    """A file that cannot be read is still a rival. Its fault is told when it is named."""
    try:
        return read_project(path)
    except InputError:
        return None if path.suffix != ".toml" or _may_list_dependencies(path) else Requirements()


def _may_list_dependencies(path: Path) -> bool:
    return bool(re.search(r"(?m)^[^#\n]*dependenc(?:ies\s*[=\]]|y-groups)", read_text(path)))


def _matters(path: Path, found: Requirements) -> bool:
    """Not a file that lists nothing, nor one of tools for development alone."""
    own = [e for e in (*found.entries, *found.optional) if not e.place or e.place.path == path]
    if any(entry.name in torch_family() for entry in own):
        return True
    if path.suffix == ".toml":
        return any(not entry.section for entry in own)
    return bool(found.entries) and not _SIDE_FILE.search(path.stem)


def with_neighbours(path: Path, found: Requirements) -> Requirements:
    """A requirements file has no Python version of its own: take that of the project beside it."""
    if found.format == "requirements" and (project := pyproject_in(path.parent)):
        return Requirements.join([found, requires_python(project)])
    return found


def feeds_setuptools(files: Sequence[Path]) -> Path | None:
    """The `pyproject.toml`, if any, that takes its dependencies from one of these files."""
    for path in files:
        project = pyproject_in(path.parent)
        if project and path.resolve() in (file.resolve() for file in dynamic_files(project)):
            return project.path
    return None


def python_version_file(folder: Path) -> str | None:
    """The version in a folder's `.python-version`, which pyenv and uv obey."""
    file = folder / ".python-version"
    text = read_text(file) if os.path.isfile(file) else ""
    match = re.search(r"(?m)^(?:c?python[-@]?)?(3\.\d{1,2})(?:\.\d+)?(t?)\b", text)
    return match[1] + match[2] if match else None


def tool_lock(path: Path, found: Requirements) -> Path | None:
    """uv's or Poetry's own lock for this project."""
    lock = path.with_name(_LOCKS[found.format]) if found.format in _LOCKS else None
    return lock if lock and os.path.isfile(lock) else None


def locked_versions(lock: Path, name: str) -> list[str]:
    """Both tools write a package's version on the line after its name."""
    return re.findall(rf'(?m)^name = "{re.escape(name)}"\nversion = "([^"]+)"', read_text(lock))
