"""Name the root cause in a crash log: log -> lines -> facts and matches -> Diagnosis."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.version import Version

from envfix.errors import InputError
from envfix.host.select import HostFlags
from envfix.logs.builds import candidates, judged
from envfix.logs.diagnosis import Diagnosis
from envfix.logs.excerpts import Excerpter
from envfix.logs.facts import read_facts
from envfix.logs.lines import read_lines, readable
from envfix.logs.log import Log
from envfix.logs.matching import Case, all_patterns, find_hits
from envfix.logs.privacy import names_in
from envfix.logs.ranking import rank
from envfix.logs.root_cause import find_root_cause
from envfix.logs.source import log_files, read_blocks, text_blocks
from envfix.model.finding import Finding, worst_first
from envfix.model.host import Host
from envfix.model.stack import Stack
from envfix.skew.site import SitePackages

if TYPE_CHECKING:
    from envfix.skew.releases import ReleaseReader

__all__ = ["AtHand", "Diagnosis", "auditor_of", "diagnose_files", "diagnose_text"]

Auditor = Callable[[Host], tuple[Stack | None, Sequence[Finding]]]
"""Reads an environment for the host that the log describes: its build, and what is wrong."""


@dataclass(frozen=True)
class AtHand:
    """What envfix can see for itself, beside the log."""

    host: Host | None = None
    """The machine that the job ran on."""
    site: SitePackages = field(default_factory=SitePackages)
    python: str | None = None
    releases: "Callable[[str | None], ReleaseReader] | None" = None


def auditor_of(env: Path, environ: Mapping[str, str] = os.environ) -> Auditor:
    def audited(host: Host) -> tuple[Stack | None, Sequence[Finding]]:
        from envfix.environment.audit import audit

        found = audit(env, [host], environ)
        return found.stack, found.findings

    return audited


def diagnose_files(
    paths: Iterable[Path | str],
    *,
    flags: HostFlags | None = None,
    stack: Stack | None = None,
    audit: Auditor | None = None,
    at_hand: AtHand | None = None,
) -> Diagnosis:
    """The logs of one job: files, folders of them, or `-` for standard input.

    `flags` and `stack` outrank what the logs say. Raises InputError.
    """
    files = log_files(paths)
    log = _read([(readable(str(path)), read_blocks(path)) for path in files])
    if not log.lines:
        what = f"`{files[0]}` is" if len(files) == 1 else "the logs are"
        raise InputError(f"{what} empty", "errors go to stderr: save it too, with `2>&1`")
    return _diagnose(log, flags, stack, audit, at_hand or AtHand())


def diagnose_text(
    text: str,
    *,
    flags: HostFlags | None = None,
    stack: Stack | None = None,
    audit: Auditor | None = None,
    at_hand: AtHand | None = None,
) -> Diagnosis:
    """As `diagnose_files`, for a log in memory. An empty one is `unknown`."""
    return _diagnose(_read([("log", text_blocks(text))]), flags, stack, audit, at_hand or AtHand())


def _read(sources: Sequence[tuple[str, Iterable[bytes]]]) -> Log:
    excerpter = Excerpter(all_patterns(), max(len(sources), 1))
    return Log(
        line
        for name, blocks in sources
        for span in excerpter.excerpts(blocks)
        for line in read_lines(name, span.line, span.data)
    )


def _diagnose(
    log: Log, flags: HostFlags | None, stack: Stack | None, audit: Auditor | None, at_hand: AtHand
) -> Diagnosis:
    facts = read_facts(log, None if at_hand.host else flags)
    facts = replace(facts, host=at_hand.host or facts.host, python=at_hand.python or facts.python)
    stated = {**facts.packages, **({"torch": str(facts.torch)} if facts.torch else {})}
    site = at_hand.site if at_hand.site.folders else SitePackages(stated)
    installed, audited = audit(facts.host) if audit else (None, ())
    stacks = [each for each in (stack, installed) if each and each.torch][:1]
    if stacks and (torch := stacks[0].torch):
        facts = replace(facts, torch=Version(torch.name), cuda=torch.cuda)
    stacks = stacks or candidates(facts)
    findings = worst_first([*audited, *judged(stacks, facts)])
    case = Case(log, facts, stacks, findings, site, at_hand.releases)
    return replace(find_root_cause(rank(find_hits(case), log), case), names=names_in(log.lines))
