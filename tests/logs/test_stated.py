"""The advice quotes what an installer or a message states. The logs are simulated."""

import pytest
from logs.simulated import NO_KERNEL, launcher, steps, traceback

from envfix.logs import diagnose_text

SITE = "/v/lib/python3.11/site-packages"
CAPPED = "oldkit 1.0 requires transformers<4.20,>=4.18, but you have transformers 4.41.0\n"
LAZY = (
    "RuntimeError: Failed to import kit.io because of the following error "
    "(look up to see its traceback):"
)


@pytest.mark.parametrize(
    "text",
    [
        "viewer 1.4 requires Pillow<10,>=8.1, but you have pillow 11.0.0 which is incompatible.",
        'viewer 1.4 requires pillow<10,>=8.1; extra == "io", but you have pillow 11.0.0 which is',
        "viewer 1.4 has requirement pillow<10,>=8.1, but you have pillow 11.0.0.",
        "ERROR: viewer 1.4 has requirement pillow<10,>=8.1, but you'll have pillow 11.0.0 which",
        "The package `viewer` requires `pillow<10, >=8.1`, but `11.0.0` is installed",
    ],
)
def test_an_installers_warning_gives_its_range(text):
    diagnosis = diagnose_text(text)
    assert diagnosis.command == "python -m pip install 'pillow<10,>=8.1'"
    assert diagnosis.cause.fix.endswith("a release of viewer that accepts pillow 11.0.0")
    assert diagnosis.confidence == "likely"


def test_such_a_warning_gives_way():
    assert diagnose_text(CAPPED + traceback(NO_KERNEL)).cause.rule == "no-kernel-image"
    assert diagnose_text(CAPPED + steps(9)).cause.category == "none"
    assert diagnose_text(CAPPED + CAPPED.replace("oldkit", "other")).confidence == "possible"


def test_the_version_in_a_warning_need_not_be_the_one_that_ran():
    diagnosis = diagnose_text(CAPPED + "No module named 'transformers.models.mistral'")
    assert "4.41.0" not in diagnosis.cause.summary
    assert diagnosis.requirements == ("transformers>=4.34.1",)
    assert "oldkit 1.0 requires `transformers<4.20,>=4.18`" in diagnosis.cause.fix


def test_the_callers_own_range_settles_its_clash():
    error = f"ImportError: cannot import name 'Lid' from 'transformers' ({SITE}/transformers/a.py)"
    text = CAPPED.replace("oldkit", "peft") + traceback(error, file=f"{SITE}/peft/a.py")
    assert diagnose_text(text).command == "python -m pip install 'transformers<4.20,>=4.18'"


@pytest.mark.parametrize(
    "text",
    [
        "The conflict is caused by:\n  The user requested numpy==2.1.0\n"
        "  plots 3.0 depends on numpy>=1.20\n  viewer 1.4 depends on numpy<2 and >=1.22\n"
        "ERROR: ResolutionImpossible",
        "No solution found when resolving dependencies:\nBecause viewer==1.4 depends on\n"
        "numpy<2,>=1.22 and you require viewer==1.4 and numpy==2.1.0, nothing fits.",
    ],
)
def test_a_resolvers_failure_gives_the_range(text):
    fix = diagnose_text(text).cause.fix
    assert fix.startswith("change `numpy==2.1.0` to `numpy<2,>=1.22`")


@pytest.mark.parametrize(
    ("written", "specifier"),
    [
        ("==1.26.*", "==1.26.*"),
        ("==1.26.x", "==1.26.*"),
        (">=1.22,!=1.24.*,<2", ">=1.22,!=1.24.*,<2"),
        (">=1.26.0.dev0,<2", ">=1.26.0.dev0,<2"),
        (">=1.22.*,<2", ">=1.22,<2"),
        (">=1.22+mkl,<2", ">=1.22,<2"),
        (" >= v1.22 and < 2.", ">=1.22,<2"),
    ],
)
def test_a_range_is_read_whole_from_a_message_and_from_a_resolver(written, specifier):
    raised = diagnose_text(traceback(f"ImportError: this requires numpy{written}"))
    assert raised.command == f"python -m pip install 'numpy{specifier}'"
    report = f"The user requested numpy==2.1.0\nviewer 1.4 depends on numpy{written}\n"
    fix = diagnose_text(f"{report}ERROR: ResolutionImpossible").cause.fix
    assert fix.startswith(f"change `numpy==2.1.0` to `numpy{specifier}`")


