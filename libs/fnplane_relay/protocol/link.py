"""Flow control and loss detection for calls, used by both the dispatcher and the worker.

Bodies are sent as numbered chunks. The receiver limits the sender by giving it credit, which is the number of bytes
that it may send.

The bus may drop any message. So once a second, each end sends the other a heartbeat that lists its open calls. A call
is ended at both ends if a chunk is missing, if one end does not know the call, or if the heartbeats stop. A lost
message therefore never leaves a dead call occupying a worker.
"""

import asyncio
from collections.abc import AsyncIterator

from fnplane_core.bus import Bus
from fnplane_relay.protocol.frames import (
    CHUNK_BYTES,
    Abort,
    AnyFrame,
    Chunk,
    Credit,
    Data,
    Frame,
    Headers,
    Heartbeat,
    encode,
)

WINDOW_BYTES = 4 * CHUNK_BYTES
HEARTBEAT_SECONDS = 1.0
_MAX_MISSED_HEARTBEATS = 3
_CHUNK_OVERHEAD = 256  # Charged for each chunk, so that the window also limits the number of tiny chunks.
_MESSAGE_LOST = "A message between the platform and the instance was lost."


class CallAborted(Exception):
    """Raised when a call ends before its response is complete."""

    def __init__(self, abort: Abort) -> None:
        super().__init__(abort.detail)
        self.abort = abort


class CallStream:
    """One end of a call: a flow-controlled, two-way stream of chunks with at most one reader and one writer."""

    def __init__(self, id: str, may_send: int, may_receive: int) -> None:
        self.id = id
        self.link: Link | None = None
        self.error: Exception | None = None
        # Each direction begins with chunk 0, a RequestStart or a ResponseStart, which needs no credit.
        self.sent = 0
        self.received = 0
        self.credit_given = may_receive
        self._credit = may_send
        self._spent = 0
        self._arrived = self._consumed = 0
        self._inbox: list[Chunk] = []
        self._reader: asyncio.Future[None] | None = None
        self._writer: asyncio.Future[None] | None = None

    async def read(self) -> Chunk:
        """Return the next chunk of the request or response that this process is receiving.

        If the call has failed, the chunks that had already arrived are returned first, and then its error is raised.
        """
        while not self._inbox:
            if self.error:
                raise self.error
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        chunk = self._inbox.pop(0)
        if chunk.number:
            self._consumed += len(chunk.body) + _CHUNK_OVERHEAD
            if self.credit_given - self._consumed < WINDOW_BYTES // 2:
                self.give_credit()
        return chunk

    async def body(self, first: Chunk) -> AsyncIterator[bytes]:
        """Yield the body of `first`, a chunk that was already read, and then the bodies of all later chunks."""
        chunk = first
        yield chunk.body
        while not chunk.end:
            chunk = await self.read()
            yield chunk.body

    async def write(self, body: bytes | memoryview, end: bool, trailers: Headers | None = None) -> None:
        """Send body data in chunks. Wait whenever the other end's flow control allows no more bytes."""
        for start in range(0, len(body) or 1, CHUNK_BYTES):
            while not self.may_send:
                await self._wait_for_writer_wakeup()
            self.send_chunk(
                bytes(body[start : start + CHUNK_BYTES]), end and start + CHUNK_BYTES >= len(body), trailers
            )

    @property
    def may_send(self) -> bool:
        """Whether the other end's flow control allows another chunk now."""
        return self.link is not None and self._spent < self._credit

    def send_chunk(self, body: bytes, end: bool, trailers: Headers | None) -> None:
        """Send one chunk, while `may_send` is true."""
        assert self.link
        self._spent += len(body) + _CHUNK_OVERHEAD
        self.link.send(Data(self.id, self.sent, body, end, trailers if end else None))
        self.sent += 1

    async def _wait_for_writer_wakeup(self) -> None:
        if self.error:
            raise self.error
        self._writer = asyncio.get_running_loop().create_future()
        await self._writer

    def give_credit(self) -> None:
        """Tell the other end that it may send up to `WINDOW_BYTES` more body bytes than this end has read so far."""
        if self.link:
            self.credit_given = self._consumed + WINDOW_BYTES
            self.link.send(Credit(self.id, self.credit_given))

    def abort(self, abort: Abort) -> None:
        """Fail the call in this process, and tell the peer (the dispatcher or the worker) to fail it too."""
        if self.link:
            self.link.send(abort)
        self.fail(CallAborted(abort))

    def fail(self, error: Exception) -> None:
        """Fail the call locally, without notifying the dispatcher or worker at the other end."""
        self.error = self.error or error
        self.detach()
        _wake(self._reader)
        _wake(self._writer)

    def attach(self, link: "Link") -> None:
        self.link = link
        link.streams[self.id] = self

    def detach(self) -> None:
        if self.link:
            del self.link.streams[self.id]
            self.link = None
            if self._writer:
                _wake(self._writer)

    def on_chunk(self, chunk: Chunk) -> None:
        if chunk.number != self.received:
            self.abort(Abort(self.id, _MESSAGE_LOST))
            return
        if chunk.number:
            if self._arrived >= self.credit_given:  # Otherwise the other end could fill this process's memory.
                self.abort(Abort(self.id, "More of a body arrived than flow control allows."))
                return
            self._arrived += len(chunk.body) + _CHUNK_OVERHEAD
        self.received += 1
        self._inbox.append(chunk)
        _wake(self._reader)

    def on_credit(self, total: int) -> None:
        if total > self._credit:
            self._credit = total
            _wake(self._writer)


