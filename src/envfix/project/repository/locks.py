"""Read the versions in `uv.lock` and `poetry.lock`."""

import os
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from envfix.errors import InputError
from envfix.model.versions import release_of
from envfix.system.text import read_text
from envfix.system.toml import parse_toml


def find_lock(root: Path) -> Path | None:
    return next(filter(os.path.isfile, (root / "uv.lock", root / "poetry.lock")), None)


def read_lock(path: Path) -> dict[str, tuple[str, ...]]:
    """Without local versions, oldest first. A lock for several Pythons can hold several."""
    versions: dict[str, set[Version]] = {}
    try:
        for row in parse_toml(read_text(path)).get("package", ()):
            if "version" in row:
                name = canonicalize_name(row["name"], validate=True)
                versions.setdefault(name, set()).add(release_of(row["version"]))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(
            f"`{path}` is not a lock file that envfix can read: {error}",
            "write it again with the project's own tool, or move it away",
        ) from error
    return {name: tuple(map(str, sorted(found))) for name, found in versions.items()}
