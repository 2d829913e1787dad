"""Tests of which cluster an instance is placed on, and of what happens when a cluster is lost or drained."""

from datetime import UTC, datetime, timedelta

import pytest

from fnplane_contracts.agents import MaintenanceMode, RuntimeEvent, VolumeOffer
from fnplane_contracts.workloads import Failure, InstanceState, Mount
from fnplane_icms.agents.liveness import LivenessMonitor
from tests.support.builders import NOW, workload_spec

RUNNING, ENDED, DRAIN = InstanceState.RUNNING, InstanceState.ENDED, MaintenanceMode.CORDON_AND_DRAIN


@pytest.mark.parametrize(
    ("cluster", "filters", "why_not"),
    [
        ({"region": "eu"}, {"regions": ["us", "EU"]}, None),
        ({"region": "eu"}, {"regions": ["us"]}, "is in region eu"),
        ({"group_name": "lab"}, {"backend": "lab"}, None),
        ({"group_name": "lab"}, {"backend": "a"}, "is of backend lab"),
        ({}, {"clusters": ["a"], "zones": ["b"]}, "is not among those named"),
        (
            {"attributes": ["x"], "custom_attributes": ["y"], "offered_attributes": ["z"]},
            {"attributes": [*"xyz"]},
            None,
        ),
        ({"attributes": ["x"]}, {"attributes": ["x", "y"]}, "lacks the attribute y"),
        ({"attributes": ["HostIsolation"]}, {"attributes": ["HostIsolation"]}, "lacks the attribute HostIsolation"),
        ({"custom_attributes": ["AccountIsolation"]}, {"attributes": ["AccountIsolation"]}, "lacks the attribute"),
        ({"offered_attributes": ["HostIsolation"]}, {"attributes": ["HostIsolation"]}, None),
        ({"volumes": [VolumeOffer(name="w", accounts=["other"])]}, {}, "offers this account no volume w"),
        ({"willingness": MaintenanceMode.CORDON}, {}, "is cordoned"),
        ({"trouble": "No engine."}, {}, "is unhealthy (No engine)"),
    ],
)
async def test_instance_is_placed_or_reports_why_not(icms, cluster, filters, why_not):
    await icms.cluster("a", 1, **{"volumes": [VolumeOffer(name="w", accounts=["team"])]} | cluster)
    wanted = workload_spec(1)
    launch = wanted.launch.changed(volumes=[Mount(name="w", mount_path="/w")])
    view = await icms.view(await icms.put(wanted.changed(launch=launch, placement=wanted.placement.changed(**filters))))
    assert len(view.instances) == (why_not is None)
    assert why_not is None or f"cluster a {why_not}" in view.failure.cause


async def test_cluster_with_host_isolation_takes_no_more_instances_than_nodes(icms):
    cluster = await icms.cluster("a", 8)
    await icms.offer(cluster.changed(gpus=[cluster.gpu("H100").changed(max_instances=2)]))
    view = await icms.view(await icms.deploy(3))
    assert (len(view.instances), "has no free node" in view.failure.cause) == (2, True)


async def test_a_slot_that_fails_to_start_tries_the_other_clusters_before_it_counts_as_failed(icms):
    clusters = {name: await icms.cluster(name, gpus) for name, gpus in {"a": 9, "b": 5, "c": 1}.items()}
    ids, tried = await icms.deploy(1), []
    for _ in range(4):
        (instance,) = (await icms.view(ids)).instances
        await icms.report_all(clusters[instance.location], ENDED, Failure(cause="x"))
        tried.append((instance.location, (await icms.view(ids)).all_failed))
        await icms.pass_time(10, *clusters.values())
    assert tried == [("a", False), ("b", False), ("c", True), ("a", True)]


async def test_a_cluster_that_has_gone_quiet_is_the_last_choice(icms):
    _, heartbeating = await icms.cluster("a", 8), await icms.cluster("b", 1)
    await icms.pass_time(60, heartbeating)
    assert await icms.placements(await icms.deploy(1)) == "b:PENDING"


async def test_silence_counts_only_while_a_replica_is_able_to_receive_heartbeats(icms):
    silent, heartbeating = await icms.cluster("a", 1), await icms.cluster("b", 1)
    other = LivenessMonitor(icms.clusters, icms.replica(lambda: icms.now + timedelta(hours=1)), timedelta(seconds=120))

    async def statuses():
        return [(await icms.clusters.get(cluster.id)).status for cluster in (silent, heartbeating)]

    await icms.pass_time(50, heartbeating)
    icms.now += timedelta(hours=1)  # Simulate an hour in which the store is down or the process is frozen.
    await icms.liveness.check()
    await icms.pass_time(60, heartbeating)
    assert await statuses() == ["READY", "READY"]
    for _ in range(20):  # `other` is a replica whose clock is wrong, and which the agent never reaches.
        await icms.pass_time(10, heartbeating)
        await other.check()
        assert (await statuses())[1] == "READY"
    assert await statuses() == ["UNHEALTHY", "READY"]


