"""What the releases wrote opens whole. The samples in `stored/` never change."""

import json
import shutil

import pytest
import small_torch as small
from native import record_line
from released.recordings import HERE, PYTHON, differences
from released.simulated_engine import simulated_engine
from user import H100

from envfix.environment.venv_steps import read_preloads
from envfix.model.plan import Plan

STORED = HERE / "stored"
LOCKED = {
    "torch": "2.10.0",
    "nvidia-cudnn-cu12": "9.10.2.21",
    "nvidia-nccl-cu12": "2.27.5",
    "tqdm": "4.67.0",
}


def sample(name):
    """The samples were written with Python 3.11."""
    text = (STORED / name).read_text().replace("/python3.11/", f"/python{PYTHON}/")
    return text.replace('"python": "3.11"', f'"python": "{PYTHON}"')


@pytest.fixture
def plan(user, pypi):
    pypi.add_torch("2.10.0")
    pypi.add("tqdm", "4.67.0")
    for name in ("gpu-env/plan.json", "gpu-env/requirements.txt"):
        user.write(name, sample(name))
    return json.loads(sample("gpu-env/plan.json"))


@pytest.mark.slow
def test_a_plan_is_checked_installed_and_keeps_its_versions(user, pypi, plan):
    assert not list(differences(plan["torch"], user.json("check", "gpu-env")["torch"]))
    user.envfix("install", "--no-verify").ok()
    assert user.packages() == LOCKED
    pypi.add("tqdm", "4.68.0")
    again = user.json("resolve", "torch==2.10.0", "tqdm", *H100)
    assert not list(differences(plan["packages"], again["packages"]))


def test_a_host_file_keeps_every_fact(user):
    stored = json.loads(sample("host.json"))
    read = user.json("detect", "--host", STORED / "host.json")
    facts = {key: stored[key] for key in stored.keys() - {"sources", "label", "findings"}}
    assert not list(differences(facts, read))


@pytest.mark.slow
def test_a_venvs_records_tell_what_is_installed_unfinished_and_ours_to_remove(user, plan):
    user.envfix("install", "--no-verify").ok()
    shutil.rmtree(user.folder / ".venv/.envfix")
    user.write(".venv/.envfix/owned", "")
    user.write(".venv/.envfix/installed.json", sample("venv-installed.json"))
    user.write(".venv/.envfix/pending.json", sample("venv-pending.json"))
    assert user.json("install", "--no-verify")["installed"] == ["tqdm"]
    user.write(".venv/.envfix/installed.json", sample("venv-installed.json"))
    flags = ("--install", "--no-verify")
    assert user.json("resolve", "torch==2.10.0", *H100, *flags)["removed"] == ["tqdm"]


@pytest.fixture
def repaired(user):
    """The files of a venv that the release repaired, and what they were before."""
    root, states = small.Environment(user).root, json.loads(sample("repaired-venv.json"))
    for name, text in states["after"].items():
        user.write(root / name, text)
    # The sample keeps no dates, and has a line of text for each library: neither is a later edit.
    (record,) = root.glob("lib/*/site-packages/nvidia_nccl*/RECORD")
    name = "nvidia/nccl/lib/libnccl.so.2"
    with record.open("a") as file:
        file.write(record_line(name, (record.parent.parent / name).read_bytes()))
    (root / ".envfix/repairs/1/done.json").touch()
    return root, states["before"]


@pytest.mark.parametrize("state", ["done", "placing"])
def test_a_repair_is_undone_from_its_journal(user, repaired, state):
    root, before = repaired
    journal = root / ".envfix/repairs/1/done.json"
    journal.rename(journal.with_stem(state))
    assert user.json("fix", "--env", root, "--undo")["status"] == "undone"
    assert {name: (root / name).read_text() for name in before} == before
    assert not (root / ".envfix/repairs").exists()


def test_an_activations_settings_outlast_the_next_repair(user):
    root = small.Environment(user).add(*small.torch()).root
    user.write(
        root / "bin/activate", json.loads(sample("repaired-venv.json"))["after"]["bin/activate"]
    )
    flags = ("--set", "NCCL_IB_DISABLE=1", "--yes", "--no-verify")
    user.envfix("fix", "--env", root, *H100, *flags).ok()
    script = '. "$0/bin/activate"; echo $NCCL_P2P_DISABLE $NCCL_IB_DISABLE $LD_LIBRARY_PATH'
    assert user.run("sh", "-c", script, root, LD_LIBRARY_PATH="toolkit:/kept").out == "1 1 /kept\n"


