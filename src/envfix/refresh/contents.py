"""Read facts out of an open wheel, with the readers that `check` uses."""

import re
import shutil
import tempfile
from collections.abc import Callable
from email.parser import BytesHeaderParser
from typing import IO, TypeVar
from zipfile import ZipFile, ZipInfo

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from envfix.binary.elf import read_elf
from envfix.binary.fatbin import read_kernels
from envfix.binary.source import InvalidBinaryError
from envfix.model.component import format_targets
from envfix.project import markers
from envfix.refresh.listing import PlatformRelease

MAX_LIBRARY_BYTES = 8 * 2**30
MAX_TEXT_BYTES = 16 * 2**20
_ANY_PYTHON = "3.12"
_COPY_BYTES = 2**20
_T = TypeVar("_T")


class UnmeasurableError(Exception):
    """The wheel arrived whole, and does not hold what a row needs."""


def members(archive: ZipFile, pattern: str) -> list[ZipInfo]:
    """Those whose path ends in a match, the largest first."""
    found = (info for info in archive.infolist() if re.search(f"(?:{pattern})$", info.filename))
    return sorted(found, key=lambda info: info.file_size, reverse=True)


def text_of(archive: ZipFile, pattern: str) -> bytes:
    found = members(archive, pattern)
    return archive.read(_within(found[0], MAX_TEXT_BYTES)) if found else b""


def requirements(archive: ZipFile, wheel: PlatformRelease) -> dict[str, SpecifierSet]:
    """What the wheel requires on its platform, by package."""
    metadata = BytesHeaderParser().parsebytes(text_of(archive, r"^[^/]+\.dist-info/METADATA"))
    if not metadata:
        raise UnmeasurableError("it has no metadata")
    try:
        needs = [Requirement(str(line)) for line in metadata.get_all("Requires-Dist", [])]
    except InvalidRequirement as error:
        raise UnmeasurableError("one of its requirements is malformed") from error
    where = markers.environment(wheel.os, wheel.arch, next(iter(wheel.pythons), _ANY_PYTHON))
    return {
        canonicalize_name(need.name): need.specifier
        for need in needs
        if markers.holds(need.marker, where)
    }


def exact(specifier: SpecifierSet) -> str | None:
    """The one version that a specifier admits."""
    return next((s.version for s in specifier if s.operator == "==" and "*" not in s.version), None)


def kernels(archive: ZipFile, pattern: str) -> str:
    """The targets of the largest library that matches, as a row lists them."""
    for library in members(archive, pattern)[:1]:
        if targets := _read(archive, library, read_kernels).targets:
            return format_targets(targets)
    raise UnmeasurableError("no GPU code was found where the catalog looks for it")


def linked_cuda(archive: ZipFile) -> int | None:
    """The major version of the CUDA runtime that the wheel's libraries load."""
    for library in members(archive, r"\.so"):
        for name in _read(archive, library, read_elf).needed:
            if match := re.match(r"libcudart[\w.-]*?\.so\.(\d+)", name):
                return int(match[1])
    return None


def _read(archive: ZipFile, library: ZipInfo, reader: Callable[[IO[bytes]], _T]) -> _T:
    # Each seek backwards in a compressed member would download it again, so unpack it once.
    with (
        archive.open(_within(library, MAX_LIBRARY_BYTES)) as member,
        tempfile.TemporaryFile() as copy,
    ):
        shutil.copyfileobj(member, copy, _COPY_BYTES)
        try:
            return reader(copy)
        except InvalidBinaryError as error:
            raise UnmeasurableError(f"`{library.filename}` {error}") from error


def _within(member: ZipInfo, limit: int) -> ZipInfo:
    if member.file_size > limit:
        raise UnmeasurableError(f"`{member.filename}` unpacks to more than {limit >> 20} MB")
    return member
