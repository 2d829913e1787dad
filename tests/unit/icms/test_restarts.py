"""Tests of replacing the instances that a rotated secret has outdated."""

from datetime import timedelta

from fnplane_contracts.agents import InstanceReport, MaintenanceMode
from fnplane_contracts.workloads import Failure, InstanceState
from tests.support.builders import workload_spec

RUNNING, ENDED = InstanceState.RUNNING, InstanceState.ENDED


async def rotate(icms, ids):
    spec = (await icms.view(ids)).spec
    launch = spec.launch.changed(restart_revision=spec.launch.restart_revision + 1)
    await icms.workloads.put(ids.version, ids.workload, spec.changed(generation=spec.generation + 1, launch=launch))


async def states(icms, ids):
    """Run the controller, check that the version would not refuse calls, and describe its instances."""
    view = await icms.view(ids)
    assert not view.stalled
    return " ".join(sorted(f"{'old' if it.outdated else 'new'}:{it.state}" for it in view.instances))


async def advance(icms, cluster, before, after, failure=None):
    for id, state in (await icms.assigned(cluster)).items():
        if state == before:
            await icms.agents.record_report(cluster, id, InstanceReport(state=after, failure=failure))


async def test_with_a_spare_gpu_the_desired_count_stays_ready(icms):
    cluster = await icms.cluster("a", 3)
    await rotate(icms, ids := await icms.deploy(2, on=[cluster]))
    assert await states(icms, ids) == "new:PENDING old:RUNNING old:RUNNING"
    await advance(icms, cluster, "PENDING", RUNNING)
    assert await states(icms, ids) == "new:RUNNING old:RUNNING old:TERMINATING"
    assert (await icms.view(ids)).failure is None
    await advance(icms, cluster, "TERMINATING", ENDED)
    assert await states(icms, ids) == "new:PENDING new:RUNNING old:RUNNING"
    await advance(icms, cluster, "PENDING", RUNNING)
    assert await states(icms, ids) == "new:RUNNING new:RUNNING old:TERMINATING"
    await advance(icms, cluster, "TERMINATING", ENDED)
    assert await states(icms, ids) == "new:RUNNING new:RUNNING"


async def test_without_a_spare_gpu_each_instance_hands_its_gpu_to_its_replacement(icms):
    cluster = await icms.cluster("a", 2)
    await rotate(icms, ids := await icms.deploy(2, on=[cluster]))
    rival = await icms.deploy(1)
    for others in ("old:RUNNING", "new:RUNNING"):
        assert await states(icms, ids) == f"{others} old:TERMINATING"
        await advance(icms, cluster, "TERMINATING", ENDED)
        assert await icms.placements(rival) == ""
        assert await states(icms, ids) == f"new:PENDING {others}"
        await advance(icms, cluster, "PENDING", RUNNING)
    assert await states(icms, ids) == "new:RUNNING new:RUNNING"
    assert len(await icms.claims(cluster)) == 2


async def test_a_failing_replacement_stops_no_other_instance_even_if_its_gpu_is_taken(icms):
    cluster = await icms.cluster("a", 2)
    await rotate(icms, ids := await icms.deploy(2, on=[cluster]))
    await icms.settle(ids)
    await advance(icms, cluster, "TERMINATING", ENDED)
    await icms.settle(ids)
    await advance(icms, cluster, "PENDING", ENDED, Failure(cause="Bad token."))
    assert await states(icms, ids) == "old:RUNNING"
    await icms.deploy(1)
    icms.now += timedelta(seconds=5)
    assert await states(icms, ids) == "old:RUNNING"
    assert (await icms.view(ids)).failure.cause == "Bad token."


async def test_a_failing_extra_instance_is_not_a_shortage_and_a_new_value_is_tried_at_once(icms):
    cluster = await icms.cluster("a", 2)
    await rotate(icms, ids := await icms.deploy(1, on=[cluster]))
    await icms.settle(ids)
    await advance(icms, cluster, "PENDING", ENDED, Failure(cause="Bad token."))
    view = await icms.view(ids)
    assert (await states(icms, ids), view.blocked, view.all_failed) == ("old:RUNNING", 0, False)
    await rotate(icms, ids)
    assert await states(icms, ids) == "new:PENDING old:RUNNING"


async def test_a_workload_is_restarting_until_its_replacement_is_placed_or_has_failed(icms):
    cluster = await icms.cluster("a", 2)
    ids = await icms.deploy(2, on=[cluster])
    assert not (await icms.view(ids)).restarting
    await rotate(icms, ids)
    for before, after in (("TERMINATING", ENDED), ("PENDING", RUNNING), ("TERMINATING", ENDED)):
        assert (await icms.view(ids)).restarting
        await advance(icms, cluster, before, after)
    assert not (await icms.view(ids)).restarting

    await rotate(icms, ids)
    await icms.settle(ids)
    await advance(icms, cluster, "TERMINATING", ENDED)
    await icms.settle(ids)
    await advance(icms, cluster, "PENDING", ENDED, Failure(cause="Bad token."))
    assert not (await icms.view(ids)).restarting


async def test_an_instance_is_kept_if_its_cluster_could_not_replace_it(icms):
    cluster = await icms.cluster("a", 1)
    ids = await icms.deploy(1, on=[cluster])
    await icms.offer(cluster, status=MaintenanceMode.CORDON)
    await rotate(icms, ids)
    assert await states(icms, ids) == "old:RUNNING"
    assert "cordoned" in (await icms.view(ids)).failure.cause


async def test_an_instance_that_is_still_starting_is_replaced_at_once(icms):
    await icms.cluster("a", 2)
    await rotate(icms, ids := await icms.deploy(1))
    assert await states(icms, ids) == "new:PENDING old:TERMINATING"


async def test_the_gpu_is_freed_if_the_deployment_ends_during_the_handover(icms):
    cluster = await icms.cluster("a", 1)
    await rotate(icms, ids := await icms.deploy(1, on=[cluster]))
    assert await states(icms, ids) == "old:TERMINATING"
    await icms.workloads.remove(ids.version, ids.workload)
    await advance(icms, cluster, "TERMINATING", ENDED)
    assert await icms.claims(cluster) == set()


async def test_an_agent_that_would_ignore_secret_variables_gets_no_such_instance(icms):
    cluster, spec = await icms.cluster("a", 1), workload_spec(1)
    ids = await icms.put(spec.changed(launch=spec.launch.changed(secret_environment=["TOKEN"])))
    assert "too old to set secrets" in (await icms.view(ids)).failure.cause
    await icms.offer(cluster, sets_secret_variables=True)
    assert await icms.placements(ids) == "a:PENDING"
