"""Give up as few of a project's pins as it takes for some build to fit.

A range is the project's statement of what its code works with, and always holds.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from envfix.catalog.builds import builds
from envfix.catalog.packages import companions, torch_family
from envfix.pinning.options import PinOptions
from envfix.pinning.view import ProjectForPlatform
from envfix.project.entries import Entry, Requirements
from envfix.project.pip_format import parse_entry, unversioned
from envfix.project.specifiers import specifier_of
from envfix.project.torch_index import torch_url
from envfix.solver.choose import Request, survey
from envfix.solver.constraints import read_constraints
from envfix.solver.refusal import explain_refusal


class Loosened(NamedTuple):
    found: Requirements
    request: Request
    torch_moves: bool


def loosen(project: ProjectForPlatform, found: Requirements, options: PinOptions) -> Loosened:
    """Local versions go first, then the pins around torch, then torch's own."""
    owned, upgrade = pinned_by_torch(project), options.upgrade or bool(options.torch)
    asked = [parse_entry(f"torch=={options.torch}", "--torch")] if options.torch else []

    def without(names: Collection[str]) -> Loosened:
        loose = replace(
            found,
            entries=list(_without_pins(found.entries, names, owned)),
            constraints=[*_without_pins(found.constraints, names, owned), *asked],
        )
        constraints = replace(
            read_constraints(loose, project.hosts[0], project.python), variants=frozenset()
        )
        request = Request(tuple(project.hosts), project.python, constraints, options.pypi_only)
        return Loosened(loose, request, "torch" in names)

    built = [
        n for n, companion in companions().items() if companion.table_decides and project.named(n)
    ]
    around = {*owned, *built}
    if upgrade:
        steps = [{*owned, *torch_family()}, {*around, "torch"}]
    else:
        steps = [set(), around, {*around, "torch"}]
    for names in steps:
        fitting = survey(without(names).request)
        if not fitting.best:
            continue
        for group in () if upgrade or not names else (*({name} for name in built), owned):
            tighter = survey(without(names - group).request)
            if tighter.sound or (tighter.best and not fitting.sound):
                names = names - group
        return without(names)
    raise explain_refusal(without(steps[-1]).request)


def pinned_by_torch(project: ProjectForPlatform) -> set[str]:
    """The packages that some build of torch pins: its CUDA libraries, and Triton."""
    host = project.hosts[0]
    return {name for build in builds(host.os, host.arch) for name in build.pins}


def _without_pins(
    entries: Sequence[Entry], names: Collection[str], owned: Collection[str]
) -> Iterator[Entry]:
    """Those that torch brings go altogether. A wheel from elsewhere is never replaced."""
    for entry in entries:
        foreign = entry.location and not torch_url(entry.location)
        is_pin = any(clause.operator in ("==", "===") for clause in specifier_of(entry))
        if entry.name not in names or foreign or not is_pin:
            yield entry
        elif entry.name not in owned:
            yield unversioned(entry)
