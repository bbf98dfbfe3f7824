"""Pin a project: choose, draft the edit, check the draft, and lock."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from envfix.catalog.builds import catalog_build
from envfix.errors import InputError, RefusalError
from envfix.index.settings import Indexes, choose_indexes
from envfix.model.finding import Finding, worst_first
from envfix.model.plan import Plan
from envfix.pinning.changes import change_for, loose_ends
from envfix.pinning.check import beyond_catalog, check_project, holds, plain_build
from envfix.pinning.choose import Chooser, limited_to, with_local_paths
from envfix.pinning.load import load
from envfix.pinning.options import PinOptions
from envfix.pinning.routing import Routing
from envfix.pinning.view import ProjectForPlatform
from envfix.project.change import ProjectEdit
from envfix.project.discover import feeds_setuptools
from envfix.project.draft import Draft
from envfix.project.edit import draft_change
from envfix.project.entries import Entry, listing
from envfix.project.mistakes import refuse_missing_files
from envfix.project.requirements import refuse_private_indexes
from envfix.solver import planner
from envfix.solver.choose import Request
from envfix.solver.constraints import Constraints


@dataclass(frozen=True)
class DraftedPins:
    plan: Plan
    versions: dict[str, str]
    """Of the torch family, as pinned."""
    drafts: list[Draft]
    """Empty when nothing needs to change."""
    after: ProjectForPlatform
    findings: list[Finding]


def draft_pins(
    project: ProjectForPlatform, options: PinOptions, progress: Callable[[str], None]
) -> DraftedPins:
    """Nothing is written."""
    if reason := beyond_catalog(project):
        raise RefusalError(
            f"envfix cannot judge this torch, so it stays as it is: {reason}",
            "ask for a release by its version alone, or try `envfix catalog update`",
        )
    if project.for_other_vendor and not options.upgrade:
        raise RefusalError(
            f"`{project.path}` pins a torch for another vendor's GPUs, so it stays as it is",
            "name the project's file for NVIDIA GPUs, or pass `--upgrade` to replace these pins",
        )
    if options.lock:
        refuse_private_indexes(project.found)
        refuse_missing_files(project.found)
    indexes = indexes_of(project, options)
    online = None if options.offline else indexes
    chooser = Chooser(project, options, online, progress)
    plan, request = chooser.choose()
    target = Routing(project, plan, request, indexes.torch)
    findings = [*_as_in_file(plan, options), *project.found.notes]
    if not (change := change_for(target)):
        return DraftedPins(plan, target.versions, [], project, worst_first(findings))
    _refuse_uneditable(project, change)
    drafts = draft_change(project.found, change)
    texts = project.found.texts | {draft.path.resolve(): draft.text for draft in drafts}
    after = load(project.path, project.hosts, project.python, project.chosen_sections, texts)
    _verify(after, plan)
    findings += [*loose_ends(target), *_moves(change, project)]
    return DraftedPins(plan, target.versions, drafts, after, worst_first(findings))


def lock_pins(
    drafted: DraftedPins,
    options: PinOptions,
    out: Path,
    previous: Plan | None,
    progress: Callable[[str], None],
) -> tuple[Plan, str]:
    """Lock the project as it is once pinned, so that a second run gives the same bytes."""
    project = drafted.after
    found = with_local_paths(project)
    request = planner.make_request(project.hosts, project.python, found)
    request = limited_to(request, drafted.plan.torch)
    return planner.lock_plan(request, found, indexes_of(project, options), out, previous, progress)


def indexes_of(project: ProjectForPlatform, options: PinOptions) -> Indexes:
    locations = [entry.location for entry in project.found.entries if entry.location]
    return choose_indexes(options.index_url, options.torch_index, project.found.options, locations)


def _as_in_file(plan: Plan, options: PinOptions) -> Iterator[Finding]:
    """A lock moves cuDNN or NCCL to get round a fault, and takes prebuilt wheels that suit one
    Python. The project's own file does neither.
    """
    request = Request(plan.hosts, plan.python, Constraints())
    moves = {move.advisory.id: move for move in request.moves(catalog_build(plan.torch))[0]}
    for finding in plan.findings:
        if finding.rule == "prebuilt":
            summary = (
                f"{finding.summary}. That holds only for the lock from `--lock`: installing "
                "from the dependency file builds it from source"
            )
            yield replace(finding, summary=summary, severity="note" if options.lock else "warning")
        elif finding.last_resort and not options.upgrade:
            fix = "run `envfix pin --upgrade` to move to the newest build that the file allows"
            yield replace(finding, fix="; or ".join(filter(None, [finding.fix, fix])))
        elif finding.rule not in moves or finding.severity == "warning":
            yield finding
        elif moves[finding.rule].overrides_torch:
            yield moves[finding.rule].finding(locked=False)


def _refuse_uneditable(project: ProjectForPlatform, change: ProjectEdit) -> None:
    found = project.found
    if hashed := next((entry for entry in found.entries if entry.hashed), None):
        raise InputError(
            f"{hashed.origin}: this file has hashes, and envfix cannot add hashes for the new "
            "pins and all that they depend on",
            "run `envfix pin --lock` on the file that this one was compiled from",
        )
    if found.is_pyproject and len(found.files) > 1:
        raise InputError(
            f"`{project.path}` takes dependencies from `{found.files[1]}`", "pin that file"
        )
    if (
        change.index
        and found.format == "requirements"
        and (pyproject := feeds_setuptools(found.files))
    ):
        raise InputError(
            f"`{pyproject}` takes its dependencies from `{project.path}`, which therefore "
            "cannot name the index that this build is on",
            f"list the dependencies in `{pyproject}`, or pass `--pypi-only`",
        )


def _verify(after: ProjectForPlatform, plan: Plan) -> None:
    """No edit is offered that does not read back as the chosen build."""
    findings = check_project(after)
    plain = plain_build(after)
    if not holds(findings) or not plain or plain.key != plan.torch.key:
        reasons = [finding.summary for finding in findings if not holds([finding])]
        raise RefusalError(
            f"`{after.path}` was not changed, because envfix found no edit that makes it "
            f"install torch {plan.torch.name}" + "".join(f"\n  {reason}" for reason in reasons),
            "leave one line for each torch package on this platform, and pin again",
        )


def _moves(change: ProjectEdit, before: ProjectForPlatform) -> Iterator[Finding]:
    constraints = before.request.constraints
    moved = [
        f"{pin.name} from `{constraints.specifiers[pin.name]}` to `{pin.specifier}`"
        for pin in change.pins
        if pin.specifier.startswith("==")
        and not constraints.allows(pin.name, pin.specifier.lstrip("="))
    ]
    if moved:
        summary = f"envfix moved these pins: {listing(list(dict.fromkeys(moved)), most=6)}"
        yield Finding("moved", "none", "warning", summary, "test the project with these releases")
    if limits := ",".join(change.python_limits):
        summary = f"envfix limited Poetry to Python `{limits}`, as these wheels support no other"
        yield Finding("python-range", "none", "note", summary)
    if names := [str(entry.name) for entry in change.removed if isinstance(entry, Entry)]:
        summary = f"envfix removed pins that this build does not use: {listing(names, most=4)}"
        yield Finding("removed", "none", "note", summary)
