"""`resolve` with real uv against simulated indexes."""

import hashlib
import json
import subprocess
import sys

import pytest
from fake_index import DefaultIndex, wheel
from user import H100, OLD_A100, UV, V100

PY = ("--python", "3.11")
RECIPE = {"plan.json", "requirements.txt", "pylock.toml", "setup.sh", "smoke.py"}


def resolve(user, *arguments, **variables):
    return user.envfix("resolve", *PY, "--json", *arguments, **variables).ok().json


def chosen(plan):
    return f"{plan['torch']['version']}+{plan['torch']['variant']}"


def rules(plan):
    return {finding["rule"]: finding["severity"] for finding in plan["findings"]}


@pytest.mark.slow
def test_a_lock_hashes_every_package_and_repeats_byte_for_byte(user, pypi, pytorch):
    pypi.add_torch("2.16.0")
    pypi.add("tqdm", "4.67.0")
    plan = resolve(user, *H100, "tqdm")
    assert plan["pins"] == {
        "torch": "2.16.0",
        "nvidia-cudnn-cu13": "9.28.1.4",
        "nvidia-nccl-cu13": "2.32.3",
        "tqdm": "4.67.0",
    }
    first = user.files()
    assert set(first) == RECIPE
    digest = hashlib.sha256(wheel("tqdm", "4.67.0")[1]).hexdigest()
    assert f"tqdm==4.67.0 \\\n    --hash=sha256:{digest}\n".encode() in first["requirements.txt"]
    resolve(user, *H100, "tqdm")
    resolve(user, *H100, "tqdm", "--out", "other", PYTHONHASHSEED="1")
    assert user.files() == user.files("other") == first
    assert pytorch.requests == []


@pytest.mark.slow
def test_an_existing_lock_is_kept_until_upgrade(user, pypi):
    pypi.add_torch("2.15.0", "2.16.0")
    pypi.add("tqdm", "1.0")
    pypi.add("rich", "1.0")
    resolve(user, *H100, "tqdm", "torch<2.16")
    pypi.add("tqdm", "2.0")
    kept = resolve(user, *H100, "tqdm", "rich")
    assert (chosen(kept), kept["pins"]["tqdm"], kept["pins"]["rich"]) == (
        "2.15.0+cu132",
        "1.0",
        "1.0",
    )
    assert {rejected["rule"] for rejected in kept["rejected"]} == {"kept", "cpu-build"}
    fresh = resolve(user, *H100, "tqdm", "--upgrade")
    assert (chosen(fresh), fresh["pins"]["tqdm"]) == ("2.16.0+cu132", "2.0")


def test_a_kept_lock_gives_way_when_it_does_not_fit(user, pypi, pytorch):
    pypi.add_torch("2.16.0")
    pytorch.add_torch("2.14.1+cu126")
    resolve(user, *H100)
    assert chosen(resolve(user, *V100)) == "2.14.1+cu126"


@pytest.mark.parametrize("installer", ["pip", "uv", "uv-pylock"])
def test_a_build_from_pytorchs_index_installs_with_plain_tools(user, pypi, pytorch, installer):
    pytorch.add_torch("2.7.1+cu118", requires=["requests"])
    pytorch.add("cu118", "torchvision", "0.22.1+cu118", ["torch==2.7.1"], hashed=False)
    pytorch.add("cu118", "torchvision", "0.2.0", ["torch"])
    pytorch.add("cu118", "requests", "2.28.1")
    pypi.add("requests", "2.34.0")
    pypi.add("torchvision", "0.22.1", ["torch==2.7.1"])
    pypi.add("timm", "1.0", ["torchvision", "torch"])
    user.envfix("resolve", *OLD_A100, "timm").ok()
    user.run(UV, "venv", "--python", sys.executable).ok()
    python, lock = user.folder / ".venv/bin/python", "gpu-env/requirements.txt"
    if installer == "pip":
        pip = (sys.executable, "-m", "pip", "--python", python)
        user.run(*pip, "install", "--no-deps", "-r", lock, PIP_INDEX_URL=pypi.url).ok()
    else:
        lock = "gpu-env/pylock.toml" if installer == "uv-pylock" else lock
        user.run(UV, "pip", "install", "--no-cache", "--no-deps", "-r", lock).ok()
    assert user.packages() == {
        "torch": "2.7.1+cu118",
        "torchvision": "0.22.1+cu118",
        "nvidia-cudnn-cu11": "9.1.0.70",
        "nvidia-nccl-cu11": "2.21.5",
        "requests": "2.34.0",
        "timm": "1.0",
    }
    assert not any("requests" in path for path in pytorch.requests)


