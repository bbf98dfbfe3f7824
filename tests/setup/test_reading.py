"""What `setup` reads from a repository, without running any of it."""

import json
import os
import subprocess
from datetime import date

import pytest

from envfix.adjust.choices import undeclared_imports
from envfix.adjust.pythons import candidate_pythons
from envfix.errors import InputError
from envfix.project.repository import imports
from envfix.project.repository.reading import read_repository

MAIN = "if __name__ == '__main__':\n    pass\n"


@pytest.fixture
def read(tmp_path):
    def read(files, **options):
        for name, text in {"train.py": MAIN, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_repository(tmp_path, **options)

    return read


def lines(repository):
    return [entry.written for entry in repository.requirements.entries]


def added(repository):
    return [addition.entry.written for addition in undeclared_imports(repository)]


@pytest.mark.parametrize(
    "code",
    [
        "setup(name='demo', install_requires=['tqdm>=4', 'rich'])",
        "BASE = ['tqdm>=4']\nNAME = 'demo'\nsetup(name=NAME, install_requires=BASE + ['rich'])",
        "BASE = ['tqdm>=4']\nsetup(name='demo', install_requires=[*BASE, 'rich'])",
        "D = {'run': ['tqdm>=4', 'rich']}\nsetup(name='demo', install_requires=D['run'])",
        "with open('deps.txt') as f:\n    d = f.read()\nsetup(name='demo', install_requires=d)",
        "def get(name='deps.txt'): ...\nsetup(name='demo', install_requires=get())",
        "def get(name='other.txt'): ...\nsetup(name='demo', install_requires=get('deps.txt'))",
    ],
)
def test_setup_py_is_read_and_never_run(read, code):
    text = f"from setuptools import setup\nraise SystemExit\n{code}\n"
    found = read({"setup.py": text, "deps.txt": "tqdm>=4\nrich\n", "other.txt": "numpy\n"})
    assert lines(found) == ["tqdm>=4", "rich"]
    assert (found.metadata.name, found.metadata.needs_build) == ("demo", False)


def test_dependencies_that_only_a_build_tells_are_left_to_it(read):
    text = "from setuptools import setup\nsetup(name='demo', install_requires=compute())\n"
    assert read({"setup.py": text}).metadata.needs_build


def test_an_installer_named_setup_py_is_no_package(read):
    assert not read({"setup.py": "import os\ndef setup(): ...\nsetup()\n"}).metadata.is_package


def test_setup_cfg_with_the_extra_that_the_readme_installs(read):
    config = (
        "[metadata]\nname = demo\n[options]\npython_requires = >=3.9,<3.11\n"
        "install_requires =\n    tqdm>=4  # bars\n"
        "[options.extras_require]\ntrain = rich\ndev = pytest\n"
        "[options.entry_points]\nconsole_scripts =\n    demo = demo.cli:main\n"
    )
    readme = '```\npip install -e ".[train,dev]"\n```\n'
    found = read({"setup.cfg": config, "README.md": readme, "demo/cli.py": ""})
    assert lines(found) == ["tqdm>=4", "rich"]
    assert [entry.name for entry in found.entry_points] == ["demo", "train.py"]
    assert candidate_pythons(found, date(2026, 1, 1))[:2] == ["3.10", "3.9"]


def test_the_readme_gives_the_requirements_when_no_file_does(read):
    readme = (
        "You can pip install whatever you like.\n\n```bash\nconda create -n x python=3.9\n"
        "pip install torch==2.0.1+cu118 \\\n  --index-url https://example.org/whl\n"
        "$ pip3 install -U 'transformers>=4.30' demo  # the models\n```\n\n"
        "For the web page, run `pip install gradio`.\n"
    )
    found = read({"README.md": readme, "demo/__init__.py": ""})
    assert lines(found) == ["torch==2.0.1", "transformers>=4.30"]
    assert candidate_pythons(found, date(2026, 1, 1))[0] == "3.9"


def test_rival_files_are_ranked_and_the_others_named(read):
    names = ("requirements-dev.txt", "requirements-rocm.txt", "requirements-cuda.txt")
    found = read({name: name.removesuffix(".txt").replace("requirements", "x") for name in names})
    assert lines(found) == ["x-cuda"]
    assert "requirements-rocm.txt" in found.requirements.notes[-1].summary


def test_a_file_that_the_readme_installs_is_taken_whole_when_an_import_needs_it(read):
    readme = "```\npip install -r requirements.txt\n```\n```\npip install -r exp_reqs.txt\n```"
    files = {"README.md": readme, "requirements.txt": "tqdm", "exp_reqs.txt": "rich==13\nloguru"}
    assert lines(read(files)) == ["tqdm"]
    assert lines(read(files | {"train.py": "import loguru"})) == ["tqdm", "rich==13", "loguru"]


def test_lines_that_never_worked_elsewhere_are_mended(read):
    found = read({"requirements.txt": "sklearn\nargparse\nsix @ file:///nowhere/six\n-e .\n"})
    assert lines(found) == ["scikit-learn", "six"]
    assert [change.package for change in found.dependencies.changes] == [
        "sklearn",
        "argparse",
        "six",
    ]


def test_entry_points_come_from_scripts_the_readme_and_the_top_level(read):
    readme = "<pre>torchrun --nproc 8 tools/fit.py conf.py</pre>\n\n    python -m demo.serve -x\n"
    toml = '[project]\nname = "demo"\n[project.scripts]\ndemo = "demo.cli:main"\n'
    names = ("tools/fit.py", "conf.py", "demo/__init__.py", "demo/cli.py", "demo/serve.py")
    found = read(
        {"README.md": readme, "pyproject.toml": toml, "test_x.py": MAIN} | dict.fromkeys(names, "")
    )
    assert [e.name for e in found.entry_points] == [
        "demo",
        "tools/fit.py",
        "demo.serve",
        "train.py",
    ]


def test_only_imports_that_are_reached_and_not_optional_are_added(read):
    train = (
        "import os, helpers.io\ntry:\n    import wandb\nexcept ImportError:\n    pass\n"
        "if os.name:\n    import rich\ndef later():\n    import pandas\n"
        "def main():\n    import tqdm\nimport made_up_name, private_tool\n"
    )
    files = {
        "train.py": train,
        "helpers/__init__.py": "from . import images",
        "helpers/images.py": "import cv2\nif __name__ == '__main__':\n    import scipy",
        "helpers/io.py": "from sklearn.svm import SVC\nimport yaml\nmatch = type X = int",
        "helpers/unused.py": "import h5py",
        "requirements-dev.txt": "private-tool==2\npyyaml<6",
    }
    expected = ["tqdm", "private-tool==2", "scikit-learn", "pyyaml<6", "opencv-python"]
    assert added(read(files)) == expected


def test_files_saved_on_windows_read_like_clean_ones(read):
    readme = "```\r\npip\xa0install rich==13\r\npython tools/fit.py\r\n```\r\n".encode("utf-16")
    found = read({"README.md": readme, "tools/fit.py": "\ufeffimport yaml\r\n"})
    assert (lines(found), added(found)) == (["rich==13"], ["pyyaml"])


@pytest.mark.parametrize(
    ("files", "options", "said"),
    [
        ({"uv.lock": "[[package]]\nname = 1\nversion = 'x'"}, {}, "uv.lock"),
        ({"setup.cfg": "no section"}, {}, "setup.cfg"),
        ({"requirements.txt": "tqdm\nnot a requirement"}, {}, "requirements.txt:2"),
        ({}, {"entries": ["absent.py"]}, "--entry absent.py"),
    ],
)
def test_bad_input_names_its_cause(read, files, options, said):
    with pytest.raises(InputError, match=said):
        read(files, **options)


def test_the_date_is_that_of_the_code_in_a_clone_a_shallow_clone_and_a_folder(author, tmp_path):
    author.commit("2022-01-01", train_py=MAIN)
    author.commit("2023-04-15", requirements_txt="tqdm")
    author.commit("2025-06-01", README_md="Archived")
    found = read_repository(author.folder).date
    assert (found.day, found.exact) == (date(2023, 4, 15), True)
    clone = ["git", "clone", "-q", "--depth=1", author.folder.as_uri(), tmp_path / "shallow"]
    subprocess.run(clone, check=True)
    found = read_repository(tmp_path / "shallow").date
    assert (found.day, found.exact) == (date(2025, 6, 1), False)
    (tmp_path / "plain").mkdir()
    (tmp_path / "plain/train.py").write_text(MAIN)
    os.utime(tmp_path / "plain/train.py", (1_600_000_000,) * 2)
    found = read_repository(tmp_path / "plain").date
    assert (found.day, found.exact) == (date(2020, 9, 13), False)


def test_a_project_of_notebooks_has_them_as_entry_points(tmp_path):
    cells = [{"cell_type": "code", "source": ["!pip install rich\n", "import yaml"]}]
    (tmp_path / "demo.ipynb").write_text(json.dumps({"cells": cells}))
    assert added(read_repository(tmp_path)) == ["pyyaml"]


def test_an_empty_submodule_comes_with_the_command_that_fills_it(read, tmp_path):
    (tmp_path / "ops").mkdir()
    with pytest.raises(InputError, match="submodule `ops`") as caught:
        read({".gitmodules": '[submodule "ops"]\n\tpath = ops\n', "requirements.txt": "./ops"})
    assert "git submodule update" in caught.value.hint


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import timm as t\nassert t.__version__ == '0.3.2', 'old'", ["timm==0.3.2"]),
        (
            "from diffusers.utils import check_min_version\ncheck_min_version('0.25.0.dev0')",
            ["diffusers>=0.25.0"],
        ),
        ("import timm\nassert timm.__version__ in '0.3.2'", []),
        ("import timm\nassert timm.__version__ == 'new'", []),
        ("import stranger\nassert stranger.__version__ == '1.0'", []),
        ("def check_min_version(v): ...\ncheck_min_version('1.0')", []),
    ],
)
def test_a_version_that_a_script_checks_is_a_requirement(read, code, expected):
    assert lines(read({"train.py": code})) == expected


