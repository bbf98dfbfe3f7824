"""A Plan on one screen."""

import re
import shlex
import sys
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from envfix.cli import output
from envfix.environment.locate import Python
from envfix.model.plan import Plan, PlanChange, Rejected
from envfix.recipes.options import IMAGE_TORCH, RecipeOptions
from envfix.solver.choose import HELD_BACK, KEPT, NOT_ASKED_FOR

_HOSTS, _PACKAGES = 4, 12
_ANY_VARIANT = (NOT_ASKED_FOR, HELD_BACK, KEPT, "python", "glibc")
_SOURCES = {"pypi": "the default index", "pytorch": "PyTorch's index"}


def show(plan: Plan, folder: Path | None, verbose: bool) -> None:
    output.row("Host", *host_lines(plan))
    if torch := plan.stack.torch:
        parts = [f"CUDA {torch.cuda}"] if torch.cuda else []
        parts += [
            f"{name} {library.version or '(version not known)'}"
            for name, library in torch.libraries.items()
            if name != "torch"
        ]
        choice = f"torch {torch.name} from {_SOURCES[torch.source]}, for Python {plan.python}"
        output.row("Choice", choice, *([", ".join(parts)] if parts else []))
    else:
        output.row("Choice", f"no torch, for Python {plan.python}")
    output.row("With", *_requested(plan, verbose))
    reasons = _reason_lines(plan.rejected, verbose)
    if reasons[1:] and not verbose:  # the last is about the builds nearest to the chosen one
        reasons = [f"{reasons[-1]} (`--verbose` gives {len(reasons) - 1} more)"]
    output.row("Rejected", *reasons)
    output.row("Changed", *map(_change_line, plan.changes))
    output.findings(plan.findings, verbose)
    if folder:
        size = sum(package.size or 0 for package in plan.packages)
        known = all(package.size for package in plan.packages if package.hashes)
        known = known and all(finding.rule != IMAGE_TORCH for finding in plan.findings)
        download = f", {output.size(size)} to download" if known else ""
        output.row(
            "Locked", f"{output.counted(len(plan.packages), 'package')} in {folder}{download}"
        )


def show_next(folder: Path | None, env: Path | None, python: Python | None) -> None:
    if folder is None:
        again = (argument for argument in sys.argv[1:] if argument != "--no-lock")
        output.command_row("Next", output.envfix_command(*again))
        return
    flags: list[object] = ["--env", env] if env else []
    flags += ["--python", python.interpreter] if python and python.interpreter else []
    output.command_row("Next", output.envfix_command("install", folder, *flags))


def show_next_for(recipe: RecipeOptions, folder: Path) -> None:
    """The steps after `resolve` for an image or a notebook."""
    commands = [output.envfix_command("build", folder)]
    if recipe.kind == "runpod" and recipe.name:
        commands.append(shlex.join(["docker", "push", recipe.name]))
    if recipe.kind == "kaggle":
        wheels = ["kaggle", "datasets", "create", "-p", str(folder / "wheelhouse")]
        commands = [shlex.join(wheels)] if recipe.wheelhouse else []
        commands.append(shlex.join(["kaggle", "kernels", "push", "-p", str(folder)]))
    for number, command in enumerate(commands):
        output.command_row("Then" if number else "Next", command)


def _change_line(change: PlanChange) -> str:
    if not change.new:
        return f"left out {change.package}: {change.reason}"
    if not change.old:
        return f"added {change.package} {change.new}: {change.reason}"
    # `old` is a version, or else a whole requirement, which names the package itself.
    name = "" if _name_in(change.old) == change.package else f"{change.package} "
    return f"{name}{change.old} -> {change.new}: {change.reason}"


def _name_in(requirement: str) -> str:
    return canonicalize_name(re.split(r"[^\w.-]", requirement, maxsplit=1)[0])


def _requested(plan: Plan, verbose: bool) -> list[str]:
    """The versions that the user's own requirements got."""
    names = dict.fromkeys(map(_name_in, plan.requirements))
    found = [f"{n} {plan.stack.pins[n]}" for n in names if n in plan.stack.pins and n != "torch"]
    if len(found) > _PACKAGES + 1 and not verbose:
        found[_PACKAGES:] = [f"and {len(found) - _PACKAGES} more"]
    return [", ".join(found)] if found else []


def host_lines(plan: Plan) -> list[str]:
    counts: dict[str, int] = {}
    for host in plan.hosts:
        driver = f", driver {host.driver or 'not known'}" if host.gpus else ""
        line = f"{host.gpu_summary}{driver}, {output.system_line(host)}"
        counts[line] = counts.get(line, 0) + 1
    lines = [f"{count} hosts: {line}" if count > 1 else line for line, count in counts.items()]
    if len(lines) > _HOSTS:
        lines[_HOSTS - 1 :] = [f"and {len(lines) - _HOSTS + 1} more kinds of host"]
    return lines


def _reason_lines(rejected: tuple[Rejected, ...], verbose: bool) -> list[str]:
    """One line for each reason. Some go without saying, such as that the user pinned torch."""
    groups: dict[str, list[Rejected]] = {}
    for build in rejected:
        if build.rule != "cpu-build" and (verbose or build.rule != NOT_ASKED_FOR):
            groups.setdefault(build.reason, []).append(build)
    lines = []
    for reason, builds in groups.items():
        releases = [Version(build.version) for build in builds]
        oldest, newest = min(releases), max(releases)
        versions = newest if newest == oldest else f"{oldest} to {newest}"
        variants = sorted({build.variant for build in builds})
        listed = f" {'/'.join(variants)}" if builds[0].rule not in _ANY_VARIANT else ""
        lines.append(f"torch {versions}{listed}: {reason}")
    return lines
