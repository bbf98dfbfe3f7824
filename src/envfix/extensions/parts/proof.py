"""Prove a wheel before it is installed: it has kernels for every GPU, and it imports."""

from __future__ import annotations

import json
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path

from envfix.binary.containers import entries
from envfix.binary.source import InvalidBinaryError, OtherFormatError, Source
from envfix.extensions.parts.running import BuildContext, first_error, run_logged
from envfix.extensions.parts.wheels import is_library
from envfix.model.recipe import BuildRecipe

# Each library loads in a process of its own: the CPU and CUDA forms of one operator clash.
_IMPORT_CHILD = """
import ctypes, importlib, importlib.util, json, os, signal, sys, traceback
root, report, libraries, packages = json.load(sys.stdin)
sys.path[0] = root
os.chdir(root)
import torch

def fault(work, name, first=()):
    read, write = os.pipe()
    if not os.fork():
        signal.alarm(600)
        try:
            for package in first:
                importlib.import_module(package)
            work(name)
            os.write(write, b"ok")
        except BaseException as error:
            traceback.print_exc()
            os.write(write, ("%s: %s" % (type(error).__name__, error)).encode()[:2000])
        os._exit(0)
    os.close(write)
    os.wait()
    said = os.read(read, 2000).decode(errors="replace")
    return None if said == "ok" else said or "the process crashed"

def load(name):
    path, module = os.path.join(root, name), name.split(".")[0].replace("/", ".")
    if hasattr(ctypes.CDLL(path), "PyInit_" + module.split(".")[-1]) and module not in sys.modules:
        importlib.util.module_from_spec(importlib.util.spec_from_file_location(module, path))

faults = {name: fault(load, name) and fault(load, name, packages) and fault(load, name)
    for name in libraries}
faults.update({name: fault(importlib.import_module, name) for name in packages})
with open(report, "w") as file:
    json.dump(faults, file)
"""


@dataclass(frozen=True)
class Proof:
    targets: list[str]
    fault: str | None = None
    """Why the wheel must not be used. It completes "the wheel ..."."""
    unchecked: str | None = None
    """What could not be shown on this machine."""


def prove(
    context: BuildContext, wheel: Path, recipe: BuildRecipe, scratch: Path, log: Path
) -> Proof:
    root = scratch / "unpacked"
    shutil.rmtree(root, ignore_errors=True)
    try:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(root)
            names = archive.namelist()
        held = {name: _targets(root / name) for name in filter(is_library, names)}
    except (zipfile.BadZipFile, InvalidBinaryError) as error:
        return Proof([], f"is damaged ({error})")
    libraries = [name for name, found in held.items() if found is not None]
    targets = sorted({target for found in held.values() for target in found or ()})
    if recipe.kernels and recipe.needs_kernels and not targets:
        return Proof(targets, "has no GPU code: the package was compiled for the CPU alone")
    # Packages keep kernels for newer GPUs in files of their own, so one usable file is enough.
    for gpu, usable in recipe.kernels.items():
        if targets and not set(usable.split()) & set(targets):
            return Proof(targets, f"has no kernels for {gpu}, only {' '.join(targets)}")
    packages = sorted(path.parent.name for path in root.glob("*/__init__.py"))
    report, start = scratch / "imports.json", log.stat().st_size if log.exists() else 0
    asked = json.dumps([str(root), str(report), libraries, packages])
    if run_logged([context.python, "-c", _IMPORT_CHILD], context.environ, log, asked):
        return Proof(targets, f"cannot be tried, as torch fails: {first_error(log, start)}")
    faults = {name: fault for name, fault in json.loads(report.read_bytes()).items() if fault}
    for name, fault in faults.items():
        if name in libraries and "libcuda.so.1" not in fault:
            return Proof(targets, f"does not import: {fault.replace(f'{root}/', '')}")
    # The compiled code loads. Python code can want a GPU, or a package that is built later.
    return Proof(targets, None, "; ".join(f"{name}: {f}" for name, f in faults.items()) or None)


def _targets(path: Path) -> set[str] | None:
    """None for a file that is no library."""
    with path.open("rb") as file:
        try:
            return {target for _, target, _ in entries(Source(file))}
        except OtherFormatError:
            return None
