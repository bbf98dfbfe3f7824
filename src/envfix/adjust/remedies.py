"""The changes that may mend a failed import or a failed build, the smallest first."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from packaging.version import Version

from envfix.adjust.choices import Addition, Choices, addition_for, own_module_names
from envfix.adjust.locking import ProjectLocker
from envfix.adjust.proof import ImportCheck
from envfix.extensions.parts.running import CompileError
from envfix.index.uv import BuildFailedError
from envfix.model.plan import PlanChange
from envfix.model.versions import python_minor
from envfix.project.pip_format import parse_entry
from envfix.project.repository.imports import find_module
from envfix.project.repository.setup_files import read_setup
from envfix.skew.clash import PYTHON
from envfix.skew.pins import find_pins
from envfix.skew.site import SitePackages
from envfix.solver.as_of import today
from envfix.solver.dated import wheel_releases

_NEWER_SYNTAX = ("object is not subscriptable", "unsupported operand type(s) for |")


@dataclass(frozen=True)
class FailedBuild:
    package: str
    version: str
    """Both are empty where uv does not know them, as for a folder."""
    last_line: str

    @classmethod
    def of(cls, error: BuildFailedError | CompileError) -> "FailedBuild":
        if isinstance(error, CompileError):
            return cls(error.package, "", f"see `{error.log}`")
        found = re.match(r"([a-z0-9-]+)(?:==(\S+)| @)", error.requirement or "")
        return cls(found[1] if found else "", (found[2] or "") if found else "", error.last_line)


def import_remedies(
    check: ImportCheck,
    choices: Choices,
    site: SitePackages,
    locker: ProjectLocker,
    pythons: Sequence[str],
) -> Iterator[Choices]:
    """`pythons` are those that the venv may change to."""
    clash = check.clash
    if clash and clash.kind in ("absent", "module"):
        yield from _missing_module(check, choices, locker)
    if clash and clash.kind != "absent":
        cutoffs = locker.cutoffs(choices)
        for pin in find_pins(clash, site, cutoffs.reader, choices.day):
            entry = parse_entry(pin.requirement, check.where or check.name)
            yield choices.adding(Addition(entry, pin.reason, site.versions.get(pin.package)))
    needs_newer = check.error == "SyntaxError" or any(
        s in check.traceback[-200:] for s in _NEWER_SYNTAX
    )
    if needs_newer or (clash and clash.provider == PYTHON):
        now = python_minor(choices.python)
        # One step back and the newest that is near reach what was removed and what was added.
        older = [p for p in pythons if python_minor(p) < now and not needs_newer]
        newer = sorted(
            (p for p in pythons if now < python_minor(p) <= now + 2), key=python_minor, reverse=True
        )
        for side in (older, newer):
            for python in islice(filter(locker.interpreters.obtain, side), 1):
                remark = PlanChange("python", choices.python, python, check.detail)
                yield replace(choices, python=python, remarks=(*choices.remarks, remark))


def _missing_module(
    check: ImportCheck, choices: Choices, locker: ProjectLocker
) -> Iterator[Choices]:
    repository, clash = locker.repository, check.clash
    assert clash
    top, root = clash.module.partition(".")[0], repository.root
    importer = clash.caller or check.where or check.name
    holding = (f for f in repository.metadata.import_folders if find_module(top, [f]))
    folder = next(holding, None) or own_module_names(root).get(top)
    if folder and not clash.caller and folder not in choices.import_paths:
        own = [folder, folder.parent] if folder.name == "src" else [folder]
        for place in (
            p for p in own if p != root and (read_setup(p) or os.path.isfile(p / "pyproject.toml"))
        ):
            line = f"./{place.relative_to(root).as_posix()}"
            reason = f"{importer} imports `{top}`, which is the package in this folder"
            yield choices.adding(Addition(parse_entry(line, importer, base=root), reason))
        if clash.kind == "absent":
            reason = f"{importer} imports it, so the venv adds the folder `{folder}` to `sys.path`"
            remarks = (*choices.remarks, PlanChange(top, None, f"{folder}/{top}", reason))
            yield replace(choices, import_paths=(*choices.import_paths, folder), remarks=remarks)
    addition = addition_for(repository, clash.module, importer) if clash.kind == "absent" else None
    listed = {entry.line for entry in choices.requirements(repository).entries}
    if addition and addition.entry.line not in listed:
        yield choices.adding(replace(addition, module=""))


def build_remedies(
    build: FailedBuild, choices: Choices, locker: ProjectLocker
) -> Iterator[Choices]:
    repository, name, cutoffs = locker.repository, build.package, locker.cutoffs(choices)
    failed = f"{name} {build.version}"
    if build.version:
        for release in islice(wheel_releases(name, build.version, locker.hosts[0], cutoffs), 1):
            sign = ">=" if release.version > Version(build.version) else "<="
            reason = f"{failed} failed to build, and {release.version} is the nearest with a wheel"
            entry = parse_entry(f"{name}{sign}{release.version}", "a failed build")
            yield choices.adding(Addition(entry, reason, build.version))
    if choices.dated_build_tools and choices.day < today():
        yield replace(choices, dated_build_tools=False)
    is_project = name == repository.metadata.name or (not name and repository.metadata.is_package)
    if is_project and choices.installs_project:
        reason = (
            f"its build failed ({build.last_line}), so the venv only adds its folder to `sys.path`"
        )
        remark = PlanChange(name or str(repository.root), name or ".", None, reason)
        paths = (*choices.import_paths, *repository.metadata.import_folders)
        yield replace(
            choices, installs_project=False, import_paths=paths, remarks=(*choices.remarks, remark)
        )
    if build.version:
        for release in cutoffs.reader.usable(name)[-1:]:
            if release.version > Version(build.version):
                reason = f"{failed} could not be built, and {release.version} is its newest release"
                entry = parse_entry(f"{name}>={release.version}", "a failed build")
                yield replace(choices, dated_build_tools=False).adding(
                    Addition(entry, reason, build.version)
                )
    rest = tuple(a for a in choices.additions if not (a.module and a.entry.name == name))
    if rest != choices.additions:  # the entry points that do not import it can still work
        yield replace(choices, additions=rest)
    own = [entry for entry in repository.requirements.entries if entry.name == name and entry.place]
    if own and not repository.dependencies.is_imported(name, repository.imports):
        reason = f"its build failed ({build.last_line}), and no entry point imports it"
        yield choices.leaving_out({name: reason})
