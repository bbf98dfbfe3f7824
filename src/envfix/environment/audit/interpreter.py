"""Faults of an environment's interpreter and activation, and in which torch it would import."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from envfix.environment.activation import read_settings
from envfix.environment.audit.context import TorchContext
from envfix.environment.inventory import Inventory
from envfix.environment.journal import home_of, is_unfinished
from envfix.environment.layout import Layout
from envfix.environment.torch_version import TorchVersion
from envfix.environment.venv_steps import former_place, relocated_files
from envfix.model.finding import Finding
from envfix.model.host import Host
from envfix.model.remedy import Restore
from envfix.system.invocation import envfix_command


def of_interpreter(layout: Layout) -> Iterator[Finding]:
    if layout.kind == "venv":
        yield from _moved(layout.prefix)
    python = layout.interpreter
    if not python.exists():
        summary = f"the interpreter `{python}` is gone"
        if python.is_symlink():
            summary = f"`{python}` is a link to `{os.readlink(python)}`, which no longer exists"
        fix = f"install Python {layout.python} where it was, or build the venv again"
        yield Finding("interpreter-gone", "toolchain", "error", summary, fix)


def _moved(root: Path) -> Iterator[Finding]:
    """The activation and the scripts of a moved or copied venv still name the old folder."""
    install = envfix_command("install", "--env", root)
    fix = f"run `{install}` or `setup.sh` with the venv's plan; without one, make a new venv"
    if former := former_place(root):
        what, effect = "moved", "`python` is not this venv's, and its scripts do not start"
        if os.path.exists(former):
            what, effect = "copied", "`python` and `pip` are those of the original"
        summary = f"this venv was {what} from `{former}`. After activation, {effect}"
        yield Finding("venv-moved", "toolchain", "error", summary, fix)
    elif scripts := [path.name for path in relocated_files(root) if path.parent.name == "bin"]:
        summary = f"`{root / 'bin' / scripts[0]}` starts an interpreter that no longer exists"
        yield Finding("venv-moved", "toolchain", "warning", summary, fix, evidence=tuple(scripts))


def of_earlier_repairs(layout: Layout, environ: Mapping[str, str]) -> Iterator[Finding]:
    if is_unfinished(home_of(layout)):
        summary = "a repair has not finished, so some files may be old, and some new or absent"
        fix = "unless it is still running, run `envfix fix`, which rolls it back if that is safe"
        yield Finding("repair-unfinished", "library-missing", "error", summary, fix)
    settings = read_settings(layout)
    activated = settings.applied(environ)
    if names := [name for name in settings.names if activated.get(name) != environ.get(name)]:
        summary = (
            f"activating this environment changes `{names[0]}`. envfix checked it with the "
            "changed value, which this shell does not have"
        )
        fix = "activate the environment before you use it"
        yield Finding("not-activated", "library-conflict", "warning", summary, fix)


def no_torch(inventory: Inventory, folder: Path | None) -> Finding:
    if recorded := inventory.active.get("torch"):
        what = f"`{folder / 'version.py'}` is gone or damaged" if folder else "its package is gone"
        summary = f"{recorded} is recorded as installed, and {what}"
        finding = Finding(
            "files-gone", "library-missing", "error", summary, f"reinstall {recorded}", True
        )
        return finding.about("torch", remedies=(Restore("torch"),))
    summary = f"torch is not installed for `{inventory.layout.interpreter}`"
    fix = "run `envfix resolve --install` to build an environment with torch"
    return Finding("no-torch", "library-missing", "error", summary, fix, True)


def for_other_gpus(version: TorchVersion, hosts: Sequence[Host]) -> Finding:
    summary = f"torch {version.text} is a {version.other_gpus} build"
    if not any(host.gpus for host in hosts):
        summary += "; envfix checks only builds for NVIDIA GPUs and the CPU"
        return Finding("other-gpus", "unknown", "warning", summary)
    summary += ", which cannot use an NVIDIA GPU"
    return Finding("other-gpus", "arch-unsupported", "error", summary, "use a CUDA build", True)


def of_torch_itself(context: TorchContext) -> Iterator[Finding]:
    """A torch that is for another Python, or that hides the environment's own."""
    layout = context.inventory.layout
    tags = [
        m[1]
        for p in context.folder.glob("_C.*")
        if (m := re.search(r"(?:cpython-|cp)3(\d+t?)", p.name))
    ]
    own = [site / "torch" for site in layout.sites if (site / "torch" / "version.py").exists()]
    from_user = context.folder.parent == layout.user_site
    fix = (
        "set `PYTHONNOUSERSITE=1`, or uninstall that copy"
        if from_user
        else f"take `{context.folder.parent}` out of `PYTHONPATH`"
    )
    if tags and layout.python[2:] not in tags:
        summary = f"the torch in `{context.folder}` is for Python 3.{tags[0]}, not {layout.python}"
        fix = "install torch again" if context.folder in own else fix
        yield Finding("other-python", "abi-mismatch", "error", summary, fix)
    elif own and context.folder not in own:
        summary = f"`{context.folder}` is imported in place of the environment's own torch"
        evidence = (f"{own[0]} comes later on sys.path",)
        yield Finding(
            "torch-hidden", "library-conflict", "warning", summary, fix, evidence=evidence
        )


def loading_not_checked(context: TorchContext, known: Sequence[Finding]) -> Iterator[Finding]:
    damaged = any(f.subject == "torch" and f.category == "library-missing" for f in known)
    if context.imported or damaged:
        return
    why = "they are built for another operating system or CPU type"
    if not any(context.folder.glob("lib/*")):
        why = f"`{context.folder / 'lib'}` holds no libraries"
    summary = f"could not check how torch's libraries load: {why}"
    fix = "run `envfix verify` in the environment to test that"
    yield Finding("loading-not-checked", "unknown", "warning", summary, fix)
