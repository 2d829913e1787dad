"""Tests that the autoscaler ignores the load reported by a worker whose instance no longer exists.

The load that a worker reports includes its slow calls, which have returned 202 and are still running.
"""

from types import SimpleNamespace

import msgspec
from prometheus_client import CollectorRegistry

from fnplane_autoscaler.metrics import ScalingMetrics
from fnplane_autoscaler.scaler import Scaler
from fnplane_autoscaler.settings import Settings
from fnplane_core.bus.memory import MemoryBus
from fnplane_relay.protocol import frames, subjects
from fnplane_relay.protocol.load import LoadAggregator, LoadReport
from tests.support.builders import workload_spec
from tests.support.waiting import eventually


async def test_a_worker_whose_instance_is_gone_cannot_scale_its_version_up(icms):
    cluster, ids = await icms.cluster("a", 8), await icms.put(workload_spec(1, 8))
    await icms.settle(ids)
    (present,) = await icms.claims(cluster)
    bus, wanted = MemoryBus(), []
    aggregator = LoadAggregator(bus, clock=lambda: 0)
    aggregator.listen()
    bus.publish(subjects.LOAD, msgspec.msgpack.encode(LoadReport("dispatcher", {})))
    for instance, count in [(present, 2), ("gone", 100)]:
        bus.publish(subjects.held(subjects.WorkerAddress(str(ids.version), instance, "boot")), frames.encode(count))
    await eventually(lambda: aggregator.held(ids.version).running == 102)

    async def scale(version_id, workload_id, request):
        wanted.append(request.wanted)

    client = SimpleNamespace(fleet=icms.workloads.fleet, scale=scale, versions_above_minimum=None)
    await Scaler(Settings(), client, aggregator, None, ScalingMetrics(CollectorRegistry())).reconcile(ids.version)
    assert wanted == [2]
    await bus.close()
