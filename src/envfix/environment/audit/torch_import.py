"""What `import torch`, and the first work on a GPU, would load."""

import ast
import contextlib
import glob
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from envfix.binary.library import LibraryFiles
from envfix.binary.loader import Fault, Loaded, Process
from envfix.binary.search import SearchPath
from envfix.environment.audit.facts import fact
from envfix.environment.inventory import Inventory
from envfix.environment.torch_version import TorchVersion
from envfix.errors import InputError
from envfix.system.text import read_text

_PYTHON_SYMBOLS = "_?Py"
_PRELOAD = re.compile(r"""["'](\w+)["']\]?\s*[:,=]\s*["'](lib[\w-]+\.so[\w.*\[\]-]*)["']""")


@dataclass
class TorchImport:
    process: Process
    faults: list[Fault] = field(default_factory=list)
    nvrtc: str | None = None
    """NVRTC's name, when cuDNN will open it."""
    nvrtc_for_cudnn: Loaded | None = None


@dataclass(frozen=True)
class _OwnPreloads:
    """The libraries that this torch's `__init__.py` opens itself, as (folder, pattern)."""

    always: tuple[tuple[str, str], ...] = ()
    """Opened once the file `trigger` is loaded."""
    trigger: str = ""
    to_the_end: bool = False
    """One that is absent does not stop the others."""
    on_failure: tuple[tuple[str, str], ...] = ()


def start_python(
    interpreter: Path, arch: str, files: LibraryFiles, environ: Mapping[str, str]
) -> Process:
    """A Python that has imported nothing yet. It runs, or has a finding of its own."""
    process = Process(SearchPath(arch, environ), files, fact("driver_libraries"), _PYTHON_SYMBOLS)
    process.start(str(interpreter))
    return process


def import_torch(
    inventory: Inventory,
    torch: Path,
    version: TorchVersion,
    arch: str,
    files: LibraryFiles,
    environ: Mapping[str, str],
) -> TorchImport:
    done = TorchImport(start_python(inventory.layout.interpreter, arch, files, environ))
    lib = torch / "lib"

    def load(path: Path) -> None:
        if inventory.exists(str(path)) or inventory.owners(str(path)):
            done.faults += done.process.open(str(path))[1]

    _load_global_dependencies(done, inventory, torch, version)
    modules = sorted(torch.glob("_C.*so"))
    for path in modules[:1] or sorted(lib.glob("libtorch*.so")):
        load(path)
    if version.cuda:
        _load_cudnn(done)
        before = done.process.fork()
        for name in fact("opened_by_torch"):
            load(lib / name)
        _load_nvrtc(done, before)
    return done


def _load_global_dependencies(
    done: TorchImport, inventory: Inventory, torch: Path, version: TorchVersion
) -> None:
    path = str(torch / "lib" / "libtorch_global_deps.so")
    if not (inventory.exists(path) or inventory.owners(path)):
        return
    preloads = _read_preloads(torch / "__init__.py")

    def preload(libraries: tuple[tuple[str, str], ...], to_the_end: bool) -> None:
        for folder, pattern in libraries:
            found = next(_in_wheels(inventory, version, folder, pattern), None)
            trial = done.process.fork()
            if found and not trial.open(found)[1]:
                done.process = trial
            elif found or not to_the_end:
                return  # torch gives up, and a fault shows when the library is needed

    trial = done.process.fork()
    if not trial.open(path, globally=True)[1]:
        done.process = trial
        if preloads.trigger and any(preloads.trigger in one.path for one in trial.loaded):
            preload(preloads.always, preloads.to_the_end)
        return
    preload(preloads.on_failure, to_the_end=False)
    done.faults += done.process.open(path, globally=True)[1]


def _in_wheels(
    inventory: Inventory, version: TorchVersion, folder: str, pattern: str
) -> Iterator[str]:
    shared = f"nvidia/cu{version.cuda.major if version.cuda else ''}"
    for site in inventory.layout.path:
        for place in (f"nvidia/{folder}", shared, folder):
            yield from sorted(glob.glob(f"{glob.escape(str(site))}/{place}/lib/{pattern}"))


def _read_preloads(path: Path) -> _OwnPreloads:
    """Read them from the source, which is only parsed: they change with most releases."""
    try:
        source = read_text(path)
    except InputError:
        return _OwnPreloads()
    pieces = re.findall(
        r"^def _(?:preload_cuda|load_global)_deps\(.*?(?=^[^\s)#]|\Z)", source, re.M | re.S
    )
    text = "\n".join(pieces)
    every = tuple(_PRELOAD.findall(text)) or tuple(  # torch 1.13 joins the parts of each path
        re.findall(r"'(\w+)', 'lib', '(lib[\w.]+)'", text)
    )
    trigger = re.search(r"""["']([^"']+)["'] not in _maps""", text)
    calls: list[ast.Call] = []
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        for attempt in ast.walk(ast.parse(text)):
            if isinstance(attempt, ast.Try) and "_maps" in ast.unparse(attempt.body[0]):
                calls = [
                    step.value
                    for step in attempt.body
                    if isinstance(step, ast.Expr) and isinstance(step.value, ast.Call)
                ]
    named = tuple(pair for call in calls for pair in _PRELOAD.findall(ast.unparse(call)))
    to_the_end = any("required=False" in ast.unparse(call) for call in calls)
    always = named or (every if calls else ())
    on_failure = every[len(named) :]
    return _OwnPreloads(always, trigger[1] if trigger else "", to_the_end, on_failure)


def _load_cudnn(done: TorchImport) -> None:
    for major, openers in fact("opened_by_cudnn").items():
        for opener, parts in openers.items():
            if by := done.process.get(f"{opener}.so.{major}"):
                for part in parts:
                    done.faults += done.process.open(f"libcudnn_{part}.so.{major}", by)[1]


def _load_nvrtc(done: TorchImport, before: Process) -> None:
    """`before` is the process in which torch has not yet opened NVRTC for its own use."""
    nvrtc = next(
        (one for one in done.process.loaded if re.match(r"libnvrtc[.-](?!b)", one.name)), None
    )
    if not nvrtc:
        return
    folder = os.path.dirname(nvrtc.path)
    if names := sorted(
        map(os.path.basename, glob.glob(f"{glob.escape(folder)}/libnvrtc-builtins.so.*.*"))
    ):
        tries = [done.process.open(name, nvrtc)[1] for name in names]
        done.faults += tries[0] if all(tries) else []
    if cudnn := before.get(fact("nvrtc_opened_by")):
        done.nvrtc = nvrtc.file.elf.soname or nvrtc.name
        done.nvrtc_for_cudnn = before.open(done.nvrtc, cudnn)[0]
