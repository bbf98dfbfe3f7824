"""`check --env`, on small simulated wheels that the real loader loads or refuses."""

import json
import os
import random
import shutil
import sys
from pathlib import Path

import pytest
import small_torch as small
from hosts import host
from native import fatbin, library
from small_torch import Environment, Wheel
from user import UV, User

from envfix.environment.audit import audit
from envfix.environment.inventory import Inventory
from envfix.environment.layout import read_layout
from envfix.environment.venv_steps import preload_files
from envfix.errors import InputError

A100 = host("A100")


class Audited(Environment):
    def findings(self, machine=A100, hashes=False, **variables):
        """Without the notes."""
        self.environ = {"PATH": os.environ["PATH"], **{k: str(v) for k, v in variables.items()}}
        self.all = audit(self.root, [machine], self.environ, hashes).findings
        return [finding for finding in self.all if finding.severity != "note"]

    def only(self, category, severity="error", machine=A100, **variables):
        (finding,) = self.findings(machine, **variables)
        assert (finding.category, finding.severity) == (category, severity)
        return finding


@pytest.fixture
def bare(tmp_path):
    return Audited(User(tmp_path / "work", UV_CACHE_DIR=tmp_path / "cache"))


@pytest.fixture
def env(bare):
    return bare.add(*small.torch())


@pytest.mark.slow
def test_a_healthy_one_has_nothing_to_say_and_none_of_its_code_runs(env):
    env.add(small.torchvision("0.20.1"))
    assert env.imports("torchvision")
    trap = f"import os; os.mkdir({str(env.user.folder / 'ran')!r})\n"
    for name in ("trap.pth", "sitecustomize.py"):
        (env.site / name).write_text(trap)
    env.replace("torch/__init__.py", trap.encode())
    result = env.user.envfix("check", "--env", ".venv", "--gpu", "A100", "--driver", "580").ok()
    assert "torch 2.5.1+cu124, cuDNN 9.1.0.70, NCCL 2.21.5" in result.out
    assert "no fault found" in result.out
    assert not (env.user.folder / "ran").exists()


@pytest.mark.slow
def test_the_command_exits_1_with_the_evidence_and_offers_the_repair(env):
    env.add(small.nccl("2.14.3", 11))
    result = env.user.envfix("check", "--gpu", "A100", VIRTUAL_ENV=env.root)
    assert result.code == 1
    assert "needs the symbol ncclCommRegister" in result.out
    assert f"envfix fix --env {env.root} --gpu A100" in result.out
    (error,) = (
        f
        for f in env.user.envfix("check", ".venv", "--json").json["findings"]
        if f["severity"] == "error"
    )
    assert error.keys() >= {"category", "severity", "summary", "evidence", "fix"}


def test_without_a_gpu_it_says_what_it_did_not_check(env):
    assert not env.findings(host(driver=None))
    assert "no-gpu" in [finding.rule for finding in env.all]


def test_kernels_are_read_from_the_files_not_the_catalog(env):
    assert (
        "`torch/lib/libtorch_cuda.so`"
        in env.only("arch-unsupported", machine=host("RTX 5090")).summary
    )
    library(
        env.site / "nvidia/nccl/lib/libnccl.so.2", ["ncclCommRegister"], kernels=fatbin("sm_90")
    )
    assert not env.findings()
    assert "libnccl.so.2` of NCCL" in env.only("arch-unsupported", machine=host("2x A100")).summary


def test_the_driver_and_a_cpu_build(env):
    env.only("driver-too-old", machine=host("A100", driver="470"))
    env.add(*small.torch("2.5.1+cpu"))
    env.only("cpu-build")
    assert not env.findings(host(driver=None, cpu=True))


