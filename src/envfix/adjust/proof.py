"""Run an entry point's imports in the venv, and sort what goes wrong."""

import json
import os
import re
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from envfix.catalog.system_libraries import SystemLibrary, missing_library
from envfix.project.repository import statements
from envfix.project.repository.entry_points import EntryPoint
from envfix.project.repository.imports import ThirdPartyImport
from envfix.skew.clash import Clash, read_clash
from envfix.skew.site import SitePackages
from envfix.smoke.parts.imports import needs_gpu
from envfix.system import process
from envfix.system.secrets import redact

IMPORT_SECONDS = 300
MOST_AT_ONCE = 4
# An import must not download a model, open a window or wait for a login.
_VARIABLES = {"HF_HUB_OFFLINE": "1", "MPLBACKEND": "Agg", "NO_ALBUMENTATIONS_UPDATE": "1"}
_DOWNLOAD_ERRORS = {
    *("URLError", "ConnectionError", "LocalEntryNotFoundError", "OfflineModeIsEnabled"),
    *("HFValidationError", "gaierror", "ConnectError"),
}


@dataclass(frozen=True)
class ImportCheck:
    name: str
    status: Literal["pass", "fail", "skip"]
    detail: str = ""
    clash: Clash | None = None
    library: SystemLibrary | None = None
    error: str = ""
    """The exception's type."""
    where: str = ""
    """The last line of the project's own code on the way to the failure."""
    step: int = 0
    """How many of its statements ran before that."""
    traceback: str = field(default="", repr=False)
    in_package: bool = True
    """False if the error arose in the project's own code, with no package's code on the way."""

    @property
    def cause(self) -> object:
        """Equal for failures that the same change would mend."""
        clash = self.clash
        return (clash.kind, clash.provider, clash.module, clash.name) if clash else self.detail

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "status": self.status, "detail": self.detail}


