"""A Repair: what would change in an environment, and what is left for its user."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from envfix.environment.activation import ActivationSettings
from envfix.environment.inventory import Distribution
from envfix.model.finding import Finding
from envfix.model.plan import Package
from envfix.model.remedy import Link, Preload
from envfix.model.stack import Stack


@dataclass(frozen=True)
class PackageChange:
    name: str
    old: tuple[Distribution, ...]
    new: Package | None
    why: str

    @property
    def action(self) -> str:
        if not self.new:
            return "remove"
        if not self.old:
            return "add"
        if self.new.build:
            return "rebuild"
        return "reinstall" if any(d.version == self.new.version for d in self.old) else "replace"

    def __str__(self) -> str:
        old = " and ".join(d.version for d in self.old)
        new = self.new.version if self.new else ""
        versions = f"{old} with {new}" if self.action == "replace" else new or old
        return f"{self.action} {self.name} {versions}"


@dataclass(frozen=True)
class ManualStep:
    """Something that envfix must not do itself."""

    finding: Finding
    text: str


@dataclass(frozen=True)
class Repair:
    changes: tuple[PackageChange, ...] = ()
    links: tuple[Link, ...] = ()
    settings: ActivationSettings = field(default_factory=ActivationSettings)
    """Those to add to the environment's activation."""
    cures: tuple[Finding, ...] = ()
    steps: tuple[ManualStep, ...] = ()
    stack: Stack | None = None
    """The build that the environment will have."""
    to_rebuild: tuple[str, ...] = ()
    """Extensions for which no build is known that goes with the new torch."""
    preloads: tuple[Preload, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.changes or self.links or self.settings or self.preloads)

    @property
    def packages(self) -> list[Package]:
        return [change.new for change in self.changes if change.new]

    @property
    def download_bytes(self) -> int:
        """As far as the indexes give sizes."""
        return sum(package.size or 0 for package in self.packages)

    def lines(self) -> Iterator[str]:
        yield from map(str, self.changes)
        yield from (f"link {link.path} to {link.target}" for link in self.links)
        yield from (
            f"load the CUDA libraries that `{p.module}` needs when it is imported"
            for p in self.preloads
        )
        yield from (
            f"set {name}={value} on activation" for name, value in self.settings.values.items()
        )
        yield from (
            f"take {entry} out of {name} on activation" for name, entry in self.settings.without
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "changes": [
                {
                    "action": change.action,
                    "name": change.name,
                    "old": [distribution.version for distribution in change.old],
                    "new": change.new.version if change.new else None,
                    "why": change.why,
                }
                for change in self.changes
            ],
            "links": [{"path": str(link.path), "target": link.target} for link in self.links],
            "preloads": {p.module: p.libraries.split() for p in self.preloads},
            "settings": {
                "set": dict(self.settings.values),
                "remove": [{"variable": n, "entry": entry} for n, entry in self.settings.without],
            },
            "download_bytes": self.download_bytes,
            "cures": [finding.to_json() for finding in self.cures],
            "steps": [{"rule": step.finding.rule, "text": step.text} for step in self.steps],
            "rebuild": list(self.to_rebuild),
        }
