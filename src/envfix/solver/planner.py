"""From hosts and requirements to a Plan."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from envfix.catalog.drivers import toolkits
from envfix.catalog.packages import torch_family
from envfix.catalog.prebuilt import listed_url
from envfix.errors import InputError, RefusalError
from envfix.judge import judge_machine
from envfix.judge.platform import judge_platform
from envfix.model.finding import Finding, errors_in, worst_first
from envfix.model.host import ASSUMED, ASSUMED_GLIBC, Host
from envfix.model.plan import Package, Plan, Rejected
from envfix.model.stack import Stack
from envfix.model.torch_build import TorchBuild, WheelPlatform
from envfix.project.requirements import Requirements
from envfix.solver.build_choices import BuildChoices
from envfix.solver.choose import KEPT, NOT_PUBLISHED, Request, Survey, survey
from envfix.solver.constraints import Constraints, read_constraints
from envfix.solver.cuda_names import errors_by_name
from envfix.solver.notes import (
    companion_notes,
    is_off_index,
    prebuilt_note,
    real_source,
    source_build,
)
from envfix.solver.refusal import explain_refusal, nearest_sound, refuse_for
from envfix.system import secrets

if TYPE_CHECKING:
    from envfix.index.settings import Indexes
    from envfix.solver.cutoffs import Cutoffs
    from envfix.solver.lock import Lock, Locker

_NAMED_HOSTS = 5
_INFERRED = {
    "exists": "whether its wheel is published",
    "pythons": "its Python versions",
    "kernels": "its list of kernels",
    "cudnn": "its cuDNN version",
    "nccl": "its NCCL version",
}


def make_request(
    hosts: Sequence[Host],
    python: str,
    requirements: Requirements,
    pypi_only: bool = False,
    no_torch: bool = False,
    builds: BuildChoices | None = None,
) -> Request:
    """Refuses hosts on which no build could work."""
    _check_hosts(hosts)
    platforms = {f"{host.os} {host.arch}": host.label for host in reversed(hosts)}
    if len(platforms) > 1:
        kinds = " and ".join(f"{name} ({label})" for name, label in sorted(platforms.items()))
        raise RefusalError(f"one lock cannot serve {kinds}", "make a plan for each platform")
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
        _refuse_unfit(request, bare)
        return _plan(
            request, requirements, bare, (), [], [Finding("not-locked", "unknown", "note", summary)]
        )
    found, build = _survey(request, first=True)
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
    from envfix.solver.compiled import COMPILE_LIMIT, with_recipes
    from envfix.solver.compiler import Compiler
    from envfix.solver.fallback import without_fallback
    from envfix.solver.frameworks import FrameworkSolver
    from envfix.solver.lock import Locker
    from envfix.solver.prebuilt import WheelPages

    request, pages, used = replace(request, by_table=False), WheelPages(indexes), []
    with tempfile.TemporaryDirectory(prefix="envfix-") as scratch:
        packages = previous.packages if previous else ()
        rejected: tuple[Rejected, ...] = ()

        def locker(asked: Request, preferred: Sequence[Package] = ()) -> Locker:
            folder, options = Path(tempfile.mkdtemp(dir=scratch)).resolve(), requirements.options
            compiler = Compiler(
                request.hosts, request.python, indexes, options, preferred, folder, cutoffs
            )
            made = Locker(asked, compiler, out.resolve(), requirements.logins, pages)
            compiler.off_index = made.off_index()
            return made

        def lock_with(constraints: Constraints) -> "Lock":
            nonlocal rejected
            asked = replace(request, constraints=constraints)

            def used_locker(preferred: Sequence[Package]) -> Locker:
                used.append(locker(asked, preferred))
                return used[-1]

            if request.no_torch and (bare := _without_torch(used_locker(packages))):
                return bare
            found, rejected = _with_torch(asked, used_locker, previous, progress)
            if not rejected or request.as_of:
                return found
            return without_fallback(found, constraints, lock_later, locker(asked).compiler)

        def lock_later(constraints: Constraints) -> "Lock":
            nonlocal rejected
            asked = replace(request, constraints=constraints)
            found, rejected = _with_torch(asked, partial(locker, asked), previous, progress)
            return found

        lock = FrameworkSolver(request, lock_with, locker(request).compiler, progress).run()
        lock = with_recipes(used[-1], lock, packages) if request.builds else lock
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
    notes = [*lock.findings, *pages.unreachable.values()]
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


def _without_torch(locker: "Locker") -> "Lock | None":
    from envfix.index.uv import NoSolutionError

    if not (locker.request.constraints.others or locker.request.constraints.names):
        raise InputError("with `--no-torch` and no requirements, there is nothing to lock")
    try:
        lock = locker.lock_without_torch()
    except NoSolutionError as conflict:
        message = f"the requirements cannot all hold:\n{conflict.message}"
        raise RefusalError(message, "loosen or remove one of these requirements") from conflict
    if lock:
        _refuse_unfit(locker.request, lock.stack)
    return lock


def _refuse_unfit(request: Request, stack: Stack) -> None:
    """Without torch, there is no build whose wheel stands for the platform of all the others."""
    wheels = WheelPlatform(stack.os, stack.arch, (), None)
    findings = [f for h in request.kinds for f in judge_platform("each package", wheels, h, None)]
    if errors := errors_in([*findings, *request.judge_locked(stack)]):
        raise refuse_for(errors)


def _with_torch(
    request: Request,
    locker_for: Callable[[Sequence[Package]], "Locker"],
    previous: Plan | None,
    progress: Callable[[str], None],
) -> tuple["Lock", tuple[Rejected, ...]]:
    from envfix.solver.newer import newer_torch
    from envfix.solver.search import Search

    found, _ = _survey(request)
    before, packages = (previous.stack.torch, previous.packages) if previous else (None, ())
    fitting = found.sound or found.last_resorts
    kept = next((build for build in fitting if before and build.key == before.key), None)
    locker = locker_for([p for p in packages if kept or p.name not in torch_family()])
    build, lock = Search(locker, found, kept, progress).run()
    # The lock has shown that the wheel is there, and which separate libraries it pins.
    torch = lock.stack.torch or build
    shown = {"exists", "pythons", *(n.lower() for n, lib in torch.libraries.items() if lib.package)}
    torch = replace(torch, inferred=tuple(fact for fact in torch.inferred if fact not in shown))
    findings = (
        *lock.findings,
        *(
            ()
            if request.as_of and request.as_of.target("torch")
            else newer_torch(locker.compiler, request, build)
        ),
    )
    lock = replace(lock, stack=replace(lock.stack, torch=torch), findings=findings)
    return lock, found.rejected_before(build)


def _listed(requirements: Requirements) -> tuple[str, ...]:
    return tuple(secrets.redact(entry.written) for entry in requirements.entries)


def _check_hosts(hosts: Sequence[Host]) -> None:
    """Gives the first refusal, and names every host that has one."""
    refused = []
    for host in hosts:
        try:
            _check_host(host, f"{host.label}: " if len(hosts) > 1 else "")
        except RefusalError as error:
            refused.append((host.label, error))
    if not refused:
        return
    first = refused[0][1]
    lines = [refusal.message for _, refusal in refused[:_NAMED_HOSTS]]
    if len(refused) > _NAMED_HOSTS:
        lines.append(f"and {len(refused) - _NAMED_HOSTS} more hosts; `--json` names them")
    named = {"preventing_hosts": [label for label, _ in refused]} if len(hosts) > 1 else {}
    raise RefusalError("\n  ".join(lines), first.hint, first.details | named)


def _check_host(host: Host, lead: str) -> None:
    if errors := errors_in(judge_machine(host)):
        refusal = refuse_for(errors, lead)
        if host.driver_fault:
            refusal.hint += "\nto go on without it, pass `--gpu` and `--driver`, or `--cpu`"
        raise refusal
    if host.gpus or host.cpu_only:
        return
    if host.hidden_gpus:
        raise RefusalError(
            f"{lead}`CUDA_VISIBLE_DEVICES={host.cuda_visible_devices}` hides every GPU",
            "unset it, or pass `--cpu` for a CPU build",
        )
    raise RefusalError(
        f"{lead}no NVIDIA GPU was found",
        "describe the machine that you build for, as in `--gpu H100 --driver 580` or `--host FILE`"
        "\nor pass `--cpu` for a CPU build",
    )


def _survey(request: Request, first: bool = False) -> tuple[Survey, TorchBuild]:
    found = survey(request, first=first)
    if not found.best:
        raise explain_refusal(request)
    return found, found.best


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
    caveats = _caveats(request, stack.torch) if stack.torch else ()
    return Plan(
        hosts=request.hosts,
        python=request.python,
        stack=stack,
        requirements=_listed(requirements),
        findings=tuple(worst_first([*findings, *caveats, *_assumptions(request)])),
        rejected=rejected,
    )


def _assumptions(request: Request) -> Iterator[Finding]:
    for host in request.hosts:
        assumed = [getattr(host, f) for f in ("os", "arch") if host.sources.get(f) == ASSUMED]
        if host.os == "linux" and not host.glibc:
            assumed.append(f"glibc {ASSUMED_GLIBC} or later")
        if assumed:
            summary = f"assumed, as the host does not say: {', '.join(assumed)}"
            fix = "`--os`, `--arch` and `--glibc` set these"
            yield Finding("assumed", "unknown", "note", summary, fix)


def _caveats(request: Request, build: TorchBuild) -> Iterator[Finding]:
    """What the choice rests on that nobody has measured or documented."""
    guesses = [_INFERRED[fact] for fact in build.inferred]
    if build.cuda and build.cuda not in toolkits():
        guesses.append(f"the driver that CUDA {build.cuda} needs")
    several = any(len(host.gpus) > 1 for host in request.hosts)
    guesses += [
        f"the kernels of its {name}"
        for name, library in build.libraries.items()
        if library.basis == "inferred" and library.targets
        if name == "cuDNN" or (name == "NCCL" and several)
    ]
    names = dict.fromkeys(gpu.name for host in request.hosts for gpu in host.gpus if gpu.inferred)
    guesses += [f"the capability of {name}" for name in names]
    if guesses:
        summary = (
            f"envfix inferred these facts about torch {build.name}, and did not measure them: "
        )
        summary += ", ".join(guesses)
        yield Finding(
            "inferred",
            "unknown",
            "note",
            summary,
            "`envfix verify` on the GPU tells whether it works",
        )
    if build.cuda and not any(host.gpus for host in request.hosts):
        summary = "this is a CUDA build: it runs on the CPU too, but is several GB larger"
        yield Finding("cuda-on-cpu", "none", "note", summary)
