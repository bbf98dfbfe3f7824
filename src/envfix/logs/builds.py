"""Which torch build wrote the log, what the judge says of it, and which build to take instead."""

import re
from collections.abc import Sequence
from dataclasses import replace

from envfix.catalog.builds import builds
from envfix.catalog.drivers import toolkits
from envfix.host.reading import UNNAMED
from envfix.judge import judge, judge_machine
from envfix.judge.kernels import runs
from envfix.logs.facts import Facts
from envfix.logs.log import Log
from envfix.model.component import parse_targets
from envfix.model.finding import Finding
from envfix.model.host import Gpu, Host
from envfix.model.stack import Stack
from envfix.model.torch_build import TorchBuild
from envfix.model.versions import release_of, within
from envfix.solver.choose import Request, survey
from envfix.solver.constraints import Constraints
from envfix.solver.nearest import distance


def candidates(facts: Facts) -> list[Stack]:
    """The catalog's builds that agree with the facts; none where too little is known."""
    torch = facts.torch
    variant = torch.local if torch else None
    if not (torch or facts.nccl or facts.cudnn):
        return []
    found = [
        build
        for build in builds(facts.host.os, facts.host.arch)
        if (not torch or build.version == release_of(str(torch)))
        and variant in (None, build.variant)
    ]
    # These can come from another copy than torch's, so a known torch outranks them.
    for narrowed in (
        lambda build: not facts.cuda or build.cuda == facts.cuda,
        lambda build: _has(build, "NCCL", facts.nccl),
        lambda build: _has(build, "cuDNN", facts.cudnn),
    ):
        found = list(filter(narrowed, found)) or (found if torch else [])
    if facts.cuda and not variant:
        found = [build for build in found if build.cuda == facts.cuda]
    return [Stack.of(build, {**build.pins, **facts.packages}) for build in found]


def _has(build: TorchBuild, name: str, version: str | None) -> bool:
    library = build.libraries.get(name)
    return not version or bool(library and f"{library.version}.".startswith(f"{version}."))


def judged(stacks: Sequence[Stack], facts: Facts) -> list[Finding]:
    """What the judge finds whichever of the builds it is, and what it finds of the machine."""
    host = facts.host
    if host.driver and not host.gpus and not host.cpu_only:
        host = replace(host, gpus=(Gpu(UNNAMED, None),))  # a driver has some GPU
    verdicts = [judge(stack, host) for stack in stacks]
    shared = [
        finding
        for finding in (verdicts[0] if verdicts else ())
        if all(finding.rule in (other.rule for other in verdict) for verdict in verdicts)
    ]
    return [f for f in (*shared, *judge_machine(host)) if f.category != "unknown"]


def listed_targets_run(log: Log, host: Host) -> bool:
    """Whether the targets that torch's warning lists pass the judge's kernel rule for every GPU.

    torch compares plain numbers, so it also warns of a chip that runs its family's code.
    """
    listed = " ".join(match[1] for _, match in log.marked("listed_targets"))
    numbers = re.findall(r"sm_(\d+\d[af]?)|\((\d+)\.(\d)\)", listed)
    targets = parse_targets(" ".join(f"sm_{''.join(parts)}" for parts in numbers))
    return bool(host.gpus) and all(
        gpu.capability and any(runs(target, gpu.capability, max(toolkits())) for target in targets)
        for gpu in host.gpus
    )


def nearest(stacks: Sequence[Stack], facts: Facts, specifier: str) -> TorchBuild | None:
    """The build that the resolver passes for this host, as near to the user's own as there is."""
    host = facts.host
    if not any(gpu.capability for gpu in host.gpus):
        return None
    suspects = [stack.torch for stack in stacks if stack.torch]
    failed = {build.name for build in suspects}  # ruled out only if the facts leave one
    fitting = [
        build
        for build in survey(Request((host,), "", Constraints())).sound
        if failed != {build.name} and within(str(build.version), specifier)
    ]
    fitting = [build for build in fitting if facts.python in build.pythons] or fitting
    if facts.torch:
        own = release_of(str(facts.torch))
    elif suspects:
        own = suspects[-1].version
    elif specifier and fitting:
        own = fitting[-1].version  # a rule's specifier starts just after the faulty release
    else:
        return next(iter(fitting), None)
    return min(fitting, key=lambda build: distance(build.version, own), default=None)
