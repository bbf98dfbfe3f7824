"""`envfix install` and `setup.sh` with real uv and pip, on tiny wheels."""

import hashlib
import json
import os
import shutil
import signal
import sys
import sysconfig
import tarfile
import threading
from pathlib import Path

import pytest
import small_torch as small
from fake_nvidia import simulated_machine
from native import fatbin, library
from user import H100, UV

from envfix.system.files import tree

VERSION = f"3.{sys.version_info.minor}"
BASE_PYTHON = os.path.realpath(sys.executable)
CUDA_12 = {"torch": "2.10.0", "nvidia-cudnn-cu12": "9.10.2.21", "nvidia-nccl-cu12": "2.27.5"}
CUDA_13 = {"torch": "2.14.1", "nvidia-cudnn-cu13": "9.24.0.43", "nvidia-nccl-cu13": "2.30.7"}
SHELL_TOOLS = "sh dirname uname mktemp rm cat mkdir sed grep git".split()  # noqa: SIM905


def only_tools(user, **programs):
    """A PATH with the shell's basics and these programs, and nothing else."""
    folder = user.folder.parent / f"bin-{'-'.join(programs)}"
    folder.mkdir(exist_ok=True)
    for name, path in ({name: shutil.which(name) for name in SHELL_TOOLS} | programs).items():
        if not (folder / name).exists():
            (folder / name).symlink_to(path)
    return folder


def setup_sh(user, *arguments, path=None, **variables):
    path = path or only_tools(user, uv=UV, python3=BASE_PYTHON)
    return user.run("gpu-env/setup.sh", *arguments, PATH=path, ENVFIX_NO_VERIFY="1", **variables)


WITH_PIP = pytest.param("setup.sh with pip", marks=pytest.mark.slow)  # slow


@pytest.fixture(params=["envfix", "setup.sh with uv", WITH_PIP])
def install(request, user):
    def run(venv=".venv", **variables):
        if request.param == "envfix":
            return user.envfix("install", "--env", venv, "--no-verify", **variables)
        return setup_sh(user, venv, ENVFIX_INSTALLER=request.param.split()[-1], **variables)

    return run


# For steps that do not depend on the installer: pip is slow.
with_uv = pytest.mark.parametrize("install", ["envfix", "setup.sh with uv"], indirect=True)


@pytest.fixture(autouse=True)
def _locked(user, pypi):
    pypi.add_torch("2.10.0", "2.14.1")
    user.envfix("resolve", *H100, "torch==2.10.0").ok()


def site(user, venv=".venv"):
    return user.folder / venv / f"lib/python{VERSION}/site-packages"


def edit_plan(user, change):
    plan = json.loads(user.files()["plan.json"])
    change(plan)
    user.write("gpu-env/plan.json", json.dumps(plan))


@pytest.mark.slow
def test_shell_syntax_in_a_path_stays_text_or_is_refused(user, install):
    result = install("$(touch x)")
    if result.code:
        assert (result.code, "path cannot hold" in result.err) == (2, True)
    else:
        user.run("bash", "-c", result.out[result.out.index("source ") :]).ok()
    assert not (user.folder / "x").exists()


@pytest.mark.slow
def test_it_builds_the_venv_and_a_second_run_does_nothing(user, pypi, install):
    venv = "my env's"
    first = install(venv).ok()
    assert user.packages(venv) == CUDA_12
    activate = first.out[first.out.index("source ") :].strip()
    shown = user.run(
        "bash", "-c", f"{activate}; python -c 'import torch; print(torch.__version__)'"
    )
    assert shown.out == "2.10.0+cu128\n"
    before = {path: path.stat().st_mtime_ns for path in site(user, venv).rglob("*")}
    pypi.requests.clear()
    assert "already matches the lock" in install(venv).ok().err
    assert pypi.requests == []
    assert {path: path.stat().st_mtime_ns for path in site(user, venv).rglob("*")} == before


@pytest.mark.slow
def test_a_new_plan_replaces_its_own_packages_and_keeps_the_users(user, pypi, install):
    pypi.add("jupyter", "1.0")
    install().ok()
    user.run(UV, "pip", "install", "jupyter").ok()
    user.envfix("resolve", *H100, "torch==2.14.1").ok()
    install().ok()
    assert user.packages() == CUDA_13 | {"jupyter": "1.0"}
    assert (site(user) / "nvidia/nccl/lib/library.so").read_text() == "nvidia-nccl-cu13"


