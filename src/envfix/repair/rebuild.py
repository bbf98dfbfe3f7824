"""Build an installed extension again, for the torch that the environment will have."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from envfix.binary.library import LibraryFile
from envfix.binary.source import InvalidBinaryError
from envfix.catalog.packages import facts_of
from envfix.environment.install import with_logins
from envfix.environment.inventory import Distribution
from envfix.errors import EnvfixError
from envfix.extensions.context import build_context
from envfix.extensions.inspection import SourceTraits
from envfix.extensions.parts.builder import Builder
from envfix.extensions.parts.wheels import read_record
from envfix.index.settings import Indexes
from envfix.model.finding import Finding
from envfix.model.host import Gpu
from envfix.model.plan import Package
from envfix.model.remedy import Match
from envfix.model.torch_build import TorchBuild
from envfix.repair.needs import Solution
from envfix.repair.permissions import is_replaceable
from envfix.repair.wheels import Wheels
from envfix.solver import pylock
from envfix.solver.compiled import with_recipe
from envfix.solver.compiler import CompileInput, Compiler
from envfix.solver.prebuilt import WheelPages
from envfix.system.urls import local_file


class _Rebuildable(NamedTuple):
    installed: Distribution
    package: Package
    traits: SourceTraits


@dataclass
class Rebuilds:
    wheels: Wheels
    _sources: dict[str, _Rebuildable | None] = field(default_factory=dict)

    def cures(self, finding: Finding) -> bool:
        """Whether all that it takes is another build of packages that can be rebuilt."""
        remedies = finding.remedies
        return bool(remedies) and all(
            isinstance(r, Match) and self.source(r.name) for r in remedies
        )

    def source(self, name: str) -> _Rebuildable | None:
        """None if its source is not known, or cannot be had."""
        if name not in self._sources:
            self._sources[name] = None
            installed, inventory = self.wheels.inventory.active.get(name), self.wheels.inventory
            if installed and is_replaceable(inventory, installed) and not facts_of(name).companion:
                with contextlib.suppress(
                    EnvfixError, ValueError, KeyError, TypeError, AttributeError
                ):
                    self._sources[name] = self._find_source(installed)
        return self._sources[name]

    def added_to(self, solution: Solution, names: Iterable[str]) -> Solution:
        """With a makers' wheel, else a recipe, for each of these whose source can be had."""
        torch, packages = solution.stack.torch, {}
        for name in names:
            if torch and name not in solution.packages and (source := self.source(name)):
                wheel = self._wheel(source.package, torch)
                packages[name] = wheel or self._recipe(source, torch, solution.stack.pins)
        if not packages:
            return solution
        packages = {**solution.packages, **packages}
        stack = self.wheels.afterwards(solution.stack, packages, ())
        pins = {name: pin for name, pin in stack.pins.items() if name in solution.stack.pins}
        return replace(solution, stack=replace(stack, pins=pins), packages=packages)

    def _find_source(self, installed: Distribution) -> _Rebuildable | None:
        wheels, facts = self.wheels, facts_of(installed.name)
        line = _source_line(installed)
        if not (line and wheels.stack.torch and wheels.stack.os == "linux") or facts.cannot_build:
            return None
        options, python = {"--no-binary": [installed.name]}, wheels.inventory.layout.python
        compiler = Compiler(wheels.hosts, python, wheels.indexes, options, (), wheels.scratch)
        text = compiler.lock(CompileInput([line], {}, None, no_deps=True))
        (package,) = pylock.read_packages(text, wheels.scratch, (), {})
        if package.path:
            package = replace(package, path=os.path.normpath(wheels.scratch / package.path))
        location = Path(package.path).as_uri() if package.path else package.url
        location = location or pylock.sdist_url(text, package.name, wheels.scratch)
        traits = compiler.sources.reader.traits(location or "")
        if facts.compiles_cuda:
            traits = replace(traits, needs_torch=True, has_cuda=True)
        package = replace(package, version=package.version or Version(installed.version).public)
        return _Rebuildable(installed, package, traits) if traits.needs_torch else None

    def _wheel(self, package: Package, torch: TorchBuild) -> Package | None:
        """Only in place of a release from the index: a checkout can hold the user's changes."""
        name = package.name
        if package.sdist_only:
            request = self.wheels.request([f"{name}=={package.version}"])
            pages = WheelPages(self.wheels.indexes)
            for _, url in pages.wheels(request, name, torch, None, package.version):
                return self.wheels.lock({name: f"{name} @ {url}"}, None, None)[name]
        return None

    def _recipe(self, source: _Rebuildable, torch: TorchBuild, pins: Mapping[str, str]) -> Package:
        installed, package, traits = source
        hosts = self.wheels.hosts
        if not any(host.gpus for host in hosts):  # keep the targets that it has
            hosts = (replace(hosts[0], gpus=tuple(_gpus_served(installed)), driver=None),)
        recipe = (read_record(installed.info) or {}).get("package", {}).get("build", {})
        ours = {"FORCE_CUDA", "TORCH_CUDA_ARCH_LIST", *facts_of(installed.name).build_env}
        given = {key: v for key, v in recipe.get("variables", {}).items() if key not in ours}
        return with_recipe(self.wheels.compiler, package, traits, torch, pins, hosts, given)


def _source_line(installed: Distribution) -> str | None:
    """None for an editable one, whose library is in a folder that a repair must not change."""
    name, origin = installed.name, installed.direct_url
    if not origin and (installed.info / "direct_url.json").exists():
        return None  # it came from no index, and the record of where it did is damaged
    url = origin.get("url", "")
    if record := read_record(installed.info):
        package = Package.from_json(record["package"])
        url = Path(package.path).as_uri() if package.path else package.url or ""
    elif "vcs_info" in origin:
        url = f"git+{url}@{origin['vcs_info']['commit_id']}"
    url += f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
    if "placed" in (record or {}) or origin.get("dir_info", {}).get("editable"):
        return None
    if url and not url.endswith(".whl"):
        path = local_file(url)
        return f"{name} @ {url}" if not path or path.exists() else None
    # The index's package of that name can be someone else's.
    return None if facts_of(name).git else f"{name}=={Version(installed.version).public}"


def _gpus_served(installed: Distribution) -> Iterator[Gpu]:
    capabilities = set()
    for path in installed.libraries:
        with contextlib.suppress(InvalidBinaryError):
            capabilities |= {target.capability for target in LibraryFile(path).kernels.every_target}
    return (Gpu(capability.sm, capability) for capability in sorted(capabilities))


def build_wheels(
    packages: Sequence[Package],
    python: Path,
    staged: Path | None,
    indexes: Indexes,
    progress: Callable[[str], None],
) -> list[Path]:
    """`staged` holds the repair's other packages. A torch there is the one to build against."""
    context = build_context(python, indexes, progress)
    if staged and (staged / "torch").is_dir():
        # torch finds NVIDIA's libraries beside itself, so lend it those that do not change.
        for path in filter(Path.is_file, (context.site / "nvidia").rglob("*")):
            link = staged / path.relative_to(context.site)
            if not os.path.lexists(link):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path)
        context = replace(
            context, staged=staged, environ={**context.environ, "PYTHONPATH": str(staged)}
        )
    builder = Builder(context, Path(), lambda line: with_logins([line], indexes))
    return [builder.wheel(package.to_json()) for package in packages]
