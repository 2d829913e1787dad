"""Tests of a cluster with many instances, where the work for one instance must not grow with the number of others."""

import asyncio

import pytest

from fnplane_agent.control.assignments import AssignmentPoller
from fnplane_contracts.agents import MAX_ASSIGNMENTS_BY_ID, InstanceReport
from fnplane_contracts.errors import Unavailable
from fnplane_contracts.workloads import InstanceState
from fnplane_icms.inventory.store import ClusterStore, InsufficientCapacity
from tests.support.builders import workload_spec


class Link:
    """Connects a real agent's poller to the rig's `icms`, and records the ids of the assignments that cross."""

    def __init__(self, icms, cluster):
        self.icms, self.cluster = icms, cluster
        self.fetched, self.now, self.batches_until_outage = [], 0, float("inf")
        self.poller = AssignmentPoller(cluster.id, self, lambda: self.now)

    async def assignments(self, _, known):
        return await self.icms.agents.assignments(self.cluster, known, summary=True)

    async def assignments_of(self, _, ids):
        self.batches_until_outage -= 1
        if self.batches_until_outage == -1:
            raise Unavailable("Timed out.")
        self.fetched += ids
        return (await self.icms.agents.assignments(self.cluster, ids=ids)).assignments

    async def report(self, _, instance_id, report):
        await self.icms.agents.record_report(self.cluster, instance_id, report)

    async def poll(self):
        """Poll twice, assert that the agent has the right list, and return the ids that it fetched."""
        self.fetched = []
        expected = (await self.icms.agents.assignments(self.cluster)).assignments
        assert [(await self.poller.read()).assignments for _ in range(2)] == [expected] * 2
        return sorted(self.fetched)


@pytest.fixture
async def link(icms):
    """A link to an agent that has fetched the assignments of its twelve instances."""
    link = Link(icms, await icms.cluster("a", 16))
    link.spec = workload_spec(12)
    link.ids = await icms.put(link.spec)
    await icms.settle(link.ids)
    link.instances = await link.poll()
    assert len(link.instances) == 12
    return link


async def test_an_agent_fetches_only_the_assignments_that_have_changed(icms, link):
    first, second, *_ = link.instances
    assert await link.poll() == []
    await link.poller.report(first, InstanceReport(state=InstanceState.RUNNING))
    assert await link.poll() == [first]
    await icms.workloads.terminate(second, None)
    assert await link.poll() == [second]
    await icms.deploy(1)
    assert await link.poll() == list(await icms.claims(link.cluster) - {*link.instances})
    changed = link.spec.changed(generation=2, launch=link.spec.launch.changed(secrets_revision=1))
    await icms.workloads.put(link.ids.version, link.ids.workload, changed)
    assert await link.poll() == link.instances
    await link.poller.report(second, InstanceReport(state=InstanceState.ENDED))
    assert await link.poll() == []


async def test_a_change_while_the_list_was_briefly_short_is_fetched(icms, link):
    for id in link.instances[:2]:
        await icms.agents.record_report(link.cluster, id, InstanceReport(state=InstanceState.ENDED))
    await icms.workloads.terminate(link.instances[2], None)
    await icms.deploy(2)
    assert link.instances[2] in await link.poll()


async def test_a_change_by_the_previous_release_is_fetched_although_it_names_no_instance(icms, link):
    await icms.fleet.instances.replace(
        (await icms.fleet.instance(link.instances[0])).changed(state=InstanceState.TERMINATING)
    )
    await icms.clusters.change_ledger(link.cluster.id, lambda ledger: ledger.changed(serial=ledger.serial + 1))
    await icms.deploy(1)
    assert link.instances[0] in await link.poll()


async def test_a_change_whose_writer_crashed_before_raising_the_serial_is_fetched_in_the_end(icms, link):
    await icms.fleet.instances.replace(
        (await icms.fleet.instance(link.instances[0])).changed(state=InstanceState.TERMINATING)
    )
    for link.now in range(0, 300, 5):
        await link.poller.read()
    assert await link.poll() == []


async def test_an_instance_whose_record_is_written_late_is_fetched_then(icms, link):
    await icms.deploy(1)
    (id,) = await icms.claims(link.cluster) - {*link.instances}
    await icms.fleet.instances.delete(record := await icms.fleet.instance(id))
    assert await link.poll() == [id, id]
    assert not (await icms.agents.assignments(link.cluster)).steady
    await icms.fleet.instances.insert(record)
    assert await link.poll() == [id]


async def test_a_fetch_that_fails_part_way_is_continued_and_not_restarted(icms):
    link = Link(icms, await icms.cluster("a", MAX_ASSIGNMENTS_BY_ID + 3))
    await icms.deploy(MAX_ASSIGNMENTS_BY_ID + 3)
    link.batches_until_outage = 1
    with pytest.raises(Unavailable):
        await link.poller.read()
    assert len(await link.poll()) == 3


async def test_an_agent_of_the_previous_release_gets_the_whole_list_only_when_it_has_changed(icms, link):
    whole = await icms.agents.assignments(link.cluster)
    assert (len(whole.assignments), whole.steady, whole.serials) == (12, True, None)
    assert (await icms.agents.assignments(link.cluster, whole.serial)).unchanged
    await icms.workloads.terminate(link.instances[0], None)
    assert len((await icms.agents.assignments(link.cluster, whole.serial)).assignments) == 12


async def test_concurrent_requests_for_long_lists_are_partly_served_and_the_rest_refused(icms, link, monkeypatch):
    monkeypatch.setattr("fnplane_icms.agents.assignments._QUEUE_TIMEOUT_SECONDS", 0)
    responses = await asyncio.gather(*(icms.assigned(link.cluster) for _ in range(30)), return_exceptions=True)
    assert {type(response) for response in responses} == {dict, Unavailable}
    assert len(await icms.assigned(link.cluster)) == 12


async def test_concurrent_claims_share_writes_and_only_those_that_do_not_fit_fail(icms, link):
    cluster, claim = link.cluster, (await icms.clusters.ledger(link.cluster.id)).claims[link.instances[0]]
    claims = [icms.clusters.claim(cluster.id, str(number), claim, cluster.gpu("H100")) for number in range(6)]
    outcomes = await asyncio.gather(*claims, return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [type(None)] * 4 + [InsufficientCapacity] * 2

    ledgers = await asyncio.gather(
        *(icms.clusters.change_ledger(cluster.id, lambda it: it.with_next_serial(it.claims)) for _ in range(100))
    )
    assert len({ledger.revision for ledger in ledgers}) == 2
    assert ledgers[-1].serial == ledgers[0].serial + 99


async def test_a_cached_ledger_follows_the_writes_of_another_replica(icms, link):
    id, other = link.instances[0], ClusterStore(icms.keyspace)
    cached = await icms.clusters.ledger(link.cluster.id)
    assert await icms.clusters.ledger(link.cluster.id) is cached
    await other.release(link.cluster.id, id, cached.claims[id])
    assert await icms.claims(link.cluster) == {*link.instances} - {id}
