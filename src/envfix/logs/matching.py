"""Run the rules over a log, and settle each match by the facts and the lines around it."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from envfix.judge import judge
from envfix.judge.conditions import holds, versions_of
from envfix.logs.builds import listed_targets_run
from envfix.logs.facts import FROM_PROSE, Facts
from envfix.logs.failure_setting import MARKS, FailureSetting, setting_at
from envfix.logs.lines import Line
from envfix.logs.log import Found, Log
from envfix.logs.patterns import Pattern
from envfix.logs.rules import Rule, has_mark, look_up, lookups, marks, patterns, rules
from envfix.model.finding import Finding
from envfix.model.stack import Stack
from envfix.skew.site import SitePackages

if TYPE_CHECKING:
    from envfix.skew.releases import ReleaseReader

_ALIKE = 6
"""How many matches of a rule count, of those that differ only in their numbers."""
_PER_RULE = 60
_TRACEBACK_LINES, _MESSAGE_LINES = 30, 3
_LOCAL_MARKS = {
    *("tolerated", "frame", "gpu_words", "program_errors", "slips", "probes", "healthy", "asides"),
    *("install_command", "system_libraries", "compiler_command"),
    *(name for name in MARKS if name != "distributed"),
}
"""These are looked for only in or near lines that are kept anyway."""
_TEXT_CONDITIONS = ("line", "message", "frames", "frame", "block", "log")
_SETTING_CONDITIONS = ("framework", "vendor", "phase", "place")


@dataclass(frozen=True)
class Case:
    """All that is known about one failure."""

    log: Log
    facts: Facts
    stacks: Sequence[Stack]
    """The builds that the log could come from."""
    judged: Sequence[Finding]
    site: SitePackages = field(default_factory=SitePackages)
    releases: "Callable[[str | None], ReleaseReader] | None" = None
    """Reads an index for a version of Python. None when offline."""
    _settings: dict[int, FailureSetting] = field(default_factory=dict)

    def setting(self, index: int) -> FailureSetting:
        """Of the line with this index."""
        if index not in self._settings:
            self._settings[index] = setting_at(self.log, index, self.facts.host, self.site)
        return self._settings[index]

    @cached_property
    def reader(self) -> "ReleaseReader | None":
        return self.releases(self.facts.python) if self.releases else None

    @cached_property
    def versions(self) -> list[dict[str, str]]:
        """For each of the stacks: the versions that the log states, and else the stack's own."""
        facts = self.facts
        core = {"torch": facts.torch and facts.torch.base_version, "cuda": facts.cuda}
        core |= {"nccl": facts.nccl, "cudnn": facts.cudnn}
        stated = {**facts.packages, **{name: str(value) for name, value in core.items() if value}}
        return [versions_of(stack) | stated for stack in self.stacks] or [stated]


@dataclass(frozen=True, eq=False)
class Hit:
    """A line that a rule matches."""

    rule: Rule
    index: int
    line: Line
    match: re.Match[str]
    support: tuple[Line, ...] = ()
    """Other lines that the rule's conditions found."""
    groups: Mapping[str, str] = field(default_factory=dict)
    """The named groups of those conditions."""

    def reworded(self, **fields: Any) -> "Hit":
        """With these fields of its rule replaced."""
        return replace(self, rule=replace(self.rule, **fields))


def all_patterns() -> Iterator[Pattern]:
    """Every pattern whose lines must survive when a large log is cut down."""
    for rule in rules():
        yield from rule.match
        for when in rule.when:
            yield from patterns(when.get("log", []))
            yield from patterns(when.get("no_log", []))
    for name, found in marks().items():
        if name not in _LOCAL_MARKS:
            yield from found


