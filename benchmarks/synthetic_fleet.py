"""Simulates a large installation for the scale benchmark.

The store is filled with copies of the records that one real deployment wrote, and fake agents report instances that do
not exist.
"""

import asyncio
import itertools
import random
import ssl
import threading
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from uuid import UUID, uuid4

import httpx2 as httpx

from fnplane_agent.control.assignments import AssignmentPoller
from fnplane_agent.control.heartbeat import ClusterHeartbeat
from fnplane_agent.instances.identity import ClusterLocation
from fnplane_api.versions.store import DeploymentIndex, FunctionOwner, FunctionVersion
from fnplane_contracts.agents import HEARTBEAT_SECONDS, POLL_SECONDS, AgentOffer, InstanceReport
from fnplane_contracts.errors import Unavailable
from fnplane_contracts.workloads import InstanceState
from fnplane_core.clients.icms import IcmsAgentClient
from fnplane_core.clients.registration import HostIdentity
from fnplane_core.clients.transports import ReplicaTransport
from fnplane_core.clock import utc_now
from fnplane_core.identity import tokens
from fnplane_core.loops import Reconciler, background
from fnplane_core.store import Keyspace, bucket_of, revisions
from fnplane_core.store.record import RecordCodec
from fnplane_core.store.sqlite import SqliteStore
from fnplane_icms.fleet.store import InstanceRecord, Workload
from fnplane_icms.inventory.ledger import Ledger
from fnplane_icms.inventory.store import Cluster
from fnplane_launcher.catalog import schema_of
from tests.support.commands import Up
from tests.support.fake_agent import FakeCluster, jwks_of

GPU = {"gpu": "SIM", "instanceType": "T.SIM_1x"}
_STORE_FILE = "store.db"
_SERVICE_BY_RECORD = dict.fromkeys([FunctionVersion, FunctionOwner, DeploymentIndex], "api") | dict.fromkeys(
    [Cluster, Ledger, Workload, InstanceRecord], "icms"
)


@dataclass(frozen=True)
class FleetSize:
    """The numbers of functions, instances and clusters in a simulated installation."""

    functions: int
    """The number of functions, all of which are deployed."""
    warm: int
    """How many of the functions have instances. The others are scaled to zero."""
    instances_each: int
    clusters: int

    def divided_by(self, divisor: int) -> "FleetSize":
        return FleetSize(
            self.functions // divisor, self.warm // divisor, self.instances_each, self.clusters // divisor or 1
        )

    def __str__(self) -> str:
        return f"{self.functions:,} functions, {self.warm * self.instances_each:,} instances, {self.clusters} clusters"


def sample_records(directory: Path) -> dict:
    """Deploy one function to a fake cluster, and return a sample of each kind of record that `fnplane up` stored.

    The benchmark copies these samples to simulate many functions.
    """

    async def read() -> dict:
        store = SqliteStore(up.data_dir / _STORE_FILE)
        records = {
            kind: record
            for kind, service in _SERVICE_BY_RECORD.items()
            async for record in Keyspace(store, schema_of(service)).table(kind).scan()
            if kind is not Cluster or record.name == cluster.name
        }
        await store.close()
        return records

    directory.mkdir()
    with Up(directory) as up:
        cluster = FakeCluster(up.plane, gpu=GPU["gpu"], capacity=256)
        cluster.run()[0].until_status("ACTIVE")
    return asyncio.run(read())


async def fill_store(data_dir: Path, samples: dict, size: FleetSize) -> list[tuple[HostIdentity, AgentOffer]]:
    """Fill a new store with copies of the records in `samples`, to simulate many functions and clusters.

    For each cluster, return the pair of values that its fake agent needs. The first holds the cluster's id and key. The
    second holds the GPUs and runtimes that the agent should report in its heartbeats.
    """
    records, claims, clusters, agents = defaultdict(list), defaultdict(dict), [], []
    for n in range(size.clusters):
        identity, name = HostIdentity(uuid4(), tokens.new_signing_key()), f"sim-{n}"
        fields = {"name": name, "group_name": name, "jwks": jwks_of(identity.key), "seen_at": utc_now()}
        clusters.append(cluster := samples[Cluster].changed(id=identity.cluster_id, **fields))
        agents.append((identity, AgentOffer(agent_version="1", runtimes=cluster.runtimes, gpus=cluster.gpus)))
    cluster_cycle, (claim,) = itertools.cycle(clusters), samples[Ledger].claims.values()
    for n in range(size.functions):
        count = size.instances_each if n < size.warm else 0
        *_, workload = copies = _deployed_function_records(samples, count)
        for record in copies:
            records[type(record)].append(record)
        for slot, host_cluster in zip(range(count), cluster_cycle, strict=False):
            placement = {"workload_id": workload.id, "slot": slot}
            instance = samples[InstanceRecord].changed(
                cluster_id=host_cluster.id, backend=host_cluster.name, location=host_cluster.name, **placement
            )
            records[InstanceRecord].append(instance)
            claims[host_cluster.id][instance.id] = claim.changed(version_id=workload.version_id, **placement)
    records[Cluster] = clusters
    records[Ledger] = [
        Ledger(cluster_id=id, serial=len(cluster_claims), claims=cluster_claims)
        for id, cluster_claims in claims.items()
    ]
    data_dir.mkdir(mode=0o700, parents=True)
    store = SqliteStore(data_dir / _STORE_FILE)
    for kind, service in _SERVICE_BY_RECORD.items():
        await Keyspace(store, schema_of(service)).migrate()
        codec = RecordCodec(service, kind)
        await store.load(
            codec.layout, [codec.encode(row.changed(revision=revisions.next_revision())) for row in records[kind]]
        )
    await store.close()
    return agents


