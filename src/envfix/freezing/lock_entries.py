"""A locked package together with its row of `pylock.toml`."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from envfix.model.plan import Package
from envfix.solver.pylock import read_packages
from envfix.system.secrets import without_credentials
from envfix.system.toml import parse_toml

Row = dict[str, Any]


class LockEntry(NamedTuple):
    package: Package
    row: Row

    def changed(self, **fields: Any) -> "LockEntry":
        """With these fields of its package replaced."""
        return LockEntry(replace(self.package, **fields), self.row)


def rows_in(pylock: str) -> dict[str, Row]:
    return {row["name"]: row for row in parse_toml(pylock).get("packages", ())}


def from_rows(rows: Mapping[str, Row], out: Path, by_url: Collection[str]) -> dict[str, LockEntry]:
    packages = read_packages(pylock_of(rows.values()), out, by_url, {})
    return {package.name: LockEntry(package, rows[package.name]) for package in packages}


def with_row(package: Package) -> LockEntry:
    """For a package that is not from an index: a folder, a commit or a file."""
    url, _, inner = without_credentials(package.url or "").partition("#subdirectory=")
    place = {"subdirectory": inner} if inner else {}
    row: Row = {"name": package.name}
    if package.path:
        row["directory"] = {"path": package.path, "editable": package.editable}
    elif url.startswith("git+"):
        url, _, commit = url.removeprefix("git+").rpartition("@")
        row["vcs"] = {"type": "git", "url": url, "commit-id": commit, **place}
    else:
        archive = {"url": url, "hashes": {"sha256": package.hashes[0]}, **place}
        row |= {"version": package.version, "archive": archive}
    return LockEntry(package, row)


def pylock_of(rows: Iterable[Row]) -> str:
    tables = (
        "\n[[packages]]\n" + "".join(f"{key} = {_toml(value)}\n" for key, value in row.items())
        for row in rows
    )
    body = "".join(tables) or "packages = []\n"
    return f'lock-version = "1.0"\ncreated-by = "envfix"\n{body}'


def _toml(value: Any) -> str:
    """tomlkit takes seconds over the files of a few hundred packages."""
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key} = {_toml(item)}' for key, item in value.items())} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return (
        value.isoformat() if hasattr(value, "isoformat") else json.dumps(value, ensure_ascii=False)
    )
