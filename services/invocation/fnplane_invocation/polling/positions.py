"""Responds to queries from `api` for a call's position in the queue."""

import asyncio
from contextlib import suppress
from uuid import UUID

from fnplane_contracts.errors import Unavailable
from fnplane_core.bus import Bus, Message
from fnplane_core.store import Table
from fnplane_invocation.pipeline.route_table import RouteTable
from fnplane_invocation.store import PendingCall
from fnplane_relay.dispatcher import Dispatcher
from fnplane_relay.protocol import frames, subjects
from fnplane_relay.protocol.load import QueuePosition

_MAX_PENDING_QUERIES = 1000


async def serve_position_queries(
    bus: Bus, dispatcher: Dispatcher, pending_calls: Table[PendingCall], route_table: RouteTable
) -> None:
    """Reply to the `api` service's queries for a call's position in the queue, until cancelled.

    Every replica receives each query. A replica that does not know the call stays silent, so that another can reply.
    """

    async def position(request_id: str) -> QueuePosition | None:
        for version, pool in dispatcher.pools.items():
            if (call := pool.calls.get(request_id)) and (function_id := route_table.watched_function(UUID(version))):
                ahead = None if call.link else pool.queue.position(call)
                return QueuePosition(call.account, function_id, UUID(version), ahead)
        pending_call = await pending_calls.get(UUID(request_id))
        return (
            QueuePosition(pending_call.account, pending_call.function_id, pending_call.version_id, None)
            if pending_call
            else None
        )

    def enqueue(query: Message) -> None:
        with suppress(asyncio.QueueFull):
            queries.put_nowait(query)

    queries: asyncio.Queue[Message] = asyncio.Queue(_MAX_PENDING_QUERIES)
    subscription = bus.subscribe(subjects.position("*"), enqueue)
    try:
        while True:
            query = await queries.get()
            with suppress(Unavailable, ValueError):
                if queue_position := await position(subjects.last_token(query.subject)):
                    bus.publish(query.reply, frames.encode(queue_position))
    finally:
        subscription.cancel()
