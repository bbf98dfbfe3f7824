"""Keep a pin from the platforms and the Pythons that the project serves in another way."""

import json
from collections.abc import Mapping
from pathlib import Path

from packaging.markers import Marker

from envfix.catalog.builds import PLATFORMS
from envfix.catalog.packages import torch_family
from envfix.model.torch_build import TorchBuild
from envfix.model.versions import python_minor, within
from envfix.pinning.view import ProjectForPlatform
from envfix.project import markers
from envfix.project.change import Scope
from envfix.project.pythons import allows_python
from envfix.project.specifiers import specifier_of


def scope_for(
    project: ProjectForPlatform,
    build: TorchBuild,
    versions: Mapping[str, str],
    marker: Marker | None,
) -> Scope:
    """For a pin on a line that has this marker."""
    tests = [
        *_platform_tests(project, build, versions, marker),
        *_python_tests(project, build, marker),
    ]
    return Scope(
        " and ".join(f"{variable} {yes} '{value}'" for variable, yes, _, value in tests),
        " or ".join(f"{variable} {no} '{value}'" for variable, _, no, value in tests),
    )


def _platform_tests(
    project: ProjectForPlatform,
    build: TorchBuild,
    versions: Mapping[str, str],
    marker: Marker | None,
) -> list[tuple[str, str, str, str]]:
    """A line is split only where the pin would break what the file says for another platform."""
    found = project.found
    clashing = [
        *(source.marker for source in found.sources if source.package in torch_family()),
        *(
            entry.marker
            for entry in (*found.entries, *found.constraints)
            if entry.name in versions and entry.name
            if build.source == "pytorch"
            or not within(versions[entry.name], str(specifier_of(entry)))
        ),
    ]
    elsewhere = [other for other in clashing if not markers.holds(other, project.where)]
    variables = set()
    for os, arch in (*PLATFORMS, ("macos", "aarch64")):
        where = markers.environment(os, arch, project.python)
        if markers.holds(marker, where) and any(markers.holds(m, where) for m in elsewhere):
            variables.add("sys_platform" if os != build.os else "platform_machine")
    return [(name, "==", "!=", project.where[name]) for name in sorted(variables, reverse=True)]


def _python_tests(
    project: ProjectForPlatform, build: TorchBuild, marker: Marker | None
) -> list[tuple[str, str, str, str]]:
    """uv and Poetry lock for every Python that the project allows, and fail if one has no torch."""
    if not project.found.is_pyproject:
        return []
    floor = min(map(python_minor, build.pythons))
    older = [version for version in project.found.pythons or () if python_minor(version) < floor]
    if any(markers.holds(marker, markers.environment(build.os, build.arch, v)) for v in older):
        return [("python_version", ">=", "<", f"3.{floor}")]
    return []


def poetry_python_limits(
    project: ProjectForPlatform, build: TorchBuild, versions: Mapping[str, str]
) -> list[str]:
    """Poetry, unlike uv, refuses to lock a package that rules out a Python which the project
    allows. Triton rules out those that its torch has no wheels for.
    """
    if project.found.format != "poetry":
        return []
    facts = json.loads((Path(__file__).parent / "data/pythons.json").read_bytes())
    ceiling = max(map(python_minor, build.pythons)) + 1
    has_triton = build.cuda or build.source == "pypi"  # the lock holds Linux's wheels too
    capped = has_triton and within(str(build.version), facts["torch_with_capped_triton"])
    limits = [f"<3.{ceiling}"] if capped and allows_python(project.found, f"3.{ceiling}") else []
    return limits + [
        f"!={row['python']}"
        for row in facts["excluded"]
        if row["package"] in versions and within(versions[row["package"]], row["versions"])
        if allows_python(project.found, row["python"].rpartition(".")[0])
    ]