def test_an_arm_wheel_without_a_label_is_taken_by_address(user, pypi, pytorch):
    tag = "py3-none-linux_aarch64"
    pytorch.add("cu124", "torch", "2.5.1", tag=tag)
    pypi.add("torch", "2.5.1", tag=tag)
    plan = resolve(user, "--gpu", "GH200", "--driver", "550", "torch==2.5.1")
    assert plan["packages"][0]["url"].endswith(f"/whl/cu124/torch-2.5.1-{tag}.whl")


def test_markers_are_read_for_the_target(user, pypi, pytorch):
    pytorch.add("cu132", "torch", "2.16.0+cu132", tag="cp312-cp312-win_amd64")
    pypi.add("colorama", "1.0")
    user.write("r.txt", "colorama; os_name == 'nt'\ntorch==2.5.1; sys_platform == 'linux'\n")
    flags = ("--os", "windows", "--gpu", "4090", "--driver", "595", "--python", "3.12")
    assert resolve(user, *flags, "-r", "r.txt")["pins"] == {
        "torch": "2.16.0+cu132",
        "colorama": "1.0",
    }


def test_a_package_that_pins_torch_decides_without_trying_each_build(user, pypi, pytorch):
    pytorch.add_torch("2.14.1+cu126")
    pytorch.add_torch("2.6.0+cu124")
    pypi.add_torch("2.6.0")
    pypi.add("server", "0.7", ["torch==2.5.1"])
    pypi.add("server", "0.8", ["torch==2.6.0"])
    pypi.add("server", "0.9", ["torch==2.16.0"])  # has no build for this GPU
    result = user.envfix("resolve", *PY, *V100, "server").ok()
    assert "server 0.8 needs an older torch" in result.out
    assert result.err.count("Locking") == 1
    assert json.loads(user.files()["plan.json"])["pins"]["torch"] == "2.6.0"
    assert pytorch.requests == []


def test_a_package_is_not_taken_back_to_a_release_that_names_no_torch(user, pypi):
    pypi.add_torch("2.6.0", "2.16.0")
    pypi.add("server", "0.1", ["torch"])
    pypi.add("server", "0.8", ["torch==2.6.0"])
    assert resolve(user, *H100, "server")["pins"]["server"] == "0.8"


@pytest.mark.slow
def test_a_package_that_may_not_be_the_cause_is_not_blamed(user, pypi):
    pypi.add_torch("2.14.1", "2.16.0")
    pypi.add("xformers", "0.0.35", ["torch>=2.10"])
    pypi.add("tuner", "1.0", ["torch<2.15", "xformers"])
    reason = resolve(user, *H100, "tuner")["rejected"][0]["reason"]
    assert reason == "the requirements need an older torch"


def test_a_dependency_that_torch_leaves_out_is_added(user, pypi):
    pypi.add_torch("2.1.2")
    pypi.add("packaging", "26.0")
    assert resolve(user, *H100, "torch==2.1.2")["pins"]["packaging"] == "26.0"


def test_a_package_that_needs_an_unfit_torch_is_named(user, pypi):
    pypi.add("server", "0.8", ["torch==2.5.1"])
    result = user.envfix("resolve", *PY, "--gpu", "5090", "--driver", "580", "server")
    assert result.code == 1
    assert "server 0.8 needs torch 2.5.1" in result.err
    assert "no kernels for NVIDIA GeForce RTX 5090" in result.err
    assert "2.7.0+cu128" in result.err


