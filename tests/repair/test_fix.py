"""`envfix fix`, on small simulated wheels that really load or fail to."""

import json
import os
import pty
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import small_torch as small
from hosts import host
from native import library
from snapshots import snapshot
from user import UV

from envfix.environment.audit import audit
from envfix.index.settings import choose_indexes
from envfix.model.finding import Finding, errors_in
from envfix.model.remedy import Require
from envfix.repair.apply import apply_repair
from envfix.repair.planner import plan_repair
from envfix.smoke.runner import Check, SmokeReport
from envfix.system.locks import exclusive

RTX_5090 = ("--gpu", "RTX 5090", "--driver", "580")
HOSTS = [host("A100")]
NCCL = "nvidia/nccl/lib/libnccl.so.2"


@pytest.fixture
def env(bare):
    return bare.add(*small.torch())


@pytest.fixture
def broken(env):
    env.replace(NCCL, (env.site / NCCL).read_bytes()[:3000])
    return env


def asking(*remedies):
    return Finding("asked", "unknown", "error", "a log asks for it").about("log", remedies=remedies)


@pytest.fixture
def _in_process(user, pypi, monkeypatch):
    """Gives the test's own process the user's index and cache."""
    for name in ("UV_DEFAULT_INDEX", "UV_CACHE_DIR", "XDG_CONFIG_HOME", "XDG_CONFIG_DIRS"):
        monkeypatch.setenv(name, str(user.env[name]))


in_process = pytest.mark.usefixtures("_in_process")


def planned(env, finding, audited=True):
    """The repair for a further finding, with or without the audit's own."""
    found = audit(env.root, HOSTS, {})
    found = found if audited else replace(found, findings=())
    return plan_repair(found, HOSTS, choose_indexes(), True, {}, [finding])


def repaired(env, finding):
    found = audit(env.root, HOSTS, {})
    return apply_repair(planned(env, finding), found, HOSTS, choose_indexes(), {}, None, str)


def changes(result):
    return [(c["action"], c["name"], c["new"]) for c in result.ok().json["changes"]]


def test_a_healthy_one_is_left_byte_for_byte_with_no_word_to_an_index(env):
    before = snapshot(env.root)
    assert "nothing to repair" in env.fix("--yes").ok().out
    assert (snapshot(env.root), env.index.requests) == (before, [])


def test_it_shows_the_repair_and_changes_nothing_unless_told_to(broken):
    before = snapshot(broken.root)
    shown = broken.fix("--dry-run").ok().out
    assert all(
        text in shown for text in ("cut short", "reinstall nvidia-nccl-cu12 2.21.5", "Download")
    )
    refused = broken.fix()
    assert (refused.code, "pass `--yes`" in refused.err) == (1, True)
    assert snapshot(broken.root) == before


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "repaired"), [("y", True), ("", False)])
def test_on_a_terminal_it_asks(broken, answer, repaired):
    ours, theirs = pty.openpty()
    os.write(ours, f"{answer}\n".encode())
    command = [sys.executable, "-m", "envfix", "fix", "--env", broken.root, "--no-verify"]
    variables = {name: str(value) for name, value in broken.user.env.items() if value}
    done = subprocess.run(command, stdin=theirs, env=variables, capture_output=True, text=True)
    os.close(ours), os.close(theirs)
    assert "[y/N]" in done.stderr
    assert broken.imports() == repaired


def test_a_repair_its_backup_and_its_undoing(broken):
    before, cache = snapshot(broken.root), snapshot(broken.user.env["UV_CACHE_DIR"])
    shown = broken.fix("--yes").ok().out
    assert broken.imports()
    assert all(text in shown for text in ("--undo", "--drop-backup", "envfix resolve torch==2.5.1"))
    unpacked = {name: entry for name, entry in cache.items() if name.startswith("archive")}
    assert unpacked.items() <= snapshot(broken.user.env["UV_CACHE_DIR"]).items()
    assert "nothing to repair" in broken.fix("--yes").ok().out
    broken.index.status = 500
    assert "reinstall nvidia-nccl-cu12" in broken.fix("--undo").ok().out
    assert snapshot(broken.root) == before
    assert broken.fix("--undo").code == 1


