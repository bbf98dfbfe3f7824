"""Read `[tool.poetry]`: dependencies, groups, extras and sources."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from packaging.utils import canonicalize_name

from envfix.project.entries import Entry, Include, IndexSource, Key, Requirements
from envfix.project.markers import all_of, marked
from envfix.project.pip_format import checked_url, parse_marker
from envfix.project.pythons import pythons_in
from envfix.project.toml_entries import entry_at, located, url_in
from envfix.project.toml_file import TomlFile

TABLE: Key = ("tool", "poetry")
DEPENDENCIES: Key = (*TABLE, "dependencies")
SOURCES: Key = (*TABLE, "source")
_GROUPS: Key = (*TABLE, "group")
_CLAUSE = re.compile(r"(\^|~=|~|===?|!=|<=?|>=?|=)?\s*v?([\w.*!+-]+)[\s,]*")


def manages(toml: TomlFile) -> bool:
    """Whether Poetry, and not uv, installs this project."""
    if toml.find(TABLE) is not None:
        return bool(toml.find(DEPENDENCIES)) or toml.find(("tool", "uv")) is None
    locks = [os.path.exists(toml.path.with_name(name)) for name in ("poetry.lock", "uv.lock")]
    if any(locks) or toml.find(("tool", "uv")) is not None:
        return locks == [True, False]
    return toml.get(("build-system", "build-backend"), str).startswith("poetry.")


def default_groups(toml: TomlFile, groups: Sequence[str]) -> list[str]:
    own = {canonicalize_name(name): name for name in toml.get(_GROUPS, dict)}
    optional = {key for key, name in own.items() if toml.get((*_GROUPS, name, "optional"), bool)}
    return [name for name in dict.fromkeys(["dev", *groups, *own]) if name not in optional]


def read_dependencies(toml: TomlFile, lists: dict[str, list[Entry | Include]]) -> Requirements:
    """Add Poetry's own tables to the standard lists, which are by section. Returns what else
    those tables say.
    """
    parts = []
    tables: list[tuple[str, Key]] = [("", DEPENDENCIES), ("dev", (*TABLE, "dev-dependencies"))]
    for group in toml.get(_GROUPS, dict):
        tables.append((canonicalize_name(group), (*_GROUPS, group, "dependencies")))
        included = lists.setdefault(canonicalize_name(group), [])
        for item in toml.items((*_GROUPS, group, "include-groups")):
            included.append(Include(str(toml.place(item)), toml.get(item, str)))
    for section, table in tables:
        # Beside a standard list, Poetry's table only adds to what that says of a package.
        enriches = any(isinstance(item, Entry) for item in lists.get(section, ()))
        for name in toml.get(table, dict):
            if name.lower() == "python":
                key = (*table, name)
                pythons = pythons_in(_specifiers(toml, key), str(toml.place(key)))
                parts.append(Requirements(pythons=pythons))
                continue
            for key in toml.one_or_many((*table, name)):
                entry = _entry(toml, name, key, section)
                parts.append(Requirements(sources=_own_index(toml, key, entry)))
                if not enriches:
                    for home in _sections(toml, key, entry):
                        lists.setdefault(home, []).append(replace(entry, section=home))
                elif entry.location:
                    for listed in lists.values():
                        listed[:] = [
                            entry if isinstance(e, Entry) and e.name == entry.name else e
                            for e in listed
                        ]
                elif entry.specifier:
                    parts.append(Requirements(constraints=[entry]))
    return Requirements.join(parts)


def shared_indexes(toml: TomlFile) -> Iterator[IndexSource]:
    """The sources that serve any package."""
    primary = 0
    for key in toml.items(SOURCES):
        priority = toml.get((*key, "priority"), str) or "primary"
        leads = priority in ("primary", "default") and not toml.get((*key, "secondary"), bool)
        url = _source_url(toml, key)
        if url and leads:  # the first takes the default index's place
            yield IndexSource(url, "extra" if primary else "default", toml.place(key))
        elif url and priority != "explicit":
            yield IndexSource(url, "fallback", toml.place(key))
        primary += leads


def _own_index(toml: TomlFile, key: Key, entry: Entry) -> list[IndexSource]:
    """The source that a dependency names, if any."""
    is_table = isinstance(toml.find(key), dict) and not entry.location
    if not (source := toml.get((*key, "source"), str).lower() if is_table else ""):
        return []
    sources = {toml.get((*s, "name"), str).lower(): s for s in toml.items(SOURCES)}
    if source not in sources and source != "pypi":
        raise toml.error(key, f"there is no `[[tool.poetry.source]]` named `{source}`")
    url = _source_url(toml, sources[source]) if source in sources else ""
    return [IndexSource(url, "explicit", toml.place(key), entry.name, entry.marker, entry.section)]


def _source_url(toml: TomlFile, key: Key) -> str:
    """Empty for the default index, which has a name only."""
    return checked_url(toml.get((*key, "url"), str), str(toml.place(key)))


def _sections(toml: TomlFile, key: Key, entry: Entry) -> list[str]:
    if not (isinstance(toml.find(key), dict) and toml.get((*key, "optional"), bool)):
        return [entry.section]
    extras = (*TABLE, "extras")
    return [
        canonicalize_name(extra)
        for extra in toml.get(extras, dict)
        for item in toml.items((*extras, extra))
        if canonicalize_name(toml.get(item, str)) == entry.name
    ]


def _entry(toml: TomlFile, name: str, key: Key, section: str) -> Entry:
    is_table = isinstance(toml.find(key), dict)
    versions = _specifiers(toml, (*key, "version") if is_table else key)
    if len(versions) > 1:
        raise toml.error(
            key,
            f"the versions of `{name}` are joined by `||`, which pip and uv cannot express",
            "write one range, and leave versions out with `!=`, as in `>=1,<4,!=2.*`",
        )
    extras = [toml.get(item, str) for item in toml.items((*key, "extras"))] if is_table else []
    text = name + (f"[{','.join(extras)}]" if extras else "") + versions[0]
    entry = entry_at(toml, key, marked(text, marker_of(toml, key) if is_table else ""))
    entry = replace(entry, section=section)
    if is_table and (url := url_in(toml, key)):
        editable = toml.get((*key, "develop"), bool)
        moved = located(entry, url, "", editable, entry.origin)
        return replace(moved, place=entry.place)
    return entry


def marker_of(toml: TomlFile, key: Key) -> str:
    """What `python`, `platform` and `markers` say together."""
    pythons = [
        all_of(
            f"python_{'full_' * (version.count('.') > 1 and '*' not in version)}version "
            f"{operator} '{version}'"
            for operator, version in re.findall(r"([<>=!~]+)([^,]+)", specifier)
        )
        for specifier in _specifiers(toml, (*key, "python"))
    ]
    platform, markers = (toml.get((*key, name), str) for name in ("platform", "markers"))
    platforms = [
        all_of(
            f"sys_platform {operator or '=='} '{name}'"
            for operator, name in re.findall(r"(!=)?\s*(\w+)", alternative)
        )
        for alternative in re.findall(r"[^|]+", platform)
    ]
    return all_of(
        [
            " or ".join(pythons) if all(pythons) else "",
            " or ".join(platforms) if all(platforms) else "",
            parse_marker(markers, str(toml.place(key))) if markers else "",
        ]
    )


def _specifiers(toml: TomlFile, key: Key) -> list[str]:
    """Poetry's range as standard specifiers, one for each alternative."""
    text = toml.get(key, str)
    alternatives = [part.strip() for part in re.split(r"\|\|?", text)]
    if any(_CLAUSE.sub("", part) for part in alternatives):
        raise toml.error(key, f"`{text}` is not a range of versions")
    return [
        ",".join(filter(None, (_clause(*match) for match in _CLAUSE.findall(part))))
        for part in alternatives
    ]


def _clause(operator: str, version: str) -> str:
    """poetry-core does not fit: it turns `!=1.5.*` into a union, which pip cannot read."""
    if version == "*":
        return ""
    release = re.match(r"\d{1,30}(\.\d{1,30})*", version)
    if operator not in ("^", "~") or not release:
        return ("==" if operator in ("", "=") else operator) + version
    parts = [int(part) for part in release[0].split(".")]
    last = min(1, len(parts) - 1)
    if operator == "^":
        last = next((i for i, part in enumerate(parts[:3]) if part), min(2, len(parts) - 1))
    ceiling = ".".join(map(str, [*parts[:last], parts[last] + 1]))
    return f">={version.partition('+')[0].removesuffix('.*')},<{ceiling}"
