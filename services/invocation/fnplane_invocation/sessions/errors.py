"""Error responses on the gRPC port: a gRPC status for a gRPC call, and plain text for any other request."""

from urllib.parse import quote

from starlette.responses import PlainTextResponse, Response

from fnplane_core.errors import DomainError, NotFound
from fnplane_core.service.problems import as_problem
from fnplane_relay.frames import Headers
from fnplane_relay.link import Broken

COOKIE = "nvcf-request-id"

_INTERNAL, _UNAVAILABLE = 13, 14
_CODES = {400: 3, 401: 16, 403: 7, 404: 5, 429: 8, 431: 8, 503: _UNAVAILABLE, 504: 4}
SERVER_FAULTS = frozenset((b"grpc-status", b"%d" % code) for code in (2, 4, 8, 12, _INTERNAL, _UNAVAILABLE, 15))
"""The `grpc-status` trailers that correspond to HTTP 429 or 5xx. They count as failed calls."""
_PRINTABLE = "".join(map(chr, range(0x20, 0x7F))).replace("%", "")


class Stale(NotFound):
    """Raised when the sticky session that `nvcf-reqid` names does not exist."""

    def __init__(self) -> None:
        super().__init__("Session not found or expired. Reconnect without nvcf-reqid.")


class Foreign(DomainError):
    """Raised when the sticky session that `nvcf-reqid` names does not match the request's target or account."""

    def __init__(self) -> None:
        super().__init__("The session in nvcf-reqid belongs to another function, version or account.")


def status_of(error: Broken | DomainError) -> int:
    return 500 if isinstance(error, Broken | Foreign) else as_problem(error, "").status_code


def grpc_status(error: Broken | DomainError) -> Headers:
    code = _UNAVAILABLE if isinstance(error, Broken) else _CODES.get(status_of(error), _INTERNAL)
    return [(b"grpc-status", b"%d" % code), (b"grpc-message", quote(str(error), safe=_PRINTABLE).encode())]


def refusal(error: Broken | DomainError, *, grpc: bool) -> Response:
    if grpc:
        response = Response(media_type="application/grpc")
        response.raw_headers += grpc_status(error)
    else:
        response = PlainTextResponse(f"{error}\n", status_of(error))
    if retry_after := getattr(error, "retry_after", None):
        response.headers["retry-after"] = str(retry_after)
    if isinstance(error, Stale):
        response.delete_cookie(COOKIE)
    return response
