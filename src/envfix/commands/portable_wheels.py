"""Compile a plan's extensions here, for a machine that has no internet to do so itself."""

import platform
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from envfix.commands.build_log import explained_builds
from envfix.errors import RefusalError
from envfix.index.settings import Indexes
from envfix.model.plan import Plan


def portable_wheels(
    plan: Plan, folder: Path, indexes: Indexes, progress: Callable[[str], None], scratch: Path
) -> dict[str, Path]:
    """By package. They are built in a venv under `scratch` that holds the lock's wheels."""
    compiled = [package for package in plan.packages if package.build]
    if not compiled:
        return {}
    from envfix.environment.install import install_venv, with_logins  # slow to import
    from envfix.extensions.context import build_context
    from envfix.extensions.parts.builder import Builder

    if (sys.platform, platform.machine()) != ("linux", plan.stack.arch):
        raise RefusalError(
            f"{compiled[0].name} has to be compiled for the wheelhouse, which takes a Linux "
            f"{plan.stack.arch} machine",
            "resolve on one, or drop `--wheelhouse` so that the notebook compiles it",
        )
    rest = tuple(replace(p, jit=None) for p in plan.packages if p.hashes and not p.build)
    root = scratch.absolute() / "venv"
    venv = install_venv(replace(plan, packages=rest), folder, root, indexes, None, progress)
    context = replace(build_context(venv.python, indexes, progress), portable=True)
    builder = Builder(context, folder, lambda line: with_logins([line], indexes))
    with explained_builds():
        return {package.name: builder.wheel(package.to_json()) for package in compiled}
