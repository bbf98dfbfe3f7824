"""Say why no build fits, and find the nearest ways out. Each is tried before it is named."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from packaging.version import Version

from envfix.catalog.builds import builds
from envfix.catalog.drivers import toolkits
from envfix.catalog.packages import companions, source_packages
from envfix.errors import RefusalError
from envfix.judge import judge, judge_machine
from envfix.model.finding import Finding, UnfitError, errors_in
from envfix.model.host import FROM_FLAG, Host
from envfix.model.plan import OLDEST_PYTHON_MINOR
from envfix.model.stack import Stack
from envfix.model.torch_build import TorchBuild
from envfix.model.versions import python_minor
from envfix.solver.choose import Request, Survey, best_build, survey
from envfix.solver.fleet import kinds_of

_NAMED = 5


def refuse_for(findings: list[Finding], lead: str = "") -> RefusalError:
    """A refusal that rests on error findings."""
    return UnfitError(
        lead + "; ".join(dict.fromkeys(finding.summary for finding in findings)),
        "\n".join(dict.fromkeys(finding.fix for finding in findings if finding.fix)),
        findings,
    )


def survey_or_refuse(request: Request, first: bool = False) -> tuple[Survey, TorchBuild]:
    """The survey, and the best build in it."""
    found = survey(request, first=first)
    if not found.best:
        raise explain_refusal(request)
    return found, found.best


def explain_refusal(request: Request, lead: str = "") -> RefusalError:
    """`lead` says which other package pinned torch, when the user did not."""
    found = survey(request)
    asked = [s for s in found.ranked if not request.constraints.mismatch(s, request.by_table)]
    details = {"rejected": [vars(found.reasons[s]) for s in asked if s in found.reasons]}
    # A CPU build has no CUDA pins to conflict with, but it is no answer for a host with a GPU.
    needs_cuda = any(host.gpus for host in request.hosts) and not request.constraints.variants
    allowed = [
        s for s in found.ranked if s.cuda and request.constraints.allows("torch", str(s.version))
    ]
    if needs_cuda and allowed and not any(build.cuda for build in asked):
        return _nothing_asked(request, tuple(allowed))
    if not asked:
        return _nothing_asked(request, found.ranked)
    reachable = [s for s in asked if s.source == "pypi" or not request.pypi_only] or asked
    if len(request.hosts) > 1 and (split := _widest(request, reachable)):
        return _refuse_fleet(request, *split, lead, details)
    # Explain the build that comes closest: one of the right kind, with the fewest faults.
    faults = {build: errors_in(request.judge(build)) for build in reachable}
    nearest = min(reachable, key=lambda build: _distance(faults[build]))
    errors = faults[nearest]
    reasons = "; ".join(error.summary for error in errors[:_NAMED])
    message = f"{_headline(request, lead)}\n  {nearest.name}: "
    message += reasons or found.reasons[nearest].reason
    # Also show the closest build that lacks this fault, so that the user sees why it is no way out.
    first = {error.key for error in errors[:1]}
    rivals = (
        build
        for build in reachable
        if build.cuda and first and first.isdisjoint(error.key for error in faults[build])
    )
    rival = min(rivals, key=lambda build: _distance(faults[build]), default=None)
    if rival and faults[rival]:
        message += f"\n  {rival.name}: {faults[rival][0].summary}"
    ways = list(_ways_out(request, nearest, bool(lead))) or [
        *(e.fix for e in errors),
        "or pass `--cpu` for a CPU build",
    ]
    return UnfitError(message, "\n".join(ways), errors, details)


def nearest_sound(request: Request, build: TorchBuild) -> TorchBuild | None:
    """The closest build that fits without a fault, ignoring the versions that were asked for."""
    loose = replace(
        request, constraints=request.constraints.loosened(_tied(request, build)), by_table=True
    )
    host = request.hosts[0]
    releases: dict[Version, list[TorchBuild]] = {}
    for other in builds(host.os, host.arch):
        releases.setdefault(other.version, []).append(other)
    newer = sorted(version for version in releases if version >= build.version)
    for version in (*newer, *sorted(releases.keys() - newer, reverse=True)):
        if sound := survey(loose, releases[version], first=True).sound:
            return sound[0]
    return None


def _tied(request: Request, build: TorchBuild) -> list[str]:
    """The requirements whose versions tie down torch's."""
    tied = dict.fromkeys(("torch", *companions(), *source_packages(), "triton", *build.pins))
    return [name for name in tied if request.constraints.specifiers.get(name)]


