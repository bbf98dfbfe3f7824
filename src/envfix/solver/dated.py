"""Lock with the releases of one day."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path

from packaging.version import Version

from envfix.errors import RefusalError
from envfix.extensions.tags import tag_ranks
from envfix.index.pages import Release
from envfix.index.settings import Indexes
from envfix.model.finding import Finding, worst_first
from envfix.model.host import Host
from envfix.model.plan import Package, Plan, PlanChange
from envfix.model.versions import release_of
from envfix.project.entries import Requirements, listing
from envfix.skew.releases import ReleaseReader
from envfix.solver.as_of import today
from envfix.solver.checkouts import with_dated_commit
from envfix.solver.choose import Request
from envfix.solver.cutoffs import Cutoffs, find_python
from envfix.solver.planner import lock_plan

SLIGHTLY_LATER = timedelta(days=730)
_BUILD_TOOLS = ("setuptools", "wheel", "setuptools-scm", "cython", "numpy", "pybind11")


def lock_as_of(
    request: Request,
    requirements: Requirements,
    indexes: Indexes,
    out: Path,
    previous: Plan | None,
    progress: Callable[[str], None],
) -> tuple[Plan, str]:
    """As `lock_plan`, for a request with `as_of`."""
    assert request.as_of
    python, reader = request.python, ReleaseReader(indexes, request.python)
    cutoffs = Cutoffs(request.as_of.day, python, reader, find_python(python, indexes.environ))
    plan, pylock = lock_dated(request, requirements, indexes, out, cutoffs, previous, progress)
    return with_dated_builds(plan, cutoffs), pylock


def lock_dated(
    request: Request,
    requirements: Requirements,
    indexes: Indexes,
    out: Path,
    cutoffs: Cutoffs,
    previous: Plan | None = None,
    progress: Callable[[str], None] = lambda line: None,
) -> tuple[Plan, str]:
    """Without the build tools. `cutoffs` may have served earlier locks."""
    cutoffs.preferred = request.as_of.preferred if request.as_of else {}
    if cutoffs.day < today():
        lines = tuple(with_dated_commit(line, cutoffs.day) for line in request.constraints.others)
        request = replace(request, constraints=replace(request.constraints, others=lines))
    plan, pylock = lock_plan(request, requirements, indexes, out, previous, progress, cutoffs)
    limited, moved = request.constraints, {}
    for package in compiled_packages(plan, cutoffs):
        release = next(
            wheel_releases(package.name, str(package.version), plan.hosts[0], cutoffs), None
        )
        if not (release and release.day and release.version > Version(str(package.version))):
            continue
        if release.day <= cutoffs.day + SLIGHTLY_LATER and limited.allows(
            package.name, str(release.version)
        ):
            reason = (
                f"{package.version} has no wheel for Python {plan.python}, and would be compiled"
            )
            cutoffs.allow(package.name, release.day + timedelta(days=1), reason)
            moved[package.name] = release
    if moved:
        kept = replace(plan, packages=tuple(p for p in plan.packages if p.name not in moved))
        with contextlib.suppress(RefusalError):
            plan, pylock = lock_plan(request, requirements, indexes, out, kept, progress, cutoffs)
    return replace(
        plan,
        as_of=cutoffs.day,
        changes=(*_later_torch(request, plan), *_later_packages(plan, cutoffs)),
        findings=tuple(worst_first([*plan.findings, *_undated(plan, cutoffs)])),
    ), pylock


def compiled_packages(plan: Plan, cutoffs: Cutoffs) -> list[Package]:
    """Those locked as source, although their other releases show that they hold compiled code."""
    sources = [package for package in plan.packages if package.sdist_only and not package.url]
    with ThreadPoolExecutor(8) as pool:
        pages = list(pool.map(cutoffs.reader.every, (package.name for package in sources)))
    return [
        package
        for package, releases in zip(sources, pages, strict=True)
        if any(tag.platform != "any" for r in releases for wheel in r.wheels for tag in wheel.tags)
    ]


def wheel_releases(name: str, version: str, host: Host, cutoffs: Cutoffs) -> Iterator[Release]:
    """Its releases with a wheel for this target: the later ones, going on, then the earlier."""
    locked = Version(version)
    usable = [r for r in cutoffs.reader.usable(name) if has_wheel(r, host, cutoffs.python)]
    yield from (release for release in usable if release.version > locked)
    yield from (release for release in reversed(usable) if release.version < locked)


def has_wheel(release: Release, host: Host, python: str) -> bool:
    supported = tag_ranks(python, [host]).keys()
    return any(wheel.tags & supported for wheel in release.wheels)


def with_dated_builds(plan: Plan, cutoffs: Cutoffs) -> Plan:
    """Keep the tools that build its source packages to the date, too."""
    if not any(package.sdist_only or not package.hashes for package in plan.packages):
        return plan
    limits: dict[str, Version] = {}
    if cutoffs.build_day < today() and not cutoffs.index_is_undated:
        with ThreadPoolExecutor(8) as pool:
            dated = pool.map(
                lambda name: cutoffs.reader.as_of(name, cutoffs.build_day), _BUILD_TOOLS
            )
            limits = {name: v for name, v in zip(_BUILD_TOOLS, dated, strict=True) if v}
    # Older pips apply these limits to the lock itself, so none may be below it.
    for name in (*limits, "torch"):
        if name in plan.stack.pins:
            locked = release_of(plan.stack.pins[name])
            limits[name] = max(locked, limits.get(name, locked))
    return replace(plan, build_constraints=tuple(f"{n}<={v}" for n, v in sorted(limits.items())))


def _later_torch(request: Request, plan: Plan) -> Iterator[PlanChange]:
    as_of, torch = request.as_of, plan.stack.torch
    if not (as_of and torch and (target := as_of.target("torch"))) or target == torch.version:
        return
    if not request.constraints.allows("torch", str(target)) or not target.release[0]:
        return
    passed = [r for r in plan.rejected if Version(r.version) == target and r.rule != "cpu-build"]
    why = (
        f"torch {target}+{passed[0].variant} was passed over: {passed[0].reason}" if passed else ""
    )
    yield PlanChange("torch", str(target), str(torch.version), why or f"no torch {target} fits")


def _later_packages(plan: Plan, cutoffs: Cutoffs) -> Iterator[PlanChange]:
    for name in sorted(cutoffs.moved.keys() & plan.stack.pins.keys() - cutoffs.undated):
        locked = Version(plan.stack.pins[name])
        releases = cutoffs.reader.every(name)
        then = [r.version for r in releases if (r.day or date.max) <= cutoffs.day]
        if then and locked <= then[-1]:
            continue
        if not then:
            reason = f"the index has no release of it from {cutoffs.day} or earlier"
        else:
            reason = f"the other requirements need a later release than those of {cutoffs.day}"
        old = str(then[-1]) if then else None
        yield PlanChange(name, old, str(locked), cutoffs.reasons[name] or reason)


def _undated(plan: Plan, cutoffs: Cutoffs) -> Iterator[Finding]:
    if cutoffs.index_is_undated:
        summary = (
            "the index gives no upload times, so only torch and its companions are those of "
            f"{cutoffs.day}; every other package is the newest that fits"
        )
        fix = "name an index that gives upload times with `--index-url`"
        yield Finding("undated", "unknown", "warning", summary, fix)
    names = cutoffs.undated & plan.stack.pins.keys()
    if names:
        summary = (
            f"these packages have no upload times, so they are not dated: {listing(sorted(names))}"
        )
        yield Finding("undated", "unknown", "note", summary)
