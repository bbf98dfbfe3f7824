"""Requirements of torch, or of a package built on it, that are absent or in another version."""

import os
from collections.abc import Iterator, Sequence

from packaging.requirements import Requirement

from envfix.catalog.imports import providers_of
from envfix.environment.audit.context import AuditContext, some
from envfix.environment.audit.facts import fact, is_nvidia_library, is_nvidia_package
from envfix.environment.audit.python_imports import FailedImport, failed_imports
from envfix.environment.audit.runtimes import of_runtime
from envfix.environment.audit.shadows import minor_of
from envfix.environment.inventory import Distribution
from envfix.model.finding import Finding, Severity
from envfix.model.remedy import Require
from envfix.model.versions import within


def unmet_requirements(context: AuditContext, skip: Sequence[str]) -> Iterator[Finding]:
    broken = list(_broken_imports(context, skip))
    yield from broken
    skip = [*skip, *(name for finding in broken for name in finding.involved)]
    inventory, absent = context.inventory, {}
    for name, requirement in context.required.items():
        installed = inventory.active.get(name)
        if name in skip:
            continue
        if not installed:
            # conda and Debian ship modules without metadata, and under other names.
            module = name.replace("-", "_")
            present = (f / n for f in inventory.layout.path for n in (module, f"{module}.py"))
            if is_nvidia_package(name) or not any(map(os.path.exists, present)):
                absent[name] = requirement
        elif name in inventory.versions and not within(
            inventory.versions[name], str(requirement.specifier)
        ):
            yield _other_version(context, installed, requirement)
    if context.torch and inventory.conda_package(context.torch):
        absent = {name: line for name, line in absent.items() if not is_nvidia_package(name)}
    if absent:
        yield _absent(context, absent)


def _broken_imports(context: AuditContext, skip: Sequence[str]) -> Iterator[Finding]:
    """Many unmet requirements do no harm. These stop a package from being imported."""
    inventory = context.inventory
    for owner in filter(context.is_stack, inventory.active.values()):
        unmet = {
            name: str(line.specifier)
            for name, line in inventory.needs(owner).items()
            if name not in skip and name != "torch" and not is_nvidia_package(name)
            if name not in inventory.active
            or not within(inventory.versions.get(name, "0"), str(line.specifier))
        }
        blamed: dict[str, FailedImport] = {}
        for failure in failed_imports(inventory.layout, owner) if unmet else ():
            providers = (failure.module.lower().replace("_", "-"), *providers_of(failure.module))
            if name := next((name for name in providers if name in unmet), None):
                blamed.setdefault(name, failure)
        for name, failure in blamed.items():
            installed = inventory.active.get(name)
            what = " from ".join(f"`{part}`" for part in (failure.name, failure.module) if part)
            why = f"{installed} does not have it" if installed else f"{name} is not installed"
            yield Finding(
                "pin-not-met" if installed else "requirement-absent",
                "library-conflict" if installed else "library-missing",
                "error",
                f"{owner} cannot be imported: it imports {what}, and {why}",
                f"install `{name}{unmet[name]}`",
                changes_packages=True,
                evidence=(f"the import is in {context.short(failure.file)}",),
            ).about(name, remedies=[Require(name, unmet[name])])


def _other_version(
    context: AuditContext, installed: Distribution, requirement: Requirement
) -> Finding:
    stems = {os.path.basename(path).partition(".so")[0] for path in installed.libraries}
    faults = context.claim(
        lambda f: (
            f.path in installed.files
            or (f.kind == "missing" and f.name.partition(".so")[0] in stems)
            or (f.wanted_by and f.wanted_by.path in installed.files and not of_runtime(f))
        )
    )
    pinned = next((s.version for s in requirement.specifier if s.operator == "=="), "")
    old_cudnn = (
        "cudnn" in installed.name and pinned and minor_of(installed.version) < minor_of(pinned)
    )
    severity: Severity = "note"
    effect = "no library or symbol is missing because of that"
    if faults:
        severity, effect = "error", "torch does not load with it"
    elif old_cudnn:
        severity = "error"
        effect = "torch refuses a cuDNN that is older than the one it was built with"
    elif "triton" in installed.name:
        severity, effect = "warning", "`torch.compile` is likely to fail"
    elif not is_nvidia_package(installed.name):
        severity = "warning" if installed.name in fact("needed_by_ordinary_use") else "note"
        effect = "torch may fail with it"
    line = f"{installed.name}{requirement.specifier}"
    finding = Finding(
        "pin-not-met",
        "library-conflict",
        severity,
        f"torch needs `{line}`, and {installed.version} is installed: {effect}",
        f"install `{line}`" if severity != "note" else "",
        changes_packages=True,
        evidence=some(faults),
    )
    remedy = Require(installed.name, str(requirement.specifier))
    return finding.about(installed.name, remedies=() if severity == "note" else (remedy,))


def _absent(context: AuditContext, absent: dict[str, Requirement]) -> Finding:
    faults = []
    if any(map(is_nvidia_package, absent)):
        faults = context.claim(
            lambda f: (
                f.kind == "missing"
                and is_nvidia_library(f.name)
                and not context.own_copy(f.name)
                and context.stops_torch([f])
            )
        )
    vital = bool(faults or set(absent) & set(fact("needed_by_ordinary_use")))
    lines = [f"{name}{requirement.specifier}" for name, requirement in absent.items()]
    names = ", ".join(some(absent))
    finding = Finding(
        "requirement-absent",
        "library-missing",
        "error" if vital else "warning",
        f"torch requires {names}, which {'are' if len(absent) > 1 else 'is'} not installed",
        f"install {', '.join(f'`{line}`' for line in lines)}",
        changes_packages=True,
        evidence=some(faults),
    )
    remedies = (Require(name, str(line.specifier)) for name, line in absent.items())
    return finding.about(*absent, remedies=remedies)
