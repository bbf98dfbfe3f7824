"""What a log reveals about the machine and the packages. This machine is never assumed."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from packaging.utils import canonicalize_name
from packaging.version import Version

from envfix.catalog.drivers import toolkits
from envfix.catalog.gpus import find_gpu
from envfix.errors import InputError
from envfix.host.reading import completed, driver_or_none, pair_or_none
from envfix.host.reports.combine import host_from_text
from envfix.host.select import HostFlags, select_hosts
from envfix.logs.log import Log
from envfix.logs.rules import marks
from envfix.model.host import ASSUMED, FROM_FLAG, Gpu, Host
from envfix.model.versions import Driver, MajorMinor, parse_version

FROM_LOG = "log"
FROM_PROSE = "a mention in the text"
_GPU_NAME = re.compile(
    r"(?<![\w/.=-])(?:(?:NVIDIA|GeForce|Tesla|Quadro) ){0,2}(?:\d{1,2} ?[x*] ?)?(?P<name>"
    r"(?i:(?:RTX|GTX) ?(?:PRO |A)?\d{3,4}(?: ?(?:Ti|Super|Ada|D)\b)?|[AHVB]-?[128]00|L40S?)"
    r"|TITAN (?:RTX|Xp|X|V)|G[HB]200|GB10|[AB]300|H20|A10G?|A[34]0|A[456]000|P100|P40|K80|T4|L4|L20"
    r"|[345]0[6-9]0(?=s\b| ?(?:Ti|GPU|card)))(?:s|-[\w-]{1,20})?(?![\w/]|\.\w)"
)
_VGPU = re.compile(r"\b(?:GRID|NVIDIA) [A-Z]\w{1,10}(?:-\d)?-\d{1,3}[ABCQ]\b")


@dataclass(frozen=True)
class Facts:
    host: Host
    torch: Version | None = None
    """With its local version, where the log gives one."""
    cuda: MajorMinor | None = None
    cudnn: str | None = None
    nccl: str | None = None
    python: str | None = None
    packages: Mapping[str, str] = field(default_factory=dict)

    def to_json(self) -> dict[str, object]:
        host = self.host
        known = {
            "driver": host.driver,
            "os": None if host.sources.get("os", ASSUMED) == ASSUMED else host.os,
            **{name: getattr(self, name) for name in ("torch", "cuda", "cudnn", "nccl", "python")},
        }
        return {
            "gpus": [gpu.to_json() for gpu in host.gpus],
            **{name: value and str(value) for name, value in known.items()},
            "packages": dict(self.packages),
            "sources": dict(host.sources),
        }


def read_facts(log: Log, flags: HostFlags | None) -> Facts:
    packages = _packages(log)
    torch = _version(_value(log, "torch") or packages.get("torch"))
    if torch and not torch.local and packages.get("torch", "").startswith(f"{torch}+"):
        torch = _version(packages["torch"])
    host = _host(log)
    return Facts(
        host=_with_flags(host, flags) if flags and flags != HostFlags() else host,
        torch=torch,
        cuda=pair_or_none(_value(log, "cuda")),
        cudnn=_value(log, "cudnn", _cudnn),
        nccl=_value(log, "nccl", _nccl),
        python=_value(log, "python"),
        packages=packages,
    )


def _value(log: Log, name: str, spelled: Callable[[str], str] = str) -> str | None:
    """What the most telling of a mark's patterns finds, unless that is several values."""
    found = ({spelled(match[1]) for _, match in log.find(p)} for p in marks()[name])
    values = next(filter(None, found), set())
    return values.pop() if len(values) == 1 else None


def _version(text: str | None) -> Version | None:
    return parse_version((text or "").rstrip("."))


def _nccl(text: str) -> str:
    """Older torch splits NCCL's number 21003 in the wrong places, and prints 21.0.3."""
    if match := re.fullmatch(r"2(\d)\.(\d)\.(\d+)", text):
        return f"2.{match[1]}{match[2]}.{match[3]}"
    return text


def _cudnn(text: str) -> str:
    """cuDNN 8.5.0 calls itself 8500, and 9.1.0 calls itself 90100."""
    if not text.isdigit():
        return text
    return f"{text[0]}.{int(text[1:-2])}.{int(text[-2:])}"


