"""An interrupt ends a child process, even if it arrives while Popen holds its own lock."""

import os
import subprocess
import sys

import pytest

from envfix.extensions.parts.running import run_logged
from envfix.system import process

RUNNERS = {
    "a tool": lambda command, log: process.run(command),
    "a build": lambda command, log: run_logged(command, os.environ, log),
}


@pytest.mark.parametrize("runner", RUNNERS)
def test_an_interrupt_inside_wait_leaves_no_process(runner, tmp_path):
    children = []

    def interrupt_once_locked(frame, event, function):
        caller = frame.f_locals.get("self") if event == "c_return" else None
        if isinstance(caller, subprocess.Popen) and function.__name__ == "acquire":
            children.append(caller.pid)
            raise KeyboardInterrupt

    sys.setprofile(interrupt_once_locked)
    try:
        with pytest.raises(KeyboardInterrupt):
            RUNNERS[runner](["sleep", "20"], tmp_path / "log")
    finally:
        sys.setprofile(None)
    (child,) = children
    assert not os.path.exists(f"/proc/{child}")
