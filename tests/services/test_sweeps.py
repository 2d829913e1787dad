"""Tests that sweeps skip unchanged objects in a large control plane, yet find every change whose notice was lost."""

import asyncio
from datetime import timedelta
from types import SimpleNamespace
from uuid import uuid4

import pytest

from fnplane_agent.heartbeat import Heartbeat
from fnplane_agent.roster import Roster
from fnplane_api.functions.model import Definition
from fnplane_api.schema import SCHEMA as API_SCHEMA
from fnplane_api.store import Rollout, Version, VersionStore
from fnplane_core.clients.agent_link import Assignments, Offer, Report, Willingness
from fnplane_core.clients.icms import Scale
from fnplane_core.errors import Unavailable
from fnplane_core.loops import Loop, Rounds, background
from fnplane_core.store import Digest, Keyspace, bucket_of
from fnplane_core.workloads import InstanceState
from fnplane_icms.agents.hearing import Hearing
from tests.services.builders import NOW, spec
from tests.waiting import eventually


def test_a_sweep_visits_all_that_has_changed_and_the_rest_in_turn():
    rounds, marks = Rounds(2), dict.fromkeys("abcde", 1)

    def sweep():
        due = rounds.due(marks)
        for key in due:
            rounds.visited(key, marks[key])
        return "".join(due)

    assert [sweep() for _ in range(4)] == ["abcde", "ab", "cd", "ae"]
    marks |= {"e": 2, "f": 1}
    assert sweep() == "bcef"
    rounds.doubt("f")
    assert rounds.due(marks) == ["a", "d", "f"]
    assert {*"adf"} <= {*sweep()}, "What a failed sweep did not reach is still due."


async def test_a_mark_that_changes_during_a_pass_causes_another(monkeypatch):
    monkeypatch.setattr("fnplane_core.loops._UNCHANGED_PER_SWEEP", 0)
    marks, sweeps, passes, go = {"slow": 1, "still": 1}, [], [], asyncio.Event()

    async def keys():
        sweeps.append(None)
        return dict(marks)

    async def reconcile(key):
        passes.append((key, marks[key]))
        await go.wait()

    async with background(Loop("test", reconcile, keys, every=0.001).run()):
        await eventually(lambda: len(passes) == 2)
        marks["slow"] = 2
        sweeps.clear()
        await eventually(lambda: len(sweeps) > 2)
        go.set()
        await eventually(lambda: len(passes) > 2)
        sweeps.clear()
        await eventually(lambda: len(sweeps) > 2)
    assert passes == [("slow", 1), ("still", 1), ("slow", 2)]


async def test_a_digest_builds_only_changed_rows_and_is_never_stale(icms):
    built, ids = [], await icms.put(spec(1, 5))
    digest = Digest(icms.fleet.workloads, lambda it: built.append(it) or it.wanted)
    assert (await digest.list([()]), await digest.list([()]), len(built)) == ([1], [1], 1)
    await icms.workloads.scale(ids.version, ids.workload, Scale(wanted=3, if_wanted=1, reason=""))
    assert await digest.list([()]) == [3]
    await icms.fleet.workloads.delete(built[-1])
    assert await digest.list([()]) == []


async def test_a_digest_of_many_rows_fetches_the_one_that_has_changed(icms):
    built, all_ids = [], [await icms.put(spec(1, 5)) for _ in range(40)]
    digest, ids = Digest(icms.fleet.workloads, lambda it: built.append(it) or it.wanted), all_ids[7]
    order = [it.id async for it in icms.fleet.workloads.scan()]
    assert await digest.list([()]) == [1] * 40
    await icms.workloads.scale(ids.version, ids.workload, Scale(wanted=3, if_wanted=1, reason=""))
    assert await digest.list([()]) == [3 if id == ids.workload else 1 for id in order]
    assert (len(built), built[-1].spec.max_instances) == (41, 5)


async def test_agents_are_given_a_rest_that_grows_with_their_number(icms):
    rests = {}
    for count in range(1, 161):
        cluster = await icms.cluster(f"c{count}", 1)
        if count in (25, 50, 160):
            await icms.liveness.look()
            rests[count] = icms.liveness.rest_seconds(cluster)
    assert rests == {25: 0, 50: 10, 160: 30}
    assert icms.liveness.rest_seconds(cluster.changed(seen_at=None)) == 0, "Its first offer is still wanted."
    impatient = Hearing(icms.clusters, icms.controller, timedelta(seconds=40))
    await impatient.look()
    assert impatient.rest_seconds(cluster) == 10


async def test_a_resting_agent_polls_late_and_offers_only_news_until_a_poll_fails():
    id, offers, plane = uuid4(), [], SimpleNamespace(now=0, rest=30, trouble=None, is_down=False)

    async def assignments(*_):
        if plane.is_down:
            raise Unavailable("Down.")
        return Assignments(serial=0, backend="b", region="r", assignments=[], rest_seconds=plane.rest)

    async def offer(_):
        return Offer(agent_version="1", runtimes=[], gpus=[], trouble=plane.trouble)

    async def take(_, offer):
        offers.append(offer)

    async def offers_in(beats):
        offers.clear()
        for _ in range(beats):
            await heartbeat._beat(id)
        return len(offers)

    link = SimpleNamespace(assignments=assignments, offer=take)
    roster = Roster(id, link, lambda: plane.now)
    heartbeat = Heartbeat(id, link, roster, SimpleNamespace(offer=offer), Willingness.READY)
    assert (await roster.due(), await offers_in(3)) == ([id], 3)
    await roster.read()
    await roster.read()
    assert [await roster.due() for plane.now in (29, 30)] == [[], [id]]
    assert await offers_in(60) == 2
    assert [await offers_in(1) for plane.trouble in ("No engine.", None)] == [1, 1]

    await roster.read()
    plane.is_down = True
    with pytest.raises(Unavailable):
        await roster.read()
    assert (await roster.due(), await offers_in(3)) == ([id], 3)


