"""A FrozenPin: which release of a package an environment holds, and where that came from."""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from envfix.environment.inventory import Distribution, Inventory
from envfix.environment.venv_steps import same_version
from envfix.extensions.parts.wheels import read_record
from envfix.model.plan import Package
from envfix.model.recipe import BuildRecipe
from envfix.system import process
from envfix.system.secrets import redact, without_credentials
from envfix.system.urls import local_file

MALFORMED = (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)
"""What reading a damaged record can raise."""
_SYSTEM_INSTALLERS = ("debian", "dpkg", "rpm")
_SHORT_COMMIT = 10


@dataclass(frozen=True)
class FrozenPin:
    name: str
    version: str | None
    """None where a plan or a freeze file gives only a folder or a commit."""
    url: str | None = None
    """Of a file, or `git+URL@COMMIT`. None for an index."""
    folder: Path | None = None
    editable: bool = False
    revision: str | None = None
    hashes: tuple[str, ...] = ()
    build: BuildRecipe | None = None
    build_key: str | None = None
    """A digest of the source and the recipe that envfix compiled it from."""
    manager: str = ""
    """`conda` or `the system`, when that installed it."""
    edited: tuple[str, ...] = ()
    """Its files that are no longer as they were installed."""

    @classmethod
    def of(cls, package: Package, plan_folder: Path) -> "FrozenPin":
        folder = Path(os.path.realpath(plan_folder / package.path)) if package.path else None
        fields = (package.editable, package.revision, package.hashes, package.build)
        return cls(package.name, package.version, package.url, folder, *fields)

    @property
    def commit(self) -> str | None:
        if not (self.url and self.url.startswith("git+")):
            return None
        _, at, commit = urlsplit(self.url).path.rpartition("@")
        return commit if at else "HEAD"

    @property
    def is_direct(self) -> bool:
        """It came from a URL or a folder, and not from an index or a package manager."""
        return bool(self.url or self.folder) and not self.manager

    @property
    def is_checkout(self) -> bool:
        """It came from a folder or from git, so its version does not identify it."""
        return bool(self.folder or self.commit) and not self.manager

    def described(self, beside: "FrozenPin | None") -> str:
        """Its version, and whatever else tells it from the other."""
        details = []
        if self.is_checkout:
            source = f"git {self.commit[:_SHORT_COMMIT]}" if self.commit else str(self.folder)
            details.append(f"editable, {source}" if self.editable else source)
        if self.edited:
            details.append(f"edited: {', '.join(self.edited[:3])}{', ...' * bool(self.edited[3:])}")
        if beside and self.build and beside.build:
            toolchain = self.build.toolchain
            details.append(" ".join([f"built for torch {toolchain.torch}", *toolchain.targets]))
            if self.build_key and toolchain == beside.build.toolchain:
                details.append(f"build {self.build_key[:_SHORT_COMMIT]}")
        if beside and _other_file(self, beside) and self.version == beside.version:
            details.append(f"sha256 {self.hashes[0][:_SHORT_COMMIT]}")
        more = "; ".join(details)
        if not self.version:
            return more or redact(self.url or "")
        return f"{self.version} ({more})" if more else self.version


def is_same(one: FrozenPin, other: FrozenPin) -> bool:
    """By all that both know. One wheel is the same whichever index or URL served it."""
    both_versions = one.version and other.version
    if both_versions and not same_version(str(one.version), str(other.version)):
        return False
    if one.edited != other.edited:
        return False
    if one.build and other.build and one.build.toolchain != other.build.toolchain:
        return False
    # `pip freeze` names the wheel that envfix built, and an image builds from a copy of the source.
    if any(a.build and local_file(b.url) for a, b in ((one, other), (other, one))):
        return True
    if one.build_key and other.build_key and one.build_key != other.build_key:
        return False
    if one.editable != other.editable:
        return False
    if one.commit or other.commit:
        shorter, longer = sorted((_commit_of(one), _commit_of(other)), key=len)
        # A commit can be abbreviated, but the tag `v1.1` is not `v1.10`.
        abbreviated = re.fullmatch(r"[0-9a-f]{7,}", shorter) and longer.startswith(shorter)
        return bool(abbreviated or (shorter and shorter == longer))
    if both_versions and not (one.is_checkout or other.is_checkout):
        return not _other_file(one, other)
    if one.folder or other.folder:
        return one.folder == other.folder
    return _bare(one.url) == _bare(other.url) and not _other_file(one, other)


def _other_file(one: FrozenPin, other: FrozenPin) -> bool:
    return bool(one.hashes and other.hashes) and set(one.hashes).isdisjoint(other.hashes)


