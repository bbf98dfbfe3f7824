"""Edit single values of a TOML file through tomlkit, which keeps its comments and layout."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import AoT, InlineTable, String

from envfix.project.entries import Key
from envfix.project.toml_file import TomlFile

_GAP = re.compile(r"\n((?:\n(?:[ \t]*#.*\n)*)*)\Z")
"""Blank lines, and the comments after them, at the end of a text."""


class TomlEditor:
    """Makes each change both in tomlkit's document and in `toml`, which holds plain values."""

    def __init__(self, path: Path, text: str) -> None:
        self.toml = TomlFile(path, text)
        self._document: Any = tomlkit.parse(text.rstrip() + "\n")
        self._ending = text[len(text.rstrip()) :]

    def text(self) -> str:
        """Raises ValueError unless the result reads back as the intended values."""
        text = tomlkit.dumps(self._document).rstrip() + self._ending
        if _pruned(TomlFile(self.toml.path, text).data) != _pruned(self.toml.data):
            raise ValueError("the edit would change other values")
        return text

    def set(self, key: Key, value: Any) -> None:
        """Replace a value, or add it to its table, which is made if need be."""
        old = self.toml.find(key)
        if isinstance(old, dict) and isinstance(value, dict):
            for name, inner in value.items():
                self.set((*key, name), inner)
            for name in old.keys() - value.keys():
                self.delete((*key, name))
        elif old != value:
            with self._editing(key[:-1]) as (data, table):
                table[key[-1]] = _item(value, None if old is None else table[key[-1]])
                data[key[-1]] = copy.deepcopy(value)

    def append(self, key: Key, value: Any, after: int | None = None) -> None:
        """Add to an array, at its end or after a position."""
        with self._editing(key[:-1]) as (data, table):
            if (name := key[-1]) not in data:
                headers = isinstance(value, dict) and not isinstance(table, InlineTable)
                data[name], table[name] = [], tomlkit.aot() if headers else tomlkit.array()
            array, at = table[name], len(data[name]) if after is None else after + 1
            if isinstance(array, AoT):
                array.insert(at, value)
            elif at == len(array) and (
                last := re.search(r"(?m)^( *).*#.*\s*\]\Z", array.as_string())
            ):
                # `insert` would write it into the comment
                array.add_line(_item(value, array[-1] if at else None), indent=last[1] or "    ")
            else:
                array.insert(at, _item(value, array[at - 1] if at else None))
            data[name].insert(at, copy.deepcopy(value))

    def delete(self, key: Key) -> None:
        if self.toml.find(key) is not None:
            with self._editing(key[:-1]) as (data, container):
                del data[key[-1]], container[key[-1]]
                if isinstance(container, AoT) and not data:
                    for table in self._containers(key[:-2]):
                        del table[key[-2]]

    def comment(self, key: Key, comment: str) -> None:
        """Above the line of a value. tomlkit has no positions, so a trial edit finds the line."""
        while isinstance(value := self.toml.find(key), dict | list) and value:
            key = (*key, 0 if isinstance(value, list) else next(iter(value)))
        before = tomlkit.dumps(self._document)
        self._containers(key[:-1])[1][key[-1]] = 0
        head, line, _, tail = _difference(before, tomlkit.dumps(self._document))
        indent = line.removesuffix(line.lstrip())
        self._document = tomlkit.parse(f"{head}{indent}{comment}\n{line}{tail}")

    @contextmanager
    def _editing(self, key: Key) -> Iterator[tuple[Any, Any]]:
        """tomlkit counts the comments above a `[header]` to the table before it. So it would put a
        new table below them, and delete them with an old one. This mends both, and the spacing.
        """
        before = tomlkit.dumps(self._document)
        yield (containers := self._containers(key))
        head, removed, added, tail = _difference(before, tomlkit.dumps(self._document))
        if not removed.strip() and added.lstrip().startswith("[") and (gap := _GAP.search(head)):
            head, added = head[: gap.start()], f"\n\n{added.strip()}\n" + (gap[1] or "\n")
        elif not added.strip():
            added += "".join(re.findall(r"(?m)^[ \t]*#.*\n", removed))
        elif isinstance(containers[1], InlineTable) and added.count("}") == 1:
            pad = " " * ("{ " in removed)
            added = re.sub(r"{ *(.*?) *}", rf"{{{pad}\1{pad}}}", added)
        self._document = tomlkit.parse(head + added + tail)

    def _containers(self, key: Key) -> tuple[Any, Any]:
        """The table or array at a key, among the plain values and in the document."""
        data: Any = self.toml.data
        item = self._document
        for step in key:
            if isinstance(step, str) and step not in data:
                inline = isinstance(item, InlineTable)
                data[step], item[step] = {}, tomlkit.inline_table() if inline else tomlkit.table()
            data, item = data[step], item[step]
        return data, item


def _item(value: Any, like: Any = None) -> Any:
    """On one line. A string takes the quotes of the one that it replaces or follows."""
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({name: _item(inner) for name, inner in value.items()})
        return tomlkit.value(f"{{ {table.as_string()[1:-1]} }}")
    if isinstance(value, list):
        return tomlkit.value(f"[{', '.join(_item(inner).as_string() for inner in value)}]")
    if isinstance(value, str) and isinstance(like, String) and "'" not in value:
        return tomlkit.string(value, literal=like.type.is_literal())
    return tomlkit.item(value)


def _difference(before: str, after: str) -> tuple[str, str, str, str]:
    """The lines before the change, those that went, those that came, and those after it."""
    old, new = before.splitlines(True), after.splitlines(True)
    start = sum(takewhile(bool, map(eq, old, new)))
    end = len(old) - sum(takewhile(bool, map(eq, old[start:][::-1], new[start:][::-1])))
    added = new[start : end + len(new) - len(old)]
    return "".join(old[:start]), "".join(old[start:end]), "".join(added), "".join(old[end:])


def _pruned(value: Any) -> Any:
    """Without empty tables, which vanish with their last header."""
    if not isinstance(value, dict):
        return value
    return {name: inner for name in value if (inner := _pruned(value[name])) != {}}
