"""Find what was changed after a repair began, and would be lost or muddled by rolling it back."""

import filecmp
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from envfix.environment.inventory import Distribution, Inventory, record_digest
from envfix.environment.journal import Journal, Steps
from envfix.environment.layout import Layout
from envfix.system.digests import file_digest
from envfix.system.files import files_under

BYTECODE = "__pycache__"
_HASHED_BYTES = 2**20


def fingerprint(path: Path) -> str:
    """Hashing gigabytes of libraries would double a repair's time, so those go by size and date."""
    if path.is_symlink():
        return f"link={os.readlink(path)}"
    status = path.stat()
    if status.st_size > _HASHED_BYTES or not path.is_file():
        return f"stat={status.st_size}:{int(status.st_mtime)}"  # images and archives keep seconds
    return _digest(path)


def later_changes(journal: Journal, layout: Layout) -> list[str]:
    """One sentence for each change. Packages come first, as they explain the files."""
    if not journal.state:  # it has changed nothing, so rolling it back destroys nothing
        return []
    steps = journal.steps
    return list(dict.fromkeys([*_packages(journal, steps, layout), *_files(journal, steps)]))


def _packages(journal: Journal, steps: Steps, layout: Layout) -> Iterator[str]:
    for name in _removed(journal, steps):
        if name.endswith(".dist-info"):
            yield f"{Path(name).stem} was removed or replaced"
    touched = {*map(journal.path, steps.aside), *(journal.path(path) for _, path in steps.place)}
    for distribution in Inventory(layout).every:
        # A second install of the same wheel shows only in the date of its RECORD.
        record = distribution.info / "RECORD"
        again = record.exists() and record.stat().st_mtime_ns > journal.written_ns
        known = distribution.info.name in steps.distributions or distribution.info in touched
        if (again or not known) and any(
            path in touched or not touched.isdisjoint(path.parents)
            for path in map(Path, distribution.files)
        ):
            yield f"{distribution} was installed"


def _removed(journal: Journal, steps: Steps) -> Iterator[str]:
    """The paths that are neither in the environment nor in the repair's folder."""
    if journal.state == "clearing":
        pairs = [(journal.old / str(number), path) for number, path in enumerate(steps.aside)]
    else:
        pairs = [] if journal.undoing else [(journal.new / new, path) for new, path in steps.place]
    for kept, path in pairs:
        if not os.path.lexists(kept) and not os.path.lexists(journal.path(path)):
            yield path


def _files(journal: Journal, steps: Steps) -> Iterator[str]:
    """Those that rolling back would delete or overwrite, and that the repair did not put there."""
    if journal.state == "clearing":
        for number, name in enumerate(steps.aside):
            kept = journal.old / str(number)
            for old in _users_files(kept):
                path = journal.path(name) / old.relative_to(kept)
                # A move between two disks that was stopped leaves one file in both places.
                if BYTECODE not in path.parts and os.path.lexists(path) and not _same(old, path):
                    yield f"`{path}` was written again"
        return
    placed = steps.files or _from_records(journal, steps)
    for name in dict.fromkeys([*(path for _, path in steps.place), *steps.aside]):
        for path in _users_files(journal.path(name)):
            expected = placed.get(os.path.relpath(path, journal.home))
            if expected is None:
                yield f"`{path}` was added"
            elif not _matches(path, expected, journal):
                yield f"`{path}` was edited"


def _users_files(top: Path) -> list[Path]:
    """Python writes bytecode whenever it runs, and a stopped move can leave a partial copy."""
    return sorted(
        path
        for path in files_under(top)
        if path.parent.name != BYTECODE and path.name != Journal.PARTIAL
    )


def _matches(path: Path, expected: str, journal: Journal) -> bool:
    if not expected:
        return path.lstat().st_mtime_ns <= journal.written_ns
    if expected.startswith("sha256=") and path.is_file() and not path.is_symlink():
        return _digest(path) == expected
    return fingerprint(path) == expected


def _same(one: Path, other: Path) -> bool:
    if one.is_symlink() or other.is_symlink():
        return fingerprint(one) == fingerprint(other)
    return filecmp.cmp(one, other, shallow=False)


def _from_records(journal: Journal, steps: Steps) -> Mapping[str, str]:
    """The first journals list no files, so go by the RECORDs of the packages that they placed."""
    files = {
        name: f"sha256={record_digest(bytes.fromhex(digest))}"
        for name, digest in steps.digests.items()
    }
    for source, name in steps.place:
        path = journal.path(name)
        for link in filter(Path.is_symlink, files_under(path)):
            files[os.path.relpath(link, journal.home)] = (
                fingerprint(link) if source == "link" else ""
            )
        if path.suffix == ".dist-info":
            info = journal.new / source if (journal.new / source / "RECORD").exists() else path
            for file, recorded in Distribution(path.stem, "", info).files.items():
                place = path.parent / os.path.relpath(file, info.parent)
                files[os.path.relpath(place, journal.home)] = recorded.digest
    return files


def _digest(path: Path) -> str:
    return f"sha256={record_digest(file_digest(path))}"
