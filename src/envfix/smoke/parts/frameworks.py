"""Checks of packages other than torch. Each runs in a new process, before torch takes the GPUs."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Callable, Sequence

from envfix.smoke.parts.cuda_frameworks import (
    check_ctranslate2,
    check_cupy,
    check_jax,
    check_onnxruntime,
    check_tensorflow,
)
from envfix.smoke.parts.imports import needs_gpu
from envfix.smoke.parts.task import NotOfferedError, Task

# To test another framework, add its import name and its check here. The check is reported as
# `framework-NAME`, and runs wherever that module is installed. It imports the framework inside the
# function and computes on the CPU, or on every GPU if `task.on_gpu`. It lists the GPUs that it
# used in `task.facts["gpus"]`, as {"cuda:0": "name (sm_90)"}: only these make a run `verified`.
FRAMEWORKS: dict[str, Callable[[Task], str]] = {
    "jax": check_jax,
    "tensorflow": check_tensorflow,
    "cupy": check_cupy,
    "onnxruntime": check_onnxruntime,
    "ctranslate2": check_ctranslate2,
}


def frameworks_to_test(required: Sequence[str] | None) -> list[str]:
    """Those that are required or installed. Where nothing is either, a missing torch is a fault."""
    names = [name for name in (*FRAMEWORKS, "torch") if name in (required or ()) or _exists(name)]
    return names if names or required is not None else ["torch"]


def _exists(module: str) -> bool:
    spec = importlib.util.find_spec(module)
    return bool(spec and spec.origin)  # A folder that an uninstall left behind has no origin.


def check_framework(task: Task) -> str:
    return FRAMEWORKS[task.module](task)


def check_module(task: Task) -> str:
    """Import one of the modules that `--import` names."""
    try:
        module = importlib.import_module(task.module)
    except Exception as error:
        if not task.on_gpu and needs_gpu([str(error), str(error.__cause__)]):
            raise NotOfferedError(f"it needs a GPU to be imported: {error}") from error
        raise
    return f"imported from {getattr(module, '__file__', None) or 'a namespace package'}"
