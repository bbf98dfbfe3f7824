"""Read the Python tracebacks in a text, as Python, IPython and rich print them."""

import re
from dataclasses import dataclass, field, replace

_LONGEST_LINE, _MESSAGE_LINES, _KEPT_FRAMES = 2000, 14, 200
_FRAMES = tuple(
    map(
        re.compile,
        (
            r'File "?(?P<path>[^"]{1,400}?)"?, line (?P<line>\d+)(?:, in ?(?P<function>\S*))?',
            r"^(?:File |[│|] +)?(?P<path>\S+\.pyx?):(?P<line>\d+),? +in "
            r"(?P<function>[\w.<>]+)",
            r"^File (?P<path>\S+\.pyx?):(?P<line>\d+)$(?P<function>)",
            r"^\[?(?P<path>[^\s\]]+\.pyx?)(?:\]\(\S*\))? in (?P<function>[\w<>]+)(?P<line>)",
            r"^(?:Cell In ?\[\d+\], line (?P<line>\d+)|\[?<ipython-input)(?P<path>)(?P<function>)",
        ),
    )
)
_MARKED = re.compile(r"(?:^-*> *|❱ *)(\d+) [ │|]*(.*)")
_RAISED = re.compile(
    r"(?<![\w.'\"`/])(?:\w+\.)*([A-Z]\w*(?:Error|Exception|Conflict|NotFound|InV1)|Exception)"
    r"(?:: ?|$)"
)
_CHAINED = re.compile(r"The above exception was the direct|During handling of the above")
_PREFIX = re.compile(r"^(?:\[rank\d+\]: ?|\(\w+ pid=\d+\) )+")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(?:[^/]+\.egg/)?(.+?)(?:/?_*init_*)?\.[^/]+$")
_COMPILED = re.compile(r"(\w+(?:/\w+)+)\.pyx?$")
_STANDARD = re.compile(r"^<|/(?:lib(?:64)?/python3[.\d]*t?|Lib|lib)/(?!.*-packages/)[\w/]+\.py$")


@dataclass(frozen=True)
class Frame:
    path: str
    line: int | None = None
    function: str = ""
    source: str = ""

    @property
    def module(self) -> str:
        """The dotted name of an installed file. Empty for any other."""
        path = self.path.replace("\\", "/")
        found = _INSTALLED.match(path)
        if not found and (path.endswith(".pyx") or "." in self.function):
            found = _COMPILED.match(path)  # Cython gives the path that the file was built from
        return found[1].replace("/", ".") if found else ""

    @property
    def standard(self) -> bool:
        """It is Python's own code, or has no file."""
        return not self.module and bool(_STANDARD.search(self.path.replace("\\", "/")))


@dataclass
class Raised:
    """One exception, with the frames that were printed above it."""

    type: str
    lines: list[str]
    """Of its message."""
    frames: list[Frame] = field(default_factory=list)
    cause: "Raised | None" = None
    handled: bool = False
    """Its cause was caught, and was not named as the reason for it."""
    span: range = range(0)
    """The numbers of its message's lines in the text, from 0."""

    @property
    def message(self) -> str:
        return " ".join(self.lines).strip()


def read_tracebacks(text: str) -> list[Raised]:
    found: list[Raised] = []
    frames: list[Frame] = []
    after_frame = in_message = False
    chained = None
    for at_line, raw in enumerate(text.split("\n")):
        line = _PREFIX.sub("", raw[:_LONGEST_LINE]).strip()
        is_source, after_frame = after_frame, False
        if link := _CHAINED.search(line):
            chained, in_message = link[0], False
        elif "Traceback (most recent call" in line:
            frames, in_message = [], False
        elif at := next(filter(None, (pattern.search(line) for pattern in _FRAMES)), None):
            number = int(at["line"]) if at["line"] and len(at["line"]) < 10 else None
            frames = frames[-_KEPT_FRAMES:]
            frames.append(Frame(at["path"] or "", number, at["function"] or ""))
            after_frame, in_message = at.re is _FRAMES[0], False
        elif frames and (marked := _MARKED.search(line)):
            frames[-1] = replace(frames[-1], line=int(marked[1][:9]), source=marked[2].strip(" │|"))
        elif (raised := _RAISED.search(line)) and not re.search(
            r"\b(?:raise|except)\b|^│", line[: raised.start()]
        ):
            cause = found[-1] if chained and found else None
            found.append(Raised(raised[1], [line[raised.end() :]], frames, cause))
            found[-1].handled = bool(chained and chained.startswith("During"))
            found[-1].span = range(at_line, at_line + 1)
            frames, chained, in_message = [], None, True
        elif is_source and frames:
            frames[-1] = replace(frames[-1], source=line)
        elif in_message and line and len(found[-1].lines) < _MESSAGE_LINES:
            found[-1].lines.append(line)
            found[-1].span = range(found[-1].span.start, at_line + 1)
    return found
