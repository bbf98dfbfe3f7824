"""How an environment's packages depend on each other, as far as moving one of them goes."""

from collections.abc import Collection, Iterator
from functools import cached_property

from envfix.catalog.packages import companions, source_packages
from envfix.environment.audit.facts import is_nvidia_package
from envfix.environment.inventory import Inventory
from envfix.model.versions import within


class Neighbours:
    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory

    @cached_property
    def followers(self) -> list[str]:
        """The installed packages that move with torch."""
        by_table = [
            companion.name for companion in companions().values() if companion.table_decides
        ]
        return [name for name in (*by_table, *source_packages()) if name in self.inventory.versions]

    @cached_property
    def torch_libraries(self) -> set[str]:
        """The installed NVIDIA packages that are there for torch, directly or through another."""
        active, found, pending = self.inventory.active, set[str](), ["torch"]
        while pending:
            holder = active.get(pending.pop())
            required = self.inventory.pinned_by(holder) if holder else {}
            new = {name for name in required if is_nvidia_package(name) and name in active} - found
            found |= new
            pending += new
        return found

    def asking_for(self, name: str, moving: Collection[str]) -> Iterator[tuple[str, str]]:
        """The packages that stay and require this one, each with its specifier."""
        requirers = self.inventory.requirers(name)
        return ((other, line) for other, line in requirers.items() if other not in moving)

    def constraints(self, moving: Collection[str], overruled: Collection[str] = ()) -> list[str]:
        """What the packages that stay ask of the others. What is unmet already is let be.

        torch's own pins do not hold for the `overruled`: an advisory may move those.
        """
        return [
            name + specifier
            for name, version in self.inventory.versions.items()
            for other, specifier in self.asking_for(name, moving)
            if specifier and within(version, specifier)
            if not (other == "torch" and name in overruled)
        ]

    def unneeded(self, candidates: Collection[str], replaced: Collection[str]) -> set[str]:
        """Those of the candidates that no package that stays requires."""
        gone = set(candidates)
        while held := {name for name in gone if any(self.asking_for(name, {*gone, *replaced}))}:
            gone -= held
        return gone
