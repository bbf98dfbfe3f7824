"""Turn choices into a lock, giving up as few of the project's pins as possible."""

import contextlib
import os
import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import date
from itertools import chain
from pathlib import Path

import tomlkit
from packaging.version import Version

from envfix.adjust.choices import Choices
from envfix.adjust.pythons import Interpreters
from envfix.catalog.imports import providers_of
from envfix.catalog.packages import companions, source_packages, torch_family
from envfix.errors import RefusalError
from envfix.index.http import AbsentError
from envfix.index.pages import project_page
from envfix.index.settings import Indexes
from envfix.index.uv import BuildFailedError
from envfix.model.finding import UnfitError
from envfix.model.host import Host
from envfix.model.plan import Package, Plan, ProjectRecord
from envfix.model.versions import release_of
from envfix.project import markers
from envfix.project.entries import Entry
from envfix.project.repository.reading import Repository
from envfix.project.specifiers import lower_bounds
from envfix.skew.releases import ReleaseReader
from envfix.solver import planner
from envfix.solver.as_of import python_day
from envfix.solver.build_choices import BuildChoices
from envfix.solver.choose import Request, best_build
from envfix.solver.cutoffs import Cutoffs
from envfix.solver.dated import compiled_packages, has_wheel, lock_dated, with_dated_builds

_OTHER_PYTHONS = 3
_MOST_PINS_RESTORED = 10
_EMPTY_LOCK = 'lock-version = "1.0"\ncreated-by = "envfix"\npackages = []\n'


@dataclass(frozen=True)
class Locked:
    choices: Choices
    plan: Plan
    pylock: str

    def broken_pins(self, repository: Repository) -> list[Entry]:
        """The project's pins that this lock does not meet."""
        host, pins = self.plan.hosts[0], self.plan.stack.pins
        where = markers.environment(host.os, host.arch, self.plan.python)
        return [
            entry
            for entry in self.choices.pins(repository)
            if entry.name in pins and markers.holds(entry.marker, where)
            if not entry.specifier.contains(pins[str(entry.name)], prereleases=True)
        ]


