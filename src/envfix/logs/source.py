"""Turn files, folders and standard input into blocks of UTF-8."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import Any

from envfix.errors import InputError
from envfix.system.text import encoding_of

STDIN = "-"
BLOCK_BYTES = 2**20
MAX_FILES = 4096
MAX_EXPANDED_BYTES = 2**30
MAX_NOTEBOOK_BYTES = 16 * 2**20
"""A larger notebook is read as plain text."""

_COMPRESSED: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"%PDF": "a PDF",
    b"\x7fELF": "a program or a core dump",
}
_LOG_SUFFIXES = {".log", ".txt", ".out", ".err", ".ipynb", ".stdout", ".stderr"}
_CONTROLS = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
_HIGH_BYTES = bytes(range(128, 256))


def log_files(paths: Iterable[Path | str]) -> list[Path]:
    """The paths, with each folder replaced by the logs below it."""
    files: dict[Path, None] = {}
    for path in map(Path, paths):
        found = [path]
        if str(path) != STDIN and path.is_dir():
            found = sorted(islice(filter(_is_log, path.rglob("*")), MAX_FILES + 1))
            if not found:
                kinds = ", ".join(sorted(_LOG_SUFFIXES))
                raise InputError(f"`{path}` holds no log", f"a folder is searched for {kinds}")
        files |= dict.fromkeys(found)
    if len(files) > MAX_FILES:
        raise InputError(f"that is more than {MAX_FILES} logs", "name those of the failed job")
    return list(files)


def _is_log(path: Path) -> bool:
    named = path.name in ("stdout", "stderr", "error.json")
    return (named or not _LOG_SUFFIXES.isdisjoint(path.suffixes)) and path.is_file()


def read_blocks(path: Path) -> Iterator[bytes]:
    """Raises InputError for what cannot be read or is not text."""
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == STDIN else path.open("rb") as file:
            yield from _notebook_outputs(_text(_expanded(file, path), path))
    except OSError as error:
        raise InputError(f"cannot read `{path}`: {error.strerror or error}") from error


def text_blocks(text: str) -> Iterator[bytes]:
    starts = range(0, len(text), BLOCK_BYTES)
    return _notebook_outputs(text[at : at + BLOCK_BYTES].encode(errors="replace") for at in starts)


def _expanded(file: Any, path: Path) -> Iterator[bytes]:
    head = file.peek(8)
    opener = next((use for magic, use in _COMPRESSED.items() if head.startswith(magic)), None)
    if not opener:
        yield from iter(lambda: file.read(BLOCK_BYTES), b"")
        return
    total, block, stream = 0, io.BytesIO(), opener(file)
    try:
        while data := stream.read1(BLOCK_BYTES):
            total += block.write(data)
            if total > MAX_EXPANDED_BYTES:
                raise InputError(
                    f"`{path}` expands to more than {MAX_EXPANDED_BYTES >> 30} GB",
                    "unpack it into a pipe, and give `-`",
                )
            if block.tell() >= BLOCK_BYTES:
                yield block.getvalue()
                block = io.BytesIO()
    except EOFError as error:  # a job that dies leaves its compressed log unfinished
        if not total:
            raise InputError(f"`{path}` is cut short before its first line") from error
    except (zlib.error, lzma.LZMAError) as error:
        raise InputError(f"`{path}` is damaged: {error}") from error
    yield block.getvalue()


def _text(blocks: Iterator[bytes], path: Path) -> Iterator[bytes]:
    first = next(blocks, b"")
    blocks = chain([first], blocks)
    # A block can end inside a character, and colour codes can pass for UTF-16 without a BOM.
    encoding = encoding_of(first.rstrip(_HIGH_BYTES), excluded=("utf_16_le", "utf_16_be"))
    kind = next((kind for magic, kind in _OTHER_FORMATS.items() if first.startswith(magic)), None)
    wide = encoding.startswith(("utf_16", "utf_32"))
    if not wide and len(first.translate(None, _CONTROLS)) < 0.95 * len(first) - 4:
        kind = kind or "binary data"
    if kind:
        raise InputError(f"`{path}` is {kind}, not a log", "pass a file with the text of the log")
    if encoding != "utf_8":
        blocks = (text.encode() for text in codecs.iterdecode(blocks, encoding, "replace"))
    # Zeros come from UTF-16 that PowerShell appended, or from truncating a log that was in use.
    return (block.replace(b"\0", b"") for block in blocks)


def _notebook_outputs(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Of a notebook only the outputs count: its code can quote any error."""
    held = list(islice(blocks, 1))
    start = b"".join(held).removeprefix(codecs.BOM_UTF8).lstrip()[:4096]
    if start.startswith(b"{") and (b'"cells"' in start or b'"nbformat"' in start):
        held += islice(blocks, MAX_NOTEBOOK_BYTES // BLOCK_BYTES)
        try:
            cells = json.loads(b"".join(held))["cells"]
            outputs = [_output(out) for cell in cells for out in cell.get("outputs", ())]
            held = ["\n".join(text.removesuffix("\n") for text in outputs).encode(errors="replace")]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            pass  # cut short or too large: its lines are still readable
    return chain(held, blocks)


def _output(output: Any) -> str:
    if "ename" in output:
        lines: Sequence[str] = output.get("traceback", ())
        return "\n".join([*lines, f"{output['ename']}: {output.get('evalue', '')}"])
    return "".join(output.get("text") or output.get("data", {}).get("text/plain", ""))
