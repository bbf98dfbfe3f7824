from dataclasses import replace

import pytest
from hosts import host

from envfix.catalog.advisories import advisories
from envfix.catalog.builds import PLATFORMS, builds, with_pins
from envfix.catalog.gpus import all_gpus
from envfix.judge import judge, judge_machine
from envfix.judge.advisories import applying
from envfix.judge.kernels import runs
from envfix.model.component import parse_targets
from envfix.model.host import Gpu, Host, Libcuda
from envfix.model.stack import Stack
from envfix.model.versions import Driver, MajorMinor
from envfix.solver.constraints import Constraints
from envfix.solver.moves import plan_moves


def build(name):
    return Stack.of(next(row for row in builds("linux", "x86_64") if row.name == name))


def verdicts(findings):
    return {finding.rule: finding.severity for finding in findings}


@pytest.mark.parametrize(
    ("target", "serves", "does_not_serve"),
    [
        ("sm_60", "6.0 6.1", "5.2 6.2 7.0"),
        ("sm_86", "8.6 8.9", "8.0 8.7 9.0"),
        ("sm_87", "8.7", "8.9"),
        ("sm_90a", "9.0", "10.0"),
        ("sm_100", "10.0 10.3 10.7", "10.1 11.0 12.0"),
        ("sm_100a", "10.0", "10.3"),
        ("sm_100f", "10.0 10.3", "12.0"),
        ("sm_103f", "10.3", "10.0"),
        ("sm_101", "11.0", "10.3"),
        ("ptx_90", "9.0 10.0 12.1", "8.9"),
        ("ptx_90a", "9.0", "10.0"),
        ("ptx_100f", "10.3", "12.0"),
    ],
)
def test_which_gpus_a_target_serves(target, serves, does_not_serve):
    (code,) = parse_targets(target)
    tried = f"{serves} {does_not_serve}".split()
    assert [
        gpu for gpu in tried if runs(code, MajorMinor.parse(gpu), MajorMinor(13, 0))
    ] == serves.split()


def test_orin_shares_code_from_cuda_13_2():
    assert runs(*parse_targets("sm_80"), MajorMinor(8, 7), MajorMinor(13, 2))


def test_a_forward_compatibility_library_does_not_raise_the_driver():
    old = replace(host("A100", driver="450.191.01"), libcuda=Libcuda("forward-compat"))
    assert verdicts(judge(build("2.1.0+cu121"), old))["driver-floor"] == "error"


def test_a_driver_below_the_minor_is_a_note():
    assert verdicts(judge(build("2.16.0+cu132"), host("H100")))["driver-below-minor"] == "note"
    assert "driver-below-minor" not in verdicts(
        judge(build("2.16.0+cu132"), host("H100", driver="595"))
    )


def test_nccl_counts_only_with_several_gpus():
    stack = build("2.7.1+cu118")
    assert "no-kernel" not in verdicts(judge(stack, host("H100")))
    assert judge(stack, host("2x H100"))[0].summary.startswith("NCCL 2.21.5 has no kernels")


def test_a_moved_cudnn_is_judged_again():
    stack = build("2.10.0+cu128")
    newer = with_pins(stack, {**stack.pins, "nvidia-cudnn-cu12": "9.15.1.9"})
    assert judge(newer, host("V100"))[0].summary.startswith("cuDNN 9.15.1.9 has no kernels")


def test_cudnn_moves_only_beside_a_system_cudnn():
    def moves(machine):
        return [
            move.line
            for move in plan_moves(build("2.13.0+cu130").torch, [machine], Constraints())[0]
        ]

    assert moves(host("H100")) == []
    system = replace(host("H100"), system_cudnn="/usr/lib/libcudnn.so.9")
    assert moves(system) == ["nvidia-cudnn-cu13==9.24.0.43"]


@pytest.mark.parametrize(
    ("gpus", "facts", "expected"),
    [
        (["H100"], {}, {}),
        (["H100"], {"libcuda": Libcuda("stub", "/stubs/libcuda.so.1")}, {"libcuda-stub": "error"}),
        (["4090"], {"libcuda": Libcuda("forward-compat")}, {"compat-on-geforce": "warning"}),
        (
            ["H100"],
            {"libcuda": Libcuda("forward-compat", "/c", "570.1")},
            {"compat-too-old": "warning"},
        ),
        (
            ["H100"],
            {"libcuda": Libcuda("forward-compat", "/c", "595.1")},
            {"compat-in-use": "note"},
        ),
        (["2x H100"], {"shm_mib": 64}, {"small-shm": "warning"}),
        (["2x L40-48C"], {}, {"vgpu": "warning"}),
        (["H100"], {"gpus": (Gpu("NVIDIA GeForce ...", None),)}, {"gpu-unknown": "error"}),
    ],
)
def test_faults_of_the_machine_itself(gpus, facts, expected):
    assert verdicts(judge_machine(replace(host(*gpus), **facts))) == expected


def test_every_advisory_but_one_applies_to_some_shipped_build():
    """A condition with a slip in it would match nothing."""
    models = {model.capability: model for model in all_gpus() if "Laptop" not in model.name}
    gpus = (
        *(Gpu(m.name, m.capability) for m in models.values()),
        Gpu("RTX 4090", MajorMinor(8, 9)),
        Gpu("Rubin", MajorMinor(10, 7)),
    )
    hosts = [
        Host(gpus, Driver(driver), *platform, platforms=("container",), system_cudnn=cudnn)
        for platform in PLATFORMS
        for driver, cudnn in (("520", None), ("535", None), ("580", "libcudnn.so.9"))
    ]
    applied = {
        a.id for h in hosts for b in builds(h.os, h.arch) for a in applying(Stack.of(b), [h])
    }
    # No release pins NCCL 2.25.1, but an environment can hold it.
    assert set(advisories()) - applied == {"nccl-2.25.1-rtx5090"}
