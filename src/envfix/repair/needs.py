"""What a repair asks of packages, and the wheels that answer it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from envfix.environment.inventory import Distribution
from envfix.model.plan import Package
from envfix.model.stack import Stack
from envfix.model.torch_build import TorchBuild


@dataclass
class Needs:
    """What the remedies ask for. Each package maps to the summary of the finding behind it."""

    restore: dict[str, str] = field(default_factory=dict)
    require: dict[str, str] = field(default_factory=dict)
    match: dict[str, str] = field(default_factory=dict)
    remove: dict[Distribution, str] = field(default_factory=dict)
    specifiers: dict[str, str] = field(default_factory=dict)
    """The versions that will do, for each package in `require`."""
    for_the_program: set[str] = field(default_factory=set)
    """Those in `require` that a log asks for. The audit's own go with the installed torch."""
    other_torch: str | None = None
    """Why torch's build has to change, if it does."""
    suggested: TorchBuild | None = None
    """The build that a diagnosis names in place of one that the judge passes."""


@dataclass(frozen=True)
class Solution:
    stack: Stack
    """With every package that the environment would have."""
    packages: Mapping[str, Package]
    """Those to install."""
    unneeded: Sequence[Distribution] = ()
    torch_moves: bool = False
