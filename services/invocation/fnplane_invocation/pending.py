"""Calls that have answered 202, and the polls that follow."""

import asyncio
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial
from uuid import UUID, uuid4

from fnplane_core.clients.api import Route
from fnplane_core.clock import Clock
from fnplane_core.errors import NotFound, TimedOut, Unavailable
from fnplane_core.identity import Principal
from fnplane_core.store import Table
from fnplane_invocation.calls import Calls
from fnplane_invocation.directory import Directory, Target
from fnplane_invocation.relay import Relay
from fnplane_invocation.store import Ticket
from fnplane_relay.dispatcher import Busy, Call, Poll, Polls
from fnplane_relay.frames import Head, Mode, Open, Outcome
from fnplane_relay.link import Broken
from fnplane_relay.subjects import Address

_KEPT = timedelta(hours=1)
_BUSY_SECONDS = 0.1


class Pending:
    def __init__(self, tickets: Table[Ticket], polls: Polls, calls: Calls, directory: Directory, clock: Clock) -> None:
        self._tickets = tickets
        self._polls = polls
        self._calls = calls
        self._directory = directory
        self._clock = clock

    async def first_head(self, relay: Relay, call: Call) -> Head:
        """The head that answers a call. If it is a 202, the call can now be polled."""
        collected = call.request.mode is Mode.COLLECT
        try:
            head, route = await relay.head(), relay.route
            assert route
            if head.outcome is Outcome.PENDING:
                await self._remember(call, route, None)
            elif head.status == 202 and not collected:
                with suppress(Unavailable):  # The answer is the function's own, and worth more than the means to poll.
                    await self._remember(call, route, route.inference_url)
        except BaseException:
            if collected and call.worker:  # The worker may have begun to hold it, for a poll that cannot come.
                self._polls.cancel(call.worker, call.request_id)
            raise
        return head

    async def _remember(self, call: Call, route: Route, function_polls_at: str | None) -> None:
        assert call.worker
        await self._tickets.insert(
            Ticket(
                request_id=UUID(call.request_id),
                account=call.account,
                function_id=route.function_id,
                version_id=route.version_id,
                instance_id=call.worker.instance,
                worker_boot=call.worker.boot,
                function_polls_at=function_polls_at,
                shared=route.account != call.account,
                keep_until=self._clock() + _KEPT,
            )
        )

    async def poll(
        self, relay: Relay, caller: Principal, request_id: UUID, patience: int, *, collected: bool = False
    ) -> Head:
        """Another 202, or the final answer, which is given once. With `collected`, streamed calls are unknown."""
        ticket = await self._tickets.get(request_id)
        if ticket is None or ticket.account != caller.account or (collected and ticket.function_polls_at):
            raise NotFound(f"Request {request_id} is unknown, has had its final answer, or has expired.")
        target = Target(ticket.function_id, ticket.version_id)
        await self._directory.require_may_poll(caller, target, shared=ticket.shared)
        relay.request_id = str(request_id).encode()
        head = await self._ask(relay, caller, ticket, patience)
        if head.status == 202 if ticket.function_polls_at else head.outcome is Outcome.PENDING:
            await self._prolong(ticket)
        elif head.end:
            await self._forget(ticket)
        else:  # If this poller leaves part of the way through, the worker keeps the result for the next.
            relay.before_end = partial(self._forget, ticket)
        return head

    async def _prolong(self, ticket: Ticket) -> None:
        if ticket.keep_until and ticket.keep_until - self._clock() < _KEPT - timedelta(minutes=1):
            with suppress(Unavailable):
                await self._tickets.replace(ticket.changed(keep_until=self._clock() + _KEPT))

    async def _forget(self, ticket: Ticket) -> None:
        with suppress(Unavailable):  # The worker has let go of the answer, so it is passed on whatever happens.
            await self._tickets.discard(ticket.request_id)

    async def _ask(self, relay: Relay, caller: Principal, ticket: Ticket, patience: int) -> Head:
        worker = Address(str(ticket.version_id), ticket.instance_id, ticket.worker_boot)
        give_up = time.monotonic() + patience
        while time.monotonic() < give_up:
            poll = Poll(self._request(relay, caller, ticket, patience))
            relay.attach(poll)
            self._polls.submit(worker, poll)
            relay.listen()
            try:
                return await relay.head()
            except Busy:
                await asyncio.sleep(_BUSY_SECONDS)
            except Broken as error:
                raise TimedOut(str(error)) from error
        return Head(str(ticket.request_id), 0, b"", True, 202, [(b"content-length", b"0")])

    def _request(self, relay: Relay, caller: Principal, ticket: Ticket, patience: int) -> Open:
        if ticket.function_polls_at is None:
            return Open(
                str(uuid4()), 0, b"", True, str(ticket.request_id), "GET", b"", [], Mode.POLL, patience, patience
            )
        self._calls.keep_awake(str(ticket.version_id))
        given = [header for header in relay.scope["headers"] if header[0] != b"content-length"]
        path = ticket.function_polls_at.encode()
        return self._calls.request(caller, "GET", path, given, Mode.STREAM, patience, relay.request_id)
