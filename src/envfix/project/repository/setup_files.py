"""Read `setup.py`, without running it, and `setup.cfg`."""

import ast
import configparser
import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from envfix.errors import InputError
from envfix.project.entries import Entry, Place, Requirements, listing, within_size_limit
from envfix.project.pip_format import parse_entry, read_file
from envfix.project.pythons import pythons_in
from envfix.project.repository.imports import parse_python
from envfix.project.repository.statements import certain_statements
from envfix.system.text import read_text

_MAX_STEPS = 20_000


@dataclass
class SetupCall:
    """What a project tells setuptools."""

    name: str | None = None
    lists: dict[str, Requirements] = field(default_factory=dict)
    """By extra. The project's own dependencies have the empty name."""
    pythons: tuple[str, ...] | None = None
    scripts: list[str] = field(default_factory=list)
    """As in `name = module:function`."""
    source_folder: str = ""
    needs_build: bool = False
    """Only a build tells its dependencies, or it compiles against torch."""

    def requirements(self, path: Path, extras: Sequence[str]) -> Requirements:
        taken = ["", *map(canonicalize_name, extras)]
        for name in taken[1:]:
            if name not in self.lists:
                known = listing([extra for extra in self.lists if extra], most=30) or "none"
                raise InputError(f"`{path}` has no extra `{name}`", f"it has: {known}")
        left = [e for name, part in self.lists.items() if name not in taken for e in part.entries]
        own = Requirements(files=[path], pythons=self.pythons, optional=left, sections=taken[1:])
        return Requirements.join([own, *(self.lists[n] for n in taken if n in self.lists)])


def read_setup(root: Path) -> SetupCall | None:
    """None if neither file describes a package. `setup.py` outranks `setup.cfg`."""
    call = SetupCall()
    found = [
        read(path, call)
        for path, read in ((root / "setup.cfg", _read_cfg), (root / "setup.py", _read_py))
        if os.path.isfile(path)
    ]
    return call if any(found) else None


def _read_cfg(path: Path, call: SetupCall) -> bool:
    config = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        config.read_string(text := within_size_limit(path, read_text(path)), str(path))
    except configparser.Error as error:
        raise InputError(f"`{path}` cannot be read: {' '.join(str(error).split())}") from error
    numbers = {line.strip(): n for n, line in enumerate(text.split("\n"), 1)}

    def get(section: str, key: str) -> str:
        return config.get(section, key, fallback="").strip()

    def listed(value: str, extra: str) -> Requirements:
        if value.startswith("file:"):
            return _from_files([path.parent / n.strip() for n in value[5:].split(",")], extra)
        lines = value.split("\n")
        return _from_lines([(Place(path, numbers.get(line, 1)), line) for line in lines], extra)

    call.name = get("metadata", "name") or None
    call.lists[""] = listed(get("options", "install_requires"), "")
    if config.has_section(extras := "options.extras_require"):
        for name, value in config.items(extras):
            call.lists[canonicalize_name(name)] = listed(value.strip(), name)
    if pythons := get("options", "python_requires"):
        call.pythons = pythons_in([pythons], str(path))
    call.scripts = get("options.entry_points", "console_scripts").split("\n")
    folder = re.search(r"(?m)^= *(\S+)", get("options", "package_dir"))
    call.source_folder = folder[1] if folder else ""
    return bool(call.name)


