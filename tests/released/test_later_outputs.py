"""What commit 400ab74 added still gives that release's JSON and exit codes, wording aside."""

import json
import re
import sys

import pytest
import small_torch as small
from author import Author
from fake_index import DatedIndex
from native import fatbin
from released.recordings import RELEASE
from released.steps import host_file, on, record_flags, written  # noqa: F401
from simulated_extension import (
    add_build_tools,
    add_extension,
    add_torch_with_headers,
    simulated_toolkit,
)
from user import UV

OWN = ("--python", sys.executable)
RUN = (RELEASE or sys.executable, "-m", "envfix", "run")
SIGNATURES = """
import envfix, inspect, json
def described(function):
    found = {}
    for number, (name, one) in enumerate(inspect.signature(function).parameters.items()):
        place = number if one.kind == one.POSITIONAL_OR_KEYWORD else one.kind.name
        needed = one.default is one.empty and "VAR" not in one.kind.name
        found[name] = [place, repr(one.default)]
        found.setdefault("needs", []).extend([name] * needed)
    return found
print(json.dumps({name: described(getattr(envfix, name)) for name in envfix.__all__}))
"""


@pytest.fixture
def pypi():
    index = DatedIndex()
    index.release("jars", "1.0", "2022-01-01")
    index.release("jars", "2.0", "2023-01-01", "class Lid: ...")
    index.release("jars", "3.0", "2024-01-01")
    yield index
    index.close()


def test_later_flags(recorded):
    commands = "setup resolve install verify check diagnose run fix freeze diff build pin cache"
    record_flags(recorded, *commands.split(), "catalog show", "catalog update")


def test_signatures(recorded, user):
    """Each argument keeps its place and its default, and no function needs a new one."""
    printed = user.run(RELEASE or sys.executable, "-c", SIGNATURES).ok().json
    for name, arguments in printed.items():
        if RELEASE or name in recorded.steps:
            recorded.compare(name, arguments)


@pytest.mark.slow
def test_setup(recorded, user, pypi):
    pypi.release("pyyaml", "5.0", "2020-01-01", module="yaml")
    files = {
        "requirements_txt": "jars==3.0",
        "src__canning__train_py": "import yaml\nfrom canning import lids",
        "src__canning__lids_py": "from jars import Lid",
    }
    Author.commit(user, "2024-06-01", **files)
    setup = ("setup", *OWN, *on("H100"), "--pypi-only", "--no-verify")
    entry, varies = ("--entry", "src/canning/train.py"), ["python", "inputs"]
    recorded("adjusted", *setup, *entry, varies=varies)
    written(recorded, user, "gpu-env/plan.json", "project/plan.json", varies)
    recorded.keep("project/requirements.txt", user.files()["requirements.txt"].decode())
    recorded("again", *setup, *entry, varies=varies)
    recorded("overruled", *setup, *entry, "--with", "jars==1.0", varies=varies)
    recorded("no-such-entry", *setup, "--entry", "absent.py")
    recorded("no-such-folder", *setup, "absent")
    recorded("bad-date", *setup, "--as-of", "spring")


@pytest.mark.slow
def test_resolve_by_date_and_without_torch(recorded, user, pypi):
    resolve = ("resolve", "--python", "3.11", *on("A100"), "--pypi-only")
    recorded("torch-of-a-date", *resolve, "torchvision", "--as-of", "2023-04-15", "--no-lock")
    recorded("no-torch", *resolve, "jars", "--no-torch", "--as-of", "2023-04-15")
    written(recorded, user, "gpu-env/plan.json")
    recorded("nothing-to-lock", *resolve, "--no-torch")
    recorded("cuda-in-the-name", *resolve, *on("A100", "550"), "cupy-cuda13x", "--no-lock")


