"""Tests of a worker that starts draining while a call is in transit to it."""

from uuid import uuid4

from fnplane_core.bus.memory import MemoryBus
from fnplane_core.loops import background
from fnplane_relay.dispatcher import Call, Dispatcher, QueueLimits
from fnplane_relay.frames import Mode, Open
from fnplane_relay.worker import Function, Worker
from tests.waiting import eventually


async def test_a_call_on_its_way_is_refused_before_the_goodbye_and_waits_for_another_worker(tmp_path):
    bus, version = MemoryBus(), str(uuid4())
    dispatcher = Dispatcher(bus, QueueLimits())
    worker = Worker(bus, Function(version, "instance", "127.0.0.1", 1, 1, {}, tmp_path), lambda: None)
    call = Call(Open("", 0, b"", True, str(uuid4()), "GET", b"/", [], Mode.STREAM, 60, 60), "account")
    async with background(worker.run()):
        dispatcher.wake(version)
        worker.accept(True)
        await eventually(lambda: dispatcher.has_workers(version))
        dispatcher.submit(version, call)
        assert call.link
        await worker.drain()
        assert list(dispatcher.lanes[version].queue) == [call]
    assert call.error is None
