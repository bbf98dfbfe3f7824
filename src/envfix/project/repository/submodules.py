"""Fetch the submodules that a plain `git clone` leaves empty. Extensions often live in them."""

import os
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from envfix.errors import InputError
from envfix.model.finding import Finding
from envfix.project.entries import Entry, listing
from envfix.project.pip_format import file_url_path
from envfix.project.repository.files import text_or_nothing
from envfix.system import process
from envfix.system.secrets import redact


def fetch_submodules(root: Path, progress: Callable[[str], None]) -> None:
    """One that is checked out already stays as it is, even at another commit."""
    if not ((root / ".gitmodules").is_file() and shutil.which("git")):
        return
    git: list[str | Path] = ["git", "--literal-pathspecs", "-c", "core.fsmonitor=false", "-C", root]
    environ = {**os.environ, "GIT_TERMINAL_PROMPT": "0"}
    status = process.run([*git, "submodule", "status"], env=environ).stdout
    for path in re.findall(r"(?m)^-\w+ (.+)$", status):
        progress(f"Fetching the submodule {path}")
        update = ["submodule", "update", "--init", "--recursive", "--", path]
        if (done := process.run([*git, *update], env=environ)).returncode:
            said = re.findall(r"(?m)^fatal: (.*)", done.stderr) or [done.stderr.strip()]
            progress(f"warning: the submodule {path} could not be fetched: {redact(said[0])}")


def check_submodules(root: Path, entries: Sequence[Entry]) -> list[Finding]:
    """Warn of those that are still empty. Raises InputError if a requirement is in one."""
    names = re.findall(r"(?m)^\s*path\s*=\s*(.*\S)", text_or_nothing(root / ".gitmodules"))
    empty = [n for n in names if os.path.isdir(root / n) and set(os.listdir(root / n)) <= {".git"}]
    fix = "run `git submodule update --init --recursive`, then `envfix setup` again"
    for name in empty:
        required = filter(None, map(file_url_path, entries))
        if any(path.resolve().is_relative_to((root / name).resolve()) for path in required):
            raise InputError(f"the project requires its submodule `{name}`, which is empty", fix)
    summary = f"these git submodules are empty, and were not read: {listing(empty)}"
    return [Finding("empty-submodule", "library-missing", "warning", summary, fix)] if empty else []
