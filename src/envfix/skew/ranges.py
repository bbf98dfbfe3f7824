"""Read a range of versions as messages and installers spell it, such as `>= v1.2 and <2`."""

import re

from packaging.specifiers import InvalidSpecifier, SpecifierSet

_VERSION = r"v?\d{1,9}(?:\.\d{1,9}){0,5}(?:\.[*x]|(?:\.?(?:a|b|rc|post|dev)\d{1,9}){0,3})"
_CLAUSE = rf"(?:[<>]=?|[=!~]=) ?{_VERSION}(?:\+\w{{1,30}}(?:\.\w{{1,30}}){{0,5}})?"
RANGE = rf"{_CLAUSE}(?:(?:, ?| and ){_CLAUSE}){{0,8}}"


def specifier_of(text: str) -> str | None:
    """The range as a PEP 440 specifier. None if it is not one."""
    specifier = re.sub(r" |(?<![a-z])v(?=\d)", "", text.replace(" and ", ","))
    specifier = re.sub(r"(?<=\d)\.x\b", ".*", specifier)
    # PEP 440 allows a wildcard or a local version only after `==` and `!=`.
    specifier = re.sub(r"([<>~][^,+]*?)(?:\.\*|\+[^,]*)", r"\1", specifier)
    try:
        SpecifierSet(specifier)
    except InvalidSpecifier:
        return None
    return specifier
