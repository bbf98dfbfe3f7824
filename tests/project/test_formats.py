"""The readers of `pyproject.toml` and `environment.yml`, and the choice of a folder's file."""

import re
from pathlib import Path

import pytest

from envfix.errors import InputError
from envfix.project.discover import dependency_file
from envfix.project.pythons import python_for
from envfix.project.requirements import read_project, read_requirements

STANDARD = """\
[project]
name = "My_Trainer"
requires-python = ">=3.9.2,<3.13"
dependencies = [
    "torch >= 2.4",  # "quoted", ] in a comment
    '''tool''',
]
[project.optional-dependencies]
vision = ["torchvision"]
All = ["my-trainer[vision]; sys_platform == 'linux'", "rich"]
[dependency-groups]
test = ["pytest"]
dev = [{ include-group = "test" }, "ruff"]
docs = ["sphinx"]
"""
POETRY = "[tool.poetry.dependencies]\n"
UV = '[project]\nname = "p"\ndependencies = ["tool[x]>=1"]\n[tool.uv.sources]\n'


@pytest.fixture(autouse=True)
def _in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path(name)


def lines(name, text, sections=""):
    write(name, text)
    found = read_requirements((), [Path(name + sections)])
    return [entry.line.replace(Path.cwd().as_uri(), "HERE") for entry in found.entries]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_project_gives_its_dependencies_and_default_groups(encoding):
    found = read_project(write("pyproject.toml", STANDARD.replace("\n", "\r\n").encode(encoding)))
    assert [(entry.name, entry.origin) for entry in found.entries] == [
        ("torch", "pyproject.toml (project.dependencies[0])"),
        ("tool", "pyproject.toml (project.dependencies[1])"),
        ("pytest", "pyproject.toml (dependency-groups.test[0])"),
        ("ruff", "pyproject.toml (dependency-groups.dev[1])"),
    ]
    assert found.pythons == ("3.9", "3.10", "3.11", "3.12")
    assert [python_for(found, v) for v in ("3.8", "3.11", "3.14t")] == ["3.9", "3.11", "3.12"]


def test_extras_include_each_other_under_their_markers():
    assert lines("pyproject.toml", STANDARD, "[all, docs]")[4:] == [
        "torchvision; sys_platform == 'linux'",
        "rich",
        "sphinx",
    ]


def test_setuptools_may_take_the_dependencies_from_a_file():
    write("deps.txt", "torch\n")
    text = '[project]\nname = "p"\ndynamic = ["dependencies"]\n'
    text += '[tool.setuptools.dynamic]\ndependencies = { file = "deps.txt" }\n'
    assert lines("pyproject.toml", text) == ["torch"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('{ git = "https://h/r", tag = "v1" }', ["tool[x] @ git+https://h/r@v1"]),
        (
            '{ git = "git@h:o/r.git", subdirectory = "s" }',
            ["tool[x] @ git+ssh://git@h/o/r.git#subdirectory=s"],
        ),
        ('{ path = "libs/tool", editable = true }', ["-e tool[x] @ HERE/sub/libs/tool"]),
        ("{ workspace = true }", ["-e tool[x] @ HERE/sub/libs/tool"]),
        (
            """[{ url = "https://h/t.zip", marker = "os_name == 'nt'" }]""",
            ["tool[x]>=1", "tool[x] @ https://h/t.zip ; os_name == 'nt'"],
        ),
        ('{ git = "https://h/r", extra = "other" }', ["tool[x]>=1"]),
    ],
)
def test_uv_sources(source, expected):
    write("sub/libs/tool/pyproject.toml", '[project]\nname = "Tool"\n')
    text = f'{UV}tool = {source}\n[tool.uv.workspace]\nmembers = ["libs/*"]\n'
    assert lines("sub/pyproject.toml", text) == expected


