"""Write a plan's folder in any format."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from envfix.errors import InputError
from envfix.host.presets import Preset
from envfix.index.settings import Indexes
from envfix.model.finding import Finding, worst_first
from envfix.model.plan import Package, Plan
from envfix.recipes import kaggle
from envfix.recipes.base_image import base_image_findings, cuda_in_name
from envfix.recipes.dockerfile import image_files, in_project, is_local_source, source_notes
from envfix.recipes.extensions import packed
from envfix.recipes.folder import scratch_beside, write_folder
from envfix.recipes.manifest import Manifest
from envfix.recipes.options import RecipeOptions
from envfix.recipes.project_archive import write_project_archive
from envfix.recipes.runpod import runpod_files
from envfix.recipes.support import support_table
from envfix.recipes.templates import host_check
from envfix.recipes.venv import render_venv
from envfix.recipes.wheelhouse import WheelGatherer

_SOURCE_NOTE = ("source-build", "note")


def write_recipe(
    out: Path,
    plan: Plan,
    pylock: str,
    options: RecipeOptions,
    indexes: Indexes,
    image: Preset | None = None,
    progress: Callable[[str], None] = lambda line: None,
    compile_all: Callable[[Path], Mapping[str, Path]] = lambda scratch: {},
) -> Plan:
    """Returns the plan as written, with the format's findings. Kaggle needs its `image`.

    `compile_all` builds the plan's extensions for a wheelhouse, in a folder that it is given.
    """
    support = {} if plan.cpu_only else support_table(plan.stack)
    if options.kind == "venv":
        _tell(write_folder(out, render_venv(plan, pylock, support)), progress)
        return plan
    if not options.wheelhouse:
        _refuse_logins(plan, options)
    check = host_check(support)
    with scratch_beside(out) as scratch:
        if image:
            wheels = None
            if options.wheelhouse:
                gatherer = WheelGatherer(indexes, out, scratch, progress, compile_all(scratch))
                wheels = gatherer.gather(plan, pylock, kaggle.to_install(plan, image))
            files, notes = kaggle.kaggle_files(plan, image, options, check, wheels)
            if not options.wheelhouse:
                notes += _left_out(plan, kaggle.is_out_of_reach, "notebook", "add `--wheelhouse`")
        else:
            files, notes = _image(plan, options, out, scratch)
            kept = (f for f in plan.findings if (f.rule, f.severity) != _SOURCE_NOTE)
            plan = replace(plan, findings=tuple(kept))
        plan = replace(plan, findings=tuple(worst_first([*plan.findings, *notes])))
        files |= {"image/host_check.py": check, **render_venv(plan, pylock, support)}
        manifest = Manifest(options.kind, None if image else options.name)
        _tell(write_folder(out, files, manifest), progress)
    return plan


def _image(
    plan: Plan, options: RecipeOptions, out: Path, scratch: Path
) -> tuple[dict[str, str | Path], list[Finding]]:
    """The files of `--format docker` or `runpod`, and what the user should know of them."""
    carried = packed(plan, out, scratch)
    files = image_files(carried, options)
    fix = "mount the folder, or COPY it into the image"
    notes = _left_out(
        carried, lambda p: is_local_source(p) and not in_project(plan, p), "image", fix
    )
    if plan.project:
        archive = files["image/project.tar"] = scratch / "project.tar"
        notes += write_project_archive(plan.project.path, out, archive)
    notes += [*source_notes(plan), *base_image_findings(options.base_image, plan.hosts)]
    if options.kind != "runpod":
        return files, notes
    requests, further = runpod_files(plan, options.name, cuda_in_name(options.base_image))
    return {**files, **requests}, notes + further


def _tell(set_aside: list[Path], progress: Callable[[str], None]) -> None:
    for path in set_aside:
        progress(f"warning: a file that you edited was replaced; your version is now `{path}`")


def _refuse_logins(plan: Plan, options: RecipeOptions) -> None:
    for package in plan.packages:
        if re.search(r"\$\{\w+\}|^git\+ssh:", package.url or ""):
            raise InputError(
                f"{package.name} needs a login, which `--format {options.kind}` would have to "
                "store for anyone to read",
                "download or build its wheel, and require that file",
            )


def _left_out(plan: Plan, is_local: Callable[[Package], bool], of: str, fix: str) -> list[Finding]:
    names = ", ".join(package.name for package in plan.packages if is_local(package))
    summary = f"the {of} has the dependencies of {names}, but not the local code itself"
    return [Finding("local-left-out", "library-missing", "warning", summary, fix)] if names else []
