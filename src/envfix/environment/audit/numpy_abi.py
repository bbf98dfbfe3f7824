"""Libraries that were compiled against numpy 1, where numpy 2 is installed."""

import contextlib
from collections.abc import Iterator, Sequence

from envfix.binary.source import InvalidBinaryError
from envfix.environment.audit.context import TorchContext, some
from envfix.environment.audit.extensions import Extension
from envfix.model.finding import Finding
from envfix.model.remedy import Require
from envfix.model.versions import within

# numpy's headers put these texts into whatever uses its C API. numpy 2's add the last.
_USES_API, _KNOWS_NUMPY_2 = b"_ARRAY_API not found", b"numpy._core._multiarray_umath"
_TORCH_BINDINGS = ("libtorch_python.so", "torch_python.dll")


def numpy_findings(context: TorchContext, extensions: Sequence[Extension]) -> Iterator[Finding]:
    numpy = context.inventory.versions.get("numpy")
    if not numpy or within(numpy, "<2"):
        return
    bindings = [str(context.folder / "lib" / name) for name in _TORCH_BINDINGS]
    suspects = {f"torch {context.version.text}": bindings}
    for extension in extensions:
        owner = extension.distribution
        if extension.against_torch or (owner and "numpy" in context.inventory.needs(owner)):
            suspects[str(extension)] = list(extension.libraries)
    old = {
        name: path
        for name, paths in suspects.items()
        if (path := next((path for path in paths if _for_numpy_1(context, path)), None))
    }
    if old:
        finding = Finding(
            "numpy-1",
            "abi-mismatch",
            "error",
            f"{', '.join(some(old))} {'were' if len(old) > 1 else 'was'} built for numpy 1, "
            f"and numpy {numpy} is installed",
            "install `numpy<2`, or releases that were built for numpy 2",
            changes_packages=True,
            evidence=some(f"{path} knows only numpy 1's C API" for path in old.values()),
        )
        yield finding.about("numpy", remedies=(Require("numpy", "<2"),))


def _for_numpy_1(context: TorchContext, path: str) -> bool:
    file = context.files.get(path)
    with contextlib.suppress(InvalidBinaryError):
        return file is not None and file.holds(_USES_API, _KNOWS_NUMPY_2) == [True, False]
    return False
