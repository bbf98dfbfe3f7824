"""Have each package of the torch family come from the chosen build's index, and nothing else."""

import re
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import urlsplit

from packaging.markers import Marker

from envfix.catalog.builds import PLATFORMS
from envfix.catalog.packages import torch_family
from envfix.errors import InputError, RefusalError
from envfix.model.versions import release_of
from envfix.pinning.target import PinTarget
from envfix.pinning.view import DEFAULT, ProjectForPlatform
from envfix.project import markers
from envfix.project.change import IndexPin
from envfix.project.entries import Entry, IndexSource
from envfix.project.specifiers import exact_version
from envfix.project.torch_index import torch_url
from envfix.system import secrets


@dataclass(frozen=True)
class Routing(PinTarget):
    torch_index: str
    """The root of PyTorch's index, or of the mirror that is in use."""

    @cached_property
    def index(self) -> str | None:
        """A mirror that the file already uses for this variant wins over the flag's."""
        build = self.plan.torch
        if build.source == "pypi":
            return None
        known = [a for source in self.project.found.sources if (a := torch_url(source.url))]
        same = [page.root for page in known if page.channel == build.channel]
        root = next(iter(same), self.torch_index)
        url = secrets.without_credentials(f"{root}/{build.channel}")
        if secrets.holds_secret(url) or re.search(r"[^!-~]|[?#\"'\\]", url):
            raise InputError(
                f"the URL `{secrets.redact(url)}` cannot be written to a dependency file",
                "name a mirror whose URL has no secret, query or space in it",
            )
        login = self.project.found.logins.get(urlsplit(url).netloc)
        if login and not self.project.found.is_pyproject:
            return url.replace("://", f"://{login}@", 1)
        return url

    def specifier(self, name: str) -> str:
        version = self.versions[name]
        if self.project.found.is_pyproject:
            # Where a conditional source does not apply, no index would have a local version.
            conditional = any(s.marker or s.section for s in self.project.written_sources(name))
            bare = conditional and self.project.found.format == "uv"
            return f"=={release_of(version)}" if bare else f"=={version}"
        if not self.index:
            # Links for another platform, now or later, would offer a `+cu` wheel in its place.
            kept = any(name in self.taken_by_others(source) for source in self.dropped_sources)
            exposed = kept or self._kept_links(name) or self.lines_elsewhere(name)
            return f"==={version}" if exposed else f"=={version}"
        url = next((package.url for package in self.plan.packages if package.name == name), None)
        if "+" not in version and url:
            return f" @ {url}"  # the default index has another file of this name and version
        if name == "torch" and "+" not in version:
            raise RefusalError(
                f"torch {self.plan.torch.name} has the same version number as the default "
                "index's wheel, so it can only be pinned by its URL, which is not known here",
                "run `envfix pin` without `--offline`, where PyTorch's index can be reached",
            )
        return f"=={version}"

    def index_pin(self, name: str) -> IndexPin:
        anchor = self.anchor(name)
        marker = self.scope_of_new(name).inside
        if anchor:
            marker = markers.all_of([anchor.marker, self.scope(anchor).inside])
        return IndexPin(name, self.project.written_sources(name), marker, anchor)

    def needs_index_pin(self, name: str) -> bool:
        channel, project = self.plan.torch.channel, self.project
        by_url, settled = any(e.location for e in project.named(name)), self.is_settled(name)
        if project.found.is_pyproject:
            named = {project.channel_of(source.url) for source in project.written_sources(name)}
            return (named or {DEFAULT}) != {channel} or (by_url and not settled)
        linked = any(project.channel_of(source.url) == channel for source in self._kept_links(name))
        return not (linked or (by_url if settled else "@" in self.specifier(name)))

    def lines_elsewhere(self, name: str) -> list[Entry]:
        """Those for other platforms that have CUDA builds."""
        project = self.project
        others = (e for e in project.found.entries if e.name == name and not project.applies(e))
        return [entry for entry in others if _holds_where_cuda_runs(entry.marker, project)]

    def _kept_links(self, name: str) -> list[IndexSource]:
        return [
            source
            for source in self.project.found.sources
            if source not in self.dropped_sources and (page := torch_url(source.url))
            if page.package in (None, name)
        ]

    @cached_property
    def dropped_sources(self) -> list[IndexSource]:
        """Those to PyTorch's index that serve any package, or another variant."""
        loose = []
        for source in self.project.found.sources:
            page = torch_url(source.url)
            if not page or source.kind in ("explicit", "fallback"):
                continue
            in_use = page.channel == self.plan.torch.channel or self.taken_by_others(source)
            if source.kind != "links" or self.project.found.is_pyproject or not in_use:
                loose.append(source)
        return loose

    def taken_by_others(self, source: IndexSource) -> list[str]:
        """What lines that are not pinned here get from a source."""
        page, project, names = torch_url(source.url), self.project, []
        assert page is not None
        for entry in (*project.found.entries, *project.found.constraints):
            if not entry.name or entry.location or page.package not in (None, entry.name):
                continue
            exact = exact_version(entry)
            local = exact.local if exact else None
            if entry.name not in torch_family():
                taken = local is not None and page.channel in (None, local)
            elif project.applies(entry) and not self.scope(entry).inside:
                taken = False
            elif local:
                taken = page.channel in (None, local)
            else:
                taken = entry in self.lines_elsewhere(entry.name)
            names += [entry.name] * taken
        return list(dict.fromkeys(names))


def _holds_where_cuda_runs(marker: Marker | None, project: ProjectForPlatform) -> bool:
    return any(markers.holds(marker, markers.environment(*p, project.python)) for p in PLATFORMS)
