"""The file or folder that a `file:` URL stands for."""

from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname


def local_file(url: str | None) -> Path | None:
    parts = urlsplit(url or "")
    return Path(url2pathname(parts.path)) if parts.scheme == "file" else None
