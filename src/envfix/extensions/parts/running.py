"""Run the programs of a build, with their output in a log."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from envfix.errors import EnvfixError, OutsideError, RefusalError

_COMPILER_ERROR = re.compile(
    r"(?:[:)] |^\s*(?:nvcc|ptxas|nvlink) )(?:fatal(?: error)?|(?:catastrophic )?error)\b.*:"
    r"|: cannot find -l|: undefined reference|Killed"
)
_OTHER_ERROR = re.compile(r"^\s*(?:[\w.]*(?:Error|Exception)\b|ERROR:|error:|fatal:|Discarding )")
_PIP_FROM_UV = {
    "PIP_INDEX_URL": "UV_DEFAULT_INDEX",
    "PIP_CERT": "SSL_CERT_FILE",
    "PIP_CLIENT_CERT": "SSL_CLIENT_CERT",
    "PIP_TRUSTED_HOST": "UV_INSECURE_HOST",
}
_PYTHON_FACTS = """
import importlib.util, json, os, platform, sys, sysconfig
paths, torch = sysconfig.get_paths(), importlib.util.find_spec("torch")
print(json.dumps({"site": paths["platlib"], "include": paths["include"], "prefix": sys.prefix,
    "abi": sysconfig.get_config_var("SOABI"), "version": "%d.%d" % sys.version_info[:2],
    "glibc": platform.libc_ver()[1],
    "torch": torch and torch.origin and os.path.dirname(os.path.dirname(torch.origin))}))
"""


class CompileError(RefusalError):
    """A package did not compile, or its wheel did not pass the proof."""

    def __init__(self, package: str, log: Path, start: int, message: str, hint: str) -> None:
        super().__init__(message, hint, {"package": package, "log": str(log)})
        self.package, self.log = package, log
        self.start = start
        """Where the package's own build starts in the log, in bytes."""


@dataclass
class BuildContext:
    """The environment to build for, and the means."""

    python: Path
    cache: Path
    environ: Mapping[str, str]
    """With the index settings for uv and pip."""
    uv: str | None
    say: Callable[[str], None]
    portable: bool = False
    """The wheel is for another machine, so it must not depend on this one's C and C++ runtime."""
    staged: Path | None = None
    """A folder on `PYTHONPATH` with the torch that the environment is about to get."""

    @cached_property
    def facts(self) -> dict[str, str]:
        answer = self.output([self.python, "-I", "-c", _PYTHON_FACTS])
        if not answer:
            raise OutsideError(f"the environment's Python, `{self.python}`, does not run")
        return dict(json.loads(answer.splitlines()[-1]))

    @property
    def site(self) -> Path:
        return Path(self.facts["site"])

    @property
    def torch_site(self) -> Path:
        """The folder that holds `torch` and `nvidia`."""
        return self.staged or Path(self.facts["torch"] or self.site)

    def output(self, command: Sequence[str | Path]) -> str:
        """What a quick command prints; nothing if it cannot be run."""
        try:
            done = subprocess.run(command, env=self.environ, capture_output=True, errors="replace")
        except OSError:
            return ""
        return done.stdout

    def install(
        self, arguments: Sequence[str | Path], log: Path, python: Path | None = None
    ) -> None:
        """`pip install` with uv, if there is one."""
        python = python or self.python
        command: list[str | Path] = [python, "-m", "pip", "install"]
        if self.uv:
            command = [self.uv, "--color=never", "pip", "install", "--python", python]
        start = log.stat().st_size if log.exists() else 0
        if run_logged([*command, *arguments], self.environ, log):
            names = " ".join(str(a) for a in arguments if re.match(r"\w", str(a))) or arguments[-1]
            raise outside_failure(f"could not install {names}", log, start)


def run_logged(
    command: Sequence[str | Path],
    environ: Mapping[str, str],
    log: Path,
    stdin: str = "",
    watch: Callable[[str], None] = lambda text: None,
) -> int:
    """`watch` gets the new output once a second. An interrupt ends every compiler too."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as out, log.open(errors="replace") as written:
        written.seek(0, os.SEEK_END)
        child = subprocess.Popen(
            command,
            env=environ,
            stdin=subprocess.PIPE,
            stdout=out,
            stderr=out,
            start_new_session=True,
        )
        try:
            assert child.stdin
            with contextlib.suppress(BrokenPipeError), child.stdin:
                child.stdin.write(stdin.encode())
            while child.returncode is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(1)
                watch(written.read())
        except BaseException:
            # ninja keeps each compiler in a group of its own, and passes only SIGTERM on.
            for signum in (signal.SIGTERM, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signum)
                    time.sleep(0.5)
            # Not `child.wait`: an interrupt inside it can leave its lock held for good.
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child.pid, 0)
            child.returncode = -signal.SIGKILL
            raise
    return child.returncode


def first_error(log: Path, start: int = 0) -> str:
    """The compiler's first complaint, else Python's or the installer's, else the last line."""
    lines = log.read_bytes()[start:].decode(errors="replace").strip().splitlines() or [""]
    plain = [line for line in lines if "subprocess-exited-with-error" not in line]
    for pattern in (_COMPILER_ERROR, _OTHER_ERROR):
        for line in filter(pattern.search, plain):
            return line.strip()[:400]
    return lines[-1].strip()[:400]


def disk_failure(log: Path, start: int = 0) -> EnvfixError | None:
    """On a full disk even the log can lack the message."""
    disk = os.statvfs(log.parent)
    said = re.search(rb"No space left on device|quota exceeded", log.read_bytes()[start:])
    if not said and disk.f_bavail * disk.f_frsize > 2**16:
        return None
    return OutsideError(
        f"the disk filled up during the build (the log is {log})",
        "free some space, or point `ENVFIX_CACHE_DIR` at a larger disk, then run this again",
    )


def outside_failure(what: str, log: Path, start: int) -> EnvfixError:
    causes = re.findall(r"(?m)^ +cause: .*", log.read_bytes()[start:].decode(errors="replace"))
    return disk_failure(log, start) or OutsideError(
        "\n".join([f"{what}:", f"  {first_error(log, start)}", *causes[-1:]]),
        f"check the network and the index settings; the whole log is {log}",
    )


def pip_settings(environ: Mapping[str, str], index: str | None) -> dict[str, str]:
    """pip fetches the sources, and reads none of uv's settings."""
    settings = dict(environ)
    if index:
        settings.update(PIP_INDEX_URL=index, UV_DEFAULT_INDEX=index)
    for ours, theirs in _PIP_FROM_UV.items():
        if environ.get(theirs):
            settings.setdefault(ours, environ[theirs])
    return settings
