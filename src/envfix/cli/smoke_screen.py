"""The smoke test's report, as every command that runs the test shows it."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from envfix.cli import output

if TYPE_CHECKING:
    from envfix.commands.verify import VerifyResult


def show(result: "VerifyResult", env: Path | None = None, in_image: bool = False) -> None:
    """`env` is the environment that was tested, unless that is the active one."""
    output.say("\n".join(result.report.lines()))
    if diagnosis := result.diagnosis:
        cause = diagnosis.cause
        output.row("cause", f"{cause.summary} ({cause.category}, {diagnosis.confidence})")
        output.row("fix", cause.fix)
        if diagnosis.command:
            output.command_row("next", diagnosis.command)
    if (settings := result.report.workaround) and in_image:
        flags = " ".join(f"-e {name}={value}" for name, value in settings.items())
        output.command_row("keep it", f"start the container with `{flags}`")
    elif settings:
        output.command_row("keep it", setting_command(settings, env))
    if result.missed_gpu:
        output.progress(f"error: {result.missed_gpu}")


def setting_command(settings: Mapping[str, str], env: Path | str | None) -> str:
    """The command that adds these variables to the environment's activation."""
    pairs = [("--env", env)] if env else []
    pairs += [("--set", f"{name}={value}") for name, value in settings.items()]
    return output.envfix_command("fix", *(word for pair in pairs for word in pair))
