"""Which GPUs a library holds code for. Only headers are read; nothing is decompressed."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO

from envfix.binary.containers import entries
from envfix.binary.source import Source
from envfix.model.component import Target, parse_targets
from envfix.model.versions import MajorMinor

# PTX versions run four behind CUDA's, but for these, where two CUDA releases shared PTX 8.5.
_CUDA_OF_PTX = {
    MajorMinor(8, 6): MajorMinor(12, 7),
    MajorMinor(8, 7): MajorMinor(12, 8),
    MajorMinor(8, 8): MajorMinor(12, 9),
}


@dataclass(frozen=True)
class Kernels:
    """A container is one compiled source file, with code for some targets."""

    containers: Mapping[frozenset[Target], int] = field(default_factory=dict, hash=False)
    """How many containers hold each set of targets."""
    ptx_cuda: MajorMinor | None = None
    """The CUDA version that a driver must know to compile the PTX."""

    def __bool__(self) -> bool:
        return bool(self.containers)

    @property
    def total(self) -> int:
        return sum(self.containers.values())

    @property
    def every_target(self) -> tuple[Target, ...]:
        return tuple(sorted(frozenset().union(*self.containers)))

    @property
    def targets(self) -> tuple[Target, ...]:
        """Those in at least half of the containers. One stray kernel does not serve a GPU."""
        return tuple(t for t in self.every_target if 2 * self._count(t) >= self.total)

    def _count(self, target: Target) -> int:
        return sum(n for targets, n in self.containers.items() if target in targets)


def read_kernels(file: IO[bytes]) -> Kernels:
    """Empty for a library without GPU code. Raises InvalidBinaryError."""
    found: dict[int, set[Target]] = {}
    ptx_cuda = []
    for container, name, numbers in entries(Source(file)):
        (target,) = parse_targets(name)
        found.setdefault(container, set()).add(target)
        if target.ptx:
            version = MajorMinor(*numbers)
            ptx_cuda.append(_CUDA_OF_PTX.get(version, MajorMinor(version.major + 4, version.minor)))
    return Kernels(Counter(map(frozenset, found.values())), max(ptx_cuda, default=None))
