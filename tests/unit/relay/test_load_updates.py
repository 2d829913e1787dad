"""Tests of the load updates with which a dispatcher asks for a cold start."""

from uuid import uuid4

from fnplane_core.bus.memory import MemoryBus
from fnplane_relay.dispatcher import Dispatcher, QueueLimits
from fnplane_relay.protocol.load import LoadAggregator
from tests.support.waiting import eventually


async def test_an_update_names_only_its_own_version_and_keeps_the_load_of_the_others():
    bus, heard, first, second = MemoryBus(), [], uuid4(), uuid4()
    dispatcher, aggregator = Dispatcher(bus, QueueLimits()), LoadAggregator(bus, clock=lambda: 0)
    aggregator.listen(heard.append)
    await aggregator.refresh()
    await eventually(lambda: aggregator.dispatchers)
    for version_id in (first, second):
        dispatcher.request_instance(str(version_id))
        await eventually(lambda version_id=version_id: version_id in heard)
    assert heard == [first, second]
    assert [aggregator.load(version_id).peak for version_id in heard] == [1, 1]


async def test_an_update_before_any_full_report_does_not_make_other_versions_seem_idle():
    bus, seen = MemoryBus(), []
    aggregator = LoadAggregator(bus)
    aggregator.listen()
    bus.subscribe("relay.v1.load-update", seen.append)
    Dispatcher(bus, QueueLimits()).request_instance(str(uuid4()))
    await eventually(lambda: seen)
    assert aggregator.load(uuid4()) is None
