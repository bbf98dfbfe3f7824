"""Measure a wheel into a row of the catalog."""

import re
from collections.abc import Mapping, Sequence
from zipfile import ZipFile

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from envfix.catalog.builds import library_package
from envfix.catalog.overlay import Row
from envfix.catalog.packages import facts_of
from envfix.model.torch_build import cuda_of
from envfix.refresh import contents
from envfix.refresh.contents import UnmeasurableError
from envfix.refresh.listing import PlatformRelease

# torch 1.13 keeps its kernels in `libtorch_cuda_cu.so`.
_TORCH_CUDA = r"torch/lib/(lib)?torch_cuda(_cu)?\.(so|dll)"
LIBRARY_FILES = {"cuDNN": r"/libcudnn_ops(_infer)?\.so[.\d]*", "NCCL": r"/libnccl\.so[.\d]*"}


def build_row(
    archive: ZipFile, build: PlatformRelease, relatives: Sequence[Row], before: Row | None
) -> Row:
    """`relatives` are other builds' rows, the nearest first. They stand in for what the wheel
    does not say, such as the versions of the libraries inside it. `before` is this build's own.
    """
    needs = contents.requirements(archive, build)
    variant = build.channel or _variant(archive, needs)
    row: Row = {"torch": str(build.version), "variant": variant, "from": build.source}
    row |= {"basis": "measured", "inferred": [], "pythons": " ".join(build.pythons)}
    if build.serves_later_pythons:
        oldest = Version(next(iter(build.pythons), "3.0").rstrip("t"))
        usual = (python for python in relatives[0]["pythons"].split() if not python.endswith("t"))
        row["pythons"] = " ".join(python for python in usual if Version(python) >= oldest)
        row["inferred"].append("pythons")
    if build.os == "linux":
        row["glibc"] = str(build.glibc)
    if cuda := cuda_of(variant):
        row["kernels"] = contents.kernels(archive, _TORCH_CUDA)
        pins = {name: pin for name in sorted(needs) if (pin := contents.exact(needs[name]))}
        pins = {name: pin for name, pin in pins.items() if re.match("nvidia-|cuda-|triton$", name)}
        alike = [relative for relative in relatives if relative["variant"] == variant]
        for name in LIBRARY_FILES if build.os == "linux" else ("cuDNN",):
            fact = name.lower()
            if version := pins.get(library_package(name, cuda)):
                row[fact] = version
            elif near := next((relative for relative in alike if fact in relative), None):
                row[fact] = near[fact]
                if near is not before or fact in near.get("inferred", ()):
                    row["inferred"].append(fact)
        row["pins"] = pins
        if "triton" not in pins:
            row["triton"] = str(needs.get("triton", ""))
    row["unlabelled"] = bool(build.channel) and not build.sample.version.local
    return {key: value for key, value in row.items() if value}


def _variant(archive: ZipFile, needs: Mapping[str, SpecifierSet]) -> str:
    """Read from the contents, because a wheel on the default index has no local version."""
    source = contents.text_of(archive, r"^torch/version\.py").decode(errors="replace")
    stated = re.search(r"^cuda\b[^=\n]*=\s*['\"](\d{1,2})\.(\d)\b", source, re.MULTILINE)
    for name, specifier in needs.items():
        if re.fullmatch(r"cuda-toolkit|nvidia-cuda-runtime(-cu\d+)?", name):
            stated = stated or re.match(r"(\d{1,2})\.(\d)\b", contents.exact(specifier) or "")
    if stated:
        return f"cu{stated[1]}{stated[2]}"
    if contents.members(archive, _TORCH_CUDA) or any(n.startswith("nvidia-") for n in needs):
        raise UnmeasurableError("it is a CUDA build, but does not state its CUDA version")
    return "cpu"


def library_row(archive: ZipFile, name: str, package: str, wheel: PlatformRelease) -> Row:
    """`name` is `cuDNN` or `NCCL`."""
    targets = contents.kernels(archive, LIBRARY_FILES[name])
    row = {"package": package, "version": str(wheel.version), "arch": wheel.arch}
    return row | {"targets": targets, "basis": "measured"}


def companion_row(archive: ZipFile, release: PlatformRelease, previous: Row) -> Row:
    """`previous` is the row of the release before."""
    facts = facts_of(previous["package"])
    needs = contents.requirements(archive, release)
    declared = needs.get("torch", SpecifierSet())
    pin = contents.exact(declared)
    row: Row = {"package": previous["package"], "version": str(release.version)}
    if pin:
        row |= {"torch": f"=={Version(pin).public}", "basis": "measured"}
    else:
        # A range in the metadata can be too wide, and a floor does not fall.
        floors = [s for s in (*declared, *SpecifierSet(previous["torch"])) if s.operator == ">="]
        floor = max(floors, key=lambda s: Version(s.version), default=None)
        parts = [floor, *(s for s in declared if s.operator != ">=")]
        row["torch"] = ",".join(str(part) for part in parts if part) or previous["torch"]
        row["basis"] = "measured" if SpecifierSet(row["torch"]) == declared else "inferred"
        if "imports_with" in previous:
            row["imports_with"] = ",".join(filter(None, [previous["imports_with"], str(declared)]))
    row |= {key: previous[key] for key in ("capability", "defect") if key in previous}
    if pattern := facts.cuda_in_file_names:
        variants = (f"cu{n}" for file in archive.namelist() for n in re.findall(pattern, file))
        found = set(filter(None, map(cuda_of, variants)))
        if not found:
            raise UnmeasurableError("it has no library for any CUDA version")
        # It falls back on another library of the same major.
        row["cuda"] = f">={min(found)},<{max(found).major + 1}"
    elif not facts.follows_default_cuda and (major := contents.linked_cuda(archive)):
        row["default_cuda"] = f"=={major}.*"
    return row