def _deployed_function_records(
    samples: dict, count: int
) -> tuple[FunctionVersion, FunctionOwner, DeploymentIndex, Workload]:
    """Return the records of one new deployed function that wants `count` instances."""
    function_id, version_id, deployment_id, workload_id = (uuid4() for _ in range(4))
    ids, bounds = {"function_id": function_id, "version_id": version_id}, {"min_instances": count, "max_instances": 100}
    deployment, spec = samples[FunctionVersion].deployment, samples[Workload].spec
    specs = [deployment.specs[0].changed(gpu_specification_id=workload_id, **bounds)]
    deployment = deployment.changed(id=deployment_id, specs=specs)
    spec = spec.changed(
        deployment_id=deployment_id, launch=spec.launch.changed(function_id=function_id, id=version_id), **bounds
    )
    return (
        samples[FunctionVersion].changed(function_id=function_id, id=version_id, deployment=deployment),
        samples[FunctionOwner].changed(function_id=function_id),
        samples[DeploymentIndex].changed(
            bucket=bucket_of(deployment_id), deployment_id=deployment_id, workload_ids=[workload_id], **ids
        ),
        samples[Workload].changed(
            bucket=bucket_of(version_id), version_id=version_id, id=workload_id, spec=spec, wanted=count
        ),
    )


class FakeAgents:
    """Fake cluster agents. Told to start or stop an instance, they immediately report success and run nothing.

    The agents run only inside `with agents.running(url)`, and they ask for work only while `polling` is true.

    They send heartbeats and poll the control plane for work as often as real agents do, and through the same code.
    """

    def __init__(self, offers: list[tuple[HostIdentity, AgentOffer]]) -> None:
        self.polling = False
        """Whether the agents poll the control plane for instances to start or stop.

        While this is False, they only send heartbeats.
        """
        self.have_polled: set[UUID] = set()
        self.failures = 0
        self._offers = offers
        self._trust = ssl.create_default_context()

    @property
    def all_have_polled(self) -> bool:
        return len(self.have_polled) == len(self._offers)

    @contextmanager
    def running(self, url: str):
        """Run the fake agents in a background thread during a `with` block, against the control plane at `url`."""
        stop = threading.Event()

        async def run() -> None:
            async with background(*(self._run_agent(url, *agent) for agent in self._offers)):
                await asyncio.to_thread(stop.wait)

        thread = threading.Thread(target=asyncio.run, args=[run()])
        thread.start()
        try:
            yield self
        finally:
            stop.set()
            thread.join()

    async def _run_agent(self, url: str, identity: HostIdentity, offer: AgentOffer) -> None:
        async def get_offer(_) -> AgentOffer:
            return offer

        async def poll(cluster_id: UUID) -> None:
            try:
                await _complete_assignments(poller)
                self.have_polled.add(cluster_id)
            except Unavailable:
                self.failures += 1

        async def due() -> list[UUID]:
            return await poller.due_clusters() if self.polling else []

        transport = ReplicaTransport([url], httpx.AsyncHTTPTransport(verify=self._trust))
        async with httpx.AsyncClient(transport=transport, timeout=None, trust_env=False) as http:
            id, icms = identity.cluster_id, IcmsAgentClient(http, identity.token)
            poller = AssignmentPoller(id, icms)
            heartbeat = ClusterHeartbeat(id, icms, poller, SimpleNamespace(offer=get_offer), offer.status)
            heartbeat.set_location(ClusterLocation())
            await asyncio.sleep(random.uniform(0, HEARTBEAT_SECONDS))
            await asyncio.gather(
                heartbeat.loop.run(), Reconciler("Polling", poll, due, every=POLL_SECONDS, workers=1).run()
            )


async def _complete_assignments(poller: AssignmentPoller) -> None:
    """Report each pending instance as running, and each terminating instance as ended."""
    next_states = {InstanceState.PENDING: InstanceState.RUNNING, InstanceState.TERMINATING: InstanceState.ENDED}
    for assignment in (await poller.read()).assignments:
        if state := next_states.get(assignment.state):
            await poller.report(assignment.instance_id, InstanceReport(state=state))