def _packages(log: Log) -> dict[str, str]:
    """The last word on each package counts: installs come in order. uv marks its own with `+`."""
    found = sorted(
        (log.lines[index].text.startswith("+"), index, canonicalize_name(name), version)
        for index, match in log.marked("packages")
        for name, version in re.findall(r"([\w.-]+?)(?:==| |-)(\d[\w.+]*)(?: |$)", match[1])
    )
    return {name: str(version) for *_, name, text in found if (version := _version(text))}


def _host(log: Log) -> Host:
    host = Host(sources={"os": ASSUMED, "arch": ASSUMED})
    try:
        if log.shows("report"):
            host = host_from_text("\n".join(line.shown for line in log.lines)) or host
    except InputError:
        return host  # several machines, or one that envfix does not handle
    if not host.gpus:
        gpus, source = _gpus(log)
        host = _with(host, source, gpus=gpus)
    if host.sources.get("os") == ASSUMED and log.shows("windows"):
        host = _with(host, FROM_LOG, os="windows")
    if host.sources.get("arch") == ASSUMED and log.shows("aarch64"):
        host = _with(host, FROM_LOG, arch="aarch64")
    platforms = [name for name in ("wsl2", "container") if log.shows(name)]
    host = _with(host, FROM_LOG, platforms=tuple(dict.fromkeys([*host.platforms, *platforms])))
    if not host.driver:
        host = _with(host, FROM_LOG, driver=driver_or_none(_value(log, "driver")))
    if not host.driver:
        host = _with(host, "the CUDA version of the driver", driver=_branch(log, host))
    return host


def _with(host: Host, source: str, **facts: Any) -> Host:
    known = {name: value for name, value in facts.items() if value}
    return replace(host, **known, sources={**host.sources, **dict.fromkeys(known, source)})


def _branch(log: Log, host: Host) -> Driver | None:
    """The driver calls itself by the newest CUDA that it runs: 11040 is 11.4."""
    number = int(_value(log, "driver_cuda") or 0)
    toolkit = toolkits().get(MajorMinor(number // 1000, number % 1000 // 10))
    return Driver(str(toolkit.native[host.driver_os].branch)) if toolkit else None


def _gpus(log: Log) -> tuple[tuple[Gpu, ...], str]:
    """From a library's own lines; failing that, from the one kind of GPU that the text names."""
    listed = [(log.lines[index].text, match.groupdict()) for index, match in log.marked("gpu")]
    gpus = {
        (found.get("index"), gpu.capability): gpu
        for text, found in reversed(listed)
        if (gpu := _listed_gpu(text, found))
    }
    if gpus:
        numbered = [gpu for (index, _), gpu in gpus.items() if index]
        return tuple(reversed(numbered or list(gpus.values()))), FROM_LOG
    names = dict.fromkeys(m["name"] for line in log.lines for m in _GPU_NAME.finditer(line.text))
    models = [model for name in names if (model := find_gpu(name))]
    alike = len({model.capability for model in models}) == 1
    return ((models[0].as_gpu(),) if alike else ()), FROM_PROSE


def _listed_gpu(text: str, found: Mapping[str, str | None]) -> Gpu | None:
    digits = (found.get("sm") or "").replace(".", "")
    capability = MajorMinor(int(digits[:-1]), int(digits[-1])) if len(digits) > 1 else None
    named = _VGPU.search(text) or _GPU_NAME.search(text)
    name = named.groupdict().get("name", named[0]) if named else capability and capability.sm
    gpu = completed(Gpu(name, capability)) if name else None
    return gpu if gpu and gpu.capability else None


def _with_flags(host: Host, flags: HostFlags) -> Host:
    """A flag overrides that one fact; a host file or a preset overrides all that it states."""
    if len(flags.files) + len(flags.targets) > 1:
        raise InputError("a log is judged against one host", "give `--host` or `--target` once")
    described = bool(flags.files or flags.targets)
    # With these two, `select_hosts` accepts a machine that it does not handle, such as a Mac.
    system: dict[str, Any] = {"os": flags.os or host.os, "arch": flags.arch or host.arch}
    (given,) = select_hosts(flags if described else replace(flags, **system))
    for name, source in given.sources.items():
        stated = source == FROM_FLAG and (name not in system or getattr(flags, name))
        if (source != ASSUMED if described else stated) and hasattr(given, name):
            host = _with(host, source, **{name: getattr(given, name)})
    return host
