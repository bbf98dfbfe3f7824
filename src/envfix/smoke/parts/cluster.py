"""The test of a whole job, as rank 0 leads it and reports it."""

from __future__ import annotations

import argparse
import contextlib
import socket
import sys
import threading
from typing import Any, Mapping, Sequence

from envfix.smoke.parts.agent import Agent, node_name
from envfix.smoke.parts.connection import Connection, JobConnectionError, listen
from envfix.smoke.parts.coordinator import Coordinator, Peer
from envfix.smoke.parts.cross_node import CrossNodeTest
from envfix.smoke.parts.differences import find_differences, short_of_gpus
from envfix.smoke.parts.job import ClusterJob
from envfix.smoke.parts.machine import NO_MIG, has_mig
from envfix.smoke.parts.pool import CHECK_SECONDS, GRACE_SECONDS
from envfix.smoke.parts.report import build_report
from envfix.smoke.parts.retry import as_settings
from envfix.smoke.parts.task import CheckOutcome
from envfix.smoke.parts.text import counted, listed


class ClusterTest:
    def __init__(self, job: ClusterJob, options: argparse.Namespace) -> None:
        _allow_many_connections()
        limit = options.timeout or CHECK_SECONDS
        server = listen(job.ports(options.port), loopback=job.nodes == 1)
        near, far = socket.socketpair()
        self.coordinator = Coordinator(job, server, near, limit)
        self._job = job
        self._results: dict[Peer, dict[str, Any]] = {}
        self._cross_node: CrossNodeTest | None = None
        self._stage = "nodes"
        # Rank 0 is also a task like any other, and is named like any other if it hangs.
        agent = Agent(job, Connection(far, limit), options)
        self._thread = threading.Thread(target=_serve_own_agent, args=(agent, far), daemon=True)
        self._thread.start()

    def run(self) -> None:
        self.coordinator.gather()
        self._collect()
        self._stage = "cross-node"
        devices = {p: r["devices"] for p, r in self._results.items() if r["devices"] and not p.lost}
        gpus = self._gpus()
        if gpus:
            devices = {peer: own for peer, own in devices.items() if "cpu" not in own}
        self._cross_node = CrossNodeTest(self.coordinator, devices)
        names = {peer.name for peer in devices}
        if has_mig(gpus):
            self._cross_node.skip(NO_MIG)
        elif sum(map(len, devices.values())) < 2:
            self._cross_node.skip(
                "not run, because fewer than two ranks have a working torch and device"
            )
        elif len(names) < 2 and (len(self.coordinator.views) > 1 or self.coordinator.absent()):
            self._cross_node.skip("not run, because only one node has a working torch and device")
        else:
            differences = find_differences([n for n in self._nodes() if n["name"] in names])
            clashes = [one for one in differences if one["fails"]]
            self._cross_node.run(self._local_switches(), _odd_in(clashes) if clashes else None)
        self._stage = "done"

    def report(self) -> dict[str, Any]:
        """What is known now, also if the launcher has ended the job early."""
        self._collect()
        nodes = self._nodes()
        differences = find_differences(nodes)
        short = short_of_gpus(nodes)
        problems = self._problems()
        everyone = counted(len(nodes), "node")
        checks = _failures("kernel-nodes", problems)
        if self._stage != "done":
            waiting = f"the job was ended while it waited for {listed(self.coordinator.awaited())}"
            checks += _failures("kernel-nodes", {everyone: waiting})
        checks = checks or [
            CheckOutcome("pass", "every task answered").check("kernel-nodes", everyone)
        ]
        checks += _versions_check(nodes, differences) + _failures("kernel-inventory", short)
        checks += [
            {**check, "device": f"{self._label(peer)}/{check['device']}"}
            for peer, result in self._results.items()
            for check in result["report"]["checks"]
        ]
        cross_node = self._cross_node
        checks += cross_node.checks if cross_node else []
        odd = [*_odd_in(differences), *short, *(cross_node.culprits if cross_node else ())]
        cluster = {
            **_cluster_data(self._job, list(problems)),
            "nodes": nodes,
            "differences": differences,
            "odd": list(dict.fromkeys(odd)),
            "bus_bandwidth_gb_per_s": cross_node.bandwidth if cross_node else None,
        }
        tried = cross_node and cross_node.checks and cross_node.checks[0]["status"] != "skip"
        switches = cross_node.switches if cross_node and tried else self._local_switches()
        versions = next((node["torch"] for node in nodes if node["torch"]), None)
        return build_report(checks, versions, self._gpus(), switches, cluster)

    def close(self) -> None:
        self.coordinator.close()
        self._thread.join(2 * GRACE_SECONDS)

    def _collect(self) -> None:
        if self._stage == "nodes":
            testers = sorted(self.coordinator.testers, key=lambda peer: peer.rank)
            self._results = {peer: peer.reply for peer in testers if peer.reply}

    def _problems(self) -> dict[str, str]:
        problems = (
            self.coordinator.absent()
            if self._stage != "nodes" or self.coordinator.overdue()
            else {}
        )
        for _, peer in sorted(self.coordinator.peers.items()):
            # The task that was testing knows what the node was doing.
            if peer.lost and (peer.doing or peer.name not in problems):
                problems[peer.name] = peer.lost
        return problems

    def _nodes(self) -> list[dict[str, Any]]:
        nodes: dict[str, dict[str, Any]] = {}
        for rank, peer in sorted(self.coordinator.peers.items()):
            blank = dict.fromkeys(("torch", "python", "driver", "granted"))
            node = nodes.setdefault(
                peer.name, {"name": peer.name, "ranks": [], "gpus": [], "settings": {}, **blank}
            )
            node["ranks"].append(rank)
            if peer in self._results:
                report = self._results[peer]["report"]
                node.update(self._results[peer]["facts"], torch=node["torch"] or report["torch"])
                node["gpus"] += report["devices"].values()
        return list(nodes.values())

    def _gpus(self) -> dict[str, str]:
        return {
            f"{self._label(peer)}/{device}": model
            for peer, result in self._results.items()
            for device, model in result["report"]["devices"].items()
        }

    def _local_switches(self) -> list[str]:
        needed = [name for one in self._results.values() for name in one["report"]["workaround"]]
        return list(as_settings(needed))

    def _label(self, peer: Peer) -> str:
        """Where tasks on one node see different GPUs, each has its own `cuda:0`."""
        return (
            f"{peer.name}.rank{peer.rank}"
            if len(self.coordinator.views[peer.node]) > 1
            else peer.name
        )