def test_a_uv_override_replaces_the_versions_that_the_project_asks_for():
    text = UV + '[tool.uv]\noverride-dependencies = ["tool<1"]\n'
    found = read_project(write("pyproject.toml", text))
    assert [e.line for e in (*found.entries, *found.constraints)] == ["tool[x]", "tool<1"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ('"^2.7.1"', "p>=2.7.1,<3"),
        ('"^0.22.1"', "p>=0.22.1,<0.23"),
        ('"^0.0.3"', "p>=0.0.3,<0.0.4"),
        ('"^0.0"', "p>=0.0,<0.1"),
        ('"^3.2.0.post2"', "p>=3.2.0.post2,<4"),
        ('"~1.2.3"', "p>=1.2.3,<1.3"),
        ('"~1"', "p>=1,<2"),
        ('"*"', "p"),
        ('"1.2.*"', "p==1.2.*"),
        ('"2.7.1+cu118"', "p==2.7.1+cu118"),
        ('">= 1.2 < 1.5"', "p>=1.2,<1.5"),
        (
            '{ version = "1", extras = ["a"], platform = "linux" }',
            "p[a]==1; sys_platform == 'linux'",
        ),
        (
            '{ version = "1", python = "~3.9" }',
            "p==1; python_version >= '3.9' and python_version < '3.10'",
        ),
        ('{ git = "https://h/r", branch = "next" }', "p @ git+https://h/r@next"),
        ('{ path = "lib", develop = true }', "-e p @ HERE/lib"),
    ],
)
def test_poetry_constraints(value, expected):
    assert lines("pyproject.toml", f"{POETRY}p = {value}\n") == [expected]


def test_poetry_groups_and_extras():
    text = (
        f'{POETRY}python = "~3.10 || ~3.12"\na = "*"\nb = {{ version = "*", optional = true }}\n'
        '[tool.poetry.extras]\nmore = ["B"]\n[tool.poetry.group.test.dependencies]\nc = "*"\n'
        '[tool.poetry.group.docs]\noptional = true\ndependencies = { d = "*" }\n'
    )
    assert lines("pyproject.toml", text) == ["a", "c"]
    assert lines("pyproject.toml", text, "[more,docs]") == ["a", "c", "b", "d"]
    assert read_project(Path("pyproject.toml")).pythons == ("3.10", "3.12")


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("pytorch", "torch"),
        ("pytorch=2.0", "torch==2.0.*"),
        ("pytorch==2.0", "torch==2.0"),
        ("PyTorch::pytorch=1.13.1=py3.9_cuda11.7_cudnn8.5.0_0", "torch==1.13.1"),
        ("pytorch 2.1.* *cuda*", "torch==2.1.*"),
        ("pytorch >= 2.1, <2.4", "torch>=2.1,<2.4"),
        ("pytorch[version='>=2.1,<2.4']", "torch>=2.1,<2.4"),
        ("pytorch=*=*cuda*", "torch"),
        ("numpy=1.23", "numpy==1.23.*"),
    ],
)
def test_conda_versions(spec, expected):
    assert lines("environment.yml", f"dependencies:\n  - {spec}\n") == [expected]


def test_a_conda_environment_says_what_was_left_out():
    write("sub/more.txt", "rich\n")
    text = (
        "dependencies:\n  - python=3.8.5\n  - pytorch-cuda=11.7\n  - ffmpeg\n  - pip\n  - pip:\n"
        "    - --extra-index-url https://h/simple\n    - -r more.txt\n    - -e .\n"
    )
    assert lines("sub/environment.yaml", text) == ["rich", "-e HERE/sub"]
    found = read_project(Path("sub/environment.yaml"))
    assert (found.pythons, found.variant) == (("3.8",), "cu117")
    assert found.options == {"--extra-index-url": ["https://h/simple"]}
    assert [note.summary.rpartition(": ")[2] for note in found.notes] == ["ffmpeg"]


