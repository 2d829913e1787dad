"""Tests of placing instances on clusters that other accounts own."""

from uuid import uuid4

import pytest

from fnplane_contracts.accounts import DEFAULT_ACCOUNT
from fnplane_contracts.enums import RuntimeKind
from fnplane_contracts.workloads import InstanceState
from fnplane_core.bus.memory import MemoryBus
from fnplane_core.store import Keyspace, Schema
from fnplane_icms.clusters.sharing import ClusterSharing
from fnplane_icms.clusters.worker_allowlist import WorkerAllowlist
from fnplane_icms.inventory.store import Cluster
from fnplane_icms.schema import SCHEMA
from fnplane_relay.protocol.load import LoadAggregator
from tests.support.builders import workload_spec


async def place(icms, image="process:///srv", **filters):
    wanted = workload_spec(1)
    launch, placement = wanted.launch.changed(image=image), wanted.placement.changed(**filters)
    return await icms.put(wanted.changed(launch=launch, placement=placement))


async def accepted_cluster(icms, owner, gpus):
    return await icms.cluster("prod", gpus, account=owner, approved_accounts=[], consents={"team": True})


@pytest.mark.parametrize("filters", [{"backend": "prod"}, {"clusters": ["prod"]}, {"zones": ["prod"]}])
@pytest.mark.parametrize("owner", ["team", DEFAULT_ACCOUNT])
async def test_cluster_name_never_resolves_to_a_lookalike_of_an_own_or_admin_cluster(icms, filters, owner):
    real, lookalike = await icms.cluster("prod", 1, account=owner), await accepted_cluster(icms, "rival", 8)
    first, second = await place(icms, **filters), await place(icms, **filters)
    assert (await icms.placements(first), await icms.placements(second)) == ("prod:PENDING", "")
    assert (len(await icms.claims(real)), await icms.claims(lookalike)) == (1, set())


async def test_name_shared_by_two_other_accounts_resolves_to_neither(icms):
    await accepted_cluster(icms, "partner", 1)
    assert await icms.placements(await place(icms, backend="prod")) == "prod:PENDING"
    await accepted_cluster(icms, "rival", 8)
    assert "shares the name" in (await icms.view(await place(icms, backend="prod"))).failure.cause


async def test_a_backup_is_neither_kept_nor_used_on_a_cluster_that_was_not_accepted(icms):
    own = await icms.cluster("own", 2)
    offered = await icms.cluster("offered", 2, account="rival", approved_accounts=[])
    await icms.reserve(own, "team", 2)
    await icms.pass_time(150, offered)
    waiting = await icms.view(await icms.deploy(1))
    assert (waiting.instances, waiting.all_failed) == ([], False)
    assert "offered by rival, but this account has not accepted it" in waiting.failure.cause
    assert await icms.placements(await icms.deploy(2, "rival")) == "offered:PENDING offered:PENDING"


@pytest.mark.parametrize(("by_admin", "placed"), [(True, 0), (False, 2)])
async def test_only_an_admins_reservation_keeps_gpus_on_the_cluster_of_another_owner(icms, by_admin, placed):
    shared, made_up = await icms.cluster("shared", 2), await icms.cluster("made-up", 2, account="rival")
    await icms.reserve(made_up, "rival", 2, by_admin=by_admin)
    await icms.offer(made_up, trouble="It says that it is broken.")
    await icms.deploy(2)
    assert len(await icms.claims(shared)) == placed


async def test_an_agent_without_a_firewall_runs_containers_only_for_its_owner(icms):
    cluster = await icms.cluster("a", 4, account="lab", runtimes=[RuntimeKind.DOCKER, RuntimeKind.PROCESS])
    await icms.offer(cluster, firewall_trouble="nft is not installed.")
    container = await place(icms, "example.com/image")
    waiting = await icms.view(container)
    assert "runs containers only for its owner (nft is not installed)" in waiting.failure.cause
    assert not waiting.all_failed
    assert await icms.placements(await place(icms)) == "a:PENDING"
    await icms.offer(cluster)
    assert await icms.placements(container) == "a:PENDING"


async def test_instance_placed_before_consent_was_required_keeps_running_but_no_more_are_placed(icms):
    cluster = await icms.cluster("a", 4, account="lab")
    running = await icms.deploy(1, on=[cluster])
    await icms.clusters.change(cluster.id, approved_accounts=[])
    assert (await icms.placements(running), await icms.placements(await icms.deploy(1))) == ("a:RUNNING", "")
    (claim,) = (await icms.clusters.ledger(cluster.id)).claims.values()
    assert (await icms.clusters.get(cluster.id)).trusts(claim)
    await icms.report_all(cluster, InstanceState.ENDED)
    assert await icms.placements(running) == ""


async def test_the_upgrade_keeps_open_only_the_clusters_of_the_admins_account(icms):
    before = Keyspace(icms.store, Schema("icms", SCHEMA.migrations[:2])).table(Cluster)
    facts = dict.fromkeys(("name", "group_name", "provider", "region", "jwks", "issuer", "agent_version"), "")
    for owner in (DEFAULT_ACCOUNT, "lab"):
        await before.insert(Cluster(id=uuid4(), group_id=uuid4(), account=owner, authorized_accounts=["*"], **facts))
    assert [it.account for it in await icms.clusters.all() if it.is_open_to("team")] == [DEFAULT_ACCOUNT]


async def test_a_deleted_account_leaves_nothing_on_any_cluster(icms):
    named = await icms.cluster("named", 2, authorized_accounts=["gone", "other"])
    everyones = await icms.cluster("everyones", 2, approved_accounts=[], consents={"gone": True})
    await icms.reserve(named, "gone", 1)
    bus = MemoryBus()
    await ClusterSharing(
        icms.clusters, icms.controller, WorkerAllowlist(icms.clusters, bus, LoadAggregator(bus))
    ).remove_account("gone")
    named, everyones = await icms.clusters.get(named.id), await icms.clusters.get(everyones.id)
    assert (named.authorized_accounts, named.approved_accounts) == (["other"], ["other"])
    assert (everyones.is_open_to("gone"), (await icms.clusters.ledger(named.id)).reservations) == (False, [])
