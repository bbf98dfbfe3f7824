"""Find what the indexes have and the tables lack, and measure it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from zipfile import ZipFile

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from envfix.catalog.builds import PLATFORMS, library_package
from envfix.catalog.drivers import toolkits
from envfix.catalog.frameworks import Framework, gpu_frameworks
from envfix.catalog.overlay import LISTS, Row, merged
from envfix.catalog.packages import companions
from envfix.catalog.shapes import check_row
from envfix.frameworks.remote import row_of_wheel
from envfix.index.http import AbsentError, Client
from envfix.index.remote import open_wheel
from envfix.index.settings import Indexes
from envfix.index.uv import IndexFailedError
from envfix.model.torch_build import cuda_of
from envfix.refresh import rows
from envfix.refresh.contents import UnmeasurableError
from envfix.refresh.listing import PlatformRelease, default_releases, pytorch_builds

# Earlier builds link CUDA's libraries in, whose kernels would swamp the count.
OLDEST_MEASURABLE = Version("1.13")


@dataclass
class Measured:
    rows: dict[str, list[Row]] = field(default_factory=dict)
    """Those that are new or differ, by table."""
    confirmed: int = 0
    """How many came out as the tables had them."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each of these wheels gave no row."""
    received: int = 0
    """Bytes."""


def measure(
    tables: Mapping[str, Any],
    indexes: Indexes,
    pypi_only: bool = False,
    again: SpecifierSet | None = None,
    progress: Callable[[str], None] = lambda line: None,
) -> Measured:
    """`again` names torch releases to measure even if the tables know them. Raises OutsideError."""
    return _Update(dict(tables), indexes, again, progress).run(pypi_only)


