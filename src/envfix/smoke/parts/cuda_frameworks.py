"""One small computation in each framework, compared with a reference.

With a GPU, a result that came from the CPU is a failure. Without one, each check proves that the
framework finds the CUDA libraries that it would load.
"""

from __future__ import annotations

import ctypes
import glob
import importlib
import math
import mmap
import os
import re
import sys
from typing import Any

from envfix.smoke.parts.task import CheckError, NotOfferedError, Task

# Small whole numbers, so that the product is exact even where the GPU rounds to TF32.
_MATRIX = [[float((3 * row + column) % 7 - 3) for column in range(16)] for row in range(16)]
_SQUARE = [sum(a * b for a, b in zip(row, column)) for row in _MATRIX for column in zip(*_MATRIX)]
_CUDA_LIBRARY = re.compile(
    rb"lib(?:cublas|cublasLt|cudart|cudnn|cufft|curand)\.so\.\d+(?:\.\d+)?(?=\0)"
)
_LOADS = "finds its CUDA libraries; no GPU was used"


def check_jax(task: Task) -> str:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes 75% of each GPU
    jax = importlib.import_module("jax")
    plugins = _installed("jax_cuda??_plugin")
    # Before there were plugins, jaxlib itself had a CUDA build.
    for_gpu = _meant_for_gpu(task, "jax", bool(plugins or _installed("jaxlib/cuda/*.so")))
    if not task.on_gpu:
        jax.config.update("jax_platforms", "cpu")
    devices = jax.devices()
    if task.on_gpu and devices[0].platform == "cpu":
        raise CheckError("JAX found no GPU, and fell back to the CPU")
    for device in devices:
        matrix = jax.device_put(jax.numpy.array(_MATRIX), device)
        _compare((matrix @ matrix).ravel().tolist(), _SQUARE)
    if task.on_gpu:
        return _on_gpus(task, "JAX", jax, [device.device_kind for device in devices])
    if not (for_gpu and plugins):
        return f"JAX {jax.__version__} computes on the CPU"
    cuda = max(plugins).split("_")[1]
    backend = importlib.import_module(f"jax_plugins.xla_{cuda}")
    if hasattr(backend, "_load_nvidia_libraries"):
        backend._load_nvidia_libraries()
    versions = importlib.import_module(f"jax_{cuda}_plugin._versions")
    for library in ("cudnn", "cufft", "cusolver", "cublas", "cusparse"):
        getattr(versions, f"{library}_get_version", int)()
    return f"JAX {jax.__version__} {_LOADS}"


def check_tensorflow(task: Task) -> str:
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    # Without a GPU it logs the absent driver as an error, which is no fault there.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1" if task.on_gpu else "3")
    tf = importlib.import_module("tensorflow")
    for_gpu = _meant_for_gpu(task, "tensorflow", tf.test.is_built_with_cuda())
    gpus = tf.config.list_physical_devices("GPU") if task.on_gpu else []
    if task.on_gpu and not gpus:
        raise CheckError("TensorFlow found no GPU, and would fall back to the CPU")
    for place in [f"GPU:{index}" for index in range(len(gpus))] or ["CPU:0"]:
        with tf.device(place):
            square = tf.matmul(tf.constant(_MATRIX), tf.constant(_MATRIX))
            summed = tf.nn.conv2d(tf.ones([1, 8, 8, 4]), tf.ones([3, 3, 4, 1]), 1, "VALID")
        if not square.device.endswith(place):
            raise CheckError(f"TensorFlow computed on {square.device}, not on {place}")
        _compare(square.numpy().ravel().tolist(), _SQUARE)
        _compare(summed.numpy().ravel().tolist(), [36.0] * 36)
    if gpus:
        details = map(tf.config.experimental.get_device_details, gpus)
        return _on_gpus(
            task, "TensorFlow", tf, [each.get("device_name", "GPU") for each in details]
        )
    if not for_gpu:
        return f"TensorFlow {tf.__version__} computes on the CPU"
    _load_as_tensorflow_does(os.path.dirname(tf.__file__ or ""))
    return f"TensorFlow {tf.__version__} {_LOADS}"


