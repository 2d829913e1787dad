"""Tests of `icms` when the wall clock jumps while little real time passes."""

from datetime import timedelta

import pytest

from fnplane_contracts.usage import UsagePeriod, hour_of
from fnplane_contracts.workloads import Failure, InstanceState
from tests.support.builders import NOW

STEPS = [timedelta(minutes=10), timedelta(minutes=-10), timedelta(days=3), timedelta(days=-3)]

pytestmark = pytest.mark.parametrize("step", STEPS, ids=str)


async def gpu_seconds(controller):
    period = UsagePeriod(first=hour_of(NOW) - 200, end=hour_of(NOW) + 200)
    return sum(line.gpu_seconds for line in await controller.meter.lines("team", period))


async def test_clock_step_loses_no_cluster_replaces_no_instance_and_does_not_alter_gpu_time(icms, step):
    cluster = await icms.cluster("a", 4)
    first = await icms.deploy(1, on=[cluster])
    await icms.pass_time(50, cluster)
    icms.step_clock(step)
    assert await gpu_seconds(icms.controller) == 50
    second = await icms.deploy(1, on=[cluster])  # Deploy before any heartbeat has recorded the step.
    await icms.pass_time(100, cluster)
    await icms.controller.sweep_claims()
    assert (await icms.placements(first), await icms.placements(second)) == ("a:RUNNING", "a:RUNNING")
    assert await gpu_seconds(icms.replica()) == 150 + 100  # This replica started after the step.
    await icms.report_all(await icms.clusters.get(cluster.id), InstanceState.ENDED)
    assert await gpu_seconds(icms.controller) == 150 + 100


async def test_a_silent_cluster_is_lost_neither_sooner_nor_later(icms, step):
    cluster = await icms.cluster("a", 1)
    await icms.pass_time(60)
    icms.step_clock(step)
    await icms.pass_time(80)  # The timeout, and the 20 s for which a heartbeat may go unstored.
    assert not (await icms.clusters.get(cluster.id)).lost
    await icms.pass_time(10)
    assert (await icms.clusters.get(cluster.id)).lost


async def test_a_claim_waits_for_its_record_for_a_real_minute(icms, step):
    cluster = await icms.cluster("a", 1)
    ids = await icms.deploy(1)
    await icms.fleet.instances.discard(ids.workload, 0)
    icms.step_clock(step)
    await icms.controller.sweep_claims()
    assert await icms.claims(cluster)
    icms.now += timedelta(seconds=61)
    await icms.controller.sweep_claims()
    assert not await icms.claims(cluster)


async def test_a_back_off_is_not_prolonged_and_a_reservation_stays_in_force(icms, step):
    cluster = await icms.cluster("a", 2)
    await icms.reserve(cluster, "vision", 1)
    ids = await icms.deploy(1)
    await icms.report_all(cluster, InstanceState.ENDED, Failure(cause="It crashed."))
    assert await icms.placements(ids) == ""
    icms.step_clock(step)
    icms.now += timedelta(seconds=2)
    assert await icms.placements(ids) == "a:PENDING"
    assert await icms.placements(await icms.deploy(1)) == ""
