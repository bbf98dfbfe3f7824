"""Build the image of a plan's folder, and smoke-test it."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from docker.utils import parse_repository_tag

from envfix.errors import InputError, OutsideError
from envfix.index.settings import choose_indexes
from envfix.judge import judge, judge_machine
from envfix.model.finding import errors_in
from envfix.model.host import Host
from envfix.model.plan import Plan
from envfix.model.versions import MajorMinor
from envfix.recipes.base_image import cuda_in_variables
from envfix.recipes.dockerfile import DOCKERFILE, HOME, PLATFORMS
from envfix.recipes.engine import Engine
from envfix.recipes.folder import read_locked_plan
from envfix.recipes.manifest import read_manifest
from envfix.recipes.templates import json_text
from envfix.smoke.runner import SmokeReport, read_report
from envfix.system import secrets
from envfix.system.files import write_atomically
from envfix.system.text import read_text

RECORD_FILE = "envfix-build.json"
RECORD_FORMAT = 1


@dataclass(frozen=True)
class ImageJob:
    folder: Path
    plan: Plan
    tag: str
    base_image: str
    arguments: Mapping[str, str]


@dataclass(frozen=True)
class Built:
    image: str
    id: str
    size: int
    """In bytes, unpacked."""
    base_image: str
    base_digest: str
    """The registry's digest; for an image that never was in one, its id."""


def read_job(
    folder: Path, tag: str | None, base_image: str | None, arguments: Mapping[str, str]
) -> ImageJob:
    """Everything that can be checked without an engine."""
    plan, manifest = read_locked_plan(folder), read_manifest(folder)
    if not manifest or not (folder / DOCKERFILE).is_file():
        raise InputError(
            f"the plan in `{folder}` was not made for an image, so there is nothing to build",
            "run `envfix resolve` again with `--format docker`, `runpod` or `kaggle`",
        )
    named = re.search(r"(?m)^ARG BASE_IMAGE=[\"']?([^\s\"']+)", read_text(folder / DOCKERFILE))
    if not named:
        raise InputError(
            f"`{folder / DOCKERFILE}` has lost its line `ARG BASE_IMAGE=...`",
            "put that line back; envfix reads the base image's name from it",
        )
    base = base_image or arguments.get("BASE_IMAGE") or named[1]
    torch = plan.stack.torch
    build = f"-{torch.version}-{torch.variant}" if torch else ""
    tag = tag or manifest.image or f"gpu-env:{manifest.kind}{build}"
    mirror = {} if "PIP_INDEX_URL" in arguments else _mirror(plan)
    arguments = {**mirror, **arguments, "BASE_IMAGE": base}
    for name, value in arguments.items():
        # The engine itself keeps the proxy variables out of an image.
        if secrets.without_credentials(value) != value and not name.lower().endswith("_proxy"):
            raise InputError(
                f"the build's `{name}` holds a login, which would stay in the image's history",
                f"pass a URL without a login, as in `--build-arg {name}=URL`",
            )
    return ImageJob(folder, plan, tag, base, arguments)


def build_image(engine: Engine, job: ImageJob, network: str | None, pull: bool) -> Built:
    platform = PLATFORMS[job.plan.stack.arch]
    base = engine.inspect(job.base_image)
    if pull or not base or f"{base['Os']}/{base['Architecture']}" != platform:
        engine.pull(job.base_image, platform)
    digest = _digest(job.base_image, _inspected(engine, job.base_image))
    engine.build(
        job.folder,
        tag=job.tag,
        platform=platform,
        buildargs=dict(job.arguments),
        network_mode=network or (None if engine.has_bridge() else "host"),
        labels={
            "org.opencontainers.image.base.name": job.base_image,
            "org.opencontainers.image.base.digest": digest,
        },
    )
    image = _inspected(engine, job.tag)
    built = Built(job.tag, image["Id"], image["Size"], job.base_image, digest)
    record = json_text({"format": RECORD_FORMAT, **asdict(built)})
    write_atomically(job.folder / RECORD_FILE, record.encode())
    return built


def pod_warning(engine: Engine, job: ImageJob) -> str:
    """`resolve` knew only the base image's name. The built image says what it really demands."""
    demanded = cuda_in_variables(_inspected(engine, job.tag).get("Config", {}).get("Env") or ())
    pod = job.folder / "pod.json"
    asked = pod.is_file() and re.search(r'"minCudaVersion":\s*"(\d+\.\d+)"', read_text(pod))
    if not (demanded and asked and MajorMinor.parse(asked[1]) < demanded):
        return ""
    return (
        f"the base image starts only on hosts with CUDA {demanded} or later, but `{pod}` allows "
        f"{asked[1]}. Set `minCudaVersion` there to {demanded}, and remove the older versions "
        "from `allowedCudaVersions` in template.json"
    )


def gpus_for_test(engine: Engine, plan: Plan, machine: Host) -> tuple[list[str], str]:
    """The ids of the GPUs to give the container, or else why it gets none."""
    if not engine.is_local:
        if engine.has_nvidia_runtime():
            return ["all"], ""
        return [], "the remote engine has no NVIDIA runtime"
    # The container has its own system, and this machine's GPUs and driver.
    host = replace(machine, os="linux", glibc=None, musl=False, libcuda=None)
    if machine.os == "windows":
        host = replace(host, platforms=("wsl2",))
    if not host.gpus and not host.driver_fault:
        return [], "this machine has no GPU"
    if errors := errors_in([*judge_machine(host), *judge(plan.stack, host)]):
        return [], f"this machine cannot run the image's build: {errors[0].summary}"
    chosen = host.hidden_gpus or any(gpu.mig for gpu in host.gpus)
    return [gpu.uuid or str(gpu.index) for gpu in host.gpus] if chosen else ["all"], ""


def smoke_test_image(engine: Engine, image: str, gpus: list[str]) -> SmokeReport:
    command = ["python", str(HOME / "smoke.py"), "--json", "--expect-gpus=1" if gpus else "--cpu"]
    status, out = engine.run(image, command, gpus)
    if not (report := read_report(out)):
        raise OutsideError(
            f"`{image}` was built, but its smoke test ended with status {status} and no report",
            "the container's own output is above",
        )
    return report


def _mirror(plan: Plan) -> dict[str, str]:
    """The container has none of this machine's settings, so pass its index on."""
    indexes = choose_indexes(plan.index_url)
    index = indexes.configured
    values = {
        "PIP_INDEX_URL": index if index and index.startswith("http") else None,
        "PIP_TRUSTED_HOST": indexes.environ.get("UV_INSECURE_HOST"),
    }
    return {name: value for name, value in values.items() if value}


def _inspected(engine: Engine, image: str) -> dict[str, Any]:
    if found := engine.inspect(image):
        return found
    raise OutsideError(f"Docker reported success, but the image `{image}` does not exist")


def _digest(name: str, image: Mapping[str, Any]) -> str:
    if "@" in name:
        return name.partition("@")[2]
    known = dict(entry.split("@") for entry in image.get("RepoDigests") or ())
    repository = re.sub(r"^docker\.io/(library/)?", "", parse_repository_tag(name)[0])
    return str(known.get(repository, image["Id"]))
