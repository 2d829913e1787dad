"""The client side of sticky sessions, which keep a client's calls on one function instance.

A session is opened through the dispatcher's queue. Its calls then bypass the queue and go straight to its worker.
"""

import asyncio
import secrets
from typing import NamedTuple

from fnplane_core.bus import Bus, Message
from fnplane_core.errors import Unavailable
from fnplane_relay import frames, subjects
from fnplane_relay.dispatcher import Busy, Poll, Polls
from fnplane_relay.frames import Join, Joined, Leave
from fnplane_relay.subjects import Address

_JOIN_SECONDS = 5

Unbound = Busy
"""Raised when a call did not reach the function because its sticky session has ended or the instance is gone."""


class Found(NamedTuple):
    """The worker that holds a sticky session, and the session's owner (a function id and an account)."""

    worker: Address
    owner: bytes


class BoundCall(Poll):
    """A call that runs in a sticky session, using the slot that the session already holds."""

    async def until_admitted(self) -> None:
        """Wait until the worker admits the call.

        Until then only the call's first chunk has been sent, so the call can still be retried on another worker.
        """
        while not self._credit:
            await self._until_writer_is_woken()


class Bindings(Polls):
    """Joins and leaves sticky sessions, and sends each session's calls directly to its worker."""

    def __init__(self, bus: Bus) -> None:
        super().__init__(bus)
        self._joining: dict[str, asyncio.Future[Found | None]] = {}

    async def join(self, id: str) -> Found | None:
        """Join a sticky session and return its location, or return None if no worker has the session.

        After a successful join, the caller must call `leave`.
        """
        call = secrets.token_hex(8)
        answer = self._joining[call] = asyncio.Future[Found | None]()
        try:
            subject, bounce = subjects.binding(id, self._name), subjects.bounce(self._name, call)
            if self._bus.publish(subject, frames.encode(Join(call)), bounce):
                await asyncio.wait([answer], timeout=_JOIN_SECONDS)
        finally:
            del self._joining[call]
        if not answer.done():
            raise Unavailable("The session's instance cannot be reached.")
        return answer.result()

    def leave(self, worker: Address, id: str, *, broken: bool) -> None:
        """Tell a worker that a client connection has left a session. `broken` means that it was cut unintentionally."""
        self._link(worker).send(Leave(id, broken))

    def _on_frame(self, message: Message) -> None:
        if not (self._joining and isinstance(joined := frames.decode(message.data), Joined)):
            super()._on_frame(message)
        elif (answer := self._joining.get(joined.call)) and not answer.done():
            answer.set_result(Found(Address.ending(message.subject), joined.owner))

    def _on_bounce(self, message: Message) -> None:
        call = subjects.last_part(message.subject)
        if (answer := self._joining.get(call)) and not answer.done():
            answer.set_result(None)
        for link in self._links.values():
            if bound := link.streams.get(call):
                bound.fail(Unbound())
