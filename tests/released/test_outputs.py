"""Every command still gives the JSON and the exit code of commit 5ce96f8, wording aside."""

import json
import re

import pytest
import small_torch as small
from fake_index import ReleasePage
from fake_nvidia import H100 as H100_CARD
from fake_nvidia import simulated_machine
from logs.simulated import ECC, NO_KERNEL, OUT_OF_MEMORY, PEER_GONE, launcher, steps, traceback
from released.recordings import HERE
from released.simulated_engine import simulated_engine
from released.steps import host_file, on, record_flags, written  # noqa: F401

# What `detect` reads from the real machine under the simulated GPUs.
MACHINE = ("glibc", "musl", "shm_mib", "platforms", "system_cudnn")
PY = ("--python", "3.11")
NCCL = "nvidia/nccl/lib/libnccl.so.2"


def test_flags(recorded):
    commands = "detect resolve install verify check diagnose fix build pin".split()  # noqa: SIM905
    record_flags(recorded, "", *commands, "catalog show", "catalog update")
    assert re.fullmatch(r"envfix \d\S+\n", recorded.run("--version").ok().out)
    recorded("unknown-command", "mend")
    recorded("unknown-flag", "detect", "--gpus")


def test_detect(recorded, user, tmp_path):
    mig = ("NVIDIA A100-SXM4-80GB", "8.0", {"slices": ["1g.10gb"]})
    for step, machine, visible in (
        ("two-gpus", {"gpus": [H100_CARD] * 2}, None),
        ("one-hidden", {"gpus": [H100_CARD] * 2}, "1"),
        ("mig", {"gpus": [mig]}, None),
        ("no-gpu", {"gpus": []}, None),
        ("driver-mismatch", {"fault": "mismatch"}, None),
    ):
        variables = simulated_machine(tmp_path / step, **machine)
        result = recorded(step, "detect", varies=MACHINE, CUDA_VISIBLE_DEVICES=visible, **variables)
        if visible:
            recorded.keep("host.json", result.out)
    recorded("flags", "detect", *on("2x RTX 4090", "550.54.15"), "--glibc", "2.28")
    recorded("windows", "detect", *on("sm_89", "560.94"), "--os", "windows")
    recorded("preset", "detect", "--target", "kaggle")
    for name in ("table-550.txt", "collect-env.txt", "query.csv"):
        recorded(name, "detect", "--host", HERE.parent / "host/simulated" / name)
    recorded("unknown-gpu", "detect", "--gpu", "H1000")
    recorded("two-hosts", "detect", "--target", "kaggle", "--target", "colab")


@pytest.mark.slow
def test_resolve_without_a_lock(recorded, user):
    user.write("old.json", json.dumps({"format": 1, "gpus": ["V100"], "driver": "535"}))
    user.write("new.json", json.dumps({"format": 1, "gpus": ["H100"], "driver": "570"}))
    for step, arguments in {
        "h100": on("H100"),
        "v100": on("V100", "570"),
        "old-driver": (*on("A100", "470"), "torch<2.9"),
        "companions": (*on("RTX 5090", "575"), "torchvision", "torchaudio", "xformers"),
        "vllm": (*on("8x H100", "570"), "vllm"),
        "pypi-only": (*on("T4", "550"), "--pypi-only"),
        "local-version": (*on("A100"), "torch==2.7.1+cu118"),
        "advisory": (*on("H100"), "torch==2.5.0"),
        "cpu": ("--host", "host.json", "--cpu"),
        "windows": (*on("RTX 4090", "580.88"), "--os", "windows"),
        "aarch64": (*on("GH200"), "--arch", "aarch64"),
        "fleet": ("--host", "old.json", "--host", "new.json", "--glibc", "2.35"),
        "no-kernels": (*on("B200"), "torch==2.5.1"),
        "driver-too-old": (*on("H100", "450"), "torch>=2.6"),
        "wrong-pair": (*on("H100"), "torch==2.5.1", "torchvision==0.21.0"),
        "no-such-release": (*on("H100"), "torch==1.99"),
        "bad-requirement": (*on("H100"), "torch=="),
        "absent-file": (*on("H100"), "-r", "absent.txt"),
    }.items():
        recorded(step, "resolve", "--no-lock", *PY, *arguments)
    recorded("kaggle", "resolve", "--no-lock", "--target", "kaggle")