def test_dropping_the_backup(broken):
    broken.user.write("requirements.txt", "torch\n")
    assert broken.fix("--yes", "--json").ok().json["keep"].startswith("envfix pin")
    assert broken.fix("--drop-backup", "--json").ok().json["backup_bytes"] > 3000
    assert not (broken.root / ".envfix").exists()
    assert broken.imports()


def test_repairs_are_undone_last_first(broken):
    states = [snapshot(broken.root)]
    broken.fix("--yes").ok()
    (broken.site / "torch/nn/functional.py").unlink()
    states.append(snapshot(broken.root))
    assert changes(broken.fix("--yes", "--json")) == [("reinstall", "torch", "2.5.1")]
    assert str(broken.root) in (broken.root / "bin/torchrun").read_text()
    broken.fix("--undo").ok()
    assert snapshot(broken.root) == states[1]
    broken.fix("--undo").ok()
    assert states[0].keys() - snapshot(broken.root).keys() == {
        f"{broken.site.relative_to(broken.root)}/torch/nn/functional.py"
    }


def test_undo_refuses_to_destroy_what_came_later(broken):
    broken.fix("--yes").ok()
    broken.add(small.nccl("2.27.5"))
    later = snapshot(broken.root)
    assert "was removed or replaced" in broken.fix("--undo").err
    assert snapshot(broken.root) == later


def test_the_wheel_that_collides_is_removed(env):
    env.add(small.nccl("2.14.3", 11))
    assert changes(env.fix("--yes", "--json")) == [
        ("reinstall", "nvidia-nccl-cu12", "2.21.5"),
        ("remove", "nvidia-nccl-cu11", None),
    ]
    assert env.imports()
    assert (env.site / "nvidia/__init__.py").exists()


def test_absent_and_unfit_requirements_are_put_back(env):
    packages = env.packages()
    env.add(small.nccl("2.18.1"))
    env.user.run(UV, "pip", "uninstall", "--python", env.root, "nvidia-cudnn-cu12").ok()
    env.fix("--yes").ok()
    assert (env.imports(), env.packages()) == (True, packages)


def test_a_companion_moves_to_match_torch(env):
    env.publish(small.torchvision("0.20.1")).add(small.torchvision("0.21.0"))
    assert changes(env.fix("--yes", "--json")) == [("replace", "torchvision", "0.20.1")]
    assert env.imports("torchvision")


def test_torch_moves_when_another_package_holds_the_companion(env):
    env.publish(small.torchvision("0.20.1"), *small.torch("2.6.0"))
    env.add(small.torchvision("0.21.0"), small.plain("detector", "1.0", ["torchvision>=0.21"]))
    assert changes(env.fix("--yes", "--json", "--pypi-only"))[0] == ("replace", "torch", "2.6.0")
    assert env.imports("torchvision")


def test_numpy_moves_to_match_torch(bare):
    bare.publish(small.plain("numpy", "1.26.4")).add(
        *small.torch(numpy=1), small.plain("numpy", "2.1.0")
    )
    assert changes(bare.fix("--yes", "--json")) == [("replace", "numpy", "1.26.4")]


@pytest.mark.slow
def test_a_cpu_build_becomes_the_same_version_for_the_gpu(bare):
    bare.publish(*small.torch(), *small.torch("2.7.1"), small.torchvision("0.20.1"))
    bare.add(*small.torch("2.5.1+cpu"), small.torchvision("0.20.1", "+cpu"))
    before = snapshot(bare.root)
    result = bare.fix("--yes", "--json")
    assert changes(result)[0] == ("replace", "torch", "2.5.1")
    assert (bare.packages()["torchvision"], bare.imports("torchvision")) == ("0.20.1", True)
    assert [link["target"] for link in result.json["links"]] == ["cuda_nvrtc"]
    bare.fix("--undo").ok()
    assert snapshot(bare.root) == before


