"""Change an environment's files so that the change can always be taken back.

A repair is a folder, `.envfix/repairs/N`. It holds the new files in `new/`, the files that they
replace in `old/`, and the journal, whose name is the state. Every step is a rename, so none needs
disk space, none writes into a file, and going back works from any point:

    (none)     downloading; the environment is untouched
    clearing   old files are moving into `old/`, or back
    placing    all of them are there; new files are moving in, being tested, or being deleted
    done       the repair holds
    abandoned  it did not finish, and rolling it back would have destroyed later changes
"""

import contextlib
import errno
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from envfix.environment.layout import Layout
from envfix.errors import OutsideError
from envfix.system.files import (
    copy_owner,
    files_under,
    hand_over,
    is_folder,
    make_folder,
    write_atomically,
)
from envfix.system.text import load_record, read_text

JOURNAL_FORMAT = 1
State = Literal["clearing", "placing", "done", "abandoned"]
_STATES: tuple[State, ...] = ("clearing", "placing", "done", "abandoned")


@dataclass(frozen=True)
class Steps:
    """Paths are relative to the folder that holds `.envfix`, so that it can be moved."""

    aside: Sequence[str] = ()
    """The nth of these is kept as `old/n`."""
    place: Sequence[tuple[str, str]] = ()
    """Pairs of a path in `new/` and where it goes."""
    summary: Sequence[str] = ()
    distributions: Sequence[str] = ()
    """The names of all metadata folders after the repair."""
    digests: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The SHA-256 of each script that was edited."""
    files: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The fingerprint of every file that is placed. The first journals have none."""

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Steps":
        return cls(
            [_text(path) for path in data["aside"]],
            [(_text(source), _text(path)) for source, path in data["place"]],
            [_text(line) for line in data["summary"]],
            [_text(name) for name in data["distributions"]],
            {name: bytes.fromhex(digest).hex() for name, digest in data["digests"].items()},
            {name: _text(mark) for name, mark in data.get("files", {}).items()},
        )


