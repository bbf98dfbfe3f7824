"""Where a failure happened: the framework, the GPU's vendor, the phase and the kind of machine."""

import re
from dataclasses import dataclass

from envfix.logs.lines import Line
from envfix.logs.log import Log
from envfix.logs.rules import has_mark, look_up
from envfix.model.host import Host
from envfix.skew.site import SitePackages
from envfix.skew.tracebacks import Frame, Raised, read_tracebacks

FRAMEWORKS = {
    "jax": "JAX",
    "tensorflow": "TensorFlow",
    "onnxruntime": "ONNX Runtime",
    "ctranslate2": "CTranslate2",
    "cupy": "CuPy",
    "paddle": "PaddlePaddle",
    "llama.cpp": "llama.cpp",
    "torch": "torch",
}
PLACES = ("cluster", "hosted", "notebook", "distributed", "watched")
MARKS = (*(f"in_{name}" for name in FRAMEWORKS), *PLACES, "amd", "apple", "installing")
_OF_PLATFORM = {
    "slurm": ("cluster",),
    "colab": ("hosted", "notebook"),
    "kaggle": ("hosted", "notebook"),
    "runpod": ("container",),
    "container": ("container",),
    "wsl2": ("wsl",),
}
_BEFORE, _AFTER = 400, 200
_LIBRARY = re.compile(r"\S+-packages[/\\]\S+?\.(?:so|pyd|dll)\b")


@dataclass(frozen=True)
class FailureSetting:
    framework: str
    """Empty when the log does not tell, and so is `vendor`."""
    vendor: str
    phase: str
    """`install`, `import` or `run`."""
    places: frozenset[str]
    raised: Raised | None = None
    """The exception that the line belongs to."""
    last: Raised | None = None
    """The end of that exception's chain."""
    packages: tuple[str, ...] = ()
    """Those that the failure passed through, the innermost last."""

    def to_json(self) -> dict[str, object]:
        known = {"framework": self.framework or None, "vendor": self.vendor or None}
        return {**known, "phase": self.phase, "places": sorted(self.places)}


def setting_at(log: Log, index: int, host: Host, site: SitePackages) -> FailureSetting:
    line, before = log.lines[index], log.before(index, _BEFORE)[::-1]
    tracebacks = read_tracebacks(
        "\n".join(n.body for n in (*before, line, *log.after(index, _AFTER)))
    )
    raised = last = next((r for r in tracebacks if len(before) in r.span), None)
    for later in tracebacks:
        last = later if last and later.cause is last else last
    frames = raised.frames if raised else []
    importing = any(
        (frame.module and frame.function == "<module>")
        or re.match(r"(import|from) \w", frame.source)
        for frame in frames
    )
    near = [line, *log.before(index, 80), *log.after(index, 40)]
    installing = any(has_mark(each.text, "installing") for each in near)
    places = {place for platform in host.platforms for place in _OF_PLATFORM[platform]}
    vendors = [name for name in ("amd", "apple") if log.shows(name)]
    return FailureSetting(
        _framework(line, frames, log),
        "nvidia" if host.gpus else next(iter(vendors), ""),
        "install" if installing else "import" if importing else "run",
        frozenset(places.union(filter(log.shows, PLACES))),
        raised,
        last,
        _packages([*frames, *map(Frame, _LIBRARY.findall(line.body)[:1])], site),
    )


def _framework(line: Line, frames: list[Frame], log: Log) -> str:
    """The one that the line or its traceback names, or else the only one in the log."""
    for text in (line.text, *(frame.path for frame in reversed(frames))):
        for name in FRAMEWORKS:
            if has_mark(text, f"in_{name}"):
                return name
    named = [name for name in FRAMEWORKS if log.shows(f"in_{name}")]
    return "torch" if "torch" in named else named[0] if len(named) == 1 else ""


def _packages(frames: list[Frame], site: SitePackages) -> tuple[str, ...]:
    """torch calls and loads everything, so it counts only if nothing else does."""
    imported = (re.match(r"(?:import|from) (\w+)", frame.source) for frame in frames[:1])
    first = [found[1] for found in imported if found and site.owner(found[1])]
    tops = dict.fromkeys([*(frame.module.partition(".")[0] for frame in reversed(frames)), *first])
    names = [site.owner(top) or look_up("extension", top) or top for top in list(tops)[:12] if top]
    names = [name for name in dict.fromkeys(names) if name != "torch"] or names
    return tuple(reversed(names))
