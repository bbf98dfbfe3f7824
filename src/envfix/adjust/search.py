"""Lock, install and import, changing one thing after each failure, a bounded number of times."""

import contextlib
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path

from packaging.utils import canonicalize_name

from envfix.adjust.choices import Choices, undeclared_imports
from envfix.adjust.locking import Locked, ProjectLocker
from envfix.adjust.proof import ImportCheck, Prover
from envfix.adjust.pythons import candidate_pythons, declared_python
from envfix.adjust.remedies import FailedBuild, build_remedies, import_remedies
from envfix.environment.locate import Python
from envfix.environment.venv_steps import Venv
from envfix.errors import RefusalError
from envfix.extensions.parts.running import CompileError
from envfix.index.uv import BuildFailedError
from envfix.model.plan import Plan
from envfix.project.entries import Entry
from envfix.project.repository.reading import Repository
from envfix.skew.site import SitePackages
from envfix.smoke.parts.imports import module_of

MAX_INSTALLS = 12
"""For each date."""
MAX_BUILD_RETRIES = 8
MAX_REQUIREMENTS_IMPORTED = 80


@dataclass(frozen=True)
class Attempt:
    locked: Locked
    checks: tuple[ImportCheck, ...]
    """One for each entry point."""
    others: tuple[ImportCheck, ...] = ()
    """What went wrong in importing the requirements that no entry point reaches."""
    gave_up: bool = False
    """The bound on installs ended the search."""

    @property
    def failures(self) -> list[ImportCheck]:
        return [check for check in (*self.checks, *self.others) if check.status == "fail"]

    @property
    def working(self) -> set[str]:
        return {check.name for check in self.checks if check.status != "fail"}

    @property
    def works(self) -> bool:
        return all(check.status != "fail" for check in self.checks)


def requirements_to_import(repository: Repository) -> list[Entry]:
    """A file that lists hundreds is a freeze, most of which the project never imports itself."""
    entries = repository.requirements.entries
    return [e for e in entries if not e.place or len(entries) <= MAX_REQUIREMENTS_IMPORTED]


class VenvTrial:
    """Installs plans into the one venv, and runs the imports there."""

    def __init__(
        self,
        repository: Repository,
        root: Path,
        install: Callable[[Plan, Python | None], object],
        has_gpu: bool,
        progress: Callable[[str], None],
    ) -> None:
        self._repository, self._root, self._install = repository, root, install
        self._has_gpu, self._progress = has_gpu, progress
        self.is_new = not root.exists()
        """This run makes the venv, so it may make it again for another Python."""
        self._plan: Plan | None = None
        self._is_whole = False
        self._before = SitePackages.at(root.glob("lib/python*/site-packages")).versions

    @property
    def installed(self) -> tuple[str, ...]:
        """The packages that this run added or changed."""
        now = self.prover.site.versions
        return tuple(name for name in now if name != "pip" and now[name] != self._before.get(name))

    @property
    def removed(self) -> tuple[str, ...]:
        return tuple(sorted(self._before.keys() - self.prover.site.versions.keys()))

    def install(self, plan: Plan, interpreter: Path | None) -> None:
        if self._is_whole and self._plan == plan:
            return
        if self.is_new and self._plan and self._plan.python != plan.python:
            shutil.rmtree(self._root, ignore_errors=True)
        self._plan, self._is_whole = plan, False
        self._install(plan, Python(plan.python, interpreter))
        self._is_whole = True

    @property
    def prover(self) -> Prover:
        assert self._plan
        venv = Venv(self._root, self._plan.python, [])
        site = SitePackages.at([venv.site])
        return Prover(self._repository.root, venv.python, site, self._has_gpu, self._progress)

    def prove(
        self, first: str = "", is_progress: Callable[[ImportCheck], bool] = bool
    ) -> tuple[ImportCheck, ...] | None:
        """None, without running the rest, if the entry point named `first` made no progress."""
        entries, prover = self._repository.entry_points, self.prover
        checks = prover.prove([pair for pair in entries.items() if pair[0].name == first])
        if not all(map(is_progress, checks)):
            return None
        checks += prover.prove([pair for pair in entries.items() if pair[0].name != first])
        order = [entry.name for entry in entries]
        return tuple(sorted(checks, key=lambda check: order.index(check.name)))

    def prove_others(self) -> tuple[ImportCheck, ...]:
        """The program may import any of its requirements later, as in a function."""
        prover, repository = self.prover, self._repository
        reached = {prover.site.owner(top) for top in {found.top for found in repository.imports}}
        modules = {
            e.name: module
            for e in requirements_to_import(repository)
            if e.name and e.name in prover.site.records and e.name not in reached
            if (module := module_of(prover.site.records[e.name]))
        }
        return tuple(prover.prove_modules(modules))


