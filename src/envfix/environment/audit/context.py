"""Everything that has been read of an environment, for the checks to share."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement

from envfix.binary.library import LibraryFiles
from envfix.binary.loader import Fault
from envfix.catalog.frameworks import frameworks
from envfix.environment.audit.facts import is_nvidia_package
from envfix.environment.audit.torch_import import TorchImport
from envfix.environment.inventory import Distribution, Inventory
from envfix.environment.torch_version import TorchVersion
from envfix.model.host import Arch, Host

_SHOWN = 5


@dataclass
class AuditContext:
    inventory: Inventory
    hosts: Sequence[Host]
    environ: Mapping[str, str]
    files: LibraryFiles
    imported: TorchImport | None = None
    """What `import torch` loads. None without torch, and where this machine cannot tell."""
    faults: list[Fault] = field(default_factory=list)
    """Those that no finding has explained yet."""

    def claim(self, explains: Callable[[Fault], object]) -> list[Fault]:
        """Take the faults that one cause explains, so that no other finding repeats them."""
        taken = [fault for fault in self.faults if explains(fault)]
        self.faults = [fault for fault in self.faults if fault not in taken]
        return taken

    def claim_alike(
        self, wanted: Callable[[Fault], object], key: Callable[[Fault], object]
    ) -> list[list[Fault]]:
        """Take these faults, in groups that share a key."""
        groups: dict[object, list[Fault]] = {}
        for fault in self.claim(wanted):
            groups.setdefault(key(fault), []).append(fault)
        return list(groups.values())

    def stops_torch(self, faults: Sequence[Fault]) -> bool:
        return bool(self.imported and any(fault in self.imported.faults for fault in faults))

    @cached_property
    def torch(self) -> Distribution | None:
        return None

    @cached_property
    def required(self) -> dict[str, Requirement]:
        """By torch."""
        return self.inventory.pinned_by(self.torch) if self.torch else {}

    def is_core(self, distribution: Distribution) -> bool:
        """torch, or one of NVIDIA's libraries."""
        return distribution.name == "torch" or is_nvidia_package(distribution.name)

    def is_stack(self, distribution: Distribution) -> bool:
        """Part of torch, needed by it, or built on it."""
        return (
            self.is_core(distribution)
            or distribution.name in (*self.required, "numpy", *frameworks())
            or (bool(distribution.libraries) and "torch" in self.inventory.needs(distribution))
        )

    def own_copy(self, name: str) -> str | None:
        """The environment's copy of one of torch's or NVIDIA's libraries."""
        return self._core_libraries.get(name)

    @cached_property
    def _core_libraries(self) -> dict[str, str]:
        wanted = [d for d in self.inventory.visible if self.is_core(d) and "triton" not in d.name]
        wanted.sort(key=lambda distribution: distribution.name in ("torch", *self.required))
        return {
            os.path.basename(path): path
            for distribution in wanted
            for path in distribution.libraries
            if self.inventory.exists(path)
        }

    def short(self, path: str | Path) -> str:
        """A path inside a folder of packages, from there on."""
        inside = (str(f) + os.sep for f in sorted(self.inventory.layout.path, reverse=True))
        return next((str(path)[len(f) :] for f in inside if str(path).startswith(f)), str(path))

    def version_of(self, path: str) -> str | None:
        """The version of one of NVIDIA's libraries, as far as its wheel, name or header tells."""
        for owner in self.inventory.owners(path):
            if is_nvidia_package(owner.name) and len(self.inventory.owners(path)) == 1:
                return self.inventory.versions.get(owner.name)
        if named := re.search(r"\.so\.(\d+\.\d+[.\d]*\d)$", os.path.realpath(path)):
            return named[1]
        header = Path(path).parent.parent / "include" / "cudnn_version.h"
        with contextlib.suppress(OSError):
            numbers = re.findall(
                rb"define CUDNN_(?:MAJOR|MINOR|PATCHLEVEL) +(\d+)", header.read_bytes()
            )
            if "cudnn" in os.path.basename(path) and len(numbers) == 3:
                return b".".join(numbers).decode()
        return None


@dataclass(kw_only=True)
class TorchContext(AuditContext):
    """Of an environment that has a torch."""

    folder: Path
    version: TorchVersion
    arch: Arch

    @cached_property
    def torch(self) -> Distribution | None:
        release = self.version.text.partition("+")[0]
        here = (
            d for d in self.inventory.every if d.name == "torch" and d.site == self.folder.parent
        )
        exact = (d for d in here if d.version.partition("+")[0] == release)
        return next(exact, self.inventory.active.get("torch"))


def some(lines: Iterable[object]) -> tuple[str, ...]:
    """The first few, as evidence."""
    texts = list(dict.fromkeys(map(str, lines)))
    more = [f"and {len(texts) - _SHOWN} more"] if len(texts) > _SHOWN + 1 else texts[_SHOWN:]
    return (*texts[:_SHOWN], *more)
