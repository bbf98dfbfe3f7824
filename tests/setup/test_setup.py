"""`envfix setup` and `resolve --as-of`, with real uv and real venvs, on a simulated index."""

import json
import shutil
import sys

import pytest
from author import Author
from fake_index import DefaultIndex
from source_package import add_sdist, source_files
from user import H100

OWN = ("--python", sys.executable)
RTX_5090 = ("--gpu", "RTX 5090", "--driver", "580")
A100 = ("--gpu", "A100", "--driver", "580")
BODY = "open('ran', 'w').close()\n"


def statuses(result):
    return {check["name"]: check["status"] for check in result.json["imports"]}


def changes(result):
    return {change["package"]: (change["from"], change["to"]) for change in result.json["changes"]}


@pytest.fixture
def jars(pypi):
    """`Lid` came in 2.0, and went in 3.0."""
    pypi.release("jars", "1.0", "2022-01-01")
    pypi.release("jars", "2.0", "2023-01-01", "class Lid: ...")
    pypi.release("jars", "2.1", "2023-06-01", "class Lid: ...")
    pypi.release("jars", "3.0", "2024-01-01")


@pytest.mark.slow
def test_a_project_gets_the_releases_of_its_date_and_its_undeclared_imports(author, pypi, jars):
    pypi.release("pyyaml", "5.0", "2020-01-01", module="yaml")
    author.commit(
        "2023-03-01",
        requirements_txt="jars",
        train_py=f"import yaml, tools\n{BODY}",
        tools_py="from jars import Lid",
    )
    result = author.setup(*OWN).ok()
    assert author.packages() == {"jars": "2.0", "pyyaml": "5.0"}
    assert (result.json["as_of"], result.json["torch"]) == ("2023-03-01", None)
    assert (statuses(result), changes(result)) == ({"train.py": "pass"}, {"pyyaml": (None, "5.0")})
    left = author.run("git", "status", "--porcelain").out.split()
    assert left == ["??", "gpu-env/"]  # no script ran, and no file changed

    files, asked = author.files(), len(pypi.requests)
    again = author.setup(*OWN).ok()
    assert (author.files(), len(pypi.requests), again.json["installed"]) == (files, asked, [])
    assert statuses(again) == {"train.py": "pass"}


@pytest.mark.slow
def test_a_failed_import_moves_its_package_to_the_nearest_release_with_the_name(author, jars):
    author.commit("2024-06-01", requirements_txt="jars==3.0", train_py="from jars import Lid")
    result = author.setup(*OWN).ok()
    assert changes(result) == {"jars": ("3.0", "2.1")}
    assert "requirements.txt:1" in result.json["changes"][0]["reason"]
    assert json.loads(author.files()["plan.json"])["pins"] == author.packages() == {"jars": "2.1"}


@pytest.mark.slow
def test_a_with_flag_holds_even_where_it_repeats_a_pin_that_the_plan_moved(author, jars):
    author.commit("2024-06-01", requirements_txt="jars==3.0", train_py="from jars import Lid")
    author.setup(*OWN).ok()
    result = author.setup(*OWN, "--with", "jars==3.0")
    assert (result.code, author.packages()) == (1, {"jars": "3.0"})


@pytest.mark.slow
def test_a_with_flag_for_another_system_leaves_the_plan_in_force(author, pypi, jars):
    author.commit("2023-03-01", requirements_txt="jars", train_py="import jars")
    flags = (*OWN, "--with", "jars==1.0; sys_platform == 'win32'")
    author.setup(*flags).ok()
    asked = len(pypi.requests)
    author.setup(*flags).ok()
    assert (author.packages(), len(pypi.requests)) == ({"jars": "2.0"}, asked)


@pytest.mark.slow
def test_a_with_flag_for_this_system_outranks_the_projects_pin(author, jars):
    author.commit("2024-06-01", requirements_txt="jars==3.0", train_py="import jars")
    result = author.setup(*OWN, "--with", "jars==1.0; sys_platform == 'linux'").ok()
    assert (author.packages(), changes(result)) == ({"jars": "1.0"}, {"jars": ("3.0", "1.0")})


@pytest.mark.slow
def test_a_project_whose_requirements_are_all_for_another_system_needs_no_package(author):
    requirements = "pywin32; sys_platform == 'win32'"
    author.commit("2023-03-01", requirements_txt=requirements, train_py="import os")
    result = author.setup(*OWN).ok()
    assert (statuses(result), result.json["pins"]) == ({"train.py": "pass"}, {})


