"""Tests of fixed rate windows and of queue positions."""

import asyncio
from uuid import uuid4

from fnplane_core.bus.memory import MemoryBus
from fnplane_core.clients.api import FunctionStatus, Route
from fnplane_core.loops import background
from fnplane_core.store import Keyspace
from fnplane_core.store.sqlite import SqliteStore
from fnplane_invocation.directory import Directory
from fnplane_invocation.positions import answer_positions
from fnplane_invocation.rates import FixedWindows
from fnplane_invocation.schema import SCHEMA
from fnplane_invocation.store import Ticket
from fnplane_relay.dispatcher import Call, Dispatcher, QueueLimits
from fnplane_relay.frames import Mode, Open
from fnplane_relay.load import LoadBoard, Position


def test_a_window_opens_with_its_first_call_and_refusals_count_in_the_longer_ones():
    now = 0.0
    counters = FixedWindows(lambda: now)
    waits = []
    for now in [0.5, 0.6, 1.4, 1.5, 1.6, 30, 60.5]:  # noqa: B007 (The clock reads it.)
        waits.append(counters.spend([("name", ((1, 2), (60, 5)))]))
    assert waits == [0, 0, 1, 0, 0, 31, 0]


async def test_a_queued_call_knows_how_many_are_ahead_of_it(tmp_path):
    bus, store = MemoryBus(), SqliteStore(tmp_path / "store.db")
    dispatcher = Dispatcher(bus, QueueLimits())
    directory = Directory(None, dispatcher)
    route = Route(function_id=uuid4(), version_id=uuid4(), account="a", status=FunctionStatus.ACTIVE, inference_url="/")
    directory.watch(route)
    ids = [uuid4() for _ in range(3)]
    for id in ids:
        dispatcher.submit(
            route.version, Call(Open("", 0, b"", True, str(id), "GET", b"/", [], Mode.STREAM, 60, 60), "a")
        )
    async with background(answer_positions(bus, dispatcher, Keyspace(store, SCHEMA).table(Ticket), directory)):
        await asyncio.sleep(0)
        positions = [await LoadBoard(bus).position(id) for id in ids]
    await store.close()
    assert positions == [Position("a", route.function_id, route.version_id, ahead) for ahead in range(3)]
