"""From ranked matches and the judge's findings to one answer."""

import re
import shlex
from dataclasses import replace

from envfix.logs.advice import advised
from envfix.logs.builds import nearest
from envfix.logs.clashes import with_clash
from envfix.logs.conflicts import with_conflict
from envfix.logs.diagnosis import Diagnosis
from envfix.logs.facts import FROM_PROSE
from envfix.logs.failure_setting import FailureSetting
from envfix.logs.findings import alternatives, filled, finding_of, lesser_finding, quote
from envfix.logs.install_commands import with_install_command
from envfix.logs.matching import Case, Hit
from envfix.logs.plain_errors import plain_error
from envfix.logs.ranking import Ranking
from envfix.logs.rules import Rule
from envfix.model.finding import Finding, errors_in
from envfix.model.remedy import OtherTorch, Require, SetVariable
from envfix.model.stack import Stack
from envfix.model.versions import within

_MOST_OTHERS = 12
_WORKING = ("step", "finished")
_NOT_PACKAGES = (
    *("user-code", "gpu-assignment", "gpu-oom", "host-oom"),
    *("shared-memory", "display-watchdog", "hardware"),
)
_BY_ITS_PLACE = ("exception", "user-code")
_LIBRARY_FAULTS = ("library-missing", "library-conflict", "abi-mismatch")
_BUILD_FAULTS = ("arch-unsupported", "driver-too-old", "cpu-build")
_MAY_BE_THE_BUILD = ("unknown", "known-bug", *_BUILD_FAULTS)
_NOT_THE_BUILD = ("user-code", "raised-in-package")
_UNRECOGNISED = Rule(
    id="unrecognised",
    category="unknown",
    role="symptom",
    confidence="possible",
    summary="the log does not say what went wrong",
    fix="run the program again under `envfix run`, which sees all of its output and this machine",
    command="envfix run -- <your command>",
)


def find_root_cause(ranking: Ranking, case: Case) -> Diagnosis:
    signs = [hit for hit in ranking.hits if hit.rule.role != "noise"]
    top = signs[0] if signs and not ranking.ended_well else None
    unexplained = top.rule.id == "launcher-report" if top else _shows_failure(ranking, case)
    if unexplained:
        top = plain_error(_trouble(ranking, case), case) or top
    worded, clash, added = top, None, list[str]()
    if top:
        worded, clash = with_clash(with_conflict(top, case.log), case)
        worded, added = advised(worded if clash else with_install_command(worded, case), case)
    if case.log.lines:
        case = _without_foreign_findings(
            case, case.setting(top.index if top else len(case.log.lines) - 1)
        )
    verdict = _verdict(worded, case)
    if verdict:
        diagnosis = _from_judge(verdict, top, case)
    elif top and worded:
        diagnosis = _from_hit(top, worded, ranking, case)
        fix = ". ".join([diagnosis.cause.fix, *added])
        diagnosis = replace(diagnosis, cause=replace(diagnosis.cause, fix=fix), clash=clash)
    else:
        diagnosis = _nothing_recognised(ranking, case)
    others = [
        *(alternatives(worded) if worded and not verdict else ()),
        *(f for f in errors_in(case.judged) if f.category != diagnosis.cause.category),
        *(
            lesser_finding(hit, ranking, case)
            for hit in ranking.hits
            if hit is not top and not (clash and top and _in_chain(hit, top, case))
        ),
    ]
    if diagnosis.cause.category == "unknown":
        others += [finding for finding in case.judged if finding.severity == "warning"]
    return replace(
        diagnosis,
        others=_without_repeats(others, diagnosis.cause)[:_MOST_OTHERS],
        setting=case.setting(top.index) if top else None,
        repairable=_repairable(diagnosis, case),
    )


def _without_repeats(others: list[Finding], cause: Finding) -> tuple[Finding, ...]:
    """One line of the log is the evidence of one finding at most."""
    said, kept = {cause.evidence[:1]}, []
    for other in others:
        if not other.evidence or other.evidence[:1] not in said:
            said.add(other.evidence[:1])
            kept.append(other)
    return tuple(kept)


