"""The Python versions that a project allows."""

from collections.abc import Sequence

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from envfix.errors import InputError
from envfix.model.versions import python_minor
from envfix.project.entries import Requirements

_MINORS = range(40)


def pythons_in(alternatives: Sequence[str], origin: str) -> tuple[str, ...]:
    """The versions, such as `3.11`, of which some patch release meets one of these specifiers."""
    try:
        ranges = [SpecifierSet(text.replace("===", "==")) for text in alternatives]
    except InvalidSpecifier as error:
        raise InputError(
            f"{origin}: `{' || '.join(alternatives)}` is not a range of Python versions"
        ) from error
    series = {f"3.{minor}": SpecifierSet(f">=3.{minor},<3.{minor + 1}") for minor in _MINORS}
    pythons = tuple(v for v in series if not all(map(series[v].is_disjoint, ranges)))
    if not pythons:
        raise InputError(f"{origin}: `{' || '.join(alternatives)}` allows no version of Python 3")
    return pythons


def allows_python(found: Requirements, version: str) -> bool:
    return found.pythons is None or version.rstrip("t") in found.pythons


def python_for(found: Requirements, preferred: str) -> str:
    """`preferred` if the project allows it, else the nearest version that it does."""
    if not found.pythons or allows_python(found, preferred):
        return preferred
    return min(
        found.pythons, key=lambda version: abs(python_minor(version) - python_minor(preferred))
    )
