"""`envfix run`: run a program in an environment, and explain or repair its failure.

Until the program fails, nothing slow is imported.
"""

import contextlib
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from envfix.environment.activation import read_settings
from envfix.environment.layout import Layout, read_layout
from envfix.errors import EnvfixError, InputError, RefusalError
from envfix.host.probes.limits import memory_limit, oom_kills, shm_bytes
from envfix.host.select import HostFlags
from envfix.system.invocation import envfix_command
from envfix.system.passthrough import Ended, pass_through
from envfix.system.secrets import redact, without_secret_values

if TYPE_CHECKING:
    from envfix.commands.fix import FixResult
    from envfix.logs import Diagnosis

_MOST_REPAIRS = 3
_KEPT_LOGS = 20
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126


@dataclass(frozen=True)
class RunOptions:
    command: Sequence[str]
    env: Path | None = None
    fix: bool = False
    yes: bool = False
    system: bool = False
    no_verify: bool = False
    flags: HostFlags = field(default_factory=HostFlags)
    pypi_only: bool = False
    index_url: str | None = None
    torch_index: str | None = None

    def __post_init__(self) -> None:
        if not self.command:
            raise InputError("there is no command to run", "write `envfix run -- python train.py`")
        if self.yes and not self.fix:
            raise InputError("`--yes` answers the question that `--fix` asks", "add `--fix`")


@dataclass(frozen=True)
class RunAttempt:
    returncode: int
    """Negative for a signal."""
    log: Path | None = None
    diagnosis: "Diagnosis | None" = None
    repair: "FixResult | None" = None
    error: EnvfixError | None = None
    """Why it could not be diagnosed or repaired."""

    @property
    def exit_code(self) -> int:
        return 128 - self.returncode if self.returncode < 0 else self.returncode

    def to_json(self) -> dict[str, Any]:
        error = self.error and {"message": self.error.message, "hint": self.error.hint}
        return {
            "exit_code": self.exit_code,
            "signal": _signal_name(self.returncode),
            "log": str(self.log) if self.log else None,
            "diagnosis": self.diagnosis.to_json() if self.diagnosis else None,
            "repair": self.repair.to_json() if self.repair else None,
            "error": error,
        }


@dataclass(frozen=True)
class RunResult:
    command: Sequence[str]
    env: Path
    attempts: Sequence[RunAttempt]

    @property
    def exit_code(self) -> int:
        return self.attempts[-1].exit_code

    def to_json(self) -> dict[str, Any]:
        attempts = [attempt.to_json() for attempt in self.attempts]
        return {
            "command": without_secret_values(envfix_command("run", "--", *self.command)),
            "env": str(self.env),
            **{key: attempts[-1][key] for key in ("exit_code", "signal", "diagnosis")},
            "attempts": attempts,
        }


def run(
    options: RunOptions,
    progress: Callable[[str], None] = lambda line: None,
    on_failure: Callable[[RunAttempt], None] = lambda attempt: None,
    on_plan: Callable[["FixResult"], None] = lambda planned: None,
    consent: Callable[["FixResult"], bool] = lambda planned: False,
    on_repair: Callable[[RunAttempt], None] = lambda attempt: None,
) -> RunResult:
    """Once the program has started, no failure of envfix's own takes the place of its exit code."""
    layout = read_layout(options.env or _likely_env(options.command[0]))
    attempts: list[RunAttempt] = []
    refuted: list[str] = []
    while True:
        kills, environ = oom_kills(), _activated(layout)
        ended = _start(options.command, environ, layout)
        attempt = RunAttempt(ended.returncode)
        if ended.returncode and not ended.stopped:
            attempt = _diagnosed(ended, kills, options, layout, environ)
            on_failure(attempt)
        if options.fix and (diagnosis := attempt.diagnosis):
            with _failure_kept() as failures:
                refuted += _undo_if_useless(attempts, diagnosis, layout, progress)
                if len(attempts) == _MOST_REPAIRS:
                    raise RefusalError(f"the command still fails after {_MOST_REPAIRS} repairs")
                if diagnosis.repairable:
                    from envfix.commands.fix import FixOptions, repair

                    shared = _passed_on(options, "yes", "system", "no_verify")
                    asked = FixOptions(layout.name, diagnosis=diagnosis, refuted=refuted, **shared)
                    attempt = replace(attempt, repair=repair(asked, progress, on_plan, consent))
            attempt = replace(attempt, error=next(iter(failures), None))
            on_repair(attempt)
        attempts.append(attempt)
        if not (attempt.repair and attempt.repair.status == "repaired"):
            return RunResult(options.command, layout.name, attempts)
        progress("Running the command again")


def _likely_env(program: str) -> Path | None:
    """The program's own venv, the active environment, or else the one that `setup` makes."""
    own = Path(program).parent.parent
    if os.path.dirname(program) and os.path.isfile(own / "pyvenv.cfg"):
        return own
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_DEFAULT_ENV", "base") != "base"
    return Path(".venv") if not active and os.path.isfile(".venv/pyvenv.cfg") else None


