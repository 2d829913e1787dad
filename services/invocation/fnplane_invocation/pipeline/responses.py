"""Builds the response headers and the error responses that a caller receives for a call."""

from starlette.responses import Response

from fnplane_core.server.problem_details import problem_response
from fnplane_core.service.problems import as_problem
from fnplane_relay.protocol.frames import Headers
from fnplane_relay.protocol.link import CallAborted

_DROPPED_HEADERS = frozenset({b"date", b"nvcf-reqid", b"nvcf-status", b"nvcf-invocation-region"})
_BODYLESS_STATUSES = (204, 304)
_EXPOSE_REQUEST_ID = (b"access-control-expose-headers", b"nvcf-reqid")


def call_headers(status: int, request_id: bytes) -> Headers:
    """Return the headers that give the caller a call's request id and NVCF status."""
    outcome = b"in-progress" if status == 202 else b"fulfilled" if status < 400 else b"errored"
    return [(b"nvcf-reqid", request_id), (b"nvcf-status", outcome), _EXPOSE_REQUEST_ID]


def response_headers(status: int, headers: Headers, request_id: bytes) -> Headers:
    """Return the response headers to send to the caller, given those that the function sent.

    The function may not set the headers that fnplane reserves, such as `nvcf-reqid` and `Date`. Those are removed, or
    are set to fnplane's own values. A 204 or 304 response also loses `Content-Length`. All others are passed on.
    """
    dropped = _DROPPED_HEADERS | {b"content-length"} if status in _BODYLESS_STATUSES else _DROPPED_HEADERS
    return [header for header in headers if header[0] not in dropped] + call_headers(status, request_id)


def error_response(error: Exception, path: str) -> Response:
    if isinstance(error, CallAborted):
        return problem_response(error.abort.status, error.abort.detail, path, source=error.abort.source)
    return as_problem(error, path)
