"""Ask the indexes for wheels, preferring the versions that are installed."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from envfix.catalog.builds import with_pins
from envfix.catalog.packages import torch_family
from envfix.environment.inventory import Distribution, Inventory
from envfix.errors import RefusalError
from envfix.index.http import Client
from envfix.index.settings import Indexes
from envfix.model.host import Host
from envfix.model.plan import Package
from envfix.model.stack import Stack
from envfix.project.entries import Requirements
from envfix.project.pip_format import parse_entry
from envfix.repair.neighbours import Neighbours
from envfix.repair.permissions import obstacle
from envfix.solver import pylock
from envfix.solver.choose import Request
from envfix.solver.compiler import CompileInput, Compiler
from envfix.solver.constraints import read_constraints

# A lock keeps the versions of hashed packages, and an installed one has no wheel to hash.
_NO_DIGEST = ("0" * 64,)


@dataclass(frozen=True)
class Wheels:
    """The wheels that can be had for one environment."""

    inventory: Inventory
    stack: Stack
    """What is installed."""
    hosts: tuple[Host, ...]
    indexes: Indexes
    pypi_only: bool
    scratch: Path

    @cached_property
    def neighbours(self) -> Neighbours:
        return Neighbours(self.inventory)

    @cached_property
    def compiler(self) -> Compiler:
        options, python = {"--only-binary": [":all:"]}, self.inventory.layout.python
        return Compiler(self.hosts, python, self.indexes, options, [*self._kept()], self.scratch)

    def _kept(self) -> Iterator[Package]:
        for name, version in self.inventory.versions.items():
            with contextlib.suppress(ValueError):  # a name that no index has
                yield Package(name, version, _NO_DIGEST)

    def request(self, names: Sequence[str], constraints: Sequence[str] = ()) -> Request:
        python = self.inventory.layout.python
        asked = Requirements(
            [parse_entry(line, "the environment") for line in names],
            [parse_entry(line, "the environment") for line in constraints],
        )
        limits = replace(read_constraints(asked, self.hosts[0], python), variants=frozenset())
        return Request(self.hosts, python, limits, self.pypi_only)

    def lock(
        self, lines: Mapping[str, str], channel: str | None, constraints: Sequence[str] | None
    ) -> dict[str, Package]:
        """The torch family comes from the folder `channel` of PyTorch's index, if one is given.

        With `constraints`, the dependencies are locked too, but for torch.
        """
        family = {name: lines[name] for name in lines if channel and name in torch_family()}
        if family and self.pypi_only:
            raise RefusalError(
                f"the {' and '.join(family)} that this repair needs is on PyTorch's index",
                "drop `--pypi-only`; `--torch-index` names a mirror of that index",
            )
        query = CompileInput(
            [line for name, line in lines.items() if name not in family],
            family,
            f"{self.indexes.torch}/{channel}" if family else None,
            constraints or (),
            no_deps=constraints is None,
            excludes=() if constraints is None else ["torch"],
        )
        text = pylock.portable(self.compiler.lock(query), self.scratch, self.scratch)
        return {p.name: p for p in pylock.read_packages(text, self.scratch, list(family), {})}

    def same_again(self, names: Collection[str]) -> dict[str, Package]:
        """The very wheels that are installed. One with a local version is from PyTorch's index."""
        by_channel: dict[str, dict[str, str]] = {}
        for name in names:
            version = self.inventory.active[name].version
            version = self.stack.pins[name] if self.stack.torch and name == "torch" else version
            by_channel.setdefault(version.partition("+")[2], {})[name] = f"{name}==={version}"
        locks = (self.lock(lines, channel, None) for channel, lines in by_channel.items())
        return {name: package for locked in locks for name, package in locked.items()}

    def sized(self, package: Package) -> Package:
        """PyTorch's index lists no sizes, so ask for the file's first byte."""
        if package.size or not (package.url or "").startswith("http"):
            return package
        first_byte = {"Range": "bytes=0-0"}
        headers = Client(self.indexes).download(str(package.url), None, 0, first_byte).headers
        size = headers.get("Content-Range", "").rpartition("/")[2]
        size = size or headers.get("Content-Length", "")
        return replace(package, size=int(size)) if size.isdecimal() else package

    def changed(self, locked: Mapping[str, Package], always: Collection[str]) -> dict[str, Package]:
        return {
            name: package
            for name, package in locked.items()
            if name in always or package.version != self.inventory.versions.get(name)
            if not obstacle(self.inventory, name, reinstall=False)
        }

    def afterwards(
        self, stack: Stack, packages: Mapping[str, Package], gone: Collection[Distribution]
    ) -> Stack:
        """The build with every package that the environment would have."""
        removed = {distribution.name for distribution in gone}
        pins = {name: pin for name, pin in self.inventory.versions.items() if name not in removed}
        pins |= {name: package.version for name, package in packages.items() if package.version}
        stack = replace(
            stack, others=tuple(c for c in stack.others if c.package not in {*packages, *removed})
        )
        if any(library.package in packages for library in stack.components):
            return with_pins(stack, pins)
        return replace(stack, pins=pins)