@pytest.mark.slow
def test_the_screen_names_a_replaced_requirement_once(author, pypi):
    pypi.release("scikit-learn", "1.0", "2022-01-01", module="sklearn")
    author.commit("2023-03-01", requirements_txt="sklearn", train_py="import sklearn")
    screen = author.envfix("setup", "--pypi-only", "--no-verify", *H100, *OWN).ok().out
    assert "Changed   sklearn -> scikit-learn: requirements.txt:1 asks for `sklearn`" in screen


@pytest.mark.slow
def test_a_package_that_moves_twice_is_shown_from_where_it_began(author, pypi):
    for version, year, code in (
        ("1.0", 2021, "a = b = 1"),
        ("2.0", 2022, "a = 1"),
        ("3.0", 2023, ""),
    ):
        pypi.release("jars", version, f"{year}-01-01", code)
    script = "from jars import a\nfrom jars import b"
    author.commit("2024-06-01", requirements_txt="jars", train_py=script)
    assert changes(author.setup(*OWN).ok()) == {"jars": ("3.0", "1.0")}


@pytest.mark.slow
def test_the_date_never_costs_a_project_that_works_today(author, pypi):
    pypi.release("jars", "1.0", "2022-01-01", "raise RuntimeError('expired')")
    pypi.release("jars", "2.0", "2024-01-01")
    author.commit("2023-01-01", requirements_txt="jars", train_py="import jars")
    assert author.setup(*OWN).ok().json["pins"] == {"jars": "2.0"}


@pytest.mark.slow
@pytest.mark.parametrize(("script", "jars_version"), [("import jars", "3.0"), ("", "2.1")])
def test_a_requirement_that_no_program_imports_moves_only_what_the_project_does_not_use(
    author, pypi, jars, script, jars_version
):
    pypi.release("jam", "1.0", "2023-02-01", "from jars import Lid", requires=["jars"])
    author.commit("2024-06-01", requirements_txt="jam", train_py=script)
    result = author.setup(*OWN).ok()
    assert author.packages() == {"jam": "1.0", "jars": jars_version}
    warned = "requirement-import" in [finding["rule"] for finding in result.json["findings"]]
    assert warned == bool(script)


@pytest.mark.slow
def test_a_version_that_a_script_asserts_is_installed_and_proved(author, pypi):
    for version, day in (("0.3.2", "2020-12-01"), ("0.4.12", "2021-07-01")):
        pypi.release("timm", version, day, f"__version__ = '{version}'")
    author.commit("2022-01-01", train_py='import timm\nassert timm.__version__ == "0.3.2"')
    assert author.setup(*OWN).ok().json["pins"] == {"timm": "0.3.2"}
    result = author.setup(*OWN, "--with", "timm==0.4.12")
    assert result.code == 1
    detail = '`assert timm.__version__ == "0.3.2"` fails (train.py:2)'
    assert result.json["imports"][0]["detail"] == detail
    assert result.json["findings"][0]["fix"]["text"].endswith("change train.py:2")


def test_where_no_release_works_the_line_is_named(author, jars):
    author.commit(
        "2023-03-01", requirements_txt="jars", train_py="\nfrom jars import Cork", demo_py=""
    )
    result = author.setup(*OWN)
    assert (result.code, result.json["verdict"]) == (1, "failed")
    assert statuses(result) == {"demo.py": "pass", "train.py": "fail"}
    fix = result.json["findings"][0]["fix"]["text"]
    assert "train.py:2" in fix
    assert "requirements.txt:1" in fix
    assert author.packages() == {"jars": "2.0"}


@pytest.mark.slow
def test_an_unknown_import_is_named_and_never_guessed(author, pypi):
    pypi.release("my-utils", "1.0", "2020-01-01")
    author.commit("2023-03-01", train_py="import my_utils")
    result = author.setup(*OWN)
    assert result.code == 1
    assert "--with my_utils" in result.json["findings"][0]["fix"]["text"]
    assert not pypi.requests
    author.setup(*OWN, "--with", "my_utils").ok()


def test_a_module_under_the_name_that_conda_gives_it_gets_its_line_named(author):
    author.commit("2023-03-01", train_py="\nimport ruamel_yaml as yaml")
    result = author.setup(*OWN)
    assert result.code == 1
    fix = result.json["findings"][0]["fix"]["text"]
    assert "`ruamel_yaml` to `ruamel.yaml` at train.py:2" in fix


