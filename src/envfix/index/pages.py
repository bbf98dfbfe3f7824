"""The releases and wheels that a simple index lists for a project."""

import contextlib
import json
from dataclasses import dataclass
from datetime import date, datetime
from urllib.parse import unquote, urlsplit

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.tags import Tag
from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import Version
from pypi_simple import ACCEPT_ANY, ProjectPage, RepositoryPage, UnsupportedRepoVersionError

from envfix.index.http import AbsentError, Client
from envfix.index.uv import CHECK_SETTINGS, IndexFailedError
from envfix.system import secrets
from envfix.system.urls import local_file

MAX_PAGE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Wheel:
    name: str
    """The file's."""
    url: str
    version: Version
    tags: frozenset[Tag]
    sha256: str | None


@dataclass
class Release:
    version: Version
    wheels: list[Wheel]
    """Empty if it has only a source distribution."""
    day: date | None = None
    """Of its first upload. None if the index does not say."""
    requires_python: str = ""

    def serves(self, python: str) -> bool:
        """It has a wheel for this Python, such as `3.11`, or has only ever been source."""
        version = Version(python.rstrip("t"))
        with contextlib.suppress(InvalidSpecifier):
            if f"{version.major}.{version.minor}.99" not in SpecifierSet(self.requires_python):
                return False
        return not self.wheels or any(
            tag.interpreter in ("py3", f"cp3{version.minor}") or tag.abi == "abi3"
            for wheel in self.wheels
            for tag in wheel.tags
        )


def list_wheels(client: Client, index: str, project: str) -> list[Wheel]:
    return [wheel for release in list_releases(client, index, project) for wheel in release.wheels]


def list_releases(client: Client, index: str, project: str) -> list[Release]:
    """Oldest first, without yanked files and pre-releases. Raises AbsentError without a page."""
    releases: dict[Version, Release] = {}
    for file in project_page(client, index, project).packages:
        try:
            if file.filename.endswith(".whl"):
                name, version, _, tags = parse_wheel_filename(file.filename)
            else:
                (name, version), tags = parse_sdist_filename(file.filename), frozenset()
        except ValueError:
            continue
        if name != project or file.is_yanked or version.is_prerelease:
            continue
        release = releases.setdefault(version, Release(version, []))
        release.requires_python = file.requires_python or release.requires_python
        if file.upload_time:
            release.day = min(release.day or date.max, file.upload_time.date())
        if tags:
            sha256 = file.digests.get("sha256")
            release.wheels.append(Wheel(file.filename, file.url, version, tags, sha256))
    return [releases[version] for version in sorted(releases)]


def linked_wheels(client: Client, url: str, project: str) -> list[Wheel]:
    """A project's wheels on a page of links. Some pages put a path in a link's text."""
    if path := local_file(url):
        path = path / "index.html" if path.is_dir() else path
        if not path.is_file():
            raise AbsentError(f"`{path}` does not exist")
        body = path.read_bytes()
    else:
        answer, body = client.read(url, MAX_PAGE_BYTES, {"Accept": "text/html"})
        url = answer.url
    wheels = []
    for link in RepositoryPage.from_html(body, url).links:
        file = unquote(urlsplit(link.url).path.rpartition("/")[2])
        with contextlib.suppress(ValueError):
            name, version, _, tags = parse_wheel_filename(file)
            if name == project and not (version.is_prerelease or "data-yanked" in link.attrs):
                wheels.append(Wheel(file, link.url.partition("#")[0], version, tags, None))
    return wheels


def _from_html(project: str, body: bytes, url: str) -> ProjectPage:
    """uv heeds the upload times in an HTML page, which pypi-simple leaves out."""
    page = ProjectPage.from_html(project, body, url)
    links = RepositoryPage.from_html(body, url).links if b"data-upload-time" in body else ()
    for file, link in zip(page.packages, links, strict=False):
        with contextlib.suppress(ValueError):
            file.upload_time = datetime.fromisoformat(str(link.attrs.get("data-upload-time"))[:10])
    return page


def project_page(client: Client, index: str, project: str) -> ProjectPage:
    url = f"{index.rstrip('/')}/{project}/"
    try:
        if folder := local_file(url):
            if not (folder / "index.html").is_file():
                raise AbsentError(f"`{folder}` has no `index.html`")
            return _from_html(project, (folder / "index.html").read_bytes(), url)
        answer, body = client.read(url, MAX_PAGE_BYTES, {"Accept": ACCEPT_ANY})
        if "json" in answer.headers.get("Content-Type", ""):
            return ProjectPage.from_json_data(json.loads(body), answer.url)
        return _from_html(project, body, answer.url)
    except (ValueError, RecursionError, UnsupportedRepoVersionError) as error:
        message = f"`{secrets.redact(url)}` is not a page of a package index"
        raise IndexFailedError(message, CHECK_SETTINGS) from error
