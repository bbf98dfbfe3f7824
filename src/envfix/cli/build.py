"""`envfix build`."""

from pathlib import Path
from typing import Annotated

import typer

from envfix.cli import options, output, smoke_screen
from envfix.commands import build as command


def build(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The folder that `resolve` wrote.")
    ] = options.DEFAULT_FOLDER,
    tag: Annotated[
        str | None, typer.Option("-t", "--tag", metavar="NAME", help="The image's name.")
    ] = None,
    base_image: options.BaseImage = None,
    pull: Annotated[
        bool, typer.Option("--pull", help="Pull the base image even if the engine has it.")
    ] = False,
    network: Annotated[
        str | None, typer.Option(metavar="NAME", help="The build's network, such as host.")
    ] = None,
    build_args: Annotated[
        list[str] | None,
        typer.Option("--build-arg", metavar="NAME=VALUE", help="Set an ARG. Repeatable."),
    ] = None,
    cpu: options.Cpu = False,
    require_gpu: options.RequireGpu = False,
    no_verify: options.NoVerify = False,
    as_json: options.Json = False,
) -> int:
    """Build the Docker image of a plan, then run the smoke test in it."""
    asked = command.BuildOptions(
        folder, tag, base_image, pull, network, build_args or (), cpu, require_gpu, no_verify
    )
    result = command.build(asked, output.progress)
    built = result.built
    if as_json:
        output.emit(result.to_json())
        return result.exit_code
    if result.verification:
        smoke_screen.show(result.verification, in_image=True)
    untested = ", not tested" if no_verify else ""
    output.row("Image", f"{built.image}, {output.size(built.size)}{untested}")
    output.row("Base", f"{built.base_image}, {built.base_digest}")
    return result.exit_code
