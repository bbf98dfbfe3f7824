"""Fetch compilers and build tools into the cache."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from envfix.errors import OutsideError
from envfix.extensions.parts.cache import digest_of, made_once
from envfix.extensions.parts.running import BuildContext, outside_failure, run_logged

_RATTLER = "py-rattler>=0.30,<0.31"
_RATTLER_PYTHONS = [f"python3.{minor}" for minor in range(10, 16)]
# py-rattler can crash as it exits, so the marker decides and the exit status does not.
_RATTLER_CHILD = """
import asyncio, os, sys
tools, channel, prefix, marker, *specs = sys.argv[1:]
sys.path.insert(0, tools)
import rattler

async def fetch():
    records = await rattler.solve([channel], specs, rattler.Gateway(prefix + "/.downloads/index"),
        virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, prefix + "/.downloads", show_progress=False)

asyncio.run(fetch())
open(marker, "w").close()
os._exit(0)
"""


def fetch_wheels(
    context: BuildContext, name: str, requirements: Sequence[str], log: Path, *flags: str
) -> Path:
    """A folder that holds these packages, outside the environment."""
    folder = (
        context.cache / "toolchains" / f"{name}-{digest_of(requirements, context.facts['abi'])}"
    )

    def make() -> None:
        context.say(f"  Fetching {' '.join(requirements)}")
        context.install([*flags, "--target", folder, *requirements], log)

    return made_once(folder, make, context.say)


def fetch_conda(context: BuildContext, name: str, specs: Sequence[str], log: Path) -> Path:
    """A prefix that holds these packages of conda-forge."""
    machine = context.facts["abi"].split("-")[2]
    prefix = context.cache / "toolchains" / f"{name}-{digest_of(specs, machine)}"

    def make() -> None:
        context.say(f"  Fetching {' '.join(specs)} from conda-forge")
        python, downloads = _rattler_python(context, log), prefix / ".downloads"
        context.install(["--target", downloads / "rattler", _RATTLER], log, python)
        channel = context.environ.get("ENVFIX_CONDA_CHANNEL") or "conda-forge"
        marker, start = downloads / "done", log.stat().st_size
        arguments = [downloads / "rattler", channel, prefix, marker, *specs]
        run_logged([python, "-I", "-c", _RATTLER_CHILD, *map(str, arguments)], context.environ, log)
        if not marker.exists():
            failure = outside_failure(f"could not fetch {specs[0]} from conda-forge", log, start)
            failure.hint += "\nto use a mirror of conda-forge, set `ENVFIX_CONDA_CHANNEL` to it"
            raise failure
        shutil.rmtree(downloads)

    return made_once(prefix, make, context.say)


def _rattler_python(context: BuildContext, log: Path) -> Path:
    """py-rattler needs Python 3.10, and the environment's own can be older."""
    if int(context.facts["version"].split(".")[1]) >= 10:
        return context.python
    for name in (sys.executable, *_RATTLER_PYTHONS):
        found = context.output([name, "-c", "import sys; sys.version_info < (3, 10) or print(1)"])
        if found:
            return Path(shutil.which(name) or name)
    if context.uv:
        run_logged([context.uv, "python", "install", "--no-bin", "3.12"], context.environ, log)
        found = context.output([context.uv, "python", "find", "--no-project", "--system", ">=3.10"])
        if found:
            return Path(found.strip())
    raise OutsideError(
        "fetching a compiler from conda-forge needs Python 3.10 or later, and none was found",
        "put one on PATH; the environment itself keeps its own Python",
    )
