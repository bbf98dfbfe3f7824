"""The condition language of advisories and log rules. docs/reference/conditions.md describes it."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from envfix.model.host import Gpu, Host
from envfix.model.stack import Stack
from envfix.model.versions import within


def _driver(specifier: str, host: Host) -> bool:
    if not host.driver:
        return False
    newest_of_branch = ".9999" if len(host.driver.parts) == 1 else ""
    return within(host.driver.text + newest_of_branch, specifier)


HOST_CONDITIONS: Mapping[str, Callable[[Any, Host], bool]] = {
    "driver": _driver,
    "capability": lambda value, host: any(
        gpu.capability and within(str(gpu.capability), value) for gpu in host.gpus
    ),
    "gpu_name": lambda value, host: any(re.search(value, gpu.name) for gpu in host.gpus),
    "gpu_is": lambda value, host: any(getattr(gpu, value) for gpu in host.gpus),
    "several_gpus": lambda value, host: (len(host.gpus) > 1) == value,
    "os": lambda value, host: host.os == value,
    "arch": lambda value, host: host.arch == value,
    "platform": lambda value, host: value in host.platforms,
    "system_cudnn": lambda value, host: bool(host.system_cudnn) == value,
    "any_device": lambda value, host: True,
}


def holds(when: Mapping[str, Any], versions: Mapping[str, str], *hosts: Host) -> bool:
    """Whether every condition is known to hold, on at least one of the hosts.

    Keys that are not about the host name versions.
    """
    of_host = when.keys() & HOST_CONDITIONS.keys()
    return all(
        key in versions and within(versions[key], when[key]) for key in when.keys() - of_host
    ) and any(all(HOST_CONDITIONS[key](when[key], host) for key in of_host) for host in hosts)


def versions_of(stack: Stack) -> dict[str, str]:
    """Each package's version, and those of `cuda`, `cudnn` and `nccl`."""
    versions = {**stack.pins, **{c.name.lower(): c.version for c in stack.components if c.version}}
    versions |= {"torch": str(stack.torch.version)} if stack.torch else {}
    return versions | ({"cuda": str(stack.cuda)} if stack.cuda else {})


def gpus_outside(capability: str, host: Host) -> list[Gpu]:
    """The GPUs whose compute capability is outside a specifier such as `>=8.0`."""
    return [g for g in host.gpus if g.capability and not within(str(g.capability), capability)]
