"""The commands that turn the second side of a comparison into the first."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from envfix.catalog.packages import torch_family
from envfix.freezing.compare import Difference
from envfix.freezing.pins import FrozenPin, channel_of
from envfix.freezing.snapshots import Snapshot
from envfix.judge.neighbours import same_files
from envfix.recipes.folder import PLAN_FILE
from envfix.system.invocation import envfix_command
from envfix.system.secrets import redact

_FROZEN = Path("frozen-env")


def revert_commands(
    old: Snapshot, new: Snapshot, changes: Sequence[Difference], torch_index: str
) -> list[str]:
    """Where the second side is no environment, or has another Python, they make a new one."""
    names = [change.name for change in changes if change.is_package]
    settings = [change for change in changes if change.kind == "setting"]
    other_python = bool(old.python and new.python and old.python != new.python)
    if not (names or settings or other_python):
        return []
    layout = new.inventory.layout if new.inventory else None
    if not layout or other_python:
        fresh = ["--env", f".venv-{old.python}"] if layout else []
        if old.kind == "freeze":
            return [shlex.join(["pip", "install", "--no-deps", "-r", str(old.path)])]
        return _from_plan(old, fresh) or list(_installs(old.pins.values(), ["pip"], torch_index))
    commands = []
    if any(change.new for change in settings):
        commands.append(envfix_command("fix", "--undo", "--env", new.path))
    wanted = [old.pins[name] for name in names if name in old.pins]
    needs_plan = any(change.old for change in settings) or any(pin.build for pin in wanted)
    by_plan = layout.kind == "venv" and (old.plan or needs_plan)
    install = _from_plan(old, ["--env", new.path]) if by_plan else []
    # An install keeps a package that has the plan's version, wherever that came from.
    gone = [
        name
        for name in names
        if name in new.pins and not new.pins[name].manager
        if name not in old.pins
        or (install and old.pins[name].version in (None, new.pins[name].version))
    ]
    python = str(layout.interpreter)
    pip = [python, "-m", "pip"] if "pip" in new.pins else ["uv", "pip", "--python", python]
    if gone:
        commands.append(_command(pip, "uninstall", *["-y"] * (pip[0] != "uv"), *gone))
    # Removing one of NVIDIA's wheels takes along the files that it shares with its twin.
    twins = {twin for name in gone for twin in same_files(name, old.pins)} - set(names)
    wanted += [old.pins[name] for name in sorted(twins)]
    return [*commands, *(install or _installs(wanted, pip, torch_index))]


def _from_plan(old: Snapshot, where: Sequence[object]) -> list[str]:
    if old.inventory:
        freeze = envfix_command("freeze", "--env", old.path, "--out", _FROZEN)
        return [freeze, envfix_command("install", _FROZEN, *where)]
    installable = old.plan and (old.path.is_dir() or old.path.name == PLAN_FILE)
    return [envfix_command("install", old.path, *where)] if installable else []


def _command(pip: Sequence[str], verb: str, *arguments: str) -> str:
    """uv takes `--python` only after the verb."""
    split = 2 if pip[0] == "uv" else len(pip)
    return shlex.join(map(redact, [*pip[:split], verb, *pip[split:], *arguments]))


def _installs(pins: Iterable[FrozenPin], pip: Sequence[str], torch_index: str) -> Iterator[str]:
    by_channel: dict[str | None, list[str]] = {}
    for pin in pins:
        from_index = pin.name in torch_family() and not (pin.url or pin.folder)
        channel = channel_of(pin.version or "") if from_index else None
        by_channel.setdefault(channel, []).extend(_arguments(pin))
    for channel, arguments in by_channel.items():
        index = ["--index-url", f"{torch_index}/{channel}"] if channel else []
        yield _command(pip, "install", "--no-deps", "--force-reinstall", *index, *arguments)


def _arguments(pin: FrozenPin) -> list[str]:
    if not pin.is_direct:
        return [f"{pin.name}=={pin.version}"]
    return [*["-e"] * pin.editable, str(pin.folder)] if pin.folder else [str(pin.url)]
