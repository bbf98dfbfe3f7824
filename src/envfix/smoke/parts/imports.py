"""Import the packages that the user asked for by name."""

from __future__ import annotations

import json
import re
import sys
import sysconfig
from pathlib import Path
from typing import Sequence

_NOT_THE_PACKAGE = {"test", "tests", "doc", "docs", "example", "examples", "benchmarks", "scripts"}
_NEEDS_GPU = re.compile(
    r"no NVIDIA driver|No CUDA GPUs|no CUDA[- ](capable device|runtime is found)"
    r"|lib(cuda|nvidia-ml)\.so"
    r"|0 active drivers|CUDA driver version is insufficient|NVML Shared Library|Driver Not Loaded"
    r"|(CUDA|GPU)( device)? (is )?(not available|unavailable|required)"
    r"|requires? (a )?(GPU|CUDA device)",
    re.IGNORECASE,
)


def needs_gpu(messages: Sequence[str]) -> bool:
    """Whether an import's error, or one of its causes, only says that there is no GPU."""
    return any(map(_NEEDS_GPU.search, messages))


def requested_modules() -> list[str]:
    """Of the packages that the plan of this venv was asked for, and that are still installed."""
    try:
        record = json.loads(Path(sys.prefix, ".envfix", "installed.json").read_bytes())
        names = {name for name, package in record["packages"].items() if package.get("requested")}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return []
    infos = sorted(Path(sysconfig.get_path("purelib")).glob("*.dist-info"))
    named = (i for i in infos if re.sub(r"[-_.]+", "-", i.stem.rpartition("-")[0]).lower() in names)
    return list(dict.fromkeys(filter(None, map(module_of, named))))


def module_of(info: Path) -> str | None:
    """The main module of an installed distribution. None if it has none, as a metapackage."""
    try:
        files = [
            line.partition(",")[0] for line in (info / "RECORD").read_text("utf-8").split("\n")
        ]
    except (OSError, ValueError):
        return None
    found = (
        re.fullmatch(r"((?:\w+/)*\w+)/__init__\.py|(\w+)(?:\.py|\.[\w.-]*so)", f) for f in files
    )
    paths = [(match[1] or match[2]).split("/") for match in found if match]
    name = re.sub(r"[\W_]", "", info.stem.rpartition("-")[0]).lower()

    def distance(path: list[str]) -> tuple[bool, int, bool, list[str]]:
        plain = "".join(path).replace("_", "").lower()
        return plain != name, len(path), plain not in name, path

    public = [
        p for p in paths if p[0][0].isalpha() and p[0] not in _NOT_THE_PACKAGE and p != ["setup"]
    ]
    return ".".join(min(public, key=distance)) if public else None
