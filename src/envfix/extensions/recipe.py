"""Write down how to compile a package for one torch and some hosts."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from envfix.catalog.drivers import embedded_chips, generations, toolkits
from envfix.catalog.packages import facts_of
from envfix.extensions.inspection import SourceTraits
from envfix.judge.kernels import named_gpus, runs
from envfix.model.component import Target, format_targets, parse_targets
from envfix.model.host import Host
from envfix.model.recipe import BuildRecipe, Toolchain
from envfix.model.torch_build import TorchBuild
from envfix.model.versions import MajorMinor, within

# A build takes these from the recipe or from the chosen compilers, whatever the shell has.
_OUR_VARIABLES = {"CUDA_HOME", "CUDA_PATH", "MAX_JOBS", "PATH", "HOME", "PYTHONPATH", "TMPDIR"}


def toolchain_for(torch: TorchBuild, pins: Mapping[str, str], hosts: Sequence[Host]) -> Toolchain:
    """Without a GPU among the hosts, it is for C++ alone."""
    cuda = torch.cuda if any(host.gpus for host in hosts) else None
    values = {
        "cuda": cuda,
        "toolkit": pins.get("cuda-toolkit", f"{cuda}.*"),
        "conda_cpu": _table()["conda_cpu"][torch.arch],
    }
    nvcc = _row("nvcc", "cuda", str(cuda or 0))
    return Toolchain(
        torch=torch.name,
        cuda=str(cuda) if cuda else None,
        targets=_arch_list(hosts, cuda) if cuda else (),
        standard=standard_of(torch),
        gcc=tuple(spec.format(**values) for spec in _table()["gcc"]),
        nvcc=tuple(spec.format(**values) for spec in nvcc["value"]),
        nvcc_from=nvcc["from"],
    )


def can_fetch_nvcc(cuda: MajorMinor) -> bool:
    return bool(_row("nvcc", "cuda", str(cuda))["value"])


def standard_of(torch: TorchBuild) -> str:
    return str(_row("standard", "torch", str(torch.version))["value"])


def asks_for_older_cxx(traits: SourceTraits, torch: TorchBuild) -> bool:
    """torch adds its own standard only to a build that names none."""
    return bool(traits.standards) and max(traits.standards) < standard_of(torch)


def build_tools(name: str, traits: SourceTraits, torch: str) -> list[str]:
    """The requirements of a build, torch aside. `torch` is its release."""
    imported = [
        package for module, package in _table()["imports"].items() if module in traits.imports
    ]
    declared = [*traits.build_requires, *facts_of(name).build_requires]
    return [*_table()["tools"], *imported, *declared, _row("setuptools", "torch", torch)["value"]]


def recipe_for(
    name: str,
    traits: SourceTraits,
    toolchain: Toolchain,
    hosts: Sequence[Host],
    requires: Sequence[str],
    given: Mapping[str, str],
) -> BuildRecipe:
    """`requires` are the pinned `build_tools`, and `given` the user's own variables."""
    facts, kernels = facts_of(name), {}
    # Packages that follow flash-attn's setup.py download a wheel unless they are told not to.
    variables = {each: "TRUE" for each in traits.variables if each.endswith("_FORCE_BUILD")}
    if toolchain.cuda:
        cuda = MajorMinor.parse(toolchain.cuda)
        variables |= {"FORCE_CUDA": "1", "TORCH_CUDA_ARCH_LIST": ";".join(toolchain.targets)}
        values = _target_values(toolchain.targets, facts.build_targets, cuda)
        variables |= {key: value.format(**values) for key, value in facts.build_env.items()}
        gpus = dict(gpu for host in hosts for gpu in named_gpus(host))
        kernels = {gpu: _usable(capability, cuda, hosts) for gpu, capability in gpus.items()}
    variables |= given
    return BuildRecipe(
        toolchain,
        tuple(requires),
        dict(sorted(variables.items())),
        reads=tuple(v for v in traits.variables if v not in {*variables, *_OUR_VARIABLES}),
        kernels=kernels,
        needs_kernels=(traits.builds_cuda or facts.compiles_cuda) and not facts.kernels_elsewhere,
        job_gb=facts.build_job_gb,
        force_standard=bool(traits.standards) and max(traits.standards) < toolchain.standard,
    )


def targets_of(toolchain: Toolchain) -> tuple[Target, ...]:
    names = []
    for entry in toolchain.targets:
        number = entry.removesuffix("+PTX").replace(".", "")
        names += [f"sm_{number}", *([f"ptx_{number}"] if entry.endswith("+PTX") else [])]
    return parse_targets(" ".join(names))


def _arch_list(hosts: Sequence[Host], cuda: MajorMinor) -> tuple[str, ...]:
    """For a GPU that this CUDA does not know: the nearest machine code that it runs, else PTX."""
    known = [c for c, row in generations().items() if (row.first_cuda or cuda) <= cuda]
    desktop = [c for c in known if c not in embedded_chips()]
    chosen: dict[MajorMinor, str] = {}
    for gpu in {capability for host in hosts for _, capability in named_gpus(host)}:
        native = [c for c in known if runs(Target(False, c, ""), gpu, cuda)]
        target = gpu if gpu in known else max(native or [c for c in desktop if c < gpu])
        chosen[target] = chosen.get(target) or ("" if native else "+PTX")
    return tuple(f"{target}{suffix}" for target, suffix in sorted(chosen.items()))


def _target_values(targets: Iterable[str], offered: str, cuda: MajorMinor) -> dict[str, str]:
    """What a row's `build_env` can name. `offered` are the only targets that a package knows."""
    gpus = [MajorMinor.parse(target.removesuffix("+PTX")) for target in targets]
    if choices := parse_targets(offered):
        nearest = (max((t for t in choices if runs(t, gpu, cuda)), default=None) for gpu in gpus)
        gpus = sorted({target.capability for target in nearest if target})
    numbers = ";".join(f"{gpu.major}{gpu.minor}" for gpu in gpus)
    return {"numbers": numbers, "dotted": ";".join(map(str, gpus)), "jobs": "{jobs}"}


def _usable(gpu: MajorMinor, cuda: MajorMinor, hosts: Sequence[Host]) -> str:
    """PTX counts only if every driver can compile it."""
    compiles = all(
        not host.driver or host.driver.at_least(toolkits()[cuda].native[host.driver_os])
        for host in hosts
    )
    every = (
        Target(ptx, capability, suffix)
        for ptx in ((False, True) if compiles else (False,))
        for capability in sorted({*generations(), gpu})
        for suffix, since in (("", 0), ("a", 9), ("f", 10))
        if capability.major >= since
    )
    return format_targets(tuple(target for target in every if runs(target, gpu, cuda)))


def _row(table: str, key: str, version: str) -> Any:
    return next(row for row in _table()[table] if within(version, row[key]))


@cache
def _table() -> Any:
    return json.loads((Path(__file__).with_name("data") / "toolchain.json").read_bytes())
