"""The judge's findings about an installed stack, without those that the audit has made."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from envfix.judge import judge
from envfix.judge.advisories import applying, finding_of
from envfix.model.finding import Finding
from envfix.model.host import Host
from envfix.model.stack import Stack


def verdicts(
    stack: Stack, host: Host, told: Collection[str], loading: Collection[str]
) -> Iterator[Finding]:
    """`told` names packages that have a finding already, and `loading` those seen to load."""
    pins = {name: pin for name, pin in stack.pins.items() if name == "torch" or name not in told}
    measured = judge(replace(stack, pins={}), host)
    for finding in judge(replace(stack, pins=pins), host):
        if finding.rule == "same-files":
            continue  # their RECORDs have been compared
        from_catalog = finding.subject in loading and finding not in measured
        yield _outranked(finding) if from_catalog else finding
    for advisory in applying(stack, [host], "move"):
        if advisory.move and advisory.move.add and advisory.move.package not in stack.pins:
            yield finding_of(advisory, stack)


def _outranked(finding: Finding) -> Finding:
    """The catalog knows a release by its version. Its files, which gave no fault, outrank that."""
    remedies = finding.remedies if finding.category == "abi-mismatch" else ()
    if finding.severity == "error":
        summary = f"{finding.summary}; it loads, but may fail"
        return replace(finding, severity="warning", summary=summary, remedies=remedies)
    return replace(finding, severity="note", quiet=True) if remedies else finding
