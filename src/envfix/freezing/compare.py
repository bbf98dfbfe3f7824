"""What differs between two snapshots, with what matters first."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from envfix.catalog.packages import companions, source_packages
from envfix.environment.audit.facts import is_nvidia_package
from envfix.environment.audit.python_imports import failed_imports, top_modules
from envfix.freezing.pins import is_same
from envfix.freezing.snapshots import Snapshot
from envfix.judge import judge
from envfix.model.finding import Finding, worst_first
from envfix.model.host import ASSUMED, FROM_FLAG, Host
from envfix.model.settings import VenvSettings
from envfix.model.stack import Stack
from envfix.model.versions import within

ChangeKind = Literal["gpu-package", "host", "setting", "package"]
_ORDER: tuple[ChangeKind, ...] = ("gpu-package", "host", "setting", "package")
_OF_TORCH = ("abi-mismatch", "arch-unsupported", "driver-too-old", "cpu-build", "known-bug")


@dataclass(frozen=True)
class Difference:
    name: str
    old: str | None
    new: str | None
    kind: ChangeKind
    faults: tuple[Finding, ...] = ()
    """Those that came with it."""
    cured: tuple[Finding, ...] = ()
    """Those that went with it."""

    @property
    def is_package(self) -> bool:
        return self.kind in ("gpu-package", "package")

    def to_json(self) -> dict[str, Any]:
        return {
            "package": self.name,
            "from": self.old,
            "to": self.new,
            "kind": self.kind,
            "faults": [finding.rule for finding in self.faults],
            "cured": [finding.rule for finding in self.cured],
        }


@dataclass(frozen=True)
class Side:
    snapshot: Snapshot
    hosts: Sequence[Host]
    """The machines that it is known to be on, or to be for. Empty if nothing says."""


def compare(
    old: Side, new: Side, judged_on: Sequence[Host]
) -> tuple[list[Difference], list[Finding]]:
    """Also gives the faults that only `new` has. `judged_on` is for a side without hosts."""
    a, b = old.snapshot, new.snapshot
    (stack_a, faults_a), (stack_b, faults_b) = (
        side.snapshot.judged(side.hosts or judged_on) for side in (old, new)
    )
    changes = [*_packages(a, b, stack_a, stack_b), *_hosts(old.hosts, new.hosts)]
    if a.python and b.python and a.python != b.python:
        changes.append(Difference("python", a.python, b.python, "host"))
    if a.settings is not None and b.settings is not None:
        changes += _settings(a.settings, b.settings)
    changed = {change.name for change in changes if change.is_package}
    faults_a += _broken_by(a, changed, faults_a)
    faults_b += _broken_by(b, changed, faults_b)
    recorded = a.plan.findings if a.plan and a.plan.frozen else ()
    came, went = _only_in(faults_b, [*faults_a, *recorded]), _only_in(faults_a, faults_b)
    # A fault that the old packages would have on the new machine is the machine's doing.
    moved = {f.key for host in new.hosts for f in judge(stack_a, host)}
    blamed, relieved = _blame(came, changes, stack_b, moved), _blame(went, changes, stack_a, ())
    changes = [
        replace(c, faults=tuple(blamed.get(c, ())), cured=tuple(relieved.get(c, ())))
        for c in changes
    ]
    notes = [*_not_judged(a, stack_a), *_not_judged(b, stack_b)] if changes else []
    return sorted(changes, key=_importance), [*came, *notes]


def _importance(change: Difference) -> tuple[object, ...]:
    worst = min((finding.severity != "error" for finding in change.faults), default=2)
    return worst, not change.cured, _ORDER.index(change.kind), change.name != "torch"


def _packages(a: Snapshot, b: Snapshot, stack_a: Stack, stack_b: Stack) -> Iterator[Difference]:
    components = {c.package for stack in (stack_a, stack_b) for c in stack.components}
    on_gpu = {"torch", *companions(), *source_packages(), *components}
    for name in sorted({*a.pins, *b.pins}):
        old, new = a.pins.get(name), b.pins.get(name)
        gpu = name in on_gpu or is_nvidia_package(name) or any(p and p.build for p in (old, new))
        kind: ChangeKind = "gpu-package" if gpu else "package"
        if old and new and is_same(old, new):
            # conda's builds, and some wheels, have one version for several CUDA versions.
            one, other = stack_a.torch, stack_b.torch
            known = name == "torch" and "freeze" not in (a.kind, b.kind)
            if known and one and other and one.variant != other.variant:
                yield Difference(name, one.name, other.name, kind)
        elif (old and new) or name not in (a.seeds | b.unlisted if old else b.seeds | a.unlisted):
            before, after = old.described(new) if old else None, new.described(old) if new else None
            yield Difference(name, before, after, kind)


def _hosts(old: Sequence[Host], new: Sequence[Host]) -> list[Difference]:
    """A plan for a fleet is for any one of its machines."""
    if set(old) == set(new):
        return []
    pairs = (list(_host_facts(a, b)) for a in dict.fromkeys(old) for b in dict.fromkeys(new))
    return min(pairs, key=len, default=[])


def _host_facts(a: Host, b: Host) -> Iterator[Difference]:
    """Flags describe a kind of machine, so only what they state is compared."""

    def probed(fact: str) -> bool:
        return all(
            h.sources.get(fact, ASSUMED) not in (ASSUMED, FROM_FLAG, "image") for h in (a, b)
        )

    one, other = ({gpu.capability for gpu in host.gpus} for host in (a, b))
    if (one and other and one != other) or (probed("gpus") and a.gpu_summary != b.gpu_summary):
        yield Difference("gpu", a.gpu_summary, b.gpu_summary, "host")
    parts = zip(a.driver.parts, b.driver.parts, strict=False) if a.driver and b.driver else ()
    if any(old != new for old, new in parts):
        yield Difference("driver", str(a.driver), str(b.driver), "host")
    if (a.os, a.arch) != (b.os, b.arch):
        yield Difference("platform", f"{a.os} {a.arch}", f"{b.os} {b.arch}", "host")
    elif a.glibc and b.glibc and a.glibc != b.glibc and probed("glibc"):
        yield Difference("glibc", str(a.glibc), str(b.glibc), "host")


def _settings(a: VenvSettings, b: VenvSettings) -> Iterator[Difference]:
    def listed(settings: VenvSettings) -> dict[str, str]:
        found = {link: f"a link to {target}" for link, target in settings.links.items()}
        found |= settings.values
        for name, entry in sorted(settings.without):
            found[name] = f"{found.get(name, '')} without {entry}".strip()
        return found

    old, new = listed(a), listed(b)
    for name in sorted({*old, *new}):
        if old.get(name) != new.get(name):
            yield Difference(name, old.get(name), new.get(name), "setting")


def _only_in(findings: Sequence[Finding], others: Sequence[Finding]) -> list[Finding]:
    known = {finding.key for finding in others}
    return worst_first(finding for finding in findings if finding.key not in known)


def _blame(
    findings: Sequence[Finding],
    changes: Sequence[Difference],
    stack: Stack,
    of_machine: Collection[tuple[str, ...]],
) -> dict[Difference, list[Finding]]:
    """Tie each fault to the changes that it names, else to torch or to the machine."""
    packages = {change.name: change for change in changes if change.kind != "host"}
    machine = {change.name: change for change in changes if change.kind == "host"}
    holders = {c.name: c.package or "torch" for c in stack.components if c.package or stack.torch}
    blamed: dict[Difference, list[Finding]] = {}
    for finding in findings:
        remedied = (vars(r).get("name") or vars(r).get("variable") for r in finding.remedies)
        names = [holders.get(name, name) for name in (*finding.involved, *filter(None, remedied))]
        fact = {"driver-too-old": "driver", "toolchain": "glibc"}.get(finding.category, "gpu")
        causes = [packages[name] for name in dict.fromkeys(names) if name in packages]
        if fact in machine and (finding.key in of_machine or not (causes or "torch" in packages)):
            causes = [machine[fact]] if finding.category != "abi-mismatch" else causes
        if not causes and finding.category in _OF_TORCH and "torch" in packages:
            causes = [packages["torch"]]
        for cause in causes:
            blamed.setdefault(cause, []).append(finding)
    return blamed


def _broken_by(
    snapshot: Snapshot, changed: Collection[str], known: Sequence[Finding]
) -> list[Finding]:
    """The audit looks only at torch's neighbours. This asks every user of a changed package."""
    if not (inventory := snapshot.inventory):
        return []
    findings = []
    wanted = set(changed) - {name for finding in known for name in finding.involved}
    for owner in inventory.active.values() if wanted else ():
        needs = {n: line for n, line in inventory.needs(owner).items() if n in wanted}
        failures = failed_imports(inventory.layout, owner) if needs else []
        for name, line in needs.items():
            provider, version = inventory.active.get(name), inventory.versions.get(name)
            modules = top_modules(provider) if provider else {name.replace("-", "_")}
            has = f"{provider} is installed" if provider else "it is not installed"
            if failure := next((f for f in failures if f.module in modules), None):
                what = ".".join(filter(None, [failure.module, failure.name]))
                why = f"{provider} does not have" if provider else "is not installed"
                summary = f"{owner} cannot be imported: it imports `{what}`, which {why}"
                finding = Finding("import-fails", "version-skew", "error", summary)
            elif not provider or (version and not within(version, str(line.specifier))):
                summary = f"{owner} requires `{name}{line.specifier}`, and {has}"
                finding = Finding("requirement-unmet", "version-skew", "warning", summary)
            else:
                continue
            findings.append(finding.about(name, owner.name))
    return findings


def _not_judged(snapshot: Snapshot, stack: Stack) -> Iterator[Finding]:
    if snapshot.kind == "freeze" and "torch" in snapshot.pins and not stack.torch:
        torch = snapshot.pins["torch"].described(None)
        summary = f"`{snapshot.path}` has torch {torch}, a build that envfix does not know, so "
        summary += "its faults could not be checked"
        yield Finding("not-judged", "unknown", "note", summary)
