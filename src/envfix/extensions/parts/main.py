"""The command line of `envfix-build.py`."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import signal
import sys
from pathlib import Path

from envfix.errors import EnvfixError, InputError
from envfix.extensions.parts.builder import Builder
from envfix.extensions.parts.cache import cache_folder
from envfix.extensions.parts.run_time import provide_toolchain
from envfix.extensions.parts.running import BuildContext, pip_settings
from envfix.extensions.parts.wheels import link_libraries


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description="Compile and install a plan's extensions.")
    parser.add_argument("--plan", type=Path, default=Path(__file__).with_name("plan.json"))
    parser.add_argument("--uv", default=shutil.which("uv"), help="uv's path; empty to use pip")
    parser.add_argument("--save-wheels", action="store_true", help="keep them beside the plan")
    parser.add_argument("--only", choices=("wheels", "toolchain"), help="do one half of the work")
    parser.add_argument("--root", type=Path, help="install below this folder, as pip's --root does")
    parser.add_argument("--link-into", type=Path, help="only link the libraries into this project")
    options = parser.parse_args(arguments)
    for signum in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, lambda number, _: sys.exit(128 + number))
    try:
        _run_plan(options)
    except EnvfixError as error:
        _say(f"error: {error.message}" + (f"\n\nhint: {error.hint}" if error.hint else ""))
        return error.exit_code
    except (OSError, ValueError, KeyError, TypeError) as error:
        _say(f"error: the plan's extensions could not be built: {error!r}")
        return 3
    except KeyboardInterrupt:
        return 130
    return 0


def _run_plan(options: argparse.Namespace) -> None:
    try:
        plan = json.loads(options.plan.read_bytes())
        packages, index = plan["packages"], plan.get("index_url")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"`{options.plan}` is not a readable plan: {error}") from error
    environ = pip_settings(os.environ, index)
    context = BuildContext(Path(sys.executable), cache_folder(environ), environ, options.uv, _say)
    if options.link_into:
        link_libraries(context.site, options.link_into)
        return
    if options.only != "toolchain":
        builder = Builder(context, options.plan.absolute().parent)
        builder.install(packages, options.save_wheels, options.root)
    warning = options.only != "wheels" and provide_toolchain(context, packages)
    if warning:
        _say(f"warning: {warning}")


def _say(line: str) -> None:
    sys.stderr.write(f"{line}\n")
