"""Pass the signals that envfix gets on to the program that it runs, once each."""

import contextlib
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

_STOPPING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
_FORWARDED = (*_STOPPING, "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")


class SignalForwarder:
    """It listens before the program starts, so that it misses no signal."""

    def __init__(self, on_resize: Sequence[Callable[[], None]]) -> None:
        self._on_resize = on_resize
        self._child: subprocess.Popen[bytes] | None = None
        self._early: list[int] = []
        self.told_to_stop = False

    def attach(self, child: "subprocess.Popen[bytes]") -> None:
        self._child = child
        for signum in self._early:
            child.send_signal(signum)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        signums = [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]
        witness = _Witness(signums)

        def forward(signum: int, frame: object) -> None:
            self.told_to_stop |= signal.Signals(signum).name in _STOPPING
            to_the_whole_job = witness.saw(signum)
            if not self._child:
                self._early.append(signum)
            elif not to_the_whole_job:
                self._child.send_signal(signum)

        def resize(signum: int, frame: object) -> None:
            for call in self._on_resize:
                call()
            if self._child:
                self._child.send_signal(signum)

        handlers = {n: forward for n in signums if signal.getsignal(n) != signal.SIG_IGN}
        handlers |= {signal.SIGWINCH: resize} if self._on_resize else {}
        earlier = {signum: signal.signal(signum, handler) for signum, handler in handlers.items()}
        try:
            yield
        finally:
            for signum, handler in earlier.items():
                signal.signal(signum, handler)
            witness.close()


class _Witness:
    """Tells a signal for envfix alone from one for the whole job, which the program has had too.

    Ctrl-C, Slurm and Jupyter signal every process, and many programs take a second signal as an
    order to quit without saving. So an idle process blocks these signals, and /proc shows whether
    one is waiting for it.
    """

    def __init__(self, signums: list[int]) -> None:
        self._signums = signums
        self._process = self._start()

    def _start(self) -> "subprocess.Popen[bytes] | None":
        if sys.platform != "linux" or not shutil.which("cat"):
            return None
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._signums)
        try:
            return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def saw(self, signum: int) -> bool:
        if not self._process:
            return signum == signal.SIGINT  # most likely Ctrl-C
        time.sleep(0.05)  # the sender may still be going through the job's processes
        with contextlib.suppress(OSError, IndexError, ValueError):
            status = Path(f"/proc/{self._process.pid}/status").read_text()
            if int(status.split("ShdPnd:")[1].split()[0], 16) >> (signum - 1) & 1:
                self.close()
                self._process = self._start()
                return True
        return False

    def close(self) -> None:
        if self._process:
            self._process.communicate()
