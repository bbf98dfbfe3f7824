"""A TOML file's values, looked up by key path, with errors that name that path."""

import os
import re
from pathlib import Path
from typing import Any, TypeVar

from envfix.errors import InputError
from envfix.project.entries import Key, Place, within_size_limit
from envfix.system.text import read_text
from envfix.system.toml import parse_toml

_T = TypeVar("_T")
_KINDS: dict[type, str] = {str: "a string", list: "an array", dict: "a table", bool: "a boolean"}


class TomlFile:
    def __init__(self, path: Path, text: str) -> None:
        self.path, self.text = path, within_size_limit(path, text)
        try:
            self.data: dict[str, Any] = parse_toml(text)
        except RecursionError as error:
            raise InputError(f"`{path}` is nested too deeply") from error
        except ValueError as error:
            line = re.search(r"at line (\d+)", str(error))
            number = line[1] if line else text.rstrip().count("\n") + 1
            raise InputError(f"{path}:{number}: this is not valid TOML: {error}") from error

    def find(self, key: Key) -> Any:
        """The value, or None."""
        value: Any = self.data
        for depth, step in enumerate(key):
            if isinstance(step, int):
                value = value[step] if step < len(value) else None
            elif isinstance(value, dict):
                value = value.get(step)
            else:
                raise self.error(key[:depth], "this must be a table")
            if value is None:
                break
        return value

    def get(self, key: Key, kind: type[_T]) -> _T:
        """The value, which must be of this kind; an empty one if it is absent."""
        value = self.find(key)
        if value is None:
            return kind()
        if not isinstance(value, kind):
            raise self.error(key, f"this must be {_KINDS[kind]}")
        return value

    def items(self, key: Key) -> list[Key]:
        return [(*key, position) for position in range(len(self.get(key, list)))]

    def one_or_many(self, key: Key) -> list[Key]:
        value = self.find(key)
        return [] if value is None else self.items(key) if isinstance(value, list) else [key]

    def place(self, key: Key) -> Place:
        return Place(self.path, key=key)

    def error(self, key: Key, reason: str, hint: str = "") -> InputError:
        return InputError(f"{self.place(key)}: {reason}", hint)


def pyproject_in(folder: Path) -> TomlFile | None:
    path = folder / "pyproject.toml"
    return TomlFile(path, read_text(path)) if os.path.isfile(path) else None
