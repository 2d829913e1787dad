"""Tests of what `icms` reports about a version's instances for its summary."""

from fnplane_contracts.workloads import Failure, InstanceState
from fnplane_icms.fleet.readiness import ReadinessReader


async def readiness(icms, ids):
    await icms.settle(ids)
    reader = ReadinessReader(icms.fleet, icms.clusters, icms.controller.heartbeats, icms.gpu_quotas, icms.clock)
    (workload,) = (await reader.read([ids.version]))[ids.version]
    return workload


async def resize(icms, ids, count):
    workload = await icms.fleet.workload(ids.version, ids.workload)
    await icms.fleet.workloads.replace(workload.changed(wanted=count))
    await icms.settle(ids)


async def test_failure_of_an_instance_that_is_no_longer_desired_is_not_reported(icms):
    cluster = await icms.cluster("a", 3)
    ids = await icms.deploy(3)
    await icms.report_all(cluster, InstanceState.ENDED, Failure(cause="It exited."))
    assert (await readiness(icms, ids)).failure == "It exited."
    await resize(icms, ids, 0)
    await icms.pass_time(700, cluster)
    await resize(icms, ids, 1)
    found = await readiness(icms, ids)
    assert (found.starting, found.failure) == (1, None)


async def test_version_at_zero_names_its_silent_cluster_before_that_counts_as_lost(icms):
    await icms.cluster("a", 1)
    ids = await icms.deploy(0)
    assert (await readiness(icms, ids)).unschedulable is None
    await icms.pass_time(60)
    found = (await readiness(icms, ids)).unschedulable
    assert (found.clusters_silent, found.reason) == (True, "Cluster a has gone silent.")