def test_each_kind_of_failure_is_told_apart(author):
    failing = {
        "gpu": "raise RuntimeError('Found no NVIDIA driver on your system.')",
        "data": "open('weights/model.pt')",
        "hidden": "open('weights/model.pt')\nimport absent_module",
        "gl": "import ctypes; raise ImportError('libGL.so.1: cannot open shared object file')",
        "crash": "import os; os.abort()",
    }
    files = {f"run_{name}_py": f"import lib_{name}" for name in failing}
    author.commit(
        "2026-12-01", **files, **{f"lib_{name}_py": code for name, code in failing.items()}
    )
    result = author.setup(*OWN, "--as-of", "latest", "--format", "docker")
    expected = {"gpu": "skip", "data": "skip", "hidden": "fail", "gl": "fail", "crash": "fail"}
    assert statuses(result) == {f"run_{name}.py": status for name, status in expected.items()}
    assert result.code == 1
    assert "sudo apt-get install -y libgl1" in result.out
    assert b"libgl1" in author.files()["Dockerfile"]


@pytest.mark.slow
def test_an_import_that_hangs_is_ended(author):
    author.commit("2023-01-01", train_py="import slow", slow_py="import time; time.sleep(600)")
    result = author.setup(*OWN, "--as-of", "latest", ENVFIX_IMPORT_TIMEOUT="1")
    assert result.code == 1
    assert "within 1 s" in result.json["imports"][0]["detail"]


@pytest.mark.slow
def test_the_project_is_installed_and_its_folder_rebuilds_the_venv(author, jars):
    for name, text in source_files("demo").items():
        author.write(
            name, text.replace('version = "1.0"', 'version = "1.0"\ndependencies = ["jars"]')
        )
    author.commit(
        "2023-03-01",
        README_md="`python tools/fit.py`",
        tools__fit_py="import lib.model",
        lib__model_py="from jars import Lid",
    )
    author.setup(*OWN).ok()
    shutil.rmtree(author.folder / ".venv")
    author.run("sh", "gpu-env/setup.sh", ENVFIX_NO_HOST_CHECK="1", ENVFIX_NO_VERIFY="1").ok()
    assert author.packages() == {"jars": "2.0", "demo": "1.0"}
    author.run(".venv/bin/python", "tools/fit.py").ok()


def test_the_versions_of_a_lock_are_kept(author, jars):
    toml = '[project]\nname = "demo"\ndependencies = ["jars"]\n'
    author.commit(
        "2024-06-01",
        pyproject_toml=toml,
        train_py="import jars",
        uv_lock='[[package]]\nname = "jars"\nversion = "2.0"\n',
    )
    assert author.setup(*OWN).ok().json["pins"] == {"jars": "2.0"}


@pytest.mark.slow
def test_a_build_that_fails_gives_way_to_the_nearest_wheel(author, pypi):
    add_sdist(pypi, "glue", first="raise SystemExit('error: no compiler')")
    pypi.release("glue", "2.0", "2025-01-01")
    pypi.release("glue", "3.0", "2026-01-01")
    author.commit("2021-01-01", requirements_txt="glue", train_py="import glue")
    assert changes(author.setup(*OWN).ok()) == {"glue": ("1.0", "2.0")}


def test_a_pin_beyond_the_index_is_refused_with_its_line(author, jars):
    author.commit("2023-03-01", requirements_txt="jars==9", train_py="import jars")
    result = author.setup(*OWN)
    assert result.code == 1
    assert "requirements.txt:1" in result.out


@pytest.mark.parametrize(
    ("host", "day", "torch"),
    [
        (A100, "2023-06-01", "2.0.1"),
        (A100, "2022-01-01", "1.13.0"),
        (RTX_5090, "2023-06-01", "2.8.0"),
    ],
)
def test_torch_is_that_of_the_date_or_the_nearest_later_that_fits(author, host, day, torch):
    flags = ("--no-lock", "--pypi-only", "--python", "3.10", "--as-of", day)
    assert author.json("resolve", *host, *flags)["torch"]["version"] == torch


@pytest.mark.slow
def test_the_gpu_moves_a_pinned_torch_and_what_it_needs_as_little_as_it_can(author, pypi, jars):
    pypi.add_torch("2.0.1", "2.9.1")
    pypi.add_torch("2.8.0", requires=["jars>=2.1"])
    author.commit("2023-05-20", requirements_txt="torch==2.0.1", train_py="import torch, absent")
    result = author.setup(*OWN, host=RTX_5090)
    assert changes(result) == {"torch": ("2.0.1", "2.8.0"), "jars": ("2.0", "2.1")}


