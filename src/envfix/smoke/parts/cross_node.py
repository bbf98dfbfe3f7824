"""Rank 0 runs collectives across the nodes, and looks for the cause when allreduce fails."""

from __future__ import annotations

import itertools
from typing import Mapping, Sequence

from envfix.smoke.parts.coordinator import Coordinator, Peer
from envfix.smoke.parts.isolate import isolate
from envfix.smoke.parts.retry import find_workaround, noting, with_switches
from envfix.smoke.parts.task import CheckOutcome, Group, merge_outcomes
from envfix.smoke.parts.text import counted, listed, progress

_CHECK_NAMES = {
    "allreduce": "allreduce-nodes",
    "broadcast": "broadcast-nodes",
    "bandwidth": "allreduce-bandwidth",
}
_FAILS_IN_A_PAIR = "failed when paired with a node that works with others"


class CrossNodeTest:
    def __init__(self, coordinator: Coordinator, devices: Mapping[Peer, list[str]]) -> None:
        """`devices` has the tasks that can take part, each with the device of each worker."""
        self.checks: list[dict[str, str]] = []
        self.switches: list[str] = []
        """What the allreduce needs in order to pass."""
        self.culprits: list[str] = []
        self.bandwidth: float | None = None
        self._coordinator = coordinator
        self._devices = devices
        self._nodes = list(dict.fromkeys(peer.name for peer in devices))
        self._ports: dict[Peer, int] = {}

    def skip(self, reason: str) -> None:
        for name in list(_CHECK_NAMES)[len(self.checks) :]:
            self._record(name, CheckOutcome("skip", reason))

    def run(self, given: list[str], odd: Sequence[str] | None) -> None:
        """`given` are the switches that single nodes need. `odd` is None if libraries agree."""
        progress(_CHECK_NAMES["allreduce"])
        [outcome] = self._allreduce([self._nodes], given)
        self._record("allreduce", noting(outcome, given))
        self.switches = given
        working = outcome.status == "pass"
        if outcome.status == "fail":
            working, remark = self._search(odd)
            self.checks[-1]["detail"] = f"{remark}\n{self.checks[-1]['detail']}".strip()
        if not working:
            self.switches = []
        for name in ("broadcast", "bandwidth"):
            if working:
                progress(_CHECK_NAMES[name])
                [outcome] = self._ask([self._nodes], name)
                if "bandwidth" in outcome.facts:
                    self.bandwidth = float(f"{outcome.facts['bandwidth']:.3g}")
                    outcome.detail = f"bus bandwidth {self.bandwidth:g} GB/s, {outcome.detail}"
                    outcome.detail += f", without {listed(self.culprits)}" if self.culprits else ""
                self._record(name, noting(outcome, self.switches))
                working = outcome.sound
        self.skip("not run, because a collective across the nodes failed")

    def _search(self, odd: Sequence[str] | None) -> tuple[bool, str]:
        """Look for switches, or nodes to leave out. Return whether a group now works, and why."""
        remarks = []
        on_gpu = "cpu" not in next(iter(self._devices.values()))
        if on_gpu and odd is None and not self._lost():
            found, remark = find_workaround(self._passes_with, self.switches)
            if not self._lost():
                if found is not None:
                    self.switches = found
                    return self._passes_with(found), remark
                remarks.append(remark)
        suspects = self._lost() or list(odd or ())
        if not suspects:
            suspects, remark = isolate(self._nodes, self._try_pairs)
            remarks.append(f"{listed(suspects)} {_FAILS_IN_A_PAIR}" if suspects else remark)
            self.culprits = suspects
        rest = [name for name in self._nodes if name not in suspects]
        working = False
        if suspects and len(rest) > 1:
            progress(f"allreduce without {listed(suspects)}")
            working = self._allreduce([rest], self.switches)[0].status == "pass"
            remarks.append(f"it {'passes' if working else 'also fails'} without {listed(suspects)}")
        if working:
            self._nodes, self.culprits = rest, suspects
        return working, "; ".join(filter(None, remarks))

    def _lost(self) -> list[str]:
        return list(dict.fromkeys(peer.name for peer in self._devices if peer.lost))

    def _passes_with(self, switches: Sequence[str]) -> bool:
        progress(f"allreduce-nodes again{with_switches(switches)}")
        return self._allreduce([self._nodes], switches)[0].status == "pass"

    def _try_pairs(self, pairs: list[tuple[str, str]]) -> list[bool]:
        progress(f"allreduce in pairs: {listed([' and '.join(pair) for pair in pairs], 4)}")
        return [outcome.status == "pass" for outcome in self._allreduce(pairs, self.switches)]

    def _allreduce(
        self, groups: Sequence[Sequence[str]], switches: Sequence[str]
    ) -> list[CheckOutcome]:
        """Run it in each group of nodes at once, in new workers."""
        teams = [self._team(group) for group in groups]
        for peer in itertools.chain(*teams):
            peer.order("regroup", switches=list(switches))
        self._coordinator.wait()
        faults = []
        for team in teams:
            self._ports.update({peer: peer.reply.get("port", 0) for peer in team})
            troubles = [(peer.name, peer.lost or peer.reply["fault"]) for peer in team]
            faults.append([(who, CheckOutcome("fail", what)) for who, what in troubles if what])
        ready = [group for group, fault in zip(groups, faults) if not fault]
        outcomes = iter(self._ask(ready, "allreduce"))
        return [merge_outcomes(fault) if fault else next(outcomes) for fault in faults]

    def _ask(self, groups: Sequence[Sequence[str]], name: str) -> list[CheckOutcome]:
        teams = [self._team(group) for group in groups]
        for team in teams:
            # Each task knows best by which address it reaches the node of rank 0.
            store = "" if team[0].name == self._coordinator.peers[0].name else team[0].address
            ranks = sum(len(self._devices[peer]) for peer in team)
            group = Group(store, ranks, port=self._ports[team[0]])
            for peer in team:
                peer.order("run", name=name, group=vars(group))
                group.first += len(self._devices[peer])
        self._coordinator.wait(teams)
        return [merge_outcomes([one for p in team for one in self._answers(p)]) for team in teams]

    def _answers(self, peer: Peer) -> list[tuple[str, CheckOutcome]]:
        if peer.lost:
            return [(peer.name, CheckOutcome("fail", peer.lost, sound=False))]
        answers = zip(self._devices[peer], peer.reply["outcomes"])
        return [(f"{peer.name}/{device}", CheckOutcome(**outcome)) for device, outcome in answers]

    def _team(self, nodes: Sequence[str]) -> list[Peer]:
        """The tasks on these nodes, node by node. Those beside rank 0 come first."""
        wanted, home = set(nodes), self._coordinator.peers[0].name
        team = [peer for peer in self._devices if peer.name in wanted]
        return sorted(team, key=lambda peer: (peer.name != home, peer.name, peer.rank))

    def _record(self, name: str, outcome: CheckOutcome) -> None:
        nodes = self._nodes if outcome.status != "skip" else self._coordinator.views
        self.checks.append(outcome.check(_CHECK_NAMES[name], counted(len(nodes), "node")))
