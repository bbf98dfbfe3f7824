"""`--format kaggle`: the lock, the wheelhouse, and the notebook in a real kernel."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path

import nbformat
import pytest
from fake_index import wheel
from fake_nvidia import simulated_machine
from source_package import add_sdist, source_files
from user import UV, User

from envfix.host.presets import presets
from envfix.recipes.folder import read_plan
from envfix.recipes.kaggle import kaggle_files
from envfix.recipes.options import RecipeOptions

PYTHON = f"3.{sys.version_info.minor}"
KAGGLE = ("resolve", "--format", "kaggle", "--python", PYTHON)
IMAGE_TORCH = "2.11.0+cu128"
EXECUTE = """
import sys, nbclient, nbformat
notebook = nbformat.read(sys.argv[1], 4)
try:
    nbclient.execute(notebook, kernel_name="image", timeout=900, startup_timeout=300)
except nbclient.exceptions.CellExecutionError as error:
    print("stopped:", error.evalue, file=sys.stderr)
    sys.exit(1)
finally:
    for cell in notebook.cells:
        print(*(output.get("text", "") for output in cell.get("outputs", ())), sep="", end="")
"""


class Image:
    """A stand-in for Kaggle's image: a venv with a kernel, and a folder for its datasets."""

    def __init__(self, user):
        self.user, self.root = user, user.folder / "image"
        self.python, self.input = self.root / "bin/python", user.folder / "input"
        subprocess.run([UV, "venv", "-q", "--python", sys.executable, self.root], check=True)
        self.site = self.root / f"lib/python{PYTHON}/site-packages"
        (self.site / "kernel.pth").write_text(sysconfig.get_path("purelib"))
        argv = [str(self.python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        kernel = {"argv": argv, "display_name": "image", "language": "python"}
        user.write("jupyter/kernels/image/kernel.json", json.dumps(kernel))

    def add(self, name, version, files=None):
        file_name, data = wheel(name, version, files=files)
        (self.root / file_name).write_bytes(data)
        self.install("--no-deps", self.root / file_name)

    def add_torch(self, version):
        code = {"torch/__init__.py": "", "torch/version.py": f"__version__ = '{version}'\n"}
        self.add("torch", version, code)

    def install(self, *arguments):
        self.user.run(UV, "pip", "install", "--python", self.python, *arguments).ok()

    def attach(self, where="datasets/someone/gpu-env-wheels"):
        """Upload the wheelhouse as Kaggle does, which drops `+` from names."""
        folder = self.input / where
        folder.mkdir(parents=True)
        for path in (self.user.folder / "gpu-env/wheelhouse").iterdir():
            shutil.copy(path, folder / path.name.replace("+", ""))
        return folder

    def execute(self, before="", after="", smoke=False, around=(), **variables):
        notebook = nbformat.read(self.user.folder / "gpu-env/notebook.ipynb", 4)
        nbformat.validate(notebook)
        ours = notebook.cells if smoke else notebook.cells[:-1]
        notebook.cells = [
            nbformat.v4.new_code_cell(before),
            *ours,
            nbformat.v4.new_code_cell(after),
        ]
        nbformat.write(notebook, self.user.folder / "mine.ipynb")
        folders = ("JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR", "TMPDIR")
        variables |= dict.fromkeys(folders, self.user.folder / "jupyter")
        command = [*around, sys.executable, "-c", EXECUTE, "mine.ipynb"]
        return self.user.run(*command, ENVFIX_WHEELHOUSE=self.input, **variables)


@pytest.fixture(autouse=True)
def indexes(pypi, pytorch):
    pypi.add_torch("2.10.0", "2.11.0", requires=["helper"])
    pytorch.add_torch(IMAGE_TORCH, requires=["helper"])
    pypi.add("helper", "2.0")
    pypi.add("labelled", "1.0+cu128")


@pytest.fixture
def image(user):
    image = Image(user)
    image.add_torch(IMAGE_TORCH)
    image.add("helper", "1.0")
    return image


def pins(user, *arguments):
    plan = user.envfix(*KAGGLE, *arguments, "--json").ok().json
    return plan["pins"], {finding["rule"]: finding for finding in plan["findings"]}


@pytest.mark.slow
def test_the_lock_keeps_to_the_image_as_far_as_the_requirements_allow(user, pypi):
    for version in ("2.1.3", "2.4.0"):
        pypi.add("numpy", version)
    pypi.add("old-fashioned", "1.0", ["torch==2.10.0"])
    locked, findings = pins(user, "numpy")
    assert (locked["torch"], locked["numpy"]) == (IMAGE_TORCH, "2.1.3")
    assert "image-torch" in findings
    locked, _ = pins(user, "numpy>2.2")
    assert (locked["torch"], locked["numpy"]) == (IMAGE_TORCH, "2.4.0")
    for other in ("torch==2.10.0", "old-fashioned"):
        locked, findings = pins(user, "numpy", other, "--upgrade")
        assert (locked["torch"], locked["numpy"]) == ("2.10.0", "2.1.3")
        assert findings["image-torch-replaced"]["severity"] == "warning"


def test_pypi_only_keeps_the_images_torch_where_the_default_index_has_it(user, pytorch):
    _, findings = pins(user, "--pypi-only")
    assert "is not on the default index" in findings["image-torch-replaced"]["summary"]
    locked, findings = pins(user, "--pypi-only", "--target", "kaggle-py312", "--upgrade")
    assert (locked["torch"], "image-torch" in findings, pytorch.requests) == ("2.10.0", True, [])


def test_the_format_implies_the_preset(user):
    for flags, python, torch in (((), "3.13", "2.11.0"), (("--python", "3.12"), "3.12", "2.10.0")):
        plan = user.envfix("resolve", "--format", "kaggle", "--no-lock", "--json", *flags).ok().json
        assert (plan["python"], plan["torch"]["version"]) == (python, torch)
        assert (plan["torch"]["variant"], len(plan["hosts"][0]["gpus"])) == ("cu128", 2)
    plan = user.envfix("resolve", "--format", "kaggle", "--no-lock", "--json", "--cpu").ok().json
    assert (plan["torch"]["version"], plan["torch"]["variant"]) == ("2.11.0", "cpu")


def test_the_metadata_follows_kaggles_rules(user):
    user.envfix(*KAGGLE, "--name", "someone/my-entry").ok()
    kernel = json.loads(user.files()["kernel-metadata.json"])
    assert (kernel["id"], kernel["title"]) == ("someone/my-entry", "my-entry")
    assert (kernel["enable_internet"], kernel["machine_shape"]) == (True, "NvidiaTeslaT4")
    assert kernel["code_file"] in user.files()

    user.envfix(*KAGGLE, "--name", "someone/my-entry", "--wheelhouse", "--gpu", "L4").ok()
    kernel = json.loads(user.files()["kernel-metadata.json"])
    dataset = json.loads(user.files()["wheelhouse/dataset-metadata.json"])
    assert (kernel["enable_internet"], kernel["machine_shape"]) == (False, "NvidiaL4")
    assert kernel["dataset_sources"] == [dataset["id"]] == ["someone/my-entry-wheels"]
    assert (6 <= len(dataset["title"]) <= 50, len(dataset["licenses"])) == (True, 1)


@pytest.mark.slow
def test_the_wheelhouse_holds_the_targets_wheels_and_not_the_images_torch(user, pypi):
    tags = ("cp39-abi3-manylinux_2_17_x86_64", "cp39-abi3-manylinux_2_34_x86_64", "py3-none-any")
    for tag in (*tags, "cp39-abi3-manylinux_2_39_x86_64", "cp39-abi3-win_amd64"):
        pypi.add("compiled", "1.0", tag=tag)
    user.envfix(*KAGGLE, "compiled", "labelled", "--wheelhouse").ok()
    first = user.files()
    assert {name for name in user.files("gpu-env/wheelhouse") if name.endswith(".whl")} == {
        "compiled-1.0-cp39-abi3-manylinux_2_34_x86_64.whl",
        "helper-2.0-py3-none-any.whl",
        "labelled-1.0+cu128-py3-none-any.whl",
    }
    again = user.envfix(*KAGGLE, "compiled", "labelled", "--wheelhouse").ok()
    assert (user.files(), "Downloading" in again.err) == (first, False)
    user.envfix(*KAGGLE).ok()
    assert not (user.folder / "gpu-env/wheelhouse").exists()


def test_a_wheel_that_the_index_changed_is_refused_and_nothing_is_written(user, pypi):
    user.envfix(*KAGGLE).ok()
    before = user.files()
    pypi.pages["/files/helper-2.0-py3-none-any.whl"] = wheel("helper", "2.0", files={"x": ""})[1]
    result = user.envfix(*KAGGLE, "--wheelhouse")
    assert (result.code, "hash that was locked" in result.err, user.files()) == (3, True, before)


@pytest.mark.slow
def test_the_notebook_installs_from_a_wheelhouse_that_lost_its_plus_signs(user, image, pypi):
    add_sdist(pypi, "plain")
    for path, text in source_files("project").items():
        user.write(f"it's $(mine)/{path}", text)
    user.envfix(*KAGGLE, "labelled", "plain", "./it's $(mine)", "--wheelhouse").ok()
    assert "labelled-1.0cu128-py3-none-any.whl" in os.listdir(image.attach())
    pypi.requests.clear()
    after = "import helper, labelled; print('later:', helper.__version__, labelled.__version__)"
    result = image.execute(after=after, PIP_INDEX_URL=pypi.url).ok()
    assert ("later: 2.0 1.0+cu128" in result.out, "restart" in result.out) == (True, False)
    assert pypi.requests == []
    assert {"plain": "1.0", "project": "1.0"}.items() <= user.packages("image").items()
    assert "0 had to be installed" in image.execute().ok().out


@pytest.mark.slow
def test_a_wrong_wheelhouse_stops_the_notebook_before_it_installs(user, image):
    user.envfix(*KAGGLE, "labelled", "--wheelhouse").ok()
    before = user.packages("image")
    assert "Attach its dataset" in image.execute().err
    folder = image.attach("gpu-env-wheels")
    (folder / "labelled-1.0cu128-py3-none-any.whl").write_bytes(b"cut short")
    assert "does not have the locked hash" in image.execute().err
    manifest = folder / "envfix-wheelhouse.json"
    manifest.write_text(manifest.read_text().replace(f'"{PYTHON}"', '"3.9"'))
    assert "is for Python 3.9" in image.execute().err
    assert user.packages("image") == before


@pytest.mark.slow
def test_the_notebook_stops_when_the_image_has_moved_on(user, image, tmp_path):
    user.envfix(*KAGGLE, "--wheelhouse", "--python", "3.14").ok()
    assert f"locked for Python 3.14, and the image has {PYTHON}" in image.execute().err
    user.envfix(*KAGGLE).ok()
    p100 = simulated_machine(tmp_path / "p100", [("Tesla P100-PCIE-16GB", "6.0")])
    assert "has no kernels for sm_60" in image.execute(**p100).out
    image.add_torch("2.13.0+cu130")
    result = image.execute()
    assert (result.code, "the image has changed" in result.err) == (1, True)
    assert f"--python {PYTHON} torch==2.13.0+cu130" in result.err
    assert user.packages("image")["helper"] == "1.0"


@pytest.mark.slow
def test_later_cells_get_the_locked_copy_of_what_was_already_imported(user, image, pypi):
    user.envfix(*KAGGLE, "--index-url", pypi.url).ok()
    after = "import helper; print('later:', helper.__version__)"
    result = image.execute(before="import helper", after=after).ok()
    assert ("later: 2.0" in result.out, "restart the kernel" in result.out) == (True, True)


@pytest.mark.slow
def test_a_loaded_extension_needs_a_restart(user, image, pypi):
    source = user.write(
        "fast.c",
        "#include <Python.h>\n"
        'static PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast"};\n'
        "PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&module); }\n",
    )
    include = f"-I{sysconfig.get_path('include')}"
    subprocess.run(["gcc", "-shared", "-fPIC", include, source, "-o", "fast.so"], cwd=user.folder)
    image.add("helper", "1.1", {"helper/__init__.py": "", "helper/fast.so": ""})
    (user.folder / "fast.so").replace(image.site / "helper/fast.so")
    user.envfix(*KAGGLE, "--index-url", pypi.url).ok()
    twice = "try: envfix_setup.install()\nexcept Exception: pass\nenvfix_setup.install()"
    notebook = user.folder / "gpu-env/notebook.ipynb"
    notebook.write_text(notebook.read_text().replace('"envfix_setup.install()"', json.dumps(twice)))
    result = image.execute(before="import helper.fast", after="print('later')")
    assert (result.code, "restart the kernel" in result.err) == (1, True)
    assert ("later" in result.out, "loaded helper==1.1." in result.err) == (False, True)
    assert "0 had to be installed" in image.execute().ok().out


@pytest.mark.slow
def test_another_torch_takes_the_images_companions_and_libraries_away(user, image, pypi):
    image.add("torchvision", "0.26.0+cu128")
    image.add("nvidia-nccl-cu12", "2.28.9", {"nvidia/nccl/lib/library.so": "nvidia-nccl-cu12"})
    user.envfix(*KAGGLE, "torch==2.11.0", "--pypi-only", "--index-url", pypi.url).ok()
    result = image.execute(after="import torch; print(torch.__version__)").ok()
    assert result.out.endswith("2.11.0+cu130\n")
    assert not {"torchvision", "nvidia-nccl-cu12"} & set(user.packages("image"))
    assert (image.site / "nvidia/nccl/lib/library.so").read_text() == "nvidia-nccl-cu13"


@pytest.mark.slow
def test_with_real_torch_and_no_network_the_notebook_passes_its_smoke_test(tmp_path):
    user = User(tmp_path / "real", CUDA_VISIBLE_DEVICES="")
    image = Image(user)
    image.install("torch==2.10.0", "sympy==1.13.3")
    name, data = wheel("labelled", "1.0+cu128")
    Path(user.folder, name).write_bytes(data)
    flags = ("--target", "kaggle-py312", "--pypi-only", "--wheelhouse")
    user.envfix(*KAGGLE, f"./{name}", "sympy>=1.14", *flags).ok()
    assert sum(path.stat().st_size for path in image.attach().iterdir()) < 10**8
    offline = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-")
    after = "import labelled, sympy; print('later:', labelled.__version__, sympy.__version__)"
    result = image.execute(after=after, smoke=True, around=offline).ok()
    sympy = json.loads(user.files()["plan.json"])["pins"]["sympy"]
    assert ("cpu-only" in result.out, f"later: 1.0+cu128 {sympy}" in result.out) == (True, True)
    on_kaggle = image.execute(smoke=True, around=offline, KAGGLE_KERNEL_RUN_TYPE="Batch")
    assert "the smoke test did not pass" in on_kaggle.err


@pytest.mark.parametrize("index", ["https://mirror.example/simple", "file:///srv/simple"])
def test_the_notebook_asks_no_index_that_only_this_machine_has(user, index):
    pins(user, "helper")
    plan = replace(read_plan(user.folder / "gpu-env"), index_url=index)
    files, _ = kaggle_files(plan, presets()["kaggle"], RecipeOptions("kaggle"), "", None)
    assert (index in files["notebook.ipynb"]) == index.startswith("https")