PRIVATE = '[[tool.uv.index]]\nname = "corp"\nurl = "https://h/simple"\nexplicit = true\n'


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("p.toml", "[project]\ndependencies = [\n'a'\n'b']", ":4: this is not valid TOML"),
        ("p.toml", "[tool.ruff]\n", "` has no `[project]`"),
        (
            "p.toml",
            "[project]\ndependencies = 'torch'",
            " (project.dependencies): this must be an array",
        ),
        (
            "p.toml",
            "[project]\ndependencies = [\n'a b']",
            " (project.dependencies[0]): `a b` is not a requirement",
        ),
        (
            "p.toml",
            "[project]\ndependencies = ['-e .']",
            " (project.dependencies[0]): `-e .` is not a requirement",
        ),
        (
            "p.toml",
            "[project]\nrequires-python = '3.10'",
            " (project.requires-python): `3.10` is not a range",
        ),
        (
            "p.toml",
            "[project]\ndynamic = ['dependencies']",
            " (project.dynamic): the dependencies are dynamic",
        ),
        (
            "p.toml",
            "[dependency-groups]\ndev = [{include-group = 'x'}]",
            " (dependency-groups.dev[0]): there is no extra",
        ),
        (
            "p.toml",
            UV + "tool = { index = 'x' }",
            " (tool.uv.sources.tool): there is no `[[tool.uv.index]]` named",
        ),
        (
            "p.toml",
            UV + "tool = { workspace = true }",
            " (tool.uv.sources.tool): the workspace has no member",
        ),
        (
            "p.toml",
            UV + "tool = { index = 'corp' }\n" + PRIVATE,
            " (tool.uv.sources.tool): `tool` may only come from",
        ),
        (
            "p.toml",
            POETRY + "a = '^1 || ^2'",
            " (tool.poetry.dependencies.a): the versions of `a` are joined",
        ),
        (
            "p.toml",
            POETRY + "a = { source = 'x' }",
            " (tool.poetry.dependencies.a): there is no `[[tool.poetry.source]]`",
        ),
        ("p.toml", "a = " + "[" * 2000 + "]" * 2000, "` is nested too deeply"),
        ("e.yml", "dependencies:\n  - a\n - b\n", ":3: this is not valid YAML"),
        ("e.yml", "name: x\n", ":1: a conda environment needs exactly one list"),
        ("e.yml", "dependencies:\n  - sel(linux): a\n", ":2: this item is neither"),
        ("e.yml", "dependencies:\n  - pip: torch\n", ":2: `pip:` takes a list"),
        ("e.yml", "dependencies:\n  - pip:\n    - torch=2\n", ":3: `torch=2` is not a requirement"),
        ("r.txt", "a; os_name ~= 'nt'", ':1: `os_name ~= "nt"` is not a marker'),
        ("r.txt", "a" * 300_000, ":1: the line is longer than"),
        ("r.txt", "-f http://[", ":1: `http://[` is not a valid URL"),
    ],
    ids=lambda value: value[:30],
)
def test_what_cannot_be_read_is_refused_with_its_place(name, text, cause):
    with pytest.raises(InputError, match=re.escape(name + cause)):
        lines(name, text)


def test_includes_that_multiply_are_refused():
    for depth in range(20):
        write(f"{depth}.txt", f"-r {depth + 1}.txt\n" * 2)
    write("20.txt", "torch\n")
    with pytest.raises(InputError, match="more than 1000 files"):
        read_project(Path("0.txt"))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"requirements.txt": "a", "pyproject.toml": "[tool.ruff]\n"}, "requirements.txt"),
        ({"requirements.txt": "a", "pyproject.toml": "[project]\nname='p'"}, "requirements.txt"),
        (
            {"requirements.txt": "a", "requirements-dev.txt": "-r requirements.txt"},
            "requirements.txt",
        ),
        (
            {"requirements.txt": "-r requirements/a.txt", "requirements/a.txt": "a"},
            "requirements.txt",
        ),
        (
            {
                "requirements.txt": "a",
                "environment.yml": "dependencies: [pip: [-r requirements.txt]]",
            },
            "environment.yml",
        ),
        ({"requirements.txt": "a", "gpu_requirements.txt": "a b"}, "several"),
        ({"requirements.txt": "a", "requirements-ci.txt": "torch"}, "several"),
        ({"README.md": "torch"}, "there is no"),
    ],
)
def test_the_file_of_a_folder(files, expected):
    for name, text in files.items():
        write(name, text)
    if expected in files:
        assert dependency_file(Path()) == Path(expected)
    else:
        with pytest.raises(InputError, match=expected):
            dependency_file(Path())


@pytest.mark.parametrize(
    ("platform", "marker"),
    [
        ("linux || darwin", 'sys_platform == "linux" or sys_platform == "darwin"'),
        ("!=win32, != darwin", 'sys_platform != "win32" and sys_platform != "darwin"'),
        ("*", "None"),
    ],
)
def test_poetrys_platform_is_a_constraint(tmp_path, platform, marker):
    path = tmp_path / "pyproject.toml"
    path.write_text(f'[tool.poetry.dependencies]\nsix = {{ platform = "{platform}" }}\n')
    assert [str(entry.marker) for entry in read_project(path).entries] == [marker]
