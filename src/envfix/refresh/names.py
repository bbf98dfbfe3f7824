"""Measure which modules well-known distributions install, and which names their releases change."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from packaging.version import Version

from envfix.catalog.overlay import Row
from envfix.catalog.tables import read_table
from envfix.errors import InputError
from envfix.refresh.store import table_text
from envfix.skew.contents import Definition, WheelContents
from envfix.skew.releases import ReleaseReader
from envfix.system.files import write_atomically

_UNREAD = {"tests", "test", "testing", "_vendor", "_distutils", "externals", "third_party"}


def measure_names(folder: Path, reader: ReleaseReader) -> Iterator[str]:
    """Bring `imports.json` and `names/` in `folder` up to date. Yields each package that changed.

    To add a package, add a row with the modules to look for, or a file with no releases yet.
    """
    try:
        imports = read_table(folder, "imports")
        tables = {f.stem: read_table(f.parent, f.stem) for f in sorted(folder.glob("names/*.json"))}
    except (OSError, ValueError) as error:
        raise InputError(f"`{folder}` does not hold the catalog's files: {error}") from error
    for row in imports["packages"]:
        if row.get("basis") == "measured":
            continue
        for release in [r for r in reader.every(row["package"]) if r.wheels][-1:]:
            with reader.contents(release) as contents:
                row |= _import_row(contents, str(release.version), row.get("modules", "").split())
            write_atomically(folder / "imports.json", table_text(imports))
            yield row["package"]
    for package, table in tables.items():
        rows = _new_rows(package, table, reader)
        if rows != table["releases"]:
            write_atomically(
                folder / f"names/{package}.json", table_text(table | {"releases": rows})
            )
            yield package


def _import_row(contents: WheelContents, version: str, expected: list[str]) -> Row:
    """Only the expected modules count, as wheels ship folders such as `tests` by accident."""
    found = [module for module in expected if module in contents.modules]
    return {"modules": " ".join(found), "basis": "measured", "version": version}


def _new_rows(package: str, table: Row, reader: ReleaseReader) -> list[Row]:
    """The newest series is measured again, as it may have had another release since."""
    rows: list[Row] = table["releases"][:-1]
    start = Version(rows[-1]["version"] if rows else table["since"])
    digits = table.get("digits", 2)
    series = {r.version.release[:digits]: r for r in reader.every(package) if r.wheels}
    releases = [release for release in series.values() if release.version >= start]
    if not releases or str(releases[-1].version) in [row["version"] for row in table["releases"]]:
        return list(table["releases"])
    before = None
    for release in releases:
        with reader.contents(release) as contents:
            now = _ReleaseNames(contents, table)
        row = {"version": str(release.version)}
        if before is not None:
            changes = {"added": now.beyond(before, new=True), "removed": before.beyond(now)}
            rows.append(row | {key: names for key, names in changes.items() if names})
        elif not rows:
            rows.append(row)
        before = now
    return rows


class _ReleaseNames:
    """One release's modules, their names, and the members of what `members` lists."""

    def __init__(self, contents: WheelContents, table: Row) -> None:
        self._table = table
        self.modules = {m for m in contents.modules if _UNREAD.isdisjoint(m.split("."))}
        self.names: dict[str, frozenset[str]] = {}
        self.offered: dict[str, set[str]] = {}
        """The names that other code can be expected to take from each module."""
        self.defined: dict[str, list[tuple[str, Definition]]] = {}
        """By name alone, since an error names no module and classes often move."""
        for module in filter(self.modules.__contains__, contents.files):
            if self._among(module, "skip"):
                continue
            outline, top = contents.outline(module), module.partition(".")[0]
            gathers = "/__init__." in contents.files[module] or self._among(module, "read")
            borrowed = {
                name
                for name, origin in outline.names.items()
                if origin and not (gathers and origin[0].partition(".")[0] == top)
            }
            self.names[module] = contents.names(module)
            own = self.names[module] - (borrowed - set(outline.exported or ()))
            self.offered[module] = {name for name in own if name[:2] != "__"}
            if self._among(module, "members"):
                for definition in contents.definitions(module):
                    self.defined.setdefault(definition.name, []).append((module, definition))

    def beyond(self, other: "_ReleaseNames", new: bool = False) -> dict[str, str]:
        """What `other` lacks, without the parts of a module or class that is itself listed.

        Old code asks for far more of what was removed than new code does of what is `new`. So
        that is kept only for the modules in `read` and down to `depth`, without private names.
        """
        only, either = self.modules - other.modules, self.modules | other.modules
        depth = self._table.get("depth", 3) if new else 9
        changed = {"": {m for m in only if m.count(".") < depth}}
        for module in self.names.keys() & other.names.keys():
            if not new or self._among(module, "read"):
                names = self.offered[module] - other.names[module]
                changed[module] = {n for n in names if f"{module}.{n}" not in either}
        for name in self.defined.keys() & other.defined.keys():
            for module, definition in self.defined[name]:
                if lost := definition.members - other._members(name):
                    changed.setdefault(module, set()).update(name + member for member in lost)
        kept = {
            module: " ".join(
                name
                for name in sorted(names)
                if name.rpartition("(" if "(" in name else ".")[0] not in names
                and "**" not in name
                and not (new and module and re.search(r"(?:^|\.)_(?!_init|_call)", name))
            )
            for module, names in sorted(changed.items())
        }
        return {module: names for module, names in kept.items() if names}

    def _members(self, name: str, depth: int = 0) -> set[str]:
        """With the inherited ones, except the keywords of a method that the class overrides."""
        found: set[str] = set()
        for _, definition in self.defined.get(name, ()) if depth < 8 else ():
            found |= definition.members
            for base in set(definition.bases) - {name}:
                for member in self._members(base, depth + 1):
                    method = member.partition("(")[0]
                    if method not in definition.members or f"{method}(**)" in definition.members:
                        found.add(member)
        return found

    def _among(self, module: str, key: str) -> bool:
        return bool(_patterns(self._table.get(key, "")).fullmatch(module))


@cache
def _patterns(text: str) -> re.Pattern[str]:
    """A `*` stands for a part of one level, and `a.**` for `a` and all that is below it."""
    either = re.escape("|".join(text.split())).replace(r"\|", "|")
    return re.compile(either.replace(r"\.\*\*", r"(?:\..+)?").replace(r"\*", r"\w*"))
