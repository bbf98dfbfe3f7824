"""`envfix fix`: audit an environment, plan the smallest repair, and apply it or take it back."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from envfix.catalog.packages import companions
from envfix.commands.build_log import explained_builds
from envfix.commands.fix_undo import UndoResult, drop_backup, undo
from envfix.commands.verify import smoke_test
from envfix.environment.audit import Audit, audit
from envfix.environment.layout import Layout, read_layout
from envfix.errors import InputError, RefusalError
from envfix.host.detect import detect_host
from envfix.host.select import HostFlags, select_hosts
from envfix.index.settings import choose_indexes
from envfix.model.finding import Finding, errors_in
from envfix.repair import remedies
from envfix.repair.apply import AppliedRepair, Prove, Smoke, apply_repair
from envfix.repair.clashes import MOST_INSTALLS, ClashCure, ClashProof, without_gpu_findings
from envfix.repair.model import Repair
from envfix.repair.planner import plan_repair
from envfix.repair.undo import Recovery, locked
from envfix.skew.releases import ReleaseReader
from envfix.skew.site import SitePackages
from envfix.smoke.script import frameworks_of
from envfix.system.invocation import envfix_command

if TYPE_CHECKING:
    from envfix.logs import Diagnosis

_DEPENDENCY_FILES = ("requirements.txt", "pyproject.toml", "environment.yml", "environment.yaml")


@dataclass(frozen=True)
class FixOptions:
    env: Path | None = None
    logs: Sequence[Path] = ()
    values: Sequence[str] = ()
    """Each `--set NAME=VALUE`."""
    dry_run: bool = False
    yes: bool = False
    undo: bool = False
    drop_backup: bool = False
    system: bool = False
    hashes: bool = False
    no_verify: bool = False
    flags: HostFlags = field(default_factory=HostFlags)
    pypi_only: bool = False
    index_url: str | None = None
    torch_index: str | None = None
    diagnosis: "Diagnosis | None" = None
    """Takes the place of `logs`, for a caller that has diagnosed the crash already."""
    refuted: Sequence[str] = ()
    """Requirements that were tried, after which the program failed in the same way."""

    def __post_init__(self) -> None:
        if self.undo and self.drop_backup:
            raise InputError("give either `--undo` or `--drop-backup`, not both")
        if (self.undo or self.drop_backup) and (self.logs or self.values):
            flag = "--undo" if self.undo else "--drop-backup"
            raise InputError(f"`{flag}` makes no repair, so it cannot take `--log` or `--set`")


@dataclass(frozen=True)
class FixResult:
    layout: Layout
    before: Audit
    repair: Repair
    """As it was planned."""
    applied: AppliedRepair | None = None
    keep: str | None = None
    """The command that writes the repaired versions down, so that the next install has them."""
    recovered: Sequence[Recovery] = ()
    requirements: Sequence[str] = ()
    """Those that settle the log's clash between packages."""
    proof: ClashProof | None = None

    @property
    def status(self) -> Literal["nothing-to-change", "planned", "rolled-back", "repaired"]:
        if self.applied:
            return "rolled-back" if self.applied.no_better else "repaired"
        return "planned" if self.repair else "nothing-to-change"

    @property
    def errors_left(self) -> list[Finding]:
        """A second audit cannot see a fault that only a log showed, so its step still counts."""
        by_hand = [step.finding for step in self.repair.steps]
        if not self.applied:
            return errors_in(by_hand)
        audited = {finding.key for finding in self.before.findings}
        of_log = (finding for finding in by_hand if finding.key not in audited)
        return errors_in([*self.applied.after.findings, *of_log])

    @property
    def exit_code(self) -> int:
        report = self.applied.report if self.applied else None
        return int(bool(self.errors_left or (report and report.verdict == "failed")))

    def to_json(self) -> dict[str, Any]:
        applied, repaired = self.applied, self.status == "repaired"
        findings = (applied.after if applied and repaired else self.before).findings
        data = {
            "status": self.status,
            "env": str(self.layout.prefix),
            **(applied.repair if applied else self.repair).to_json(),
            "findings": [finding.to_json() for finding in findings],
            "recovered": [recovery.to_json() for recovery in self.recovered],
            "requirements": list(self.requirements),
            "proof": asdict(self.proof) if repaired and self.proof else None,
        }
        if applied:
            data["backup_bytes"] = applied.backup_bytes
        if applied and applied.report:
            data |= {key: applied.report.to_json()[key] for key in ("verdict", "checks")}
        return data | ({"keep": self.keep} if repaired else {})


