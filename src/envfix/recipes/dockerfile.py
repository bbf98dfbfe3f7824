"""The Dockerfile of `--format docker` and `--format runpod`, with the files that it copies."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from envfix.catalog.packages import facts_of
from envfix.errors import InputError
from envfix.index.requirement_lines import hashed_lines, source_lines
from envfix.model.finding import Finding
from envfix.model.host import Arch
from envfix.model.plan import Package, Plan
from envfix.recipes import facts
from envfix.recipes.extensions import builder_files, uses_builder
from envfix.recipes.options import RecipeOptions
from envfix.recipes.templates import fill, shipped
from envfix.system.urls import local_file

DOCKERFILE = "Dockerfile"
HOME = PurePosixPath("/opt/envfix")
"""Where an image keeps `smoke.py` and the lock."""
PROJECT_HOME = PurePosixPath("/opt/project")
PLATFORMS: dict[Arch, str] = {"x86_64": "linux/amd64", "aarch64": "linux/arm64"}


def image_files(plan: Plan, options: RecipeOptions) -> dict[str, str | Path]:
    packages = [package for package in plan.packages if not is_local_source(package)]
    sources = [package for package in packages if package.is_source and not package.build]
    wheels = [package for package in packages if not package.is_source]
    layers = {
        "torch": [package for package in wheels if facts.in_torch_layer(package)],
        "packages": [package for package in wheels if not facts.in_torch_layer(package)],
        "sources": sources,
    }
    system_packages = {name for p in packages for name in facts_of(p.name).system_packages}
    system_packages.update(plan.project.system_packages if plan.project else ())
    index_url = facts.remote_index(plan)
    files: dict[str, str | Path] = {
        DOCKERFILE: fill(
            f"image/{DOCKERFILE}",
            plan=plan,
            runpod=options.kind == "runpod",
            base_image=options.base_image or _default_base(plan.python),
            platform=PLATFORMS[plan.stack.arch],
            layers=layers,
            system_packages=sorted(system_packages),
            compiles=any(package.build for package in packages),
            compiles_at_run_time=any(package.jit for package in packages),
            toolkit_image=_toolkit_image(packages, options),
        ),
        "image/install.sh": fill("image/install.sh"),
        **start_files(plan),
    }
    for layer, members in layers.items():
        if members or layer in ("torch", "packages"):
            files |= _layer_files(layer, members, index_url)
    if plan.project:
        own = [replace(p, path=path) for p in plan.packages if (path := in_project(plan, p))]
        lines = source_lines(own, Path(PROJECT_HOME))
        files["image/project/git.txt"] = fill("image/layer.txt", index_url=index_url, lines=lines)
    for layer in ("sources", "project") if plan.build_constraints else ():
        if any(name.startswith(f"image/{layer}/") for name in files):
            files[f"image/{layer}/builds.txt"] = "\n".join([*plan.build_constraints, ""])
    placed, carried = _carried("extensions", [p for p in packages if uses_builder(p)])
    carried |= {f"image/extensions/{n}": text for n, text in builder_files(plan, placed).items()}
    return files | carried


def start_files(plan: Plan) -> dict[str, str]:
    """What every image has in addition to its Dockerfile and `host_check.py`."""
    return {
        ".dockerignore": fill("image/dockerignore"),
        "image/entrypoint.sh": fill("image/entrypoint.sh", plan=plan),
        **{f"image/{name}": text for name, text in install_steps(plan).items()},
    }


def install_steps(plan: Plan) -> dict[str, str]:
    """By name, the scripts with which an image or a notebook finishes its install."""
    names = ["venv_steps.py", *(["settings_steps.py"] if plan.settings else [])]
    return {name: shipped(f"environment/{name}") for name in names}


def is_local_source(package: Package) -> bool:
    """A folder or a repository on this machine, which is outside the build's context."""
    return bool(package.path) or str(package.url).startswith("git+file:")


def in_project(plan: Plan, package: Package) -> str | None:
    """Its folder, relative to the project's, if the image's copy of the project holds it."""
    path, project = PurePosixPath(package.path or "/"), plan.project
    if not (project and path.is_relative_to(project.path)):
        return None
    inner = path.relative_to(project.path)
    return None if ".." in inner.parts else str(inner)


def source_notes(plan: Plan) -> list[Finding]:
    """These take the place of the lock's note on source builds, which is about a venv."""
    plain = (p for p in plan.packages if p.is_source and not (p.build or is_local_source(p)))
    names = ", ".join(package.name for package in plain)
    summary = f"the image builds {names} from source, without torch and the CUDA toolkit"
    fix = "if that build needs them, pass `--toolkit`"
    return [Finding("source-stage", "toolchain", "note", summary, fix)] if names else []


def _toolkit_image(packages: Sequence[Package], options: RecipeOptions) -> str | None:
    """NVIDIA's image supplies the toolkit where the builder cannot fetch one, or when asked."""
    for toolchain in (package.build.toolchain for package in packages if package.build):
        if toolchain.cuda and (options.toolkit or not toolchain.nvcc):
            images = facts.platform_facts("toolkit_images")
            return str(images.get(toolchain.cuda, images["other"]).format(cuda=toolchain.cuda))
    return None


def _default_base(python: str) -> str:
    if python.endswith("t"):
        raise InputError(
            f"there is no official image of the free-threaded Python {python}",
            "name an image that has it with `--base-image`",
        )
    return f"python:{python}-slim-bookworm"


def _carried(
    layer: str, packages: Sequence[Package]
) -> tuple[list[Package], dict[str, str | Path]]:
    """The packages as the image finds them, and the local files that it needs for that."""
    files: dict[str, str | Path] = {}
    placed = []
    for package in packages:
        if (path := local_file(package.url)) and (package.build or layer != "extensions"):
            files[f"image/{layer}/{path.name}"] = path
            _, mark, fragment = str(package.url).partition("#")
            package = replace(package, url=(HOME / layer / path.name).as_uri() + mark + fragment)
        placed.append(package)
    return placed, files


def _layer_files(
    layer: str, packages: Sequence[Package], index_url: str | None
) -> dict[str, str | Path]:
    """A folder that changes only with these packages, so that Docker keeps the layer."""
    placed, files = _carried(layer, packages)
    for name, lines in (("hashed", hashed_lines(placed)), ("git", source_lines(placed))):
        if lines or name == "hashed":
            text = fill("image/layer.txt", index_url=index_url, lines=lines)
            files[f"image/{layer}/{name}.txt"] = text
    return files
