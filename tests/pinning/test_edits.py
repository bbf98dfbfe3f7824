"""What `pin --offline` writes, byte for byte, and what the check says before and after."""

import os
import re
import sys
from pathlib import Path

import pytest
from hosts import host

from envfix.errors import InputError, OutsideError, RefusalError
from envfix.pinning import check_file
from envfix.pinning.check import holds
from envfix.pinning.load import load
from envfix.pinning.options import PinOptions
from envfix.pinning.run import draft_pins
from envfix.project import edit

INDEX = "https://mirror.example/whl"
CUDA_11 = host("A100", driver="470")
H100 = host("H100")
RTX_5090 = host("RTX 5090")
WINDOWS = host("A100", driver="470", os="windows")
NOTE = (
    "# envfix: torch 2.7.1+cu118 for NVIDIA A100 (sm_80) with driver 470 on linux x86_64, "
    "Python 3.11; comes with cuDNN 9.1.0.70, NCCL 2.21.5"
)
LINK = f"--find-links {INDEX}/cu118"
UV_INDEX = f'[[tool.uv.index]]\nname = "pytorch-cu118"\nurl = "{INDEX}/cu118"\nexplicit = true\n'
POETRY_SOURCE = (
    '[[tool.poetry.source]]\nname = "pytorch-cu118"\n'
    f'url = "{INDEX}/cu118"\npriority = "explicit"\n'
)


@pytest.fixture(autouse=True)
def _in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


def drafted(name, machine=CUDA_11, **settings):
    view = load(Path(name), [machine], "3.11")
    chosen = PinOptions(offline=True, torch_index=INDEX, **settings)
    return draft_pins(view, chosen, lambda line: None)


def pin(name, text=None, machine=CUDA_11, **settings):
    """The file's bytes, once it is shown that a second run changes nothing."""
    if text is not None:
        write(name, text)
    edit.save(drafted(name, machine, **settings).drafts)
    assert drafted(name, machine).drafts == []
    assert holds(check_file(Path(name), [machine], "3.11"))
    return Path(name).read_bytes()


def pins(name, text=None, machine=CUDA_11, **settings):
    return re.sub(r"(?m)^ *# envfix.*\n", "", pin(name, text, machine, **settings).decode())


