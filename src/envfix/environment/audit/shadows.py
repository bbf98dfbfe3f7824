"""Copies from elsewhere that the loader takes before the environment's own."""

import os
import re
from collections.abc import Iterator

from envfix.binary.search import SearchPath
from envfix.environment.audit.context import AuditContext, some
from envfix.environment.audit.facts import is_nvidia_library, is_torch_library
from envfix.model.finding import Finding
from envfix.model.remedy import Remedy, Unshadow

_FROM_OUTSIDE = ("LD_LIBRARY_PATH", "LD_PRELOAD", "RPATH")


def shadows(context: AuditContext) -> Iterator[Finding]:
    if not context.imported:
        return
    process = context.imported.process
    taken = [(one.path, one.via, one.file.elf.soname) for one in process.loaded]
    taken += [
        (f.path, f.via, None) for f in context.faults if f.kind == "damaged" and f.path and f.via
    ]
    by_folder: dict[tuple[str, str], dict[str, str]] = {}
    for path, via, soname in taken:
        own = context.own_copy(soname or os.path.basename(path))
        if own and via in _FROM_OUTSIDE and _foreign(context, path, own):
            by_folder.setdefault((os.path.dirname(path), via), {})[path] = own
    for (folder, how), pairs in by_folder.items():
        yield _shadow(context, process.search, folder, how, pairs)


def _foreign(context: AuditContext, path: str, own: str) -> bool:
    """Only CUDA's and torch's libraries count: a second libgomp or libz is ordinary."""
    name = os.path.basename(own)
    ours = is_nvidia_library(name) or is_torch_library(name)
    owned = any(owner in context.inventory.visible for owner in context.inventory.owners(path))
    return ours and not owned and context.files.get(path) is not context.files.get(own)


def _shadow(
    context: AuditContext, search: SearchPath, folder: str, via: str, pairs: dict[str, str]
) -> Finding:
    faults = context.claim(lambda f: f.path in pairs or (f.wanted_by and f.wanted_by.path in pairs))
    first = next((path for path in pairs if any(f.path == path for f in faults)), next(iter(pairs)))
    older = [
        f"torch refuses cuDNN {theirs}, as it was built with {ours}"
        for path, own in pairs.items()
        if "libcudnn" in path
        and (theirs := context.version_of(path))
        and (ours := context.version_of(own))
        if minor_of(theirs) < minor_of(ours)
    ]
    remedies: list[Remedy] = []
    fix = f"remove that copy from `{folder}`, or the package that put it there"
    if via != "RPATH":
        entries = search.library_path if via == "LD_LIBRARY_PATH" else search.preloads
        guilty = [e for e in entries if _resolved(e, via) in (folder, *pairs)]
        remedies = [Unshadow(via, entry) for entry in dict.fromkeys(guilty)]
        fix = f"take `{guilty[0] if guilty else folder}` out of `{via}`"
    more = f" and {len(pairs) - 1} more" if len(pairs) > 1 else ""
    through = "the interpreter's RPATH" if via == "RPATH" else f"`{via}`"
    finding = Finding(
        "shadowed",
        "library-conflict",
        "error" if faults or older else "warning",
        f"`{first}`{more}, found through {through}, would be loaded in place of the "
        "environment's own",
        fix,
        evidence=(*some(faults), *older[:1], *some(f"{p} shadows {o}" for p, o in pairs.items())),
    )
    meant = via == "LD_PRELOAD" and finding.severity != "error"  # nobody preloads by accident
    return finding.about(folder, remedies=() if meant else remedies)


def _resolved(entry: str, via: str) -> str:
    if via == "LD_LIBRARY_PATH":
        return os.path.realpath(entry)
    return os.path.join(os.path.realpath(os.path.dirname(entry)), os.path.basename(entry))


def minor_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
