"""Tests that the autoscaler does not scale down on load data that has stopped arriving, but has not yet expired."""

import asyncio
from types import SimpleNamespace
from uuid import uuid4

import pytest
from prometheus_client import CollectorRegistry

from fnplane_autoscaler.metrics import ScalingMetrics
from fnplane_autoscaler.promql import PromqlSource
from fnplane_autoscaler.scaler import Scaler
from fnplane_autoscaler.settings import Settings
from fnplane_autoscaler.timeseries import Series
from fnplane_core.bus.memory import MemoryBus
from fnplane_relay.protocol import frames, subjects
from fnplane_relay.protocol.load import Load, LoadAggregator, LoadReport
from tests.support.fleets import pool
from tests.support.waiting import eventually

VERSION_ID = uuid4()
IDLE_SECONDS = 1


@pytest.mark.parametrize("calls", [0, 1])
@pytest.mark.parametrize("source", ["bus", "promql"])
async def test_count_holds_until_new_load_data_arrives(source, calls):
    fleet, wanted = [pool(2, idle=IDLE_SECONDS)], []

    async def read_fleet(version_id):
        return fleet

    async def scale(version_id, workload_id, request):
        wanted.append(request.wanted)

    async def query(text):
        running = {"signal": "running", "function_version_id": str(VERSION_ID)}
        return [Series(metric=running, values=[(0, str(calls))]), Series(metric={"signal": "live"}, values=[(0, "1")])]

    async def send_load():
        if promql:
            await promql.poll(lambda _: None)
        else:
            load = Load(running=calls, peak=calls, sure_peak=calls)
            bus.publish(subjects.LOAD, frames.encode(LoadReport("dispatcher", {str(VERSION_ID): load})))
            await eventually(lambda: aggregator.dispatchers)

    async def scale_on_new_load():
        await send_load()
        await scaler.reconcile(VERSION_ID)
        return wanted

    bus, metrics = MemoryBus(), ScalingMetrics(CollectorRegistry())
    aggregator = LoadAggregator(bus)
    aggregator.listen()
    promql = PromqlSource(Settings(), SimpleNamespace(query=query), metrics.queries) if source == "promql" else None
    icms = SimpleNamespace(fleet=read_fleet, scale=scale, versions_above_minimum=None)
    scaler = Scaler(Settings(), icms, aggregator, promql, metrics)

    await send_load()
    await scaler.reconcile(VERSION_ID)
    await asyncio.sleep(1.1 * IDLE_SECONDS)  # The idle period passes without new data.
    await scaler.reconcile(VERSION_ID)
    assert wanted == []
    assert await eventually(scale_on_new_load) == [calls]
    await bus.close()


async def test_load_is_as_old_as_the_oldest_report_that_has_not_expired():
    bus, now = MemoryBus(), [0]
    aggregator = LoadAggregator(bus, clock=lambda: now[0])
    aggregator.listen()
    for dispatcher in ("silent", "live"):
        bus.publish(subjects.LOAD, frames.encode(LoadReport(dispatcher, {})))
        await eventually(lambda dispatcher=dispatcher: dispatcher in aggregator.dispatchers)
        now[0] += 2
    assert aggregator.oldest_report_age == 4
    now[0] = 6.5
    assert aggregator.oldest_report_age == 4.5
    now[0] = 8
    assert aggregator.oldest_report_age == 0
    await bus.close()
