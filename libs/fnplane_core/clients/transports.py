"""The httpx transports between services, both within one process and across replicas on the network."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import httpx2 as httpx

if TYPE_CHECKING:  # `fnplane cluster register` uses this module where no server library is installed.
    from starlette.types import ASGIApp
_DEPRIORITIZED_SECONDS = 10


class InProcessTransport(httpx.AsyncBaseTransport):
    """An httpx transport that calls a service's ASGI app directly. The URL's host selects the app from `apps`."""

    def __init__(self) -> None:
        self.apps: dict[str, ASGIApp] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        app = self.apps.get(request.url.host)
        if app is None:
            raise httpx.ConnectError("it is not running")
        return await httpx.ASGITransport(app).handle_async_request(request)


class DeferredTransport(httpx.AsyncBaseTransport):
    """An httpx transport that hands its requests to the one that `create` returns, which is called on first use."""

    def __init__(self, create: Callable[[], httpx.AsyncBaseTransport]) -> None:
        self._create = create
        self._transport: httpx.AsyncBaseTransport | None = None

    def open(self) -> httpx.AsyncBaseTransport:
        self._transport = self._transport or self._create()
        return self._transport

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        return await self.open().handle_async_request(request)

    async def aclose(self) -> None:
        if self._transport:
            await self._transport.aclose()


def unix_transport(path: str) -> httpx.AsyncHTTPTransport:
    """Return an httpx transport that sends every request, without TLS, to the Unix socket at `path`."""
    return httpx.AsyncHTTPTransport(uds=path, verify=False)  # Otherwise it would load the CA certificates for nothing.


class ReplicaTransport(httpx.AsyncBaseTransport):
    """An httpx transport that round-robins over one service's replicas, and fails over on connection errors.

    A request is sent again if its connection cannot be made or breaks. That is safe because requests between services
    are idempotent. A request that times out waiting for its response is not sent again.

    A replica that timed out may be frozen or cut off from the network, so later requests try it last. An occasional
    request still tries it first, and once it responds it returns to the normal rotation.
    """

    def __init__(
        self, urls: Iterable[str], network: httpx.AsyncBaseTransport, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._urls = deque(map(httpx.URL, urls))
        self._network = network
        self._clock = clock
        self._deprioritized_until: dict[httpx.URL, float] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        self._urls.rotate()
        now = self._clock()
        urls = sorted(self._urls, key=lambda url: self._deprioritized_until.get(url, now) > now)
        # Retry the first URL at the end. It may have failed on a stale connection, or stand for several replicas.
        *first_tries, last_try = [*urls, urls[0]]
        for url in first_tries:
            try:
                return await self._send(request, url)
            except (httpx.NetworkError, httpx.RemoteProtocolError, httpx.ConnectTimeout):
                continue
        return await self._send(request, last_try)

    async def _send(self, request: httpx.Request, url: httpx.URL) -> httpx.Response:
        request.url = url.copy_with(raw_path=request.url.raw_path)
        request.headers["host"] = url.netloc.decode()
        if url in self._deprioritized_until:
            self._deprioritize(url)
        try:
            response = await self._network.handle_async_request(request)
        except httpx.TimeoutException:
            self._deprioritize(url)
            raise
        self._deprioritized_until.pop(url, None)
        return response

    def _deprioritize(self, url: httpx.URL) -> None:
        self._deprioritized_until[url] = self._clock() + _DEPRIORITIZED_SECONDS