class ProjectLocker:
    def __init__(
        self,
        repository: Repository,
        hosts: Sequence[Host],
        indexes: Indexes,
        out: Path,
        pypi_only: bool,
        builds: BuildChoices,
        interpreters: Interpreters,
        progress: Callable[[str], None],
    ) -> None:
        self.repository, self.hosts, self.interpreters = repository, hosts, interpreters
        self._indexes, self._out, self._pypi_only = indexes, out, pypi_only
        self._builds, self._progress = builds, progress
        self._reader = ReleaseReader(indexes, progress=progress)
        self._cutoffs: dict[tuple[date, str], Cutoffs] = {}

    def cutoffs(self, choices: Choices) -> Cutoffs:
        key = choices.day, choices.python
        if key not in self._cutoffs:
            self._cutoffs[key] = Cutoffs(*key, self._reader.for_python(choices.python))
        self._cutoffs[key].interpreter = self.interpreters.find(choices.python)
        return self._cutoffs[key]

    def first(
        self, choices: Choices, pythons: Sequence[str], declared: bool, previous: Plan | None
    ) -> Locked:
        """Choose the Python too. Another Python is a smaller change than another version."""
        pythons = self._with_torch_first(choices, pythons, declared)
        best = next((python for python in pythons if self.interpreters.obtain(python)), pythons[0])
        choices = replace(choices, python=best)
        # For a Python that came out after the day, every package would have to be compiled.
        latest = max(choices.day, python_day(best))
        others = [
            p
            for p in pythons[: _OTHER_PYTHONS + 1]
            if p not in {best, *self.interpreters.unobtainable} and python_day(p) <= latest
        ]
        try:
            locked = self.lock(choices, previous)
        except BuildFailedError:
            raise
        except RefusalError:
            allowed = self.repository.requirements.pythons
            for python in (p for p in others if not allowed or p in allowed):
                with contextlib.suppress(RefusalError):
                    locked = self.lock(replace(choices, python=python), previous)
                    if self.interpreters.obtain(python):
                        return locked
            locked = self.lock_loosening(choices, previous)
        return locked if declared else self._with_more_wheels(locked, others, previous)

    def _with_torch_first(
        self, choices: Choices, pythons: Sequence[str], declared: bool
    ) -> list[str]:
        """Those with a torch that fits, and unless one is declared, with the nearest such torch."""
        names = {entry.name for entry in choices.requirements(self.repository).entries}
        if len(pythons) == 1 or names.isdisjoint(("torch", *companions())):
            return list(pythons)
        loose = choices.loosening(dict.fromkeys(self._gpu_pins(choices), ""))
        as_of, fitting = loose.as_of(self.repository), {}
        for python in pythons:
            if build := best_build(self._request(replace(loose, python=python))):
                fitting[python] = build.version
                if python == pythons[0] and (declared or build.version == as_of.target("torch")):
                    return list(pythons)
        order = as_of.ordered("torch", fitting.values())
        allowed = self.repository.requirements.pythons or pythons
        ranked = sorted(fitting, key=lambda p: (p not in allowed, order.index(fitting[p])))
        return ranked or list(pythons)

    def _with_more_wheels(
        self, locked: Locked, pythons: Sequence[str], previous: Plan | None
    ) -> Locked:
        """Take a nearby Python if fewer packages must be compiled for it."""
        cutoffs = self.cutoffs(locked.choices)
        releases = [
            release
            for package in compiled_packages(locked.plan, cutoffs)
            for release in cutoffs.reader.every(package.name)
            if release.version == Version(str(package.version))
        ]
        allowed = self.repository.requirements.pythons or pythons
        served = {
            p: sum(has_wheel(r, self.hosts[0], p) for r in releases)
            for p in pythons
            if p in allowed
        }
        for python in sorted(filter(served.get, served), key=lambda python: -served[python]):
            with contextlib.suppress(RefusalError):
                other = self.lock(replace(locked.choices, python=python), previous)
                compiled = compiled_packages(other.plan, self.cutoffs(other.choices))
                if len(compiled) < len(releases) and self.interpreters.obtain(python):
                    return other
        return locked

    def lock(self, choices: Choices, previous: Plan | None) -> Locked:
        """With the project's pins as the choices have them."""
        requirements, cutoffs = choices.requirements(self.repository), self.cutoffs(choices)
        where = markers.environment(self.hosts[0].os, self.hosts[0].arch, choices.python)
        if not any(markers.holds(entry.marker, where) for entry in requirements.entries):
            plan = planner.choose_plan(self._request(choices), requirements)
            plan = replace(plan, findings=tuple(requirements.notes), as_of=choices.day)
            return Locked(choices, plan, _EMPTY_LOCK)
        plan, pylock = lock_dated(
            self._request(choices),
            requirements,
            self._indexes,
            self._out,
            cutoffs,
            previous,
            self._progress,
        )
        # Another package can bring the module in a rival distribution, as with OpenCV's four.
        names = {package.name for package in plan.packages}
        for addition in choices.additions:
            if addition.module and len(names.intersection(providers_of(addition.module))) > 1:
                rest = tuple(other for other in choices.additions if other is not addition)
                return self.lock(replace(choices, additions=rest), plan)
        return Locked(choices, plan, pylock)

    def lock_loosening(self, choices: Choices, previous: Plan | None, why: str = "") -> Locked:
        """Where that fails, give up the pins on torch's stack, and then any. `why` completes
        "... pins it, but".
        """
        try:
            return self.lock(choices, previous)
        except BuildFailedError:
            raise
        except RefusalError as error:
            refusal = error
        fits = best_build(self._request(choices))
        machine = self.hosts[0].gpu_summary if len(self.hosts) == 1 else "all the hosts"
        index = " on the default index" if self._pypi_only else ""
        no_fit = f"no build of torch{index} works with that pin and fits {machine}"
        unmended = replace(choices, additions=tuple(a for a in choices.additions if not a.old))
        tied = {
            name: why if fits or self._fits_alone(name, unmended) else no_fit
            for name in self._gpu_pins(choices)
        }
        tried = [choices]
        # An undeclared import is worth no pin until its absence has made an entry point fail.
        needed = tuple(
            a for a in choices.additions if not a.module or a.entry.name in torch_family()
        )
        bare = [replace(choices, additions=needed)] if fits else []
        for attempt in chain(bare, self._looser(choices, tied, why)):
            if attempt in tried:
                continue
            tried.append(attempt)
            try:
                return self._with_fewest_loosened(self.lock(attempt, previous), choices, previous)
            except BuildFailedError:
                raise
            except RefusalError as error:
                refusal = error
        # With `why`, the caller goes on to its next remedy, and nobody sees this refusal.
        raise self.naming_lines(refusal if why else self._blaming(refusal, tried[-1]), choices)

    def _fits_alone(self, name: str, choices: Choices) -> bool:
        """Whether the hosts allow a pin, which may still contradict the other pins."""
        others = dict.fromkeys(set(self._gpu_pins(choices)) - {name}, "")
        return bool(best_build(self._request(choices.loosening(others))))

    def _looser(self, choices: Choices, tied: dict[str, str], why: str) -> Iterator[Choices]:
        """Give up the `tied` pins, then the packages that the index lacks, then every pin."""
        choices = choices.loosening(tied)
        yield choices
        own = [e for e in self.repository.requirements.entries if e.place and not e.location]
        with ThreadPoolExecutor(8) as pool:
            names = sorted({str(entry.name) for entry in (*own, *choices.pins(self.repository))})
            pages = dict(zip(names, pool.map(self._reader.every, names), strict=True))
        if not (self._indexes.extras or self._indexes.find_links):
            absent = {
                str(e.name): f"{e.origin} asks for it, but the index has no release of it"
                for e in own
                if not pages[str(e.name)]
                and e.name not in tied
                and not self._has_prereleases(str(e.name))
            }
            choices = choices.leaving_out(absent)
            yield choices
        # A version beyond all that the index has is a mistake, or needs another index.
        pins = {
            str(e.name)
            for e in choices.pins(self.repository)
            if not _is_beyond(e, [r.version for r in pages[str(e.name)]])
        }
        yield choices.loosening(dict.fromkeys(sorted(pins), why))

    def _has_prereleases(self, name: str) -> bool:
        with contextlib.suppress(AbsentError):
            return bool(project_page(self._reader.client, self._indexes.default, name).packages)
        return False

    def _with_fewest_loosened(
        self, locked: Locked, before: Choices, previous: Plan | None
    ) -> Locked:
        """Put back each pin that was loosened since `before` and can hold after all."""

        def keeping(locked: Locked, names: Collection[str | None]) -> Choices:
            loosened = {n: why for n, why in locked.choices.loosened.items() if n in names}
            return replace(locked.choices, loosened=loosened)

        def tightened(locked: Locked) -> Locked:
            broken = {entry.name for entry in locked.broken_pins(self.repository)}
            return replace(locked, choices=keeping(locked, {*broken, *before.loosened}))

        locked = tightened(locked)
        new = [name for name in locked.choices.loosened if name not in before.loosened]
        for name in new[:_MOST_PINS_RESTORED] if len(new) > 1 else ():
            others = keeping(locked, locked.choices.loosened.keys() - {name})
            with contextlib.suppress(RefusalError):
                locked = tightened(self.lock(others, previous))
        return locked

    def _gpu_pins(self, choices: Choices) -> list[str]:
        names = (str(entry.name) for entry in choices.pins(self.repository))
        tied = {"torch", "triton", *companions(), *source_packages()}
        return sorted({name for name in names if name in tied or name.startswith("nvidia-")})

    def _blaming(self, refusal: RefusalError, choices: Choices) -> RefusalError:
        """If a requirement brings a torch that does not fit, name it. uv does not say which one
        set the limit, so this finds the first with which the lock fails in that way.
        """
        if not (_no_torch_fits(refusal) and best_build(self._request(choices))):
            return refusal
        entries = choices.requirements(self.repository).entries
        suspects = {e.name: e for e in entries if e.name and e.name not in torch_family()}
        names = list(suspects)

        def fails_with(count: int) -> bool:
            try:
                self.lock(choices.leaving_out(dict.fromkeys(names[count:], "")), None)
            except RefusalError as error:
                return _no_torch_fits(error)
            return False

        self._progress("No torch fits. Looking for the requirement that is the cause")
        if not (count := bisect_left(range(len(names)), True, key=fails_with)):
            return refusal
        entry = suspects[names[count - 1]]
        return RefusalError(
            f"{entry.name} ({entry.origin}) requires a version of torch that cannot be used here: "
            f"{refusal.message}",
            f"{refusal.hint}\nor remove {entry.name} from {entry.origin}, and install it yourself "
            "afterwards with `--no-deps`",
            refusal.details,
        )

    def naming_lines(self, refusal: RefusalError, choices: Choices) -> RefusalError:
        """Add the project's lines for the packages that uv's explanation mentions."""
        words = set(re.findall(r"(?<![.\w])[a-z0-9][\w-]*", refusal.message.lower()))
        entries = [e for e in choices.requirements(self.repository).entries if e.name in words]
        lines = "".join(f"\n  {entry.origin}: {entry.written}" for entry in entries[:8])
        message = refusal.message + (f"\nThese requirements are involved:{lines}" if lines else "")
        return RefusalError(message, refusal.hint, refusal.details)

    def _request(self, choices: Choices) -> Request:
        requirements = choices.requirements(self.repository)
        request = planner.make_request(
            self.hosts, choices.python, requirements, self._pypi_only, True, self._builds
        )
        return replace(request, as_of=choices.as_of(self.repository))

    def _relative(self, folder: Path) -> str:
        """As a plan holds it: from the plan's folder to the project's, and on from there."""
        root = self.repository.root.resolve()
        inner = os.path.relpath(folder.resolve(), root)
        return Path(os.path.relpath(root, self._out.resolve()), inner).as_posix()

    def installable(self, locked: Locked) -> Locked:
        """With the project's own package, its record, and the build tools of the date."""
        choices, plan, pylock = locked.choices, locked.plan, locked.pylock
        metadata = self.repository.metadata
        unlocked = choices.installs_project and metadata.is_package and not metadata.needs_build
        if unlocked and metadata.name:
            own = Package(metadata.name, None, path=self._relative(metadata.root), editable=True)
            plan = replace(plan, packages=(*(p for p in plan.packages if p.name != own.name), own))
            pylock = _with_project(pylock, own)
        if choices.dated_build_tools:
            plan = with_dated_builds(plan, self.cutoffs(choices))
        record = ProjectRecord(
            path=self._relative(metadata.root),
            entry_points=tuple(entry.name for entry in self.repository.entry_points),
            import_paths=tuple(dict.fromkeys(map(self._relative, choices.import_paths))),
        )
        return Locked(choices, replace(plan, project=record), pylock)


def _no_torch_fits(refusal: RefusalError) -> bool:
    return isinstance(refusal, UnfitError) and "rejected" in refusal.details


def _is_beyond(entry: Entry, versions: Sequence[Version]) -> bool:
    floors = (release_of(str(floor)) for floor in lower_bounds(entry))
    return bool(versions) and any(floor > max(versions) for floor in floors)


def _with_project(pylock: str, own: Package) -> str:
    head, *rows = pylock.replace("packages = []\n", "").split("[[packages]]\n")
    row = tomlkit.dumps({"name": own.name})
    folder = tomlkit.inline_table().add("path", own.path).add("editable", True)
    rows = [other for other in rows if not other.startswith(row)]
    return "[[packages]]\n".join([head, *rows, row + tomlkit.dumps({"directory": folder})])
