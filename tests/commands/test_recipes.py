"""`resolve --format docker` and `runpod`, and `build`, as far as they need no engine."""

import json
import os
import shutil
import subprocess
import sys
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from fake_nvidia import simulated_machine
from simulated_extension import add_build_tools
from source_package import add_sdist
from user import H100, UV

from envfix.catalog.frameworks import library_wheels
from envfix.commands.build import BuildOptions, build
from envfix.errors import OutsideError
from envfix.recipes.build import pod_warning
from envfix.recipes.engine import Engine

DOCKER = ("resolve", *H100, "--python", "3.12", "--format", "docker")
AWKWARD = ["it's", 'a "b"', "$(touch ran)", "`touch ran`", "a\nRUN touch ran", "a b", "a\n", ""]


@pytest.fixture(autouse=True)
def indexes(pypi):
    pypi.add_torch("2.10.0", "2.14.1")
    pypi.add("extra", "1.0")


def rendered(user, name):
    return json.loads(user.files()[name])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["docker", "runpod", "kaggle"])
def test_the_same_inputs_give_the_same_bytes_and_the_scripts_pass_shellcheck(user, kind):
    odd = 'it\'s a "$(touch ran)"\nfolder'
    for out, seed in (("gpu-env", None), (odd, "1")):
        flags = ("--gpu", "H100", "--driver", "580", "--python", "3.12", "--pypi-only")
        user.envfix(
            "resolve", "extra", *flags, "--format", kind, "--out", out, PYTHONHASHSEED=seed
        ).ok()
    assert user.files(odd) == user.files()
    scripts = list((user.folder / "gpu-env").rglob("*.sh"))
    shellcheck = Path(sys.executable).with_name("shellcheck")
    checked = subprocess.run([shellcheck, *scripts], capture_output=True, text=True)
    assert (checked.stdout, checked.returncode, len(scripts) > 1) == ("", 0, True)
    assert not list(user.folder.rglob("ran"))


@pytest.mark.parametrize("text", AWKWARD)
def test_names_that_could_be_code_are_refused(user, text):
    for command in (
        (*DOCKER, f"--base-image={text}"),
        (*DOCKER, f"--name={text}"),
        (*DOCKER, f"extra{text or chr(10)}x y"),
        ("resolve", "--format", "kaggle", f"--name=someone/entry{text or '/'}"),
        ("build", f"--tag={text}"),
        ("build", f"--base-image={text}"),
    ):
        result = user.envfix(*command)
        assert (result.code, "no plan" in result.err) == (2, False), command
    assert not list(user.folder.iterdir())


@pytest.mark.slow
def test_a_gpus_name_stays_text(user):
    name = "NVIDIA H100 '$(touch ran)'\nEND_OF_CHECK\nRUN touch ran"
    host = {"format": 1, "gpus": [{"name": name, "capability": "9.0"}], "driver": "580"}
    path = user.write("host.json", json.dumps(host))
    for kind in ("runpod", "kaggle"):
        user.envfix("resolve", "--host", path, "--pypi-only", "--format", kind).ok()
        assert [file for file, data in user.files().items() if b"touch ran" in data] == [
            "plan.json"
        ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((*H100, "--wheelhouse"), "does not apply to `--format venv`"),
        ((*H100, "--base-image", "ubuntu"), "does not apply"),
        (("--format", "kaggle", "--wheelhouse", "--no-lock"), "needs a lock"),
        (("--format", "kaggle", "--target", "runpod-h100"), "not a notebook's machine"),
        (("--format", "docker", *H100, "--os", "windows"), "makes a Linux environment"),
        (("--format", "runpod", "--gpu", "GH200"), "not linux aarch64"),
    ],
)
def test_flags_that_do_not_go_together(user, arguments, cause):
    result = user.envfix("resolve", *arguments)
    assert (result.code, cause in result.err) == (2, True)


