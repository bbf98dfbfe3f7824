"""Find the node that breaks a collective. In a group that hangs, every node looks the same."""

from __future__ import annotations

from typing import Callable, Sequence


def isolate(
    nodes: Sequence[str], try_pairs: Callable[[list[tuple[str, str]]], list[bool]]
) -> tuple[list[str], str]:
    """The nodes that fail beside one that works, or else a sentence on why none can be named.

    `try_pairs` runs an allreduce in each of some pairs at once, and says which of them pass.
    """
    if len(nodes) < 3:
        return [], "it takes three nodes to tell which one is at fault" if nodes[1:] else ""
    good: dict[str, None] = {}
    failed: set[frozenset[str]] = set()

    def run(pairs: list[tuple[str, str]]) -> None:
        new = [pair for pair in pairs if frozenset(pair) not in failed]
        for pair, passed in zip(new, try_pairs(new) if new else []):
            if passed:
                good.update(dict.fromkeys(pair))
            else:
                failed.add(frozenset(pair))

    # Among three nodes, the one good pair may be the third.
    for shift in range(3 if len(nodes) % 2 else 2):
        if not good:
            ring = [*nodes[shift:], *nodes[:shift]]
            run(list(zip(ring[::2], ring[1::2])))
    if not good:
        return [], "every pair of nodes that was tried fails too"
    suspects = [node for node in nodes if node not in good]
    while suspects:
        pairs = list(zip(good, suspects))
        del suspects[: len(pairs)]
        run(pairs)
    bad = [node for node in nodes if node not in good]
    if bad:
        return bad, ""
    return [], "no single node is at fault: every node passed when paired with another"
