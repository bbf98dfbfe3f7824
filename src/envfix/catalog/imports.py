"""Which well-known distribution provides an import name."""

import sys
from functools import cache

from envfix.catalog.tables import SHIPPED, read_table


def providers_of(module: str) -> list[str]:
    """The usual one first. `module` may be dotted."""
    prefixes = (module.rsplit(".", up)[0] for up in range(module.count(".") + 1))
    return next(filter(None, map(_providers().get, prefixes)), [])


def distribution_of(module: str) -> str | None:
    return next(iter(providers_of(module)), None)


def is_known_module(module: str) -> bool:
    """By this very name, and not as a part of another."""
    return module in _providers()


def is_well_known(distribution: str) -> bool:
    return any(distribution in names for names in _providers().values())


@cache
def standard_modules() -> frozenset[str]:
    """Of any Python that envfix builds for: its own need not be the program's."""
    return sys.stdlib_module_names | set(read_table(SHIPPED, "standard-modules")["modules"])


@cache
def _providers() -> dict[str, list[str]]:
    providers: dict[str, list[str]] = {}
    for row in read_table(SHIPPED, "imports")["packages"]:
        for module in row.get("modules", "").split():
            providers.setdefault(module, []).append(row["package"])
    return providers
