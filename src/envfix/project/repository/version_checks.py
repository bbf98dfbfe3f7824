"""The versions on which a project's scripts insist as they start."""

import ast
import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from packaging.version import InvalidVersion, Version

from envfix.catalog.imports import distribution_of
from envfix.project.entries import Entry, Place
from envfix.project.pip_format import parse_entry
from envfix.project.repository.imports import imports_and_checks
from envfix.project.repository.statements import checks_a_version

_SIGNS = {ast.Eq: "==", ast.GtE: ">=", ast.Gt: ">", ast.LtE: "<=", ast.Lt: "<", ast.NotEq: "!="}


def checked_versions(scripts: Iterable[Path]) -> Iterator[Entry]:
    """A requirement for each check of a well-known package."""
    for script in scripts:
        statements = imports_and_checks(script, as_main=True)
        modules = {
            alias.asname or alias.name: getattr(node, "module", None) or alias.name
            for node in statements
            if isinstance(node, (ast.Import, ast.ImportFrom))
            for alias in node.names
        }
        for node in filter(checks_a_version, statements):
            name, sign, text = _read(node)
            package, place = distribution_of(modules.get(name, "")), Place(script, node.lineno)
            with contextlib.suppress(InvalidVersion):
                # `0.25.0.dev0` asks for the code that became 0.25.0.
                version = Version(text).base_version if sign == ">=" else Version(text).public
                if package and sign:
                    yield replace(parse_entry(f"{package}{sign}{version}", str(place)), place=place)


def _read(check: ast.stmt) -> tuple[str, str, str]:
    """The imported name that the check uses, its comparison and its version."""
    parts = list(ast.walk(check.test if isinstance(check, ast.Assert) else check))
    name = next((part.id for part in parts if isinstance(part, ast.Name)), "")
    text = next(str(part.value) for part in parts if isinstance(part, ast.Constant))
    signs = (_SIGNS.get(type(part), "") for part in parts if isinstance(part, ast.cmpop))
    return name, next(signs, ">="), text
