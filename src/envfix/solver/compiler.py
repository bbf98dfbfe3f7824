"""Run `uv pip compile` for the target's Python and platform."""

import re
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomlkit

from envfix.catalog.packages import companions, source_packages
from envfix.errors import RefusalError
from envfix.index.overrides import with_sound_overrides
from envfix.index.settings import Indexes
from envfix.index.uv import BuildFailedError, run_uv
from envfix.model.host import ASSUMED_GLIBC, Host
from envfix.model.plan import Package
from envfix.model.torch_build import TorchBuild
from envfix.solver import pylock
from envfix.solver.sources import SourceMetadata
from envfix.system import secrets

if TYPE_CHECKING:
    from envfix.solver.cutoffs import Cutoffs

# The glibc versions for which uv has a platform name.
_UV_GLIBC_MINORS = (17, 28, *range(31, 41))
_PIN = re.compile(r"([\w.-]+)==(\S+)")


@dataclass(frozen=True)
class CompileInput:
    lines: Sequence[str]
    """Requirements for the default index. They go first, so uv tries their newest first."""
    family: Mapping[str, str]
    """Name -> requirement, for the packages that come from `index`."""
    index: str | None
    constraints: Sequence[str] = ()
    overrides: Sequence[str] = ()
    flat: bool = False
    no_deps: bool = False
    excludes: Sequence[str] = ()
    """Packages to leave out, whatever requires them."""
    prefer: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Versions to take where the requirements allow, in place of any that are kept."""


@dataclass
class Pinned:
    version: str
    via: list[str] = field(default_factory=list)
    index: str = ""


class Compiler:
    def __init__(
        self,
        hosts: Sequence[Host],
        python: str,
        indexes: Indexes,
        options: Mapping[str, Sequence[str]],
        preferred: Sequence[Package],
        folder: Path,
        cutoffs: "Cutoffs | None" = None,
    ) -> None:
        """`preferred` are the pins to keep where possible. `folder` is for scratch files."""
        self.indexes = indexes
        self.folder = folder
        self.cutoffs = cutoffs
        self._preferred = preferred
        self._sdists: dict[str, str | None] = {}
        self.off_index: Sequence[str] = ()
        """Packages that must never come from an index, where their names can be someone else's."""
        self._target = hosts, python
        self._overrides = with_sound_overrides()
        self.sources = SourceMetadata(indexes, preferred, folder)
        self.kept = {package.name: package.version for package in preferred}
        self.no_binary = ",".join(options.get("--no-binary", ())).split(",")
        self._flags = [
            "--python-platform",
            _platform(hosts),
            *_python_flags(python, cutoffs.interpreter if cutoffs else None),
        ]
        self._flags += ["--prerelease", "allow"] if "--pre" in options else []
        self._flags += ["--no-index"] if indexes.no_index else []
        for option in ("--no-binary", "--only-binary"):
            names = ",".join(options.get(option, ())).split(",")
            self._flags += [f"{option}={name}" for name in names if name]

    def for_tools(self) -> "Compiler":
        """One for build tools, which take no part in the lock and none of its options."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        return Compiler(*self._target, self.indexes, {}, (), folder, self.cutoffs)

    def sdist_of(self, pin: str) -> str | None:
        """The URL of the source of `name==version`, unless the index has a wheel of it."""
        if pin not in self._sdists:
            text = self.lock(CompileInput([pin], {}, None, no_deps=True))
            self._sdists[pin] = pylock.sdist_url(text, pin.partition("==")[0], self.folder)
        return self._sdists[pin]

    @property
    def _projects(self) -> dict[str, Sequence[str]]:
        """The versions that a project's own lock or pins prefer, where no kept lock has one."""
        preferred = self.cutoffs.preferred if self.cutoffs else {}
        return {n: v for n, v in preferred.items() if n not in self.kept and n != "torch"}

    def index_of(self, build: TorchBuild) -> str | None:
        return f"{self.indexes.torch}/{build.channel}" if build.source == "pytorch" else None

    def stand_ins(self, candidates: Iterable[TorchBuild]) -> str:
        """A folder of empty wheels with these builds' versions.

        Resolving against it shows, in one run, which of them the other requirements admit,
        whatever index each build is on.
        """
        folder = self.folder / f"builds-{len(list(self.folder.glob('builds-*')))}"
        folder.mkdir()
        for version in {build.wheel_version for build in candidates}:
            _write_stand_in(folder, "torch", version)
        return folder.as_uri()

    @cached_property
    def _source_stand_ins(self) -> Path:
        """Empty wheels in place of the sources whose build would need torch to be there."""
        folder = self.folder / "sources"
        folder.mkdir()
        for name, package in source_packages().items():
            for version in package.versions:
                _write_stand_in(folder, name, version, package.requires)
        return folder

    def solve(self, query: CompileInput) -> dict[str, Pinned]:
        """Versions only. Raises NoSolutionError."""
        # What a kept lock holds of a companion says nothing of what the requirements allow.
        free = {*source_packages(), *(c.name for c in companions().values() if c.table_decides)}
        preferred = (p for p in self._preferred if p.hashes and p.name not in free)
        kept = "".join(f"{p.name}=={p.version}\n" for p in preferred)
        kept += "".join(
            f"{n}=={v}\n"
            for n, versions in self._projects.items()
            if n not in free
            for v in versions
        )
        links = [self._source_stand_ins.as_uri()] if query.lines else []
        output = self._compile(query, "solution.txt", kept, ["--emit-index-annotation"], links)
        pins: dict[str, Pinned] = {}
        current = Pinned("")
        for line in output.splitlines():
            comment = line.strip().removeprefix("#").strip()
            if not line.startswith((" ", "#")):
                match = _PIN.match(line)
                current = Pinned(match[2] if match else "")
                if match:
                    pins[match[1]] = current
            elif comment.startswith("from "):
                current.index = comment.removeprefix("from ")
            elif re.fullmatch(r"(via )?[a-z0-9][a-z0-9-]*", comment) and comment != "via":
                current.via.append(comment.removeprefix("via "))
        return pins

    def lock(self, query: CompileInput) -> str:
        """A `pylock.toml` with hashes; its paths are relative to `folder`."""
        kept = {p.name: [_preference(p)] for p in self._preferred if p.hashes or p.url}
        for name, versions in {**self._projects, **query.prefer}.items():
            kept[name] = [{"name": name, "version": version} for version in versions]
        # For a package that is tied to an index, uv heeds only preferences from that index.
        origin = {"index": secrets.without_credentials(query.index)} if query.index else {}
        rows = [row | (origin if n in query.family else {}) for n in kept for row in kept[n]]
        text = tomlkit.dumps({"lock-version": "1.0", "created-by": "envfix", "packages": rows})
        return self._compile(query, "pylock.toml", text, ["--generate-hashes"])

    def _compile(
        self, query: CompileInput, name: str, kept: str, flags: list[str], links: Sequence[str] = ()
    ) -> str:
        by_url = {line.partition(" @ ")[0] for line in query.lines if " @ " in line}
        query = replace(
            query,
            lines=[self.sources.named(line) for line in query.lines],
            excludes=[*query.excludes, *(name for name in self.off_index if name not in by_url)],
        )
        while True:
            try:
                return self._run(query, name, kept, flags, links)
            except BuildFailedError as failure:
                if not self.sources.learn(
                    None if query.no_deps else failure.requirement, self.sdist_of
                ):
                    raise

    def _run(
        self,
        query: CompileInput,
        name: str,
        kept: str,
        flags: list[str],
        links: Sequence[str] = (),
    ) -> str:
        output = self.folder / name
        project = self.folder / "pyproject.toml"
        project.write_text(_project(query), encoding="utf-8")
        environ = self.sources.configured(self.indexes.environ) | self._overrides
        if query.index and (login := secrets.credentials(query.index)):
            environ["UV_INDEX_TORCH_BUILDS_USERNAME"] = login[0]
            environ["UV_INDEX_TORCH_BUILDS_PASSWORD"] = login[1]
        if links := [*self.indexes.find_links, *links]:
            urls = (link if "://" in link else Path(link).absolute().as_uri() for link in links)
            given = filter(None, [environ.get("UV_FIND_LINKS")])
            environ["UV_FIND_LINKS"] = ",".join([*given, *urls])
        dated = self.cutoffs.build_constraints if self.cutoffs else ()
        for option, lines in (
            ("constraints", query.constraints),
            ("overrides", query.overrides),
            ("excludes", query.excludes),
            ("build-constraints", dated and [*dated, *self.sources.build_constraints]),
        ):
            if lines:
                path = self.folder / f"{option}.txt"
                path.write_text(secrets.without_credentials("\n".join(lines)), encoding="utf-8")
                flags = [*flags, f"--{option}", path.as_uri()]
        flags = [*flags, "--no-deps"] if query.no_deps else flags

        def run(dates: Sequence[str] = ()) -> str:
            output.write_text(kept, encoding="utf-8")  # uv prefers the versions in its output file
            run_uv(
                [
                    "pip",
                    "compile",
                    "-",
                    project,
                    "--no-header",
                    "-o",
                    output,
                    *self._flags,
                    *flags,
                    *dates,
                ],
                environ,
                doing="lock the requirements",
                stdin="".join(f"{line}\n" for line in query.lines),
            )
            return output.read_text(encoding="utf-8")

        return self.cutoffs.run(run, "torch" in query.family) if self.cutoffs else run()


