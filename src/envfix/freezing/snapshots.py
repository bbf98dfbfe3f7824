"""A Snapshot: what one side of a comparison holds, whatever it was read from."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from envfix.catalog.builds import builds, with_pins
from envfix.environment.audit import audit
from envfix.environment.inventory import Inventory
from envfix.environment.layout import read_layout
from envfix.environment.locate import is_environment, own_python
from envfix.errors import InputError
from envfix.freezing.freeze_file import read_freeze_file
from envfix.freezing.manual_changes import ManualChanges
from envfix.freezing.pins import FrozenPin, installed_pins, seeds_of
from envfix.judge import judge
from envfix.model.finding import Finding
from envfix.model.host import Host
from envfix.model.plan import PLAN_FORMAT, Plan
from envfix.model.settings import VenvSettings
from envfix.model.stack import Stack
from envfix.model.versions import parse_version
from envfix.project import markers
from envfix.recipes.folder import PLAN_FILE
from envfix.system.text import load_record, read_text

_HIDDEN_BY_PIP = frozenset({"pip", "setuptools", "wheel", "distribute"})
_TAKES = "`diff` takes a venv, a conda prefix, an interpreter, a plan or the output of `pip freeze`"


@dataclass(frozen=True)
class Snapshot:
    kind: Literal["environment", "plan", "freeze"]
    path: Path
    pins: Mapping[str, FrozenPin]
    python: str | None = None
    settings: VenvSettings | None = None
    """None, like `python`, for a freeze file, which does not say."""
    plan: Plan | None = None
    inventory: Inventory | None = None
    unlisted: frozenset[str] = frozenset()
    """The packages that it may hold without naming them."""
    seeds: frozenset[str] = frozenset({"pip"})
    """The packages that it holds only because every new venv does."""

    def judged(self, hosts: Sequence[Host]) -> tuple[Stack, list[Finding]]:
        """An environment is judged by its files, and anything else by the catalog."""
        if self.inventory:
            found = audit(self.path, hosts, own_variables())
            stack, findings = found.stack, list(found.findings)
        else:
            stack = self.plan.stack if self.plan else _stack_of(self.pins, hosts[0])
            findings = [finding for host in hosts for finding in judge(stack, host)]
        return stack, [f for f in findings if f.severity != "note" and f.rule != "no-torch"]


def own_variables() -> dict[str, str]:
    """What this shell puts on `PYTHONPATH` is no part of an environment."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def read_snapshot(path: Path, here: Host, hashes: bool) -> Snapshot:
    if not path.exists():
        raise InputError(f"`{path}` does not exist", _TAKES)
    if is_environment(path):
        inventory = Inventory(read_layout(path, own_variables()))
        layout, manual = inventory.layout, ManualChanges(inventory)
        pins = manual.with_edits(installed_pins(inventory), small=False, every=hashes)
        settings, seeds = manual.settings(), frozenset(seeds_of(inventory))
        return Snapshot(
            "environment", path, pins, layout.python, settings, inventory=inventory, seeds=seeds
        )
    file = path / PLAN_FILE if path.is_dir() else path
    if not file.exists():
        raise InputError(f"the folder `{path}` holds neither an environment nor a plan", _TAKES)
    if file.suffix.lower() != ".json":
        where = markers.environment(here.os, here.arch, own_python().version)
        return Snapshot("freeze", path, read_freeze_file(file, where), unlisted=_HIDDEN_BY_PIP)
    plan = load_record(read_text(file), file, "plan", PLAN_FORMAT, Plan.from_json)
    if not plan.packages:
        raise InputError(f"the plan `{path}` has no lock", "resolve without `--no-lock`")
    pins = {package.name: FrozenPin.of(package, file.parent) for package in plan.packages}
    return Snapshot("plan", path, pins, plan.python, plan.settings, plan)


def named_like(snapshot: Snapshot, other: Snapshot) -> Snapshot:
    """`uv pip freeze` gives an editable package no name, so take it from the other side."""
    names = {str(pin.folder): pin.name for pin in other.pins.values() if pin.folder}
    pins = (replace(pin, name=names.get(pin.name, pin.name)) for pin in snapshot.pins.values())
    return replace(snapshot, pins={pin.name: pin for pin in pins})


def _stack_of(pins: Mapping[str, FrozenPin], host: Host) -> Stack:
    parsed = {name: parse_version(pin.version or "") for name, pin in pins.items()}
    versions = {name: str(version) for name, version in parsed.items() if version}
    rows = [b for b in builds(host.os, host.arch) if b.wheel_version == versions.get("torch")]
    torch = min(rows, key=lambda build: build.source != "pypi", default=None)
    return with_pins(Stack(os=host.os, arch=host.arch, torch=torch, pins={}), versions)