def _load_as_tensorflow_does(folder: str) -> None:
    """Call its own function that opens every CUDA library, and see which it got."""
    library = ctypes.CDLL(os.path.join(folder, "libtensorflow_framework.so.2"))
    for space in ("3tsl", "15stream_executor"):
        function = getattr(
            library, f"_ZN{space}8internal9DsoLoader22TryDlopenCUDALibrariesEv", None
        )
        if function:
            function(ctypes.create_string_buffer(256))  # room for the status that it returns
            with open("/proc/self/maps") as maps:
                loaded = maps.read()
            names = ("cudart", "cublas", "cufft", "cusolver", "cusparse", "cudnn")
            missing = [f"lib{name}" for name in names if f"/lib{name}.so" not in loaded]
            if missing:
                raise CheckError(f"TensorFlow cannot load {', '.join(missing)}")
            return
    raise NotOfferedError("this TensorFlow has no way to load its CUDA libraries without a GPU")


def check_cupy(task: Task) -> str:
    if not _meant_for_gpu(task, "cupy", True):
        raise NotOfferedError("CuPy computes only on a GPU")
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        if task.on_gpu or "libcuda.so" not in str(error):
            raise
        raise NotOfferedError("this CuPy does not import without NVIDIA's driver") from None
    for name in ("cublas", "cusolver", "cusparse", "curand"):
        importlib.import_module(f"cupy_backends.cuda.libs.{name}")
    nvrtc = importlib.import_module("cupy_backends.cuda.libs.nvrtc").getVersion()[0]
    built = importlib.import_module("cupy_backends.cuda.api.driver").get_build_version() // 1000
    if built and nvrtc != built:
        raise CheckError(f"CuPy is built for CUDA {built}, and loads the NVRTC of CUDA {nvrtc}")
    if not task.on_gpu:
        return f"CuPy {cupy.__version__} {_LOADS}"
    names = []
    for index in range(cupy.cuda.runtime.getDeviceCount()):
        with cupy.cuda.Device(index):
            matrix = cupy.asarray(_MATRIX, dtype="float32")
            _compare((matrix @ matrix + 0).ravel().tolist(), _SQUARE)  # the sum needs NVRTC
        names.append(cupy.cuda.runtime.getDeviceProperties(index)["name"].decode())
    return _on_gpus(task, "CuPy", cupy, names)


def check_onnxruntime(task: Task) -> str:
    ort, numpy = importlib.import_module("onnxruntime"), importlib.import_module("numpy")
    folder, cuda = os.path.dirname(ort.__file__ or ""), "CUDAExecutionProvider"
    providers = glob.glob(os.path.join(glob.escape(folder), "capi", "*providers_cuda.*"))
    offered = cuda in ort.get_available_providers()
    for_gpu = _meant_for_gpu(task, "onnxruntime", offered or bool(providers))
    if for_gpu and not offered:
        raise CheckError(
            "the CPU build of onnxruntime has overwritten the files of onnxruntime-gpu"
        )
    if for_gpu and providers and sys.platform == "linux":
        _open_named_in(providers[0])
    provider = cuda if task.on_gpu else "CPUExecutionProvider"
    session = ort.InferenceSession(
        os.path.join(folder, "datasets", "sigmoid.onnx"), providers=[provider]
    )
    if session.get_providers()[0] != provider:
        raise CheckError("onnxruntime could not start its CUDA provider, and fell back to the CPU")
    session.disable_fallback()
    (given,) = session.get_inputs()
    values = numpy.linspace(-3, 3, math.prod(given.shape), dtype="float32").reshape(given.shape)
    (result,) = session.run(None, {given.name: values})
    _compare(result.ravel().tolist(), [1 / (1 + math.exp(-x)) for x in values.ravel().tolist()])
    if task.on_gpu:
        return _on_gpus(task, "onnxruntime", ort, ["the first GPU"])
    return f"onnxruntime {ort.__version__} {_LOADS if for_gpu else 'computes on the CPU'}"


