"""The GPU branches of the checks of other packages, with stand-ins for those packages."""

import pytest

JAX = """
    import os
    from types import SimpleNamespace

    class Array(list):
        def __matmul__(self, other):
            return Array([sum(map(float.__mul__, r, c)) for c in zip(*other)] for r in self)

        def ravel(self):
            return SimpleNamespace(tolist=lambda: sum(self, [])[: int(os.getenv("RESULTS", 256))])

    __version__, numpy = "0.4.13", SimpleNamespace(array=Array)
    config, device_put = SimpleNamespace(update=max), lambda array, device: array

    def devices():
        assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
        return [SimpleNamespace(platform=os.environ["PLATFORM"], device_kind="A100")]
"""
NUMPY = """
    class array(list):
        def __init__(self, values, dtype=None):
            self.extend(sum(values, []) if isinstance(values[0], list) else values)

        ravel = tolist = reshape = lambda self, *shape: self

    linspace = lambda *arguments, dtype: array([0.0])
"""
ONNXRUNTIME = """
    from unittest.mock import Mock
    import numpy

    __version__, get_available_providers = "1.7.0", lambda: ["CUDAExecutionProvider"]
    InferenceSession = lambda path, providers: Mock(
        get_providers=lambda: providers,
        get_inputs=lambda: [Mock(shape=[1])],
        run=lambda *_: [numpy.array([0.5])],
    )
"""
CTRANSLATE2 = """
    from unittest.mock import Mock

    class StorageView(list):
        from_array = classmethod(lambda cls, array: cls(array))
        to = to_device = lambda self, where: self

    __version__, get_cuda_device_count, Device, DataType = "4.6.0", lambda: 1, Mock(), Mock()
"""


def on_a_gpu(bench, **variables):
    return bench.report("--expect-gpus=1", "--frameworks=none", env=variables)


@pytest.mark.parametrize(
    ("library", "platform", "verdict"),
    [
        ("jax_cuda12_plugin/_linalg.so", "gpu", "verified"),
        ("jax_cuda11_plugin/_linalg.so", "gpu", "verified"),
        ("jaxlib/cuda/_linalg.so", "gpu", "verified"),
        ("jaxlib/cuda/_linalg.so", "cpu", "failed"),
        ("jaxlib/cpu/_lapack.so", "cpu", "cpu-only"),
    ],
)
def test_each_layout_of_jax_for_cuda_must_use_the_gpu(bench, library, platform, verdict):
    (bench.folder / library).parent.mkdir(parents=True)
    bench.write(library, "")
    bench.write("jax.py", JAX)
    assert on_a_gpu(bench, PLATFORM=platform).verdict == verdict


def test_a_result_that_is_cut_short_is_wrong(bench):
    bench.write("jax.py", JAX)
    report = bench.report("--cpu", env={"PLATFORM": "cpu", "RESULTS": "16"})
    assert report.having("fail") == {"framework-jax": "wrong result: it has 16 numbers, not 256"}


@pytest.mark.parametrize("module", ["onnxruntime", "ctranslate2"])
def test_a_build_that_offers_cuda_is_tested_wherever_its_libraries_are(bench, module):
    bench.write("numpy.py", NUMPY)
    bench.write(f"{module}.py", {"onnxruntime": ONNXRUNTIME, "ctranslate2": CTRANSLATE2}[module])
    assert on_a_gpu(bench).verdict == "verified"


@pytest.mark.parametrize(("gpus", "status"), [(0, "skip"), (1, "fail")])
def test_an_import_that_finds_no_gpu_fails_on_a_machine_that_has_one(bench, gpus, status):
    bench.write("app.py", "raise RuntimeError('CUDA driver version is insufficient')")
    report = bench.report(f"--expect-gpus={gpus}", "--frameworks=none", "--import=app")
    assert "import-app" in report.having(status)
