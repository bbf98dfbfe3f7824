"""A verdict says no more than was proved. The GPUs and the libraries' messages are simulated."""

import pytest

from envfix.commands.verify import assess
from envfix.smoke.parts.report import render
from envfix.smoke.runner import Check, SmokeReport
from envfix.smoke.script import smoke_script

NO_NVRTC = (
    "Could not load library libnvrtc.so.12. Error: libnvrtc.so.12: cannot open shared object file:"
    " No such file or directory"
)
RTX_4090 = ("NVIDIA GeForce RTX 4090 (sm_89)",) * 2


def test_pod_whose_cudnn_cannot_load_nvrtc_is_not_verified(bench):
    fault = f"""
        if task.name.startswith("sdpa-default-mask"):
            for _ in range(300):
                ctypes.CDLL(None).puts({NO_NVRTC.encode()!r})
    """
    script = bench.scripted(fault, RTX_4090)
    data = bench.report(script=script, env={"ITS_TORCH": "2.5.0+cu124"}).data
    *_, head, printed, tally, hint = render(data)
    assert head == "note  cuda:0,cuda:1: sdpa-default-mask passed, but printed:"
    assert printed.strip() == NO_NVRTC
    assert tally.endswith("2 passing checks printed messages")
    assert "envfix verify" in hint

    result = assess(SmokeReport.from_json(data))
    assert (result.report.verdict, result.exit_code, result.report.hint) == ("failed", 1, "")
    assert {check.name for check in result.report.checks if check.status == "fail"} == {
        "sdpa-default-mask"
    }
    assert result.diagnosis.cause.category == "known-bug"
    assert "libnvrtc.so.12" in result.diagnosis.cause.summary


@pytest.mark.parametrize(
    ("name", "output", "status"),
    [
        ("conv", NO_NVRTC, "fail"),
        ("import-app", NO_NVRTC, "warn"),
        ("kernel-import", "UserWarning: Failed to initialize NumPy: _ARRAY_API not found", "fail"),
        (
            "kernel-launch",
            "NVIDIA GeForce RTX 5070 with CUDA capability sm_120 is not compatible with the"
            " current PyTorch installation.",
            "warn",
        ),
        ("allreduce", "NCCL INFO NET/Plugin : libnccl-net.so: cannot open shared object", "pass"),
        ("conv", "FutureWarning: this function will be renamed", "pass"),
    ],
)
def test_output_of_a_passing_check_goes_through_the_log_rules(name, output, status):
    checks = (Check(name, "cuda:0", "pass", "exact", output),)
    report = assess(SmokeReport("verified", checks, devices={"cuda:0": RTX_4090[0]})).report
    assert (report.checks[0].status, report.verdict == "failed") == (status, status == "fail")
    assert output in "\n".join(report.lines())


@pytest.mark.parametrize(
    ("unused", "verdict", "status"), [(["cudnn"], "verified", "warn"), ([], "failed", "fail")]
)
def test_backend_that_is_off_by_default_only_warns(bench, unused, verdict, status):
    fault = f"""
        task.facts["unused"] = {unused}
        if task.name == "sdpa-cudnn":
            print({NO_NVRTC!r})
        if task.name == "sdpa-cudnn-mask":
            os.abort()
    """
    data = bench.report(script=bench.scripted(fault, RTX_4090[:1])).data
    report = assess(SmokeReport.from_json(data)).report
    assert data["verdict"] == report.verdict == verdict
    assert {check.name: check.status for check in report.checks if check.status != "pass"} == {
        "sdpa-cudnn": status,
        "sdpa-cudnn-mask": status,
    }
    assert NO_NVRTC in "\n".join(report.lines())


@pytest.mark.parametrize("gpus", [1, 2])
def test_allreduce_on_one_gpu_says_what_it_proved(bench, gpus):
    fault = """
        if task.store:
            print("NCCL version 2.28.9+cuda13.0")
        if task.name == "sdpa-flash":
            print("[W1225 21:06:35.9043 sdp_utils.cpp:677] Warning: Expected query to be Half")
    """
    report = bench.report(script=bench.scripted(fault, RTX_4090[:gpus]))
    screen = "\n".join(render(report.data))
    assert ("only that NCCL starts" in report.having("pass")["allreduce"]) == (gpus == 1)
    assert ("only that NCCL starts" in screen) == (gpus == 1)
    assert "printed" not in screen


def test_report_of_the_released_script_is_still_read():
    check = {"name": "conv", "device": "cpu", "status": "pass", "detail": ""}
    data = {"verdict": "cpu-only", "checks": [check], "torch": None, "devices": {}, "hint": ""}
    assert assess(SmokeReport.from_json(data)).report.lines() == render(data)


def test_script_of_a_plan_without_torch_claims_no_gpu(bench):
    report = bench.report(script=bench.write("plain.py", smoke_script(frameworks=())))
    assert (report.code, report.verdict, report.data["torch"]) == (0, "cpu-only", None)
    assert report.having("skip") == {"kernel-import": "torch is not installed"}


def test_each_import_has_a_process_of_its_own(bench):
    bench.write("crashes.py", "import os; os.abort()")
    imports = ("--import=crashes", "--import=json", "--import=absent_module")
    result = assess(SmokeReport.from_json(bench.report("--frameworks=none", *imports).data))
    assert [(check.name, check.status) for check in result.report.checks[:3]] == [
        ("import-crashes", "fail"),
        ("import-json", "pass"),
        ("import-absent_module", "fail"),
    ]
    assert result.exit_code == 1


ANOTHER_FRAMEWORK = """
def check_arrays(task):
    import arrays
    task.facts["gpus"] = {"cuda:0": "H100 (sm_90)"} if task.on_gpu else {}
    return "exact"

FRAMEWORKS["arrays"] = check_arrays

if __name__"""


@pytest.mark.parametrize(
    ("installed", "flags", "verdict", "failures"),
    [
        (True, "--expect-gpus=1", "verified", []),
        (True, "--cpu", "cpu-only", []),
        (True, "--expect-gpus=1 --frameworks=torch", "failed", ["kernel-import"]),
        (False, "--frameworks=arrays", "failed", ["framework-arrays"]),
    ],
)
def test_another_framework_needs_only_its_check(bench, installed, flags, verdict, failures):
    if installed:
        bench.write("arrays.py", "")
    script = bench.write("more.py", smoke_script().replace("if __name__", ANOTHER_FRAMEWORK))
    report = bench.report(*flags.split(), script=script)
    assert (report.verdict, list(report.having("fail"))) == (verdict, failures)
