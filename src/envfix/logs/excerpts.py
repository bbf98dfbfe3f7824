"""Cut a log of any size down to its start, its end, and what surrounds the lines that matter.

Lines that differ only in their numbers have one shape. Each new shape is searched once, and only
by the patterns whose words it holds, so nearly all of the work happens in C.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, pairwise

from envfix.logs.lines import LONGEST_LINE, decoded, folded, plain
from envfix.logs.patterns import Pattern
from envfix.logs.prefilter import VARYING, Prefilter

_ENDS_BYTES = 128 * 1024
"""Kept of the start and of the end, shared between the files."""
_CONTEXT_BYTES = 5 * 1024
_BUDGET_BYTES = 512 * 1024
"""Once this much context is kept, only the first match of a pattern adds to it."""
_HITS_PER_PATTERN = 24
_MISSED_BYTES_PER_PATTERN = 256 * 1024
"""A pattern whose words keep turning up in new lines that it does not match is given up."""
_REMEMBERED_BYTES = 4 * 2**20
_NUMBER = re.compile(r"(?<![A-Za-z_{,\d])\d")


@dataclass(frozen=True)
class Excerpt:
    offset: int
    line: int
    """The number of its first line, from 1."""
    data: bytes


class Excerpter:
    def __init__(self, patterns: Iterable[Pattern], files: int) -> None:
        self._patterns = list(dict.fromkeys(patterns))
        self._ends = max(_ENDS_BYTES // files, 256)
        self._hits: Counter[Pattern] = Counter()
        self._missed_bytes: Counter[Pattern] = Counter()
        self._done: set[Pattern] = set()
        self._kept = 0
        self._seen: set[bytes] = set()
        self._seen_bytes = 0
        self._numeric: dict[bytes, set[Pattern]] = {}
        """Shapes whose numbers decide, as in `exitcode: -9`, with the patterns that care."""

    def excerpts(self, blocks: Iterable[bytes]) -> list[Excerpt]:
        """What is kept of one file, in order and without overlaps."""
        spans: list[Excerpt] = []
        before, offset, line = b"", 0, 1
        for block, following in pairwise(chain(filter(None, blocks), [b""])):
            text = before + block + following[:_CONTEXT_BYTES]
            ranges = [] if offset else [(0, self._ends)]
            if not following:
                ranges.append((len(text) - self._ends, len(text)))
            if offset or len(text) > 2 * self._ends:
                found = self._find(block + following[:LONGEST_LINE])
                ranges += [
                    (len(before) + start - _CONTEXT_BYTES, len(before) + end + _CONTEXT_BYTES)
                    for start, end in found
                ]
            first_line = line - before.count(b"\n")
            for start, end in (_whole_lines(text, *pair) for pair in ranges):
                number = first_line + text.count(b"\n", 0, start)
                spans.append(Excerpt(offset - len(before) + start, number, text[start:end]))
            before = (before + block)[-max(self._ends, _CONTEXT_BYTES) :]
            offset += len(block)
            line += block.count(b"\n")
        return _merged(spans)

    def _find(self, block: bytes) -> Iterator[tuple[int, int]]:
        lines = block.replace(b"\r", b"\n").split(b"\n")
        if max(map(len, lines)) > LONGEST_LINE:
            lines = [piece for line in lines for piece in folded(line)]
        shapes = b"\n".join(lines).translate(None, VARYING).split(b"\n")
        examples = dict(zip(reversed(shapes), reversed(lines), strict=True))
        for line, pattern in chain(self._new(examples), self._renumbered(shapes, lines, examples)):
            self._hits[pattern] += 1
            if self._hits[pattern] >= _HITS_PER_PATTERN:
                self._done.add(pattern)
            if self._hits[pattern] == 1 or self._kept < _BUDGET_BYTES:
                self._kept += 2 * _CONTEXT_BYTES
                start = block.find(line)
                yield start, start + len(line)

    def _new(self, examples: dict[bytes, bytes]) -> Iterator[tuple[bytes, Pattern]]:
        """The matches among the shapes that have not been seen before."""
        if self._seen_bytes > _REMEMBERED_BYTES:
            self._seen, self._seen_bytes, self._numeric = set(), 0, {}
        fresh = [shape for shape in reversed(examples) if shape not in self._seen]
        self._seen.update(fresh)
        self._seen_bytes += sum(map(len, fresh)) + 80 * len(fresh)
        for index, pattern in self._prefilter.find(fresh, self._done):
            line = examples[fresh[index]]
            if pattern in self._done:
                continue
            if pattern.search(plain(decoded(line))):
                yield line, pattern
                continue
            self._missed_bytes[pattern] += len(line)
            if self._missed_bytes[pattern] > _MISSED_BYTES_PER_PATTERN:
                self._done.add(pattern)
            elif _NUMBER.search(pattern.source):
                self._numeric.setdefault(fresh[index], set()).add(pattern)

    def _renumbered(
        self, shapes: Sequence[bytes], lines: Sequence[bytes], examples: dict[bytes, bytes]
    ) -> Iterator[tuple[bytes, Pattern]]:
        """The matches among lines whose shape did not match with other numbers."""
        present = self._numeric.keys() & examples.keys()
        wanted = {pattern for shape in present for pattern in self._numeric[shape]} - self._done
        if not wanted:
            return
        chosen = list(compress(lines, map(self._numeric.__contains__, shapes)))
        text = b"\n".join(chosen).translate(None, b"\"'`\\").lower().decode("latin-1")
        for pattern in sorted(wanted, key=lambda pattern: pattern.source):
            if match := pattern.lowered.search(text):
                yield chosen[text.count("\n", 0, match.start())], pattern

    @cached_property
    def _prefilter(self) -> Prefilter:
        return Prefilter(self._patterns)


def _whole_lines(text: bytes, start: int, end: int) -> tuple[int, int]:
    """Widen a range to the ends of its lines, where those are near."""
    start, end = max(start, 0), min(end, len(text))
    line_start = text.rfind(b"\n", max(start - LONGEST_LINE, 0), start) + 1
    return line_start or start, text.find(b"\n", end, end + LONGEST_LINE) + 1 or end


def _merged(spans: list[Excerpt]) -> list[Excerpt]:
    merged: list[Excerpt] = []
    for span in sorted(spans, key=lambda span: span.offset):
        if merged and (shared := merged[-1].offset + len(merged[-1].data) - span.offset) >= 0:
            last = merged[-1]
            merged[-1] = Excerpt(last.offset, last.line, last.data + span.data[shared:])
        else:
            merged.append(span)
    return merged