class _Update:
    def __init__(
        self,
        tables: dict[str, Any],
        indexes: Indexes,
        again: SpecifierSet | None,
        progress: Callable[[str], None],
    ) -> None:
        self._tables, self._indexes, self._again, self._progress = tables, indexes, again, progress
        self._client = Client(indexes)
        self._result = Measured()
        self._pages: dict[str, list[PlatformRelease]] = {}
        self._libraries_seen: set[tuple[str, str, str]] = set()

    def run(self, pypi_only: bool) -> Measured:
        self._progress("Reading the indexes")
        listed = default_releases(self._client, self._indexes.default, "torch")
        if not listed:
            raise IndexFailedError(
                "the default index lists no torch wheel", "check the index's URL"
            )
        listed += [] if pypi_only else self._on_pytorchs_index()
        # Linux first: its wheels name the cuDNN that Windows wheels only contain.
        for build in sorted(listed, key=lambda build: (build.os, build.version)):
            if build.version >= OLDEST_MEASURABLE and (
                self._asked(build.version) or not self._row_of(build)
            ):
                self._build(build)
        for name in companions():
            self._companion(name)
        for framework in gpu_frameworks().values():
            self._framework(framework)
        self._result.received = self._client.received
        return self._result

    def _on_pytorchs_index(self) -> list[PlatformRelease]:
        """Its builds of the newest release that the tables have from there, and of later ones."""
        own = [row for row in self._builds() if row["from"] == "pytorch"]
        newest = max(Version(row["torch"]) for row in own)

        def wanted(version: Version) -> bool:
            return version.release[:2] >= newest.release[:2] or self._asked(version)

        # A mirror may have no common page, so also try the variants near those of these releases.
        known = {row["variant"] for row in own if wanted(Version(row["torch"]))}
        oldest = min(filter(None, map(cuda_of, known)), default=max(toolkits()))
        likely = {f"cu{c.major}{c.minor}" for c in toolkits() if c.major >= oldest.major - 1}
        try:
            found = pytorch_builds(self._client, self._indexes.torch, known | likely)
            return [build for build in found if wanted(build.version)]
        except IndexFailedError as failure:
            failure.hint += (
                "\nname a mirror of PyTorch's index with `--torch-index`, or keep to the default "
                "index with `--pypi-only`"
            )
            raise

    def _asked(self, version: Version) -> bool:
        return self._again is not None and version in self._again

    def _builds(self) -> Iterator[Row]:
        for os, arch in PLATFORMS:
            yield from self._tables[f"builds-{os}-{arch}"]["builds"]

    def _row_of(self, build: PlatformRelease) -> Row | None:
        same = (
            row
            for row in self._tables[_table_of(build)]["builds"]
            if (row["torch"], row["from"]) == (str(build.version), build.source)
            and build.channel in ("", row["variant"])
        )
        return next(same, None)

    def _build(self, build: PlatformRelease) -> None:
        own = self._tables[_table_of(build)]["builds"]

        def distance(row: Row) -> tuple[bool, bool, bool]:
            return row["torch"] != str(build.version), row not in own, row["from"] != build.source

        earlier = [row for row in self._builds() if Version(row["torch"]) <= build.version]
        earlier.sort(key=lambda row: Version(row["torch"]), reverse=True)
        relatives = sorted(earlier, key=distance)
        reader = partial(
            rows.build_row, build=build, relatives=relatives, before=self._row_of(build)
        )
        row = self._measure(_table_of(build), build, reader)
        if not (row and "pins" in row and (cuda := cuda_of(row["variant"]))):
            return
        for name in rows.LIBRARY_FILES:
            package = library_package(name, cuda)
            if package in row["pins"]:
                self._library(name, package, row["pins"][package], build)

    def _library(self, name: str, package: str, version: str, build: PlatformRelease) -> None:
        key = (package, version, build.arch)
        known = self._tables["libraries"]["wheels"]
        listed = any((row["package"], row["version"], row["arch"]) == key for row in known)
        if key in self._libraries_seen or (listed and not self._asked(build.version)):
            return
        self._libraries_seen.add(key)
        for wheel in self._listed(package):
            if (wheel.version, wheel.os, wheel.arch) == (Version(version), build.os, build.arch):
                reader = partial(rows.library_row, name=name, package=package, wheel=wheel)
                self._measure("libraries", wheel, reader)

    def _companion(self, name: str) -> None:
        for release in self._listed(name):
            known = [r for r in self._tables["companions"]["releases"] if r["package"] == name]
            newer = release.version > Version(known[-1]["version"])
            if newer and (release.os, release.arch) == PLATFORMS[0]:
                reader = partial(rows.companion_row, release=release, previous=known[-1])
                self._measure("companions", release, reader)

    def _framework(self, framework: Framework) -> None:
        """Its releases since the last known one. A lock reads an earlier one when it meets it."""
        known = self._tables["frameworks"]["releases"]
        own = (Version(row["version"]) for row in known if row["package"] == framework.name)
        newest = max(own, default=None)
        listed = [r for r in self._listed(framework.name) if (r.os, r.arch) == PLATFORMS[0]]
        for release in [r for r in listed if r.version > newest] if newest else listed[-1:]:
            version = str(release.version)
            reader = partial(row_of_wheel, framework=framework, version=version, arch=release.arch)
            self._measure("frameworks", release, reader)

    def _listed(self, project: str) -> list[PlatformRelease]:
        """On the default index. A mirror need not have every project."""
        if project not in self._pages:
            try:
                found = default_releases(self._client, self._indexes.default, project)
            except AbsentError as error:
                if error.forbidden:
                    raise
                found = []
            self._pages[project] = found
        return self._pages[project]

    def _measure(
        self, table: str, listed: PlatformRelease, reader: Callable[[ZipFile], Row]
    ) -> Row | None:
        wheel, kind = listed.sample, LISTS[table]
        self._progress(f"Measuring {wheel.name}")
        try:
            with open_wheel(self._client, wheel) as archive:
                row = reader(archive)
            check_row(table, row)
        except (UnmeasurableError, ValueError) as error:
            self._result.skipped[wheel.name] = str(error)
            return None
        if row in self._tables[table][kind.key]:
            self._result.confirmed += 1
        else:
            self._result.rows.setdefault(table, []).append(row)
            self._tables[table] = merged(table, self._tables[table], [row])
        return row


def _table_of(build: PlatformRelease) -> str:
    return f"builds-{build.os}-{build.arch}"
