"""Error messages that show which releases of a package would work."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from envfix.catalog.names import span_of
from envfix.skew.ranges import RANGE, specifier_of
from envfix.skew.tracebacks import Raised
from envfix.system.toml import parse_toml

_REQUIREMENT = re.compile(rf"(?<![\w.-])([A-Za-z][\w.-]{{0,60}})(?:\[\w+\])?`? ?({RANGE})")
_DEMAND = re.compile(r"requir|install|need|upgrade|must|incompatible", re.IGNORECASE)
# The words around a range that is ruled out, was found, or is only a condition.
_REFUSED = r"incompatible|unsupported|(?:not|n'?t|no longer) (?:compatible|support\w*|work)"
_NOT_WANTED_BEFORE = re.compile(
    rf"(?:(?:{_REFUSED})(?: (?:with|for|in|on|by))?"
    r"|(?<!not )(?:detected|found)|(?:when|if you are) using|if you (?:use|have)"
    r"|(?:^|[.:,] |but )(?:for|with|you have|you are using)) \W?$",
    re.IGNORECASE,
)
_NOT_WANTED_AFTER = re.compile(
    rf"[`'\"]? (?:(?:is|are|was) )?(?:{_REFUSED}|too (?:old|new)|has a bug"
    r"|(?:detected|found)(?:[.,;!]|$))"
)
_FAILED_IMPORT = re.compile(r"No module named |cannot import name ")


@dataclass(frozen=True)
class Break:
    """A row of `data/breaks.toml`, which explains the keys."""

    provider: str
    specifier: str = ""
    module: str = ""
    pattern: str = ""
    frames: str = ""
    compiled: bool = False
    why: str = ""
    instead: str = ""
    sample: str = ""


def breaks_in(raised: Raised) -> Iterator[Break]:
    """The known ones, and then the requirements that the message spells out."""
    frames = " ".join(f"{frame.path} {frame.source}" for frame in raised.frames).replace("\\", "/")
    for row in known_breaks():
        if (found := re.search(row.pattern, raised.message)) and re.search(row.frames, frames):
            provider, specifier = found.expand(row.provider), found.expand(row.specifier)
            if not row.module:
                yield replace(row, provider=provider, specifier=specifier)
            elif (span := span_of(provider, found.expand(row.module), "", None)) and span.first:
                why = f"{found.expand(row.why)}, which {provider} {span.history}"
                yield replace(row, specifier=span.specifier, why=why)
    message = " ".join(raised.lines[:3])
    if _DEMAND.search(message) and not _FAILED_IMPORT.match(message):
        for found in _REQUIREMENT.finditer(message):
            # The default index has no local versions, so a pin must do without them.
            text = specifier_of(re.sub(r"\+[\w.]+", "", found[2]))
            if text and _is_wanted(text, message[: found.start()], message[found.end() :]):
                yield Break(found[1], text)


def _is_wanted(specifier: str, before: str, after: str) -> bool:
    before = before[-60:]
    if _NOT_WANTED_BEFORE.search(before) or _NOT_WANTED_AFTER.match(after):
        return False
    # `x==1.0` mostly tells what was found, and only after these words what is wanted.
    return not specifier.startswith("==") or bool(re.search(r"(install|requires) \W?$", before))


@cache
def known_breaks() -> list[Break]:
    text = (Path(__file__).parent / "data/breaks.toml").read_text("utf-8")
    return [Break(**row) for row in parse_toml(text)["break"]]
