"""Download a repair's files beside the environment, and work out the renames that apply it."""

import hashlib
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path

from envfix.environment.activation import read_settings, scripts_with
from envfix.environment.install import install_progress, with_logins
from envfix.environment.inventory import Distribution, Inventory, distributions_in
from envfix.environment.journal import Journal, Steps
from envfix.environment.venv_steps import is_foreign, preload_files, read_preloads
from envfix.errors import OutsideError, RefusalError
from envfix.index.requirement_lines import hashed_lines
from envfix.index.settings import Indexes
from envfix.index.uv import run_uv
from envfix.repair.later_changes import BYTECODE, fingerprint
from envfix.repair.model import Repair
from envfix.repair.permissions import writable_sites
from envfix.repair.rebuild import build_wheels
from envfix.smoke.parts.text import counted
from envfix.system.files import copy_owner, files_under, is_folder, tree


def stage(
    repair: Repair,
    inventory: Inventory,
    journal: Journal,
    indexes: Indexes,
    progress: Callable[[str], None],
) -> Steps:
    """Everything that can fail for want of a network or of space happens here."""
    new: dict[Path, Path] = {}
    if count := sum(not package.build for package in repair.packages):
        progress(f"Downloading {counted(count, 'package')}")
    if repair.packages:
        new |= _download(repair, inventory, journal.new / "packages", indexes, progress)
    extra = journal.new / "files"
    extra.mkdir()
    for link in repair.links:
        new[link.path] = extra / str(len(new))
        new[link.path].symlink_to(link.target)
    digests, layout = {}, inventory.layout
    scripts: dict[Path, bytes] = {}
    if repair.settings:
        scripts |= scripts_with(layout, read_settings(layout) | repair.settings)
    if repair.preloads:
        site = writable_sites(inventory)[0]
        more = {p.module: {"libraries": p.libraries.split()} for p in repair.preloads}
        hook = preload_files(read_preloads(site) | more)
        scripts |= {site / name: text.encode() for name, text in hook.items()}
    for path, data in scripts.items():
        new[path] = extra / str(len(new))
        new[path].write_bytes(data)
        if path.exists():
            shutil.copymode(path, new[path])
        digests[os.path.relpath(path, journal.home)] = hashlib.sha256(data).hexdigest()

    old = [distribution for change in repair.changes for distribution in change.old]
    leaving = _leaving(old, inventory, new)
    _must_be_ours(leaving, inventory)
    aside = _whole_folders(leaving, {journal.home, *layout.path, layout.interpreter.parent})
    place = _placements(new, aside, journal)
    for path in (*aside, *place.values()):
        parent = next(folder for folder in path.parents if folder.exists())
        if not os.access(parent, os.W_OK):
            raise OutsideError(f"cannot write to `{parent}`", "run this as the environment's owner")
    files = {}
    for source, top in place.items():
        for staged in tree(source):
            path = top / staged.relative_to(source)
            copy_owner(next(p for p in (path, *path.parents) if os.path.lexists(p)), staged)
            if not is_folder(staged):
                files[os.path.relpath(path, journal.home)] = fingerprint(staged)
    infos = {d.info.name for d in inventory.every if d not in old}
    infos |= {part for path in new for part in path.parts if part.endswith(".dist-info")}
    return Steps(
        aside=[os.path.relpath(path, journal.home) for path in aside],
        place=[
            (os.path.relpath(source, journal.new), os.path.relpath(path, journal.home))
            for source, path in place.items()
        ],
        summary=list(repair.lines()),
        distributions=sorted(infos),
        digests=digests,
        files=files,
    )