@pytest.mark.slow
def test_someone_elses_venv_loses_no_package_but_its_cpu_torch_is_replaced(
    user, pypi, pytorch, install
):
    pytorch.add_torch("2.10.0+cpu")
    pypi.add("tqdm", "1.0")
    user.run(UV, "venv", "--python", sys.executable).ok()
    user.run(UV, "pip", "install", "torch", "--default-index", f"{pytorch.url}/cpu").ok()
    user.envfix("resolve", *H100, "torch==2.10.0", "tqdm").ok()
    install().ok()
    user.envfix("resolve", *H100, "torch==2.10.0").ok()
    install().ok()
    assert user.packages() == CUDA_12 | {"tqdm": "1.0"}


def test_a_folder_that_is_not_a_venv_is_left_alone(user, install):
    user.write("data/results.csv", "1,2\n")
    result = install("data")
    assert (result.code, "is not a venv" in result.err) == (2, True)
    assert [path.name for path in (user.folder / "data").iterdir()] == ["results.csv"]


def test_a_venv_of_another_python_is_refused(user, install):
    user.write(".venv/pyvenv.cfg", "version_info = 3.8.1\n")
    result = install()
    assert (result.code, "Python 3.8" in result.err) == (2, True)


def test_too_little_disk_space_stops_it_before_anything_is_made(user, install):
    edit_plan(user, lambda plan: plan["packages"][0].update(size=10**16))
    result = install(ENVFIX_NO_SPACE_CHECK=None)
    assert (result.code, "GB free" in result.err) == (3, True)
    assert not (user.folder / ".venv").exists()


@pytest.mark.slow
def test_a_file_with_another_hash_is_not_installed(user, pypi, install):
    path = "/files/torch-2.10.0-py3-none-any.whl"
    pypi.pages[path] = pypi.pages[path].replace(b"cu128", b"cu129")
    result = install(UV_NO_CACHE="1")
    assert result.code == 3
    assert "torch" not in user.packages()


@pytest.mark.slow
def test_a_half_installed_venv_is_finished(user, install):
    install().ok()
    user.write(".venv/.envfix/pending.json", '{"format": 1, "packages": {"torch": true}}')
    for name in ("METADATA", "RECORD"):
        (site(user) / "torch-2.10.0.dist-info" / name).unlink()
    (site(user) / "torch/version.py").unlink()
    (site(user) / "nvidia/nccl/lib/library.so").unlink()
    (user.folder / ".venv/bin/python").unlink()
    install().ok()
    assert (site(user) / "nvidia/nccl/lib/library.so").exists()
    user.run(".venv/bin/python", "-c", "import torch").ok()


@pytest.mark.slow
@with_uv
def test_making_the_venv_again_keeps_what_was_added_to_its_activation(user, install):
    install().ok()
    with (user.folder / ".venv/bin/activate").open("a") as script:
        script.write("export MINE=kept\n")
    (user.folder / ".venv/bin/python").unlink()
    install().ok()
    assert user.run("sh", "-c", ". .venv/bin/activate; echo $MINE").out == "kept\n"


@pytest.mark.slow
@with_uv
def test_a_venv_that_is_moved_and_then_copied_is_mended(user, install):
    install().ok()
    with (user.folder / ".venv/bin/activate").open("a") as script:
        script.write("export MINE=kept\n")
    ask = '. "$0/bin/activate"; echo $MINE; python -c "import sys; print(sys.prefix)"; pip -V'
    for command, name in ((("mv", ".venv"), "it's moved"), (("cp", "-a", "it's moved"), "copy")):
        user.run(*command, name).ok()
        assert "already matches" not in install(name).ok().err
        mine, prefix, pip = user.run("sh", "-c", ask, name).ok().out.splitlines()
        assert (mine, prefix) == ("kept", str(user.folder / name))
        assert str(site(user, name)) in pip
        assert not [
            p
            for p in (user.folder / name).glob("bin/activate*")
            if p.suffix in ("", ".csh", ".fish", ".nu") and f"{user.folder}/.venv" in p.read_text()
        ]
    assert "already matches" in install("copy").ok().err


