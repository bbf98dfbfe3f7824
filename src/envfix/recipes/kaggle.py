"""Kaggle runs no custom images: lock around its own, and set the rest up from a notebook."""

import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from envfix.catalog.builds import builds
from envfix.catalog.drivers import toolkits
from envfix.catalog.packages import torch_family
from envfix.errors import RefusalError
from envfix.host.presets import Preset
from envfix.index.requirement_lines import hashed_lines, source_lines
from envfix.judge.neighbours import same_files
from envfix.model.finding import Finding, worst_first
from envfix.model.plan import Package, Plan
from envfix.project.requirements import Requirements, read_requirements
from envfix.recipes import facts
from envfix.recipes.dockerfile import DOCKERFILE, install_steps, is_local_source, start_files
from envfix.recipes.extensions import builder_files
from envfix.recipes.options import IMAGE_TORCH, RecipeOptions
from envfix.recipes.templates import fill, json_text, shipped
from envfix.recipes.wheelhouse import WHEELHOUSE, WheelFile, wheelhouse_manifest
from envfix.smoke.script import frameworks_of, smoke_script
from envfix.system.urls import local_file

NOTEBOOK_FILE = "notebook.ipynb"
_NO_NAME = "YOUR-USERNAME/gpu-env"
Planned = tuple[Plan, str]
"""A plan and its `pylock.toml`."""


def plan_around(
    image: Preset,
    requirements: Requirements,
    make_plan: Callable[[Requirements], Planned],
    pypi_only: bool,
) -> Planned:
    """Keep to as much of the image as the requirements allow: torch before the rest."""
    name = image.image["torch"]
    family = {key: version for key, version in image.image.items() if key in torch_family()}
    asked = [entry.requirement for entry in requirements.entries if entry.requirement]
    others = {
        key: version
        for key, version in image.image.items()
        if key not in family
        if all(version in each.specifier for each in asked if each.name.lower() == key)
    }
    attempts = [family | others, family]
    if pypi_only:
        # The default index has the same build, without the local version, or not at all.
        there = any(b.key == (name, "pypi") for b in builds("linux", "x86_64"))
        attempts = [{k: v.partition("+")[0] for k, v in a.items()} for a in attempts if there]
    for pins in {tuple(pins.items()): pins for pins in (*attempts, others, {})}.values():
        limits = read_requirements([f"{key}=={version}" for key, version in pins.items()], ())
        try:
            limited = replace(requirements, constraints=requirements.constraints + limits.entries)
            plan, pylock = make_plan(limited)
        except RefusalError:
            if not pins:
                raise
        else:
            break
    rejected = () if "torch" in pins else plan.rejected
    findings = worst_first([*plan.findings, *_about_image(plan, image, pypi_only and not attempts)])
    return replace(plan, findings=tuple(findings), rejected=rejected), pylock


def _about_image(plan: Plan, image: Preset, off_index: bool) -> list[Finding]:
    name, findings = image.image["torch"], []
    if plan.python != image.python:
        summary = f"the image of `{image.name}` has Python {image.python}, not {plan.python}"
        fix = "drop `--python`, unless Kaggle has changed its Python"
        findings.append(Finding("image-python", "toolchain", "warning", summary, fix))
    if not plan.stack.torch:
        return findings
    if plan.torch.name == name:
        summary = f"the notebook keeps the image's own torch {name} and downloads no other"
        return [*findings, Finding(IMAGE_TORCH, "none", "note", summary)]
    why = "is not on the default index" if off_index else "does not suit the requirements and GPUs"
    summary = f"the image's torch {name} {why}, so each run of the notebook replaces it"
    fix = "drop `--pypi-only`" if off_index else f"ask for `torch=={name}` to see why"
    return [*findings, Finding("image-torch-replaced", "none", "warning", summary, fix)]


