"""Files that two distributions own, and files that are gone or damaged."""

import ast
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from envfix.binary.elf import ForeignBinaryError
from envfix.binary.loader import Fault
from envfix.binary.source import InvalidBinaryError, OtherFormatError
from envfix.catalog.frameworks import gpu_frameworks
from envfix.environment.audit.context import AuditContext, some
from envfix.environment.audit.measure import role_of
from envfix.environment.inventory import Distribution, Recorded, is_library, record_digest
from envfix.model.finding import Finding, Severity
from envfix.model.remedy import Remedy, Remove, Restore
from envfix.system.digests import file_digest

_SPARE_FOLDERS = re.compile(r"/(tests?|testing|benchmarks?|examples?|docs?|include|bin|share)/")


def collisions(context: AuditContext) -> Iterator[Finding]:
    groups: dict[tuple[Distribution, ...], list[str]] = {}
    for distribution in context.inventory.visible:
        for path in distribution.libraries:
            owners = context.inventory.owners(path)
            copies = {owner.files[path] for owner in owners}
            alike = len(copies) == 1 and distribution.files[path].digest
            if distribution is owners[0] and len(owners) > 1 and not alike:
                groups.setdefault(tuple(owners), []).append(path)
    for rivals, paths in groups.items():
        yield _collision(context, rivals, paths)


def _collision(
    context: AuditContext, rivals: Sequence[Distribution], paths: Sequence[str]
) -> Finding:
    names = {os.path.basename(path) for owner in rivals for path in owner.libraries}
    faults = context.claim(
        lambda fault: (
            fault.path in paths
            or (fault.kind == "missing" and os.path.basename(fault.name) in names)
            or (fault.wanted_by and fault.wanted_by.path in paths)
        )
    )
    right = next((d for d in rivals if d == context.torch), None) or next(
        (d for d in rivals if d.name in context.required and d.name != "torch"), None
    )
    for_gpu = [d for d in rivals if d.name in gpu_frameworks()]
    if len(for_gpu) == 1 and not all(host.cpu_only for host in context.hosts):
        right = for_gpu[0]
    in_place = [d for d in rivals if all(matches(path, d.files[path], rivals) for path in paths)]
    state = "the files on disk are a mixture"
    if len(in_place) == len(rivals):
        state = "they record no hashes that would show whose files are on disk"
    elif in_place:
        same_name = rivals[0].name == rivals[1].name
        whose = f"version {in_place[0].version}" if same_name else in_place[0].name
        state = f"the files on disk are from {whose}"
    # A cuDNN for another CUDA major loads, and fails only when it opens cuBLAS. A framework
    # whose files its CPU build has overwritten loads too, and uses only the CPU.
    replaced = right and right not in in_place and ("cudnn" in right.name or right in for_gpu)
    remedies: list[Remedy] = []
    fix = "uninstall all of them, then install the one that you need"
    if right:
        wrong = [d for d in rivals if d is not right]
        remedies = [*(Remove(d.name, d.version) for d in wrong), Restore(right.name)]
        fix = f"remove {' and '.join(map(str, wrong))}, then reinstall {right}"
        wanted = any(context.inventory.requirers(d.name) for d in wrong if d.name != right.name)
        if wanted and right in in_place and not faults:
            remedies = []  # it works as it is, and another package would miss its requirement
    finding = Finding(
        "same-files",
        "library-conflict",
        "error" if faults or replaced else "warning",
        f"{' and '.join(map(str, rivals))} own the same files, such as "
        f"`{context.short(paths[0])}`; {state}",
        fix,
        changes_packages=True,
        evidence=some(faults) or some(paths),
    )
    return finding.about(*(d.name for d in rivals), remedies=remedies)


def matches(path: str, recorded: Recorded, rivals: Sequence[Distribution] = ()) -> bool:
    """Whether a file is as RECORD says. Its size settles that if no rival's is the same."""
    try:
        if recorded.size is not None:
            alike = [rival for rival in rivals if rival.files[path].size == recorded.size]
            if os.path.getsize(path) != recorded.size or len(alike) == 1:
                return os.path.getsize(path) == recorded.size
        algorithm, _, expected = recorded.digest.partition("=")
        if algorithm not in ("sha256", "sha384", "sha512") or not os.path.isfile(path):
            return os.path.exists(path)
        digest = file_digest(path, algorithm)
    except OSError:
        return False
    return expected.rstrip("=") in (record_digest(digest), digest.hex())


def incomplete(context: AuditContext, skip: Sequence[str], hashes: bool) -> Iterator[Finding]:
    """One finding for each distribution with files that are gone, cut short or garbled."""
    for distribution in context.inventory.visible:
        if distribution.name in skip:
            continue
        inside = f"{distribution.site}{os.sep}"
        listed = [path for path in distribution.files if path.startswith(inside)]
        if distribution.installer == "conda":  # its RECORD predates conda's own packing
            listed = [path for path in listed if path in context.inventory.conda_files]
        gone = [path for path in listed if not context.inventory.exists(path)]
        vital = context.is_stack(distribution)
        code = [path for path in listed if is_library(path) or (vital and path.endswith(".py"))]
        if closed := [path for path in (*gone, *code) if _is_closed(path)]:
            yield _unreadable(context, distribution, closed)
            continue
        damaged = {
            path: reason
            for path in (listed if hashes else code)
            if path not in gone and (reason := _damage(context, distribution, path, hashes))
        }
        if gone or damaged:
            yield _incomplete(context, distribution, gone, damaged)


