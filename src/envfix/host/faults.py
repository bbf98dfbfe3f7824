"""Turn NVML's error codes and nvidia-smi's error messages into DriverFaults."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from envfix.host.reading import Reading
from envfix.model.host import DriverFault

NO_DEVICES = "No devices were found"
_QUOTED_CHARACTERS = 160


@cache
def _rows() -> Any:
    return json.loads((Path(__file__).parent / "data" / "faults.json").read_bytes())["faults"]


def fault_from_code(code: int, message: str) -> DriverFault:
    row = next((row for row in _rows() if row["code"] == code), None)
    if row is None:
        return DriverFault("failed", f"NVML failed with error {code}: {message}")
    return DriverFault(row["kind"], f"{row['detail']} (NVML error {code})")


def read_errors(lines: Sequence[str]) -> Iterator[Reading]:
    for number, line in enumerate(lines):
        if fault := fault_from_line(line):
            yield Reading("nvidia-smi", fault=fault, line=number)


def fault_from_line(line: str) -> DriverFault | None:
    for row in _rows():
        if match := re.search(row["pattern"], line):
            said = line[match.start() :].split(". ")[0].split("|")[0][:_QUOTED_CHARACTERS].strip()
            return DriverFault(row["kind"], f"{row['detail']} (`{said}`)")
    return None
