"""The command line."""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any, Callable, Sequence

from envfix.smoke.parts.agent import Agent, node_name
from envfix.smoke.parts.children import guard, serve
from envfix.smoke.parts.cluster import ClusterTest, stranded_report
from envfix.smoke.parts.connection import JobConnectionError, reach_rank_0
from envfix.smoke.parts.frameworks import FRAMEWORKS
from envfix.smoke.parts.job import ClusterJob, JobError, find_job
from envfix.smoke.parts.machine import MachineTest
from envfix.smoke.parts.pool import CHECK_SECONDS, GRACE_SECONDS, Pool
from envfix.smoke.parts.report import build_report, render
from envfix.smoke.parts.text import HANDOVER_LINE, note

_HANDOVER_SECONDS = 60.0


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Check that this Python environment computes correctly on every GPU.",
        epilog="Exit codes: 0 verified or cpu-only, 1 failed, 2 bad flags, 3 could not run.",
    )
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")
    parser.add_argument("--require-gpu", action="store_true", help="exit 1 if no GPU was tested")
    parser.add_argument(
        "--expect-gpus",
        type=int,
        metavar="N",
        help="fail unless torch sees at least N GPUs (default: ask the driver)",
    )
    parser.add_argument("--cpu", action="store_true", help="ignore GPUs and test on the CPU")
    parser.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"time limit for each check (default: {CHECK_SECONDS:g}, longer for the import)",
    )
    parser.add_argument(
        "--frameworks",
        type=lambda text: [name for name in text.split(",") if name != "none"],
        metavar="NAMES",
        help="the frameworks that must be installed, with commas between, or `none`; any others"
        " that are installed are tested too (default: torch, unless another one is installed)",
    )
    parser.add_argument(
        "--import",
        action="append",
        default=[],
        dest="imports",
        metavar="MODULE",
        help="also check that this module imports; repeatable",
    )
    parser.add_argument(
        "--no-requirements",
        action="store_true",
        help="do not import the requirements that the venv's plan was made for",
    )
    joining = parser.add_mutually_exclusive_group()
    joining.add_argument(
        "--alone", action="store_true", help="under torchrun or srun, test only this machine"
    )
    joining.add_argument(
        "--join",
        action="store_true",
        help="join any job that sets RANK, WORLD_SIZE and MASTER_ADDR",
    )
    parser.add_argument(
        "--port",
        type=int,
        help="where rank 0 waits for the other tasks (default: one from 20000 to 29999)",
    )
    parser.add_argument("--handover", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    known = ["torch", *FRAMEWORKS]
    if not set(options.frameworks or ()) <= set(known):
        parser.error(f"--frameworks takes `none` or some of these: {', '.join(known)}")
    if options.port is not None and not 0 < options.port < 65536:
        parser.error("--port must be from 1 to 65535")
    if options.expect_gpus is not None and options.expect_gpus < 0:
        parser.error("--expect-gpus cannot be negative")
    if options.timeout is not None and not 0 < options.timeout <= 1e6:
        parser.error("--timeout must be above 0 and at most 1000000")
    if not os.path.isfile(globals().get("__file__", "")):
        parser.error("save this script as a file first: it starts copies of itself")
    try:
        options.job = None if options.alone else find_job(options.join)
    except JobError as error:
        parser.error(f"{error}; `--alone` tests only this machine")
    return options


def main(arguments: Sequence[str], defaults: Sequence[str] = ()) -> int:
    if len(arguments) == 2 and arguments[0] in ("--worker", "--guard"):
        (serve if arguments[0] == "--worker" else guard)(arguments[1])
        return 0
    options = _parse([*defaults, *arguments])
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        verdict = _in_job(options.job, options) if options.job else _alone(options)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        hint = "the script must be able to start processes and write to the temporary folder"
        return _give_up(f"cannot run the checks: {error}", hint, options)
    except JobConnectionError as error:
        return _give_up(f"rank 0 {error}", "name a free port with `--port`", options)
    return 1 if verdict == "failed" or (options.require_gpu and verdict == "cpu-only") else 0


def _alone(options: argparse.Namespace) -> str:
    with contextlib.closing(Pool(options.timeout, options.cpu)) as pool:
        test = MachineTest(pool)
        test.run(options)
        pool.finish()
    return _publish(test.report(), options)


def _in_job(job: ClusterJob, options: argparse.Namespace) -> str:
    """No task leaves before the report is out: launchers end the others when one exits with 1."""
    if job.rank == 0:
        with contextlib.closing(ClusterTest(job, options)) as cluster:
            try:
                cluster.run()
            except SystemExit:
                _publish(cluster.report(), options, wait=None)
                raise
            verdict = _publish(cluster.report(), options, cluster.coordinator.pump)
            cluster.coordinator.dismiss(verdict)
        return verdict
    try:
        connection = reach_rank_0(job, job.ports(options.port), options.timeout or CHECK_SECONDS)
        with connection.socket:
            verdict = Agent(job, connection, options).serve()
    except JobConnectionError as error:
        if job.local_rank == 0:
            return _publish(stranded_report(job, str(error)), options)
        note(f"rank {job.rank}: rank 0 {error}")
        time.sleep(GRACE_SECONDS)  # For the first task on this node to print its report.
        verdict = "failed"
    else:
        if job.local_rank == 0:
            note(f"{node_name()}: rank 0 has the report; the job's verdict is {verdict}")
    if options.handover:
        print(json.dumps({**build_report([], None, {}), "verdict": verdict}))
    return verdict


def _publish(
    report: dict[str, Any],
    options: argparse.Namespace,
    wait: Callable[[], None] | None = functools.partial(time.sleep, 0.05),
) -> str:
    """Print the report, and return its verdict.

    A caller that shows the report itself names a file with `--handover`. When done, it adds its
    own verdict to the file's name, as it may find a failure in what the checks printed.
    """
    if options.require_gpu and report["verdict"] == "cpu-only":
        report["hint"] = "no GPU was tested, and `--require-gpu` asks for one"
    text = json.dumps(report) if options.json else "\n".join(render(report))
    encoding = sys.stdout.encoding or "ascii"
    print(text.encode(encoding, "replace").decode(encoding), flush=True)
    if options.handover and wait:
        Path(options.handover).write_text(json.dumps(report), encoding="ascii")
        note(HANDOVER_LINE)
        deadline = time.monotonic() + _HANDOVER_SECONDS
        while os.path.exists(options.handover) and time.monotonic() < deadline:
            wait()
        if os.path.exists(f"{options.handover}.failed"):
            return "failed"
    return str(report["verdict"])


def _give_up(message: str, hint: str, options: argparse.Namespace) -> int:
    note(f"error: {message}\nhint: {hint}")
    if options.json:
        print(json.dumps({"format": 1, "error": {"message": message, "hint": hint}}))
    return 3
