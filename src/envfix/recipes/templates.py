"""The templates, and the Python files that recipes carry."""

import json
import shlex
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

_EMPTY_SUPPORT = "SUPPORT: dict[str, Any] = {}\n"


def fill(template: str, **values: Any) -> str:
    """A file that has nothing to fill in may lack the `.j2`."""
    return _templates().select_template([f"{template}.j2", template]).render(values)


def shipped(path: str) -> str:
    return files("envfix").joinpath(path).read_text(encoding="utf-8")


def json_text(data: Any) -> str:
    return json.dumps(data, indent=2) + "\n"


def host_check(support: Mapping[str, Any]) -> str:
    """The text of `host_check.py`, with its table. Without one it checks nothing."""
    text = shipped("recipes/host_check.py")
    if not support:
        return text
    return text.replace(_EMPTY_SUPPORT, fill("venv/support.py", **support))


@cache
def _templates() -> Environment:
    package = Path(__file__).parent.parent
    # A clone keeps them at its top level; a wheel, inside the package.
    folders = [package / "templates", package.parent.parent / "templates"]
    environment = Environment(
        loader=FileSystemLoader(folders),
        undefined=StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["sh"] = shlex.quote
    environment.filters["py"] = ascii
    return environment
