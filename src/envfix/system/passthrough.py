"""Run a program as if envfix were not there, while keeping the two ends of what it prints.

The program stays in envfix's process group and reads its standard input, so job control and
prompts work as usual. Only its output passes through a pipe, or a pseudo-terminal if it was going
to a terminal.
"""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from envfix.system.signals import SignalForwarder

if sys.platform != "win32":
    import fcntl
    import termios

_HEAD_BYTES, _TAIL_BYTES, _PIPE_BYTES = 2**18, 2**22, 2**20
_GATHER_SECONDS = 0.02
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Ended:
    returncode: int
    """Negative for a signal."""
    output: bytes
    """The start and the end of both streams."""
    stopped: bool
    """Someone told it to stop, or stopped reading it."""


class _Ends:
    def __init__(self) -> None:
        self._head, self._lock = bytearray(), threading.Lock()
        self._tail: deque[bytearray] = deque([bytearray()], _TAIL_BYTES // _HEAD_BYTES)
        self._cut = False

    def add(self, data: bytes) -> None:
        with self._lock:
            for start in range(0, len(data), _HEAD_BYTES):
                if len(self._tail[-1]) >= _HEAD_BYTES:
                    self._cut |= len(self._tail) == self._tail.maxlen
                    self._tail.append(bytearray())
                part = self._head if len(self._head) < _HEAD_BYTES else self._tail[-1]
                part += data[start : start + _HEAD_BYTES]

    def text(self) -> bytes:
        with self._lock:
            gap = b"\n[envfix run] the middle of the output was not kept\n" * self._cut
            return b"".join([self._head, gap, *self._tail])


class _Relay(threading.Thread):
    """Copies from a new pipe or pseudo-terminal to `target`."""

    def __init__(self, target: int, ends: _Ends, finished: int) -> None:
        super().__init__(daemon=True)
        self._target, self._ends, self._finished = target, ends, finished
        self.terminal = sys.platform != "win32" and os.isatty(target)
        self.broken = False
        self._source, self.inlet = os.openpty() if self.terminal else os.pipe()
        if self.terminal:
            modes = termios.tcgetattr(target)
            modes[1] &= ~termios.OPOST  # the real terminal translates the line ends
            termios.tcsetattr(self.inlet, termios.TCSANOW, modes)
            self.resize()
        elif sys.platform == "linux":
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._source, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def resize(self) -> None:
        with contextlib.suppress(OSError):
            size = fcntl.ioctl(self._target, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self._source, termios.TIOCSWINSZ, size)

    def run(self) -> None:
        try:
            self._copy()
        except OSError:
            self.broken = True  # closing the source passes that on to the program
        finally:
            os.close(self._source)

    def _copy(self) -> None:
        left = 2 * _PIPE_BYTES
        while True:
            if sys.platform != "win32":
                ready = _ready([self._source, self._finished])
                if self._finished in ready and (self._source not in ready or left <= 0):
                    # What the program left in the background must be able to go on writing.
                    subprocess.Popen(
                        ["cat"], stdin=self._source, stdout=self._target, stderr=subprocess.DEVNULL
                    )
                    return
            try:
                data = os.read(self._source, _PIPE_BYTES)
            except OSError:  # how a pseudo-terminal says that every writer is gone
                return
            if not data:
                return
            self._ends.add(data)
            self._write(memoryview(data))
            if sys.platform == "win32":
                continue
            if self._finished in ready:
                left -= len(data)
            elif not self.terminal and len(data) < _PIPE_BYTES // 32:
                # Waking up for every line would slow a chatty program down.
                _ready([self._finished], _GATHER_SECONDS)

    def _write(self, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(self._target, data) :]
            except BlockingIOError:
                select.select([], [self._target], [])


def _ready(descriptors: list[int], timeout: float | None = None) -> list[int]:
    return select.select(descriptors, [], [], timeout)[0]


def pass_through(command: Sequence[str], environ: Mapping[str, str]) -> Ended:
    """Raises OSError when the program cannot be started."""
    program = shutil.which(command[0], path=environ.get("PATH")) or command[0]
    ends, (finished, finishing) = _Ends(), os.pipe()
    # One channel for both keeps their order where they go to the same place.
    targets = (1,) if os.path.sameopenfile(1, 2) else (1, 2)
    relays = [_Relay(target, ends, finished) for target in targets]
    forwarder = SignalForwarder([relay.resize for relay in relays if relay.terminal])
    try:
        with forwarder.listening():
            try:
                child = subprocess.Popen(
                    command,
                    executable=program,
                    env=environ,
                    stdout=relays[0].inlet,
                    stderr=relays[-1].inlet,
                    close_fds=False,
                    preexec_fn=_dying_with_parent(),
                )
                forwarder.attach(child)
            finally:
                for relay in relays:
                    os.close(relay.inlet)
                    relay.start()
            child.wait()
    finally:
        os.close(finishing)
        for relay in filter(_Relay.is_alive, relays):
            relay.join(2 if sys.platform == "win32" else None)
        os.close(finished)
    stopped = forwarder.told_to_stop or any(relay.broken for relay in relays)
    return Ended(child.returncode, ends.text(), stopped)


def _dying_with_parent() -> Callable[[], object] | None:
    """SIGKILL cannot be forwarded, but Linux can be asked to pass it on."""
    if sys.platform != "linux":
        return None
    import ctypes

    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