def to_install(plan: Plan, image: Preset) -> list[Package]:
    """The locked packages that the image is not relied on for."""
    if not plan.stack.torch or plan.torch.name != image.image["torch"]:
        return list(plan.packages)
    build = next(b for b in builds("linux", "x86_64") if b.key == plan.torch.key)
    asked_for = {re.split(r"[^\w.-]", line)[0].lower() for line in plan.requirements} - {"torch"}

    def provided(package: Package) -> bool:
        if package.name in torch_family():
            return _release(package.version) == _release(image.image.get(package.name))
        moved = build.pins.get(package.name, package.version) != package.version
        return facts.in_torch_layer(package) and not moved and package.name not in asked_for

    return [package for package in plan.packages if not provided(package)]


def kaggle_files(
    plan: Plan,
    image: Preset,
    options: RecipeOptions,
    host_check: str,
    wheels: Mapping[str, WheelFile] | None,
) -> tuple[dict[str, str | Path], list[Finding]]:
    """`host_check` is the text of that script, and `wheels` the wheelhouse by package."""
    name, kaggle = options.name or _NO_NAME, facts.platform_facts("kaggle")
    dataset = f"{name}-wheels"
    carried = {
        "lock.json": json_text(_lock(plan, image, wheels)),
        "notebook_setup.py": shipped("recipes/notebook_setup.py"),
    }
    if wheels is None:
        reachable = [package for package in plan.packages if not is_out_of_reach(package)]
        carried |= builder_files(plan, reachable, "extensions.json")
    everything = {
        **carried,
        "smoke.py": smoke_script(frameworks_of(plan.stack)),
        "host_check.py": host_check,
        **install_steps(plan),
    }
    values = {"plan": plan, "wheelhouse": options.wheelhouse, "dataset": dataset}
    base_image = options.base_image or kaggle["cpu_image" if plan.cpu_only else "gpu_image"]
    shape, notes = ({}, []) if plan.cpu_only else _machine_shape(plan)
    files: dict[str, str | Path] = {
        NOTEBOOK_FILE: _notebook(fill("kaggle/introduction.md", **values), everything),
        "kernel-metadata.json": json_text(
            {
                **_identity(name),
                "code_file": NOTEBOOK_FILE,
                "language": "python",
                "kernel_type": "notebook",
                "is_private": True,
                "enable_gpu": not plan.cpu_only,
                "enable_tpu": False,
                "enable_internet": not options.wheelhouse,
                **shape,
                "dataset_sources": [dataset] if options.wheelhouse else [],
                **{f"{kind}_sources": [] for kind in ("competition", "kernel", "model")},
            }
        ),
        DOCKERFILE: fill(f"kaggle/{DOCKERFILE}", base_image=base_image, **values),
        **start_files(plan),
        **{f"image/{file}": text for file, text in carried.items()},
    }
    if wheels is not None:
        files |= {f"{WHEELHOUSE}/{wheel.path.name}": wheel.path for wheel in wheels.values()}
        manifest = json_text(wheelhouse_manifest(plan, wheels))
        files[f"{WHEELHOUSE}/envfix-wheelhouse.json"] = manifest
        # Each wheel keeps its own licence.
        about = {**_identity(dataset), "licenses": [{"name": "other"}]}
        files[f"{WHEELHOUSE}/dataset-metadata.json"] = json_text(about)
    if not options.name:
        summary = f"the notebook has the placeholder name `{_NO_NAME}`"
        notes.append(Finding("no-name", "none", "note", summary, "pass `--name USER/SLUG`"))
    return files, notes


def is_out_of_reach(package: Package) -> bool:
    """It is on this machine's disk, which only a wheelhouse brings to Kaggle."""
    return is_local_source(package) or bool(local_file(package.url))


