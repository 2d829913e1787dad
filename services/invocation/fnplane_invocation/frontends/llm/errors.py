"""The error responses of the OpenAI-compatible API.

Each body has both an `error` object, which OpenAI's SDKs read, and a top-level `message`, which NVCF's clients read.
"""

from contextlib import suppress
from typing import Any

import msgspec

from fnplane_contracts import errors
from fnplane_relay.protocol.frames import Headers

MAX_QUOTED_BYTES = 32 * 1024
_MAX_DECODED_BYTES = 128 * 1024
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


class LlmError(errors.DomainError):
    """An error with an HTTP status, response headers and a body in OpenAI's format."""

    def __init__(self, status: int, message: str, headers: Headers | None = None, **details: Any) -> None:
        """Create the error. `details` become fields of the `error` object in the response body."""
        super().__init__(message)
        self.status = status
        self.headers = headers or []
        self.details = details

    def __reduce__(self) -> tuple[Any, ...]:
        return LlmError, (self.status, str(self)), vars(self)

    @property
    def body(self) -> bytes:
        error_type = _ERROR_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        error = {"message": str(self), "type": error_type, "param": None, "code": None} | self.details
        return msgspec.json.encode({"error": error, "message": str(self)})


def from_model_server(status: int, body: bytes, headers: Headers | None = None) -> LlmError:
    """Convert a model server's error response, preserving its OpenAI `error` object if it has one."""
    llm_error = LlmError(status, body[:MAX_QUOTED_BYTES].decode(errors="replace") or f"The function answered {status}.")
    with suppress(msgspec.DecodeError, ValueError, RecursionError, LookupError, TypeError):
        error = msgspec.json.decode(body[:_MAX_DECODED_BYTES])["error"]
        if isinstance(error["message"], str):
            llm_error = LlmError(status, error["message"])
            llm_error.details = error
    llm_error.headers = headers or []
    return llm_error
