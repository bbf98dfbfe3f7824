"""The file or folder that a `file:` URL stands for."""

from pathlib import Path
from urllib.parse import urlsplit


def local_file(url: str | None) -> Path | None:
    parts = urlsplit(url or "")
    if parts.scheme != "file":
        return None
    from urllib.request import url2pathname  # slow to import

    return Path(url2pathname(parts.path))
