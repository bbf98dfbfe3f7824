"""Read users' text files however they were saved."""

import codecs
import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

from envfix.errors import InputError

MAX_FILE_BYTES = 64 * 2**20
_ENCODINGS = [
    *("ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"),
    *("cp1252", "cp1251", "gb18030", "cp932", "cp949", "latin_1"),
]
"""What editors and shells save. Given every code page, short files are often misread."""
_T = TypeVar("_T")


def encoding_of(data: bytes, excluded: Collection[str] = ()) -> str:
    """The codec to read `data` with, and to write it back with. A BOM is read as U+FEFF."""
    from charset_normalizer import from_bytes  # slow to import, and many runs read no file

    allowed = [name for name in _ENCODINGS if name not in excluded]
    matches = from_bytes(data, cp_isolation=allowed, threshold=2, preemptive_behaviour=False)
    # The library's own ranking expects prose: it takes the line `runpod~=1.7.0` for UTF-16.
    match = min(matches, key=lambda m: m.encoding not in ("ascii", "utf_8"), default=None)
    name = match.encoding if match else "utf_8"
    order = "_le" if data.startswith(codecs.BOM_LE) else "_be"
    return {"ascii": "utf_8", "utf_16": name + order, "utf_32": name + order}.get(name, name)


def decode(data: bytes) -> str:
    """The text without BOMs, and with LF at the end of every line."""
    text = data.decode(encoding_of(data), errors="replace").replace("\ufeff", "")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read `{path}`: {error.strerror}") from error
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"`{path}` is larger than {MAX_FILE_BYTES >> 20} MB")
    return decode(data)


def load_record(
    text: str, path: Path, what: str, newest_format: int, build: Callable[[Any], _T]
) -> _T:
    """Turn one of envfix's own versioned JSON files into a value, or say what is wrong with it."""
    try:
        data = json.loads(text)
        if not isinstance(data["format"], int):
            raise ValueError("`format` is not a whole number")
        if data["format"] > newest_format:
            raise InputError(
                f"`{path}` is a {what} of format {data['format']}, "
                f"and this envfix reads up to format {newest_format}",
                "upgrade envfix",
            )
        return build(data)
    except KeyError as error:
        raise InputError(f"`{path}` is not a valid {what}: the key {error} is missing") from error
    except (TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(f"`{path}` is not a valid {what}: {error}") from error
