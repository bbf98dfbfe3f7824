"""Find, among many lines, the few that hold the plain words of some pattern."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from envfix.logs.patterns import Pattern

VARYING = b"0123456789\"'`\\" + bytes(range(128, 256))
"""What is dropped from a line to get its shape."""
_LETTERS = bytes(ord(chr(b).lower()) if bytes([b]).isalpha() else 32 for b in range(256))
_END = b"\0"
_WORDS = _END + _LETTERS[1:]
_COLOUR = re.compile(rb"\x1b\[[;?]*[A-Za-z]")
_BATCH = 512
"""Lines that share one set of words: the fewer, the fewer patterns find all of theirs in it."""


@dataclass(frozen=True)
class _Keywords:
    pattern: Pattern
    words: frozenset[bytes]
    """Those that every match holds whole."""
    phrases: tuple[bytes, ...]
    """The longest first."""
    stems: frozenset[bytes]
    """Their other words, which a match can hold as parts of longer ones."""

    @classmethod
    def of(cls, pattern: Pattern) -> "_Keywords":
        runs = [run.encode().translate(_LETTERS, VARYING) for run in pattern.runs]
        phrases = sorted({b" ".join(run.split()) for run in runs} - {b""}, key=len, reverse=True)
        words = _whole_words(runs)
        if not any(len(word) > 2 for word in words):  # then a match must begin and end at a word
            runs[0] = b" " + runs[0]
            runs[-1] += b" "
            words = _whole_words(runs)
        return cls(pattern, words, tuple(phrases), frozenset(b" ".join(phrases).split()) - words)


def _whole_words(runs: Sequence[bytes]) -> frozenset[bytes]:
    return frozenset(word for run in runs for word in run.split(b" ")[1:-1] if word)


class Prefilter:
    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self._by_word: dict[bytes, list[_Keywords]] = {}
        # A pattern without ASCII letters has no words, and is looked for only at a log's ends.
        for keywords in map(_Keywords.of, patterns):
            if keywords.phrases:
                longest = max(sorted(keywords.words), key=len, default=b"")
                self._by_word.setdefault(longest, []).append(keywords)

    def find(self, shapes: Sequence[bytes], done: set[Pattern]) -> Iterator[tuple[int, Pattern]]:
        """Each shape's index with each pattern, not yet `done`, that could match it."""
        for first in range(0, len(shapes), _BATCH):
            batch = _COLOUR.sub(b"", (b" %s " % _END).join(shapes[first : first + _BATCH]))
            words = batch.translate(_WORDS).split()
            present = {b"", *words}
            vocabulary = b" ".join(present)
            live = [
                keywords
                for word in sorted(present.intersection(self._by_word))
                for keywords in self._by_word[word]
                if keywords.pattern not in done
                and keywords.words <= present
                and all(map(vocabulary.__contains__, keywords.stems))
            ]
            text = b" ".join(words) if live else b""
            for keywords in live:
                for index in _lines_with(keywords.phrases, text):
                    yield first + index, keywords.pattern


def _lines_with(phrases: Sequence[bytes], text: bytes) -> Iterator[int]:
    index = start = 0
    while (at := text.find(phrases[0], start)) >= 0:
        index += text.count(_END, start, at)
        line_start, start = text.rfind(_END, 0, at) + 1, text.find(_END, at)
        if start < 0:
            start = len(text)
        if all(text.find(phrase, line_start, start) >= 0 for phrase in phrases[1:]):
            yield index
