"""`envfix diff`: what differs between two environments, plans or freeze files."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from envfix.catalog.indexes import pytorch_index
from envfix.freezing.compare import Difference, Side, compare
from envfix.freezing.revert import revert_commands
from envfix.freezing.snapshots import Snapshot, named_like, read_snapshot
from envfix.host.select import HostFlags, select_hosts
from envfix.model.finding import Finding


@dataclass(frozen=True)
class DiffOptions:
    old: Path
    new: Path
    flags: HostFlags = field(default_factory=HostFlags)
    """The machine that the environments are on."""
    hashes: bool = False
    torch_index: str | None = None
    """For the commands that go back."""


@dataclass(frozen=True)
class DiffResult:
    old: Snapshot
    new: Snapshot
    changes: Sequence[Difference]
    findings: Sequence[Finding]
    """The faults that only the second side has."""
    back: Sequence[str]

    @property
    def exit_code(self) -> int:
        return int(bool(self.changes))

    def to_json(self) -> dict[str, Any]:
        return {
            "from": {"kind": self.old.kind, "path": str(self.old.path)},
            "to": {"kind": self.new.kind, "path": str(self.new.path)},
            "changes": [change.to_json() for change in self.changes],
            "findings": [finding.to_json() for finding in self.findings],
            "back": list(self.back),
        }


def diff(options: DiffOptions) -> DiffResult:
    here = select_hosts(options.flags)
    old, new = (read_snapshot(path, here[0], options.hashes) for path in (options.old, options.new))
    old, new = named_like(old, new), named_like(new, old)
    # A login node or an image build is not the machine that an environment is meant for.
    known = options.flags != HostFlags() or any(host.gpus for host in here)
    sides = [
        Side(each, each.plan.hosts if each.plan else here if each.inventory and known else ())
        for each in (old, new)
    ]
    judged_on = here if known else sides[1].hosts or sides[0].hosts or here
    changes, findings = compare(sides[0], sides[1], judged_on)
    torch_index = (options.torch_index or pytorch_index()).rstrip("/")
    return DiffResult(old, new, changes, findings, revert_commands(old, new, changes, torch_index))
