"""`envfix diff`."""

from pathlib import Path
from typing import Annotated

import typer

from envfix.cli import options, output
from envfix.commands import diff as command
from envfix.commands.diff import DiffResult
from envfix.host.select import HostFlags

_LABELS = {"gpu-package": "GPU stack", "host": "Host", "setting": "Settings", "package": "Packages"}
_KINDS = {"environment": "environment", "plan": "plan", "freeze": "freeze file"}


@options.with_host_flags
def diff(
    old: Annotated[
        Path,
        typer.Argument(metavar="A", help="An environment, a plan, or the output of pip freeze."),
    ],
    new: Annotated[Path, typer.Argument(metavar="B", help="The one to compare with it.")],
    hashes: options.Hashes = False,
    flags: HostFlags = options.HOST_FLAGS,
    torch_index: options.TorchIndex = None,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> int:
    """Show what changed from A to B, with what matters first. Exit 1 if they differ."""
    result = command.diff(command.DiffOptions(old, new, flags, hashes, torch_index))
    if as_json:
        output.emit(result.to_json())
    else:
        _show(result, verbose)
    return result.exit_code


def _show(result: DiffResult, verbose: bool) -> None:
    for label, side in (("From", result.old), ("To", result.new)):
        output.row(label, f"{_KINDS[side.kind]} {side.path}")
    shown, last = set(), ""
    for change in result.changes:
        label = "Suspect" if change.faults else "Cure" if change.cured else _LABELS[change.kind]
        line = output.change_line(change.name, change.old, change.new)
        output.row("" if label == last else label, line)
        faults = [finding for finding in change.faults if finding not in shown]
        for finding in faults:
            output.row("", f"  {finding.severity}: {finding.summary}")
            output.row("", *(f"    {line}" for line in finding.evidence if verbose))
        output.row("", *(f"  no longer: {finding.summary}" for finding in change.cured))
        shown.update(faults)
        last = label
    output.findings((finding for finding in result.findings if finding not in shown), verbose)
    output.row("Result", output.counted(len(result.changes), "difference"))
    for number, line in enumerate(result.back):
        output.command_row("" if number else "Go back", line)
