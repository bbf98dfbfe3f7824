"""Name all that an environment has and its plan does not."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from envfix.freezing.finder import Finder
from envfix.freezing.manual_changes import ManualChanges
from envfix.freezing.pins import FrozenPin
from envfix.model.finding import Finding, Severity
from envfix.model.plan import Package
from envfix.project.entries import listing
from envfix.system.urls import local_file

_NOT_CAPTURED = "not-captured"


def left_out(
    finder: Finder,
    manual: ManualChanges,
    pins: Mapping[str, FrozenPin],
    packages: Mapping[str, Package],
    carried: Collection[Path],
) -> Iterator[Finding]:
    """`carried` are the folders on `sys.path` that the plan has."""
    inventory, layout = finder.inventory, finder.inventory.layout
    absent = {name: why for name, why in finder.missing.items() if name not in packages}
    for name, why in absent.items():
        if not pins[name].manager and name != "pip":
            summary = f"the plan leaves out {name} {pins[name].version}, because {why}"
            fix = "name its index with `--index-url`, or install it from a wheel, a folder or git"
            yield Finding(_NOT_CAPTURED, "library-missing", "warning", summary, fix, subject=name)
    for manager in ("conda", "the system"):
        theirs = [name for name, pin in pins.items() if pin.manager == manager]
        yield from _listed(
            "other-build",
            [f"{n} {packages[n].version}" for n in theirs if n in packages],
            f"the plan has the index's wheels in place of these packages from {manager}",
        )
        yield from _listed(
            _NOT_CAPTURED,
            [f"{n} {pins[n].version}" for n in theirs if n in absent],
            f"the plan leaves out these packages from {manager}, as no index has wheels of them",
        )
    pythonic = {inventory.conda_package(d) for d in inventory.active.values()}
    records = (
        path.stem.rsplit("-", 2) for path in sorted(layout.prefix.glob("conda-meta/*-*-*.json"))
    )
    yield from _listed(
        _NOT_CAPTURED,
        [f"{name} {version}" for name, version, _ in records if name not in pythonic],
        "the plan leaves out conda's own packages",
        "save their list with `conda list --explicit`",
    )
    yield from _listed(
        "other-build",
        [
            f"{n} {pins[n].version}"
            for n in finder.other_files
            if n in packages and packages[n].version == pins[n].version
        ],
        "the plan has the index's wheels in place of packages that were built somewhere else",
    )
    for pin in pins.values():
        yield from _listed(
            "edited-files",
            pin.edited,
            f"the plan has {pin.name} {pin.version} without the edits to these files",
            "keep a copy of them, or install a fork from git",
            subject=pin.name,
        )
    yield from _listed(
        _NOT_CAPTURED,
        manual.strays(),
        "the plan leaves out these files in `site-packages`, which belong to no package",
        "copy them into the new environment",
    )
    folders = [str(folder) for folder in manual.further_folders(pins) if folder not in carried]
    folders += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    yield from _listed(_NOT_CAPTURED, folders, "the plan leaves out these folders on `sys.path`")
    yield from _listed(
        _NOT_CAPTURED,
        manual.withheld_variables(),
        "the activation sets these variables, which the plan leaves out as they may hold secrets",
        "set them again in the new environment",
    )
    hidden = [str(d) for d in inventory.visible if d.version != inventory.active[d.name].version]
    yield from _listed(
        _NOT_CAPTURED,
        hidden,
        "these packages are installed twice, and the plan leaves out the version that is hidden",
    )
    local = [
        f"{name} ({pins[name].folder or local_file(str(package.url).removeprefix('git+'))})"
        for name, package in packages.items()
        if name in pins and (package.path or str(package.url).startswith(("file:", "git+file:")))
    ]
    yield from _listed(
        "local-source",
        local,
        "the plan installs these packages from this disk, and holds no copy of them",
        "keep them together with the plan",
        "note",
    )


def _listed(
    rule: str,
    items: Sequence[str],
    lead: str,
    fix: str = "",
    severity: Severity = "warning",
    subject: str = "",
) -> Iterator[Finding]:
    """The evidence has every item."""
    if items:
        summary = f"{lead}: {listing(list(items))}"
        yield Finding(rule, "none", severity, summary, fix, evidence=tuple(items), subject=subject)
