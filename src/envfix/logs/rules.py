"""Load the rules. docs/reference/diagnosis.md describes their format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from envfix.logs.patterns import Pattern, pattern
from envfix.model.finding import Category
from envfix.model.remedy import OtherTorch, Remedy, Require, SetVariable
from envfix.system.toml import parse_toml

Confidence = Literal["certain", "likely", "possible"]
Role = Literal["cause", "vague", "exception", "warning", "symptom", "noise"]
DATA = Path(__file__).parent / "data"
_NOT_INHERITED = ("id", "match", "when", "sample", "near_miss", "maybe", "keeps_name")
_CURE = ("fix", "command", "env", "requirements", "build", "packages", "advisory", "installs")


@dataclass(frozen=True)
class Alternative:
    category: Category
    summary: str
    test: str
    """What would tell it apart."""


@dataclass(frozen=True, eq=False)
class Rule:
    id: str
    category: Category
    role: Role
    confidence: Confidence
    summary: str
    sample: str = ""
    near_miss: str = ""
    match: tuple[Pattern, ...] = ()
    unless: tuple[Pattern, ...] = ()
    refines: str = ""
    keeps_name: bool = False
    """Findings carry the name of the rule that this one refines, as programs may rely on it."""
    when: tuple[Mapping[str, Any], ...] = ()
    explains: tuple[str, ...] = ()
    maybe: tuple[Alternative, ...] = ()
    fix: str = ""
    command: str = ""
    env: Mapping[str, str] = field(default_factory=dict)
    requirements: tuple[str, ...] = ()
    build: str | None = None
    """The torch build is at fault; the one to suggest must also meet this specifier."""
    packages: bool = False
    """The fix changes Python packages in some other way."""
    advisory: str = ""
    """The advisory that describes this fault, and gives its fix and its cure."""
    parties: bool = False
    """Where the traceback shows a clash between two packages, that takes this rule's place."""
    ranges: Literal["", "unmet", "unsolvable"] = ""
    """It matches an installer's report of a conflict, and the advice quotes the ranges in that."""
    installs: Literal["", "new", "again", "for-gpu"] = ""
    """Where the catalog knows the compiled package at fault, the fix gives its install command."""

    @property
    def name(self) -> str:
        return self.refines if self.keeps_name else self.id

    @property
    def remedies(self) -> list[Remedy]:
        lines = map(Requirement, self.requirements)
        return [
            *(SetVariable(name, value) for name, value in self.env.items()),
            *(Require(canonicalize_name(line.name), str(line.specifier)) for line in lines),
            *([] if self.build is None else [OtherTorch(self.build)]),
        ]

    @property
    def changes_packages(self) -> bool:
        return self.packages or bool(self.requirements) or self.build is not None

    def named_by(self, names: tuple[str, ...]) -> bool:
        return not {self.id, self.refines, self.category, self.role}.isdisjoint(names)


def _load(path: Path) -> dict[str, Any]:
    return parse_toml(path.read_text(encoding="utf-8"))


@cache
def marks() -> dict[str, tuple[Pattern, ...]]:
    """The patterns of facts, and of signs that several rules share, by name."""
    return {name: tuple(map(pattern, rows)) for name, rows in _load(DATA / "marks.toml").items()}


def has_mark(text: str, *names: str) -> bool:
    return any(each.search(text) for name in names for each in marks()[name])


@cache
def advice_entries() -> list[dict[str, Any]]:
    """The entries of `advice.toml`, which reword a rule's advice for a setting."""
    return list(_load(DATA / "advice.toml")["advice"])


def look_up(table: str, text: str) -> str:
    """What the first matching pattern of a table in `lookups.toml` gives. Empty if none matches."""
    found = ((re.search(source, text), value) for source, value in lookups()[table].items())
    return next((match.expand(value) for match, value in found if match), "")


@cache
def lookups() -> dict[str, dict[str, str]]:
    return _load(DATA / "lookups.toml")


def patterns(sources: str | list[str]) -> tuple[Pattern, ...]:
    """A name that starts with `@` stands for the patterns of that mark."""
    return tuple(
        found
        for source in ([sources] if isinstance(sources, str) else sources)
        for found in (marks()[source[1:]] if source.startswith("@") else [pattern(source)])
    )


@cache
def rules() -> tuple[Rule, ...]:
    rows: dict[str, dict[str, Any]] = {}
    for path in sorted((DATA / "rules").glob("*.toml")):
        table = _load(path)
        for row in table["rule"]:
            if row["id"] in rows:
                raise ValueError(f"two rules are called `{row['id']}`")
            rows[row["id"]] = _inherited(rows.get(row.get("refines")), row, table["defaults"]) | row
    return tuple(map(_rule, rows.values()))


def _inherited(
    parent: Mapping[str, Any] | None, row: Mapping[str, Any], defaults: dict[str, Any]
) -> dict[str, Any]:
    """A refinement starts from its parent. One that has its own fix drops the parent's cure."""
    if parent is None:
        return defaults
    dropped = (*_NOT_INHERITED, *(_CURE if {"fix", "advisory"} & row.keys() else ()))
    kept = {key: value for key, value in parent.items() if key not in dropped}
    return {"command": defaults.get("command", "")} | kept


def _rule(row: dict[str, Any]) -> Rule:
    when = row.get("when", [])
    usual = "possible" if row["role"] in ("vague", "symptom") else "likely"
    parsed = {
        "confidence": row.get("confidence", usual),
        "match": patterns(row.get("match", [])),
        "unless": patterns(row.get("unless", [])),
        "when": tuple(when if isinstance(when, list) else [when]),
        "explains": tuple(row.get("explains", ())),
        "requirements": tuple(row.get("requirements", ())),
        "maybe": tuple(Alternative(*other) for other in row.get("maybe", ())),
    }
    return Rule(**row | parsed)
