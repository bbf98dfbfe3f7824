"""Find the error that an application printed as plain text, without its type or its traceback."""

import re
from collections.abc import Sequence

from envfix.logs.clashes import with_clash
from envfix.logs.matching import Case, Hit, settled
from envfix.logs.rules import has_mark, rules

_MESSAGE = re.compile(r"(?P<message>.{1,160})")
_LAST_TROUBLES = 6
_HARMLESS = ("tolerated", "asides")


def plain_error(trouble: Sequence[int], case: Case) -> Hit | None:
    """A line at or beside a sign of trouble that, read as an exception, says what to install."""
    lines, unknown = case.log.lines, next(rule for rule in rules() if rule.id == "exception")
    near = {index + step for index in trouble[-_LAST_TROUBLES:] for step in (-1, 0, 1)}
    for index in sorted(i for i in {*near, len(lines) - 1} if 0 <= i < len(lines)):
        line = lines[index]
        match = _MESSAGE.match(line.text)
        if not match or any(has_mark(text, *_HARMLESS) for text in (line.shown, line.text)):
            continue
        hit = settled(Hit(unknown, index, line, match), case)
        if not hit:
            continue
        worded, clash = with_clash(hit, case)
        # A line beside the failure may only mention a requirement, without demanding it.
        demands = index in trouble or hit.rule is not unknown or (clash and clash.why)
        if demands and worded.rule.changes_packages:
            return hit
    return None