@pytest.mark.slow
def test_resolve(recorded, user, pypi, pytorch):
    pypi.add_torch("2.10.0", "2.16.0")
    pypi.add("tqdm", "4.66.0")
    pytorch.add_torch("2.7.1+cu118")
    user.write("requirements.txt", "torch\ntqdm>=4\n")
    resolve = ("resolve", *PY, "-r", "requirements.txt")
    recorded("lock", *resolve, *on("H100"))
    written(recorded, user, "gpu-env/plan.json")
    recorded.compare("files", dict.fromkeys(sorted(user.files()), True))
    pypi.add("tqdm", "4.67.0")
    recorded("lock-kept", *resolve, *on("H100"))
    recorded("upgrade", *resolve, *on("H100"), "--upgrade", "--index-url", pypi.url)
    recorded("torch-index", *resolve, *on("A100", "470"), "torch==2.7.1", "--out", "old")
    page = ReleasePage()
    page.add("2.8.3", "cu12torch2.8cxx11abiTRUE")
    pypi.add_torch("2.8.0")
    pypi.add("einops", "0.8.0")
    recorded.aliases[f"{page.origin}/"] = "<release page>/"
    flash = (*resolve, *on("H100"), "torch==2.8.0", "flash-attn==2.8.3", "--out", "flash")
    recorded("prebuilt-wheel", *flash, ENVFIX_FLASH_ATTN_WHEELS=page.url)
    page.close()
    recorded("absent-package", *resolve, *on("H100"), "absent")
    pypi.status = 403
    recorded("index-refuses", *resolve, *on("H100"), "--out", "other", UV_NO_CACHE="1")


@pytest.mark.slow
def test_images(recorded, user, pypi):
    pypi.add_torch("2.10.0")
    pypi.add("tqdm", "4.67.0")
    resolve = ("resolve", "torch==2.10.0", "tqdm", "--python", "3.12", "--pypi-only")
    for kind, arguments in {
        "docker": (*on("H100"), "--name", "team/train:1", "--base-image", "debian:12"),
        "runpod": on("2x RTX 4090"),
        "kaggle": (*on("T4"), "--name", "someone/entry", "--wheelhouse"),
    }.items():
        recorded(kind, *resolve, *arguments, "--format", kind, "--out", kind)
        files = json.loads(user.files(kind)["envfix-recipe.json"])["files"]
        written(recorded, user, f"{kind}/envfix-recipe.json", f"{kind}-recipe.json", files)
    written(recorded, user, "runpod/gpu-types.json", "gpu-types.json")
    written(recorded, user, "kaggle/wheelhouse/envfix-wheelhouse.json", "wheelhouse.json")
    with simulated_engine() as user.env["DOCKER_HOST"]:
        recorded("build", "build", "docker", "--no-verify")
        written(recorded, user, "docker/envfix-build.json", "build.json")
        flags = ("-t", "other:2", "--base-image", "debian:13", "--network", "host")
        recorded("build-flags", "build", "runpod", "--no-verify", *flags, "--build-arg", "A=1")
    recorded("no-engine", "build", "docker", DOCKER_HOST=f"unix://{user.folder}/absent")
    recorded("no-plan", "build", "absent")
    recorded("bad-tag", "build", "docker", "--tag", "A B")
    recorded("bad-format", *resolve, "--format", "zip")


@pytest.mark.slow
def test_install(recorded, user, pypi):
    pypi.add_torch("2.10.0")
    pypi.add("tqdm", "4.67.0")
    resolve = ("resolve", "torch==2.10.0", *on("H100"))
    recorded.run(*resolve, "tqdm").ok()
    for name in ("plan.json", "requirements.txt"):
        recorded.keep(f"gpu-env/{name}", user.files()[name].decode())
    recorded("first", "install", "--no-verify")
    written(recorded, user, ".venv/.envfix/installed.json", "venv-installed.json")
    recorded("again", "install", "gpu-env", "--env", ".venv", "--no-verify")
    recorded("resolve-and-install", *resolve, "--install", "--no-verify", varies=["python"])
    recorded("does-not-fit", "install", *on("H100", "470"))
    user.write("mine/notes.txt", "")
    recorded("not-a-venv", "install", "--env", "mine")
    recorded("no-plan", "install", "absent")
    recorded("contradiction", "install", "--no-verify", "--require-gpu")
    recorded.run(*resolve, "tqdm").ok()
    pypi.status = 403
    recorded("index-refuses", "install", "--no-verify", UV_NO_CACHE="1")
    written(recorded, user, ".venv/.envfix/pending.json", "venv-pending.json")


