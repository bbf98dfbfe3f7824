"""Put causes above symptoms."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from envfix.logs.log import Log
from envfix.logs.matching import Hit
from envfix.logs.rules import Rule, has_mark

_CAUSE, _ERROR, _OUTLIVED, _SYMPTOM, _SURVIVED, _NOISE = range(6)
_TIERS = {
    "cause": _CAUSE,
    "vague": _ERROR,
    "exception": _ERROR,
    "symptom": _SYMPTOM,
    "warning": _SURVIVED,
    "noise": _NOISE,
}
_WENT_ON_LINES = 3
_OFTEN_CAUGHT = ("gpu-oom", "library-missing", "user-code")
_AT_IMPORT = ("library-missing", "library-conflict", "abi-mismatch", "toolchain", "user-code")
_HALF_A_DAY = 12 * 3600
_RAISED = re.compile(r"[\w.]*(?:Error|Exception): ")


@dataclass(frozen=True)
class Ranking:
    hits: Sequence[Hit]
    """One for each rule, the likeliest cause first."""
    survived: frozenset[Hit]
    """Warnings, and errors after which the program went on."""
    ended_well: bool
    """Nothing was fatal, and the job is seen to work after the last sign of trouble."""
    explained: frozenset[Hit]
    """Those that follow from the first."""
    harmless: frozenset[int]
    """The indexes of the lines that are noise."""


def rank(hits: Sequence[Hit], log: Log) -> Ranking:
    hits = [hit for hit in hits if not _wraps_another(hit, hits, log)]
    # The rank that the launcher saw fail first.
    failed_first = next((f"rank {int(match[1])}" for _, match in log.marked("failed_first")), None)
    tiers = {hit: _tier(hit, log) for hit in hits}
    _demote_optional_imports(tiers, log)
    _promote_first_failure(tiers, failed_first)
    ordered = [
        hit
        for tier in sorted(set(tiers.values()))
        for hit in _in_order([hit for hit in hits if tiers[hit] == tier], failed_first)
    ]
    explained: list[Hit] = []
    while root := _explanation(ordered, explained):
        explained.append(ordered[0])
        ordered = [root, *(hit for hit in ordered if hit is not root)]
    best = {hit.rule: hit for hit in reversed(ordered)}
    return Ranking(
        [hit for hit in ordered if best[hit.rule] is hit],
        frozenset(hit for hit in hits if tiers[hit] in (_OUTLIVED, _SURVIVED)),
        _ended_well(tiers, log),
        frozenset(explained),
        frozenset(hit.index for hit in hits if tiers[hit] == _NOISE),
    )


def _ended_well(tiers: dict[Hit, int], log: Log) -> bool:
    worst = min(tiers.values(), default=_NOISE)
    if worst not in (_OUTLIVED, _SURVIVED) or _SYMPTOM in tiers.values():
        return False
    # After a traceback, steps alone can be a buffered stdout, or another run in the same paste.
    signs = ("finished", "step") if worst == _SURVIVED else ("finished",)
    last = max(hit.index for hit, tier in tiers.items() if tier == worst)
    return log.last_marked(*signs) > last


def _explanation(ordered: Sequence[Hit], explained: Sequence[Hit]) -> Hit | None:
    """A hit that accounts for the first. Within one category it must name that very rule."""
    for hit in ordered[1:]:
        first, names = ordered[0].rule, hit.rule.explains
        if hit not in explained and (
            first.id in names if hit.rule.category == first.category else first.named_by(names)
        ):
            return hit
    return None


def _tier(hit: Hit, log: Log) -> int:
    tier = _TIERS[hit.rule.role]
    raised = _RAISED.match(hit.line.text)
    if tier == _SURVIVED and raised:
        tier = _CAUSE
    if tier >= _SURVIVED:
        return tier
    # An exception's message can say anything, so only what is printed before it counts.
    manner = hit.line.shown.removesuffix(hit.line.body) if raised else hit.line.shown
    if has_mark(manner, "tolerated") or _ignored(hit, log):
        return _SURVIVED
    if _went_on(hit, log):
        return _OUTLIVED if tier == _CAUSE and raised else _SURVIVED
    return _OUTLIVED if _probed(hit, log) else tier


def _probed(hit: Hit, log: Log) -> bool:
    """A failed look-up whose handler raises an error of its own, which says what it means."""
    return has_mark(hit.line.text, "probes") and any(
        line.text.startswith("During handling") for line in log.after(hit.index, 1)
    )


def _demote_optional_imports(tiers: dict[Hit, int], log: Log) -> None:
    """An application that started without some plug-in failed of what came later."""
    starts = sorted(index for index, _ in log.marked("started"))
    for file, start in {log.lines[index].file: index for index in reversed(starts)}.items():
        fatal = [hit for hit, tier in tiers.items() if tier <= _ERROR and hit.line.file == file]
        if any(hit.index > start for hit in fatal):
            for hit in fatal:
                own = hit.line.speaker == log.lines[start].speaker
                if own and hit.index < start and hit.rule.category in _AT_IMPORT:
                    tiers[hit] = _OUTLIVED


def _ignored(hit: Hit, log: Log) -> bool:
    """Python reports what a destructor, an exit handler or a log handler raises, and goes on."""
    if not _RAISED.match(hit.line.text):
        return False
    before = log.before(hit.index, 60)
    start = next((n for n, line in enumerate(before) if line.text.startswith("Traceback (")), None)
    heading = before[start + 1 : start + 2] if start is not None else []
    return any(has_mark(line.text, "ignored") for line in heading)


def _went_on(hit: Hit, log: Log) -> bool:
    """Whether the process that wrote this reported more steps."""
    later = [log.lines[index] for index, _ in log.marked("step") if index > hit.index]
    own = {s.text for s in later if (s.file, s.speaker) == (hit.line.file, hit.line.speaker)}
    if len(own) < _WENT_ON_LINES:
        return False
    # Without a prefix, the steps can be another rank's, or come late from a buffered stdout.
    return bool(hit.line.speaker) or hit.rule.category in _OFTEN_CAUGHT


def _wraps_another(hit: Hit, hits: Sequence[Hit], log: Log) -> bool:
    """An exception that was raised while handling a recognised error says nothing new."""
    if hit.rule.role != "exception":
        return False
    before = log.before(hit.index, 120)
    for position, line in enumerate(before):
        if has_mark(line.text, "chained"):
            handled = before[position + 1 : position + 6]
            return any(h.line in handled and h.rule.role in ("symptom", "vague") for h in hits)
    return False


def _promote_first_failure(tiers: dict[Hit, int], failed_first: str | None) -> None:
    """An exception on the rank that failed first outranks what only later befell the others."""
    causes = [hit for hit, tier in tiers.items() if tier == _CAUSE]
    own = (hit for hit, tier in tiers.items() if (tier, hit.line.speaker) == (_ERROR, failed_first))
    first = next(own, None)
    if (
        first
        and first.rule.role == "exception"
        and all(
            cause.line.speaker not in ("", failed_first) and cause.index > first.index
            for cause in causes
        )
    ):
        tiers[first] = _CAUSE


def _in_order(hits: Sequence[Hit], failed_first: str | None) -> list[Hit]:
    """The earliest first. Of two matches in one line, the longer says more."""
    clocks = {hit: clock for hit in hits if (clock := hit.line.clock) is not None}
    # Within one file its own order is right, whatever the clocks of its machines say.
    if len(clocks) < len(hits) or len({hit.line.file for hit in hits}) == 1:
        clocks = {}
    latest = max(clocks.values(), default=0)

    def key(hit: Hit) -> tuple[int, bool, float, int, int]:
        clock = clocks.get(hit, 0)
        return (
            _vagueness(hit.rule) if hit.rule.role == "symptom" else 0,
            bool(failed_first)
            and hit.line.speaker.startswith("rank ")
            and hit.line.speaker != failed_first,
            clock + (2 * _HALF_A_DAY if latest - clock > _HALF_A_DAY else 0),
            hit.index,
            -len(hit.match[0]),
        )

    return sorted(hits, key=key)


def _vagueness(rule: Rule) -> int:
    """Of several symptoms, the one that says most leads, whenever it was printed."""
    return (rule.confidence == "possible") + (rule.category == "unknown") + (not rule.maybe)
