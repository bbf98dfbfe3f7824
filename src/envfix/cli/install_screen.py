"""What an install prints, whether `install`, `resolve --install` or `setup` made it."""

import sys

from envfix.cli import output, smoke_screen
from envfix.commands.install import InstallResult
from envfix.model.finding import Finding


def warn(finding: Finding) -> None:
    output.findings([finding], stream=sys.stderr)


def show(result: InstallResult) -> None:
    if result.verification:
        smoke_screen.show(result.verification, result.env)
    output.row("Venv", f"{result.env}{'' if result.verification else ', not tested'}")
    output.command_row("Activate", result.activate)
