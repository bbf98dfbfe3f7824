"""The commands that a README gives: what it installs, and what it runs."""

import contextlib
import html
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from envfix.errors import InputError
from envfix.model.versions import parse_version
from envfix.project.conda import conda_names
from envfix.project.entries import Entry, Place
from envfix.project.pip_format import parse_entry
from envfix.project.repository.files import text_or_nothing

_NAMES = re.compile(r"(readme|install|installation)(\.(md|rst|txt|markdown))?", re.IGNORECASE)
_MAX_COMMAND_CHARS = 4000
_INLINE = re.compile(r"`([^`]+)`|<(?:pre|code)/?>(.+?)(?:</(?:pre|code)>|$)")
_INSTALL = re.compile(
    r"(?:\w+=\S* +)*(?:sudo )?(?:python[\d.]* -m |uv )?(pip[\d.]*|conda|mamba) +install +(.*)"
)
_LAUNCHER = re.compile(r"(python[\d.]*|torchrun|deepspeed|accelerate|streamlit|gradio|uv)")
_PYTHON = re.compile(r"\b(?:create|venv)\b.*(?:python ?==? ?|--python[= ]|-p )(3\.\d{1,2})\b")
_TAKES_VALUE = {
    *("-i", "--index-url", "--extra-index-url", "-f", "--find-links", "-c", "--constraint"),
    *("--trusted-host", "--no-binary", "--only-binary", "-t", "--target", "-C", "--python"),
    *("--config-settings", "--global-option", "--install-option", "--upgrade-strategy", "-n"),
    *("--cache-dir", "--torch-backend", "--index-strategy", "--default-timeout", "--timeout"),
    *("--channel", "--name", "--index", "--prerelease", "--group", "--extra", "--use-feature"),
}


@dataclass
class InstallStep:
    """What one block of commands installs."""

    entries: list[Entry] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    after_files: list[Entry] = field(default_factory=list)
    """Those of `entries` that come after a file, and so replace what it installed."""
    extras: list[str] = field(default_factory=list)
    installs_project: bool = False


@dataclass(frozen=True)
class Readme:
    steps: list[InstallStep]
    programs: list[str]
    """The words that may name a script or a module that it runs."""
    python: tuple[str, Place] | None


def read_readme(root: Path) -> Readme:
    pages = [p for folder in (root, root / "docs") for p in sorted(folder.glob("*"), reverse=True)]
    steps: dict[tuple[Path, int], InstallStep] = {}
    programs, python = [], None
    for page in (page for page in pages if _NAMES.fullmatch(page.name)):
        entered = root
        for block, place, command in _commands(page):
            if found := _INSTALL.fullmatch(command):
                step = steps.setdefault((page, block), InstallStep())
                _read_install(step, found[1], _words(found[2]), place, root, entered)
            elif found := re.match(
                r"\w+ env (?:create|update) .*?(?:-f|--file)[ =]+(\S+)", command
            ):
                files = filter(os.path.isfile, [entered / found[1]])
                steps.setdefault((page, block), InstallStep()).files += files
            elif found := _PYTHON.search(command):
                python = python or (found[1], place)
            elif re.match(r"python[\d.]* setup\.py (develop|install)|uv sync", command):
                step = steps.setdefault((page, block), InstallStep())
                step.installs_project |= entered == root
                step.extras += re.findall(r"--extra[= ]([\w.-]+)", command)
            elif found := re.fullmatch(r"cd +(\S+)", command):
                entered = _entered(root, entered, found[1])
            elif page.parent == root and page.stem.lower() == "readme":
                for each in (command, *_script_lines(command, root, entered)):
                    programs += _programs(each, root, entered)
    return Readme(list(steps.values()), programs, python)


def _entered(root: Path, current: Path, name: str) -> Path:
    """`cd` into the clone itself, which has any name, leads to the root."""
    for folder in (Path(os.path.normpath(base / name)) for base in (current, root)):
        inside = folder.resolve().is_relative_to(root.resolve()) if os.path.isdir(folder) else False
        if inside and not (folder / "__init__.py").exists() and name != root.resolve().name:
            return folder
    return root