def test_verify(recorded, user):
    env = small.Environment(user)
    error = "libcudnn.so.9: cannot open shared object file: No such file or directory"
    (env.site / "torch.py").write_text(f"raise ImportError({error!r})")
    recorded("import-fails", "verify", "--env", ".venv", "--cpu", varies=["python"])
    sbatch = ("--sbatch", "--nodes", "4", "--gpus-per-node", "8", "--out", "job.sbatch")
    recorded("sbatch", "verify", "--env", ".venv", *sbatch, varies=["script"])
    recorded("no-environment", "verify", "--env", "absent")
    recorded("nodes-alone", "verify", "--nodes", "2")
    recorded("bad-timeout", "verify", "--timeout", "0")


@pytest.mark.slow
def test_check(recorded, user):
    env = small.Environment(user).add(*small.torch())
    check = ("check", "--env", ".venv")
    varies = ["pythons"]
    recorded("healthy", *check, *on("A100"), "--hashes", varies=varies)
    recorded("no-kernels", *check, *on("RTX 5090"), varies=varies)
    recorded("driver-too-old", "check", ".venv", *on("A100", "470"), varies=varies)
    shadow = small.nvjitlink("12.1.105").find("*.so.12").parent
    recorded("shadow", *check, *on("A100"), varies=varies, LD_LIBRARY_PATH=shadow)
    env.add(small.torchvision("0.21.0"), small.nccl("2.14.3", 11))
    recorded("clashes", *check, *on("A100"), varies=varies)
    wheel = small.torch()[0].path
    recorded("wheel", "check", wheel, *on("A100"), *PY, varies=["path"])
    recorded("wheel-no-kernels", "check", wheel, *on("B200"), *PY, varies=["path"])
    plan = recorded.run("resolve", "--no-lock", "torch==2.10.0", *PY, *on("H100"), "--json")
    user.write("plan.json", plan.out)
    recorded("plan", "check", "plan.json")
    recorded("plan-elsewhere", "check", "plan.json", *on("A100", "450"))
    user.write("requirements.txt", "torch==2.5.1\ntorchvision==0.20.1\n")
    recorded("requirements", "check", "requirements.txt", *PY, *on("H100"))
    recorded("requirements-no-kernels", "check", "requirements.txt", *PY, *on("B200"))
    recorded("absent", "check", "absent.whl")
    recorded("file-and-env", "check", "plan.json", "--env", ".venv")


@pytest.mark.slow
def test_diagnose(recorded, user):
    nvrtc = "ImportError: libcudnn.so.9: cannot open shared object file: No such file or directory"
    for step, (log, *flags) in {
        "no-kernels": (f"torch version: 2.5.1+cu124\n{traceback(NO_KERNEL)}", *on("5090", "575")),
        "out-of-memory": (traceback(OUT_OF_MEMORY),),
        "ranks": (traceback(PEER_GONE, "[rank0]: ") + traceback(ECC, "[rank1]: ") + launcher(1),),
        "library": (traceback(nvrtc),),
        "own-code": (traceback("KeyError: 'loss'"),),
        "no-failure": (steps(4),),
        "empty": ("",),
    }.items():
        user.write("crash.log", log)
        recorded(step, "diagnose", "crash.log", *flags)
    small.Environment(user).add(*small.torch())
    user.write("crash.log", traceback(NO_KERNEL))
    recorded("with-env", "diagnose", "crash.log", "--env", ".venv", *on("B200"))
    recorded("absent", "diagnose", "absent.log")
    recorded("two-forms", "diagnose", "crash.log", "--markdown")


def contents(root):
    """A venv's own files, with a name in place of the bytes of each library."""
    paths = (p for f in ("bin/activate", "lib/**/*", ".envfix/**/*") for p in root.glob(f))
    return {
        str(path.relative_to(root)): (
            f"a library of {path.stat().st_size} bytes" if data[:4] == b"\x7fELF" else data.decode()
        )
        for path in sorted(paths)
        if path.is_file() and not path.name.startswith("_virtualenv")
        for data in [path.read_bytes()]
    }


