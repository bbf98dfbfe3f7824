"""Fetch the source of a package while it is locked, and read it without compiling anything."""

import json
import os
import re
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import parse_qs, urlsplit
from urllib.request import url2pathname

from packaging.utils import canonicalize_name

from envfix.errors import OutsideError, RefusalError
from envfix.extensions.inspection import Metadata, SourceTraits, in_section, inspect_source
from envfix.extensions.parts.toolchain import write_launcher
from envfix.extensions.recipe import build_tools
from envfix.index.settings import Indexes
from envfix.index.uv import run_uv
from envfix.system import process
from envfix.system.secrets import redact, without_credentials
from envfix.system.urls import local_file

_LARGEST_SOURCE_BYTES = 4 * 2**30
_SETUP_SECONDS = 300
# What a `setup.py` is told while its requirements are read, which is before torch is chosen.
_TORCH, _CUDA = "2.8.0", "12.8"


class SourceReader:
    """Each source is fetched once."""

    def __init__(self, indexes: Indexes, scratch: Path) -> None:
        self._indexes, self._scratch = indexes, scratch
        self._trees: dict[str, Path] = {}
        self._traits: dict[Path, SourceTraits] = {}

    def traits(self, location: str) -> SourceTraits:
        """`location` is the URL of a folder, an archive or a git revision."""
        folder = self._fetched(location)
        if folder not in self._traits:
            traits = inspect_source(folder)
            # A PKG-INFO in the user's own folder can be left from long ago.
            ours = folder.is_relative_to(self._scratch)
            self._traits[folder] = traits if ours else replace(traits, metadata=None)
        return self._traits[folder]

    def metadata(self, location: str) -> Metadata:
        """For a source whose build needs torch."""
        folder, traits = self._fetched(location), self.traits(location)
        metadata = traits.metadata or self._from_setup(location, folder, traits)
        self._traits[folder] = replace(traits, metadata=metadata)
        return metadata

    def _fetched(self, location: str) -> Path:
        url, _, fragment = location.partition("#")
        if (key := without_credentials(url)) not in self._trees:
            parts = urlsplit(url)
            folder = Path(url2pathname(parts.path))
            if parts.scheme.startswith("git+"):
                folder = self._checkout(url.removeprefix("git+"))
            elif parts.scheme != "file" or folder.is_file():
                folder = self._unpack(url)
            self._trees[key] = folder
        return self._trees[key] / parse_qs(fragment).get("subdirectory", [""])[0]

    def _checkout(self, url: str) -> Path:
        """Without submodules, which hold what is compiled and not how."""
        path, _, revision = urlsplit(url).path.partition("@")
        remote, folder = urlsplit(url)._replace(path=path).geturl(), self._folder()
        environ = {**self._indexes.environ, "GIT_TERMINAL_PROMPT": "0", "GIT_LFS_SKIP_SMUDGE": "1"}

        def git(*arguments: str) -> str | None:
            """Returns what it said if it failed."""
            try:
                done = process.run(["git", *arguments], env=environ, cwd=folder)
            except OSError as error:
                message = f"`{redact(url)}` needs git, which cannot be run: {error.strerror}"
                raise OutsideError(message, "install git") from error
            return None if done.returncode == 0 else done.stderr.strip()

        fault = git("init", "-q")
        target = "FETCH_HEAD"
        depths = (("--depth=1",), ())  # a server of static files offers no shallow history
        if all(
            git("fetch", "-q", *d, "--", remote, revision or "HEAD") is not None for d in depths
        ):
            # An abbreviated commit can be found only in the whole history.
            fault = git("fetch", "-q", "--tags", "--", remote, "+refs/heads/*:refs/remotes/all/*")
            target = f"{revision.lstrip('-') or 'HEAD'}^{{commit}}"
        if fault := fault or git("checkout", "-q", "--detach", target):
            raise OutsideError(
                redact(f"could not fetch `{url}`. git says:\n  {fault}"),
                "check the URL, the revision and the credentials",
            )
        commit = process.run(["git", "rev-parse", "HEAD"], env=environ, cwd=folder).stdout.strip()
        self._trees[without_credentials(f"git+{remote}@{commit}")] = folder
        return folder

    def _unpack(self, url: str) -> Path:
        from envfix.index.http import Client  # slow to import

        folder = self._folder()
        if not (archive := local_file(url)):
            archive = self._folder() / "archive"
            with archive.open("wb") as file:
                Client(self._indexes).download(url, file, _LARGEST_SOURCE_BYTES, {})
        room = _LARGEST_SOURCE_BYTES
        try:
            for name, size, read in _members(archive):
                if (room := room - size) < 0:
                    raise ValueError(f"it holds more than {_LARGEST_SOURCE_BYTES >> 30} GB")
                if (path := Path(os.path.normpath(folder / name))).is_relative_to(folder):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(read())
        except (OSError, EOFError, ValueError, tarfile.TarError, zipfile.BadZipFile) as error:
            raise OutsideError(f"`{redact(url)}` cannot be unpacked: {error}") from error
        inside = list(folder.iterdir())
        return inside[0] if len(inside) == 1 and inside[0].is_dir() else folder

    def _from_setup(self, location: str, folder: Path, traits: SourceTraits) -> Metadata:
        work, doing = self._folder(), f"read the requirements of `{redact(location)}`"
        install: list[str | Path] = ["pip", "install", "-q", "--python", sys.executable, "-r", "-"]
        tools = [line for line in build_tools("", traits, _TORCH) if line not in ("pip", "ninja")]
        install += ["--target", work / "tools"]
        run_uv(install, self._indexes.environ, doing=doing, stdin="\n".join(tools))
        banner = f"Cuda compilation tools, release {_CUDA}, V{_CUDA}.0"
        write_launcher(work / "cuda/bin/nvcc", ["printf", f"{banner}\\n%.0s"])
        environ = {
            **self._indexes.environ,
            "PATH": f"{work / 'cuda/bin'}{os.pathsep}{self._indexes.environ.get('PATH', '')}",
            "CUDA_HOME": str(work / "cuda"),
            "TORCH_CUDA_ARCH_LIST": "8.0",
            "TCNN_CUDA_ARCHITECTURES": "80",
            "PIP_NO_INDEX": "1",  # some scripts run pip, and this Python is envfix's own
        }
        child, answer = Path(__file__).with_name("metadata_child.py"), work / "answer.json"
        arguments: Sequence[str | Path] = [work / "tools", work / "cuda", _TORCH, _CUDA, answer]
        command = [sys.executable, "-I", "-S", "-B", child, *arguments]
        done = process.run(command, env=environ, cwd=folder, timeout=_SETUP_SECONDS)
        if not answer.exists():
            said = (done.stderr.strip() or "it never calls `setup`").splitlines()[-1]
            said = f"it ran for over {_SETUP_SECONDS} s" if done.returncode is None else said
            raise RefusalError(
                f"could not {doing}, because its `setup.py` stops:\n  {redact(said)}",
                "if it is in a git repository, run `git submodule update --init --recursive` there"
                "\notherwise, build its wheel by hand, and require that file",
            )
        found = json.loads(answer.read_bytes())
        sections = found["requires"]
        return Metadata(
            canonicalize_name(found["name"]),
            re.sub(r"\+.*", "", found["version"]),  # a local version would describe the stand-in
            tuple(in_section(line, name) for name, lines in sections.items() for line in lines),
            tuple(sorted({name.partition(":")[0] for name in sections} - {""})),
        )

    def _folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="source-", dir=self._scratch))


def _members(archive: Path) -> Iterator[tuple[str, int, Callable[[], bytes]]]:
    """The plain files of an archive, each with its size and a way to read it."""
    if zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                if not entry.is_dir():
                    yield entry.filename, entry.file_size, zipped.open(entry).read
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isfile() and (file := tar.extractfile(member)):
                yield member.name, member.size, file.read
