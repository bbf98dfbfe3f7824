"""The steps of a lock: find torch, fit the other CUDA packages, and add the build recipes."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from envfix.catalog.packages import torch_family
from envfix.errors import InputError, RefusalError
from envfix.index.settings import Indexes
from envfix.index.uv import NoSolutionError
from envfix.model.plan import Package, Plan
from envfix.project.requirements import Requirements
from envfix.solver.choose import Request
from envfix.solver.compiled import with_recipes
from envfix.solver.compiler import Compiler
from envfix.solver.constraints import Constraints
from envfix.solver.fallback import without_fallback
from envfix.solver.frameworks import FrameworkSolver
from envfix.solver.host_checks import check_without_torch
from envfix.solver.lock import Lock, Locker
from envfix.solver.newer import newer_torch
from envfix.solver.prebuilt import WheelPages
from envfix.solver.refusal import survey_or_refuse
from envfix.solver.search import Search

if TYPE_CHECKING:
    from envfix.solver.cutoffs import Cutoffs


@dataclass
class Locking:
    request: Request
    requirements: Requirements
    indexes: Indexes
    out: Path
    previous: Plan | None
    progress: Callable[[str], None]
    cutoffs: "Cutoffs | None"
    scratch: str
    _latest: Locker = field(init=False)
    """The one that locked last, and so has already fetched the sources."""

    def run(self) -> Lock:
        compiler = self._locker(self.request.constraints).compiler
        lock = FrameworkSolver(self.request, self._lock, compiler, self.progress).run()
        if self.request.builds:
            lock = with_recipes(self._latest, lock, self._kept_packages)
        return replace(lock, findings=(*lock.findings, *self._pages.unreachable.values()))

    @property
    def _kept_packages(self) -> tuple[Package, ...]:
        return self.previous.packages if self.previous else ()

    @cached_property
    def _pages(self) -> WheelPages:
        return WheelPages(self.indexes)

    def _locker(self, constraints: Constraints, preferred: Sequence[Package] = ()) -> Locker:
        request = replace(self.request, constraints=constraints)
        folder = Path(tempfile.mkdtemp(dir=self.scratch)).resolve()
        options, logins = self.requirements.options, self.requirements.logins
        compiler = Compiler(
            request.hosts, request.python, self.indexes, options, preferred, folder, self.cutoffs
        )
        locker = Locker(request, compiler, self.out.resolve(), logins, self._pages)
        compiler.off_index = locker.off_index()
        return locker

    def _lock(self, constraints: Constraints) -> Lock:
        if self.request.no_torch and (lock := self._without_torch(constraints)):
            return lock
        lock = self._with_torch(constraints)
        if not lock.rejected or self.request.as_of:
            return lock
        compiler = self._locker(constraints).compiler
        return without_fallback(lock, constraints, self._with_torch, compiler)

    def _without_torch(self, constraints: Constraints) -> Lock | None:
        """None if a requirement brings torch."""
        if not (constraints.others or constraints.names):
            raise InputError(
                "with `--no-torch` and no requirement for this system, there is nothing to lock"
            )
        self._latest = self._locker(constraints, self._kept_packages)
        try:
            lock = self._latest.lock_without_torch()
        except NoSolutionError as conflict:
            message = f"the requirements cannot all hold:\n{conflict.message}"
            raise RefusalError(message, "loosen or remove one of these requirements") from conflict
        if lock:
            check_without_torch(self._latest.request, lock.stack)
        return lock

    def _with_torch(self, constraints: Constraints) -> Lock:
        request = replace(self.request, constraints=constraints)
        found, _ = survey_or_refuse(request)
        before = self.previous.stack.torch if self.previous else None
        fitting = found.sound or found.last_resorts
        kept = next((build for build in fitting if before and build.key == before.key), None)
        preferred = [p for p in self._kept_packages if kept or p.name not in torch_family()]
        self._latest = self._locker(constraints, preferred)
        build, lock = Search(self._latest, found, kept, self.progress).run()
        # The lock has shown that the wheel is there, and which separate libraries it pins.
        torch = lock.stack.torch or build
        shown = {"exists", "pythons", *(n.lower() for n, c in torch.libraries.items() if c.package)}
        torch = replace(torch, inferred=tuple(fact for fact in torch.inferred if fact not in shown))
        dated = request.as_of and request.as_of.target("torch")
        notes = [] if dated else newer_torch(self._latest.compiler, request, build)
        return replace(
            lock,
            stack=replace(lock.stack, torch=torch),
            findings=(*lock.findings, *notes),
            rejected=found.rejected_before(build),
        )