@pytest.mark.slow
def test_a_library_that_an_advisory_moves_leaves_torch_alone(bare):
    bare.publish(small.nccl("2.31.2")).add(*small.torch("2.7.1+cu128"))
    two = ("--gpu", "2x RTX 5090", "--driver", "580")
    assert changes(bare.fix("--yes", "--json", host=two)) == [
        ("replace", "nvidia-nccl-cu12", "2.31.2")
    ]
    assert bare.fix("--yes", "--json", host=two).ok().json["status"] == "nothing-to-change"


def test_a_torch_whose_folder_is_gone(env):
    shutil.rmtree(env.site / "torch")
    assert changes(env.fix("--yes", "--json")) == [("reinstall", "torch", "2.5.1")]
    assert env.imports()


def test_one_torch_unpacked_over_another(bare):
    bare.add(*small.torch("2.6.0")).publish(*small.torch())
    shutil.rmtree(bare.site / "torch")
    shutil.unpack_archive(small.torch()[0].path, bare.site, "zip")
    assert changes(bare.fix("--yes", "--json")) == [("reinstall", "torch", "2.5.1")]
    assert [info.name for info in bare.site.glob("torch-*")] == ["torch-2.5.1.dist-info"]


@pytest.mark.slow
def test_the_variant_changes_before_the_version(bare):
    bare.publish(*small.torch("2.7.1+cu128")).add(*small.torch("2.7.1"))
    size = small.torch("2.7.1+cu128")[0].path.stat().st_size
    assert bare.fix("--dry-run", "--json", host=RTX_5090).ok().json["download_bytes"] == size
    assert changes(bare.fix("--yes", "--json", host=RTX_5090))[0] == (
        "replace",
        "torch",
        "2.7.1+cu128",
    )
    assert bare.imports()


@pytest.mark.slow
def test_the_version_changes_to_the_nearest_that_fits(env):
    env.publish(*small.torch("2.7.1+cu128"), small.torchvision("0.22.1", "+cu128"))
    env.add(small.torchvision("0.20.1"))
    small.extension(env.site / "myop/_C.so")
    result = env.fix("--yes", "--json", host=RTX_5090)
    assert (result.code, result.json["status"], result.json["rebuild"]) == (1, "repaired", ["myop"])
    assert (env.packages()["torch"], env.imports("torchvision")) == ("2.7.1+cu128", True)


def test_a_package_that_holds_torch_back_is_named(env):
    env.add(small.plain("trainer", "1.0", ["torch<2.6"]))
    before = snapshot(env.root)
    result = env.fix("--yes", host=RTX_5090)
    assert (result.code, "trainer needs `torch<2.6`" in result.err) == (1, True)
    assert snapshot(env.root) == before


def test_torch_2_5_0_ends_as_a_matching_2_5_1_set(bare):
    bare.reachable = False
    bare.publish(*small.torch(), small.torchvision("0.20.1"))
    bare.add(*small.torch("2.5.0"), small.torchvision("0.20.0"))
    assert changes(bare.fix("--yes", "--json")) == [
        ("replace", "torch", "2.5.1"),
        ("replace", "torchvision", "0.20.1"),
    ]
    assert (bare.site / "nvidia/nvrtc/lib/libnvrtc.so.12").exists()


def test_a_shadow_is_taken_out_by_the_activation_and_put_back_by_deactivate(env, tmp_path):
    folder = tmp_path / "it's $(a) `toolkit` *"
    shutil.copytree(small.nvjitlink("12.1.105").find("*.so.12").parent, folder)
    env.user.env["LD_LIBRARY_PATH"] = path = f"/first:{folder}:/last"
    before = snapshot(env.root)
    assert not env.imports()
    env.fix("--yes").ok()
    assert env.imports()
    script = ". .venv/bin/activate; printenv LD_LIBRARY_PATH; deactivate; printenv LD_LIBRARY_PATH"
    for shell in ("sh", "bash"):
        assert env.user.run(shell, "-c", script).ok().out.splitlines() == ["/first:/last", path]
    assert "activate the" in env.user.envfix("check", "--env", env.root, "--gpu", "A100").ok().out
    assert env.fix("--yes", "--json").ok().json["status"] == "nothing-to-change"
    env.fix("--undo").ok()
    assert snapshot(env.root) == before


