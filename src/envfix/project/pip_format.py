"""Read pip's requirements format, with its includes."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal
from urllib.parse import unquote, urlsplit

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from envfix.errors import InputError
from envfix.project.entries import Entry, IndexSource, Place, ReadText, Requirements, file_record
from envfix.project.markers import all_of, environment, marked
from envfix.system import secrets
from envfix.system.text import read_text
from envfix.system.urls import local_file

MAX_INCLUDE_DEPTH = 32
MAX_FILES = 1000
MAX_LINE_CHARS = 200_000
OTHER_FORMATS = (".toml", ".yml", ".yaml", ".lock", ".cfg", ".py", ".json")
_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")
_LOCATION = re.compile(r"[a-z][a-z0-9+]*://|file:|[./~]|[A-Za-z]:\\|[\w.-]+/")
_EXTRAS = re.compile(r"\[[^\]]*\]$")
_ARCHIVES = (".whl", ".tar.gz", ".zip")
_SHORT_OPTIONS = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-i": "--index-url",
    "-f": "--find-links",
}
_WITH_VALUE = {
    *_SHORT_OPTIONS.values(),
    *("--extra-index-url", "--trusted-host", "--no-binary", "--only-binary", "--use-feature"),
}
_INDEX_KINDS: dict[str, Literal["default", "extra", "links"]] = {
    "--index-url": "default",
    "--extra-index-url": "extra",
    "--find-links": "links",
}
_WITHOUT_VALUE = {"--pre", "--no-index", "--prefer-binary", "--require-hashes"}


def read_file(path: Path, read: ReadText = read_text, chain: tuple[Path, ...] = ()) -> Requirements:
    """`chain` holds the files that include this one."""
    if os.path.realpath(path) in map(os.path.realpath, chain):
        loop = " -> ".join(str(step) for step in (*chain, path))
        raise InputError(f"the includes form a loop: {loop}", "remove one of these includes")
    if len(chain) >= MAX_INCLUDE_DEPTH:
        raise InputError(f"`{chain[0]}` has includes more than {MAX_INCLUDE_DEPTH} files deep")
    text = read(path)
    found = read_lines(_logical_lines(path, text), read, chain)
    return Requirements.join([file_record(path, text), found])


def read_lines(
    lines: Iterable[tuple[Place, str]],
    read: ReadText = read_text,
    chain: tuple[Path, ...] = (),
    base: Path | None = None,
) -> Requirements:
    """Lines of requirements and options, without comments."""
    parts, files = [], 0
    for place, line in lines:
        origin = str(place)
        if not line.startswith("-") or re.match(r"-e|--editable\b", line):
            parts.append(Requirements([replace(parse_entry(line, origin, base=base), place=place)]))
            continue
        for option, value in _options(_expand(line, origin), origin):
            parts.append(_read_option(option, value, line, place, read, (*chain, place.path)))
            if (files := files + len(parts[-1].files)) >= MAX_FILES:
                raise InputError(
                    f"`{(*chain, place.path)[0]}` includes more than {MAX_FILES} files"
                )
    return Requirements.join(parts)


def _read_option(
    option: str, value: str, line: str, place: Place, read: ReadText, chain: tuple[Path, ...]
) -> Requirements:
    if option in ("--requirement", "--constraint"):
        found = read_file(_included(place.path, value, str(place)), read, chain)
        if option == "--requirement":
            return found
        return replace(found, entries=[], constraints=[*found.constraints, *found.entries])
    if option not in _INDEX_KINDS:
        return Requirements(switches=[(option, value)])
    if option == "--find-links" and os.path.exists(local := place.path.parent / value):
        value = str(local.resolve())
    url = checked_url(value, str(place))
    return Requirements(sources=[IndexSource(url, _INDEX_KINDS[option], place, written=line)])


def checked_url(url: str, origin: str) -> str:
    try:
        urlsplit(url)
    except ValueError as error:
        raise InputError(f"{origin}: `{url}` is not a valid URL") from error
    return url


def _included(parent: Path, value: str, origin: str) -> Path:
    if "://" in value:
        raise InputError(
            f"{origin}: cannot include a URL", "download the file, and include its path"
        )
    path = parent.parent / value.replace("\\", "/")
    if not os.path.exists(path):
        raise InputError(f"{origin}: the included file `{path}` does not exist")
    if path.suffix.lower() in OTHER_FORMATS or not path.is_file():
        raise InputError(f"{origin}: the included `{path}` is not a requirements file")
    return path


def _logical_lines(path: Path, text: str) -> Iterator[tuple[Place, str]]:
    """Lines without comments, with continuations joined."""
    parts: list[str] = []
    offset = first = start = end = 0
    for number, raw in enumerate([*text.split("\n"), ""], 1):
        if len(raw) > MAX_LINE_CHARS:
            raise InputError(
                f"{path}:{number}: the line is longer than {MAX_LINE_CHARS} characters"
            )
        code = re.sub(r"(^|\s)[\u200b-\u200d\u2060]*#.*", "", raw).rstrip()
        if not parts:
            first, start = number, offset + len(code) - len(code.lstrip())
        if code:
            end = offset + len(code)
        offset += len(raw) + 1
        line = re.sub(r"[^\S ]", " ", re.sub("[\u200b-\u200d\u2060]", "", code)).rstrip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if joined := "".join(parts).strip():
                yield Place(path, first, start, end), joined
            parts = []


def _expand(text: str, origin: str) -> str:
    def value(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise InputError(f"{origin}: the variable `{match[1]}` is not set")
        if re.search(r"\s", os.environ[match[1]]):
            raise InputError(f"{origin}: the value of `{match[1]}` has white space in it")
        if secrets.SECRET_NAME.search(match[1]):
            secrets.remember(os.environ[match[1]])
        return os.environ[match[1]]

    return _VARIABLE.sub(value, text)


def _options(line: str, origin: str) -> Iterator[tuple[str, str]]:
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
    try:
        words = list(lexer)
    except ValueError as error:
        raise InputError(f"{origin}: cannot read `{line}`: {error}") from error
    while words:
        word = words.pop(0)
        if word[:2] in _SHORT_OPTIONS:
            option, value = _SHORT_OPTIONS[word[:2]], word[2:]
        else:
            option, _, value = word.partition("=")
        if option in _WITH_VALUE:
            if not value and not words:
                raise InputError(f"{origin}: `{word}` needs a value")
            yield option, value or words.pop(0)
        elif option in _WITHOUT_VALUE:
            yield option, ""
        else:
            raise InputError(f"{origin}: `{word}` is not an option of requirements files")


def parse_entry(text: str, origin: str, base: Path | None = None) -> Entry:
    """`base` is the folder that a relative path starts from, unless that is the current one."""
    if len(text) > MAX_LINE_CHARS:
        raise InputError(f"{origin}: the line is longer than {MAX_LINE_CHARS} characters")
    editable = re.match(r"(-e\s*|--editable[\s=]+)", text)
    written, *options = re.split(
        r"(?<=\S)\s+(?=-[-a-z])", text[editable.end() if editable else 0 :], maxsplit=1
    )
    hashes = _hashes(options[0], origin) if options else ()
    body = _expand(written, origin)
    name, requirement, location, marker = _parse(body, origin)
    if editable and not location:
        if not os.path.isdir(os.path.join(base or "", body)):
            raise InputError(f"{origin}: `-e` needs a folder or a git URL, not `{written}`")
        name, requirement, location, body = None, None, f"./{body}", f"./{body}"
    # uv installs only local folders as editable; a checkout is pinned to its commit.
    prefix = "-e " if editable and location and not location.startswith("git+") else ""
    entry = Entry(
        origin, prefix + written, prefix + body, name, requirement, location, marker, hashes
    )
    entry = replace(entry, hashed=bool(options))
    return rebased(entry, base) if base else entry


def rewritten(entry: Entry, line: str) -> Entry:
    """Another requirement, in the entry's place."""
    return replace(parse_entry(line, entry.origin), place=entry.place, section=entry.section)


