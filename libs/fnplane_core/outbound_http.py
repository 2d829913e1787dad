"""An HTTP client for addresses that tenants supply."""

import asyncio
import ssl
from contextlib import suppress
from functools import cache
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import httpcore
import httpx

from fnplane_core.outbound import Outbound


def guarded_client(outbound: Outbound, *, http2: bool = False) -> httpx.AsyncClient:
    """It raises `Barred`. The guard is where connections are made, so it holds for redirects too, if any are followed.

    It uses no proxy, as that would resolve names for itself, and keeps no cookies.
    """
    no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
    return httpx.AsyncClient(transport=_Transport(outbound, http2=http2), cookies=no_cookies, trust_env=False)


class _Transport(httpx.AsyncHTTPTransport):
    def __init__(self, outbound: Outbound, *, http2: bool) -> None:
        # The pool is all that the base class holds, and it offers no way to give that a backend.
        self._pool = httpcore.AsyncConnectionPool(
            _trust(http2), http1=not http2, http2=http2, keepalive_expiry=4, network_backend=_Dialer(outbound)
        )


class _Dialer(httpcore.AsyncNetworkBackend):
    def __init__(self, outbound: Outbound) -> None:
        self._outbound = outbound

    async def connect_tcp(self, host: str, port: int, *args: Any, **options: Any) -> httpcore.AsyncNetworkStream:
        """By address, so that a name cannot lead elsewhere the second time. TLS still checks the name."""
        try:
            *others, last = await self._outbound.resolve(host, port)
        except OSError as error:
            raise httpcore.ConnectError(f"{host} cannot be resolved") from error
        network = httpcore.AnyIOBackend()
        for address in others:
            with suppress(httpcore.ConnectError, httpcore.ConnectTimeout):
                return _Stream(await network.connect_tcp(address, port, *args, **options))
        return _Stream(await network.connect_tcp(last, port, *args, **options))


class _Stream(httpcore.AsyncNetworkStream):
    """httpcore's own leaves its socket open when a request is cancelled during the TLS handshake."""

    def __init__(self, plain: httpcore.AsyncNetworkStream) -> None:
        self._plain = plain

    async def start_tls(self, *args: Any, **options: Any) -> httpcore.AsyncNetworkStream:
        try:
            return await self._plain.start_tls(*args, **options)
        except asyncio.CancelledError:
            await self.aclose()
            raise

    async def read(self, *args: Any, **options: Any) -> bytes:
        return await self._plain.read(*args, **options)

    async def write(self, *args: Any, **options: Any) -> None:
        await self._plain.write(*args, **options)

    async def aclose(self) -> None:
        await self._plain.aclose()

    def get_extra_info(self, info: str) -> Any:
        return self._plain.get_extra_info(info)


@cache
def _trust(http2: bool) -> ssl.SSLContext:
    """The system's authorities. Each protocol has its own, as a pool sets its protocol on the context."""
    return ssl.create_default_context()