def _distance(errors: list[Finding]) -> tuple[bool, bool, int]:
    rules = [error.rule for error in errors]
    return "cpu-build" in rules, "python" in rules, len(rules)


def _headline(request: Request, lead: str) -> str:
    machine = request.hosts[0].gpu_summary if len(request.hosts) == 1 else "all the hosts"
    specifier = request.constraints.specifiers.get("torch")
    subject = f"build of `torch{specifier}`" if specifier else "torch build"
    return f"{lead}no {subject} fits {machine}"


def _widest(
    request: Request, candidates: Sequence[TorchBuild]
) -> tuple[TorchBuild, list[Host]] | None:
    """The build that fits the most hosts, and the rest of them. None if no build fits any."""
    best, fewest = None, len(request.hosts)
    for build in candidates:
        locked = request.as_locked(build)
        left_out: list[Host] = []
        for kind, hosts in request.kinds.items():
            left_out += hosts if _errors(request, locked, kind) else []
            if len(left_out) >= fewest:
                break
        else:
            best, fewest = (build, left_out), len(left_out)
    return best if best and best[1] else None


def _errors(request: Request, locked: Stack, host: Host) -> list[Finding]:
    return errors_in(judge(locked, host, request.python))


def _refuse_fleet(
    request: Request, build: TorchBuild, left_out: list[Host], lead: str, details: dict[str, Any]
) -> RefusalError:
    locked, out = request.as_locked(build), {id(host) for host in left_out}
    left_out = [host for host in request.hosts if id(host) in out]  # in the order given
    blamed: dict[Finding, list[Host]] = {}
    for kind, hosts in kinds_of(left_out).items():
        blamed.setdefault(_errors(request, locked, kind)[0], []).extend(hosts)
    lines = [
        f"{error.summary} (on {_host_names(hosts, _NAMED)})" for error, hosts in blamed.items()
    ]
    if len(lines) > _NAMED:
        lines[_NAMED:] = [f"{len(lines) - _NAMED} more reasons; `--json` names every host"]
    message = _headline(request, lead) + "".join(f"\n  {build.name}: {line}" for line in lines)
    rest = [host for host in request.hosts if id(host) not in out]
    ways = [f"resolve separately for {_host_names(rest, 1)}, where torch {build.name} fits"]
    if other := best_build(replace(request, hosts=tuple(left_out))):
        ways.append(
            f"resolve separately for {_host_names(left_out, 1)}, where torch {other.name} fits"
        )
    ways += _ways_out(request, build, bool(lead))
    details = details | {"preventing_hosts": [host.label for host in left_out]}
    return UnfitError(message, "\n".join(ways), list(blamed), details)


def _host_names(hosts: Sequence[Host], most: int) -> str:
    more = f" and {len(hosts) - most} more" if len(hosts) > most else ""
    return ", ".join(host.label for host in hosts[:most]) + more


