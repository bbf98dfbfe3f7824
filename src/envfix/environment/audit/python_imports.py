"""Imports that fail: follow a package's sources where its metadata says that something is amiss."""

import ast
import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from envfix.catalog.imports import standard_modules
from envfix.environment.audit.context import AuditContext
from envfix.environment.inventory import Distribution
from envfix.environment.layout import Layout
from envfix.model.finding import Finding

# Parsing all that `import torch` runs takes seconds. Lines that start with the keyword are the
# imports that always run, and only a file in which one fails is parsed.
_IMPORT = re.compile(
    rb"^(?:from[ \t]+(\.*)([\w.]*)[ \t]+import[ \t]*(\([^)]*\)|.*)|import[ \t]+(.*))", re.M
)
_FIRST_NAMES = re.compile(r"(?:^|[(,])\s*([\w.]+)")


@dataclass(frozen=True)
class FailedImport:
    file: Path
    module: str
    """The top-level module."""
    name: str | None
    """What the module lacks. None if the module itself is not there."""


def top_modules(distribution: Distribution) -> dict[str, Path]:
    """The packages and modules that it installs at the top level, each with its first file."""
    site, found = f"{distribution.site}{os.sep}", {}
    for path in distribution.files:
        name = path[len(site) :].removesuffix(f"{os.sep}__init__.py").removesuffix(".py")
        if path.endswith(".py") and path.startswith(site) and name.isidentifier():
            found[name] = Path(path)
    return found


def hidden_modules(context: AuditContext) -> Iterator[Finding]:
    """A script named like a package, in a folder that comes before that package on `sys.path`."""
    path = context.inventory.layout.path
    for owner in filter(context.is_stack, context.inventory.active.values()):
        earlier = path[: path.index(owner.site)] if owner.site in path else ()
        for name in top_modules(owner) if earlier else ():
            for script in (folder / f"{name}.py" for folder in earlier):
                if script.is_file() and not any(
                    str(script) in d.files for d in context.inventory.every
                ):
                    summary = f"`import {name}` loads `{script}` in place of {owner}"
                    fix = f"rename that file, or take `{script.parent}` out of `PYTHONPATH`"
                    finding = Finding("module-hidden", "library-conflict", "error", summary, fix)
                    yield finding.about(str(script))


def failed_imports(layout: Layout, distribution: Distribution) -> list[FailedImport]:
    """Of other packages, among the imports that run when this one is imported."""
    own = top_modules(distribution)
    module = distribution.name.replace("-", "_")
    pending = [own[module]] if module in own else list(own.values())
    seen, failed = set(pending), []
    while pending:
        file = pending.pop()
        for target, names in _imports_in(file, distribution.site):
            top = target.partition(".")[0]
            if top in own:
                new = set(_files_run(distribution.site, target, names)) - seen
                seen |= new
                pending += sorted(new)
            elif top not in standard_modules():
                failed += _failures(layout, file, target, names)
    return [failure for failure in dict.fromkeys(failed) if _is_real(failure)]


def _imports_in(file: Path, site: Path) -> Iterator[tuple[str, list[str]]]:
    package = file.relative_to(site).parts[:-1]
    for match in _IMPORT.finditer(_source(file)):
        dots, module, names, modules = (group.decode("latin-1") for group in match.groups(b""))
        listed = _FIRST_NAMES.findall(re.sub(r"#.*", "", names or modules))
        base = package[: len(package) + 1 - len(dots)] if dots else ()
        if modules:
            yield from ((name, []) for name in listed)
        else:
            yield ".".join(filter(None, [*base, module])), listed


def _files_run(site: Path, module: str, names: list[str]) -> Iterator[Path]:
    parts = module.split(".")
    stems = [site.joinpath(*parts[: n + 1]) for n in range(len(parts))]
    for stem in (*stems, *(stems[-1] / name for name in names)):
        yield from filter(os.path.isfile, (stem / "__init__.py", stem.with_suffix(".py")))


def _failures(layout: Layout, file: Path, module: str, names: list[str]) -> list[FailedImport]:
    top = module.partition(".")[0]
    folders = [*layout.path, *(folder.parent for folder in layout.mapped)]
    folders.append(layout.base / "lib" / f"python{layout.python}")
    place = next((f for f in folders if (f / top).is_dir() or any(f.glob(f"{top}.*"))), None)
    if not place:
        return [FailedImport(file, top, None)] if top.isidentifier() else []
    stem = place.joinpath(*module.split("."))
    source = _source(stem / "__init__.py") or _source(stem.with_suffix(".py"))
    if not source or re.search(
        rb"import \*|^def __getattr__|globals\(\)|sys\.modules\[", source, re.M
    ):
        return []  # compiled, or it makes names up as it runs
    lacking = (n for n in names if not re.search(rb"\b%b\b" % re.escape(n).encode(), source))
    return [FailedImport(file, top, n) for n in lacking if not any(stem.glob(f"{n}*"))]


def _is_real(failure: FailedImport) -> bool:
    """The line is a statement, and not a part of a string."""
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        statements = ast.parse(_source(failure.file)).body
        imports = (ast.unparse(s) for s in statements if isinstance(s, ast.Import | ast.ImportFrom))
        return any(re.search(rf"\b{failure.module}\b", line) for line in imports)
    return False


def _source(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError:
        return b""