def _without_foreign_findings(case: Case, setting: FailureSetting) -> Case:
    """What is wrong with torch or with NVIDIA's driver does not explain another's failure."""
    no_gpu_code = case.site.folders and not case.stacks and not setting.framework
    if no_gpu_code or setting.vendor in ("amd", "apple"):
        return replace(case, judged=[f for f in case.judged if f.remedies and no_gpu_code])
    if setting.framework in ("", "torch"):
        return case
    return replace(case, judged=[f for f in case.judged if "torch" not in f.involved])


def _in_chain(hit: Hit, top: Hit, case: Case) -> bool:
    """It only repeats the clash, as the wrapper of a lazy import does."""
    own, other = (case.setting(each.index).last for each in (top, hit))
    return bool(own and other and own.message == other.message)


def _repairable(diagnosis: Diagnosis, case: Case) -> bool:
    """Whether `envfix fix` has something to try that bears on this failure."""
    cause = diagnosis.cause
    kinds = _LIBRARY_FAULTS if cause.category in _LIBRARY_FAULTS else (cause.category,)
    audited = (f for f in case.judged if f.category in kinds and f.severity != "note")
    own = cause.remedies and diagnosis.confidence != "possible"
    return bool(diagnosis.clash or own or any(finding.remedies for finding in audited))


def _verdict(top: Hit | None, case: Case) -> Finding | None:
    """The judge's error, where it accounts for a failure that the log itself does not name."""
    rule = top.rule if top else None
    if rule and (rule.confidence != "possible" or rule.named_by(_NOT_THE_BUILD)):
        return None
    suspected = {rule.category, *(other.category for other in rule.maybe)} if rule else set()
    # Steps that ran show that the build and the driver work.
    ran = case.log.shows(*_WORKING)
    for finding in errors_in(case.judged):
        if finding.category in _LIBRARY_FAULTS:
            accounts = not suspected.isdisjoint(_LIBRARY_FAULTS) if rule else not ran
        elif finding.rule == "driver-floor" and case.facts.host.libcuda:
            accounts = False  # a forward-compatibility library may be doing its job
        else:
            accounts = not ran and (
                not rule or rule.category in _MAY_BE_THE_BUILD or finding.category in suspected
            )
        if accounts:
            return finding
    return None


def _from_judge(verdict: Finding, top: Hit | None, case: Case) -> Diagnosis:
    hearsay = case.facts.host.sources.get("gpus") == FROM_PROSE
    quoted = (quote(top.line, case, top),) if top else ()
    diagnosis = Diagnosis(
        replace(verdict, evidence=(*quoted, *verdict.evidence)),
        "likely" if top and not hearsay else "possible",
        (),
        case.facts,
        "envfix check" if verdict.changes_packages else "nvidia-smi",
    )
    at_fault = verdict.changes_packages and verdict.category in _BUILD_FAULTS
    return _with_build(diagnosis, case, "") if at_fault else diagnosis