@pytest.mark.slow
def test_a_package_that_uses_cuda_without_torch(recorded, user, pypi):
    package = small.Wheel("ctranslate2", "4.99.0").text("ctranslate2/__init__.py", "")
    library = "ctranslate2.libs/libctranslate2-0.so.4"
    package.library(library, kernels=fatbin("sm_80"), text="libcublas.so.12")
    cublas = small.Wheel("nvidia-cublas-cu12", "12.9.9")
    for name in ("libcublas.so.12", "libcublasLt.so.12"):
        cublas.library(f"nvidia/cublas/lib/{name}")
    for wheel in (package, cublas):
        wheel.publish(pypi)
    user.env["ENVFIX_CATALOG"] = user.folder / "overlay"
    resolve = ("resolve", "ctranslate2", "--no-torch", *OWN, *on("A100"))
    varies = ["python", "hashes", "size"]
    recorded("install", *resolve, "--install", "--no-verify", varies=varies)
    written(recorded, user, "gpu-env/plan.json", "framework-plan.json", varies)
    written(recorded, user, "overlay/measured/ctranslate2-4.99.0-x86_64.json", "measured.json")
    (preloader,) = user.folder.glob(".venv/lib/*/site-packages/envfix_cuda_libraries.py")
    recorded.keep("preloader.txt", preloader.read_text())
    recorded("check", "check", "--env", ".venv", *on("A100"), varies=varies)
    recorded("no-kernels", "check", "--env", ".venv", *on("T4"), varies=varies)


@pytest.mark.slow
def test_an_extension_and_the_cache(recorded, user, pypi, tmp_path):
    add_torch_with_headers(pypi, "2.10.0")
    add_build_tools(pypi)
    add_extension(pypi, "myop")
    user.env["CUDA_HOME"] = simulated_toolkit(tmp_path / "cuda")
    varies = ["python", "hashes", "size", "requires", "bytes", "file", "parts"]
    resolve = ("resolve", "myop", "torch==2.10.0", *OWN, *on("H100"), "--pypi-only")
    recorded("lock", *resolve, "--build-env", "MYOP_FAST=1", varies=varies)
    written(recorded, user, "gpu-env/plan.json", "extension-plan.json", varies)
    recorded("install", "install", *on("H100"), "--no-verify", varies=varies)
    recorded("cache", "cache", varies=varies)
    recorded("clear", "cache", "--clear", varies=varies)
    recorded("secret", *resolve, "--build-env", "HF_TOKEN=1")


@pytest.fixture
def crashed(user):
    """A venv with jars 3.0, and a program that needs 2.0."""
    user.env["XDG_CACHE_HOME"] = user.folder / "cache"
    user.run(UV, "venv", *OWN).ok()
    user.run(UV, "pip", "install", "jars").ok()
    user.write("job.py", "from jars import Lid\n")
    user.write("crash.log", user.run(".venv/bin/python", "-B", "job.py").err)


@pytest.mark.slow
@pytest.mark.usefixtures("crashed")
def test_run_and_a_clash_of_versions(recorded, user):
    diagnose = ("diagnose", "crash.log", "--env", ".venv", *on("H100"))
    recorded("offline", *diagnose, varies=["python"])
    recorded("online", *diagnose, "--online", varies=["python"])
    for step, arguments in {
        "works": ("--", "python", "-c", "pass"),
        "own-exit-code": ("--", "python", "-c", "raise SystemExit(7)"),
        "fails": ("--", "python", "job.py"),
        "repairs": ("--fix", "--yes", "--no-verify", "--", "python", "job.py"),
    }.items():
        result = user.run(*RUN, *on("H100"), "--report", "report.json", *arguments)
        report = (user.folder / "report.json").read_text()
        report = json.loads(re.sub(r"/cache/envfix/[^\s\"]+", "/<log>", report))
        varies = ["python", "backup_bytes", "download_bytes"]
        recorded.compare(step, {"exit": result.code, "report": report}, varies)
    recorded.compare("no-such-program", user.run(*RUN, "--", "absent").code)


@pytest.mark.slow
@pytest.mark.usefixtures("crashed")
def test_freeze_and_diff(recorded, user, pypi):
    pypi.add_torch("2.10.0")
    user.run(UV, "pip", "install", "torch==2.10.0").ok()
    freeze = ("freeze", "--env", ".venv", "--pypi-only", *on("H100"))
    recorded("freeze", *freeze, varies=["python"])
    written(recorded, user, "gpu-env/plan.json", varies=["python"])
    recorded("same", "diff", "gpu-env/plan.json", ".venv", *on("H100"))
    user.write("frozen.txt", user.run(UV, "pip", "freeze").out)
    user.run(UV, "pip", "install", "jars==2.0").ok()
    recorded("moved", "diff", "frozen.txt", ".venv", *on("H100"))
    recorded("absent", "diff", "frozen.txt", "absent")
    recorded("no-environment", "freeze", "--env", "absent")
