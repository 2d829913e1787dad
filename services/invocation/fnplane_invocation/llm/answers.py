"""Converts a model server's response into the response that the caller asked for."""

from collections.abc import Callable

import msgspec

from fnplane_invocation.llm import errors, transcripts
from fnplane_invocation.llm.errors import Failure
from fnplane_invocation.llm.events import Events
from fnplane_invocation.llm.prompts import SESSION, Endpoint, Prompt, encode
from fnplane_invocation.llm.transcripts import Transcript, Usage
from fnplane_invocation.relay import Relay
from fnplane_relay.frames import Chunk, Head, Headers
from fnplane_relay.link import Broken

RETRYABLE = b"x-stargate-upstream-retryable"
_CHAT_EVENT_BYTES = 4 * 1024 * 1024
_LIMITS = (b"x-ratelimit-%b-tokens" % what for what in (b"limit", b"remaining", b"reset"))
_OURS = frozenset({b"date", b"x-request-id", SESSION, RETRYABLE, *_LIMITS})
_OF_THE_BODY = frozenset({b"content-length", b"content-type", b"content-encoding", b"etag"})
_REWRITTEN = _OURS | _OF_THE_BODY
_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError, TypeError, AttributeError)
_EVENT_STREAM = (b"content-type", b"text/event-stream")


async def send_json(relay: Relay, status: int, headers: Headers, body: bytes) -> None:
    await relay.begin(
        status, [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body)), *headers]
    )
    await relay.write(body, end=True)


def _theirs(head: Head, withheld: frozenset[bytes]) -> Headers:
    return [header for header in head.headers if header[0] not in withheld]


class Answer:
    """Sends one model server response to the caller, either streamed or merged into one JSON document.

    `on_first_token` runs when the model starts producing output. `on_complete` gets the token usage, and runs before
    the caller can see that the response is complete.
    """

    def __init__(
        self,
        relay: Relay,
        prompt: Prompt,
        model: str,
        headers: Headers,
        limit: int,
        on_first: Callable[[], None],
        on_last: Callable[[Usage | None], None],
    ) -> None:
        self._relay = relay
        self._prompt = prompt
        self._headers = headers
        self._model = model
        self._limit = limit
        self._on_first = on_first
        self._on_last = on_last
        self._in_chunks = prompt.endpoint in (Endpoint.CHAT, Endpoint.COMPLETIONS)
        self.transcript: Transcript = (
            transcripts.Chunks(prompt, model) if self._in_chunks else transcripts.ResponseEvents(prompt)
        )

    async def give(self, head: Head) -> None:
        """Read the model server's response, and send it to the caller."""
        succeeded = 200 <= head.status < 300
        kind = next((value for name, value in head.headers if name == b"content-type"), b"").lower()
        has_events = b"event-stream" in kind or (b"json" not in kind and not head.body.startswith(b"{"))
        if self._prompt.endpoint is Endpoint.EMBEDDINGS or not (succeeded or self._in_chunks):
            await self._as_it_is(head)
        elif not succeeded:
            body = await self._gather(head, 2 * errors.QUOTED_BYTES)
            raise errors.of_server(head.status if head.status >= 400 else 502, body, _theirs(head, _REWRITTEN))
        elif has_events:
            await self._from_events(head)
        elif self._prompt.streams:
            raise Failure(502, "The function was asked for a stream, but responded with a single JSON document.")
        else:
            await (self._renamed(head) if self._in_chunks else self._as_it_is(head))

    async def _from_events(self, head: Head) -> None:
        transcript, events, streams = self.transcript, Events(), self._prompt.streams
        event_limit = _CHAT_EVENT_BYTES if self._in_chunks else self._limit
        chunk: Chunk = head
        said: list[bytes] = []
        size, begun = 0, False
        try:
            while True:
                size += len(chunk.body)
                said.extend(map(transcript.read, events.feed(chunk.body, chunk.end)))
                if len(events.unfinished) > event_limit:
                    raise Failure(502, f"The function sent an event of more than {event_limit} bytes.")
                if self._in_chunks and not streams and size > self._limit:
                    raise self._too_large()
                if transcript.events and not begun:
                    begun = True
                    self._on_first()
                if chunk.end:
                    break
                if transcript.finished:
                    self._on_last(transcript.usage)
                await self._stream(head, said)
                chunk = await self._next()
            last = transcript.close()
        except (Failure, *_UNREADABLE) as error:
            await self._stream(head, said)
            if isinstance(error, Failure):
                raise
            raise Failure(502, f"The function sent an event that cannot be read: {error}.") from error
        self._on_last(transcript.usage)
        if streams:
            await self._stream(head, [*said, last], end=True)
        else:
            await send_json(self._relay, 200, _theirs(head, _REWRITTEN) + self._headers, last)

    async def _next(self) -> Chunk:
        try:
            return await self._relay.next()
        except Broken:
            if not self.transcript.finished:
                raise
        return Chunk("", 0, b"", True)  # All events arrived, and only the end of the HTTP body is missing.

    async def _stream(self, head: Head, said: list[bytes], *, end: bool = False) -> None:
        """Send the pending output to a streaming caller, and clear it.

        Nothing is sent before the first event, so that a stream with no events can still get an error status.
        """
        if self._prompt.streams and self.transcript.events and (any(said) or end):
            if not self._relay.status:
                await self._relay.begin(200, [_EVENT_STREAM, *_theirs(head, _REWRITTEN), *self._headers])
            await self._relay.write(b"".join(said), end=end)
        said.clear()

    async def _renamed(self, head: Head) -> None:
        """Send a non-streamed completion, with `model` set to the name that the client used."""
        body = await self._gather(head, self._limit)
        if len(body) > self._limit:
            raise self._too_large()
        try:
            completion = transcripts.decode_object(body) | {"model": self._model}
        except _UNREADABLE as error:
            raise Failure(502, f"The function's response cannot be read: {error}.") from error
        self._on_last(transcripts.usage_of(completion.get("usage")))
        await send_json(self._relay, 200, _theirs(head, _REWRITTEN) + self._headers, encode(completion))

    async def _as_it_is(self, head: Head) -> None:
        if head.status == 200:
            self._on_first()
        await self._relay.begin(head.status, _theirs(head, _OURS) + self._headers)
        chunk: Chunk = head
        kept = bytearray()
        while not chunk.end:
            if len(kept) <= self._limit:
                kept += chunk.body
            await self._relay.write(chunk.body)
            chunk = await self._relay.next()
        self._on_last(transcripts.usage_in(bytes(kept) + chunk.body))
        await self._relay.write(chunk.body, end=True)

    async def _gather(self, head: Head, enough: int) -> bytes:
        """Read the response body until it ends or exceeds `stop_after_bytes`."""
        chunk: Chunk = head
        body = bytearray(head.body)
        while not chunk.end and len(body) <= enough:
            chunk = await self._relay.next()
            body += chunk.body
        return bytes(body)

    def _too_large(self) -> Failure:
        return Failure(502, f"The response is larger than {self._limit} bytes (FNPLANE_MAX_BUFFERED_BYTES). Stream it.")


async def fail(relay: Relay, failure: Failure, headers: Headers, *, streams: bool) -> None:
    """Send an error as a JSON response, or as an event if a stream has already started.

    OpenAI's SDKs raise on such an event. The body is then left unterminated, so that other clients notice the failure
    too.
    """
    relay.failed = bool(relay.status)
    if not relay.status:
        await send_json(relay, failure.status, failure.headers + headers, failure.body)
    elif streams and relay.status == 200:
        await relay.write(b"data: %b\n\n" % failure.body)
