"""Word a match as a Finding, with the lines that show it."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from envfix.catalog.advisories import advisories
from envfix.catalog.system_libraries import missing_library
from envfix.judge.advisories import finding_of as advisory_finding
from envfix.logs.advice import advised
from envfix.logs.diagnosis import ALTERNATIVE
from envfix.logs.failure_setting import FRAMEWORKS
from envfix.logs.lines import Line
from envfix.logs.matching import Case, Hit
from envfix.logs.privacy import without_tokens
from envfix.logs.ranking import Ranking
from envfix.logs.rules import look_up
from envfix.model.finding import Finding

_QUOTED = 320
_FIELDS = ("header", "development", "source", "ffmpeg")
"""The tables of `lookups.toml` whose answer for the line is a field."""


def finding_of(hit: Hit, case: Case) -> Finding:
    rule = hit.rule
    summary = filled(rule.summary, hit, case)
    if hit.line.speaker.startswith("rank ") and rule.role in ("cause", "vague", "exception"):
        summary += f" ({hit.line.speaker})"
    quoted = [
        quote(hit.line, case, hit),
        *(quote(s, case) for s in hit.support if s is not hit.line),
    ]
    if rule.advisory:
        known = advisory_finding(advisories()[rule.advisory], next(iter(case.stacks), None))
        cause = Finding(
            rule.name, rule.category, "error", summary, known.fix, known.changes_packages
        )
        return replace(cause, evidence=tuple(quoted)).about(known.subject, remedies=known.remedies)
    return Finding(
        rule.name,
        rule.category,
        "error",
        summary,
        filled(rule.fix, hit, case),
        rule.changes_packages,
        tuple(quoted),
        remedies=tuple(rule.remedies),
    )


def alternatives(top: Hit) -> Iterator[Finding]:
    for other in top.rule.maybe:
        summary = f"it could also be that {other.summary}"
        yield Finding(ALTERNATIVE, other.category, "warning", summary, other.test)


def lesser_finding(hit: Hit, ranking: Ranking, case: Case) -> Finding:
    finding = finding_of(advised(hit, case)[0], case)
    if hit.rule.role == "noise":
        return replace(finding, severity="note", summary=f"harmless: {finding.summary}")
    if hit.rule.role in ("symptom", "vague") or hit in ranking.explained:
        summary = f"probably a consequence: {finding.summary}"
        return Finding(finding.rule, "unknown", "note", summary, evidence=finding.evidence[:1])
    if hit in ranking.survived:
        summary = f"the program went on after this: {finding.summary}"
        return Finding(finding.rule, finding.category, "note", summary, evidence=finding.evidence)
    return replace(finding, severity="warning")


def filled(template: str, hit: Hit, case: Case, shell: bool = False) -> str:
    if "{" not in template:
        return template
    found = {**_context(hit, case), **hit.match.groupdict(""), **hit.groups}
    found = {name: without_tokens(text)[:200] for name, text in found.items()}
    if shell:
        found = {name: shlex.quote(text) for name, text in found.items()}
    return template.format_map(defaultdict(str, found))


def _context(hit: Hit, case: Case) -> dict[str, str]:
    """The fields that every rule has."""
    setting, cuda = case.setting(hit.index), case.facts.cuda
    ends = dict.fromkeys(setting.packages[:1] + setting.packages[-1:])
    system = missing_library(hit.line.body)
    return {
        "package": setting.packages[-1] if ends else "the package",
        "packages": " and ".join(ends) or "the package",
        "framework": FRAMEWORKS.get(setting.framework, "the framework"),
        "holder": look_up("holder", hit.line.text).format(cuda=cuda.major if cuda else 12),
        **{table: look_up(table, hit.line.text) for table in _FIELDS},
        "system_packages": f" (on Debian and Ubuntu, `{system.command}`)" if system else "",
    }


def quote(line: Line, case: Case, hit: Hit | None = None) -> str:
    text = without_tokens(line.shown)
    if len(text) > _QUOTED:
        words: Sequence[str] = hit.match[0].split()[:2] if hit else ()
        start = max(text.find(" ".join(words)) - _QUOTED // 3, 0)
        end = start + _QUOTED
        text = "..." * (start > 0) + text[start:end] + "..." * (end < len(text))
    several = case.log.lines[0].file != case.log.lines[-1].file
    return f"{line.file}:{line.number}: {text}" if several else f"line {line.number}: {text}"
