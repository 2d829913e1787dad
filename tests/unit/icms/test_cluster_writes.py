"""Tests of whether changing a cluster revokes the signed tokens (assertions) of its instances.

They cover a deletion that fails halfway, a key replacement that loses a race, and an account that loses its access to
the cluster.
"""

import pytest

from fnplane_contracts.assertions import AssertionOrigin
from fnplane_contracts.errors import Conflict, Unavailable
from fnplane_contracts.workloads import InstanceState
from fnplane_core.bus.memory import MemoryBus
from fnplane_core.identity import tokens
from fnplane_core.identity.clusters import ClusterKeys
from fnplane_icms.agents.revocation import check_assertion
from fnplane_icms.clusters.service import ClusterService
from fnplane_icms.clusters.worker_allowlist import WorkerAllowlist
from fnplane_relay.protocol.load import LoadAggregator
from tests.support.fake_agent import jwks_of


async def is_revoked(icms, cluster, **origin):
    return (
        await check_assertion(AssertionOrigin(cluster_id=cluster.id, key_generation=0, **origin), icms.clusters)
    ).revoked


async def test_instance_placed_before_consent_was_required_keeps_its_assertions_until_it_ends(icms):
    cluster = await icms.cluster("a", 1, account="lab")
    running = await icms.deploy(1, on=[cluster])
    await icms.clusters.change(cluster.id, approved_accounts=[])
    (instance_id,) = await icms.claims(cluster)
    assert not await is_revoked(icms, cluster, account="team", instance_id=instance_id)
    await icms.report_all(cluster, InstanceState.ENDED)
    await icms.settle(running)
    assert await is_revoked(icms, cluster, account="team", instance_id=instance_id)


async def test_a_deletion_that_fails_halfway_never_gives_the_id_to_the_next_cluster(icms, monkeypatch):
    old, delete = await icms.cluster("a", 1), icms.store.delete

    async def delete_and_fail(*arguments, **options):
        await delete(*arguments, **options)
        raise Unavailable("It timed out.")

    monkeypatch.setattr(icms.store, "delete", delete_and_fail)
    while await icms.clusters.get(old.id):
        with pytest.raises(Unavailable):
            await icms.clusters.remove(old)
    assert (await icms.cluster("a", 1)).id != old.id
    assert await is_revoked(icms, old)


async def test_a_key_replacement_that_loses_a_race_revokes_nothing(icms, monkeypatch):
    old, new = (jwks_of(tokens.new_signing_key()) for _ in range(2))
    cluster = await icms.cluster("a", 1, jwks=old, issuer="urn:a")
    running, replace, bus = await icms.deploy(1, on=[cluster]), icms.store.replace, MemoryBus()

    async def replace_after_a_rival(*arguments, **options):
        monkeypatch.setattr(icms.store, "replace", replace)
        await icms.cluster("rival", 1, jwks=new)
        return await replace(*arguments, **options)

    monkeypatch.setattr(icms.store, "replace", replace_after_a_rival)
    clusters = ClusterService(
        icms.clusters, icms.controller, WorkerAllowlist(icms.clusters, bus, LoadAggregator(bus)), icms.clock
    )
    with pytest.raises(Conflict):
        await clusters.replace_keys(cluster, ClusterKeys(jwks=new), by_agent=False)
    after = await icms.clusters.get(cluster.id)
    assert (after.jwks, after.status, await icms.placements(running)) == (old, "READY", "a:RUNNING")
    assert not await is_revoked(icms, cluster)
