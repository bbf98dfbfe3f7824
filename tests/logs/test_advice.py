"""The advice fits the setting, and names what to change. The logs are simulated."""

import re

import pytest

from envfix.logs import diagnose_text
from envfix.logs.rules import advice_entries, rules
from envfix.skew.breaks import known_breaks

SITE = "/v/lib/python3.11/site-packages"
SAMPLES = [rule.sample for rule in rules() if rule.role != "noise"]


def frame(file):
    return f'  File "{SITE}/{file}", line 9, in step\n'


def advice(text):
    diagnosis = diagnose_text(text)
    return f"{diagnosis.cause.fix} | {diagnosis.command}"


def test_no_advice_on_a_cluster_is_to_reboot():
    logs = (f"{sample}\nsrun: error: node7: task 0: Exited" for sample in SAMPLES)
    assert not [log for log in logs if re.search("reboot|rmmod", advice(log))]


@pytest.mark.parametrize("file", ["jax/_src/api.py", "tensorflow/python/a.py", "cupy/a.py"])
@pytest.mark.parametrize(
    "error",
    [
        "no kernel image is available for execution on the device",
        "CUDA driver version is insufficient for CUDA runtime version",
        "CUDNN_STATUS_ALLOC_FAILED",
        "libcudnn.so.9: cannot open shared object file",
    ],
)
def test_another_framework_is_not_told_to_change_torch(file, error):
    diagnosis = diagnose_text(f"GPU 0: NVIDIA L4\n{frame(file)}InternalError: {error}")
    assert diagnosis.stack is None
    assert not re.search(r"(?<!Unless )torch", diagnosis.cause.fix + diagnosis.command)


@pytest.mark.parametrize(
    ("text", "said", "unsaid"),
    [
        ("Collecting kit\nerror: subprocess-exited-with-error", "pip install -v", "NCCL_DEBUG"),
        ("RuntimeError: HIP error: invalid device function", "no ROCm builds", "envfix resolve"),
        (
            '  File "/Users/a/b.py", line 1\nAssertionError: Torch not compiled with CUDA enabled',
            "`mps`",
            "CUDA build",
        ),
        (
            "/usr/lib/wsl/lib\nRuntimeError: Found no NVIDIA driver on your system",
            "Windows",
            "--gpus",
        ),
        ("C:\\v\\site-packages\\a.py\nMemoryError", "paging file", "free -h"),
        ("Cell In[3], line 1\nAttributeError: _ARRAY_API not found", "Restart the notebook", "apt"),
        ('a.cu(4): error: identifier "FLT_MAX" is undefined', "#include <float.h>", "torch"),
        ("ImportError: libGL.so.1: cannot open shared object file", "libgl1", "pip"),
        (
            f"ImportError: {SITE}/flash_attn_2_cuda.so: undefined symbol: _ZN3c105ErrorE",
            "`FLASH_ATTENTION_FORCE_BUILD=TRUE`",
            "flash_attn_2_cuda",
        ),
        (
            "ImportError: /envs/vllm/src/ops.so: undefined symbol: _ZN3c105ErrorE",
            "--no-build-isolation",
            "vllm",
        ),
        (
            "PyTorch version: 2.5.1\nModuleNotFoundError: No module named 'torchvision'",
            "`pip install torchvision==0.20.1`",
            "CUDA_HOME",
        ),
        ("ModuleNotFoundError: No module named 'apex'", "git+https://github.com/NVIDIA/apex", "-r"),
        ("ModuleNotFoundError: No module named 'triton'", "`triton-windows`", "CUDA_HOME"),
        ("ModuleNotFoundError: No module named 'mmcv._ext'", "mim install", "CUDA_HOME"),
        (
            f"{SITE}/kit/core.py in build()\nNameError: name 'Box' is not defined",
            "upgrade kit",
            "own code",
        ),
        ("ModuleNotFoundError: No module named 'keras.src.legacy'", "keras>=3.0", "<3"),
        ("ModuleNotFoundError: No module named 'keras.src.engine'", ">=2.13,<2.16", "<2.13"),
        ("ModuleNotFoundError: No module named 'keras.layers.merge'", "tensorflow<2.9", "<2.13"),
        ("ImportError: cannot import name 'LiteralString' from 'typing'", "3.11 or later", "3.8"),
        ("ImportError: first run `pip install xformers`", "xformers torch==", "--upgrade"),
        ("Node failed: 'Chatbot' object has no attribute 'style'", "'gradio<4.0'", "envfix run"),
        (
            "Failed to import kit because of the following error (look up to see its traceback): "
            "cannot import name 'PartialState' from 'accelerate'",
            "--upgrade 'accelerate>=0.17.1,<1'",
            "further up",
        ),
        ("ImportError: cannot import name 'Self' from 'typing'", "Python 3.11 or later", "pip"),
        ("a.c:1:1: fatal error: mpi.h: No such file or directory", "libopenmpi-dev", "CUDA_HOME"),
        (
            "RuntimeError: Could not load libtorchcodec.\n"
            "FFmpeg version 7: libavutil.so.59: cannot open shared object file\n"
            "FFmpeg version 6: libstdc++.so.6: version `GLIBCXX_3.4.32' not found",
            "libstdcxx-ng",
            "ffmpeg",
        ),
        (
            frame("basicsr/data/a.py")
            + "ModuleNotFoundError: No module named 'torchvision.transforms.functional_tensor'",
            "`torchvision.transforms.functional`",
            "pip install",
        ),
    ],
)
def test_the_advice(text, said, unsaid):
    assert said in advice(text)
    assert unsaid not in advice(text)


def test_a_paste_gives_both_versions_and_the_pin():
    diagnosis = diagnose_text(
        f"gradio 5.1.0\nhuggingface_hub==1.2.0\n{frame('gradio/oauth.py')}"
        f"ImportError: cannot import name 'HfFolder' from 'huggingface_hub' ({SITE}/hub.py)"
    )
    assert diagnosis.cause.summary == (
        "gradio 5.1.0 uses `huggingface_hub.HfFolder`, which huggingface-hub removed in 1.0"
    )
    assert (diagnosis.cause.category, diagnosis.requirements) == (
        "version-skew",
        ("huggingface-hub<1.0",),
    )


def test_advice_is_only_for_rules_that_exist():
    names = {name for rule in rules() for name in (rule.id, rule.category)} | {"unrecognised"}
    assert {name for entry in advice_entries() for name in entry["for"]} <= names


@pytest.mark.parametrize("row", [r for r in known_breaks() if r.why], ids=lambda r: r.sample[-50:])
def test_no_rule_hides_a_known_break(row):
    assert diagnose_text(row.sample).requirements[0].startswith(row.provider)
