"""The facts about this machine that have nothing to do with its GPUs."""

import os
import platform
import re
from collections.abc import Mapping
from pathlib import Path

from envfix.errors import InputError
from envfix.host.probes.limits import shm_bytes
from envfix.model.host import Arch, Host, Os, Platform
from envfix.model.versions import MajorMinor

ARCH_NAMES: Mapping[str, Arch] = {
    "x86_64": "x86_64",
    "x86-64": "x86_64",
    "amd64": "x86_64",
    "x64": "x86_64",
    "aarch64": "aarch64",
    "arm64": "aarch64",
}
_SYSTEMS: Mapping[str, Os] = {"Linux": "linux", "Windows": "windows"}
# Kaggle comes before Colab, whose image it is built on.
_PROVIDERS: Mapping[str, Platform] = {
    "RUNPOD_POD_ID": "runpod",
    "KAGGLE_KERNEL_RUN_TYPE": "kaggle",
    "COLAB_RELEASE_TAG": "colab",
}
_CONTAINER_FILES = (".dockerenv", "run/.containerenv", ".singularity.d")
_CONTAINER_VARIABLES = ("container", "KUBERNETES_SERVICE_HOST", "ENROOT_PID")


class UnsupportedMachineError(InputError):
    """This machine's OS or CPU type has no CUDA builds."""


def describe_machine(root: Path) -> Host:
    system, cpu = platform.system(), platform.machine()
    if system not in _SYSTEMS or cpu.lower() not in ARCH_NAMES:
        raise UnsupportedMachineError(
            f"this machine runs {'macOS' if system == 'Darwin' else system} on {cpu}, and envfix "
            "handles Linux and Windows on x86_64 and aarch64",
            "describe the machine that will run the code, such as "
            "`--os linux --arch x86_64 --gpu H100 --driver 580`, or give its report with `--host`",
        )
    glibc, shm, platforms = _glibc(), shm_bytes(root), _platforms(root)
    shm_mib = (shm[0] >> 20 or None) if shm else None  # a tmpfs without a limit has size 0
    musl = glibc is None and any(root.glob("lib/ld-musl-*"))
    found = {
        "glibc": "libc" if glibc else None,
        "musl": "/lib" if musl else None,
        "shm_mib": None if shm_mib is None else "/dev/shm",
        "platforms": "environment" if platforms else None,
    }
    return Host(
        os=_SYSTEMS[system],
        arch=ARCH_NAMES[cpu.lower()],
        glibc=glibc,
        musl=musl,
        platforms=platforms,
        shm_mib=shm_mib,
        sources={"os": "uname", "arch": "uname"} | {key: via for key, via in found.items() if via},
    )


def read_or_empty(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _glibc() -> MajorMinor | None:
    try:
        match = re.match(r"glibc (\d+)\.(\d+)", os.confstr("CS_GNU_LIBC_VERSION") or "")
    except (AttributeError, OSError, ValueError):
        return None
    return MajorMinor(int(match[1]), int(match[2])) if match else None


def _platforms(root: Path) -> tuple[Platform, ...]:
    provider = [name for variable, name in _PROVIDERS.items() if os.environ.get(variable)][:1]
    kernel = read_or_empty(root / "proc/sys/kernel/osrelease").lower()
    others: dict[Platform, object] = {
        "slurm": os.environ.get("SLURM_JOB_ID"),
        "wsl2": "microsoft-standard" in kernel or "wsl2" in kernel,
        "container": provider or _in_container(root),
    }
    return (*provider, *(name for name, applies in others.items() if applies))


def _in_container(root: Path) -> bool:
    if any(os.path.exists(root / name) for name in _CONTAINER_FILES):
        return True
    if any(os.environ.get(name) for name in _CONTAINER_VARIABLES):
        return True
    return bool(re.search(r"docker|kubepods|lxc|libpod", read_or_empty(root / "proc/1/cgroup")))
