"""What a package's source says about its build. None of it is run."""

import ast
import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from email import message_from_string
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from envfix.extensions.parts.sources import source_files
from envfix.system.text import decode
from envfix.system.toml import parse_toml

_VARIABLE = re.compile(r"""(?:environ(?:\.get\(|\[)|getenv\()\s*["']([A-Z][A-Z0-9_]+)["']""")
_ONLY_FOR_AMD = re.compile(r"([\w.]*[._])?(hip|rocm)\w*(\(\)| is not None)?", re.IGNORECASE)
_TORCH_BUILDER = re.compile(r"\b(?:CUDA|Cpp)Extension\b")


@dataclass(frozen=True)
class Metadata:
    name: str
    version: str
    requires: tuple[str, ...]
    extras: tuple[str, ...] = ()


@dataclass(frozen=True)
class SourceTraits:
    needs_torch: bool = False
    """Its build imports torch."""
    has_cuda: bool = False
    builds_cuda: bool = False
    """Its build script has a CUDA extension, so a wheel without kernels is a failure."""
    standards: frozenset[str] = frozenset()
    """The C++ standards that its build script names."""
    build_requires: tuple[str, ...] = ()
    imports: frozenset[str] = frozenset()
    variables: tuple[str, ...] = ()
    metadata_from_script: bool = False
    """Only its `setup.py` can tell its version or its requirements."""
    metadata: Metadata | None = None


def inspect_source(folder: Path) -> SourceTraits:
    script, declared = _text(folder / "setup.py"), _build_requires(folder)
    found, standards = [], set()
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):  # uv reports these
        tree = ast.parse(script)
        found, standards = list(_imports(tree)), set(_standards(tree))
    imports = {module for module, _ in found}
    certain = {module for module, optional in found if not optional}
    named = {canonicalize_name(requirement.name) for requirement in declared}
    # An isolated build cannot import a Cython that was never declared, and envfix's builder can.
    lacks_cython = "Cython" in certain and "cython" not in named
    has_torch_extension = "torch" in imports and _TORCH_BUILDER.search(script)
    if not ("torch" in {*certain, *named} or has_torch_extension or lacks_cython):
        return SourceTraits()
    has_cuda = any(path.suffix == ".cu" for path in source_files(folder))
    return SourceTraits(
        needs_torch=True,
        has_cuda=has_cuda or "CUDAExtension" in script,
        builds_cuda=has_cuda and "CUDAExtension" in script,
        standards=frozenset(standards),
        build_requires=tuple(str(line) for line in declared if line.name.lower() != "torch"),
        imports=frozenset(imports),
        variables=tuple(sorted(set(_VARIABLE.findall(script)))),
        metadata_from_script=bool(script) and not _has_static_metadata(folder),
        metadata=_recorded_metadata(folder),
    )


def _imports(node: ast.AST, optional: bool = False) -> Iterator[tuple[str, bool]]:
    """Each top-level module, and whether the script can do without it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import):
            yield from ((alias.name.partition(".")[0], optional) for alias in child.names)
        elif isinstance(child, ast.ImportFrom) and child.module:
            yield child.module.partition(".")[0], optional
        else:
            yield from _imports(child, optional or isinstance(child, ast.Try | ast.FunctionDef))


def _standards(node: ast.AST) -> Iterator[str]:
    """The C++ standards in a script's strings, but for those of a branch for AMD's GPUs."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield from re.findall(r"-std=(c\+\+\d\d)", node.value)
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If) and _ONLY_FOR_AMD.fullmatch(ast.unparse(node.test)):
        children = list(node.orelse)
    for child in children:
        yield from _standards(child)


def _build_requires(folder: Path) -> list[Requirement]:
    with contextlib.suppress(ValueError, KeyError, TypeError):  # uv reports these
        table = parse_toml(_text(folder / "pyproject.toml"))["build-system"]
        return list(map(Requirement, table["requires"]))
    return []


def _has_static_metadata(folder: Path) -> bool:
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        dynamic = parse_toml(_text(folder / "pyproject.toml"))["project"].get("dynamic", ())
        return not {"version", "dependencies", "optional-dependencies"} & set(dynamic)
    return False


def _recorded_metadata(folder: Path) -> Metadata | None:
    """What its makers' build wrote into an sdist. Older ones list requirements apart."""
    info = message_from_string(_text(folder / "PKG-INFO"))
    if not (info["Name"] and info["Version"]):
        return None
    requires = info.get_all("Requires-Dist", [])
    if not requires:
        listings = sorted([*folder.glob("*.egg-info"), *folder.glob("*/*.egg-info")])
        if not listings:
            return None
        requires = list(_egg_requirements(_text(listings[0] / "requires.txt")))
    extras = tuple(info.get_all("Provides-Extra", []))
    return Metadata(canonicalize_name(info["Name"]), info["Version"], tuple(requires), extras)


def _egg_requirements(text: str) -> Iterator[str]:
    """A heading `[extra:marker]` applies to the lines below it."""
    section = ""
    for line in filter(None, map(str.strip, text.splitlines())):
        if line.startswith("["):
            section = line[1:-1]
        else:
            yield in_section(line, section)


def in_section(line: str, section: str) -> str:
    """A requirement with the conditions of setuptools' `extra:marker`."""
    extra, _, marker = section.partition(":")
    line, _, own = line.partition(";")
    conditions = [f"({condition})" for condition in (own, marker) if condition.strip()]
    conditions += [f"extra == '{extra}'"] if extra else []
    return " ; ".join(filter(None, [line.strip(), " and ".join(conditions)]))


def _text(path: Path) -> str:
    return decode(path.read_bytes()) if path.is_file() else ""
