"""Find the NCCL setting with which a failed allreduce passes."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Callable, Sequence

from envfix.smoke.parts.task import CheckOutcome

SWITCHES = {
    "NCCL_NVLS_ENABLE": ("0", "NVLink SHARP (look at the driver and the fabric manager)"),
    "NCCL_CUMEM_HOST_ENABLE": ("0", "cuMem host memory (a container may lack NUMA support)"),
    "NCCL_P2P_DISABLE": ("1", "peer-to-peer transfers between GPUs (look at ACS and the IOMMU)"),
    "NCCL_SHM_DISABLE": ("1", "shared memory (look at the size of /dev/shm)"),
    "NCCL_IB_DISABLE": ("1", "InfiniBand (look at `ibstat` and `ulimit -l`)"),
}
# The first two cost the least speed, and the later ones can hide their faults, so they go first.
# They share a try, because each try that hangs takes a whole time limit.
_FIRST_TRY = list(SWITCHES)[:2]
_TRIES = [_FIRST_TRY, *([name] for name in SWITCHES if name not in _FIRST_TRY)]


def find_workaround(
    passes_with: Callable[[Sequence[str]], bool], given: Sequence[str] = ()
) -> tuple[list[str] | None, str]:
    """Switch features off until it passes. Return the switches needed, and a sentence on them.

    None means that it never passed.
    The allreduce has just failed with the switches `given`, which stay on in every try.
    """
    off = {*given, *(name for name in SWITCHES if os.environ.get(name) == SWITCHES[name][0])}
    tries = [[name for name in names if name not in off] for names in _TRIES]
    if not any(tries):
        return None, "it was not tried again: every NCCL feature that a retry turns off is off"
    needed: list[str] = []
    for names in filter(None, tries):
        needed += names
        if passes_with([*given, *needed]):
            break
    else:
        return None, f"it also fails{with_switches([*given, *needed])}"
    # Each switch costs speed, so keep only those that it takes.
    for name in list(needed):
        fewer = [other for other in needed if other != name]
        if set(fewer) & set(names) and passes_with([*given, *fewer]):
            needed = fewer
    # A fault that comes and goes would give the credit to whichever switch was being tried.
    if passes_with(given):
        return [*given], "it passed when it was tried again unchanged, so the fault comes and goes"
    return [*given, *needed], f"it passes{with_switches([*given, *needed])}"


def as_settings(switches: Sequence[str]) -> dict[str, str]:
    return {name: value for name, (value, _) in SWITCHES.items() if name in switches}


def with_switches(switches: Sequence[str]) -> str:
    settings = " ".join(f"{name}={value}" for name, value in as_settings(switches).items())
    return f" with `{settings}`" if settings else ""


def noting(outcome: CheckOutcome, switches: Sequence[str]) -> CheckOutcome:
    """The outcome of a check that ran with these switches, saying so."""
    if outcome.status == "skip" or not switches:
        return outcome
    joint = "," if outcome.status == "pass" else "\nit ran"
    return replace(outcome, detail=outcome.detail + joint + with_switches(switches))


def advice_on(switches: Sequence[str]) -> str:
    faults = " and ".join(SWITCHES[name][1] for name in as_settings(switches))
    return f"run your jobs{with_switches(switches)}, which may be slower. The fault is in {faults}"
