"""Responds to queries from `api` for a call's position in the queue."""

import asyncio
from contextlib import suppress
from uuid import UUID

from fnplane_core.bus import Bus, Message
from fnplane_core.errors import Unavailable
from fnplane_core.store import Table
from fnplane_invocation.directory import Directory
from fnplane_invocation.store import Ticket
from fnplane_relay import frames, subjects
from fnplane_relay.dispatcher import Dispatcher
from fnplane_relay.load import Position

_WAITING_QUESTIONS = 1000


async def answer_positions(bus: Bus, dispatcher: Dispatcher, tickets: Table[Ticket], directory: Directory) -> None:
    """Reply to position queries until cancelled. A query for a call that this replica cannot find gets no reply."""

    async def position(id: str) -> Position | None:
        for version, lane in dispatcher.lanes.items():
            if (call := lane.calls.get(id)) and (function_id := directory.watched_function(UUID(version))):
                ahead = None if call.link else lane.queue.position(call)
                return Position(call.account, function_id, UUID(version), ahead)
        ticket = await tickets.get(UUID(id))
        return Position(ticket.account, ticket.function_id, ticket.version_id, None) if ticket else None

    def note(question: Message) -> None:
        with suppress(asyncio.QueueFull):
            questions.put_nowait(question)

    questions: asyncio.Queue[Message] = asyncio.Queue(_WAITING_QUESTIONS)
    subscription = bus.subscribe(subjects.position("*"), note)
    try:
        while True:
            question = await questions.get()
            with suppress(Unavailable, ValueError):
                if found := await position(subjects.last_part(question.subject)):
                    bus.publish(question.reply, frames.encode(found))
    finally:
        subscription.cancel()
