"""Apply a repair and prove it. If it does not help, roll it back."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from envfix.environment.activation import read_settings
from envfix.environment.audit import Audit, audit
from envfix.environment.journal import Journal, home_of, journals
from envfix.environment.layout import Layout
from envfix.errors import EnvfixError, OutsideError, RefusalError
from envfix.index.settings import Indexes
from envfix.model.finding import Finding, errors_in
from envfix.model.host import Host
from envfix.model.remedy import Link
from envfix.repair.model import Repair
from envfix.repair.staging import stage
from envfix.repair.undo import recover, roll_back_if_safe
from envfix.smoke.runner import SmokeReport

Smoke = Callable[[Path, Mapping[str, str]], SmokeReport]
"""Runs the smoke test on an interpreter, with these variables."""
Prove = Callable[[], str | None]
"""Repeats what failed. Gives the reason if it still does."""


@dataclass(frozen=True)
class AppliedRepair:
    repair: Repair
    """With the links that the new packages turned out to need."""
    after: Audit
    report: SmokeReport | None
    no_better: str | None
    """Why it was rolled back."""
    backup_bytes: int = 0


def apply_repair(
    repair: Repair,
    before: Audit,
    hosts: Sequence[Host],
    indexes: Indexes,
    environ: Mapping[str, str],
    smoke: Smoke | None,
    progress: Callable[[str], None],
    prove: Prove | None = None,
) -> AppliedRepair:
    layout = before.inventory.layout
    with (
        _journal(layout, progress) as journal,
        tempfile.TemporaryDirectory(prefix="envfix-") as bytecode,
    ):
        steps = stage(repair, before.inventory, journal, indexes, progress)

        def test(when: str) -> SmokeReport | None:
            if not smoke:
                return None
            progress(f"Smoke-testing {when} the repair")
            # The test leaves no bytecode behind, so that undoing restores every byte.
            variables = {**read_settings(layout).applied(environ), "PYTHONPYCACHEPREFIX": bytecode}
            variables.pop("PYTHONDONTWRITEBYTECODE", None)
            return smoke(layout.interpreter, variables)

        earlier = test("before")
        journal.apply(steps)
        after = _audit_activated(layout, hosts, environ)
        if links := _links_for(after, repair):
            # What the new libraries need shows only once they are in place: add it, as one repair.
            repair = replace(repair, links=(*repair.links, *links))
            journal.add_links({link.path: link.target for link in links}, list(repair.lines()))
            after = _audit_activated(layout, hosts, environ)
        unproven = prove() if prove else None
        report = None if unproven else test("after")
        if reason := unproven or _no_better(repair, before, after, earlier, report):
            if (recovery := roll_back_if_safe(journal, layout)).changes:
                raise RefusalError(f"the repair did not help: {reason}", str(recovery))
            return AppliedRepair(repair, after, report, reason)
        journal.keep()
        return AppliedRepair(repair, after, report, None, journal.backup_bytes())


@contextlib.contextmanager
def _journal(layout: Layout, progress: Callable[[str], None]) -> Iterator[Journal]:
    """Whatever stops the repair, the environment goes back to how it was."""
    home = home_of(layout)
    earlier = len(journals(home))
    try:
        yield Journal.start(home)
    except BaseException as error:
        left = [str(recovery) for recovery in recover(layout) if recovery.changes]
        whole = not any(journal.state == "abandoned" for journal in journals(home)[earlier:])
        said = left or ["the environment is as it was"] * whole
        with contextlib.suppress(OSError):
            (home / ".envfix" / "repairs").rmdir()
            (home / ".envfix").rmdir()
        if isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
            place = f" `{error.filename}`" if error.filename else ""
            raise OutsideError(
                f"could not write{place}: {error.strerror}", "\n".join(said)
            ) from error
        if isinstance(error, EnvfixError):
            error.hint = "\n".join(filter(None, [error.hint, *said]))
        else:
            for line in left:
                progress(line)
        raise


def _audit_activated(layout: Layout, hosts: Sequence[Host], environ: Mapping[str, str]) -> Audit:
    found = audit(layout.interpreter, hosts, read_settings(layout).applied(environ))
    return replace(
        found, findings=tuple(f for f in found.findings if f.rule != "repair-unfinished")
    )


def _links_for(after: Audit, repair: Repair) -> list[Link]:
    if not repair.changes:
        return []
    sites = after.inventory.layout.path
    links = (r for finding in after.findings for r in finding.remedies if isinstance(r, Link))
    return [
        link
        for link in dict.fromkeys(links)
        if any(map(link.path.is_relative_to, sites)) and os.access(link.path.parent, os.W_OK)
    ]


def _no_better(
    repair: Repair,
    before: Audit,
    after: Audit,
    earlier: SmokeReport | None,
    report: SmokeReport | None,
) -> str | None:
    """The reason to roll back. One fault can hide the next, so not every new error is one."""
    changed = {change.name for change in repair.changes}
    errors, old_errors = errors_in(after.findings), {f.key for f in errors_in(before.findings)}
    for error in errors:
        if error.key in old_errors or set(error.involved) & set(repair.to_rebuild):
            continue
        about = after.inventory.active.keys() & error.involved
        if "torch" in changed or not about or about & changed or not old_errors:
            return f"after the repair, {error.summary}"
    if earlier and report and report.verdict == "failed":
        failed = [check for check in report.checks if check.status == "fail"]
        worse = [check for check in failed if (check.name, check.device) in _passed(earlier)]
        explained = any(error.category != "driver-broken" for error in errors)
        if worse or (not _passed(report) and (_passed(earlier) or not explained)):
            first = (worse or failed)[0]
            return f"the smoke test fails: {first.name}: {first.detail}"
    # What a log or a flag asked for does not show in an audit, before or after.
    audited = {finding.key for finding in before.findings}
    cures = [cure for cure in repair.cures if cure.key in audited]
    left = [finding for cure in cures if (finding := _remainder(cure, after))]
    return f"after the repair, {left[0].summary}" if left and len(left) == len(cures) else None


def _remainder(cure: Finding, after: Audit) -> Finding | None:
    """The same fault as it stands after the repair, unless it has become less serious."""
    same = (finding for finding in after.findings if finding.key == cure.key)
    return next((f for f in same if f.severity in (cure.severity, "error")), None)


def _passed(report: SmokeReport) -> set[tuple[str, str]]:
    return {(check.name, check.device) for check in report.checks if check.status == "pass"}
