"""Judge a plan for this machine before it is installed, and its files afterwards."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from pathlib import Path

from envfix.judge import judge, judge_machine
from envfix.judge.neighbours import judge_neighbours
from envfix.judge.platform import judge_lock_platform
from envfix.model.finding import Finding, UnfitError, errors_in, worst_first
from envfix.model.host import Host
from envfix.model.plan import Plan
from envfix.system.invocation import envfix_command


def check_fit(plan: Plan, hosts: Sequence[Host], machine: Host) -> list[Finding]:
    """Refuse a plan that does not fit; otherwise return what is worth saying.

    `hosts` are what the flags describe, or else the machine. Whatever they say, the wheels must
    suit the `machine` that they are unpacked on.
    """
    findings = list(judge_lock_platform(plan.stack, machine))
    for host in hosts:
        host = usable(replace(host, gpus=(), cpu_only=True) if plan.cpu_only else host)
        findings += [*judge(plan.stack, host), *judge_machine(host)]
    # The lock leaves out a package whose build needs torch, and its user must still build it.
    findings += [f for f in plan.findings if (f.rule, f.severity) == ("source-build", "warning")]
    own = judge_neighbours(plan.stack) if plan.frozen else ()
    findings = worst_first(_as_frozen(findings, own))
    if errors := errors_in(findings):
        fixes = [error.fix for error in errors if not error.changes_packages]
        raise UnfitError(
            f"the plan for {plan.stack.title} does not fit this machine: "
            + "; ".join(error.summary for error in errors),
            "\n".join(fixes) or "run `envfix resolve` here for a build that does",
            errors,
        )
    if not plan.cpu_only and not usable(machine).gpus:
        summary = "no GPU can be used here, so the environment is tested only on the CPU"
        fix = "run `envfix verify` where the GPU is"
        findings.append(Finding("no-gpu", "unknown", "note", summary, fix))
    return findings


def check_files(
    plan: Plan, root: Path, hosts: Sequence[Host], said: Sequence[Finding]
) -> list[Finding]:
    """Audit what was installed, so that a wrong row of the catalog cannot end in a good verdict.

    Where there is no GPU, the plan's own hosts are judged. Returns what has not been `said`.
    """
    from envfix.environment.audit import audit

    hosts = [usable(host) for host in hosts]
    if plan.cpu_only or not any(host.gpus for host in hosts):
        hosts = list(plan.hosts)
    found = audit(root, hosts)
    locked = {package.name for package in plan.packages}
    leftovers = found.inventory.active.keys() - locked
    findings = worst_first(
        _as_leftover(finding, leftovers, locked)
        for finding in _as_frozen(found.findings, plan.findings if plan.frozen else ())
        if plan.stack.torch or finding.rule != "no-torch"
    )
    if errors := errors_in(findings):
        hints = [error.fix for error in errors if error.fix]
        if any(error.remedies for error in errors):
            hints.append(f"`{envfix_command('fix', '--env', root)}` may repair it")
        raise UnfitError(
            f"`{root}` is installed, but its files show that it will not work: "
            + "; ".join(error.summary for error in errors),
            "\n".join(hints),
            findings,
            {"env": str(root), "verdict": "failed"},
        )
    known = {finding.key for finding in said}
    return [f for f in findings if f.severity == "warning" and f.key not in known]


def _as_leftover(finding: Finding, leftovers: Set[str], locked: Set[str]) -> Finding:
    """A package that was in the venv before cannot fail the install, unless it harms the plan's."""
    name = next((name for name in finding.involved if name in leftovers), None)
    if not name:
        return finding
    if finding.severity == "error" and locked.isdisjoint(finding.involved):
        finding = replace(finding, severity="warning")
    summary = f"{finding.summary} ({name} was already in the venv, and is not in the plan)"
    return replace(finding, summary=summary)


def _as_frozen(findings: Iterable[Finding], recorded: Iterable[Finding]) -> list[Finding]:
    """A frozen plan is installed to get an environment back, with the faults that it had."""
    known = {finding.key for finding in recorded}
    return [
        replace(f, severity="warning", summary=f"{f.summary}, as in the frozen environment")
        if f.severity == "error" and f.key in known
        else f
        for f in findings
    ]


def usable(host: Host) -> Host:
    """An image build or a login node can have NVIDIA's tools, and no card that is meant for it."""
    kind = host.driver_fault.kind if host.driver_fault else None
    if kind == "no-access" or (kind == "not-loaded" and not host.gpus):
        return replace(host, gpus=(), driver_fault=None)
    return host
