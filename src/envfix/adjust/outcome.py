"""Write what the search found into the plan."""

import os
import re
from dataclasses import replace

from packaging.specifiers import SpecifierSet

from envfix.adjust.changes import ruling_out
from envfix.adjust.proof import ImportCheck
from envfix.adjust.search import MAX_INSTALLS, Attempt, requirements_to_import
from envfix.catalog.imports import distribution_of, is_known_module
from envfix.environment.inventory import Inventory
from envfix.model.finding import Category, Finding, worst_first
from envfix.model.plan import Plan
from envfix.model.versions import parse_version
from envfix.project.repository.reading import Repository


def with_outcome(
    plan: Plan, attempt: Attempt, repository: Repository, installed: Inventory, inputs: str
) -> Plan:
    """`inputs` is a digest of what the plan was made from."""
    assert plan.project
    causes: dict[object, list[ImportCheck]] = {}
    for check in attempt.checks:
        if check.status == "fail":
            causes.setdefault(check.cause, []).append(check)
    findings = [_failure(checks, attempt, repository, installed) for checks in causes.values()]
    for check in attempt.others:
        if check.status == "fail":
            summary = f"the requirement {check.name} does not import: {check.detail}"
            fix = "no entry point needs it to start, but the program may import it later"
            findings.append(
                Finding("requirement-import", _category(check), "warning", summary, fix)
            )
    if not repository.date.exact and plan.as_of == repository.date.day:
        summary = (
            f"the project's code may be older than {plan.as_of}, which is {repository.date.reason}"
        )
        fix = "if it is, pass its date with `--as-of`"
        findings.append(Finding("project-date", "unknown", "note", summary, fix))
    # The next install imports what is requested, so it must hold only what imported here.
    failed = {name for check in attempt.others for name in check.name.split(", ")}
    proved = {entry.name for entry in requirements_to_import(repository)}
    packages = tuple(replace(p, requested=p.name in proved - failed) for p in plan.packages)
    libraries = (
        name for check in attempt.failures if check.library for name in check.library.packages
    )
    return replace(
        plan,
        packages=packages,
        project=replace(plan.project, system_packages=tuple(sorted(set(libraries))), inputs=inputs),
        findings=tuple(worst_first([*findings, *plan.findings])),
    )


def _category(check: ImportCheck) -> Category:
    if check.library or (check.clash and check.clash.kind == "absent"):
        return "library-missing"
    if check.clash:
        return "abi-mismatch" if check.clash.compiled else "version-skew"
    return "unknown" if check.in_package else "user-code"


def _holding_back(
    check: ImportCheck, attempt: Attempt, repository: Repository, installed: Inventory
) -> dict[str, str]:
    """The installed packages whose own pins may be behind a failure, as `ruling_out` gives them."""
    clash = check.clash
    if check.library or (clash and clash.kind == "absent"):
        return {}
    holders: dict[str, str] = {}
    for entry in attempt.locked.broken_pins(repository):
        name = str(entry.name)
        # A torch that a package forced on the project can break it in any way.
        suspect = name == clash.provider if clash else name == "torch"
        if suspect and not attempt.locked.choices.loosened.get(name):
            holders |= ruling_out(installed, name, entry.specifier)
    provider = (clash and clash.provider) or ""
    if has := parse_version(installed.versions.get(provider, "")):
        later = SpecifierSet(f">={has.major}.{has.minor + 1}")
        holders |= ruling_out(installed, provider, later)
    return holders


def _failure(
    checks: list[ImportCheck], attempt: Attempt, repository: Repository, installed: Inventory
) -> Finding:
    """For the entry points that fail for the same cause."""
    check, clash = checks[0], checks[0].clash
    names = ", ".join(other.name for other in checks)
    summary = f"{names} {'do' if checks[1:] else 'does'} not import: {check.detail}"
    if holders := _holding_back(check, attempt, repository, installed):
        summary += f". The cause may be that {' and '.join(holders.values())}"
    if check.library:
        fix = f"run `{check.library.command}`, then `envfix setup` again"
    elif clash and clash.kind == "absent":
        top = clash.module.partition(".")[0]
        dotted = top.replace("_", ".")
        fix = (
            f"envfix does not guess which package provides `{top}`. Check its name, then add it, "
            f"as in `envfix setup --with {clash.provider or top}`"
        )
        if dotted != top and is_known_module(dotted):
            fix = (
                f"the package {distribution_of(dotted)} has this module under the name `{dotted}`. "
                f"Change `{top}` to `{dotted}` at {check.where}, then run `envfix setup` again"
            )
    elif clash:
        file = os.path.relpath(clash.file) if os.path.isabs(clash.file) else clash.file
        lines = [f"{file}:{clash.line} (`{clash.source}`)"] if file and clash.source else []
        parties = (
            e
            for e in repository.requirements.entries
            if e.name and e.name in (clash.caller, clash.provider, *holders)
        )
        lines += [f"{entry.origin} (`{entry.written}`)" for entry in parties]
        tried = (
            f"envfix stopped after {MAX_INSTALLS} attempts"
            if attempt.gave_up
            else "envfix found no other versions that work"
        )
        fix = f"{tried}. Change one of these lines: {'; '.join(lines) or check.where}"
    elif check.error == "AssertionError" and re.search(r"assert .*__version__", check.traceback):
        fix = (
            "the version that this check asks for does not work with the other packages on this "
            f"machine, so change {check.where}"
        )
    elif holders:
        fix = (
            f"use a release of {' and '.join(holders)} that allows the project's torch, or remove "
            "it from the requirements; `--verbose` shows the traceback"
        )
    else:
        fix = "`--verbose` shows the traceback"
        if not check.in_package:
            fix = f"look in the README for a step that must come first; {fix}"
    if len(checks) < len(repository.entry_points) and not check.library:
        fix += ". If you do not need this program, name those that you do with `--entry`"
    evidence = tuple(check.traceback.splitlines()[-12:])
    return Finding("entry-point", _category(check), "error", summary, fix, evidence=evidence)