def _activated(layout: Layout) -> dict[str, str]:
    """The variables as the environment's activation would leave them, with a repair's settings."""
    environ = dict(os.environ)
    folder, path = str(layout.interpreter.parent), environ.get("PATH", os.defpath)
    if layout.kind != "system" or folder not in path.split(os.pathsep):
        first = path.partition(os.pathsep)[0] == folder
        environ["PATH"] = path if first else folder + os.pathsep + path
    if layout.kind != "system":
        environ["VIRTUAL_ENV" if layout.kind == "venv" else "CONDA_PREFIX"] = str(layout.prefix)
        environ.pop("PYTHONHOME", None)
    return read_settings(layout).applied(environ)


def _start(command: Sequence[str], environ: dict[str, str], layout: Layout) -> Ended:
    try:
        return pass_through(command, environ)
    except OSError as cause:
        absent = isinstance(cause, FileNotFoundError) and not os.path.exists(command[0])
        reason = f"it is not in `{layout.name}` or on `PATH`" if absent else cause.strerror
        script = f"write `envfix run -- python {command[0]}`" * command[0].endswith(".py")
        error = InputError(f"cannot run `{command[0]}`: {reason}", script)
        error.exit_code = _NOT_FOUND if absent else _NOT_EXECUTABLE  # as a shell answers
        raise error from cause


def _diagnosed(
    ended: Ended, kills: int | None, options: RunOptions, layout: Layout, environ: dict[str, str]
) -> RunAttempt:
    from envfix.commands.diagnose import DiagnoseOptions, diagnose

    observed = "".join(f"\n[envfix run] {line}" for line in _observed(ended.returncode, kills))
    text = ended.output.decode(errors="replace").removesuffix("\n") + observed + "\n"
    attempt = RunAttempt(ended.returncode, _saved(text))
    with _failure_kept() as failures:
        asked = DiagnoseOptions(
            text=text, env=layout.name, environ=environ, saved_as=attempt.log, **_passed_on(options)
        )
        return replace(attempt, diagnosis=diagnose(asked).diagnosis)
    return replace(attempt, error=failures[0])


def _passed_on(options: RunOptions, *more: str) -> dict[str, Any]:
    """The options that `diagnose` and `fix` both take, and these."""
    keys = ("flags", "pypi_only", "index_url", "torch_index", *more)
    return {key: getattr(options, key) for key in keys}


def _observed(returncode: int, kills_before: int | None) -> Iterator[str]:
    """What a pasted log never has. It goes into the saved log, where the rules read it."""
    if kills := (oom_kills() or 0) - (kills_before or 0):
        limit = memory_limit()
        at_limit = f", at a limit of {limit >> 20} MiB" if limit else ""
        yield f"cgroup oom_kill count rose by {kills}{at_limit}"
    elif kills_before is not None:
        yield "cgroup oom_kill count did not rise"
    if shm := shm_bytes():
        yield f"/dev/shm has {shm[0] >> 20} MiB, of which {shm[1] >> 20} MiB are free"
    if name := _signal_name(returncode):
        yield f"the command died with signal {name}"
    else:
        yield f"the command exited with code {returncode}"


def _signal_name(returncode: int) -> str | None:
    if returncode >= 0:
        return None
    return next((s.name for s in signal.Signals if s == -returncode), str(-returncode))


def _saved(text: str) -> Path | None:
    """For `envfix fix --log`. Only its owner can read it, and older logs make room for it."""
    from platformdirs import user_cache_path

    folder = user_cache_path("envfix", appauthor=False) / "runs"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for old in sorted(folder.glob("*.log"))[: -_KEPT_LOGS + 1]:
            old.unlink(missing_ok=True)
        descriptor, path = tempfile.mkstemp(".log", time.strftime("%Y%m%d-%H%M%S-"), folder)
        with open(descriptor, "w", encoding="utf-8", newline="") as file:
            file.write(without_secret_values(redact(text)))
    except OSError:
        return None
    return Path(path)


def _undo_if_useless(
    earlier: Sequence[RunAttempt],
    diagnosis: "Diagnosis",
    layout: Layout,
    progress: Callable[[str], None],
) -> Sequence[str]:
    """Take the last repair back if the same clash has come again. Returns its requirements."""
    last = earlier[-1] if earlier else RunAttempt(0)
    clash = last.diagnosis.clash if last.diagnosis else None
    if not (last.repair and clash and clash == diagnosis.clash):
        return ()
    from envfix.commands.fix import FixOptions, fix

    fix(FixOptions(layout.name, undo=True), progress)
    progress("The command failed in the same way, so the last repair was undone")
    return last.repair.requirements


@contextlib.contextmanager
def _failure_kept() -> Iterator[list[EnvfixError]]:
    """Put a failure of envfix's own into the list, instead of raising it."""
    failures: list[EnvfixError] = []
    try:
        yield failures
    except EnvfixError as error:
        failures.append(error)
    except Exception as error:
        if os.environ.get("ENVFIX_DEBUG"):
            raise
        failures.append(EnvfixError(f"envfix failed unexpectedly: {type(error).__name__}: {error}"))
