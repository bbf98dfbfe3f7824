"""`envfix run` around real programs: invisible while they work, and of use when they fail."""

import fcntl
import json
import os
import shlex
import signal
import struct
import subprocess
import sys
import termios
import time
import venv

import pytest
from output_schema import schema_faults

from envfix.host.probes.limits import memory_limit, oom_kills

RUN = (sys.executable, "-m", "envfix", "run")


@pytest.fixture
def user(user):
    venv.create(user.folder / ".venv", symlinks=True)
    user.env["XDG_CACHE_HOME"] = user.folder / "cache"
    return user


def start(user, code, **streams):
    command = [*RUN, "--", "python", "-c", code]
    return subprocess.Popen(command, cwd=user.folder, env=user.environment(), **streams)


def test_the_streams_and_the_environment_are_the_commands(user):
    code = (
        "import sys; data = sys.stdin.buffer.read(); sys.stdout.buffer.write(data)\n"
        "sys.stderr.write(sys.prefix + '\\r50%')"
    )
    data = bytes(range(256)) * 40_000
    job = start(user, code, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    out, err = job.communicate(data)
    assert (job.returncode, out == data) == (0, True)
    assert err == f"{user.folder / '.venv'}\r50%".encode()


def test_a_terminal_stays_a_terminal_of_the_same_size(user):
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 33, 111, 0, 0))
    code = "import os; print(*map(os.isatty, (0, 1, 2)), *os.get_terminal_size(2))"
    assert start(user, code, stdin=terminal, stdout=terminal, stderr=terminal).wait() == 0
    assert os.read(screen, 100) == b"True True True 111 33\r\n"
    os.close(screen)
    os.close(terminal)


COUNTING = """
import signal, sys, time
seen = []
signal.signal(signal.SIGINT, lambda *_: seen.append(1))
print("ready", flush=True)
while not seen:
    time.sleep(0.01)
time.sleep(0.5)
sys.exit(10 + len(seen))
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once_and_gets_no_diagnosis(user, send):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    job = start(user, COUNTING, start_new_session=True, **pipes)
    job.stdout.readline()
    send(job.pid, signal.SIGINT)
    assert (job.communicate(timeout=120)[1], job.returncode) == (b"", 11)


def test_a_signal_that_comes_as_the_command_starts_is_passed_on(user):
    script = "trap 'exit 7' TERM; kill -TERM $PPID; while :; do sleep 0.05; done"
    result = user.run(*RUN, "--", "sh", "-c", script)
    assert (result.code, result.err) == (7, "")


def test_a_closed_pipe_ends_the_command_quietly(user):
    line = shlex.join([*RUN, "--", "yes"])
    result = user.run("bash", "-c", f"{line} | head -1; exit ${{PIPESTATUS[0]}}")
    assert (result.code, result.out, result.err) == (128 + signal.SIGPIPE, "y\n", "")


def test_a_process_left_in_the_background_neither_holds_envfix_nor_loses_its_output(user):
    script = "(while [ ! -e go ]; do sleep 0.05; done; echo late) &"
    job = user.start(*RUN, "--", "sh", "-c", script)
    assert job.wait() == 0
    user.write("go", "")
    assert job.communicate()[0] == "late\n"


def test_killing_envfix_kills_the_command(user):
    job = start(user, "import time; print(flush=True); time.sleep(600)", stdout=subprocess.PIPE)
    job.stdout.readline()
    job.kill()
    began = time.monotonic()
    job.communicate()
    assert time.monotonic() - began < 300


@pytest.mark.slow
def test_a_failure_keeps_its_code_and_is_explained_on_standard_error(user):
    code = (
        "import sys; print('step 1 TOKEN=hunter2222'); print('chatter\\n' * 1_500_000, end='')\n"
        "print('torch.OutOfMemoryError: CUDA out of memory', file=sys.stderr); sys.exit(7)"
    )
    result = user.run(*RUN, "--report", "report.json", "--", "python", "-c", code)
    assert result.code == 7
    assert result.out == "step 1 TOKEN=hunter2222\n" + "chatter\n" * 1_500_000
    assert "the GPU ran out of memory" in result.err
    report = json.loads((user.folder / "report.json").read_text())
    assert not schema_faults(["run"], report)
    assert (report["exit_code"], report["diagnosis"]["cause"]["category"]) == (7, "gpu-oom")
    (log,) = (user.folder / "cache").rglob("*.log")
    assert (log.stat().st_mode & 0o777, log.stat().st_size < 5 * 2**20) == (0o600, True)
    assert "hunter2222" not in log.read_text() + json.dumps(report)


def test_a_fatal_signal_is_passed_on_after_the_diagnosis(user):
    result = user.run(*RUN, "--", "sh", "-c", "kill -SEGV $$")
    assert result.code == -signal.SIGSEGV
    assert "crashed in native code" in result.err


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ((), 2, "no command to run"),
        (("--", "no-such-program"), 127, "`no-such-program`"),
        (("--yes", "--", "true"), 2, "add `--fix`"),
        (("--report", "absent/report.json", "--", "true"), 2, "cannot write the report"),
    ],
)
def test_what_cannot_start_says_why(user, arguments, code, message):
    result = user.envfix("run", *arguments)
    assert (result.code, message in result.err) == (code, True)


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/job/step", "", ("memory.events", "memory.max")),
        ("4:memory:/job/step", "memory", ("memory.oom_control", "memory.limit_in_bytes")),
    ],
)
def test_both_kinds_of_simulated_cgroup_are_read(user, line, folder, names):
    user.write("proc/self/cgroup", f"{line}\n")
    user.write(f"sys/fs/cgroup/{folder}/job/step/{names[0]}", "oom_kill_disable 0\noom_kill 3\n")
    user.write(f"sys/fs/cgroup/{folder}/job/step/{names[1]}", "max\n")
    user.write(f"sys/fs/cgroup/{folder}/job/{names[1]}", "4096\n")
    assert (oom_kills(user.folder), memory_limit(user.folder)) == (3, 4096)