async def test_heartbeats_that_only_another_replica_heard_do_not_count_as_silence(icms):
    cluster = await icms.cluster("a", 1)
    other = LivenessMonitor(icms.clusters, icms.replica(lambda: icms.now), timedelta(seconds=120))
    await other.check()
    for second in range(1, 19 + 120):  # The last heartbeat comes at 19 s, and is too recent to be stored.
        icms.now += timedelta(seconds=1)
        if second <= 19:
            await icms.liveness.record_heartbeat(cluster)
        await other.check()
    assert not (await icms.clusters.get(cluster.id)).lost


async def test_frequent_heartbeats_are_not_each_written_to_the_store(icms):
    cluster, revisions = await icms.cluster("a", 1), set()
    for _ in range(11):
        icms.now += timedelta(seconds=5)
        cluster = await icms.liveness.record_heartbeat(cluster)
        revisions.add(cluster.revision)
    assert len(revisions) == 3


async def test_a_lost_clusters_instance_is_replaced_and_holds_its_gpus_until_it_is_gone(icms):
    lost, other = await icms.cluster("a", 2), await icms.cluster("b", 1)
    ids = await icms.deploy(1, on=[lost])
    await icms.pass_time(150, other)
    assert await icms.placements(ids) == "a:UNHEALTHY b:PENDING"
    await icms.report_all(other, RUNNING)
    assert await icms.placements(ids) == "a:TERMINATING b:RUNNING"
    await icms.pass_time(600, lost, other)
    await icms.controller.sweep_claims()
    assert (await icms.placements(ids), len(await icms.claims(lost))) == ("a:TERMINATING b:RUNNING", 1)
    await icms.report_all(lost, ENDED)
    assert (await icms.placements(ids), await icms.claims(lost)) == ("b:RUNNING", set())


async def test_with_nowhere_to_go_a_lost_clusters_instances_are_kept_for_its_return(icms):
    lost = await icms.cluster("a", 2)
    ids = await icms.deploy(2, on=[lost])
    await icms.pass_time(150)
    view = await icms.view(ids)
    assert ("not connected" in view.failure.cause, view.stalled, view.all_failed) == (True, False, False)
    other = await icms.cluster("b", 1)
    assert await icms.placements(ids) == "a:UNHEALTHY a:UNHEALTHY b:PENDING"
    await icms.pass_time(10, lost, other)
    assert await icms.placements(ids) == "a:RUNNING a:RUNNING b:TERMINATING"


async def test_an_undeploy_reaches_the_instances_of_a_lost_cluster(icms):
    lost = await icms.cluster("a", 1)
    ids = await icms.deploy(1, on=[lost])
    await icms.pass_time(150)
    await icms.settle(ids)
    await icms.workloads.remove(ids.version, ids.workload)
    assert await icms.placements(ids) == "a:TERMINATING"


async def test_a_drained_instance_serves_until_its_replacement_is_ready_or_stops_if_it_has_none(icms):
    drained = await icms.cluster("a", 2)
    ids = await icms.deploy(2, on=[drained])
    other = await icms.cluster("b", 1)
    await icms.offer(drained, status=MaintenanceMode.CORDON)
    assert await icms.placements(ids) == "a:RUNNING a:RUNNING"
    await icms.offer(drained, status=DRAIN)
    assert await icms.placements(ids) == "a:RUNNING a:TERMINATING b:PENDING"
    await icms.report_all(other, RUNNING)
    assert await icms.placements(ids) == "a:TERMINATING a:TERMINATING b:RUNNING"


async def test_a_replacement_that_cannot_start_does_not_hold_up_a_drain(icms):
    drained, other = await icms.cluster("a", 2), await icms.cluster("b", 1)
    ids = await icms.deploy(1, on=[drained])
    await icms.offer(drained, status=DRAIN)
    await icms.settle(ids)
    await icms.report_all(other, ENDED, Failure(cause="x"))
    assert await icms.placements(ids) == "a:TERMINATING"


async def test_an_instances_runtime_events_are_bounded_whatever_their_times(icms):
    cluster = await icms.cluster("a", 1)
    ids = await icms.deploy(1)
    (id,) = await icms.assigned(cluster)
    times = [datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC), NOW.replace(tzinfo=None)]
    for batch in range(4):
        events = [
            RuntimeEvent(key=f"{batch}{n}", time=time, reason="Noise", message="") for n in range(30) for time in times
        ]
        await icms.agents.add_events(cluster, id, events)
    noise = [event.time for event in await icms.workloads.events(ids.version) if event.reason == "Noise"]
    assert noise == [NOW] * 200