def _nothing_asked(request: Request, ranked: tuple[TorchBuild, ...]) -> RefusalError:
    host, constraints = request.hosts[0], request.constraints
    platform = f"{host.os} {host.arch}"
    if not ranked:
        return RefusalError(f"the catalog has no torch builds for {platform}")
    allowed = [build for build in ranked if constraints.allows("torch", str(build.version))]
    if not allowed and not constraints.may_have("torch", ""):
        return RefusalError(
            f"the requirements ask for `torch{constraints.specifiers['torch']}`, and no version of "
            "torch meets all of those conditions",
            "keep one of the requirements on torch, and remove the others",
        )
    if not allowed:
        return RefusalError(
            f"the catalog knows no `torch{constraints.specifiers['torch']}` for {platform}",
            f"the catalog has the releases from {ranked[-1].version} to {ranked[0].version}; "
            "`envfix catalog update` looks for newer ones",
        )
    of_variant = [s for s in allowed if s.source != "pypi" and constraints.variants == {s.variant}]
    build = (of_variant or allowed)[0]
    if constraints.variants and not of_variant:
        known = ", ".join(sorted({other.variant for other in allowed}))
        return RefusalError(
            f"{constraints.mismatch(build, True)}, and the catalog has no such "
            f"`torch{constraints.specifiers.get('torch', '')}` for {platform}",
            "remove the local versions (the part after `+`), or give all these packages the same "
            f"one of {known}",
        )
    return RefusalError(
        f"the requirements contradict each other. For torch {build.version}, "
        f"{constraints.mismatch(build, request.by_table)}",
        "pin only one of these packages, and let envfix choose the versions of the others",
    )


def _ways_out(request: Request, nearest: TorchBuild, pinned_by_others: bool) -> Iterator[str]:
    if other := nearest_sound(request, nearest):
        tied = ", ".join(_tied(request, nearest)) or "torch"
        change = f"change the pin on {tied}"
        if pinned_by_others:
            change = "use releases of your other requirements that allow it"
        yield f"the nearest build that fits is torch {other.name}; {change}"
    if request.pypi_only and (build := best_build(replace(request, pypi_only=False))):
        yield f"without `--pypi-only`, torch {build.name} from PyTorch's index fits"
    yield from _other_python(request)
    yield from _newer_driver(request)
    yield from _fewer_gpus(request) if len(request.hosts) == 1 else ()
    if any(host.glibc or host.musl for host in request.hosts):
        hosts = tuple(replace(kind, glibc=None, musl=False) for kind in request.kinds)
        if build := best_build(replace(request, hosts=hosts)):
            yield f"in a container with glibc {build.glibc} or later, torch {build.name} fits"


def _other_python(request: Request) -> Iterator[str]:
    host, own = request.hosts[0], python_minor(request.python)
    known = {p for build in builds(host.os, host.arch) for p in build.pythons if "t" not in p}
    minors = [minor for python in known if (minor := python_minor(python)) >= OLDEST_PYTHON_MINOR]
    for minor in sorted(minors, key=lambda minor: (abs(minor - own), -minor)):
        if build := best_build(replace(request, python=f"3.{minor}")):
            yield f"with `--python 3.{minor}`, torch {build.name} fits"
            return


def _newer_driver(request: Request) -> Iterator[str]:
    host = request.hosts[0]
    cudas = {build.cuda for build in builds(host.os, host.arch) if build.cuda}
    floors = {toolkits()[cuda].floor[host.driver_os] for cuda in cudas}
    for floor in sorted(floors, key=lambda driver: driver.parts):
        hosts = tuple(
            replace(kind, driver=floor, sources={**kind.sources, "driver": FROM_FLAG})
            if kind.driver and not kind.driver.at_least(floor)
            else kind
            for kind in request.kinds
        )
        if hosts == tuple(request.kinds) or any(errors_in(judge_machine(h)) for h in hosts):
            continue
        if build := best_build(replace(request, hosts=hosts)):
            yield f"with driver {floor} or later, torch {build.name} fits"
            return


def _fewer_gpus(request: Request) -> Iterator[str]:
    if len(request.hosts[0].gpus) < 2:
        return
    host = request.hosts[0]
    numbered = [(i if gpu.index is None else gpu.index, gpu) for i, gpu in enumerate(host.gpus)]
    groups = [
        [(index, gpu) for index, gpu in numbered if gpu.capability == capability]
        for capability in dict.fromkeys(gpu.capability for gpu in host.gpus)
    ]
    for group in groups if len(groups) > 1 else [numbered[:1]]:
        part = replace(host, gpus=tuple(gpu for _, gpu in group))
        if build := best_build(replace(request, hosts=(part,))):
            visible = ",".join(str(index) for index, _ in group)
            yield (
                f"torch {build.name} fits {part.gpu_summary} alone; to hide the other GPUs, set "
                f"`CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES={visible}`"
            )
