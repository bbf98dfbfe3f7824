"""Rank 0's view of the tasks: who has joined, who is still there, and what they reply."""

from __future__ import annotations

import collections
import contextlib
import re
import socket
import time
from dataclasses import dataclass, field
from typing import Any, Callable, Sequence

from envfix.smoke.parts.connection import Connection, JobConnectionError, greet
from envfix.smoke.parts.job import ClusterJob
from envfix.smoke.parts.pool import GRACE_SECONDS
from envfix.smoke.parts.text import listed, note

_REMINDER_SECONDS = 15.0
_PUMP_SECONDS = 0.05


@dataclass(eq=False)
class Peer:
    """The Agent of one task, as rank 0 sees it."""

    connection: Connection
    address: str
    rank: int = -1
    name: str = ""
    """Its node's name, which no other node of the job has."""
    node: str = ""
    local_tasks: int = 0
    view: str = ""
    """The GPUs that it can see. Of a node's tasks with the same view, only the first tests them."""
    doing: str = ""
    busy: bool = False
    reply: dict[str, Any] = field(default_factory=dict)
    lost: str = ""

    @property
    def broken(self) -> bool:
        return bool(self.lost) or not all(one["sound"] for one in self.reply.get("outcomes", ()))

    def order(self, do: str, **details: Any) -> None:
        self.busy, self.reply = not self.lost, {}
        self.connection.send(do=do, **details)


class Coordinator:
    def __init__(
        self, job: ClusterJob, server: socket.socket, own: socket.socket, limit: float
    ) -> None:
        self.peers: dict[int, Peer] = {}
        """The tasks that joined in time, by rank."""
        self.testers: list[Peer] = []
        self.views: dict[str, set[str]] = collections.defaultdict(set)
        self._job = job
        self._server = server
        self._limit = limit
        self._open = True
        self._live = [Peer(Connection(own, limit), "")]
        self._names: dict[str, str] = {}
        self._deadline = time.monotonic() + limit
        server.setblocking(False)

    def gather(self) -> None:
        """Have each task test its GPUs as it joins, until all are done or the time is up."""
        self._wait(lambda: self.overdue() or len(self.peers) == self._job.tasks)
        for name, problem in self.absent().items():
            note(f"{name}: {problem}")
        self.wait()
        self._open = False

    def overdue(self) -> bool:
        return time.monotonic() > self._deadline

    def wait(self, groups: Sequence[Sequence[Peer]] = ()) -> None:
        """Wait for every reply. When one of a group fails, the others need not wait for it."""
        going = list(groups)

        def done() -> bool:
            for group in list(going):
                if any(peer.broken for peer in group):
                    going.remove(group)
                    for peer in group:
                        peer.connection.send(do="stop")
            return not any(peer.busy for peer in self.testers)

        self._wait(done)

    def absent(self) -> dict[str, str]:
        """The nodes, or else the ranks, that have not joined, each with a sentence."""
        job, late = self._job, f"did not join within {self._limit:g} s"
        numbers = [number for number in range(job.nodes) if str(number) not in self._names]
        names = sorted(set(job.names) - set(self._names.values()))
        # torchrun does not number the nodes as Slurm does, but the names that are left will do.
        if len(names) != len(numbers):
            names = [f"node {number}" for number in numbers]
        absent = dict.fromkeys(names, late)
        joined = collections.Counter(peer.name for peer in self.peers.values())
        for peer in self.peers.values():
            if joined[peer.name] < peer.local_tasks:
                short = peer.local_tasks - joined[peer.name]
                absent[peer.name] = f"{short} of its {peer.local_tasks} tasks {late}"
        return absent or {f"rank {r}": late for r in range(job.tasks) if r not in self.peers}

    def awaited(self) -> list[str]:
        busy = [f"{peer.name} ({peer.doing or 'starting'})" for peer in self.testers if peer.busy]
        return [*(self.absent() if self._open else ()), *dict.fromkeys(busy)]

    def pump(self) -> None:
        """Take in new tasks and messages, and show the tasks that rank 0 is alive."""
        time.sleep(_PUMP_SECONDS)
        with contextlib.suppress(OSError):
            while True:
                sock, address = self._server.accept()
                connection = Connection(sock, self._limit)
                self._live.append(Peer(connection, re.sub(r"^::ffff:(?=\d+\.)", "", address[0])))
                greet(connection, self._job)
        for peer in list(self._live):
            try:
                for message in peer.connection.receive():
                    self._take(peer, message)
            except JobConnectionError as error:
                self._drop(peer, str(error))
            if peer.rank >= 0:
                peer.connection.beat()

    def dismiss(self, verdict: str) -> None:
        self._server.close()
        self.peers.clear()
        for peer in self._live:
            peer.connection.send(do="end", verdict=verdict)
        # They hang up first: closing a socket with unread data resets it, and may lose the verdict.
        deadline = time.monotonic() + GRACE_SECONDS
        self._wait(lambda: not self._live or time.monotonic() > deadline)

    def close(self) -> None:
        self._server.close()
        for peer in self._live:
            peer.connection.socket.close()

    def _wait(self, done: Callable[[], bool]) -> None:
        reminder = time.monotonic() + _REMINDER_SECONDS
        self.pump()
        while not done():
            if time.monotonic() > reminder:
                reminder += _REMINDER_SECONDS
                note(f"waiting for {listed(self.awaited(), 4)}")
            self.pump()

    def _take(self, peer: Peer, message: dict[str, Any]) -> None:
        if peer.rank < 0:
            self._admit(peer, message.get("hello"))
        elif "error" in message:
            raise JobConnectionError(message["error"])
        peer.doing = message.get("doing", "")
        if "reply" in message:
            peer.busy, peer.reply = False, message["reply"]

    def _admit(self, peer: Peer, hello: Any) -> None:
        shape = {"rank": int, "name": str, "node": str, "local_tasks": int, "view": str}
        if not isinstance(hello, dict) or {k: type(v) for k, v in hello.items()} != shape:
            raise JobConnectionError("did not introduce itself as a task")
        if not 0 <= hello["rank"] < self._job.tasks or hello["rank"] in self.peers:
            raise JobConnectionError("has a rank that is taken, or is outside this job")
        vars(peer).update(hello)
        if not self._open:
            return
        if peer.node not in self._names:
            taken = peer.name in self._names.values()
            self._names[peer.node] = f"{peer.name}#{peer.node}" if taken else peer.name
        peer.name = self._names[peer.node]
        self.peers[peer.rank] = peer
        if peer.view not in self.views[peer.node]:
            self.views[peer.node].add(peer.view)
            self.testers.append(peer)
            peer.order("test")

    def _drop(self, peer: Peer, reason: str) -> None:
        self._live.remove(peer)
        peer.connection.socket.close()
        during = f" during {peer.doing}" if peer.doing else ""
        peer.busy, peer.lost = False, f"rank {peer.rank} {reason}{during}"
        if self.peers.get(peer.rank) is peer:
            note(f"{peer.name}: {peer.lost}")
