"""Converts a model server's response into the response that the caller asked for."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from typing import TypeVar

from fnplane_contracts.errors import DomainError, Overloaded, TooLarge
from fnplane_core import offload
from fnplane_core.pacing import take_turn
from fnplane_core.service.budget import Parts
from fnplane_invocation.frontends.llm import errors, stream_parsers
from fnplane_invocation.frontends.llm.errors import LlmError
from fnplane_invocation.frontends.llm.prompts import SESSION_HEADER, OpenAiEndpoint, Prompt
from fnplane_invocation.frontends.llm.sending import send_json, write_large
from fnplane_invocation.frontends.llm.sse import SseDecoder
from fnplane_invocation.frontends.llm.stream_parsers import StreamParser, TokenUsage
from fnplane_invocation.pipeline import parsing
from fnplane_invocation.pipeline.context import RequestContext
from fnplane_invocation.pipeline.parsing import SMALL_BYTES
from fnplane_relay.protocol.frames import CHUNK_BYTES, Chunk, Headers, ResponseStart
from fnplane_relay.protocol.link import CallAborted

T = TypeVar("T")

RETRYABLE_HEADER = b"x-stargate-upstream-retryable"
_MAX_CHAT_EVENT_BYTES = 4 * 1024 * 1024
_RATE_LIMIT_HEADERS = (b"x-ratelimit-%b-tokens" % what for what in (b"limit", b"remaining", b"reset"))
_PLATFORM_HEADERS = frozenset({b"date", b"x-request-id", SESSION_HEADER, RETRYABLE_HEADER, *_RATE_LIMIT_HEADERS})
_BODY_HEADERS = frozenset({b"content-length", b"content-type", b"content-encoding", b"etag"})
_REWRITTEN_HEADERS = _PLATFORM_HEADERS | _BODY_HEADERS
_MAX_MERGED_ON_LOOP_BYTES = 512 * 1024
_CHUNK_COST_BYTES = 256
_EVENT_STREAM = (b"content-type", b"text/event-stream")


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
        self._reserved = 0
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
        last = await self._read_events(response)
        self._on_complete(self.parser.usage)
        if self._prompt.streams:
            await self._flush(response, last, end=True)
        else:
            await send_json(self._context, 200, _upstream_headers(response, _REWRITTEN_HEADERS) + self._headers, last)

    async def _read_events(self, response: ResponseStart) -> bytes:
        """Parse the server's events, forward them if the caller is streaming, and return what remains to be sent."""
        decoder, merges = SseDecoder(), self._is_completion and not self._prompt.streams
        event_limit = _MAX_CHAT_EVENT_BYTES if self._is_completion else self._max_bytes
        chunk: Chunk = response
        size = offset = since_turn = 0
        started = False
        while True:
            # A chunk may hold a hundred thousand events, so it is parsed in pieces.
            piece = chunk.body[offset : offset + SMALL_BYTES]
            if merges and size + len(piece) > min(_MAX_MERGED_ON_LOOP_BYTES, self._max_bytes):
                if not started:
                    self._on_first_token()
                return await self._merge_rest(Chunk("", 0, chunk.body[offset:], chunk.end), decoder, size)
            offset, size = offset + len(piece), size + len(piece)
            end = chunk.end and offset == len(chunk.body)
            text = decoder.take(piece, end)
            if size > SMALL_BYTES:
                self._reserve(size if merges else len(text) + len(decoder.unfinished))
            if len(text) <= SMALL_BYTES:
                _, output, error = stream_parsers.read_events(text, self.parser, end)
            else:
                self.parser, output, error = await self._parse(stream_parsers.read_events, text, self.parser, end)
            if len(decoder.unfinished) > event_limit:
                error = error or _event_too_large(event_limit)
            if error:
                await self._flush(response, output)
                raise error
            if self.parser.events and not started:
                started = True
                self._on_first_token()
            if end:
                return output
            if self.parser.finished:
                self._on_complete(self.parser.usage)
            await self._flush(response, output)
            if (since_turn := since_turn + len(piece) + _CHUNK_COST_BYTES) >= SMALL_BYTES:
                since_turn = 0
                await take_turn()
            if offset == len(chunk.body):
                chunk, offset = await self._next_chunk(), 0

    async def _merge_rest(self, chunk: Chunk, decoder: SseDecoder, size: int) -> bytes:
        """Collect the rest of a long stream, from `chunk` on, and return the single response that it amounts to.

        Merging as the events arrive would build too many objects in this process. `size` bytes have been read so far.
        """
        parser, parts, abort = self.parser, Parts(), None
        parsed_events, line_bytes = parser.events, len(decoder.unfinished)
        while True:
            parts.append(chunk.body)
            parser.events += chunk.body.count(b"data:")  # The caller is charged for them if it disconnects.
            line_bytes = 0 if b"\n" in chunk.body or b"\r" in chunk.body else line_bytes + len(chunk.body)
            if line_bytes > _MAX_CHAT_EVENT_BYTES:
                raise _event_too_large(_MAX_CHAT_EVENT_BYTES)
            if size + parts.size > self._max_bytes:
                raise self._too_large()
            self._reserve(size + parts.size)
            if chunk.end:
                break
            try:
                chunk = await self._context.read_chunk()
            except CallAborted as error:
                abort = error
                break
        unfinished = copy(parser)
        unfinished.events = parsed_events
        merged = await self._parse(stream_parsers.merge_rest, await parts.join(), unfinished, decoder, apart=True)
        parser.usage, parser.events = merged.usage, merged.events
        if abort and not merged.finished:
            raise abort
        if isinstance(merged.response, LlmError):
            raise merged.response
        return merged.response

    async def _parse(
        self, parser: Callable[..., T], body: bytes | bytearray, *arguments: object, apart: bool = False
    ) -> T:
        """Parse part of the response. Set `apart` to use another process, however small `body` is."""
        try:
            return await (offload.run if apart else parsing.parse)(parser, body, *arguments)
        except TooLarge as error:
            raise LlmError(502, f"The function's response cannot be read. {error}") from error

    def _reserve(self, size: int) -> None:
        """Count the response against the caller's share of memory, now that `size` bytes of it are buffered."""
        if size > self._reserved:
            self._context.reserve(size - self._reserved)
            self._reserved = size

    async def _next_chunk(self) -> Chunk:
        try:
            return await self._context.read_chunk()
        except CallAborted:
            if not self.parser.finished:
                raise
        return Chunk("", 0, b"", True)  # All events arrived, and only the end of the HTTP body is missing.

    async def _flush(self, response: ResponseStart, output: bytes, *, end: bool = False) -> None:
        """Send `output` to the caller if the caller is streaming.

        Nothing is sent, not even the response headers, until the model server has produced an event. If its stream ends
        with no event, the caller can therefore still get an HTTP error status.
        """
        if self._prompt.streams and self.parser.events and (output or end):
            if not self._context.status:
                await self._context.start_response(
                    200, [_EVENT_STREAM, *_upstream_headers(response, _REWRITTEN_HEADERS), *self._headers]
                )
            if len(output) <= CHUNK_BYTES:
                await self._context.write(output, end=end)
            else:
                await write_large(self._context, output, end=end)

    async def _send_with_client_model(self, response: ResponseStart) -> None:
        """Send a non-streamed completion, with `model` set to the name that the client used."""
        body = await self._read_body(response, self._max_bytes)
        if len(body) > self._max_bytes:
            raise self._too_large()
        body, usage = await self._parse(stream_parsers.with_model, body, self._model)
        self._on_complete(usage)
        await send_json(self._context, 200, _upstream_headers(response, _REWRITTEN_HEADERS) + self._headers, body)

    async def _send_unchanged(self, response: ResponseStart) -> None:
        if response.status == 200:
            self._on_first_token()
        await self._context.start_response(
            response.status, _upstream_headers(response, _PLATFORM_HEADERS) + self._headers
        )
        chunk: Chunk = response
        parts: Parts | None = Parts()  # A copy of the body, from which the token usage is read.
        while True:
            if parts and not self._try_append(parts, chunk.body):
                parts = None
            if chunk.end:
                break
            await self._context.write(chunk.body)
            chunk = await self._context.read_chunk()
        usage = TokenUsage(self._prompt.input_tokens, 0) if response.status == 200 else None
        if parts:
            with suppress(DomainError):
                usage = await self._parse(stream_parsers.document_usage, await parts.join())
        self._on_complete(usage)
        await self._context.write(chunk.body, end=True)

    def _try_append(self, parts: Parts, part: bytes) -> bool:
        """Add to the copy of a response that is being forwarded. Return False if there is no room."""
        try:
            self._reserve(parts.size + len(part))
        except Overloaded:
            return False
        parts.append(part)
        return parts.size <= self._max_bytes

    async def _read_body(self, response: ResponseStart, stop_after_bytes: int) -> bytes:
        """Read the response body until it ends or exceeds `stop_after_bytes`."""
        chunk: Chunk = response
        parts = Parts()
        parts.append(response.body)
        while not chunk.end and parts.size <= stop_after_bytes:
            chunk = await self._context.read_chunk()
            self._reserve(parts.size + len(chunk.body))
            parts.append(chunk.body)
        return await parts.join()

    def _too_large(self) -> LlmError:
        return LlmError(
            502, f"The response is larger than {self._max_bytes} bytes (FNPLANE_MAX_BUFFERED_BYTES). Stream it."
        )


def _event_too_large(limit: int) -> LlmError:
    return LlmError(502, f"The function sent an event of more than {limit} bytes.")