def test_an_overlay_gives_its_build_its_libraries_and_its_companion(user):
    user.env["ENVFIX_CATALOG"] = user.write("overlay/catalog.json", sample("catalog.json")).parent
    plan = user.json("resolve", *H100, "torchvision", "--no-lock", "--python", "3.11")
    assert (plan["pins"]["torch"], plan["pins"]["torchvision"]) == ("2.99.0", "9.0.0")
    assert plan["torch"]["libraries"]["NCCL"]["targets"] == "sm_80 sm_90 ptx_90"


@pytest.mark.parametrize(
    ("kind", "others"),
    [
        ("docker", {"envfix-build.json": "build.json"}),
        ("runpod", {"gpu-types.json": "gpu-types.json"}),
        ("kaggle", {"wheelhouse/envfix-wheelhouse.json": "wheelhouse.json"}),
    ],
)
def test_a_recipes_files_are_known_as_ours_and_replaced(user, plan, kind, others):
    record = json.loads(sample(f"{kind}-recipe.json"))
    user.write("gpu-env/envfix-recipe.json", sample(f"{kind}-recipe.json"))
    for name in record["files"]:
        user.write(f"gpu-env/{name}", "ARG BASE_IMAGE=debian:12\n")
    for name, source in others.items():
        user.write(f"gpu-env/{name}", sample(source))
    with simulated_engine() as user.env["DOCKER_HOST"]:
        built = user.json("build", "--no-verify")
    assert built["image"] == (record["image"] or f"gpu-env:{kind}-2.10.0-cu128")
    user.envfix("resolve", "torch==2.10.0", *H100, "--format", "docker").ok()
    left = user.files().keys() & record["files"].keys()
    assert left <= json.loads(user.files()["envfix-recipe.json"])["files"].keys()


@pytest.mark.parametrize("name", ["project/plan", "framework-plan", "extension-plan"])
def test_a_plan_of_format_2_keeps_every_value_and_is_checked(user, name):
    stored = json.loads(sample(f"{name}.json"))
    again = json.loads(json.dumps(Plan.from_json(stored).to_json()))
    assert (stored["format"], list(differences(stored, again))) == (2, [])
    assert user.json("check", user.write("plan.json", json.dumps(stored)))["kind"] == "plan"


@pytest.mark.slow
def test_a_projects_plan_gives_a_venv_in_which_the_project_imports(user, pypi):
    pypi.add("jars", "2.0", files={"jars/__init__.py": "class Lid: ..."})
    pypi.add("pyyaml", "5.0", files={"yaml/__init__.py": ""})
    for name in ("plan.json", "requirements.txt"):
        user.write(f"gpu-env/{name}", sample(f"project/{name}"))
    user.write("src/canning/lids.py", "from jars import Lid")
    user.envfix("install", "--no-verify").ok()
    user.run(".venv/bin/python", "-c", "import yaml, canning.lids").ok()


def test_a_preloader_tells_which_libraries_it_opens(tmp_path):
    (tmp_path / "envfix_cuda_libraries.py").write_text(sample("preloader.txt"))
    (tmp_path / "envfix_cuda_libraries.pth").write_text("import envfix_cuda_libraries\n")
    libraries = [f"nvidia/cublas/lib/lib{name}.so.12" for name in ("cublasLt", "cublas")]
    assert read_preloads(tmp_path) == {"ctranslate2": {"libraries": libraries, "on_cpu": False}}


def test_a_measured_release_is_judged_without_reading_its_wheel_again(user, pypi):
    pypi.add("ctranslate2", "4.99.0")  # this wheel has no GPU code, so only the sample can refuse
    measured = user.write(
        "overlay/measured/ctranslate2-4.99.0-x86_64.json", sample("measured.json")
    )
    user.env["ENVFIX_CATALOG"] = measured.parents[1]
    result = user.envfix("resolve", "ctranslate2", "--no-torch", *H100, "--json")
    assert (result.code, result.json["findings"][0]["rule"]) == (1, "no-kernel")