def test_vllm_gets_a_torch_of_the_cuda_major_that_it_was_built_for(user, pypi):
    pypi.add_torch("2.10.0", "2.13.0")
    pypi.add("vllm", "0.19.1", ["torch==2.10.0"])
    pypi.add("vllm", "0.31.0", ["torch==2.13.0"])
    pypi.add("app", "1.0", ["vllm"])
    plan = resolve(user, "--gpu", "H100", "--driver", "570", "app")
    assert (chosen(plan), plan["pins"]["vllm"]) == ("2.10.0+cu128", "0.19.1")


def test_a_companion_that_names_no_torch_is_still_matched(user, pypi):
    pypi.add_torch("2.10.0")
    pypi.add("torchaudio", "2.10.0", ["torch==2.10.0"])
    pypi.add("torchaudio", "2.11.0")
    pypi.add("speech", "1.0", ["torchaudio"])
    assert resolve(user, *H100, "torch==2.10.0", "speech")["pins"]["torchaudio"] == "2.10.0"


def test_two_nccl_wheels_never_share_a_lock(user, pypi):
    pypi.add_torch("2.10.0", "2.16.0")
    pypi.add("boost", "1.0", ["nvidia-nccl-cu12"])
    plan = resolve(user, *H100, "--pypi-only", "boost")
    assert chosen(plan) == "2.10.0+cu128"
    assert "overwrite each other's files" in plan["rejected"][0]["reason"]


def test_a_conflict_with_torchs_own_pins_moves_to_an_older_release(user, pypi, pytorch):
    pypi.add_torch("2.16.0", "2.15.0", requires=["sympy>=1.13"])
    pypi.add_torch("2.14.1", requires=["sympy"])
    pypi.add("sympy", "1.12")
    pypi.add("sympy", "1.14")
    assert chosen(resolve(user, *H100, "sympy==1.12")) == "2.14.1+cu130"
    refused = user.envfix("resolve", *PY, *H100, "sympy==1.12", "torch==2.16.0")
    assert refused.code == 1
    assert "sympy>=1.13" in refused.err
    assert pytorch.requests == []


def test_a_build_that_the_index_lacks_is_passed_by_aloud(user, pypi, pytorch):
    pytorch.add_torch("2.12.0+cu126")
    plan = resolve(user, *V100)
    assert chosen(plan) == "2.12.0+cu126"
    assert rules(plan)["not-published"] == "warning"


def test_a_variant_whose_page_holds_only_stale_companions_is_passed_by(user, pypi, pytorch):
    for name in ("2.13.0+cu129", "2.11.0+cu128"):
        pytorch.add_torch(name)
    pytorch.add("cu129", "torchaudio", "0.6.0")
    pytorch.add("cu128", "torchaudio", "2.11.0+cu128")
    plan = resolve(user, "--gpu", "5090", "--driver", "570", "torchaudio")
    assert (chosen(plan), plan["pins"]["torchaudio"]) == ("2.11.0+cu128", "2.11.0+cu128")


def test_an_advisory_moves_nccl_only_for_the_hosts_that_it_hits(user, pypi, pytorch):
    pytorch.add_torch("2.7.1+cu128")
    pypi.add("nvidia-nccl-cu12", "2.31.2")
    one = resolve(user, "--gpu", "5090", "--driver", "570", "torch==2.7.1")
    two = resolve(user, "--gpu", "2x 5090", "--driver", "570", "torch==2.7.1")
    assert one["pins"]["nvidia-nccl-cu12"] == "2.26.2"
    assert (
        two["pins"]["nvidia-nccl-cu12"] == two["torch"]["libraries"]["NCCL"]["version"] == "2.31.2"
    )
    assert rules(two)["nccl-2.26.2-sm120"] == "note"


@pytest.mark.parametrize(
    ("asked", "numpy", "severity"),
    [("numpy", "1.26.4", "note"), ("numpy>=2", "2.2.0", "warning"), ("modern", "2.2.0", "warning")],
)
def test_old_torch_gets_numpy_1_unless_a_requirement_forbids_it(user, pypi, asked, numpy, severity):
    pypi.add_torch("2.2.2")
    pypi.add("numpy", "1.26.4")
    pypi.add("numpy", "2.2.0")
    pypi.add("modern", "1.0", ["numpy>=2"])
    plan = resolve(user, *H100, "torch==2.2.2", asked)
    assert (plan["pins"]["numpy"], rules(plan)["numpy2-linux"]) == (numpy, severity)