def _text(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise TypeError(f"expected a text, found `{value}`")
    return value


def home_of(layout: Layout) -> Path:
    """The folder whose `.envfix` keeps the repairs: for a system Python, where it installs to."""
    if layout.kind != "system" or layout.windows:
        return layout.prefix
    homes = [site.parents[2] for site in (*layout.sites[:1], layout.user_site) if site]
    return next((home for home in homes if os.access(home, os.W_OK)), layout.prefix)


def journals(home: Path) -> "list[Journal]":
    """Oldest first."""
    folders = [folder for folder in home.glob(".envfix/repairs/*") if folder.name.isdecimal()]
    return [Journal(folder) for folder in sorted(folders, key=lambda folder: int(folder.name))]


def is_unfinished(home: Path) -> bool:
    """Whether a repair has changed some of its files, and not all."""
    return any(journal.state in ("clearing", "placing") for journal in journals(home))


class Journal:
    PARTIAL = ".envfix-partial"
    """The name of a file while it is being copied from another disk."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.home = folder, folder.parents[2]
        self.new, self.old = folder / "new", folder / "old"

    @classmethod
    def start(cls, home: Path) -> "Journal":
        number = max((int(journal.folder.name) for journal in journals(home)), default=0) + 1
        journal = cls(home / ".envfix" / "repairs" / str(number))
        make_folder(journal.new)
        make_folder(journal.old)
        return journal

    @property
    def state(self) -> State | None:
        return next((state for state in _STATES if self._file(state).exists()), None)

    @property
    def steps(self) -> Steps:
        """None are written down while it is downloading."""
        if not (state := self.state):
            return Steps()
        path = self._file(state)
        return load_record(read_text(path), path, "journal", JOURNAL_FORMAT, Steps.from_json)

    @property
    def written_ns(self) -> int:
        """When the repair began, by the disk's own clock."""
        return self._file(self.state or "done").stat().st_mtime_ns

    @property
    def undoing(self) -> bool:
        """A roll-back has begun, so new files that are absent were deleted by envfix."""
        return (self.folder / "undoing").exists()

    def path(self, relative: str) -> Path:
        return Path(os.path.normpath(self.home / relative))

    def apply(self, steps: Steps) -> None:
        """Put the new files in place. Until `keep`, the next run takes them out again."""
        leaving = set(map(self.path, steps.aside))
        for new in (self.path(name) for _, name in steps.place):
            if os.path.lexists(new) and leaving.isdisjoint((new, *new.parents)):
                raise OutsideError(f"`{new}` appeared while envfix was working", "run it again")
        self._write("clearing", steps)
        for number, path in enumerate(steps.aside):
            _move(self.path(path), self.old / str(number))
        self._enter("placing")
        for source, path in steps.place:
            _move(self.new / source, self.path(path))

    def add_links(self, links: Mapping[Path, str], summary: Sequence[str]) -> None:
        """Make links part of a repair that is being tested."""
        steps, began = self.steps, self.written_ns
        targets = {os.path.relpath(path, self.home): target for path, target in links.items()}
        place = [*steps.place, *(("link", name) for name in targets)]
        files = {**steps.files, **{name: f"link={target}" for name, target in targets.items()}}
        self._write("placing", replace(steps, place=place, summary=summary, files=files))
        os.utime(self._file("placing"), ns=(began, began))
        for path, target in links.items():
            path.symlink_to(target)
            hand_over(path)

    def keep(self) -> None:
        self._enter("done")

    def abandon(self) -> None:
        self._enter("abandoned")

    def roll_back(self) -> None:
        """Restore the earlier state, and delete the repair. It can be stopped and run again.

        It deletes whatever is in the way, so ask `later_changes` first.
        """
        steps = self.steps
        if self.state == "done":
            self._enter("placing")
        if self.state == "placing":
            with contextlib.suppress(OSError):  # a full disk must not stop a roll-back
                (self.folder / "undoing").touch()
            for _, path in reversed(steps.place):
                _delete(self.path(path))
            self._enter("clearing")
        for number, path in reversed(list(enumerate(steps.aside))):
            if os.path.lexists(self.old / str(number)):
                _move(self.old / str(number), self.path(path))
        self.drop()

    def drop(self) -> None:
        """Without its journal, what is left of a repair is only deleted."""
        if state := self.state:
            self._file(state).unlink()
        shutil.rmtree(self.folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.folder.parent.rmdir()
            self.folder.parent.parent.rmdir()

    def backup_bytes(self) -> int:
        return sum(path.lstat().st_size for path in files_under(self.old))

    def _file(self, state: State) -> Path:
        return self.folder / f"{state}.json"

    def _write(self, state: State, steps: Steps) -> None:
        text = json.dumps({"format": JOURNAL_FORMAT, **vars(steps)}, indent=1)
        write_atomically(self._file(state), text.encode())

    def _enter(self, state: State) -> None:
        assert self.state
        self._file(self.state).rename(self._file(state))


def _delete(path: Path) -> None:
    _partial(path).unlink(missing_ok=True)
    if is_folder(path):
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _partial(path: Path) -> Path:
    return path.with_name(Journal.PARTIAL)


def _move(source: Path, target: Path) -> None:
    """Rename, or get as near to that as the file system allows.

    A container cannot rename a folder of its image, and nothing renames across two disks. Such
    a move goes file by file, and running it again, in either direction, completes it.
    """
    make_folder(target.parent)
    if not (is_folder(source) and is_folder(target)):
        try:
            os.replace(source, target)
            return
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
    if is_folder(source):
        target.mkdir(exist_ok=True)
        if not os.listdir(target):
            copy_owner(source, target)
            shutil.copymode(source, target)
        for folder in (source, target):
            _partial(folder / "any").unlink(missing_ok=True)
        for name in os.listdir(source):
            _move(source / name, target / name)
        source.rmdir()
        return
    partial = _partial(target)
    partial.unlink(missing_ok=True)
    shutil.copy2(source, partial, follow_symlinks=False)
    copy_owner(source, partial)
    os.replace(partial, target)
    source.unlink()
