"""A project's requirements as an installer sees them on one platform and Python."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from envfix.catalog.builds import builds
from envfix.catalog.packages import torch_family
from envfix.model.host import Host
from envfix.model.torch_build import TorchBuild
from envfix.model.versions import as_range
from envfix.project import markers
from envfix.project.discover import locked_versions, tool_lock
from envfix.project.entries import Entry, IndexSource, Requirements
from envfix.project.pip_format import wheel_in
from envfix.project.specifiers import exact_version, specifier_of
from envfix.project.torch_index import torch_url
from envfix.solver.choose import Request
from envfix.solver.constraints import read_constraints

DEFAULT = ""
"""The channel that stands for the default index."""
EVERY = "*"
"""A page that lists every variant."""
CUDA_OR_CPU = re.compile(r"(.*/)?(cu\d|cpu)")
"""Matches the local versions and the channels that are for NVIDIA GPUs, or for none."""
FOREIGN = "?"
"""An index or a URL that is not PyTorch's."""


@dataclass(frozen=True)
class ProjectForPlatform:
    path: Path
    found: Requirements
    hosts: Sequence[Host]
    """All of one OS and CPU type."""
    python: str
    chosen_sections: Sequence[str] = ()
    """The extras and groups that were selected, beyond those that a plain install takes."""

    @cached_property
    def where(self) -> dict[str, str]:
        return markers.environment(self.hosts[0].os, self.hosts[0].arch, self.python)

    @cached_property
    def request(self) -> Request:
        """What the file asks of the solver, as it is written."""
        constraints = read_constraints(self.found, self.hosts[0], self.python)
        return Request(tuple(self.hosts), self.python, constraints)

    @cached_property
    def locked_torch(self) -> list[str]:
        lock = tool_lock(self.path, self.found)
        return locked_versions(lock, "torch") if lock else []

    def applies(self, item: Entry | IndexSource) -> bool:
        selected = item.section in ("", *self.found.sections)
        return selected and markers.holds(item.marker, self.where)

    @cached_property
    def required(self) -> list[Entry]:
        return list(filter(self.applies, self.found.entries))

    @cached_property
    def asked(self) -> list[Entry]:
        """Requirements, then constraints."""
        return [*self.required, *filter(self.applies, self.found.constraints)]

    def named(self, name: str) -> list[Entry]:
        return self._by_name.get(name, [])

    @cached_property
    def _by_name(self) -> dict[str | None, list[Entry]]:
        groups: dict[str | None, list[Entry]] = {}
        for entry in self.asked:
            groups.setdefault(entry.name, []).append(entry)
        return groups

    def requires(self, name: str) -> bool:
        return any(entry.name == name for entry in self.required)

    def exact(self, name: str) -> Version | None:
        """The one version that is allowed, with its local version if it has one."""
        versions = [version for entry in self.named(name) if (version := exact_version(entry))]
        return max(versions, default=None)

    def written_sources(self, name: str) -> list[IndexSource]:
        return [s for s in self.found.sources if s.package == name and self.applies(s)]

    def explicit_sources(self, name: str) -> list[IndexSource]:
        """uv and Poetry heed an explicit index only for a direct requirement."""
        return self.written_sources(name) if self.requires(name) else []

    def channels(self, name: str) -> set[str]:
        """Every place where the installer looks for a package of the torch family."""
        urls = [entry.location for entry in self.named(name) if entry.location]
        if urls := urls or [source.url for source in self.explicit_sources(name)]:
            return {self.channel_of(url) for url in urls}
        version = self.exact(name)
        defaults = [source for source in self.found.sources if source.kind == "default"]
        replaced = bool(defaults and torch_url(defaults[-1].url))
        found = set() if replaced or "--no-index" in self.found.options else {DEFAULT}
        for source in self.found.sources:
            page = torch_url(source.url)
            unused = source.kind == "fallback" and not (version and version.local)
            if page and not source.package and not unused and page.package in (None, name):
                found.add(page.channel or EVERY)
        return found

    def channel_of(self, url: str) -> str:
        if page := torch_url(url):
            return page.channel or EVERY
        mirrors = [mirror.rstrip("/") for mirror in self.found.options.get("--index-url", ())]
        return DEFAULT if url.rstrip("/") in ("", *mirrors) else FOREIGN

    def reachable_builds(self) -> list[TorchBuild]:
        channels, host = self.channels("torch"), self.hosts[0]
        if self.is_literal("torch"):
            channels &= {DEFAULT}
        return [
            build
            for build in builds(host.os, host.arch)
            if build.channel in channels or (build.source == "pytorch" and EVERY in channels)
        ]

    def is_literal(self, name: str) -> bool:
        """`===2.7.1` rules out `2.7.1+cu118`, which `==2.7.1` allows."""
        return any(
            clause.operator == "===" and "+" not in clause.version
            for entry in self.named(name)
            for clause in specifier_of(entry)
        )

    def comes_from(self, name: str, build: TorchBuild) -> bool:
        """Whether a pinned package can come only from the place that has this build."""
        channels, version = self.channels(name), self.exact(name)
        if version and version.local:
            reachable = build.channel in channels or EVERY in channels
            return reachable and build.source == "pytorch" and version.local == build.variant
        if DEFAULT in channels and self.is_literal(name):
            return build.channel == DEFAULT
        # Of equal versions, the one with a local version wins over the default index's.
        return (channels - {DEFAULT} or channels) == {build.channel}

    def unusable_wheels(self, name: str) -> list[Entry]:
        """The entries that name a wheel for another Python or platform."""
        own, host = "cp" + self.python.replace(".", ""), self.hosts[0]
        platform = "win_amd64" if host.os == "windows" else f"linux[\\d_]*_{host.arch}"
        usable = rf"-({own}|abi3|none)-[^-]*({platform}|any)[^-]*\.whl"
        wheels = (e for e in self.named(name) if e.location and wheel_in(e.location))
        return [entry for entry in wheels if not re.search(usable, str(entry.location))]

    def keeps_within(self, name: str, limit: str) -> bool:
        """Whether every version that the project allows meets `limit`."""
        return as_range(*map(specifier_of, self.named(name))).is_subset(SpecifierSet(limit))

    @property
    def for_other_vendor(self) -> bool:
        return any(map(is_for_other_vendor, self.asked))

    @property
    def family(self) -> list[str]:
        """torch, then those of its family that are required and do not come from elsewhere."""
        names = ["torch", *(e.name for e in self.required if e.name and e.name in torch_family())]
        return [n for n in dict.fromkeys(names) if n == "torch" or FOREIGN not in self.channels(n)]


def is_for_other_vendor(entry: Entry) -> bool:
    """Whether it asks for a build such as `+rocm6.3` or `+xpu` of torch or its family."""
    version = exact_version(entry) if entry.name in torch_family() else None
    return bool(version and version.local and not CUDA_OR_CPU.match(version.local))
