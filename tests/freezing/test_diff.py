"""`envfix diff`, and what `check` says of a venv that has drifted."""

import sys
from pathlib import Path

import pytest
from handmade import RTX_4090, RTX_5090, changes_in, commit, source_folder, summaries
from small_torch import plain, torch, torchvision
from user import UV

from envfix.errors import InputError
from envfix.freezing.freeze_file import read_freeze_file
from envfix.project.markers import environment

COMMIT = "0123456789abcdef0123456789abcdef01234567"
PIP_FREEZE = f"""\
distro-info===1.1build1
python-debian==0.1.43ubuntu1
Jinja2==3.1.4
numpy @ file:///croot/numpy/numpy-1.26.4-cp311-cp311-linux_x86_64.whl
six @ file:///tmp/build/six_1644875935023/work
tool @ git+https://me:${{UNSET}}@example.invalid/tool.git@{COMMIT}#subdirectory=python
-e git+https://example.invalid/lab.git@{COMMIT}#egg=lab
# Editable install with no version control (My_Project==0.1)
-e /work/my project
torch==2.5.1+cu124
"""


def go_back(env, result):
    path = f"{Path(UV).parent}:{env.user.env['PATH']}"
    for line in result["back"]:
        if line.startswith("envfix"):
            env.user.envfix(*line.split()[1:], "--no-verify").ok()
        else:
            env.user.run("sh", "-c", line, PATH=path).ok()


@pytest.mark.slow
def test_the_change_that_broke_it_comes_first_and_the_command_goes_back(env):
    hub = plain("zhub", "0.9").text("zhub/__init__.py", "Folder = 1\n")
    app = plain("app", "1.0", ["zhub"]).text("app/__init__.py", "from zhub import Folder\n")
    env.add(*torch("2.5.1"), torchvision("0.20.1"), plain("attrs", "1.0"), hub, app)
    env.user.write("before.txt", env.pip("freeze").out)
    env.freeze(*RTX_4090)
    env.rebuild()
    assert "drifted" not in summaries(env.user.json("check", "--env", "new", *RTX_4090))

    newer = (plain("zhub", "1.0").text("zhub/__init__.py", "Other = 1\n"), plain("attrs", "2.0"))
    env.publish(*newer, plain("extra", "1.0"), torchvision("0.21.0"))
    env.pip("install", "zhub==1.0", "attrs==2.0", "extra", root="new")
    found = env.diff("gpu-env", "new")
    assert changes_in(found) == [
        ("zhub", "0.9", "1.0"),
        ("attrs", "1.0", "2.0"),
        ("extra", None, "1.0"),
    ]
    assert "app 1.0 cannot be imported: it imports `zhub.Folder`" in summaries(found)
    said = env.user.envfix("check", "--env", "new", *RTX_4090).ok().out
    assert "attrs went from 1.0 to 2.0" in said
    assert "envfix diff gpu-env" in said
    go_back(env, found)
    assert env.diff("gpu-env", "new")["changes"] == []

    env.pip("install", "--no-deps", "torchvision==0.21.0", "attrs==2.0", "extra")
    found = env.diff("before.txt", ".venv", *RTX_4090)
    assert changes_in(found)[0] == ("torchvision", "0.20.1", "0.21.0")
    assert found["changes"][0]["faults"] == ["built-for-other-torch"]
    screen = env.user.envfix("diff", "before.txt", ".venv").out
    assert "Suspect   torchvision 0.20.1 -> 0.21.0" in screen
    go_back(env, found)
    assert env.diff("before.txt", ".venv")["changes"] == []

    (first,) = env.diff("gpu-env", ".venv", *RTX_5090)["changes"][:1]
    assert (first["package"], first["kind"], bool(first["faults"])) == ("gpu", "host", True)


