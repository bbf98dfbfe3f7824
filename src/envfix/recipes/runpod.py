"""The requests for RunPod's API (v2), with the GPU types and CUDA versions that a build runs on."""

from collections.abc import Sequence
from typing import Any

from envfix.catalog.drivers import toolkits
from envfix.catalog.gpus import find_gpu, is_mig_name
from envfix.errors import RefusalError
from envfix.judge import judge, judge_machine
from envfix.model.finding import Finding, errors_in
from envfix.model.host import Gpu, Host
from envfix.model.plan import Plan
from envfix.model.stack import Stack
from envfix.model.versions import Driver, MajorMinor
from envfix.recipes.facts import platform_facts
from envfix.recipes.support import doubts_in
from envfix.recipes.templates import fill, json_text

GPU_TYPES_FORMAT = 1
_NO_NAME = "YOUR-REGISTRY/gpu-env:latest"
_DISK_GB, _VOLUME_GB = 20, 50


def runpod_files(
    plan: Plan, image: str | None, base_cuda: MajorMinor | None
) -> tuple[dict[str, str], list[Finding]]:
    """`image` is the image's name. Its base image demands `base_cuda`."""
    stack = plan.stack
    jupyter = any(package.name == "jupyterlab" for package in plan.packages)
    common: dict[str, Any] = {
        "name": (image or _NO_NAME).rpartition("/")[2].partition(":")[0],
        "image": image or _NO_NAME,
        "disk": _DISK_GB,
        "ports": ["22/tcp", *(["8888/http"] if jupyter else [])],
        "startSsh": True,
        "startJupyter": jupyter,
    }
    files, notes = {"image/start.sh": fill("runpod/start.sh")}, []
    if not image:
        summary = f"pod.json and template.json use the placeholder image name `{_NO_NAME}`"
        fix = "pass the real name with `--name`"
        notes.append(Finding("no-name", "none", "note", summary, fix))
    if not jupyter:
        fix = "add `jupyterlab` to the requirements if you want it"
        notes.append(Finding("no-jupyter", "none", "note", "the pod has no Jupyter", fix))
    pod: dict[str, Any] = {"cpu": platform_facts("runpod")["cpu"]}
    template: dict[str, Any] = {"category": "CPU"}
    if not plan.cpu_only:
        wanted = next(host.gpus for host in plan.hosts if host.gpus)
        offered = _offered(stack, len(wanted), base_cuda)
        chosen = _nearest(wanted[0], offered, stack)
        if not _same_model(wanted[0], chosen):
            summary = (
                f"pod.json asks for {chosen.name} because RunPod has no fitting {wanted[0].name}"
            )
            fix = "gpu-types.json lists RunPod's types that the build runs on"
            notes.append(Finding("other-gpu", "none", "note", summary, fix))
        versions = offered[chosen]
        volume = {"mounts": {"persistent": {"size": _VOLUME_GB, "path": "/workspace"}}}
        pod = {"gpu": {"id": chosen.name, "count": len(wanted), "minCudaVersion": versions[0]}}
        pod, template = pod | volume, {"category": "NVIDIA", **volume}
        # The template serves whichever of the plan's GPUs is chosen with it.
        each = [_cuda_versions(stack, host.gpus, base_cuda) for host in plan.hosts if host.gpus]
        shared = [version for version in versions if all(version in other for other in each)]
        template["allowedCudaVersions"] = shared or versions
        types = [{"id": gpu.name, "minCudaVersion": found[0]} for gpu, found in offered.items()]
        files["gpu-types.json"] = json_text({"format": GPU_TYPES_FORMAT, "gpu_types": types})
    files["pod.json"] = json_text(common | pod)
    files["template.json"] = json_text(common | template | {"public": False, "serverless": False})
    return files, notes


def _offered(stack: Stack, count: int, lowest: MajorMinor | None) -> dict[Gpu, list[str]]:
    """RunPod's GPU types that the build runs on, each with its CUDA versions."""
    gpus = [
        Gpu(name, model.capability)
        for name in platform_facts("runpod")["gpu_types"]
        if (model := find_gpu(name)) and (count == 1 or not is_mig_name(name))
    ]
    kinds = {gpu.capability: gpu for gpu in gpus}
    versions = {key: _cuda_versions(stack, (gpu,) * count, lowest) for key, gpu in kinds.items()}
    return {gpu: versions[gpu.capability] for gpu in gpus if versions[gpu.capability]}


def _cuda_versions(stack: Stack, gpus: Sequence[Gpu], lowest: MajorMinor | None) -> list[str]:
    """RunPod describes a host by the CUDA version that its driver came with."""
    versions = []
    for version, driver in _drivers().items():
        if lowest and version < lowest:
            continue
        host = Host(gpus=tuple(gpus), driver=driver)
        findings = [*judge(stack, host), *judge_machine(host)]
        # A host can be chosen, so one whose driver merely breaks `torch.compile` is left out too.
        old = any(f.category == "driver-too-old" and f.severity != "note" for f in findings)
        if not (old or errors_in(findings) or doubts_in(findings)):
            versions.append(str(version))
    return versions


def _drivers() -> dict[MajorMinor, Driver]:
    """Hosts also report versions that had no toolkit, such as 12.7: each is like the last."""
    drivers: dict[MajorMinor, Driver] = {}
    for version, toolkit in sorted(toolkits().items()):
        last = next(reversed(drivers), version)
        if last.major == version.major:
            drivers |= {
                MajorMinor(last.major, n): drivers[last] for n in range(last.minor, version.minor)
            }
        drivers[version] = toolkit.native["linux"]
    return drivers


def _nearest(wanted: Gpu, offered: dict[Gpu, list[str]], stack: Stack) -> Gpu:
    if not offered:
        raise RefusalError(
            f"none of RunPod's GPU types runs {stack.title}",
            "describe the pod, as in `--target runpod-h100`",
        )
    return max(
        offered,
        key=lambda gpu: (
            gpu.name == wanted.name,
            _same_model(wanted, gpu),
            gpu.capability == wanted.capability,
        ),
    )


def _same_model(wanted: Gpu, offered: Gpu) -> bool:
    """A name such as `H100` stands for a family."""
    one, other = find_gpu(wanted.name), find_gpu(offered.name)
    if not one or not other:
        return False
    return one.name == other.name or not set(one.pci_ids).isdisjoint(other.pci_ids)
