"""Say what a locked package's source is: to the cache, and to pip."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from envfix.extensions.parts.cache import digest_of

_SOURCE_SUFFIXES = re.compile(
    r"\.(py|pyx|pxd|pyi|toml|cfg|in|cmake|c|cc|cpp|cxx|cu|cuh|h|hh|hpp|hxx|inc|inl|ipp|tcc|tpp)$"
)
_NOT_SOURCE = re.compile(r"\..*|__pycache__|.*\.egg-info|node_modules")
_BUILD_OUTPUT = ("build", "dist")
_NOT_SOURCE_MARKS = ("pyvenv.cfg", "conda-meta", "pylock.toml")


def source_files(folder: Path) -> Iterator[Path]:
    """The files of a project, without its environments, plans and build output."""
    for parent, folders, files in os.walk(folder):
        here = Path(parent)
        folders[:] = sorted(
            name
            for name in folders
            if not _NOT_SOURCE.fullmatch(name) and not (here == folder and name in _BUILD_OUTPUT)
            if not any(os.path.exists(here / name / mark) for mark in _NOT_SOURCE_MARKS)
        )
        yield from (here / name for name in sorted(files) if os.path.isfile(here / name))


def source_identity(package: Mapping[str, Any]) -> object:
    """Forks share a name and a version, so only the content tells."""
    if not package.get("path"):
        return [package.get("hashes") or package["url"], package.get("url", "").partition("#")[2]]
    folder = Path(package["path"])
    # A package's data files go into its wheel. Those elsewhere are data sets, runs and notes.
    # An editable one runs its Python from the folder, so editing that compiles nothing.
    digests = {}
    for path in source_files(folder):
        packaged = path.with_name("__init__.py").exists() and ".so" not in path.suffixes
        code = _SOURCE_SUFFIXES.search(path.name) or path.name == "CMakeLists.txt"
        live = package.get("editable") and path.suffix == ".py" and path.name != "setup.py"
        if (code or (packaged and not package.get("editable"))) and not live:
            digests[str(path.relative_to(folder))] = hashlib.sha256(path.read_bytes()).hexdigest()
    return digest_of(digests)


def source_requirement(package: Mapping[str, Any]) -> str:
    """A line of a requirements file. pip checks the hashes, and fetches git's submodules."""
    url = Path(package["path"]).as_uri() if package.get("path") else package.get("url", "")
    line = url or f"{package['name']}=={package['version']}"
    return " ".join([line, *(f"--hash=sha256:{digest}" for digest in package.get("hashes", ()))])