def fix(
    options: FixOptions,
    progress: Callable[[str], None] = lambda line: None,
    on_plan: Callable[[FixResult], None] = lambda planned: None,
    consent: Callable[[FixResult], bool] = lambda planned: False,
) -> FixResult | UndoResult:
    if options.undo or options.drop_backup:
        action = undo if options.undo else drop_backup
        return action(read_layout(options.env), options.dry_run, progress)
    return repair(options, progress, on_plan, consent)


def repair(
    options: FixOptions,
    progress: Callable[[str], None],
    on_plan: Callable[[FixResult], None],
    consent: Callable[[FixResult], bool],
) -> FixResult:
    """`on_plan` sees the repair before anything changes. Without `yes`, `consent` must allow it."""
    layout = read_layout(options.env)
    with locked(layout, options.dry_run, progress) as recovered:
        result = _Fixer(options, layout, recovered, progress, on_plan, consent).run()
    if not result.applied:
        return result
    if result.applied.no_better:
        raise RefusalError(
            f"envfix rolled the repair back, because it did not help: {result.applied.no_better}",
            "`envfix setup` builds a new environment with the versions of a project's date"
            if result.requirements
            else "`envfix resolve --install` builds a new environment",
            result.to_json(),
        )
    return replace(result, keep=_keeping_command(result.before, result.applied.after, options))


