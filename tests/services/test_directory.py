"""Tests of what a replica does with queued calls after it misses the notice of a route change."""

from functools import partial
from types import SimpleNamespace
from uuid import uuid4

from fnplane_core.bus.memory import MemoryBus
from fnplane_core.clients.api import FunctionStatus, Route
from fnplane_core.identity import Principal
from fnplane_core.loops import background
from fnplane_invocation.directory import Directory, Movable, Target
from fnplane_relay.dispatcher import Call, Dispatcher, QueueLimits
from fnplane_relay.frames import Mode, Open
from tests.waiting import eventually


async def test_a_call_that_finds_no_worker_makes_a_replica_ask_for_routes_again():
    known = {"account": "a", "status": FunctionStatus.ACTIVE, "inference_url": "/", "keeps_instances": True}
    version = partial(Route, function_id=uuid4(), weight=100, **known)
    old, new = version(version_id=uuid4()), version(version_id=uuid4())
    deployed, moves, caller = [old], [], Principal("me", "a", frozenset(), 0)

    async def routes(_):
        return deployed

    dispatcher = Dispatcher(MemoryBus(), QueueLimits())
    directory = Directory(SimpleNamespace(routes=routes), dispatcher)
    assert await directory.choose(caller, Target(old.function_id, None)) == old
    deployed = [new]
    call = Call(Open("", 0, b"", True, "id", "GET", b"/", [], Mode.STREAM, 60, 60), "a")
    dispatcher.submit(old.version, call)
    directory.movable[call] = Movable(caller, None, moves.append)
    directory.watch(old)
    async with background(directory.loop.run()):
        assert await eventually(lambda: moves, within=15) == [new]  # Waiting for the cache to expire would take 20 s.
    await directory.close()
