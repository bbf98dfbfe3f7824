"""What images and notebooks need to know of packages and of the platforms."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

from envfix.catalog.frameworks import gpu_frameworks
from envfix.model.plan import Package, Plan
from envfix.smoke.parts.frameworks import FRAMEWORKS
from envfix.system.urls import local_file


@cache
def platform_facts(name: str) -> Any:
    return json.loads((Path(__file__).parent / "data" / "platforms.json").read_bytes())[name]


def in_torch_layer(package: Package) -> bool:
    pattern = platform_facts("torch_layer")
    return not package.is_source and bool(re.fullmatch(pattern, package.name))


def smoke_test_uses_gpu(plan: Plan) -> bool:
    """Whether the plan has a package with which the smoke test computes on a GPU."""
    modules = {each.module for name, each in gpu_frameworks().items() if name in plan.stack.pins}
    on_cpu = {p.preloads.module for p in plan.packages if p.preloads and p.preloads.on_cpu}
    cuda_torch = plan.stack.torch and plan.stack.torch.cuda
    return not plan.cpu_only and bool(cuda_torch or (modules - on_cpu) & FRAMEWORKS.keys())


def remote_index(plan: Plan) -> str | None:
    """The plan's index, unless it is a folder that only this machine has."""
    return None if local_file(plan.index_url) else plan.index_url
