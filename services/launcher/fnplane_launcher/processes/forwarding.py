"""Carries HTTP requests between a supervisor and its children, on sockets that no other process can name.

The receiving app sees a forwarded request as the first process did, with the caller's own headers and addresses. So
open admin checks the caller's Unix user, and never that of the process that forwarded the request.
"""

import asyncio
import base64
import os
import socket
import tempfile
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import httpx2 as httpx
import msgspec
from starlette.types import ASGIApp, Receive, Scope, Send

from fnplane_contracts.errors import Misconfigured, Unavailable
from fnplane_core.clients.transports import unix_transport
from fnplane_core.server.listeners import BACKLOG, serving
from fnplane_core.server.proxies import FORWARDED_HOST
from fnplane_core.service.metrics_routes import PRIVATE_PORT
from fnplane_core.service.problems import as_problem
from fnplane_launcher.gateway.proxy import ReverseProxy
from fnplane_relay.protocol.http1_client import ConnectionPool, HttpConnection

_ORIGINAL_HEADER = b"fnplane-original-request"
_FRAMING_HEADERS = (b"content-length", b"transfer-encoding")
_EXTRA_SCOPE_KEYS = (PRIVATE_PORT, FORWARDED_HOST)
"""The keys of an ASGI scope, beyond the standard ones, that the receiving app needs."""


class PrivateSocket:
    """A listening Unix socket that has no name in the file system, and so leaves nothing behind.

    `path` leads to the socket only in a process that has `descriptor` open: this one, and a child that inherits it.
    """

    def __init__(self) -> None:
        self.listener = socket.socket(socket.AF_UNIX)
        try:
            with tempfile.TemporaryDirectory(prefix="fnplane-") as directory:  # Only its owner may enter it.
                parent = os.open(directory, os.O_PATH)
                try:
                    # The temporary directory's own path may be longer than a socket's address can be.
                    self.listener.bind(f"/proc/self/fd/{parent}/socket")
                    self.descriptor = os.open(Path(directory, "socket"), os.O_PATH)
                finally:
                    os.close(parent)
        except OSError as error:
            self.listener.close()
            raise Misconfigured(f"--workers needs a temporary directory (TMPDIR) for its sockets: {error}.") from None
        self.listener.listen(BACKLOG)
        self.path = f"/proc/self/fd/{self.descriptor}"

    def close(self) -> None:
        self.listener.close()
        os.close(self.descriptor)


class _OriginalRequest(msgspec.Struct, array_like=True):
    service: str
    headers: list[tuple[bytes, bytes]]
    scheme: str
    client: tuple[str, int] | None
    server: tuple[str, int | None] | None
    extras: dict[str, bytes | bool]


class _UnixPool(ConnectionPool):
    def __init__(self, path: str) -> None:
        super().__init__("localhost", 0)
        self._path = path

    async def connect(self) -> HttpConnection:
        return (await asyncio.get_running_loop().create_unix_connection(HttpConnection, self._path))[1]


class Forwarder(ReverseProxy):
    """An ASGI app that forwards each request to `service`, in the process that serves the private socket at `path`."""

    def __init__(self, path: str, service: str) -> None:
        super().__init__(service)
        self.path = path
        self._pool = _UnixPool(path)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        extras = {key: scope[key] for key in _EXTRA_SCOPE_KEYS if key in scope}
        original = _OriginalRequest(
            self._service, scope["headers"], scope["scheme"], scope.get("client"), scope.get("server"), extras
        )
        # The caller's headers are packed into one of ours, so a caller cannot forge it and the proxy cannot alter them.
        headers = [header for header in scope["headers"] if header[0] in _FRAMING_HEADERS]
        headers += [(b"host", b"localhost"), (_ORIGINAL_HEADER, base64.b64encode(msgspec.msgpack.encode(original)))]
        scope["headers"] = headers
        try:
            await super().__call__(scope, receive, send)
        finally:
            scope["headers"] = original.headers

    def close(self) -> None:
        self._pool.close()

    async def _connect(self) -> tuple[ConnectionPool, HttpConnection]:
        try:
            return self._pool, self._pool.take_idle() or await self._pool.connect()
        except OSError as error:
            raise Unavailable(f"The process of {self._service} cannot be reached: {error.strerror}.") from error


def by_service(apps: Mapping[str, ASGIApp]) -> ASGIApp:
    """Return the app for a private socket, which restores each forwarded request and passes it to one of `apps`.

    A request that was not forwarded comes from a service in the other process, and names its target in `Host`. It has
    no client address, so open admin refuses it.
    """

    def app(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        headers = dict(scope["headers"])
        if encoded := headers.get(_ORIGINAL_HEADER):
            original = msgspec.msgpack.decode(base64.b64decode(encoded), type=_OriginalRequest)
        else:
            original = _OriginalRequest(headers[b"host"].decode(), scope["headers"], "http", None, None, {})
        scope["headers"], scope["scheme"] = original.headers, original.scheme
        scope["client"], scope["server"] = original.client, original.server
        scope.update(original.extras)
        name = original.service
        target = apps.get(name) or as_problem(Unavailable(f"{name} is not running here."), scope["path"])
        return target(scope, receive, send)

    return app


@asynccontextmanager
async def serving_privately(app: ASGIApp, listener: socket.socket, timeout: int) -> AsyncIterator[None]:
    """Serve `app` on a private socket. `timeout` is how many seconds a client may stall."""
    async with serving(app, listener, None, grace=1, client_timeout=timeout):
        yield


async def scrape(path: str, name: str, timeout: float) -> str | None:
    """Return `/metrics` of the app `name` on the private socket at `path`, or None if it does not respond."""
    with suppress(httpx.TransportError):
        async with httpx.AsyncClient(transport=unix_transport(path), timeout=timeout) as http:
            response = await http.get(f"http://{name}/metrics")
            return response.text if response.is_success else None
    return None