def unversioned(entry: Entry) -> Entry:
    """Any release of the same package, with the same extras and marker."""
    return rewritten(entry, marked(entry.name_with_extras, all_of([entry.marker])))


def rebased(entry: Entry, base: Path) -> Entry:
    """With its path, if that is relative, taken from `base`."""
    path = local_path(entry)
    if not entry.location or path is None or os.path.isabs(path):
        return entry
    extras = _EXTRAS.search(entry.location)
    url = Path(os.path.abspath(base / path)).as_uri() + (extras[0] if extras else "")
    head, at, rest = entry.line.partition("@") if entry.requirement else ("", "", entry.line)
    line = head + at + rest.replace(entry.location, url, 1)
    return replace(entry, line=line, location=url)


def local_path(entry: Entry) -> str | None:
    """The path that an entry names, unless it is written as an absolute URL."""
    if not entry.location or "://" in entry.location or entry.location.startswith(("~", "git+")):
        return None
    path = _EXTRAS.sub("", entry.location)
    return unquote(path.removeprefix("file:")) if path.startswith("file:") else path


def file_url_path(entry: Entry) -> Path | None:
    """The path that an entry names by a `file:` URL."""
    if not entry.location or not entry.location.startswith("file:"):
        return None
    return local_file(_EXTRAS.sub("", entry.location))


