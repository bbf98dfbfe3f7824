"""`envfix install`: build the venv of a plan, audit its files, and smoke-test it."""

import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from envfix.commands.build_log import explained_builds
from envfix.commands.verify import VerifyResult, smoke_test
from envfix.environment import fit
from envfix.environment.install import install_venv
from envfix.environment.locate import Python, choose_python, install_folder
from envfix.errors import InputError
from envfix.host.detect import detect_host
from envfix.host.select import HostFlags, select_hosts
from envfix.index.settings import Indexes, choose_indexes
from envfix.model.finding import Finding
from envfix.model.plan import Plan
from envfix.recipes.folder import read_locked_plan
from envfix.smoke.script import frameworks_of

_REPORT_KEYS = ("verdict", "checks", "hint", "workaround", "diagnosis")


@dataclass(frozen=True)
class InstallOptions:
    folder: Path = Path("gpu-env")
    """The folder that `resolve` wrote."""
    env: Path | None = None
    python: str | None = None
    flags: HostFlags = field(default_factory=HostFlags)
    index_url: str | None = None
    torch_index: str | None = None
    require_gpu: bool = False
    no_verify: bool = False
    save_wheels: bool = False

    def __post_init__(self) -> None:
        if self.no_verify and self.require_gpu:
            raise InputError("`--require-gpu` needs the smoke test that `--no-verify` skips")


@dataclass(frozen=True)
class InstallResult:
    env: Path
    python: Path
    installed: tuple[str, ...]
    removed: tuple[str, ...]
    findings: tuple[Finding, ...]
    verification: VerifyResult | None
    """None if the smoke test was skipped."""

    @property
    def activate(self) -> str:
        script = str(self.python.with_name("activate"))
        return script if os.name == "nt" else f"source {shlex.quote(script)}"

    @property
    def exit_code(self) -> int:
        return self.verification.exit_code if self.verification else 0

    def to_json(self) -> dict[str, Any]:
        report = self.verification.to_json() if self.verification else {}
        return {
            "env": str(self.env),
            "activate": self.activate,
            "installed": self.installed,
            "removed": self.removed,
            "findings": [finding.to_json() for finding in self.findings],
            **{key: report[key] for key in _REPORT_KEYS if key in report},
        }


def install(
    options: InstallOptions,
    progress: Callable[[str], None] = lambda line: None,
    warn: Callable[[Finding], None] = lambda finding: None,
) -> InstallResult:
    """`warn` gets each finding as soon as it is known, which for most is before the download."""
    folder = options.folder.parent if options.folder.name == "plan.json" else options.folder
    plan = read_locked_plan(folder)
    indexes = choose_indexes(options.index_url or plan.index_url, options.torch_index)
    python = choose_python(options.python) if options.python else None
    return install_plan(plan, indexes, python, replace(options, folder=folder), progress, warn)


def install_plan(
    plan: Plan,
    indexes: Indexes,
    python: Python | None,
    options: InstallOptions,
    progress: Callable[[str], None] = lambda line: None,
    warn: Callable[[Finding], None] = lambda finding: None,
    just_resolved: bool = False,
) -> InstallResult:
    """Install a plan that is in memory, and whose files are in `options.folder`.

    If it was `just_resolved`, its hosts are those that the flags describe, and are not read again.
    """
    flags = options.flags
    cpu = plan.cpu_only or flags.cpu
    if flags == HostFlags():
        machine = plan.hosts[0] if just_resolved else detect_host(probe_gpus=not cpu)
        hosts = [machine]
    else:
        machine = detect_host(probe_gpus=not cpu)
        hosts = list(plan.hosts) if just_resolved else select_hosts(flags)
    expected = fit.check_fit(plan, hosts, machine)
    for finding in expected:
        warn(finding)
    with explained_builds():
        root = install_folder(options.env)
        venv = install_venv(
            plan, options.folder, root, indexes, python, progress, options.save_wheels
        )
    found = fit.check_files(plan, venv.root, hosts, expected)
    for finding in found:
        warn(finding)
    verification = None
    if not options.no_verify:
        verification = smoke_test(
            venv.python,
            machine,
            cpu=cpu,
            requirements=True,
            require_gpu=options.require_gpu,
            frameworks=frameworks_of(plan.stack),
            progress=progress,
        )
    return InstallResult(
        venv.root, venv.python, venv.installed, venv.removed, (*expected, *found), verification
    )
