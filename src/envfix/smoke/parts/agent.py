"""Each task of a job runs an Agent, which tests its GPUs and joins collectives as rank 0 orders."""

from __future__ import annotations

import argparse
import collections
import contextlib
import glob
import hashlib
import os
import re
import socket
import sys
from pathlib import Path
from typing import Any

from envfix.smoke.parts.connection import BEAT_SECONDS, Connection, listen
from envfix.smoke.parts.job import ClusterJob, can_open
from envfix.smoke.parts.machine import MachineTest
from envfix.smoke.parts.pool import Pool
from envfix.smoke.parts.task import Group
from envfix.smoke.parts.text import progress

_COMMON_SETTINGS = r"NCCL_(?!DEBUG|HOSTID|COMM_ID|TOPO_DUMP|GRAPH_DUMP)\w+"


class Agent:
    def __init__(
        self, job: ClusterJob, connection: Connection, options: argparse.Namespace
    ) -> None:
        self._job = job
        self._connection = connection
        self._options = options
        self._orders: collections.deque[dict[str, Any]] = collections.deque()
        self._doing = ""

    def serve(self) -> str:
        """Follow orders to the end, and return the job's verdict."""
        self._connection.send(hello=_introduction(self._job))
        try:
            return self._obey()
        except OSError as error:
            self._connection.send(error=f"cannot run the checks ({error})")
            raise

    def _obey(self) -> str:
        with contextlib.ExitStack() as stack:
            while (order := self._next_order())["do"] != "end":
                if order["do"] == "test":
                    pool = Pool(self._options.timeout, self._options.cpu)
                    stack.callback(pool.close)
                    pool.should_stop = self._should_stop
                    test = MachineTest(pool, self._announce)
                    test.run(self._options)
                    stack.callback(pool.finish)
                    devices = [worker.device for worker in test.workers if test.connects]
                    self._reply(report=test.report(), devices=devices, facts=_machine_facts())
                elif order["do"] == "regroup":
                    self._begin("a new import of torch")
                    fault = test.regroup(order["switches"])
                    with listen([0]) as probe:
                        port = probe.getsockname()[1]
                    self._reply(fault=fault, port=port)
                elif order["do"] == "run":
                    self._begin(f"{order['name']} across the nodes")
                    group = Group(**order["group"])
                    group.store = group.store or self._address_of_rank_0()
                    outcomes = pool.ask(test.workers, order["name"], group)
                    self._reply(outcomes=[vars(outcome) for outcome in outcomes])
        return str(order["verdict"])

    def _next_order(self) -> dict[str, Any]:
        while not self._orders:
            self._listen(BEAT_SECONDS)
        return self._orders.popleft()

    def _should_stop(self) -> bool:
        self._listen(0)
        return bool(self._orders)

    def _listen(self, seconds: float) -> None:
        self._connection.beat(doing=self._doing)
        self._orders.extend(
            message for message in self._connection.receive(seconds) if "do" in message
        )

    def _begin(self, step: str) -> None:
        self._doing = step
        self._connection.send(doing=step)

    def _announce(self, name: str) -> None:
        self._begin(name)
        if self._job.rank == 0:
            progress(name)

    def _reply(self, **reply: Any) -> None:
        self._doing = ""
        self._connection.send(doing="", reply=reply)

    def _address_of_rank_0(self) -> str:
        return self._connection.socket.getpeername()[0] if self._job.rank else "127.0.0.1"


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def _introduction(job: ClusterJob) -> dict[str, Any]:
    # Where Slurm binds one GPU to each task, all call theirs 0, but each can open another device.
    devices = [node for node in sorted(glob.glob("/dev/nvidia[0-9]*")) if can_open(node)]
    return {
        "rank": job.rank,
        "name": node_name(),
        "node": _machine_id() if job.node is None else str(job.node),
        "local_tasks": job.local_tasks,
        "view": " ".join([os.environ.get("CUDA_VISIBLE_DEVICES", "all"), *devices]),
    }


def _machine_id() -> str:
    """Machines can share a name, and taking two for one would leave one untested."""
    boot = ""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256(ascii((node_name(), boot)).encode()).hexdigest()[:12]


def _machine_facts() -> dict[str, Any]:
    granted = os.environ.get("SLURM_GPUS_ON_NODE") or os.environ.get("LOCAL_WORLD_SIZE", "")
    driver = None
    with contextlib.suppress(OSError):
        text = Path("/proc/driver/nvidia/version").read_text(errors="replace")
        driver = re.search(r"NVRM version:.*?\s(\d+\.\d+(?:\.\d+)?)\s", text)
    return {
        "python": "{}.{}.{}".format(*sys.version_info),
        "driver": driver[1] if driver else None,
        "settings": {k: v for k, v in os.environ.items() if re.fullmatch(_COMMON_SETTINGS, k)},
        "granted": int(granted) if granted.isdecimal() else None,
    }
