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
            before = message[max(0, found.start() - 20) : found.start()]
            # `x==1.0` mostly tells what was found, and only after these words what is wanted.
            if text and (text[:2] != "==" or re.search(r"(install|requires) \W?$", before)):
                yield Break(found[1], text)


@cache
def known_breaks() -> list[Break]:
    text = (Path(__file__).parent / "data/breaks.toml").read_text("utf-8")
    return [Break(**row) for row in parse_toml(text)["break"]]