@pytest.mark.slow
def test_pip_is_mended_after_a_full_disk_and_freezes_as_a_version(user, install):
    install().ok()
    cut = site(user) / "pip/_internal/cli/main.py"
    cut.unlink()
    cut.touch()
    assert "already matches" not in install().ok().err
    user.run(".venv/bin/pip", "--version").ok()
    assert "pip==" in user.run(UV, "pip", "freeze").ok().out


def test_a_pip_that_was_installed_by_its_path_is_replaced(user):
    user.envfix("install", "--no-verify").ok()
    wheel = next(Path(os.__file__).parent.glob("ensurepip/_bundled/pip-*.whl"))
    user.run(UV, "pip", "install", "--reinstall", wheel).ok()
    user.envfix("install", "--no-verify").ok()
    assert "file://" not in user.run(UV, "pip", "freeze").ok().out


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@with_uv
def test_what_root_makes_in_another_users_project_is_theirs(user, install):
    shutil.rmtree(user.folder / "gpu-env")
    os.chown(user.folder, 1234, 5678)
    user.envfix("resolve", *H100, "torch==2.10.0").ok()
    install("envs/gpu").ok()
    assert {(p.lstat().st_uid, p.lstat().st_gid) for p in tree(user.folder)} == {(1234, 5678)}
    assert {path.lstat().st_uid for path in tree(user.env["UV_CACHE_DIR"])} <= {0}


@pytest.mark.slow
def test_a_python_whose_pyenv_shim_is_not_selected(user):
    shim = f'[ "$PYENV_VERSION" = {VERSION} ] && exec {BASE_PYTHON} "$@"; exit 127'
    for name in (f"python{VERSION}", "python3.13"):
        user.write(f"shims/{name}", f"#!/bin/sh\n{shim}\n").chmod(0o755)
    path = f"{user.folder / 'shims'}:{only_tools(user, uv=UV)}"
    user.envfix("install", "--no-verify", "--python", f"python{VERSION}", PATH=path).ok()
    setup_sh(user, "second", path=path).ok()
    chosen = user.envfix(
        "resolve", "--no-lock", "--json", *H100, "--python", "python3.13", PATH=path
    )
    assert chosen.ok().json["python"] == "3.13"


@pytest.mark.slow
def test_an_interrupted_install_can_be_run_again(user, pypi):
    asked, release = threading.Event(), threading.Event()
    pypi.before_answer = lambda path: (asked.set(), release.wait())
    process = user.start(sys.executable, "-m", "envfix", "install", UV_NO_CACHE="1")
    assert asked.wait(60)
    process.send_signal(signal.SIGTERM)
    process.communicate()
    release.set()
    assert (process.returncode, user.packages()) == (130, {})
    user.envfix("install", "--no-verify").ok()
    assert user.packages() == CUDA_12


