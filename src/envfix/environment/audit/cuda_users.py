"""Follow the loading of the libraries that need CUDA's, in packages that are not built on torch."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from envfix.binary.loader import Process
from envfix.binary.source import InvalidBinaryError
from envfix.catalog.drivers import toolkits
from envfix.catalog.frameworks import component_from_row, gpu_frameworks, library_wheels
from envfix.catalog.packages import facts_of
from envfix.environment.audit.context import AuditContext
from envfix.environment.audit.extensions import Extension
from envfix.environment.audit.facts import cuda_majors
from envfix.environment.audit.python_imports import top_modules
from envfix.environment.audit.torch_import import start_python
from envfix.environment.inventory import Distribution
from envfix.environment.venv_steps import read_preloads
from envfix.frameworks.measure import is_gpu_file, measure_row
from envfix.judge import judge_component
from envfix.judge.libraries import (
    clash_with_torch,
    missing_wheels,
    nearest_releases,
    preloads,
    wheels_needed,
)
from envfix.model.component import Component
from envfix.model.finding import Finding, errors_in
from envfix.model.remedy import Preload, Remedy, Remove, Require
from envfix.model.stack import Stack
from envfix.model.versions import MajorMinor, within

# Signs in a package's sources that it brings the libraries in itself.
_PRELOADS_ITSELF = re.compile(rb"^\s*(import|from) torch\b|pathfinder|nvidia[./'\"]", re.M)


class CudaUser:
    """One installed package, with what it needs of CUDA."""

    def __init__(
        self, context: AuditContext, stack: Stack, extension: Extension, owner: Distribution
    ) -> None:
        self._context, self._stack, self._owner = context, stack, owner
        self._framework = gpu_frameworks().get(owner.name)
        self._module = (
            self._framework.module if self._framework else next(iter(top_modules(owner)), "")
        )
        self._hook = read_preloads(owner.site).get(self._module, {})
        self._on_cpu = bool(self._hook.get("on_cpu"))
        """The lock accepted that it does not use the GPU."""
        self._paths = [
            path for path in extension.libraries if self._is_gpu_library(extension, path)
        ]
        self._files = [extension.libraries[path] for path in self._paths]
        self.component = self._measure(extension.component) if self._paths else None

    def _is_gpu_library(self, extension: Extension, path: str) -> bool:
        if self._framework:
            return is_gpu_file(self._framework, path)
        return any(map(_is_cuda_library, extension.libraries[path].elf.needed))

    def _measure(self, with_kernels: Component | None) -> Component:
        owner, arch = self._owner, self._stack.arch
        base = with_kernels or Component(
            owner.name, owner.version, origin="installed", package=owner.name
        )
        if self._framework:
            row = component_from_row(
                measure_row(self._framework, owner.version, arch, self._files, owner.requires)
            )
            return replace(base, cuda=row.cuda, needs=row.needs)
        linked = {
            name for file in self._files for name in file.elf.needed if _is_cuda_library(name)
        }
        majors = cuda_majors(file.elf for file in self._files) or {
            major
            for major in {v.major for v in toolkits()}
            if linked <= library_wheels(major).keys()
        }
        if len(majors) != 1:  # it has a library for each CUDA, or their names do not tell
            return base
        return replace(
            base, cuda=MajorMinor(majors.pop(), 0), needs=dict.fromkeys(sorted(linked), "")
        )

    def findings(self) -> Iterator[Finding]:
        """Of loading. The judge has the rest to say, and `with_cure` then completes that."""
        component = self.component
        if not component or not component.needs or self._runs_nowhere(component):
            return
        context, framework = self._context, self._framework
        interpreter = context.inventory.layout.interpreter
        alone = self._unreachable(
            start_python(interpreter, self._stack.arch, context.files, context.environ)
        )
        if not alone:
            return
        after_torch = self._unreachable(context.imported.process) if context.imported else alone
        absent = [name for name in alone if not context.inventory.has_library(name)]
        if self._finds_them_itself():
            alone = after_torch = absent
        imports_torch = framework and _within(self._owner, framework.imports_torch)
        if not alone or (imports_torch and not after_torch):
            return
        lacking = after_torch or alone
        rule, why = "cuda-library-unreachable", "the loader does not look in the wheel that has it"
        fix = f"add the folder of `{lacking[0]}` to `LD_LIBRARY_PATH`"
        if lacking[0] in absent:
            rule, why = "cuda-library-missing", "no installed package has it"
            fix = f"install what provides `{lacking[0]}`"
        effect = (
            "cannot use the GPU"
            if after_torch
            else "can use the GPU only if torch is imported first"
        )
        yield self.with_cure(
            Finding(
                rule,
                "library-missing",
                "error" if after_torch else "warning",
                f"{self._owner} {effect}: it needs `{lacking[0]}`, and {why}",
                fix,
                evidence=(f"the loader does not find {', '.join(lacking)}",),
            )
        )

    def with_cure(self, finding: Finding) -> Finding:
        """With the smallest change that leaves torch alone, and the severity that it deserves."""
        remedies = [] if self._on_cpu else self._cure()
        packages = [f"`{r.name}{r.specifier}`" for r in remedies if isinstance(r, Require)]
        fix = finding.fix
        if packages:
            fix = f"run `envfix fix`, which installs {', '.join(packages)}"
        elif remedies:
            fix = "run `envfix fix`"
        elif self.component and (clash := clash_with_torch(self.component, self._stack.torch)):
            fix = f"{clash.summary}, so {clash.fix}"
        if self._is_spare():
            finding = replace(finding, severity="warning")
        finding = replace(finding, fix=fix, changes_packages=bool(packages or not remedies))
        others = finding.others if finding.subject == self._owner.name else ()
        return finding.about(self._owner.name, *others, remedies=remedies)

    def _cure(self) -> list[Remedy]:
        component, owner = self.component, self._owner
        if not component:
            return []
        if self._fits(component):
            return self._libraries_for(component)
        asked = self._context.inventory.requirers(owner.name).values()
        for release, specifier in nearest_releases(component, self._stack.arch, self._fits):
            if all(within(str(release.version), limit) for limit in asked):
                return [Require(owner.name, specifier), *self._libraries_for(release)]
        variants, cuda = self._framework.variants if self._framework else "", self._stack.cuda
        if variants and cuda and not asked and (twin := variants.format(cuda.major)) != owner.name:
            unknown = replace(component, name=twin, version="99999")
            for release, specifier in nearest_releases(unknown, self._stack.arch, self._fits):
                removal = Remove(owner.name, owner.version)
                return [removal, Require(twin, specifier), *self._libraries_for(release)]
        return []

    def _libraries_for(self, component: Component) -> list[Remedy]:
        if not wheels_needed(component):
            return []
        hook = Preload(self._module, " ".join(preloads(component, self._stack.torch)))
        finds = self._framework and self._framework.finds_libraries == ""
        return [
            *missing_wheels(component, self._stack.pins),
            *([] if finds or not self._module else [hook]),
        ]

    def _fits(self, component: Component) -> bool:
        return not self._runs_nowhere(component) and not clash_with_torch(
            component, self._stack.torch
        )

    def _runs_nowhere(self, component: Component) -> bool:
        return any(errors_in(judge_component(component, host)) for host in self._context.hosts)

    def _is_spare(self) -> bool:
        """It is meant to run on the CPU, or another package only brings it along."""
        vital = self._framework and self._framework.needs_gpu == "always"
        required = self._context.inventory.requirers(self._owner.name)
        return self._on_cpu or bool(required and not vital)

    def _finds_them_itself(self) -> bool:
        if self._framework:
            return _within(self._owner, self._framework.finds_libraries)
        if "torch" in self._context.inventory.needs(self._owner):
            return True
        sources = (Path(path) for path in self._owner.files if path.endswith(".py"))
        with contextlib.suppress(OSError):
            return any(_PRELOADS_ITSELF.search(path.read_bytes()) for path in sources)
        return False

    def _unreachable(self, process: Process) -> list[str]:
        """The libraries that it would not find in this process, once the venv's hook has run."""
        patterns = (
            f"{glob.escape(str(self._owner.site))}/{p}" for p in self._hook.get("libraries", ())
        )
        preloaded = {os.path.basename(path) for pattern in patterns for path in glob.glob(pattern)}
        users = [process.peek(path) for path in self._paths]

        def found(name: str) -> bool:
            places = (place for user in users for place, _ in process.candidates(name, user))
            return name in preloaded or bool(process.get(name)) or any(map(os.path.isfile, places))

        needs = self.component.needs if self.component else {}
        # cuDNN's front library opens its parts by name, and looks only in its own folder.
        own_front = any(
            re.match(r"libcudnn-", name) for file in self._files for name in file.elf.needed
        )
        part = {"libcudnn.so.8": "libcudnn_ops_infer.so.8", "libcudnn.so.9": "libcudnn_ops.so.9"}
        return [
            name for need in needs if not found(name := part.get(need, need) if own_front else need)
        ]


def find_cuda_users(
    context: AuditContext, stack: Stack, extensions: Sequence[Extension]
) -> dict[str, CudaUser]:
    """Gives each one's Extension the Component with its CUDA version and its needs."""
    if context.inventory.layout.windows or all(host.cpu_only for host in context.hosts):
        return {}
    users = {}
    for extension in extensions:
        owner, facts = extension.distribution, facts_of(extension.name)
        if owner and not (
            extension.against_torch or facts.cuda_in_file_names or facts.works_without_its_binaries
        ):
            with contextlib.suppress(InvalidBinaryError):  # a damaged file has a finding of its own
                user = CudaUser(context, stack, extension, owner)
                if user.component:
                    users[owner.name], extension.component = user, user.component
    return users


def _is_cuda_library(soname: str) -> bool:
    return any(soname in library_wheels(version.major) for version in toolkits())


def _within(owner: Distribution, specifier: str | None) -> bool:
    return specifier is not None and within(owner.version, specifier)
