"""Tests of counting calls in a rate limit's fixed time windows, and of a queued call's position in its queue."""

import asyncio
from uuid import uuid4

from fnplane_contracts.routing import FunctionStatus, Route
from fnplane_core.bus.memory import MemoryBus
from fnplane_core.cache import Epoch
from fnplane_core.loops import background
from fnplane_core.store import Keyspace
from fnplane_core.store.sqlite import SqliteStore
from fnplane_invocation.pipeline.route_table import RouteTable
from fnplane_invocation.polling.positions import serve_position_queries
from fnplane_invocation.ratelimit.request_limits import FixedWindows
from fnplane_invocation.schema import SCHEMA
from fnplane_invocation.store import PendingCall
from fnplane_relay.dispatcher import Call, Dispatcher, QueueLimits
from fnplane_relay.protocol.frames import CallMode, RequestStart
from fnplane_relay.protocol.load import LoadAggregator, QueuePosition


def test_window_opens_at_its_first_call_and_refused_calls_count_in_longer_windows():
    now = 0.0
    counters = FixedWindows(lambda: now)
    waits = []
    for now in [0.5, 0.6, 1.4, 1.5, 1.6, 30, 60.5]:  # noqa: B007 (The clock reads it.)
        waits.append(counters.spend([("name", ((1, 2), (60, 5)))]))
    assert waits == [0, 0, 1, 0, 0, 31, 0]


async def test_a_queued_call_knows_how_many_are_ahead_of_it(tmp_path):
    bus, store = MemoryBus(), SqliteStore(tmp_path / "store.db")
    dispatcher = Dispatcher(bus, QueueLimits())
    route_table = RouteTable(None, dispatcher, Epoch())
    route = Route(function_id=uuid4(), version_id=uuid4(), account="a", status=FunctionStatus.ACTIVE, inference_url="/")
    route_table.watch(route)
    ids = [uuid4() for _ in range(3)]
    for id in ids:
        dispatcher.submit(
            route.version, Call(RequestStart("", 0, b"", True, str(id), "GET", b"/", [], CallMode.STREAM, 60, 60), "a")
        )
    async with background(
        serve_position_queries(bus, dispatcher, Keyspace(store, SCHEMA).table(PendingCall), route_table)
    ):
        await asyncio.sleep(0)
        positions = [await LoadAggregator(bus).position(id) for id in ids]
    await store.close()
    assert positions == [QueuePosition("a", route.function_id, route.version_id, ahead) for ahead in range(3)]
