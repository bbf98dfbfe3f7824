"""Many images come with torch preinstalled. Say so when that one already fits."""

from dataclasses import replace
from pathlib import Path

from envfix.catalog.packages import companions
from envfix.model.finding import Finding, errors_in
from envfix.model.plan import Plan
from envfix.model.stack import Stack
from envfix.model.torch_build import TorchBuild
from envfix.solver.choose import HELD_BACK, Request, survey
from envfix.system.invocation import envfix_command


def preinstalled_torch(
    request: Request, plan: Plan, interpreter: Path, python: str, installed: TorchBuild
) -> Finding | None:
    """`installed` is the build that `interpreter`, of version `python`, already has."""
    # It is on the disk already, so the index that it came from does not matter.
    here = replace(request, python=python, pypi_only=False, by_table=True)
    build = replace(installed, source="pytorch")
    if not survey(here, [build]).sound or errors_in(here.judge_locked(Stack.of(build))):
        return None
    summary = f"torch {installed.name} is already installed for {interpreter} and fits this host"
    if not plan.stack.torch or installed.version != plan.stack.torch.version:
        if any(rejected.rule == HELD_BACK for rejected in plan.rejected):
            return None
        if (
            set(request.constraints.names) - {"torch", *companions()}
            or request.constraints.elsewhere
        ):
            summary += "; the other requirements were not checked against it"
    test = envfix_command("verify", "--env", interpreter)
    return Finding(
        "already-fits",
        "none",
        "note",
        summary,
        f"to skip the download, use that torch, and test it with `{test}`",
    )
