"""Judge a dependency file from the catalog: is torch pinned, and does what it installs fit?"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from envfix.catalog.builds import PLATFORMS, builds, with_pins
from envfix.catalog.packages import companions, torch_family
from envfix.errors import InputError, RefusalError
from envfix.judge.platform import judge_platform
from envfix.model.finding import Category, Finding, UnfitError, errors_in, worst_first
from envfix.model.host import Host
from envfix.model.stack import Stack
from envfix.model.torch_build import TorchBuild
from envfix.pinning.load import load
from envfix.pinning.loosen import loosen
from envfix.pinning.options import PinOptions
from envfix.pinning.view import FOREIGN, ProjectForPlatform
from envfix.project.entries import listing
from envfix.project.specifiers import lower_bounds
from envfix.project.torch_index import torch_url
from envfix.solver.choose import Request, survey
from envfix.solver.moves import PinMove
from envfix.solver.refusal import explain_refusal

UNPINNED = "unpinned"
NOT_JUDGED = "not-judged"


def check_file(path: Path, hosts: Sequence[Host], python: str | None) -> list[Finding]:
    """Offline, worst first. `path` may be a folder, or `pyproject.toml[extra,group]`.

    Without `python`, it is the project's own, or else the one that runs envfix.
    """
    projects = (load(path, group, python) for group in by_platform(hosts))
    return worst_first(finding for project in projects for finding in check_project(project))


def by_platform(hosts: Sequence[Host]) -> list[list[Host]]:
    groups: dict[tuple[str, str], list[Host]] = {}
    for host in hosts:
        groups.setdefault((host.os, host.arch), []).append(host)
    return list(groups.values())


def holds(findings: Sequence[Finding]) -> bool:
    """Whether the file is pinned to a build that is known to fit."""
    return not any(f.severity == "error" or f.rule in (UNPINNED, NOT_JUDGED) for f in findings)


def check_project(project: ProjectForPlatform) -> list[Finding]:
    if reason := beyond_catalog(project):
        summary = f"the build of torch could not be checked: {reason}"
        fix = "install it, then run `envfix check --env VENV`, which reads its binaries"
        return [Finding(NOT_JUDGED, "unknown", "note", summary, fix), *project.found.notes]
    plain = plain_build(project)
    findings = [*_fit(project, plain), *_looseness(project, plain)]
    return worst_first([*findings, *project.found.notes, *_unchecked(project)])


def beyond_catalog(project: ProjectForPlatform) -> str | None:
    """Why the catalog cannot tell what torch this is."""
    places = [entry.origin for entry in project.named("torch") if entry.location]
    places += [str(source.place) for source in project.explicit_sources("torch")]
    if FOREIGN in project.channels("torch"):
        return f"{places[0]} takes it from a URL or an index that is not PyTorch's"
    try:
        constraints = project.request.constraints
    except InputError as error:
        return error.message
    releases = {build.version for platform in PLATFORMS for build in builds(*platform)}
    if not any(constraints.allows("torch", str(release)) for release in releases):
        floors = [floor for entry in project.named("torch") for floor in lower_bounds(entry)]
        if any(floor >= max(releases) or floor.is_prerelease for floor in floors):
            return f"the catalog knows no `torch{constraints.specifiers['torch']}`"
    return None


def plain_build(project: ProjectForPlatform) -> TorchBuild | None:
    """What `pip install`, `uv sync` or `poetry install` would get, with no thought of the GPU."""
    if any(entry.name == "torch" for entry in project.found.leaving_conda):
        return None
    constraints, kinds = project.request.constraints, project.request.kinds
    # A companion with a version holds torch back. One without follows it.
    names = tuple(name for name in constraints.names if constraints.specifiers.get(name))
    reached = (
        build
        for build in project.reachable_builds()
        if not replace(constraints, names=names).mismatch(build, True)
        if not any(any(judge_platform("torch", build.platform, k, project.python)) for k in kinds)
    )
    locked = project.locked_torch
    return max(
        reached, key=lambda b: (b.wheel_version in locked, Version(b.wheel_version)), default=None
    )


def missing_moves(
    project: ProjectForPlatform, request: Request, build: TorchBuild, present: Sequence[str]
) -> list[PinMove]:
    """The limits that an advisory puts on other packages, and that the file lacks."""
    return [
        move
        for move in request.moves(build)[0]
        if not move.overrides_torch and (move.adds or move.package in present)
        if not project.keeps_within(move.package, move.specifier)
        or (move.adds and not project.requires(move.package))
    ]


def held_back(request: Request, build: TorchBuild, pins: Mapping[str, str]) -> dict[str, str]:
    """The companions on the default index whose newest release does not suit a build, each with
    the one that does.
    """
    names = {*request.constraints.names, *pins} - torch_family() - request.constraints.elsewhere
    return {
        name: pins.get(name, best)
        for name, companion in companions().items()
        if name in names and companion.table_decides and (best := request.release(name, build))
        if best != request.constraints.known_releases(name)[-1]
    }


def _fit(project: ProjectForPlatform, plain: TorchBuild | None) -> Iterator[Finding]:
    request = project.request
    judged = request.judge_locked(_as_pinned(project, plain)) if plain else []
    if plain and (errors_in(judged) or survey(request).best):
        fix = _way_out(project) if errors_in(judged) else ""
        for finding in judged:
            summary = f"a plain install gets torch {plain.name}: {finding.summary}"
            blamed = replace(finding, summary=summary, fix=fix, changes_packages=True)
            yield blamed if finding.severity == "error" else finding
    elif not survey(request).best:
        refusal = explain_refusal(request)
        category: Category = "arch-unsupported" if project.for_other_vendor else "abi-mismatch"
        faults = refusal.findings if isinstance(refusal, UnfitError) else ()
        fault = faults[0] if faults else Finding("no-build", category, "error", "", subject="torch")
        summary = re.sub(r"\n\s*", "; ", refusal.message.replace("\n ", ":", 1))
        yield replace(fault, summary=summary, fix=_way_out(project), changes_packages=True)


def _way_out(project: ProjectForPlatform) -> str:
    if project.for_other_vendor:
        return "use the project's file for NVIDIA GPUs, or run `envfix pin --upgrade`"
    try:
        loosen(project, project.found, PinOptions())
    except RefusalError as refusal:
        return "; ".join(refusal.hint.splitlines())
    return "run `envfix pin`, which pins a build that fits"


def _as_pinned(project: ProjectForPlatform, build: TorchBuild) -> Stack:
    names = {entry.name for entry in project.required if entry.name and not entry.location}
    exact = {name: version.public for name in names if (version := project.exact(name))}
    return with_pins(Stack.of(build), {**build.pins, **exact, **project.request.constraints.wheels})


def _looseness(project: ProjectForPlatform, plain: TorchBuild | None) -> Iterator[Finding]:
    def loose(summary: str) -> Finding:
        return Finding(UNPINNED, "unknown", "warning", summary, "run `envfix pin`", True)

    request = project.request
    from_conda = [entry for entry in project.found.leaving_conda if entry.name in torch_family()]
    if from_conda:
        names = ", ".join(dict.fromkeys(str(entry.name) for entry in from_conda))
        yield loose(
            f"{from_conda[0].origin}: conda installs {names}. PyTorch no longer publishes conda "
            "packages, and envfix knows only the wheels"
        )
        return
    if not project.named("torch"):
        yield loose(f"`{project.path}` does not name torch, so an install may get any build of it")
    elif names := ", ".join(name for name in project.family if not project.exact(name)):
        now = f"; today that is torch {plain.name}" if plain else ""
        yield loose(f"`{project.path}` does not pin {names}, so an install takes the newest{now}")
    if not plain:
        if survey(request).best:
            summary = f"the torch that `{project.path}` asks for is on none of its indexes"
            yield replace(loose(summary), category="library-missing")
        return
    for entry in (entry for name in project.family for entry in project.unusable_wheels(name)):
        summary = f"{entry.origin}: this wheel is for another Python or platform"
        yield replace(loose(summary), category="toolchain", severity="error")
    unsure = [n for n in project.family if project.exact(n) and not project.comes_from(n, plain)]
    if unsure:
        yield loose(
            f"an install may take {', '.join(unsure)} from an index that does not have the builds "
            f"for torch {plain.name}"
        )
    for name, version in held_back(request, plain, plain.pins).items():
        yield loose(f"the newest {name} does not work with torch {plain.name}, but {version} does")
    for move in missing_moves(project, request, plain, request.constraints.names):
        advice = move.finding(locked=False)
        yield replace(
            loose(f"the file needs the line `{move.line}`: {advice.summary}"),
            category=advice.category,
        )


def _unchecked(project: ProjectForPlatform) -> Iterator[Finding]:
    def note(rule: str, summary: str, fix: str = "") -> Finding:
        return Finding(rule, "unknown", "note", summary, fix)

    if not any(host.gpus or host.cpu_only for host in project.hosts):
        yield note("no-gpu", "no GPU was found, so no kernels were checked", "pass `--gpu`")
    known = {"torch", *companions()}
    others = [e.name or e.written for e in project.required if e.name not in known or e.location]
    if others:
        names = listing(list(dict.fromkeys(others)), 3)
        summary = f"envfix did not check that this torch works with {names}"
        yield note("other-requirements", summary, "run `envfix pin --diff`, which asks the index")
    for source in project.found.sources:
        page = torch_url(source.url)
        if source.package or source.kind == "fallback":
            continue
        if page and page.channel and page.channel.startswith(("nightly/", "test/")):
            yield note("prerelease", f"{source.place}: the catalog has no {page.channel} builds")
        elif page and source.kind != "links":
            yield note(
                "shared-index",
                f"{source.place}: this lets PyTorch's index serve every package, so uv takes its "
                "outdated copies of common ones, such as `tqdm`",
            )
        elif not page and source.kind != "default":
            yield note("other-index", f"{source.place}: torch was not looked for on this index")
