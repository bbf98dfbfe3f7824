"""Run child processes so that none outlives its time limit, an interrupt or envfix itself."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 1.0


@dataclass(frozen=True)
class Finished:
    returncode: int | None
    """None when the time limit ended it."""
    stdout: str
    stderr: str


def run(
    command: Sequence[str | Path],
    *,
    timeout: float | None = None,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    stdin: str = "",
    on_line: Callable[[str], None] | None = None,
    stop: threading.Event | None = None,
) -> Finished:
    """Run `command` in a process group of its own, passing each stderr line to `on_line`.

    Output goes to unnamed files: a process stuck inside a GPU driver cannot be killed, and would
    hold a pipe open for ever. Raises OSError when the program cannot be started. A thread
    sees no interrupt, so whoever waits for one passes that on through `stop`.
    """
    deadline = None if timeout is None else time.monotonic() + timeout
    with tempfile.TemporaryFile("a+b") as out, tempfile.TemporaryFile("a+b") as err:
        child = subprocess.Popen(
            [str(part) for part in command],
            stdin=subprocess.PIPE,
            stdout=out,
            stderr=err,
            env=env,
            cwd=cwd,
            start_new_session=True,
        )
        shown = 0
        try:
            assert child.stdin is not None
            with contextlib.suppress(BrokenPipeError), child.stdin:
                child.stdin.write(stdin.encode())
            while child.returncode is None and (deadline is None or time.monotonic() < deadline):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(_POLL_SECONDS)
                if stop and stop.is_set():
                    raise InterruptedError
                if on_line:
                    lines, end, _ = _read(err, shown).rpartition(b"\n")
                    shown += len(lines + end)
                    for line in lines.decode(errors="replace").splitlines():
                        on_line(line)
            returncode = child.returncode
        finally:
            _end_group(child)
        return Finished(
            returncode, _read(out).decode(errors="replace"), _read(err).decode(errors="replace")
        )


def _read(file: IO[bytes], start: int = 0) -> bytes:
    file.seek(start)
    return file.read()


def _end_group(child: "subprocess.Popen[bytes]") -> None:
    if sys.platform == "win32":
        child.kill()
        return
    for signum in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signum)
        _reap(child)


def _reap(child: "subprocess.Popen[bytes]") -> None:
    """`child.wait` will not do: an interrupt inside it can leave its lock held for good."""
    deadline = time.monotonic() + _GRACE_SECONDS
    with contextlib.suppress(ChildProcessError):
        while child.returncode is None and time.monotonic() < deadline:
            ended, status = os.waitpid(child.pid, os.WNOHANG)
            if ended:
                child.returncode = os.waitstatus_to_exitcode(status)
            else:
                time.sleep(0.01)
