"""Work out the least that must change for a project to install one build."""

import re
from collections.abc import Iterator, Sequence

from envfix.catalog.builds import catalog_build
from envfix.host.presets import presets
from envfix.model.finding import Finding
from envfix.model.host import Host
from envfix.model.versions import release_of
from envfix.pinning.related_pins import advisory_pins, companion_pins, conda_moves, library_pins
from envfix.pinning.routing import Routing
from envfix.pinning.scope import poetry_python_limits
from envfix.project.change import COMMENT_MARK, Pin, ProjectEdit
from envfix.project.conda import conda_names
from envfix.project.entries import Entry, listing
from envfix.project.specifiers import specifier_of


def change_for(target: Routing) -> ProjectEdit | None:
    """None when the project installs the build as it is."""
    unsettled = [name for name in target.versions if not target.is_settled(name)]
    libraries, surplus = library_pins(target)
    limits, (moved, left) = [*companion_pins(target), *advisory_pins(target)], conda_moves(target)
    if not (unsettled or libraries or surplus or limits or left):
        return None
    pins = [pin for name in unsettled for pin in _pins(target, name)]
    build, host = target.plan.torch, target.project.hosts[0]
    platform = f"{host.os} {host.arch}"
    brings = [
        f"{n} {lib.version}"
        for n, lib in catalog_build(build).libraries.items()
        if n != "torch" and lib.version
    ]
    machines = _machines(target.project.hosts)
    comment = f"torch {build.name} for {machines} on {platform}, Python {target.plan.python}"
    comment += f"; comes with {', '.join(brings)}" if brings else ""
    return ProjectEdit(
        pins=[*pins, *libraries, *limits, *moved],
        removed=[*surplus, *left],
        index_pins=[target.index_pin(n) for n in target.versions if target.needs_index_pin(n)],
        index=target.index,
        dropped_sources={s: target.taken_by_others(s) for s in target.dropped_sources},
        anchor=next(filter(None, map(target.anchor, ("torch", *target.versions))), None),
        section=target.section,
        comment=COMMENT_MARK + re.sub(r"[^ -~]|\\", "?", comment),
        platform=platform,
        python_limits=poetry_python_limits(target.project, build, target.versions),
    )


def _machines(hosts: Sequence[Host]) -> str:
    """In a few words, for the comment in the file."""

    def named(host: Host) -> str:
        if host.label in presets():
            return host.label
        driver = f" with driver {host.driver.branch}" if host.driver and host.gpus else ""
        return (host.gpu_summary if host.gpus else "the CPU") + driver

    return listing(list(dict.fromkeys(map(named, hosts))), most=3)


def loose_ends(target: Routing) -> Iterator[Finding]:
    """What the edit leaves for the user to do."""
    project, found = target.project, target.project.found
    for entry in found.optional:
        name = str(entry.name)
        if not target.section and target.excludes(entry) and entry not in _in_step(target, name):
            summary = (
                f"{entry.origin}: the extra or group `{entry.section}` asks for "
                f"`{name}{specifier_of(entry)}`, which conflicts with the new pin"
            )
            fix = f"if you install it, run `envfix pin --extra {entry.section}`"
            yield Finding("other-section", "abi-mismatch", "warning", summary, fix)
    if target.index and found.is_pyproject:
        tool = "uv" if found.format == "uv" else "Poetry"
        summary = (
            f"install with {tool}: pip does not read the index that `{project.path}` now names"
        )
        yield Finding("tool-only", "none", "note", summary)
    elif target.index and target.needs_index_pin("torch"):
        for entry in target.lines_elsewhere("torch"):
            if not re.search(r"===|\+", str(specifier_of(entry))) and not entry.location:
                summary = (
                    f"{entry.origin}: this line is for another platform, and pip may now take its "
                    "torch from the new `--find-links` lines too"
                )
                fix = "run `envfix pin` again with the `--os` or `--arch` of that platform"
                yield Finding("other-platform", "unknown", "warning", summary, fix)
    compiled = [p.name for p in found.conda if p.name in conda_names()["compiled_against_torch"]]
    if compiled:
        summary = f"conda would install its own torch again, to go with {listing(compiled)}"
        fix = "remove them from conda's list, and install builds for the pinned torch with pip"
        yield Finding("conda-torch", "abi-mismatch", "warning", summary, fix)


def _in_step(target: Routing, name: str) -> list[Entry]:
    """The entries of other extras that repeat a pin of the project's own list."""
    own = [
        specifier_of(e) for e in target.project.named(name) if not e.section and target.excludes(e)
    ]
    return [e for e in target.project.found.optional if e.name == name and specifier_of(e) in own]


def _pins(target: Routing, name: str) -> Iterator[Pin]:
    anchor = target.anchor(name)
    if (
        anchor
        and target.section
        and anchor.section != target.section
        and target.needs_index_pin(name)
    ):
        anchor = None  # uv applies an extra's source to a package only if the extra lists it
    specifier, public = target.specifier(name), f"=={release_of(target.versions[name])}"
    if not anchor:
        yield Pin(name, specifier, None, target.scope_of_new(name))
    for entry in dict.fromkeys([*target.project.named(name), *_in_step(target, name)]):
        if entry is anchor or (entry.place and (entry.location or target.excludes(entry))):
            shared = target.section and entry.section != target.section
            yield Pin(name, public if shared else specifier, entry, target.scope(entry))
