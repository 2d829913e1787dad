"""Converts a model server's response into the response that the caller asked for."""

from collections.abc import Callable

import msgspec

from fnplane_invocation.frontends.llm import errors, stream_parsers
from fnplane_invocation.frontends.llm.errors import LlmError
from fnplane_invocation.frontends.llm.prompts import SESSION_HEADER, OpenAiEndpoint, Prompt, encode
from fnplane_invocation.frontends.llm.sse import SseDecoder
from fnplane_invocation.frontends.llm.stream_parsers import StreamParser, TokenUsage
from fnplane_invocation.pipeline.context import RequestContext
from fnplane_relay.protocol.frames import Chunk, Headers, ResponseStart
from fnplane_relay.protocol.link import CallAborted

RETRYABLE_HEADER = b"x-stargate-upstream-retryable"
_MAX_CHAT_EVENT_BYTES = 4 * 1024 * 1024
_RATE_LIMIT_HEADERS = (b"x-ratelimit-%b-tokens" % what for what in (b"limit", b"remaining", b"reset"))
_PLATFORM_HEADERS = frozenset({b"date", b"x-request-id", SESSION_HEADER, RETRYABLE_HEADER, *_RATE_LIMIT_HEADERS})
_BODY_HEADERS = frozenset({b"content-length", b"content-type", b"content-encoding", b"etag"})
_REWRITTEN_HEADERS = _PLATFORM_HEADERS | _BODY_HEADERS
_PARSE_ERRORS = (msgspec.DecodeError, ValueError, RecursionError, TypeError, AttributeError)
_EVENT_STREAM = (b"content-type", b"text/event-stream")


async def send_json(context: RequestContext, status: int, headers: Headers, body: bytes) -> None:
    await context.start_response(
        status, [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body)), *headers]
    )
    await context.write(body, end=True)


def _upstream_headers(response: ResponseStart, excluded: frozenset[bytes]) -> Headers:
    return [header for header in response.headers if header[0] not in excluded]