def test_an_image_is_locked_for_its_own_system_and_the_hosts_driver(user):
    old = {"format": 1, "gpus": [{"name": "NVIDIA A100"}], "driver": "580", "glibc": "2.17"}
    windows = {**old, "os": "windows", "glibc": None, "driver": "527.41"}
    for host, torch in ((old, "2.14.1"), (windows, None)):
        path = user.write("host.json", json.dumps(host))
        result = user.envfix("resolve", "--host", path, "--format", "docker", "--no-lock", "--json")
        (locked,) = result.ok().json["hosts"]
        assert (locked["os"], locked["glibc"]) == ("linux", "2.36")
        # 527.41 is past CUDA 12's floor on Linux, and short of it on Windows.
        assert result.json["torch"]["variant"].startswith("cu13" if torch else "cu11")


@pytest.mark.slow
def test_only_a_cuda_source_build_gets_a_toolkit(user, pypi):
    add_sdist(pypi, "plain")
    add_build_tools(pypi)
    for arguments, stages in (((), 1), (("plain",), 3), (("plain", "--toolkit"), 4)):
        said = user.envfix(*DOCKER, *arguments).ok().out
        assert ("pass `--toolkit`" in said, "the install builds" in said) == (stages == 3, False)
        dockerfile = user.files()["Dockerfile"].decode()
        assert (dockerfile.count("\nFROM "), "nvidia/cuda" in dockerfile) == (stages, stages == 4)
    assert "ARG BASE_IMAGE=python:3.12-slim-bookworm\n" in dockerfile


@pytest.mark.slow
def test_a_login_never_reaches_an_image(user, pypi):
    address = pypi.add("private", "1.0").replace("://", "://me:${MY_TOKEN}@")
    result = user.envfix(*DOCKER, f"private @ {address}", MY_TOKEN="hunter22")
    assert (result.code, "needs a login" in result.err) == (2, True)
    user.envfix(*DOCKER).ok()
    mirror, nowhere = pypi.url.replace("://", "://me:hunter22@"), f"unix://{user.folder}/none"
    result = user.envfix("build", UV_DEFAULT_INDEX=mirror, DOCKER_HOST=nowhere)
    assert (result.code, "history" in result.err, "hunter22" in result.text) == (2, True, False)


def test_the_pod_asks_for_what_the_build_runs_on(user):
    runpod = ("resolve", "--format", "runpod", "--pypi-only", "--name", "registry.test/me/env:1")
    user.envfix(*runpod, "--gpu", "2x RTX 4090").ok()
    pod, template = rendered(user, "pod.json"), rendered(user, "template.json")
    assert pod["gpu"] == {"id": "NVIDIA GeForce RTX 4090", "count": 2, "minCudaVersion": "12.0"}
    assert (pod["image"], pod["ports"], pod["startSsh"]) == (runpod[-1], ["22/tcp"], True)
    assert pod["mounts"]["persistent"]["path"] == "/workspace"
    assert {"12.4", "12.7", "12.8", "13.0"} <= set(template["allowedCudaVersions"])
    assert "11.8" not in template["allowedCudaVersions"]
    types = {
        row["id"]: row["minCudaVersion"] for row in rendered(user, "gpu-types.json")["gpu_types"]
    }
    assert (types["NVIDIA B200"], types["Tesla V100-SXM2-32GB"]) == ("12.8", "12.0")
    assert "NVIDIA B300 SXM6 AC" not in types

    user.envfix(*runpod, "--target", "runpod-h100", "--driver", "580", "--upgrade").ok()
    assert rendered(user, "pod.json")["gpu"]["id"] == "NVIDIA H100 80GB HBM3"
    assert min(rendered(user, "template.json")["allowedCudaVersions"]) == "13.0"
    assert b"V100" not in user.files()["gpu-types.json"]