def _project(query: CompileInput) -> str:
    """Only a project file can tie single packages to an index that serves nothing else."""
    needs = list(query.family.values())
    project: dict[str, Any] = {
        "project": {"name": "your-environment", "version": "0", "dependencies": needs}
    }
    if query.index:
        index = {
            "name": "torch-builds",
            "url": secrets.without_credentials(query.index),
            "format": "flat" if query.flat else "simple",
            "explicit": True,
            "ignore-error-codes": [403],  # PyTorch's index answers 403 for what it lacks
        }
        sources = {name: {"index": "torch-builds"} for name in query.family}
        project["tool"] = {"uv": {"sources": sources, "index": [index]}}
    return tomlkit.dumps(project)


def _write_stand_in(folder: Path, name: str, version: str, requires: Sequence[str] = ()) -> None:
    stem = f"{name.replace('-', '_')}-{version}"
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Requires-Dist: {line}" for line in requires]
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines) + "\n")


def _preference(package: Package) -> dict[str, Any]:
    if package.hashes:
        return {"name": package.name, "version": package.version}
    url, _, commit = str(package.url).removeprefix("git+").partition("#")[0].rpartition("@")
    vcs = {"type": "git", "url": secrets.without_credentials(url), "commit-id": commit}
    revision = {"requested-revision": package.revision} if package.revision else {}
    return {"name": package.name, "vcs": vcs | revision}


def _platform(hosts: Sequence[Host]) -> str:
    arch = hosts[0].arch
    if hosts[0].os == "windows":
        return f"{arch}-pc-windows-msvc"
    oldest = min(host.glibc or ASSUMED_GLIBC for host in hosts)
    if not (minors := [minor for minor in _UV_GLIBC_MINORS if minor <= oldest.minor]):
        raise RefusalError(
            f"glibc {oldest} is too old: envfix can lock only for glibc "
            f"2.{_UV_GLIBC_MINORS[0]} or later",
            "use a container with a newer system, such as the one that `--format docker` writes",
        )
    return f"{arch}-manylinux_2_{minors[-1]}"


def _python_flags(python: str, interpreter: Path | None = None) -> list[str]:
    if python.endswith("t"):
        # Only a real free-threaded interpreter gives uv its wheel tags.
        return ["--python", python, "--no-python-downloads"]
    return ["--python", str(interpreter or sys.executable), "--python-version", python]