def find_hits(case: Case) -> list[Hit]:
    """In the order of the log. Noise silences its line, and any rule takes it from `exception`."""
    lines = case.log.lines
    found = [
        Hit(rule, index, lines[index], match)
        for rule in rules()
        for index, match in _ends_first({i: m for p in rule.match for i, m in case.log.find(p)})
        if not any(pattern.search(_read(lines[index], match)) for pattern in rule.unless)
    ]
    noise = {hit.index for hit in found if hit.rule.role == "noise"}
    named = {hit.index for hit in found if hit.rule.role != "exception" and not hit.rule.when}
    counts: Counter[object] = Counter()
    hits = []
    for hit in found:
        role = hit.rule.role
        if (role != "noise" and hit.index in noise) or (role == "exception" and hit.index in named):
            continue
        shape = hit.rule, re.sub(r"\d+", "", hit.line.text[:200])
        counts[shape] += 1
        if counts[shape] <= _ALIKE and counts[hit.rule] < _PER_RULE:
            counts[hit.rule] += 1
            if held := settled(hit, case):
                hits.append(held)
    return sorted(hits, key=lambda hit: hit.index)


def _ends_first(matches: Mapping[int, re.Match[str]]) -> list[Found]:
    """Where only some matches of a rule count, those are the first and the last."""
    ordered = sorted(matches.items())
    return [ordered[n // 2 if n % 2 == 0 else -1 - n // 2] for n in range(len(ordered))]


def _read(line: Line, match: re.Match[str]) -> str:
    """The line, with its continuation if the match needed one."""
    return line.text if match.string is line.text else match.string


@cache
def _refinements(parent: str) -> list[Rule]:
    return [rule for rule in rules() if rule.refines == parent]


def settled(hit: Hit, case: Case) -> Hit | None:
    """The hit under the most specific rule whose conditions hold."""
    for when in hit.rule.when or ({},):
        if held := conditions_hold(when, hit, case):
            refined = (settled(replace(held, rule=r), case) for r in _refinements(hit.rule.id))
            return next(filter(None, refined), held)
    return None


def conditions_hold(when: Mapping[str, Any], hit: Hit, case: Case) -> Hit | None:
    """The hit with the lines that show it, or None if one of them does not hold."""
    for key, value in when.items():
        if key.removeprefix("no_") in _TEXT_CONDITIONS:
            found = next(_search(key.removeprefix("no_"), patterns(value), hit, case.log), None)
            if bool(found) == key.startswith("no_"):
                return None
            if found:
                groups = {**hit.groups, **found[1].groupdict("")}
                hit = replace(hit, support=(*hit.support, found[0]), groups=groups)
        elif not _fact_holds(key, value, hit, case):
            return None
    return hit


def _fact_holds(key: str, value: Any, hit: Hit, case: Case) -> bool:
    if key in _SETTING_CONDITIONS:
        setting = case.setting(hit.index)
        known = setting.places if key == "place" else {getattr(setting, key)}
        return not known.isdisjoint([value] if isinstance(value, str) else value)
    if key in lookups():
        return bool(look_up(key, hit.line.text))
    if key == "judge":
        return any(finding.rule in value for finding in case.judged)
    if key == "fits":
        return bool(_fits(case) == value)
    if key == "listed_targets_run":
        return listed_targets_run(case.log, case.facts.host)
    return all(holds({key: value}, versions, case.facts.host) for versions in case.versions)


def _search(
    where: str, wanted: Sequence[Pattern], hit: Hit, log: Log
) -> Iterator[tuple[Line, re.Match[str]]]:
    if where == "log":
        return ((log.lines[index], match) for p in wanted for index, match in log.find(p))
    if where == "line":
        return ((hit.line, m) for p in wanted if (m := p.search(_read(hit.line, hit.match))))
    lines = log.before(hit.index, _TRACEBACK_LINES)
    if where == "block":
        lines = [*log.after(hit.index, 2 * _TRACEBACK_LINES), *lines]
    if where == "message":
        lines = [hit.line, *log.after(hit.index, _MESSAGE_LINES)]
    if where == "frame":
        lines = [line for line in lines if has_mark(line.text, "frame")][:1]
    return ((line, match) for line in lines for p in wanted if (match := p.search(line.text)))


def _fits(case: Case) -> bool:
    """Whether the build and the GPU are known, and the judge has nothing against the pair."""
    known = case.stacks and case.facts.host.sources.get("gpus", FROM_PROSE) != FROM_PROSE
    return bool(known) and not any(
        finding.severity == "error" or finding.last_resort
        for stack in case.stacks
        for finding in judge(stack, case.facts.host)
    )
