"""Checks of collectives, on one machine or across several."""

from __future__ import annotations

import datetime
import time
from typing import Any, Sequence

from envfix.smoke.parts.numerics import compare
from envfix.smoke.parts.task import CheckError, NotOfferedError, Task
from envfix.smoke.parts.text import counted

# NCCL picks its protocol and algorithm by size, and some faults show only on large messages.
_MESSAGE_SIZES = (3, 4099, 1 << 21)
_PERIOD = 251
_TIMED_BYTES = {"nccl": 128 << 20, "gloo": 16 << 20}
_TIMED_ROUNDS = 5


def check_collective(task: Task) -> str:
    import torch
    import torch.distributed as dist

    transport = _join_group(task)

    def message(ranks: Sequence[int], size: int) -> Any:
        """The sum of what these ranks send. fp32 holds it exactly for up to 33,000 ranks."""
        senders = torch.tensor(list(ranks))[:, None]
        period = ((torch.arange(_PERIOD) + 7 * senders) % _PERIOD + senders % _PERIOD).sum(0)
        return period.float().repeat(size // _PERIOD + 1)[:size]

    results: list[tuple[Any, Any]] = []
    for size in _MESSAGE_SIZES:
        if task.name == "allreduce":
            tensor = message([task.rank], size).to(task.device)
            dist.all_reduce(tensor)
            results.append((tensor.cpu(), message(range(task.ranks), size)))
        else:
            for root in sorted({0, task.ranks - 1}):
                tensor = message([task.rank], size).to(task.device)
                dist.broadcast(tensor, root)
                results.append((tensor.cpu(), message([root], size)))
    # Comparing earlier would leave the other ranks waiting for one that found a fault.
    for result, expected in results:
        compare(f"a message of {expected.numel()} numbers", result, expected, 0)
    return f"exact, {transport}, {counted(task.ranks, 'rank')}"


def measure_bandwidth(task: Task) -> str:
    """Time allreduce on one large message."""
    import torch
    import torch.distributed as dist

    transport = _join_group(task)
    size = _TIMED_BYTES[transport]
    tensor = torch.zeros(size // 4, device=task.device)

    def seconds_for_each(rounds: int) -> float:
        start = time.perf_counter()
        for _ in range(rounds):
            dist.all_reduce(tensor)
        if task.on_gpu:
            torch.cuda.synchronize(task.device)
        return (time.perf_counter() - start) / rounds

    seconds_for_each(2)  # These open the connections, and bring the ranks into step.
    seconds = seconds_for_each(_TIMED_ROUNDS)
    if tensor.cpu().any():
        raise CheckError("wrong result: a sum of zeros is not zero")
    # Each rank sends and receives 2(n-1)/n of the message, so this compares with a link's speed.
    task.facts["bandwidth"] = size / seconds * 2 * (task.ranks - 1) / task.ranks / 1e9
    return f"{transport}, {counted(task.ranks, 'rank')}, {size >> 20} MiB"


def _join_group(task: Task) -> str:
    """Join the task's group, unless this process is in it. Return the transport."""
    import torch.distributed as dist

    transport = "nccl" if task.on_gpu else "gloo"
    if not dist.is_available() or not getattr(dist, f"is_{transport}_available")():
        raise NotOfferedError(f"this torch is built without {transport}")
    if not dist.is_initialized():
        patience = datetime.timedelta(seconds=task.seconds + 60)  # The supervisor's limit is first.
        if task.port:
            store = dist.TCPStore(task.store, task.port, task.ranks, task.rank == 0, patience)
            # torch 2.5 logs the store's `repr`, and a bare TCPStore's raises.
            store = dist.PrefixStore("smoke", store)
        else:
            store = dist.FileStore(task.store, task.ranks)
            store.set_timeout(patience)
        dist.init_process_group(
            transport, store=store, rank=task.rank, world_size=task.ranks, timeout=patience
        )
    return transport