async def test_a_versions_mark_follows_its_workloads_instances_and_clusters(icms):
    clusters = [await icms.cluster(f"c{n}", 1) for n in range(10)]
    bystander = await icms.put(spec(0))
    ids, seen = await icms.put(spec(9, 10)), []

    async def has_a_new_mark():
        seen.append(marks := await icms.controller.marks.take())
        assert marks == await icms.replica().marks.latest()
        assert marks[bystander.version] == seen[0][bystander.version]
        return marks[ids.version] not in [earlier[ids.version] for earlier in seen[:-1]]

    assert await has_a_new_mark()
    await icms.workloads.scale(ids.version, ids.workload, Scale(wanted=10, if_wanted=9, reason=""))
    assert await has_a_new_mark()
    await icms.settle(ids)
    assert await icms.placements(ids) == " ".join(f"c{n}:PENDING" for n in range(10))
    assert await has_a_new_mark()
    await icms.offer(clusters[0])
    assert not await has_a_new_mark()
    await icms.clusters.change(clusters[0].id, lost=True)
    assert await has_a_new_mark()
    await icms.report_all(clusters[1], InstanceState.ENDED)
    assert await has_a_new_mark()


async def test_a_deployments_mark_follows_its_version_and_its_rollout(icms):
    store, id, function_id, version_id = VersionStore(Keyspace(icms.store, API_SCHEMA)), uuid4(), uuid4(), uuid4()
    known = {"account": "team", "function_id": function_id, "created_at": NOW}
    rollout = Rollout(bucket=bucket_of(id), deployment_id=id, version_id=version_id, workload_ids=[], **known)
    rollout = await store.rollouts.insert(rollout)
    marks = [(await store.deployments())[id]]
    version = await store.versions.insert(
        Version(id=version_id, definition=Definition(name="f", inference_url="/"), **known)
    )
    marks.append((await store.deployments())[id])
    await store.rollouts.replace(rollout.changed(confirmed=True))
    marks.append((await store.deployments())[id])
    await store.versions.replace(version.changed(secrets_revision=1))
    marks += [(await store.deployments())[id], (await store.deployments())[id]]
    assert len(set(marks)) == 4


async def test_a_long_list_of_assignments_is_sent_only_when_it_has_changed(icms):
    cluster, wanted, sent = await icms.cluster("a", 16), spec(12), []
    await icms.settle(ids := await icms.put(wanted))

    async def assignments(_, known):
        sent.append(await icms.agents.assignments(cluster, known))
        return sent[-1]

    link = SimpleNamespace(assignments=assignments, report=lambda _, *what: icms.agents.report(cluster, *what))
    roster = Roster(cluster.id, link)

    async def agrees():
        sent.clear()
        truth = await icms.agents.assignments(cluster)
        return [await roster.read() for _ in range(3)] == [truth] * 3 and any(it.unchanged for it in sent)

    assert await agrees()
    first, second, *_ = await icms.assigned(cluster)
    await roster.report(first, Report(state=InstanceState.RUNNING))
    assert await agrees()
    await icms.workloads.terminate(first, None)
    assert await agrees()
    await icms.workloads.put(
        ids.version, ids.workload, wanted.changed(generation=2, launch=wanted.launch.changed(secrets_revision=1))
    )
    assert await agrees()

    # Simulate a crash before the serial was raised.
    await icms.fleet.instances.replace((await icms.fleet.instance(second)).changed(state=InstanceState.TERMINATING))
    assert [await roster.read() for _ in range(60)][-1] == await icms.agents.assignments(cluster)

    # Simulate a claim whose instance record has not been written yet.
    await icms.fleet.instances.delete(record := await icms.fleet.instance(second))
    assert not [await roster.read() for _ in range(60)][-1].steady
    await icms.fleet.instances.insert(record)
    assert await agrees()


async def test_a_claim_that_was_sound_is_freed_once_a_list_shows_that_it_is_not(icms, monkeypatch):
    monkeypatch.setattr(icms.controller, "claim_rounds", Rounds(0))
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


async def test_of_a_crowd_that_asks_for_long_lists_some_are_served_and_the_rest_refused(icms, monkeypatch):
    monkeypatch.setattr("fnplane_icms.agents.assignments._PATIENCE_SECONDS", 0)
    cluster = await icms.cluster("a", 11)
    await icms.deploy(11)
    answers = await asyncio.gather(*(icms.assigned(cluster) for _ in range(30)), return_exceptions=True)
    assert {type(answer) for answer in answers} == {dict, Unavailable}
    assert len(await icms.assigned(cluster)) == 11


async def test_a_long_queue_is_retried_at_a_bounded_rate_and_woken_by_room_but_not_by_heartbeats(icms):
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