@pytest.mark.parametrize(
    ("code", "gpu", "driver", "expected"),
    [
        ("sm_80", "RTX 4090", "580", None),
        ("sm_80 sm_90", "T4", "580", "no-kernel"),
        ("sm_90a", "H100", "580", None),
        ("sm_86", "A100", "580", "no-kernel"),
        ("sm_75 ptx_75", "A100", "580", "ptx-only"),
        ("sm_75 ptx_75", "A100", "550", "ptx-too-new"),
    ],
)
def test_the_kernels_of_an_op_that_was_built_in_place(env, code, gpu, driver, expected):
    small.extension(env.site / "myop/_C.so", kernels=fatbin(code, ptx=(8, 7)))
    found = env.findings(host(gpu, driver=driver))
    assert [finding.rule for finding in found] == ([expected] if expected else [])
    assert all("`myop/_C.so`" in finding.summary for finding in found)


def test_kernels_for_newer_gpus_in_a_file_of_their_own_are_no_fault(env):
    small.extension(env.site / "attention/_C.so", kernels=fatbin("sm_80"))
    small.extension(env.site / "attention/hopper.so", kernels=fatbin("sm_90a", "sm_90a"))
    assert not env.findings()


def test_of_one_library_for_each_cuda_only_torchs_counts(env):
    wheel = small.plain("bitsandbytes", "0.45.0", ["torch"])
    wheel.library("bitsandbytes/libbitsandbytes_cuda118.so", kernels=fatbin("sm_60 sm_80"))
    wheel.library("bitsandbytes/libbitsandbytes_cuda124.so", kernels=fatbin("sm_80"))
    env.add(wheel)
    assert not env.findings()
    assert "cuda124" in env.only("arch-unsupported", machine=host("P100")).summary
    env.only("abi-mismatch", BNB_CUDA_VERSION="130")


@pytest.mark.parametrize("version", ["0.18.1", "0.21.0"])
def test_a_companion_for_another_torch_is_one_finding(env, version):
    env.add(small.torchvision(version))
    assert not env.imports("torchvision")
    assert f"built for torch {small.VISION_FOR[version]}" in env.only("abi-mismatch").summary


def test_a_companion_that_loads_although_it_is_for_another_torch_is_a_warning(env):
    env.add(small.torchvision("0.20.0"))
    assert env.imports("torchvision")
    env.only("abi-mismatch", "warning")


def test_the_other_cxx_abi(env):
    small.extension(env.site / "flash_attn_2_cuda.so", uses=[small.NEW_STRING])
    assert "the C++11 ABI" in env.only("abi-mismatch").summary


def test_another_cuda_major(env, tmp_path):
    small.extension(env.site / "myop/_C.so", links=[library(tmp_path / "libcudart.so.11.0")])
    assert "built for CUDA 11" in env.only("abi-mismatch").summary


def test_a_cuda_extension_beside_a_cpu_torch(bare):
    bare.add(*small.torch("2.5.1+cpu"))
    small.extension(bare.site / "myop/_C.so", links=[small.torch()[0].find("libtorch_cuda.so")])
    assert (
        "is a CPU build" in bare.only("abi-mismatch", machine=host(driver=None, cpu=True)).summary
    )


def test_an_optional_library_may_lack_what_it_needs_and_the_only_one_may_not(env, tmp_path):
    small.extension(env.site / "audio/sox.so", links=[library(tmp_path / "libabsent.so.3")])
    assert "libabsent.so.3" in env.only("library-missing").summary
    core = small.extension(env.site / "audio/libcore.so")
    small.extension(env.site / "audio/binding.so", links=[core])
    assert not env.findings()


def test_of_one_library_for_each_torch_only_this_torchs_counts(env):
    for name in ("addon_torch23-cuda.so", "torch26-cxx11-cu124/ops.so", "ops_cu118.so"):
        small.extension(env.site / "addon" / name, "2.3.1")
    assert not env.findings()
    small.extension(env.site / "addon/addon_torch25-cuda.so", "2.3.1")
    env.only("abi-mismatch")