@pytest.mark.slow
def test_git_and_local_requirements_are_installed_in_a_second_step(user, pypi, install):
    # A backend inside each project keeps the builds off the network.
    backend = Path(__file__).with_name("simulated_backend.py").read_text()
    for folder, name in (("my app", "app"), ("repo", "tool")):
        user.write(f"{folder}/backend.py", backend)
        user.write(
            f"{folder}/pyproject.toml",
            f'[project]\nname = "{name}"\nversion = "1.0"\ndependencies = ["tqdm"]\n'
            '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
        )
    git = ("git", "-C", "repo", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for step in (("init",), ("add", "."), ("commit", "-m", "one")):
        user.run(*git, *step).ok()
    commit = user.run(*git, "rev-parse", "HEAD").out.strip()
    pypi.add("tqdm", "1.0")
    user.write("r.txt", f"torch==2.10.0\n-e ./my app\ngit+{(user.folder / 'repo').as_uri()}\n")
    user.envfix("resolve", *H100, "-r", "r.txt").ok()
    user.run(*git, "commit", "--allow-empty", "-m", "two").ok()
    user.envfix("resolve", *H100, "-r", "r.txt", UV_NO_CACHE="1").ok()
    assert f"@{commit}\n".encode() in user.files()["requirements-source.txt"]
    install().ok()
    assert user.packages() == CUDA_12 | {"app": "1.0", "tool": "1.0", "tqdm": "1.0"}
    assert "already matches the lock" in install().ok().err
    moved = user.folder / "renamed"
    moved.mkdir()
    user.run("mv", ".venv", "gpu-env", "my app", moved).ok()
    user.folder = moved
    install().ok()
    assert "renamed" in (site(user) / "app-1.0.dist-info/direct_url.json").read_text()


@pytest.mark.slow
def test_nvrtc_is_put_within_cudnns_reach(user, pypi, install):
    pypi.add(
        "nvidia-cuda-nvrtc-cu12", "12.8.93", files={"nvidia/cuda_nvrtc/lib/libnvrtc.so.12": ""}
    )
    user.envfix("resolve", *H100, "torch==2.10.0", "nvidia-cuda-nvrtc-cu12").ok()
    install().ok()
    assert os.path.exists(site(user) / "nvidia/cudnn/lib/../../nvrtc/lib/libnvrtc.so.12")


@pytest.mark.slow
def test_files_that_belie_the_catalog_fail_the_install_before_the_smoke_test(user, pypi):
    wheel, *libraries = small.torch("2.6.0")
    other = small.Wheel("torch", "2.6.0", wheel.requires)
    shutil.copytree(wheel.folder / "torch", other.folder / "torch")
    other.library("torch/lib/libtorch_cuda.so", kernels=fatbin("sm_80"))
    for one in (other, *libraries):
        one.publish(pypi)
    result = user.envfix("resolve", *H100, "torch==2.6.0", "--install", "--json")
    assert (result.code, result.json["verdict"]) == (1, "failed")
    assert "libtorch_cuda.so` of torch has no kernels" in result.json["error"]["message"]
    assert "Smoke-testing" not in result.err


def test_a_plan_that_the_machine_does_not_fit_is_refused(user, tmp_path):
    machine = simulated_machine(tmp_path / "pod", [("Tesla P100-PCIE-16GB", "6.0")], "570.86.10")
    result = user.envfix("install", "--json", **machine)
    assert (result.code, result.json["findings"][0]["category"]) == (1, "arch-unsupported")
    assert user.envfix("install", "--gpu", "H100", "--driver", "520").code == 1
    assert not (user.folder / ".venv").exists()


def test_with_no_gpu_it_goes_on_and_says_so(user):
    result = user.envfix("install", "--no-verify", "--json").ok()
    assert "no-gpu" in [finding["rule"] for finding in result.json["findings"]]
    assert "verdict" not in result.json


@pytest.mark.slow
def test_a_plan_without_torch_is_not_failed_for_lacking_it(user, pypi):
    pypi.add("plain", "1.0")
    result = user.envfix("resolve", *H100, "plain", "--no-torch", "--install", "--json").ok()
    alone = user.run(".venv/bin/python", "gpu-env/smoke.py", "--json").ok()
    assert result.json["verdict"] == alone.json["verdict"] == "cpu-only"


@pytest.mark.slow
def test_an_install_that_fails_its_smoke_test_exits_1(user):
    result = user.envfix("resolve", *H100, "torch==2.10.0", "--install", "--json")
    assert (result.code, result.json["verdict"]) == (1, "failed")  # the tiny torch computes nothing
    assert result.json["torch"]["version"] == "2.10.0"


def test_resolve_with_install_goes_on_with_the_gpus_that_it_detected(user, tmp_path):
    machine = simulated_machine(tmp_path / "pod")
    result = user.envfix(
        "resolve", "torch==2.10.0", "--install", "--no-verify", "--json", **machine
    ).ok()
    assert result.json["hosts"][0]["gpus"][0]["capability"] == "9.0"
    assert "no-gpu" not in [finding["rule"] for finding in result.json["findings"]]
    assert user.packages() == CUDA_12


def test_leftovers_that_clash_with_the_plan_are_named(user, pypi):
    pypi.add("torchvision", "0.20.1")
    user.run(UV, "venv", "--python", sys.executable).ok()
    user.run(UV, "pip", "install", "torchvision", "nvidia-nccl-cu13").ok()
    said = user.envfix("install", "--no-verify").ok().err
    assert "torchvision 0.20.1 was built for another torch" in said
    assert "nvidia-nccl-cu12 2.27.5 and nvidia-nccl-cu13 2.30.7 own the same files" in said
    assert "nvidia-nccl-cu13 was already in the venv" in said


def test_a_leftover_that_does_not_load_is_named_once(user, pypi):
    for wheel in small.torch("2.6.0"):
        wheel.publish(pypi)
    small.Environment(user).add(small.torchvision("0.20.1"))
    found = user.json("resolve", *H100, "torch==2.6.0", "--install", "--no-verify")["findings"]
    (finding,) = [f for f in found if "torchvision" in f["summary"]]
    assert (finding["severity"], "already in the venv" in finding["summary"]) == ("warning", True)


def test_a_torch_that_is_there_and_fits_is_pointed_out(user):
    user.envfix("install", "--no-verify").ok()
    active = {"VIRTUAL_ENV": user.folder / ".venv"}
    said = user.envfix("resolve", *H100, "torch<2.15", "--upgrade", **active).ok().out
    assert "torch 2.10.0+cu128 is already installed" in said
    assert b"already" not in user.files()["plan.json"]
    for unfit in (("--gpu", "P100", "--driver", "570"), (*H100, "torch>=2.11")):
        assert "already" not in user.envfix("resolve", "--no-lock", *unfit, **active).ok().out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda plan: plan.update(format=99), "upgrade envfix"),
        (lambda plan: plan.pop("torch"), "'torch' is missing"),
        (lambda plan: plan["packages"][0].update(name="x\n--no-index"), "malformed"),
        (lambda plan: plan["packages"].pop(), "no longer agrees"),
    ],
)
def test_a_damaged_plan_is_refused(user, change, cause):
    edit_plan(user, change)
    result = user.envfix("install")
    assert (result.code, cause in result.err) == (2, True)


