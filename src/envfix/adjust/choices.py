"""What `setup` has decided so far, and the requirements that follow from it."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path

from packaging.version import Version

from envfix.catalog.imports import distribution_of
from envfix.catalog.packages import torch_family
from envfix.catalog.release_dates import release_dates
from envfix.model.plan import PlanChange
from envfix.project.entries import Entry, Requirements
from envfix.project.pip_format import parse_entry, unversioned
from envfix.project.repository.files import own_files
from envfix.project.repository.reading import Repository
from envfix.project.specifiers import exact_version
from envfix.solver.as_of import AsOf


@dataclass(frozen=True)
class Addition:
    """A requirement or a constraint that the project's chosen files do not have."""

    entry: Entry
    reason: str
    old: str | None = None
    """The version that failed. None if the package was missing."""
    module: str = ""
    """The import that it provides."""


@dataclass(frozen=True)
class Choices:
    day: date
    python: str
    additions: tuple[Addition, ...] = ()
    loosened: Mapping[str, str] = field(default_factory=dict)
    """The packages whose pins in the project no longer bind, each with the reason. The reason is
    empty if all that is known is that the lock failed."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """The requirements that are not installed, each with the reason."""
    import_paths: tuple[Path, ...] = ()
    """The project's folders that the venv adds to `sys.path`."""
    installs_project: bool = True
    dated_build_tools: bool = True
    remarks: tuple[PlanChange, ...] = ()

    def loosening(self, reasons: Mapping[str, str]) -> "Choices":
        """A package that was loosened before keeps its reason."""
        return replace(self, loosened={**reasons, **self.loosened})

    def leaving_out(self, reasons: Mapping[str, str]) -> "Choices":
        return replace(self, left_out={**reasons, **self.left_out})

    def adding(self, *additions: Addition) -> "Choices":
        return replace(self, additions=(*self.additions, *additions))

    def requirements(self, repository: Repository) -> Requirements:
        own = repository.requirements
        # A limit on another package's dependency must not keep it there once nothing needs it.
        limits = [a.entry for a in self.additions if a.old and a.entry.name not in torch_family()]
        entries = [*map(self._in_force, own.entries)]
        entries += [
            a.entry if a.old else self._in_force(a.entry)
            for a in self.additions
            if a.entry not in limits
        ]
        if self.installs_project and repository.metadata.needs_build:
            entries.append(parse_entry("-e .", str(repository.root), base=repository.root))
        return replace(
            own,
            entries=[entry for entry in entries if entry.name not in self.left_out],
            constraints=[*map(self._in_force, own.constraints), *limits],
        )

    def pins(self, repository: Repository) -> list[Entry]:
        """The project's lines that limit a version. Those of `--with` are the user's, and hold."""
        own = repository.requirements
        entries = [*own.entries, *own.constraints, *(a.entry for a in self.additions if not a.old)]
        return [e for e in entries if e.place and e.specifier]

    def as_of(self, repository: Repository) -> AsOf:
        preferred = dict(repository.locked)
        for entry in self.pins(repository):
            if entry.name in self.loosened and (version := _wanted(entry, self.day)):
                preferred[str(entry.name)] = (version,)
        return AsOf(self.day, preferred)

    def _in_force(self, entry: Entry) -> Entry:
        if entry.place and entry.requirement and entry.name in self.loosened:
            return replace(unversioned(entry), written=entry.written)
        return entry


def _wanted(entry: Entry, day: date) -> str | None:
    """The release that a pin stood for."""
    if exact := exact_version(entry):
        return exact.public
    allowed: list[Version] = list(entry.specifier.filter(release_dates(str(entry.name))))
    return next(map(str, AsOf(day).ordered(str(entry.name), allowed)), None)


def undeclared_imports(repository: Repository) -> Iterator[Addition]:
    """For each import that the entry points reach and no chosen file provides."""
    own, seen = own_module_names(repository.root), set()
    given = {entry.name for entry in repository.requirements.entries}
    for found in repository.imports:
        # A module of the project's own may only seem to be missing. The import will tell.
        if (
            found.module in seen
            or found.top in own
            or repository.dependencies.declares(found.module)
        ):
            continue
        seen.add(found.module)
        addition = addition_for(repository, found.module, str(found.place))
        if addition and addition.entry.name not in given:
            given.add(addition.entry.name)
            yield addition


def addition_for(repository: Repository, module: str, importer: str) -> Addition | None:
    """From the project's other files, or the table of well-known names. Never a guess."""
    what = f"{importer} imports `{module.partition('.')[0]}`"
    if entry := repository.dependencies.named_elsewhere(module):
        return Addition(entry, f"{what}, and {entry.origin} names it", module=module)
    if name := distribution_of(module):
        reason = f"{what}, and no dependency file names it"
        return Addition(parse_entry(name, importer), reason, module=module)
    return None


def own_module_names(root: Path) -> dict[str, Path]:
    """The top-level modules anywhere in the project, each with the folder that holds it."""
    names: dict[str, Path] = {}
    files = [path for path in own_files(root) if path.suffix == ".py"]
    packages = {path.parent for path in files if path.name == "__init__.py"}
    for path in files:
        module = path.parent if path.parent in packages else path.with_suffix("")
        if module.parent not in packages and module != root:
            names.setdefault(module.name, module.parent)
    # A script named after a package, such as `tools/onnx.py`, is hardly what others import.
    return {n: f for n, f in names.items() if not distribution_of(n) or os.path.isdir(f / n)}