def test_a_video_decoder_needs_one_of_the_ffmpegs_that_it_knows(env, tmp_path):
    wheel = small.plain("torchcodec", "0.1.0")
    small.extension(wheel.folder / "torchcodec/libops.so")
    for number in (6, 7):
        ffmpeg = library(tmp_path / f"ffmpeg{number}/libavsimulated.so.{number}")
        small.extension(wheel.folder / f"torchcodec/libcore{number}.so", links=[ffmpeg])
    assert "`apt-get install ffmpeg`" in env.add(wheel).only("library-missing").fix
    assert not env.findings(LD_LIBRARY_PATH=ffmpeg.parent)


def test_a_library_for_another_python_is_never_imported(env):
    small.extension(env.site / "myop/_C.cpython-37m-x86_64-linux-gnu.so", "2.3.1")
    assert not env.findings()


def test_numpy_2_beside_a_torch_for_numpy_1(bare):
    bare.add(*small.torch(numpy=1), small.plain("numpy", "1.26.4"))
    assert not bare.findings()
    bare.add(small.plain("numpy", "2.1.0"))
    assert "built for numpy 1" in bare.only("abi-mismatch").summary


def test_two_owners_of_one_file(env):
    env.add(small.nccl("2.14.3", 11))
    assert not env.imports()
    assert "the files on disk are from nvidia-nccl-cu11" in env.only("library-conflict").summary
    env.add(small.nccl())
    assert env.imports()
    env.only("library-conflict", "warning")
    env.user.run(UV, "pip", "uninstall", "--python", env.root, "nvidia-nccl-cu11").ok()
    assert not env.imports()
    assert "libnccl.so.2` of nvidia-nccl-cu12 2.21.5 is gone" in env.only("library-missing").summary


def test_a_library_that_was_overwritten(env):
    env.replace(
        "nvidia/nccl/lib/libnccl.so.2", small.nccl("2.14.3", 11).find("*.so.2").read_bytes()
    )
    assert "is not the file that nvidia-nccl-cu12" in env.only("library-conflict").summary


@pytest.mark.parametrize(
    ("name", "severity"),
    [
        ("torch/include/torch.h", None),
        ("nvidia/__init__.py", None),
        ("torch/nn/functional.py", "error"),
        ("torch/version.py", "error"),
        ("torch/lib/libtorch_cuda.so", "error"),
        (f"torch/{small.MODULE}", "error"),
        ("nvidia/cudnn/lib/libcudnn_ops.so.9", "error"),
        ("nvidia/cudnn/lib/libcudnn_heuristic.so.9", "error"),
        ("nvidia/cuda_nvrtc/lib/libnvrtc.so.12", "error"),
        ("torchvision/_C.so", "error"),
    ],
)
def test_a_file_that_is_gone(env, name, severity):
    env.add(small.torchvision("0.20.1"))
    (env.site / name).unlink()
    found = [(finding.category, finding.severity) for finding in env.findings()]
    assert found == ([("library-missing", severity)] if severity else [])


def test_hashes_find_what_only_reading_every_byte_can(env):
    env.replace("torch/nn/functional.py", b"\0")
    assert not env.findings()
    assert [finding.rule for finding in env.findings(hashes=True)] == ["files-damaged"]


def test_torchs_own_requirements(env):
    env.add(small.nccl("2.27.5"))
    assert not env.findings()
    env.add(small.nccl("2.18.1"))
    assert "torch needs `nvidia-nccl-cu12==2.21.5`" in env.only("library-conflict").summary
    env.add(small.nccl(), small.cudnn("9.0.0.312"))
    assert "refuses a cuDNN that is older" in env.only("library-conflict").summary
    env.user.run(UV, "pip", "uninstall", "--python", env.root, "nvidia-cudnn-cu12").ok()
    assert "nvidia-cudnn-cu12, which is not installed" in env.only("library-missing").summary


