"""The parties to a failure, read from simulated tracebacks, and the pins that need no index."""

import pytest

from envfix.catalog.imports import distribution_of
from envfix.skew.breaks import breaks_in, known_breaks
from envfix.skew.clash import read_clash
from envfix.skew.pins import find_pins
from envfix.skew.site import SitePackages
from envfix.skew.tracebacks import read_tracebacks

SITE = "/srv/env/lib/python3.11/site-packages"


def traceback(error, *files, source="pass"):
    frames = ["/srv/job/train.py", *(f"{SITE}/{file}" for file in files)]
    lines = (f'  File "{path}", line 3, in <module>\n    {source}\n' for path in frames)
    return f"Traceback (most recent call last):\n{''.join(lines)}{error}\n"


def offline(text, **versions):
    site = SitePackages({name.replace("_", "-"): version for name, version in versions.items()})
    clash = read_clash(text, site)
    return clash, [pin.requirement for pin in find_pins(clash, site)] if clash else None


HF_FOLDER = (
    "ImportError: cannot import name 'HfFolder' from 'huggingface_hub' "
    f"({SITE}/huggingface_hub/__init__.py)"
)
CASES = [
    (HF_FOLDER, ["gradio/oauth.py"], "name", "gradio", "huggingface-hub<1.0"),
    (
        "ModuleNotFoundError: No module named 'torchvision.transforms.functional_tensor'",
        ["basicsr/data/degradations.py"],
        "module",
        "basicsr",
        "torchvision<0.17",
    ),
    (
        "TypeError: Client.__init__() got an unexpected keyword argument 'proxies'",
        ["openai/_base_client.py"],
        "signature",
        "openai",
        "httpx<0.28",
    ),
    (
        "AttributeError: module 'PIL.Image' has no attribute 'ANTIALIAS'",
        [],
        "name",
        None,
        "pillow<10.0",
    ),
    (
        "AttributeError: 'FreeTypeFont' object has no attribute 'getsize'",
        [],
        "member",
        None,
        "pillow<10.0",
    ),
    (
        "AttributeError: `np.float_` was removed in the NumPy 2.0 release. Use `np.float64`.",
        ["chromadb/api/types.py", "numpy/__init__.py"],
        "stated",
        "chromadb",
        "numpy<2.0",
    ),
    (
        "TypeError: Descriptors cannot be created directly.",
        ["tensorboardX/proto/summary_pb2.py", "google/protobuf/descriptor.py"],
        "stated",
        "tensorboardx",
        "protobuf<3.21",
    ),
    (
        "AssertionError: MMCV==2.2.0 is incompatible. Please install mmcv>=2.0.0rc4, <2.2.0.",
        ["mmdet/__init__.py"],
        "stated",
        "mmdet",
        "mmcv>=2.0.0rc4,<2.2.0",
    ),
    ("ModuleNotFoundError: No module named 'cv2'", [], "absent", None, "opencv-python"),
]


@pytest.mark.parametrize(("error", "files", "kind", "caller", "pin"), CASES)
def test_a_traceback_gives_both_parties_and_a_pin(error, files, kind, caller, pin):
    clash, pins = offline(traceback(error, *files))
    assert (clash.kind, clash.caller, pins) == (kind, caller, [pin])


def test_the_sentence_names_both_parties_with_their_versions():
    versions = {"gradio": "5.1.0", "huggingface-hub": "1.2.0"}
    site = SitePackages(versions)
    clash = read_clash(traceback(HF_FOLDER, "gradio/__init__.py", "gradio/oauth.py"), site)
    assert clash.importing == "gradio"
    assert clash.describe(versions) == (
        "gradio 5.1.0 uses `huggingface_hub.HfFolder`, which huggingface-hub 1.2.0 does not have"
    )


def test_the_table_gives_no_pin_that_the_installed_release_already_meets():
    assert offline(traceback(HF_FOLDER, "gradio/oauth.py"), huggingface_hub="0.30.0")[1] == []


def test_a_name_that_came_later_gives_a_lower_bound():
    error = HF_FOLDER.replace("HfFolder", "split_torch_state_dict_into_shards")
    assert offline(traceback(error), huggingface_hub="0.20.3")[1] == ["huggingface-hub>=0.21.4"]


def test_an_unknown_import_name_is_never_taken_for_a_distribution():
    clash, pins = offline(traceback("ModuleNotFoundError: No module named 'utils'"))
    assert (clash.kind, clash.provider, pins) == ("absent", None, [])
    assert distribution_of("google.protobuf.internal") == "protobuf"
    assert distribution_of("google.colab") is None