def _read_py(path: Path, call: SetupCall) -> bool:
    text = within_size_limit(path, read_text(path))
    tree = parse_python(text)
    calls = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and _last_name(node.func) == "setup"
    ]
    # Some applications name their own installer `setup.py`.
    if not re.search(r"\b(setuptools|distutils|skbuild)\b", text) or "setup(" not in text:
        return False
    values = _Values(tree)
    keywords = {k.arg: k.value for node in calls for k in node.keywords}
    call.needs_build = not calls or None in keywords or "cpp_extension" in text

    def known(key: str, kind: type) -> Any:
        with contextlib.suppress(_UnknownError, KeyError):
            return value if isinstance(value := values.of(keywords[key]), kind) else kind()
        return kind()

    def written_out(node: ast.expr, extra: str) -> Requirements | None:
        with contextlib.suppress(_UnknownError, TypeError):
            lines = values.of(node)
            lines = lines.split("\n") if isinstance(lines, str) else lines
            if lines and all(isinstance(line, str) for line in lines):
                places = [Place(path, values.lines.get(line, node.lineno)) for line in lines]
                return _from_lines(list(zip(places, lines, strict=True)), extra)
        return None

    def listed(node: ast.expr, extra: str) -> Requirements | None:
        if whole := written_out(node, extra):
            return whole
        terms = values.terms(node)
        if files := [file for term in terms for file in values.files(term, path.parent)]:
            rest = filter(None, (written_out(term, extra) for term in terms))
            return Requirements.join([*rest, _from_files(list(dict.fromkeys(files)), extra)])
        return Requirements() if isinstance(node, ast.List) and not node.elts else None

    call.name = known("name", str) or call.name
    if node := keywords.get("install_requires"):
        own = listed(node, "")
        call.lists[""], call.needs_build = own or Requirements(), call.needs_build or not own
    for extra, node in values.items(keywords.get("extras_require")):
        with contextlib.suppress(InputError):  # an extra that is not taken must not stop the rest
            call.lists[canonicalize_name(extra)] = listed(node, extra) or Requirements()
    if pythons := known("python_requires", str):
        with contextlib.suppress(InputError):  # setuptools once took `>=3.6.*`
            call.pythons = pythons_in([pythons], str(path))
    scripts = known("entry_points", dict).get("console_scripts") or known("entry_points", str)
    call.scripts += scripts.split("\n") if isinstance(scripts, str) else map(str, scripts)
    call.source_folder = str(known("package_dir", dict).get("", call.source_folder))
    return True


def _from_lines(lines: Sequence[tuple[Place, str]], extra: str) -> Requirements:
    entries: list[Entry] = []
    for place, line in lines:
        if line := re.sub(r"(^|\s)#.*", "", line).strip():
            entry = parse_entry(line, str(place), base=place.path.parent)
            entries.append(replace(entry, place=place, section=extra))
    return Requirements(entries)


def _from_files(files: Sequence[Path], extra: str) -> Requirements:
    found = Requirements.join(read_file(file) for file in files)
    return replace(found, entries=[replace(entry, section=extra) for entry in found.entries])


def _last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _addition(statement: ast.AST) -> tuple[str, ast.expr | None]:
    """The name of the list that a statement makes longer, and the list that it adds."""
    match statement:
        case ast.AugAssign(ast.Name(name), ast.Add(), more) | ast.Expr(
            ast.Call(ast.Attribute(ast.Name(name), "extend"), [more])
        ):
            return name, more
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [item])):
            return name, ast.copy_location(ast.List([item], ast.Load()), item)
    return "", None


class _UnknownError(Exception):
    """Only running the file would tell this value."""


