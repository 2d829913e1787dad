"""Fetches and stores the results of slow calls, whose callers got a 202 response and will poll.

Each instance has a worker, which relays calls to it. The worker holds a finished call's result until this module has
stored it.
"""

import asyncio
import json
import logging
from contextlib import closing, suppress
from uuid import UUID

from fnplane_contracts.errors import NotFound, Unavailable
from fnplane_core.loops import repeat, task_group
from fnplane_core.server.problem_details import problem_body
from fnplane_core.store import Table
from fnplane_invocation.polling.archives import NO_BLOB_STORE
from fnplane_invocation.polling.results import ArchivedResult, ResultStore
from fnplane_invocation.store import PendingCall
from fnplane_relay.dispatcher import CallRefused, Poll, PollClient
from fnplane_relay.protocol.frames import MAX_INLINE_BYTES, Abort, Outcome, ResponseStart, ResultReady
from fnplane_relay.protocol.link import CallAborted
from fnplane_relay.protocol.subjects import WorkerAddress

log = logging.getLogger(__name__)

_MAX_RESULTS_PER_WORKER = 256
_MAX_CONCURRENT_FETCHES = 32
_FETCH_TIMEOUT_SECONDS = 5
_RECORD_GRACE_SECONDS = 60
"""The seconds to wait for a finished call's `PendingCall` record to appear, before discarding its result.

That database record lets a caller poll for the result of a slow call. It is written just before the caller gets a 202
response, and the call can finish while the write is still under way. If there is still no record after this time, the
caller never got a 202, and so will never poll.
"""


class ResultCollector:
    """Moves the results of slow calls, whose callers got a 202, from the instances' workers into the database.

    A result is collected when its worker announces it on the message bus, or when the caller polls for it. The worker
    repeats the announcement until it is told that the result is stored, so a lost announcement does no harm.
    """

    def __init__(
        self, pending_calls: Table[PendingCall], polls: PollClient, results: ResultStore, *, has_blobs: bool
    ) -> None:
        self._pending_calls = pending_calls
        self._polls = polls
        self._results = results
        self._has_blobs = has_blobs
        self._announced: dict[WorkerAddress, dict[str, ResultReady]] = {}
        """The finished results that workers have announced, and that still have to be fetched and stored.

        They are keyed by worker and then by request id, oldest first. A result stays here while it is being fetched.
        """
        self._worker_queue: asyncio.Queue[WorkerAddress] = asyncio.Queue()
        """The workers that have finished results waiting to be fetched.

        Only one result is fetched from a worker at a time, so a slow worker cannot tie up the fetches from other
        workers.
        """

    def on_result_ready(self, worker: WorkerAddress, announcement: ResultReady) -> None:
        if worker not in self._announced:
            self._announced[worker] = {}
            self._worker_queue.put_nowait(worker)
        if len(self._announced[worker]) < _MAX_RESULTS_PER_WORKER:
            self._announced[worker][announcement.request_id] = announcement

    async def run(self) -> None:
        async with task_group() as group:
            for _ in range(_MAX_CONCURRENT_FETCHES):
                group.create_task(repeat("Storing results", self._collect_next, every=0))

    async def read_and_store(
        self, pending_call: PendingCall, poll: Poll, response: ResponseStart
    ) -> ResponseStart | ArchivedResult:
        """Read a finished call's result from its worker, store it, and return it.

        Once the result is stored, the worker is told to discard its copy. If storing fails, the worker keeps its copy
        for a later attempt, and a small result is returned anyway.

        A large result arrives as a zip archive, which callers can download only from the blob store. So if an archive
        cannot be stored, `Unavailable` is raised. If no blob store is configured at all, the archive is discarded, and
        a 502 error becomes the call's result.
        """
        if response.outcome is Outcome.ARCHIVE and self._has_blobs:
            try:
                stored = await self._results.store_archive(pending_call, response, poll.body(response))
            except Unavailable as error:
                raise Unavailable(f"The call has finished, but its result is not stored yet. {error}") from error
            self._polls.cancel(pending_call.worker, str(pending_call.request_id))
            return await self._results.load(stored)
        response = (
            _no_blob_store_response(response)
            if response.outcome is Outcome.ARCHIVE
            else await _read_inline_body(poll, response)
        )
        try:
            await self._results.store(pending_call, response)
        except (Unavailable, NotFound) as error:
            log.warning("A result is not stored yet: %s", error)
        else:
            self._polls.cancel(pending_call.worker, str(pending_call.request_id))
        return response

    async def _collect_next(self) -> None:
        worker = await self._worker_queue.get()
        announced = self._announced[worker]
        request_id, announcement = next(iter(announced.items()))
        try:
            with suppress(CallAborted, CallRefused, NotFound, ValueError):
                pending_call = await self._pending_calls.get(UUID(request_id))
                if pending_call is None or pending_call.worker != worker or pending_call.function_polls_at:
                    if announcement.seconds_ago > _RECORD_GRACE_SECONDS:
                        self._polls.cancel(worker, request_id)
                elif pending_call.result:
                    self._polls.cancel(worker, request_id)
                else:
                    await self._fetch(pending_call)
        finally:
            del announced[request_id]
            if announced:
                self._worker_queue.put_nowait(worker)
            else:
                del self._announced[worker]

    async def _fetch(self, pending_call: PendingCall) -> None:
        with closing(
            Poll.for_held_call(str(pending_call.request_id), _FETCH_TIMEOUT_SECONDS, stores_result=True)
        ) as poll:
            self._polls.submit(pending_call.worker, poll)
            response = await poll.read()
            if isinstance(response, ResponseStart) and response.outcome is not Outcome.PENDING:
                await self.read_and_store(pending_call, poll, response)


async def _read_inline_body(poll: Poll, response: ResponseStart) -> ResponseStart:
    body = bytearray()
    async for chunk in poll.body(response):
        body += chunk
        if len(body) > MAX_INLINE_BYTES:
            raise CallAborted(
                Abort(poll.id, f"The instance sent an inline result of more than {MAX_INLINE_BYTES} bytes.")
            )
    response.body, response.end = bytes(body), True
    return response


def _no_blob_store_response(response: ResponseStart) -> ResponseStart:
    body = json.dumps(problem_body(502, NO_BLOB_STORE, source="nvcf-worker-service")).encode()
    headers = [(b"content-type", b"application/problem+json"), (b"content-length", b"%d" % len(body))]
    return ResponseStart(response.call, 0, body, True, 502, headers, Outcome.RESPONSE, response.held_seconds)
