"""A Python package index (PEP 503), and builders of the tiny wheels and source distributions that it serves."""

import base64
import hashlib
import io
import tarfile
import threading
import zipfile
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from packaging.utils import canonicalize_name

_BACKEND = """\
import pathlib, shutil

def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    exec(pathlib.Path("on_build.py").read_text(), {"__name__": "on_build"})
    (wheel,) = pathlib.Path().glob("*.whl")
    shutil.copy(wheel, wheel_directory)
    return wheel.name
"""


@dataclass(frozen=True)
class IndexRequest:
    method: str
    path: str
    login: tuple[str, str] | None
    status: int


class PackageIndex(ThreadingHTTPServer):
    """Serves the packages that are added to it, and records each request in `asked`.

    The constructor opens the port and sets `url`, which ends in `/simple`. Requests are served only inside a `with`
    block. If `login` is a user name and a password, every request needs them, by basic authentication.
    """

    def __init__(self, address=("127.0.0.1", 0), login=None, certificates=None):
        super().__init__(address, _Handler)
        self.login, self.files, self.asked = login, {}, []
        self.host = "{}:{}".format(*self.server_address)
        self.origin = f"{'https' if certificates else 'http'}://{self.host}"
        self.url = f"{self.origin}/simple"
        if certificates:
            context = certificates.server_context()
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass

    def url_with(self, userinfo):
        """Return `url` with a credential in it, such as `ci:${TOKEN}`."""
        return self.url.replace("://", f"://{userinfo}@")

    def add_wheel(self, name, version="1.0", **contents):
        """Serve the wheel that `wheel` builds from the same arguments, and return its URL."""
        return self.add_file(*wheel(name, version, **contents))

    def add_sdist(self, name, version="1.0", on_build="", **contents):
        """Serve a source distribution whose build runs the Python code `on_build`, and return its URL.

        Its metadata is static, so resolving it runs nothing. Its build needs no other package.
        """
        files = source_tree(name, version, on_build, **contents)
        files["PKG-INFO"] = _metadata(name, version, contents.get("requires", ()), contents.get("requires_python"))
        stem, buffer = _stem(name, version), io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
            for path, content in files.items():
                entry = tarfile.TarInfo(f"{stem}/{path}")
                entry.size, entry.mtime = len(content), 1_600_000_000
                archive.addfile(entry, io.BytesIO(content))
        return self.add_file(f"{stem}.tar.gz", buffer.getvalue())

    def add_directory(self, path):
        """Serve the wheels in a directory, such as the one that `pip download` fills."""
        for file in Path(path).glob("*.whl"):
            self.add_file(file.name, file.read_bytes())

    def add_repository(self, name, path):
        """Serve a `.git` directory, in which `git update-server-info` was run, as `/files/<name>`."""
        for file in (it for it in Path(path).rglob("*") if it.is_file()):
            self.add_file(f"{name}/{file.relative_to(path)}", file.read_bytes())

    def add_file(self, filename, content):
        self.files[filename] = content
        return f"{self.origin}/files/{quote(filename)}"

    def downloads(self, name=""):
        """Return the requests that fetched a file whose name starts with `name`."""
        fetched = [it for it in self.asked if it.method == "GET" and it.status == 200]
        return [it for it in fetched if it.path.startswith(f"/files/{name}")]


def wheel(name, version="1.0", *, files=None, requires=(), scripts=None, requires_python=None, tag="py3-none-any"):
    """Return the file name and the bytes of a wheel.

    `files` maps paths to text or bytes. By default it is one module, named like the package, which sets `VERSION`.
    `scripts` maps commands to entry points, such as `{"hello": "greeter:main"}`.
    """
    stem = _stem(name, version)
    info = f"{stem}.dist-info"
    contents = dict({f"{stem.split('-')[0]}.py": f"VERSION = {version!r}\n"} if files is None else files)
    contents[f"{info}/METADATA"] = _metadata(name, version, requires, requires_python)
    contents[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: true\nTag: {tag}\n"
    if scripts:
        lines = [f"{command} = {target}\n" for command, target in scripts.items()]
        contents[f"{info}/entry_points.txt"] = "[console_scripts]\n" + "".join(lines)
    contents[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*contents, f"{info}/RECORD"])
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, content in contents.items():
            entry = zipfile.ZipInfo(path)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content)
    return f"{stem}-{tag}.whl", buffer.getvalue()


def source_tree(name, version="1.0", on_build="", **contents):
    """Return the files, as bytes by path, of a project that runs the code `on_build` and builds that `wheel`."""
    filename, built = wheel(name, version, **contents)
    project = (
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n\n'
        f'[project]\nname = "{name}"\nversion = "{version}"\ndependencies = {list(contents.get("requires", ()))}\n'
    )
    texts = {"pyproject.toml": project, "backend.py": _BACKEND, "on_build.py": on_build}
    return {path: text.encode() for path, text in texts.items()} | {filename: built}


def _stem(name, version):
    return f"{canonicalize_name(name).replace('-', '_')}-{version}"


def _metadata(name, version, requires, requires_python):
    lines = ["Metadata-Version: 2.2", f"Name: {name}", f"Version: {version}"]
    lines += [f"Requires-Python: {requires_python}"] if requires_python else []
    return "".join(f"{line}\n" for line in [*lines, *(f"Requires-Dist: {it}" for it in requires)]).encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        path, login = unquote(urlsplit(self.path).path), self.login()
        status, body = self.answer(path) if self.server.login in (None, login) else (401, b"")
        self.server.asked.append(IndexRequest(self.command, path, login, status))
        self.send_response(status)
        self.send_header("content-type", "text/html" if path.startswith("/simple") else "application/octet-stream")
        self.send_header("content-length", len(body))
        self.send_header("cache-control", "no-store")
        if status == 401:
            self.send_header("www-authenticate", 'Basic realm="packages"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def login(self):
        if not (header := self.headers.get("authorization", "")).startswith("Basic "):
            return None
        username, _, password = base64.b64decode(header.removeprefix("Basic ")).decode().partition(":")
        return username, password

    def answer(self, path):
        folder, _, name = path.strip("/").partition("/")
        files = dict(self.server.files)
        if folder == "files" and name in files:
            return 200, files[name]
        # Any path under `/simple` is an index too, so that a test can imitate the layout of another one.
        name = name.rpartition("/")[2]
        links = [
            f'<a href="/files/{quote(filename)}#sha256={hashlib.sha256(content).hexdigest()}">{filename}</a>'
            for filename, content in files.items()
            if folder == "simple" and canonicalize_name(filename.split("-")[0]) == name
        ]
        return (200, f"<!DOCTYPE html><html><body>{''.join(links)}</body></html>".encode()) if links else (404, b"")
