"""The CORS policy of all frontends: a page of any origin may make any call, and read every header of the response.

This does not let a page act as the browser's user. Calls are authenticated by the `Authorization` header, which a
browser never adds by itself, or by a sign-in cookie that only the function's own pages can use. Other cookies
may be sent only where NVCF's clients expect that: to the `pexec` and `exec` routes, and to the gRPC port. A function's
own CORS headers are replaced, as it never sees the preflight request.
"""

from starlette.responses import Response
from starlette.types import Message, Scope, Send

from fnplane_contracts.services import service_for_path
from fnplane_core.server.connection_info import CLIENT
from fnplane_invocation.pipeline.cookies import confine_cookies
from fnplane_invocation.pipeline.requests import direct_target
from fnplane_relay.protocol.frames import Headers

_MAX_AGE_SECONDS = 86400
_ALWAYS_EXPOSED = dict.fromkeys((b"nvcf-reqid", b"retry-after"), b"")


def is_preflight(scope: Scope, headers: dict[bytes, bytes]) -> bool:
    return scope["method"] == "OPTIONS" and b"access-control-request-method" in headers


def preflight_response(scope: Scope, headers: dict[bytes, bytes]) -> Response:
    """Return the response that allows the request which a browser asks about."""
    # A call with `function-id` may have any path. A browser that remembered the permission for another service's path
    # would also apply it to requests without that header, which go to that service.
    is_own_path = service_for_path(scope["path"]) in (None, "invocation")
    response = Response()
    response.raw_headers += [
        *_allow(scope, headers),
        (b"access-control-allow-methods", headers[b"access-control-request-method"]),
        (b"access-control-allow-headers", headers.get(b"access-control-request-headers", b"")),
        (b"access-control-max-age", b"%d" % (_MAX_AGE_SECONDS if is_own_path else 0)),
    ]
    return response


def allowing(scope: Scope, headers: dict[bytes, bytes], send: Send) -> Send:
    """Wrap an ASGI `send`, so that the page that made a request can read the response."""

    async def send_allowing(message: Message) -> None:
        if message["type"] == "http.response.start":
            kept = [header for header in message["headers"] if not header[0].startswith(b"access-control-")]
            if headers[b"origin"].partition(b"://")[2] != headers.get(b"host"):
                kept = isolated(kept)
            exposed = (b"access-control-expose-headers", b", ".join(_ALWAYS_EXPOSED | dict(kept)))
            message = {**message, "headers": [*kept, *_allow(scope, headers), exposed]}
        await send(message)

    return send_allowing


def isolated(headers: Headers) -> Headers:
    """Return a response's headers, changed so that the response cannot affect the origin that it comes from.

    A page chooses the function that answers, and the origin may be the console's. A browser would otherwise cache the
    answer as one of the console's scripts, show it as a page there, or let it replace the console's cookies.
    """
    kept = [header for header in confine_cookies(headers, b"") if header[0] != b"clear-site-data"]
    return [*kept, (b"cache-control", b"no-store"), (b"content-security-policy", b"sandbox allow-scripts allow-forms")]


def _allow(scope: Scope, headers: dict[bytes, bytes]) -> Headers:
    if CLIENT not in scope and (service_for_path(scope["path"]) != "invocation" or direct_target(headers)):
        return [(b"access-control-allow-origin", b"*")]
    return [
        (b"access-control-allow-origin", headers[b"origin"]),
        (b"access-control-allow-credentials", b"true"),
        (b"vary", b"Origin"),
    ]
