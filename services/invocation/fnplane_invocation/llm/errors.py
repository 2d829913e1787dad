"""Error responses that suit both kinds of client: OpenAI's SDKs read `error`, and NVCF's clients read `message`."""

from contextlib import suppress
from typing import Any

import msgspec

from fnplane_core import errors
from fnplane_core.service.problems import STATUS
from fnplane_relay.frames import Headers
from fnplane_relay.link import Broken

QUOTED_BYTES = 32 * 1024
_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


class Failure(errors.DomainError):
    """An error with an HTTP status, response headers and a body in OpenAI's format."""

    def __init__(self, status: int, message: str, headers: Headers | None = None, **details: Any) -> None:
        """Create the error. `details` become fields of the `error` object in the response body."""
        super().__init__(message)
        self.status = status
        self.headers = headers or []
        self.details = details

    @property
    def body(self) -> bytes:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        error = {"message": str(self), "type": kind, "param": None, "code": None} | self.details
        return msgspec.json.encode({"error": error, "message": str(self)})


def as_failure(error: Broken | errors.DomainError) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, Broken):
        return Failure(502, str(error))
    failure = Failure(next(STATUS[kind] for kind in type(error).__mro__ if kind in STATUS), str(error))
    if isinstance(error, errors.Retryable):
        failure.headers.append((b"retry-after", b"%d" % error.retry_after))
    if isinstance(error, errors.Unauthenticated):
        failure.headers.append((b"www-authenticate", b"Bearer"))
    return failure


def of_server(status: int, body: bytes, headers: Headers | None = None) -> Failure:
    """Convert a model server's error response, preserving its OpenAI `error` object if it has one."""
    failure = Failure(status, body[:QUOTED_BYTES].decode(errors="replace") or f"The function answered {status}.")
    with suppress(msgspec.DecodeError, ValueError, RecursionError, LookupError, TypeError):
        error = msgspec.json.decode(body)["error"]
        if isinstance(error["message"], str):
            failure = Failure(status, error["message"])
            failure.details = error
    failure.headers = headers or []
    return failure