@pytest.mark.parametrize(
    "base", ["nvidia/cuda:12.8.1-base-ubuntu24.04", "runpod/base:1.0.2-cu1281", "a/b:2-cuda12.8.1"]
)
def test_the_pod_asks_for_the_cuda_that_its_base_image_demands(user, base):
    flags = ("--format", "runpod", "--pypi-only", "--gpu", "4090", "--base-image", base)
    result = user.envfix("resolve", *flags, "--driver", "550", "--json").ok()
    assert "base-image-cuda" in [finding["rule"] for finding in result.json["findings"]]
    assert rendered(user, "pod.json")["gpu"]["minCudaVersion"] == "12.8"
    assert rendered(user, "template.json")["allowedCudaVersions"][0] == "12.8"
    types = rendered(user, "gpu-types.json")["gpu_types"]
    assert min(row["minCudaVersion"] for row in types) == "12.8"


@pytest.mark.parametrize(("demanded", "warned"), [("12.8", True), ("11.8", False)])
def test_build_warns_of_a_demand_that_the_bases_name_hides(user, demanded, warned):
    flags = ("--format", "runpod", "--pypi-only", "--gpu", "4090", "--base-image", "team/base:1")
    user.envfix("resolve", *flags).ok()
    variables = ["A=1", f"NVIDIA_REQUIRE_CUDA=cuda>={demanded} brand=tesla,driver>=470,driver<471"]
    engine = SimpleNamespace(inspect=lambda image: {"Config": {"Env": variables}})
    job = SimpleNamespace(folder=user.folder / "gpu-env", tag="mine")
    assert ("CUDA 12.8 or later" in pod_warning(engine, job)) == warned


def test_build_uses_the_current_docker_context(user, monkeypatch):
    socket = user.folder / "not-a-socket"
    settings = user.write("docker/config.json", '{"currentContext": "other"}').parent
    context = {
        "Name": "other",
        "Metadata": {},
        "Endpoints": {"docker": {"Host": f"unix://{socket}"}},
    }
    user.write(
        f"docker/contexts/meta/{sha256(b'other').hexdigest()}/meta.json", json.dumps(context)
    )
    monkeypatch.setenv("DOCKER_CONFIG", str(settings))
    for name in ("DOCKER_HOST", "DOCKER_CONTEXT"):
        monkeypatch.delenv(name, raising=False)
    asked = []

    def connect(self, base_url=None, **settings):
        asked.append(base_url)
        raise OSError("no engine")

    monkeypatch.setattr("docker.APIClient.__init__", connect)
    with pytest.raises(OutsideError, match="no Docker engine answers"):
        Engine(print)
    assert asked == [f"unix://{socket}"]


def test_an_extension_compiled_for_one_gpu_narrows_the_types(user, pypi):
    add_sdist(pypi, "mamba_ssm")
    add_build_tools(pypi)
    flags = ("--format", "runpod", "--target", "runpod-h100", "--pypi-only")
    user.envfix("resolve", "mamba-ssm", *flags).ok()
    types = [row["id"] for row in rendered(user, "gpu-types.json")["gpu_types"]]
    assert {name.split()[1] for name in types} == {"H100", "H200"}


@pytest.mark.slow
def test_a_users_own_dockerfile_is_neither_replaced_nor_removed(user):
    user.envfix("resolve", *H100).ok()
    user.write("gpu-env/Dockerfile", "mine")
    user.envfix("resolve", *H100).ok()
    before = user.files()
    result = user.envfix(*DOCKER)
    assert (result.code, "would be overwritten" in result.err) == (2, True)
    assert (user.files(), before["Dockerfile"]) == (before, b"mine")


@pytest.mark.slow
def test_an_edited_file_is_set_aside_and_another_formats_files_go(user):
    user.envfix("resolve", *H100, "--python", "3.12").ok()
    plain = set(user.files())
    user.envfix(*DOCKER).ok()
    user.write("gpu-env/Dockerfile", "edited")
    assert "your version is now" in user.envfix(*DOCKER, "extra").ok().err
    user.envfix("resolve", *H100, "--python", "3.12").ok()
    (kept,) = set(user.files()) - plain
    assert (user.files()[kept], (user.folder / "gpu-env/image").exists()) == (b"edited", False)


