"""Read what `pip freeze` and `uv pip freeze` print, as people save it."""

import os
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from packaging.utils import canonicalize_name

from envfix.errors import InputError
from envfix.freezing.pins import FrozenPin, sha256_in
from envfix.model.versions import parse_version
from envfix.project import markers
from envfix.project.entries import Entry
from envfix.project.pip_format import local_path, read_file, wheel_in
from envfix.system.secrets import redact, without_credentials
from envfix.system.text import read_text
from envfix.system.urls import local_file

# What lands in the file with `2>&1`, or when the output is copied from a terminal or a chat.
_NOISE = re.compile(
    r"Using Python \d|(warning|deprecation|error|note):|\[notice\]|```|Package\s+Version|-{3,}"
    r"|(\S.*)?[$%>!#] ?\S*(uv |python\S* -m )?pip3? (freeze|list)\b",
    re.IGNORECASE,
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_EDITABLE_COMMENT = re.compile(r"#+ *Editable .*\(([\w.-]+)===?([^\s)]+)\)")
_NAME_AND_VERSION = re.compile(r"([\w.-]+)(?:\s*==\s*|\s+(?=\d))([^\s=*,;\\#]+)(\s+[/A-Z]\S*)?")
_HOW = "make it with `pip freeze > FILE` or `uv pip freeze > FILE` in the environment"


def read_freeze_file(path: Path, where: dict[str, str]) -> dict[str, FrozenPin]:
    """`where` decides markers. An editable folder without a name is listed under its path."""
    comments: dict[tuple[Path, int], tuple[str, str]] = {}

    def cleaned(file: Path) -> str:
        lines = [
            line.replace("\xa0", " ").strip()
            for line in _COLOUR.sub("", read_text(file)).split("\n")
        ]
        for number, line in enumerate(lines):
            if named := _EDITABLE_COMMENT.match(line):
                comments[file, number + 2] = canonicalize_name(named[1]), named[2]
            lines[number] = "" if _NOISE.match(line) else _as_requirement(line)
        return without_credentials("\n".join(lines))

    try:
        entries = read_file(path, cleaned).entries
    except InputError as error:
        raise InputError(error.message, f"a freeze file is needed: {_HOW}") from error
    pins: dict[str, FrozenPin] = {}
    for entry in (entry for entry in entries if markers.holds(entry.marker, where)):
        pin = _pin(entry, path.parent)
        if entry.place and (named := comments.get((entry.place.path, entry.place.line))):
            pin = replace(pin, name=named[0], version=named[1])
        if (earlier := pins.setdefault(pin.name, pin)) != pin:
            both = f"{earlier.described(pin)} and as {pin.described(earlier)}"
            raise InputError(f"{entry.origin}: {pin.name} is listed twice, as {both}", _HOW)
    if not pins:
        raise InputError(f"`{path}` lists no packages", _HOW)
    return pins


def _as_requirement(line: str) -> str:
    """Rewrite a row of `pip list`, and the versions of Debian's that no standard allows."""
    if not (row := _NAME_AND_VERSION.fullmatch(line)):
        return line
    if row[3]:
        return f"-e {Path(row[3].strip()).absolute().as_uri()}#egg={row[1]}"
    return f"{row[1]}==={row[2]}"


def _pin(entry: Entry, base: Path) -> FrozenPin:
    if not entry.location:
        specifiers = list(entry.requirement.specifier) if entry.requirement else []
        if [s.operator[:2] for s in specifiers] != ["=="] or "*" in specifiers[0].version:
            raise InputError(
                f"{entry.origin}: `{entry.written}` names no exact version, so this is not a "
                "freeze file",
                _HOW,
            )
        version = parse_version(specifiers[0].version) or specifiers[0].version
        return FrozenPin(str(entry.name), str(version), hashes=entry.hashes)
    url, _, fragment = entry.location.partition("#")
    hashes, editable = entry.hashes or sha256_in(fragment), entry.written.startswith("-e ")
    if wheel := wheel_in(url):
        return FrozenPin(wheel[0], wheel[1], url, hashes=hashes)
    folder = local_path(entry) or local_file(url)
    if folder and not url.endswith((".tar.gz", ".zip")):
        folder = Path(os.path.realpath(base / folder))
        return FrozenPin(entry.name or str(folder), None, folder=folder, editable=editable)
    inner = "".join(f"#{part}" for part in fragment.split("&") if part.startswith("subdirectory="))
    # pip lists a git URL with `egg=` only for an editable checkout.
    editable = url.startswith("git+") and "egg=" in fragment and not entry.requirement
    name = entry.name or redact(unquote(url))
    return FrozenPin(name, None, url + inner, editable=editable, hashes=hashes)
