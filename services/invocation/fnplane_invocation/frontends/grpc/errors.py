"""Reports errors to clients of the gRPC port, in the form that each kind of client expects.

A gRPC call gets a gRPC status, an open WebSocket gets a close frame, and any other request gets plain text.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote

from starlette.responses import PlainTextResponse, Response

from fnplane_contracts.errors import DomainError, NotFound
from fnplane_core.server.connection_info import UPGRADE
from fnplane_core.server.websocket_frames import SERVICE_RESTART
from fnplane_core.service.problems import status_of
from fnplane_invocation.frontends.grpc.request import SESSION_COOKIE, is_grpc
from fnplane_invocation.pipeline.context import RequestContext
from fnplane_relay.protocol.frames import INSTANCE_STOPPED, Headers
from fnplane_relay.protocol.link import CallAborted

_INTERNAL, _UNAVAILABLE = 13, 14
_GRPC_CODE_BY_HTTP_STATUS = {400: 3, 401: 16, 403: 7, 404: 5, 409: 9, 429: 8, 431: 8, 503: _UNAVAILABLE, 504: 4}
SERVER_ERROR_TRAILERS = frozenset((b"grpc-status", b"%d" % code) for code in (2, 4, 8, 12, _INTERNAL, _UNAVAILABLE, 15))
"""The `grpc-status` trailers whose codes correspond to HTTP 429 or 5xx.

A call that ends with one of these trailers is counted as failed.
"""
_PRINTABLE = "".join(map(chr, range(0x20, 0x7F))).replace("%", "")
_WEBSOCKET_CLOSE_SECONDS = 5


class SessionExpired(NotFound):
    """Raised when a request's `nvcf-reqid` header names a sticky session that does not exist or has expired."""

    def __init__(self) -> None:
        super().__init__("Session not found or expired. Reconnect without nvcf-reqid.")


class SessionMismatch(DomainError):
    """Raised when the `nvcf-reqid` header names a sticky session of another function, version or account."""

    def __init__(self) -> None:
        super().__init__("The session in nvcf-reqid belongs to another function, version or account.")


async def send_error(context: RequestContext, error: CallAborted | DomainError) -> None:
    """Report an error. After the response's headers, a gRPC call gets it in the trailers, and any other is cut off."""
    if not context.status:
        await context.respond(_error_response(error, grpc=is_grpc(context)))
    elif is_grpc(context) and context.scope["http_version"] == "2":
        await context.send({"type": "http.response.body", "trailers": _grpc_status_headers(error)})
    context.status, context.failed = _http_status(error), False


def _http_status(error: CallAborted | DomainError) -> int:
    return 500 if isinstance(error, CallAborted | SessionMismatch) else status_of(error)


def _grpc_status_headers(error: CallAborted | DomainError) -> Headers:
    code = (
        _UNAVAILABLE
        if isinstance(error, CallAborted)
        else _GRPC_CODE_BY_HTTP_STATUS.get(_http_status(error), _INTERNAL)
    )
    return [(b"grpc-status", b"%d" % code), (b"grpc-message", quote(str(error), safe=_PRINTABLE).encode())]


def _error_response(error: CallAborted | DomainError, *, grpc: bool) -> Response:
    if grpc:
        response = Response(media_type="application/grpc")
        response.raw_headers += _grpc_status_headers(error)
    else:
        response = PlainTextResponse(f"{error}\n", _http_status(error))
    if retry_after := getattr(error, "retry_after", None):
        response.headers["retry-after"] = str(retry_after)
    if isinstance(error, SessionExpired):
        response.delete_cookie(SESSION_COOKIE)
    return response


@contextmanager
def close_websocket_on_stop(context: RequestContext) -> Iterator[None]:
    """Close the client's WebSocket cleanly if its function instance is stopped during the `with` block.

    The close code is 1012 (service restart), which tells the client to connect again.
    """
    try:
        yield
    except CallAborted as error:
        if context.status != 101 or error.abort.detail != INSTANCE_STOPPED:
            raise
        context.scope[UPGRADE].close(
            SERVICE_RESTART, "The instance was stopped. Connect again.", within=_WEBSOCKET_CLOSE_SECONDS
        )
