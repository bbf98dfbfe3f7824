"""No roll-back destroys what the user did after the repair, and files keep their owner."""

import contextlib
import json
import os
import random
import signal
import sys
from itertools import count

import pytest
import small_torch as small
from hosts import host
from snapshots import snapshot
from user import UV

from envfix.environment.audit import audit
from envfix.environment.layout import read_layout
from envfix.errors import RefusalError
from envfix.index.settings import choose_indexes
from envfix.repair.apply import apply_repair
from envfix.repair.planner import plan_repair
from envfix.repair.undo import last_repair, recover
from envfix.repair.undo import roll_back as take_back
from envfix.system.files import files_under, tree

NCCL = "nvidia/nccl/lib/libnccl.so.2"
HOSTS = [host("A100")]


@pytest.fixture
def broken(bare):
    bare.add(*small.torch())
    damage(bare)
    return bare


@pytest.fixture(params=["today's journal", "the first journals"])
def repaired(request, broken):
    broken.before = snapshot(broken.root)
    broken.fix("--yes", "--set", "A=1").ok()
    if request.param == "the first journals":
        path = broken.root / ".envfix/repairs/1/done.json"
        path.write_text(
            json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "files"})
        )
    return broken


def damage(env):
    env.replace(NCCL, (env.site / NCCL).read_bytes()[:3000])


def as_if_killed(env):
    journal = env.root / ".envfix/repairs/1/done.json"
    journal.rename(journal.with_name("placing.json"))


def outside_the_backup(env):
    return {k: v for k, v in snapshot(env.root).items() if not k.startswith(".envfix")}


def test_undo_names_the_edits_that_it_would_destroy_and_works_once_they_are_gone(repaired):
    init, added = repaired.site / "nvidia/nccl/__init__.py", repaired.site / "nvidia/nccl/mine.py"
    repaired.replace(init, b"PATCHED = True\n")
    added.write_text("mine")
    os.utime(added, (0, 0))  # as `mv` or `cp -p` leaves it
    later = snapshot(repaired.root)
    result = repaired.fix("--undo", "--json")
    assert result.code == 1
    assert result.json["changed_since"] == [f"`{init}` was edited", f"`{added}` was added"]
    assert snapshot(repaired.root) == later

    repaired.replace(init, b"")
    added.unlink()
    (init.parent / "__pycache__").mkdir()
    (init.parent / "__pycache__/__init__.cpython-311.pyc").touch()
    repaired.fix("--undo").ok()
    assert snapshot(repaired.root) == repaired.before


def test_recovery_leaves_alone_a_venv_that_the_user_has_mended(repaired):
    as_if_killed(repaired)
    reinstall = ("--python", repaired.root, "--reinstall", "nvidia-nccl-cu12==2.21.5")
    repaired.user.run(UV, "pip", "install", *reinstall).ok()
    mended = outside_the_backup(repaired)
    result = repaired.fix("--json").ok()
    assert "Did not roll back" in result.err
    (recovery,) = result.json["recovered"]
    assert recovery["changed_since"][0] == "nvidia-nccl-cu12 2.21.5 was installed"
    assert (outside_the_backup(repaired), repaired.imports()) == (mended, True)
    assert repaired.fix("--drop-backup", "--json").ok().json["backup_bytes"] > 3000


def test_recovery_says_what_it_rolled_back(repaired):
    as_if_killed(repaired)
    result = repaired.fix("--json")
    assert result.json["recovered"][0]["status"] == "rolled-back"
    assert "Rolled back a repair that had not finished (reinstall nvidia-nccl-cu12" in result.err
    assert snapshot(repaired.root) == repaired.before


def test_a_package_that_an_abandoned_repair_had_taken_out_is_named(broken):
    broken.fix("--yes").ok()
    as_if_killed(broken)
    broken.user.run(UV, "pip", "uninstall", "--python", broken.root, "nvidia-nccl-cu12").ok()
    result = broken.fix("--undo", "--json")
    assert (result.code, result.json["recovered"][0]["missing"]) == (1, ["nvidia-nccl-cu12"])


def prepared(env, monkeypatch):
    """A function that applies, in this process, the repair that the environment needs now."""
    for name in ("UV_DEFAULT_INDEX", "UV_CACHE_DIR", "XDG_CONFIG_HOME", "XDG_CONFIG_DIRS"):
        monkeypatch.setenv(name, str(env.user.env[name]))
    indexes, found = choose_indexes(env.index.url), audit(env.root, HOSTS, {})
    repair = plan_repair(found, HOSTS, indexes, True, {})
    return lambda smoke=None: repair and apply_repair(repair, found, HOSTS, indexes, {}, smoke, str)