def stranded_report(job: ClusterJob, problem: str) -> dict[str, Any]:
    """The report of a node that has no rank 0. It cannot tell which of the two is cut off."""
    first = job.names[0] if job.launcher == "srun" and job.names else "rank 0"
    checks = _failures("kernel-nodes", {first: f"seen from {node_name()}, rank 0 {problem}"})
    return build_report(checks, None, {}, cluster=_cluster_data(job, [first]))


def _cluster_data(job: ClusterJob, missing: list[str]) -> dict[str, Any]:
    return {
        "launcher": job.launcher,
        "tasks": job.tasks,
        "reporter": node_name(),
        "nodes": [],
        "missing": missing,
        "differences": [],
        "odd": [],
        "bus_bandwidth_gb_per_s": None,
    }


def _failures(name: str, problems: Mapping[str, str]) -> list[dict[str, str]]:
    return [CheckOutcome("fail", problem).check(name, node) for node, problem in problems.items()]


def _versions_check(
    nodes: Sequence[dict[str, Any]], differences: Sequence[dict[str, Any]]
) -> list[dict[str, str]]:
    compared = sum(bool(node["torch"]) for node in nodes)
    clashes = [difference for difference in differences if difference["fails"]]
    if clashes:
        outcome = CheckOutcome("fail", "\n".join(clash["summary"] for clash in clashes))
    else:
        outcome = CheckOutcome("pass", "the same torch, CUDA, cuDNN and NCCL")
    where = listed(_odd_in(clashes)) or counted(compared, "node")
    return [outcome.check("kernel-versions", where)] if compared > 1 else []


def _odd_in(differences: Sequence[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for difference in differences for name in difference["odd"]))


def _serve_own_agent(agent: Agent, sock: socket.socket) -> None:
    with sock, contextlib.suppress(JobConnectionError, OSError):
        agent.serve()


def _allow_many_connections() -> None:
    if sys.platform != "win32":
        import resource

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
