"""Has a venv changed since a plan was installed into it?"""

import contextlib
from dataclasses import replace
from pathlib import Path

from envfix.environment.inventory import Inventory
from envfix.errors import InputError
from envfix.freezing.pins import FrozenPin, installed_pins, is_same, planned_packages, seeds_of
from envfix.model.finding import Finding
from envfix.model.plan import Package
from envfix.project.entries import listing
from envfix.recipes.folder import read_plan
from envfix.system.invocation import envfix_command

_USUAL_FOLDER = "gpu-env"


def drift_findings(inventory: Inventory) -> list[Finding]:
    prefix = inventory.layout.prefix
    if not (planned := planned_packages(prefix)):
        return []
    installed, changes = installed_pins(inventory), []
    for name, package in planned.items():
        # The record's folders are relative to a plan that may be anywhere.
        before, now = FrozenPin.of(package, prefix), installed.get(name)
        if now and now.folder and package.path:
            before = replace(before, folder=now.folder)
        if not now:
            changes.append(f"{name} was removed")
        elif not is_same(before, now):
            changes.append(f"{name} went from {before.described(now)} to {now.described(before)}")
    if (prefix / ".envfix" / "owned").exists():  # any other venv had packages before the plan
        added = installed.keys() - planned.keys() - seeds_of(inventory)
        changes += [f"{name} was added" for name in sorted(added)]
    if not changes:
        return []
    summary = f"this venv has drifted from the plan that built it: {listing(changes, 3)}"
    command = envfix_command("diff", _plan_folder(prefix, planned), prefix)
    fix = f"`{command}` lists every change, and the commands that undo them"
    return [Finding("drifted", "none", "note", summary, fix, evidence=tuple(changes))]


def _plan_folder(prefix: Path, planned: dict[str, Package]) -> Path:
    for folder in (Path(_USUAL_FOLDER), prefix.with_name(_USUAL_FOLDER)):
        with contextlib.suppress(InputError):
            if {package.name: package for package in read_plan(folder).packages} == planned:
                return folder
    return Path("PLAN_FOLDER")
