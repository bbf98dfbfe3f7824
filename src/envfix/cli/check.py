"""`envfix check`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from envfix.cli import options, output
from envfix.commands import check as checking
from envfix.commands.check import CheckResult
from envfix.host.select import HostFlags
from envfix.model.finding import Finding


@options.with_host_flags
def check(
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="A wheel, a plan or a dependency file.")
    ] = None,
    env: options.ExistingEnv = None,
    hashes: options.Hashes = False,
    python: options.PythonFlag = None,
    flags: HostFlags = options.HOST_FLAGS,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> int:
    """Judge an environment, a wheel, a plan or a dependency file. None of its code is run."""
    found = checking.check(checking.CheckOptions(file, env, flags, python, hashes))
    if as_json:
        output.emit(found.to_json())
    else:
        _show(found, flags, verbose)
    return found.exit_code


def _show(found: CheckResult, flags: HostFlags, verbose: bool) -> None:
    output.row("Checked", f"{found.kind} {found.path}")
    if (stack := found.stack) and (stack.torch or stack.others):
        named = (str(c) for c in stack.components if c.version and c.name != "torch")
        output.row("Has", ", ".join([stack.title if stack.torch else "no torch", *named]))
    machines = (f"{h.gpu_summary}{f', driver {h.driver}' if h.driver else ''}" for h in found.hosts)
    output.row("For", *dict.fromkeys(machines))
    show_findings(found.findings, verbose)
    counts = {s: sum(f.severity == s for f in found.findings) for s in ("error", "warning")}
    said = [output.counted(n, name) for name, n in counts.items() if n]
    output.row("Result", ", ".join(said) or "no fault found")
    if found.repairable:
        command = output.envfix_command("fix", "--env", found.path, *flags.arguments())
        output.command_row("Next", command)
    elif found.kind == "environment" and not counts["error"]:
        output.command_row("Next", output.envfix_command("verify", "--env", found.path))


def show_findings(findings: Sequence[Finding], verbose: bool) -> None:
    """Errors come with their evidence."""
    for finding in findings:
        output.findings([finding], verbose or (finding.severity == "error" and not finding.quiet))
