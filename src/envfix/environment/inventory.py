"""The distributions and the shared libraries of an environment, and who owns which file.

importlib.metadata and packaging.direct_url are not used, since they raise on damaged metadata or
return nothing for it, and damaged environments are the ones that envfix is asked to read.
"""

import base64
import contextlib
import csv
import json
import os
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from envfix.binary.library import LibraryFile
from envfix.binary.source import InvalidBinaryError
from envfix.environment.layout import Layout
from envfix.model.host import Arch
from envfix.model.versions import parse_version
from envfix.project import markers

MAX_FILES = 2_000_000
_LIBRARY = re.compile(r"\.(so(\.\d+)*|dll|pyd)$")
_HEADER = re.compile(r"^(Name|Version|Requires-Dist):[ \t]*(.*?)\s*$", re.MULTILINE | re.IGNORECASE)
_LONGEST_HEADERS = 2**20


def is_library(path: str) -> bool:
    return not path.endswith((".py", ".h", ".pyi")) and bool(_LIBRARY.search(path[-32:]))


class Recorded(NamedTuple):
    digest: str
    """As RECORD writes it, `sha256=...`; may be empty."""
    size: int | None


def record_digest(digest: bytes) -> str:
    """A digest as RECORD writes it, without the name of its algorithm."""
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")


@dataclass(frozen=True)
class Distribution:
    name: str
    version: str
    info: Path
    """Its `.dist-info` or `.egg-info`."""

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def site(self) -> Path:
        return self.info.parent

    @cached_property
    def files(self) -> dict[str, Recorded]:
        """What RECORD lists, by absolute path, without bytecode."""
        found, site = {}, f"{self.site}{os.sep}"
        with (
            contextlib.suppress(OSError, csv.Error),
            (self.info / "RECORD").open(encoding="utf-8-sig", errors="replace", newline="") as file,
        ):
            for name, digest, size, *_ in ([*row, "", ""] for row in csv.reader(file) if row):
                if name and not name.endswith(".pyc") and "\0" not in name:
                    path = name if name.startswith(os.sep) else site + name
                    path = os.path.normpath(path) if "./" in name or os.sep != "/" else path
                    found[path] = Recorded(digest, int(size) if size.isdecimal() else None)
        return found

    @cached_property
    def libraries(self) -> list[str]:
        return [path for path in self.files if is_library(path)]

    @cached_property
    def requires(self) -> tuple[Requirement, ...]:
        found = []
        for key, value in _headers(self.info):
            with contextlib.suppress(InvalidRequirement):
                found += [Requirement(value)] if key == "requires-dist" else []
        return tuple(found)

    @cached_property
    def installer(self) -> str:
        try:
            return (self.info / "INSTALLER").read_text(errors="replace").strip()
        except OSError:
            return ""

    @cached_property
    def direct_url(self) -> dict[str, Any]:
        """Its `direct_url.json`. Empty when it came from an index."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.info / "direct_url.json").read_bytes()))
        return {}

    @property
    def origin(self) -> str | None:
        """The URL or folder that it came from, when that was no index."""
        return str(self.direct_url["url"]) if "url" in self.direct_url else None


class Inventory:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.every = [found for folder in layout.path for found in distributions_in(folder)]
        """In the order of `sys.path`, with those that an earlier folder hides."""
        self.active: dict[str, Distribution] = {}
        for distribution in self.every:
            self.active.setdefault(distribution.name, distribution)
        self.visible = [d for d in self.every if d.site == self.active[d.name].site]
        """The active ones, and any second version in the same folder."""
        self.whole = True
        """False when there were too many files to list them all."""

    def owners(self, path: str) -> list[Distribution]:
        """Of a shared library."""
        return self._owners.get(path, [])

    def needs(self, distribution: Distribution, extra: str = "") -> dict[str, Requirement]:
        """What it requires in this environment, with at most one of its extras."""
        where = {**self._markers, "extra": extra}
        found: dict[str, Requirement] = {}
        for requirement in distribution.requires:
            with contextlib.suppress(ValueError, KeyError):
                if markers.holds(requirement.marker, where):
                    found.setdefault(canonicalize_name(requirement.name), requirement)
        return found

    def pinned_by(self, distribution: Distribution) -> dict[str, Requirement]:
        """What it requires, and what the extras that it asks for do: `cuda-toolkit[cublas]`."""
        found = self.needs(distribution)
        for name, requirement in list(found.items()):
            if requirement.extras and (holder := self.active.get(name)):
                plain = self.needs(holder)
                for extra in sorted(requirement.extras):
                    for inner, line in self.needs(holder, extra).items():
                        if inner not in plain:
                            found.setdefault(inner, line)
        return found

    def requirers(self, name: str) -> dict[str, str]:
        """The active distributions that require this one, each with its specifier."""
        return self._requirers.get(name, {})

    @cached_property
    def torch_arch(self) -> Arch | None:
        """The CPU type that torch's libraries are built for. None if there are none to read."""
        torch = self.layout.package("torch")
        for path in sorted(torch.glob("lib/lib[ct]*.so")) if torch else ():
            with contextlib.suppress(InvalidBinaryError):
                return cast(Arch, LibraryFile(str(path)).elf.arch)
        return None

    @cached_property
    def versions(self) -> dict[str, str]:
        """Of the active distributions, but for those whose version is not one."""
        parsed = ((name, parse_version(found.version)) for name, found in self.active.items())
        return {name: str(version) for name, version in parsed if version}

    @cached_property
    def files(self) -> frozenset[str]:
        """Every file that can be imported, or that lies in a package."""
        found: list[str] = []
        known = {d.site for d in self.every if d.info.suffix == ".dist-info"}
        roots = [(folder, folder in known) for folder in self.layout.path]
        for root, installed in (*roots, *((folder, False) for folder in self.layout.mapped)):
            for path in _walk(str(root), installed):
                found.append(path)
                if len(found) >= MAX_FILES:
                    self.whole = False
                    return frozenset(found)
        return frozenset(found)

    @cached_property
    def libraries(self) -> list[str]:
        return sorted(filter(is_library, self.files))

    def has_library(self, name: str) -> bool:
        """In any folder, whether or not the loader looks there."""
        return any(os.path.basename(path) == name for path in self.libraries)

    def exists(self, path: str) -> bool:
        return path in self.files or os.path.exists(path)

    @cached_property
    def conda_files(self) -> dict[str, str]:
        """The conda package that owns each file, and each distribution's metadata folder."""
        prefix, owners = self.layout.prefix, {}
        for record in prefix.glob("conda-meta/*.json") if self.layout.kind == "conda" else ():
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                data = json.loads(record.read_bytes())
                for name in data["files"]:
                    if info := re.match(r".*\.(dist|egg)-info", name):
                        owners[str(prefix / info[0])] = data["name"]
                    owners[f"{prefix}{os.sep}{name}"] = data["name"]
        return owners

    def conda_package(self, distribution: Distribution) -> str | None:
        """None for one that conda did not install."""
        if distribution.installer not in ("", "conda"):
            return None
        fallback = distribution.name if distribution.installer else None
        return self.conda_files.get(str(distribution.info), fallback)

    @cached_property
    def _markers(self) -> dict[str, str]:
        arch = self.torch_arch or platform.machine()
        return markers.environment(self.layout.os, arch, self.layout.python)

    @cached_property
    def _requirers(self) -> dict[str, dict[str, str]]:
        found: dict[str, dict[str, str]] = {}
        for name, distribution in self.active.items():
            for needed, requirement in self.needs(distribution).items():
                found.setdefault(needed, {})[name] = str(requirement.specifier)
        return found

    @cached_property
    def _owners(self) -> dict[str, list[Distribution]]:
        owners: dict[str, list[Distribution]] = {}
        for distribution in self.every:
            for path in distribution.libraries:
                owners.setdefault(path, []).append(distribution)
        return owners