@pytest.mark.parametrize(
    "error",
    [
        "ImportError: cannot import name 'load' from 'datasets' (/srv/job/datasets/__init__.py)",
        "ImportError: cannot import name 'Queue' from 'queue' (/srv/job/queue.py)",
        "AttributeError: partially initialized module 'random' has no attribute 'randint'",
        "AttributeError: module 'numpy' has no attribute 'array' (consider renaming 'numpy.py')",
        "ModuleNotFoundError: No module named 'datasets.coco'; 'datasets' is not a package",
        "ModuleNotFoundError: No module named 'code.utils'; 'code' is not a package",
        "AttributeError: 'NoneType' object has no attribute 'shape'",
        "TypeError: my_step() got an unexpected keyword argument 'lr'",
        "ValueError: the batch must have size>=2",
        "AttributeError: 'Trainer' object has no attribute 'model'",
        "TypeError: Net.__init__() got an unexpected keyword argument 'num_classes'",
        "TypeError: load() takes 1 positional argument but 2 were given",
        "TypeError: argument of type 'bool' is not iterable",
    ],
)
def test_the_projects_own_mistakes_are_no_clash(error):
    assert offline(traceback(error))[0] is None


@pytest.mark.parametrize(
    "folder", ["/usr/lib/python3.10/", "/opt/py/lib/python3.13t/", "C:\\Python310\\lib\\"]
)
def test_pythons_own_file_that_lacks_a_name_is_a_clash(folder):
    error = f"ImportError: cannot import name 'Self' from 'typing' ({folder}typing.py)"
    assert offline(traceback(error))[0].provider == "python"


def test_a_lazy_import_is_read_through_to_its_cause():
    text = (
        traceback(HF_FOLDER, "diffusers/utils/hub_utils.py")
        + "\nThe above exception was the direct cause of the following exception:\n\n"
        + traceback("RuntimeError: Failed to import diffusers.models", "peft/__init__.py")
    )
    clash, _ = offline("".join(f"[rank0]: {line}\n" for line in text.splitlines()))
    assert (clash.caller, clash.importing) == ("diffusers", "peft")


@pytest.mark.parametrize(
    "frame",
    [
        f"File {SITE}/gradio/oauth.py:13, in <module>\n     12 import os\n---> 13 from x import y",
        f"{SITE}/gradio/oauth.py in <module>\n---> 13 from x import y",
        f"│ {SITE}/gradio/oauth.py:13 in <module> │\n│ ❱  13 from x import y    │",
        '  File "C:\\env\\Lib\\site-packages\\gradio\\oauth.py", line 13\r\n    from x import y\r',
    ],
)
def test_notebooks_rich_and_windows_give_the_same_frame(frame):
    clash, _ = offline(f"{frame}\n\n{HF_FOLDER}")
    assert (clash.caller, clash.line, clash.source) == ("gradio", 13, "from x import y")


def keyword(function, name):
    return f"TypeError: {function}() got an unexpected keyword argument '{name}'"


@pytest.mark.parametrize(
    ("text", "pin", "guessed"),
    [
        (keyword("Accelerator.__init__", "logging_dir"), "accelerate<0.20", False),
        (keyword("LoraConfig.__init__", "eva_config"), "peft>=0.14.0", False),
        (keyword("__init__", "progress_bar_refresh_rate"), "pytorch-lightning<1.7", True),
        (keyword("MyForCausalLM.forward", "cache_position"), "transformers<4.38", True),
        (
            traceback(
                keyword("Mine.compute_loss", "num_items_in_batch"), "transformers/trainer.py"
            ),
            "transformers<4.46",
            False,
        ),
        (
            traceback(
                "TypeError: Mine.log() takes 2 positional arguments but 3 were given",
                "transformers/trainer.py",
                source="self.log(logs, start_time)",
            ),
            "transformers<4.47",
            False,
        ),
        (
            "AttributeError: 'DynamicCache' object has no attribute 'get_max_length'",
            "transformers>=4.36.2,<4.49",
            False,
        ),
        ("AttributeError: module 'jax.random' has no attribute 'KeyArray'", "jax<0.4.24", False),
    ],
)
def test_the_table_finds_the_package_behind_a_class_and_the_direction(text, pin, guessed):
    clash, pins = offline(text)
    assert (pins, clash.guessed) == ([pin], guessed)


@pytest.mark.parametrize("row", [r for r in known_breaks() if r.why], ids=lambda r: r.sample[-50:])
def test_a_known_break_gives_its_pin(row):
    clash, pins = offline(row.sample)
    assert (clash.provider, clash.instead) == (row.provider, row.instead)
    assert row.module or pins == [row.provider + row.specifier]


