"""Gather one hash-checked wheel for each locked package, for a machine without internet."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from packaging import pylock as lockfile
from packaging import tags
from packaging.utils import parse_wheel_filename

from envfix.errors import OutsideError, RefusalError
from envfix.extensions.tags import tag_ranks
from envfix.index.settings import Indexes
from envfix.index.uv import run_uv
from envfix.model.plan import Package, Plan
from envfix.recipes.manifest import sha256_of
from envfix.system.toml import parse_toml
from envfix.system.urls import local_file

if TYPE_CHECKING:
    from envfix.index.http import Client

WHEELHOUSE = "wheelhouse"
WHEELHOUSE_FORMAT = 1
_LARGEST_FILE_BYTES = 16 * 2**30
# The earliest time that a zip file can hold, so that a wheel built twice has the same bytes.
_BUILD_TIME = "315532800"
_GIVE_A_WHEEL = "build its wheel with the notebook's Python, and add that file to your requirements"


@dataclass(frozen=True)
class WheelFile:
    path: Path
    sha256: str

    @property
    def version(self) -> str:
        return str(parse_wheel_filename(self.path.name)[1])


def wheelhouse_manifest(plan: Plan, wheels: Mapping[str, WheelFile]) -> dict[str, Any]:
    rows = {name: {"file": w.path.name, "sha256": w.sha256} for name, w in wheels.items()}
    return {"format": WHEELHOUSE_FORMAT, "python": plan.python, "wheels": rows}


@dataclass(frozen=True)
class WheelGatherer:
    indexes: Indexes
    out: Path
    """The plan's folder. Wheels that its wheelhouse already has are not fetched again."""
    scratch: Path
    progress: Callable[[str], None]
    compiled: Mapping[str, Path]
    """The wheels of the packages that have a build recipe."""

    def gather(self, plan: Plan, pylock: str, packages: Sequence[Package]) -> dict[str, WheelFile]:
        from envfix.index.http import Client  # slow to import, and every lock comes by here

        for package in packages:
            if not (package.build or package.hashes or package.path):
                message = f"{package.name} comes from git, so it cannot go into a wheelhouse"
                raise RefusalError(message, _GIVE_A_WHEEL)
        rows = {row["name"]: row for row in parse_toml(pylock)["packages"]}
        supported, client = list(tag_ranks(plan.python, plan.hosts)), Client(self.indexes)
        wheels = {name: WheelFile(path, sha256_of(path)) for name, path in self.compiled.items()}
        for package in (package for package in packages if not package.build):
            if package.path:
                folder = Path(os.path.normpath(self.out.resolve() / package.path))
                wheels[package.name] = self._build(package, folder)
                continue
            url = package.url or _best_file(package, rows[package.name], supported)
            file = self._fetch(package, url, client)
            is_wheel = file.path.suffix == ".whl"
            wheels[package.name] = file if is_wheel else self._build(package, file.path)
        return wheels

    def _fetch(self, package: Package, url: str, client: "Client") -> WheelFile:
        name = Path(unquote(urlsplit(url).path)).name
        kept = self.out / WHEELHOUSE / name
        if kept.is_file() and (digest := sha256_of(kept)) in package.hashes:
            return WheelFile(kept, digest)
        if not (path := local_file(url)):
            self.progress(f"  Downloading {name}")
            path = self.scratch / name
            with path.open("wb") as file:
                client.download(url, file, _LARGEST_FILE_BYTES, {})
        if (digest := sha256_of(path)) not in package.hashes:
            raise OutsideError(
                f"`{name}` does not have the hash that was locked",
                "the file on the index differs from the one that the index lists",
            )
        return WheelFile(path, digest)

    def _build(self, package: Package, source: Path) -> WheelFile:
        """Only a pure-Python wheel that is built here is sure to run there."""
        self.progress(f"  Building a wheel of {package.name}")
        folder = self.scratch / f"built-{package.name}"
        environ = {"SOURCE_DATE_EPOCH": _BUILD_TIME, **self.indexes.environ}
        command: list[str | Path] = ["build", "--wheel", "--out-dir", folder.absolute()]
        run_uv([*command, source.absolute()], environ, doing=f"build a wheel of {package.name}")
        (path,) = folder.glob("*.whl")
        if not any(str(tag) == "py3-none-any" for tag in parse_wheel_filename(path.name)[3]):
            raise RefusalError(
                f"{package.name} has no wheel for the target, and is not pure Python", _GIVE_A_WHEEL
            )
        return WheelFile(path, sha256_of(path))


def _best_file(package: Package, row: Mapping[str, Any], supported: Sequence[tags.Tag]) -> str:
    """The URL of the wheel that an installer on the target would take, else of the sdist."""
    # Without its marker and Python range, which `select` would test against this machine.
    files = {key: row[key] for key in ("name", "wheels", "sdist") if key in row}
    lock = {"lock-version": "1.0", "created-by": "envfix", "packages": [files]}
    try:
        ((_, file),) = lockfile.Pylock.from_dict(lock).select(tags=supported)
    except (lockfile.PylockSelectError, lockfile.PylockValidationError) as error:
        message = f"{package.name} has no wheel for the notebook's Python and system"
        raise RefusalError(message, _GIVE_A_WHEEL) from error
    assert isinstance(file, lockfile.PackageWheel | lockfile.PackageSdist)
    return str(file.url)
