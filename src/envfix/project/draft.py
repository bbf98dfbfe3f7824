"""A file that is being edited. Whatever is not replaced keeps its bytes."""

import re
from difflib import SequenceMatcher
from pathlib import Path

from envfix.errors import InputError, OutsideError
from envfix.system.text import decode, encoding_of

_LINE = re.compile(r"[^\r\n]*(?:\r?\r?\n|\r)|[^\r\n]+")


def changed_meanwhile(path: Path) -> OutsideError:
    return OutsideError(f"`{path}` changed while envfix was working on it", "run the command again")


class Draft:
    """Offsets are those of `text`, which is the file as `decode` gives it."""

    def __init__(self, path: Path, text: str) -> None:
        self.path, self.before, self.text = path, text, text
        try:
            self.original = path.read_bytes()
        except OSError as error:
            raise OutsideError(f"cannot read `{path}`: {error.strerror}") from error
        if decode(self.original) != text:
            raise changed_meanwhile(path)
        self._codec = encoding_of(self.original)
        self._raw = self.original.decode(self._codec, "replace")
        if self._raw.encode(self._codec, "replace") != self.original:
            raise InputError(
                f"`{path}` has bytes that are not text, so an edit could lose them",
                "save it as UTF-8, and run this again",
            )

    @property
    def data(self) -> bytes:
        """Lines that did not change keep their bytes. New ones get the file's usual line end."""
        raw, new = _LINE.findall(self._raw.replace("\ufeff", "")), _LINE.findall(self.text)
        ends = re.findall(r"\r?\r?\n|\r", self._raw)
        usual = max(dict.fromkeys(ends), key=ends.count, default="\n")
        lines = [line.replace("\n", usual) for line in new]
        matcher = SequenceMatcher(None, _LINE.findall(self.before), new)
        for old, at, size in matcher.get_matching_blocks():
            lines[at : at + size] = raw[old : old + size]
        return ("\ufeff" * self._raw.startswith("\ufeff") + "".join(lines)).encode(self._codec)

    def replace(self, start: int, end: int, new: str) -> None:
        self.text = self.text[:start] + new + self.text[end:]

    def line_start(self, offset: int) -> int:
        return self.text.rfind("\n", 0, offset) + 1

    def line_end(self, offset: int) -> int:
        """Before the line break."""
        end = self.text.find("\n", offset)
        return len(self.text) if end < 0 else end

    def lead(self, offset: int) -> str:
        """What precedes an offset on its line."""
        return self.text[self.line_start(offset) : offset]
