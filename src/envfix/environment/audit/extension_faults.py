"""Does an extension load with this torch, and run on these GPUs?"""

import os
import re
from collections.abc import Iterator, Sequence

from envfix.binary.library import LibraryFile
from envfix.binary.loader import Fault
from envfix.catalog.packages import facts_of
from envfix.environment.audit.context import TorchContext, some
from envfix.environment.audit.extensions import Extension, is_of_torch
from envfix.environment.audit.facts import cuda_majors, is_nvidia_library
from envfix.model.finding import Finding, Severity
from envfix.model.versions import MajorMinor, within

_CXX11 = "__cxx11"


def extension_findings(context: TorchContext, extension: Extension) -> Iterator[Finding]:
    own = [fault for faults in extension.faults.values() for fault in faults]
    faults = context.claim(lambda fault: fault in own and not context.stops_torch([fault]))
    # A distribution's damaged files have been held against its RECORD.
    for path, reason in () if extension.distribution else extension.unreadable.items():
        summary, fix = f"`{path}` {reason}", "build it again"
        yield Finding("files-damaged", "library-missing", "error", summary, fix, subject=path)
    if finding := _built_for_another(context, extension, faults):
        yield extension.blamed(finding)
        return
    if faults:
        yield extension.blamed(_cannot_load(context, extension, faults))
    libraries, mismatch = _in_use(context, extension)
    if mismatch:
        yield extension.blamed(mismatch)
    if context.version.cuda or not extension.against_torch:
        extension.measure(context, libraries, context.version.cuda)


def _built_for_another(
    context: TorchContext, extension: Extension, faults: Sequence[Fault]
) -> Finding | None:
    """For another torch, another C++ ABI or another CUDA major: each needs another build of it."""
    torch = f"torch {context.version.text}"
    of_torch = list(filter(is_of_torch, faults))
    majors = cuda_majors(extension.libraries[path].elf for path in extension.against_torch)
    cuda = context.version.cuda
    lenient = facts_of(extension.name).works_without_its_binaries
    severity: Severity = "warning" if lenient else "error"
    evidence, declared = some(of_torch), _declared_torch(context, extension)
    if of_torch and not cuda and any("cuda" in fault.name for fault in of_torch):
        rule, what = "built-for-cuda", f"a CUDA build of torch, and {torch} is a CPU build"
    elif cuda and majors and cuda.major not in majors:
        rule, what = "companion-cuda", f"CUDA {max(majors)}, but {torch} uses CUDA {cuda.major}"
        lost = [f for f in faults if f.kind == "missing" and is_nvidia_library(f.name)]
        evidence = some([*of_torch, *lost]) or (f"it links libcudart.so.{max(majors)}",)
        reachable = all(context.own_copy(fault.name) for fault in lost)
        if reachable and not of_torch and not facts_of(extension.name).checks_cuda_major_at_import:
            severity = "warning"
    elif of_torch and not declared and (abi := _other_abi(context, of_torch)):
        rule, what = "cxx11-abi", abi
    elif of_torch:
        rule = "built-for-other-torch"
        what = f"{declared or 'another torch'}, and does not load with {torch}"
    elif cuda and extension.distribution and extension.distribution.version.endswith("+cpu"):
        summary = f"{extension} is a CPU build, so its operators do not run on the GPU"
        fix = f"install the {context.version.variant} build of {extension.name}"
        return Finding("companion-cpu", "cpu-build", "warning", summary, fix, True)
    else:
        return None
    fix = f"install a build of {extension.name} for {torch}"
    if not extension.distribution:
        fix = "delete it and its build folder, and build it again in this environment"
    summary = f"{extension} was built for {what}"
    return Finding(rule, "abi-mismatch", severity, summary, fix, True, evidence)


def _declared_torch(context: TorchContext, extension: Extension) -> str | None:
    """The one release that its metadata names, if that is not the installed one."""
    needs = context.inventory.needs(extension.distribution) if extension.distribution else {}
    asked = str(needs["torch"].specifier) if "torch" in needs else ""
    other = asked.startswith("==") and not within(context.version.text, asked)
    return f"torch {asked[2:]}" if other else None


