"""From the findings of an audit, and any others, to the smallest Repair. Nothing is changed."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.specifiers import SpecifierSet

from envfix.catalog.packages import companions
from envfix.environment.audit import Audit
from envfix.errors import RefusalError
from envfix.index.settings import Indexes
from envfix.index.uv import NoSolutionError
from envfix.judge import judge
from envfix.model.finding import Finding, UnfitError, errors_in
from envfix.model.host import Host
from envfix.model.remedy import Link, Match, OtherTorch, Preload, Remove, Require, Restore
from envfix.model.stack import Stack
from envfix.model.torch_build import TorchBuild
from envfix.model.versions import overlap
from envfix.repair.model import ManualStep, PackageChange, Repair
from envfix.repair.needs import Needs, Solution
from envfix.repair.other_torch import around_another_torch
from envfix.repair.permissions import is_replaceable, obstacle
from envfix.repair.rebuild import Rebuilds
from envfix.repair.remedies import by_hand, settings_of, to_remove
from envfix.repair.same_torch import around_this_torch, can_match
from envfix.repair.wheels import Wheels


def plan_repair(
    audit: Audit,
    hosts: Sequence[Host],
    indexes: Indexes,
    pypi_only: bool,
    environ: Mapping[str, str],
    further: Sequence[Finding] = (),
    suggested: TorchBuild | None = None,
    progress: Callable[[str], None] = lambda line: None,
    host_flags: Sequence[str] = (),
) -> Repair:
    """`further` findings come from a log or a flag; `suggested` is the build that a log names."""
    findings = [finding for finding in audit.findings if finding.severity != "note"]
    findings += further
    flags = [*host_flags, *["--pypi-only"] * pypi_only]  # for the commands in its advice
    # Each `export` in the advice has every change to its variable, so that none undoes another.
    environ = settings_of([r for finding in findings for r in finding.remedies]).applied(environ)
    with tempfile.TemporaryDirectory(prefix="envfix-") as scratch:
        folder = Path(scratch).resolve()
        wheels = Wheels(audit.inventory, audit.stack, tuple(hosts), indexes, pypi_only, folder)
        rebuilds = Rebuilds(wheels)
        left = {
            finding: advice
            for finding in findings
            if (advice := by_hand(finding, wheels, environ, flags)) is not None
            if not rebuilds.cures(finding)
        }

        def attempt() -> Repair:
            cured = [finding for finding in findings if finding not in left]
            needs = _needs(cured, audit, suggested)
            match = {name: why for name, why in needs.match.items() if can_match(wheels, name)}
            solution = _solve(wheels, replace(needs, match=match), progress)
            rebuilt = [name for name in needs.match if name not in match]
            rebuilt += _stranded(audit, solution)
            return _assemble(audit, cured, needs, rebuilds.added_to(solution, rebuilt))

        try:
            repair = attempt()
        except RefusalError as refusal:
            # A warning that cannot be cured must not stand in the way of the rest.
            optional = [f for f in findings if f not in left and _is_optional(f)]
            if not optional:
                raise
            why = " ".join(refusal.message.split())
            left |= {finding: f"{finding.fix} ({why})" for finding in optional}
            repair = attempt()
        _must_pass(repair, audit, hosts)
        changes = (
            replace(change, new=change.new and wheels.sized(change.new))
            for change in repair.changes
        )
        steps = (ManualStep(finding, text) for finding, text in left.items() if text)
        return replace(repair, changes=tuple(changes), steps=tuple(steps))


def _is_optional(finding: Finding) -> bool:
    moves = any(isinstance(r, OtherTorch | Match | Require | Restore) for r in finding.remedies)
    return moves and finding.severity == "warning"


def _needs(findings: Sequence[Finding], audit: Audit, suggested: TorchBuild | None) -> Needs:
    needs = Needs()
    for finding in findings:
        why = finding.summary
        for remedy in finding.remedies:
            if isinstance(remedy, Restore):
                needs.restore.setdefault(remedy.name, why)
            elif isinstance(remedy, Require):
                needs.require.setdefault(remedy.name, why)
                if finding not in audit.findings:
                    needs.for_the_program.add(remedy.name)
                asked = needs.specifiers.get(remedy.name, "")
                if overlap(asked, remedy.specifier):  # otherwise the earlier finding decides
                    needs.specifiers[remedy.name] = str(SpecifierSet(asked) & remedy.specifier)
            elif isinstance(remedy, Match):
                needs.match.setdefault(remedy.name, why)
            elif isinstance(remedy, Remove):
                needs.remove[to_remove(audit.inventory, remedy)] = why
            elif isinstance(remedy, OtherTorch) and not needs.other_torch:
                needs.other_torch = why
                needs.suggested = None if finding in audit.findings else suggested
    return needs


def _solve(wheels: Wheels, needs: Needs, progress: Callable[[str], None]) -> Solution:
    conflict: RefusalError | None = None
    if not needs.other_torch:
        try:
            return around_this_torch(wheels, needs)
        except NoSolutionError as error:
            conflict = error
    # Where no companion or numpy can move to meet torch, torch can move to meet them.
    movable = needs.other_torch or needs.match or "numpy" in needs.require
    if wheels.stack.torch and movable and not obstacle(wheels.inventory, "torch", reinstall=False):
        try:
            return around_another_torch(wheels, wheels.stack.torch, needs, progress)
        except RefusalError as error:
            if not conflict and not isinstance(error, NoSolutionError):
                raise
            conflict = conflict or error
    raise RefusalError(
        "the indexes have no repair that works with the other installed packages:\n"
        f"{conflict.message if conflict else ''}",
        "upgrade or remove the package that stands in the way, or name the index that has it",
    )


def _assemble(audit: Audit, cured: Sequence[Finding], needs: Needs, solution: Solution) -> Repair:
    inventory, packages = audit.inventory, solution.packages
    reasons = {**needs.match, **needs.require, **needs.restore}
    otherwise = needs.other_torch or "another change needs it"
    if solution.torch_moves:
        reasons = {name: needs.require[name] for name in needs.for_the_program}
        reasons["torch"] = needs.other_torch or "no smaller repair suits the other packages"
        otherwise = f"it goes with {solution.stack.title}"
    changes = [
        PackageChange(
            name,
            tuple(d for d in inventory.every if d.name == name and is_replaceable(inventory, d)),
            packages[name],
            reasons.get(name, otherwise),
        )
        for name in sorted(packages, key=lambda name: (name != "torch", name not in reasons, name))
    ]
    gone = {**dict.fromkeys(solution.unneeded, "the new torch does not use it"), **needs.remove}
    changes += [
        PackageChange(d.name, (d,), None, why) for d, why in gone.items() if d.name not in packages
    ]
    remedies = [remedy for finding in cured for remedy in finding.remedies]
    # What other libraries need to find each other shows once they are in place.
    renewed = any(c.name.startswith("nvidia-") and c.action == "replace" for c in changes)
    return Repair(
        changes=tuple(changes),
        links=tuple(dict.fromkeys(r for r in remedies if isinstance(r, Link) and not renewed)),
        settings=settings_of(remedies),
        preloads=tuple(dict.fromkeys(r for r in remedies if isinstance(r, Preload))),
        cures=tuple(cured),
        stack=solution.stack,
        to_rebuild=tuple(name for name in _stranded(audit, solution) if name not in packages),
    )


def _stranded(audit: Audit, solution: Solution) -> list[str]:
    """An extension outlives a patch release of torch, and a minor release of CUDA."""

    def series(stack: Stack) -> object:
        return stack.torch and (stack.torch.version.release[:2], stack.cuda and stack.cuda.major)

    known = solution.stack.pins.keys() & companions().keys()
    same = series(audit.stack) == series(solution.stack)
    return [] if same else [name for name in audit.extensions if name not in known]


def _must_pass(repair: Repair, audit: Audit, hosts: Sequence[Host]) -> None:
    """The judge must find no error in the repaired set that it does not find today."""
    if not (repair.changes and repair.stack):
        return
    pins = {name: pin for name, pin in repair.stack.pins.items() if name not in repair.to_rebuild}
    known = {(f.rule, f.category) for host in hosts for f in judge(audit.stack, host)}
    after = [f for host in hosts for f in errors_in(judge(replace(repair.stack, pins=pins), host))]
    if new := [finding for finding in after if (finding.rule, finding.category) not in known]:
        raise UnfitError(
            f"the repaired environment would not work either: {new[0].summary}",
            new[0].fix,
            new,
        )
