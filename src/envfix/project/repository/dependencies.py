"""Choose among a repository's dependency files, extras and README lines."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from packaging.utils import canonicalize_name

from envfix.catalog.imports import distribution_of, is_well_known, providers_of, standard_modules
from envfix.catalog.packages import facts_of, torch_family
from envfix.errors import InputError
from envfix.model.plan import PlanChange
from envfix.model.versions import overlap
from envfix.project.entries import Entry, Requirements, listing, unread_note
from envfix.project.markers import all_of, marked
from envfix.project.pip_format import file_url_path, rebased, rewritten
from envfix.project.repository.files import own_files, text_or_nothing
from envfix.project.repository.imports import ThirdPartyImport, find_module
from envfix.project.repository.locks import find_lock
from envfix.project.repository.package import ProjectMetadata
from envfix.project.repository.readme import InstallStep, Readme
from envfix.project.requirements import read_project, refuse_private_indexes, split_sections

_FILE = re.compile(
    r".*(requirement|(?<!f)req)s?([-_.].*)?\.(txt|in)"  # `word_freq.txt` is data
    r"|requirements/.*\.(txt|in)"
    r"|(.*/)?(.*environment|env|conda)([-_.].*)?\.ya?ml",
    re.IGNORECASE,
)
_MOST_FILES = 60
_PACKAGE_FILES = ("setup.py", "setup.cfg", "pyproject.toml")
_DEVELOPMENT = {"dev", "develop", "test", "tests", "testing", "doc", "docs", "lint", "ci", "build"}
_OTHER_MACHINES = {
    *("rocm", "amd", "xpu", "ipex", "intel", "npu", "ascend", "tpu", "hpu", "dml", "directml"),
    *("mac", "macos", "osx", "apple", "mps", "win", "windows", "jetson", "colab"),
}
_IMPORT_NAMES = {
    "sklearn": "sklearn",
    "skimage": "skimage",
    "cv2": "cv2",
    "pil": "PIL",
    "yaml": "yaml",
    "pytorch": "torch",
}
"""Names that authors write for a package, each with the module that they mean."""


class Dependencies:
    """What will be installed, and what else the project's files name."""

    def __init__(
        self, metadata: ProjectMetadata, readme: Readme, files: Sequence[Path], cpu: bool
    ) -> None:
        """`files` take the place of envfix's choice. `cpu` says that no GPU is to be used."""
        self._root, self._metadata, self._readme, self._cpu = metadata.root, metadata, readme, cpu
        self._parts: list[Requirements] = []
        self.sources: list[str] = []
        """Where the requirements come from, for the screen."""
        self.changes: list[PlanChange] = []
        relative = {
            p: p.relative_to(self._root).as_posix()
            for p in own_files(self._root)
            if p.suffix in (".txt", ".in", ".yml", ".yaml")
        }
        found = [p for p, name in relative.items() if name.count("/") < 3 and _FILE.fullmatch(name)]
        self._candidates = sorted(found, key=self._rank)[:_MOST_FILES]
        self._optional = metadata.requirements().optional
        self._choose(files)

    def _choose(self, files: Sequence[Path]) -> None:
        steps = self._readme.steps
        step = next((s for s in steps if s.installs_project or self._suited(s.files)), None)
        known = {entry.section for entry in self._optional}
        extras = [e for e in (step.extras if step else ()) if canonicalize_name(e) in known]
        extras = [extra for extra in extras if not any(self._unsuited(extra))]
        for path, sections in map(split_sections, files):
            if path.name in _PACKAGE_FILES and _same(path.parent, self._root):
                extras = sections
            else:
                self._take_file(path, sections)
        own = self._metadata.requirements(extras)
        complete = own.entries and (find_lock(self._root) or (step and step.installs_project))
        if not files and step and self._suited(step.files):
            self._take_files_of(step)
        elif not files and not complete:
            self._take_best_file(or_conda=not own.entries)
        self._take(own, f"{own.files[0]}{_bracketed(own.sections)}" if own.files else "")
        if not self.entries:
            step = step or next((s for s in steps if self._from_readme(s)), None)
        self._take_readme_lines(self._from_readme(step) if step and not files else [])

    def _take_files_of(self, step: InstallStep) -> None:
        """A version that the README installs after a file wins over it, so it is taken first."""
        plain = self._from_readme(step)
        for entry in step.after_files:
            if entry.specifier and (entry in plain or entry.name in torch_family()):
                self._take_line(entry)
        for path in self._suited(step.files):
            self._take_file(path)

    def _take_best_file(self, or_conda: bool) -> None:
        near = [
            p for p in self._candidates if p.parent in (self._root, self._root / "requirements")
        ]
        for path in self._suited(near):
            if (or_conda or not _is_conda(path)) and _lists_something(path):
                self._take_file(path)
                return

    def _take_readme_lines(self, lines: Sequence[Entry]) -> None:
        """Those that add a package, and the authors' torch where the files leave it open."""
        left_open = torch_family() - {entry.name for entry in self.entries if entry.specifier}
        settled = {entry.name for entry in self.entries} - left_open
        families = ([e for e in s.entries if e.name in left_open] for s in self._readme.steps)
        torch = next((f for f in families if any(e.name == "torch" for e in f)), [])
        for entry in (*lines, *torch):
            if entry.name not in settled:
                self._take_line(entry)

    @property
    def entries(self) -> list[Entry]:
        return [entry for part in self._parts for entry in part.entries]

    def requirements(self) -> Requirements:
        found = Requirements.join(self._parts)
        refuse_private_indexes(found)
        left = [str(p) for p in self._candidates if not any(_same(p, file) for file in found.files)]
        left += sorted(
            {f"[{e.section}]" for e in self._optional if e.section not in found.sections}
        )
        if not left:
            return found
        summary = f"these dependency files and extras were not installed: {listing(left)}"
        fix = "`-r FILE` chooses a file, and `-r 'pyproject.toml[EXTRA]'` an extra"
        return replace(found, notes=[*found.notes, unread_note(summary, fix)])

    def declares(self, module: str) -> bool:
        return any(_provides(entry, module) for entry in self.entries)

    def is_imported(self, name: str, imports: Sequence[ThirdPartyImport]) -> bool:
        return any(_provides(e, i.module) for e in self.entries if e.name == name for i in imports)

    def take_source_of(self, module: str) -> None:
        """Take in a whole file or extra that has the module, if the README installs it."""
        for step in self._readme.steps:
            for path in self._suited(step.files):
                if not self.declares(module) and any(
                    _provides(e, module) for e in self._read(path)
                ):
                    self._take_file(path)
            for extra in map(canonicalize_name, step.extras):
                entries = [entry for entry in self._optional if entry.section == extra]
                wanted = any(_provides(entry, module) for entry in entries)
                if wanted and not self.declares(module) and not any(self._unsuited(extra)):
                    self._take(Requirements(entries, sections=[extra]), f"the extra `{extra}`")

    def take_checked(self, entries: Iterable[Entry]) -> None:
        """Take in the versions that the scripts check for."""
        for entry in entries:
            if entry.name != self._metadata.name:
                self._take_line(entry)

    def named_elsewhere(self, module: str) -> Entry | None:
        """The best requirement for a module among those that were not chosen."""
        return next((entry for entry in self._spare() if _provides(entry, module)), None)

    def _spare(self) -> Iterator[Entry]:
        for step in self._readme.steps:
            yield from map(_without_local_version, self._from_readme(step, every=True))
        yield from sorted(self._optional, key=lambda entry: self._unsuited(entry.section))
        for path in self._candidates:
            yield from (rebased(entry, path.parent) for entry in self._read(path))

    def _from_readme(self, step: InstallStep, every: bool = False) -> list[Entry]:
        """Not the project's own release, and what must be fetched or built only if imported."""
        own = {self._metadata.name, canonicalize_name(self._root.resolve().name), "pip", "uv"}
        return [
            entry
            for entry in step.entries
            if _likely_name(entry) not in own
            and (every or not (entry.location or facts_of(str(entry.name)).compiles_cuda))
            if not find_module(_likely_name(entry).replace("-", "_") + ".__init__", [self._root])
        ]

    def _take_line(self, entry: Entry) -> None:
        source = str(entry.place.path) if entry.place else ""
        self._take(Requirements([_without_local_version(entry)]), source)

    def _take_file(self, path: Path, sections: Sequence[str] = ()) -> None:
        self._take(read_project(path, sections), f"{path}{_bracketed(sections)}")

    def _take(self, found: Requirements, source: str) -> None:
        """Where two sources contradict each other, the earlier one wins."""
        earlier: dict[str | None, list[Entry]] = {}
        for entry in self.entries:
            earlier.setdefault(entry.name, []).append(entry)
        entries = []
        for entry in filter(None, map(self._corrected, found.entries)):
            same = earlier.get(entry.name, ())
            if winner := next((other for other in same if _contradicts(other, entry)), None):
                reason = f"{entry.origin} contradicts {winner.origin}, which takes precedence"
                self.changes.append(
                    PlanChange(str(entry.name), entry.written, winner.written, reason)
                )
            elif all(other.line != entry.line for other in same):
                entries.append(entry)
        self._parts.append(replace(found, entries=entries))
        if entries and source and source not in self.sources:
            self.sources.append(source)

    def _corrected(self, entry: Entry) -> Entry | None:
        """Mend the lines that never worked on another machine than the author's."""
        entry = rebased(entry, self._root)
        name, path = entry.name or "", file_url_path(entry)
        if path and _same(path, self._root):
            return None
        if not entry.requirement:
            return entry
        if path and not os.path.exists(path):
            instead, why = name, "its path exists only on the author's machine"
        elif entry.location or is_well_known(name):
            return entry
        elif name in standard_modules() or name == "python":
            instead, why = "", "it is a part of Python"
        elif instead := distribution_of(_IMPORT_NAMES.get(name, "")) or "":
            why = f"the package that provides it is {instead}"
        else:
            return entry
        reason = f"{entry.origin} asks for `{name}`, but {why}"
        self.changes.append(PlanChange(name, name, instead or None, reason))
        # conda's `pytorch` has torch's versions, while `sklearn==0.0` is only a placeholder.
        line = f"{instead}{entry.specifier}" if name == "pytorch" else instead
        return rewritten(entry, marked(line, all_of([entry.marker]))) if instead else None

    def _read(self, path: Path) -> list[Entry]:
        """For a file that was not chosen, whose faults must not stop the rest."""
        with contextlib.suppress(InputError):
            return read_project(path).entries
        return []

    def _suited(self, files: Sequence[Path]) -> list[Path]:
        names = {path: os.path.relpath(path, self._root) for path in files}
        return [path for path, name in names.items() if not any(self._unsuited(name))]

    def _unsuited(self, name: str) -> tuple[bool, bool]:
        """Whether a file or an extra is for another kind of machine, and for development."""
        words = set(re.findall(r"[a-z]+", name.lower()))
        others = _OTHER_MACHINES | ({"cuda", "gpu", "cu"} if self._cpu else {"cpu"})
        if os.name == "nt":
            others -= {"win", "windows"}
        return bool(words & others), bool(words & _DEVELOPMENT)

    def _rank(self, path: Path) -> tuple[object, ...]:
        name = path.relative_to(self._root).as_posix().lower()
        words = set(re.findall(r"[a-z]+", name))
        main = words & {"cuda", "gpu", "cu", "nvidia", "linux", "runtime", "base", "main", "core"}
        plain = name in ("requirements.txt", "environment.yml", "environment.yaml")
        order = name != "requirements.txt", not plain, name.count("/"), not main, len(name), name
        return *self._unsuited(name), *order


