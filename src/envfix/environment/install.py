"""Build the venv that a plan describes."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from envfix.environment.journal import is_unfinished
from envfix.environment.locate import Python, choose_python, lasting_pythons, own_python
from envfix.environment.settings_steps import apply_settings
from envfix.environment.venv_steps import (
    StepError,
    Venv,
    is_foreign,
    link_project,
    relocated_files,
)
from envfix.errors import EnvfixError, InputError, OutsideError, RefusalError
from envfix.extensions.context import build_context
from envfix.extensions.parts.builder import Builder
from envfix.extensions.parts.run_time import STARTUP_FILE, provide_toolchain
from envfix.index.requirement_lines import hashed_lines, source_lines
from envfix.index.settings import Indexes
from envfix.index.uv import NoSolutionError, run_uv
from envfix.model.plan import Plan
from envfix.smoke.parts.text import counted
from envfix.system.invocation import envfix_command
from envfix.system.locks import exclusive


@dataclass(frozen=True)
class InstalledVenv:
    root: Path
    python: Path
    installed: tuple[str, ...]
    removed: tuple[str, ...]


def install_venv(
    plan: Plan,
    folder: Path,
    root: Path,
    indexes: Indexes,
    python: Python | None = None,
    progress: Callable[[str], None] = lambda line: None,
    save_wheels: bool = False,
) -> InstalledVenv:
    """Install the plan kept in `folder` into the venv `root`, making it if need be.

    With `save_wheels`, the wheels that were compiled are kept in `folder` too.
    """
    if python and python.version != plan.python:
        raise InputError(f"the plan is for Python {plan.python}, not {python.version}")
    venv = Venv(root, plan.python, [package.to_json() for package in plan.packages])
    installer = _Installer(plan, folder, venv, indexes, progress)
    try:
        create, names = venv.must_create(), venv.to_install()
        if names and not os.environ.get("ENVFIX_NO_SPACE_CHECK"):
            cache = installer.uv(["cache", "dir"], "find uv's cache").strip()
            venv.check_space(names, Path(cache).absolute())
    except StepError as error:
        failure = InputError if error.exit_code == InputError.exit_code else OutsideError
        raise failure(error.message, error.hint) from error
    if is_unfinished(root):
        raise RefusalError(
            f"a repair of `{root}` has not finished",
            f"run `{envfix_command('fix', '--env', root)}` first, which deals with it",
        )
    base = installer.base_python(python) if create else None
    venv.make_folder()
    with exclusive(root), contextlib.ExitStack() as afterwards:
        afterwards.callback(venv.hand_over, time.time() - 1)
        if base:
            installer.create(base)
        if mended := venv.must_mend():
            if relocated_files(root):
                progress(f"{root} was moved or copied: updating the paths in its scripts")
            venv.mend()
            names = venv.to_install()
        installer.add(names)
        if stale := venv.to_remove():
            removal: list[str | Path] = ["pip", "uninstall", "--python", venv.python, *stale]
            installer.uv(removal, "remove old packages")
            installer.add(venv.to_install())  # removing a package deletes the files that it shared
        if wheel := venv.pip_wheel():
            installer.add_pip(wheel)
        names = [*names, *installer.add_extensions(save_wheels)]
        link_project(venv.site, folder, plan.project.import_paths if plan.project else ())
        apply_settings(plan.settings.to_json(), root / "bin" / "activate", venv.site)
    if not (base or mended or names or stale or wheel):
        progress(f"{root} already matches the lock")
    return InstalledVenv(root, venv.python, tuple(names), tuple(stale))


@dataclass(frozen=True)
class _Installer:
    plan: Plan
    folder: Path
    venv: Venv
    indexes: Indexes
    progress: Callable[[str], None]

    def uv(self, arguments: Sequence[str | Path], doing: str, stdin: str = "") -> str:
        show = install_progress(self.progress)
        environ = dict(self.indexes.environ)
        if is_foreign(self.venv.root):  # a hard link cannot have an owner of its own
            environ["UV_LINK_MODE"] = "copy"
        try:
            return run_uv(arguments, environ, doing=doing, stdin=stdin, on_line=show)
        except NoSolutionError as error:
            raise OutsideError(
                f"the index lacks a locked package for this machine. uv says:\n{error.message}",
                "give the index that the plan was made with, as `--index-url`",
            ) from error

    def base_python(self, python: Python | None) -> Path:
        version, own = self.plan.python, own_python()
        interpreter = python.interpreter if python else None
        if not interpreter and (folder := lasting_pythons(self.venv.root)):
            interpreter = self._python_in(folder, version)
        interpreter = interpreter or (own.interpreter if own.version == version else None)
        self.progress(f"Creating a Python {version} venv in {self.venv.root}")
        return interpreter or self._get_python(version)

    def create(self, interpreter: Path) -> None:
        self.venv.claim()
        arguments = ["venv", "--no-project", "--allow-existing", "--python"]
        self.uv([*arguments, interpreter, self.venv.root], "create the venv")

    def _python_in(self, folder: Path, version: str) -> Path | None:
        environ = {**self.indexes.environ, "UV_PYTHON_INSTALL_DIR": str(folder)}
        pattern = f"*/bin/python{version}"
        try:
            if not any(folder.glob(pattern)):
                arguments = ["python", "install", "--no-bin", version]
                run_uv(arguments, environ, doing=f"download Python {version}")
        except EnvfixError:
            self.progress(
                f"warning: uv could not put Python {version} on the volume, so the venv uses the "
                "pod's own. If a restart takes that away, install again: it keeps the packages"
            )
        return max(folder.glob(pattern), default=None)

    def _get_python(self, version: str) -> Path:
        find = ["python", "find", "--no-project", "--system", version]
        try:
            return Path(self.uv(find, "find Python").strip())
        except OutsideError:
            if inactive := choose_python(f"python{version}").interpreter:  # as pyenv may have
                return inactive
        try:
            self.uv(["python", "install", "--no-bin", version], f"download Python {version}")
        except OutsideError as error:
            error.hint = (
                f"this machine has no Python {version} on PATH: install one and name it with "
                "`--python PATH`, or resolve again for a Python that it has"
            )
            raise
        return Path(self.uv(find, "find Python").strip())

    def add_pip(self, wheel: Path) -> None:
        self.progress("Installing pip")
        self.venv.remove_pip()
        offline: list[str | Path] = ["--no-config", "--no-index", "--find-links", wheel.parent]
        self.uv(["pip", "install", "-q", "--python", self.venv.python, *offline, "pip"], "add pip")

    def add_extensions(self, save_wheels: bool) -> list[str]:
        """Compile what has a build recipe. Returns the packages that were not in place."""
        rows = list(self.venv.packages.values())
        wanted = any(package.build or package.jit for package in self.plan.packages)
        if not (wanted or (self.venv.site / STARTUP_FILE).exists()):
            return []
        context = build_context(self.venv.python, self.indexes, self.progress)
        builder = Builder(context, self.folder, lambda line: with_logins([line], self.indexes))
        names = builder.install(rows, save_wheels)
        if warning := provide_toolchain(context, rows):
            self.progress(f"warning: {warning}")
        return names

    def add(self, names: list[str]) -> None:
        if names:
            self.progress(f"Installing {counted(len(names), 'package')}")
            replace = [f"--reinstall-package={name}" for name in self.venv.begin(names)]
            command: list[str | Path] = ["pip", "install", "--python", self.venv.python]
            command += ["--no-deps", *replace, "-r", "-"]
            if self.plan.build_constraints:
                limits = self.venv.state / "build-constraints.txt"
                limits.write_text("\n".join(self.plan.build_constraints), encoding="utf-8")
                command += ["--build-constraints", limits.as_uri()]
            packages = [package for package in self.plan.packages if package.name in names]
            if hashed := hashed_lines(packages):
                self.uv(
                    [*command, "--require-hashes"], "install", with_logins(hashed, self.indexes)
                )
            if sources := source_lines(packages, self.folder):
                # A cached build of a folder would not write the files that its setup.py generates.
                command += [f"--refresh-package={p.name}" for p in packages if p.path]
                self.uv(command, "install", with_logins(sources, self.indexes))
        if names or self.venv.owned:
            self.venv.end()


def install_progress(progress: Callable[[str], None]) -> Callable[[str], None]:
    """Passes on those of uv's lines that say how far it is."""

    def show(line: str) -> None:
        if re.match(r"\s*(Download|Prepared|Installed|Uninstalled|Building|Built)", line):
            progress(f"  {line.strip()}")

    return show


def with_logins(lines: Sequence[str], indexes: Indexes) -> str:
    """Give each URL the credentials that were named for its host. They touch no file."""
    text = "".join(f"{line}\n" for line in lines)
    for url in indexes.addresses:
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        if login:
            text = text.replace(f"{parts.scheme}://{host}/", f"{parts.scheme}://{parts.netloc}/")
    return text
