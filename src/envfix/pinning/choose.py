"""Choose the build to pin: the one that changes least of what the project says."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from envfix.errors import EnvfixError, OutsideError, RefusalError
from envfix.index.settings import Indexes
from envfix.model.finding import Finding, Severity
from envfix.model.plan import Plan
from envfix.model.torch_build import TorchBuild
from envfix.model.versions import release_of
from envfix.pinning.check import plain_build
from envfix.pinning.loosen import loosen
from envfix.pinning.options import PinOptions
from envfix.pinning.view import DEFAULT, ProjectForPlatform
from envfix.project.entries import Entry, Requirements, listing
from envfix.project.mistakes import is_missing
from envfix.project.pip_format import local_path, rebased
from envfix.project.requirements import private_sources
from envfix.project.torch_index import torch_url
from envfix.solver import planner
from envfix.solver.choose import Request, survey
from envfix.solver.compiler import CompileInput, Compiler
from envfix.solver.constraints import Constraints
from envfix.solver.releases import limits

UNCONFIRMED = "unconfirmed"


@dataclass(frozen=True)
class Chooser:
    project: ProjectForPlatform
    options: PinOptions
    indexes: Indexes | None
    """None keeps to the catalog."""
    progress: Callable[[str], None]

    def choose(self) -> tuple[Plan, Request]:
        found, skipped = self._solvable()
        found, request, moved = loosen(self.project, found, self.options)
        for attempt in self._preferences(request, moved):
            try:
                return self._settle(attempt, found, skipped), request
            except RefusalError:
                continue
        return self._settle(request, found, skipped), request

    def _solvable(self) -> tuple[Requirements, list[str]]:
        """Without a lock, only the indexes are contacted. Returns what is left out."""
        found = with_local_paths(self.project)
        if self.options.lock:
            return found, []
        names = {e.name for e in found.entries if not _is_at_hand(e)}
        names |= {source.package for source in private_sources(found)}
        kept: list[Entry] = []
        skipped: list[Entry] = []
        for entry in found.entries:
            is_kept = _is_at_hand(entry) and not (entry.name and entry.name in names)
            (kept if is_kept else skipped).append(entry)
        unchecked = [e.name or e.written for e in skipped if self.project.applies(e)]
        return replace(found, entries=kept), list(dict.fromkeys(unchecked))

    def _preferences(self, request: Request, moved: bool) -> Iterator[Request]:
        """Narrower requests that change less, the least first."""
        project, found = self.project, survey(request)
        if self.options.upgrade:
            return
        written, locked = project.request.constraints, project.locked_torch
        plain = plain_build(project)
        fitting = (*found.sound, *found.last_resorts)
        if plain and plain in fitting and (project.exact("torch") or plain.wheel_version in locked):
            yield limited_to(request, plain)
        pool = list(found.sound)
        old = [b.version for b in found.ranked if written.allows("torch", str(b.version))]
        if moved and old and pool:
            newer = [build.version for build in pool if build.version >= max(old)]
            series = (min(newer) if newer else pool[0].version).release[:2]
            nearest = next(build for build in pool if build.version.release[:2] == series)
            pool = [build for build in pool if build.version == nearest.version]
            request = replace(request, constraints=request.constraints.pinned_to(nearest))
        channels = written.variants or project.channels("torch") - {DEFAULT}
        if same := next((build for build in pool if build.channel in channels), None):
            same_cuda = replace(request.constraints, variants=frozenset([same.variant]))
            yield replace(request, constraints=same_cuda)
        if same := next((build for build in pool if build.variant == project.found.variant), None):
            yield limited_to(request, same)
        if moved:
            yield request

    def _settle(self, request: Request, found: Requirements, skipped: list[str]) -> Plan:
        if not self.indexes:
            return _from_catalog(request, found, "you passed `--offline`", "note")
        try:
            plan, _ = planner.lock_plan(request, found, self.indexes, Path(), None, self.progress)
        except EnvfixError as failure:
            if self.options.lock:
                raise
            return self._without_lock(request, found, failure, self.indexes)
        if skipped:
            summary = f"envfix did not check that this torch works with {listing(skipped, 3)}"
            fix = "pass `--lock`, which also fetches requirements from git and other URLs"
            return _with(plan, Finding(UNCONFIRMED, "unknown", "note", summary, fix))
        return plan

    def _without_lock(
        self, request: Request, found: Requirements, failure: EnvfixError, indexes: Indexes
    ) -> Plan:
        """Go on from the catalog, unless the failure is about torch."""
        constraints, ranked = request.constraints, survey(request)
        reason = " ".join(failure.message.split())
        is_outside = isinstance(failure, OutsideError)
        # If the failure is outside, it may be that of PyTorch's index alone.
        others = replace(request, constraints=Constraints(others=constraints.others))
        fitting = ranked.sound or ranked.last_resorts
        attempt, builds = (request, fitting) if is_outside else (others, ranked.ranked)
        try:
            solution = _solve_others(attempt, found, indexes, builds)
        except EnvfixError:
            return _from_catalog(request, found, reason, "warning")
        if not is_outside:
            raise failure
        if solution:
            brought = constraints.with_transitive(solution)
            torch = f"=={release_of(solution['torch'])}"
            narrowed = replace(brought, specifiers={**brought.specifiers, "torch": torch})
            if survey(replace(request, constraints=narrowed)).best:
                request = replace(request, constraints=narrowed)
        plan = planner.choose_plan(request, found)
        summary = f"envfix could not confirm that the index has these wheels: {reason}"
        return _with(plan, Finding(UNCONFIRMED, "unknown", "warning", summary))


def limited_to(request: Request, build: TorchBuild) -> Request:
    variants = frozenset([build.variant] if build.source == "pytorch" else [])
    constraints = replace(request.constraints.pinned_to(build), variants=variants)
    return replace(request, constraints=constraints, pypi_only=build.source == "pypi")


def with_local_paths(project: ProjectForPlatform) -> Requirements:
    """pip takes a relative path from where it is run: the project's folder, or else this one."""

    def placed(entry: Entry) -> Entry:
        path, folder = local_path(entry), project.path.parent
        marks = ("pyproject.toml", "setup.py")
        there = path and (
            os.path.isfile(folder / path) or any(os.path.isfile(folder / path / m) for m in marks)
        )
        return rebased(entry, folder) if there else entry

    return replace(project.found, entries=list(map(placed, project.found.entries)))


