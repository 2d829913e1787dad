"""An HTTP client for the URLs that tenants supply. It connects only to public or explicitly allowed hosts."""

import ssl
from contextlib import suppress
from functools import cache
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import httpcore2 as httpcore
import httpx2 as httpx

from fnplane_core.net.egress import EgressGuard
from fnplane_core.net.uvloop_resets import report_early_resets


def guarded_client(guard: EgressGuard, *, http2: bool = False) -> httpx.AsyncClient:
    """Return an httpx client that connects only to the hosts that `guard` allows.

    The client raises `EgressDenied` for any other host. The check runs when a connection is opened, so it also covers
    any redirects that are followed. The client keeps no cookies. It uses no proxy, because a proxy would resolve host
    names itself and so bypass the check.
    """
    report_early_resets()
    no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
    return httpx.AsyncClient(transport=_GuardedTransport(guard, http2=http2), cookies=no_cookies, trust_env=False)


class _GuardedTransport(httpx.AsyncHTTPTransport):
    def __init__(self, guard: EgressGuard, *, http2: bool) -> None:
        # Skip the base constructor. It only creates the pool, and offers no way to set the pool's network backend.
        self._pool = httpcore.AsyncConnectionPool(
            _ssl_context(http2),
            http1=not http2,
            http2=http2,
            keepalive_expiry=4,
            network_backend=_GuardedBackend(guard),
        )


class _GuardedBackend(httpcore.AsyncNetworkBackend):
    def __init__(self, guard: EgressGuard) -> None:
        self._guard = guard

    async def connect_tcp(self, host: str, port: int, *args: Any, **options: Any) -> httpcore.AsyncNetworkStream:
        """Resolve a host name, check that its IP addresses are allowed, and connect to one of them.

        The name is not resolved a second time, which prevents DNS rebinding. TLS still verifies the certificate against
        the host name.
        """
        try:
            *others, last = await self._guard.resolve(host, port)
        except OSError as error:
            raise httpcore.ConnectError(f"{host} cannot be resolved") from error
        network = httpcore.AnyIOBackend()
        for address in others:
            with suppress(httpcore.ConnectError, httpcore.ConnectTimeout):
                return await network.connect_tcp(address, port, *args, **options)
        return await network.connect_tcp(last, port, *args, **options)


@cache
def _ssl_context(http2: bool) -> ssl.SSLContext:
    """Return a cached TLS context that trusts the system's certificate authorities.

    The `http2` argument serves only as the cache key. HTTP/1.1 and HTTP/2 need separate contexts, because a connection
    pool sets its ALPN protocols on the context that it is given.
    """
    return ssl.create_default_context()
