"""The versions that a requirement asks for."""

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from envfix.model.versions import parse_version
from envfix.project.entries import Entry
from envfix.project.pip_format import wheel_in


def specifier_of(entry: Entry) -> SpecifierSet:
    """A wheel's URL asks for its version."""
    wheel = wheel_in(entry.location) if entry.location else None
    return SpecifierSet(f"=={wheel[1]}") if wheel else entry.specifier


def exact_version(entry: Entry) -> Version | None:
    clauses = (clause for clause in specifier_of(entry) if clause.operator in ("==", "==="))
    return next(filter(None, (parse_version(clause.version) for clause in clauses)), None)


def lower_bounds(entry: Entry) -> list[Version]:
    clauses = (c for c in specifier_of(entry) if c.operator in ("==", "===", ">=", ">", "~="))
    return [v for clause in clauses if (v := parse_version(clause.version.removesuffix(".*")))]
