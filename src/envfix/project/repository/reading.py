"""All that `envfix setup` learns from a repository before it runs anything."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from envfix.errors import InputError
from envfix.project.discover import python_version_file
from envfix.project.entries import Requirements
from envfix.project.repository.dependencies import Dependencies
from envfix.project.repository.entry_points import EntryPoint, find_entry_points, named_entry
from envfix.project.repository.history import ProjectDate, project_date
from envfix.project.repository.imports import ThirdPartyImport
from envfix.project.repository.locks import find_lock, read_lock
from envfix.project.repository.package import ProjectMetadata
from envfix.project.repository.readme import read_readme
from envfix.project.repository.submodules import check_submodules
from envfix.project.repository.version_checks import checked_versions
from envfix.project.requirements import read_requirements


@dataclass(frozen=True)
class Repository:
    root: Path
    metadata: ProjectMetadata
    dependencies: Dependencies
    requirements: Requirements
    """With those of `--with`, and without the undeclared imports."""
    entry_points: dict[EntryPoint, list[ThirdPartyImport]]
    date: ProjectDate
    python: tuple[str, str] | None
    """The one version that the project names, and where."""
    lock: Path | None
    locked: dict[str, tuple[str, ...]]

    @property
    def imports(self) -> list[ThirdPartyImport]:
        return [found for imports in self.entry_points.values() for found in imports]


def read_repository(
    root: Path,
    entries: Sequence[str] = (),
    files: Sequence[Path] = (),
    arguments: Sequence[str] = (),
    cpu: bool = False,
) -> Repository:
    """`entries`, `files` and `arguments` are the values of `--entry`, `-r` and `--with`."""
    if not os.path.isdir(root):
        hint = "clone the repository first, and run `envfix setup` in its folder"
        raise InputError(f"`{root}` is not a folder", hint)
    metadata, readme = ProjectMetadata.read(root), read_readme(root)
    folders, scripts = metadata.import_folders, metadata.scripts
    package = metadata.name if metadata.is_package else None
    found = [named_entry(text, root, folders, scripts) for text in dict.fromkeys(entries)]
    found = found or find_entry_points(root, folders, readme, scripts, package)
    if not found:
        raise InputError(
            f"envfix found no Python script or package in `{root}`",
            "name the program with `--entry FILE`, or use `envfix resolve` for a venv alone",
        )
    reached = {entry: entry.imports(folders) for entry in found}
    files = [f if f.exists() or not (root / f).parent.exists() else root / f for f in files]
    dependencies = Dependencies(metadata, readme, files, cpu)
    for module in dict.fromkeys(i.module for imports in reached.values() for i in imports):
        if not dependencies.declares(module):
            dependencies.take_source_of(module)
    dependencies.take_checked(checked_versions(entry.file for entry in found if entry.file))
    given, own = read_requirements(arguments, ()), dependencies.requirements()
    # `--with` outranks what the project asks of the same package, unless it may not apply here.
    names = {entry.name for entry in given.entries if entry.name and not entry.marker}
    own = replace(own, entries=[entry for entry in own.entries if entry.name not in names])
    own = replace(own, notes=[*own.notes, *check_submodules(root, own.entries)])
    python = readme.python and (readme.python[0], str(readme.python[1]))
    if version := python_version_file(root):
        python = version, str(root / ".python-version")
    lock = find_lock(root)
    return Repository(
        root,
        metadata,
        dependencies,
        Requirements.join([own, given]),
        reached,
        project_date(root, [f for f in own.files if f.resolve().is_relative_to(root.resolve())]),
        python,
        lock,
        read_lock(lock) if lock else {},
    )
