"""An HTTP file server that also implements the few Hugging Face and S3 routes that a download needs."""

import hashlib
import json
import ssl
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

COMMIT = "c0" * 20
_PAGE_SIZE = 2


@dataclass(frozen=True)
class RecordedRequest:
    method: str
    path: str
    headers: dict


class FileServer(ThreadingHTTPServer):
    """Serves `files`, which maps paths to bytes, and records each request in `asked`.

    The constructor opens the port and sets `url`. Requests are served only inside a `with` block.

    The files under `acme/tiny/` also form a Hugging Face repository, and those under `bucket/` an S3 bucket.
    """

    def __init__(self, files, certificates=None, address=("127.0.0.1", 0)):
        super().__init__(address, _Handler)
        self.files, self.asked = dict(files), []
        self.admits = lambda headers: True
        self.redirects, self.served_instead, self.extra_headers = {}, {}, {}
        self.cut_after = self.stall_after = None
        """If `cut_after` or `stall_after` is set, the server sends only that many bytes of a file at first.

        With `cut_after`, it then closes the connection. With `stall_after`, it sends the rest once the event `released`
        is set.
        """
        self.released, self.hung_up = threading.Event(), threading.Event()
        self.host = "{}:{}".format(*self.server_address)
        self.url = f"{'https' if certificates else 'http'}://{self.host}"
        if certificates:
            context = certificates.server_context()
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass

    def downloads(self, name=""):
        return [it for it in self.asked if it.method == "GET" and it.path.endswith(name)]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        origin, url = self.server, urlsplit(self.path)
        path, query = unquote(url.path[1:]), dict(parse_qsl(url.query))
        origin.asked.append(
            RecordedRequest(self.command, path, {name.lower(): value for name, value in self.headers.items()})
        )
        path = path.replace(f"/resolve/{COMMIT}", "")
        if not origin.admits(self.headers):
            self.reply(401)
        elif path in origin.redirects:
            self.reply(302, headers={"location": origin.redirects[path]})
        elif path == "api/models/acme/tiny/revision/main":
            self.reply(200, json.dumps({"sha": COMMIT}).encode())
        elif path == f"api/models/acme/tiny/tree/{COMMIT}":
            self.tree(int(query.get("cursor", 0)))
        elif "list-type" in query:
            self.objects(query["prefix"], int(query.get("continuation-token", 0)))
        elif path in origin.files:
            self.file(origin.served_instead.get(path, origin.files[path]), _etag(origin.files[path]))
        else:
            self.reply(404)

    def under(self, folder, prefix=""):
        files = self.server.files.items()
        return [(path.removeprefix(folder), content) for path, content in files if path.startswith(folder + prefix)]

    def tree(self, start):
        entries = [{"type": "directory", "path": "onnx", "oid": "0" * 40}]
        for path, content in self.under("acme/tiny/"):
            blob = hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()
            large = {"oid": "0" * 40, "lfs": {"oid": hashlib.sha256(content).hexdigest()}} if ".bin" in path else {}
            entries.append({"type": "file", "path": path, "size": len(content), "oid": blob} | large)
        next_page = {"link": f'<?cursor={start + _PAGE_SIZE}>; rel="next"'} if entries[start + _PAGE_SIZE :] else {}
        self.reply(200, json.dumps(entries[start : start + _PAGE_SIZE]).encode(), next_page)

    def objects(self, prefix, start):
        entries_found = self.under("bucket/", prefix)
        body = "".join(
            f"<Contents><Key>{escape(key)}</Key><Size>{len(content)}</Size><ETag>{_etag(content)}</ETag></Contents>"
            for key, content in entries_found[start : start + _PAGE_SIZE]
        )
        body += (
            f"<NextContinuationToken>{start + _PAGE_SIZE}</NextContinuationToken>"
            if entries_found[start + _PAGE_SIZE :]
            else ""
        )
        self.reply(200, f'<ListBucketResult xmlns="urn:s3">{body}</ListBucketResult>'.encode())

    def file(self, content, etag):
        headers, start = {"etag": etag} | self.server.extra_headers, 0
        if "range" in self.headers and self.headers.get("if-range", etag) == etag:
            start = int(self.headers["range"].removeprefix("bytes=").rstrip("-"))
            headers["content-range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        self.reply(206 if start else 200, content[start:], headers, self.server.cut_after or self.server.stall_after)

    def reply(self, status, body=b"", headers=None, pause_after=None):
        self.send_response(status)
        for name, value in {"content-length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        self.wfile.write(body[:pause_after])
        if pause_after and body[pause_after:]:
            self.close_connection = True
            if self.server.stall_after and self.waits_for_release():
                self.wfile.write(body[pause_after:])

    def waits_for_release(self):
        """Block until the test sets the server's `released` event, and return True.

        Return False if the client disconnects first.
        """
        self.connection.settimeout(0.02)
        while not self.server.released.is_set():
            with suppress(TimeoutError):
                with suppress(ConnectionError, ssl.SSLEOFError):
                    self.connection.recv(1)
                self.server.hung_up.set()
                return False
        self.connection.settimeout(None)
        return True


def _etag(content):
    return f'"{hashlib.md5(content).hexdigest()}"'
