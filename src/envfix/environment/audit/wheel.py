"""Judge a wheel that is not installed."""

import errno
import lzma
import posixpath
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from email.parser import BytesHeaderParser
from pathlib import Path
from typing import cast

from packaging.tags import Tag
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from envfix.binary.elf import Elf, ForeignBinaryError, read_elf
from envfix.binary.fatbin import Kernels, read_kernels
from envfix.binary.sections import ELF_MAGIC
from envfix.binary.source import InvalidBinaryError
from envfix.catalog.builds import with_pins
from envfix.environment.audit.facts import cuda_majors, is_nvidia_package, links_torch
from envfix.environment.audit.measure import (
    known_build,
    newest_glibc,
    role_of,
    with_kernels,
    with_libraries,
)
from envfix.environment.inventory import is_library
from envfix.environment.torch_version import parse_torch_version
from envfix.errors import InputError
from envfix.judge import judge, judge_component
from envfix.judge.platform import judge_platform
from envfix.model.component import Component
from envfix.model.finding import Finding, worst_first
from envfix.model.host import Arch, Host, Os
from envfix.model.stack import Stack
from envfix.model.torch_build import WheelPlatform
from envfix.model.versions import MajorMinor

MAX_UNPACKED_BYTES = 32 * 2**30
MAX_EXPANSION = 200
_ARCHES = {"aarch64": "aarch64|arm64", "x86_64": "x86_64|amd64"}
_MAX_TEXT_BYTES = 2**24
_BAD_ARCHIVE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)


@dataclass
class _Contents:
    elves: dict[str, Elf] = field(default_factory=dict)
    kernels: dict[str, Kernels] = field(default_factory=dict)
    damaged: dict[str, str] = field(default_factory=dict)
    metadata: bytes = b""
    torch_version: bytes = b""


def audit_wheel(path: Path, hosts: Sequence[Host], python: str | None = None) -> list[Finding]:
    try:
        name, version, _, tags = parse_wheel_filename(path.name)
    except ValueError as error:
        raise InputError(f"`{path}` does not have a valid wheel name: {error}") from error
    contents = _read(path)
    fix = "download the wheel again"
    findings = [
        Finding("files-damaged", "library-missing", "error", f"`{member}` {reason}", fix)
        for member, reason in contents.damaged.items()
    ]
    for host in hosts:
        platform = _platform(tags, contents, host, python)
        if name == "torch":
            findings += judge(_torch_stack(path, version, platform, contents), host, python)
        else:
            findings += judge_platform(name, platform, host, python)
            findings += _of_code(name, version, contents, host)
    if name != "torch" and any(map(links_torch, contents.elves.values())):
        summary = "envfix cannot tell from the wheel alone whether it loads with your torch"
        fix = "install it, then run `envfix check --env`"
        findings.append(Finding("not-installed", "unknown", "note", summary, fix))
    return worst_first(findings)


def _read(path: Path) -> _Contents:
    contents = _Contents()
    if not path.is_file():
        raise InputError(f"`{path}` is not a file")
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
            if unpacked > min(
                MAX_UNPACKED_BYTES, _MAX_TEXT_BYTES + MAX_EXPANSION * path.stat().st_size
            ):
                raise InputError(
                    f"`{path}` would unpack to {unpacked / 1e9:.1f} GB, which is too much for a "
                    "wheel of its size"
                )
            for member in archive.infolist():
                with archive.open(member) as packed:
                    if re.fullmatch(r"[^/]+\.dist-info/METADATA", member.filename):
                        contents.metadata = packed.read(_MAX_TEXT_BYTES)
                    elif member.filename == "torch/version.py":
                        contents.torch_version = packed.read(_MAX_TEXT_BYTES)
                    elif is_library(member.filename):
                        _read_library(member.filename, cast(zipfile.ZipExtFile, packed), contents)
                    while packed.read(2**20):
                        pass  # to the end, where zipfile compares the checksum
    except PermissionError as error:
        raise InputError(f"cannot read `{path}`: {error.strerror}") from error
    except (*_BAD_ARCHIVE, OSError) as error:
        # A garbled archive gives an OSError with no number, or by a seek to before its start.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        raise InputError(
            f"`{path}` is damaged or incomplete: {error}", "download it again"
        ) from error
    if not contents.metadata:
        raise InputError(f"`{path}` is not a wheel: it has no METADATA")
    return contents


