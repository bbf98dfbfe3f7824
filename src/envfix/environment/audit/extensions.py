"""Find the packages that are compiled against torch or CUDA, and load them after torch."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from envfix.binary.library import LibraryFile
from envfix.binary.loader import Fault
from envfix.binary.source import InvalidBinaryError, OtherFormatError
from envfix.catalog.packages import facts_of
from envfix.environment.audit.context import AuditContext, TorchContext
from envfix.environment.audit.facts import fact, is_torch_library, links_torch
from envfix.environment.audit.measure import with_libraries
from envfix.environment.inventory import Distribution
from envfix.model.component import Component
from envfix.model.finding import Finding
from envfix.model.remedy import Match
from envfix.model.versions import MajorMinor


@dataclass
class Extension:
    """The libraries of one distribution, or of one folder that was built in place."""

    name: str
    distribution: Distribution | None
    libraries: dict[str, LibraryFile] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    against_torch: list[str] = field(default_factory=list)
    faults: dict[str, list[Fault]] = field(default_factory=dict)
    """Of each library that is built against torch, when it is opened after torch."""
    component: Component | None = None
    """Its GPU code, once that has been measured."""

    def __str__(self) -> str:
        return str(self.distribution or f"`{self.name}`")

    def measure(
        self, context: AuditContext, libraries: Mapping[str, LibraryFile], cuda: MajorMinor | None
    ) -> None:
        """Make its Component from the libraries that are in use."""
        kernels = {
            context.short(path): file.kernels for path, file in libraries.items() if file.kernels
        }
        if kernels and not facts_of(self.name).works_without_its_binaries:
            version, package = (
                (self.distribution.version, self.name) if self.distribution else (None, None)
            )
            component = Component(self.name, version, cuda, origin="installed", package=package)
            self.component = with_libraries(component, kernels)

    def blamed(self, finding: Finding) -> Finding:
        curable = self.distribution and finding.changes_packages
        return finding.about(self.name, remedies=[Match(self.name)] if curable else [])


def find_extensions(context: AuditContext) -> list[Extension]:
    inventory, found = context.inventory, dict[str, Extension]()
    python = inventory.layout.python.replace(".", "")
    for path in inventory.libraries:
        owner = next(iter(inventory.owners(path)), None)
        tag = re.search(r"\.(?:cpython-|cp)(\d+t?)m?-", os.path.basename(path))
        top = context.short(path).split(os.sep)[0] or os.path.basename(os.path.dirname(path))
        if owner and (context.is_core(owner) or owner not in inventory.visible):
            continue
        if not owner and top in ("torch", "functorch", "nvidia", "triton"):
            continue
        if (tag and tag[1] != python) or _is_for_another_torch(context.short(path), context):
            continue
        name = owner.name if owner else top
        extension = found.setdefault(name, Extension(name, owner))
        file = context.files.get(path)
        try:
            if file and file.kernels is not None:
                extension.libraries[path] = file
            if file and not inventory.layout.windows and links_torch(file.elf):
                extension.against_torch.append(path)
        except OtherFormatError:
            continue
        except InvalidBinaryError as error:
            extension.unreadable[path] = str(error)
    return list(found.values())


def _is_for_another_torch(path: str, context: AuditContext) -> bool:
    """Some packages ship a library for each torch or CUDA, and say which in its name."""
    if not isinstance(context, TorchContext):
        return False
    series = re.search(r"(?:\b|_)torch_?([12])[._]?(\d\d?)(?!\d)", path)
    if series and (int(series[1]), int(series[2])) != context.version.release.release[:2]:
        return True
    cuda, major = context.version.cuda, re.search(r"[/_-]cu(1\d)\d?(?!\d)", path)
    if major:
        return not cuda or cuda.major != int(major[1])
    return bool(series) and not cuda and "cuda" in path


def load_extensions(context: TorchContext, extensions: Sequence[Extension]) -> None:
    """Add to the context's faults. A package is trusted to open its own libraries in order."""
    if not context.imported:
        return
    # Where torch's own loading broke off, its other libraries are still not the extension's fault.
    of_torch = list(map(str, context.folder.glob("lib/*.so*"))) if context.imported.faults else []
    for extension in extensions:
        by_name = {os.path.basename(path): path for path in (*of_torch, *extension.libraries)}
        for path in extension.against_torch:
            process = context.imported.process.fork()
            process.opened_by_hand = by_name
            extension.faults[path] = [
                fault
                for fault in process.open(path)[1]
                if not (fault.wanted_by and fault.wanted_by.path in of_torch)
                and not _among_siblings(extension, fault)
            ]
            context.faults += extension.faults[path]


def _among_siblings(extension: Extension, fault: Fault) -> bool:
    with contextlib.suppress(InvalidBinaryError):
        return (
            fault.kind == "symbol"
            and not is_of_torch(fault)
            and all(
                any(file.symbols.define(symbol) for file in extension.libraries.values())
                for symbol in fault.symbols
            )
        )
    return False


def is_of_torch(fault: Fault) -> bool:
    if fault.kind == "missing":
        return is_torch_library(fault.name)
    return any(re.match(fact("torch_symbols"), symbol.text) for symbol in fault.symbols)