def _wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter and not waiter.done():
        waiter.set_result(None)


class Link:
    """The open calls between one dispatcher and one worker, as seen from either end."""

    def __init__(self, bus: Bus, subject: str) -> None:
        self.streams: dict[str, CallStream] = {}
        self._bus = bus
        self._subject = subject
        self._missed_heartbeats = 0

    def send(self, frame: Frame, reply: str = "") -> bool:
        """Publish a frame to the other end, and return False if the bus is down.

        If `reply` is given and the other end is not subscribed, the bus sends an empty message to the subject `reply`.
        """
        return self._bus.publish(self._subject, encode(frame), reply)

    def receive(self, frame: AnyFrame) -> None:
        """Handle a frame (a message) from the peer, which is a dispatcher or a worker.

        A frame that belongs to a call is passed to that call. Every frame also counts as proof that the peer is alive.
        """
        self._missed_heartbeats = 0
        if isinstance(frame, Chunk):
            if stream := self.streams.get(frame.call):
                stream.on_chunk(frame)
        elif isinstance(frame, Credit):
            if stream := self.streams.get(frame.call):
                stream.on_credit(frame.total)
        elif isinstance(frame, Abort):
            if stream := self.streams.get(frame.call):
                stream.fail(CallAborted(frame))
        elif isinstance(frame, Heartbeat):
            self._check_heartbeat(frame)

    @property
    def is_silent(self) -> bool:
        """Whether the other end has sent nothing for several heartbeat intervals while calls were open."""
        # Count heartbeats instead of seconds, so that a stall of this process is not blamed on the other end.
        return self._missed_heartbeats >= _MAX_MISSED_HEARTBEATS

    def heartbeat(self) -> None:
        """Send a heartbeat if any call is open. Call this every `HEARTBEAT_SECONDS`."""
        self._missed_heartbeats = self._missed_heartbeats + 1 if self.streams else 0
        if self.streams:
            self.send(Heartbeat({id: (stream.sent, stream.credit_given) for id, stream in self.streams.items()}))

    def abort_all(self, detail: str) -> None:
        for stream in list(self.streams.values()):
            stream.abort(Abort(stream.id, detail))

    def _check_heartbeat(self, heartbeat: Heartbeat) -> None:
        """Detect lost messages, by comparing a heartbeat from the other end of this link with the local state.

        The heartbeat lists the other end's open calls. A listed call is aborted if this end does not know it, or has
        received fewer chunks than the other end sent.

        For each call, the heartbeat also repeats the flow control limit: how many bytes this end may send. Each call
        that is not aborted takes that limit, in case the `Credit` frame that first announced it was lost.
        """
        for call_id, (sent, credit) in heartbeat.calls.items():
            stream = self.streams.get(call_id)
            if stream is None:
                # If the call has just ended normally, the other end gets its last chunk first, and ignores the abort.
                self.send(Abort(call_id, _MESSAGE_LOST))
            elif sent > stream.received:
                stream.abort(Abort(call_id, _MESSAGE_LOST))
            else:
                stream.on_credit(credit)
