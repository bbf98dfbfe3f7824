"""From hosts and requirements to a Plan."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from envfix.catalog.prebuilt import listed_url
from envfix.judge import judge_machine
from envfix.model.finding import Finding, worst_first
from envfix.model.host import Host
from envfix.model.plan import Plan, Rejected
from envfix.model.stack import Stack
from envfix.project.requirements import Requirements
from envfix.solver.build_choices import BuildChoices
from envfix.solver.choose import KEPT, NOT_PUBLISHED, Request
from envfix.solver.constraints import read_constraints
from envfix.solver.cuda_names import errors_by_name
from envfix.solver.host_checks import check_hosts, check_without_torch
from envfix.solver.notes import (
    build_caveats,
    companion_notes,
    host_assumptions,
    is_off_index,
    prebuilt_note,
    real_source,
    source_build,
)
from envfix.solver.refusal import nearest_sound, refuse_for, survey_or_refuse
from envfix.system import secrets

if TYPE_CHECKING:
    from envfix.index.settings import Indexes
    from envfix.solver.cutoffs import Cutoffs


def make_request(
    hosts: Sequence[Host],
    python: str,
    requirements: Requirements,
    pypi_only: bool = False,
    no_torch: bool = False,
    builds: BuildChoices | None = None,
) -> Request:
    """Refuses hosts on which no build could work."""
    check_hosts(hosts)
    constraints = read_constraints(requirements, hosts[0], python)
    constraints = replace(constraints, default_index_counts=pypi_only)
    return Request(
        tuple(hosts),
        python,
        constraints,
        pypi_only,
        no_torch=no_torch,
        builds=builds,
    )


def choose_plan(request: Request, requirements: Requirements) -> Plan:
    """Choose from the catalog alone: offline, with no lock."""
    if errors := errors_by_name(request, request.constraints.names):
        raise refuse_for(errors[:1])
    if request.no_torch and not request.constraints.names_torch:
        summary = "without a lock, envfix cannot tell whether one of the requirements brings torch"
        bare = Stack(os=request.hosts[0].os, arch=request.hosts[0].arch, torch=None, pins={})
        check_without_torch(request, bare)
        return _plan(
            request, requirements, bare, (), [], [Finding("not-locked", "unknown", "note", summary)]
        )
    found, build = survey_or_refuse(request, first=True)
    moves, forbidden = request.moves(build)
    notes = [*forbidden, *(move.finding(locked=False) for move in moves)]
    pins = {**request.completed(build).pins, "torch": build.wheel_version}
    for name in request.constraints.source_packages:
        wheel = None if request.pypi_only else next(request.wheels(name, build), None)
        if wheel:
            notes.append(prebuilt_note(request, wheel, listed_url(wheel, build, request.python)))
        else:
            notes.append(source_build(request, name, build))
        if not wheel and name in pins:
            pins[name] = pins[name].partition("+")[0]
    absent = [name for name in request.constraints.names if is_off_index(name, request.constraints)]
    notes += [real_source(request, name)[1] for name in absent if request.builds]
    if set(request.constraints.names) - set(pins) or request.constraints.elsewhere:
        summary = "without a lock, what the other requirements need of torch was not checked"
        notes.append(Finding("not-locked", "unknown", "note", summary))
    chosen = Stack.of(build, pins)
    rejected = found.rejected_before(build)
    return _plan(request, requirements, chosen, rejected, request.judge(build), notes)


def lock_plan(
    request: Request,
    requirements: Requirements,
    indexes: "Indexes",
    out: Path,
    previous: Plan | None = None,
    progress: Callable[[str], None] = lambda line: None,
    cutoffs: "Cutoffs | None" = None,
) -> tuple[Plan, str]:
    """Choose and lock, keeping what still holds of `previous`. Returns `pylock.toml` too."""
    # These are slow to import, and only a lock needs them.
    from envfix.solver.compiled import COMPILE_LIMIT
    from envfix.solver.locking import Locking

    request = replace(request, by_table=False)
    with tempfile.TemporaryDirectory(prefix="envfix-") as scratch:
        locking = Locking(request, requirements, indexes, out, previous, progress, cutoffs, scratch)
        lock = locking.run()
    rejected, notes = lock.rejected, list(lock.findings)
    if previous and (previous.hosts, previous.requirements) == (
        request.hosts,
        _listed(requirements),
    ):
        # The same request keeps the reasons that it got, so that the plan keeps its bytes.
        earlier = {(r.version, r.variant, r.source): r for r in previous.rejected}
        rejected = tuple(
            earlier.get((r.version, r.variant, r.source), r) if r.rule == KEPT else r
            for r in rejected
        )
    if limit := next((r for r in rejected if r.rule == COMPILE_LIMIT), None):
        summary = f"torch {limit.version} would fit the GPUs, but {limit.reason}"
        notes.append(Finding("held-back-by-build", "toolchain", "note", summary))
    if absent := next((r for r in rejected if r.rule == NOT_PUBLISHED), None):
        summary = f"torch {absent.version}+{absent.variant} would fit, but {absent.reason}"
        notes.append(Finding(NOT_PUBLISHED, "library-missing", "warning", summary))
    plan = _plan(
        request, requirements, lock.stack, rejected, request.judge_locked(lock.stack), notes
    )
    named = indexes.named
    if named and (secrets.credentials(named) or secrets.holds_secret(named) or "?" in named):
        named = None
    asked = {*request.constraints.names, *request.constraints.elsewhere} - {"torch"}
    packages = tuple(replace(p, requested=p.name in asked) for p in lock.packages)
    return replace(plan, packages=packages, index_url=named), lock.pylock


def _listed(requirements: Requirements) -> tuple[str, ...]:
    return tuple(secrets.redact(entry.written) for entry in requirements.entries)


def _plan(
    request: Request,
    requirements: Requirements,
    stack: Stack,
    rejected: tuple[Rejected, ...],
    judged: list[Finding],
    notes: list[Finding],
) -> Plan:
    """`notes` take the place of the judge's findings by the same rule."""
    replaced = {note.rule for note in notes}
    findings = [*(finding for finding in judged if finding.rule not in replaced), *notes]
    torch = stack.torch if any(f.last_resort for f in findings) else None
    if torch and (other := nearest_sound(request, torch)) and other.key != torch.key:
        way = f"; the nearest build without this fault is {other.name}"
        findings = [replace(f, fix=f.fix + way) if f.last_resort else f for f in findings]
    findings += [finding for host in request.hosts for finding in judge_machine(host)]
    findings += [*companion_notes(stack), *requirements.notes]
    caveats = build_caveats(request, stack.torch) if stack.torch else ()
    return Plan(
        hosts=request.hosts,
        python=request.python,
        stack=stack,
        requirements=_listed(requirements),
        findings=tuple(worst_first([*findings, *caveats, *host_assumptions(request)])),
        rejected=rejected,
    )
