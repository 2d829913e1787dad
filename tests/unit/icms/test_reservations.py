"""Tests of GPU reservations.

They also cover the substitute GPUs that are set aside on other clusters while a reservation's cluster is unhealthy.
"""

import asyncio
from datetime import timedelta

import pytest

from fnplane_contracts.errors import Conflict
from fnplane_contracts.workloads import InstanceState
from fnplane_core.store import Keyspace
from fnplane_core.store.keyspace import SchemaVersion
from fnplane_icms.schema import SCHEMA
from tests.support.builders import NOW, workload_spec

HOUR = timedelta(hours=1)


async def count(icms, ids):
    return len((await icms.view(ids)).instances)


async def test_reserved_gpus_are_used_first_by_their_holder_and_never_by_others(icms):
    await icms.cluster("a", 3)
    await icms.reserve(await icms.cluster("b", 3), "team", 2, end_time=NOW + timedelta(seconds=30))
    assert await icms.placements(await icms.deploy(1)) == "b:PENDING"
    others = await icms.deploy(9, "other")
    assert await count(icms, others) == 4
    assert "cluster b has 0 free and 1 reserved for other accounts" in (await icms.view(others)).failure.cause
    icms.now += timedelta(seconds=30)
    assert await count(icms, others) == 5


async def test_gpus_in_use_go_to_the_holders_as_they_come_free(icms):
    cluster = await icms.cluster("a", 3)
    earlier = await icms.deploy(2, "other")
    for account, gpus in (("team", 2), ("lab", 1)):
        await icms.reserve(cluster, account, gpus)
    team = await icms.deploy(3)
    assert (await count(icms, earlier), await count(icms, team)) == (2, 1)
    for id in [it.id for it in (await icms.view(earlier)).instances]:
        await icms.workloads.terminate(id, "other")
    await icms.report_all(cluster, InstanceState.ENDED)
    assert (await count(icms, earlier), await count(icms, team)) == (0, 2)


async def test_reservation_holds_whole_nodes_under_host_isolation(icms):
    cluster = await icms.cluster("a", 8)
    await icms.offer(cluster.changed(gpus=[cluster.gpu("H100").changed(max_instances=2)]))
    await icms.reserve(cluster, "team", 1)
    assert (await count(icms, await icms.deploy(2, "other")), await count(icms, await icms.deploy(2))) == (1, 1)


@pytest.mark.parametrize(("start", "end", "fits"), [(0, 1, 4), (0, 2, 1), (2, 4, 1), (3, None, 2), (5, None, 4)])
async def test_reservations_never_add_up_to_more_than_the_cluster_at_any_moment(icms, start, end, fits):
    cluster = await icms.cluster("a", 4)
    await icms.reserve(cluster, "lab", 3, start_time=NOW + HOUR, end_time=NOW + 3 * HOUR)
    await icms.reserve(cluster, "lab", 2, start_time=NOW + 3 * HOUR, end_time=NOW + 5 * HOUR)
    times = {"start_time": NOW + start * HOUR, "end_time": end and NOW + end * HOUR}
    with pytest.raises(Conflict):
        await icms.reserve(cluster, "team", fits + 1, **times)
    await icms.reserve(cluster, "team", fits, **times)


async def test_racing_controllers_take_neither_reserved_gpus_nor_their_backup(icms):
    await icms.reserve(await icms.cluster("down", 2, trouble="x"), "lab", 2)
    cluster = await icms.cluster("up", 8)
    await icms.reserve(cluster, "lab", 3)
    fleets = [await icms.put(workload_spec(2)) for _ in range(4)]
    await asyncio.gather(*(icms.settle(ids, icms.replica()) for ids in fleets * 2))
    assert len(await icms.claims(cluster)) == 3
    assert await count(icms, await icms.deploy(9, "lab")) == 5


async def test_while_its_cluster_is_lost_a_reservation_is_backed_up_elsewhere(icms):
    home, other = await icms.cluster("a", 2), await icms.cluster("b", 4)
    await icms.reserve(home, "team", 2)
    reserved = await icms.deploy(1, on=[home])
    await icms.pass_time(150, other)
    unreserved = await icms.deploy(4, "other")
    assert await icms.placements(reserved) == "a:UNHEALTHY b:PENDING"
    assert any("as backup" in event.message for event in await icms.workloads.events(reserved.version))
    assert await count(icms, unreserved) == 2
    await icms.pass_time(10, home, other)
    assert await count(icms, unreserved) == 3


async def test_a_reservation_that_opts_out_holds_nothing_elsewhere_and_its_instances_wait(icms):
    home = await icms.cluster("a", 3)
    await icms.reserve(home, "team", 2, reservation_back_up_disabled=True)
    reserved = await icms.deploy(3, on=[home])
    other = await icms.cluster("b", 4)
    await icms.pass_time(150, other)
    assert await icms.placements(reserved) == "a:UNHEALTHY a:UNHEALTHY a:UNHEALTHY b:PENDING"
    assert "opted out of backup; cluster a is not connected" in (await icms.view(reserved)).failure.cause
    await icms.report_all(other, InstanceState.RUNNING)
    for _ in range(2):
        assert await icms.placements(reserved) == "a:TERMINATING a:UNHEALTHY a:UNHEALTHY b:RUNNING"
    assert await count(icms, await icms.deploy(4, "other")) == 3


async def test_claims_from_before_reservations_existed_get_their_account(icms):
    cluster = await icms.cluster("a", 2)
    await icms.deploy(1)
    await icms.clusters.change_ledger(
        cluster.id, lambda it: it.changed(claims={id: claim.changed(account="") for id, claim in it.claims.items()})
    )
    await icms.keyspace.table(SchemaVersion).update(("icms",), lambda stored: stored.changed(version=1))
    await Keyspace(icms.store, SCHEMA).migrate()
    assert (await icms.reserve(cluster, "team", 2)).available_gpu_count == 1