def test_a_version_that_a_reporter_left_vague_is_not_held_against_a_range():
    text = "numpy version: 1.26.x\n" + traceback("ImportError: this requires numpy>=1.20")
    assert "1.26.x" not in diagnose_text(text).cause.summary


def test_two_packages_that_disagree_are_both_named():
    cause = diagnose_text(
        "viewer 1.4 depends on numpy<2\nplots 3.0 depends on numpy>=2\nERROR: ResolutionImpossible"
    ).cause
    assert cause.summary.startswith("viewer 1.4 requires `numpy<2`, but plots 3.0 requires `numpy>")


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (f"{LAZY} The reader is missing. Get it with `pip install read-kit`.", "read-kit"),
        (f"{LAZY}\nThe reader is missing. Get it with `pip install read-kit`.", "read-kit"),
        ("ImportError: no reader.\nGet one with `pip install -U 'readkit[io]'`", "'readkit[io]'"),
        ("RuntimeError: readkit>=2.1 is needed: pip install 'readkit>=2.1'", "'readkit>=2.1'"),
        ("Loading failed: please upgrade peft to version 0.12.0", "'peft>=0.12.0'"),
        ("No reader. Please run pip install readkit\n" + launcher(0), "readkit"),
        ("#9 4.210 Please use pip<24.1 if you need to use this version.", "'pip<24.1'"),
        ("104.2 ImportError: no reader\n104.2 Try `pip install readkit`", "readkit"),
    ],
)
def test_a_message_that_names_its_cure(text, wanted):
    words = diagnose_text(text).command.split()
    assert (words[3], words[-1]) == ("install", wanted)


def test_buildkits_seconds_are_a_prefix():
    assert diagnose_text("31.07 Killed").cause.category == "host-oom"


@pytest.mark.parametrize(
    "aside",
    [
        "$ pip install readkit",
        "requirements: peft>=0.5 numpy<2",
        "[notice] To update, run: pip install --upgrade pip",
        "WARNING: no fast reader, please run pip install readkit",
        "For faster reading, pip install readkit",
        "Requirement already satisfied: numpy>=1.17 in /v (1.26.4)",
        "Setup failed. Run pip install -r requirements.txt",
    ],
)
def test_a_command_or_a_suggestion_is_not_the_cure(aside):
    assert diagnose_text(f"{aside}\n{launcher(0)}").cause.rule == "launcher-report"


@pytest.mark.parametrize(
    ("compiler", "said"),
    [
        (r"D:\\tools\\mingw64\\bin\\gcc.EXE", "`set CC=cl`"),
        (r"C:\\Program Files\\Build Tools\\bin\\cl.EXE", "`include` and `libs`"),
        ("/usr/bin/gcc-12", "python3-dev"),
        ("/usr/bin/clang", "python3-dev"),
    ],
)
def test_tritons_call_of_the_compiler(compiler, said):
    call = f"Command '['{compiler}', '/t/main.c', '-O3']' returned non-zero exit status 1."
    assert said in diagnose_text(f"InductorError: CalledProcessError: {call}").cause.fix


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            "OSError: Could not find compatible tinycudann extension for compute capability 89.",
            '`TCNN_CUDA_ARCHITECTURES="89"`',
        ),
        (
            "GPU 0: NVIDIA L4\nRuntimeError: pytorch3d was compiled for a different GPU",
            '`TORCH_CUDA_ARCH_LIST="8.9"`',
        ),
        ("RuntimeError: natten was not built for this GPU", "`NATTEN_CUDA_ARCH` to the GPU's"),
        ("RuntimeError: the operator was not built for sm_89", "rebuild it with `TORCH_CUDA_ARCH"),
    ],
)
def test_an_extension_for_another_gpu_is_rebuilt(text, said):
    assert said in diagnose_text(text).cause.fix


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            "conda install pytorch pytorch-cuda=12.1\n"
            "ImportError: /e/libtorch_cuda.so: undefined symbol: cublasA, version libcublas.so.12",
            "`conda list`",
        ),
        (
            "E external/xla/xla/stream_executor/cuda/a.cc:4] failed: CUDNN_STATUS_INTERNAL_ERROR",
            "jax[cuda12]",
        ),
        (
            traceback(
                "AttributeError: module 'torch' has no attribute 'xpu'", file=f"{SITE}/peft/a.py"
            ),
            "older release of peft: `envfix diagnose --online --env",
        ),
        ("AttributeError: module 'torch' has no attribute 'xpu'", "`envfix run --fix"),
    ],
)
def test_the_advice_names_a_command(text, said):
    assert said in diagnose_text(text).cause.fix


