"""Lock every package around one build."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from envfix.catalog.builds import with_pins
from envfix.catalog.packages import companions, facts_of, torch_family, undeclared_needs
from envfix.catalog.prebuilt import PrebuiltWheel, wheel_sources
from envfix.errors import RefusalError
from envfix.index.uv import NoSolutionError
from envfix.judge.neighbours import releases_for
from envfix.model.finding import Finding
from envfix.model.plan import Package, Rejected
from envfix.model.stack import Stack
from envfix.model.torch_build import TorchBuild
from envfix.solver import pylock
from envfix.solver.choose import Request
from envfix.solver.compiler import CompileInput, Compiler
from envfix.solver.constraints import Constraints
from envfix.solver.moves import PinMove
from envfix.solver.notes import can_compile, is_off_index, prebuilt_note, real_source, source_build
from envfix.solver.prebuilt import WheelPages
from envfix.solver.releases import limits
from envfix.system.secrets import without_credentials


@dataclass(frozen=True)
class Lock:
    stack: Stack
    """With the pins, the cuDNN and the NCCL that were really locked."""
    packages: tuple[Package, ...]
    pylock: str
    findings: tuple[Finding, ...]
    """About the pins that advisories moved, and the packages that were added or left out."""
    rejected: tuple[Rejected, ...] = ()
    """The builds of torch that would have been preferred."""


@dataclass(frozen=True)
class Locker:
    request: Request
    compiler: Compiler
    out: Path
    logins: Mapping[str, str]
    pages: WheelPages | None = None
    versions: Mapping[str, str] = field(default_factory=dict)
    """What the requirements resolve to on the default index, as far as that is known."""
    settled: frozenset[str] = frozenset()
    """The packages for which no wheel was found."""

    def lock(self, build: TorchBuild, expected: Collection[str]) -> Lock:
        """`expected` names packages that are likely to be in it. Raises NoSolutionError."""
        for name in self.sought():
            return self._with_wheel_or_source(name, build, expected)
        return self._with_moves(build, expected)

    def sought(self) -> list[str]:
        """The required packages that the catalog knows to have wheels or a source elsewhere."""
        constraints, builds = self.request.constraints, self.request.builds
        own = {*constraints.elsewhere, *constraints.wheels, *constraints.left_out, *self.settled}
        return [
            name
            for name in dict.fromkeys([*constraints.names, *self.versions])
            if name not in own
            if name in constraints.source_packages
            or (builds and any(wheel_sources(name, builds.wheels_from)))
            or name in self.off_index()
        ]

    def off_index(self) -> list[str]:
        """The required packages that the default index lacks, unless another is named."""
        constraints, indexes = self.request.constraints, self.compiler.indexes
        if not self.request.builds or indexes.extras or indexes.find_links:
            return []
        return [name for name in constraints.names if is_off_index(name, constraints)]

    def prebuilt(self, name: str, build: TorchBuild) -> Iterator[tuple[PrebuiltWheel, str]]:
        """The wheels from elsewhere that may be locked with a build, with their URLs."""
        if not self.pages or {name, ":all:"} & set(self.compiler.no_binary):
            return
        version, facts = self.versions.get(name), facts_of(name)
        if facts.follows_default_cuda:
            wanted = bool(version and self.request.other_cuda_wheel(name, version, build))
        else:  # the index's own wheel comes first
            ask = version and not facts.source_releases and self.pages.is_open(self.request)
            wanted = not ask or bool(self.compiler.sdist_of(f"{name}=={version}"))
        kept = self.compiler.kept.get(name)
        if wanted:
            yield from self.pages.wheels(self.request, name, build, kept, version)

    def _with_wheel_or_source(
        self, name: str, build: TorchBuild, expected: Collection[str]
    ) -> Lock:
        constraints = self.request.constraints
        for wheel, url in self.prebuilt(name, build):
            with contextlib.suppress(NoSolutionError):  # another package needs another release
                lock = self._constrained(constraints.with_wheel(name, url)).lock(build, expected)
                return _with_wheel(lock, wheel, url, self.request)
        notes = []
        if name in self.off_index():
            url, note = real_source(self.request, name)
            constraints, notes = constraints.with_wheel(name, url), [note]
        elif name in constraints.source_packages:
            notes = [source_build(self.request, name, build)]
            if not can_compile(self.request, build):
                constraints = constraints.without(name)
        locker = replace(self._constrained(constraints), settled=self.settled | {name})
        lock = locker.lock(build, expected)
        return replace(lock, findings=(*lock.findings, *notes))

    def _constrained(self, constraints: Constraints) -> "Locker":
        return replace(self, request=replace(self.request, constraints=constraints))

    def _with_moves(self, build: TorchBuild, expected: Collection[str]) -> Lock:
        moves, _ = self.request.moves(build)
        try:
            return self._lock(build, expected, moves)
        except NoSolutionError:
            if not moves:
                raise
            # Another package needs the version that the advisory is about. The judge then warns.
            return self._lock(build, expected, [])

    def query(self, build: TorchBuild, names: Collection[str]) -> CompileInput:
        """The requirements, with this build and those of its family that are among `names`."""
        constraints = self.request.constraints
        members = [n for n in sorted(torch_family()) if n in constraints.family or n in names]
        family = {
            name: constraints.family.get(name, name) + constraints.specifiers.get(name, "")
            for name in members
            if name not in constraints.elsewhere
        }
        # `==2.5.1` would also take `2.5.1+cpu`.
        operator = "==" if build.labelled else "==="
        family["torch"] = f"{constraints.family['torch']}{operator}{build.wheel_version}"
        return CompileInput(
            constraints.others,
            family,
            self.compiler.index_of(build),
            [*constraints.constraint_lines, *limits(constraints, build, self.request.kinds)],
            excludes=[*constraints.left_out, *self.off_index()],
            prefer=dict(self._preferences(build)),
        )

    def _preferences(self, build: TorchBuild) -> Iterator[tuple[str, list[str]]]:
        """Limits admit a release that works in part, as a requirement may insist on one."""
        for name, companion in companions().items():
            kept, best = self.compiler.kept.get(name), self.request.release(name, build)
            if not companion.table_decides or not best:
                continue
            known = companion.release(kept) if kept else None
            if kept and (not known or known["version"] in releases_for(name, build)):
                continue
            # After the last known release, uv is free to take one that the catalog has yet to see.
            dated = self.request.as_of and self.request.as_of.target(name)
            yield (
                name,
                []
                if best == companion.versions[-1] and not dated
                else [f"{best}+{build.variant}", best],
            )

    def _lock(self, build: TorchBuild, expected: Collection[str], moves: Sequence[PinMove]) -> Lock:
        query = self.query(build, expected)
        query = replace(
            query,
            lines=[*query.lines, *(move.line for move in moves if move.adds)],
            constraints=[*query.constraints, *(m.line for m in moves if not m.overrides_torch)],
            overrides=[move.line for move in moves if move.overrides_torch],
        )
        text, packages = self._compile(query)
        names = {package.name for package in packages}
        if query.index and self.query(build, names).family.keys() - query.family.keys():
            return self._lock(build, {*expected, *names}, moves)  # only named packages are routed
        pins = {package.name: package.version for package in packages if package.version}
        for owner, need in undeclared_needs(pins):
            if need not in self.request.constraints.others:
                with contextlib.suppress(NoSolutionError):
                    lock = self._constrained(self.request.constraints.adding(need))._lock(
                        build, names, moves
                    )
                    return replace(lock, findings=(*lock.findings, _added(need, owner)))
        pins |= {name: pin for name, pin in self.request.constraints.wheels.items() if name in pins}
        findings = [move.finding(locked=True) for move in moves if move.package in names]
        return Lock(with_pins(Stack.of(build), pins), packages, text, tuple(findings))

    def lock_without_torch(self) -> Lock | None:
        """None if a requirement brings torch. Raises NoSolutionError."""
        constraints, host = self.request.constraints, self.request.hosts[0]
        limited = [*constraints.constraint_lines, *limits(constraints, None)]
        query = CompileInput(constraints.others, {}, None, limited, excludes=constraints.left_out)
        if constraints.names_torch or "torch" in self.compiler.solve(query):
            return None
        text, packages = self._compile(query)
        pins = {package.name: package.version for package in packages if package.version}
        return Lock(Stack(os=host.os, arch=host.arch, torch=None, pins=pins), packages, text, ())

    def _compile(self, query: CompileInput) -> tuple[str, tuple[Package, ...]]:
        text = pylock.portable(self.compiler.lock(query), self.compiler.folder, self.out)
        by_url = [*(query.family if query.index else ()), *self._from_extras(query)]
        packages = pylock.read_packages(text, self.out, by_url, self.logins)
        return text, tuple(map(self._vouched, packages))

    def _from_extras(self, query: CompileInput) -> list[str]:
        """The packages that came from a further index. `pylock.toml` does not say."""
        indexes = self.compiler.indexes
        sources = (*indexes.extras, *indexes.find_links)
        remote = {without_credentials(url).rstrip("/") for url in sources if url.startswith("http")}
        pins = self.compiler.solve(query) if remote else {}
        return [
            name
            for name, pin in pins.items()
            if without_credentials(pin.index).rstrip("/") in remote
        ]

    def _vouched(self, package: Package) -> Package:
        """Keep to the hashes that the requirements give for a package."""
        given = self.request.constraints.hashes.get(package.name)
        if not given or not package.hashes:
            return package
        if hashes := tuple(digest for digest in package.hashes if digest in given):
            return replace(package, hashes=hashes)
        raise RefusalError(
            f"no file of {package.name} {package.version} for this target has a hash that the "
            "requirements list",
            "check the index, or drop that requirement's `--hash` options",
        )


def index_hint(build: TorchBuild) -> str:
    """A further line for the hint of an index that failed while this build was being locked."""
    if build.source != "pytorch":
        return ""
    return (
        f"\ntorch {build.name} is on PyTorch's index: name a mirror of that with "
        "`--torch-index`, or keep to the default index with `--pypi-only`"
    )


def _with_wheel(lock: Lock, wheel: PrebuiltWheel, url: str, request: Request) -> Lock:
    stack = replace(lock.stack, pins={**lock.stack.pins, wheel.component.name: wheel.version})
    return replace(lock, stack=stack, findings=(*lock.findings, prebuilt_note(request, wheel, url)))


def _added(need: str, owner: str) -> Finding:
    summary = f"the lock holds `{need}`, because {owner} imports it without requiring it"
    return Finding("undeclared", "library-missing", "note", summary, quiet=True)
