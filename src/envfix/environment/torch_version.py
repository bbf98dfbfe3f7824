"""What a torch says of itself in `torch/version.py`."""

import re
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from envfix.errors import InputError
from envfix.model.versions import MajorMinor, release_of
from envfix.system.text import read_text


@dataclass(frozen=True)
class TorchVersion:
    text: str
    """`2.5.1+cu124`. conda's and vendors' builds have no local version, or one of their own."""
    cuda: MajorMinor | None
    other_gpus: str | None = None
    """`ROCm` or `XPU`, for a build that is for another maker's GPUs."""

    @property
    def release(self) -> Version:
        return release_of(self.text)

    @property
    def variant(self) -> str:
        return f"cu{self.cuda.major}{self.cuda.minor}" if self.cuda else "cpu"


def read_torch_version(folder: Path | None) -> TorchVersion | None:
    """Of the torch package in this folder. None if there is none, or its version is unreadable."""
    try:
        return parse_torch_version(read_text(folder / "version.py")) if folder else None
    except (InputError, ValueError):
        return None


def parse_torch_version(source: str) -> TorchVersion:
    """Raises ValueError."""
    facts = dict(re.findall(r"^(\w+)\b[^=\n]*=\s*['\"]([^'\"]*)['\"]", source, re.MULTILINE))
    text = str(Version(facts.get("__version__", "")))
    cuda = re.match(r"(\d{1,2})\.(\d)\b", facts.get("cuda", "")) or re.search(
        r"\+cu(\d{1,2})(\d)\b", text
    )
    other = "ROCm" if facts.get("hip") else "XPU" if facts.get("xpu") else None
    return TorchVersion(text, MajorMinor(int(cuda[1]), int(cuda[2])) if cuda else None, other)
