"""Tests of the periodic scans that detect changes whose notification was lost.

A scan must find every changed object. It also visits unchanged objects in rotation, but only a limited number each
time, so that it stays cheap in a large control plane.
"""

import asyncio
from datetime import timedelta
from types import SimpleNamespace
from uuid import uuid4

import pytest

from fnplane_agent.control.assignments import AssignmentPoller
from fnplane_agent.control.heartbeat import ClusterHeartbeat
from fnplane_api.schema import SCHEMA as API_SCHEMA
from fnplane_api.versions.store import DeploymentIndex, FunctionVersion, VersionStore
from fnplane_contracts.agents import AgentOffer, Assignments, MaintenanceMode
from fnplane_contracts.api.functions import FunctionDefinition
from fnplane_contracts.errors import Unavailable
from fnplane_contracts.fleet import ScaleRequest
from fnplane_contracts.workloads import InstanceState
from fnplane_core.loops import Reconciler, ResyncTracker, background
from fnplane_core.store import CachedProjection, Keyspace, bucket_of
from fnplane_icms.agents.liveness import LivenessMonitor
from tests.support.builders import NOW, workload_spec
from tests.support.waiting import eventually


def test_a_sweep_visits_all_that_has_changed_and_the_rest_in_turn():
    tracker, fingerprints = ResyncTracker(2), dict.fromkeys("abcde", 1)

    def sweep():
        due = tracker.due(fingerprints)
        for key in due:
            tracker.mark_visited(key, fingerprints[key])
        return "".join(due)

    assert [sweep() for _ in range(4)] == ["abcde", "ab", "cd", "ae"]
    fingerprints |= {"e": 2, "f": 1}
    assert sweep() == "bcef"
    tracker.mark_due("f")
    assert tracker.due(fingerprints) == ["a", "d", "f"]
    assert {*"adf"} <= {*sweep()}, "What a failed sweep did not reach is still due."


async def test_fingerprint_that_changes_during_a_reconcile_pass_causes_another(monkeypatch):
    monkeypatch.setattr("fnplane_core.loops._UNCHANGED_PER_RESYNC", 0)
    fingerprints, sweeps, passes, go = {"slow": 1, "still": 1}, [], [], asyncio.Event()

    async def keys():
        sweeps.append(None)
        return dict(fingerprints)

    async def reconcile(key):
        passes.append((key, fingerprints[key]))
        await go.wait()

    async with background(Reconciler("test", reconcile, keys, every=0.001).run()):
        await eventually(lambda: len(passes) == 2)
        fingerprints["slow"] = 2
        sweeps.clear()
        await eventually(lambda: len(sweeps) > 2)
        go.set()
        await eventually(lambda: len(passes) > 2)
        sweeps.clear()
        await eventually(lambda: len(sweeps) > 2)
    assert passes == [("slow", 1), ("still", 1), ("slow", 2)]


async def test_a_digest_builds_only_changed_rows_and_is_never_stale(icms):
    built, ids = [], await icms.put(workload_spec(1, 5))
    digest = CachedProjection(icms.fleet.workloads, lambda it: built.append(it) or it.wanted)
    assert (await digest.list([()]), await digest.list([()]), len(built)) == ([1], [1], 1)
    await icms.workloads.scale(ids.version, ids.workload, ScaleRequest(wanted=3, if_wanted=1, reason=""))
    assert await digest.list([()]) == [3]
    await icms.fleet.workloads.delete(built[-1])
    assert await digest.list([()]) == []


async def test_a_digest_of_many_rows_fetches_the_one_that_has_changed(icms):
    built, all_ids = [], [await icms.put(workload_spec(1, 5)) for _ in range(40)]
    digest, ids = CachedProjection(icms.fleet.workloads, lambda it: built.append(it) or it.wanted), all_ids[7]
    order = [it.id async for it in icms.fleet.workloads.scan()]
    assert await digest.list([()]) == [1] * 40
    await icms.workloads.scale(ids.version, ids.workload, ScaleRequest(wanted=3, if_wanted=1, reason=""))
    assert await digest.list([()]) == [3 if id == ids.workload else 1 for id in order]
    assert (len(built), built[-1].spec.max_instances) == (41, 5)


async def test_agent_poll_pause_grows_with_the_number_of_clusters(icms):
    pauses = {}
    for count in range(1, 161):
        cluster = await icms.cluster(f"c{count}", 1)
        if count in (25, 50, 160):
            await icms.liveness.check()
            pauses[count] = icms.liveness.poll_delay_seconds(cluster)
    assert pauses == {25: 0, 50: 10, 160: 30}
    assert icms.liveness.poll_delay_seconds(cluster.changed(seen_at=None)) == 0, "Its first offer is still wanted."
    short_timeout_monitor = LivenessMonitor(icms.clusters, icms.controller, timedelta(seconds=40))
    await short_timeout_monitor.check()
    assert short_timeout_monitor.poll_delay_seconds(cluster) == 10