def test_a_setting_that_a_log_asks_for(env):
    log = env.user.write(
        "crash.log",
        "node:11:11 [0] transport/p2p.cc:275 NCCL WARN Cuda failure 217 "
        "'peer access is not supported between these two devices'\n"
        "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275, "
        "unhandled cuda error\n",
    )
    assert env.fix("--yes", "--log", log, "--json").json["settings"]["set"] == {
        "NCCL_P2P_DISABLE": "1"
    }
    show = 'echo "${NCCL_P2P_DISABLE-unset}"'
    script = f". .venv/bin/activate; {show}; deactivate; {show}"
    assert env.user.run("sh", "-c", script).out.split() == ["1", "unset"]
    assert env.fix("--yes", "--log", log, "--json").ok().json["status"] == "nothing-to-change"


def test_a_log_that_blames_the_program_changes_no_package(env):
    log = env.user.write(
        "crash.log",
        'Traceback (most recent call last):\n  File "train.py", line 3, in <module>\n'
        "    main()\nKeyError: 'label'\n",
    )
    result = env.fix("--yes", "--log", log, "--json")
    assert (result.json["status"], len(result.json["steps"])) == ("nothing-to-change", 1)


def test_a_clash_is_settled_in_the_same_repair_that_replaces_torch(bare):
    bare.publish(small.Wheel("jars", "1.0").text("jars/__init__.py", "Lid = 1\n"), *small.torch())
    bare.add(small.plain("jars", "2.0"), *small.torch("2.5.1+cpu"))
    job = bare.user.write("job.py", "from jars import Lid\n")
    log = bare.user.write("crash.log", bare.user.run(bare.root / "bin/python", job).err)
    result = bare.fix("--yes", "--json", "--log", log)
    assert changes(result)[:2] == [("replace", "torch", "2.5.1"), ("replace", "jars", "1.0")]
    assert ("Lid" in result.json["changes"][1]["why"], result.json["steps"]) == (True, [])


def test_a_clash_that_is_left_to_the_user_is_not_called_proven(bare):
    bare.publish(small.Wheel("jars", "1.0").text("jars/__init__.py", "Lid = 1\n"))
    bare.add(small.plain("jars", "2.0"))
    bare.replace("jars-2.0.dist-info/INSTALLER", b"conda\n")
    job = bare.user.write("job.py", "from jars import Lid\n")
    log = bare.user.write("crash.log", bare.user.run(bare.root / "bin/python", job).err)
    result = bare.fix("--yes", "--json", "--log", log, "--set", "A=1")
    assert "conda installed jars" in result.json["steps"][0]["text"]
    assert (result.json["status"], result.json["proof"]) == ("repaired", None)
    assert result.code == 1  # the clash is still there, as the dry run said it would be


def test_a_setting_that_the_user_asks_for_stays_text(env):
    env.fix("--yes", "--set", "NCCL_SOCKET_IFNAME=$(touch ran) 'eth0").ok()
    script = ". .venv/bin/activate; printenv NCCL_SOCKET_IFNAME"
    assert env.user.run("sh", "-c", script).out == "$(touch ran) 'eth0\n"
    assert [env.fix("--set", bad).code for bad in ("A B=1", "HF_TOKEN=1", "A=1\n2")] == [2] * 3


def test_a_repair_that_leaves_it_no_better_is_rolled_back(env):
    unfit = small.plain("torchvision", "0.20.1")
    small.extension(unfit.folder / "torchvision/_C.so", "2.3.1")
    env.publish(unfit).add(small.torchvision("0.21.0"))
    before = snapshot(env.root)
    result = env.fix("--yes", "--json")
    assert (result.code, result.json["status"]) == (1, "rolled-back")
    message = result.json["error"]["message"]
    assert "after the repair, torchvision 0.20.1 was built for another torch" in message
    assert snapshot(env.root) == before


@in_process
def test_a_repair_that_turns_a_note_into_an_error_is_rolled_back(env):
    env.publish(small.nccl("2.18.1")).add(small.nccl("2.27.5"))
    before = snapshot(env.root)
    outcome = repaired(env, asking(Require("nvidia-nccl-cu12", "==2.18.1")))
    assert "2.18.1 is installed: torch does not load with it" in outcome.no_better
    assert snapshot(env.root) == before


