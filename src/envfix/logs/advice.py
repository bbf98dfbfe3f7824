"""Fit a rule's advice to the setting of the failure."""

from typing import Any

from envfix.logs.matching import Case, Hit, conditions_hold
from envfix.logs.rules import advice_entries

_NO_CURE: dict[str, Any] = {"env": {}, "requirements": (), "build": None, "advisory": ""}


def advised(hit: Hit, case: Case) -> tuple[Hit, list[str]]:
    """The hit with its rule reworded, and the sentences that follow its fix."""
    changes: dict[str, Any] = {}
    added = []
    for entry in advice_entries():
        if hit.rule.named_by(entry["for"]) and conditions_hold(entry["when"], hit, case):
            added += [entry["add"]] if "add" in entry else []
            own = {key: entry[key] for key in entry.keys() - {"for", "when", "add"}}
            if "fix" in own and "fix" in changes:
                continue
            own = {**_NO_CURE, "packages": False, **own} if "fix" in own else own
            changes = ({"maybe": ()} if "summary" in own else {}) | own | changes
    return hit.reworded(**changes), added