def _read_library(name: str, packed: zipfile.ZipExtFile, contents: _Contents) -> None:
    """Through a temporary file, as seeking back in an archive unpacks from the start."""
    head = packed.peek(len(ELF_MAGIC))
    if head and not head.startswith((ELF_MAGIC, b"MZ")):
        return  # a linker script, or another platform's
    with tempfile.TemporaryFile() as file:
        shutil.copyfileobj(packed, file, 2**20)
        try:
            if not head.startswith(b"MZ"):
                contents.elves[name] = read_elf(file)
            if kernels := read_kernels(file):
                contents.kernels[name] = kernels
        except ForeignBinaryError:
            pass
        except InvalidBinaryError as error:
            contents.damaged[name] = str(error)


def _platform(
    tags: frozenset[Tag], contents: _Contents, host: Host, python: str | None
) -> WheelPlatform:
    platforms = sorted({tag.platform for tag in tags})
    system: str = host.os
    arch: str = host.arch
    if platforms != ["any"]:
        first = platforms[0]
        system = "windows" if first.startswith("win") else "macOS" if "macos" in first else "linux"
        known = (name for name, pattern in _ARCHES.items() if re.search(pattern, first))
        arch = next(known, first.rpartition("_")[2])
    glibc = newest_glibc(contents.elves.values())
    pythons = tuple(
        dict.fromkeys(p for tag in sorted(tags, key=str) for p in _pythons(tag, python))
    )
    return WheelPlatform(system, arch, pythons, glibc)


def _pythons(tag: Tag, asked: str | None) -> Iterator[str]:
    minor = re.fullmatch(r"(?:cp|py)3(\d+)", tag.interpreter)
    open_ended = tag.abi == "none" or (tag.abi == "abi3" and not (asked or "").endswith("t"))
    if asked and open_ended and (not minor or int(minor[1]) <= int(asked[2:].rstrip("t"))):
        yield asked
    elif minor:
        yield f"3.{minor[1]}" + ("t" if tag.abi.endswith("t") else "")


def _torch_stack(
    path: Path, wheel_version: Version, platform: WheelPlatform, contents: _Contents
) -> Stack:
    try:
        version = parse_torch_version(contents.torch_version.decode(errors="replace"))
    except ValueError as error:
        raise InputError(f"`{path}` has no readable `torch/version.py`") from error
    if version.other_gpus:
        raise InputError(f"`{path}` is a {version.other_gpus} build", "envfix judges NVIDIA GPUs")
    system, arch = cast(Os, platform.os), cast(Arch, platform.arch)
    build = known_build(version, str(wheel_version), system, arch)
    # Where torch's kernels are split, `libtorch_cuda_cu.so` sorts last, and has most of them.
    for member in sorted(contents.kernels):
        if role := role_of(posixpath.basename(member)):
            build = with_kernels(build, role, member, contents.kernels[member])
    build = replace(build, pythons=platform.pythons, glibc=platform.glibc or build.glibc)
    requires = BytesHeaderParser().parsebytes(contents.metadata).get_all("Requires-Dist", [])
    pins = re.findall(r"^(nvidia-[\w-]+) *\(?==([\d.]*\d)\b", "\n".join(map(str, requires)), re.M)
    return with_pins(Stack.of(build), {**build.pins, **dict(pins)})


def _of_code(name: str, version: Version, contents: _Contents, host: Host) -> Iterator[Finding]:
    kernels = contents.kernels
    if is_nvidia_package(name):  # the others serve more GPUs than they hold code for
        kernels = {m: k for m, k in kernels.items() if role_of(posixpath.basename(m))}
        if not kernels:
            summary = (
                f"the kernels of {name} were not checked; among NVIDIA's libraries, envfix checks "
                "only those of cuDNN and NCCL"
            )
            yield Finding("kernels-not-judged", "unknown", "note", summary, subject=name)
    majors = cuda_majors(contents.elves.values())
    component = Component(name, str(version), MajorMinor(min(majors), 0) if majors else None)
    yield from judge_component(with_libraries(component, kernels), host)
