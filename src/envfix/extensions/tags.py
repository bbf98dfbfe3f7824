"""Which wheels a target can install."""

from collections.abc import Collection, Mapping
from functools import cache

from packaging import tags

from envfix.model.host import ASSUMED_GLIBC, Host
from envfix.model.versions import python_minor

_OLD_PLATFORMS = ("manylinux2014", "manylinux2010", "manylinux1", "linux")
_WINDOWS = {"x86_64": "win_amd64", "aarch64": "win_arm64"}


def tag_ranks(python: str, hosts: Collection[Host]) -> Mapping[tags.Tag, int]:
    """The tags that every host supports. An installer prefers the lowest rank."""
    host, newest = next(iter(hosts)), min(host.glibc or ASSUMED_GLIBC for host in hosts).minor
    return _ranks(python, host.os, host.arch, newest)


@cache
def _ranks(python: str, os: str, arch: str, glibc_minor: int) -> Mapping[tags.Tag, int]:
    """Cached, because a dated lock asks once for every release of a package."""
    systems = [*(f"manylinux_2_{minor}" for minor in range(glibc_minor, 4, -1)), *_OLD_PLATFORMS]
    platforms = [_WINDOWS[arch]] if os == "windows" else [f"{system}_{arch}" for system in systems]
    version, abi = (3, python_minor(python)), f"cp{python.replace('.', '')}"
    supported = [
        *tags.cpython_tags(version, [abi], platforms),
        *tags.compatible_tags(version, abi.rstrip("t"), platforms),
    ]
    return {tag: rank for rank, tag in enumerate(dict.fromkeys(supported))}
