"""Tests of a worker that starts draining while a call is in transit to it."""

from uuid import uuid4

from fnplane_core.bus.memory import MemoryBus
from fnplane_core.loops import background
from fnplane_relay.dispatcher import Call, Dispatcher, QueueLimits
from fnplane_relay.protocol.frames import CallMode, RequestStart
from fnplane_relay.worker import Upstream, Worker
from tests.support.waiting import eventually


async def test_call_in_transit_to_a_draining_worker_is_refused_and_requeued(tmp_path):
    bus, version = MemoryBus(), str(uuid4())
    dispatcher = Dispatcher(bus, QueueLimits())
    worker = Worker(bus, Upstream(version, "instance", "127.0.0.1", 1, 1, {}, tmp_path), lambda: None)
    call = Call(RequestStart("", 0, b"", True, str(uuid4()), "GET", b"/", [], CallMode.STREAM, 60, 60), "account")
    async with background(worker.run()):
        dispatcher.request_instance(version)
        worker.set_accepting(True)
        await eventually(lambda: dispatcher.has_workers(version))
        dispatcher.submit(version, call)
        assert call.link
        await worker.drain()
        assert list(dispatcher.pools[version].queue) == [call]
    assert call.error is None
