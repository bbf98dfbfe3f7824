"""Follow an entry point's imports through the project's own modules, to those of others."""

import ast
import contextlib
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from envfix.catalog.imports import standard_modules
from envfix.project.entries import Place
from envfix.project.repository.files import text_or_nothing
from envfix.project.repository.statements import certain_statements, checks_a_version, notebook_code

MAX_MODULES = 5000
_IMPORT_LINE = re.compile(r"(?m)^(?:import \w|from [\w.]+ import )(?:\([^)]*\)|.)*")


@dataclass(frozen=True)
class ThirdPartyImport:
    module: str
    """Dotted, with the first name of a `from` import: `google.protobuf`."""
    statement: str
    place: Place

    @property
    def top(self) -> str:
        return self.module.partition(".")[0]


def parse_python(text: str) -> ast.Module:
    """Of a file in a newer syntax than envfix's Python knows, only the unindented imports."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            return ast.parse(text)
        body = []
        for found in _IMPORT_LINE.finditer(text):
            with contextlib.suppress(SyntaxError, ValueError):
                part = ast.parse(found[0])
                body += ast.increment_lineno(part, text.count("\n", 0, found.start())).body
        return ast.Module(body, [])


def find_module(module: str, folders: Sequence[Path]) -> Path | None:
    """Its file, or the folder of a package that has no `__init__.py`."""
    bases = [folder.joinpath(*module.split(".")) for folder in folders]
    files = (p for base in bases for p in (base / "__init__.py", Path(f"{base}.py")))
    spaces = (
        b for b in bases if os.path.isdir(b) and any(map(any, (b.glob("*.py"), b.glob("*/*.py"))))
    )
    return next(filter(os.path.isfile, files), None) or next(spaces, None)


def reached_imports(files: Sequence[Path], folders: Sequence[Path]) -> list[ThirdPartyImport]:
    """`files` ends with the script. Imports in a function, a `try` or an `if` are optional."""
    queue, seen, found = list(files), set(files), []
    for file in queue:
        for node in imports_and_checks(file, as_main=file == files[-1]):
            if not isinstance(node, (ast.Import, ast.ImportFrom)):
                continue
            level = getattr(node, "level", 0)
            search = [Path(os.path.normpath(file / ("../" * level)))] if level else folders
            for module in _modules(node):
                parts = module.split(".")
                own = [find_module(".".join(parts[: n + 1]), search) for n in range(len(parts))]
                # A folder of scripts, such as `datasets/`, does not hide an installed package.
                if level or any(path and path.suffix == ".py" for path in own):
                    new = [p for p in own if p and p.suffix == ".py" and p not in seen]
                    seen.update(new)
                    queue += new if len(queue) < MAX_MODULES else []
                elif parts[0] not in standard_modules():
                    place = Place(file, node.lineno)
                    found.append(ThirdPartyImport(module, ast.unparse(node), place))
                    if isinstance(node, ast.ImportFrom):
                        break
    return found


def imports_and_checks(file: Path, as_main: bool) -> list[ast.stmt]:
    """The imports and the checks of a package's version that a file is certain to run."""
    return _parsed(text_or_nothing(file), file.suffix == ".ipynb", as_main)


@lru_cache(maxsize=MAX_MODULES)
def _parsed(text: str, is_notebook: bool, as_main: bool) -> list[ast.stmt]:
    if is_notebook:
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            text = notebook_code(text)
    return [
        node
        for node in certain_statements(parse_python(text).body, as_main)
        if isinstance(node, (ast.Import, ast.ImportFrom)) or checks_a_version(node)
    ]


def _modules(node: ast.Import | ast.ImportFrom) -> Iterator[str]:
    base = getattr(node, "module", None)
    for alias in node.names:
        yield ".".join(filter(None, [base, alias.name.strip("*")])) or "__init__"
