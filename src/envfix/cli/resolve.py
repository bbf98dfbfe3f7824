"""`envfix resolve`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from envfix.cli import options, output, plan_screen
from envfix.cli.options import DEFAULT_FOLDER
from envfix.commands import resolve as command
from envfix.commands.resolve import ResolveOptions, ResolveResult
from envfix.host.select import HostFlags
from envfix.model.finding import Finding
from envfix.recipes.options import RecipeOptions


@options.with_host_flags
def resolve(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="REQ", help="Requirements. torch is added, unless you pass --no-torch."
        ),
    ] = None,
    files: Annotated[
        list[Path] | None,
        typer.Option("-r", "--requirement", metavar="FILE", help="A dependency file. Repeatable."),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the files go.")] = DEFAULT_FOLDER,
    recipe: options.RecipeFormat = "venv",
    no_lock: Annotated[
        bool, typer.Option("--no-lock", help="Only choose: offline, and nothing is written.")
    ] = False,
    upgrade: Annotated[
        bool, typer.Option("--upgrade", help="Do not keep the versions of an existing lock.")
    ] = False,
    no_torch: Annotated[
        bool, typer.Option("--no-torch", help="Lock no torch unless a requirement brings it.")
    ] = False,
    install: Annotated[
        bool, typer.Option("--install", help="Go on to install and smoke-test.")
    ] = False,
    env: options.InstallEnv = None,
    require_gpu: options.RequireGpu = False,
    no_verify: options.NoVerify = False,
    python: options.PythonFlag = None,
    as_of: options.AsOf = None,
    flags: HostFlags = options.HOST_FLAGS,
    pypi_only: options.PypiOnly = False,
    index_url: options.IndexUrl = None,
    torch_index: options.TorchIndex = None,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
    base_image: options.BaseImage = None,
    name: options.RecipeName = None,
    wheelhouse: options.Wheelhouse = False,
    toolkit: Annotated[
        bool, typer.Option("--toolkit", help="Build every source package with torch and nvcc.")
    ] = False,
    build_env: options.BuildEnv = None,
    wheels_from: options.WheelsFrom = None,
) -> int:
    """Choose the torch build that fits, lock everything with it, and write the recipe."""
    asked = ResolveOptions(
        arguments=arguments or (),
        files=files or (),
        flags=flags,
        out=None if no_lock else out,
        upgrade=upgrade,
        python=python,
        as_of=as_of,
        pypi_only=pypi_only,
        index_url=index_url,
        torch_index=torch_index,
        recipe=RecipeOptions(recipe, base_image, name, wheelhouse, toolkit),
        no_torch=no_torch,
        env=env,
        install=install,
        require_gpu=require_gpu,
        no_verify=no_verify,
        build_env=build_env or (),
        wheels_from=wheels_from or (),
    )
    shown: set[tuple[str, ...]] = set()

    def show_plan(resolved: ResolveResult) -> None:
        if not as_json:
            plan_screen.show(resolved.plan, asked.out, verbose)
            shown.update(finding.key for finding in resolved.plan.findings)
        elif resolved.preinstalled:
            output.findings([resolved.preinstalled], stream=sys.stderr)

    def warn(finding: Finding) -> None:
        output.findings([] if finding.key in shown else [finding], stream=sys.stderr)

    result = command.resolve(asked, output.progress, show_plan, warn)
    if as_json:
        output.emit(result.to_json())
    elif result.installed:
        from envfix.cli import install_screen

        install_screen.show(result.installed)
    elif recipe != "venv" and not no_lock:
        plan_screen.show_next_for(asked.recipe, out)
    else:
        plan_screen.show_next(asked.out, env, result.python)
    return result.exit_code