def _hashes(options: str, origin: str) -> tuple[str, ...]:
    pattern = r"--hash[= ]\s*(\w+):([0-9a-fA-F]+)"
    if rest := re.sub(pattern, "", options).split():
        raise InputError(
            f"{origin}: `{rest[0]}` cannot follow a requirement",
            "put the option on a line of its own; pip ignores it after a requirement",
        )
    return tuple(
        digest.lower() for kind, digest in re.findall(pattern, options) if kind == "sha256"
    )


def _parse(
    text: str, origin: str
) -> tuple[str | None, Requirement | None, str | None, Marker | None]:
    url, *condition = (part.strip() for part in re.split(r";\s|\s;", text, maxsplit=1))
    try:
        if _LOCATION.match(text) or (url.endswith(_ARCHIVES) and "@" not in url):
            marker = parse_marker(condition[0], origin) if condition else None
            urlsplit(url)
            return _name_in(url), None, url, marker
        # pip takes a marker that touches the URL; the standard wants a space before it.
        requirement = Requirement(" ; ".join([url, *condition]))
        urlsplit(requirement.url or "")
    except (ValueError, SyntaxError, RecursionError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(
            f"{origin}: `{text}` is not a requirement ({reason})",
            "write one requirement on each line, as in `torch==2.10.0`",
        ) from error
    marker = parse_marker(str(requirement.marker), origin) if requirement.marker else None
    return canonicalize_name(requirement.name), requirement, requirement.url, marker


def parse_marker(text: str, origin: str) -> Marker:
    try:
        marker = Marker(text)
        marker.evaluate(environment("linux", "x86_64", "3.12"))
    except (ValueError, KeyError, SyntaxError, RecursionError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"{origin}: `{text}` is not a marker ({reason})") from error
    return marker


def _name_in(url: str) -> str | None:
    if egg := re.search(r"[#&]egg=([\w.-]+)", url):
        return canonicalize_name(egg[1])
    wheel = wheel_in(url)
    return wheel[0] if wheel else None


def wheel_in(url: str) -> tuple[str, str] | None:
    """The name and version of the wheel that a URL or path ends in."""
    try:
        name, version, _, _ = parse_wheel_filename(unquote(urlsplit(url).path).split("/")[-1])
    except (InvalidWheelFilename, ValueError):
        return None
    return name, str(version)