EDITS = {
    "requirements.txt": (
        "# José's\nTorch >= 2  # why\ntorchsde\n\ntorchvision ; os_name == 'posix'\n# end",
        f"# José's\n{NOTE}\n{LINK}/torch/\n{LINK}/torchvision/\nTorch==2.7.1+cu118  # why\n"
        "torchsde\n\ntorchvision==0.22.1+cu118 ; os_name == 'posix'\n# end",
    ),
    "pyproject.toml": (
        "[project]  # José's\nname = 'p'\ndependencies = [\n  'Torch >= 2',  # why\n  'rich'\n]\n\n"
        "[tool.uv]\npackage = false\n\n[tool.ruff]\nfix = true\n",
        f"[project]  # José's\nname = 'p'\ndependencies = [\n  {NOTE}\n"
        "  'Torch==2.7.1+cu118',  # why\n"
        f"  'rich'\n]\n\n[tool.uv]\npackage = false\n\n{UV_INDEX}\n"
        '[tool.uv.sources]\ntorch = { index = "pytorch-cu118" }\n\n[tool.ruff]\nfix = true\n',
    ),
    "poetry.toml": (
        '[tool.poetry.dependencies]  # José\'s\nTorch = "^2.0"  # why\n'
        'torchvision = {version = "*", extras = ["a"]}\n',
        f"[tool.poetry.dependencies]  # José's\n{NOTE}\n"
        'Torch = { version = "2.7.1+cu118", source = "pytorch-cu118" }  # why\n'
        'torchvision = {version = "0.22.1+cu118", extras = ["a"], source = "pytorch-cu118"}\n\n'
        + POETRY_SOURCE,
    ),
    "environment.yml": (
        "name: José\ndependencies:\n  - pytorch=2.7  # why\n  - pytorch-cuda=11.8\n  - timm>=1\n"
        "  - ffmpeg\nvariables: {A: b}\n",
        "name: José\ndependencies:\n  # why\n  - ffmpeg\n  - pip\n  - pip:\n"
        f"    {NOTE}\n    - {LINK}/torch/\n    - torch==2.7.1+cu118\n    - timm>=1\n"
        "variables: {A: b}\n",
    ),
}
SAVED = {
    "plain": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cp1252": lambda text: text.encode("cp1252"),
    "other-code-page": lambda text: text.encode("cp1252").replace(b"\xe9", b"\x81\x8d"),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", EDITS)
def test_the_edit_is_the_same_and_keeps_the_encoding(name, saved):
    before, after = map(SAVED[saved], EDITS[name])
    assert pin(name, before) == after


def test_mixed_line_ends_stay():
    assert re.fullmatch(
        rb"a\r\nb\r\nc\r\n# envfix.*\r\ntorch==2.10.0\r\nd\n",
        pin("r.txt", "a\r\nb\r\nc\r\ntorch<2.11\nd\n", H100),
    )


@pytest.mark.parametrize(
    "text",
    [
        "torch==2.7.1\ntorchvision==0.22.1\n",
        f"--extra-index-url {INDEX}/cu118\ntorch==2.7.1+cu118\n",
        f"-i {INDEX}/cu128\ntorch==2.7.1\n",
        f"-f {INDEX}/torch_stable.html\ntorch==2.3.1+cu118\n",
        f"{INDEX}/cu128/torch-2.7.1%2Bcu128-cp311-cp311-manylinux_2_28_x86_64.whl\n",
        "torch==2.7.1 --hash=sha256:ab\n",
    ],
)
def test_pins_that_fit_stay(text):
    assert pin("r.txt", text, H100) == text.encode()


@pytest.mark.parametrize(
    ("machine", "before", "after"),
    [
        (H100, f"--extra-index-url {INDEX}/cu118\ntorch\n", f"{LINK}/torch/\ntorch==2.7.1+cu118\n"),
        (H100, f"--pre -i {INDEX}/cpu\ntorch==2.7.1+cpu\n", "--pre\ntorch==2.7.1\n"),
        (
            H100,
            f"{INDEX}/cu118/torch-2.7.1%2Bcu118-cp310-cp310-linux_x86_64.whl\n",
            f"{LINK}/torch/\ntorch==2.7.1+cu118\n",
        ),
        (H100, "torch==2.7.1+cu118\n", f"{LINK}/torch/\ntorch==2.7.1+cu118\n"),
        (H100, "torch==2.8.*\ntorchvision==0.22.*\n", "torch==2.8.0\ntorchvision==0.23.0\n"),
        (H100, "torch==2.10.0\ntorchaudio\n", "torch==2.10.0\ntorchaudio==2.10.0\n"),
        (H100, "torch==2.2.2\nnumpy>=1.20\n", "torch==2.2.2\nnumpy>=1.20,<2\n"),
        (H100, "torch==2.7.1\ntorchao\n", "torch==2.7.1\ntorchao==0.11.0\n"),
        (H100, "torch \\\n  <2.8\nrich", "torch==2.7.1\nrich"),
        (H100, "torchvision==0.22.1", "torchvision==0.22.1\ntorch==2.7.1"),
        (CUDA_11, "timm \\", f"timm \\\n\n{LINK}/torch/\ntorch==2.7.1+cu118"),
        (
            CUDA_11,
            f"torch @ {INDEX}/cu128/torch-2.7.1%2Bcu128-cp311-cp311-linux_x86_64.whl\n",
            f"{LINK}/torch/\ntorch==2.7.1+cu118\n",
        ),
        (
            CUDA_11,
            "torch; sys_platform != 'darwin'\ntorch==2.2.2; sys_platform == 'darwin'\n",
            f"{LINK}/torch/\ntorch==2.7.1+cu118; sys_platform != 'darwin'\n"
            "torch==2.2.2; sys_platform == 'darwin'\n",
        ),
        (
            CUDA_11,
            "torch\ntorch<2.3; sys_platform == 'darwin'\n",
            f"{LINK}/torch/\ntorch==2.7.1+cu118; sys_platform == 'linux'\n"
            "torch; sys_platform != 'linux'\ntorch<2.3; sys_platform == 'darwin'\n",
        ),
        (
            H100,
            f"-i {INDEX}/cu118\ntorch==2.7.1+cu118; os_name == 'nt'\n"
            "torch>=2.8,<2.9; os_name != 'nt'\n",
            f"{LINK}/torch/\ntorch==2.7.1+cu118; os_name == 'nt'\ntorch===2.8.0; os_name != 'nt'\n",
        ),
    ],
)
def test_requirements_files(machine, before, after):
    assert pins("r.txt", before, machine) == after


def test_a_frozen_environment_moves_to_the_nearest_build_with_its_libraries():
    frozen = "nvidia-cudnn-cu12==9.1.0.70\nnvidia-nccl-cu11==2.21.5\ntorch==2.5.1\ntriton==3.1.0\n"
    assert pins("r.txt", frozen, RTX_5090) == (
        f"nvidia-cudnn-cu12==9.7.1.26\n--find-links {INDEX}/cu128/torch/\ntorch==2.7.1+cu128\n"
        "triton==3.3.1\n"
    )


def test_pinning_again_for_another_machine_replaces_the_comment_and_the_index():
    for name, (before, _) in EDITS.items():
        pin(name, before)
        text = pin(name, machine=RTX_5090).decode()
        assert (text.count("# envfix"), "cu118" in text, "2.7.1+cu128" in text) == (1, False, True)


def test_upgrade_drops_an_index_that_is_no_longer_used():
    before = '[project]\nname = "p"\ndependencies = ["torch"]\n'
    pin("pyproject.toml", before)
    after = pins("pyproject.toml", machine=H100, upgrade=True, pypi_only=True)
    assert re.sub(r"==[\d.]+", "", after) == before


def test_each_platform_keeps_its_own_pin_and_comment():
    pin("r.txt", "torch<2.9; os_name == 'posix'\ntorch; os_name == 'nt'\n", H100)
    text = pin("r.txt", machine=WINDOWS).decode()
    assert text.count("# envfix") == 2
    assert "torch==2.7.1+cu118; os_name == 'nt'" in text
    assert holds(check_file(Path("r.txt"), [H100, WINDOWS], "3.11"))


def test_pins_are_edited_in_the_included_file_that_holds_them():
    write("base.txt", "torchvision\n")
    write("limits.txt", "torch==2.7.1\n")
    assert (
        pins("r.txt", "-r base.txt\n-c limits.txt\ntorch\n")
        == "-r base.txt\n-c limits.txt\ntorch\n"
    )
    assert Path("base.txt").read_text() == "torchvision==0.22.1+cu118\n"
    assert Path("limits.txt").read_text().endswith("/torchvision/\ntorch==2.7.1+cu118\n")


@pytest.mark.parametrize(
    ("tail", "expected"),
    [
        ("[tool.uv]\nsources.a = { path = 'a' }\n", 'sources.torch = { index = "pytorch-cu118" }'),
        ("[tool]\nuv = { package = false }\n", 'torch = { index = "pytorch-cu118" }'),
        ("[tool.uv]\nsources = { a = { path = 'a' } }\n", """'a' }, torch = { index = "pytorch"""),
        (
            f"[tool.uv]\nindex = [{{ name = 'x', url = '{INDEX}/cu118', explicit = true }}]\n",
            'torch = { index = "x" }',
        ),
        (
            "[tool.uv.sources.Torch]\nindex = 'x'  # why\n"
            f"[[tool.uv.index]]\nname = 'x'\nurl = '{INDEX}/cu128'\nexplicit = true\n",
            "[tool.uv.sources.Torch]\nindex = 'pytorch-cu118'  # why\n",
        ),
        (
            "[tool.uv.sources]\n"
            f"torch = {{ url = '{INDEX}/cpu/torch-2.7.1%2Bcpu-py3-none-any.whl' }}\n",
            'torch = { index = "pytorch-cu118" }',
        ),
        (f"[tool.uv]\nextra-index-url = ['{INDEX}/cu118']\n", "extra-index-url = []"),
        ("[tool.uv]\nconstraint-dependencies = ['torch==2.16.0']\n", "['torch==2.7.1+cu118']"),
        ("[tool.uv]\noverride-dependencies = ['torch==2.16.0']\n", "['torch==2.7.1+cu118']"),
    ],
)
def test_the_many_ways_to_write_a_toml_table(tail, expected):
    assert expected in pins(
        "pyproject.toml", f"[project]\nname = 'p'\ndependencies = ['torch']\n{tail}"
    )


def test_a_comment_stays_above_its_table_when_others_come_and_go():
    head = '[project]\nname = "p"\ndependencies = ["torch"]\n\n[tool.uv]\npackage = false\n'
    tail = "\n# How it is built\n[build-system]\nrequires = []\n\n[tool.ruff]\nfix = true"
    pinned = pins("pyproject.toml", head + tail)
    assert pinned.endswith('[tool.uv.sources]\ntorch = { index = "pytorch-cu118" }\n' + tail)
    after = pins("pyproject.toml", machine=H100, upgrade=True, pypi_only=True)
    assert re.sub(r"==[\d.]+", "", after) == head + tail


def test_a_source_that_a_new_pin_would_wake_is_replaced():
    text = "[project]\ndependencies = ['timm']\n[tool.uv.sources]\ntorch = { index = 'x' }\n"
    text += f"[[tool.uv.index]]\nname = 'x'\nurl = '{INDEX}/cpu'\nexplicit = true\n"
    assert "/cpu" not in pins("pyproject.toml", text)


def test_a_project_without_dependencies_gets_the_list():
    text = pins("pyproject.toml", '[project]\nname = "p"\n')
    assert text.startswith('[project]\nname = "p"\ndependencies = ["torch==2.7.1+cu118"]\n')


def test_the_build_in_uvs_own_lock_is_the_one_judged_and_pinned():
    write("uv.lock", '[[package]]\nname = "torch"\nversion = "2.6.0"\n')
    write("pyproject.toml", '[project]\nname = "p"\ndependencies = ["torch"]\n')
    found = check_file(Path(), [host("V100", driver="570")], "3.11")
    assert [f.rule for f in found if f.severity != "note" and f.category != "known-bug"] == [
        "unpinned"
    ]
    assert '"torch==2.6.0"' in pins("pyproject.toml", machine=H100)


def test_condas_cuda_libraries_stay_for_a_package_that_uses_them():
    text = "dependencies:\n- pip\n- pytorch=2.7\n- cudatoolkit=11.8\n- pip:\n  - 'tensorflow'\n"
    assert pins("environment.yml", text) == (
        f"dependencies:\n- pip\n- cudatoolkit=11.8\n- pip:\n  - {LINK}/torch/\n"
        "  - torch==2.7.1+cu118\n  - 'tensorflow'\n"
    )


@pytest.mark.parametrize(
    ("name", "text", "error", "said"),
    [
        ("r.txt", "torch>=2.9\n", RefusalError, "no build of `torch>=2.9` fits"),
        ("r.txt", "torch==9.0.0\n", RefusalError, "the catalog knows no `torch==9.0.0`"),
        ("r.txt", "torch==2.7.1+rocm6.3\n", RefusalError, "another vendor's GPUs"),
        (
            "r.txt",
            "torch @ https://h/torch-2.7.1-py3-none-any.whl",
            RefusalError,
            "r.txt:1 takes it",
        ),
        (
            "r.txt",
            "a\ntorch==2.7.1 --hash=sha512:ab\n",
            InputError,
            "r.txt:2: this file has hashes",
        ),
        ("e.yml", "dependencies: [pytorch]\n", InputError, "e.yml:1: envfix edits only lists"),
        (
            "p.toml",
            "[project.optional-dependencies]\na = ['torch']\nb = ['torch']\n",
            InputError,
            "several extras or groups: a, b",
        ),
    ],
)
def test_what_pin_leaves_alone(name, text, error, said):
    write(name, text)
    with pytest.raises(error, match=re.escape(said)):
        drafted(name)


def test_a_file_that_setuptools_reads_gets_no_index_line():
    write("r.txt", "torch\n")
    write("pyproject.toml", "[tool.setuptools.dynamic]\ndependencies = { file = ['r.txt'] }\n")
    with pytest.raises(InputError, match="cannot name the index"):
        drafted("r.txt")


def test_a_file_that_changed_meanwhile_is_not_overwritten():
    write("r.txt", "torch\n")
    drafts = drafted("r.txt").drafts
    write("r.txt", "torch\nrich\n")
    with pytest.raises(OutsideError, match="changed while"):
        edit.save(drafts)
    assert Path("r.txt").read_text() == "torch\nrich\n"


def test_a_failed_write_undoes_the_earlier_ones(monkeypatch):
    write("r.txt", "torch\n-r base.txt\n")
    write("base.txt", "torchvision\n")
    real = edit.write_atomically

    def full_disk(path, data):
        if path.name == "base.txt":
            raise OutsideError("no space left")
        real(path, data)

    monkeypatch.setattr(edit, "write_atomically", full_disk)
    with pytest.raises(OutsideError):
        edit.save(drafted("r.txt").drafts)
    assert Path("r.txt").read_text() == "torch\n-r base.txt\n"


@pytest.mark.parametrize(
    ("machine", "text", "rule", "severity"),
    [
        (H100, "torch\n", "unpinned", "warning"),
        (H100, "timm\n", "unpinned", "warning"),
        (H100, "torch==2.7.1\ntorchvision\n", "unpinned", "warning"),
        (H100, "torch==2.7.1+cu118\n", "unpinned", "warning"),
        (H100, "torch==2.7.1\ntimm\n", "other-requirements", "note"),
        (H100, "torch==9.0\n", "not-judged", "note"),
        (H100, "torch===9.0\n", "not-judged", "note"),
        (H100, "torch==2.7.1\ntorchvision==0.20.1\n", "no-build", "error"),
        (H100, f"-i {INDEX}/cpu\ntorch==2.7.1\n", "cpu-build", "error"),
        (WINDOWS, "torch==2.7.1\n", "cpu-build", "error"),
        (RTX_5090, "torch==2.7.1\n", "no-kernel", "error"),
        (RTX_5090, "torch<2.7\n", "no-kernel", "error"),
        (
            H100,
            "torch==2.7.1\nhttps://h/a-1.0+cu12torch2.9-cp311-cp311-linux_x86_64.whl\n",
            "companion",
            "error",
        ),
    ],
)
def test_the_check(machine, text, rule, severity):
    write("r.txt", text)
    found = check_file(Path("r.txt"), [machine], "3.11")
    assert (rule, severity) in [(finding.rule, finding.severity) for finding in found]
    assert found[0].severity == severity


def test_the_projects_own_python_decides():
    write("environment.yml", "dependencies:\n- python=3.8\n- pip:\n  - torch\n")
    assert drafted("environment.yml", H100).versions == {"torch": "2.4.1"}
    write("r.txt", "torch\n")
    write(".python-version", "3.9.18\n")
    assert load(Path("r.txt"), [H100], None).python == "3.9"


def test_a_faulty_torch_is_kept_with_a_word_on_upgrade():
    write("r.txt", "torch==2.5.0+cu124\n")
    kept = drafted("r.txt", H100, pypi_only=True)
    assert kept.versions == {"torch": "2.5.0"}
    assert any("envfix pin --upgrade" in f.fix for f in kept.findings if f.severity == "warning")
    moved = drafted("r.txt", H100, pypi_only=True, upgrade=True)
    assert moved.versions != kept.versions
    assert not any("--upgrade" in finding.fix for finding in moved.findings)


@pytest.mark.parametrize(
    "others",
    [
        "intel = ['torch @ https://h/torch-2.6.0%2Bxpu-cp311-cp311-linux_x86_64.whl']\n"
        "amd = ['torch==2.8.0+rocm6.4']\n",
        "amd = ['torch']\n[tool.uv.sources]\ntorch = { index = 'r', extra = 'amd' }\n"
        f"[[tool.uv.index]]\nname = 'r'\nurl = '{INDEX}/rocm6.4'\nexplicit = true\n",
    ],
)
def test_extras_for_other_vendors_are_neither_chosen_nor_suggested(others):
    head = "[project.optional-dependencies]\nnew = ['xformers==0.0.31']\n"
    write("p.toml", head + others)
    assert load(Path("p.toml"), [H100], "3.11").chosen_sections == ["new"]
    write("p.toml", f"{head}old = ['xformers==0.0.30']\n{others}")
    with pytest.raises(InputError, match=r"extras or groups: new, old$"):
        check_file(Path("p.toml"), [H100], "3.11")


def test_a_limit_that_the_file_keeps_already_is_not_added():
    text = "torch==2.2.2\nnumpy>=1,!=2.*,<3\n"
    assert pins("r.txt", text, H100) == text


def test_a_file_keeps_its_owner_and_mode():
    write("r.txt", "torch\n")
    owner = (4321, 8765) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown("r.txt", *owner)
    os.chmod("r.txt", 0o600)
    assert pin("r.txt") != b"torch\n"
    after = os.stat("r.txt")
    assert (after.st_uid, after.st_gid, after.st_mode & 0o777) == (*owner, 0o600)


def test_the_work_grows_in_proportion_to_the_requirements():
    def lines_run(count):
        lines = (f"p{n}==1\nq{n} @ https://h/q{n}.zip\n" for n in range(count))
        write("r.txt", "torch==2.10.0\n" + "".join(lines))
        total, tracer = 0, sys.gettrace()

        def trace(frame, event, argument):
            nonlocal total
            total += event == "line"
            return trace if re.search("/(pinning|project)/", frame.f_code.co_filename) else None

        sys.settrace(trace)
        try:
            check_file(Path("r.txt"), [H100], "3.11")
        finally:
            sys.settrace(tracer)
        return total

    _, few, more, most = map(lines_run, (1, 1, 41, 81))  # the first run fills the caches
    assert most - more < 1.05 * (more - few)
