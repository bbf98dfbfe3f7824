"""Entries from the values of `pyproject.toml`, in the forms that uv and Poetry share."""

import os
from dataclasses import replace
from pathlib import Path

from envfix.errors import InputError
from envfix.project.entries import Entry, Key
from envfix.project.markers import all_of, marked
from envfix.project.pip_format import parse_entry
from envfix.project.toml_file import TomlFile

LOCATION_KEYS = ("git", "url", "path", "file")


def standard_entry(toml: TomlFile, key: Key) -> Entry:
    """A PEP 508 string."""
    return entry_at(toml, key, " ".join(toml.get(key, str).split()))


def entry_at(toml: TomlFile, key: Key, text: str) -> Entry:
    place = toml.place(key)
    for root in ("${PROJECT_ROOT}", "{root:uri}"):  # PDM's and Hatch's names for the folder
        folder = toml.path.resolve().parent.as_uri()
        text = text.replace(f"file:///{root}", folder).replace(root, folder)
    entry = parse_entry(text, str(place), base=toml.path.parent)
    if not entry.requirement or entry.hashed or text.startswith("-"):
        raise InputError(
            f"{place}: `{text}` is not a requirement",
            "in `pyproject.toml`, a path or a URL needs the package's name, as in `tool @ git+https://...`",
        )
    return replace(entry, place=place)


def url_in(toml: TomlFile, key: Key) -> str | None:
    """The URL in a table with `git`, `url`, `path` or `file`."""
    git, url, path, file = (toml.get((*key, name), str) for name in LOCATION_KEYS)
    if git:
        scp = "://" not in git and ":" in git  # git@host:owner/name
        url = "git+" + (f"ssh://{git.replace(':', '/', 1)}" if scp else git.removeprefix("git+"))
        revisions = (toml.get((*key, name), str) for name in ("rev", "tag", "branch"))
        url += next((f"@{revision}" for revision in revisions if revision), "")
    elif path or file:
        url = Path(os.path.abspath(toml.path.parent / (path or file))).as_uri()
    subdirectory = toml.get((*key, "subdirectory"), str)
    return (f"{url}#subdirectory={subdirectory}" if subdirectory else url) if url else None


def located(entry: Entry, url: str, marker: str, editable: bool, origin: str) -> Entry:
    """The entry as it is installed from a URL."""
    line = marked(f"{entry.name_with_extras} @ {url}", all_of([entry.marker, marker]))
    prefix = "-e " if editable and url.startswith("file:") else ""
    moved = parse_entry(prefix + line, origin)
    # The folder's absolute path belongs in no plan.
    written = entry.written if url.startswith("file:") else moved.written
    return replace(moved, written=written, section=entry.section)
