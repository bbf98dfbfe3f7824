"""Find compilers that suit torch: the machine's if a small kernel shows it, else fetched ones."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from envfix.errors import EnvfixError, OutsideError, RefusalError
from envfix.extensions.parts.fetch import fetch_conda, fetch_wheels
from envfix.extensions.parts.running import BuildContext, disk_failure, first_error, run_logged
from envfix.model.recipe import Toolchain

# Each header has broken some pair of compilers, or is missing from some toolkits. Throwing and
# printing pull in the C++ runtime, which a newer gcc than the system's cannot load.
_TRIAL = """\
#include <Python.h>
#include <pybind11/pybind11.h>
#include <c10/util/C++17.h>
#include <iostream>
void trial_host() { std::cout << 1; throw std::runtime_error("trial"); }
#ifdef __CUDACC__
#include <cublas_v2.h>
#include <cusolverDn.h>
#include <cusparse.h>
__global__ void trial_kernel(float* x) { *x = 1; }
void trial_launch(float* x) { trial_kernel<<<1, 1>>>(x); }
#endif
"""
_MATH_HEADERS = ("libcublas-dev", "libcusolver-dev", "libcusparse-dev")


@dataclass(frozen=True)
class Compilers:
    """Ready to use. `variables` select them."""

    nvcc: str | None
    gcc: str
    described: str
    variables: dict[str, str]


def machine_compilers(context: BuildContext, wanted: Toolchain) -> list[object]:
    """What the machine offers, which decides the compilers without trying or fetching any."""
    versions = [version for version, _ in _toolkits(context, wanted)]
    return [versions, context.output([*(_machine_gcc(context) or [["false"]])[-1], "--version"])]


def choose_compilers(
    context: BuildContext, wanted: Toolchain, folder: Path, log: Path
) -> Compilers:
    """`folder` gets their scripts, and the `CUDA_HOME` of a fetched nvcc."""
    if not (Path(context.facts["include"]) / "Python.h").exists():
        raise OutsideError(
            f"Python's C headers are not in {context.facts['include']}, and compiling needs them",
            f"install them, as with `apt-get install python{context.facts['version']}-dev`, or use "
            "a Python from `uv python install`",
        )
    faults: list[str] = []
    unfetched: list[EnvfixError] = []
    for home, origin in _cuda_homes(context, wanted, folder, log, unfetched):
        for pair, whose in _host_compilers(context, wanted, log, unfetched):
            compilers = _prepare(context, folder, home, origin, pair, whose)
            start = log.stat().st_size if log.exists() else 0
            if _passes_trial(context, wanted, compilers, folder, log):
                return compilers
            if full := disk_failure(log, start):
                raise full
            faults.append(f"{compilers.described}: {first_error(log, start)}")
            context.say(f"  Not using {faults[-1]}")
    if unfetched:
        raise unfetched[0]
    tried = "".join(f"\n  {fault}" for fault in faults)
    if wanted.cuda and not wanted.nvcc:
        raise RefusalError(
            f"compiling for torch {wanted.torch} needs the CUDA {wanted.cuda} toolkit. This "
            f"machine has none that works, and envfix can fetch only CUDA 12 and later{tried}",
            f"install NVIDIA's CUDA {wanted.cuda} toolkit (no driver is needed) and set "
            "`CUDA_HOME` to it, or use a torch that is built for CUDA 12 or later",
        )
    raise RefusalError(
        f"no compiler was found that suits torch {wanted.torch}:{tried}",
        f"point `CUDA_HOME`, `CC` and `CXX` at other compilers; the whole log is {log}",
    )


def write_launcher(path: Path, command: Sequence[str | Path], *last: str, search: str = "") -> str:
    """A script that runs `command`. `search` is its PATH, lest ccache find the script again."""
    words = [*map(shlex.quote, map(str, command)), '"$@"', *map(shlex.quote, last)]
    setting = f"export PATH={shlex.quote(search)}\n" if search else ""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{setting}exec {' '.join(words)}\n")
    path.chmod(0o755)
    return str(path)


def _toolkits(context: BuildContext, wanted: Toolchain) -> list[tuple[tuple[int, ...], Path]]:
    """The machine's toolkits of torch's CUDA major, each with its version."""
    if not wanted.cuda:
        return []
    on_path = shutil.which("nvcc", path=context.environ.get("PATH", ""))
    named = [context.environ.get("CUDA_HOME"), context.environ.get("CUDA_PATH")]
    homes = [*named, f"/usr/local/cuda-{wanted.cuda}", "/usr/local/cuda"]
    homes.append(on_path and str(Path(on_path).resolve().parent.parent))
    found = []
    cuda = tuple(map(int, wanted.cuda.split(".")))
    for home in dict.fromkeys(Path(home).resolve() for home in homes if home):
        version = _nvcc_version(context, home)
        if version and version[0] == cuda[0] and (version[:2] == cuda or not wanted.exact):
            found.append((version, home))
    return found


def _nvcc_version(context: BuildContext, home: Path) -> tuple[int, ...]:
    banner = re.search(r", V(\d+)\.(\d+)\.(\d+)", context.output([home / "bin/nvcc", "--version"]))
    return tuple(map(int, banner.groups())) if banner else ()


def _cuda_homes(
    context: BuildContext, wanted: Toolchain, folder: Path, log: Path, unfetched: list[EnvfixError]
) -> Iterator[tuple[Path | None, str]]:
    """A toolkit that is newer than torch's comes last: its code can call functions that torch's
    CUDA libraries lack.
    """
    if not wanted.cuda:
        yield None, ""
        return
    cuda, toolkits = tuple(map(int, wanted.cuda.split("."))), _toolkits(context, wanted)
    yield from ((home, f"in {home}") for version, home in toolkits if version[:2] <= cuda)
    if wanted.nvcc:
        try:
            home = _fetched_home(context, wanted, folder / "cuda", log)
        except OutsideError as error:
            unfetched.append(error)
        else:
            yield home, "fetched"
    yield from ((home, f"in {home}") for version, home in toolkits if version[:2] > cuda)


def _fetched_home(context: BuildContext, wanted: Toolchain, home: Path, log: Path) -> Path:
    """Link the compiler's headers and libraries, then those of torch's wheels, into one toolkit."""
    wheels = sorted((context.torch_site / "nvidia").glob("*"))
    if wanted.nvcc_from == "pypi":
        (root,) = fetch_wheels(context, f"nvcc-{wanted.cuda}", wanted.nvcc, log).glob("nvidia/cu??")
        own = [root]
    else:
        # Some builds of torch bundle NVIDIA's libraries, without their headers.
        bundled = not any((wheel / "include/cusparse.h").exists() for wheel in wheels)
        specs = [*wanted.nvcc, *(_MATH_HEADERS if bundled else ())]
        root = fetch_conda(context, f"nvcc-{wanted.cuda}", specs, log)
        own = sorted(root.glob("targets/*"))
    shutil.rmtree(home, ignore_errors=True)
    for kind, patterns in (("include", ("include/*", "include/cccl/*")), ("lib64", ("lib/lib*",))):
        (home / kind).mkdir(parents=True)
        for path in (p for part in own + wheels for each in patterns for p in part.glob(each)):
            for name in (path.name, re.sub(r"\.so\..*", ".so", path.name)):
                if not os.path.lexists(home / kind / name):
                    (home / kind / name).symlink_to(path)
    # nvcc looks for its parts beside the name that it was called by, so a link to it fails.
    write_launcher(
        home / "bin/nvcc", [root / "bin/nvcc"], f"-I{home / 'include'}", f"-L{home / 'lib64'}"
    )
    return home


def _machine_gcc(context: BuildContext) -> list[list[str]]:
    """The commands for C and for C++; empty if either is missing."""
    pair = []
    for variable, default in (("CC", "gcc"), ("CXX", "g++")):
        name, *flags = shlex.split(context.environ.get(variable, "")) or [default]
        found = shutil.which(name, path=context.environ.get("PATH", ""))
        if not found:
            return []
        pair.append([os.path.abspath(found), *flags])
    return pair


def _host_compilers(
    context: BuildContext, wanted: Toolchain, log: Path, unfetched: list[EnvfixError]
) -> Iterator[tuple[list[list[str]], str]]:
    if not context.portable and (pair := _machine_gcc(context)):
        yield pair, "the machine's"
    try:
        prefix = fetch_conda(context, "gcc", wanted.gcc, log)
    except OutsideError as error:
        unfetched.append(error)
        return
    # Debian keeps a part of Python's headers in /usr/include, which this gcc does not search.
    programs = [next(prefix.glob(f"bin/*-gnu-{name}")) for name in ("gcc", "g++")]
    yield [[str(program), "-idirafter", "/usr/include"] for program in programs], "fetched"


def _prepare(
    context: BuildContext,
    folder: Path,
    home: Path | None,
    origin: str,
    pair: list[list[str]],
    whose: str,
) -> Compilers:
    search, variables = context.environ.get("PATH", os.defpath), {}
    for variable, name, command in zip(("CC", "CXX"), ("gcc", "g++"), pair):
        variables[variable] = write_launcher(folder / "bin" / name, command, search=search)
    gcc = context.output([variables["CXX"], "-dumpfullversion", "-dumpversion"]).strip()
    nvcc, described = None, f"gcc {gcc} ({whose})"
    if home:
        nvcc = ".".join(map(str, _nvcc_version(context, home)))
        described = f"nvcc {nvcc} ({origin}) with {described}"
        variables.update(CUDA_HOME=str(home), CUDA_PATH=str(home), CUDACXX=f"{home}/bin/nvcc")
        variables["CUDAHOSTCXX"] = variables["CXX"]
        search = f"{home / 'bin'}:{search}"
    return Compilers(nvcc, gcc, described, {**variables, "PATH": f"{folder / 'bin'}:{search}"})


def _passes_trial(
    context: BuildContext, wanted: Toolchain, compilers: Compilers, folder: Path, log: Path
) -> bool:
    """Compile for every target, link, and load the result into the environment's Python."""
    variables, home = compilers.variables, compilers.variables.get("CUDA_HOME")
    source = folder / ("trial.cu" if home else "trial.cpp")
    source.write_text(_TRIAL)
    compiled, library = folder / "trial.o", folder / "trial.so"
    command: list[str | Path] = [variables["CXX"], "-fPIC"]
    link: list[str | Path] = [variables["CXX"], "-shared", compiled, "-o", library]
    if home:
        command = [variables["CUDACXX"], "-ccbin", variables["CC"], "-Xcompiler=-fPIC"]
        numbers = [re.sub(r"\D", "", target) for target in wanted.targets]
        command += [f"-gencode=arch=compute_{n},code=sm_{n}" for n in numbers]
        folders = [f"{home}/lib64", f"{home}/lib"]
        link += [*(f"-L{f}" for f in folders), *(f"-Wl,-rpath,{f}" for f in folders), "-lcudart"]
    command += [f"-std={wanted.standard}", "-w", "-c", source, "-o", compiled]
    command += ["-I", context.facts["include"], "-I", context.torch_site / "torch/include"]
    # The system's C++ runtime is loaded first, as it is once torch has been imported.
    load = "import ctypes, sys; ctypes.CDLL('libstdc++.so.6'); ctypes.CDLL(sys.argv[1])"
    environ = {**context.environ, **variables, "TMPDIR": str(folder)}
    steps: list[list[str | Path]] = [command, link, [context.python, "-I", "-c", load, library]]
    passed = not any(run_logged(step, environ, log) for step in steps)
    for path in (source, compiled, library):
        path.unlink(missing_ok=True)
    if passed and home == str(folder / "cuda"):
        _stub_driver(folder / "cuda", variables["CC"], environ, log)
    return passed


def _stub_driver(home: Path, gcc: str, environ: dict[str, str], log: Path) -> None:
    """Something for `-lcuda` to link against. At run time the driver's library takes its place."""
    names = set(re.findall(r"\bcu[A-Z]\w+", (home / "include/cuda.h").read_text(errors="replace")))
    code = "".join(f"void {name}(void) {{}}\n" for name in sorted(names))
    stub = home / "lib64/stubs/libcuda.so"
    stub.parent.mkdir()
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-"]
    run_logged([gcc, *flags, "-o", stub], environ, log, code)
