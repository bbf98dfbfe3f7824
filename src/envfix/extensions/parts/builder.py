"""Turn a locked source package into a proven wheel, compiling it at most once."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from envfix.errors import InputError, OutsideError, RefusalError
from envfix.extensions.parts.cache import IN_USE, cache_lock, copy_whole, digest_of
from envfix.extensions.parts.fetch import fetch_wheels
from envfix.extensions.parts.jobs import parallel_jobs
from envfix.extensions.parts.proof import prove
from envfix.extensions.parts.running import (
    BuildContext,
    CompileError,
    disk_failure,
    first_error,
    outside_failure,
    run_logged,
)
from envfix.extensions.parts.sources import source_identity, source_requirement
from envfix.extensions.parts.toolchain import (
    Compilers,
    choose_compilers,
    machine_compilers,
    write_launcher,
)
from envfix.extensions.parts.wheels import as_editable, is_installed_build, read_record, with_record
from envfix.model.recipe import BuildRecipe

SAVED_WHEELS = "wheels"
"""The folder beside a plan whose wheels spare another machine the build."""
_FLAG_VARIABLES = "CC CXX CFLAGS CPPFLAGS CXXFLAGS LDFLAGS NVCC_APPEND_FLAGS NVCC_PREPEND_FLAGS"
_QUIET_SECONDS = 60


@dataclass
class Builder:
    context: BuildContext
    folder: Path
    """The plan's. A package's `path` is relative to it."""
    with_logins: Callable[[str], str] = str
    """Adds credentials to the URL in a requirement."""

    def install(
        self, packages: Sequence[Mapping[str, Any]], save: bool = False, root: Path | None = None
    ) -> list[str]:
        """Install the rows of `plan.json` that have a recipe. Returns those that were not in place.

        With `save`, their wheels also go beside the plan. `root` is pip's `--root`.
        """
        installed = []
        where = [f"--root={root}", "--ignore-installed"] if root else ["--force-reinstall"]
        for package in (self._located(package) for package in packages if package.get("build")):
            name, editable = package["name"], bool(package.get("editable"))
            in_place = is_installed_build(self.context.site, self._key(package), editable)
            if in_place and not save:
                continue
            wheel = self.wheel(package)
            with self._scratch(f"install-{name}") as scratch:
                if save and wheel.parent != self.folder / SAVED_WHEELS:
                    copy_whole(wheel, self.folder / SAVED_WHEELS / wheel.name)
                if not in_place:
                    if editable:
                        wheel = as_editable(wheel, Path(package["path"]), scratch)
                    log = self.context.cache / "logs" / f"{name}-install.log"
                    self.context.install(["--no-deps", *where, wheel], log)
                    installed.append(name)
        return installed

    def _key(self, package: Mapping[str, Any]) -> str:
        """What goes into a wheel and is the same on every machine."""
        return digest_of(source_identity(package), package["build"], self.context.facts["abi"])

    def wheel(self, package: Mapping[str, Any]) -> Path:
        """From the cache, from beside the plan, or from the compiler."""
        context, recipe, name = (
            self.context,
            BuildRecipe.from_json(package["build"]),
            package["name"],
        )
        if sys.platform != "linux":
            raise RefusalError(
                f"{name} has to be compiled, which envfix does only on Linux",
                "use WSL2, or require a wheel of it by its URL",
            )
        package = self._located(package)
        key = self._key(package)
        _require_torch(context, name, recipe.toolchain.torch)
        names = {*_FLAG_VARIABLES.split(), *recipe.reads}
        settings = {name: value for name, value in context.environ.items() if name in names}
        machine = digest_of(
            context.portable,
            machine_compilers(context, recipe.toolchain),
            context.facts["glibc"],
            settings,
        )
        kept = context.cache / "wheels" / f"{name}-{key}-{machine}"
        with self._scratch(kept.name) as scratch:
            for wheel in filter(read_record, kept.glob("*.whl")):
                context.say(f"Using the wheel of {name} that was built before")
                return wheel
            log = context.cache / "logs" / f"{kept.name}.log"
            log.unlink(missing_ok=True)
            saved = self._saved(name, key, recipe, scratch, log)
            if saved:
                return saved
            wheel = self._build(package, recipe, key, scratch, log)
            kept.mkdir(parents=True, exist_ok=True)
            return wheel.replace(kept / wheel.name)

    def _located(self, package: Mapping[str, Any]) -> dict[str, Any]:
        if not package.get("path"):
            return dict(package)
        path = Path(os.path.normpath(self.folder.resolve() / package["path"]))
        if not path.is_dir():
            raise InputError(
                f"the source of {package['name']} is missing: `{path}` is not a folder"
            )
        return {**package, "path": str(path)}

    @contextlib.contextmanager
    def _scratch(self, name: str) -> Iterator[Path]:
        """An empty folder that no other process uses, while nobody clears the cache."""
        cache, say = self.context.cache, self.context.say
        folder = cache / "scratch" / name
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(cache_lock(cache / IN_USE, lambda: None, shared=True))
                waiting = "Waiting for another process that builds the same wheel"
                stack.enter_context(cache_lock(folder, lambda: say(waiting)))
                shutil.rmtree(folder, ignore_errors=True)
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
                folder.mkdir()
                yield folder
        except OSError as error:
            raise OutsideError(
                f"the build could not use `{error.filename or cache}`: {error.strerror}",
                "free some space, or point `ENVFIX_CACHE_DIR` at another folder",
            ) from error

    def _saved(
        self, name: str, key: str, recipe: BuildRecipe, scratch: Path, log: Path
    ) -> Path | None:
        """Another machine built it, perhaps on a newer system, so it is proved again."""
        for wheel in sorted((self.folder / SAVED_WHEELS).glob("*.whl")):
            if (read_record(wheel) or {}).get("key") == key:
                fault = prove(self.context, wheel, recipe, scratch, log).fault
                if not fault:
                    self.context.say(f"Using the wheel of {name} in {wheel.parent}")
                    return wheel
                self.context.say(f"warning: {wheel} is not used, because here it {fault}")
        return None

    def _build(
        self, package: Mapping[str, Any], recipe: BuildRecipe, key: str, scratch: Path, log: Path
    ) -> Path:
        context, name, toolchain = self.context, package["name"], recipe.toolchain
        gpus = f" for {', '.join(recipe.kernels)}" if recipe.kernels else ""
        context.say(
            f"Compiling {name} against torch {toolchain.torch}{gpus}. This can take from minutes "
            f"to hours, and is done only once. The log is {log}"
        )
        compilers = choose_compilers(context, toolchain, scratch, log)
        environ = self._environment(recipe, compilers, scratch, log)
        context.say(f"  Using {compilers.described}, and MAX_JOBS={environ['MAX_JOBS']}")
        command: list[str | Path] = [context.python, "-m", "pip", "wheel", "--verbose", "--no-deps"]
        command += ["--no-build-isolation", "--use-pep517", "--no-cache-dir", f"--no-binary={name}"]
        command += ["--wheel-dir", scratch / "built", "-r", "/dev/stdin"]
        line, start = self.with_logins(source_requirement(package)), log.stat().st_size
        progress = _Progress(name, context.say)
        if run_logged(command, environ, log, line, progress.watch):
            if not progress.has_source:
                raise outside_failure(f"could not get the source of {name}", log, start)
            raise disk_failure(log, start) or CompileError(
                name,
                log,
                start,
                f"{name} did not compile against torch {toolchain.torch}. The first error is:\n"
                f"  {first_error(log, start)}",
                f"the whole log is {log}",
            )
        (built,) = (scratch / "built").glob("*.whl")
        proof = prove(context, built, recipe, scratch, log)
        if proof.fault:
            rejected = built.replace(log.with_name(built.name))
            raise disk_failure(log, start) or CompileError(
                name,
                log,
                start,
                f"{name} was compiled, but its wheel {proof.fault}",
                "see which variables its `setup.py` reads, and resolve again with `--build-env "
                f"NAME=VALUE`\nthe wheel is {rejected}, and the whole log is {log}",
            )
        holds = f"holds {' '.join(proof.targets)}" if proof.targets else "holds no GPU code"
        imports = (
            f"could not be imported here ({proof.unchecked})" if proof.unchecked else "imports"
        )
        context.say(f"  Built {name} in {progress.elapsed()}: it {holds}, and {imports}")
        versions = {"nvcc": compilers.nvcc, "gcc": compilers.gcc, "glibc": context.facts["glibc"]}
        record = {"key": key, "package": package, "built_with": versions, "targets": proof.targets}
        with_record(built, scratch / built.name, record)
        return scratch / built.name

    def _environment(
        self, recipe: BuildRecipe, compilers: Compilers, scratch: Path, log: Path
    ) -> dict[str, str]:
        context = self.context
        tools = fetch_wheels(context, "tools", recipe.requires, log, "--no-deps")
        jobs = context.environ.get("MAX_JOBS") or str(parallel_jobs(recipe.job_gb))
        environ = {**context.environ, **compilers.variables}
        environ.update({name: v.replace("{jobs}", jobs) for name, v in recipe.variables.items()})
        # setuptools would reuse objects that a build for another torch left in a source folder.
        config, output = scratch / "setup.cfg", str(scratch / "objects").replace("%", "%%")
        (scratch / "objects").mkdir()
        config.write_text(f"[build]\nbuild_base = {output}\n[egg_info]\negg_base = {output}\n")
        environ.update(
            MAX_JOBS=jobs,
            CMAKE_BUILD_PARALLEL_LEVEL=jobs,
            PATH=f"{tools / 'bin'}:{context.python.parent}:{environ['PATH']}",
            PYTHONPATH=":".join(map(str, filter(None, [tools, context.staged]))),
            PYTHONUNBUFFERED="1",
            TMPDIR=str(scratch),
            DIST_EXTRA_CONFIG=str(config),
            PIP_CONSTRAINT=os.devnull,
            PIP_DISABLE_PIP_VERSION_CHECK="1",
            PIP_NO_INPUT="1",
        )
        if compilers.nvcc:  # only the linker may see the stub of the driver's library
            stubs = f"{environ['CUDA_HOME']}/lib64/stubs"
            environ["LIBRARY_PATH"] = ":".join(filter(None, [environ.get("LIBRARY_PATH"), stubs]))
        if recipe.force_standard:  # of two such flags, the last counts
            flag = f"-std={recipe.toolchain.standard}"
            environ["CXX"] = write_launcher(scratch / "forced/g++", [environ["CXX"]], flag)
            environ["NVCC_APPEND_FLAGS"] = f"{environ.get('NVCC_APPEND_FLAGS', '')} {flag}".strip()
        return environ


def _require_torch(context: BuildContext, name: str, wanted: str) -> None:
    path = context.torch_site / "torch" / "version.py"
    found = re.search(r"__version__ = ['\"](.+)['\"]", path.read_text() if path.exists() else "")
    if not found or found[1] not in (wanted, wanted.partition("+")[0]):
        raise InputError(
            f"{name} is to be compiled against torch {wanted}, and {context.python} has "
            + (f"torch {found[1]}" if found else "no torch"),
            "install the plan's `requirements.txt` into that environment first",
        )


class _Progress:
    """Says how far a build is, once a minute."""

    def __init__(self, name: str, say: Callable[[str], None]) -> None:
        self.name, self.say = name, say
        self.started = self.spoke = time.monotonic()
        self.step = ""
        self.has_source = False

    def elapsed(self) -> str:
        minutes, seconds = divmod(round(time.monotonic() - self.started), 60)
        return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"

    def watch(self, text: str) -> None:
        self.has_source = self.has_source or "metadata (pyproject.toml)" in text
        for module, done, total in re.findall(
            r"building '(\S+)' ext|(?m:^) *\[(\d+)/(\d+)\]", text
        ):
            self.step = f", at {module}" if module else f", {done} of {total} files done"
        if time.monotonic() - self.spoke >= _QUIET_SECONDS:
            self.spoke = time.monotonic()
            self.say(f"  Compiling {self.name}: {self.elapsed()}{self.step}")