@dataclass(frozen=True)
class Prover:
    root: Path
    python: Path
    site: SitePackages
    has_gpu: bool
    progress: Callable[[str], None]
    _stop: threading.Event = field(default_factory=threading.Event)

    def prove(
        self, entries: Sequence[tuple[EntryPoint, Sequence[ThirdPartyImport]]]
    ) -> list[ImportCheck]:
        """Each gets a process of its own, so that none passes on what another has loaded."""
        if not entries:
            return []
        self.progress(f"Running the imports of {', '.join(entry.name for entry, _ in entries)}")
        with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_AT_ONCE)) as pool:
            try:
                return list(pool.map(lambda pair: self._prove(*pair), entries))
            except BaseException:
                self._stop.set()
                raise

    def _prove(self, entry: EntryPoint, reached: Sequence[ThirdPartyImport]) -> ImportCheck:
        root = self.root.resolve()
        file = entry.file and entry.file.resolve()
        if entry.command and not shutil.which(entry.command, path=self.python.parent):
            return ImportCheck(
                entry.name, "fail", f"the command `{entry.command}` is not installed"
            )
        path = [] if entry.command else [file.parent if file and not entry.module else root]
        lines = [(str(i.place.path.resolve()), i.place.line, i.statement) for i in reached]
        job = {
            "root": root,
            "file": file or "",
            "module": entry.module,
            "path": path,
            "reached": lines,
        }
        failures, ending = self._run(job)
        checks = [self._check(entry.name, failure) for failure in failures]
        if ending:
            checks.append(ImportCheck(entry.name, "fail", ending))
        failed = (check for check in checks if check.status == "fail")
        return next(failed, None) or next(iter(checks), ImportCheck(entry.name, "pass"))

    def prove_modules(self, modules: dict[str, str]) -> list[ImportCheck]:
        """Import each requirement's module, all in one process. Returns only what went wrong."""
        if not modules:
            return []
        self.progress(f"Importing {len(modules)} more requirements")
        lines = [(f"<{name}>", 1, f"import {module}") for name, module in modules.items()]
        job = {"root": self.root.resolve(), "file": "", "module": "", "path": [], "reached": lines}
        failures, ending = self._run(job)
        checks = [self._check(f["frames"][0][0].strip("<>"), f) for f in failures if f["frames"]]
        return [*checks, ImportCheck(", ".join(modules), "fail", ending)] if ending else checks

    def _run(self, job: dict[str, Any]) -> tuple[list[dict[str, Any]], str]:
        """The failures, and why the process did not get to its end, if it did not."""
        limit = os.environ.get("ENVFIX_IMPORT_TIMEOUT", "")
        seconds = int(limit) if limit.isdecimal() else IMPORT_SECONDS
        environ = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONHOME")}
        environ |= _VARIABLES | {"VIRTUAL_ENV": str(self.python.parent.parent)}
        environ["PATH"] = os.pathsep.join([str(self.python.parent), environ.get("PATH", "")])
        with tempfile.TemporaryDirectory(prefix="envfix-") as scratch:
            report, file = Path(scratch, "report"), Path(scratch, "job.json")
            report.touch()
            file.write_text(json.dumps({**job, "report": report}, default=str), encoding="utf-8")
            command: list[str | Path] = [self.python, statements.__file__, file]
            done = process.run(
                command, timeout=seconds, env=environ, cwd=self.root, stop=self._stop
            )
            lines = report.read_text("utf-8").split("\n")[:-1]
        failures = [json.loads(line) for line in lines if line != "null"]
        if lines[-1:] == ["null"]:
            return failures, ""
        if done.returncode is None:
            variable = "`ENVFIX_IMPORT_TIMEOUT` sets that limit"
            return failures, f"its imports did not finish within {seconds} s; {variable}"
        how = (
            signal.strsignal(-done.returncode)
            if done.returncode < 0
            else f"exit code {done.returncode}"
        )
        last = redact(done.stderr.strip().rpartition("\n")[2][:300])
        return failures, f"Python exited during its imports ({how}){': ' * bool(last)}{last}"

    def _check(self, name: str, failure: dict[str, Any]) -> ImportCheck:
        messages: list[str] = failure["messages"]
        said = redact(" ".join(messages[0].split())[:400])
        if said == "AssertionError:":  # without a message, only the statement says what failed
            asserted = re.findall(r"(?m)^ +(assert .*)", failure["traceback"])
            said = f"`{redact(asserted[-1])}` fails" if asserted else said
        root, venv = self.root.resolve(), self.python.parent.parent.resolve()
        frames = [(Path(file), line) for file, line in failure["frames"]]
        own = [
            f"{os.path.normpath(self.root / file.relative_to(root))}:{line}"
            for file, line in frames
            if file.is_relative_to(root) and not file.resolve().is_relative_to(venv)
        ]
        where = own[-1] if own else ""
        at = f" ({where})" if where else ""
        library = missing_library("\n".join(messages))
        if not library and (lacking := self._excuse(failure, venv)):
            return ImportCheck(name, "skip", f"it needs {lacking}: {said}{at}")
        clash = None if library else read_clash(failure["traceback"], self.site)
        missing_own = False
        top = clash.module.partition(".")[0] if clash and "." in clash.module else ""
        if clash and top and clash.kind != "name" and os.path.isfile(root / top / "__init__.py"):
            # A release of that name on the index would be hidden by the project's own folder.
            said = f"the project's own module `{clash.module}` does not exist"
            clash, missing_own = None, True
        if library:
            said = f"the system lacks {library.name}; install it with `{library.command}`"
        elif clash:
            said = clash.describe(self.site.versions)
        in_package = not missing_own and any(
            file.is_absolute() and file.resolve().is_relative_to(venv) for file, _ in frames
        )
        error, text = failure["types"][0], redact(failure["traceback"])
        return ImportCheck(
            name, "fail", said + at, clash, library, error, where, failure["step"], text, in_package
        )

    def _excuse(self, failure: dict[str, Any], venv: Path) -> str | None:
        """What the import lacked, if no package could have provided that."""
        messages, last = failure["messages"], failure["frames"][-1:]
        kinds = {*failure["types"], *(message.partition(":")[0] for message in messages)}
        source = os.path.basename(last[0][0]) if last else ""
        if not self.has_gpu and needs_gpu(messages):
            return "a GPU, and there is none here"
        if "ImportError" in failure["types"]:
            return None
        if kinds & _DOWNLOAD_ERRORS or "nltk.download(" in messages[0]:
            return "weights or data that must be downloaded"
        if "SystemExit" in kinds and source == "argparse.py":
            return "its command-line arguments"
        file = failure["filename"] or messages[0]
        is_code = re.search(r"\.(so|py|cu|cpp)\b", file) or str(venv) in file
        if (
            "FileNotFoundError" in kinds
            and "OSError" in failure["types"]
            and source != "subprocess.py"
            and not is_code
        ):
            return "a file of weights or data"
        return None
