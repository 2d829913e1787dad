"""Stores the results of calls that returned 202, so that any replica can return them for an hour."""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from fnplane_contracts.errors import NotFound, Unavailable
from fnplane_core.blobs.storage import ExpiringBlobStore
from fnplane_core.clock import Clock
from fnplane_core.store import Keyspace
from fnplane_invocation.pipeline.metrics import CallMetrics
from fnplane_invocation.store import PendingCall, ResultPart, StoredResult
from fnplane_relay.protocol.frames import Outcome, ResponseStart

RESULT_RETENTION = timedelta(hours=1)
_BODY_RETENTION = 2 * RESULT_RETENTION  # Longer, so that the link that the last poll gets is also valid for an hour.
_MAX_ROW_BYTES = 64 * 1024
_PART_BYTES = 256 * 1024


class ArchivedResult(NamedTuple):
    """A result that is stored as a zip archive in the blob store."""

    token: str


class ResultStore:
    """Stores the results of slow calls, whose callers got a 202 response and will poll.

    Each result is saved in the call's `PendingCall` database record. A body that is too large for that record goes to
    the blob store or, if there is no working blob store, to separate `ResultPart` rows.

    Such a body is written before the record that refers to it. A crash between the two writes therefore leaves only an
    unused body, which expires by itself.
    """

    def __init__(self, keyspace: Keyspace, blobs: ExpiringBlobStore | None, metrics: CallMetrics, clock: Clock) -> None:
        self._pending_calls = keyspace.table(PendingCall)
        self._parts = keyspace.table(ResultPart)
        self._blobs = blobs
        self._metrics = metrics
        self._clock = clock

    async def store(self, pending_call: PendingCall, response: ResponseStart) -> None:
        """Store the response of a finished call, so that the caller can poll for it.

        `response` must hold the whole body. This method is not for large results that the worker sends as zip archives.
        Those are stored by `store_archive`.
        """
        headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in response.headers]
        body, blob, parts = response.body, None, 0
        if len(body) > _MAX_ROW_BYTES:
            if self._blobs:
                with suppress(Unavailable):
                    blob = await self._write_blob(_single_chunk(body))
            body, parts = b"", 0 if blob else await self._write_parts(pending_call, body)
        await self._save_result(
            pending_call, response, StoredResult(status=response.status, headers=headers, blob=blob, parts=parts), body
        )

    async def store_archive(
        self, pending_call: PendingCall, response: ResponseStart, chunks: AsyncIterable[bytes]
    ) -> PendingCall:
        result = StoredResult(status=response.status, blob=await self._write_blob(chunks), is_archive=True)
        return await self._save_result(pending_call, response, result, b"")

    async def load(self, pending_call: PendingCall) -> ResponseStart | ArchivedResult:
        """Return the stored result of a call that returned 202.

        If the result is stored as a zip archive in the blob store, return a reference to that archive. Otherwise return
        a response that contains the whole body.
        """
        result, body = pending_call.result, pending_call.body
        assert result
        if result.blob and result.is_archive:
            return ArchivedResult(result.blob)
        if result.blob:
            if self._blobs is None:
                raise Unavailable("The result is in the blob store, but FNPLANE_BLOBS is not set on this replica.")
            body = b"".join([chunk async for chunk in self._blobs.read(result.blob)])
        elif result.parts:
            parts = await self._parts.list(pending_call.request_id)
            if len(parts) != result.parts:
                raise NotFound(f"The result of request {pending_call.request_id} has expired.")
            body = b"".join(part.body for part in parts)
        headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in result.headers]
        return ResponseStart(str(pending_call.request_id), 0, body, True, result.status, headers, Outcome.RESPONSE)

    async def count_lost(self, pending_call: PendingCall) -> None:
        """Count a call as failed in the metrics, because its instance disappeared before returning a result.

        This method runs each time that the client polls for the lost call, which the client may do for an hour. A flag
        in the call's database record ensures that the call is counted only once.
        """
        with suppress(Unavailable):
            if not pending_call.counted and await self._pending_calls.replace(
                pending_call.changed(counted=True, keep_until=self._clock() + RESULT_RETENTION)
            ):
                self._metrics.end_pending(pending_call, 504, pending_call.waited_seconds)

    async def _write_blob(self, chunks: AsyncIterable[bytes]) -> str:
        assert self._blobs
        return await self._blobs.write(chunks, seconds=int(_BODY_RETENTION.total_seconds()))

    async def _write_parts(self, pending_call: PendingCall, body: bytes) -> int:
        starts, keep_until = range(0, len(body), _PART_BYTES), self._clock() + _BODY_RETENTION
        for number, start in enumerate(starts):
            piece = body[start : start + _PART_BYTES]
            # An earlier attempt may have written this part. It expires late enough, as a worker keeps a result for only
            # an hour.
            await self._parts.insert(
                ResultPart(request_id=pending_call.request_id, number=number, body=piece, keep_until=keep_until)
            )
        return len(starts)

    async def _save_result(
        self, pending_call: PendingCall, response: ResponseStart, result: StoredResult, body: bytes
    ) -> PendingCall:
        """Save a call's result in the call's database record, and return the updated record.

        If two replicas save the result concurrently, only the one whose write succeeds counts the call in the metrics.
        """
        try:
            while pending_call.result is None:
                finished = pending_call.changed(
                    result=result, body=body, counted=True, keep_until=self._clock() + RESULT_RETENTION
                )
                if stored := await self._pending_calls.replace(finished):
                    if not pending_call.counted:
                        self._metrics.end_pending(
                            pending_call, result.status, pending_call.waited_seconds + response.held_seconds
                        )
                    return stored
                if (current := await self._pending_calls.get(pending_call.request_id)) is None:
                    raise NotFound(f"Request {pending_call.request_id} has expired.")
                pending_call = current
        except (Unavailable, NotFound):
            await self._remove_unreferenced_blob(pending_call, result.blob)
            raise
        await self._remove_unreferenced_blob(pending_call, result.blob)
        return pending_call

    async def _remove_unreferenced_blob(self, pending_call: PendingCall, blob: str | None) -> None:
        """Delete a result's body from the blob store, unless the call's record refers to it.

        The record is read again first, because a write of the record that seemed to fail may in fact have succeeded.
        """
        with suppress(Unavailable):
            if blob and self._blobs:
                current = await self._pending_calls.get(pending_call.request_id)
                if not (current and current.result and current.result.blob == blob):
                    await self._blobs.remove(blob)


async def _single_chunk(body: bytes) -> AsyncIterator[bytes]:
    yield body
