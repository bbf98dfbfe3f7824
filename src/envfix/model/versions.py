"""Version numbers: capabilities, drivers, CUDA and glibc, and matching against specifiers."""

import re
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

_OLDEST_DRIVER_BRANCH = 300


class MajorMinor(NamedTuple):
    """A `major.minor` number: a compute capability, a CUDA version or a glibc version."""

    major: int
    minor: int

    @classmethod
    def parse(cls, text: str) -> "MajorMinor":
        match = re.fullmatch(r"([0-9]{1,3})\.([0-9]{1,3})", text.strip())
        if not match:
            raise ValueError(f"`{text}` is not of the form major.minor")
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @property
    def sm(self) -> str:
        """A compute capability as compilers spell it: 8.9 is `sm_89`."""
        return f"sm_{self.major}{self.minor}"


@dataclass(frozen=True)
class Driver:
    """An NVIDIA driver version. A bare branch such as `550` means its newest release."""

    text: str

    @classmethod
    def parse(cls, text: str) -> "Driver":
        match = re.fullmatch(r"[rRvV]?([0-9]{3}(?:\.[0-9]{1,4}){0,2})", text.strip())
        if not match or int(match[1][:3]) < _OLDEST_DRIVER_BRANCH:
            raise ValueError(f"`{text}` is not a driver version such as 550.54.15 or 550")
        return cls(match[1])

    def __str__(self) -> str:
        return self.text

    @cached_property
    def parts(self) -> tuple[int, ...]:
        return tuple(int(part) for part in self.text.split("."))

    @property
    def branch(self) -> int:
        return self.parts[0]

    def at_least(self, floor: "Driver") -> bool:
        if len(self.parts) == 1:
            return self.branch >= floor.branch
        return self.parts >= floor.parts


@cache
def within(version: str, specifier: str) -> bool:
    """Whether a PEP 440 specifier admits a version. Cached: the judge asks thousands of times."""
    return _specifiers(specifier).contains(version, prereleases=True)


@cache
def overlap(one: str, other: str) -> bool:
    """Whether some version meets both specifiers."""
    return not as_range(_specifiers(one)).is_disjoint(as_range(_specifiers(other)))


def as_range(*specifiers: SpecifierSet) -> SpecifierSet:
    """All of them together, without `===`, which `is_disjoint` and `is_subset` refuse."""
    clauses = (clause for specifier in specifiers for clause in specifier)
    usable = (c for c in clauses if c.operator != "===" or parse_version(c.version))
    return SpecifierSet(",".join(str(clause).replace("===", "==") for clause in usable))


def python_minor(python: str) -> int:
    """11 for `3.11`, and 13 for the free-threaded `3.13t`."""
    return int(python.rstrip("t").partition(".")[2])


def parse_version(text: str) -> Version | None:
    try:
        return Version(text)
    except InvalidVersion:
        return None


def release_of(version: str) -> Version:
    """A wheel's version without its local version: `2.7.1+cu118` is of the release 2.7.1."""
    return Version(Version(version).public)


_specifiers = cache(SpecifierSet)
