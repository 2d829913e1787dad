"""Helpers for proxying HTTP: filtering hop-by-hop headers, and recovering the original request target."""

from collections.abc import Iterable

from starlette.types import Scope

from fnplane_relay.protocol.frames import Headers

HOP_BY_HOP = frozenset(
    {
        b"connection",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
    }
)


def end_to_end_headers(headers: Iterable[tuple[bytes, bytes]], dropped: frozenset[bytes]) -> Headers:
    """Return the headers that a proxy should forward, keeping their order and any duplicates.

    The headers named in `dropped` are removed. So are those that the `Connection` header lists, except
    `Content-Length`. Header names must be in lower case. `dropped` must include all the standard hop-by-hop headers,
    which are in `HOP_BY_HOP`.
    """
    forwarded, connection_options = [], []
    for header in headers:
        name = header[0]
        if name not in dropped:
            forwarded.append(header)
        elif name == b"connection" and header[1] != b"keep-alive":
            connection_options.append(header[1])
    return without_connection_options(forwarded, b",".join(connection_options)) if connection_options else forwarded


def without_connection_options(headers: Headers, connection: bytes) -> Headers:
    """Return the headers without those that `connection`, the value of a `Connection` header, lists."""
    # Without Content-Length, the body would be parsed as the next message.
    listed = set(connection.lower().replace(b",", b" ").split()) - {b"content-length"}
    return [header for header in headers if header[0] not in listed]


def request_target(scope: Scope) -> bytes:
    """Return a request's path and query exactly as they were sent. ASGI's `path` is already percent-decoded."""
    path: bytes = scope["raw_path"]
    query: bytes = scope["query_string"]
    return path + b"?" + query if query else path
