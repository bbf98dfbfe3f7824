"""Simulated package indexes on loopback, filled with tiny wheels.

`TorchIndex` has the habits of PyTorch's: static pages, files on a second origin, `%2B` in links,
missing hashes, stale copies of common packages, and 403 for whatever is absent.
"""

import base64
import hashlib
import io
import random
import re
import ssl
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import native
from packaging.utils import canonicalize_name

from envfix.catalog.builds import builds


def wheel(name, version, requires=(), tag="py3-none-any", files=None):
    """The file name and the bytes of a wheel whose module knows its own version."""
    stem = f"{name.replace('-', '_')}-{version}"
    needs = "".join(f"Requires-Dist: {line}\n" for line in requires)
    contents = {
        **(files or {f"{name.replace('-', '_')}/__init__.py": f"__version__ = '{version}'\n"}),
        f"{stem}.dist-info/METADATA": (
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"
        ),
        f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    record = f"{stem}.dist-info/RECORD"
    contents[record] = "".join(f"{path},,\n" for path in (*contents, record))
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, text in contents.items():
            info = zipfile.ZipInfo(path)
            info.external_attr = 0o100755 << 16
            archive.writestr(info, text)
    return f"{stem}-{tag}.whl", buffer.getvalue()


class Server:
    """Serves `pages`. `login` is a required `user:password`; `status` overrides every answer.

    With `ranges` it honours Range requests. `fault` takes a path, and gives a status or one of
    `stall`, `drip`, `cut` and `garble`, or None for a sound answer.
    """

    def __init__(self, missing=404, certificate=None):
        self.pages, self.requests = {}, []
        self.login = self.status = self.before_answer = None
        self.missing, self.ranges, self.fault, self.sent = missing, False, lambda path: None, 0
        self.closing = threading.Event()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self._http.handle_error = lambda *_: None
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self._http.socket = context.wrap_socket(self._http.socket, server_side=True)
        self.origin = f"http{'s' if certificate else ''}://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def link(self, page, file_name, href, data=None):
        digest = f"#sha256={hashlib.sha256(data).hexdigest()}" if data else ""
        anchor = f'<a href="{href}{digest}">{file_name}</a><br/>\n'.encode()
        self.pages[page] = self.pages.get(page, b"<!DOCTYPE html>\n") + anchor

    def close(self):
        self.closing.set()
        self._http.shutdown()
        self._http.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        owner = self.server.owner
        path = "/" + self.path.split("/", 3)[3] if "://" in self.path else self.path  # as a proxy
        owner.requests.append(self.path)
        if owner.before_answer:
            owner.before_answer(path)
        body = owner.pages.get(path)
        self.fault = owner.fault(path)
        if self.fault == "stall":
            owner.closing.wait()
        if self.fault == "garble" and body:
            body = _garbled(body)
        status = owner.status or (owner.missing if body is None else 200)
        status = self.fault if isinstance(self.fault, int) else status
        expected = owner.login and "Basic " + base64.b64encode(owner.login.encode()).decode()
        if expected and self.headers.get("Authorization") != expected:
            status = 401
        body = body if status == 200 else b"AccessDenied"
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        partial = span and owner.ranges and status == 200
        self.send_response(206 if partial else status)
        if partial:
            start, size = int(span[1]), len(body)
            body = body[start : int(span[2] or size) + 1]
            self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{size}")
        self.send_header(
            "Content-Type", "text/html" if path.endswith("/") else "binary/octet-stream"
        )
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        owner, body = self.server.owner, self.do_HEAD()
        owner.sent += len(body)
        while self.fault == "drip" and not owner.closing.wait(0.2):
            self.wfile.write(b" ")
        self.wfile.write(body[: len(body) // 2] if self.fault == "cut" else body)

    def log_message(self, *_):
        pass


def _garbled(data):
    """Another sound archive of the same size: its first entry has another time."""
    return data[:10] + bytes([data[10] ^ 1]) + data[11:]


def _catalog_build(version, source, variant=None):
    return next(
        stack
        for stack in builds("linux", "x86_64")
        if (str(stack.version), stack.source) == (version, source)
        and variant in (None, stack.variant)
    )


class DefaultIndex(Server):
    @property
    def url(self):
        return f"{self.origin}/simple"

    def add(self, name, version, requires=(), **options):
        file_name, data = wheel(name, version, requires, **options)
        path = f"/files/{quote(file_name)}"
        if path not in self.pages:
            self.pages[path] = data
            self.link(f"/simple/{canonicalize_name(name)}/", file_name, path, data)
        return self.origin + path

    def add_torch(self, *versions, requires=()):
        for version in versions:
            stack = _catalog_build(version, "pypi")
            self.add("torch", version, [*self.libraries_of(stack), *requires], files=_torch(stack))

    def add_new_torch(self, folder, version="2.99.0", cuda="13.2", **options):
        """A release that no catalog knows, with real libraries that hold simulated GPU code."""
        needs, files = new_torch(self, folder, cuda, **options)
        for python in ("311", "312", "{}{}".format(*sys.version_info)):
            tag = f"cp{python}-cp{python}-manylinux_2_28_x86_64"
            self.add("torch", version, needs, tag=tag, files=files)

    def libraries_of(self, stack):
        """Publish a build's cuDNN and NCCL, which write the same file in every CUDA major."""
        pins = []
        for name, library in stack.libraries.items():
            if library.package:
                files = {f"nvidia/{name.lower()}/lib/library.so": library.package}
                self.add(library.package, library.version, files=files)
                pins.append(f"{library.package}=={library.version}")
        return pins


class DatedIndex(DefaultIndex):
    """Its files have upload times."""

    day = "2020-01-01"

    def link(self, page, file_name, href, data=None):
        super().link(page, file_name, href, data)
        head, _, tail = self.pages[page].rpartition(b"<a ")
        self.pages[page] = head + f'<a data-upload-time="{self.day}T12:00:00Z" '.encode() + tail

    def release(self, name, version, day, code="", requires=(), module=None, **options):
        self.day = day
        files = {f"{module or name.replace('-', '_')}/__init__.py": code}
        self.add(name, version, requires, files=files, **options)


class TorchIndex(Server):
    def __init__(self, default):
        super().__init__(missing=403)
        self.default, self.storage = default, Server(missing=403)

    @property
    def url(self):
        return f"{self.origin}/whl"

    def add(self, variant, name, version, requires=(), hashed=True, beside=False, **options):
        """`beside` puts the file on the pages' own origin."""
        file_name, data = wheel(name, version, requires, **options)
        path, host = f"/whl/{variant}/{quote(file_name)}", self if beside else self.storage
        host.pages[path] = data
        href = path if beside else host.origin + path
        self.link(f"/whl/{variant}/{name}/", file_name, href, data if hashed else None)

    def add_torch(self, name, requires=(), tag="py3-none-linux_x86_64", **options):
        version, variant = name.split("+")
        stack = _catalog_build(version, "pytorch", variant)
        needs = [*self.default.libraries_of(stack), *requires]
        self.add(variant, "torch", name, needs, tag=tag, files=_torch(stack), **options)

    def close(self):
        self.storage.close()
        super().close()


class ReleasePage(Server):
    """flash-attn's: the file's name has a label that the wheel's own version lacks."""

    @property
    def url(self):
        return f"{self.origin}/releases/download"

    def add(self, version, label, python="311"):
        tag = f"cp{python}-cp{python}-linux_x86_64"
        name = quote(f"flash_attn-{version}+{label}-{tag}.whl")
        data = wheel("flash-attn", version, ["torch", "einops"], tag)[1]
        self.pages[f"/releases/download/v{version}/{name}"] = data
        return f"{self.url}/v{version}/{name}"


def gpu_library(folder, targets, **options):
    code = native.fatbin(targets, targets)
    return native.library(folder / "simulated.so", kernels=code, **options).read_bytes()


def new_torch(index, folder, cuda, kernels="sm_80 sm_90 sm_100", ballast=0):
    """The requirements and the files of such a release. Its cuDNN and NCCL go on `index`."""
    major, needs = cuda.partition(".")[0], ['triton~=9.1.0; platform_system == "Linux"']
    index.add("triton", "9.1.0")
    for name, version, file in (
        ("cudnn", "9.99.0", "cudnn_ops.so.9"),
        ("nccl", "2.99.0", "nccl.so.2"),
    ):
        package, tag = f"nvidia-{name}-cu{major}", "py3-none-manylinux_2_27_x86_64"
        files = {f"nvidia/{name}/lib/lib{file}": gpu_library(folder, "sm_80 sm_90 ptx_90")}
        index.add(package, version, tag=tag, files=files)
        needs.append(f'{package}=={version}; platform_system == "Linux"')
    return needs, {
        "torch/__init__.py": "",
        "torch/lib/libtorch_cpu.so": random.Random(0).randbytes(ballast),
        "torch/lib/libtorch_cuda.so": gpu_library(folder, kernels),
        "torch/version.py": f"cuda: Optional[str] = '{cuda}'\n",
    }


def _torch(stack):
    return {
        "torch/__init__.py": "from .version import __version__\n",
        "torch/version.py": f"__version__ = '{stack.name}'\n",
    }
