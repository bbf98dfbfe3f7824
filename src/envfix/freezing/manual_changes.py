"""What was done to an environment after its packages were installed: edits, files and settings."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from envfix.environment.activation import read_settings
from envfix.environment.audit.ownership import matches
from envfix.environment.inventory import Distribution, Inventory, Recorded, is_library
from envfix.freezing.pins import MALFORMED, FrozenPin
from envfix.model.settings import VenvSettings
from envfix.system import secrets

_ALWAYS_HASHED_BYTES = 2**20
_MADE_BY_AN_INSTALL = re.compile(
    r"_virtualenv\.|_?envfix[-_]|easy-install\.pth|__pycache__|nvidia/nvrtc$|.*\.(dist|egg)-info"
)
_OF_EVERY_ACTIVATION = re.compile(
    r"_?(OLD_|ENVFIX_|VIRTUAL_ENV)|(PATH|PS1|PYTHONHOME)$|TC?[LK]_LIB"
)


class ManualChanges:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory, self._layout = inventory, inventory.layout

    def with_edits(
        self, pins: Mapping[str, FrozenPin], small: bool, every: bool
    ) -> dict[str, FrozenPin]:
        """Sizes are always compared, and files newer than their RECORD are always hashed.

        `small` also hashes every small file, and `every` all of them.
        """
        limit = float("inf") if every else _ALWAYS_HASHED_BYTES if small else 0
        return {
            name: pin
            if pin.manager  # its RECORD predates the manager's own packing
            else replace(pin, edited=tuple(self._edited(self._inventory.active[name], limit)))
            for name, pin in pins.items()
        }

    def _edited(self, owner: Distribution, limit: float) -> Iterator[str]:
        inside = f"{owner.site}{os.sep}"
        installed = os.path.getmtime(owner.info / "RECORD") if owner.files else 0
        for path, recorded in owner.files.items():
            if not path.startswith(inside) or path.startswith(str(owner.info)):
                continue
            with contextlib.suppress(OSError):  # the audit reports files that are gone
                status = os.stat(path)
                resized = recorded.size not in (None, status.st_size)
                suspect = resized or status.st_size < limit or status.st_mtime > installed
                # Where packages share a file, the copy in place can be any of theirs.
                if suspect and not any(matches(path, entry) for entry in self._recorded[path]):
                    yield path[len(inside) :]

    @cached_property
    def _recorded(self) -> dict[str, list[Recorded]]:
        found: dict[str, list[Recorded]] = {}
        for distribution in self._inventory.every:
            for path, entry in distribution.files.items():
                found.setdefault(path, []).append(entry)
        return found

    @cached_property
    def _unowned(self) -> list[str]:
        """The files and links of the first folder of packages that no installer put there."""
        found, unlisted = [], set[str]()
        for owner in (d for d in self._inventory.every if not d.files):
            unlisted.add(owner.name.replace("-", "_"))
            with contextlib.suppress(OSError):
                unlisted.update((owner.info / "top_level.txt").read_text(errors="replace").split())
        for site in map(str, self._layout.sites[:1]):
            for parent, folders, files in os.walk(site):
                links = [name for name in folders if os.path.islink(f"{parent}{os.sep}{name}")]
                folders[:] = [name for name in folders if not _MADE_BY_AN_INSTALL.match(name)]
                for path in (f"{parent}{os.sep}{name}" for name in (*files, *links)):
                    if path not in self._recorded and path not in self._inventory.conda_files:
                        found.append(path[len(site) + 1 :].replace(os.sep, "/"))
        return sorted(
            name
            for name in found
            if not _MADE_BY_AN_INSTALL.match(name) and re.split(r"[./]", name)[0] not in unlisted
        )

    @cached_property
    def _links(self) -> dict[str, str]:
        """The links that lead to another place among the packages, as a repair's do."""
        links: dict[str, str] = {}
        for site in self._layout.sites[:1]:
            for name in (name for name in self._unowned if (site / name).is_symlink()):
                target = os.path.normpath((site / name).parent / os.readlink(site / name))
                with contextlib.suppress(ValueError):
                    relative = os.path.relpath(target, (site / name).parent)
                    links |= VenvSettings(links={name: relative}).links
        return links

    def strays(self) -> list[str]:
        """Code that was copied in, and links that lead out of the environment."""
        return [
            name
            for name in self._unowned
            if name not in self._links
            if name.endswith((".py", ".pth"))
            or is_library(name)
            or (self._layout.sites[0] / name).is_symlink()
        ]

    def settings(self) -> VenvSettings:
        """What repairs have set and linked, without what looks like a secret."""
        found = read_settings(self._layout)
        values = {key: value for key, value in found.values.items() if not _is_private(key, value)}
        without = tuple(pair for pair in found.without if not _is_private(*pair))
        return VenvSettings(values, without, self._links)

    def withheld_variables(self) -> list[str]:
        """Those that the activation sets and a plan must not hold, as they may be secrets."""
        values = read_settings(self._layout).values
        private = [name for name, value in values.items() if _is_private(name, value)]
        prefix, names = self._layout.prefix, list[str]()
        for script in (prefix / "bin/activate", *sorted(prefix.glob("etc/conda/activate.d/*.sh"))):
            own = self._layout.kind == "venv" or script.parent.name == "activate.d"
            if own and str(script) not in self._inventory.conda_files:
                with contextlib.suppress(OSError):
                    text = script.read_text(errors="replace")
                    text = re.sub(r"(?ms)^# >>> envfix.*?^# <<< envfix", "", text)
                    names += re.findall(r"(?m)^export +(\w+)=", text)
        with contextlib.suppress(*MALFORMED):  # `conda env config vars set`
            names += json.loads((prefix / "conda-meta/state").read_bytes())["env_vars"].keys()
        return private + [n for n in dict.fromkeys(names) if not _OF_EVERY_ACTIVATION.match(n)]

    def further_folders(self, pins: Mapping[str, FrozenPin]) -> list[Path]:
        """Those on `sys.path` that belong to no editable package."""
        editable = [pin.folder for pin in pins.values() if pin.folder and pin.editable]
        holders = {d.site for d in self._inventory.every}
        return [
            folder
            for folder in self._layout.path
            if folder not in holders and not folder.name.endswith("-packages")
            if not any(map(folder.is_relative_to, editable))
            if folder.suffix == ".egg" or not any(map(folder.is_relative_to, self._layout.sites))
        ]


def _is_private(name: str, value: str) -> bool:
    hidden = secrets.redact(secrets.without_secret_values(value)) != value
    return bool(secrets.SECRET_NAME.search(name)) or hidden or not value.isprintable()