def lacks(owner, name):
    return f"AttributeError: '{owner}' object has no attribute '{name}'"


@pytest.mark.parametrize(
    "text",
    [
        traceback(lacks("LlamaTokenizerFast", "sp_model")),
        lacks("BertTokenizer", "encoder"),
        traceback(lacks("LlamaModel", "generate"), "torch/nn/modules/module.py"),
        lacks("tuple", "get_seq_length"),
        traceback(lacks("TrainConfig", "pad_token_id")),
        traceback(lacks("AdamW", "train")),
        traceback("NameError: name 'Replicate' is not defined"),
        traceback("ModuleNotFoundError: No module named 'numba.decorators'"),
        traceback("TypeError: spectral_norm() takes 1 positional argument but 2 were given"),
        traceback("TypeError: Clip.mel() takes 1 positional argument but 2 were given"),
        keyword("TiffWriter.write", "compress"),
        "AttributeError: partially initialized module 'mediapipe' has no attribute 'solutions'",
    ],
    ids=lambda text: text[-50:],
)
def test_a_message_that_only_resembles_a_known_break_is_none(text):
    assert not [row for raised in read_tracebacks(text) for row in breaks_in(raised)]


@pytest.mark.parametrize(
    ("text", "broken", "working", "pin"),
    [
        (keyword("Encoder.__init__", "offload_state_dict"), "4.57.0", "4.57.1", ">=4.57.1"),
        ("ValueError: `.to` is not supported for `4-bit` or `8-bit`", "4.44.2", "4.45.0", ">=4.45"),
        (lacks("OldModel", "_supports_sdpa"), "4.54.0", "4.53.3", "<4.54"),
    ],
)
def test_a_known_break_of_transformers_ends_at_its_release(text, broken, working, pin):
    assert offline(text, transformers=broken)[1] == [f"transformers{pin}"]
    assert not offline(text, transformers=working)[1]


def test_the_version_that_peft_wants_to_be_above_is_itself_enough():
    error = (
        "ImportError: Found an incompatible version of torchao. Found version 0.1.0, "
        "but only versions above 0.4.0 are supported"
    )
    assert offline(error, torchao="0.1.0")[1] == ["torchao>=0.4.0"]


@pytest.mark.parametrize(
    ("message", "pins"),
    [
        ("This package is incompatible with numpy>=2.0", None),
        ("kit is not compatible with `numpy>=2`. Please install `numpy<2`", ["numpy<2"]),
        ("kit does not support numpy>=2, please run pip install 'numpy<2'", ["numpy<2"]),
        ("kit doesn't work with torch>=2.6, you need an older one", None),
        ("You have peft<0.5 installed, but this needs peft>=0.5", ["peft>=0.5"]),
        ("Detected torch<2.0, please upgrade torch", None),
        ("numpy>=2 is not supported. Please install an older version", None),
        ("transformers<4.40 is too old, please upgrade", None),
        ("For torch>=2.0 you need to install triton>=2.1", ["triton>=2.1"]),
        ("When using transformers>=4.45 you must pass `cache`", None),
        ("Make sure you have peft>=0.5 installed", ["peft>=0.5"]),
        ("Please upgrade: kit is only compatible with peft>=0.5", ["peft>=0.5"]),
        ("peft>=0.5 is required, but it was not found", ["peft>=0.5"]),
        ("Your version is not supported: peft>=0.5 is required", ["peft>=0.5"]),
        ("kit requires peft>=0.5, found 0.4", ["peft>=0.5"]),
        ("kit requires peft>=0.5 found 0.4", ["peft>=0.5"]),
        ("peft<0.5 detected. Please upgrade", None),
        ("Required package not found: peft>=0.5", ["peft>=0.5"]),
    ],
)
def test_a_range_that_a_message_rules_out_is_never_its_pin(message, pins):
    assert offline(traceback(f"RuntimeError: {message}"))[1] == pins


def test_a_model_type_gives_the_release_that_added_it():
    error = "ValueError: It has model type `{}` but Transformers does not recognize this."
    assert offline(error.format("qwen3"))[1] == ["transformers>=4.51.3"]
    assert offline(error.format("home_made"))[0] is None


def test_a_known_break_never_blames_a_package_that_is_not_installed(tmp_path):
    text = "TypeError: argument of type 'bool' is not iterable"
    assert read_clash(text, SitePackages.at([tmp_path])) is None
