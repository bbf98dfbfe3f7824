"""`envfix verify`: run the smoke test, decide whether its verdict is enough, and find the cause."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from envfix.environment.fit import usable
from envfix.environment.locate import interpreter_of
from envfix.errors import InputError
from envfix.host.detect import detect_host
from envfix.model.host import Host
from envfix.smoke.runner import SmokeReport, rank_in_job, run_smoke
from envfix.system.files import write_atomically

if TYPE_CHECKING:
    from envfix.logs import Diagnosis

_LONGEST_TIMEOUT = 1e6


@dataclass(frozen=True)
class VerifyOptions:
    env: Path | None = None
    cpu: bool = False
    require_gpu: bool = False
    timeout: float | None = None
    """The limit of each check, in seconds."""
    alone: bool = False
    join: bool = False
    port: int | None = None

    def __post_init__(self) -> None:
        if self.timeout is not None and not 1 <= self.timeout <= _LONGEST_TIMEOUT:
            raise InputError(f"`--timeout` must be from 1 to {_LONGEST_TIMEOUT:.0f} seconds")
        if self.alone and self.join:
            raise InputError("`--alone` cannot be used with `--join`")

    def rank(self) -> int | None:
        """This process's rank in the job that it should join; None to test one machine."""
        return None if self.alone else rank_in_job(insist=self.join)


@dataclass(frozen=True)
class VerifyResult:
    report: SmokeReport
    missed_gpu: str = ""
    """Why a pass on the CPU is not enough; empty if it is."""
    diagnosis: "Diagnosis | None" = None
    """The cause of a failure, where the log rules know it."""

    @property
    def exit_code(self) -> int:
        return int(self.report.verdict == "failed" or bool(self.missed_gpu))

    def to_json(self) -> dict[str, Any]:
        return {
            **self.report.to_json(),
            "hint": self.missed_gpu or self.report.hint,
            "diagnosis": self.diagnosis.to_json() if self.diagnosis else None,
        }


@dataclass(frozen=True)
class SbatchResult:
    script: str
    path: Path | None
    exit_code = 0

    def to_json(self) -> dict[str, Any]:
        return {"script": self.script, "path": str(self.path) if self.path else None}


def verify(
    options: VerifyOptions,
    progress: Callable[[str], None] | None = None,
    on_job_report: Callable[[VerifyResult], None] | None = None,
) -> VerifyResult:
    """Test this machine or, under torchrun or srun, every node of the job.

    In a job, one task gets the full result. It is passed to `on_job_report` while the other tasks
    wait, because a launcher ends them all once one exits with an error.
    """
    python = interpreter_of(options.env)
    in_job = options.rank() is not None
    machine = detect_host(not options.cpu)
    if progress and not in_job:
        progress(f"Smoke-testing {python}")

    def result_of(report: SmokeReport) -> VerifyResult:
        return assess(report, _missed_gpu(report, machine, options.cpu, options.require_gpu))

    shown: list[VerifyResult] = []

    def hand_over(report: SmokeReport) -> SmokeReport:
        shown.append(result_of(report))
        if on_job_report:
            on_job_report(shown[0])
        return shown[0].report

    report = run_smoke(
        python,
        expect_gpus=_expected_gpus(machine),
        cpu=options.cpu,
        timeout=options.timeout,
        on_line=progress,
        on_job_report=hand_over if in_job else None,
        port=options.port,
    )
    return shown[0] if shown else result_of(report)


def smoke_test(
    python: Path,
    machine: Host,
    *,
    cpu: bool = False,
    require_gpu: bool = False,
    environ: Mapping[str, str] | None = None,
    frameworks: Sequence[str] | None = None,
    requirements: bool = False,
    progress: Callable[[str], None] | None = None,
) -> VerifyResult:
    """Test `python` on this machine alone, even inside a job. `machine` is what was detected.

    `frameworks` must be installed: pass `()` for a plan without torch. With `requirements`, the
    packages that the venv's plan was asked for must import.
    """
    if progress:
        progress(f"Smoke-testing {python}")
    report = run_smoke(
        python,
        expect_gpus=_expected_gpus(machine),
        cpu=cpu,
        environ=environ,
        frameworks=frameworks,
        requirements=requirements,
        on_line=progress,
    )
    return assess(report, _missed_gpu(report, machine, cpu, require_gpu))


def assess(report: SmokeReport, missed_gpu: str = "") -> VerifyResult:
    """Pass a report through the log rules, wherever the script ran."""
    if report.verdict != "failed" and not any(check.output for check in report.checks):
        return VerifyResult(report, missed_gpu)
    from envfix.commands.verify_cause import cause_of, with_output_judged

    report = with_output_judged(report)
    return VerifyResult(report, missed_gpu if report.verdict != "failed" else "", cause_of(report))


def sbatch(
    options: VerifyOptions,
    nodes: int | None = None,
    gpus_per_node: int | None = None,
    out: Path | None = None,
) -> SbatchResult:
    """The Slurm script that runs `verify` on every node. With `out` it is written there."""
    from envfix.recipes.sbatch import render_sbatch

    if options.alone:
        raise InputError("`--alone` cannot be used with `--sbatch`")
    if options.cpu and (gpus_per_node or options.require_gpu):
        raise InputError("`--cpu` cannot be used with `--gpus-per-node` or `--require-gpu`")
    script = render_sbatch(
        [sys.executable, "-m", "envfix"],
        interpreter_of(options.env),
        nodes or 2,
        0 if options.cpu else gpus_per_node or 1,
        options.timeout,
        options.port,
    )
    if out:
        write_atomically(out, os.fsencode(script))
    return SbatchResult(script, out)


def _expected_gpus(machine: Host) -> int | None:
    machine = usable(machine)
    # With a faulty driver the count means nothing; the script asks again and reports the fault.
    return None if machine.driver_fault else len(machine.gpus)


def _missed_gpu(report: SmokeReport, machine: Host, cpu: bool, require_gpu: bool) -> str:
    if report.verdict != "cpu-only":
        return ""
    if require_gpu:
        return "no GPU was tested, and `--require-gpu` asks for one"
    # A resumed pod or notebook can come back without its GPU.
    rented = {"runpod", "kaggle"} & set(machine.platforms)
    if rented and not cpu and report.torch and report.torch.get("cuda"):
        return "no GPU was tested, and this pod or notebook should have one"
    return ""