@in_process
def test_a_repair_that_turns_an_error_into_a_note_is_kept(env):
    env.publish(small.nccl("2.27.5")).add(small.nccl("2.18.1"))
    repair = planned(env, asking(Require("nvidia-nccl-cu12", "==2.27.5")), audited=False)
    found = audit(env.root, HOSTS, {})
    repair = replace(repair, cures=tuple(errors_in(found.findings)))
    assert not apply_repair(repair, found, HOSTS, choose_indexes(), {}, None, str).no_better
    assert env.imports()


@in_process
def test_every_finding_has_its_say_on_the_version_of_a_package(bare):
    bare.publish(*(small.plain("numpy", version) for version in ("1.23.5", "1.26.4")))
    bare.add(*small.torch(numpy=1), small.plain("numpy", "2.1.0"))
    for specifier, version in (("<1.24", "1.23.5"), (">=2.1", "1.26.4")):
        repair = planned(bare, asking(Require("numpy", specifier)))
        assert list(repair.lines()) == [f"replace numpy 2.1.0 with {version}"]


def test_an_error_without_advice_is_still_left_to_the_user(env):
    (step,) = planned(env, asking()).steps
    assert (step.finding.rule, "no repair" in step.text) == ("asked", True)


@pytest.mark.parametrize(
    ("earlier", "later", "kept"),
    [
        ("fail fail", "pass fail", True),
        ("pass pass", "pass fail", False),
        ("fail fail", "fail fail", False),
    ],
)
def test_the_smoke_test_has_the_last_word(bare, earlier, later, kept):
    bare.reachable = False
    bare.add(*small.torch())
    reports = [
        SmokeReport(
            "failed", tuple(Check(n, "cpu", s, "") for n, s in zip("ab", text.split(), strict=True))
        )
        for text in (earlier, later)
    ]
    hosts, indexes = [host("A100")], choose_indexes()
    found = audit(bare.root, hosts, {})
    repair = plan_repair(found, hosts, indexes, True, {})
    outcome = apply_repair(repair, found, hosts, indexes, {}, lambda *_: reports.pop(0), str)
    assert (bare.site / "nvidia/nvrtc").exists() == (not outcome.no_better) == kept


@pytest.mark.parametrize("fault", [500, "cut", "garble"])
def test_a_download_that_fails_changes_nothing(broken, fault):
    before = snapshot(broken.root)
    broken.index.fault = lambda path: fault if path.endswith(".whl") else None
    assert broken.fix("--yes").code == 3
    assert snapshot(broken.root) == before


@pytest.mark.slow
def test_an_unfinished_repair_is_reported_and_then_rolled_back(broken):
    before = snapshot(broken.root)
    broken.fix("--yes").ok()
    journal = broken.root / ".envfix/repairs/1/done.json"
    journal.rename(journal.with_name("placing.json"))
    broken.user.envfix("resolve", "torch==2.5.1", "--gpu", "A100", "--driver", "580").ok()
    for command in ("check", "install"):
        result = broken.user.envfix(command, "--env", broken.root)
        assert (result.code, "has not finished" in result.text) == (1, True)
    assert "Rolled back" in broken.fix().err
    assert snapshot(broken.root) == before


def test_a_dry_run_of_undo_names_the_unfinished_repair_that_undo_would_take_back(broken):
    broken.fix("--yes").ok()
    journal = broken.root / ".envfix/repairs/1/done.json"
    journal.rename(journal.with_name("placing.json"))
    before = snapshot(broken.root)
    announced = broken.fix("--undo", "--dry-run", "--json").ok().json["undone"]
    assert snapshot(broken.root) == before
    assert announced == broken.fix("--undo", "--json").ok().json["undone"] != []


def test_two_runs_do_not_interleave(broken):
    with exclusive(broken.root):
        result = broken.fix("--yes")
    assert (result.code, "another envfix" in result.err, broken.imports()) == (3, True, False)


