"""Find every report in a text, and make one Host of them if they describe one machine."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from envfix.catalog.drivers import toolkits
from envfix.catalog.gpus import find_gpu
from envfix.errors import InputError
from envfix.host.faults import read_errors
from envfix.host.reading import UNNAMED, Card, Reading, completed
from envfix.host.reports.cleaning import clean_lines
from envfix.host.reports.collect_env import read_collect_envs
from envfix.host.reports.listing import INFORMAL, read_listings
from envfix.host.reports.smi_csv import read_csvs
from envfix.host.reports.smi_log import read_logs
from envfix.host.reports.smi_table import read_tables
from envfix.host.visibility import with_gpus
from envfix.model.host import ASSUMED, Host, Libcuda

_READERS = (read_tables, read_logs, read_csvs, read_collect_envs, read_listings, read_errors)
_FACTS = (
    *("driver", "fault", "cuda", "os", "arch", "glibc", "wsl2"),
    *("system_cudnn", "cuda_visible_devices", "pci_order"),
)
_MUST_AGREE = {"driver": "driver", "os": "OS", "arch": "CPU type", "glibc": "glibc"}


def host_from_text(text: str) -> Host | None:
    """None when the text holds no report.

    Raises InputError for reports of several machines, or of one that envfix does not handle. Its
    message is a clause about the text, for the caller to put after the file's name.
    """
    lines = clean_lines(text)
    readings = _relevant([reading for reader in _READERS for reading in reader(lines)])
    if not readings:
        return None
    merged, sources = Reading(readings[0].source), {"os": ASSUMED, "arch": ASSUMED}
    for reading in readings:
        _require_agreement(merged, reading)
        new: dict[str, Any] = {
            name: getattr(reading, name)
            for name in _FACTS
            if getattr(merged, name) is None and getattr(reading, name) is not None
        }
        if reading.cards is not None:
            known = merged.cards
            new["cards"] = tuple(map(_merge_card, known, reading.cards)) if known else reading.cards
            sources.setdefault("gpus", reading.source)
        sources |= dict.fromkeys(new, reading.source)
        merged = replace(merged, **new)
    return _host(merged, sources)


def _relevant(readings: list[Reading]) -> list[Reading]:
    """Drop scripts' own GPU lists beside a real report, and errors that a later report ends."""
    formal = [reading for reading in readings if reading.source != INFORMAL]
    if any(reading.cards for reading in formal):
        readings = formal
    healthy_from = max((r.line for r in formal if r.cards and r.driver), default=-1)
    return [
        reading
        for reading in readings
        if not reading.fault or reading.fault.kind == "gpu-lost" or reading.line >= healthy_from
    ]


def _require_agreement(first: Reading, second: Reading) -> None:
    differences = [
        f"{label} {getattr(first, name)} and {getattr(second, name)}"
        for name, label in _MUST_AGREE.items()
        if None not in (pair := {getattr(first, name), getattr(second, name)}) and len(pair) > 1
    ]
    if first.cards is not None and second.cards is not None:
        alike = map(_could_be_same, first.cards, second.cards)
        if len(first.cards) != len(second.cards) or not all(alike):
            differences.insert(0, f"{_summary(first.cards)} and {_summary(second.cards)}")
    if differences:
        raise InputError(
            f"it holds reports of different machines ({'; '.join(differences)})",
            "put each machine's report in a file of its own, and repeat `--host`",
        )


def _summary(cards: Sequence[Card]) -> str:
    return Host(gpus=tuple(card.gpu for card in cards)).gpu_summary


def _could_be_same(one: Card, other: Card) -> bool:
    if UNNAMED in (one.gpu.name, other.gpu.name):
        return True
    short, long = sorted((_stem(one.gpu.name), _stem(other.gpu.name)), key=len)
    cut = "..." in one.gpu.name + other.gpu.name
    return long.startswith(short) if cut else short == long


def _stem(name: str) -> str:
    return re.sub(r"^nvidia|\W", "", name.lower())


def _merge_card(one: Card, other: Card) -> Card:
    a, b = one.gpu, other.gpu
    gpu = replace(
        a,
        name=b.name if a.name == UNNAMED or ("..." in a.name and b.name != UNNAMED) else a.name,
        capability=a.capability or b.capability,
        inferred=a.inferred if a.capability else b.inferred,
        memory_mib=a.memory_mib or b.memory_mib,
        uuid=a.uuid or b.uuid,
        mig=a.mig or b.mig,
        vgpu=a.vgpu or b.vgpu,
        display=a.display or b.display,
    )
    slices = other.slices or one.slices
    if slices:
        slices = tuple(replace(part, capability=gpu.capability) for part in slices)
    return Card(completed(gpu), slices)


def _host(reading: Reading, sources: dict[str, str]) -> Host:
    libcuda = Libcuda("forward-compat") if _cuda_outruns_driver(reading) else None
    renamed = {"fault": "driver_fault", "wsl2": "platforms", "cuda": "libcuda" if libcuda else ""}
    sources = {renamed.get(name, name): source for name, source in sources.items()}
    if reading.wsl2:
        sources["os"] = sources["platforms"]
    host = Host(
        os="linux" if reading.wsl2 else reading.os or "linux",
        arch=reading.arch or "x86_64",
        glibc=reading.glibc,
        platforms=("wsl2",) if reading.wsl2 else (),
        libcuda=libcuda,
        system_cudnn=reading.system_cudnn,
        sources={name: via for name, via in sources.items() if name in Host.__dataclass_fields__},
    )
    return with_gpus(host, reading)


def _cuda_outruns_driver(reading: Reading) -> bool:
    """Windows has no forward compatibility, and Jetson numbers its drivers in its own way."""
    if not (reading.cuda and reading.driver) or reading.os == "windows" or reading.wsl2:
        return False
    models = (find_gpu(card.gpu.name) for card in reading.cards or ())
    if any(model and model.kind == "embedded" for model in models):
        return False
    needed = [kit.native["linux"] for cuda, kit in toolkits().items() if cuda <= reading.cuda]
    # A bare branch in the table is a forecast, which proves nothing.
    return any(len(d.parts) > 1 and d.branch > reading.driver.branch for d in needed)