def _lock(plan: Plan, image: Preset, wheels: Mapping[str, WheelFile] | None) -> dict[str, Any]:
    """What `notebook_setup.py` reads."""
    needed = to_install(plan, image)
    provided = {p.name: p.version for p in plan.packages if p not in needed}
    entries = [
        _entry(package, plan, wheels)
        for package in needed
        if wheels is not None or not (package.build or is_out_of_reach(package))
    ]
    return {
        "python": plan.python,
        "cpu": plan.cpu_only,
        "uses_gpu": facts.smoke_test_uses_gpu(plan),
        "image": {name: image.image[name] for name in provided if name in torch_family()},
        "libraries": {name: v for name, v in provided.items() if name not in torch_family()},
        "packages": entries,
        "clashes": _clashes(plan),
        **({"settings": plan.settings.to_json()} if plan.settings else {}),
        "preloads": [{"preloads": asdict(p.preloads)} for p in plan.packages if p.preloads],
        "wheelhouse": None if wheels is None else wheelhouse_manifest(plan, wheels),
    }


def _entry(package: Package, plan: Plan, wheels: Mapping[str, WheelFile] | None) -> dict[str, Any]:
    version = plan.torch.name if package.name == "torch" else package.version
    entry: dict[str, Any] = {"name": package.name, "version": version, "commit": None, "flags": []}
    if wheels is not None:
        return entry | {"version": version or wheels[package.name].version}
    entry["flags"] = ["--require-hashes"] if package.hashes else []
    if index_url := facts.remote_index(plan):
        entry["flags"].append(f"--index-url={index_url}")
    if not package.hashes:
        entry["commit"] = str(package.url).partition("#")[0].rpartition("@")[2]
    return entry | {"line": (hashed_lines([package]) or source_lines([package]))[0]}


def _clashes(plan: Plan) -> dict[str, str | None]:
    """What must go with the image's torch, each with the locked package whose files it shares."""
    locked = [package.name for package in plan.packages]
    clashes: dict[str, str | None] = dict.fromkeys(sorted(torch_family() - {*locked}))
    majors = sorted({version.major for version in toolkits()})
    for name in locked:
        twins = same_files(name, [re.sub(r"\d\d$", str(major), name) for major in majors])
        clashes |= dict.fromkeys(twins, name)
    return clashes


def _machine_shape(plan: Plan) -> tuple[dict[str, str], list[Finding]]:
    shapes = facts.platform_facts("kaggle")["machine_shapes"]
    gpu = next(gpu for host in plan.hosts for gpu in host.gpus)
    for model, shape in shapes.items():
        if re.search(rf"\b{model}\b", gpu.name):
            return {"machine_shape": shape}, []
    model, shape = next(iter(shapes.items()))
    summary = f"Kaggle offers no {gpu.name}, so the notebook asks for its {model}"
    fix = f"drop `--gpu`, or name one of {', '.join(shapes)}"
    return {"machine_shape": shape}, [Finding("other-gpu", "none", "warning", summary, fix)]


def _identity(name: str) -> dict[str, str]:
    """Kaggle derives the slug from the title, so the two must agree."""
    return {"id": name, "title": name.partition("/")[2]}


def _release(version: str | None) -> str | None:
    return version and version.partition("+")[0]


def _notebook(introduction: str, files: Mapping[str, str]) -> str:
    def code(name: str, source: str, **metadata: Any) -> dict[str, Any]:
        return cell("code", name, source, metadata) | {"execution_count": None, "outputs": []}

    def cell(kind: str, name: str, source: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
        lines = source.rstrip().splitlines(keepends=True)
        return {"cell_type": kind, "id": f"envfix-{name}", "metadata": metadata, "source": lines}

    hidden = {"_kg_hide-input": True, "jupyter": {"source_hidden": True}}
    kernel = {"display_name": "Python 3", "language": "python", "name": "python3"}
    return json_text(
        {
            "cells": [
                cell("markdown", "introduction", introduction, {}),
                code("files", fill("kaggle/files.py", files=files), **hidden),
                code("install", "envfix_setup.install()"),
                code("smoke-test", "envfix_setup.smoke_test()"),
            ],
            "metadata": {"kernelspec": kernel, "language_info": {"name": "python"}},
            "nbformat": 4,
            "nbformat_minor": 5,
        }
    )
