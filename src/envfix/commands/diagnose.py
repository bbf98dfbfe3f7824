"""`envfix diagnose`: name the root cause in the logs of a crash."""

import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from envfix.errors import InputError
from envfix.host.select import HostFlags, select_hosts
from envfix.logs import AtHand, Diagnosis, auditor_of, diagnose_files, diagnose_text
from envfix.logs.source import STDIN
from envfix.skew.site import SitePackages
from envfix.system.invocation import envfix_command

if TYPE_CHECKING:
    from envfix.skew.releases import ReleaseReader

_PLACEHOLDER = r"<[a-z][a-z ]*>"
_FACTS_OF_THE_LOG = {"--gpu", "--driver", "--os", "--arch"}


@dataclass(frozen=True)
class DiagnoseOptions:
    logs: Sequence[Path] = ()
    text: str | None = None
    """A log in memory, in place of files."""
    env: Path | None = None
    flags: HostFlags = field(default_factory=HostFlags)
    online: bool = False
    pypi_only: bool = False
    index_url: str | None = None
    torch_index: str | None = None
    environ: Mapping[str, str] | None = None
    """The variables of a job that has just run on this machine, which is then the host."""
    saved_as: Path | None = None
    """A file that holds `text`, for the next command."""


@dataclass(frozen=True)
class DiagnoseResult:
    diagnosis: Diagnosis

    @property
    def exit_code(self) -> int:
        return int(self.diagnosis.cause.category != "none")

    def to_json(self) -> dict[str, Any]:
        return self.diagnosis.to_json()


def diagnose(
    options: DiagnoseOptions, progress: Callable[[str], None] = lambda line: None
) -> DiagnoseResult:
    if bool(options.logs) == (options.text is not None):
        raise InputError("`diagnose` needs either log files or `text`, but not both")
    environ = options.environ or os.environ
    at_hand = AtHand(select_hosts(options.flags)[0] if options.environ else None)
    if options.env:
        from envfix.environment.layout import read_layout

        layout = read_layout(options.env, environ)
        at_hand = replace(at_hand, site=SitePackages.at(layout.path), python=layout.python)
    if options.online:
        at_hand = replace(at_hand, releases=partial(_reader, options, progress))
    known: dict[str, Any] = {"flags": options.flags, "at_hand": at_hand}
    known["audit"] = auditor_of(options.env, environ) if options.env else None
    if options.text is None:
        found = diagnose_files(options.logs, **known)
    else:
        found = diagnose_text(options.text, **known)
    return DiagnoseResult(replace(found, command=_next_command(found, options)))


def _reader(
    options: DiagnoseOptions, progress: Callable[[str], None], python: str | None
) -> "ReleaseReader":
    from envfix.index.settings import choose_indexes
    from envfix.skew.releases import ReleaseReader

    return ReleaseReader(choose_indexes(options.index_url, options.torch_index), python, progress)


def _next_command(found: Diagnosis, options: DiagnoseOptions) -> str:
    """One of envfix's own commands gets the environment, the logs and the flags of this one."""
    command = "envfix fix" if options.env and found.repairable else found.command
    if not command.startswith("envfix "):
        return command
    _, name, *words = shlex.split(re.sub(_PLACEHOLDER, r"'\g<0>'", command))
    given = options.flags.arguments() if name in ("fix", "check", "resolve") else []
    # What the log told of the host is only needed where no flag says it.
    described = options.flags.files or options.flags.targets
    covered = _FACTS_OF_THE_LOG if described else _FACTS_OF_THE_LOG & set(given)
    words = [w for n, w in enumerate(words) if covered.isdisjoint(words[max(n - 1, 0) : n + 1])]
    if options.env and name in ("fix", "check", "verify", "run"):
        words = ["--env", str(options.env), *words]
    if name == "fix":
        logs = [
            str(path) for path in (*options.logs, options.saved_as) if path and str(path) != STDIN
        ]
        words += [word for path in logs or ["<log>"] for word in ("--log", path)]
    if name in ("fix", "resolve"):
        indexes = {"--index-url": options.index_url, "--torch-index": options.torch_index}
        unsaid = (None, os.environ.get("ENVFIX_TORCH_INDEX"))
        given += [w for flag, url in indexes.items() if url not in unsaid for w in (flag, str(url))]
        given += ["--pypi-only"] * options.pypi_only
    return re.sub(f"'({_PLACEHOLDER})'", r"\1", envfix_command(name, *words, *given))
