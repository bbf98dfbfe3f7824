"""List the ways in which a lock differs from what the project asked for, each with its reason."""

from collections.abc import Iterator

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from envfix.adjust.locking import Locked
from envfix.adjust.pythons import declared_python
from envfix.catalog.packages import torch_family
from envfix.environment.inventory import Inventory
from envfix.model.plan import PlanChange
from envfix.model.versions import overlap, release_of
from envfix.project.repository.reading import Repository
from envfix.system.secrets import redact


def plan_changes(
    locked: Locked, repository: Repository, installed: Inventory, python_is_fixed: bool
) -> tuple[PlanChange, ...]:
    # A later one says more about a package than an earlier one.
    changes = (
        *locked.plan.changes,
        *_against_lock_file(locked, repository),
        *_additions(locked),
        *_against_pins(locked, repository, installed),
        *(PlanChange(name, name, None, why) for name, why in locked.choices.left_out.items()),
    )
    return (
        *_other_python(locked, repository, python_is_fixed),
        *repository.dependencies.changes,
        *locked.choices.remarks,
        *{change.package: change for change in changes}.values(),
    )


def ruling_out(installed: Inventory, name: str, wanted: SpecifierSet) -> dict[str, str]:
    """The packages that allow the installed version of `name` but none of the `wanted` ones, each
    with a clause that says so. torchvision and its like do not count: they only follow torch.
    """
    return {
        other.name: f"{other} requires `{name}{need.specifier}`"
        for other in installed.active.values()
        if other.name not in torch_family() - {"torch"}
        if (need := installed.needs(other).get(name)) and name in installed.versions
        if need.specifier.contains(installed.versions[name], prereleases=True)
        if not overlap(str(need.specifier), str(wanted))
    }


def _other_python(locked: Locked, repository: Repository, is_fixed: bool) -> Iterator[PlanChange]:
    declared, python = declared_python(repository), locked.plan.python
    explained = any(remark.package == "python" for remark in locked.choices.remarks)
    if declared and declared[0] != python and not explained:
        why = (
            f"`--python`, `--target` or the existing venv sets Python {python}"
            if is_fixed
            else "that version is not available here, or does not work with the GPU or the packages"
        )
        reason = f"the project names Python {declared[0]} in {declared[1]}, but {why}"
        yield PlanChange("python", declared[0], python, reason)


def _against_lock_file(locked: Locked, repository: Repository) -> Iterator[PlanChange]:
    pins, torch = locked.plan.stack.pins, locked.plan.stack.torch
    # NVIDIA's libraries follow from torch, and a dependency file outranks the lock.
    explained = set(torch.pins if torch else ()) | {
        entry.name
        for entry in locked.choices.pins(repository)
        if not any(entry.specifier.filter(repository.locked.get(str(entry.name), ()), True))
    }
    unexplained = pins.keys() - explained
    for name, versions in repository.locked.items():
        if name in unexplained and release_of(pins[name]) not in map(Version, versions):
            reason = (
                f"the version in {repository.lock} does not work with the GPU or the other packages"
            )
            yield PlanChange(name, versions[-1], pins[name], reason)


def _additions(locked: Locked) -> Iterator[PlanChange]:
    """A package that moved several times is shown from where it began."""
    pins = locked.plan.stack.pins
    first: dict[str, str | None] = {}
    for addition in locked.choices.additions:
        written = redact(addition.entry.written)
        name = addition.entry.name or written
        first[name] = first.get(name) or addition.old
        if name in pins or not addition.old:
            yield PlanChange(name, first[name], pins.get(name, written), addition.reason)


def _against_pins(
    locked: Locked, repository: Repository, installed: Inventory
) -> Iterator[PlanChange]:
    python = locked.plan.python
    for entry in locked.broken_pins(repository):
        name = str(entry.name)
        why = (
            locked.choices.loosened.get(name)
            or " and ".join(ruling_out(installed, name, entry.specifier).values())
            or f"that pin cannot be locked with the other requirements on Python {python}"
        )
        asked = str(entry.specifier).removeprefix("==")
        reason = f"{entry.origin} asks for `{entry.written}`, but {why}"
        yield PlanChange(name, asked, locked.plan.stack.pins[name], reason)