def _is_closed(path: str) -> bool:
    """It may well be there, but this user cannot read it."""
    try:
        os.close(os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)))
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _unreadable(context: AuditContext, owner: Distribution, paths: Sequence[str]) -> Finding:
    names = {os.path.basename(path) for path in paths}
    faults = context.claim(lambda f: f.path in paths or os.path.basename(f.name) in names)
    return Finding(
        "files-unreadable",
        "library-missing",
        _severity(context, owner, paths, faults),
        f"you have no permission to read `{context.short(paths[0])}` of {owner}",
        f"have the files' owner run `chmod -R a+rX {shlex.quote(str(owner.site))}`",
        evidence=some(paths[1:]),
        subject=owner.name,
    )


def _is_cut_short(path: str, recorded: Recorded) -> bool:
    """People edit installed sources, so a shorter one counts only if it is empty or broken."""
    try:
        return os.path.getsize(path) < (recorded.size or 0) and not (
            os.path.getsize(path) and ast.parse(Path(path).read_bytes())
        )
    except (SyntaxError, ValueError):
        return True
    except OSError:
        return False


def _damage(context: AuditContext, owner: Distribution, path: str, hashes: bool) -> str | None:
    recorded = owner.files[path]
    if path.endswith(".py") and _is_cut_short(path, recorded):
        return "is cut short" if os.path.getsize(path) else "is empty"
    file = context.files.get(path) if is_library(path) else None
    try:
        if file and not path.endswith((".dll", ".pyd")):
            file.elf  # noqa: B018 (raises for a damaged file)
        # cuBLAS and its like are not judged by their kernels, which take long to list.
        judged = not context.is_core(owner) or role_of(os.path.basename(path))
        if file and (judged or os.path.getsize(path) != recorded.size):
            file.kernels  # noqa: B018
    except ForeignBinaryError:
        pass
    except InvalidBinaryError as error:
        # Wheels also ship linker scripts and other platforms' files under such names.
        if not matches(path, recorded) or (
            not recorded.digest and not isinstance(error, OtherFormatError)
        ):
            return str(error)
    if hashes and owner.installer != "conda" and not matches(path, recorded):
        shared = any(
            path in other.files for other in context.inventory.visible if other is not owner
        )
        return None if shared else "is not the file that was installed"
    return None


def _incomplete(
    context: AuditContext, owner: Distribution, gone: Sequence[str], damaged: dict[str, str]
) -> Finding:
    names = {os.path.basename(path) for path in gone}
    faults = context.claim(
        lambda fault: (
            fault.path in damaged
            or (fault.kind == "missing" and os.path.basename(fault.name) in names)
        )
    )
    paths = sorted(
        [*damaged, *gone], key=lambda path: (not _is_culprit(path, faults), not is_library(path))
    )
    first = paths[0]
    more = f", and {len(paths) - 1} more of its files are gone or damaged" if paths[1:] else ""
    severity = _severity(context, owner, paths, faults)
    loaded = context.imported.process.get(os.path.basename(first)) if context.imported else None
    instead = [f"the loader takes {loaded.path} instead"] if loaded and first in gone else []
    finding = Finding(
        "files-damaged" if first in damaged else "files-gone",
        "library-missing",
        severity,
        f"`{context.short(first)}` of {owner} {damaged.get(first, 'is gone')}{more}",
        f"reinstall {owner}",
        changes_packages=True,
        evidence=(
            *some(faults),
            *instead,
            *some(f"{p} {damaged.get(p, 'is gone')}" for p in paths[1:]),
        ),
        quiet=severity == "note",
    )
    repairable = severity == "error" or (severity == "warning" and context.is_stack(owner))
    return finding.about(owner.name, remedies=(Restore(owner.name),) if repairable else ())


def _is_culprit(path: str, faults: Sequence[Fault]) -> bool:
    return any(os.path.basename(fault.name) == os.path.basename(path) for fault in faults)


def _severity(
    context: AuditContext, owner: Distribution, paths: Sequence[str], faults: Sequence[Fault]
) -> Severity:
    """Images are often slimmed of headers, tests and data, and work all the same."""
    code = [
        path
        for path in paths
        if (is_library(path) or path.endswith(".py"))
        and not _SPARE_FOLDERS.search(path[len(str(owner.site)) :])
        # NVIDIA's wheels share these empty files, and removing one wheel takes them along.
        and not (owner.name.startswith("nvidia-") and path.endswith("__init__.py"))
    ]
    if faults:
        return "error"
    if not code:
        return "note"
    if owner.name == "torch":
        unused = [p for p in code if is_library(p) and not re.search(r"/_C\.[^/]*$", p)]
        return "warning" if unused == code and context.imported else "error"
    return "error" if context.is_stack(owner) and not context.is_core(owner) else "warning"
