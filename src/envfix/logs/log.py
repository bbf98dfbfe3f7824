"""The lines that were kept of all the files, and how to search them."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate

from envfix.logs.lines import Line
from envfix.logs.patterns import Pattern, lower
from envfix.logs.rules import marks

_SHORTEST_WRAPPED = 30
_NEIGHBOURHOOD = 400
Found = tuple[int, re.Match[str]]
"""A line's index, and the match that starts in it."""


class _View:
    """The lines as one text, each followed by a line break or by what undoes a wrap."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.text = "".join(texts)
        self.lowered = lower(self.text)
        self.starts = [0, *accumulate(map(len, texts))]

    def rows_with(self, literal: str) -> Iterator[int]:
        at = self.lowered.find(literal)
        while at >= 0:
            row = bisect_right(self.starts, at) - 1
            yield row
            at = self.lowered.find(literal, self.starts[row + 1])


class Log:
    def __init__(self, lines: Iterable[Line]) -> None:
        self.lines = list(lines)
        self._found: dict[Pattern, list[Found]] = {}

    def find(self, pattern: Pattern) -> list[Found]:
        """Every line that matches, alone or continued by the next lines of its speaker."""
        if pattern not in self._found:
            found = {
                index: match
                for index in self._plain.rows_with(pattern.literal)
                if (match := pattern.search(self.lines[index].text))
            }
            for view in self._unwrapped:
                for index, match in _across_lines(pattern, view, set(found)):
                    found.setdefault(index, match)
            self._found[pattern] = sorted(found.items())
        return self._found[pattern]

    def marked(self, *names: str) -> Iterator[Found]:
        """The matches of these marks, pattern by pattern."""
        return (found for name in names for each in marks()[name] for found in self.find(each))

    def shows(self, *names: str) -> bool:
        return any(self.marked(*names))

    def last_marked(self, *names: str) -> int:
        """The index of the last line with one of these marks, or -1."""
        return max((index for index, _ in self.marked(*names)), default=-1)

    def before(self, index: int, count: int) -> list[Line]:
        """The previous lines of the same speaker, the nearest first."""
        return self._own(index, self.lines[max(index - _NEIGHBOURHOOD, 0) : index][::-1])[:count]

    def after(self, index: int, count: int) -> list[Line]:
        """The next lines of the same speaker."""
        return self._own(index, self.lines[index + 1 : index + _NEIGHBOURHOOD])[:count]

    def _own(self, index: int, near: Sequence[Line]) -> list[Line]:
        own = self.lines[index]
        return [line for line in near if (line.file, line.speaker) == (own.file, own.speaker)]

    @cached_property
    def _plain(self) -> _View:
        return _View([line.text + "\n" for line in self.lines])

    @cached_property
    def _unwrapped(self) -> list[_View]:
        """Mail and forums wrap between words, and a terminal wraps anywhere."""
        return [
            _View(
                [
                    line.text + (joint if _may_wrap(line, following) else "\n")
                    for line, following in zip(self.lines, [*self.lines[1:], None], strict=False)
                ],
            )
            for joint in (" ", "")
        ]


def _may_wrap(line: Line, following: Line | None) -> bool:
    return (
        following is not None
        and len(line.shown) >= _SHORTEST_WRAPPED
        and following.file == line.file
        and following.speaker in ("", line.speaker)
    )


def _across_lines(pattern: Pattern, view: _View, known: set[int]) -> Iterator[Found]:
    for row in view.rows_with(pattern.literal):
        if row in known:
            continue
        first = row - (row > 0 and row - 1 not in known)
        start = view.starts[first]
        match = pattern.search(view.text[start : view.starts[min(row + 3, len(view.starts) - 1)]])
        if match and "\n" not in match[0] and not pattern.source.startswith("^"):
            at = bisect_right(view.starts, start + match.start()) - 1
            last = bisect_right(view.starts, start + match.end() - 1) - 1
            if last > at and (last not in known or at in known):
                yield at, match