@pytest.mark.slow
def test_a_failed_build_is_not_blamed_for_a_torch_that_the_gpu_moved(author, pypi, monkeypatch):
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    broken = {"pyproject.toml": system, "backend.py": "raise RuntimeError('no headers')"}
    monkeypatch.setattr("source_package.source_files", lambda *_: broken)
    pypi.add_torch("2.0.1", "2.8.0")
    add_sdist(pypi, "glue")
    pypi.release("glue", "1.1", "2025-12-01")
    author.commit("2023-05-20", requirements_txt="torch==2.0.1\nglue", train_py="import absent")
    result = author.setup(*OWN, host=RTX_5090)
    reasons = {change["package"]: change["reason"] for change in result.json["changes"]}
    assert changes(result) == {"torch": ("2.0.1", "2.8.0"), "glue": ("1.0", "1.1")}
    assert "RTX 5090" in reasons["torch"]


def test_as_of_takes_the_oldest_that_is_left_and_a_slightly_later_wheel(author, pypi, jars):
    pypi.day = "2021-01-01"
    add_sdist(pypi, "glue")
    for version, day in (("1.1", "2021-09-01"), ("1.2", "2021-12-01")):
        pypi.release("glue", version, day, tag="py3-none-manylinux_2_17_x86_64")
    plan = author.json(
        "resolve", "jars", "glue", "--no-torch", "--as-of", "2021-06-01", *H100, *OWN
    )
    assert (plan["as_of"], plan["pins"]) == ("2021-06-01", {"jars": "1.0", "glue": "1.1"})


def test_without_upload_times_the_catalog_dates_torch(author):
    index = DefaultIndex()
    index.add_torch("2.5.1", "2.6.0")
    index.add("jars", "3.0")
    flags = ("--as-of", "2024-12-01", "--pypi-only", "--index-url", index.url)
    plan = author.json("resolve", "jars", *H100, *OWN, *flags)
    index.close()
    assert (plan["pins"]["torch"], plan["pins"]["jars"]) == ("2.5.1", "3.0")
    assert "undated" in [finding["rule"] for finding in plan["findings"]]


def test_resolve_points_to_setup(author, pypi, jars):
    author.commit("2023-03-01", requirements_txt="jars")
    assert "envfix setup" in author.envfix("resolve", "--no-lock", *H100).ok().out
    old = author.envfix("resolve", "-r", "requirements.txt", "--no-torch", *H100, *OWN).ok()
    assert "envfix setup" in old.out


@pytest.mark.slow
def test_install_verify_and_setup_sh_fail_on_a_requirement_that_does_not_import(author, pypi):
    pypi.release("jars", "1.0", "2022-01-01", "import absent_module")
    author.envfix("resolve", "jars", "--no-torch", *H100, *OWN).ok()
    for result in (
        author.envfix("install"),
        author.envfix("verify", "--env", ".venv"),
        author.run("sh", "gpu-env/setup.sh", ENVFIX_NO_HOST_CHECK="1"),
    ):
        assert result.code == 1
        assert "absent_module" in result.text


def test_a_git_requirement_gets_the_commit_of_the_date(author, tmp_path):
    other = Author(tmp_path / "glue")
    for name, text in source_files("glue").items():
        other.write(name, text)
    other.commit("2023-01-01")
    then = other.run("git", "rev-parse", "HEAD").out.strip()
    other.commit("2024-01-01", README_md="later")
    flags = ("--no-torch", "--as-of", "2023-06-01", *H100, *OWN)
    (package,) = author.json("resolve", f"git+{other.folder.as_uri()}", *flags)["packages"]
    assert package["url"].endswith(then)


def test_a_missing_part_of_the_project_is_never_taken_from_the_index(author, pypi):
    pypi.release("basicsr", "1.0", "2020-01-01")
    author.write("basicsr/__init__.py", "from .version import number")
    author.commit("2023-03-01", train_py="import basicsr")
    result = author.setup(*OWN)
    assert (result.code, pypi.requests) == (1, [])
    assert "--with" not in result.out


@pytest.mark.parametrize("flags", [("--as-of", "yesterday"), ("nowhere",), ("--with", "a b")])
def test_bad_flags_are_refused_before_anything_is_made(author, flags):
    author.write("train.py", "")
    assert author.setup(*flags).code == 2
    assert [path.name for path in author.folder.iterdir()] == ["train.py"]