def test_a_plan_saved_on_windows_installs(user):
    for name in ("plan.json", "requirements.txt"):
        path = user.folder / "gpu-env" / name
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-16"))
    user.envfix("install", "--no-verify").ok()
    assert user.packages() == CUDA_12


@pytest.mark.slow
def test_setup_sh_fetches_uv_through_pips_index(user, pypi):
    marker = user.folder / "uv-ran"
    script = f"#!/bin/sh\n: >'{marker}'\nexec '{UV}' \"$@\"\n"
    pypi.add("uv", "1.0", files={"uv-1.0.data/scripts/uv": script})
    user.write("bin/python3", f"#!/bin/sh\nexec '{sys.executable}' \"$@\"\n").chmod(0o755)
    path = only_tools(user, python3=user.folder / "bin/python3")
    setup_sh(user, path=path, UV_DEFAULT_INDEX=None, PIP_INDEX_URL=pypi.url).ok()
    assert (user.packages(), marker.exists()) == (CUDA_12, True)


@pytest.mark.slow
def test_setup_sh_falls_back_on_pip_when_uv_cannot_be_had(user):
    result = setup_sh(user, path=only_tools(user, python3=BASE_PYTHON)).ok()
    assert (user.packages(), "Successfully installed" in result.err) == (CUDA_12, True)


@pytest.mark.slow
def test_on_a_pod_the_venv_takes_the_python_that_is_on_the_volume(user):
    volume, name = user.folder / "volume", f"python3.{sys.version_info.minor}"
    on_a_pod = (
        "import pathlib; from envfix.environment import locate; from envfix.cli.main import main; "
        f"locate._RUNPOD_VOLUME = pathlib.Path({str(volume)!r}); main()"
    )

    def install(venv):
        command = (sys.executable, "-c", on_a_pod, "install", "--no-verify", "--env", volume / venv)
        return user.run(*command, RUNPOD_POD_ID="pod").ok().err

    assert "could not put Python" in install("first")
    lasting = volume / ".python/cpython/bin" / name
    lasting.parent.mkdir(parents=True)
    lasting.symlink_to(os.path.realpath(sys.executable))
    assert "could not put Python" not in install("second")
    assert os.readlink(volume / "second/bin/python") == str(lasting)


