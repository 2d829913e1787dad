"""Sends JSON bodies and errors to the caller of an OpenAI route."""

from fnplane_contracts.errors import DomainError, Retryable, Unauthenticated
from fnplane_core.pacing import paced
from fnplane_core.service.problems import status_of
from fnplane_invocation.frontends.llm.errors import LlmError
from fnplane_invocation.pipeline.context import RequestContext
from fnplane_relay.protocol.frames import CHUNK_BYTES, Headers
from fnplane_relay.protocol.link import CallAborted


async def send_json(context: RequestContext, status: int, headers: Headers, body: bytes) -> None:
    await context.start_response(
        status, [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body)), *headers]
    )
    await (context.write(body, end=True) if len(body) <= CHUNK_BYTES else write_large(context, body, end=True))


async def write_large(context: RequestContext, body: bytes, *, end: bool) -> None:
    """Write a body in parts, as the server would otherwise copy or encrypt all of it at once."""
    async for start in paced(range(0, len(body), CHUNK_BYTES)):
        await context.write(body[start : start + CHUNK_BYTES], end=end and start + CHUNK_BYTES >= len(body))


def _as_llm_error(error: CallAborted | DomainError) -> LlmError:
    """Convert any error of a call to an `LlmError`.

    A `DomainError` keeps its usual HTTP status and headers. A `CallAborted` always becomes a 502.
    """
    if isinstance(error, LlmError):
        return error
    if isinstance(error, CallAborted):
        return LlmError(502, str(error))
    llm_error = LlmError(status_of(error), str(error))
    if isinstance(error, Retryable):
        llm_error.headers.append((b"retry-after", b"%d" % error.retry_after))
    if isinstance(error, Unauthenticated):
        llm_error.headers.append((b"www-authenticate", b"Bearer"))
    return llm_error


async def send_error(
    context: RequestContext, error: CallAborted | DomainError, headers: Headers, *, streams: bool
) -> None:
    """Send an error to the caller as a JSON response, or as a server-sent event if a stream has already started.

    OpenAI's SDKs raise an exception when they see such an event, but other clients may ignore it. After the event, the
    HTTP body is therefore deliberately left unfinished, so that those clients see a broken connection.
    """
    error_response, context.failed = _as_llm_error(error), bool(context.status)
    if not context.status:
        await send_json(context, error_response.status, error_response.headers + headers, error_response.body)
    elif streams and context.status == 200:
        await context.write(b"data: %b\n\n" % error_response.body)