class _Values:
    """Works out literals, the names that hold them, and their sums."""

    def __init__(self, tree: ast.Module) -> None:
        self._sources: dict[str, list[ast.AST]] = {}
        self._items: dict[str, list[tuple[ast.expr, ast.expr]]] = {}
        self._steps = 0
        self.lines: dict[str, int] = {}
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                self.lines.setdefault(node.value, node.lineno)
            elif isinstance(node, ast.FunctionDef):
                self._sources.setdefault(node.name, []).append(node)
            elif isinstance(node, ast.withitem) and node.optional_vars:
                self._bind(node.optional_vars, node.context_expr)
            elif isinstance(node, ast.Assign):
                self._bind(node.targets[0], node.value)
            elif isinstance(node, ast.AnnAssign) and node.value:
                self._bind(node.target, node.value)
        self._follow_additions(certain_statements(tree.body, as_main=True))

    def _follow_additions(self, statements: Sequence[ast.stmt]) -> None:
        """Make a sum of each list that grows. What an `if` adds is optional, unless the list
        starts empty: then, as with a loop, only running the file would tell.
        """
        empty = {n for n, (first, *_) in self._sources.items() if getattr(first, "elts", 1) == []}
        for outer in statements:
            for node in ast.walk(outer) if isinstance(outer, (ast.For, ast.If)) else [outer]:
                name, more = _addition(node)
                sources = self._sources.get(name, [])
                if not (more and sources and isinstance(sources[0], ast.expr)):
                    continue
                if isinstance(outer, ast.If) and name not in empty:
                    continue
                if isinstance(outer, (ast.For, ast.If)):
                    # A call has no known value, but the files that it names are still found.
                    more = ast.Call(
                        outer.iter if isinstance(outer, ast.For) else outer.test, [], []
                    )
                sources[0] = ast.BinOp(sources[0], ast.Add(), more)

    def _bind(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Subscript):
            self._items.setdefault(_last_name(target.value), []).append((target.slice, value))
        for name in target.elts if isinstance(target, ast.Tuple) else [target]:
            if isinstance(name, ast.Name):
                self._sources.setdefault(name.id, []).append(value)

    def of(self, node: ast.AST, depth: int = 0) -> Any:
        self._steps += 1
        if depth > 30 or self._steps > _MAX_STEPS:
            raise _UnknownError
        depth += 1
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Name) and node.id in self._sources:
            return self.of(self._sources[node.id][0], depth)
        if isinstance(node, (ast.List, ast.Tuple, ast.Set)):
            parts = [self.of(item, depth) for item in node.elts]
            return [item for part in parts for item in (part if isinstance(part, list) else [part])]
        if isinstance(node, ast.Starred):
            return self.of(node.value, depth)
        if isinstance(node, ast.Dict):
            return {key: self.of(value, depth) for key, value in self.items(node)}
        if isinstance(node, ast.Subscript):
            value = dict(self.items(node.value)).get(str(self.of(node.slice, depth)))
            return self.of(value or ast.Pass(), depth)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            left, right = self.of(node.left, depth), self.of(node.right, depth)
            if isinstance(left, list) and isinstance(right, list):
                return left + right
        raise _UnknownError

    def terms(self, node: ast.expr) -> list[ast.expr]:
        """The parts of a sum, or else the expression itself."""
        terms = []
        source = self._sources.get(node.id, [node])[0] if isinstance(node, ast.Name) else node
        while isinstance(source, ast.BinOp) and isinstance(source.op, ast.Add):
            terms.append(source.right)
            node = source = source.left
        return [node, *reversed(terms)]

    def items(self, node: ast.AST | None) -> Iterator[tuple[str, ast.expr]]:
        """The keys of a dictionary, each with its value's expression."""
        pairs: list[tuple[ast.expr | None, ast.expr]] = []
        if isinstance(node, ast.Name):
            pairs += self._items.get(node.id, ())
            node = next(iter(self._sources.get(node.id, ())), None)
        if isinstance(node, ast.Dict):
            pairs[:0] = zip(node.keys, node.values, strict=True)
        elif isinstance(node, ast.Call) and _last_name(node.func) == "dict":
            pairs[:0] = [(ast.Constant(k.arg), k.value) for k in node.keywords]
        for key, value in pairs:
            if isinstance(key, ast.Constant) and isinstance(key.value, str):
                yield key.value, value

    def files(self, node: ast.AST, root: Path) -> list[Path]:
        """The requirements files that an expression names, or else the code that it uses."""
        level = [node]
        seen: set[str] = set()
        while level:
            nodes = [inner for outer in level for inner in ast.walk(outer)]
            texts = [n.value for n in nodes if isinstance(n, ast.Constant)]
            names = [
                t for t in texts if isinstance(t, str) and re.fullmatch(r"[\w./-]+\.(txt|in)", t)
            ]
            paths = [base / name for name in names for base in (root, root / "requirements")]
            if files := [path for path in dict.fromkeys(paths) if os.path.isfile(path)]:
                return files
            used = sorted({n.id for n in nodes if isinstance(n, ast.Name)} - seen)
            seen.update(used)
            level = [source for name in used for source in self._sources.get(name, ())]
        return []
