"""What compiling at run time needs: a C compiler and Python's headers for Triton, and nvcc."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from envfix.catalog.packages import facts_of
from envfix.environment.audit.context import TorchContext
from envfix.extensions.parts.run_time import TOOLCHAIN_FOLDER
from envfix.model.finding import Finding
from envfix.model.versions import MajorMinor

_VERSION_FILES = (
    ("version.json", r'"version"\s*:\s*"(\d+)\.(\d+)'),
    ("version.txt", r"CUDA Version (\d+)\.(\d+)"),
    ("include/cuda.h", r"define CUDA_VERSION (\d\d)0?(\d\d?)\d\b"),
    ("targets/*/include/cuda.h", r"define CUDA_VERSION (\d\d)0?(\d\d?)\d\b"),
)


def toolchain_findings(context: TorchContext) -> Iterator[Finding]:
    if context.version.cuda and not context.inventory.layout.windows:
        yield from (*_for_triton(context), *_nvcc(context, context.version.cuda))


def _for_triton(context: TorchContext) -> Iterator[Finding]:
    layout, path = context.inventory.layout, context.environ.get("PATH", "")
    if not context.inventory.layout.package("triton"):
        return
    fails = "`torch.compile` and Triton kernels fail"
    named = context.environ.get("CC")
    if not any(shutil.which(name, path=path) for name in ([named] if named else ["gcc", "clang"])):
        why = (
            f"`CC` names `{named}`, which is not an executable program"
            if named
            else "no C compiler is on PATH"
        )
        fix = "install one, as with `apt-get install gcc libc6-dev`"
        yield Finding("no-c-compiler", "toolchain", "warning", f"{why}, so {fails}", fix)
    header = layout.base / "include" / f"python{layout.python}" / "Python.h"
    if layout.interpreter.exists() and not header.exists():
        yield Finding(
            "no-python-headers",
            "toolchain",
            "warning",
            f"Python's headers are not installed, so {fails}",
            f"install them, as with `apt-get install python{layout.python}-dev`",
            evidence=(f"{header} does not exist",),
        )


def _nvcc(context: TorchContext, cuda: MajorMinor) -> Iterator[Finding]:
    """Looks where torch's extension builder does. Only building needs it."""
    environ = context.environ
    users = [name for name in context.inventory.active if facts_of(name).compiles_at_run_time]
    on_path = shutil.which("nvcc", path=environ.get("PATH", ""))
    # Where a plan brought its own toolchain, Python sets `CUDA_HOME` to this as it starts.
    ours = context.inventory.layout.prefix / TOOLCHAIN_FOLDER / "home"
    home = Path(
        (ours if ours.is_symlink() else None)
        or environ.get("CUDA_HOME")
        or environ.get("CUDA_PATH")
        or (Path(on_path).parent.parent if on_path else "/usr/local/cuda")
    )
    nvcc = home / "bin" / "nvcc"
    found = _version(nvcc) if nvcc.exists() else None
    who = f"{users[0]} cannot compile its kernels" if users else "CUDA extensions cannot be built"
    fix = f"install a CUDA {cuda.major} toolkit and point `CUDA_HOME` at it"
    if ours.is_symlink():
        fix = "run `envfix install` for this environment again"
    if found and found.major != cuda.major:
        summary = f"`{nvcc}` is CUDA {found} and torch has CUDA {cuda}, so {who}"
        yield Finding("nvcc-major", "toolchain", "warning" if users else "note", summary, fix)
    elif users and not nvcc.exists():
        yield Finding("no-nvcc", "toolchain", "warning", f"there is no `{nvcc}`, so {who}", fix)


def _version(nvcc: Path, follow: bool = True) -> MajorMinor | None:
    """From the toolkit's files or, failing those, from the program, or the one that it wraps."""
    for home in (nvcc.parent.parent, nvcc.resolve().parent.parent):
        for name, pattern in _VERSION_FILES:
            for file in home.glob(name):
                with contextlib.suppress(OSError):
                    if match := re.search(pattern, file.read_text(errors="replace")):
                        return MajorMinor(int(match[1]), int(match[2]))
    with contextlib.suppress(OSError), nvcc.open("rb") as program:
        data = program.read(2**26)
        if banner := re.search(rb"release (\d+)\.(\d+), V", data):
            return MajorMinor(int(banner[1]), int(banner[2]))
        wrapped = re.match(rb"#!.*?(/[\w./-]+/nvcc)\b", data[:4096], re.DOTALL)
        if wrapped and follow:
            return _version(Path(wrapped[1].decode()), follow=False)
    return None
