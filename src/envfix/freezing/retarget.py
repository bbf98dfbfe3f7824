"""Move what does not fit the hosts to the nearest build that does, and keep the rest."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from envfix.catalog.builds import builds, catalog_build
from envfix.catalog.frameworks import gpu_frameworks
from envfix.catalog.packages import companions, source_packages, torch_family
from envfix.catalog.prebuilt import wheel_sources
from envfix.errors import RefusalError
from envfix.freezing.finder import Finder
from envfix.freezing.lock_entries import LockEntry, rows_in
from envfix.freezing.pins import FrozenPin
from envfix.index.uv import IndexFailedError, NoSolutionError
from envfix.judge.neighbours import same_files
from envfix.model.finding import errors_in
from envfix.model.plan import Package
from envfix.model.torch_build import TorchBuild
from envfix.model.versions import within
from envfix.project.entries import Requirements
from envfix.project.pip_format import parse_entry
from envfix.repair.neighbours import Neighbours
from envfix.solver.choose import Request, survey
from envfix.solver.constraints import Constraints, read_constraints
from envfix.solver.frameworks import FrameworkSolver
from envfix.solver.lock import Lock, Locker, index_hint
from envfix.solver.nearest import distance
from envfix.solver.prebuilt import WheelPages
from envfix.solver.refusal import explain_refusal

_MOST_ATTEMPTS = 8
_NO_DIGEST = ("0" * 64,)  # a lock prefers the versions of hashed packages only


@dataclass(frozen=True)
class Retargeted:
    lock: Lock
    """Of torch and all that could move with it."""
    locked: dict[str, LockEntry]
    """The whole environment afterwards."""
    unmet: tuple[tuple[str, str, str], ...]
    """A package that stays, one that moved, and the specifier that no longer holds."""


class Retargeter:
    def __init__(
        self,
        finder: Finder,
        pins: Mapping[str, FrozenPin],
        locked: Mapping[str, LockEntry],
        own: TorchBuild | None,
        progress: Callable[[str], None],
    ) -> None:
        self._finder, self._pins, self._locked, self._own = finder, pins, locked, own
        self._neighbours, self._progress = Neighbours(finder.inventory), progress
        self._pages = WheelPages(finder.indexes)
        self._followers = [
            name
            for name, pin in pins.items()
            if name in self._neighbours.followers or any(wheel_sources(name, ()))
            if not pin.is_checkout
            and (name in locked or name in {*companions(), *source_packages()})
        ]
        self._frameworks = [n for n in gpu_frameworks() if n in locked and not pins[n].is_direct]

    def keep_torch(self, unfit: Collection[str]) -> Retargeted | None:
        """Move these packages alone. None if the indexes have nothing that fits better."""
        if names := [name for name in (*self._followers, *self._frameworks) if name in unfit]:
            with contextlib.suppress(RefusalError):
                return self._around(self._own and catalog_build(self._own), names)
        return None

    def move_torch(self, own: TorchBuild, may_stay: bool) -> Retargeted:
        """Prefers a torch with which the other packages' requirements still hold."""
        request, first = self._request(self._followers), None
        names = [*self._followers, *self._frameworks]
        failure: RefusalError | None = None
        for build in self._candidates(request, own, may_stay)[:_MOST_ATTEMPTS]:
            self._progress(f"Trying torch {build.name}")
            try:
                moved = self._around(build, names)
                holders = {h for h, _, _ in moved.unmet if not self._pins[h].is_checkout}
                with contextlib.suppress(RefusalError):
                    moved = self._around(build, [*names, *holders]) if holders else moved
            except IndexFailedError as error:
                error.hint += index_hint(build)
                raise
            except RefusalError as error:
                failure = failure or error
                continue
            if not moved.unmet:
                return moved
            first = first or moved
        if first:
            return first
        if not failure:
            raise explain_refusal(request)
        raise RefusalError(
            "no build of torch both fits the target machine and goes with the installed packages:\n"
            + failure.message,
            "run `envfix freeze` without host flags to save the environment as it is",
        )

    def _request(self, names: Collection[str]) -> Request:
        """What the packages that stay ask of the others holds, but not what they ask of torch's."""
        moving = {"torch", *names, *self._neighbours.torch_libraries}
        limits = [
            name + str(line.specifier)
            for holder in self._finder.inventory.active.values()
            if holder.name not in moving
            for name, line in self._finder.inventory.needs(holder).items()
            if name not in moving and name in self._locked and line.specifier
            if within(str(self._pins[name].version), str(line.specifier))
        ]
        lines, bounds = (
            [parse_entry(line, "the environment") for line in sorted({*group})]
            for group in (names, limits)
        )
        request = self._finder.request
        constraints = read_constraints(
            Requirements(lines, bounds), request.hosts[0], request.python
        )
        return replace(request, constraints=replace(constraints, variants=frozenset()))

    def _candidates(self, request: Request, own: TorchBuild, may_stay: bool) -> list[TorchBuild]:
        host, on_gpu = request.hosts[0], any(each.gpus for each in request.hosts)
        rows = [b for b in builds(host.os, host.arch) if on_gpu or bool(b.cuda) == bool(own.cuda)]
        found = survey(request, [b for b in rows if may_stay or b.key != own.key])
        return sorted(
            (*found.sound, *found.last_resorts),
            key=lambda build: (
                build.name != own.name,
                build in found.last_resorts,
                distance(build.version, own.version),
                build.variant != own.variant,
                build.key != own.key,
            ),
        )

    def _around(self, build: TorchBuild | None, names: Collection[str]) -> Retargeted:
        request = self._request(names)
        same_torch = not (build and self._own) or build.name == self._own.name
        # Packages from git, folders and URLs stay, and no index may be asked for their names.
        fixed = {n for n, pin in self._pins.items() if n not in self._locked or pin.is_direct}
        fixed -= {"torch", *names, *self._neighbours.torch_libraries}
        request = replace(
            request, constraints=replace(request.constraints, left_out=tuple(sorted(fixed)))
        )
        versions = self._finder.inventory.versions
        preferred = [Package(n, versions[n], _NO_DIGEST) for n in self._locked if n not in fixed]
        compiler = self._finder.compiler(preferred)
        public = {
            name: versions[name].partition("+")[0] for name in names if name not in companions()
        }
        locker = Locker(request, compiler, self._finder.out, {}, self._pages, public)

        def lock_with(constraints: Constraints) -> Lock:
            asked = replace(locker, request=replace(request, constraints=constraints))
            if found := asked.lock(build, names) if build else asked.lock_without_torch():
                return found
            raise NoSolutionError(
                "  these packages require torch, which the environment does not have"
            )

        lock = FrameworkSolver(request, lock_with, compiler, self._progress).run()
        if errors := errors_in(request.judge_locked(lock.stack)):
            raise NoSolutionError(f"  {errors[0].summary}")
        # A version alone does not tell which torch or which CUDA a wheel was built for.
        again = set() if same_torch else {*torch_family(), *self._followers}
        rows, after = rows_in(lock.pylock), dict(self._locked)
        for package in lock.packages:
            name = package.name
            if name in again or name not in after or package.version != versions.get(name):
                after[name] = LockEntry(package, rows[name])
        new = {name for name, locked in after.items() if locked is not self._locked.get(name)}
        spare = (self._neighbours.torch_libraries | {*names}) - rows.keys()
        gone = self._neighbours.unneeded(spare, new)
        gone |= {twin for name in new for twin in same_files(name, after)}
        after = {name: locked for name, locked in after.items() if name not in gone}
        return Retargeted(lock, after, tuple(self._unmet(lock, new)))

    def _unmet(self, lock: Lock, new: Collection[str]) -> Iterator[tuple[str, str, str]]:
        resolved = {package.name for package in lock.packages}
        for package in (p for p in lock.packages if p.name in new and p.version):
            before = self._finder.inventory.versions.get(package.name)
            for holder, specifier in self._neighbours.asking_for(package.name, resolved):
                held = holder in self._locked and before and within(before, specifier)
                stays = held and holder not in self._neighbours.torch_libraries
                if stays and not within(str(package.version), specifier):
                    yield holder, package.name, specifier
