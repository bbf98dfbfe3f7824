"""From an installed environment to its Plan."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from envfix.environment.audit import Audit
from envfix.environment.audit.python_imports import top_modules
from envfix.environment.inventory import Inventory
from envfix.environment.venv_steps import read_preloads
from envfix.errors import RefusalError
from envfix.freezing.finder import Finder
from envfix.freezing.left_out import left_out
from envfix.freezing.lock_entries import LockEntry, pylock_of
from envfix.freezing.manual_changes import ManualChanges
from envfix.freezing.pins import MALFORMED, FrozenPin, channel_of, installed_pins, planned_packages
from envfix.freezing.recipes import with_builds
from envfix.freezing.retarget import Retargeter
from envfix.index.settings import Indexes
from envfix.judge import judge
from envfix.judge.neighbours import judge_neighbours
from envfix.model.component import Component
from envfix.model.finding import Finding, errors_in, worst_first
from envfix.model.host import Host
from envfix.model.plan import Package, Plan, PlanChange, Preloads, ProjectRecord
from envfix.model.stack import Stack
from envfix.model.torch_build import Source, TorchBuild
from envfix.recipes.support import doubts_in
from envfix.solver.choose import Request
from envfix.solver.compiled import component_built
from envfix.system import secrets

STRANDED = "no-build-for-torch"


def misfits(stack: Stack, hosts: Sequence[Host]) -> list[Finding]:
    """What the hosts' GPUs, drivers and systems rule out. The packages' own disagreements stay."""
    own = set(judge_neighbours(stack))
    findings = [f for host in dict.fromkeys(hosts) for f in judge(stack, host) if f not in own]
    return worst_first([*errors_in(findings), *doubts_in(findings)])


class Capture:
    def __init__(
        self, audit: Audit, request: Request, adapt: bool, progress: Callable[[str], None]
    ) -> None:
        """With `adapt`, what does not fit the request's hosts moves."""
        self._audit, self._request, self._adapt, self._progress = audit, request, adapt, progress
        self._torch = audit.stack.torch
        self._reasons: dict[str, str] = {}
        self._notes: list[Finding] = []
        self._measured: tuple[Component, ...] = ()

    def plan(self, indexes: Indexes, out: Path, hashes: bool) -> tuple[Plan, str]:
        """Returns `pylock.toml` too."""
        inventory, out = self._audit.inventory, out.resolve()
        manual = ManualChanges(inventory)
        pins = manual.with_edits(installed_pins(inventory), small=True, every=hashes)
        with tempfile.TemporaryDirectory(prefix="envfix-") as scratch:
            folder = Path(scratch).resolve()
            finder = Finder(inventory, self._request, indexes, out, folder, self._torch)
            self._progress(f"Looking up {len(pins)} packages")
            found = finder.find(pins)
            found = self._with_torch(finder, pins, self._with_target_wheels(finder, pins, found))
            stack = self._stack(found, pins)
            for locked, notes in with_builds(finder, self._audit, pins, found, stack, self._adapt):
                found[locked.package.name] = locked
                self._notes += notes
        found = dict(sorted(found.items()))
        packages = _with_records(inventory, {name: one.package for name, one in found.items()})
        stack, project = self._stack(found, pins), _project(inventory, out)
        carried = [(out / path).resolve() for path in project.import_paths] if project else []
        changes = list(self._changes(finder, pins, packages))
        findings = [
            *self._checked(stack, {change.package for change in changes}, packages),
            *left_out(finder, manual, pins, packages, carried),
            *self._notes,
        ]
        needed = {name for d in inventory.active.values() for name in inventory.needs(d)}
        named = indexes.named if indexes.named == secrets.redact(indexes.named or "") else None
        plan = Plan(
            hosts=self._request.hosts,
            python=self._request.python,
            stack=stack,
            requirements=tuple(f"{n}=={p.version}" for n, p in packages.items() if n not in needed),
            findings=tuple(map(_redacted, worst_first(findings))),
            rejected=(),
            packages=tuple(packages.values()),
            index_url=named,
            changes=tuple(changes),
            project=project,
            frozen=True,
            settings=manual.settings(),
        )
        with contextlib.suppress(OSError, ValueError):  # what `setup` built old sources with
            limits = (inventory.layout.prefix / ".envfix/build-constraints.txt").read_text()
            plan = replace(plan, build_constraints=tuple(limits.split()))
        return plan, pylock_of(one.row for one in found.values())

    def _with_target_wheels(
        self, finder: Finder, pins: Mapping[str, FrozenPin], found: dict[str, LockEntry]
    ) -> dict[str, LockEntry]:
        """For another Python or system, a release that has no wheel there gives way."""
        of_torch = {"torch", *self._audit.extensions}
        stranded = [
            name
            for name, pin in pins.items()
            if name in finder.inventory.versions and name not in of_torch
            if not (pin.is_direct or pin.manager) and finder.is_foreign(name)
            if name not in found or found[name].package.sdist_only
        ]
        nearest = {name: version for name in stranded if (version := finder.nearest_wheel(name))}
        for name in nearest:
            self._reasons[name] = (
                f"{pins[name].version} has no wheel for Python {self._request.python} on the "
                "target machine. envfix did not check the requirements of the new release"
            )
        return found | finder.releases(nearest)

    def _with_torch(
        self, finder: Finder, pins: Mapping[str, FrozenPin], found: dict[str, LockEntry]
    ) -> dict[str, LockEntry]:
        pin, before = pins.get("torch"), self._audit.stack
        if self._torch and pin:
            channel = channel_of(str(pin.version)) or self._torch.channel
            source: Source = "pytorch" if channel else "pypi"
            labelled = "+" in str(pin.version)
            self._torch = replace(self._torch, source=source, channel=channel, labelled=labelled)
        own = self._torch = self._torch if pin else None
        if own and pin and pin.manager:  # its CUDA libraries are no wheels, and it requires none
            found = {name: one for name, one in found.items() if name != "torch"}
            finder.missing["torch"] = f"{pin.manager} installed it"
        faults = misfits(before, self._request.hosts) if self._adapt else []
        others = {*pins, *(component.name for component in before.others)} - {"torch"}
        unfit = [finding for finding in faults if finding.subject not in others]
        why = next((finding.summary for finding in unfit), finder.missing.get("torch"))
        retargeter, moved = Retargeter(finder, pins, found, own, self._progress), None
        if own and why:
            may_stay = all(finding.subject != "torch" for finding in unfit)
            try:
                moved = retargeter.move_torch(own, may_stay)
            except RefusalError:
                if unfit:
                    raise
                self._torch = None
        else:
            moved = retargeter.keep_torch({finding.subject for finding in faults})
        if not moved:
            return found
        self._torch, self._measured = moved.lock.stack.torch, moved.lock.stack.others
        title = moved.lock.stack.title if why else "the other changes"
        for name in found.keys() | moved.locked.keys():
            if moved.locked.get(name) is not found.get(name):
                otherwise = (
                    f"it goes with {title}" if name in moved.locked else "nothing uses it now"
                )
                about = (f.summary for f in errors_in(faults) if name in f.involved)
                self._reasons[name] = why if name == "torch" and why else next(about, otherwise)
        for package in (p for p in moved.lock.packages if p.preloads):
            name = package.name
            moved.locked[name] = moved.locked[name].changed(preloads=package.preloads)
        self._notes += [f for f in moved.lock.findings if f.rule != "framework-torch-unused"]
        if pin and why and not unfit:
            summary = f"torch {pin.version} cannot be captured, because {why}. The plan has the "
            summary += f"nearest wheel, {title}"
            self._notes.append(Finding("other-build", "none", "warning", summary, subject="torch"))
        for holder, name, specifier in moved.unmet:
            summary = f"{holder} {pins[holder].version} requires `{name}{specifier}`, and the plan "
            summary += f"has {name} {moved.locked[name].package.version}"
            fix = f"test {holder} on the new machine"
            finding = Finding("requirement-unmet", "version-skew", "warning", summary, fix)
            self._notes.append(finding.about(name, holder))
        return moved.locked

    def _stack(self, found: Mapping[str, LockEntry], pins: Mapping[str, FrozenPin]) -> Stack:
        """What was measured still holds for the packages that stay as they are."""
        host, torch = self._request.hosts[0], self._torch
        torch = torch and replace(torch, pythons=(self._request.python,))
        packages = [one.package for one in found.values()]
        built = [component_built(p, p.build, torch) for p in packages if p.build and torch]
        renewed = {*self._reasons, *(component.package for component in (*built, *self._measured))}
        kept = [
            component
            for component in self._audit.stack.others
            if component.package in found and component.package not in renewed
            if not pins[str(component.package)].manager
        ]
        versions = {package.name: package.version for package in packages if package.version}
        others = (*kept, *self._measured, *built)
        return Stack(os=host.os, arch=host.arch, torch=torch, pins=versions, others=others)

    def _changes(
        self, finder: Finder, pins: Mapping[str, FrozenPin], packages: Mapping[str, Package]
    ) -> Iterator[PlanChange]:
        own = self._audit.stack.torch
        for name in sorted({*pins, *packages}, key=lambda name: (name != "torch", name)):
            pin, package = pins.get(name), packages.get(name)
            old, new = pin.version if pin else None, package.version if package else None
            reason = self._reasons.get(name) or (not package and finder.missing.get(name))
            if name == "torch" and reason and own and self._torch and old == new:
                old, new = own.name, self._torch.name
            if package and package.build and pin and not reason:
                toolchain = package.build.toolchain
                rebuilt = pin.build.toolchain != toolchain if pin.build else self._adapt
                if rebuilt:
                    gpus = f" and {', '.join(package.build.kernels)}" * bool(package.build.kernels)
                    reason = f"it is compiled again, for torch {toolchain.torch}{gpus}"
            if reason and (package or name != "pip"):  # every new venv gets a pip
                yield PlanChange(name, old, new, secrets.redact(reason))
        if (python := finder.inventory.layout.python) != self._request.python:
            why = "the notebook's image has this version of Python"
            yield PlanChange("python", python, self._request.python, why)

    def _checked(
        self, stack: Stack, changed: set[str], packages: Mapping[str, Package]
    ) -> Iterator[Finding]:
        """What `check` finds and the plan has not left behind, and what the moves bring."""
        before = self._audit.stack
        renewed = changed | ({"cuDNN", "NCCL"} if self._reasons else set())
        left = {finding.key for finding in misfits(before, self._request.hosts) if self._adapt}
        for finding in self._audit.findings:
            outdated = finding.key in left or not renewed.isdisjoint(finding.involved)
            outdated = outdated or ("torch" in changed and finding.severity == "note")
            if finding.rule != "no-torch" and not (self._adapt and outdated):
                yield finding
        if self._adapt:
            yield from misfits(stack, self._request.hosts)
        if not (before.torch and stack.torch) or _series(before.torch) == _series(stack.torch):
            return
        for name in self._audit.extensions:
            if name in packages and name not in self._reasons and not packages[name].build:
                summary = (
                    f"{name} {packages[name].version} was compiled for torch {before.torch.name}, "
                    f"and envfix knows no build of it for torch {stack.torch.name}"
                )
                fix = f"install {name} from its source, and run `envfix freeze` again"
                yield Finding(STRANDED, "abi-mismatch", "error", summary, fix, True, subject=name)