def _bare(url: str | None) -> str:
    return without_credentials(url or "").partition("#")[0]


def _commit_of(pin: FrozenPin) -> str:
    """`pip freeze` gives an editable checkout by the commit that it is at."""
    if pin.folder and pin.editable:
        with contextlib.suppress(OSError):
            asked = process.run(["git", "-C", pin.folder, "rev-parse", "HEAD"], timeout=60)
            return asked.stdout.strip() if asked.returncode == 0 else ""
    return pin.commit or ""


def planned_packages(prefix: Path) -> dict[str, Package]:
    """The packages of the plan that envfix or `setup.sh` last installed into a venv."""
    with contextlib.suppress(*MALFORMED):
        rows = json.loads((prefix / ".envfix" / "installed.json").read_bytes())["packages"]
        return {name: Package.from_json(row) for name, row in rows.items() if row}
    return {}


def installed_pins(inventory: Inventory) -> dict[str, FrozenPin]:
    planned = planned_packages(inventory.layout.prefix)
    pins = {}
    for name, distribution in sorted(inventory.active.items()):
        pin = _origin(distribution, inventory.versions.get(name, distribution.version))
        known = planned.get(name)
        if known and pin.url and _bare(known.url) == _bare(pin.url):
            # Installers record neither the `${VARIABLE}` of a login nor, for uv, the hash.
            hashes = pin.hashes or known.hashes
            pin = replace(pin, url=known.url, hashes=hashes, revision=known.revision)
        pins[name] = replace(pin, manager=_manager(inventory, distribution))
    return pins


def _origin(distribution: Distribution, version: str) -> FrozenPin:
    plain, info = FrozenPin(distribution.name, version), distribution.info
    with contextlib.suppress(*MALFORMED):
        if record := read_record(info):
            built = FrozenPin.of(Package.from_json(record["package"]), info)
            return replace(built, version=version, build_key=str(record["key"]))
    with contextlib.suppress(*MALFORMED):
        return _direct(plain, json.loads((info / "direct_url.json").read_bytes()))
    if info.suffix == ".egg-info" and not distribution.site.name.endswith("-packages"):
        for folder in (distribution.site, distribution.site.parent):  # `setup.py develop`
            if (folder / "setup.py").exists() or (folder / "pyproject.toml").exists():
                return replace(plain, folder=folder, editable=True)
    return plain


def _direct(pin: FrozenPin, data: Mapping[str, Any]) -> FrozenPin:
    """From `direct_url.json`."""
    url, inner = data["url"], data.get("subdirectory") or ""
    if not re.match(r"[^/]*//(\$\{\w+\}:)?\$\{\w+\}@[^@]*$", url):
        url = without_credentials(url)
    url, _, fragment = url.partition("#")
    place = f"#subdirectory={inner}" if inner else ""
    if vcs := data.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}{place}"
        return replace(pin, url=url, revision=vcs.get("requested_revision"))
    if "dir_info" in data and (folder := local_file(url)):
        editable = bool(data["dir_info"].get("editable"))
        return replace(pin, folder=Path(os.path.realpath(folder / inner)), editable=editable)
    archive = data.get("archive_info", {})
    stated = f"sha256={archive.get('hashes', {}).get('sha256')} {archive.get('hash')} {fragment}"
    return replace(pin, url=url + place, hashes=sha256_in(stated))


def sha256_in(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"sha256[=:]([0-9a-f]{64})", text)[:1])


def _manager(inventory: Inventory, distribution: Distribution) -> str:
    if inventory.conda_package(distribution):
        return "conda"
    of_debian = distribution.site.parts[-3:] == ("lib", "python3", "dist-packages")
    return "the system" if of_debian or distribution.installer in _SYSTEM_INSTALLERS else ""


def seeds_of(inventory: Inventory) -> set[str]:
    """The packages that making a venv puts there, whatever a plan says."""
    layout = inventory.layout
    folders = (f"lib/python{layout.python}/ensurepip/_bundled", "share/python-wheels")
    stem = f"setuptools-{inventory.versions.get('setuptools')}-*.whl"
    bundled = any(any((layout.base / folder).glob(stem)) for folder in folders)
    return {"pip", "setuptools"} if bundled else {"pip"}


def channel_of(version: str) -> str | None:
    """The folder of PyTorch's index that a version such as `2.5.1+cu124` is from."""
    release, _, local = version.partition("+")
    variant = re.match(r"(cu\d{2,3}|cpu|xpu|rocm[\d.]*\d)(?![a-z\d])", local)
    stage = "nightly/" if ".dev" in release else "test/" if "rc" in release else ""
    return stage + variant[0] if variant else None