def _from_hit(top: Hit, worded: Hit, ranking: Ranking, case: Case) -> Diagnosis:
    rule, finding = worded.rule, finding_of(worded, case)
    agreeing = [
        f
        for f in case.judged
        if (f.category == rule.category and f.severity == "error")
        or any(f.rule in when.get("judge", ()) for when in rule.when)
    ]
    following = [hit for hit in ranking.hits if hit in ranking.explained]
    evidence = (
        *finding.evidence,
        *(quote(hit.line, case, hit) for hit in following),
        *(text for f in agreeing for text in (f.summary, *f.evidence)),
    )
    confidence = rule.confidence
    rivals = [
        hit
        for hit in ranking.hits
        if hit.rule.role == "cause"
        and hit.rule.category != rule.category
        and hit.line is not top.line
        and hit not in ranking.survived | ranking.explained
    ]
    if confidence == "certain" and (rivals or top in ranking.survived):
        confidence = "likely"
    if top in ranking.survived and not following and rule.role != "warning" and not rule.explains:
        confidence = "possible"
    fix = finding.fix
    other_torch = next((r for r in finding.remedies if isinstance(r, OtherTorch)), None)
    reworded = rule.fix != top.rule.fix
    if agreeing and not (other_torch or rule.advisory or reworded) and agreeing[0].fix:
        fix = f"{fix}. In this environment, {agreeing[0].fix}"
    # That an exception was raised in the project's code does not clear the packages.
    cleared = rule.category in _NOT_PACKAGES and (rule.role, rule.category) != _BY_ITS_PLACE
    if cleared and confidence != "possible" and not rule.changes_packages:
        fix = f"{fix}. The packages are not at fault"
    diagnosis = Diagnosis(
        replace(finding, evidence=tuple(dict.fromkeys(evidence)), fix=fix),
        confidence,
        (),
        case.facts,
        filled(rule.command, worded, case, shell=True),
        environment={r.variable: r.value for r in finding.remedies if isinstance(r, SetVariable)},
        requirements=tuple(
            r.name + r.specifier for r in finding.remedies if isinstance(r, Require)
        ),
    )
    return _with_build(diagnosis, case, other_torch.specifier) if other_torch else diagnosis


def _with_build(diagnosis: Diagnosis, case: Case, specifier: str) -> Diagnosis:
    host, python, cause = case.facts.host, case.facts.python, diagnosis.cause
    build = nearest(case.stacks, case.facts, specifier)
    words = ["envfix", "resolve"]
    if not build:
        unfit = any(gpu.capability for gpu in host.gpus)
        advice = (
            "No build in the catalog fits this host as it is"
            if unfit
            else "The next command names the build, if you run it on that machine"
        )
        command = shlex.join([*words, *([f"torch{specifier}"] if specifier else ())])
        return replace(
            diagnosis, cause=replace(cause, fix=f"{cause.fix}. {advice}"), command=command
        )
    words.append(f"torch=={build.wheel_version}")
    for gpu in host.gpus:
        words += ["--gpu", gpu.capability.sm] if gpu.capability else []
    words += ["--driver", str(host.driver)] if host.driver else []
    if python and python in build.pythons and within(python, ">=3.8"):
        words += ["--python", python]
    words += ["--os", host.os] if host.os != "linux" else []
    words += ["--arch", host.arch] if host.arch != "x86_64" else []
    driver = f" on driver {host.driver}" if host.driver else ", if the driver is new enough for it,"
    fix = (
        f"{cause.fix}. The nearest build that fits {host.gpu_summary}{driver} is torch {build.name}"
    )
    return replace(
        diagnosis, cause=replace(cause, fix=fix), command=shlex.join(words), stack=Stack.of(build)
    )


def _trouble(ranking: Ranking, case: Case) -> list[int]:
    return sorted({index for index, _ in case.log.marked("trouble")} - ranking.harmless)


def _shows_failure(ranking: Ranking, case: Case) -> bool:
    alive = ranking.harmless or case.log.shows(*_WORKING, "healthy")
    return not alive or max(_trouble(ranking, case), default=-1) > case.log.last_marked(*_WORKING)


def _nothing_recognised(ranking: Ranking, case: Case) -> Diagnosis:
    log, trouble = case.log, _trouble(ranking, case)
    if _shows_failure(ranking, case):
        rule, index = _UNRECOGNISED, max(trouble, default=len(log.lines) - 1)
        if log.lines and (whole := re.match(".*", log.lines[index].text)):
            rule = advised(Hit(rule, index, log.lines[index], whole), case)[0].rule
        evidence = tuple(quote(log.lines[i], case) for i in trouble[-3:])
        cause = Finding(rule.id, "unknown", "warning", rule.summary, rule.fix, evidence=evidence)
        return Diagnosis(cause, "possible", (), case.facts, rule.command)
    cause = Finding(
        "no-failure",
        "none",
        "note",
        "nothing in this log failed",
        "if the job did fail or hang, this log does not show it. Save stderr too",
    )
    return Diagnosis(cause, "likely" if log.shows(*_WORKING) else "possible", (), case.facts)