def _commands(page: Path) -> Iterator[tuple[int, Place, str]]:
    """Each with the number of its block. Of prose, only what is marked as code counts."""
    fenced, block, held, start = False, 0, "", 0
    for number, raw in enumerate(text_or_nothing(page).split("\n"), 1):
        line = raw.replace("\xa0", " ").strip()[:_MAX_COMMAND_CHARS]
        if re.fullmatch(r"(> *)?(```|~~~)[^`]*", line):
            fenced, block, held = not fenced, block + 1, ""
            continue
        block += not (line or fenced)
        start = start if held else number
        line, held = (held + line)[:_MAX_COMMAND_CHARS], ""
        if line.endswith("\\"):
            held = line[:-1] + " "
            continue
        marked = [html.unescape(a or b) for a, b in _INLINE.findall(line)]
        as_code = fenced or raw.startswith(("  ", "\t", "$ "))
        for code in marked if marked and not fenced else [line] * as_code:
            for command in re.split(r"&&|\|\||;\s(?=\w+ \w)", re.sub(r"(^|\s)#.*", "", code)):
                yield block, Place(page, start), command.strip().lstrip("$>!% ")


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return []


def _read_install(
    step: InstallStep, tool: str, words: list[str], place: Place, root: Path, folder: Path
) -> None:
    for before, word in zip(["", *words], words, strict=False):
        if word in ("|", ">", "2>&1"):
            break
        if re.fullmatch(r"-[A-Za-z]{2,}", before):  # as in `-qr`, where the last takes the value
            before = f"-{before[-1]}"
        # A version on its own, as in `torch == 1.7.1`, is a valid name for a package too.
        if word.startswith("-") or before in _TAKES_VALUE or parse_version(word):
            continue
        if not tool.startswith("pip"):
            # Other conda packages may have a namesake on the index that is something else.
            found = re.fullmatch(r"([\w-]+)(?:==?(\d+\.\d+)(\.\d+)?)?", word)
            if not found or not (name := conda_names()["torch_stack"].get(found[1])):
                continue
            word = name + (f"=={found[2]}{found[3] or '.*'}" if found[2] else "")
        # Many READMEs forget the `-r`. Anyone can publish a package named `requirements.txt`.
        if before in ("-r", "--requirement") or word.endswith((".txt", ".in", ".yml", ".yaml")):
            step.files += [p / word for p in (folder, root) if os.path.isfile(p / word)][:1]
        elif word in ("setup.py", "pyproject.toml"):
            step.installs_project |= folder == root
        elif (own := re.fullmatch(r"\./?(?:\[(.*)\])?", word)) and folder == root:
            step.installs_project = True
            step.extras += re.findall(r"[^,\s]+", own[1] or "")
        else:
            with contextlib.suppress(InputError):  # a placeholder, as in `torch==<version>`
                is_folder = before == "-e" and "://" not in word and not word.startswith(".")
                entry = parse_entry("./" * is_folder + word, str(place), base=folder)
                step.entries.append(replace(entry, place=place))
                step.after_files += step.entries[-1:] if step.files else ()


def _script_lines(command: str, root: Path, folder: Path) -> list[str]:
    """The lines of the project's shell script that the command runs, if it runs one."""
    found = re.match(r"(?:\w+=\S* +)*(?:(?:ba|z)?sh +|sbatch +)?([\w./-]+\.sh)(?: |$)", command)
    paths = [base / found[1] for base in (folder, root)] if found else []
    own = (p for p in paths if os.path.isfile(p) and p.resolve().is_relative_to(root.resolve()))
    text = next(map(text_or_nothing, own), "")
    lines = re.sub(r"(?m)(^|\s)#.*", r"\1", text).replace("\\\n", " ").split("\n")
    return [line[:_MAX_COMMAND_CHARS] for line in lines]


def _programs(command: str, root: Path, folder: Path) -> list[str]:
    words = command.split()
    launcher = next((n for n, word in enumerate(words) if _LAUNCHER.fullmatch(word)), len(words))
    found = []
    for before, word in zip(words[launcher:], words[launcher + 1 :], strict=False):
        if before in ("-m", "--module"):
            found.append(word)
        elif word.endswith(".py"):  # a later one is an argument, such as a configuration
            scripts = [str(p / word) for p in (folder, root) if os.path.isfile(p / word)]
            return [*found, *scripts][:2]
    return found
