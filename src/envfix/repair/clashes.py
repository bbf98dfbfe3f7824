"""Settle a clash between Python packages: try its pins in turn, and prove each by an import."""

import os
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from envfix.catalog.packages import moves_torch, torch_family
from envfix.environment.activation import read_settings
from envfix.environment.audit import Audit
from envfix.environment.journal import home_of, journals
from envfix.model.finding import Finding
from envfix.model.remedy import OtherTorch, Remedy, Require
from envfix.model.versions import within
from envfix.project.repository.history import last_change
from envfix.repair.neighbours import Neighbours
from envfix.skew.clash import Clash, read_clash
from envfix.skew.pins import SkewPin, find_pins
from envfix.skew.releases import ReleaseReader
from envfix.skew.site import SitePackages
from envfix.skew.tracebacks import read_tracebacks
from envfix.system import process

MOST_INSTALLS = 6
_IMPORT_SECONDS = 600


@dataclass(frozen=True)
class ClashProof:
    statement: str
    reproduces: bool
    """It failed as the program did. Otherwise it only shows that the packages still import."""


@dataclass(frozen=True)
class _Try:
    pin: SkewPin
    nearest: bool = False
    """Stay in the first minor series that will do."""
    yielding: tuple[str, ...] = ()
    """Installed packages whose requirements stand in the way, and which may move too."""


class ClashCure:
    def __init__(
        self,
        clash: Clash,
        cause: Finding,
        audit: Audit,
        reader: ReleaseReader,
        refuted: Collection[str],
    ) -> None:
        """`refuted` holds the requirements after which the program failed in the same way."""
        self._clash, self._cause, self._audit, self._reader = clash, cause, audit, reader
        self._layout, self._refuted = audit.inventory.layout, refuted
        self._site = SitePackages.at(self._layout.path)
        self._following: tuple[Clash, SitePackages] | None = None
        """The clash that the latest proof ran into, with the packages of that moment."""
        self.proof = _proof(clash, self._site)
        self.pins: list[SkewPin] = []
        """Those of the latest attempt."""

    def is_gone(self) -> bool:
        """Run the import before the repair. A failure that it shows now takes the log's place."""
        failure = self.prove()
        if failure and self._following:
            self._clash = self._clash if self._clash in self._following else self._following[0]
        elif failure and self.proof and not self.proof.reproduces:
            self.proof = None  # it cannot pass here, for want of a GPU for example
        return bool(self.proof and self.proof.reproduces and not failure)

    def predates_repair(self, logs: Sequence[Path]) -> bool:
        """A repair has changed one of the two packages since the logs were written."""
        names = (self._clash.caller, self._clash.provider)
        parties = [info for name, info in self._site.records.items() if name in names]
        try:
            written = max(log.stat().st_mtime for log in logs)
            changed = max(info.stat().st_mtime for info in parties)
        except (OSError, ValueError):
            return False
        provable = self.proof and self.proof.reproduces
        return not provable and written < changed and bool(journals(home_of(self._layout)))

    def unsettled(self, obstacle: str) -> Finding:
        """The log's cause, with what is left for the user to do."""
        clash = self._clash
        names = " or ".join(n for n in self._site.versions if n in (clash.provider, clash.caller))
        fix = f"envfix found no release of {names or 'a package'} that cures this here"
        fix += f" (it tried {' '.join(obstacle.split())})" if obstacle else ""
        if clash.file:
            fix += f". Change line {clash.line} of `{clash.file}`, or use another version of Python"
        return replace(self._cause, fix=fix, remedies=())

    def attempts(self) -> Iterator[list[Finding]]:
        """Where an attempt's proof uncovers another clash, the next ones settle that too."""
        return self._attempts([self._clash], self._site, [])

    def prove(self) -> str | None:
        """Why the import still fails, or None."""
        self._following = None
        if not self.proof:
            return None
        environ = read_settings(self._layout).applied(os.environ)
        environ["PYTHONDONTWRITEBYTECODE"] = "1"  # so that undoing restores every byte
        command = [str(self._layout.interpreter), "-c", self.proof.statement]
        with tempfile.TemporaryDirectory(prefix="envfix-") as empty:
            ran = process.run(command, timeout=_IMPORT_SECONDS, env=environ, cwd=Path(empty))
        if ran.returncode == 0:
            return None
        site = SitePackages.at(self._layout.path)
        if clash := read_clash(ran.stderr, site):
            self._following = clash, site
        raised = read_tracebacks(ran.stderr)[-1:]
        said = f"{raised[0].type}: {raised[0].lines[0][:200]}" if raised else "no message"
        return f"`{self.proof.statement}` fails with {said}"

    def _attempts(
        self, clashes: list[Clash], site: SitePackages, earlier: list[_Try]
    ) -> Iterator[list[Finding]]:
        for each in self._tries(clashes[-1], site):
            tries, self._following = [*earlier, each], None
            self.pins = [one.pin for one in tries]
            yield self._findings(tries)
            following = self._following
            if following and following[0] not in clashes:
                yield from self._attempts([*clashes, following[0]], following[1], tries)

    def _tries(self, clash: Clash, site: SitePackages) -> Iterator[_Try]:
        """First what moves one package, then what moves its neighbours, and last torch."""
        wider, last = [], []
        for pin in find_pins(clash, site, self._reader, _written(clash)):
            if pin.requirement in self._refuted:
                continue
            if moves_torch(pin.package):
                last += [_Try(pin)] if pin.package in site.versions else []
                continue
            installed = site.versions.get(pin.package)
            if pin.version and installed and within(installed, f"<{pin.version}"):
                yield _Try(pin, nearest=True)
            yield _Try(pin)
            asking = Neighbours(self._audit.inventory).asking_for(pin.package, torch_family())
            if yielding := tuple(n for n, line in asking if not within(str(pin.version), line)):
                wider.append(_Try(pin, yielding=yielding))
        yield from (*wider, *last)

    def _findings(self, tries: Sequence[_Try]) -> list[Finding]:
        findings = []
        for each in tries:
            package = each.pin.package
            same = [other for other in tries if other.pin.package == package]
            clauses = [other.pin.specifier for other in same]
            if same[-1].nearest and (version := same[-1].pin.version):
                clauses.append(f"=={version.major}.{version.minor}.*")
            remedies: list[Remedy] = [Require(package, ",".join(filter(None, clauses)))]
            remedies += [OtherTorch()] if moves_torch(package) else []
            finding = replace(self._cause, summary=each.pin.reason, severity="error")
            findings.append(finding.about(package, remedies=remedies))
        for each in tries:
            why = f"its installed release does not allow `{each.pin.requirement}`"
            findings += [
                replace(self._cause, summary=f"{name} has to move too: {why}").about(
                    name, remedies=[Require(name, "")]
                )
                for name in each.yielding
            ]
        return findings