@pytest.mark.slow
def test_a_manifest_cannot_name_files_outside_its_folder(user):
    user.envfix(*DOCKER).ok()
    manifest = rendered(user, "envfix-recipe.json") | {"files": {"../mine": ""}}
    user.write("gpu-env/envfix-recipe.json", json.dumps(manifest))
    mine = user.write("mine", "kept")
    assert (user.envfix(*DOCKER).code, mine.read_text()) == (2, "kept")


@pytest.mark.slow
def test_build_without_an_engine_or_a_dockerfile(user):
    nowhere = f"unix://{user.folder}/none"
    user.envfix("resolve", *H100).ok()
    result = user.envfix("build", DOCKER_HOST=nowhere)
    assert (result.code, "--format docker" in result.err) == (2, True)
    user.envfix(*DOCKER).ok()
    result = user.envfix("build", "--json", DOCKER_HOST=nowhere)
    assert result.code == 3
    assert result.json["error"]["message"].endswith("/none`: No such file or directory")


@pytest.mark.slow
def test_setup_sh_refuses_a_machine_that_does_not_fit_before_it_downloads(user, pypi, tmp_path):
    user.envfix("resolve", *H100).ok()
    tools = tmp_path / "tools"
    tools.mkdir()
    (tools / "uv").symlink_to(UV)
    old = simulated_machine(tmp_path / "old", driver="570.86.10")
    old["PATH"] = os.pathsep.join([str(tools), str(Path(shutil.which("sed")).parent), "/bin"])
    old |= {"ENVFIX_PYTHON": sys.executable, "ENVFIX_NO_VERIFY": "1"}
    pypi.requests.clear()
    result = user.run("gpu-env/setup.sh", **old)
    assert (result.code, "needs driver 580 or later, not 570.86.10" in result.err) == (1, True)
    assert (pypi.requests, (user.folder / ".venv").exists()) == ([], False)
    user.run("gpu-env/setup.sh", ENVFIX_NO_HOST_CHECK="1", **old).ok()
    assert user.packages()["torch"] == "2.14.1"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("requirements", "required"),
    [(["extra"], True), (["extra", "--no-torch"], False), (["cupy-cuda12x", "--no-torch"], True)],
)
def test_a_pod_requires_a_gpu_only_if_the_smoke_test_can_use_one(
    user, pypi, requirements, required
):
    pypi.add("cupy-cuda12x", "13.6.0")
    for library in library_wheels(12).values():
        pypi.add(library.package, library.specifier.strip("=*") + "9.9")
    user.envfix("resolve", *H100, *requirements).ok()
    assert (b"--require-gpu" in user.files()["setup.sh"]) == required


@pytest.mark.slow
def test_a_plan_without_gpu_packages_passes_on_a_pod_and_on_kaggle(user):
    python = ("--python", f"3.{sys.version_info.minor}")
    user.envfix("resolve", "extra", "--no-torch", "--format", "kaggle", *python).ok()
    rented = {"KAGGLE_KERNEL_RUN_TYPE": "Batch", "ENVFIX_PYTHON": sys.executable}
    user.run("gpu-env/setup.sh", **rented).ok()
    shutil.copy(user.folder / "gpu-env/smoke.py", user.folder / "gpu-env/image")
    test = "import notebook_setup; notebook_setup.smoke_test()"
    user.run(".venv/bin/python", "-c", test, PYTHONPATH="gpu-env/image", **rented).ok()


def test_build_says_why_the_gpus_that_it_passed_on_were_not_tested(user, monkeypatch):
    user.envfix(*DOCKER, "extra", "--no-torch").ok()
    report = json.dumps({"format": 1, "verdict": "cpu-only", "checks": []})
    engine = Mock(is_local=False, run=lambda image, command, gpus: (0, report))
    engine.inspect.return_value = {"Os": "linux", "Architecture": "amd64", "Id": "a", "Size": 1}
    monkeypatch.setattr("envfix.commands.build.Engine", lambda progress: engine)
    result = build(BuildOptions(user.folder / "gpu-env"))
    assert result.to_json()["hint"] == (
        "no GPU was tested: the image has no package that the smoke test can run on a GPU"
    )