class ResponseWriter:
    """Sends one model server response to the caller: as a stream, as one JSON document, or unchanged.

    `on_first_token` runs when the model starts producing output. `on_complete` gets the token usage, or None if the
    server reported none. It runs before the caller can see that the response is complete, and may run more than once.
    """

    def __init__(
        self,
        context: RequestContext,
        prompt: Prompt,
        model: str,
        headers: Headers,
        max_bytes: int,
        on_first_token: Callable[[], None],
        on_complete: Callable[[TokenUsage | None], None],
    ) -> None:
        self._context = context
        self._prompt = prompt
        self._headers = headers
        self._model = model
        self._max_bytes = max_bytes
        self._on_first_token = on_first_token
        self._on_complete = on_complete
        self._is_completion = prompt.endpoint in (OpenAiEndpoint.CHAT, OpenAiEndpoint.COMPLETIONS)
        self.parser: StreamParser = (
            stream_parsers.CompletionStreamParser(prompt, model)
            if self._is_completion
            else stream_parsers.ResponsesStreamParser(prompt)
        )

    async def send(self, response: ResponseStart) -> None:
        """Read the model server's response, and send it to the caller.

        On the chat and completions endpoints, an error response is raised as an `LlmError` instead of being sent. On
        the other endpoints, an error response is sent unchanged. A malformed or truncated event stream also raises
        `LlmError`.
        """
        succeeded = 200 <= response.status < 300
        content_type = next((value for name, value in response.headers if name == b"content-type"), b"").lower()
        has_events = b"event-stream" in content_type or (
            b"json" not in content_type and not response.body.startswith(b"{")
        )
        if self._prompt.endpoint is OpenAiEndpoint.EMBEDDINGS or not (succeeded or self._is_completion):
            await self._send_unchanged(response)
        elif not succeeded:
            body = await self._read_body(response, 2 * errors.MAX_QUOTED_BYTES)
            raise errors.from_model_server(
                response.status if response.status >= 400 else 502,
                body,
                _upstream_headers(response, _REWRITTEN_HEADERS),
            )
        elif has_events:
            await self._send_from_events(response)
        elif self._prompt.streams:
            raise LlmError(502, "The function was asked for a stream, but responded with a single JSON document.")
        else:
            await (self._send_with_client_model(response) if self._is_completion else self._send_unchanged(response))

    async def _send_from_events(self, response: ResponseStart) -> None:
        parser, events, streams = self.parser, SseDecoder(), self._prompt.streams
        event_limit = _MAX_CHAT_EVENT_BYTES if self._is_completion else self._max_bytes
        chunk: Chunk = response
        output: list[bytes] = []
        size, started = 0, False
        try:
            while True:
                size += len(chunk.body)
                output.extend(map(parser.read, events.feed(chunk.body, chunk.end)))
                if len(events.unfinished) > event_limit:
                    raise LlmError(502, f"The function sent an event of more than {event_limit} bytes.")
                if self._is_completion and not streams and size > self._max_bytes:
                    raise self._too_large()
                if parser.events and not started:
                    started = True
                    self._on_first_token()
                if chunk.end:
                    break
                if parser.finished:
                    self._on_complete(parser.usage)
                await self._flush(response, output)
                chunk = await self._next_chunk()
            last = parser.close()
        except (LlmError, *_PARSE_ERRORS) as error:
            await self._flush(response, output)
            if isinstance(error, LlmError):
                raise
            raise LlmError(502, f"The function sent an event that cannot be read: {error}.") from error
        self._on_complete(parser.usage)
        if streams:
            await self._flush(response, [*output, last], end=True)
        else:
            await send_json(self._context, 200, _upstream_headers(response, _REWRITTEN_HEADERS) + self._headers, last)

    async def _next_chunk(self) -> Chunk:
        try:
            return await self._context.read_chunk()
        except CallAborted:
            if not self.parser.finished:
                raise
        return Chunk("", 0, b"", True)  # All events arrived, and only the end of the HTTP body is missing.

    async def _flush(self, response: ResponseStart, output: list[bytes], *, end: bool = False) -> None:
        """Send the buffered `output` to the caller if the caller is streaming, and clear the buffer.

        Nothing is sent, not even the response headers, until the model server has produced an event. If its stream ends
        with no event, the caller can therefore still get an HTTP error status.
        """
        if self._prompt.streams and self.parser.events and (any(output) or end):
            if not self._context.status:
                await self._context.start_response(
                    200, [_EVENT_STREAM, *_upstream_headers(response, _REWRITTEN_HEADERS), *self._headers]
                )
            await self._context.write(b"".join(output), end=end)
        output.clear()

    async def _send_with_client_model(self, response: ResponseStart) -> None:
        """Send a non-streamed completion, with `model` set to the name that the client used."""
        body = await self._read_body(response, self._max_bytes)
        if len(body) > self._max_bytes:
            raise self._too_large()
        try:
            completion = stream_parsers.decode_object(body) | {"model": self._model}
        except _PARSE_ERRORS as error:
            raise LlmError(502, f"The function's response cannot be read: {error}.") from error
        self._on_complete(stream_parsers.parse_usage(completion.get("usage")))
        await send_json(
            self._context, 200, _upstream_headers(response, _REWRITTEN_HEADERS) + self._headers, encode(completion)
        )

    async def _send_unchanged(self, response: ResponseStart) -> None:
        if response.status == 200:
            self._on_first_token()
        await self._context.start_response(
            response.status, _upstream_headers(response, _PLATFORM_HEADERS) + self._headers
        )
        chunk: Chunk = response
        buffered = bytearray()
        while not chunk.end:
            if len(buffered) <= self._max_bytes:
                buffered += chunk.body
            await self._context.write(chunk.body)
            chunk = await self._context.read_chunk()
        self._on_complete(stream_parsers.document_usage(bytes(buffered) + chunk.body))
        await self._context.write(chunk.body, end=True)

    async def _read_body(self, response: ResponseStart, stop_after_bytes: int) -> bytes:
        """Read the response body until it ends or exceeds `stop_after_bytes`."""
        chunk: Chunk = response
        body = bytearray(response.body)
        while not chunk.end and len(body) <= stop_after_bytes:
            chunk = await self._context.read_chunk()
            body += chunk.body
        return bytes(body)

    def _too_large(self) -> LlmError:
        return LlmError(
            502, f"The response is larger than {self._max_bytes} bytes (FNPLANE_MAX_BUFFERED_BYTES). Stream it."
        )


async def send_error(context: RequestContext, error_response: LlmError, headers: Headers, *, streams: bool) -> None:
    """Send an error to the caller as a JSON response, or as a server-sent event if a stream has already started.

    OpenAI's SDKs raise an exception when they see such an event, but other clients may ignore it. After the event, the
    HTTP body is therefore deliberately left unfinished, so that those clients see a broken connection.
    """
    context.failed = bool(context.status)
    if not context.status:
        await send_json(context, error_response.status, error_response.headers + headers, error_response.body)
    elif streams and context.status == 200:
        await context.write(b"data: %b\n\n" % error_response.body)
