"""Runs fnplane's HTTP server around a test's own ASGI app, on uvloop in a thread, for tests that use raw sockets."""

import asyncio
import socket
import threading
from concurrent.futures import Future

import uvloop

from fnplane_core.server.listeners import bind, serving
from tests.support.waiting import DEADLINE


class AsgiServer:
    """Serves `app` on a loopback port during a `with` block. The options are those of `serving`."""

    def __init__(self, app, tls=None, **options):
        self._listener = bind("127.0.0.1", 0)
        self.port = self._listener.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.loop_errors = []
        self._started, self._stop = Future(), Future()
        self._thread = threading.Thread(target=uvloop.run, args=[self._serve(app, tls, {"grace": 0} | options)])

    async def _serve(self, app, tls, options):
        self.loop = asyncio.get_running_loop()
        self.loop.set_exception_handler(lambda _, context: self.loop_errors.append(context))
        async with serving(app, self._listener, tls, **options) as self._drain:
            self._started.set_result(None)
            await asyncio.wrap_future(self._stop)

    def __enter__(self):
        self._thread.start()
        self._started.result(DEADLINE)
        return self

    def __exit__(self, *_):
        self._stop.set_result(None)
        self._thread.join(DEADLINE)
        assert not self.loop_errors

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), DEADLINE)

    def drain(self):
        """Begin a graceful shutdown, and return a future that is done when the open requests have ended."""
        return asyncio.run_coroutine_threadsafe(self._drain(), self.loop)

    def call(self, function):
        """Call `function` on the server's event loop, and return its result."""

        async def run():
            return function()

        return asyncio.run_coroutine_threadsafe(run(), self.loop).result(DEADLINE)


class EchoApp:
    """An ASGI app that responds with the request's body. A test adds other behaviour with `route`."""

    def __init__(self):
        self.scopes = []
        self._routes = {}

    def route(self, handler):
        """Serve the path that is the handler's name."""
        self._routes[f"/{handler.__name__}"] = handler

    async def __call__(self, scope, receive, send):
        self.scopes.append(scope)
        if handler := self._routes.get(scope["path"]):
            await handler(scope, receive, send)
        elif (body := await read_body(receive)) is not None:
            await respond(send, body)


async def read_body(receive):
    """Return the request's whole body, or None if the client leaves first."""
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message["body"]
        if not message["more_body"]:
            return bytes(body)
    return None


async def start(send, *headers, status=200):
    await send({"type": "http.response.start", "status": status, "headers": list(headers)})


async def write(send, body, *, more=False):
    await send({"type": "http.response.body", "body": body, "more_body": more})


async def respond(send, body=b"", *headers, status=200):
    await start(send, (b"content-length", b"%d" % len(body)), *headers, status=status)
    await write(send, body)


def send_until_blocked(connection, data, limit):
    """Send `data` repeatedly until the server stops reading, and return how many bytes it took. Fail after `limit`."""
    sent = 0
    connection.settimeout(0.3)
    try:
        while sent < limit:
            sent += connection.send(data[sent % len(data) :])
    except TimeoutError:
        connection.settimeout(DEADLINE)
        return sent
    raise AssertionError(f"The server read {sent} bytes without pausing.")
