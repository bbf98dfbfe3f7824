"""Which known faults apply to this stack on this host, and what cures each?"""

from collections.abc import Collection, Iterator

from envfix.catalog.advisories import Advisory, advisories
from envfix.judge.conditions import holds, versions_of
from envfix.model.finding import Finding
from envfix.model.host import Host
from envfix.model.remedy import OtherTorch, Remedy, Require
from envfix.model.stack import Stack
from envfix.model.versions import within


def applying(
    stack: Stack, hosts: Collection[Host], effect: str | None = None
) -> Iterator[Advisory]:
    """The advisories that apply on at least one of the hosts."""
    # On a login node, a CUDA build is still meant for a GPU.
    on_gpu = [host for host in hosts if not host.cpu_only] if stack.cuda else []
    versions = versions_of(stack)
    for advisory in advisories().values():
        if effect in (None, advisory.effect) and any(
            holds(when, versions, *(hosts if when.get("any_device") else on_gpu))
            for when in advisory.when
        ):
            yield advisory


def moved_package(advisory: Advisory, stack: Stack | None) -> str | None:
    """The package whose pin the advisory moves. None if that is inside torch's own wheel."""
    move = advisory.move
    if not move or not move.library:
        return move.package if move else None
    return (
        next((c.package for c in stack.components if c.name == move.library), None)
        if stack
        else None
    )


def finding_of(advisory: Advisory, stack: Stack | None = None) -> Finding:
    """With the advisory's cure, which `resolve`, `fix` and `diagnose` all take from here."""
    package = moved_package(advisory, stack)
    remedies: list[Remedy] = []
    if advisory.move and package:
        remedies = [Require(package, advisory.move.to)]
    elif advisory.effect in ("move", "exclude"):
        remedies = [OtherTorch(advisory.fixed_in)]
    return Finding(
        advisory.id,
        advisory.category,
        "note" if advisory.effect == "note" else "warning",
        advisory.summary,
        advisory.fix,
        advisory.changes_packages,
        evidence=(f"{advisory.source} ({advisory.basis})",),
        quiet=advisory.quiet,
        last_resort=advisory.effect == "exclude",
    ).about(package or "torch", remedies=remedies)


def judge_advisories(stack: Stack, host: Host) -> Iterator[Finding]:
    for advisory in applying(stack, [host]):
        move = advisory.move
        if move and move.package:
            version = stack.pins.get(move.package)
            if not version or within(version, move.to):
                continue
        yield finding_of(advisory, stack)