def _is_at_hand(entry: Entry) -> bool:
    """Whether it is on an index or on this machine."""
    url = entry.location or ""
    return ("://" not in url or "file://" in url or bool(torch_url(url))) and not is_missing(entry)


def _solve_others(
    request: Request, found: Requirements, indexes: Indexes, candidates: Sequence[TorchBuild]
) -> dict[str, str]:
    """Solve the other requirements with stand-ins for these builds, on the default index alone."""
    constraints = request.constraints
    if not constraints.others:
        return {}
    with tempfile.TemporaryDirectory(prefix="envfix-") as scratch:
        folder = Path(scratch).resolve()
        compiler = Compiler(request.hosts, request.python, indexes, found.options, (), folder)
        limited = [*constraints.constraint_lines, *limits(constraints, None)]
        index = compiler.stand_ins(candidates)
        inputs = CompileInput(constraints.others, {"torch": "torch"}, index, limited, flat=True)
        return {name: pinned.version for name, pinned in compiler.solve(inputs).items()}


def _from_catalog(request: Request, found: Requirements, reason: str, severity: Severity) -> Plan:
    summary = (
        "envfix chose this build from its catalog alone. It did not check that the index has it, "
        f"or that the other requirements can work with it: {reason}"
    )
    return _with(
        planner.choose_plan(request, found), Finding(UNCONFIRMED, "unknown", severity, summary)
    )


def _with(plan: Plan, finding: Finding) -> Plan:
    others = (f for f in plan.findings if f.rule != "not-locked")
    return replace(plan, findings=(*others, finding))
