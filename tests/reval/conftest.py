"""Fixtures that run control planes with Helm, and the servers that they fetch charts from."""

import hashlib
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.containers.registry import Registry
from tests.e2e.commands import Up
from tests.e2e.plane import ok
from tests.reval.charts import with_helm
from tests.servers import make_certificates


class Site(ThreadingHTTPServer):
    """An HTTPS server on loopback that records the path and Authorization header of each request.

    `pages` maps a path to a function that takes the request's headers and returns a status, headers and a body.
    """

    def __init__(self, certificates):
        super().__init__(("127.0.0.1", 0), _Page)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificates.cert_file, certificates.key_file)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.host, self.pages, self.requests = f"127.0.0.1:{self.server_port}", {}, []
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Ignore errors, because a client closes the connection when a download exceeds its limit."""

    def page(self, path, answer):
        self.pages[path] = answer
        return f"https://{self.host}{path}"

    def serve(self, content):
        return self.page(f"/{hashlib.sha256(content).hexdigest()}.tgz", lambda _: (200, {}, content))

    def redirect(self, path, to):
        return self.page(path, lambda _: (302, {"location": to}, b""))


class _Page(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["authorization"]))
        answer = self.server.pages.get(self.path.partition("?")[0], lambda _: (404, {}, b""))
        status, headers, body = answer(self.headers)
        self.send_response(status)
        for name, value in (headers | {"content-length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Reviewer:
    """Sends charts to a control plane's `reval` service."""

    def __init__(self, up, site):
        self.up, self.plane, self._site = up, up.plane, site

    def submit(self, chart, route="render", **fields):
        """Post a chart, given as an archive or a URL, to the render or validate route, and return the response."""
        url = chart if isinstance(chart, str) else self._site.serve(chart)
        return self.plane.http.post(f"/v1/{route}", json={"helmChart": url} | fields)

    def objects(self, chart, **fields):
        """Render a chart, assert that it is valid, and return its objects."""
        verdict = ok(self.submit(chart, **fields))
        assert verdict["valid"], verdict
        assert verdict["validationErrors"] == []
        return verdict["output"]

    def only_error(self, chart, **fields):
        """Render a chart, assert that it has exactly one validation error, and return that error."""
        verdict = ok(self.submit(chart, **fields))
        assert (verdict["valid"], verdict["output"]) == (False, []), verdict
        (fault,) = verdict["validationErrors"]
        return fault


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return make_certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="session")
def site(certificates):
    with Site(certificates) as site:
        yield site


@pytest.fixture(scope="session")
def mirror(certificates):
    with Site(certificates) as site:
        yield site


@pytest.fixture(scope="session")
def barred(certificates):
    """A site that is not among the control plane's allowed hosts."""
    with Site(certificates) as site:
        yield site


@pytest.fixture(scope="session")
def registry():
    with Registry(logins={"dev": "open sesame"}) as registry:
        yield registry


def _reviewer(directory, certificates, site, mirror, registry, **settings):
    hosts = {"allowed_hosts": f"{site.host},{mirror.host},{registry.host}", "SSL_CERT_FILE": certificates.ca_file}
    with Up(directory, **hosts, **with_helm(registry), **settings) as up:
        yield Reviewer(up, site)
        assert "Traceback" not in up.output, up.output


@pytest.fixture(scope="session")
def reval(tmp_path_factory, certificates, site, mirror, registry):
    yield from _reviewer(tmp_path_factory.mktemp("reval"), certificates, site, mirror, registry)


@pytest.fixture(scope="session")
def strict(tmp_path_factory, certificates, site, mirror, registry):
    """A client of a control plane that has every optional chart rule turned on."""
    settings = {"extra_chart_rules": "all", "sanitize_chart_metadata": True, "preserved_chart_labels": "team"}
    yield from _reviewer(tmp_path_factory.mktemp("strict"), certificates, site, mirror, registry, **settings)


@pytest.fixture
def hasty(tmp_path, certificates, site, mirror, registry):
    yield from _reviewer(tmp_path, certificates, site, mirror, registry, max_chart_render_seconds=5)