class Adjuster:
    def __init__(
        self,
        locker: ProjectLocker,
        venv: VenvTrial,
        python: str | None,
        progress: Callable[[str], None],
    ) -> None:
        """`python` is fixed by a flag or by an existing venv."""
        self._locker, self._venv, self._python, self._progress = locker, venv, python, progress
        self._repository = locker.repository
        self._installs = 0
        self._gave_up = False

    def run(self, days: Iterable[date], previous: Plan | None) -> Attempt:
        """Try each day until the entry points import. The best attempt is left installed."""
        best: Attempt | None = None
        refusal: RefusalError | None = None
        for day in days:
            if best and not self._may_help(best, day):
                break
            if best or refusal:
                self._progress(f"Trying again with the releases of {day}")
            try:
                attempt = self._mended(self._start(day, None if best or refusal else previous))
            except RefusalError as error:
                refusal = refusal or error
                continue
            if not best or len(attempt.working) > len(best.working):
                best = attempt
            if best.works:
                break
        if not best:
            assert refusal
            raise refusal
        self._install(best.locked)
        return replace(best, gave_up=self._gave_up)

    def _pythons(self, day: date) -> list[str]:
        return [self._python] if self._python else candidate_pythons(self._repository, day)

    def _start(self, day: date, previous: Plan | None) -> Attempt:
        pythons, declared = self._pythons(day), declared_python(self._repository)
        choices = Choices(day, pythons[0], tuple(undeclared_imports(self._repository)))
        self._installs = 0
        lock = partial(
            self._locker.first, pythons=pythons, declared=bool(declared), previous=previous
        )
        locked = self._lock_and_install(choices, lock)
        return self._attempt(locked, self._venv.prove() or ())

    def _attempt(self, locked: Locked, checks: tuple[ImportCheck, ...]) -> Attempt:
        attempt = Attempt(locked, checks)
        return replace(attempt, others=self._venv.prove_others()) if attempt.works else attempt

    def _lock_and_install(self, choices: Choices, lock: Callable[[Choices], Locked]) -> Locked:
        """Lock and install, working around the builds that fail."""
        candidates, refusal = [choices], None
        failed: FailedBuild | None = None
        for _ in range(MAX_BUILD_RETRIES):
            if not candidates:
                break
            choices = candidates.pop(0)
            try:
                locked = lock(choices)
                choices = locked.choices
                self._install(locked)
                return locked
            except (BuildFailedError, CompileError) as error:
                build = FailedBuild.of(error)
                self._progress(
                    f"{build.package or 'The project'} failed to build: {build.last_line}"
                )
                if not failed or failed.package != build.package:
                    failed, refusal = build, error
                    candidates = list(build_remedies(build, choices, self._locker))
                why = f"{failed.package} {failed.version}".strip() + " cannot be built"
                lock = partial(self._locker.lock_loosening, previous=None, why=why)
            except RefusalError:
                if not failed:
                    raise
        assert refusal
        raise self._locker.naming_lines(refusal, choices)

    def _install(self, locked: Locked) -> None:
        plan = self._locker.installable(locked).plan
        self._venv.install(plan, self._locker.interpreters.find(plan.python))

    def _mended(self, attempt: Attempt) -> Attempt:
        met: set[object] = set()
        while check := next((c for c in attempt.failures if c.cause not in met), None):
            self._progress(f"{check.name} does not import: {check.detail}")
            met.add(check.cause)
            attempt = self._get_past(check, attempt, met) or attempt
        return attempt

    def _get_past(self, check: ImportCheck, attempt: Attempt, met: set[object]) -> Attempt | None:
        """An attempt that gets beyond this failure, and breaks nothing that worked."""
        locked, is_entry = attempt.locked, check in attempt.checks
        if check.library or (not is_entry and not check.clash):
            return None
        self._install(locked)
        pythons = self._pythons(locked.choices.day) if self._venv.is_new and is_entry else []
        remedies = import_remedies(
            check, locked.choices, self._venv.prover.site, self._locker, pythons
        )
        if not is_entry:
            remedies = filter(partial(self._spares_the_project, check, locked.choices), remedies)

        def is_progress(new: ImportCheck) -> bool:
            return new.status != "fail" or (new.cause not in met and new.step >= check.step)

        def candidates() -> Iterator[tuple[Choices, Callable[[Choices], Locked]]]:
            against_pins = []
            for choices in remedies:
                try:
                    new = self._locker.lock(choices, locked.plan)
                    yield choices, lambda _, new=new: new  # type: ignore[misc]
                except RefusalError:
                    against_pins.append(choices)
            # Only an entry point's import is reason enough to give up a pin.
            for choices in against_pins if is_entry else ():
                why = choices.additions[-1].reason if choices.additions else check.detail
                yield choices, partial(self._locker.lock_loosening, previous=locked.plan, why=why)

        for choices, lock in candidates():
            if self._installs >= MAX_INSTALLS:
                self._gave_up = True
                return None
            with contextlib.suppress(RefusalError):
                new = self._lock_and_install(choices, lock)
                self._installs += 1
                if checks := self._venv.prove(check.name if is_entry else "", is_progress):
                    after = self._attempt(new, checks)
                    mended = all(
                        c.cause != check.cause for c in after.failures if c.name == check.name
                    )
                    if mended and after.working >= attempt.working:
                        return after
        return None

    def _spares_the_project(self, check: ImportCheck, before: Choices, after: Choices) -> bool:
        """A requirement that may be stale is no reason to move another that the project uses."""
        site, repository = self._venv.prover.site, self._repository
        used = {entry.name for entry in repository.requirements.entries} - {check.name}
        used |= {site.owner(found.top) for found in repository.imports}
        moved = {a.entry.name for a in after.additions if a.old and a not in before.additions}
        return moved.isdisjoint(used)

    def _may_help(self, attempt: Attempt, day: date) -> bool:
        """Whether the releases of another day could mend one of the failures."""
        unknown = set()
        for check in attempt.failures:
            if check.clash and check.clash.kind == "absent" and not check.clash.caller:
                unknown.add(canonicalize_name(check.clash.module.partition(".")[0]))
            elif not check.library and (check.clash or check.in_package):
                return True
        # The releases of that day may bring a module that the project never declared.
        with contextlib.suppress(RefusalError):
            if unknown:
                other = self._locker.lock(replace(attempt.locked.choices, day=day), None)
                return bool(
                    unknown & (other.plan.stack.pins.keys() - attempt.locked.plan.stack.pins.keys())
                )
        return False
