"""Run the smoke script on an environment's interpreter and read its report."""

import atexit
import functools
import json
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from envfix.errors import InputError, OutsideError
from envfix.smoke.parts.job import JobError, find_job
from envfix.smoke.parts.report import render
from envfix.smoke.parts.text import HANDOVER_LINE, ending
from envfix.smoke.script import framework_flags, smoke_script
from envfix.system import process

# The script enforces its own limits. This one is for an interpreter that never gets that far.
_LAST_RESORT_SECONDS = 7200.0
_LAST_RESORT_TIMEOUTS = 40
_ERROR_LINES = 10


@dataclass(frozen=True)
class Check:
    name: str
    device: str
    status: Literal["pass", "warn", "fail", "skip"]
    detail: str
    output: str = ""
    """What was printed while the check passed."""


@dataclass(frozen=True)
class SmokeReport:
    verdict: Literal["verified", "cpu-only", "failed"]
    checks: tuple[Check, ...]
    torch: Mapping[str, str | None] | None = None
    """`version`, `cuda`, `cudnn` and `nccl`; None when torch does not import."""
    devices: Mapping[str, str] = field(default_factory=dict)
    """The GPUs that were tested: `cuda:0` -> its name and architecture."""
    hint: str = ""
    workaround: Mapping[str, str] = field(default_factory=dict)
    """The environment variables with which a failed allreduce passed."""
    cluster: Mapping[str, Any] | None = None
    """The nodes of a job and how they differ; None for one machine."""

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "SmokeReport":
        """Read what the script printed. The `smoke.py` in an older image has fewer keys."""
        given: dict[str, Any] = {
            one.name: data[one.name] for one in fields(cls) if one.name in data
        }
        given["checks"] = tuple(Check(**check) for check in data["checks"])
        return cls(**given)

    def to_json(self) -> dict[str, Any]:
        return {"format": 1, **asdict(self), "checks": [asdict(check) for check in self.checks]}

    def lines(self) -> list[str]:
        """The text that the script prints without `--json`."""
        return render(self.to_json())


def rank_in_job(insist: bool = False) -> int | None:
    """This process's rank in a job of `torchrun` or `srun`, or with `insist` of any launcher."""
    try:
        job = find_job(insist)
    except JobError as error:
        raise InputError(str(error), "`--alone` tests only this machine") from error
    return job.rank if job else None


def run_smoke(
    python: Path,
    *,
    expect_gpus: int | None,
    cpu: bool = False,
    timeout: float | None = None,
    on_line: Callable[[str], None] | None = None,
    on_job_report: Callable[[SmokeReport], SmokeReport] | None = None,
    port: int | None = None,
    environ: Mapping[str, str] | None = None,
    frameworks: Sequence[str] | None = None,
    requirements: bool = True,
) -> SmokeReport:
    """Smoke-test the environment of `python`, passing progress lines to `on_line`.

    torch must see at least `expect_gpus` devices; with None the script asks the driver. `cpu`
    ignores GPUs. `timeout` is the limit in seconds for each check. `frameworks` must be installed
    (None asks for torch, unless another is there).

    With `on_job_report` it joins the launcher's job, in which rank 0 listens on `port`. The task
    that has the report passes it to that function while the others wait, because a launcher ends
    them all once one exits with an error. The others return only the verdict, which is that of
    the report that the function returns.
    """
    flags = ["--json", *framework_flags(frameworks)]
    flags += [] if requirements else ["--no-requirements"]
    if cpu:
        flags.append("--cpu")
    elif expect_gpus is not None:
        flags.append(f"--expect-gpus={expect_gpus}")
    if timeout is not None:
        flags.append(f"--timeout={timeout}")
    try:
        script = script_file()
    except OSError as error:
        raise OutsideError(f"cannot write the smoke script: {error}") from error
    if not on_job_report:
        return _run(python, [script, *flags, "--alone"], timeout, on_line, environ)
    handover = Path(tempfile.mkdtemp(dir=script.parent), "report.json")
    flags += ["--join", f"--handover={handover}", *([] if port is None else [f"--port={port}"])]

    def relay(line: str) -> None:
        if line == HANDOVER_LINE and (report := read_report(handover.read_text())):
            handover.rename(f"{handover}.{on_job_report(report).verdict}")
        elif on_line:
            on_line(line)

    return _run(python, [script, *flags], timeout, relay, environ)


@functools.cache
def script_file() -> Path:
    """The script as one file, which is written on first use and lasts as long as this process."""
    folder = tempfile.mkdtemp(prefix="envfix-smoke-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    script = Path(folder, "smoke.py")
    script.write_text(smoke_script(), encoding="utf-8")
    return script


def _run(
    python: Path,
    arguments: list[str | Path],
    timeout: float | None,
    on_line: Callable[[str], None] | None,
    environ: Mapping[str, str] | None,
) -> SmokeReport:
    limit = max(_LAST_RESORT_SECONDS, _LAST_RESORT_TIMEOUTS * (timeout or 0))
    try:
        finished = process.run([python, *arguments], timeout=limit, env=environ, on_line=on_line)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(
            f"cannot run `{python}`: {error.strerror or error}",
            "name a working Python 3.8 or newer, or make the environment again",
        ) from error
    report = read_report(finished.stdout)
    if report is not None:
        return report
    if finished.returncode is None:
        raise OutsideError(f"`{python}` did not finish the smoke test within {limit:g} s")
    output = (finished.stderr or finished.stdout).strip().splitlines()[-_ERROR_LINES:]
    summary = f"`{python}` could not run the smoke test: it {ending(finished.returncode)}"
    message = "\n".join([summary, *output])
    if "SyntaxError" in finished.stderr:
        raise InputError(message, "the smoke test needs Python 3.8 or newer")
    raise InputError(message) if finished.returncode == 2 else OutsideError(message)


def read_report(stdout: str) -> SmokeReport | None:
    """An environment's `sitecustomize` or `.pth` file can print before and after the script."""
    _, start, text = stdout.rpartition('{"format": 1, "verdict":')
    try:
        return SmokeReport.from_json(json.JSONDecoder().raw_decode(start + text)[0])
    except (ValueError, KeyError, TypeError):
        return None
