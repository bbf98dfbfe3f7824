"""The builder's parts, and what is read from a package's source."""

import ast
import collections
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from envfix.catalog.builds import builds
from envfix.extensions.inspection import SourceTraits, inspect_source
from envfix.extensions.parts.cache import cache_folder, made_once
from envfix.extensions.parts.jobs import parallel_jobs
from envfix.extensions.parts.running import first_error
from envfix.extensions.parts.sources import source_identity
from envfix.extensions.parts.wheels import read_record
from envfix.extensions.recipe import recipe_for, toolchain_for
from envfix.extensions.script import build_script
from envfix.model.host import Gpu, Host
from envfix.model.plan import Package
from envfix.model.recipe import BuildRecipe
from envfix.model.versions import MajorMinor

GB = 2**30


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return root


def recipe(name, torch, *capabilities):
    build = next(build for build in builds("linux", "x86_64") if build.name == torch)
    hosts = [Host(gpus=tuple(Gpu(c, MajorMinor.parse(c)) for c in capabilities))]
    return recipe_for(name, SourceTraits(), toolchain_for(build, build.pins, hosts), hosts, (), {})


def test_the_script_is_python_38_with_only_the_standard_library_and_no_name_twice():
    tree = ast.parse(build_script(), feature_version=(3, 8))
    imported, names = set(), collections.Counter()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            imported.add(getattr(node, "module", node.names[0].name).partition(".")[0])
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names[node.name] += 1
        elif isinstance(node, ast.Assign):
            names[ast.unparse(node.targets[0])] += 1
    assert imported <= sys.stdlib_module_names
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize(
    ("groups", "files", "jobs"),
    [
        ("0::/", {"memory.max": "max", "cpu.max": "max 100000"}, 20),
        ("0::/", {"memory.max": 10 * GB, "memory.current": 4 * GB}, 2),
        (
            "0::/",
            {
                "memory.max": 10 * GB,
                "memory.current": 4 * GB,
                "memory.stat": f"inactive_file {3 * GB}",
            },
            3,
        ),
        ("0::/job/step", {"job/memory.max": 2 * GB}, 1),
        ("0::/", {"cpu.max": "350000 100000"}, 4),
        ("4:memory:/docker/a", {"memory/memory.limit_in_bytes": 16 * GB}, 5),
        (
            "2:cpu,cpuacct:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": -1, "cpu,cpuacct/cpu.cfs_period_us": 9},
            20,
        ),
    ],
)
def test_jobs_keep_to_a_containers_limits(tmp_path, monkeypatch, groups, files, jobs):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    write(tmp_path, {"proc/meminfo": f"MemAvailable: {60 * 2**20} kB", "proc/self/cgroup": groups})
    write(tmp_path / "sys/fs/cgroup", files)
    assert parallel_jobs(3, tmp_path) == jobs


def test_a_pod_keeps_the_cache_on_its_volume(tmp_path, monkeypatch):
    monkeypatch.setattr("envfix.extensions.parts.cache._VOLUME", tmp_path)
    assert cache_folder({"RUNPOD_POD_ID": "a"}).is_relative_to(tmp_path)
    assert not cache_folder({}).is_relative_to(tmp_path)


def test_a_fetch_that_was_killed_starts_again(tmp_path):
    folder = write(tmp_path / "nvcc", {"half": ""})
    for name in ("first", "second"):
        made_once(folder, (folder / name).touch, print)
    assert {path.name for path in folder.iterdir()} == {"first", ".complete"}


@pytest.mark.parametrize(
    "line",
    [
        '/a/b.cu(12): error: identifier "FLT_MAX" is undefined',
        "a.cpp:3:10: fatal error: glm/glm.hpp: No such file or directory",
        "nvcc fatal   : Unsupported gpu architecture 'compute_120'",
        "/usr/bin/ld: cannot find -lcuda: No such file or directory",
    ],
)
def test_the_first_error_is_the_compilers(tmp_path, line):
    before = "g++ -Werror=format-security -c error.cpp\nerror: subprocess-exited-with-error\n"
    write(tmp_path, {"log": f"{before}  {line}\nb.cpp:1:1: error: later\nRuntimeError: failed\n"})
    assert first_error(tmp_path / "log") == line