def test_markers_are_evaluated_for_the_environment_and_not_for_envfix(tmp_path):
    site = tmp_path / "Lib/site-packages"
    for name, lines in {
        "torch": ["kit[blas]", 'colours; os_name == "nt"', 'fork; os_name == "posix"'],
        "kit": [
            'old; python_version < "3.10" and extra == "blas"',
            'linux; sys_platform == "linux" and extra == "blas"',
            'fft; extra == "fft"',
        ],
    }.items():
        (site / f"{name}-1.dist-info").mkdir(parents=True)
        text = "".join(f"Requires-Dist: {line}\n" for line in lines)
        (site / f"{name}-1.dist-info/METADATA").write_text(text)
    (tmp_path / "Scripts").mkdir()
    (tmp_path / "pyvenv.cfg").write_text("version = 3.9.1\n")
    inventory = Inventory(read_layout(tmp_path, {}))
    assert set(inventory.pinned_by(inventory.active["torch"])) == {"kit", "colours", "old"}


def test_a_torch_for_another_cpu_type_does_not_lack_this_ones_requirements(bare):
    plain = small.torch("2.5.1+cpu")[0]
    torch = Wheel("torch", plain.version, ['triton; platform_machine == "x86_64"'])
    shutil.copytree(plain.folder / "torch", torch.folder / "torch")
    for path in torch.folder.rglob("*.so"):
        data = path.read_bytes()
        path.write_bytes(data[:18] + bytes([183]) + data[19:])  # the ELF header's `e_machine`
    found = bare.add(torch).findings(host(driver=None, cpu=True, arch="aarch64"))
    assert [finding.rule for finding in found] == ["loading-not-checked"]


def test_files_that_were_not_looked_at_are_reported_without_torch_too(bare, monkeypatch):
    monkeypatch.setattr("envfix.environment.inventory.MAX_FILES", 1)
    bare.add(small.plain("jax", "0.4.0"))
    assert "too-many-files" in [finding.rule for finding in bare.findings()]


def test_a_package_that_was_locked_for_the_cpu_is_not_sent_to_fix(bare, tmp_path):
    wheel = small.plain("solver", "1.0")
    wheel.library("solver/core.so", links=[library(tmp_path / "libcublas.so.12")])
    assert "envfix fix" in bare.add(wheel).only("library-missing").fix
    for name, text in preload_files({"solver": {"libraries": [], "on_cpu": True}}).items():
        (bare.site / name).write_text(text)
    finding = bare.only("library-missing", "warning")
    assert (finding.remedies, "envfix fix" in finding.fix) == ((), False)


def test_a_shadow_is_an_error_only_if_it_breaks_something(env):
    old, new = (small.nvjitlink(v).find("*.so.12").parent for v in ("12.1.105", "12.8.93"))
    finding = env.only("library-conflict", LD_LIBRARY_PATH=f"/absent:{old}/")
    assert f"`{old}/`" in finding.fix
    assert "__nvJitLinkComplete_12_4" in finding.evidence[0]
    env.only("library-conflict", "warning", LD_LIBRARY_PATH=new)
    env.only("library-conflict", LD_PRELOAD=small.nccl("2.14.3", 11).find("*.so.2"))
    # torch's RPATH comes first, and the environment's own folder is no shadow.
    assert not env.findings(LD_LIBRARY_PATH=small.nccl("2.14.3", 11).find("*.so.2").parent)
    assert not env.findings(LD_LIBRARY_PATH=env.site / "nvidia/nvjitlink/lib")


def test_an_older_cudnn_on_the_path_is_opened_at_run_time(env, tmp_path):
    real = library(tmp_path / "cuda/libcudnn_graph.so.9.0.0", soname=False)
    real.with_name("libcudnn_graph.so.9").symlink_to(real.name)
    finding = env.only("library-conflict", LD_LIBRARY_PATH=real.parent)
    assert "refuses cuDNN 9.0.0" in " ".join(finding.evidence)


def test_an_old_libstdcxx(env, tmp_path):
    path = tmp_path / "old/libstdc++.so.6"
    small.extension(
        env.site / "op.so", uses=["wide"], links=[library(path, ["wide"], version="GLIBCXX_3.4.99")]
    )
    assert "needs GLIBCXX_3.4.99" in env.only("toolchain").summary