def test_a_lock_that_the_requirements_file_overrules_is_no_change(author, jars):
    lock = 'version = 1\n[[package]]\nname = "jars"\nversion = "2.1"\nsource = { registry = "x" }\n'
    author.commit("2023-07-01", requirements_txt="jars==2.0", uv_lock=lock, train_py="import jars")
    result = author.setup(*OWN).ok()
    assert (result.json["pins"], changes(result)) == ({"jars": "2.0"}, {})
    assert "uv.lock" in result.json["sources"]


@pytest.fixture
def audiocraft(pypi):
    """It pins torch, while the packages around it take any."""
    pypi.add_torch("1.12.1", "2.1.0", "2.2.1", "2.8.0")
    for name in ("first", "last"):
        pypi.release(name, "1.0", "2024-01-01", requires=["torch>=1"])
    return lambda torch: pypi.release("audiocraft", "1.2", "2024-01-01", requires=[torch])


@pytest.mark.slow
@pytest.mark.parametrize(("host", "torch"), [(RTX_5090, "2.1.0"), (A100, "1.12.1")])
@pytest.mark.parametrize("listed", ["first\naudiocraft\nlast\ntorch", "first\naudiocraft==1.2"])
def test_a_dependency_that_pins_a_torch_which_does_not_fit_is_named(
    author, audiocraft, host, torch, listed
):
    audiocraft(f"torch=={torch}")
    author.commit("2024-06-01", requirements_txt=listed, train_py="import audiocraft")
    result = author.setup(*OWN, host=host)
    assert result.code == 1
    message = result.json["error"]["message"]
    assert message.startswith("audiocraft (requirements.txt:2) requires a version of torch")
    assert f"`torch=={torch}`" in message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("torch", "script"),
    [
        ("torch==2.2.1", "import settings"),
        ("torch==2.2.1", "from torch import newer"),
        ("torch", "from torch import newer"),
    ],
)
def test_a_dependency_that_holds_torch_back_is_named_when_an_import_fails(
    author, audiocraft, torch, script
):
    audiocraft("torch==2.1.0")
    listed, settings = f"first\naudiocraft\n{torch}", "raise AttributeError('no such setting')"
    author.commit("2024-06-01", requirements_txt=listed, train_py=script, settings_py=settings)
    result = author.setup(*OWN, host=A100)
    assert (result.code, result.json["pins"]["torch"]) == (1, "2.1.0")
    cause, finding = "audiocraft 1.2 requires `torch==2.1.0`", result.json["findings"][0]
    assert cause in finding["summary"]
    assert "audiocraft" in finding["fix"]["text"]
    if torch != "torch":
        reason = f"requirements.txt:3 asks for `torch==2.2.1`, but {cause}"
        assert result.json["changes"][0]["reason"] == reason


@pytest.mark.slow
def test_a_torch_that_fits_the_gpu_is_not_said_to_be_unfit_when_another_pin_rules_it_out(
    author, pypi
):
    pypi.add_torch("2.1.0", "2.2.1")
    pypi.release("xformers", "0.0.22.post7", "2023-10-26", requires=["torch==2.1.0"])
    pypi.release("audiocraft", "1.2", "2024-01-01", requires=["xformers", "torch==2.1.0"])
    listed = "audiocraft\nxformers==0.0.22.post7\ntorch==2.2.1"
    author.commit("2024-06-01", requirements_txt=listed, train_py="import audiocraft")
    (change,) = author.setup(*OWN, host=A100).ok().json["changes"]
    assert change["reason"].endswith("but audiocraft 1.2 requires `torch==2.1.0`")


@pytest.mark.slow
def test_a_version_check_with_a_message_of_its_own_gets_its_line_named(author, pypi):
    pypi.release("timm", "0.4.12", "2021-07-01", "__version__ = '0.4.12'")
    author.commit("2022-01-01", train_py='import timm\nassert timm.__version__ == "0.3.2", "old"')
    result = author.setup(*OWN, "--with", "timm==0.4.12")
    assert result.json["findings"][0]["fix"]["text"].endswith("change train.py:2")


@pytest.mark.slow
def test_a_command_is_not_taken_for_another_whose_name_starts_alike(author):
    toml = '[project]\nname = "demo"\nscripts.act = "demo:main"\n[tool.uv]\npackage = false\n'
    author.commit("2023-01-01", pyproject_toml=toml, demo_py="")
    detail = author.setup(*OWN).json["imports"][0]["detail"]
    assert detail == "the command `act` is not installed"
