"""What a plan says in addition to the judge's findings."""

import re
from collections.abc import Iterator

from envfix.catalog.drivers import toolkits
from envfix.catalog.packages import companions, facts_of
from envfix.catalog.prebuilt import PrebuiltWheel
from envfix.errors import RefusalError
from envfix.model.finding import Finding
from envfix.model.host import ASSUMED, ASSUMED_GLIBC
from envfix.model.stack import Stack
from envfix.model.torch_build import TorchBuild
from envfix.model.versions import release_of
from envfix.solver.choose import SOURCE_BUILD, Request
from envfix.solver.constraints import Constraints
from envfix.system.secrets import redact

_INFERRED = {
    "exists": "whether its wheel is published",
    "pythons": "its Python versions",
    "kernels": "its list of kernels",
    "cudnn": "its cuDNN version",
    "nccl": "its NCCL version",
}


def companion_notes(stack: Stack) -> Iterator[Finding]:
    for name, companion in companions().items():
        if name not in stack.pins:
            continue
        if companion.system_needs:
            summary = f"{name} needs {companion.system_needs}, which pip cannot install"
            debian = " ".join(companion.system_packages)
            fix = f"install them; on Debian or Ubuntu, run `apt-get install {debian}`"
            yield Finding("system-library", "library-missing", "note", summary, fix)
        version = release_of(stack.pins[name])
        if companion.table_decides and version > release_of(companion.versions[-1]):
            summary = (
                f"{name} {version} is newer than the catalog, so envfix relied on its metadata "
                "alone"
            )
            yield Finding(
                "catalog-behind",
                "unknown",
                "note",
                summary,
                "run `envfix catalog update` to measure it",
            )


def prebuilt_note(request: Request, wheel: PrebuiltWheel, url: str) -> Finding:
    component, local = wheel.component, f" `{wheel.local}`" if wheel.local else ""
    place = f"the index `{wheel.index}`" if wheel.index else "its makers' page"
    summary = f"{component.name} {wheel.release} is the prebuilt wheel{local} from {place}"
    if component.glibc and not all(host.glibc for host in request.kinds):
        summary += f", which needs glibc {component.glibc} or later"
    if component.basis == "inferred":
        summary += "; envfix has only its file name to show that it suits this torch"
    fix = "" if component.targets else "the install checks its kernels against the GPUs"
    return Finding("prebuilt", "none", "note", summary, fix, evidence=(redact(url),))


def can_compile(request: Request, build: TorchBuild) -> bool:
    """Whether a package that has nothing but GPU code can be compiled for this request."""
    has_gpus = any(host.gpus for host in request.kinds)
    return bool(request.builds and build.cuda and build.os == "linux" and has_gpus)


def source_build(request: Request, name: str, build: TorchBuild) -> Finding:
    """For a package whose makers' wheels the catalog lists, and that gets none of them."""
    if not build.cuda or not any(host.gpus for host in request.kinds):
        summary = f"{name} is left out, because it needs a GPU and a CUDA build of torch"
        return Finding(SOURCE_BUILD, "feature-unsupported", "warning", summary)
    if not (wheel := next(request.wheels(name, build), None)):
        why = f"its makers build no wheel for torch {build.name}, Python {request.python} and "
        why += "this machine"
    elif request.pypi_only:
        why = f"`--pypi-only` rules out the prebuilt wheel `{wheel.version}` on its release page"
    else:
        why = "no prebuilt wheel that fits could be locked"
    summary, fix = f"{name} needs a source build, because {why}", ""
    if not can_compile(request, build):
        summary = f"{name} is left out of the lock, because {why}"
        fix = "envfix compiles it only on Linux: use WSL2, or require a wheel of it by its URL"
    return Finding(SOURCE_BUILD, "toolchain", "warning", summary, fix, last_resort=not wheel)


def is_off_index(name: str, constraints: Constraints) -> bool:
    """The default index has no release of this package that the requirements allow."""
    facts = facts_of(name)
    there = facts.on_index and constraints.may_have(name, facts.on_index)
    return bool(facts.git) and not there and name not in constraints.elsewhere


def real_source(request: Request, name: str) -> tuple[str, Finding]:
    """The git URL of a package that `is_off_index`, and the note that says so."""
    facts = facts_of(name)
    repository, mark, fragment = facts.git.partition("#")
    pin = re.fullmatch(r"==([\w.]+)", request.constraints.specifiers.get(name, ""))
    tag = f"@{facts.git_tag.format(version=pin[1])}" if pin and facts.git_tag else ""
    url = f"git+{repository}{tag}{mark}{fragment}"
    why = f"the default index has no {name} that fits"
    why = f"`{name}` on the default index is an unrelated project" if facts.name_taken else why
    if request.pypi_only:
        raise RefusalError(
            f"{why}, and `--pypi-only` rules out its real source, {repository}",
            f"drop `--pypi-only`, or require it as `{name} @ {url}`",
        )
    summary = f"{why}, so it is taken from {repository}"
    fix = f"to choose a revision, require `{name} @ git+{repository}@REVISION{mark}{fragment}`"
    return url, Finding("real-source", "none", "note", summary, fix).about(name)


def host_assumptions(request: Request) -> Iterator[Finding]:
    for host in request.hosts:
        assumed = [getattr(host, f) for f in ("os", "arch") if host.sources.get(f) == ASSUMED]
        if host.os == "linux" and not host.glibc:
            assumed.append(f"glibc {ASSUMED_GLIBC} or later")
        if assumed:
            summary = f"assumed, as the host does not say: {', '.join(assumed)}"
            fix = "`--os`, `--arch` and `--glibc` set these"
            yield Finding("assumed", "unknown", "note", summary, fix)


def build_caveats(request: Request, build: TorchBuild) -> Iterator[Finding]:
    """What the choice rests on that nobody has measured or documented."""
    guesses = [_INFERRED[fact] for fact in build.inferred]
    if build.cuda and build.cuda not in toolkits():
        guesses.append(f"the driver that CUDA {build.cuda} needs")
    several = any(len(host.gpus) > 1 for host in request.hosts)
    guesses += [
        f"the kernels of its {name}"
        for name, library in build.libraries.items()
        if library.basis == "inferred" and library.targets
        if name == "cuDNN" or (name == "NCCL" and several)
    ]
    names = dict.fromkeys(gpu.name for host in request.hosts for gpu in host.gpus if gpu.inferred)
    guesses += [f"the capability of {name}" for name in names]
    if guesses:
        summary = (
            f"envfix inferred these facts about torch {build.name}, and did not measure them: "
        )
        summary += ", ".join(guesses)
        yield Finding(
            "inferred",
            "unknown",
            "note",
            summary,
            "`envfix verify` on the GPU tells whether it works",
        )
    if build.cuda and not any(host.gpus for host in request.hosts):
        summary = "this is a CUDA build: it runs on the CPU too, but is several GB larger"
        yield Finding("cuda-on-cpu", "none", "note", summary)
