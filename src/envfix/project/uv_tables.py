"""Read `[tool.uv]`: indexes, sources, constraints and overrides."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from envfix.catalog.packages import torch_family
from envfix.model.finding import Finding
from envfix.project.entries import Entry, IndexSource, Key, Requirements, unread_note
from envfix.project.markers import all_of
from envfix.project.pip_format import checked_url, parse_marker, unversioned
from envfix.project.toml_entries import located, standard_entry, url_in
from envfix.project.toml_file import TomlFile, pyproject_in

TABLE: Key = ("tool", "uv")
SOURCES: Key = (*TABLE, "sources")
INDEXES: Key = (*TABLE, "index")


def default_groups(toml: TomlFile, groups: Sequence[str]) -> list[str]:
    key = (*TABLE, "default-groups")
    if toml.find(key) is None:
        return ["dev"]
    if toml.find(key) == "all":
        return [*groups, "dev"]
    return [canonicalize_name(toml.get(item, str)) for item in toml.items(key)]


def with_sources(toml: TomlFile, entries: list[Entry], sections: Sequence[str]) -> Requirements:
    """The entries as uv installs them, with its indexes and constraints."""
    urls, indexes = _read_indexes(toml)
    constraints, overrides = (
        [standard_entry(toml, item) for item in toml.items((*TABLE, f"{kind}-dependencies"))]
        for kind in ("constraint", "override")
    )
    overridden = {entry.name for entry in overrides}
    # uv ignores the version on an overridden line, so an edit must go to the override.
    entries = [
        replace(unversioned(e), place=None) if e.name in overridden and not e.location else e
        for e in entries
    ]
    for name in toml.get(SOURCES, dict):
        for key in toml.one_or_many((*SOURCES, name)):
            source = _source(toml, key, canonicalize_name(name), urls)
            from_index = toml.get((*key, "index"), str)
            if from_index or (source.url and source.package in torch_family()):
                indexes.append(source)
            if not from_index and source.section in sections:
                entries = list(_relocated(toml, source, entries))
    return Requirements(
        entries,
        [*constraints, *overrides],
        switches=[("--pre", "")] * (toml.get((*TABLE, "prerelease"), str) == "allow"),
        format="uv",
        sources=indexes,
        notes=list(_workspace_notes(toml)),
    )


def _read_indexes(toml: TomlFile) -> tuple[dict[str, str], list[IndexSource]]:
    """The URL of each index by its name, and the indexes that serve any package."""

    def url_at(key: Key) -> str:
        url = checked_url(toml.get(key, str), str(toml.place(key)))
        if not url:
            raise toml.error(key[:-1], "this index has no `url`")
        return url if "://" in url else os.path.abspath(toml.path.parent / url)

    urls, shared = {}, []
    for key in toml.items(INDEXES):
        url = urls[toml.get((*key, "name"), str)] = url_at((*key, "url"))
        if toml.get((*key, "explicit"), bool):
            continue
        if toml.get((*key, "format"), str) == "flat":
            shared.append(IndexSource(url, "links", toml.place(key)))
        else:
            default = toml.get((*key, "default"), bool)
            shared.append(IndexSource(url, "default" if default else "extra", toml.place(key)))
    for key in toml.one_or_many((*TABLE, "index-url")):
        shared.append(IndexSource(url_at(key), "default", toml.place(key)))
    for key in toml.items((*TABLE, "extra-index-url")):
        shared.append(IndexSource(url_at(key), "extra", toml.place(key)))
    for key in toml.items((*TABLE, "find-links")):
        shared.append(IndexSource(url_at(key), "links", toml.place(key)))
    return urls, shared


def _source(toml: TomlFile, key: Key, name: str, urls: dict[str, str]) -> IndexSource:
    """The URL is empty for a member of the workspace."""
    place, condition = toml.place(key), toml.get((*key, "marker"), str)
    marker = parse_marker(condition, str(place)) if condition else None
    section = canonicalize_name(toml.get((*key, "extra"), str) or toml.get((*key, "group"), str))
    index, url = toml.get((*key, "index"), str), url_in(toml, key)
    member = toml.get((*key, "workspace"), bool)
    if index and index not in urls:
        raise toml.error(key, f"there is no `[[tool.uv.index]]` named `{index}`")
    if not (index or url or member):
        raise toml.error(
            key, f"the source of `{name}` needs one of `index`, `git`, `url`, `path` or `workspace`"
        )
    return IndexSource(url or (index and urls[index]), "explicit", place, name, marker, section)


def _relocated(toml: TomlFile, source: IndexSource, entries: list[Entry]) -> Iterator[Entry]:
    key, name = source.place.key, str(source.package)
    for entry in entries:
        if entry.name != name or entry.location:
            yield entry
            continue
        if source.marker or name in torch_family():
            yield entry
        editable = not source.url or toml.get((*key, "editable"), bool)
        url = source.url or _member(toml, key, name).as_uri()
        yield located(entry, url, all_of([source.marker]), editable, str(source.place))


def _workspace_of(toml: TomlFile) -> TomlFile | None:
    """The root of the workspace: this project, or the nearest above that declares one."""
    if toml.find((*TABLE, "workspace")) is not None:
        return toml
    above = map(pyproject_in, toml.path.resolve().parent.parents)
    nearest = next(filter(None, above), None)
    return nearest if nearest and nearest.find((*TABLE, "workspace")) is not None else None


def _member(toml: TomlFile, key: Key, name: str) -> Path:
    if root := _workspace_of(toml):
        top = root.path.resolve().parent
        patterns = [root.get(item, str) for item in root.items((*TABLE, "workspace", "members"))]
        matches = (glob.glob(pattern, root_dir=top) for pattern in patterns)
        for folder in (top, *(top / match for found in matches for match in sorted(found))):
            member = pyproject_in(folder)
            if member and canonicalize_name(member.get(("project", "name"), str)) == name:
                return folder
    raise toml.error(key, f"the workspace has no member named `{name}`")


def _workspace_notes(toml: TomlFile) -> Iterator[Finding]:
    root = _workspace_of(toml)
    if root and root is not toml and (root.find(SOURCES) or root.find(INDEXES)):
        yield unread_note(
            f"envfix does not read the sources and indexes in the workspace's root, `{root.path}`"
        )
