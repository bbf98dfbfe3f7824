"""Does a wheel install on this machine, and does its package support these GPUs at all?"""

from collections.abc import Iterator

from envfix.catalog.packages import facts_of
from envfix.judge.conditions import gpus_outside
from envfix.model.component import Component
from envfix.model.finding import Finding
from envfix.model.host import Host
from envfix.model.remedy import Match, OtherTorch
from envfix.model.stack import Stack
from envfix.model.torch_build import WheelPlatform
from envfix.model.versions import MajorMinor


def judge_platform(
    name: str, wheel: WheelPlatform, host: Host, python: str | None
) -> Iterator[Finding]:
    if (wheel.os, wheel.arch) != (host.os, host.arch):
        summary = f"the wheel of {name} is for {wheel.os} {wheel.arch}, not {host.os} {host.arch}"
        yield _unfit(name, "platform", summary, "run `envfix resolve` for this platform")
    elif host.musl:
        summary = f"the wheel of {name} needs glibc, and this system has musl"
        yield _unfit(name, "musl", summary, "use a Debian or Ubuntu image")
    else:
        yield from judge_glibc(name, wheel.glibc, host)
    if python and python not in wheel.pythons:
        summary = f"there is no wheel of {name} for Python {python}"
        yield _unfit(name, "python", summary, f"use Python {', '.join(wheel.pythons)}")


def judge_lock_platform(stack: Stack, host: Host) -> Iterator[Finding]:
    """Whether a lock installs on the host. torch's wheel, if it has one, stands for the others."""
    if stack.torch:
        return judge_platform("torch", stack.torch.platform, host, None)
    return judge_platform("each package", WheelPlatform(stack.os, stack.arch, (), None), host, None)


def judge_glibc(name: str, glibc: MajorMinor | None, host: Host) -> Iterator[Finding]:
    if glibc and host.glibc and host.glibc < glibc:
        summary = f"the wheel of {name} needs glibc {glibc} or later, not {host.glibc}"
        fix = f"use an older {name}, or a container with a newer system"
        yield _unfit(name, "glibc", summary, fix)


def _unfit(name: str, rule: str, summary: str, fix: str) -> Finding:
    finding = Finding(rule, "toolchain", "error", summary, fix, changes_packages=True)
    return finding.about(name, remedies=[OtherTorch() if name == "torch" else Match(name)])


def judge_support(component: Component, host: Host) -> Iterator[Finding]:
    """A package can refuse a GPU for which it could hold kernels."""
    for gpu in gpus_outside(component.capability, host)[:1]:
        name, facts = component.name, facts_of(component.name)
        older = [v for v in facts.versions if not gpus_outside(facts.capability(v), host)]
        fix = f"use {name} {older[-1]} or earlier" if older else f"leave {name} out"
        yield Finding(
            "companion-gpu",
            "feature-unsupported",
            "error",
            f"{name} needs a GPU of capability {component.capability.removeprefix('>=')} or "
            f"later, and {gpu.name} has {gpu.capability}",
            f"leave {name} out, and use {facts.instead}" if facts.instead else fix,
            changes_packages=True,
            evidence=(f"this limit comes from the catalog's entry for {component}",),
        ).about(name, remedies=component.remedies)
