"""Take back a repair, finished or not, unless that would destroy later changes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from envfix.environment.inventory import Inventory
from envfix.environment.journal import Journal, home_of, journals
from envfix.environment.layout import Layout
from envfix.errors import OutsideError, RefusalError
from envfix.repair.later_changes import later_changes
from envfix.system.locks import exclusive

_NAMED = 8


@dataclass(frozen=True)
class Recovery:
    """What was done about a repair that did not finish."""

    summary: Sequence[str]
    """What it had set out to do. Empty if it was stopped before it changed anything."""
    changes: Sequence[str] = ()
    """The later changes for whose sake it was left as it is. Empty if it was rolled back."""
    backup: Path | None = None
    missing: Sequence[str] = ()
    """Packages that it had taken out to replace, and that are not installed now."""

    def __str__(self) -> str:
        if not self.summary:
            return "Deleted the downloads of a repair that was stopped before it changed anything"
        repair = f"a repair that had not finished ({_some(self.summary)})"
        if not self.changes:
            return f"Rolled back {repair}"
        text = (
            f"Did not roll back {repair}, because the environment has changed since: "
            f"{_some(self.changes)}. The files that the repair replaced are kept in "
            f"`{self.backup}` until you run `envfix fix --drop-backup`."
        )
        absent = f" Install these packages again, as it removed them: {', '.join(self.missing)}."
        return text + absent * bool(self.missing)

    def to_json(self) -> dict[str, Any]:
        return {
            "status": "abandoned" if self.changes else "rolled-back",
            "repair": list(self.summary),
            "changed_since": list(self.changes),
            "backup": self.backup and str(self.backup),
            "missing": list(self.missing),
        }


@contextlib.contextmanager
def locked(
    layout: Layout, dry_run: bool, progress: Callable[[str], None]
) -> Iterator[list[Recovery]]:
    """Lock the environment, and deal with what a killed run left. A dry run does neither."""
    if dry_run:
        yield []
        return
    with exclusive(home_of(layout)):
        recovered = recover(layout)
        for recovery in recovered:
            progress(str(recovery))
        yield recovered


def recover(layout: Layout) -> list[Recovery]:
    """Roll back what an earlier run left unfinished, unless that would destroy later changes."""
    unfinished = [j for j in journals(home_of(layout)) if j.state not in ("done", "abandoned")]
    return [roll_back_if_safe(journal, layout) for journal in reversed(unfinished)]


def roll_back_if_safe(journal: Journal, layout: Layout) -> Recovery:
    steps = journal.steps
    if not (changes := later_changes(journal, layout)):
        roll_back(journal)
        return Recovery(steps.summary)
    journal.abandon()
    infos = (Path(path) for _, path in steps.place if path.endswith(".dist-info"))
    names = {canonicalize_name(info.stem.partition("-")[0]) for info in infos}
    missing = sorted(names - Inventory(layout).active.keys())
    return Recovery(steps.summary, changes, journal.folder, missing)


def roll_back(journal: Journal) -> None:
    try:
        journal.roll_back()
    except OSError as error:
        raise OutsideError(
            f"could not put the old files back: {error}",
            f"they are safe in `{journal.old}`; deal with the cause, then run `envfix fix` again",
        ) from error


def last_repair(layout: Layout) -> Journal:
    """The one that `--undo` takes back, if that would destroy nothing."""
    repairs = [journal for journal in journals(home_of(layout)) if journal.state != "abandoned"]
    if not repairs:
        raise RefusalError(f"there is no repair to undo in `{home_of(layout)}`")
    if changes := later_changes(repairs[-1], layout):
        raise RefusalError(
            f"nothing was undone, because these later changes would be lost: {_some(changes)}",
            "move the added files away and take the edits back, then run this again; "
            "to keep things as they are, do nothing",
            {"changed_since": changes},
        )
    return repairs[-1]


def _some(lines: Sequence[str]) -> str:
    more = f"; and {len(lines) - _NAMED} more" if len(lines) > _NAMED else ""
    return "; ".join(lines[:_NAMED]) + more
