"""Records the calls that return 202, and serves the polls for their results."""

import asyncio
import time
from contextlib import suppress
from datetime import timedelta
from uuid import UUID

from fnplane_core.clients.api import Route
from fnplane_core.clock import Clock
from fnplane_core.errors import NotFound, TimedOut, Unavailable
from fnplane_core.identity import Principal
from fnplane_core.service.draining import Drain
from fnplane_core.store import Table
from fnplane_invocation.calls import Calls
from fnplane_invocation.collector import Collector
from fnplane_invocation.directory import Directory, Target
from fnplane_invocation.relay import Relay
from fnplane_invocation.requests import MAX_POLL_SECONDS
from fnplane_invocation.results import KEPT, Archived, Results
from fnplane_invocation.store import Ticket
from fnplane_relay.dispatcher import Busy, Call, Poll, Polls
from fnplane_relay.frames import GONE, Head, Mode, Outcome
from fnplane_relay.link import Broken
from fnplane_relay.subjects import Address

_KEPT_WHILE_RUNNING = timedelta(days=366)
"""How long the record of a running call is kept.

Expiry uses the wall clock. The value is large so that a clock jump cannot expire the record, which would make the
call's polls fail.
"""
_BUSY_SECONDS = 0.1
_STORE_AGAIN_SECONDS = 2


class _PortClosing(Exception):
    """Raised in a waiting poll when the server is closing its ports, so that the poll responds immediately."""


