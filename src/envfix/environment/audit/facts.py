"""The audit's data file, and what it says of the names of packages and libraries."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from envfix.binary.elf import Elf
from envfix.catalog.tables import read_table


@cache
def fact(name: str) -> Any:
    return read_table(Path(__file__).parent / "data", "audit")[name]


def is_nvidia_package(name: str) -> bool:
    """CUDA's own libraries and Triton: torch needs them, and they are not built against it."""
    return bool(re.fullmatch(fact("nvidia_packages"), name))


def is_nvidia_library(name: str) -> bool:
    return bool(re.match(fact("nvidia_libraries"), name))


def is_torch_library(name: str) -> bool:
    return bool(re.fullmatch(fact("torch_libraries"), name))


def links_torch(elf: Elf) -> bool:
    return any(map(is_torch_library, elf.needed))


def cuda_majors(libraries: Iterable[Elf]) -> set[int]:
    """Those of the CUDA runtimes that they link, a renamed copy included."""
    names = (name for elf in libraries for name in elf.needed)
    return {
        int(m[1]) for n in names if (m := re.fullmatch(r"libcudart[\w.-]*?\.so\.(\d+)[.\d]*", n))
    }
