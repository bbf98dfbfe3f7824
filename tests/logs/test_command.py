"""`envfix diagnose` as a user runs it."""

import shlex
import sys

import pytest
from logs.simulated import NO_KERNEL, OUT_OF_MEMORY, steps, traceback
from torch_envs import torch_python
from user import User

TOKEN = "hf_" + "aB3" * 11


@pytest.fixture
def user(tmp_path):
    return User(tmp_path)


def test_the_screen_and_a_next_command_that_works(user):
    user.write("crash.log", f"torch version: 2.5.1+cu124\n{traceback(NO_KERNEL)}")
    result = user.envfix("diagnose", "crash.log", "--gpu", "5090", "--driver", "575")
    assert result.code == 1
    assert "arch-unsupported, certain" in result.out
    assert f"line 4: {NO_KERNEL}" in result.out
    command = next(line for line in result.out.splitlines() if line.startswith("Next"))
    plan = user.envfix(*shlex.split(command)[2:], "--no-lock", "--json").ok().json
    assert (plan["torch"]["version"], plan["torch"]["variant"]) == ("2.7.1", "cu128")


@pytest.mark.parametrize(
    ("log", "command"),
    [
        ("ERROR: ResolutionImpossible", "clone/run resolve -r <your requirements>"),
        ("something went wrong", "clone/run run -- <your command>"),
    ],
)
def test_the_next_command_starts_as_this_one_did_and_keeps_its_placeholder(user, log, command):
    user.write("crash.log", log)
    assert (
        user.envfix("diagnose", "crash.log", "--json", ENVFIX_COMMAND="clone/run").json["command"]
        == command
    )


def test_json_from_standard_input(user):
    user.write("crash.log", OUT_OF_MEMORY)
    script = 'cat crash.log | "$0" -m envfix diagnose - --json'
    answer = user.run("sh", "-c", script, sys.executable).json
    assert (answer["format"], answer["others"]) == (1, [])
    assert (answer["cause"]["category"], answer["cause"]["confidence"]) == ("gpu-oom", "certain")
    assert answer["cause"]["fix"]["changes_packages"] is False


def test_a_good_run_exits_0(user):
    user.write("run.log", steps(4))
    assert "nothing in this log failed" in user.envfix("diagnose", "run.log").ok().out


@pytest.mark.parametrize(
    "arguments",
    [
        ["absent.log"],
        [],
        ["."],
        ["a.md", "--markdown"],
        ["a.md", "--gpu", "voodoo"],
        ["a.md", "--env", "nowhere"],
    ],
)
def test_bad_input(user, arguments):
    user.write("a.md", OUT_OF_MEMORY)
    result = user.envfix("diagnose", *arguments, "--json")
    assert result.code == 2
    assert result.json["error"]["message"]


@pytest.mark.parametrize("form", [[], ["--json"], ["--markdown"]])
def test_no_token_or_control_code_is_printed(user, form):
    codes = "\x1b]0;title\x07\x1b[2J\x9b\u202e&#27;&#x202e;"
    user.write(
        "a\x1b[2J.log",
        f"ValueError: {codes}bad {TOKEN} password=hunter22 at https://a:pw99@x.test/",
    )
    user.write("b.log", "waiting")
    text = user.envfix("diagnose", ".", *form).text
    assert "ValueError" in text
    for hidden in (
        TOKEN,
        "hunter22",
        "pw99",
        "title",
        "\x1b",
        "\x9b",
        "\u202e",
        "\\u202e",
        "\\u001b",
    ):
        assert hidden not in text


def test_markdown_has_no_value_of_a_secret(user):
    names = "WANDB_KEY=hunter AZURE_STORAGE_KEY=hunter DB_PASS='a hunter' SECRET_KEY_BASE=hunter"
    user.write("job.log", traceback(f"ValueError: bad settings {names}"))
    report = user.envfix("diagnose", "job.log", "--markdown").out
    assert "WANDB_KEY=***" in report
    assert "hunter" not in report


def test_markdown_names_nobody(user):
    user.write(
        "mlee/peer.log",
        "mlee@rack-b7:~/run$ torchrun fit.py\n  host      : trainer9.lab.example.org",
    )
    user.write(
        "mlee/job.log",
        traceback(
            "FileNotFoundError: /data/mlee/x on rack-b7, trainer9 and 10.2.3.4; "
            "ask ``` @ops or m.lee@example.org",
            file="/home/mlee/fit.py",
        ),
    )
    report = user.envfix("diagnose", "mlee", "--markdown").out
    assert "### `user-code` (likely)" in report
    assert "job.log:3: FileNotFoundError: /data/<user>/x on <host>" in report
    assert "````text" in report
    for name in ("mlee", "m.lee", "rack-b7", "trainer9", "10.2.3.4", "example.org"):
        assert name not in report


JOB = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
if dist.get_rank() == 1:
    os.kill(os.getpid(), 9) if sys.argv[1] == "kill" else torch.nn.Linear(3, 3)(torch.ones(4))
dist.all_reduce(torch.ones(4))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("how", "category"), [("raise", "user-code"), ("kill", "host-oom")])
def test_a_real_crash_under_torchrun(user, how, category):
    python = torch_python("2.5.1")
    user.write("job.py", JOB)
    launch = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
    user.write("crash.log", user.run(python, *launch, "--nproc-per-node=2", "job.py", how).text)
    answer = user.envfix("diagnose", "crash.log", "--env", python, "--json").json
    assert (answer["cause"]["category"], answer["cause"]["confidence"]) == (category, "likely")
    assert answer["facts"]["torch"] == "2.5.1+cu124"