def _series(torch: TorchBuild) -> object:
    """An extension outlives a patch release of torch, and a minor release of CUDA."""
    return torch.version.release[:2], torch.cuda and torch.cuda.major


def _redacted(finding: Finding) -> Finding:
    return Finding.from_json(secrets.as_printed(finding.to_json()))


def _with_records(inventory: Inventory, packages: Mapping[str, Package]) -> dict[str, Package]:
    """With what an earlier plan or a repair has noted about each package."""
    found = dict(packages)
    for name, planned in planned_packages(inventory.layout.prefix).items():
        if name in found:
            found[name] = replace(found[name], requested=planned.requested)
    hooks = {m: row for site in inventory.layout.sites for m, row in read_preloads(site).items()}
    for name in found.keys() & inventory.active.keys() if hooks else ():
        for module in hooks.keys() & top_modules(inventory.active[name]).keys():
            with contextlib.suppress(*MALFORMED):
                preloads = Preloads.from_json({"on_cpu": False, **hooks[module], "module": module})
                found[name] = replace(found[name], preloads=found[name].preloads or preloads)
    return found


def _project(inventory: Inventory, out: Path) -> ProjectRecord | None:
    """The folders that `setup` put on `sys.path`."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        folders = (inventory.layout.sites[0] / "envfix-project.pth").read_text().splitlines()
        root, *paths = (
            Path(os.path.relpath(folder, out)).as_posix()
            for folder in (os.path.commonpath(folders), *folders)
        )
        return ProjectRecord(root, (), tuple(paths))
    return None