def check_ctranslate2(task: Task) -> str:
    ct2, numpy = importlib.import_module("ctranslate2"), importlib.import_module("numpy")
    pattern = f"{glob.escape(os.path.dirname(ct2.__file__ or ''))}.libs/libctranslate2*"
    libraries = [ctypes.CDLL(path) for path in glob.glob(pattern)]
    # Only the Linux wheels keep their library there. Other builds are known by seeing a GPU.
    sees_gpu = task.on_gpu and ct2.get_cuda_device_count() > 0
    has_cuda = sys.platform == "win32" or any(hasattr(one, "cublasCreate_v2") for one in libraries)
    for_gpu = _meant_for_gpu(task, "ctranslate2", sees_gpu or has_cuda)
    for library in libraries if for_gpu else ():
        # These open cuBLAS and cuDNN as a model would, and end the process if one is missing.
        for name in ("cublasCreate_v2", "cudnnCreateTensorDescriptor"):
            create = getattr(library, name, None)
            status = create(ctypes.byref(ctypes.c_void_p())) if create else 0
            if status and task.on_gpu:
                raise CheckError(f"{name} fails with status {status}")
    matrix = numpy.array(_MATRIX, dtype="float32")
    storage = ct2.StorageView.from_array(matrix)
    if not hasattr(storage, "to_device"):
        return f"CTranslate2 {ct2.__version__} {_LOADS if for_gpu else 'imports'}"
    if task.on_gpu:
        if not sees_gpu:
            raise CheckError("CTranslate2 found no GPU, and would fall back to the CPU")
        storage = storage.to_device(ct2.Device.cuda)
    storage = storage.to(ct2.DataType.float16).to(ct2.DataType.float32).to_device(ct2.Device.cpu)
    _compare(numpy.array(storage).ravel().tolist(), matrix.ravel().tolist())
    if task.on_gpu:
        return _on_gpus(task, "CTranslate2", ct2, ["the first GPU"])
    return f"CTranslate2 {ct2.__version__} {_LOADS if for_gpu else 'computes on the CPU'}"


def _meant_for_gpu(task: Task, module: str, has_gpu_code: bool) -> bool:
    """Raises NotOfferedError on a GPU, for a build or a lock that is known to use the CPU."""
    hooks = getattr(sys.modules.get("envfix_cuda_libraries"), "MODULES", {})
    reason = "this is a build without CUDA" if not has_gpu_code else ""
    if hooks.get(module, {}).get("on_cpu"):
        reason = "the lock holds no CUDA libraries for it, as `envfix resolve` warned"
    if reason and task.on_gpu:
        raise NotOfferedError(f"{module} runs only on the CPU here: {reason}")
    return not (reason or task.cpu_only)


def _installed(pattern: str) -> list[str]:
    """The names of what matches below the folders of `sys.path`."""
    patterns = (os.path.join(glob.escape(folder), pattern) for folder in sys.path)
    return [os.path.basename(path) for each in patterns for path in glob.glob(each)]


def _open_named_in(path: str) -> None:
    """Open each CUDA library that a file names. The file itself may need the driver to load."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        names = sorted({name.decode() for name in _CUDA_LIBRARY.findall(data, 0, 2**24)})
    for name in names:
        try:
            ctypes.CDLL(name)
        except OSError as error:
            raise CheckError(f"{os.path.basename(path)} needs {error}") from None


def _compare(result: list[float], reference: list[float]) -> None:
    if len(result) != len(reference):
        raise CheckError(f"wrong result: it has {len(result)} numbers, not {len(reference)}")
    for got, wanted in zip(result, reference):
        if not abs(got - wanted) <= 1e-3:
            raise CheckError(f"wrong result: it has {got:g} where {wanted:g} is right")


def _on_gpus(task: Task, title: str, module: Any, names: list[str]) -> str:
    task.facts["gpus"] = {f"cuda:{index}": name for index, name in enumerate(names)}
    return f"{title} {module.__version__} computes on {', '.join(dict.fromkeys(names))}"
