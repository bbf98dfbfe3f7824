"""Find the files from which an environment's packages can be installed again.

Nothing is resolved: each package is looked up alone, so requirements that disagree do not matter.
"""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from packaging.tags import Tag, parse_tag
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from envfix.catalog.packages import torch_family
from envfix.environment.audit.facts import is_nvidia_package
from envfix.environment.inventory import Inventory
from envfix.errors import InputError
from envfix.extensions.tags import tag_ranks
from envfix.freezing.lock_entries import LockEntry, Row, from_rows, rows_in, with_row
from envfix.freezing.pins import FrozenPin, channel_of
from envfix.index.http import AbsentError, Client
from envfix.index.pages import Wheel, list_releases
from envfix.index.remote import MAX_WHEEL_BYTES, open_wheel
from envfix.index.settings import Indexes
from envfix.index.uv import IndexFailedError, NoSolutionError
from envfix.model.plan import Package
from envfix.model.torch_build import TorchBuild
from envfix.recipes.manifest import sha256_of
from envfix.solver import pylock
from envfix.solver.choose import Request
from envfix.solver.compiler import CompileInput, Compiler
from envfix.solver.prebuilt import WheelPages
from envfix.system import secrets
from envfix.system.urls import local_file

# The tag that installers like least, so that any real wheel comes before a stand-in.
_STAND_IN = "py30-none-any.whl"
_VALID_NAME = re.compile(r"[a-z0-9][a-z0-9-]*")
_IN_SITE = re.compile(r"^[^/]*\.data/(pure|plat)lib/")
_NOT_COMPARED = re.compile(r"\.\./|[^/]*\.(data|dist-info)/|.*(/|\.pyc)$")


class NotCapturedError(Exception):
    """Its text completes "the plan leaves out NAME, because ..."."""


