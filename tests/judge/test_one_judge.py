"""One rule for kernels, one language for conditions, and no decision that reads a message."""

import os
import zlib
from dataclasses import replace

import pytest
import small_torch as small
from hosts import choose, host
from native import fatbin
from user import User

from envfix.catalog import prebuilt
from envfix.catalog.builds import builds
from envfix.environment.audit import audit
from envfix.environment.audit.wheel import audit_wheel
from envfix.errors import RefusalError
from envfix.host.select import HostFlags
from envfix.judge import judge
from envfix.judge.conditions import holds
from envfix.logs import diagnose_text
from envfix.model.finding import Finding
from envfix.model.remedy import Require
from envfix.model.stack import Stack
from envfix.model.versions import overlap

TORCH = next(build for build in builds("linux", "x86_64") if build.key == ("2.5.1+cu124", "pypi"))


@pytest.mark.parametrize(
    ("targets", "driver", "expected"),
    [
        ("sm_80 sm_90", "535", []),
        ("sm_80", "580", [("no-kernel", "error")]),
        ("sm_80 ptx_80", "535", [("ptx-too-new", "error")]),
        ("sm_80 ptx_80", "580", [("ptx-only", "warning")]),
    ],
)
def test_a_wheel_a_row_and_an_installed_file_get_one_verdict(
    tmp_path, monkeypatch, targets, driver, expected
):
    machine, version = host("H100", driver=driver), "2.7.0+cu12torch2.5cxx11abifalse"
    wheel = small.Wheel("flash-attn", version)
    small.extension(wheel.folder / "flash_attn/_C.so", kernels=fatbin(targets, ptx=(8, 4)))
    env = small.Environment(User(tmp_path, UV_CACHE_DIR=tmp_path / "cache"))
    env.add(*small.torch(), wheel)
    installed = audit(env.root, [machine], {"PATH": os.environ["PATH"]}).findings
    row = {"version": "2.7.0", "torch": "2.5", "cuda": "12", "arch": "x86_64", "pythons": "3.11"}
    monkeypatch.setattr(
        prebuilt, "_rows", lambda _: [row | {"kernels": targets, "basis": "measured"}]
    )
    listed = judge(Stack.of(TORCH, {"flash-attn": version}), machine)
    for findings in (audit_wheel(wheel.path, [machine]), listed, installed):
        assert [(f.rule, f.severity) for f in findings if f.subject == "flash-attn"] == expected


def decisions():
    found = []
    for machine, *requirements in (
        (host("2x 5090"), "torch==2.7.1"),
        (host("2x H100"), "torch==2.7.1+cu118"),
        (host("V100", driver="570"), "vllm"),
        (host("T4"), "flash-attn"),
        (host("5090", driver="570"), "torch<2.7"),
        (host("L40S"), "torch==2.0.1", "xformers"),
    ):
        try:
            plan = choose(machine, *requirements)
            rejected = [(build.version, build.variant, build.rule) for build in plan.rejected]
            found.append((plan.stack, rejected, [finding.key for finding in plan.findings]))
        except RefusalError as refusal:
            lines = [line.partition(":")[0] for line in refusal.message.splitlines()]
            found.append((lines, [f["rule"] for f in refusal.details.get("findings", ())]))
    return found


@pytest.mark.slow
def test_rewording_every_finding_changes_no_decision(monkeypatch):
    before, make = decisions(), Finding.__init__

    def reworded(self, *arguments, **named):
        make(self, *arguments, **named)
        for text in ("summary", "fix"):
            vars(self)[text] = f"other words {zlib.crc32(vars(self)[text].encode())}"

    monkeypatch.setattr(Finding, "__init__", reworded)
    assert decisions() == before
    assert before[0][0].torch.name == "2.7.1+cu128"


def test_a_bare_driver_branch_means_its_newest_release():
    assert not holds({"driver": "<550.100"}, {}, host("H100", driver="550"))
    assert holds({"driver": "<550.100"}, {}, host("H100", driver="550.54.15"))


def test_a_condition_on_a_version_that_is_not_known_does_not_hold():
    assert holds({"numpy": ">=2", "os": "linux"}, {"numpy": "2.1"}, host("H100"))
    assert not holds({"numpy": ">=2"}, {}, host("H100"))


def test_a_fault_has_one_cure_whether_a_lock_or_a_log_shows_it():
    log = "PyTorch version: 2.7.1+cu128\nNCCL version 2.26.2+cuda12.2\n"
    log += "RuntimeError: CUDA error: an illegal memory access was encountered\n"
    diagnosis = diagnose_text(log, flags=HostFlags(gpus=("2x 5090",), driver="580"))
    build = next(build for build in builds("linux", "x86_64") if build.name == "2.7.1+cu128")
    machine = host("2x 5090")
    # With kernels for the card, so that only the advisory speaks.
    libraries = {name: replace(c, targets=()) for name, c in build.libraries.items()}
    judged = judge(Stack.of(replace(build, libraries=libraries)), machine)
    (advisory,) = (finding for finding in judged if finding.rule == "nccl-2.26.2-sm120")
    assert (
        diagnosis.cause.remedies == advisory.remedies == (Require("nvidia-nccl-cu12", "==2.31.2"),)
    )


def test_an_arbitrary_equality_is_compared_like_any_pin():
    assert (overlap("===1.7.1", ">=1"), overlap("===1.7.1", ">=2")) == (True, False)


def test_the_conditions_on_a_fleet_must_all_hold_on_one_of_its_hosts():
    old, hopper = host("A100", driver="535"), host("H100", driver="580")
    assert holds({"capability": "==9.0", "driver": ">=580"}, {}, old, hopper)
    assert not holds({"capability": "==9.0", "driver": "<550"}, {}, old, hopper)
