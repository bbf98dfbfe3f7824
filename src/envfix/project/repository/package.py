"""What a project says of itself in `pyproject.toml`, `setup.py` and `setup.cfg`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from envfix.project import poetry
from envfix.project.entries import Requirements
from envfix.project.pyproject import dynamic_files, requires_python
from envfix.project.repository.setup_files import SetupCall, read_setup
from envfix.project.requirements import read_project
from envfix.project.toml_file import TomlFile, pyproject_in


@dataclass(frozen=True)
class ProjectMetadata:
    root: Path
    toml: TomlFile
    setup: SetupCall | None

    @classmethod
    def read(cls, root: Path) -> "ProjectMetadata":
        toml = pyproject_in(root) or TomlFile(root / "pyproject.toml", "")
        return cls(root, toml, read_setup(root))

    @property
    def name(self) -> str | None:
        names = [self.toml.get((*table, "name"), str) for table in (("project",), poetry.TABLE)]
        name = next(filter(None, names), None) or (self.setup.name if self.setup else None) or ""
        return canonicalize_name(name) if re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.A) else None

    @property
    def is_package(self) -> bool:
        """Many applications have a `[project]` table only to list their dependencies."""
        switches = (("tool", "uv", "package"), (*poetry.TABLE, "package-mode"))
        if any(self.toml.find(key) is False for key in switches):
            return False
        module = (self.name or "").replace("-", "_")
        has_code = any(os.path.isfile(f / module / "__init__.py") for f in self.import_folders)
        builds = self.toml.find(("build-system",)) or self.toml.find(("tool", "setuptools"))
        return bool(self.setup or (self.name and (builds or self.scripts or has_code)))

    @property
    def needs_build(self) -> bool:
        """Its name, its dependencies or how to compile it are known only to its own build."""
        unread = self._is_dynamic and not self.setup
        return self.is_package and bool(
            unread or not self.name or (self.setup and self.setup.needs_build)
        )

    @property
    def scripts(self) -> list[str]:
        tables = (self.toml.get((*t, "scripts"), dict) for t in (("project",), poetry.TABLE))
        lines = [f"{name} = {target}" for table in tables for name, target in table.items()]
        return [*lines, *filter(str.strip, self.setup.scripts if self.setup else ())]

    @property
    def import_folders(self) -> list[Path]:
        """Where its own modules are found once it is installed."""
        setuptools = self.toml.get(("tool", "setuptools"), dict)
        packages = setuptools.get("packages")
        key = ("tool", "setuptools", "packages", "find", "where")
        where = self.toml.get(key, list) if isinstance(packages, dict) else []
        named = [self.setup and self.setup.source_folder, *where, "src"]
        named.append(self.toml.get(("tool", "setuptools", "package-dir", ""), str))
        folders = [self.root, *(self.root / name for name in named if isinstance(name, str))]
        return [folder for folder in dict.fromkeys(folders) if os.path.isdir(folder)]

    @property
    def _is_dynamic(self) -> bool:
        dynamic = "dependencies" in self.toml.get(("project", "dynamic"), list)
        return dynamic and not dynamic_files(self.toml) and not poetry.manages(self.toml)

    def requirements(self, extras: Sequence[str] = ()) -> Requirements:
        in_toml = any(self.toml.find(key) for key in (("project",), poetry.TABLE))
        if in_toml and not self._is_dynamic:
            found = read_project(self.toml.path, extras)
            # uv and Poetry install the tools for development too, which no program needs.
            asked = set(map(canonicalize_name, extras))
            tools = {s for s in found.sections if re.fullmatch(r"dev|tests?|docs?|lint", s)} - asked
            if found.entries or found.optional or not self.setup:
                return replace(
                    found,
                    entries=[entry for entry in found.entries if entry.section not in tools],
                    optional=[*found.optional, *(e for e in found.entries if e.section in tools)],
                    sections=[section for section in found.sections if section not in tools],
                    notes=[note for note in found.notes if not note.quiet],
                )
        path = self.root / ("setup.py" if os.path.isfile(self.root / "setup.py") else "setup.cfg")
        listed = [self.setup.requirements(path, extras)] if self.setup else []
        return Requirements.join([*listed, requires_python(self.toml)])