def test_torch_comes_before_the_host_and_the_host_before_the_rest(env):
    env.index.add_torch("2.9.1", "2.10.0")
    for out, version, driver in (("a", "2.9.1", "570"), ("b", "2.10.0", "580")):
        env.index.add("attrs", version)
        flags = ("--gpu", "H100", "--driver", driver, "--out", out)
        env.user.envfix("resolve", f"torch=={version}", "attrs", *flags).ok()
    found = env.diff("a", "b")
    names = [name for name, _, _ in changes_in(found) if not name.startswith("nvidia-")]
    assert (names, found["back"]) == (["torch", "driver", "attrs"], ["envfix install a"])
    # `install` takes no plan of another name, and pip takes no plan at all.
    env.user.write("a/plan.previous.json", (env.user.folder / "a/plan.json").read_text())
    (command,) = env.diff("a/plan.previous.json", "b")["back"]
    assert command.startswith("pip install --no-deps --force-reinstall attrs==2.9.1 ")


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [("v1.1", "v1.10", False), ("v1", "v1", True), (COMMIT[:7], COMMIT, True)],
)
def test_only_a_commit_can_be_abbreviated(env, old, new, same):
    for name, revision in (("a.txt", old), ("b.txt", new)):
        env.user.write(name, f"tool @ git+https://example.invalid/tool.git@{revision}\n")
    assert (env.diff("a.txt", "b.txt")["changes"] == []) == same


def test_another_commit_and_an_edited_file_are_differences(env):
    repository = source_folder(env.user.folder / "tool", "tool")
    first = commit(repository)
    env.add(plain("patched", "1.0")).pip("install", f"git+{repository.as_uri()}")
    env.freeze()
    second = commit(repository)
    env.pip("install", "--reinstall", f"git+{repository.as_uri()}@{second}")
    env.replace("patched/__init__.py", b"changed = True\n")
    found = env.diff("gpu-env", ".venv")
    assert changes_in(found) == [
        ("patched", "1.0", "1.0 (edited: patched/__init__.py)"),
        ("tool", f"1.0 (git {first[:10]})", f"1.0 (git {second[:10]})"),
    ]
    go_back(env, found)
    assert env.diff("gpu-env", ".venv")["changes"] == []


def read(path, data):
    path.write_bytes(data)
    return read_freeze_file(path, environment("linux", "x86_64", "{}.{}".format(*sys.version_info)))


def test_a_freeze_file_reads_alike_however_it_was_saved(tmp_path):
    file = tmp_path / "freeze.txt"
    pins = read(file, PIP_FREEZE.encode())
    assert {name: pin.described(None) for name, pin in pins.items()} == {
        "distro-info": "1.1build1",
        "python-debian": "0.1.43ubuntu1",
        "jinja2": "3.1.4",
        "numpy": "1.26.4",
        "six": "/tmp/build/six_1644875935023/work",
        "tool": "git 0123456789",
        "lab": "editable, git 0123456789",
        "my-project": "0.1 (editable, /work/my project)",
        "torch": "2.5.1+cu124",
    }
    noise = "(venv) me@pod:~$ pip freeze\nUsing Python 3.11.9 environment at: .venv\nWARNING: x\n"
    for text, encoding in (
        (PIP_FREEZE.replace("\n", "\r\n"), "utf-16"),
        (PIP_FREEZE.replace(" ", "\xa0"), "utf-8"),
        (f"```\n{noise}{PIP_FREEZE}```", "utf-8-sig"),
        (PIP_FREEZE.replace("Jinja2==", "  \x1b[1mjinja2\x1b[0m == "), "utf-8"),
    ):
        assert read(file, text.encode(encoding)) == pins
    table = b"Package Version\n------- -------\nJinja2  3.1.4\n"
    assert read(file, table) == {"jinja2": pins["jinja2"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a==1\ntorch>=2\n", "freeze.txt:2: `torch>=2` names no exact version"),
        ("a==1\nA==2\n", "a is listed twice, as 1 and as 2"),
        ("# nothing\n", "lists no packages"),
        ("this is prose\n", "is not a requirement"),
    ],
)
def test_another_kind_of_file_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / "freeze.txt", text.encode())