def test_the_programs_of_a_shell_script_that_the_readme_runs_are_entry_points(read):
    script = "# python tools/old.py\nGPU=0 torchrun --nproc 1 \\\n  tools/fit.py --config a.py\n"
    files = {"README.md": "```\nbash scripts/fit.sh 8\n```", "scripts/fit.sh": script}
    repository = read(files | {"tools/fit.py": "", "tools/old.py": ""})
    assert [entry.name for entry in repository.entry_points] == ["tools/fit.py", "train.py"]


def test_a_test_that_takes_arguments_is_a_program(read):
    files = {"test_video.py": f"p = ArgumentParser()\n{MAIN}", "test_units.py": MAIN}
    assert [entry.name for entry in read(files).entry_points] == ["test_video.py", "train.py"]


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        ("pip install -r requirements.txt\npip install torch==2.2.1", "torch==2.2.1"),
        ("pip install torch==2.2.1\npip install -r requirements.txt", "torch==2.1.0"),
    ],
)
@pytest.mark.parametrize("name", ["torch", "torchaudio"])
def test_of_a_file_and_a_readme_line_the_one_installed_last_wins(read, commands, expected, name):
    listed = f"{name}==2.1.0 ; python_version >= '3.8'"
    readme = f"```\n{commands.replace('torch', name)}\n```"
    repository = read({"README.md": readme, "requirements.txt": listed})
    assert [line.split()[0] for line in lines(repository)] == [expected.replace("torch", name)]


