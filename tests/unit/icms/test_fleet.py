"""Tests of creating and ending instances under races, crashes and late writes."""

import asyncio
import random
from contextlib import suppress
from datetime import timedelta
from uuid import uuid4

import pytest

from fnplane_contracts.agents import InstanceReport
from fnplane_contracts.fleet import ScaleRequest
from fnplane_contracts.workloads import Failure, InstanceState
from fnplane_icms.fleet import model
from fnplane_icms.fleet.store import InstanceRecord, Workload
from fnplane_icms.inventory.ledger import Claim
from tests.support.builders import NOW, workload_spec


async def test_instances_spread_over_clusters_and_unplaced_ones_report_why(icms):
    small, large = await icms.cluster("a", 2), await icms.cluster("b", 5)
    ids = await icms.put(workload_spec(4, instance_type="NCP.GPU.H100_2x"))
    await icms.settle(ids)
    assert (len(await icms.assigned(small)), len(await icms.assigned(large))) == (1, 2)
    (view,) = await icms.workloads.fleet(ids.version)
    assert "needs 2 H100" in view.failure.cause
    assert "cluster b has 1 free" in view.failure.cause
    assert not view.all_failed


async def test_a_silent_cluster_gets_nothing(icms):
    await icms.cluster("a", 2)
    await icms.pass_time(150)
    ids = await icms.put(workload_spec(1))
    await icms.settle(ids)
    (view,) = await icms.workloads.fleet(ids.version)
    assert (view.stalled, view.failure.cause) == (True, "An instance needs 1 H100; cluster a is not connected.")


async def test_racing_controllers_make_each_instance_once_and_never_overbook(icms):
    cluster = await icms.cluster("a", 8)
    fleets = [await icms.put(workload_spec(3)) for _ in range(4)]
    await asyncio.gather(*(icms.settle(ids, icms.replica()) for ids in fleets * 3))
    assert len(await icms.assigned(cluster)) == len(await icms.claims(cluster)) == 8


@pytest.mark.parametrize("seed", range(5))
async def test_a_controller_cut_off_at_any_point_leaves_no_orphan_and_no_duplicate(icms, seed):
    clusters = [await icms.cluster("a", 4), await icms.cluster("b", 4)]
    rng = random.Random(seed)

    async def crash_then_race(ids):
        for _ in range(12):
            with suppress(TimeoutError):
                await asyncio.wait_for(icms.settle(ids, icms.replica()), rng.uniform(0, 0.015))
        await asyncio.gather(icms.settle(ids, icms.replica()), icms.settle(ids, icms.replica()))

    ids = await icms.put(workload_spec(5))
    await crash_then_race(ids)
    icms.now += timedelta(seconds=61)
    await icms.controller.sweep_claims()
    assigned = [id for cluster in clusters for id in await icms.assigned(cluster)]
    assert len(assigned) == len(set(assigned)) == sum([len(await icms.claims(cluster)) for cluster in clusters]) == 5

    await icms.workloads.remove(ids.version, ids.workload)
    await crash_then_race(ids)
    for cluster in clusters:
        assert set((await icms.assigned(cluster)).values()) <= {InstanceState.TERMINATING}
        await icms.report_all(cluster, InstanceState.ENDED)
        assert await icms.claims(cluster) == set()


async def test_a_claim_without_a_record_is_freed_only_after_a_grace(icms):
    cluster = await icms.cluster("a", 1)
    ids = {"version_id": uuid4(), "workload_id": uuid4(), "slot": 0, "generation": 1}
    claim = Claim(**ids, gpu="H100", gpu_count=1, instance_type="t", made_at=NOW)
    await icms.clusters.claim(cluster.id, "orphan", claim, cluster.gpu("H100"))
    await icms.controller.sweep_claims()
    assert await icms.claims(cluster) == {"orphan"}
    icms.now += timedelta(seconds=61)
    await icms.controller.sweep_claims()
    assert await icms.claims(cluster) == set()


