"""The callers' end of bindings. One is made through the dispatcher, and its calls then go straight to its worker."""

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
"""The call did not reach the function, and the binding is of no more use: it has ended, or its instance has gone."""


class Found(NamedTuple):
    worker: Address
    owner: bytes


class BoundCall(Poll):
    async def until_admitted(self) -> None:
        """Before this, nothing but its first chunk has been sent, so it can be sent again elsewhere."""
        while not self._credit:
            await self._until_writer_is_woken()


class Bindings(Polls):
    def __init__(self, bus: Bus) -> None:
        super().__init__(bus)
        self._joining: dict[str, asyncio.Future[Found | None]] = {}

    async def join(self, id: str) -> Found | None:
        """None if no worker has the binding. Otherwise the caller must `leave` it."""
        call = secrets.token_hex(8)
        answer = self._joining[call] = asyncio.Future[Found | None]()
        try:
            subject, bounce = subjects.binding(id, self._name), subjects.bounce(self._name, call)
            if self._bus.publish(subject, frames.encode(Join(call)), bounce):
                await asyncio.wait([answer], timeout=_JOIN_SECONDS)
        finally:
            del self._joining[call]
        if not answer.done():
            raise Unavailable("The binding's instance cannot be reached.")
        return answer.result()

    def leave(self, worker: Address, id: str, *, broken: bool) -> None:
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
