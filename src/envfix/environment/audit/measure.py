"""An installed torch as a Stack, with the kernels that its files really hold."""

import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from envfix.binary.elf import Elf
from envfix.binary.fatbin import Kernels
from envfix.binary.source import InvalidBinaryError
from envfix.catalog.builds import builds
from envfix.environment.audit.context import TorchContext
from envfix.environment.audit.facts import fact
from envfix.environment.torch_version import TorchVersion
from envfix.model.component import Component
from envfix.model.host import Arch, Os
from envfix.model.stack import Stack
from envfix.model.torch_build import TorchBuild
from envfix.model.versions import MajorMinor, within


def known_build(version: TorchVersion, wheel_version: str, os: Os, arch: Arch) -> TorchBuild:
    """The catalog's row for one of PyTorch's wheels; for any other build, one with no facts."""
    source = "pytorch" if "+" in wheel_version else "pypi"
    rows = [row for row in builds(os, arch) if row.name == version.text]
    if row := next((row for row in rows if row.source == source), next(iter(rows), None)):
        return row
    unknown = Component("torch", str(version.release), version.cuda, None, "inferred")
    libraries = {"torch": unknown} if version.cuda else {}
    return TorchBuild(
        version.release, version.variant, "pytorch", os, arch, (), None, libraries, {}, "measured"
    )


def with_libraries(component: Component, libraries: Mapping[str, Kernels]) -> Component:
    """Packages keep kernels for newer GPUs in files of their own, so every target counts."""
    largest = sorted(libraries, key=lambda file: -libraries[file].total)
    files = {file: libraries[file].every_target for file in largest}
    return replace(
        component,
        targets=tuple(sorted(set().union(*files.values()))),
        files=files,
        ptx_cuda=next(filter(None, (libraries[file].ptx_cuda for file in largest)), None),
    )


def role_of(name: str) -> str | None:
    """`torch`, `cuDNN` or `NCCL`, if a file of this name holds that library's core kernels."""
    files = fact("kernel_files")
    if name in files["torch"]:
        return "torch"
    return next((role for role in ("cuDNN", "NCCL") if re.fullmatch(files[role], name)), None)


def with_kernels(
    build: TorchBuild, role: str, file: str, kernels: Kernels, version: str | None = None
) -> TorchBuild:
    """Older torch links CUDA's libraries in, which swamps the count: the catalog's row stays."""
    swamped = role == "torch" and within(
        str(build.version), f"<{fact('kernels_counted_from')}.dev0"
    )
    if not kernels or not build.cuda or swamped:
        return build
    known = build.libraries.get(role, Component(role, None, build.cuda))
    library = replace(
        known,
        version=version or known.version,
        targets=kernels.targets,
        basis="measured",
        files={file: kernels.targets},
    )
    return replace(build, libraries={**build.libraries, role: library}, inferred=())


def newest_glibc(libraries: Iterable[Elf]) -> MajorMinor | None:
    """The newest that any of them needs."""
    versions = (version for elf in libraries for _, version in elf.needed_versions)
    matches = (re.match(r"GLIBC_(\d+)\.(\d+)", version) for version in versions)
    return max(
        (MajorMinor(int(match[1]), int(match[2])) for match in matches if match), default=None
    )


def measure_stack(context: TorchContext) -> Stack:
    inventory = context.inventory
    wheel_version = context.torch.version if context.torch else ""
    build = known_build(context.version, wheel_version, inventory.layout.os, context.arch)
    loaded = context.imported.process.loaded if context.imported else []
    torch = [str(context.folder / "lib" / name) for name in fact("kernel_files")["torch"]]
    folders = (f"{context.folder}{os.sep}", f"{context.folder.parent / 'nvidia'}{os.sep}")
    own = [path for path in inventory.libraries if path.startswith(folders)]
    seen = set()
    for path in (*torch, *(one.path for one in loaded), *own):
        role = role_of(os.path.basename(path))
        file = context.files.get(path) if role and role not in seen else None
        if role and file:
            seen.add(role)
            version = context.version_of(path) if role != "torch" else None
            with contextlib.suppress(InvalidBinaryError):
                build = with_kernels(build, role, context.short(path), file.kernels, version)
    glibc = newest_glibc(one.file.elf for one in loaded if one.path in inventory.files)
    pins = {**inventory.versions, "torch": wheel_version or context.version.text}
    build = replace(build, glibc=glibc or build.glibc, pythons=(inventory.layout.python,))
    return Stack.of(build, pins)