@dataclass
class Finder:
    inventory: Inventory
    request: Request
    indexes: Indexes
    out: Path
    scratch: Path
    torch: TorchBuild | None
    """The installed one."""
    missing: dict[str, str] = field(default_factory=dict)
    """Why each package that was not found cannot be captured."""
    other_files: list[str] = field(default_factory=list)
    """The packages whose installed wheel is not among the index's files of that version."""

    def compiler(self, preferred: Iterable[Package] = (), links: Iterable[str] = ()) -> Compiler:
        indexes = replace(self.indexes, find_links=(*self.indexes.find_links, *links))
        folder, request = Path(tempfile.mkdtemp(dir=self.scratch)), self.request
        return Compiler(request.hosts, request.python, indexes, {}, list(preferred), folder)

    def find(self, pins: Mapping[str, FrozenPin]) -> dict[str, LockEntry]:
        found, indexed, gone = {}, {}, set()
        for name, pin in pins.items():
            try:
                if name not in self.inventory.versions or not _VALID_NAME.fullmatch(name):
                    raise NotCapturedError("its name or its version is not a valid one")
                file = local_file(pin.url or "")
                if file and file.suffix == ".whl" and not (pin.manager or file.exists()):
                    gone.add(name)  # such as one of a wheelhouse, which an index may have too
                if name in gone or not pin.is_direct:
                    indexed[name] = str(pin.version)
                else:
                    found[name] = with_row(self._direct(pin))
            except NotCapturedError as reason:
                self.missing[name] = str(reason)
        of_index = self.releases(indexed)
        for name, version in indexed.items():
            pin = pins[name]
            locked = self._elsewhere(name, version, of_index.get(name))
            if name in gone and not (locked and self._is_installed(locked)):
                self.missing[name] = (
                    f"its wheel `{local_file(str(pin.url))}` is gone, and no index has it"
                )
            elif pin.manager and (not locked or locked.package.sdist_only):
                self.missing[name] = f"{pin.manager} installed it, and no index has a wheel of it"
            elif not locked:
                self.missing[name] = "no index has that version for the target machine"
            else:
                found[name] = locked
                if not (pin.manager or pin.build) and self._is_another_build(locked):
                    self.other_files.append(name)
        return found

    def releases(self, versions: Mapping[str, str]) -> dict[str, LockEntry]:
        """Those that the general indexes have, from one run of uv.

        uv stops at the first package that it cannot find, so each also gets an empty stand-in.
        """
        if not versions:
            return {}
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        for name, version in versions.items():
            (folder / f"{name.replace('-', '_')}-{version}-{_STAND_IN}").touch()
        compiler = self.compiler(links=[folder.as_uri()])
        lines = [f"{name}==={version}" for name, version in versions.items()]
        query, rows = CompileInput(lines, {}, None, no_deps=True), {}
        for name, row in self._rows(compiler, query).items():
            listed = row.pop("wheels", ())
            real = [w for w in listed if not (w.get("url") or w["path"]).endswith(_STAND_IN)]
            if real or "sdist" in row:
                rows[name] = row | ({"wheels": real} if real else {})
        if absent := next((name for name in versions if name not in rows), None):
            self._listed(absent, must_answer=not rows)  # uv takes a refusal for an absence
        extras = {secrets.without_credentials(url).rstrip("/") for url in self.indexes.extras}
        served = compiler.solve(query) if extras else {}
        further = [
            name
            for name, pin in served.items()
            if secrets.without_credentials(pin.index).rstrip("/") in extras
        ]
        return from_rows(rows, self.out, further)

    def is_foreign(self, name: str) -> bool:
        """The target cannot install the wheel that is installed here."""
        return bool(tags := self._tags(name)) and tags.isdisjoint(self._target_tags)

    def nearest_wheel(self, name: str) -> str | None:
        """The first later release that has a wheel for the target, else the last earlier one."""
        own = Version(self.inventory.versions[name])
        fitting = [
            version
            for version, wheels in self._listed(name).items()
            if any(not wheel.tags.isdisjoint(self._target_tags) for wheel in wheels)
        ]
        nearest = min((v for v in fitting if v > own), default=max(fitting, default=None))
        return str(nearest) if nearest else None

    def _listed(self, name: str, must_answer: bool = False) -> dict[Version, list[Wheel]]:
        try:
            releases = list_releases(self._client, self.indexes.default, name)
        except IndexFailedError as error:
            absent = isinstance(error, AbsentError) and not error.forbidden
            if must_answer and not absent:
                raise
            return {}
        return {r.version: r.wheels for r in releases if r.serves(self.request.python)}

    @cached_property
    def _target_tags(self) -> frozenset[Tag]:
        return frozenset(tag_ranks(self.request.python, self.request.hosts))

    @cached_property
    def _client(self) -> Client:
        return Client(self.indexes)

    def _tags(self, name: str) -> frozenset[Tag]:
        with contextlib.suppress(OSError, ValueError):
            text = (self.inventory.active[name].info / "WHEEL").read_text()
            return frozenset().union(*map(parse_tag, re.findall(r"(?m)^Tag: *(\S+)", text)))
        return frozenset()

    def _rows(self, compiler: Compiler, query: CompileInput) -> dict[str, Row]:
        return rows_in(pylock.portable(compiler.lock(query), compiler.folder, self.out))

    def _elsewhere(self, name: str, version: str, of_index: LockEntry | None) -> LockEntry | None:
        """PyTorch's index and makers' pages have builds that the default index lacks."""
        torch, family = self.torch, name in torch_family()
        of_torch = channel_of(self.inventory.versions.get("torch", "")) or (torch and torch.channel)
        channel = channel_of(version) if family or not of_index else None
        if not channel and (family or (is_nvidia_package(name) and not of_index)):
            channel = of_torch or None
        wanted = not self.request.pypi_only
        if wanted and channel and (found := self._in_channel(name, version, channel)):
            # Without a local version, only its files tell which index a wheel is from.
            return found if not of_index or self._is_installed(found) else of_index
        if torch and "+" in version and not of_index:
            release = version.partition("+")[0]
            pages = WheelPages(self.indexes)
            for wheel, url in pages.wheels(self.request, name, torch, version, release):
                if wheel.version == version:
                    with contextlib.suppress(NotCapturedError):
                        return with_row(self._direct(FrozenPin(name, version, url)))
        return of_index

    def _in_channel(self, name: str, version: str, channel: str) -> LockEntry | None:
        index = f"{self.indexes.torch}/{channel}"
        try:
            query = CompileInput([], {name: f"{name}==={version}"}, index, no_deps=True)
            return from_rows(self._rows(self.compiler(), query), self.out, [name]).get(name)
        except NoSolutionError:
            return None
        except IndexFailedError as failure:
            failure.hint += (
                f"\n{name} {version} is looked for on PyTorch's index: name a mirror of that with "
                "`--torch-index`, or take the default index's nearest build with `--pypi-only`"
            )
            raise

    def _is_another_build(self, locked: LockEntry) -> bool:
        """Equal tags are taken on trust. torch's wheels state other tags than their names do."""
        name, wheels = locked.package.name, _wheels_of(locked)
        if not wheels or self._tags(name) in wheels.values() or self.is_foreign(name):
            return False
        return not self._is_installed(locked)

    def _is_installed(self, locked: LockEntry) -> bool:
        """Whether one of its wheels lists the very files that are installed."""
        distribution = self.inventory.active[locked.package.name]
        sizes = {
            Path(os.path.relpath(path, distribution.site)).as_posix(): recorded.size
            for path, recorded in distribution.files.items()
        }
        for url, tags in _wheels_of(locked).items():
            wheel = Wheel(distribution.name, url, Version(distribution.version), tags, None)
            with open_wheel(self._client, wheel) as archive:
                files = {_IN_SITE.sub("", f.filename): f.file_size for f in archive.infolist()}
            if all(
                name in files and sizes.get(name, -1) in (None, files[name])
                for name in {*files, *sizes}
                if not _NOT_COMPARED.match(name)
            ):
                return True
        return False

    def _direct(self, pin: FrozenPin) -> Package:
        name, version, url = pin.name, pin.version, pin.url or ""
        place = pin.folder or local_file(
            url.removeprefix("git+").rpartition("@")[0] if pin.commit else url
        )
        if place and not place.exists():
            raise NotCapturedError(f"it came from `{place}`, which is gone")
        try:
            if pin.folder:
                path = Path(os.path.relpath(pin.folder, self.out)).as_posix()
                return Package(name, version, path=path, editable=pin.editable)
            # This raises InputError for a URL with a secret.
            pylock.portable(f'url = "{url}"', self.out, self.out)
            if pin.commit:
                return Package(name, version, url=url, revision=pin.revision)
            if not url.startswith(("http", "file:")):
                raise NotCapturedError(f"envfix cannot install from `{secrets.redact(url)}`")
            hashes = (sha256_of(place),) if place else pin.hashes or (self._downloaded_hash(url),)
            if pin.hashes and set(hashes).isdisjoint(pin.hashes):
                raise NotCapturedError(f"`{place}` has changed since it was installed")
            return Package(name, version, hashes, url)
        except InputError as error:
            raise NotCapturedError("its URL holds a secret, and a plan never stores one") from error
        except ValueError as error:
            raise NotCapturedError("the record of where it came from is damaged") from error

    def _downloaded_hash(self, url: str) -> str:
        """uv does not record the hash of a file that it was given by URL."""
        path = self.scratch / "download"
        try:
            with path.open("wb") as file:
                self._client.download(os.path.expandvars(url), file, MAX_WHEEL_BYTES, {})
        except IndexFailedError as failure:
            raise NotCapturedError(f"envfix {failure.message}") from failure
        return sha256_of(path)


def _wheels_of(locked: LockEntry) -> dict[str, frozenset[Tag]]:
    urls = (wheel["url"] for wheel in locked.row.get("wheels", ()) if "url" in wheel)
    return {url: parse_wheel_filename(unquote(url.rpartition("/")[2]))[3] for url in urls}