def _is_conda(path: Path) -> bool:
    return path.suffix in (".yml", ".yaml")


def _lists_something(path: Path) -> bool:
    text = text_or_nothing(path)
    if _is_conda(path):
        return bool(re.search(r"(?m)^dependencies *:", text))
    return "conda create --name" not in text and bool(re.search(r"(?m)^\s*[^#\s]", text))


def _provides(entry: Entry, module: str) -> bool:
    name = _likely_name(entry)
    top = canonicalize_name(module.partition(".")[0])
    return name in providers_of(module) or name.replace("-", "") == top.replace("-", "")


def _likely_name(entry: Entry) -> str:
    """A repository or a folder mostly has the name of the package in it."""
    last = re.sub(r"(\.git)?(@[^@]*)?/?$", "", urlsplit(entry.location or "").path).split("/")[-1]
    return entry.name or canonicalize_name(last)


def _contradicts(earlier: Entry, later: Entry) -> bool:
    """Wherever the later one applies."""
    return not earlier.marker and not overlap(str(earlier.specifier), str(later.specifier))


def _without_local_version(entry: Entry) -> Entry:
    """A README's `+cu118` is an example, for the reader to adapt."""
    if entry.location or entry.name not in torch_family() or "+" not in entry.line:
        return entry
    return rewritten(entry, entry.line.partition("+")[0])


def _same(one: Path, other: Path) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def _bracketed(sections: Sequence[str]) -> str:
    return f"[{','.join(sections)}]" if sections else ""
