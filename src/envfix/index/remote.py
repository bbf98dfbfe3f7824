"""A wheel on an index, read in place over Range requests, or else downloaded whole."""

import contextlib
import hashlib
import io
import os
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

from envfix.index.http import Client
from envfix.index.pages import Wheel
from envfix.index.uv import TRY_AGAIN, IndexFailedError
from envfix.system.urls import local_file

MAX_WHEEL_BYTES = 16 * 2**30
_FIRST_BLOCK_BYTES, _LARGEST_BLOCK_BYTES = 2**18, 2**24
_PARTIAL = 206


@contextlib.contextmanager
def open_wheel(client: Client, wheel: Wheel) -> Iterator[zipfile.ZipFile]:
    """A whole download is held against the index's hash; a part, against the archive's CRCs."""
    path = local_file(wheel.url)
    with tempfile.TemporaryFile() as spool:
        try:
            with (
                path.open("rb") if path else _RemoteFile(client, wheel, spool) as file,
                zipfile.ZipFile(file) as archive,
            ):
                yield archive
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise IndexFailedError(f"`{wheel.name}` is damaged: {error}", TRY_AGAIN) from error


class _RemoteFile(io.RawIOBase):
    """`spool` holds the last answer: one block, or the whole file if the server ignores Range."""

    def __init__(self, client: Client, wheel: Wheel, spool: IO[bytes]) -> None:
        self._client, self._wheel, self._spool = client, wheel, spool
        self._position = 0
        self._held = range(0)
        self._length = 0
        self._fetch(0, _FIRST_BLOCK_BYTES)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._length)[whence]
        if position < 0:
            raise OSError("cannot seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer) and self._position < self._length:
            if self._position not in self._held:
                # Reading straight on doubles the block, so a long member takes few requests.
                ahead = 2 * len(self._held) if self._position == self._held.stop else 0
                size = min(max(ahead, _FIRST_BLOCK_BYTES), _LARGEST_BLOCK_BYTES)
                self._fetch(self._position, min(size, self._length - self._position))
            self._spool.seek(self._position - self._held.start)
            data = self._spool.read(len(buffer) - filled)
            buffer[filled : filled + len(data)] = data
            filled += len(data)
            self._position += len(data)
        return filled

    def _fetch(self, start: int, size: int) -> None:
        headers = {"Range": f"bytes={start}-{start + size - 1}", "Accept-Encoding": "identity"}
        answer = self._client.download(self._wheel.url, self._spool, MAX_WHEEL_BYTES, headers)
        received = total = self._spool.tell()
        if answer.status == _PARTIAL:
            span = answer.headers.get("Content-Range", "")
            match = re.fullmatch(rf"bytes {start}-{start + received - 1}/([0-9]{{1,15}})", span)
            if not match:
                raise self._fault("the index answered a Range request with the wrong bytes")
            total = int(match[1])
        else:
            start = 0
        if self._length not in (0, total):
            raise self._fault("its size changed while it was being read")
        self._length, self._held = total, range(start, start + received)
        if received == total:
            self._check_hash()

    def _check_hash(self) -> None:
        digest = hashlib.sha256()
        self._spool.seek(0)
        while block := self._spool.read(_LARGEST_BLOCK_BYTES):
            digest.update(block)
        if self._wheel.sha256 and self._wheel.sha256.lower() != digest.hexdigest():
            raise self._fault("its SHA-256 hash is not the one that the index lists")

    def _fault(self, reason: str) -> IndexFailedError:
        return IndexFailedError(f"could not read `{self._wheel.name}`: {reason}", TRY_AGAIN)
