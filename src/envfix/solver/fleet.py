"""Many hosts, judged through one of each kind."""

from collections.abc import Iterable
from dataclasses import replace

from envfix.model.host import Gpu, Host


def kinds_of(hosts: Iterable[Host]) -> dict[Host, list[Host]]:
    """Group the hosts that differ in nothing that is judged.

    Those that are the likeliest to rule a build out come first: for each set of GPUs, the host
    with the oldest driver. The very first has the oldest driver of all.
    """
    groups: dict[Host, list[Host]] = {}
    for host in sorted(hosts, key=_driver_order):
        gpus = tuple(Gpu(gpu.name, gpu.capability, vgpu=gpu.vgpu) for gpu in host.gpus)
        kind = replace(host, gpus=gpus, hidden_gpus=(), shm_mib=None, cuda_visible_devices=None)
        groups.setdefault(kind, []).append(host)
    oldest = {kind.gpus: kind for kind in reversed(groups)}
    return dict(sorted(groups.items(), key=lambda group: oldest[group[0].gpus] is not group[0]))


def _driver_order(host: Host) -> tuple[float, ...]:
    """An unknown driver rules nothing out, and a bare branch means its newest release."""
    parts = host.driver.parts if host.driver else ()
    return parts if len(parts) > 1 else (*parts, float("inf"))
