"""Tells a caller where a function's redirect leads, if it leads to another path of the same function.

The caller cannot work that out. An absolute `Location` may have the instance's address, which only the worker knows,
and a relative one is relative to a path that the caller of `pexec` never saw.
"""

from contextlib import suppress
from urllib.parse import urljoin, urlsplit

from fnplane_relay.protocol.frames import REDIRECT_PATH_HEADER, Headers, RequestStart

_DEFAULT_PORTS = {"http": 80, "https": 443}


def with_redirect_path(status: int, headers: Headers, request: RequestStart, host: str, port: int) -> Headers:
    """Return a response's headers, with `NVCF-REDIRECT-PATH` added if it redirects within the function.

    `host` and `port` are where the worker sent the request. The function's public host counts as its own too.
    """
    if not 300 <= status < 400 or not (location := dict(headers).get(b"location")):
        return headers
    with suppress(ValueError):  # The location is not a URL.
        url = urlsplit(
            urljoin(f"http://localhost:{port}{request.target.decode('latin-1')}", location.decode("latin-1"))
        )
        if url.scheme not in _DEFAULT_PORTS:
            return headers
        is_local = url.hostname in (host.lower(), "localhost", "127.0.0.1")
        is_public = request.host and url.netloc.lower() == request.host.decode().lower()
        if is_public or (is_local and (url.port or _DEFAULT_PORTS[url.scheme]) == port):
            path = (url.path or "/") + (url.query and f"?{url.query}")
            return [*headers, (REDIRECT_PATH_HEADER, path.encode("latin-1"))]
    return headers
