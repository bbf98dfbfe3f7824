"""`envfix build`: build the image of a plan, then run the smoke test in it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from envfix.commands.verify import VerifyResult, assess
from envfix.environment.fit import usable
from envfix.errors import InputError
from envfix.host.detect import detect_host
from envfix.host.probes.machine import UnsupportedMachineError
from envfix.model.host import Host
from envfix.recipes.build import (
    Built,
    build_image,
    gpus_for_test,
    pod_warning,
    read_job,
    smoke_test_image,
)
from envfix.recipes.engine import Engine
from envfix.recipes.options import check_image_name


@dataclass(frozen=True)
class BuildOptions:
    folder: Path
    tag: str | None = None
    base_image: str | None = None
    pull: bool = False
    network: str | None = None
    build_args: Sequence[str] = ()
    """Each is `NAME=VALUE`."""
    cpu: bool = False
    require_gpu: bool = False
    no_verify: bool = False

    def __post_init__(self) -> None:
        if self.no_verify and self.require_gpu:
            raise InputError("`--require-gpu` needs the smoke test, which `--no-verify` skips")
        check_image_name("--tag", self.tag)
        check_image_name("--base-image", self.base_image, digest=True)


@dataclass(frozen=True)
class BuildResult:
    built: Built
    verification: VerifyResult | None = None

    @property
    def exit_code(self) -> int:
        return self.verification.exit_code if self.verification else 0

    def to_json(self) -> dict[str, Any]:
        return (self.verification.to_json() if self.verification else {}) | asdict(self.built)


def build(
    options: BuildOptions, progress: Callable[[str], None] = lambda line: None
) -> BuildResult:
    folder = options.folder
    folder = folder.parent if folder.name in ("plan.json", "Dockerfile") else folder
    arguments = dict(map(_argument, options.build_args))
    job = read_job(folder, options.tag, options.base_image, arguments)
    engine = Engine(progress)
    built = build_image(engine, job, options.network, options.pull)
    if warning := pod_warning(engine, job):
        progress(f"warning: {warning}")
    if options.no_verify:
        return BuildResult(built)
    gpus: list[str] = []
    why_none = "you passed `--cpu`" if options.cpu else "the plan is for the CPU"
    if not (options.cpu or job.plan.cpu_only):
        try:
            machine = usable(detect_host())
        except UnsupportedMachineError:  # a Mac
            machine = Host()
        gpus, why_none = gpus_for_test(engine, job.plan, machine)
    progress(f"Smoke-testing {built.image}")
    report = smoke_test_image(engine, built.image, gpus)
    if report.verdict != "cpu-only":
        return BuildResult(built, assess(report))
    why_none = why_none or "the image has no package that the smoke test can run on a GPU"
    untested = f"no GPU was tested: {why_none}"
    missed = untested if options.require_gpu else ""
    return BuildResult(built, assess(replace(report, hint=untested), missed))


def _argument(text: str) -> tuple[str, str]:
    if match := re.fullmatch(r"([A-Za-z_]\w*)=([^\x00-\x1f]*)", text):
        return match[1], match[2]
    raise InputError(f"`--build-arg` needs NAME=VALUE on one line, not {text.partition('=')[0]!r}")