def test_the_glibc_of_another_machine(env):
    library(env.site / "torch/lib/libc10.so", [small.OLD_STRING], ["getrandom"])
    assert "glibc 2.25" in env.only("toolchain", machine=host("A100", glibc="2.17")).summary


@pytest.mark.parametrize(
    ("torch", "gpu", "severity"),
    [
        ("2.5.1", "H100", "warning"),
        ("2.5.0", "RTX 4090", "error"),
        ("2.5.0", "T4", "warning"),
        ("2.5.0", "H100", "error"),
    ],
)
def test_nvrtc_out_of_cudnns_reach(bare, torch, gpu, severity):
    bare.reachable = False
    (finding,) = (f for f in bare.add(*small.torch(torch)).findings(host(gpu)) if "nvrtc" in f.rule)
    assert (finding.category, finding.severity) == ("library-missing", severity)
    assert finding.fix.endswith("nvidia/nvrtc` to `cuda_nvrtc`")


def test_a_torch_that_preloads_its_libraries_escapes_both_faults(bare):
    bare.reachable = False
    bare.add(*small.torch())
    runtime = bare.site / "nvidia/cuda_runtime/lib/libcudart.so.12"
    library(bare.site / "torch/lib/libtorch_global_deps.so", links=[runtime], rpath=runtime.parent)
    source = """
def _load_global_deps():
    try:
        with open("/proc/self/maps") as file:
            _maps = file.read()
        if "libcudart.so" not in _maps:
            return
        _preload_cuda_deps("cuda_nvrtc", "libnvrtc.so.*[0-9]")
        _preload_cuda_deps("nvjitlink", "libnvJitLink.so.*[0-9]")
    except Exception:
        pass
"""
    old = small.nvjitlink("12.1.105").find("*.so.12").parent
    assert len(bare.findings(LD_LIBRARY_PATH=old)) == 2
    bare.replace("torch/__init__.py", source.encode())
    assert not bare.findings(LD_LIBRARY_PATH=old)


def test_what_triton_and_deepspeed_compile_with(env, tmp_path):
    env.add(small.plain("triton", "3.1.0"))
    assert not env.findings()
    assert "no C compiler" in env.only("toolchain", "warning", PATH=tmp_path).summary
    env.add(small.plain("deepspeed", "0.15.0"))
    home = tmp_path / "cuda"
    assert "there is no" in env.only("toolchain", "warning", CUDA_HOME=home).summary
    (home / "bin").mkdir(parents=True)
    (home / "bin/nvcc").write_text("Cuda compilation tools, release 11.8, V11.8.89")
    assert "is CUDA 11.8" in env.only("toolchain", "warning", CUDA_HOME=home).summary
    (home / "version.json").write_text('{"cuda": {"version": "12.1.1"}}')
    assert not env.findings(CUDA_HOME=home)


def as_prefix(env, folder):
    """A Python installation of its own, that holds the venv's packages."""
    name = env.site.parent.name
    (folder / "bin").mkdir(parents=True)
    shutil.copy(os.path.realpath(sys.executable), folder / "bin" / name)
    (folder / "bin/python3").symlink_to(name)
    env.root, env.site = (
        folder,
        Path(shutil.move(env.site, folder / "lib" / name / "site-packages")),
    )


def test_missing_python_headers(env, tmp_path):
    as_prefix(env.add(small.plain("triton", "3.1.0")), tmp_path / "usr")
    assert "headers" in env.only("toolchain", "warning", HOME=tmp_path).summary


def test_debians_layout(env, tmp_path):
    as_prefix(env.add(small.torchvision("0.21.0")), tmp_path / "usr")
    (env.root / "lib/python3/dist-packages").mkdir(parents=True)
    shutil.move(env.site, env.root / "local/lib" / env.site.parent.name / "dist-packages")
    env.only("abi-mismatch")


