"""The answer: a cause, how sure it is, what else was seen, and what would cure it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from envfix.logs.facts import Facts
from envfix.logs.failure_setting import FailureSetting
from envfix.logs.rules import Confidence
from envfix.model.finding import Finding
from envfix.model.stack import Stack
from envfix.skew.clash import Clash

ALTERNATIVE = "alternative"
"""The rule of another reading of the cause's message. Its fix tells the two apart."""


@dataclass(frozen=True)
class Diagnosis:
    cause: Finding
    confidence: Confidence
    others: tuple[Finding, ...]
    """Other possible causes, then consequences, then noise."""
    facts: Facts
    command: str = ""
    """The one command to run next."""
    stack: Stack | None = None
    """The build to take instead, when the build is at fault and the GPU is known."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Environment variables that cure it."""
    requirements: tuple[str, ...] = ()
    """Requirements that cure it."""
    names: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The user and host names in the log, for a public report to leave out."""
    clash: Clash | None = None
    """The two packages that disagree, for `envfix fix` to settle."""
    setting: FailureSetting | None = None
    repairable: bool = False
    """`envfix fix` has something to try."""

    def to_json(self) -> dict[str, Any]:
        return {
            "cause": {**self.cause.to_json(), "confidence": self.confidence},
            "others": [finding.to_json() for finding in self.others],
            "facts": self.facts.to_json(),
            "setting": self.setting.to_json() if self.setting else None,
            "clash": self.clash.to_json() if self.clash else None,
            "command": self.command,
            "cure": {
                "torch": self.stack.to_json() if self.stack else None,
                "environment": dict(self.environment),
                "requirements": list(self.requirements),
            },
        }