def as_prefix(env, conda):
    """Make the venv pass for a Python installation of its own."""
    real = Path(os.path.realpath(sys.executable))
    for name in ("pyvenv.cfg", *(f"bin/{path.name}" for path in env.root.glob("bin/*"))):
        (env.root / name).unlink()
    shutil.copy(real, env.root / "bin" / env.site.parent.name)
    (env.root / "bin/python").symlink_to(env.site.parent.name)
    for entry in Path(os.__file__).parent.iterdir():
        if entry.name not in ("site-packages", "EXTERNALLY-MANAGED"):
            (env.site.parent / entry.name).symlink_to(entry)
    if conda:
        (env.root / "conda-meta").mkdir()
    env.user.env["PYTHONNOUSERSITE"] = "1"


@pytest.mark.slow
def test_a_system_python_needs_its_flag_and_keeps_no_settings(broken):
    as_prefix(broken, conda=False)
    assert "`--system`" in broken.fix("--yes").err
    broken.fix("--yes", "--system").ok()
    broken.user.run(broken.root / "bin/python", "-c", "import torch").ok()
    old = small.nvjitlink("12.1.105").find("*.so.12").parent
    result = broken.fix("--yes", "--system", LD_LIBRARY_PATH=f"/kept:{old}")
    assert (result.code, "export LD_LIBRARY_PATH=/kept`" in result.out) == (1, True)


def test_no_step_by_hand_puts_back_a_folder_that_another_takes_out(env, tmp_path):
    as_prefix(env, conda=False)
    cudnn = library(tmp_path / "cuda/libcudnn_graph.so.9").parent
    jitlink = small.nvjitlink("12.1.105").find("*.so.12").parent
    steps = env.fix("--json", LD_LIBRARY_PATH=f"{cudnn}:/kept:{jitlink}").json["steps"]
    assert ["`export LD_LIBRARY_PATH=/kept`" in step["text"] for step in steps] == [True, True]


@pytest.mark.slow
def test_advice_on_condas_torchvision_keeps_torch_and_the_host_flags(env):
    env.add(small.torchvision("0.21.0"))
    as_prefix(env, conda=True)
    env.replace("torchvision-0.21.0.dist-info/INSTALLER", b"conda\n")
    (step,) = env.fix("--json").json["steps"]
    command = shlex.split(re.search(r"`envfix (resolve .*?)`", step["text"])[1])
    assert command[-4:] == ["--gpu", "A100", "--driver", "580"]
    assert env.user.json(*command)["pins"]["torchvision"].startswith("0.20.1")


def test_a_moved_or_copied_venv_is_reported(env):
    def moved(folder):
        return [
            f.summary for f in audit(folder, [host("A100")], {}).findings if f.rule == "venv-moved"
        ]

    copy, link = env.root.with_name("copy"), env.root.with_name("link")
    shutil.copytree(env.root, copy, symlinks=True)
    link.symlink_to(env.root)
    assert moved(env.root) == moved(link) == []
    assert f"copied from `{env.root}`" in moved(copy)[0]
    shutil.rmtree(env.root)
    assert f"moved from `{env.root}`" in moved(copy)[0]


@pytest.mark.slow
def test_in_a_conda_prefix_only_pips_files_are_touched(broken):
    as_prefix(broken, conda=True)
    (info,) = broken.site.glob("nvidia_nccl*")
    files = [str(path.relative_to(broken.root)) for path in (info / "METADATA", broken.site / NCCL)]
    record = broken.root / "conda-meta/nccl-2.21.5-0.json"
    record.write_text(json.dumps({"name": "nccl", "files": files}))
    broken.replace(f"{info.name}/INSTALLER", b"conda\n")
    before = snapshot(broken.root)
    result = broken.fix("--yes")
    assert (result.code, snapshot(broken.root) == before) == (1, True)
    assert f"conda install -p {broken.root} --force-reinstall nccl" in result.out

    record.unlink()
    broken.replace(f"{info.name}/INSTALLER", b"pip\n")
    old = small.nvjitlink("12.1.105").find("*.so.12").parent
    broken.fix("--yes", LD_LIBRARY_PATH=old).ok()
    script = '. "$0"/etc/conda/activate.d/*.sh && "$0/bin/python" -c "import torch"'
    broken.user.run("sh", "-c", script, broken.root, LD_LIBRARY_PATH=old).ok()
