"""A reverse proxy to the replicas of a service. It streams request and response bodies unchanged."""

import asyncio
import ssl
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass

import httpx2 as httpx
from starlette.types import Receive, Scope, Send

from fnplane_contracts.errors import Unavailable
from fnplane_core.server.connection_info import ENDLESS, ENDLESS_HEADER, UPGRADE
from fnplane_core.server.problem_details import problem_response
from fnplane_core.server.proxies import caller_headers, is_proxy_header, public_host
from fnplane_core.service.problems import as_problem
from fnplane_relay.protocol.headers import HOP_BY_HOP, end_to_end_headers, request_target
from fnplane_relay.protocol.http1_client import ConnectionBroken, ConnectionPool, HttpConnection

_CONNECT_SECONDS = 2
_DROPPED_REQUEST_HEADERS = HOP_BY_HOP | {b"expect"}
_DROPPED_RESPONSE_HEADERS = HOP_BY_HOP | {b"date"}
_ENDLESS = (ENDLESS_HEADER.encode(), b"true")


@dataclass
class _Replica:
    url: httpx.URL
    pool: ConnectionPool
    ready: bool = True


class ReverseProxy(ABC):
    """An ASGI app that streams each request to `service`, and its response back.

    The `X-Forwarded-*` headers are this proxy's own, whatever the client sent.
    """

    def __init__(self, service: str) -> None:
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            pool, connection = await self._connect()
        except Unavailable as error:
            await as_problem(error, scope["path"])(scope, receive, send)
            return
        headers = dict(scope["headers"])
        has_body = b"transfer-encoding" in headers or headers.get(b"content-length", b"0") != b"0"
        target = request_target(scope)
        passed_on = end_to_end_headers(scope["headers"], _DROPPED_REQUEST_HEADERS)
        request_headers = [header for header in passed_on if not is_proxy_header(header[0])]
        request_headers += (*caller_headers(scope), (b"x-forwarded-host", public_host(scope, headers.get(b"host"))))
        if UPGRADE in scope:
            connection.handshake(target, request_headers, b"")
        else:
            connection.request(scope["method"], target, request_headers, b"", b"", not has_body)
        upload = asyncio.create_task(_forward_body(receive, connection, has_body or UPGRADE in scope))
        started = False
        try:
            await connection.read_headers()
            response_headers = end_to_end_headers(connection.headers, _DROPPED_RESPONSE_HEADERS)
            if _ENDLESS in response_headers:
                scope[ENDLESS] = True
            await send({"type": "http.response.start", "status": connection.status, "headers": response_headers})
            started, end = True, False
            while not end:
                body, end = await connection.read()
                await send({"type": "http.response.body", "body": body, "more_body": not end})
        except ConnectionBroken as error:
            # After the headers, returning aborts the connection, so a partial response cannot look complete.
            if not started:
                await problem_response(502, f"The {self._service} service failed: {error}.", scope["path"])(
                    scope, receive, send
                )
        finally:
            upload.cancel()
            pool.release(connection)

    @abstractmethod
    async def _connect(self) -> tuple[ConnectionPool, HttpConnection]:
        """Return a connection to the service and the pool that it belongs to, or raise `Unavailable`."""


class ServiceProxy(ReverseProxy):
    """A proxy that balances requests over a service's replicas.

    A request is retried on another replica only if the connection to the first could not be made. So no request is ever
    sent twice.
    """

    def __init__(self, service: str, urls: str, trust: ssl.SSLContext) -> None:
        super().__init__(service)
        self._replicas = deque(
            _Replica(url, ConnectionPool(url.host, url.port or (443 if secure else 80), trust if secure else None))
            for url in map(httpx.URL, urls.split(","))
            for secure in [url.scheme == "https"]
        )

    async def probe(self, http: httpx.AsyncClient) -> None:
        """Check each replica's readiness endpoint, unless the service has only one replica.

        The proxy uses the results to avoid replicas that are stopping, are stuck, or cannot reach a backend such as the
        database.
        """

        async def probe(replica: _Replica) -> None:
            try:
                replica.ready = (await http.get(replica.url.join("/ready"), timeout=_CONNECT_SECONDS)).is_success
            except httpx.TransportError:
                replica.ready = False

        if len(self._replicas) > 1:
            await asyncio.gather(*map(probe, self._replicas))

    def close(self) -> None:
        for replica in self._replicas:
            replica.pool.close()

    async def _connect(self) -> tuple[ConnectionPool, HttpConnection]:
        """Return a connection to the next replica in round-robin order, trying ready replicas first."""
        self._replicas.rotate()
        replicas = sorted(self._replicas, key=lambda replica: not replica.ready)
        # Retry the first URL at the end. It may stand for several replicas, as a Kubernetes Service's does.
        for replica in (*replicas, replicas[0]):
            if connection := replica.pool.take_idle():
                return replica.pool, connection
            try:
                async with asyncio.timeout(_CONNECT_SECONDS):
                    return replica.pool, await replica.pool.connect()
            except OSError:
                replica.ready = False
        raise Unavailable(f"No replica of the {self._service} service can be reached.")


async def _forward_body(receive: Receive, connection: HttpConnection, has_body: bool) -> None:
    """Forward the request body, and close the upstream connection when the caller disconnects."""
    while (message := await receive())["type"] == "http.request":
        if has_body:
            await connection.upload(message["body"], not message["more_body"])
    connection.close()
