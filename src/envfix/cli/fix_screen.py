"""What `envfix fix` prints and asks. `envfix run --fix` shows the same."""

import sys

from envfix.cli import output
from envfix.cli.smoke_screen import setting_command
from envfix.commands.fix import FixResult
from envfix.commands.fix_undo import UndoResult


def show_plan(planned: FixResult) -> None:
    layout, before, repair = planned.layout, planned.before, planned.repair
    output.row("Checked", f"environment {layout.name}")
    for finding in repair.cures:
        output.row(finding.severity, finding.summary)
    output.row("Repair", *repair.lines())
    if compiled := [package.name for package in repair.packages if package.build]:
        output.row("Compile", f"{', '.join(compiled)}. That can take minutes to hours")
    if wheels := [package for package in repair.packages if not package.build]:
        parts = [output.size(repair.download_bytes)] if repair.download_bytes else []
        if unsized := sum(not package.size for package in wheels):
            parts.append(f"{output.counted(unsized, 'wheel')} whose size the index does not give")
        output.row("Download", ", and ".join(parts))
    if repair.to_rebuild:
        names = ", ".join(repair.to_rebuild)
        output.row(
            "warning", f"{names} will have to be built or installed again, for the new torch"
        )
    for step in repair.steps:
        output.row(step.finding.severity, step.finding.summary)
        output.command_row("By hand", step.text)
    if not repair:
        output.findings(f for f in before.findings if f.rule == "no-gpu")
        by_hand = "envfix cannot repair this itself; follow the steps above"
        output.row("Result", by_hand if repair.steps else "nothing to repair")


def ask(planned: FixResult, as_json: bool = False) -> bool:
    """Without a terminal, the answer is no."""
    if not sys.stdin or not sys.stdin.isatty():
        return False
    for line in planned.repair.lines() if as_json else ():
        output.progress(line)
    print("Apply this repair? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def show(result: FixResult | UndoResult) -> None:
    if isinstance(result, FixResult):
        _show_repair(result)
    elif result.undone is None:
        deleted = " deleted" if result.status == "dropped" else ""
        output.row("Backup", f"{output.size(result.backup_bytes or 0)}{deleted}")
    else:
        output.row("Undone" if result.status == "undone" else "To undo", *result.undone)


def _show_repair(result: FixResult) -> None:
    layout, planned, outcome, keep = result.layout, result.repair, result.applied, result.keep
    if not outcome:
        return
    output.row("Also", *(line for line in outcome.repair.lines() if line not in planned.lines()))
    if proof := result.proof:
        how = "works, but only running the program can show that the failure is gone"
        output.row("Proof", f"`{proof.statement}` {'works now' if proof.reproduces else how}")
    if outcome.report:
        output.say("\n".join(outcome.report.lines()))
        if outcome.report.workaround:
            output.command_row("Next", setting_command(outcome.report.workaround, layout.name))
    told = {step.finding.key for step in planned.steps}
    left = [f for f in outcome.after.findings if f.severity != "note" and f.key not in told]
    output.findings(left)
    errors = result.errors_left
    state = f"{output.counted(len(errors), 'error')} left" if errors else "check finds no error"
    output.row("Repaired", state + ("" if outcome.report else "; the smoke test was not run"))
    if any(finding.remedies for finding in left):
        output.row("note", "run the same command again to repair the faults above")
    if planned.settings:
        output.row(
            "note",
            "the new settings apply once you activate the environment again in sh, bash or zsh",
        )
    again = ("fix", "--env", layout.name)
    output.command_row("Undo", output.envfix_command(*again, "--undo"))
    drop = output.envfix_command(*again, "--drop-backup")
    output.command_row("Backup", f"{output.size(outcome.backup_bytes)}; `{drop}` deletes it")
    if result.requirements:
        pins = " and ".join(f"`{requirement}`" for requirement in result.requirements)
        output.row("Keep it", f"add {pins} to the project's requirements")
    elif keep:
        output.command_row("Keep it", keep)
