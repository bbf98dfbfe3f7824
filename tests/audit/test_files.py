"""`check FILE`: wheels, plans and dependency files."""

import random
import shutil
import zipfile
from pathlib import Path

import pytest
import small_torch as small
from hosts import host
from native import fatbin, library
from user import H100, User

from envfix.environment.audit.wheel import audit_wheel
from envfix.errors import InputError

PLAN = Path(__file__).parent.parent / "formats/simulated-plan-1.json"


def errors(path, machine, python=None):
    return [f.rule for f in audit_wheel(path, [machine], python) if f.severity == "error"]


@pytest.fixture(scope="module")
def attention(tmp_path_factory):
    wheel = small.plain("attention", "2.7.4", ["torch"])
    runtime = library(tmp_path_factory.mktemp("cuda") / "libcudart.so.12")
    small.extension(
        wheel.folder / "attention_cuda.so",
        uses=["getrandom"],
        links=[runtime],
        kernels=fatbin("sm_80 sm_90"),
    )
    return wheel.path


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (host("RTX 4090"), []),
        (host("T4"), ["no-kernel"]),
        (host("A100", driver="470"), ["driver-floor"]),
        (host("A100", glibc="2.17"), ["glibc"]),
        (host("GH200", arch="aarch64"), ["platform"]),
    ],
)
def test_an_extensions_wheel(attention, machine, expected):
    assert errors(attention, machine) == expected


@pytest.mark.parametrize(
    ("tag", "python", "fits"),
    [
        ("cp310-cp310", "3.11", False),
        ("cp311-cp311", "3.11", True),
        ("cp39-abi3", "3.12", True),
        ("cp312-abi3", "3.11", False),
        ("cp313-cp313", "3.13t", False),
    ],
)
def test_the_wheels_python(attention, tmp_path, tag, python, fits):
    renamed = Path(shutil.copy(attention, tmp_path / attention.name.replace("py3-none", tag)))
    assert errors(renamed, host("A100"), python) == ([] if fits else ["python"])


def test_a_torch_wheel_is_judged_as_a_build(tmp_path):
    path = small.torch()[0].path
    User(tmp_path).envfix("check", path, *H100).ok()
    result = User(tmp_path).envfix("check", path, "--gpu", "RTX 5090", "--driver", "580")
    assert (result.code, "`torch/lib/libtorch_cuda.so` of torch" in result.out) == (1, True)
    assert errors(small.torch("2.5.1+cpu")[0].path, host("A100")) == ["cpu-build"]


def test_a_wheel_that_may_not_be_read_is_not_called_damaged(attention, monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("zipfile.ZipFile", refuse)
    with pytest.raises(InputError, match=r"cannot read .*Permission denied"):
        audit_wheel(attention, [host("A100")])


def test_a_cut_library_in_a_whole_wheel():
    wheel = small.plain("op", "1.0")
    path = wheel.library("op/_C.so")
    path.write_bytes(path.read_bytes()[:5000])
    assert errors(wheel.path, host("A100")) == ["files-damaged"]


@pytest.mark.parametrize("seed", range(3))
def test_a_cut_or_garbled_wheel_is_a_clear_error(attention, tmp_path, seed):
    data, chance, path = attention.read_bytes(), random.Random(seed), tmp_path / attention.name
    refused = 0
    for _ in range(150):
        path.write_bytes(data[: chance.randrange(len(data))])
        with pytest.raises(InputError, match="damaged or incomplete"):
            audit_wheel(path, [host("A100")])
        garbled = bytearray(data)
        for index in chance.sample(range(len(data)), chance.choice([1, 10])):
            garbled[index] = chance.randrange(256)
        path.write_bytes(garbled)
        try:
            audit_wheel(path, [host("A100")])
        except InputError:
            refused += 1
    assert refused > 100


def test_an_archive_that_expands_beyond_reason_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a-1-py3-none-any.whl", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a/zeros.so", bytes(2**25))
    with pytest.raises(InputError, match="would unpack to"):
        audit_wheel(tmp_path / "a-1-py3-none-any.whl", [host("A100")])


def test_a_plan_is_judged_for_its_own_hosts_or_for_those_given(tmp_path):
    user = User(tmp_path, CUDA_VISIBLE_DEVICES="")
    shutil.copy(PLAN, user.write("gpu-env/plan.json", ""))
    assert user.envfix("check", "gpu-env", "--json").ok().json["kind"] == "plan"
    result = user.envfix("check", "gpu-env/plan.json", "--gpu", "A100", "--driver", "450", "--json")
    assert (result.code, result.json["findings"][0]["category"]) == (1, "driver-too-old")


def test_a_dependency_file(tmp_path):
    user = User(tmp_path)
    user.write("requirements.txt", "torch==2.5.1\n")
    user.envfix("check", "requirements.txt", *H100).ok()
    result = user.envfix("check", "requirements.txt", "--gpu", "B200", "--driver", "580", "--json")
    assert (result.code, result.json["findings"][0]["category"]) == (1, "arch-unsupported")


@pytest.mark.parametrize(
    "arguments", [("absent.whl",), ("a.txt", "--env", "."), ("a.whl",), ("a.json",)]
)
def test_bad_input(tmp_path, arguments):
    user = User(tmp_path)
    for name in ("a.txt", "a.whl", "a.json"):
        user.write(name, "torch")
    assert user.envfix("check", *arguments).code == 2
