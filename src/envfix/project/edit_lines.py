"""Edit requirements files, and the lists of a conda environment, line by line."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from envfix.errors import InputError
from envfix.project.change import ProjectEdit
from envfix.project.draft import Draft
from envfix.project.entries import IndexSource, Place, Requirements
from envfix.project.torch_index import torch_url

_INDEX_OPTION = re.compile(r"(?<!\S)(?:-[if]|--(?:extra-)?index-url|--find-links)[= ]*(\S+)")


class LineEdits:
    """Collects edits by the offsets of the unedited texts, and then makes them all."""

    def __init__(self, draft_of: Callable[[Path], Draft]) -> None:
        self.draft_of = draft_of
        self._edits: dict[Path, list[tuple[int, int, str]]] = {}

    def add(self, path: Path, start: int, end: int, text: str) -> None:
        self._edits.setdefault(self.draft_of(path).path, []).append((start, end, text))

    def rewrite(self, place: Place, lines: Sequence[str]) -> None:
        old = self.draft_of(place.path).text[place.start : place.end]
        quoted = _is_yaml(place.path) and old.startswith(("'", '"'))
        self.add(place.path, place.start, place.end, json.dumps(lines[0]) if quoted else lines[0])
        self.below(place, lines[1:])

    def above(self, place: Place, lines: Sequence[str]) -> None:
        start = self.draft_of(place.path).line_start(place.start)
        self.add(place.path, start, start, "".join(f"{line}\n" for line in self._led(place, lines)))

    def below(self, place: Place, lines: Sequence[str]) -> None:
        self.insert_after(self.draft_of(place.path), place.end, self._led(place, lines))

    def insert_after(self, draft: Draft, offset: int, lines: Sequence[str]) -> None:
        """Below the line that holds the offset."""
        end = draft.line_end(offset)
        at = end + 1 if end < len(draft.text) or draft.lead(end) else end
        self.add(draft.path, at, at, "".join(f"{line}\n" for line in lines))

    def remove(self, place: Place) -> None:
        """A comment on its line stays."""
        draft = self.draft_of(place.path)
        start, end = draft.line_start(place.start), draft.line_end(place.end)
        indent = self._lead(place).partition("-")[0]
        if (comment := draft.text.find("#", place.end, end)) >= 0:
            self.add(place.path, start, comment, indent)
        else:
            self.add(place.path, start, end + 1, "")

    def finish(self) -> None:
        for path, edits in self._edits.items():
            draft = self.draft_of(path)
            # The edits take every line to end in a break. A file that lacks the last one stays so.
            unfinished = bool(draft.lead(len(draft.text)))
            draft.replace(len(draft.text), len(draft.text), "\n" * unfinished)
            for start, end, text in sorted(dict.fromkeys(edits), key=lambda edit: edit[:2])[::-1]:
                draft.replace(start, end, text)
            draft.replace(len(draft.text) - unfinished, len(draft.text), "")

    def _led(self, place: Place, lines: Sequence[str]) -> list[str]:
        return led_by(self._lead(place), lines)

    def _lead(self, place: Place) -> str:
        if not _is_yaml(place.path):
            return ""
        lead = self.draft_of(place.path).lead(place.start)
        if not re.fullmatch(r" *- +", lead):
            raise uneditable_list(place)
        return lead


def uneditable_list(place: Place) -> InputError:
    return InputError(
        f"{place}: envfix edits only lists that have each `- item` on a line of its own",
        "rewrite the list that way, and run `envfix pin` again",
    )


def led_by(lead: str, lines: Sequence[str]) -> list[str]:
    """As items of a list whose lines start with `lead`. Comments only take its indent."""
    return [(lead.partition("-")[0] if line[0] == "#" else lead) + line for line in lines]


def edit_lines(
    found: Requirements, change: ProjectEdit, edits: LineEdits, append: Callable[[list[str]], None]
) -> None:
    """`append` adds lines to the end of the project's list of pip requirements."""
    for path in found.files:
        for start, end in change.old_comments(edits.draft_of(path).text):
            edits.add(path, start, end, "")
    head = [
        change.comment,
        *(_link(change.index, index_pin.name) for index_pin in change.index_pins if change.index),
    ]
    new = [line for pin in change.pins if not pin.entry for line in pin.lines()]
    anchor = change.anchor.place if change.anchor else None
    if anchor:
        edits.above(_top_of_block(found, anchor), head)
    for pin in change.pins:
        if pin.entry and pin.entry.place:
            edits.rewrite(pin.entry.place, pin.lines())
    if anchor:
        edits.below(anchor, new)
    else:
        append([*head, *new])
    for entry in change.removed:
        if entry.place:
            edits.remove(entry.place)
    for place in dict.fromkeys(source.place for source in change.dropped_sources):
        _drop_sources(
            edits, place, {s: n for s, n in change.dropped_sources.items() if s.place == place}
        )


def append_to(edits: LineEdits, found: Requirements) -> Callable[[list[str]], None]:
    draft = edits.draft_of(found.files[0])
    # A final backslash would join the first new line to the last old one.
    gap = [""] * draft.text.rstrip().endswith("\\")
    return lambda lines: edits.insert_after(draft, len(draft.text), [*gap, *lines])


def _link(index: str | None, name: str) -> str:
    return f"--find-links {index}/{name}/"


def _top_of_block(found: Requirements, anchor: Place) -> Place:
    """The first of the lines with links to PyTorch's index that stand right above the anchor."""
    links = {
        source.place.line: source.place
        for source in found.sources
        if source.place.path == anchor.path and source.kind == "links" and torch_url(source.url)
    }
    while anchor.line - 1 in links:
        anchor = links[anchor.line - 1]
    return anchor


def _drop_sources(
    edits: LineEdits, place: Place, sources: dict[IndexSource, Sequence[str]]
) -> None:
    """Other options on the same line stay."""
    line = edits.draft_of(place.path).text[place.start : place.end].replace("\\\n", " ")
    line = line.strip("'\"") if _is_yaml(place.path) else line
    options = _INDEX_OPTION.findall(line)
    urls = {source.url for source in sources}

    def kept(match: re.Match[str]) -> str:
        return "" if len(options) == len(sources) or match[1].strip("'\"") in urls else match[0]

    lines = [rest] if (rest := " ".join(_INDEX_OPTION.sub(kept, line).split())) else []
    for (source, names), written in zip(sources.items(), options, strict=False):
        url = written.strip("'\"") if len(options) == len(sources) else source.url
        lines += [_link(url.rstrip("/"), name) for name in names]
    if lines:
        edits.rewrite(place, lines)
    else:
        edits.remove(place)


def _is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yml", ".yaml")
