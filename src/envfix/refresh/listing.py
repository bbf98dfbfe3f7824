"""Which torch builds the indexes have, going by their file names."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from urllib.parse import urlsplit

from packaging.version import Version

from envfix.index.http import AbsentError, Client
from envfix.index.pages import Wheel, list_wheels
from envfix.model.host import Arch, Os
from envfix.model.torch_build import Source
from envfix.model.versions import MajorMinor

_VARIANT = re.compile(r"cpu|cu\d{2,3}")
_OLDEST_GLIBC = MajorMinor(2, 17)  # what wheels tagged `linux` or `manylinux1` were built on


@dataclass(frozen=True)
class PlatformRelease:
    """The wheels of one release for one platform, on one index."""

    version: Version
    os: Os
    arch: Arch
    wheels: tuple[Wheel, ...]
    channel: str = ""
    """The folder of PyTorch's index; empty for the default index."""

    @property
    def source(self) -> Source:
        return "pytorch" if self.channel else "pypi"

    @property
    def pythons(self) -> list[str]:
        names = {python for wheel in self.wheels for python in _pythons(wheel)}
        return sorted(names, key=lambda name: (Version(name.rstrip("t")), name))

    @property
    def serves_later_pythons(self) -> bool:
        return any(tag.abi in ("abi3", "none") for tag in self.sample.tags)

    @property
    def sample(self) -> Wheel:
        """The oldest Python's wheel: requirements are seldom lifted for that one."""
        oldest = self.pythons[:1]
        return min(self.wheels, key=lambda w: (not set(oldest) & set(_pythons(w)), w.name))

    @property
    def glibc(self) -> MajorMinor:
        platforms = (tag.platform for tag in self.sample.tags)
        named = (re.match(r"manylinux_(\d+)_(\d+)", platform) for platform in platforms)
        floors = [MajorMinor(int(match[1]), int(match[2])) for match in named if match]
        return max(min(floors, default=_OLDEST_GLIBC), _OLDEST_GLIBC)


def by_platform(wheels: Iterable[Wheel], channel: str = "") -> list[PlatformRelease]:
    """Oldest first. A wheel for any platform counts for Linux x86_64, unless that has its own."""
    groups: dict[tuple[Version, Os, Arch], list[Wheel]] = {}
    for wheel in sorted(wheels, key=lambda wheel: wheel.name.endswith("-any.whl")):
        version = Version(wheel.version.public)
        if wheel.name.endswith("-any.whl"):
            groups.setdefault((version, "linux", "x86_64"), [wheel])
        elif platform := _platform(wheel):
            groups.setdefault((version, *platform), []).append(wheel)
    return [PlatformRelease(*key, tuple(groups[key]), channel) for key in sorted(groups)]


def default_releases(client: Client, index: str, project: str) -> list[PlatformRelease]:
    wheels = list_wheels(client, index, project)
    return by_platform(wheel for wheel in wheels if not wheel.version.local)


def pytorch_builds(
    client: Client, index: str, variants: Iterable[str]
) -> Iterator[PlatformRelease]:
    """Those of `variants` and of every other that the index's common page shows.

    Raises AbsentError when the index has no page at all.
    """
    absent, found = None, False
    try:
        wheels = list_wheels(client, index, "torch")
    except AbsentError as error:  # a mirror may hold only the variants' own pages
        absent, wheels = error, []
    local_versions = {wheel.version.local or "" for wheel in wheels}
    for variant in sorted({*variants, *filter(_VARIANT.fullmatch, local_versions)}):
        try:
            wheels = list_wheels(client, f"{index}/{variant}", "torch")
        except AbsentError:
            continue
        found = True
        # Each page also lists the old files in the index's root.
        own = (w for w in wheels if (w.version.local or _folder(w)) == variant)
        yield from by_platform(own, variant)
    if absent and not found:
        raise absent


def _folder(wheel: Wheel) -> str:
    return urlsplit(wheel.url).path.rpartition("/")[0].rpartition("/")[2]


def _platform(wheel: Wheel) -> tuple[Os, Arch] | None:
    for tag in wheel.tags:
        if tag.platform == "win_amd64":
            return "windows", "x86_64"
        if match := re.fullmatch(r"(?:many)?linux\w*?_(x86_64|aarch64)", tag.platform):
            return "linux", "x86_64" if match[1] == "x86_64" else "aarch64"
    return None


def _pythons(wheel: Wheel) -> Iterator[str]:
    for tag in wheel.tags:
        if match := re.fullmatch(r"cp3(\d+)", tag.interpreter):
            yield f"3.{match[1]}" + "t" * tag.abi.endswith("t")
