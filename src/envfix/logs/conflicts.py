"""Read what pip and uv say about requirements that do not fit together, and quote their ranges."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

from packaging.utils import canonicalize_name

from envfix.logs.log import Log
from envfix.logs.matching import Hit
from envfix.model.versions import overlap
from envfix.skew.ranges import RANGE, specifier_of

_REQUIREMENT = (
    r"(?P<name>[A-Za-z][\w.-]{0,60})(?:\[[\w,-]{1,60}\])?(?:\{[^}]{1,200}\})?"
    rf" ?(?P<range>{RANGE})"
)
_DEPENDS = re.compile(
    r"(?<!\S)(?P<who>[\w.-]{1,60})(?:\[[\w,-]{1,60}\])?(?:(?: |[<>=]=)(?P<version>\d[\w.+]{0,30}))?"
    rf" depends? on {_REQUIREMENT}"
)
_REQUESTED = re.compile(r"(?:user requested(?: \(constraint\))?|you require) (?=(.{1,200}))")
_REPORT_LINES = 60


@dataclass(frozen=True)
class Demand:
    """A range of one package that another package, or the user, asks for."""

    package: str
    specifier: str
    caller: str = ""
    """Empty for the user's own requirement."""
    caller_version: str = ""
    found: str = ""
    """The version that the installer saw. Another one may have been there when the program ran."""

    @property
    def requirement(self) -> str:
        return self.package + self.specifier

    def __str__(self) -> str:
        who = f"{self.caller} {self.caller_version}".strip()
        return (
            f"{who} requires `{self.requirement}`" if who else f"you ask for `{self.requirement}`"
        )

    def excludes(self, specifier: str) -> bool:
        return not overlap(self.specifier, specifier)


def unmet_demands(log: Log) -> list[Demand]:
    """From an installer's warnings about what is installed, in the order of the log."""
    found = dict(log.marked("out_of_range"))
    return list(filter(None, (demand_of(found[index]) for index in sorted(found))))


def demand_of(match: re.Match[str]) -> Demand | None:
    groups = match.groupdict("")
    if not (specifier := specifier_of(groups["range"])):
        return None
    who = "" if groups.get("who") == "project" else groups.get("who", "")  # uv's `your project`
    package, found = canonicalize_name(groups["name"]), groups.get("found", "").rstrip(".")
    return Demand(package, specifier, canonicalize_name(who), groups.get("version", ""), found)


def with_conflict(hit: Hit, log: Log) -> Hit:
    """The hit with the two requirements that the resolver could not meet together."""
    if hit.rule.ranges != "unsolvable":
        return hit
    lines = [*log.before(hit.index, _REPORT_LINES)[::-1], hit.line]
    text = " ".join(line.text for line in (*lines, *log.after(hit.index, _REPORT_LINES)))
    for one, other in combinations(list(_demands(text))[:_REPORT_LINES], 2):
        rivals = one.package == other.package and one.caller != other.caller
        if rivals and one.excludes(other.specifier):
            summary = f"{one}, but {other}, and no version of {one.package} meets both"
            return hit.reworded(summary=summary, fix=_advice(one, other))
    return hit


def _demands(text: str) -> Iterator[Demand]:
    """The user's own come first."""
    for asked in _REQUESTED.finditer(text):
        for part in re.split(r" and (?=[A-Za-z])", asked[1])[:2]:
            if (match := re.match(_REQUIREMENT, part)) and (demand := demand_of(match)):
                yield demand
    declared = filter(None, map(demand_of, _DEPENDS.finditer(text)))
    yield from sorted(declared, key=lambda demand: bool(demand.caller))


def _advice(one: Demand, other: Demand) -> str:
    if not one.caller:
        return (
            f"change `{one.requirement}` to `{other.requirement}` in your requirements, and "
            f"install again. To keep your pin, loosen the one on {other.caller} instead"
        )
    return (
        f"loosen the pin on {one.caller} or on {other.caller}, so that the installer can take a "
        f"release that agrees with the other on {one.package}. If there is none, install the two "
        "in separate environments"
    )
