"""Builds the response headers and the error responses that a caller receives for a call."""

from starlette.responses import Response

from fnplane_core.service.problems import as_problem, problem
from fnplane_relay.frames import Headers
from fnplane_relay.link import Broken

_WITHHELD = frozenset({b"date", b"nvcf-reqid", b"nvcf-status", b"nvcf-invocation-region"})
_NEVER_A_BODY = (204, 304)


def call_headers(status: int, request_id: bytes) -> Headers:
    """Return the headers that give the caller a call's request id and NVCF status."""
    outcome = b"in-progress" if status == 202 else b"fulfilled" if status < 400 else b"errored"
    return [(b"nvcf-reqid", request_id), (b"nvcf-status", outcome), (b"access-control-expose-headers", b"nvcf-reqid")]


def answer_headers(status: int, headers: Headers, request_id: bytes) -> Headers:
    """Return the function's response headers, with those that the platform owns removed or replaced."""
    withheld = _WITHHELD | {b"content-length"} if status in _NEVER_A_BODY else _WITHHELD
    return [header for header in headers if header[0] not in withheld] + call_headers(status, request_id)


def failure(error: Exception, path: str) -> Response:
    if isinstance(error, Broken):
        return problem(error.abort.status, error.abort.detail, path, source=error.abort.source)
    return as_problem(error, path)
