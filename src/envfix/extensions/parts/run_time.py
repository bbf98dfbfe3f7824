"""Give an environment the `CUDA_HOME` that packages such as DeepSpeed compile with as they run."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from envfix.errors import EnvfixError
from envfix.extensions.parts.cache import digest_of
from envfix.extensions.parts.running import BuildContext
from envfix.extensions.parts.toolchain import choose_compilers
from envfix.model.recipe import Toolchain

# Python runs such a file as it starts, so the variables hold without activating anything.
STARTUP_FILE = "envfix-cuda.pth"
TOOLCHAIN_FOLDER = ".envfix/toolchain"


def provide_toolchain(context: BuildContext, packages: Sequence[Mapping[str, Any]]) -> str | None:
    """Returns a warning if that failed. Much of such a package works without a compiler."""
    users = [package for package in packages if package.get("jit")]
    startup, folder = context.site / STARTUP_FILE, Path(context.facts["prefix"], TOOLCHAIN_FOLDER)
    if not users and not startup.exists():
        return None
    stamp = f"# Written by envfix: {digest_of([user['jit'] for user in users[:1]], str(folder))}\n"
    works = context.output([folder / "home/bin/nvcc", "-V"]) and context.output(
        [folder / "bin/g++", "--version"]
    )
    if users and works and startup.exists() and startup.read_text().startswith(stamp):
        return None
    startup.unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    if not users:
        return None
    name = users[0]["name"]
    context.say(f"Setting up a CUDA compiler, because {name} compiles its kernels as it runs")
    log = context.cache / "logs" / f"{name}-toolchain.log"
    try:
        log.unlink(missing_ok=True)
        compilers = choose_compilers(context, Toolchain.from_json(users[0]["jit"]), folder, log)
    except (EnvfixError, OSError) as error:
        hint = f"\n{error.hint}" if isinstance(error, EnvfixError) else ""
        return f"{name} will not be able to compile its kernels: {error}{hint}"
    (folder / "home").symlink_to(compilers.variables["CUDA_HOME"])
    steps = [f"os.environ['CUDA_HOME'] = {compilers.variables['CUDA_HOME']!a}"]
    steps += [f"os.environ.setdefault({v!a}, {compilers.variables[v]!a})" for v in ("CC", "CXX")]
    startup.write_text(f"{stamp}import os; {'; '.join(steps)}\n")
    context.say(f"  The environment's Python now uses {compilers.described}")
    return None