@pytest.mark.parametrize(
    ("torch", "gpus", "targets"),
    [
        ("2.10.0+cu128", ("8.6", "9.0", "12.0"), "8.6;9.0;12.0"),
        ("2.0.1+cu117", ("8.9",), "8.6"),
        ("2.0.1+cu117", ("9.0",), "8.6+PTX"),
        ("2.10.0+cu128", ("12.1",), "12.0"),
    ],
)
def test_no_target_is_newer_than_the_builds_cuda(torch, gpus, targets):
    assert recipe("myop", torch, *gpus).variables["TORCH_CUDA_ARCH_LIST"] == targets


def test_flash_attn_gets_only_the_targets_that_it_knows():
    made = recipe("flash-attn", "2.10.0+cu128", "8.6", "8.9", "9.0")
    assert made.variables["FLASH_ATTN_CUDA_ARCHS"] == "80;90"
    assert "sm_80" in made.kernels["8.9 (sm_89)"].split()
    assert "sm_80" not in made.kernels["9.0 (sm_90)"].split()
    assert BuildRecipe.from_json(json.loads(json.dumps(made.to_json()))) == made
    with pytest.raises(ValueError, match="malformed"):
        replace(made, requires=("--index-url=elsewhere",))


@pytest.mark.parametrize(
    ("files", "needs_torch"),
    [
        ({"setup.py": "\ufeffimport torch.utils\r\n"}, True),
        ({"setup.py": "def f():\n from torch.utils.cpp_extension import CppExtension"}, True),
        ({"pyproject.toml": '[build-system]\nrequires = ["Torch>=2"]'}, True),
        ({"setup.py": "try:\n import torch\nexcept ImportError:\n pass", "jit.cu": ""}, False),
        ({"setup.py": "setup(install_requires=['torch'])"}, False),
        ({"setup.py": "print 'torch'", "pyproject.toml": "["}, False),
    ],
)
def test_which_builds_need_torch(tmp_path, files, needs_torch):
    assert inspect_source(write(tmp_path, files)).needs_torch == needs_torch


@pytest.mark.parametrize(
    ("script", "standards"),
    [
        ("if HIP_BUILD:\n flags = ['-std=c++17']\n# -std=c++14", set()),
        ("if torch.version.hip:\n pass\nelse:\n flags = '-O3 -std=c++17'", {"c++17"}),
        ("if not IS_ROCM:\n flags = ['-std=c++17']", {"c++17"}),
    ],
)
def test_only_the_standard_of_a_cuda_build_counts(tmp_path, script, standards):
    folder = write(tmp_path, {"setup.py": f"import torch\n{script}"})
    assert inspect_source(folder).standards == standards


def test_an_old_sdist_lists_its_requirements_apart(tmp_path):
    listing = "scipy\n\n[:sys_platform == 'win32']\nregex\n\n[test]\npytest\n"
    files = {"PKG-INFO": "Name: My_Op\nVersion: 2\n", "op.egg-info/requires.txt": listing}
    metadata = inspect_source(write(tmp_path, {"setup.py": "import torch", **files})).metadata
    assert (metadata.name, metadata.version) == ("my-op", "2")
    assert metadata.requires == (
        "scipy",
        "regex ; (sys_platform == 'win32')",
        "pytest ; extra == 'test'",
    )


def test_the_stored_record_of_a_build_opens(tmp_path):
    sample = Path(__file__).parents[1] / "formats/simulated-built-wheel-1.json"
    record = read_record(write(tmp_path, {"envfix-compiled.json": sample.read_text()}))
    assert Package.from_json(record["package"]).build.toolchain.targets == ("8.6",)


def test_a_build_tool_keeps_its_line_for_each_python(tmp_path):
    lines = ['numpy<2; python_version < "3.13"', 'numpy>=2; python_version >= "3.13"']
    write(tmp_path, {"pyproject.toml": f"[build-system]\nrequires = {['torch', *lines]}"})
    assert inspect_source(tmp_path).build_requires == tuple(lines)


@pytest.mark.parametrize("suffix", ["cuh", "hh", "hxx", "inc", "ipp", "tcc", "tpp"])
def test_an_edited_header_is_another_source(tmp_path, suffix):
    package = {"path": str(write(tmp_path, {f"csrc/op.{suffix}": "one"}))}
    before = source_identity(package)
    write(tmp_path, {f"csrc/op.{suffix}": "two"})
    assert source_identity(package) != before
