"""Say in one line if this machine's GPUs or driver do not fit the build, and then exit with 1.

It holds no rules: envfix's judge filled in `SUPPORT` when the recipe was written. It uses only the
standard library of Python 3.8.
"""

from __future__ import annotations

import ctypes
import glob
import os
import platform
import sys
import threading
from typing import Any, NamedTuple

SUPPORT: dict[str, Any] = {}

# NVML's errors for no permission, no kernel driver, no library, and blocked by the system.
_NO_GPU_HERE = (4, 9, 12, 17)


class _Card(NamedTuple):
    name: str
    uuid: str
    capability: str


def _ask_driver() -> tuple[str, list[_Card]]:
    try:
        nvml = ctypes.CDLL("nvml.dll" if os.name == "nt" else "libnvidia-ml.so.1")
    except OSError:
        return "", []

    def call(function: str, *arguments: Any) -> None:
        if code := getattr(nvml, function)(*arguments):
            raise OSError(code, f"{function} gives error {code}")

    def text(function: str, *device: Any) -> str:
        answer = ctypes.create_string_buffer(256)
        getattr(nvml, function)(*device, answer, len(answer))
        return answer.value.decode(errors="replace")

    count, major, minor, device = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    try:
        call("nvmlInitWithFlags", 0)
    except OSError as error:
        if error.errno in _NO_GPU_HERE:
            return "", []
        raise
    call("nvmlDeviceGetCount_v2", ctypes.byref(count))
    cards = []
    for index in range(count.value):
        call("nvmlDeviceGetHandleByIndex_v2", index, ctypes.byref(device))
        call("nvmlDeviceGetCudaComputeCapability", device, ctypes.byref(major), ctypes.byref(minor))
        name, uuid = text("nvmlDeviceGetName", device), text("nvmlDeviceGetUUID", device)
        cards.append(_Card(name or f"GPU {index}", uuid, f"{major.value}.{minor.value}"))
    return text("nvmlSystemGetDriverVersion"), cards


def _visible(cards: list[_Card]) -> list[list[_Card]]:
    """For each device that CUDA would offer, the cards that it could be."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return [[card] for card in cards]
    in_order = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    devices = []
    for entry in (word.strip() for word in setting.split(",")):
        named = [card for card in cards if entry.startswith("GPU-") and card.uuid.startswith(entry)]
        if entry.isdecimal() and int(entry) < len(cards):
            named = [cards[int(entry)]] if in_order else cards
        elif entry.startswith("MIG-"):
            named = cards
        if not named:
            break
        devices.append(named)
    return devices


def _fault(card: _Card, driver: str, several: bool) -> str:
    row = SUPPORT["capabilities"].get(card.capability, {})
    windows = os.name == "nt" or "microsoft" in platform.release().lower()
    floor = row.get("windows" if windows else "linux")
    fault = row.get("fault") or (several and row.get("fault_if_several"))
    if not fault and floor and driver and _numbers(driver) < _numbers(floor):
        fault = f"it needs driver {floor} or later, not {driver}"
    return f"{card.name}: {fault}" if fault else ""


def _doubt(card: _Card, driver: str) -> str:
    unknown = {"doubt": f"its capability {card.capability} is newer than this recipe"}
    doubt = SUPPORT["capabilities"].get(card.capability, unknown).get("doubt")
    doubt = doubt or ("" if driver else "the driver does not tell its version")
    return f"{card.name}: {doubt}" if doubt else ""


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


def _verdict(no_gpu: str) -> tuple[int, str]:
    try:
        driver, cards = _ask_driver()
        devices = _visible(cards)
        faults = [[_fault(card, driver, len(devices) > 1) for card in each] for each in devices]
    except (OSError, AttributeError, ValueError) as error:
        return 0, f"could not check the GPUs: {getattr(error, 'strerror', None) or error}"
    if certain := [each[0] for each in faults if all(each)]:
        return 1, f"torch {SUPPORT['torch']} does not fit this machine's {certain[0]}"
    doubts = [fault for each in faults for fault in each]
    doubts += [_doubt(card, driver) for each in devices for card in each]
    if doubt := next(filter(None, doubts), ""):
        return 0, f"torch {SUPPORT['torch']} may not fit this machine's {doubt}"
    return 0, "" if devices else no_gpu


def _verdict_in_time(no_gpu: str) -> tuple[int, str]:
    answers = [(0, "could not check the GPUs: the NVIDIA driver does not answer")]
    asking = threading.Thread(target=lambda: answers.append(_verdict(no_gpu)))
    asking.start()
    seconds = 8 + 4 * len(glob.glob("/dev/nvidia[0-9]*"))  # a healthy GPU can take 3 s to start
    try:
        asking.join(float(os.environ.get("ENVFIX_PROBE_SECONDS") or seconds))
    except (ValueError, OverflowError):  # a traceback would exit with 1, which means "does not fit"
        return 0, "could not check the GPUs: `ENVFIX_PROBE_SECONDS` is not a number of seconds"
    return answers[-1]


def _main(no_gpu: str = "") -> None:
    """`no_gpu` is what to say on a machine that has none."""
    code, line = _verdict_in_time(no_gpu)
    if line:
        sys.stderr.write(f"envfix: {line}\n")
        sys.stderr.flush()
    os._exit(code)  # a call that hangs in the driver would hold up an ordinary exit


if __name__ == "__main__" and SUPPORT:
    _main(*sys.argv[1:])
