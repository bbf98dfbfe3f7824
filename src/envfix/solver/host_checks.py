"""Refuse the hosts that no plan could serve, whichever build it chose."""

from collections.abc import Sequence

from envfix.errors import RefusalError
from envfix.judge import judge_machine
from envfix.judge.platform import judge_lock_platform
from envfix.model.finding import errors_in
from envfix.model.host import Host
from envfix.model.stack import Stack
from envfix.solver.choose import Request
from envfix.solver.refusal import refuse_for

_NAMED_HOSTS = 5


def check_hosts(hosts: Sequence[Host]) -> None:
    _check_each(hosts)
    platforms = {f"{host.os} {host.arch}": host.label for host in reversed(hosts)}
    if len(platforms) > 1:
        kinds = " and ".join(f"{name} ({label})" for name, label in sorted(platforms.items()))
        raise RefusalError(f"one lock cannot serve {kinds}", "make a plan for each platform")


def check_without_torch(request: Request, stack: Stack) -> None:
    """Without torch, no search for a build has judged the lock against the hosts."""
    findings = [finding for host in request.kinds for finding in judge_lock_platform(stack, host)]
    if errors := errors_in([*findings, *request.judge_locked(stack)]):
        raise refuse_for(errors)


def _check_each(hosts: Sequence[Host]) -> None:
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
