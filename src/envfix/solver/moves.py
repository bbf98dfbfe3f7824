"""Pins that an advisory moves to work around a fault."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from envfix.catalog.advisories import Advisory
from envfix.catalog.builds import with_pins
from envfix.judge.advisories import applying, finding_of, moved_package
from envfix.judge.kernels import judge_torch_kernels
from envfix.model.finding import Finding, errors_in
from envfix.model.host import Host
from envfix.model.stack import Stack
from envfix.model.torch_build import TorchBuild
from envfix.solver.constraints import Constraints


@dataclass(frozen=True)
class PinMove:
    advisory: Advisory
    package: str
    specifier: str
    overrides_torch: bool = False
    """It replaces one of torch's own pins; otherwise it only narrows the resolver's choice."""
    adds: bool = False
    """The package is locked even if nothing requires it."""

    @property
    def line(self) -> str:
        return self.package + self.specifier

    def finding(self, locked: bool) -> Finding:
        """What to tell the user in place of the advisory's own finding."""
        finding = finding_of(self.advisory).about(self.package)
        if not locked:
            fix = f"envfix will pin `{self.line}` in the lock"
            return replace(finding, fix=fix, severity="warning" if self.overrides_torch else "note")
        summary = f"the lock holds `{self.line}`, because {finding.summary}"
        fix = (
            "`pip check` will complain about this version; keep it anyway"
            if self.overrides_torch
            else ""
        )
        return replace(finding, severity="note", summary=summary, fix=fix)


def plan_moves(
    build: TorchBuild, hosts: Collection[Host], constraints: Constraints
) -> tuple[list[PinMove], list[Finding]]:
    """The moves to make, and warnings for those that the requirements forbid."""
    moves, forbidden, stack = [], [], Stack.of(build)
    for advisory in applying(stack, hosts, "move"):
        move, package = advisory.move, moved_package(advisory, stack)
        if not (move and package):
            continue
        planned = PinMove(advisory, package, move.to, bool(move.library), move.add)
        torch = moved(stack, [planned]).torch
        if not constraints.may_have(package, move.to):
            forbidden.append(finding_of(advisory, stack))
        elif torch and not any(errors_in(judge_torch_kernels(torch, host)) for host in hosts):
            moves.append(planned)
    return moves, forbidden


def moved(stack: Stack, moves: Sequence[PinMove]) -> Stack:
    """The stack with the cuDNN and NCCL that a lock would hold."""
    pins = {m.package: m.specifier.removeprefix("==") for m in moves if m.overrides_torch}
    return with_pins(stack, {**stack.pins, **pins}) if pins else stack