class Pending:
    """Stores a `PendingCall` record for each call that returns 202, and uses the record to serve polls."""

    def __init__(
        self,
        tickets: Table[Ticket],
        polls: Polls,
        results: Results,
        collector: Collector,
        calls: Calls,
        directory: Directory,
        drain: Drain,
        clock: Clock,
    ) -> None:
        self._tickets = tickets
        self._polls = polls
        self._results = results
        self._collector = collector
        self._calls = calls
        self._directory = directory
        self._drain = drain
        self._clock = clock
        self._waiting: set[Poll] = set()

    async def first_head(self, relay: Relay, call: Call) -> Head:
        """Wait for the start of a call's response and return it. If it is a 202, first make the call pollable."""
        collected = call.request.mode is Mode.COLLECT
        try:
            head, route = await relay.head(), relay.route
            assert route
            if head.outcome is Outcome.PENDING:
                head = await self._promise(relay, call, route, head)
            elif head.status == 202 and not collected:
                with suppress(Unavailable):  # The function's own 202 is worth delivering even if it cannot be polled.
                    await self._remember(relay, call, route, route.inference_url)
        except BaseException:
            if collected and call.worker:  # The worker may already be holding the call for a poll that will never come.
                self._polls.cancel(call.worker, call.request_id)
            raise
        return head

    async def poll(
        self, relay: Relay, caller: Principal, request_id: UUID, patience: int, *, collected: bool = False
    ) -> Head | Archived:
        """Serve a poll, returning either another 202 or the final result.

        If `collected` is true, only calls whose response the worker buffers are found, and streamed calls are reported
        as unknown.
        """
        ticket = await self._tickets.get(request_id)
        is_callers = ticket and (ticket.account, ticket.generation) == (caller.account, caller.generation)
        if ticket is None or not is_callers or (collected and ticket.function_polls_at):
            raise NotFound(f"Request {request_id} is unknown, never answered 202, or has expired.")
        target = Target(ticket.function_id, ticket.version_id)
        await self._directory.require_may_poll(caller, target, shared=ticket.shared)
        relay.polled = target, ticket.shared
        relay.request_id = str(request_id).encode()
        if ticket.result:
            return await self._results.load(ticket)
        try:
            if ticket.function_polls_at:
                return await self._ask_function(relay, caller, ticket, patience)
            return await self._ask_worker(relay, ticket, patience)
        except Broken as error:
            # Since the record was read, the result may have been stored and then discarded by its worker.
            ticket = await self._tickets.get(request_id)
            if ticket and ticket.result:
                return await self._results.load(ticket)
            if ticket and error.abort.status == GONE and not ticket.function_polls_at:
                await self._results.count_lost(ticket)
            raise TimedOut(str(error)) from error

    async def release_polls_at_stop(self) -> None:
        """When the server closes its ports, make the waiting polls return 202, so that their callers poll again."""
        await self._drain.closing.wait()
        for poll in self._waiting:
            if not poll.received:
                poll.close(_PortClosing())

    async def _promise(self, relay: Relay, call: Call, route: Route, head: Head) -> Head:
        """Store the record that must exist before a 202 is sent, and return the response to send.

        While the store is unavailable, the caller keeps waiting, and may get the final result instead of a 202.
        """
        assert call.worker
        while head.outcome is Outcome.PENDING:
            try:
                await self._remember(relay, call, route, None)
            except Unavailable as error:
                if time.monotonic() - relay.arrived > MAX_POLL_SECONDS:
                    raise Unavailable(f"The call was cancelled, as it could not be polled. {error}") from error
                poll = Poll.of_held_call(call.request_id, _STORE_AGAIN_SECONDS, stores=False)
                head = await self._submit(relay, call.worker, poll)
            else:
                relay.is_pending = True
                break
        return head

    async def _remember(self, relay: Relay, call: Call, route: Route, function_polls_at: str | None) -> None:
        assert call.worker
        await self._tickets.insert(
            Ticket(
                request_id=UUID(call.request_id),
                account=call.account,
                generation=relay.generation,
                function_id=route.function_id,
                version_id=route.version_id,
                instance_id=call.worker.instance,
                worker_boot=call.worker.boot,
                function_polls_at=function_polls_at,
                shared=route.account != call.account,
                owner=route.account,
                waited_seconds=time.monotonic() - relay.arrived,
                keep_until=self._clock() + (KEPT if function_polls_at else _KEPT_WHILE_RUNNING),
            )
        )

    async def _ask_worker(self, relay: Relay, ticket: Ticket, patience: int) -> Head | Archived:
        poll = Poll.of_held_call(str(ticket.request_id), 0 if self._drain.closing.is_set() else patience, stores=True)
        self._waiting.add(poll)
        try:
            with self._drain.not_waiting():
                head = await self._submit(relay, ticket.worker, poll)
        except _PortClosing:
            return _still_running(ticket)
        finally:
            self._waiting.remove(poll)
        if head.outcome is not Outcome.PENDING:
            return await self._collector.take(ticket, poll, head)
        await self._prolong(ticket, _KEPT_WHILE_RUNNING)
        return head

    async def _ask_function(self, relay: Relay, caller: Principal, ticket: Ticket, patience: int) -> Head:
        """Forward a poll to a function that returned 202 itself. Such a poll needs a free slot on the instance."""
        assert ticket.function_polls_at
        path = ticket.function_polls_at.encode()
        given = [header for header in relay.scope["headers"] if header[0] != b"content-length"]
        head, give_up = _still_running(ticket), time.monotonic() + patience
        while time.monotonic() < give_up:
            self._calls.keep_awake(str(ticket.version_id))
            request = self._calls.request(caller, "GET", path, given, Mode.STREAM, patience, relay.request_id)
            try:
                head = await self._submit(relay, ticket.worker, Poll(request))
                break
            except Busy:
                await asyncio.sleep(_BUSY_SECONDS)
        if head.status == 202:
            await self._prolong(ticket, KEPT)
        return head

    async def _submit(self, relay: Relay, worker: Address, poll: Poll) -> Head:
        relay.attach(poll)
        self._polls.submit(worker, poll)
        relay.listen()
        return await relay.head()

    async def _prolong(self, ticket: Ticket, by: timedelta) -> None:
        if ticket.keep_until and ticket.keep_until - self._clock() < KEPT - timedelta(minutes=1):
            with suppress(Unavailable):
                await self._tickets.replace(ticket.changed(keep_until=self._clock() + by))


def _still_running(ticket: Ticket) -> Head:
    return Head(str(ticket.request_id), 0, b"", True, 202, [(b"content-length", b"0")], Outcome.PENDING)
