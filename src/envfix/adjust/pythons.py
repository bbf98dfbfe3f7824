"""Which Python to build a project's venv with."""

import contextlib
from collections.abc import Callable, Iterable
from datetime import date
from pathlib import Path

from envfix.environment.locate import Python, choose_python, own_python
from envfix.errors import OutsideError
from envfix.index.settings import Indexes
from envfix.index.uv import run_uv
from envfix.model.plan import OLDEST_PYTHON_MINOR
from envfix.model.versions import python_minor
from envfix.project.repository.reading import Repository
from envfix.solver.as_of import python_of_day
from envfix.solver.cutoffs import find_python


def candidate_pythons(repository: Repository, day: date) -> list[str]:
    """The best first: what the project declares, then the nearest to the Python of its time."""
    allowed = repository.requirements.pythons
    own = own_python().version
    usual = python_minor(repository.python[0] if repository.python else python_of_day(day, own))
    minors = range(OLDEST_PYTHON_MINOR, max(date.today().year - 2011, python_minor(own)) + 1)
    nearest = min(
        (m for m in minors if not allowed or f"3.{m}" in allowed),
        key=lambda m: abs(m - usual),
        default=usual,
    )
    ranked = sorted(
        minors, key=lambda m: (bool(allowed and f"3.{m}" not in allowed), abs(m - nearest), m)
    )
    return [f"3.{minor}" for minor in ranked]


def declared_python(repository: Repository) -> tuple[str, str] | None:
    """The one version that the project names, and where."""
    allowed = repository.requirements.pythons or ()
    return (allowed[0], "its dependency files") if len(allowed) == 1 else repository.python


class Interpreters:
    """Finds each Python on this machine, or gets it through uv."""

    def __init__(
        self, indexes: Indexes, given: Iterable[Python], progress: Callable[[str], None]
    ) -> None:
        self._environ, self._progress = indexes.environ, progress
        self._found: dict[str, Path | None] = {
            p.version: p.interpreter for p in (own_python(), *given) if p.interpreter
        }
        self.unobtainable: set[str] = set()
        self._can_download = True

    def find(self, version: str) -> Path | None:
        if version not in self._found:
            self._found[version] = (
                find_python(version, self._environ) or choose_python(f"python{version}").interpreter
            )
        return self._found[version]

    def obtain(self, version: str) -> Path | None:
        """Download it if need be. After one download has failed, no other is tried."""
        if not self.find(version) and self._can_download:
            self._progress(f"Getting Python {version} through uv")
            self._can_download = False
            with contextlib.suppress(OutsideError):
                if self._environ.get("UV_PYTHON_DOWNLOADS") != "never":
                    run_uv(
                        ["python", "install", "--no-bin", version],
                        self._environ,
                        doing="download Python",
                    )
                    self._can_download = True
                    del self._found[version]
        if not self.find(version):
            self.unobtainable.add(version)
        return self.find(version)