async def test_paused_agent_polls_late_and_offers_only_changes_until_a_poll_fails():
    id, offers, plane = uuid4(), [], SimpleNamespace(now=0, rest=30, trouble=None, is_down=False)

    async def assignments(*_):
        if plane.is_down:
            raise Unavailable("Down.")
        return Assignments(serial=0, backend="b", region="r", assignments=[], rest_seconds=plane.rest)

    async def offer(_):
        return AgentOffer(agent_version="1", runtimes=[], gpus=[], trouble=plane.trouble)

    async def record_offer(_, offer):
        offers.append(offer)

    async def offers_in(beats):
        offers.clear()
        for _ in range(beats):
            await heartbeat._send(id)
        return len(offers)

    link = SimpleNamespace(assignments=assignments, offer=record_offer)
    poller = AssignmentPoller(id, link, lambda: plane.now)
    heartbeat = ClusterHeartbeat(id, link, poller, SimpleNamespace(offer=offer), MaintenanceMode.READY)
    assert (await poller.due_clusters(), await offers_in(3)) == ([id], 3)
    await poller.read()
    await poller.read()
    assert [await poller.due_clusters() for plane.now in (29, 30)] == [[], [id]]
    assert await offers_in(60) == 2
    assert [await offers_in(1) for plane.trouble in ("No engine.", None)] == [1, 1]

    await poller.read()
    plane.is_down = True
    with pytest.raises(Unavailable):
        await poller.read()
    assert (await poller.due_clusters(), await offers_in(3)) == ([id], 3)


async def test_version_fingerprint_follows_its_workloads_instances_and_clusters(icms):
    clusters = [await icms.cluster(f"c{n}", 1) for n in range(10)]
    bystander = await icms.put(workload_spec(0))
    ids, seen = await icms.put(workload_spec(9, 10)), []

    async def has_new_fingerprint():
        seen.append(fingerprints := await icms.controller.fingerprints.compute())
        assert fingerprints == await icms.replica().fingerprints.latest()
        assert fingerprints[bystander.version] == seen[0][bystander.version]
        return fingerprints[ids.version] not in [earlier[ids.version] for earlier in seen[:-1]]

    assert await has_new_fingerprint()
    await icms.workloads.scale(ids.version, ids.workload, ScaleRequest(wanted=10, if_wanted=9, reason=""))
    assert await has_new_fingerprint()
    await icms.settle(ids)
    assert await icms.placements(ids) == " ".join(f"c{n}:PENDING" for n in range(10))
    assert await has_new_fingerprint()
    await icms.offer(clusters[0])
    assert not await has_new_fingerprint()
    await icms.clusters.change(clusters[0].id, lost=True)
    assert await has_new_fingerprint()
    await icms.report_all(clusters[1], InstanceState.ENDED)
    assert await has_new_fingerprint()


async def test_deployment_fingerprint_follows_its_version_and_its_rollout(icms):
    store, id, function_id, version_id = VersionStore(Keyspace(icms.store, API_SCHEMA)), uuid4(), uuid4(), uuid4()
    known = {"account": "team", "function_id": function_id, "created_at": NOW}
    rollout = DeploymentIndex(bucket=bucket_of(id), deployment_id=id, version_id=version_id, workload_ids=[], **known)
    rollout = await store.deployment_index.insert(rollout)
    fingerprints = [(await store.deployment_fingerprints())[id]]
    version = await store.versions.insert(
        FunctionVersion(id=version_id, definition=FunctionDefinition(name="f", inference_url="/"), **known)
    )
    fingerprints.append((await store.deployment_fingerprints())[id])
    await store.deployment_index.replace(rollout.changed(confirmed=True))
    fingerprints.append((await store.deployment_fingerprints())[id])
    await store.versions.replace(version.changed(secrets_revision=1))
    fingerprints += [(await store.deployment_fingerprints())[id], (await store.deployment_fingerprints())[id]]
    assert len(set(fingerprints)) == 4


async def test_verified_claim_is_freed_once_a_listing_shows_it_is_stale(icms, monkeypatch):
    monkeypatch.setattr(icms.controller, "claim_resync", ResyncTracker(0))
    cluster = await icms.cluster("a", 2)
    await icms.deploy(1)
    await icms.controller.sweep_claims()
    (id,) = await icms.claims(cluster)
    await icms.fleet.instances.replace((await icms.fleet.instance(id)).changed(state=InstanceState.ENDED))
    await icms.controller.sweep_claims()
    assert await icms.claims(cluster) == {id}
    assert not await icms.assigned(cluster)
    await icms.controller.sweep_claims()
    assert not await icms.claims(cluster)


async def test_long_queue_is_retried_at_a_bounded_rate_and_woken_by_capacity_not_heartbeats(icms):
    cluster = await icms.cluster("a", 1)
    await icms.offer(cluster)
    await icms.deploy(1)
    first = await icms.deploy(1)
    assert await icms.controller.reconcile(first.version) == 1.5
    for _ in range(39):
        await icms.deploy(1)
    assert await icms.controller.reconcile(first.version) == 3

    woken = []
    icms.controller.loop.wake = woken.append
    icms.now += timedelta(seconds=10)
    await icms.offer(cluster)
    assert not woken
    await icms.offer(cluster.changed(gpus=[cluster.gpus[0].changed(capacity=2)]))
    assert len(set(woken)) == 40
