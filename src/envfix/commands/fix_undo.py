"""`envfix fix --undo` and `envfix fix --drop-backup`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from envfix.environment.journal import home_of, journals
from envfix.environment.layout import Layout
from envfix.errors import RefusalError
from envfix.repair.undo import Recovery, last_repair, locked, roll_back


@dataclass(frozen=True)
class UndoResult:
    """Of `--undo`, which has `undone`, or of `--drop-backup`, which has `backup_bytes`."""

    layout: Layout
    status: Literal["planned", "undone", "dropped"]
    undone: Sequence[str] | None = None
    backup_bytes: int | None = None
    recovered: Sequence[Recovery] = ()
    exit_code = 0

    def to_json(self) -> dict[str, Any]:
        data: dict[str, Any] = {"env": str(self.layout.prefix), "status": self.status}
        data["recovered"] = [recovery.to_json() for recovery in self.recovered]
        if self.undone is None:
            return data | {"backup_bytes": self.backup_bytes}
        return data | {"undone": list(self.undone)}


def undo(layout: Layout, dry_run: bool, progress: Callable[[str], None]) -> UndoResult:
    with locked(layout, dry_run, progress) as recovered:
        if recovered:  # that was the last repair, or its undoing
            _refuse_if_abandoned(recovered, "nothing was undone")
            return UndoResult(layout, "undone", recovered[0].summary, None, recovered)
        journal = last_repair(layout)
        summary = journal.steps.summary
        if not dry_run:
            roll_back(journal)
        return UndoResult(layout, "planned" if dry_run else "undone", summary)


def drop_backup(layout: Layout, dry_run: bool, progress: Callable[[str], None]) -> UndoResult:
    with locked(layout, dry_run, progress) as recovered:
        repairs = journals(home_of(layout))
        size = sum(journal.backup_bytes() for journal in repairs)
        if dry_run:
            return UndoResult(layout, "planned", None, size)
        # The backup of a repair that was abandoned just now is news to the user.
        _refuse_if_abandoned(recovered, "no backup was deleted")
        for journal in repairs:
            journal.drop()
        return UndoResult(layout, "dropped", None, size, recovered)


def _refuse_if_abandoned(recovered: Sequence[Recovery], consequence: str) -> None:
    if any(recovery.changes for recovery in recovered):
        raise RefusalError(
            f"{consequence}, because the environment was changed after an unfinished repair",
            "`envfix check` shows the state that it is in, and `envfix fix` repairs it",
            {"recovered": [recovery.to_json() for recovery in recovered]},
        )