class _Fixer:
    """Plans and applies repairs for one audit of an environment that is locked."""

    def __init__(
        self,
        options: FixOptions,
        layout: Layout,
        recovered: Sequence[Recovery],
        progress: Callable[[str], None],
        on_plan: Callable[[FixResult], None],
        consent: Callable[[FixResult], bool],
    ) -> None:
        self._options, self._layout, self._recovered = options, layout, recovered
        self._progress, self._on_plan, self._consent = progress, on_plan, consent
        self._hosts = select_hosts(options.flags)
        self._before = audit(layout.interpreter, self._hosts, hashes=options.hashes)
        self._indexes = choose_indexes(options.index_url, options.torch_index)
        self._diagnosis = options.diagnosis or _diagnosed(options, self._before)
        self._values = list(remedies.of_values(options.values, self._before))

    def run(self) -> FixResult:
        diagnosis, before = self._diagnosis, self._before
        if not (diagnosis and diagnosis.clash):
            asked = remedies.of_diagnosis(diagnosis, before) if diagnosis else ()
            return self._apply(self._plan(asked))
        reader = ReleaseReader(self._indexes, self._layout.python, self._progress)
        refuted = self._options.refuted
        return self._settle(ClashCure(diagnosis.clash, diagnosis.cause, before, reader, refuted))

    def _settle(self, cure: ClashCure) -> FixResult:
        """Try each way out of a clash until one passes its proof. A failed one is rolled back."""
        options = self._options
        if cure.predates_repair(options.logs) or (not options.dry_run and cure.is_gone()):
            self._progress("The failure in the log has been repaired since. Run the program again.")
            return self._apply(self._plan(()))
        tried: dict[tuple[str, ...], FixResult] = {}
        obstacle = ""
        for findings in cure.attempts():
            try:
                result = self._plan(findings)
            except RefusalError as refusal:
                obstacle = obstacle or f"`{cure.pins[-1].requirement}`: {refusal.message}"
                continue
            lines = tuple(result.repair.lines())
            by_hand = any(step.finding in findings for step in result.repair.steps)
            moved = {change.name for change in result.repair.changes}
            if lines in tried or not (by_hand or cure.pins[-1].package in moved):
                continue
            requirements = [pin.requirement for pin in cure.pins]
            result = replace(
                result, requirements=requirements, proof=None if by_hand else cure.proof
            )
            result = tried[lines] = self._apply(result, None if by_hand else cure.prove)
            if not (result.applied and result.applied.no_better) or len(tried) == MOST_INSTALLS:
                return result
            self._progress(f"The repair was rolled back: {result.applied.no_better}")
        if tried:
            return [*tried.values()][-1]
        return self._apply(self._plan([cure.unsettled(obstacle)]))

    def _plan(self, asked: Iterable[Finding]) -> FixResult:
        before, diagnosis = self._shown(self._before), self._diagnosis
        planned = plan_repair(
            before,
            self._hosts,
            self._indexes,
            self._options.pypi_only,
            os.environ,
            [*self._values, *asked],
            diagnosis.stack.torch if diagnosis and diagnosis.stack else None,
            self._progress,
            self._options.flags.arguments(),
        )
        return FixResult(self._layout, before, planned, recovered=self._recovered)

    def _apply(self, planned: FixResult, prove: Prove | None = None) -> FixResult:
        self._on_plan(planned)
        if not planned.repair or self._options.dry_run:
            return planned
        self._require_consent(planned)
        with explained_builds():
            applied = apply_repair(
                planned.repair,
                self._before,
                self._hosts,
                self._indexes,
                os.environ,
                self._smoke(planned),
                self._progress,
                prove,
            )
        return replace(planned, applied=replace(applied, after=self._shown(applied.after)))

    def _shown(self, found: Audit) -> Audit:
        return without_gpu_findings(found) if self._diagnosis and self._diagnosis.clash else found

    def _require_consent(self, planned: FixResult) -> None:
        layout = self._layout
        if layout.kind == "system" and not self._options.system:
            raise RefusalError(
                f"`{layout.interpreter}` is a system Python, which other programs may depend on",
                "pass `--system` to repair it anyway, as you would on a pod or in a notebook",
                planned.to_json(),
            )
        if not self._options.yes and not self._consent(planned):
            raise RefusalError(
                "the repair was not applied", "pass `--yes` to apply it", planned.to_json()
            )

    def _smoke(self, planned: FixResult) -> Smoke | None:
        """Host flags drive the judge; the smoke test expects the GPUs that are really there."""
        flags, frameworks = self._options.flags, frameworks_of(self._before.stack)
        if self._options.no_verify or (planned.requirements and not frameworks):
            return None
        machine = self._hosts[0] if flags == HostFlags() else detect_host(not flags.cpu)
        return lambda python, environ: (
            smoke_test(
                python, machine, cpu=flags.cpu, environ=environ, frameworks=frameworks
            ).report
        )


def _diagnosed(options: FixOptions, before: Audit) -> "Diagnosis | None":
    if not options.logs:
        return None
    from envfix.logs import AtHand, diagnose_files

    layout = before.inventory.layout
    at_hand = AtHand(site=SitePackages.at(layout.path), python=layout.python)
    if options.flags == HostFlags():
        at_hand = replace(at_hand, host=host if (host := detect_host()).gpus else None)
    return diagnose_files(options.logs, flags=options.flags, stack=before.stack, at_hand=at_hand)


def _keeping_command(before: Audit, after: Audit, options: FixOptions) -> str | None:
    if not (torch := after.stack.torch):
        return None
    moved = not before.stack.torch or before.stack.torch.version != torch.version
    rest = ["--python", after.inventory.layout.python, *options.flags.arguments()]
    rest += ["--pypi-only"] if options.pypi_only else []
    if any(Path(name).is_file() for name in _DEPENDENCY_FILES):
        return envfix_command("pin", *["--torch", str(torch.version)] * moved, *rest)
    pins = after.stack.pins
    return envfix_command(
        "resolve", *(f"{n}=={pins[n]}" for n in ("torch", *companions()) if n in pins), *rest
    )