def without_gpu_findings(audit: Audit) -> Audit:
    """Where nothing has GPU code, a missing torch or driver is no fault of the repair."""
    if audit.stack.components:
        return audit
    own = (f for f in audit.findings if f.rule != "no-torch" and f.category != "driver-broken")
    return replace(audit, findings=tuple(own))


def _written(clash: Clash) -> date | None:
    """When the project's calling file was last committed, if it is in a repository here."""
    file = Path(clash.file)
    own = not clash.caller_module and os.path.isfile(file)
    return last_change(file.absolute().parent, [file]) if own else None


def _proof(clash: Clash, site: SitePackages) -> ClashProof | None:
    """A log can say anything, so only a package that is installed, or well known, is imported."""

    def known(module: str) -> bool:
        return all(map(str.isidentifier, module.split("."))) and bool(site.owner(module))

    for statement in (clash.statement, f"import {clash.importing}"):
        if len(words := statement.split()) > 1 and known(words[1]):
            return ClashProof(statement, True)
    own = clash.kind in ("name", "stated") and not clash.caller_module
    if own and clash.name.isidentifier() and known(clash.module):
        return ClashProof(f"from {clash.module} import {clash.name}", True)
    tops = dict.fromkeys(m.partition(".")[0] for m in (clash.module, clash.caller_module))
    there = [top for top in tops if known(top) and site.owner(top) in site.versions]
    return ClashProof(f"import {', '.join(there)}", False) if there else None
