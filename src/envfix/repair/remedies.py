"""Sort findings into those that envfix can cure and steps for the user."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from envfix.catalog.builds import builds
from envfix.environment.activation import ActivationSettings, read_settings, script_of
from envfix.environment.audit import Audit
from envfix.environment.inventory import Distribution, Inventory
from envfix.errors import InputError
from envfix.model.finding import Finding
from envfix.model.remedy import (
    Link,
    Match,
    OtherTorch,
    Preload,
    Remedy,
    Remove,
    Require,
    Restore,
    SetVariable,
    Unshadow,
)
from envfix.model.versions import within
from envfix.repair.permissions import is_replaceable, obstacle, writable_sites
from envfix.repair.same_torch import can_match
from envfix.repair.wheels import Wheels
from envfix.system.invocation import envfix_command
from envfix.system.secrets import SECRET_NAME

if TYPE_CHECKING:
    from envfix.logs import Diagnosis


def of_values(assignments: Sequence[str], audit: Audit) -> Iterator[Finding]:
    """Read `--set`."""
    values = read_settings(audit.inventory.layout).values
    for assignment in assignments:
        match = re.fullmatch(r"([A-Z_][A-Z0-9_]*)=([^\x00-\x1f]*)", assignment)
        if not match:
            raise InputError("`--set` takes NAME=VALUE, as in `--set NCCL_P2P_DISABLE=1`")
        if SECRET_NAME.search(match[1]):
            raise InputError(
                f"`{match[1]}` looks like a secret, so envfix will not write it into a script"
            )
        if values.get(match[1]) != match[2]:
            finding = Finding("asked-for", "none", "note", f"`--set` asks for `{match[1]}`")
            yield finding.about(match[1], remedies=(SetVariable(match[1], match[2]),))


def of_diagnosis(diagnosis: "Diagnosis", audit: Audit) -> Iterator[Finding]:
    """A guess changes nothing, and neither does a cure that is in place already."""
    cause, versions = diagnosis.cause, audit.inventory.versions
    values = read_settings(audit.inventory.layout).values
    own, other = audit.stack.torch, diagnosis.stack.torch if diagnosis.stack else None

    def needed(remedy: Remedy) -> bool:
        if isinstance(remedy, SetVariable):
            return values.get(remedy.variable) != remedy.value
        if isinstance(remedy, Require):
            return not (remedy.name in versions and within(versions[remedy.name], remedy.specifier))
        return not isinstance(remedy, OtherTorch) or bool(own and other and own.name != other.name)

    sure = diagnosis.confidence != "possible"
    remedies = tuple(filter(needed, cause.remedies)) if sure else ()
    # The files say more exactly than a log what is wrong with them.
    if any(
        f.remedies and f.category == cause.category and f.severity == "error"
        for f in audit.findings
    ):
        return
    cured = sure and not remedies and (diagnosis.environment or diagnosis.requirements)
    if cause.severity != "note" and not cured:
        yield replace(cause, remedies=remedies)


def by_hand(
    finding: Finding, wheels: Wheels, environ: Mapping[str, str], flags: Sequence[str]
) -> str | None:
    """What the user must do, or None if envfix can cure it. `flags` describe the hosts."""
    steps = [_by_hand(remedy, finding, wheels, environ, flags) for remedy in finding.remedies]
    if finding.remedies and all(step is None for step in steps):
        return None
    unknown = "envfix knows no repair for this" if finding.severity == "error" else ""
    return "; ".join(dict.fromkeys(filter(None, steps))) or finding.fix or unknown


def _by_hand(
    remedy: Remedy,
    finding: Finding,
    wheels: Wheels,
    environ: Mapping[str, str],
    flags: Sequence[str],
) -> str | None:
    inventory = wheels.inventory
    if isinstance(remedy, Unshadow | SetVariable):
        (command,) = settings_of([remedy]).commands(environ)
        where = "put it in your shell's profile, or the container's environment"
        return None if script_of(inventory.layout) else f"run `{command}` first; {where}"
    if isinstance(remedy, Link):
        inside = any(map(remedy.path.is_relative_to, writable_sites(inventory)))
        command = shlex.join(["ln", "-s", remedy.target, str(remedy.path)])
        return None if inside else f"run `{command}`"
    if isinstance(remedy, Preload):
        where = "add the `lib` folders of NVIDIA's wheels to `LD_LIBRARY_PATH`"
        return None if writable_sites(inventory) else where
    if isinstance(remedy, Remove):
        if is_replaceable(inventory, to_remove(inventory, remedy)):
            return None
        return obstacle(inventory, remedy.name, False) or finding.fix
    if isinstance(remedy, Restore):
        return obstacle(inventory, remedy.name, reinstall=True)
    name = "torch" if isinstance(remedy, OtherTorch) else remedy.name
    if step := obstacle(inventory, name, reinstall=False):
        pip = shlex.join([str(inventory.layout.interpreter), "-m", "pip", "install"])
        if isinstance(remedy, Require):
            return f"{step}, then `{pip} {shlex.quote(name + remedy.specifier)}`"
        wanted = [f"torch{remedy.specifier}"] if isinstance(remedy, OtherTorch) else [name]
        if name != "torch" and (torch := wheels.stack.torch):
            # conda's own builds of torch can be for a CUDA version that no wheel has.
            known = any(build.name == torch.name for build in builds(torch.os, torch.arch))
            wanted.insert(0, f"torch=={torch.name if known else torch.version}")
        python = ("--python", inventory.layout.python)
        choose = envfix_command("resolve", "--no-lock", *wanted, *python, *flags)
        return f"{step}; then run `{choose}`, and install the {name} that it shows with `{pip}`"
    needs_torch = isinstance(remedy, OtherTorch) and not wheels.stack.torch
    if needs_torch or (isinstance(remedy, Match) and not can_match(wheels, name)):
        return finding.fix
    return None


def to_remove(inventory: Inventory, remedy: Remove) -> Distribution:
    return next(
        d for d in inventory.visible if (d.name, d.version) == (remedy.name, remedy.version)
    )


def settings_of(remedies: Sequence[Remedy]) -> ActivationSettings:
    return ActivationSettings(
        {r.variable: r.value for r in remedies if isinstance(r, SetVariable)},
        tuple(dict.fromkeys((r.variable, r.entry) for r in remedies if isinstance(r, Unshadow))),
    )
