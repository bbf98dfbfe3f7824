"""The repairs that change torch's build: its variant if that will do, else its version."""

import re
from collections.abc import Callable
from dataclasses import replace

from envfix.catalog.builds import builds
from envfix.catalog.packages import moves_torch, source_packages, torch_family
from envfix.environment.audit.facts import is_nvidia_package
from envfix.errors import RefusalError
from envfix.index.uv import IndexFailedError, NoSolutionError
from envfix.judge.neighbours import same_files
from envfix.model.finding import errors_in
from envfix.model.stack import Stack
from envfix.model.torch_build import TorchBuild
from envfix.repair.needs import Needs, Solution
from envfix.repair.permissions import is_replaceable, obstacle
from envfix.repair.wheels import Wheels
from envfix.solver.choose import Request, survey
from envfix.solver.lock import Locker, index_hint
from envfix.solver.nearest import distance
from envfix.solver.prebuilt import WheelPages
from envfix.solver.refusal import explain_refusal

_MOST_ATTEMPTS = 8
_CAP = re.compile("<|==|~=")


def around_another_torch(
    wheels: Wheels, own: TorchBuild, needs: Needs, progress: Callable[[str], None]
) -> Solution:
    """The installed build is tried first if it fits once an advisory has moved its libraries."""
    request, conflict = _request(wheels, needs), None
    for build in _candidates(request, own, needs)[:_MOST_ATTEMPTS]:
        progress(f"Trying torch {build.name}")
        try:
            if solution := _around(wheels, own, build, request, needs):
                return solution
        except NoSolutionError as error:
            conflict = conflict or error
        except IndexFailedError as failure:
            failure.hint += index_hint(build)
            raise
    raise conflict or _refusal(wheels, request)


def _request(wheels: Wheels, needs: Needs) -> Request:
    neighbours, inventory = wheels.neighbours, wheels.inventory
    names = [
        name
        for name in (*neighbours.followers, "numpy")
        if name in inventory.versions and not obstacle(inventory, name, reinstall=False)
        if not (wheels.pypi_only and name in source_packages())
    ]
    own = [name for name in sorted(needs.for_the_program) if _outlasts_torch(name, needs)]
    names += [name + needs.specifiers[name] for name in own]
    moving = {"torch", *neighbours.followers, *neighbours.torch_libraries, *own}
    asked = [name + specifier for name, specifier in needs.specifiers.items() if moves_torch(name)]
    return wheels.request(names, [*neighbours.constraints(moving), *asked])


def _outlasts_torch(name: str, needs: Needs) -> bool:
    """Whether the version that is asked of a package still holds with another torch."""
    if name == "numpy":  # without a fault of its own, torch moves so that numpy need not
        return bool(needs.other_torch)
    return not (moves_torch(name) or is_nvidia_package(name))


def _candidates(request: Request, own: TorchBuild, needs: Needs) -> list[TorchBuild]:
    on_gpu = any(host.gpus for host in request.hosts)
    rows = [row for row in builds(own.os, own.arch) if on_gpu or bool(row.cuda) == bool(own.cuda)]
    found = survey(request, rows)
    fitting = list(found.sound)
    if errors_in(request.judge_locked(Stack.of(own, {}))):
        fitting += found.last_resorts
    if needs.suggested or not needs.other_torch:
        fitting = [build for build in fitting if build.name != own.name]

    def nearness(build: TorchBuild) -> tuple[object, ...]:
        return (
            build in found.last_resorts,
            not (needs.suggested and build.name == needs.suggested.name),
            # With no GPU to go by, the CUDA major is the best guide to what the driver runs.
            not on_gpu and build.variant[:4] != own.variant[:4],
            distance(build.version, own.version),
            build.name != own.name,
            build.key != own.key,
        )

    return sorted(fitting, key=nearness)


def _around(
    wheels: Wheels, own: TorchBuild, build: TorchBuild, request: Request, needs: Needs
) -> Solution | None:
    pages, neighbours = WheelPages(wheels.indexes), wheels.neighbours
    locker = Locker(replace(request, by_table=False), wheels.compiler, wheels.scratch, {}, pages)
    lock = locker.lock(build, request.constraints.names)
    if errors_in(request.judge_locked(lock.stack)):
        return None
    locked, moves = {package.name: package for package in lock.packages}, build.name != own.name
    # A version alone does not tell which torch or which CUDA a wheel was built for.
    again = {*needs.restore, *needs.match, *(("torch", *source_packages()) if moves else ())}
    again |= torch_family() if build.variant != own.variant else set()
    packages = wheels.changed(locked, again)
    packages |= wheels.same_again(set(needs.restore) - set(locked) - neighbours.torch_libraries)
    active = wheels.inventory.active
    gone = neighbours.unneeded(neighbours.torch_libraries - set(locked), packages)
    gone |= {twin for name in packages for twin in same_files(name, active)}
    unneeded = [active[n] for n in sorted(gone) if is_replaceable(wheels.inventory, active[n])]
    after = wheels.afterwards(lock.stack, packages, [*unneeded, *needs.remove])
    return Solution(after, packages, unneeded, moves)


def _refusal(wheels: Wheels, request: Request) -> RefusalError:
    refusal = RefusalError("no other build of torch that fits can be installed here")
    if not survey(request).best:
        refusal = explain_refusal(request)
    asking = wheels.neighbours.asking_for("torch", wheels.neighbours.followers)
    if holders := [f"{name} needs `torch{line}`" for name, line in asking if _CAP.search(line)]:
        refusal.message += "".join(f"\n  {holder}" for holder in holders)
        refusal.hint = "upgrade or remove the packages that hold torch back, then run this again"
    return refusal
