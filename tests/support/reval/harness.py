"""An HTTPS server for charts, and a client of the `reval` service."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.plane import ok


class HttpsSite(ThreadingHTTPServer):
    """An HTTPS server on loopback that records the path and Authorization header of each request.

    The constructor starts serving at once. A `with` block only stops the server on exit.

    `pages` maps a path to a function that takes the request's headers and returns a status, headers and a body.
    """

    def __init__(self, certificates):
        super().__init__(("127.0.0.1", 0), _PageHandler)
        self.socket = certificates.server_context().wrap_socket(self.socket, server_side=True)
        self.host, self.pages, self.requests = f"127.0.0.1:{self.server_port}", {}, []
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Print no traceback when a request fails.

        Such failures are expected, because a client disconnects in the middle of a download that exceeds its size
        limit.
        """

    def page(self, path, handler):
        self.pages[path] = handler
        return f"https://{self.host}{path}"

    def serve(self, content):
        return self.page(f"/{hashlib.sha256(content).hexdigest()}.tgz", lambda _: (200, {}, content))

    def redirect(self, path, to):
        return self.page(path, lambda _: (302, {"location": to}, b""))


class _PageHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["authorization"]))
        handler = self.server.pages.get(self.path.partition("?")[0], lambda _: (404, {}, b""))
        status, headers, body = handler(self.headers)
        self.send_response(status)
        for name, value in (headers | {"content-length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class RevalClient:
    """Sends charts to a control plane's `reval` service."""

    def __init__(self, up, site):
        self.up, self.plane, self._site = up, up.plane, site

    def submit(self, chart, route="render", **fields):
        """Post a chart, given as an archive or a URL, to the render or validate route, and return the response."""
        url = chart if isinstance(chart, str) else self._site.serve(chart)
        return self.plane.http.post(f"/v1/{route}", json={"helmChart": url} | fields)

    def objects(self, chart, **fields):
        """Render a chart, assert that it is valid, and return its objects."""
        result = ok(self.submit(chart, **fields))
        assert result["valid"], result
        assert result["validationErrors"] == []
        return result["output"]

    def only_error(self, chart, **fields):
        """Render a chart, assert that it has exactly one validation error, and return that error."""
        result = ok(self.submit(chart, **fields))
        assert (result["valid"], result["output"]) == (False, []), result
        (error,) = result["validationErrors"]
        return error