def _download(
    repair: Repair,
    inventory: Inventory,
    folder: Path,
    indexes: Indexes,
    progress: Callable[[str], None],
) -> dict[Path, Path]:
    """Each new file by its place in the environment."""
    python = inventory.layout.interpreter
    if not python.exists():
        raise RefusalError(f"cannot install packages, because the interpreter `{python}` is gone")
    # Links into uv's cache would break when that is cleaned, and bytecode names the wrong folder.
    environ = {**indexes.environ, "UV_COMPILE_BYTECODE": "0", "PYTHONDONTWRITEBYTECODE": "1"}
    if environ.get("UV_LINK_MODE") == "symlink":
        del environ["UV_LINK_MODE"]
    if is_foreign(writable_sites(inventory)[0]):  # a hard link cannot have an owner of its own
        environ["UV_LINK_MODE"] = "copy"
    install: list[str | Path] = ["pip", "install", "--python", python, "--prefix", folder]
    install += ["--no-deps", "--only-binary=:all:"]

    def site_in_folder() -> Path | None:
        sites = (path.parent for path in folder.rglob("*.dist-info"))
        return next((site for site in sites if site.name.endswith("-packages")), None)

    if lines := hashed_lines(repair.packages):
        run_uv(
            [*install, "--require-hashes", "-r", "-"],
            environ,
            doing="download the repair",
            stdin=with_logins(lines, indexes),
            on_line=install_progress(progress),
        )
    if sources := [package for package in repair.packages if package.build]:
        built = build_wheels(sources, python, site_in_folder(), indexes, progress)
        run_uv([*install, *built], environ, doing="unpack the rebuilt extensions")
    staged = site_in_folder()
    assert staged
    homes = {change.name: change.old[0].site for change in repair.changes if change.old}
    default = homes.get("torch") or writable_sites(inventory)[0]
    files = {}
    for distribution in distributions_in(staged):
        site = homes.get(distribution.name, default)
        for path in filter(os.path.lexists, distribution.files):
            files[Path(os.path.normpath(site / os.path.relpath(path, staged)))] = Path(path)
    return files


def _leaving(
    old: Sequence[Distribution], inventory: Inventory, new: Mapping[Path, Path]
) -> set[Path]:
    """The old packages' files, but for those that a package that stays owns too."""
    listed = {path for distribution in old for path in distribution.files}
    listed -= {path for other in inventory.every if other not in old for path in other.files}
    paths = {*map(Path, listed), *new, *(path for d in old for path in files_under(d.info))}
    for distribution in old:
        # Without a RECORD, take the folder of its name, if the new release has that too.
        own = distribution.site / distribution.name.replace("-", "_")
        if not distribution.files and any(path.is_relative_to(own) for path in new):
            paths |= set(files_under(own))
    sources = [path for path in paths if path.suffix == ".py"]
    caches = {
        folder: os.listdir(folder)
        for folder in {p.parent / BYTECODE for p in sources}
        if folder.is_dir()
    }
    for path in sources:
        cache = path.parent / BYTECODE
        paths |= {
            cache / name for name in caches.get(cache, ()) if name.startswith(f"{path.stem}.")
        }
    return {
        path
        for path in paths
        if os.path.lexists(path) and (path in new or path.is_symlink() or not path.is_dir())
    }


def _must_be_ours(paths: set[Path], inventory: Inventory) -> None:
    for path in sorted(paths):
        if package := inventory.conda_files.get(str(path)):
            raise RefusalError(
                f"the repair would replace `{path}`, which belongs to the conda package {package}",
                f"run `conda remove -p {inventory.layout.prefix} --force {package}` first",
            )


def _whole_folders(files: set[Path], roots: set[Path]) -> list[Path]:
    """The fewest paths that cover these files: a folder in which nothing else is goes whole."""
    going = set(files)
    folders = {folder for path in files for folder in path.parents}
    inner = [f for f in folders if not any(root.is_relative_to(f) for root in roots)]
    for folder in sorted(inner, key=lambda folder: -len(folder.parts)):
        entries = [folder / name for name in os.listdir(folder)]
        if not folder.is_symlink() and all(e in going or e.name == BYTECODE for e in entries):
            going.add(folder)
    return sorted(path for path in going if not any(parent in going for parent in path.parents))


def _placements(
    new: Mapping[Path, Path], aside: Sequence[Path], journal: Journal
) -> dict[Path, Path]:
    """Staged path -> its place. A new folder goes in whole, so that undoing removes it."""
    gone, units = set(aside), dict[Path, Path]()

    @cache
    def is_absent(folder: Path) -> bool:
        return folder in gone or not os.path.lexists(folder)

    for path, source in new.items():
        top = next(filter(is_absent, reversed(path.parents)), path)
        unit = units.setdefault(top, journal.new / str(len(units)))
        target = unit / path.relative_to(top)
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)
    for name in ("packages", "files"):
        shutil.rmtree(journal.new / name, ignore_errors=True)
    return {unit: top for top, unit in units.items()}