@pytest.mark.slow
def test_fix(recorded, user, pypi):
    for wheel in (*small.torch(), small.torchvision("0.20.1")):
        wheel.publish(pypi)
    env = small.Environment(user).add(*small.torch())
    user.write(".venv/bin/activate", "deactivate () {\n    :\n}\n")
    fix = ("fix", "--env", ".venv", "--no-verify", *on("A100"))
    varies = ["backup_bytes", "download_bytes"]
    recorded("healthy", *fix, "--yes")
    recorded("nothing-to-undo", *fix, "--undo")
    env.replace(NCCL, (env.site / NCCL).read_bytes()[:3000])
    recorded("dry-run", *fix, "--dry-run", varies=varies)
    recorded("not-agreed", *fix, varies=varies)
    before = contents(env.root)
    shadow = small.nvjitlink("12.1.105").find("*.so.12")
    user.write("toolkit/README", "").with_name(shadow.name).symlink_to(shadow)
    repair = (*fix, "-y", "--set", "NCCL_P2P_DISABLE=1")
    recorded("repair", *repair, varies=varies, LD_LIBRARY_PATH="toolkit")
    sample = json.dumps({"before": before, "after": contents(env.root)}, indent=1)
    recorded.keep("repaired-venv.json", sample + "\n")
    recorded("undo-dry-run", *fix, "--undo", "--dry-run")
    recorded("undo", *fix, "--undo")
    env.add(small.torchvision("0.21.0"))
    recorded("companion", *fix, "--yes", "--pypi-only", varies=varies)
    recorded("drop-backup", *fix, "--drop-backup", varies=varies)
    user.write("crash.log", traceback(OUT_OF_MEMORY))
    recorded("log", *fix, "--log", "crash.log", "--dry-run", varies=varies)
    recorded("contradiction", *fix, "--undo", "--drop-backup")
    recorded("no-environment", "fix", "--env", "absent")


@pytest.mark.slow
def test_pin(recorded, user, pypi, pytorch):
    pypi.add_torch("2.16.0")
    pypi.add("tqdm", "4.67.0")
    pytorch.add_torch("2.7.1+cu118")
    path = user.write("requirements.txt", "torch\ntqdm\n")
    pin = ("pin", *PY, *on("H100"))
    recorded("unpinned", *pin, "--check")
    recorded("diff", *pin, "--diff", "--offline", varies=["diff"])
    recorded("lock", *pin, "--lock", "--out", "locked", varies=["diff"])
    recorded.compare("requirements", re.findall(r"(?m)^[^#\s]+", path.read_text()))
    recorded("unchanged", *pin, "--upgrade")
    recorded("pinned", *pin, "--check")
    recorded("pinned-for-another", "pin", *PY, *on("V100", "570"), "--check")
    project = '[project]\nname = "a"\nversion = "1"\n[project.optional-dependencies]\n'
    user.write("a/pyproject.toml", project + 'gpu = ["torch<2.8"]\n')
    recorded("pyproject", "pin", "a", "--extra", "gpu", *PY, *on("A100", "470"), varies=["diff"])
    user.write("b/environment.yml", "dependencies:\n- python=3.11\n- pip:\n  - torch\n")
    recorded("conda", "pin", "b", *on("H100"), "--offline", varies=["diff"])
    user.write("c/requirements.txt", "torch<2.6\n")
    recorded("nothing-fits", "pin", "c", *PY, *on("B200"), "--offline")
    recorded("absent", *pin, "absent")
    recorded("contradiction", *pin, "--lock", "--offline")


def test_catalog(recorded, user, pypi, tmp_path):
    show = ("catalog", "show", "--os", "linux", "--arch", "x86_64")
    recorded("show", *show, "2.5.1", "--gpu", "5090", "--gpu", "A100")
    recorded("show-usual-gpus", *show, "2.10", "--pypi-only")
    recorded("show-nothing", *show, "1.99")
    recorded("show-bad-releases", *show, "newest")
    pypi.ranges = True
    pypi.add_torch("2.16.0")
    pypi.add_new_torch(tmp_path)
    tag = "cp311-cp311-manylinux_2_28_x86_64"
    pypi.add("torchvision", "9.0.0", ["torch==2.99.0"], tag=tag)
    user.env["ENVFIX_CATALOG"] = user.folder / "overlay"
    update, varies = ("catalog", "update", "--pypi-only"), ["received", "pythons"]
    recorded("update", *update, varies=varies)
    written(recorded, user, "overlay/catalog.json", "catalog.json", varies)
    recorded("update-again", *update, "--again", "2.99", varies=varies)
    recorded("show-overlay", *show, "2.99", "--gpu", "H100", varies=varies)
    pypi.status = 403
    recorded("index-refuses", *update)
    recorded("no-data-folder", *update, "--data", "absent")
