"""Read `pyproject.toml`: the standard tables here, and uv's and Poetry's in their own modules."""

import copy
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from envfix.errors import InputError
from envfix.project import poetry, uv_tables
from envfix.project.entries import (
    Entry,
    Include,
    Key,
    ReadText,
    Requirements,
    file_record,
    listing,
    unread_note,
)
from envfix.project.markers import all_of, marked
from envfix.project.pip_format import MAX_INCLUDE_DEPTH, read_file, rewritten
from envfix.project.pythons import pythons_in
from envfix.project.toml_entries import standard_entry
from envfix.project.toml_file import TomlFile

MAIN: Key = ("project", "dependencies")
EXTRAS: Key = ("project", "optional-dependencies")
GROUPS: Key = ("dependency-groups",)
MAX_INCLUSIONS = 2000
_DYNAMIC: Key = ("tool", "setuptools", "dynamic")
_OTHER_TOOLS = ("pdm.source", "pdm.resolution", "pixi", "rye.sources")


def read_pyproject(path: Path, selected: Sequence[str], read: ReadText) -> Requirements:
    """Read the dependencies, the groups that a plain install takes, and the `selected` ones."""
    toml = TomlFile(path, read(path))
    if not any(toml.find(key) for key in (("project",), GROUPS, poetry.TABLE)):
        raise InputError(
            f"`{path}` has no `[project]`, `[dependency-groups]` or `[tool.poetry]` table",
            "name the file that lists the dependencies",
        )
    is_poetry = poetry.manages(toml)
    lists, from_files = _lists(toml, read)
    parts = [file_record(path, toml.text), requires_python(toml), *from_files]
    if is_poetry:
        parts.append(poetry.read_dependencies(toml, lists))
    for name in selected:
        if canonicalize_name(name) not in lists:
            known = listing([section for section in lists if section], most=30) or "none"
            raise InputError(f"`{path}` has no extra or group `{name}`", f"it has: {known}")
    groups = [canonicalize_name(name) for name in toml.get(GROUPS, dict)]
    defaults = (poetry if is_poetry else uv_tables).default_groups(toml, groups)
    taken = ["", *(name for name in defaults if name in lists), *map(canonicalize_name, selected)]
    entries = _gather(toml, lists, taken)
    left = [section for section in lists if section not in taken]
    optional = [e for section in left for e in lists[section] if isinstance(e, Entry) and e.name]
    if is_poetry:
        parts.append(
            Requirements(entries, sources=list(poetry.shared_indexes(toml)), format="poetry")
        )
    else:
        parts.append(uv_tables.with_sources(toml, entries, taken))
    notes = [
        unread_note(f"envfix does not read `tool.{table}` in `{path}`")
        for table in _OTHER_TOOLS
        if toml.find(("tool", *table.split(".")))
    ]
    if left:
        summary = f"these extras and groups were left out: {listing(left)}"
        notes.insert(0, unread_note(summary, f"to add one, name `{path}[{left[0]}]`", quiet=True))
    return Requirements.join(
        [*parts, Requirements(optional=optional, sections=taken[1:], notes=notes)]
    )


def requires_python(toml: TomlFile) -> Requirements:
    text = toml.get(key := ("project", "requires-python"), str)
    return Requirements(pythons=pythons_in([text], str(toml.place(key))) if text else None)


def dynamic_files(toml: TomlFile, key: Key = ("dependencies",)) -> list[Path]:
    """The requirements files from which setuptools takes a list of dependencies."""
    keys = toml.one_or_many((*_DYNAMIC, *key, "file"))
    return [toml.path.parent / toml.get(item, str) for item in keys]


