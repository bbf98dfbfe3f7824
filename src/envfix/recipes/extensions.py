"""The files with which an image or a notebook compiles a plan's extensions."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from envfix.extensions.script import BUILD_SCRIPT, build_script
from envfix.model.plan import Package, Plan
from envfix.recipes import facts
from envfix.recipes.folder import PLAN_FILE
from envfix.recipes.manifest import sha256_of
from envfix.recipes.project_archive import write_project_archive
from envfix.recipes.templates import json_text


def uses_builder(package: Package) -> bool:
    return bool(package.build or package.jit)


def builder_files(
    plan: Plan, packages: Sequence[Package], plan_file: str = PLAN_FILE
) -> dict[str, str]:
    """The script, and as much of the plan as it reads. The rest can change without a new build."""
    rows = [package.to_json() for package in packages if uses_builder(package)]
    part = {"format": plan.format, "index_url": facts.remote_index(plan), "packages": rows}
    return {BUILD_SCRIPT: build_script(), plan_file: json_text(part)} if rows else {}


def packed(plan: Plan, out: Path, scratch: Path) -> Plan:
    """With an archive in place of each local extension, so that an image can carry its source."""

    def pack(package: Package) -> Package:
        if not (package.build and package.path):
            return package
        archive = scratch.absolute() / f"{package.name}.tar"
        write_project_archive(package.path, out, archive)
        hashes = (sha256_of(archive),)
        return replace(package, path=None, editable=False, url=archive.as_uri(), hashes=hashes)

    return replace(plan, packages=tuple(map(pack, plan.packages)))