@pytest.mark.parametrize(
    ("error", "confidence", "cleared"),
    [
        ("FileNotFoundError: [Errno 2] No such file or directory: 'a.csv'", "likely", True),
        ("ValueError: too many values to unpack (expected 2)", "likely", False),
        ("KeyError: 'loss'", "likely", False),
        ("TypeError: 'Output' object is not iterable", "possible", False),
    ],
)
def test_the_packages_are_cleared_only_with_evidence(error, confidence, cleared):
    diagnosis = diagnose_text(traceback(error))
    assert (diagnosis.cause.rule, diagnosis.confidence) == ("program-error", confidence)
    assert ("not at fault" in diagnosis.cause.fix) == cleared


@pytest.mark.parametrize(
    ("error", "requirements"),
    [
        ("RuntimeError: module compiled against API version 0x12 but this", ("numpy>=2",)),
        (
            "ValueError: numpy.ndarray size changed. Expected 96 from C header, got 88",
            ("numpy<2,>=1.23",),
        ),
        ("ValueError: numpy.dtype size changed. Expected 96 from C header, got 88", ("numpy<2",)),
        ("ModuleNotFoundError: No module named 'numpy._core'", ("numpy>=1.26.1",)),
        ("ModuleNotFoundError: No module named 'numpy._core.numeric'", ("numpy>=2.0.2",)),
        (
            traceback(
                "AttributeError: module 'numpy' has no attribute 'long'", file=f"{SITE}/scipy/a.py"
            ),
            ("numpy>=2",),
        ),
        (
            "TypeError: HTTPTransport.__init__() got an unexpected keyword argument "
            "'socket_options'",
            ("httpx>=0.25",),
        ),
        ("Exception: Could not deserialize ATN with version 4 (expected 3).", ()),
        (
            "Loading failed: `.to` is not supported for `4-bit` or `8-bit` models",
            ("transformers>=4.45",),
        ),
    ],
)
def test_a_known_break_points_the_right_way(error, requirements):
    assert diagnose_text(error).requirements == requirements


@pytest.mark.parametrize(
    ("error", "category", "said"),
    [
        ("ModuleNotFoundError: No module named '_sqlite3'", "library-missing", "libsqlite3-dev"),
        ("ModuleNotFoundError: No module named '_tkinter'", "library-missing", "python3-tk"),
        ("ModuleNotFoundError: No module named 'resource'", "feature-unsupported", "WSL2"),
        ("ModuleNotFoundError: No module named 'winreg'", "feature-unsupported", "on Windows"),
        ("AttributeError: module 'os' has no attribute 'fork'", "feature-unsupported", "WSL2"),
        ("ModuleNotFoundError: No module named 'telnetlib'", "version-skew", "3.12 or older"),
    ],
)
def test_pythons_version_is_blamed_only_where_another_would_help(error, category, said):
    cause = diagnose_text(traceback(error, file=f"{SITE}/peft/a.py")).cause
    assert (cause.category, said in cause.fix) == (category, True)