def test_an_edit_during_the_smoke_test_survives_an_interrupt(broken, monkeypatch):
    mine = broken.site / "nvidia/nccl/mine.py"

    def smoke(python, environ):
        if (broken.site / NCCL).stat().st_size > 3000:
            mine.write_text("mine")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepared(broken, monkeypatch)(smoke)
    assert mine.read_text() == "mine"


def killed_at(step, work):
    """Run the work in a child, which is killed before its nth change to a file."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    counter = count()

    def watch(event, arguments):
        staging = event == "os.rename" and all("/new/" in str(path) for path in arguments[:2])
        if event in ("os.rename", "os.remove") and not staging and next(counter) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    try:
        work()
    finally:
        os._exit(0)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("seed", range(3))
def test_no_edit_of_the_users_ever_disappears(broken, monkeypatch, seed):
    """A repair may move an edit into its backup. A roll-back may not even do that."""
    chance, layout, edits, history = random.Random(seed), read_layout(broken.root), {}, []
    package, versions = broken.site / "nvidia/nccl", ("2.21.5", "2.18.1")
    broken.publish(*map(small.nccl, versions))

    def in_place():
        return {
            mark for mark, path in edits.items() if path.is_file() and mark in path.read_bytes()
        }

    def edit():
        path = package / chance.choice(["__init__.py", "lib/libnccl.so.2", "mine.py", "lib/mine"])
        mark = b"# edit %d\n" % len(history)
        path.parent.mkdir(parents=True, exist_ok=True)
        old = path.read_bytes() if path.exists() else b""
        path.unlink(missing_ok=True)
        path.write_bytes(old + mark)
        edits[mark] = path

    def pip():
        before = in_place()
        wanted = f"nvidia-nccl-cu12=={chance.choice(versions)}"
        broken.user.run(UV, "pip", "install", "--python", broken.root, "--reinstall", wanted)
        for mark in before - in_place():  # the user's own doing
            del edits[mark]

    def repair(step=None):
        roll_back(lambda: recover(layout))
        package.joinpath("lib/libnccl.so.2").unlink(missing_ok=True)
        for mark in [m for m, path in edits.items() if path.name == "libnccl.so.2"]:
            del edits[mark]
        apply = prepared(broken, monkeypatch)
        apply() if step is None else killed_at(step, apply)

    def roll_back(work):
        before, infos = in_place(), {p: p.stat().st_ino for p in broken.site.glob("*nccl*/RECORD")}
        work()
        assert before <= in_place(), history
        if history[-2:-1] == ["pip"]:  # nor is what pip installed taken out again
            assert infos.items() <= {p: p.stat().st_ino for p in infos if p.exists()}.items(), (
                history
            )

    def undo():
        with contextlib.suppress(RefusalError):
            if not recover(layout):
                take_back(last_repair(layout))

    actions = {
        "repair": repair,
        "killed repair": lambda: repair(chance.randrange(2, 8)),
        "edit": edit,
        "pip": pip,
        "undo": lambda: roll_back(undo),
        "killed undo": lambda: roll_back(lambda: killed_at(chance.randrange(12), undo)),
    }
    for _ in range(4):
        steps = [chance.choice(["repair", "killed repair"])]
        steps += chance.choices(["edit", "pip", "killed undo"], [3, 1, 2], k=chance.randrange(3))
        for name in (*steps, "undo"):
            history.append(name)
            actions[name]()
            kept = b"".join(
                f.read_bytes() for f in files_under(broken.root / ".envfix") if f.is_file()
            )
            assert all(mark in kept for mark in edits.keys() - in_place()), history


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_root_repairs_another_users_venv_for_that_user(broken):
    broken.user.run("sh", "-c", "cp -a .venv own && rm -r .venv && mv own .venv").ok()
    broken.user.run("chown", "-hR", "1234:5678", broken.root).ok()
    (broken.site / "nvidia/nvrtc").unlink()
    broken.fix("--yes", "--set", "A=1").ok()
    assert {(p.lstat().st_uid, p.lstat().st_gid) for p in tree(broken.root)} == {(1234, 5678)}
    assert {path.lstat().st_uid for path in tree(broken.user.env["UV_CACHE_DIR"])} == {0}
