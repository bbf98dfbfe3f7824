"""Libraries that torch cannot reach or use, where no other check has named the cause."""

import os
from collections.abc import Iterator
from pathlib import Path

from envfix.binary.loader import Fault, Loaded
from envfix.environment.audit.context import TorchContext, some
from envfix.environment.audit.facts import fact, is_nvidia_library, is_nvidia_package
from envfix.environment.audit.ownership import matches
from envfix.judge.advisories import applying
from envfix.model.finding import Category, Finding
from envfix.model.remedy import Link, Require, Restore
from envfix.model.stack import Stack


def remaining(context: TorchContext) -> Iterator[Finding]:
    """The faults of torch's own loading that nothing else explains."""
    causes = {_cause(fault) for fault in context.faults if context.stops_torch([fault])}
    for faults in context.claim_alike(lambda fault: _cause(fault) in causes, _cause):
        explain = _missing if faults[0].kind == "missing" else _unfit
        yield explain(context, faults[0], some(faults))


def _cause(fault: Fault) -> str:
    return fault.path or fault.name


def _missing(context: TorchContext, fault: Fault, evidence: tuple[str, ...]) -> Finding:
    user = f"`{context.short(fault.wanted_by.path)}`" if fault.wanted_by else "torch"
    summary = f"{user} needs `{fault.name}`, which the loader does not find"
    fix, remedies = f"install the system package that has `{fault.name}`", []
    if own := context.own_copy(fault.name):
        summary = (
            f"{user} needs `{context.short(own)}`, but the loader does not look in that folder"
        )
        fix = f"add `{os.path.dirname(own)}` to `LD_LIBRARY_PATH`"
        if fault.wanted_by and (link := _link_within_reach(context, fault.wanted_by, own)):
            fix, remedies = f"link `{link.path}` to `{link.target}`", [link]
    elif is_nvidia_library(fault.name):
        fix = (
            "install the CUDA libraries that this torch was built with, or one of PyTorch's wheels"
        )
    finding = Finding("not-found", "library-missing", "error", summary, fix, evidence=evidence)
    return finding.about(fault.name, remedies=remedies)


def _link_within_reach(context: TorchContext, user: Loaded, own: str) -> Link | None:
    """A link that puts `own` where `user` looks: for a whole folder that is absent, or the file."""
    assert context.imported
    site = f"{context.folder.parent}{os.sep}"
    places = [
        Path(os.path.normpath(path))
        for path, via in context.imported.process.candidates(os.path.basename(own), user)
        if via in ("RPATH", "RUNPATH")
    ]
    places = [place for place in places if str(place).startswith(site)]
    source = Path(own).parent.parent
    for folder in (place.parent.parent for place in places):
        if folder.name in source.name and not os.path.lexists(folder) and folder.parent.is_dir():
            return Link(folder, os.path.relpath(source, folder.parent))
    place = next((p for p in places if p.parent.is_dir() and not os.path.lexists(p)), None)
    return Link(place, os.path.relpath(own, place.parent)) if place else None


def _unfit(context: TorchContext, fault: Fault, evidence: tuple[str, ...]) -> Finding:
    """A library that is there, and is damaged or lacks what another one needs."""
    user = fault.wanted_by.path if fault.wanted_by else ""
    suspects = [
        (path, d) for path in (fault.path or "", user) for d in context.inventory.owners(path)
    ]
    if changed := next(((p, d) for p, d in suspects if not matches(p, d.files[p])), None):
        path, owner = changed
        summary = f"`{context.short(path)}` is not the file that {owner} installed"
        category: Category = "library-missing" if fault.kind == "damaged" else "library-conflict"
        finding = Finding(
            "overwritten", category, "error", summary, f"reinstall {owner}", True, evidence
        )
        return finding.about(owner.name, remedies=(Restore(owner.name),))
    if fault.kind == "damaged":
        summary = f"`{fault.path}` {fault.detail}"
        fix = "reinstall the package that it belongs to"
        return Finding("files-damaged", "library-missing", "error", summary, fix, evidence=evidence)
    source = next(iter(context.inventory.owners(fault.path or "")), None)
    lacking = f"`{context.short(fault.path)}`" if fault.path else "every library"
    summary = f"`{context.short(user)}` needs `{fault.name}`, which {lacking} lacks"
    fix, remedies = "use the release of that library that this torch was built with", []
    if source and is_nvidia_package(source.name):
        later = f">{source.version.partition('+')[0]}"
        fix, remedies = f"install `{source.name}{later}`", [Require(source.name, later)]
    finding = Finding(
        "undefined-symbol", "library-conflict", "error", summary, fix, bool(remedies), evidence
    )
    return finding.about(fault.name, remedies=remedies)


def nvrtc_for_cudnn(context: TorchContext, stack: Stack) -> Iterator[Finding]:
    imported = context.imported
    if not (imported and imported.nvrtc):
        return
    own, cudnn = context.own_copy(imported.nvrtc), imported.process.get(fact("nvrtc_opened_by"))
    if not (own and cudnn and context.inventory.owners(cudnn.path)):
        return
    found = imported.nvrtc_for_cudnn
    if found and found.via != "system":
        return
    link = _link_within_reach(context, cudnn, own)
    by_default = any(
        advisory.id == fact("cudnn_attention_advisory")
        for advisory in applying(stack, context.hosts)
    )
    effect = (
        "attention fails on this GPU"
        if by_default
        else "its attention and fused kernels will fail if you turn them on"
    )
    if found:
        effect = f"it uses `{found.path}` here, and will fail on a machine that lacks that file"
    finding = Finding(
        "nvrtc-out-of-reach",
        "library-missing",
        "note" if found else "error" if by_default else "warning",
        f"cuDNN does not find the environment's `{imported.nvrtc}`, so {effect}",
        f"link `{link.path}` to `{link.target}`"
        if link
        else f"add `{os.path.dirname(own)}` to `LD_LIBRARY_PATH`",
        evidence=(
            f"{context.short(cudnn.path)} looks in {':'.join(cudnn.file.elf.runpath or ())}",
            f"the library is {own}",
        ),
    )
    yield finding.about("cuDNN", remedies=(link,) if link else ())
