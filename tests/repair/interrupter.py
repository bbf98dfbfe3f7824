"""Stop a repair, and its undoing, before each change to a file; print the states that it ends in.

Usage: interrupter.py VENV kill|full-disk plain|container|two-disks
"""

import contextlib
import errno
import json
import os
import signal
import sys
from itertools import count
from pathlib import Path

from hosts import host
from snapshots import snapshot

from envfix.environment.audit import audit
from envfix.errors import OutsideError
from envfix.index.settings import choose_indexes
from envfix.repair.apply import apply_repair
from envfix.repair.planner import plan_repair
from envfix.repair.undo import last_repair, recover, roll_back

root, accident, disk = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
hosts, indexes = [host("A100")], choose_indexes()
before = audit(root, hosts)
layout = before.inventory.layout
repair = plan_repair(before, hosts, indexes, True, os.environ)
CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink", "os.chmod", "open")
real_replace = os.replace


def replace(source, target):
    crosses = (".envfix/" in str(source)) != (".envfix/" in str(target))
    if crosses and (disk == "two-disks" or (disk == "container" and os.path.isdir(source))):
        raise OSError(errno.EXDEV, "Invalid cross-device link")
    real_replace(source, target)


def stopped_at(step, work):
    """Whether the work, run in a child, was stopped before it had finished."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] != 0
    counter, struck = count(), []

    def watch(event, arguments):
        writes = event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)
        path = str(arguments[0])
        ours = str(root) in str(arguments) or (
            event in ("os.remove", "os.rmdir") and "/" not in path
        )
        if event in CHANGES and writes and ours and next(counter) == step:
            if accident == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            struck.append(step)
            raise OSError(errno.ENOSPC, "No space left on device", path)

    sys.addaudithook(watch)
    with contextlib.suppress(OutsideError):
        work()
    os._exit(len(struck))


def state():
    files = {
        name: entry for name, entry in snapshot(root).items() if not name.startswith(".envfix")
    }
    return files, (root / ".envfix/repairs/1/done.json").exists()


def apply():
    assert not apply_repair(repair, before, hosts, indexes, os.environ, None, str).no_better


def undo():
    roll_back(last_repair(layout))


os.replace = replace
old = state()
apply()
new = state()
undo()
ends = []
for work in (apply, undo):
    for step in count():
        if work is undo and state() == old:
            apply()
        stopped = stopped_at(step, work)
        recover(layout)
        ends.append("old" if state() == old else "new" if state() == new else f"neither at {step}")
        if not stopped:
            break
        if work is apply and ends[-1] == "new":
            undo()
json.dump({"ends": ends, "differ": old != new, "left": (root / ".envfix").exists()}, sys.stdout)