def _other_abi(context: TorchContext, faults: Sequence[Fault]) -> str | None:
    """The two ABIs spell `std::string` differently, in every symbol that takes one."""
    c10 = context.imported.process.get("libc10.so") if context.imported else None
    if not c10:
        return None
    # Builds for the old ABI can export parts of libstdc++ in the new one, so go by torch's own.
    own = (name for name in c10.file.symbols.exports if name.startswith(b"_ZN3c10"))
    torch_is_new = any(_CXX11.encode() in name for name in own)
    names = [symbol.text for fault in faults for symbol in fault.symbols]
    old = any(re.search(r"(?:[KR]|[Ei])Ss(?![a-z])|ESs", name) for name in names)
    new = any(_CXX11 in name or "B5cxx11" in name for name in names)
    if (torch_is_new and old and not new) or (new and not torch_is_new):
        return (
            f"the {'old' if torch_is_new else 'C++11'} ABI, and torch {context.version.text} has "
            f"`_GLIBCXX_USE_CXX11_ABI={int(torch_is_new)}`"
        )
    return None


def _cannot_load(context: TorchContext, extension: Extension, faults: Sequence[Fault]) -> Finding:
    """Packages ship libraries for optional features, and one for each FFmpeg: some may fail."""
    facts = facts_of(extension.name)
    failing = [path for path, own in extension.faults.items() if own]
    missing = [fault.name for fault in faults if fault.kind == "missing"]
    modules = [path for path in failing if re.search(r"/_C\b[^/]*$", path)]
    needs = facts.system_needs if _every_alternative_fails(extension) else ""
    within_env = missing and all(map(context.inventory.has_library, missing))
    severity: Severity = "error"
    if not (modules or needs or len(failing) == len(extension.faults)):
        severity = "note"
    elif within_env or facts.works_without_its_binaries:
        severity = "warning"  # the package may open that library itself
    first = context.short((modules or failing)[0])
    lacks = f"`{missing[0] if missing else faults[0].name}`"
    if needs and facts.system_packages:
        needs += f"; on Debian or Ubuntu, run `apt-get install {' '.join(facts.system_packages)}`"
    which = "an optional library" if severity == "note" else "the library"
    return Finding(
        "extension-does-not-load",
        "library-missing" if missing or faults[0].kind == "damaged" else "abi-mismatch",
        severity,
        f"{which} `{first}` of {extension} needs {lacks}, which the loader does not find",
        f"install {needs or f'what provides {lacks}'}"
        if missing
        else f"build or install {extension.name} again",
        evidence=some(faults),
        quiet=severity == "note",
    )


def _every_alternative_fails(extension: Extension) -> bool:
    """Of libraries whose names differ only in a number, such as an FFmpeg version."""
    families: dict[str, list[bool]] = {}
    for path, faults in extension.faults.items():
        families.setdefault(re.sub(r"\d+", "", path), []).append(bool(faults))
    return any(len(failed) > 1 and all(failed) for failed in families.values())


def _in_use(
    context: TorchContext, extension: Extension
) -> tuple[dict[str, LibraryFile], Finding | None]:
    """Of a package with one library for each CUDA version, only torch's counts."""
    facts, cuda = facts_of(extension.name), context.version.cuda
    pattern = facts.cuda_in_file_names
    if not pattern or not cuda:
        return ({} if pattern else extension.libraries), None
    if forced := re.fullmatch(r"(\d+)(\d)", context.environ.get(facts.cuda_variable, "")):
        cuda = MajorMinor(int(forced[1]), int(forced[2]))
    shipped = {
        MajorMinor(*divmod(int(match[1]), 10)): path
        for path in extension.libraries
        if (match := re.fullmatch(pattern + r"\.(so|dll)", os.path.basename(path)))
    }
    if cuda in shipped:
        return {shipped[cuda]: extension.libraries[shipped[cuda]]}, None
    if not shipped:
        return {}, None
    if any(other.major == cuda.major for other in shipped):
        return {}, None  # some releases fall back on a neighbour, and the catalog knows which
    return {}, Finding(
        "no-binary-for-cuda",
        "abi-mismatch",
        "error",
        f"{extension} has no library for CUDA {cuda}",
        f"install a release of {extension.name} that supports CUDA {cuda}",
        changes_packages=True,
        evidence=(f"it has libraries for CUDA {', '.join(map(str, sorted(shipped)))}",),
    )
