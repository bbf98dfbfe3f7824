"""Bounded reads from a file that may be cut short or garbled."""

import os
import struct
from functools import cached_property
from typing import IO, Any

MAX_TABLE_BYTES = 256 * 2**20


class InvalidBinaryError(ValueError):
    """The file is not what it claims to be. The message completes "the file ..."."""


class OtherFormatError(InvalidBinaryError):
    """Nothing says that the file was ever a library."""


class Source:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    @cached_property
    def size(self) -> int:
        return self._file.seek(0, os.SEEK_END)

    def head(self, length: int) -> bytes:
        self._file.seek(0)
        return self._file.read(length)

    def require(self, end: int, what: str) -> None:
        if end > self.size:
            raise InvalidBinaryError(
                f"is cut short: it has {self.size:,} bytes, and {what} should reach {end:,}"
            )

    def read(self, offset: int, length: int, what: str) -> bytes:
        if offset < 0 or not 0 <= length <= MAX_TABLE_BYTES:
            raise InvalidBinaryError(f"is garbled: {what} cannot be {length:,} bytes long")
        self.require(offset + length, what)
        self._file.seek(offset)
        data = self._file.read(length)
        if len(data) < length:
            raise InvalidBinaryError(f"is cut short in {what}")
        return data

    def unpack(self, layout: struct.Struct, offset: int, what: str) -> tuple[Any, ...]:
        return layout.unpack(self.read(offset, layout.size, what))

    def table(
        self, layout: struct.Struct, offset: int, count: int, what: str
    ) -> list[tuple[Any, ...]]:
        return list(layout.iter_unpack(self.read(offset, layout.size * count, what)))
