"""Fetch from an index as uv would: with the same settings, time limits and retries."""

import contextlib
import io
import math
import re
import ssl
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO
from urllib.parse import urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter

from envfix import __version__
from envfix.errors import InputError
from envfix.index.settings import Indexes
from envfix.index.uv import CHECK_SETTINGS, TRY_AGAIN, IndexFailedError
from envfix.system import secrets
from envfix.system.urls import local_file

_TIMEOUT_SECONDS, _RETRIES = 30, 3
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30
_SLOWEST_BYTES_PER_SECOND = 10_000
_CHUNK_BYTES = 2**20
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)


class AbsentError(IndexFailedError):
    """There is no such page or file. PyTorch's index says so with 403."""

    def __init__(self, message: str, forbidden: bool = False) -> None:
        super().__init__(message, CHECK_SETTINGS)
        self.forbidden = forbidden


class _BrokenOffError(Exception):
    """The body did not arrive whole. urllib3 retries a request only until its headers are in."""


class _Retry(urllib3.Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        with contextlib.suppress(urllib3.exceptions.InvalidHeader):
            return min(super().parse_retry_after(retry_after), _LONGEST_PAUSE_SECONDS)
        return 0


@dataclass(frozen=True)
class Answer:
    url: str
    """After redirects."""
    status: int
    headers: Mapping[str, str]


class Client:
    def __init__(self, indexes: Indexes) -> None:
        environ = indexes.environ
        self._timeout = _number(environ, "UV_HTTP_TIMEOUT", _TIMEOUT_SECONDS) or None
        self._retries = _number(environ, "UV_HTTP_RETRIES", _RETRIES)
        self._offline = environ.get("UV_OFFLINE", "").lower() in ("1", "true", "yes", "on")
        self._logins = {
            _origin(url): login for url in indexes.addresses if (login := secrets.credentials(url))
        }
        self._insecure = {
            host.rpartition("://")[2].rstrip("/")
            for host in re.split(r"[\s,]+", environ.get("UV_INSECURE_HOST", ""))
        }
        self._authorities = _authorities(environ)
        retry = _Retry(
            self._retries,
            other=0,  # a certificate will be no better next time
            status_forcelist=_WORTH_RETRYING,
            raise_on_status=False,
            backoff_factor=_FIRST_PAUSE_SECONDS,
            backoff_max=_LONGEST_PAUSE_SECONDS,
        )
        self._session = requests.Session()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(max_retries=retry))
        self._session.headers["User-Agent"] = f"envfix/{__version__}"
        self._session.cert = environ.get("SSL_CLIENT_CERT")
        self._proxies = {
            scheme: environ[name]
            for scheme in ("http", "https")
            if (name := f"{scheme.upper()}_PROXY") in environ
        }
        self.received = 0
        """Bytes, in all."""

    def read(self, url: str, limit: int, headers: Mapping[str, str]) -> tuple[Answer, bytes]:
        body = io.BytesIO()
        return self.download(url, body, limit, headers), body.getvalue()

    def exists(self, url: str) -> bool:
        if path := local_file(url):
            return path.is_file()
        try:
            self.download(url, None, 0, {"Range": "bytes=0-0"})
        except AbsentError as error:
            if error.forbidden:
                raise
            return False
        return True

    def download(
        self, url: str, body: IO[bytes] | None, limit: int, headers: Mapping[str, str]
    ) -> Answer:
        """Write the whole answer, of at most `limit` bytes, to `body`. Raises IndexFailedError."""
        if self._offline:
            raise _failure(url, "`UV_OFFLINE` is set")
        for _ in range(self._retries + 1):
            try:
                with self._get(url, headers) as response:
                    _check_status(url, response)
                    if body is not None:
                        self._copy(url, response, body, limit)
                    return Answer(response.url, response.status_code, response.headers)
            except requests.exceptions.SSLError as error:
                raise _failure(
                    url, f"its certificate is not trusted: {self._reason(error)}"
                ) from error
            except requests.RequestException as error:
                raise _failure(url, self._reason(error), passing=True) from error
            except (_BrokenOffError, urllib3.exceptions.HTTPError) as error:
                reason = self._reason(error)
        raise _failure(url, reason, passing=True)

    def _reason(self, error: Exception) -> str:
        if isinstance(error, urllib3.exceptions.ProtocolError):
            return "the download was cut short"
        if isinstance(inner := _innermost(error), TimeoutError):
            return f"it sent nothing for {self._timeout} s"
        return getattr(inner, "strerror", None) or str(inner)

    def _get(self, url: str, headers: Mapping[str, str]) -> requests.Response:
        url = secrets.without_credentials(url)
        parts = urlsplit(url)
        trusted = self._insecure & {parts.hostname, parts.netloc, "*"}
        direct = requests.utils.should_bypass_proxies(url, None)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", urllib3.exceptions.InsecureRequestWarning)
            return self._session.get(
                url,
                headers=headers,
                auth=self._logins.get(_origin(url)),
                proxies={} if direct else dict(self._proxies),
                verify=False if trusted else self._authorities,
                timeout=self._timeout,
                stream=True,
            )

    def _copy(self, url: str, response: requests.Response, body: IO[bytes], limit: int) -> None:
        body.seek(0)
        body.truncate()
        start, size = time.monotonic(), 0
        while chunk := response.raw.read1(_CHUNK_BYTES, decode_content=True):
            size += len(chunk)
            self.received += len(chunk)
            if size > limit:
                raise _failure(url, f"it is larger than {limit >> 20} MB")
            allowed = (self._timeout or math.inf) + size / _SLOWEST_BYTES_PER_SECOND
            if time.monotonic() - start > allowed:
                raise _BrokenOffError(
                    f"it sends less than {_SLOWEST_BYTES_PER_SECOND} bytes a second"
                )
            body.write(chunk)


def _check_status(url: str, response: requests.Response) -> None:
    status = response.status_code
    reason = f"it answers {status} {response.reason}"
    if status in (403, 404, 410):
        raise AbsentError(_failure(url, reason).message, forbidden=status == 403)
    if status not in (200, 206):
        raise _failure(url, reason, passing=status in _WORTH_RETRYING)


def _failure(url: str, reason: str, passing: bool = False) -> IndexFailedError:
    hint = f"{TRY_AGAIN}\n{CHECK_SETTINGS}" if passing else CHECK_SETTINGS
    return IndexFailedError(secrets.redact(f"could not fetch `{url}`: {reason}"), hint)


def _innermost(error: BaseException) -> BaseException:
    """The cause, without the layers of pools and retries around it."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return error


def _origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.rpartition("@")[2]


def _authorities(environ: Mapping[str, str]) -> str | bool:
    if named := environ.get("SSL_CERT_FILE") or environ.get("SSL_CERT_DIR"):
        return named
    system = ssl.get_default_verify_paths()
    return system.cafile or system.capath or True


def _number(environ: Mapping[str, str], name: str, default: int) -> int:
    text = environ.get(name) or str(default)
    if not re.fullmatch(r"[0-9]{1,6}", text):
        raise InputError(f"`{name}` must be a whole number, not `{text}`")
    return int(text)