def test_a_submodule_whose_checkout_failed_counts_as_empty(read):
    files = {".gitmodules": "[submodule 'op']\n path = op", "op/.git": "gitdir: ../.git/modules/op"}
    with pytest.raises(InputError, match="submodule `op`, which is empty"):
        read(files | {"requirements.txt": "./op"})


def test_an_empty_submodule_does_not_stop_a_folder_whose_name_starts_alike(read):
    files = {".gitmodules": "[submodule 'op']\n path = op", "op/.git": "", "ops/setup.py": ""}
    found = read(files | {"requirements.txt": "./ops"})
    assert [note.rule for note in found.requirements.notes] == ["empty-submodule"]


@pytest.mark.parametrize(
    "words", ["-qr deps.txt", "deps.txt", "-r deps.txt absent.txt", "-r deps.txt setup.py"]
)
def test_the_name_of_a_file_in_the_readme_is_never_taken_for_a_package(read, words):
    found = read({"README.md": f"```\npip install {words}\n```", "deps.txt": "tqdm"})
    assert lines(found) == ["tqdm"]


def test_a_version_on_its_own_in_the_readme_is_never_taken_for_a_package(read):
    assert lines(read({"README.md": "```\npip install rich == 13.0 tqdm 4\n```"})) == [
        "rich",
        "tqdm",
    ]