@pytest.mark.slow
def test_a_missing_python_is_explained(user):
    user.envfix("resolve", *H100, "torch==2.14.1", "--python", "3.13").ok()
    edit_plan(user, lambda plan: plan.update(python="3.99"))
    script = user.files()["setup.sh"].decode().replace("version=3.13", "version=3.99")
    user.write("gpu-env/setup.sh", script)
    for result in (setup_sh(user), user.envfix("install")):
        assert (result.code, "no Python 3.99" in result.err) == (3, True)
    assert not (user.folder / ".venv").exists()


@pytest.mark.slow
def test_setup_sh_gets_a_missing_python_through_uv(user, pypi, tmp_path):
    """The mirror serves a copy of the running Python, which is hidden from PATH."""
    archive, skipped = (
        tmp_path / "python.tar.gz",
        {"site-packages", "test", "__pycache__", "idlelib"},
    )
    with tarfile.open(archive, "w:gz", compresslevel=0, dereference=True) as tar:
        for name in ("python", "python3", f"python{VERSION}"):
            tar.add(BASE_PYTHON, f"python/bin/{name}")
        tar.add(
            sysconfig.get_path("stdlib"),
            f"python/lib/python{VERSION}",
            filter=lambda i: None if skipped & {*Path(i.name).parts} or "config-" in i.name else i,
        )
        for shared in Path(sys.base_prefix, "lib").glob("libpython*.so.*"):
            tar.add(shared, f"python/lib/{shared.name}")
    pypi.pages["/python.tar.gz"] = archive.read_bytes()
    major, minor, patch = sys.version_info[:3]
    download = {
        **{"name": "cpython", "arch": {"family": "x86_64", "variant": None}, "os": "linux"},
        **{"libc": "gnu", "major": major, "minor": minor, "patch": patch, "prerelease": ""},
        "url": f"{pypi.origin}/python.tar.gz",
        "sha256": hashlib.sha256(archive.read_bytes()).hexdigest(),
        "variant": None,
    }
    listing = user.write("pythons.json", json.dumps({f"cpython-{VERSION}-test": download}))
    setup_sh(
        user,
        path=only_tools(user, uv=UV),
        UV_PYTHON_DOWNLOADS="automatic",
        UV_PYTHON_DOWNLOADS_JSON_URL=listing,
    ).ok()
    assert user.packages() == CUDA_12
    assert (user.folder / ".venv/bin/python").resolve().is_relative_to(tmp_path / "pythons")


def test_an_error_that_fix_cannot_cure_does_not_point_to_fix(user, pypi):
    codec = small.plain("torchcodec", "0.2.1")
    ffmpeg = library(user.folder / "elsewhere/libavutil.so.999")
    small.extension(codec.folder / "torchcodec/_C.so", "2.6.0", links=[ffmpeg])
    for wheel in (*small.torch("2.6.0"), codec):
        wheel.publish(pypi)
    result = user.envfix("resolve", *H100, "torch==2.6.0", "torchcodec", "--install", "--json")
    assert (result.code, "libavutil.so.999" in result.json["error"]["message"]) == (1, True)
    assert "envfix fix" not in result.json["error"]["hint"]


@with_uv
def test_the_overrides_of_the_project_shape_the_lock_and_leave_its_install_alone(
    user, pypi, install
):
    pypi.add_torch("2.16.0")
    for version in ("1.0", "2.0", "3.0"):
        pypi.add("jars", version)
    pypi.add("jam", "1.0", ["jars==1.0"])
    pypi.add("lids", "1.0")
    overrides = ["jars>=2,<3", "lids==1.0 ; extra == 'serve'", "torch==2.10.0"]
    user.write("pyproject.toml", f"[tool.uv]\noverride-dependencies = {json.dumps(overrides)}")
    pins = user.json("resolve", "jam", "lids", *H100, "--pypi-only", "--upgrade")["pins"]
    assert (pins["jars"], pins["lids"], pins["torch"]) == ("2.0", "1.0", "2.16.0")
    pypi.add("jars", "2.5")
    install().ok()
    assert user.packages() == pins
