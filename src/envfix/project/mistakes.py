"""Requirements that parse, but cannot be what their author meant."""

import os
import re
from dataclasses import replace

from envfix.catalog.packages import torch_family
from envfix.errors import InputError
from envfix.project.entries import Entry, Requirements, listing, unread_note
from envfix.project.pip_format import file_url_path, rewritten, wheel_in

_INSTALLERS = ("pip", "setuptools", "wheel")
_VERSION = re.compile(r"v?\d+(\.[\d*]+)*((a|b|rc|\.post|\.dev)\d+)*")


def refuse_wrong_names(found: Requirements) -> None:
    """Anyone can register such a name, and envfix would add a torch of its own choice."""
    for before, entry in zip([None, *found.entries], found.entries, strict=False):
        if not entry.requirement or entry.location:
            continue
        name, written = str(entry.name), entry.requirement.name
        meant = re.sub(r"^pytorch(-[cg]pu$)?", "torch", name).replace("-", "")
        if meant != name and meant in torch_family():
            raise InputError(
                f"{entry.origin}: pip knows this package as `{meant}`, not as `{written}`",
                f"write `{entry.written.replace(written, meant, 1)}`",
            )
        if _VERSION.fullmatch(written):
            package = (before and before.name) or "torch"
            raise InputError(
                f"{entry.origin}: `{written}` is a version, not the name of a package",
                f"join the name and the version, as in `{package}=={written.lstrip('v')}`",
            )
        if re.fullmatch(r"cu1\d\d", name):
            raise InputError(
                f"{entry.origin}: `{name}` is a build of torch, not the name of a package",
                f"put it after torch's version, as in `torch==VERSION+{name}`",
            )


def is_missing(entry: Entry) -> bool:
    """Whether it is written as a `file://` URL, as by `pip freeze`, and that file is gone."""
    path = file_url_path(entry) if "file://" in entry.written and not entry.marker else None
    return path is not None and not os.path.exists(path)


def with_installers_by_version(found: Requirements) -> Requirements:
    """A freeze names the wheel from which a venv got its pip. That is the index's wheel too."""
    entries, notes = [], []
    for entry in found.entries:
        if (
            entry.name in _INSTALLERS
            and is_missing(entry)
            and (wheel := wheel_in(entry.location or ""))
        ):
            pin = "==".join(wheel)
            summary = f"{entry.origin}: this wheel is not on this machine, so envfix takes `{pin}`"
            notes.append(unread_note(summary))
            entry = rewritten(entry, pin)
        entries.append(entry)
    return replace(found, entries=entries, notes=[*found.notes, *notes])


def refuse_missing_files(found: Requirements) -> None:
    """The index may have another package under the same name, so nothing is guessed."""
    if not (missing := list(filter(is_missing, found.entries))):
        return
    first, others = missing[0], [entry.name or entry.written for entry in missing[1:]]
    wheel = wheel_in(first.location or "")
    example = "==".join(wheel) if wheel else f"{first.name or 'NAME'}==VERSION"
    raise InputError(
        f"{first.origin}: `{first.location}` does not exist on this machine"
        + (f", and neither do the files named for {listing(others)}" if others else ""),
        f"if the index has the same package, write `{example}`. In the original environment, "
        "`pip list --format=freeze` writes every package that way",
    )
