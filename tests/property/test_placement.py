"""Property test of instance placement, with two `icms` controllers that share a real database.

Hypothesis generates sequences of deployments, agents' reports and lost clusters.
"""

import asyncio
import tempfile
from collections import Counter
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fnplane_contracts.agents import InstanceReport
from fnplane_contracts.workloads import Failure, InstanceState
from fnplane_core.store.sqlite import SqliteStore
from tests.support.builders import workload_spec
from tests.support.icms_rig import IcmsRig
from tests.support.seeded import examples, seeded

INDEX = st.integers(0, 9)
STEPS = st.one_of(
    st.tuples(st.just("deploy"), st.integers(1, 5), st.sampled_from([1, 2])),
    st.tuples(st.just("resize"), INDEX, st.integers(0, 5)),
    st.tuples(st.just("advance"), INDEX),
    st.tuples(st.just("crash"), INDEX),
    st.tuples(st.just("lose"), INDEX),
)


class PlacementModel:
    """Runs randomly generated operations against `icms`, and checks the placement of instances after each one.

    `held` records the GPUs in use as each cluster's agent would see them. An instance holds its GPUs from when the
    agent is told to run it until the agent reports its end.
    """

    def __init__(self, icms, clusters):
        self.icms, self.clusters, self.rival = icms, clusters, icms.replica()
        self.workloads, self.held = [], {cluster.id: {} for cluster in clusters}

    async def deploy(self, count, gpus):
        wanted = workload_spec(count, instance_type=f"NCP.GPU.H100_{gpus}x")
        self.workloads.append([await self.icms.put(wanted), wanted, gpus])

    async def resize(self, index, count):
        if self.workloads:
            ids, previous, _ = workload = self.workloads[index % len(self.workloads)]
            workload[1] = previous.changed(
                generation=previous.generation + 1, min_instances=count, max_instances=count or 1
            )
            await self.icms.workloads.put(ids.version, ids.workload, workload[1])

    async def advance(self, index):
        cluster = self.clusters[index % len(self.clusters)]
        for id, state in (await self.icms.assigned(cluster)).items():
            await self.report(cluster, id, InstanceState.ENDED if state == "TERMINATING" else InstanceState.RUNNING)

    async def crash(self, index):
        cluster = self.clusters[index % len(self.clusters)]
        for id in list(self.held[cluster.id])[:1]:
            await self.report(cluster, id, InstanceState.ENDED, Failure(cause="It crashed."))

    async def lose(self, index):
        await self.icms.pass_time(150, *(it for n, it in enumerate(self.clusters) if n != index % len(self.clusters)))

    async def report(self, cluster, id, state, failure=None):
        await self.icms.agents.record_report(cluster, id, InstanceReport(state=state, failure=failure))
        if state is InstanceState.ENDED:
            self.held[cluster.id].pop(id, None)

    async def settle_and_check(self):
        self.icms.now += timedelta(seconds=1)
        controllers = (self.icms.controller, self.rival)
        await asyncio.gather(*(self.icms.settle(ids, it) for ids, *_ in self.workloads for it in controllers))
        sizes, cluster_counts = {ids.version: gpus for ids, _, gpus in self.workloads}, Counter()
        for cluster in self.clusters:
            held = self.held[cluster.id]
            for it in (await self.icms.agents.assignments(cluster)).assignments:
                held[it.instance_id] = sizes[it.launch.id]
            assert sum(held.values()) <= cluster.gpu("H100").capacity
            cluster_counts.update(held.keys())
        assert set(cluster_counts.values()) <= {1}


@pytest.mark.slow
@seeded
@settings(max_examples=examples(20))
@given(st.lists(st.integers(2, 5), min_size=1, max_size=3), st.lists(STEPS, min_size=4, max_size=10))
def test_no_cluster_is_given_more_than_it_has_and_no_instance_is_in_two(capacities, steps):
    async def run_steps(store):
        try:
            icms = IcmsRig(store)
            model = PlacementModel(icms, [await icms.cluster(f"c{n}", gpus) for n, gpus in enumerate(capacities)])
            for name, *arguments in [("deploy", 2, 1), *steps]:
                await getattr(model, name)(*arguments)
                await model.settle_and_check()
        finally:
            await store.close()

    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(run_steps(SqliteStore(Path(directory, "store.db"))))
