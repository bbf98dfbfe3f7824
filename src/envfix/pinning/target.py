"""The build that a project is to install, held against what the project says now."""

from dataclasses import dataclass
from functools import cached_property

from envfix.catalog.packages import torch_family
from envfix.model.plan import Plan
from envfix.model.versions import release_of, within
from envfix.pinning.scope import scope_for
from envfix.pinning.view import DEFAULT, FOREIGN, ProjectForPlatform
from envfix.project import markers
from envfix.project.change import Scope
from envfix.project.entries import Entry
from envfix.project.specifiers import exact_version, specifier_of
from envfix.project.torch_index import torch_url
from envfix.solver.choose import Request


@dataclass(frozen=True)
class PinTarget:
    project: ProjectForPlatform
    plan: Plan
    request: Request
    """What was left of the project's constraints when the build was chosen."""

    @cached_property
    def versions(self) -> dict[str, str]:
        """The version of each package of the torch family that gets installed; torch is first."""
        project, pins = self.project, self.plan.stack.pins
        indirect = sorted(
            n for n in torch_family() & set(pins) if FOREIGN not in project.channels(n)
        )
        versions = {}
        for name in dict.fromkeys([*project.family, *indirect]):
            exact = project.exact(name)
            if version := pins.get(name) or (exact and exact.public):
                versions[name] = self._with_local(name, version)
        return versions

    @cached_property
    def section(self) -> str:
        found, anchor = self.project.found, self.anchor("torch")
        section = anchor.section if anchor else next(iter(self.project.chosen_sections), "")
        rivals = [s for s in found.sources if s.package in torch_family() and s.section]
        others = rivals or any(entry.name in torch_family() for entry in found.optional)
        return section if others or not anchor else ""

    def _with_local(self, name: str, version: str) -> str:
        """Without a lock, a companion gets a local version only if the file shows one."""
        build, before = self.plan.torch, self.project.exact(name)
        if self.plan.packages or "+" in version or not build.labelled or build.arch != "x86_64":
            return version
        has_local = name in ("torchvision", "torchaudio") or (before and before.local)
        return f"{version}+{build.variant}" if has_local else version

    def is_settled(self, name: str) -> bool:
        project, exact = self.project, self.project.exact(name)
        return (
            exact is not None
            and release_of(str(exact)) == release_of(self.versions[name])
            and project.comes_from(name, self.plan.torch)
            and not any(map(self.excludes, project.named(name)))
            and not any(entry.name == name for entry in project.found.leaving_conda)
            and not project.unusable_wheels(name)
            and not self._is_ambiguous(name)
        )

    def _is_ambiguous(self, name: str) -> bool:
        """Whether a lock has shown that a link to the package's own page does not tell its wheel
        from the default index's. An offline pin cannot know that.
        """
        project = self.project
        pages = (
            torch_url(source.url) for source in project.found.sources if source.kind == "links"
        )
        return (
            any(p.name == name and p.url for p in self.plan.packages)
            and "+" not in self.versions[name]
            and DEFAULT in project.channels(name)
            and any(page and page.package == name for page in pages)
        )

    def excludes(self, entry: Entry) -> bool:
        """Whether an entry that applies here rules out the chosen wheel."""
        version = self.versions.get(str(entry.name))
        if not version or not markers.holds(entry.marker, self.project.where):
            return False
        exact = exact_version(entry)
        if exact:
            same_local = exact.local in (None, self.plan.torch.channel and self.plan.torch.variant)
            return not same_local or release_of(str(exact)) != release_of(version)
        return not within(version, str(specifier_of(entry)))

    def anchor(self, name: str) -> Entry | None:
        """The entry that takes the pin: that of a selected extra, an exact one, or the first."""
        project = self.project
        required = [entry for entry in project.required if entry.name == name]
        entries = required if project.found.is_pyproject else project.named(name)
        return min(
            (e for e in entries if e.place and (e in required or exact_version(e))),
            key=lambda e: (
                e.section not in project.chosen_sections,
                not exact_version(e),
                bool(e.place and e.place.path != project.path),
            ),
            default=None,
        )

    def scope(self, entry: Entry) -> Scope:
        return scope_for(self.project, self.plan.torch, self.versions, entry.marker)

    def scope_of_new(self, name: str) -> Scope:
        """A new line goes with torch's, wherever that applies."""
        torch = self.anchor("torch")
        marker = torch.marker if torch else None
        scope = scope_for(self.project, self.plan.torch, self.versions, marker)
        return Scope(markers.all_of([marker, scope.inside]))
