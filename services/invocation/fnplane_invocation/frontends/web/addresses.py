"""Tells a function the address at which its caller reaches it, so that the links that it builds lead back.

Most servers build links from the `Host` header and their own paths, and cannot learn a prefix from a request. So
whichever way a call is addressed, `Host` names the function's own host, `<function id>.<function domain>`, on which
those paths are right. Only a server that knows its prefix gets the host of a call by name, which needs no wildcard DNS.
The `X-Forwarded-*` headers describe the address that the caller used.
"""

from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote

from fnplane_contracts.hosts import host_name, is_loopback
from fnplane_contracts.routing import Route
from fnplane_contracts.services import NAMED_CALL_PREFIX
from fnplane_relay.protocol.frames import REDIRECT_PATH_HEADER, Headers

_PLATFORM_PATHS = (NAMED_CALL_PREFIX.encode(), b"/v2/nvcf/")


class PublicAddress(NamedTuple):
    """Where a caller reaches a function."""

    origin: bytes
    """The scheme, host and port that the caller used."""
    prefix: bytes
    """`/f/NAME` if the caller's path starts with that, and otherwise empty."""
    own_origin: bytes
    """The origin on which every path is the function's. It is empty if no DNS name is known to lead there."""
    host: bytes
    """The `Host` header for the function."""
    headers: Headers
    """The other headers that describe the address to the function."""


def function_host(function: str, host: str, domain: str | None) -> str | None:
    """Return a function's own host and port, for a caller that reaches fnplane at `host`.

    Without a configured `domain`, only two kinds of host are sure to have subdomains that lead to fnplane.
    """
    name = host_name(host)
    port = host.rpartition("]")[2].partition(":")[2]
    if not domain:
        domain = "invocation.localhost" if is_loopback(name) else name if name.startswith("invocation.") else None
    return domain and f"{function}.{domain.lower()}{':' if port else ''}{port}"


@lru_cache(4096)
def public_address(
    scheme: str,
    host: bytes,
    is_own_host: bool,
    function: str,
    domain: str | None,
    name: str | None,
    knows_prefix: bool,
    may_be_gradio: bool,
) -> PublicAddress:
    """Return the address of the function with the id `function`, for a call to `host` and any `/f/NAME` path."""
    own_host = host if is_own_host else (function_host(function, host.decode(), domain) or "").encode()
    origin = b"%b://%b" % (scheme.encode(), host)
    own_origin = own_host and b"%b://%b" % (scheme.encode(), own_host)
    prefix = f"{NAMED_CALL_PREFIX}{quote(name, safe='@')}".encode() if name else b""
    # Gradio reads no prefix header, and it ignores its own header if it gets X-Forwarded-Host.
    headers = [] if prefix and may_be_gradio else [(b"x-forwarded-host", host)]
    if prefix:
        headers += [(b"x-forwarded-prefix", prefix), (b"x-gradio-server", origin + prefix)]
    return PublicAddress(origin, prefix, own_origin, host if knows_prefix else own_host or host, headers)


def is_gradio_path(path: bytes) -> bool:
    """Return whether a path is one of those at which Gradio's API builds links."""
    return path.endswith(b"/config") or b"/gradio_api/" in path


def split_own_prefix(path: bytes, route: Route) -> tuple[str | None, bytes]:
    """Split the function's name off a path on its own host, if the path starts with `/f/NAME/`.

    A server that knows its prefix combines that with the `Host` header, which gives such a link.
    """
    for name in (route.name, f"{route.name}@{route.account}") if route.name else ():
        if path.startswith(prefix := f"{NAMED_CALL_PREFIX}{name}/".encode()):
            return name, path[len(prefix) - 1 :]
    return None, path


def with_public_location(headers: Headers, address: PublicAddress) -> Headers:
    """Return a response's headers, with a `Location` within the function moved to the address that the caller used.

    Clients drop `Authorization` when a redirect changes the host, even to the function's own.
    """
    fields, prefix = dict(headers), address.prefix
    location = fields.get(b"location", b"")
    if location.startswith(tuple(address.origin + path for path in _PLATFORM_PATHS)):
        return headers
    # The worker gives a redirect's path. Other responses, such as 201, have a location too.
    sent_origin = b"%b//%b" % (address.origin.partition(b"//")[0], address.host)
    origin = sent_origin if location.startswith(sent_origin) else address.origin
    path = fields.get(REDIRECT_PATH_HEADER) or location.removeprefix(origin).partition(b"#")[0]
    if not path.startswith(b"/") or (location.startswith(b"//") and REDIRECT_PATH_HEADER not in fields):
        return headers
    is_absolute = location.startswith(b"//") or b":" in location.partition(b"/")[0]
    if not prefix and (not is_absolute or location.startswith(address.origin + b"/")):
        return headers
    if not (path.partition(b"?")[0] + b"/").startswith(prefix + b"/"):  # A server may have added the prefix itself.
        path = prefix + path
    _, hash_sign, fragment = location.partition(b"#")
    looks_like_host = path.startswith((b"//", b"/\\"))
    location = (address.origin if looks_like_host else b"") + path + hash_sign + fragment
    return [(name, location if name == b"location" else value) for name, value in headers]
