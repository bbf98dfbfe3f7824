"""The Slurm batch script that runs `envfix verify` on every node of a job."""

import math
from collections.abc import Sequence
from pathlib import Path

from envfix.errors import InputError
from envfix.recipes.templates import fill

_LEAST_MINUTES = 60
# A hang, its retries with each transport off, and the search for its node each take one limit.
_LIMITS_IN_A_RUN = 24


def render_sbatch(
    envfix: Sequence[str],
    python: Path,
    nodes: int,
    gpus_per_node: int,
    timeout: float | None,
    port: int | None,
) -> str:
    """`envfix` is the command that starts envfix on a node. With no GPUs it tests the CPU."""
    if any("\r" in word or "\n" in word for word in (*envfix, str(python))):
        raise InputError("a path with a line break cannot go into a batch script")
    flags = ["--require-gpu" if gpus_per_node else "--cpu"]
    flags += [f"--timeout={timeout:g}"] if timeout else []
    flags += [f"--port={port}"] if port else []
    return fill(
        "slurm/verify.sbatch",
        envfix=envfix,
        python=str(python),
        flags=flags,
        nodes=nodes,
        gpus=gpus_per_node,
        minutes=max(_LEAST_MINUTES, math.ceil((timeout or 0) * _LIMITS_IN_A_RUN / 60)),
    )
