"""Fetches the results of calls that returned 202 from their workers, and stores them."""

import asyncio
import json
import logging
from contextlib import closing, suppress
from uuid import UUID

from fnplane_core.errors import NotFound, Unavailable
from fnplane_core.loops import repeat, task_group
from fnplane_core.service.problems import problem_body
from fnplane_core.store import Table
from fnplane_invocation.archives import NO_BLOBS
from fnplane_invocation.results import Archived, Results
from fnplane_invocation.store import Ticket
from fnplane_relay.dispatcher import Busy, Poll, Polls
from fnplane_relay.frames import Abort, Finished, Head, Outcome
from fnplane_relay.link import Broken
from fnplane_relay.subjects import Address
from fnplane_relay.worker.results import INLINE_BYTES

log = logging.getLogger(__name__)

_MOST_PER_WORKER = 256
_FETCHES_AT_ONCE = 32
_FETCH_SECONDS = 5
_TICKET_SECONDS = 60
"""How long to wait for the `PendingCall` record of a finished call.

A call can finish before its record is written. If there is still no record after this time, the caller never got a 202.
"""


class Collector:
    """Stores the results that workers announce or return to a poll.

    A worker repeats each announcement until it is told to discard the result.
    """

    def __init__(self, tickets: Table[Ticket], polls: Polls, results: Results, *, has_blobs: bool) -> None:
        self._tickets = tickets
        self._polls = polls
        self._results = results
        self._has_blobs = has_blobs
        self._announced: dict[Address, dict[str, Finished]] = {}
        """The announced results, by worker and request id, oldest first.

        A worker's first may already be being fetched.
        """
        self._turns: asyncio.Queue[Address] = asyncio.Queue()
        """The workers to fetch from, round-robin and one fetch each at a time, so that a slow worker delays no other.
        """

    def on_finished(self, worker: Address, finished: Finished) -> None:
        if worker not in self._announced:
            self._announced[worker] = {}
            self._turns.put_nowait(worker)
        if len(self._announced[worker]) < _MOST_PER_WORKER:
            self._announced[worker][finished.request_id] = finished

    async def run(self) -> None:
        async with task_group() as group:
            for _ in range(_FETCHES_AT_ONCE):
                group.create_task(repeat("Storing results", self._collect_next, every=0))

    async def take(self, ticket: Ticket, poll: Poll, head: Head) -> Head | Archived:
        """Read the rest of a result, store it, and tell its worker to discard it.

        An inline result is returned even if it cannot be stored. In that case the worker keeps its copy.
        """
        if head.outcome is Outcome.ARCHIVE and self._has_blobs:
            try:
                stored = await self._results.store_archive(ticket, head, poll.body(head))
            except Unavailable as error:
                raise Unavailable(f"The call has finished, but its result is not stored yet. {error}") from error
            self._polls.cancel(ticket.worker, str(ticket.request_id))
            return await self._results.load(stored)
        head = _without_blobs(head) if head.outcome is Outcome.ARCHIVE else await _whole(poll, head)
        try:
            await self._results.store(ticket, head)
        except (Unavailable, NotFound) as error:
            log.warning("A result is not stored yet: %s", error)
        else:
            self._polls.cancel(ticket.worker, str(ticket.request_id))
        return head

    async def _collect_next(self) -> None:
        worker = await self._turns.get()
        announced = self._announced[worker]
        request_id, finished = next(iter(announced.items()))
        try:
            with suppress(Broken, Busy, NotFound, ValueError):
                ticket = await self._tickets.get(UUID(request_id))
                if ticket is None or ticket.worker != worker or ticket.function_polls_at:
                    if finished.seconds_ago > _TICKET_SECONDS:
                        self._polls.cancel(worker, request_id)
                elif ticket.result:
                    self._polls.cancel(worker, request_id)
                else:
                    await self._fetch(ticket)
        finally:
            del announced[request_id]
            if announced:
                self._turns.put_nowait(worker)
            else:
                del self._announced[worker]

    async def _fetch(self, ticket: Ticket) -> None:
        with closing(Poll.of_held_call(str(ticket.request_id), _FETCH_SECONDS, stores=True)) as poll:
            self._polls.submit(ticket.worker, poll)
            head = await poll.read()
            if isinstance(head, Head) and head.outcome is not Outcome.PENDING:
                await self.take(ticket, poll, head)


async def _whole(poll: Poll, head: Head) -> Head:
    body = bytearray()
    async for chunk in poll.body(head):
        body += chunk
        if len(body) > INLINE_BYTES:
            raise Broken(Abort(poll.id, f"The instance sent an inline result of more than {INLINE_BYTES} bytes."))
    head.body, head.end = bytes(body), True
    return head


def _without_blobs(head: Head) -> Head:
    body = json.dumps(problem_body(502, NO_BLOBS, source="nvcf-worker-service")).encode()
    headers = [(b"content-type", b"application/problem+json"), (b"content-length", b"%d" % len(body))]
    return Head(head.call, 0, body, True, 502, headers, Outcome.ANSWER, head.held_seconds)
