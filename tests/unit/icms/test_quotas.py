"""Tests of the GPU quota in `icms`.

They also check that quota reserved by a crashed request expires, and that paging through the audit log works across its
database partitions.
"""

import asyncio
from datetime import timedelta

import pytest

from fnplane_contracts.audit import AuditLogEntry, AuditQuery
from fnplane_contracts.clusters import GpuLimit
from fnplane_contracts.errors import Invalid
from fnplane_contracts.workloads import InstanceState
from fnplane_core.clock import utc_now
from fnplane_core.service.audit_log import AuditLog
from fnplane_core.store.quota import Quota, QuotaUse
from tests.support.builders import NOW, workload_spec


async def test_racing_controllers_fill_the_gpu_quota_exactly_across_clusters(icms):
    clusters = [await icms.cluster(name, 8) for name in "abc"]
    await icms.gpu_quotas.set("team", GpuLimit(serial=1, gpus=5))
    workloads = [await icms.put(workload_spec(2)) for _ in range(8)]
    await asyncio.gather(*(icms.settle(ids, icms.replica()) for ids in workloads for _ in range(2)))
    assert len({id for cluster in clusters for id in await icms.claims(cluster)}) == 5
    assert "RUNNING" in await icms.placements(await icms.deploy(1, "other", on=clusters))


async def test_an_instance_counts_until_it_is_gone_and_a_late_limit_is_ignored(icms):
    cluster = await icms.cluster("a", 8)
    earlier = await icms.deploy(2, on=[cluster])
    await icms.gpu_quotas.set("team", GpuLimit(serial=2, gpus=1))
    await icms.gpu_quotas.set("team", GpuLimit(serial=1, gpus=None))
    assert await icms.placements(earlier) == "a:RUNNING a:RUNNING"

    await icms.workloads.remove(earlier.version, earlier.workload)
    await icms.settle(earlier)
    later = await icms.deploy(1)
    view = await icms.view(later)
    assert ("holds 2 of the 1 GPUs" in view.failure.cause, view.all_failed) == (True, False)
    await icms.report_all(cluster, InstanceState.ENDED)
    assert await icms.placements(later) == "a:PENDING"


async def test_cpu_instances_do_not_count_against_the_gpu_quota(icms):
    await icms.cluster("a", 8)
    await icms.gpu_quotas.set("team", GpuLimit(serial=1, gpus=1))
    on_gpu = workload_spec(2)
    on_cpu = await icms.put(on_gpu.changed(placement=on_gpu.placement.changed(gpu="CPU", instance_type="NCP.CPU_1x")))
    assert await icms.placements(on_cpu) == "a:PENDING a:PENDING"
    assert await icms.placements(await icms.deploy(2)) == "a:PENDING"


async def test_an_account_at_its_quota_gets_a_lost_clusters_instances_replaced_and_no_more(icms):
    first = await icms.cluster("a", 8)
    await icms.gpu_quotas.set("team", GpuLimit(serial=1, gpus=1))
    ids = await icms.deploy(1, on=[first])
    await icms.pass_time(160, await icms.cluster("b", 8))
    assert await icms.placements(await icms.deploy(1)) == ""
    assert await icms.placements(ids) == "a:UNHEALTHY b:PENDING"


async def test_quota_claim_of_a_crashed_request_expires(icms):
    quota = Quota(icms.keyspace, "things")
    await quota.claim("team", "crashed", QuotaUse(since=NOW), 1)

    async def stored():
        return set()

    with pytest.raises(Invalid, match="things allowed: 1"):
        async with quota.admitting("team", "soon", QuotaUse(since=NOW + timedelta(seconds=30)), 1, stored):
            pass
    async with quota.admitting("team", "later", QuotaUse(since=NOW + timedelta(seconds=61)), 1, stored):
        assert set((await quota.ledger("team")).uses) == {"later"}
    assert not (await quota.ledger("team")).uses


async def test_audit_entries_are_paged_across_their_buckets_and_expire(icms):
    audit_log, now = AuditLog(icms.keyspace, "icms", timedelta(days=2)), utc_now()
    fields = dict.fromkeys(("nca_id", "subject", "subject_nca_id", "service", "operation", "method"), "team")
    for hours in (0, 1, 2, 30, 49):
        time = now - timedelta(hours=hours)
        entry = AuditLogEntry(id=f"{int(time.timestamp())}000000000-00000000", time=time, path=str(hours), **fields)
        await audit_log.begin("team", entry)
    first = await audit_log.newest("team", AuditQuery(limit=2))
    rest = await audit_log.newest("team", AuditQuery(cursor=first[-1].id))
    assert ([it.path for it in first], [it.path for it in rest]) == (["0", "1"], ["2", "30"])
