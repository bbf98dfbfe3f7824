"""What a dependency file asks for, whatever its format."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from envfix.errors import InputError
from envfix.model.finding import Finding
from envfix.project.torch_index import torch_url

MAX_PROJECT_FILE_CHARS = 2 * 2**20
ReadText = Callable[[Path], str]
"""Gives a file's text: from the disk, or as an edit would leave it."""
Key = tuple[str | int, ...]
"""The way to a TOML value: table keys and array positions."""
Format = Literal["requirements", "uv", "poetry", "conda"]


@dataclass(frozen=True)
class Place:
    """Where something is written."""

    path: Path
    line: int = 0
    start: int = 0
    end: int = 0
    """Offsets in the decoded text, for the formats that are lists of lines."""
    key: Key = ()
    """In a TOML file, this stands in for the line."""

    def __str__(self) -> str:
        steps = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in self.key)
        return f"{self.path} ({steps[1:]})" if steps else f"{self.path}:{self.line}"


@dataclass(frozen=True)
class Entry:
    """One requirement."""

    origin: str
    """Where it was written, for messages."""
    written: str
    """As written, with `${VARIABLES}` unexpanded."""
    line: str
    """What to hand to the resolver."""
    name: str | None
    requirement: Requirement | None
    """None for a bare path or URL."""
    location: str | None
    marker: Marker | None
    hashes: tuple[str, ...] = ()
    place: Place | None = None
    """None when it cannot be edited: it is implied, or given on the command line."""
    section: str = ""
    """The extra or the dependency group that lists it."""
    hashed: bool = False
    """It has a hash of any kind; `hashes` holds those that are SHA-256."""

    @property
    def specifier(self) -> SpecifierSet:
        """Empty for a path or a URL."""
        return self.requirement.specifier if self.requirement else SpecifierSet()

    @property
    def name_with_extras(self) -> str:
        extras = sorted(self.requirement.extras) if self.requirement else []
        return f"{self.name}[{','.join(extras)}]" if extras else str(self.name)


@dataclass(frozen=True)
class IndexSource:
    """An index, or a page of links, that a file sends its installer to."""

    url: str
    kind: Literal["default", "extra", "links", "fallback", "explicit"]
    """`fallback` serves what the others lack; `explicit` is the only source of `package`."""
    place: Place
    package: str | None = None
    marker: Marker | None = None
    section: str = ""
    """The extra or the dependency group to which it is limited."""
    written: str = ""
    """Its line in a requirements file, with `${VARIABLES}` unexpanded."""


@dataclass(frozen=True)
class Include:
    """An item of an extra or a dependency group that stands for another one."""

    origin: str
    section: str
    marker: Marker | None = None


@dataclass(frozen=True)
class CondaPackage:
    name: str
    place: Place
    entry: Entry | None = None
    """The same requirement for pip, if pip has a sure counterpart."""
    leaves_with_torch: bool = False
    """It must go from conda's list when pip installs torch."""
    variant: str | None = None
    """The build of torch that it stands for, such as `cu118`."""


@dataclass(frozen=True)
class Requirements:
    """What one file says, or several that were joined."""

    entries: list[Entry] = field(default_factory=list)
    constraints: list[Entry] = field(default_factory=list)
    switches: list[tuple[str, str]] = field(default_factory=list)
    """pip's options that name no index, such as `--pre`, each with its value or an empty one."""
    files: list[Path] = field(default_factory=list)
    format: Format = "requirements"
    sources: list[IndexSource] = field(default_factory=list)
    optional: list[Entry] = field(default_factory=list)
    """The requirements of the extras and groups that were not selected."""
    sections: list[str] = field(default_factory=list)
    """The selected extras and groups."""
    pythons: tuple[str, ...] | None = None
    """The versions, such as `3.11`, that the project allows; None if it does not say."""
    conda: list[CondaPackage] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    """What the files hold that is not among the entries."""
    texts: dict[Path, str] = field(default_factory=dict, repr=False)
    """The text of each file, by its real path."""

    @classmethod
    def join(cls, parts: Iterable["Requirements"]) -> "Requirements":
        parts = list(parts)
        lists: dict[str, Any] = {
            f.name: [item for part in parts for item in getattr(part, f.name)]
            for f in fields(cls)
            if f.default_factory is list
        }
        ranges = [part.pythons for part in parts if part.pythons is not None]
        pythons = tuple(v for v in ranges[0] if all(v in r for r in ranges)) if ranges else None
        if pythons == ():
            files = listing([str(file) for file in lists["files"]])
            raise InputError(f"no version of Python meets all the Python requirements in {files}")
        return cls(
            **lists,
            format=next((p.format for p in parts if p.format != "requirements"), "requirements"),
            pythons=pythons,
            texts={path: text for part in parts for path, text in part.texts.items()},
        )

    @property
    def is_pyproject(self) -> bool:
        """Only this format can keep a package to one index."""
        return self.format in ("uv", "poetry")

    @property
    def variant(self) -> str | None:
        """The build that conda's CUDA packages stand for."""
        return next((package.variant for package in self.conda[::-1] if package.variant), None)

    @property
    def leaving_conda(self) -> list[Entry]:
        """torch, and what needs it, as far as conda installs them."""
        return [p.entry for p in self.conda if p.entry and p.leaves_with_torch]

    @cached_property
    def options(self) -> dict[str, list[str]]:
        """The values of each of pip's long options, in order. A flag such as `--pre` has none."""
        options: dict[str, list[str]] = {}
        for option, value in (*self.switches, *filter(None, map(_pip_option, self.sources))):
            options.setdefault(option, []).extend([value] if value else [])
        return options

    @cached_property
    def logins(self) -> dict[str, str]:
        """For each host, the `${VARIABLE}` form in which its credentials were written."""
        entries = (*self.entries, *self.constraints, *self.optional)
        lines = [*(entry.written for entry in entries), *(index.written for index in self.sources)]
        return {host: login for line in lines for login, host in _LOGIN.findall(line)}


_LOGIN = re.compile(r"://((?:[\w.${}-]+:)?\$\{\w+\})@([^/\s]+)")
_OPTIONS = {
    "default": "--index-url",
    "extra": "--extra-index-url",
    "fallback": "--extra-index-url",
    "links": "--find-links",
}


def _pip_option(index: IndexSource) -> tuple[str, str] | None:
    """pip has no option that keeps an index to one package."""
    page = torch_url(index.url)
    if page and page.channel and (index.package or page.package):
        # In this form a lock takes it for the mirror of the torch family, and nothing more.
        return "--extra-index-url", f"{page.root}/{page.channel}"
    return (_OPTIONS[index.kind], index.url) if index.kind in _OPTIONS else None


def file_record(path: Path, text: str) -> Requirements:
    """Says only that this file was read."""
    return Requirements(files=[path], texts={Path(os.path.realpath(path)): text})


def within_size_limit(path: Path, text: str) -> str:
    """TOML and YAML parsers are too slow for larger files."""
    if len(text) > MAX_PROJECT_FILE_CHARS:
        raise InputError(f"`{path}` is larger than {MAX_PROJECT_FILE_CHARS >> 20} MB")
    return text


def unread_note(summary: str, fix: str = "", quiet: bool = False) -> Finding:
    return Finding("not-read", "unknown", "note", summary, fix, quiet=quiet)


def listing(names: list[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
