"""What envfix knows about single packages: one row for each, in `data/packages.json`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from packaging.version import Version

from envfix.catalog.tables import load_table
from envfix.model.versions import release_of, within

Release = Mapping[str, Any]
"""A measured row of `data/companions.json`."""


@dataclass(frozen=True)
class PackageFacts:
    name: str
    companion: bool = False
    """It is compiled against torch, and `catalog update` measures its releases."""
    on_torch_index: bool = False
    """It comes from the same folder of PyTorch's index as torch."""
    table_decides: bool = False
    """A lock goes by its measured releases, not only by the package's own metadata."""
    follows_default_cuda: bool = False
    """Its only wheel is built for the CUDA major of the default index's torch."""
    checks_cuda_major_at_import: bool = False
    works_without_its_binaries: bool = False
    cuda_in_file_names: str = ""
    """Its wheel holds a library for each CUDA version, named as this pattern says."""
    cuda_variable: str = ""
    """The environment variable that chooses among those libraries."""
    capabilities: Mapping[str, str] = field(default_factory=dict)
    """The GPUs that it runs on, by range of its releases."""
    instead: str = ""
    """What to use on other GPUs."""
    undeclared: Mapping[str, str] = field(default_factory=dict)
    """The packages that it imports without requiring them, each with the releases that do."""
    system_needs: str = ""
    """What it needs that no wheel brings."""
    system_packages: Sequence[str] = ()
    """The Debian packages that it needs at run time, and that a slim image lacks."""
    compiles_cuda: bool = False
    """Its source build runs nvcc and imports torch."""
    compiles_at_run_time: bool = False
    source_releases: str = ""
    """Its releases, oldest first, if the default index has them only as source."""
    requires: Sequence[str] = ()
    build_requires: Sequence[str] = ()
    wheels_url: str = ""
    """The page on which its makers publish wheels."""
    wheels_variable: str = ""
    """The environment variable that names a mirror of that page."""
    wheels: Sequence[Mapping[str, str]] = ()
    """Where below `wheels_url` (else PyTorch's index) the wheels are: see `WheelSource`."""
    other_indexes: Sequence[str] = ()
    """Other people's indexes that have wheels of it, by their names in `indexes.json`."""
    git: str = ""
    """Its source, if the default index lacks it."""
    git_tag: str = ""
    """The tag of a release, with `{version}`."""
    on_index: str = ""
    """The releases of a package with `git` that the default index does have."""
    name_taken: bool = False
    """On the default index, its name belongs to an unrelated project."""
    build_env: Mapping[str, str] = field(default_factory=dict)
    """`{numbers}` (`80;90`) and `{dotted}` (`8.0;9.0`) stand for the targets; `{jobs}` for the
    number of jobs."""
    build_targets: str = ""
    """The only targets that its `build_env` accepts."""
    build_job_gb: float = 3
    compiles_with: Mapping[str, str] = field(default_factory=dict)
    """The releases of torch that it compiles against, by range of its own releases."""
    needs_exact_nvcc: bool = False
    kernels_elsewhere: bool = False
    """It needs the CUDA toolkit to compile, but its kernels are in another package."""
    prebuilds_with: str = ""
    """How the variables start that make it compile at install, instead of at run time."""
    cannot_build: str = ""
    """Why envfix refuses to compile the default index's source."""
    framework: Mapping[str, Any] | None = None
    """It uses CUDA without torch. `catalog/frameworks.py` explains the keys."""

    def torch_limit(self, version: str | None) -> str:
        """The releases of torch that a release compiles against, as a specifier."""
        spans = self.compiles_with.items()
        return next((t for span, t in spans if not span or (version and within(version, span))), "")

    @cached_property
    def releases(self) -> dict[Version, Release]:
        """The measured releases, oldest first."""
        rows = load_table("companions")["releases"]
        return {Version(row["version"]): row for row in rows if row["package"] == self.name}

    @cached_property
    def versions(self) -> list[str]:
        """Every known release, oldest first."""
        return self.source_releases.split() or [row["version"] for row in self.releases.values()]

    def release(self, version: str) -> Release | None:
        """The row of a wheel's version, whatever its local version."""
        return self.releases.get(release_of(version))

    def capability(self, version: str) -> str:
        """The compute capabilities that a release supports, as a specifier."""
        by_range = (c for span, c in self.capabilities.items() if within(version, span))
        return str((self.release(version) or {}).get("capability") or next(by_range, ""))


@cache
def known_packages() -> dict[str, PackageFacts]:
    rows = load_table("packages")["packages"]
    return {name: PackageFacts(name, **row) for name, row in rows.items()}


def facts_of(name: str) -> PackageFacts:
    """The row of a package. An empty one if the catalog has none."""
    return known_packages().get(name) or PackageFacts(name)


@cache
def companions() -> dict[str, PackageFacts]:
    return {name: facts for name, facts in known_packages().items() if facts.companion}


@cache
def source_packages() -> dict[str, PackageFacts]:
    return {name: facts for name, facts in known_packages().items() if facts.source_releases}


@cache
def torch_family() -> frozenset[str]:
    """The only packages that may come from PyTorch's index."""
    return frozenset({"torch", *(c.name for c in companions().values() if c.on_torch_index)})


def moves_torch(name: str) -> bool:
    """Whether another release of this package goes with another release of torch."""
    return name in (*torch_family(), "triton")


def undeclared_needs(pins: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Pairs of a pinned package and an absent one that it imports without requiring it."""
    for name, facts in known_packages().items():
        for need, versions in facts.undeclared.items():
            if name in pins and need not in pins and within(pins[name], versions):
                yield name, need
