"""Finds a request's true client behind a trusted proxy, and describes that client to the next server.

Only this module reads `X-Forwarded-*` headers. All other code uses the ASGI scope, which `behind_proxies` corrects.
"""

import re
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

from starlette.types import ASGIApp, Receive, Scope, Send

Headers = list[tuple[bytes, bytes]]

FORWARDED_PREFIX = b"x-forwarded-"
ADDRESS_HEADERS = frozenset(
    b"""
    forwarded x-real-ip x-client-ip x-script-name script-name path-info x-forwarded-for x-forwarded-proto
    x-forwarded-protocol x-forwarded-scheme x-forwarded-ssl x-forwarded-host x-forwarded-server x-forwarded-port
    x-forwarded-prefix x-gradio-server
    """.split()
)
"""The headers from which servers take a client's address, or the URL that it used. None is ever passed on."""

FORWARDED_HOST, _OTHER_HEADERS = "forwarded_host", "forwarded_headers"  # Keys in the ASGI scope.
_AUTHORITY = re.compile(rb"(?:[\w.-]{1,253}|\[[0-9A-Fa-f:.]{2,45}\])(?::\d{1,5})?")
_WITH_PORT = re.compile(r"\[(.*)\](?::\d+)?|([\d.]+):\d+")
_MAX_ADDRESS_BYTES = 64


def behind_proxies(app: ASGIApp, trusted: Sequence[IPv4Network | IPv6Network], hops: int) -> ASGIApp:
    """Wrap an app, so that a request from a `trusted` proxy has its caller's address, scheme and host in its scope.

    Each proxy appends its peer to `X-Forwarded-For`, after whatever that peer sent. So the caller is the entry that is
    `hops` from the end, and earlier entries may be forged.
    """

    @lru_cache(4096)
    def is_trusted(peer: str) -> bool:
        address = _parse_address(peer)
        return address is not None and any(address in network for network in trusted)

    def wrapped(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if (peer := scope.get("client")) and is_trusted(peer[0]):
            _apply_forwarded(scope, hops)
        return app(scope, receive, send)

    return wrapped if trusted else app


def public_host(scope: Scope, host: bytes | None) -> bytes:
    """Return the host and port that the caller used, given the `Host` header. A malformed one becomes `localhost`."""
    host = scope.get(FORWARDED_HOST, host)
    return _valid_host(host[:300]) if host else b"localhost"


def request_origin(scope: Scope) -> str:
    """Return the `scheme://host` that the caller used, for building links back to this server."""
    return f"{scope['scheme']}://{public_host(scope, dict(scope['headers']).get(b'host')).decode()}"


def caller_headers(scope: Scope) -> Headers:
    """Return the headers that give the next server the caller's address and scheme.

    They include what a trusted proxy said about anything else, such as `X-Forwarded-User`.
    """
    client = scope.get("client")
    headers = _caller_headers(client[0] if client else "", scope["scheme"])
    return headers + scope[_OTHER_HEADERS] if _OTHER_HEADERS in scope else headers


def is_proxy_header(name: bytes) -> bool:
    """Return whether only a proxy may set a header. Many servers treat an underscore in a name as a hyphen."""
    name = name.replace(b"_", b"-")
    return name in ADDRESS_HEADERS or name.startswith(FORWARDED_PREFIX)


def _apply_forwarded(scope: Scope, hops: int) -> None:
    addresses: list[bytes] = []
    for name, value in scope["headers"]:
        if not name.startswith(FORWARDED_PREFIX):
            continue
        if name == b"x-forwarded-for":
            addresses += value.rsplit(b",", hops)
        elif name == b"x-forwarded-proto":
            scope["scheme"] = "https" if _last(value).lower() in (b"https", b"wss") else "http"
        elif name == b"x-forwarded-host":
            scope[FORWARDED_HOST] = _last(value)
        elif name.replace(b"_", b"-") not in ADDRESS_HEADERS:
            scope.setdefault(_OTHER_HEADERS, []).append((name, value))
    if addresses and (address := _forwarded_address(addresses[-hops:][0].strip()[:_MAX_ADDRESS_BYTES])):
        scope["client"] = (address, 0)


def _last(values: bytes) -> bytes:
    return values.rpartition(b",")[2].strip()


@lru_cache(4096)
def _forwarded_address(entry: bytes) -> str | None:
    text = entry.decode("latin-1")
    with_port = _WITH_PORT.fullmatch(text)
    address = _parse_address((with_port[1] or with_port[2] or "") if with_port else text)
    return None if address is None else str(address)


def _parse_address(text: str) -> IPv4Address | IPv6Address | None:
    """Parse an IP address without its zone. A dual-stack socket's `::ffff:192.0.2.1` is returned as IPv4."""
    with suppress(ValueError):
        address = ip_address(text.partition("%")[0])
        return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
    return None


@lru_cache(4096)
def _valid_host(host: bytes) -> bytes:
    return host if _AUTHORITY.fullmatch(host) else b"localhost"


@lru_cache(4096)
def _caller_headers(client: str, scheme: str) -> Headers:
    proto, address = (b"x-forwarded-proto", scheme.encode()), _parse_address(client)
    return [proto] if address is None else [(b"x-forwarded-for", str(address).encode()), proto]
