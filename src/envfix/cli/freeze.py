"""`envfix freeze`."""

from pathlib import Path
from typing import Annotated

import typer

from envfix.cli import options, output, plan_screen
from envfix.commands import freeze as command
from envfix.commands.freeze import FreezeResult
from envfix.host.select import HostFlags
from envfix.model.plan import PlanChange
from envfix.recipes.options import RecipeOptions


@options.with_host_flags
def freeze(
    env: options.ExistingEnv = None,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Where the files go.")
    ] = options.DEFAULT_FOLDER,
    recipe: options.RecipeFormat = "venv",
    hashes: options.Hashes = False,
    flags: HostFlags = options.HOST_FLAGS,
    pypi_only: options.PypiOnly = False,
    index_url: options.IndexUrl = None,
    torch_index: options.TorchIndex = None,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
    base_image: options.BaseImage = None,
    name: options.RecipeName = None,
    wheelhouse: options.Wheelhouse = False,
) -> int:
    """Write the plan of what an environment holds. None of its code is run.

    With host flags, the plan is for that machine: only what its GPU or driver forces moves.
    """
    kind = RecipeOptions(recipe, base_image, name, wheelhouse)
    asked = command.FreezeOptions(env, out, flags, kind, hashes, pypi_only, index_url, torch_index)
    result = command.freeze(asked, output.progress)
    if as_json:
        output.emit(result.to_json())
        return result.exit_code
    _show(result, out, verbose)
    if not result.fits:
        output.row("Result", "the plan is written, but the errors above remain on that machine")
    elif recipe == "venv":
        output.command_row("Rebuild", output.envfix_command("install", out, "--env", ".venv-new"))
    else:
        plan_screen.show_next_for(kind, out)
    return result.exit_code


def _show(result: FreezeResult, out: Path, verbose: bool) -> None:
    plan = result.plan
    output.row("Frozen", f"{result.env}")
    output.row("Host", *plan_screen.host_lines(plan))
    torch = plan.stack.title if plan.stack.torch else "no torch"
    output.row("Has", f"{torch}, for Python {plan.python}")
    by_reason: dict[str, list[PlanChange]] = {}
    for change in plan.changes:
        by_reason.setdefault(change.reason, []).append(change)
    lines = []
    for reason, changes in by_reason.items():
        lines += [output.change_line(c.package, c.old, c.new) for c in changes]
        lines.append(f"  because {reason}")
    output.row("Changes", *lines)
    settings = plan.settings
    output.row(
        "Settings",
        *(f"set {name}={value}" for name, value in settings.values.items()),
        *(f"take {entry} out of {name}" for name, entry in settings.without),
        *(f"link {link} to {target}" for link, target in settings.links.items()),
    )
    output.findings(plan.findings, verbose)
    output.row("Locked", f"{output.counted(len(plan.packages), 'package')} in {out}")
