"""Tell which torch an interpreter has, without importing it."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from envfix.catalog.builds import builds
from envfix.environment.layout import read_layout
from envfix.environment.torch_version import read_torch_version
from envfix.errors import InputError
from envfix.model.host import Host
from envfix.model.torch_build import TorchBuild


class InstalledTorch(NamedTuple):
    interpreter: Path
    python: str
    build: TorchBuild


def installed_torch(interpreter: Path, host: Host) -> InstalledTorch | None:
    """None when it has no torch, or one that is not a wheel from the catalog."""
    with contextlib.suppress(InputError):
        layout = read_layout(interpreter)
        version = read_torch_version(layout.package("torch"))
        # conda's and vendors' builds carry no such local version, and their kernels differ.
        for build in builds(host.os, host.arch):
            if version and build.name == version.text:
                return InstalledTorch(interpreter, layout.python, build)
    return None