def test_the_user_site_hides_a_conda_prefixs_torch(env, tmp_path):
    as_prefix(env, tmp_path / "conda")
    (env.root / "conda-meta").mkdir()
    user_site = tmp_path / "user/lib" / env.site.parent.name / "site-packages"
    shutil.unpack_archive(small.torch("2.5.1+cpu")[0].path, user_site, "zip")
    found = env.findings(PYTHONUSERBASE=tmp_path / "user")
    assert [finding.rule for finding in found] == ["cpu-build", "torch-hidden"]
    assert not env.findings(PYTHONUSERBASE=tmp_path / "user", PYTHONNOUSERSITE=1)


@pytest.mark.parametrize("way", ["pth", "bom and crlf", "finder", "variable"])
def test_packages_outside_site_packages_are_followed(env, tmp_path, way):
    project = tmp_path / "my project"
    small.extension(project / "myop/_C.so", "2.3.1")
    small.extension(project / "build/lib/stale.so", "2.3.1")
    (project / "myop/__init__.py").touch()
    if way == "finder":
        mapping = {"myop": str(project / "myop")}
        (env.site / "__editable___myop_finder.py").write_text(
            f"MAPPING: dict[str, str] = {mapping}\n"
        )
    elif way != "variable":
        text = f"{project}\n" if way == "pth" else f"\ufeff# a comment\r\n{project}\r\n"
        (env.site / "project.pth").write_bytes(text.encode())
    assert (
        "myop" in env.only("abi-mismatch", PYTHONPATH=project if way == "variable" else "").summary
    )


def test_a_venv_that_sees_the_systems_packages(env, tmp_path):
    as_prefix(env, tmp_path / "base")
    inner = tmp_path / "inner"
    (inner / "bin").mkdir(parents=True)
    (inner / "bin/python").symlink_to(env.root / "bin/python3")
    env.root = inner
    for shared, rules in (("false", ["no-torch"]), ("true", [])):
        (inner / "pyvenv.cfg").write_text(
            f"home = {tmp_path}/base/bin\ninclude-system-site-packages = {shared}\n"
        )
        assert [finding.rule for finding in env.findings()] == rules


def test_a_venv_whose_python_is_gone_is_still_read(env):
    (env.root / "bin/python").unlink()
    (env.root / "bin/python").symlink_to("/absent/python3")
    assert "no longer exists" in env.only("toolchain").summary


def test_a_rocm_build_is_not_called_good(bare):
    bare.add(
        Wheel("torch", "2.5.1+rocm6.2")
        .text("torch/__init__.py", "")
        .text("torch/version.py", "__version__ = '2.5.1+rocm6.2'\nhip = '6.2'\n")
    )
    bare.only("arch-unsupported")
    bare.only("unknown", "warning", machine=host(driver=None))


def test_a_launcher_stands_for_the_python_that_it_would_start(env, tmp_path):
    shim = tmp_path / "python"
    shim.write_text(f'#!/bin/sh\nexec "{env.root}/bin/python" "$@"\n')
    shim.chmod(0o755)
    assert audit(shim, [A100]).inventory.layout.prefix == env.root


def test_what_is_no_environment(tmp_path):
    for path in (tmp_path, tmp_path / "absent", Path(shutil.which("ls"))):
        with pytest.raises(InputError):
            audit(path, [A100])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_cut_library_is_a_finding_and_a_garbled_one_is_no_crash(env, seed):
    env.add(small.torchvision("0.20.1"))
    chance = random.Random(seed)
    names = [str(path.relative_to(env.site)) for path in sorted(env.site.rglob("*.so*"))]
    for name in chance.sample([name for name in names if "nvrtc/" not in name], 8):
        data = (env.site / name).read_bytes()
        env.replace(name, data[: chance.randrange(len(data))])
        assert [(f.category, name in f.summary or f.summary) for f in env.findings()] == [
            ("library-missing", True)
        ]
        for _ in range(5):
            garbled = bytearray(data)
            for index in chance.sample([i for i, byte in enumerate(data) if byte], 20):
                garbled[index] = chance.randrange(256)
            env.replace(name, garbled)
            json.dumps([finding.to_json() for finding in env.findings()])
        assert env.findings(hashes=True)
        env.replace(name, data)
