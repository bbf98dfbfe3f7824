"""Judge an installed environment from its files. None of its code is run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from envfix.binary.library import LibraryFiles
from envfix.catalog.frameworks import frameworks
from envfix.catalog.packages import facts_of
from envfix.environment.activation import read_settings
from envfix.environment.audit import interpreter, libraries, ownership, pins, runtimes, shadows
from envfix.environment.audit.context import AuditContext, TorchContext
from envfix.environment.audit.cuda_users import find_cuda_users
from envfix.environment.audit.extension_faults import extension_findings
from envfix.environment.audit.extensions import Extension, find_extensions, load_extensions
from envfix.environment.audit.measure import measure_stack
from envfix.environment.audit.numpy_abi import numpy_findings
from envfix.environment.audit.python_imports import hidden_modules
from envfix.environment.audit.toolchain import toolchain_findings
from envfix.environment.audit.torch_import import import_torch
from envfix.environment.audit.verdicts import verdicts
from envfix.environment.inventory import MAX_FILES, Inventory
from envfix.environment.layout import read_layout
from envfix.environment.torch_version import read_torch_version
from envfix.environment.venv_steps import Venv
from envfix.host.probes.machine import ARCH_NAMES
from envfix.judge.machine import judge_hosts
from envfix.model.finding import Finding, worst_first
from envfix.model.host import Arch, Host
from envfix.model.stack import Stack


@dataclass(frozen=True)
class Audit:
    inventory: Inventory
    stack: Stack
    """Its pins are every installed package. It has no torch if envfix can judge none."""
    findings: tuple[Finding, ...]
    """The worst first."""
    extensions: tuple[str, ...] = ()
    """The packages that are compiled against torch."""


def audit(
    env: Path | None,
    hosts: Sequence[Host],
    environ: Mapping[str, str] = os.environ,
    hashes: bool = False,
) -> Audit:
    """`environ` is what the environment would be started with. `hashes` reads every file."""
    inventory = Inventory(read_layout(env, environ))
    findings = [*judge_hosts(hosts), *interpreter.of_interpreter(inventory.layout)]
    findings += interpreter.of_earlier_repairs(inventory.layout, environ)
    environ = read_settings(inventory.layout).applied(environ)
    context, unusable = _read(inventory, hosts, environ)
    extensions = find_extensions(context)
    if isinstance(context, TorchContext):
        load_extensions(context, extensions)
        stack = measure_stack(context)
        findings += _with_torch(context, stack, extensions, hashes)
    else:
        arch = _own_arch() or hosts[0].arch
        stack = Stack(os=inventory.layout.os, arch=arch, torch=None, pins=inventory.versions)
        findings += _without_torch(context, extensions, hashes)
    users = find_cuda_users(context, stack, extensions)
    stack = replace(stack, others=tuple(filter(None, (e.component for e in extensions))))
    told = set(_at_fault(findings))
    loading = {e.name for e in extensions if e.faults and not all(e.faults.values())}
    for finding in (f for host in hosts for f in verdicts(stack, host, told, loading)):
        user = users.get(finding.subject) if finding.severity == "error" else None
        findings.append(user.with_cure(finding) if user else finding)
    findings += [finding for user in users.values() for finding in user.findings()]
    if isinstance(context, TorchContext):
        findings += interpreter.loading_not_checked(context, findings)
        site = f"{context.folder.parent}{os.sep}"
        findings = [
            replace(finding, evidence=tuple(line.replace(site, "") for line in finding.evidence))
            for finding in findings
        ]
    elif unusable and not (unusable.rule == "no-torch" and _needs_no_torch(inventory, stack)):
        findings.append(unusable)
    if not inventory.whole:
        summary = f"could not look for extensions beyond the first {MAX_FILES:,} files"
        findings.append(Finding("too-many-files", "unknown", "warning", summary))
    compiled = tuple(extension.name for extension in extensions if extension.against_torch)
    return Audit(inventory, stack, tuple(worst_first(findings)), compiled)


def _read(
    inventory: Inventory, hosts: Sequence[Host], environ: Mapping[str, str]
) -> tuple[AuditContext, Finding | None]:
    """With the reason, if there is no torch that envfix can judge."""
    folder, files = inventory.layout.package("torch"), LibraryFiles()
    bare = AuditContext(inventory, hosts, environ, files)
    version = read_torch_version(folder)
    if not (folder and version):
        return bare, interpreter.no_torch(inventory, folder)
    if version.other_gpus:
        return bare, interpreter.for_other_gpus(version, hosts)
    arch = inventory.torch_arch or hosts[0].arch
    context = TorchContext(
        inventory, hosts, environ, files, folder=folder, version=version, arch=arch
    )
    if arch == _own_arch() and not inventory.layout.windows and any(folder.glob("lib/*.so")):
        context.imported = import_torch(inventory, folder, version, arch, files, environ)
        context.faults = list(context.imported.faults)
    return context, None


def _own_arch() -> Arch | None:
    return ARCH_NAMES.get(os.uname().machine) if hasattr(os, "uname") else None


def _needs_no_torch(inventory: Inventory, stack: Stack) -> bool:
    """No package requires it, and another one uses the GPU or a plan left torch out."""
    if inventory.requirers("torch"):
        return False
    planned = Venv(inventory.layout.prefix, inventory.layout.python, []).recorded()
    return bool(
        stack.others
        or frameworks().keys() & stack.pins.keys()
        or (planned and "torch" not in planned)
    )


def _at_fault(findings: Sequence[Finding]) -> list[str]:
    return [name for finding in findings if finding.severity != "note" for name in finding.involved]


def _without_torch(
    context: AuditContext, extensions: Sequence[Extension], hashes: bool
) -> list[Finding]:
    for extension in extensions:
        if not (extension.against_torch or facts_of(extension.name).cuda_in_file_names):
            extension.measure(context, extension.libraries, None)
    findings = [*hidden_modules(context), *ownership.collisions(context)]
    # A torch whose files are gone has its own finding.
    return [*findings, *ownership.incomplete(context, ["torch", *_at_fault(findings)], hashes)]


def _with_torch(
    context: TorchContext, stack: Stack, extensions: Sequence[Extension], hashes: bool
) -> list[Finding]:
    """Causes come before their symptoms: each claims the faults that it explains."""
    findings = [
        *interpreter.of_torch_itself(context),
        *hidden_modules(context),
        *ownership.collisions(context),
    ]
    findings += ownership.incomplete(context, _at_fault(findings), hashes)
    findings += shadows.shadows(context)
    findings += pins.unmet_requirements(context, _at_fault(findings))
    glibc = stack.torch.glibc if stack.torch else None
    judged = any(glibc and h.glibc and h.glibc < glibc for h in context.hosts)
    findings += runtimes.old_runtimes(context, skip_glibc=judged)
    findings += libraries.remaining(context)
    findings += libraries.nvrtc_for_cudnn(context, stack)
    for extension in extensions:
        findings += extension_findings(context, extension)
    return [*findings, *numpy_findings(context, extensions), *toolchain_findings(context)]
