"""The lines outside the torch family that must change with the build."""

from collections.abc import Iterator

from envfix.catalog.builds import catalog_build
from envfix.catalog.packages import companions, torch_family
from envfix.model.versions import within
from envfix.pinning.check import held_back, missing_moves
from envfix.pinning.loosen import pinned_by_torch
from envfix.pinning.target import PinTarget
from envfix.project.change import Pin
from envfix.project.conda import conda_names
from envfix.project.entries import CondaPackage, Entry
from envfix.project.specifiers import exact_version, specifier_of


def library_pins(target: PinTarget) -> tuple[list[Pin], list[Entry]]:
    """A frozen environment also pins what torch pins. Those lines follow the new build."""
    owned = pinned_by_torch(target.project)
    # As torch pins them, whatever a lock has moved.
    own_pins = {**target.plan.stack.pins, **catalog_build(target.plan.torch).pins}
    constraints, pins, surplus = target.request.constraints, [], []
    for entry in dict.fromkeys(target.project.asked):
        name = str(entry.name)
        if name not in owned or not entry.place or entry.location or not exact_version(entry):
            continue
        if constraints.specifiers.get(name):
            continue  # the build was chosen with this pin in force
        if name not in own_pins:
            surplus.append(entry)
        elif not within(own_pins[name], str(specifier_of(entry))):
            pins.append(Pin(name, f"=={own_pins[name]}", entry))
    return pins, surplus


def companion_pins(target: PinTarget) -> Iterator[Pin]:
    """Those outside the family get a pin only if the project's own would not do."""
    project, build, pins = target.project, target.plan.torch, target.plan.stack.pins
    needed = held_back(target.request, build, pins)
    for name in sorted(companions().keys() & pins.keys() - torch_family()):
        version, entries = pins[name], [e for e in project.named(name) if e.place]
        if any(entry.location for entry in project.named(name)):
            continue
        stale: list[Entry | None]
        stale = [e for e in entries if not within(version, str(specifier_of(e)))]
        if name in needed and not project.exact(name):
            stale = stale or [next(iter(entries), None)]
        for entry in stale:
            scope = target.scope(entry) if entry else target.scope_of_new(name)
            yield Pin(name, f"=={version}", entry, scope)


def advisory_pins(target: PinTarget) -> Iterator[Pin]:
    present = [*target.request.constraints.names, *target.plan.stack.pins]
    for move in missing_moves(target.project, target.request, target.plan.torch, present):
        entries = (e for e in target.project.required if e.name == move.package and e.place)
        if entry := next(entries, None):
            clauses = [*sorted(map(str, specifier_of(entry)), reverse=True), move.specifier]
            yield Pin(move.package, ",".join(clauses), entry, target.scope(entry))
        else:
            yield Pin(move.package, move.specifier, None, target.scope_of_new(move.package))


def conda_moves(target: PinTarget) -> tuple[list[Pin], list[CondaPackage]]:
    """The packages that follow torch to pip, and every line that leaves conda's list."""
    found, names = target.project.found, conda_names()
    if not found.leaving_conda:
        return [], []
    present = {item.name for items in (found.conda, found.entries) for item in items}
    kept = names["cuda_runtime"] if present & set(names["uses_cuda_runtime"]) else ()
    moved = [e for e in found.leaving_conda if e.name not in target.versions]
    return (
        [Pin(str(entry.name), str(specifier_of(entry))) for entry in moved],
        [p for p in found.conda if p.leaves_with_torch and p.name not in kept],
    )