async def test_a_late_write_neither_revives_a_workload_nor_undoes_a_change(icms):
    await icms.cluster("a", 4)
    first = workload_spec(1)
    ids = await icms.put(first)
    await icms.workloads.put(ids.version, ids.workload, first.changed(generation=2, min_instances=2, max_instances=2))
    await icms.workloads.put(ids.version, ids.workload, first)
    assert [view.wanted for view in await icms.workloads.fleet(ids.version)] == [2]
    await icms.workloads.remove(ids.version, ids.workload)
    await icms.workloads.put(ids.version, ids.workload, first.changed(generation=3))
    assert await icms.workloads.fleet(ids.version) == []


async def test_only_a_silent_clusters_instances_are_written_off(icms):
    cluster = await icms.cluster("a", 1)
    await icms.settle(await icms.put(workload_spec(1)))
    await icms.agents.end_abandoned_instances(cluster)
    assert len(await icms.claims(cluster)) == 1
    await icms.pass_time(150)
    await icms.agents.end_abandoned_instances(await icms.clusters.get(cluster.id))
    assert await icms.claims(cluster) == set()


async def test_one_cluster_cannot_report_on_the_instances_of_another(icms):
    own_cluster = await icms.cluster("a", 1)
    await icms.settle(await icms.put(workload_spec(1)))
    (id,) = await icms.assigned(own_cluster)
    await icms.agents.record_report(await icms.cluster("b", 1), id, InstanceReport(state=InstanceState.ENDED))
    assert await icms.assigned(own_cluster) == {id: InstanceState.PENDING}


@pytest.mark.parametrize(
    ("healthy_seconds", "waits"),
    [(None, [1, 2, 4, 8, 16, 32, 60, 60]), (1, [0, 0, 0, 1, 2, 4, 8, 16]), (10, [0] * 8)],
)
def test_only_instances_that_keep_failing_back_off(healthy_seconds, waits):
    now, waited = NOW, []
    workload = Workload(bucket=0, version_id=uuid4(), id=uuid4(), wanted=1)
    instances = []
    for _ in waits:
        (instance,) = model.next_instances(workload, instances, now)
        if healthy_seconds:
            instance = model.after_report(instance, InstanceReport(state=InstanceState.RUNNING), now)
            now += timedelta(seconds=healthy_seconds)
        instances = [
            model.after_report(instance, InstanceReport(state=InstanceState.ENDED, failure=Failure(cause="x")), now)
        ]
        waited.append(((instances[0].retry_at or now) - now).total_seconds())
    assert waited == waits


def test_scaling_down_takes_starting_instances_then_idle_ones():
    workload = Workload(bucket=0, version_id=uuid4(), id=uuid4(), wanted=1)
    idle, starting, busy = (
        InstanceRecord(workload_id=workload.id, slot=slot, state=state, created_at=NOW, updated_at=NOW)
        for slot, state in enumerate([InstanceState.RUNNING, InstanceState.STARTING, InstanceState.RUNNING])
    )
    assert model.surplus(workload, [idle, starting, busy], {busy.id}) == [starting, idle]


async def test_view_reports_blocked_instances_and_seconds_since_the_count_changed(icms):
    cluster = await icms.cluster("a", 2)
    ids = await icms.put(workload_spec(0, 9))
    await icms.workloads.scale(ids.version, ids.workload, ScaleRequest(wanted=5, if_wanted=0, reason="load"))
    await icms.settle(ids)
    icms.now += timedelta(seconds=7)
    await icms.workloads.put(ids.version, ids.workload, workload_spec(1, 9).changed(generation=2))
    assert [(view.blocked, view.steady_seconds) for view in await icms.workloads.fleet(ids.version)] == [(3, 7)]
    await icms.report_all(cluster, InstanceState.ENDED, Failure(cause="x"))
    assert [view.blocked for view in await icms.workloads.fleet(ids.version)] == [5]
