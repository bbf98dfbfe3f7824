"""The connection between rank 0 and each task: lines of JSON over TCP.

The nodes do not use torch's store for this. They must be able to report to each other when torch
does not import, is not installed, or has different versions on them, whose stores cannot talk.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import socket
import time
from typing import Any, Sequence

from envfix.smoke.parts.job import ClusterJob

BEAT_SECONDS = 1.0
_PROTOCOL = 1
_LONGEST_LINE = 4 << 20
_STEP_SECONDS = 5.0
# Ending workers that are stuck in the driver keeps a supervisor from its connection for a while.
_LEAST_SILENCE = 20.0


class JobConnectionError(Exception):
    """The other end cannot be reached, or is gone."""


class Connection:
    def __init__(self, sock: socket.socket, limit: float) -> None:
        self.socket = sock
        self._patience = max(limit, _LEAST_SILENCE)
        self._heard = time.monotonic()
        self._spoke = 0.0
        self._pending = b""

    def send(self, **message: Any) -> None:
        self._spoke = time.monotonic()
        with contextlib.suppress(OSError):  # A broken connection shows in `receive`.
            self.socket.settimeout(self._patience)
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def beat(self, **message: Any) -> None:
        """Show that this end is alive, unless it has just spoken."""
        if time.monotonic() - self._spoke >= BEAT_SECONDS:
            self.send(**message)

    def receive(self, seconds: float = 0) -> list[dict[str, Any]]:
        """The messages that have come, or that come within this time."""
        try:
            self.socket.settimeout(seconds)
            data = self.socket.recv(1 << 16)
        except (BlockingIOError, socket.timeout):
            if time.monotonic() - self._heard > self._patience:
                raise JobConnectionError(f"sent nothing for {self._patience:g} s") from None
            return []
        except OSError as error:
            raise JobConnectionError(f"lost its connection ({error.strerror})") from None
        if not data:
            raise JobConnectionError("closed its connection")
        self._heard = time.monotonic()
        *lines, self._pending = (self._pending + data).split(b"\n")
        with contextlib.suppress(ValueError, RecursionError):
            messages = [json.loads(line) for line in lines]
            if len(self._pending) <= _LONGEST_LINE and all(type(m) is dict for m in messages):
                return messages
        raise JobConnectionError("sent a message that this script does not understand")


def listen(ports: Sequence[int], loopback: bool = False) -> socket.socket:
    """A server on the first free port, for IPv4 and IPv6 where the machine has both."""
    both = not loopback and socket.has_dualstack_ipv6()
    for port in ports:
        try:
            return socket.create_server(
                ("127.0.0.1" if loopback else "", port),
                family=socket.AF_INET6 if both else socket.AF_INET,
                backlog=4096,
                dualstack_ipv6=both,
            )
        except OSError as error:
            problem = os.strerror(error.errno or 0)
    raise JobConnectionError(f"cannot listen on {_name_ports(ports)}: {problem}")


def greet(connection: Connection, job: ClusterJob) -> None:
    """Rank 0 speaks first, so that a task sends nothing to another program on the same port."""
    connection.send(job=job.key, protocol=_PROTOCOL)


def reach_rank_0(job: ClusterJob, ports: Sequence[int], limit: float) -> Connection:
    deadline = time.monotonic() + limit
    problems: dict[str, str] = {}
    for address, port in itertools.cycle(itertools.product(job.addresses, ports)):
        seconds = min(_STEP_SECONDS, deadline - time.monotonic())
        if seconds <= 0:
            break
        problem = "another program or job has the port"
        try:
            with contextlib.ExitStack() as stack:
                sock = stack.enter_context(socket.create_connection((address, port), seconds))
                connection = Connection(sock, limit)
                greeting = connection.receive(seconds)
                if greeting and greeting[0].get("job") == job.key:
                    if greeting[0].get("protocol") == _PROTOCOL:
                        stack.pop_all()
                        return connection
                    problem, deadline = "it runs another version of this script", 0
                elif not greeting:
                    problem = "it accepts the connection and says nothing"
        except (OSError, UnicodeError) as error:
            problem = getattr(error, "strerror", None) or str(error)
        except JobConnectionError as error:
            problem = f"it {error}"
        if port == ports[0] or not deadline:
            problems[address] = problem
        time.sleep(0.1)
    tried = "; ".join(f"{address}: {problem}" for address, problem in problems.items())
    raise JobConnectionError(
        f"was not reached on {_name_ports(ports)} within {limit:g} s ({tried})"
    )


def _name_ports(ports: Sequence[int]) -> str:
    return f"ports {ports[0]} to {ports[-1]}" if ports[1:] else f"port {ports[0]}"
