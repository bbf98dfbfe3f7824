"""Everything reaches the terminal through here, without secrets or control codes."""

import json
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TextIO

from envfix.errors import EnvfixError
from envfix.smoke.parts.text import counted as counted
from envfix.system.invocation import envfix_command as envfix_command
from envfix.system.secrets import as_printed, redact

if TYPE_CHECKING:  # `envfix --help` has no need to load the model
    from envfix.model.finding import Finding
    from envfix.model.host import Host

_LABEL_WIDTH = 10
_WIDEST = 120
_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def say(text: str = "", stream: TextIO | None = None) -> None:
    print(_CONTROL.sub("", redact(text)), file=stream or sys.stdout, flush=True)


def progress(text: str) -> None:
    say(text, sys.stderr)


def emit(data: Mapping[str, Any]) -> None:
    """The one object of `--json`."""
    print(json.dumps(as_printed(data), indent=2))


def row(label: str, *lines: str, stream: TextIO | None = None) -> None:
    """Lines beside a label. They are wrapped only on a terminal."""
    stream = stream or sys.stdout
    width = min(shutil.get_terminal_size().columns, _WIDEST) - _LABEL_WIDTH
    for line in lines:
        parts = [line]
        if stream.isatty() and width > _LABEL_WIDTH:
            parts = textwrap.wrap(
                redact(line), width, break_long_words=False, break_on_hyphens=False
            )
        for part in parts:
            say(f"{label:<{_LABEL_WIDTH}}{part}", stream)
            label = ""


def command_row(label: str, command: str) -> None:
    """Never wrapped, so that it can be copied."""
    say(f"{label:<{_LABEL_WIDTH}}{command}")


def findings(
    found: Iterable["Finding"], verbose: bool = False, stream: TextIO | None = None
) -> None:
    for finding in found:
        if finding.quiet and not verbose:
            continue
        text = f"{finding.summary}. Fix: {finding.fix}" if finding.fix else finding.summary
        if finding.severity == "note" and finding.fix:
            text = f"{finding.summary} ({finding.fix})"
        row(finding.severity, text, *(finding.evidence if verbose else ()), stream=stream)


def size(count: int) -> str:
    """A number of bytes."""
    return f"{count / 1e9:.1f} GB" if count >= 10**9 else f"{count / 1e6:.1f} MB"


def change_line(name: str, old: str | None, new: str | None) -> str:
    if old and new:
        return f"{name} {old} -> {new}" if old != new else f"{name} {new}"
    return f"{name} {new} is added" if new else f"{name} {old} is removed"


def system_line(host: "Host") -> str:
    libc = "musl" if host.musl else host.glibc and f"glibc {host.glibc}"
    return ", ".join(filter(None, (f"{host.os} {host.arch}", libc)))


def failure(error: EnvfixError, as_json: bool) -> None:
    if as_json:
        emit({"error": {"message": error.message, "hint": error.hint}, **error.details})
        return
    progress(f"error: {error.message}")
    if error.hint:
        progress("".join(f"\nhint: {line}" for line in error.hint.strip().splitlines()))