def test_a_list_of_word_frequencies_is_no_requirements_file(read):
    assert lines(read({"word_freq.txt": "the\nof\n"})) == []
    assert lines(read({"pip_reqs.txt": "tqdm"})) == ["tqdm"]


@pytest.mark.parametrize(
    ("listed", "expected"),
    [("torch", ["torch===1.7.1", "torch"]), ("torch>=2", ["torch===1.7.1"])],
)
def test_a_pin_with_three_equals_signs_is_compared_like_any_other(read, listed, expected):
    readme = "```\npip install -r requirements.txt\npip install torch===1.7.1\n```"
    assert lines(read({"README.md": readme, "requirements.txt": listed})) == expected


@pytest.mark.parametrize(
    "code",
    [
        "R = ['tqdm']\nR += ['rich']\nR.append('six')",
        "R = []\nR.extend(['tqdm', 'rich'])\nR.append('six')",
        "R = ['tqdm'] + load('rich.txt') + load('six.txt')",
        "BASE = load('rich.txt')\nR = ['tqdm'] + BASE + load('six.txt')",
        "R = load('rich.txt')\nR.append('tqdm')\nR += load('six.txt')",
        "R = ['tqdm', 'rich']\nwith open('six.txt') as f:\n  for line in f: R.append(line)",
        "R = ['tqdm', 'rich']\nif windows: R.append('pywin32')\nR.append('six')",
    ],
)
def test_a_list_that_setup_py_builds_in_steps_is_read_whole(read, code):
    text = f"from setuptools import setup\n{code}\nsetup(name='demo', install_requires=R)"
    found = read({"setup.py": text, "rich.txt": "rich", "six.txt": "six"})
    assert (lines(found), found.metadata.needs_build) == (["tqdm", "rich", "six"], False)


@pytest.mark.parametrize(
    "code", ["R = ['six']\nR += more()", "R = []\nif linux: R.append('triton')\nR.append('six')"]
)
def test_a_list_that_grows_by_what_only_a_build_tells_is_left_to_it(read, code):
    text = f"import setuptools\n{code}\nsetup(name='demo', install_requires=R)"
    assert read({"setup.py": text}).metadata.needs_build


def test_a_mended_line_keeps_its_marker_and_torch_its_version(read):
    needs = ["pytorch==2.1.0", "sklearn==0.0", "PIL", "pywin32 @ file:///C:/x ; os_name == 'nt'"]
    found = read({"setup.py": f"import setuptools\nsetup(name='demo', install_requires={needs})"})
    assert lines(found) == ["torch==2.1.0", "scikit-learn", "pillow", "pywin32; os_name == 'nt'"]


def test_a_version_that_a_notebook_checks_is_a_requirement(tmp_path):
    cells = [{"cell_type": "code", "source": ["import timm\nassert timm.__version__ == '0.3.2'"]}]
    (tmp_path / "demo.ipynb").write_text(json.dumps({"cells": cells}))
    assert lines(read_repository(tmp_path)) == ["timm==0.3.2"]


def test_a_script_is_parsed_once(read, monkeypatch):
    parsed, parse = [], imports.parse_python
    monkeypatch.setattr(imports, "parse_python", lambda text: parsed.append(text) or parse(text))
    script = "import timm\nassert timm.__version__ == '0.9.1'"
    assert (lines(read({"train.py": script})), parsed) == (["timm==0.9.1"], [script])
