"""Stores the results of calls that returned 202, so that any replica can return them for an hour."""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from fnplane_core.blobs import Blobs
from fnplane_core.clock import Clock
from fnplane_core.errors import NotFound, Unavailable
from fnplane_core.store import Keyspace
from fnplane_invocation.metrics import Metrics
from fnplane_invocation.store import ResultPart, StoredResult, Ticket
from fnplane_relay.frames import Head, Outcome

KEPT = timedelta(hours=1)
_BODY_KEPT = 2 * KEPT  # Longer, so that the link that the last poll gets is also valid for an hour.
_ROW_BYTES = 64 * 1024
_PART_BYTES = 256 * 1024


class Archived(NamedTuple):
    """A result that is stored as a zip archive in the blob store."""

    token: str


class Results:
    """Stores each result in its call's `PendingCall` record.

    A body that is too large for the record goes to the blob store or, failing that, to `ResultPart` rows. The body is
    written first, so a crash can only leave an unreferenced body, which expires.
    """

    def __init__(self, keyspace: Keyspace, blobs: Blobs | None, metrics: Metrics, clock: Clock) -> None:
        self._tickets = keyspace.table(Ticket)
        self._parts = keyspace.table(ResultPart)
        self._blobs = blobs
        self._metrics = metrics
        self._clock = clock

    async def store(self, ticket: Ticket, head: Head) -> None:
        """Store an inline result. `response` must contain the whole body."""
        headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in head.headers]
        body, blob, parts = head.body, None, 0
        if len(body) > _ROW_BYTES:
            if self._blobs:
                with suppress(Unavailable):
                    blob = await self._write_blob(_once(body))
            body, parts = b"", 0 if blob else await self._write_parts(ticket, body)
        await self._finish(
            ticket, head, StoredResult(status=head.status, headers=headers, blob=blob, parts=parts), body
        )

    async def store_archive(self, ticket: Ticket, head: Head, chunks: AsyncIterable[bytes]) -> Ticket:
        result = StoredResult(status=head.status, blob=await self._write_blob(chunks), is_archive=True)
        return await self._finish(ticket, head, result, b"")

    async def load(self, ticket: Ticket) -> Head | Archived:
        """Return a stored result: a response that contains the whole body, or a reference to its archive."""
        result, body = ticket.result, ticket.body
        assert result
        if result.blob and result.is_archive:
            return Archived(result.blob)
        if result.blob:
            if self._blobs is None:
                raise Unavailable("The result is in the blob store, but FNPLANE_BLOBS is not set on this replica.")
            body = b"".join([chunk async for chunk in self._blobs.read(result.blob)])
        elif result.parts:
            parts = await self._parts.list(ticket.request_id)
            if len(parts) != result.parts:
                raise NotFound(f"The result of request {ticket.request_id} has expired.")
            body = b"".join(part.body for part in parts)
        headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in result.headers]
        return Head(str(ticket.request_id), 0, body, True, result.status, headers, Outcome.ANSWER)

    async def count_lost(self, ticket: Ticket) -> None:
        """Count a call whose instance is gone as failed. It is counted once, though polls may continue for an hour."""
        with suppress(Unavailable):
            if not ticket.counted and await self._tickets.replace(
                ticket.changed(counted=True, keep_until=self._clock() + KEPT)
            ):
                self._metrics.end_pending(ticket, 504, ticket.waited_seconds)

    async def _write_blob(self, chunks: AsyncIterable[bytes]) -> str:
        assert self._blobs
        return await self._blobs.write(chunks, seconds=int(_BODY_KEPT.total_seconds()))

    async def _write_parts(self, ticket: Ticket, body: bytes) -> int:
        starts, keep_until = range(0, len(body), _PART_BYTES), self._clock() + _BODY_KEPT
        for number, start in enumerate(starts):
            piece = body[start : start + _PART_BYTES]
            # An earlier attempt may have written this part. It expires late enough, as a worker keeps a result for only
            # an hour.
            await self._parts.insert(
                ResultPart(request_id=ticket.request_id, number=number, body=piece, keep_until=keep_until)
            )
        return len(starts)

    async def _finish(self, ticket: Ticket, head: Head, result: StoredResult, body: bytes) -> Ticket:
        """Save a result in the call's record, and return the updated record.

        If two replicas store the result concurrently, only the one whose write succeeds counts it in the metrics.
        """
        try:
            while ticket.result is None:
                finished = ticket.changed(result=result, body=body, counted=True, keep_until=self._clock() + KEPT)
                if stored := await self._tickets.replace(finished):
                    if not ticket.counted:
                        self._metrics.end_pending(ticket, result.status, ticket.waited_seconds + head.held_seconds)
                    return stored
                if (current := await self._tickets.get(ticket.request_id)) is None:
                    raise NotFound(f"Request {ticket.request_id} has expired.")
                ticket = current
        except (Unavailable, NotFound):
            await self._remove_unused(ticket, result.blob)
            raise
        await self._remove_unused(ticket, result.blob)
        return ticket

    async def _remove_unused(self, ticket: Ticket, blob: str | None) -> None:
        """Delete a blob unless the call's record refers to it, as it may after a write that appeared to fail."""
        with suppress(Unavailable):
            if blob and self._blobs:
                current = await self._tickets.get(ticket.request_id)
                if not (current and current.result and current.result.blob == blob):
                    await self._blobs.remove(blob)


async def _once(body: bytes) -> AsyncIterator[bytes]:
    yield body
