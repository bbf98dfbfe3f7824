"""`envfix setup`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from envfix.cli import install_screen, options, output, plan_screen
from envfix.commands import setup as command
from envfix.host.select import HostFlags
from envfix.recipes.options import RecipeOptions


@options.with_host_flags
def setup(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="The project's folder.")] = Path(),
    entries: Annotated[
        list[str] | None,
        typer.Option(
            "--entry",
            metavar="FILE_OR_MODULE",
            help="A program that must import, in place of those that envfix finds. Repeatable.",
        ),
    ] = None,
    requirements: Annotated[
        list[str] | None,
        typer.Option(
            "--with",
            metavar="REQ",
            help="Add a requirement, or override the project's. Repeatable.",
        ),
    ] = None,
    files: Annotated[
        list[Path] | None,
        typer.Option(
            "-r",
            "--requirement",
            metavar="FILE",
            help="The dependency file to use, in place of envfix's choice. Repeatable.",
        ),
    ] = None,
    as_of: options.AsOf = None,
    env: options.InstallEnv = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where the plan goes. Default: PATH/gpu-env.")
    ] = None,
    python: options.PythonFlag = None,
    recipe: Annotated[
        Literal["venv", "docker", "runpod"],
        typer.Option("--format", help="Also write the recipe of an image that holds the project."),
    ] = "venv",
    upgrade: Annotated[
        bool, typer.Option("--upgrade", help="Choose again, without keeping the existing lock.")
    ] = False,
    no_verify: Annotated[
        bool, typer.Option("--no-verify", help="Skip the smoke test. The imports always run.")
    ] = False,
    require_gpu: options.RequireGpu = False,
    flags: HostFlags = options.HOST_FLAGS,
    pypi_only: options.PypiOnly = False,
    index_url: options.IndexUrl = None,
    torch_index: options.TorchIndex = None,
    base_image: options.BaseImage = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The image's name.")
    ] = None,
    build_env: options.BuildEnv = None,
    wheels_from: options.WheelsFrom = None,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> int:
    """Build a venv in which a cloned project runs, and a plan that rebuilds it.

    This runs the project's build and its import statements, but none of its scripts.
    """
    asked = command.SetupOptions(
        path=path,
        entries=entries or (),
        requirements=requirements or (),
        files=files or (),
        as_of=as_of,
        env=env,
        out=out,
        python=python,
        recipe=RecipeOptions(recipe, base_image, name),
        upgrade=upgrade,
        no_verify=no_verify,
        require_gpu=require_gpu,
        flags=flags,
        pypi_only=pypi_only,
        index_url=index_url,
        torch_index=torch_index,
        build_env=build_env or (),
        wheels_from=wheels_from or (),
    )
    result = command.setup(asked, output.progress)
    if as_json:
        output.emit(result.to_json())
    else:
        _show(result, asked.recipe, verbose)
    return result.exit_code


def _show(result: command.SetupResult, recipe: RecipeOptions, verbose: bool) -> None:
    output.row("Read", ", ".join(result.sources) or "no dependency file, only the imports")
    output.row("Date", f"{result.plan.as_of}, {result.date_reason}")
    plan_screen.show(result.plan, result.out, verbose)
    told = {finding.key for finding in result.plan.findings}
    output.findings((f for f in result.install.findings if f.key not in told), verbose)
    output.row(
        "Imports",
        *(
            f"{check.status}  {check.name}" + f": {check.detail}" * (check.status == "skip")
            for check in result.imports
        ),
    )
    install_screen.show(result.install)
    if recipe.kind != "venv":
        plan_screen.show_next_for(recipe, result.out)