def test_a_pytorch_index_in_the_file_serves_only_torch(user, pypi, pytorch):
    pytorch.add_torch("2.5.1+cu121")
    pytorch.add("cu121", "tqdm", "9.0")
    pypi.add("tqdm", "4.0")
    user.write("r.txt", f"--extra-index-url {pytorch.url}/cu121\ntorch==2.5.1+cu121\ntqdm\n")
    plan = resolve(user, *H100, "-r", "r.txt", ENVFIX_TORCH_INDEX=None)
    assert (plan["pins"]["torch"], plan["pins"]["tqdm"]) == ("2.5.1+cu121", "4.0")


def test_a_package_from_an_extra_index_is_locked_by_address(user, pypi):
    private = DefaultIndex()
    address = private.add("inhouse", "1.0")
    for index in (pypi, private):
        index.add("tqdm", "4.0")
    pypi.add_torch("2.16.0")
    user.write("r.txt", f"--extra-index-url {private.url}\ninhouse\ntqdm\n")
    resolve(user, *H100, "-r", "r.txt")
    private.close()
    text = user.files()["requirements.txt"].decode()
    assert f"inhouse @ {address} " in text
    assert "tqdm==4.0 " in text
    assert "extra-index" not in text


def test_hashes_in_the_input_are_honoured(user, pypi):
    pypi.add_torch("2.16.0")
    pypi.add("tqdm", "4.0")
    user.write("r.txt", f"tqdm==4.0 --hash=sha256:{'0' * 64}\n")
    result = user.envfix("resolve", *PY, *H100, "-r", "r.txt")
    assert result.code == 1
    assert "no file of tqdm 4.0" in result.err


def test_uv_settings_that_would_change_torch_do_not(user, pypi):
    pypi.add_torch("2.16.0")
    pypi.add("app", "1.0", ["torch"])
    plan = resolve(user, *H100, "app", UV_TORCH_BACKEND="cpu", UV_EXCLUDE="absent.txt")
    assert plan["pins"]["torch"] == "2.16.0"


def test_the_script_passes_shellcheck(user, pypi):
    pypi.add_torch("2.16.0")
    resolve(user, *H100, "--index-url", pypi.url)
    shellcheck = UV.removesuffix("uv") + "shellcheck"
    checked = subprocess.run([shellcheck, user.folder / "gpu-env/setup.sh"], capture_output=True)
    assert checked.stdout.decode() == ""


def test_a_lock_without_torch_takes_the_wheels_of_windows_on_arm(user, pypi):
    for platform in ("win_amd64", "win_arm64"):
        pypi.add("fast", "1.0", tag=f"cp311-cp311-{platform}")
    machine = ("--cpu", "--os", "windows", "--arch", "aarch64")
    shown = user.envfix("resolve", "fast", "--no-torch", *PY, *machine).ok().out
    assert "Locked    1 package in gpu-env" in shown
    lock = user.files()["pylock.toml"].decode()
    assert ("win_arm64" in lock, "win_amd64" in lock) == (True, False)


@pytest.mark.parametrize("flags", [(), ("--no-lock",)])
def test_a_plan_without_torch_is_refused_for_musl_as_its_install_would_be(user, pypi, flags):
    pypi.add("fast", "1.0", tag="cp311-cp311-manylinux_2_28_x86_64")
    user.write("alpine.json", json.dumps({"format": 1, "gpus": [], "musl": True}))
    machine = ("--host", "alpine.json", "--cpu")
    result = user.envfix("resolve", "fast", "--no-torch", *PY, *machine, *flags, "--json")
    assert (result.code, rules(result.json)) == (1, {"musl": "error"})


def test_a_glibc_that_uv_cannot_lock_for_is_refused(user):
    result = user.envfix("resolve", *PY, *H100, "--glibc", "2.12")
    assert (result.code, "glibc 2.12 is too old" in result.err) == (1, True)