def distributions_in(folder: Path) -> Iterator[Distribution]:
    for info in sorted((*folder.glob("*.dist-info"), *folder.glob("*.egg-info"))):
        if info.name.startswith("~"):
            continue  # what an interrupted pip set aside
        name, _, version = info.stem.partition("-")
        version = version.partition("-")[0]
        if info.suffix == ".egg-info" or not version[:1].isdigit():
            headers = dict(_headers(info))
            name, version = headers.get("name", name), headers.get("version", version)
        yield Distribution(canonicalize_name(name), version, info)


def _headers(info: Path) -> list[tuple[str, str]]:
    for path in (info / "METADATA", info / "PKG-INFO", info):
        if path.is_file():
            with (
                contextlib.suppress(OSError),
                path.open(errors="replace", encoding="utf-8") as file,
            ):
                head = file.read(_LONGEST_HEADERS).partition("\n\n")[0]
                return [(key.lower(), value) for key, value in _HEADER.findall(head)]
    return []


def _walk(root: str, installed: bool) -> Iterator[str]:
    """In a project's own folder, keep to its packages: data and build trees can be huge."""
    pending = [(root, True)]
    if os.path.isfile(root):
        yield root
    while pending:
        folder, top = pending.pop()
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    if not entry.is_symlink() or os.path.isfile(entry.path):
                        yield entry.path
                elif entry.name == "__pycache__" or entry.name.startswith((".", "~")):
                    continue
                elif installed or not top or os.path.exists(f"{entry.path}/__init__.py"):
                    pending.append((entry.path, False))