def _lists(
    toml: TomlFile, read: ReadText
) -> tuple[dict[str, list[Entry | Include]], list[Requirements]]:
    """The items by section, of which the project's own dependencies have the empty name. Then
    whatever else is in the files that setuptools takes them from.
    """
    section: str
    lists = {"": list(_items(toml, MAIN, ""))}
    for table in (EXTRAS, GROUPS):
        for name in toml.get(table, dict):
            section = canonicalize_name(name)
            lists.setdefault(section, []).extend(_items(toml, (*table, name), section))
    if old := list(_items(toml, ("tool", "uv", "dev-dependencies"), "dev")):
        lists.setdefault("dev", []).extend(old)
    dynamic, extras = ("project", "dynamic"), ("optional-dependencies",)
    keys: dict[str, Key] = {
        canonicalize_name(name): (*extras, name) for name in toml.get((*_DYNAMIC, *extras), dict)
    }
    if "dependencies" in toml.get(dynamic, list) and not poetry.manages(toml):
        if not dynamic_files(toml):
            raise toml.error(
                dynamic,
                "the dependencies are dynamic, so they are known only once the project is built",
                "name the requirements file that they come from, or run `envfix resolve .`",
            )
        keys = {"": ("dependencies",), **keys}
    from_files = []
    for section, key in keys.items():
        listed = lists.setdefault(section, [])
        for path in dynamic_files(toml, key):
            if not os.path.isfile(path):
                raise toml.error((*_DYNAMIC, *key), f"the file `{path}` does not exist")
            found = read_file(path, read, (toml.path,))
            listed += (i for e in found.entries for i in _placed_in(toml, e, section))
            from_files.append(replace(found, entries=[]))
    return lists, from_files


def _items(toml: TomlFile, key: Key, section: str) -> Iterator[Entry | Include]:
    for item in toml.items(key):
        if key[:1] == GROUPS and isinstance(toml.find(item), dict):
            yield Include(str(toml.place(item)), toml.get((*item, "include-group"), str))
        else:
            yield from _placed_in(toml, standard_entry(toml, item), section)


def _placed_in(toml: TomlFile, entry: Entry, section: str) -> list[Entry | Include]:
    """A project that requires `itself[a,b]` includes those extras."""
    project = canonicalize_name(toml.get(("project", "name"), str))
    if entry.requirement and entry.name == project and not entry.location:
        return [Include(entry.origin, n, entry.marker) for n in sorted(entry.requirement.extras)]
    return [replace(entry, section=section)]


# packaging.dependency_groups does not fit: it drops the positions that an edit needs, and knows
# neither extras nor Poetry's groups.
def _gather(
    toml: TomlFile, lists: dict[str, list[Entry | Include]], taken: list[str]
) -> list[Entry]:
    """The entries of the sections in `taken`, to which those that they include are added."""
    seen: set[tuple[str, str]] = set()

    def walk(section: str, condition: str, chain: tuple[str, ...]) -> Iterator[Entry]:
        if section in chain or (section, condition) in seen:
            return
        seen.add((section, condition))
        if len(chain) > MAX_INCLUDE_DEPTH or len(seen) > MAX_INCLUSIONS:
            raise InputError(f"the extras and groups of `{toml.path}` include too many others")
        if section not in taken:
            taken.append(section)
        for item in lists[section]:
            if isinstance(item, Entry):
                yield _under(item, condition)
            elif item.section and (name := canonicalize_name(item.section)) in lists:
                yield from walk(name, all_of([condition, item.marker]), (*chain, section))
            else:
                raise InputError(f"{item.origin}: there is no extra or group `{item.section}`")

    return [entry for section in list(taken) for entry in walk(section, "", ())]


def _under(entry: Entry, condition: str) -> Entry:
    """As required by an extra that is itself required only under a marker."""
    if not condition:
        return entry
    return rewritten(entry, marked(_unmarked(entry), all_of([condition, entry.marker])))


def _unmarked(entry: Entry) -> str:
    """Without its marker. Credentials in a URL stay `${VARIABLES}`."""
    if not entry.requirement or (entry.location and "${" in entry.written):
        return re.split(r";\s|\s;", entry.written)[0].strip()
    requirement = copy.copy(entry.requirement)
    requirement.marker, requirement.url = None, entry.location
    return str(requirement)
