"""Tests of what an `invocation` replica does with queued calls if it misses a change to their function."""

from functools import partial
from types import SimpleNamespace
from uuid import uuid4

from fnplane_contracts.routing import FunctionStatus, Route
from fnplane_core.bus.memory import MemoryBus
from fnplane_core.cache import Epoch
from fnplane_core.identity import Principal
from fnplane_core.loops import background
from fnplane_invocation.pipeline.route_table import CallTarget, MovableCall, RouteTable
from fnplane_relay.dispatcher import Call, Dispatcher, QueueLimits
from fnplane_relay.protocol.frames import CallMode, RequestStart
from tests.support.waiting import eventually


async def test_call_that_finds_no_worker_triggers_a_route_refresh():
    fields = {"account": "a", "status": FunctionStatus.ACTIVE, "inference_url": "/", "keeps_instances": True}
    version = partial(Route, function_id=uuid4(), weight=100, **fields)
    old, new = version(version_id=uuid4()), version(version_id=uuid4())
    deployed, moves, caller = [old], [], Principal("me", "a", frozenset(), 0)

    async def routes(_):
        return deployed

    dispatcher = Dispatcher(MemoryBus(), QueueLimits())
    route_table = RouteTable(SimpleNamespace(routes=routes), dispatcher, Epoch())
    assert await route_table.eligible_routes(caller, CallTarget(old.function_id, None)) == [old]
    deployed = [new]
    call = Call(RequestStart("", 0, b"", True, "id", "GET", b"/", [], CallMode.STREAM, 60, 60), "a")
    dispatcher.submit(old.version, call)

    async def move(route):
        moves.append(route)
        dispatcher.move(call, route.version)

    route_table.movable[call] = MovableCall(caller, None, move)
    route_table.watch(old)
    async with background(route_table.reconciler.run()):
        assert await eventually(lambda: moves, within=15) == [new]  # Waiting for the cache to expire would take 20 s.
    await route_table.close()


async def test_many_waiting_functions_take_turns_to_refresh_their_routes():
    fields = {"account": "a", "status": FunctionStatus.ACTIVE, "inference_url": "/", "keeps_instances": False}
    dispatcher = Dispatcher(MemoryBus(), QueueLimits())
    route_table, routes = RouteTable(None, dispatcher, Epoch()), []
    for number in range(30):
        routes.append(route := Route(function_id=uuid4(), version_id=uuid4(), **fields))
        request = RequestStart("", 0, b"", True, str(number), "GET", b"/", [], CallMode.STREAM, 60, 60)
        dispatcher.submit(route.version, Call(request, "a"))
        route_table.watch(route)
    turns = [await route_table._refresh_watched() for _ in range(3)]
    assert [len(turn) for turn in turns] == [10] * 3
    assert {id for turn in turns for id in turn} == {route.function_id for route in routes}
