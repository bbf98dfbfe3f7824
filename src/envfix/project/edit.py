"""Apply a ProjectEdit to drafts of a project's files, and save them."""

import difflib
from collections.abc import Sequence
from io import StringIO
from pathlib import Path

from envfix.project.change import ProjectEdit
from envfix.project.draft import Draft, changed_meanwhile
from envfix.project.edit_conda import append_to_pip
from envfix.project.edit_lines import LineEdits, append_to, edit_lines
from envfix.project.edit_pyproject import edit_pyproject
from envfix.project.entries import Requirements
from envfix.system.files import write_atomically


def draft_change(found: Requirements, change: ProjectEdit) -> list[Draft]:
    """The files that differ. Nothing is written."""
    drafts: dict[Path, Draft] = {}

    def draft_of(path: Path) -> Draft:
        real = path.resolve()
        if real not in drafts:
            drafts[real] = Draft(path, found.texts[real])
        return drafts[real]

    if found.is_pyproject:
        edit_pyproject(found, change, draft_of(found.files[0]))
    else:
        edits = LineEdits(draft_of)
        append = (append_to_pip if found.format == "conda" else append_to)(edits, found)
        edit_lines(found, change, edits, append)
        edits.finish()
    return [draft for draft in drafts.values() if draft.text != draft.before]


def save(drafts: Sequence[Draft]) -> None:
    """If one file cannot be written, those before it get their old bytes back."""
    for draft in drafts:
        if draft.path.read_bytes() != draft.original:
            raise changed_meanwhile(draft.path)
    written: list[Draft] = []
    try:
        for draft in drafts:
            write_atomically(draft.path, draft.data)
            written.append(draft)
    except BaseException:
        for draft in written:
            write_atomically(draft.path, draft.original)
        raise


def unified_diff(drafts: Sequence[Draft]) -> str:
    lines: list[str] = []
    for draft in drafts:
        before, after = StringIO(draft.before).readlines(), StringIO(draft.text).readlines()
        lines += difflib.unified_diff(before, after, str(draft.path), str(draft.path))
    return "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines
    )
