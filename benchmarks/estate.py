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

import httpx

from fnplane.catalog import schema_of
from fnplane.hosts import HostIdentity
from fnplane_agent.heartbeat import Heartbeat
from fnplane_agent.identity import Location
from fnplane_agent.roster import Roster
from fnplane_api.store import FunctionOwner, Rollout, Version
from fnplane_core.clients.agent_link import HEARTBEAT_SECONDS, POLL_SECONDS, AgentLink, Offer, Report
from fnplane_core.clients.replicas import Replicas
from fnplane_core.clock import utc_now
from fnplane_core.errors import Unavailable
from fnplane_core.identity import tokens
from fnplane_core.loops import Loop, background
from fnplane_core.store import Keyspace, bucket_of, revisions
from fnplane_core.store.record import Codec
from fnplane_core.store.sqlite import SqliteStore
from fnplane_core.workloads import InstanceState
from fnplane_icms.clusters.ledger import Ledger
from fnplane_icms.clusters.store import Cluster
from fnplane_icms.fleet.store import Instance, Workload
from tests.e2e.commands import Up
from tests.e2e.played import PlayedCluster, jwks_of

GPU = {"gpu": "SIM", "instanceType": "T.SIM_1x"}
_STORE = "store.db"
_OWNERS = dict.fromkeys([Version, FunctionOwner, Rollout], "api") | dict.fromkeys(
    [Cluster, Ledger, Workload, Instance], "icms"
)


@dataclass(frozen=True)
class Size:
    """The numbers of functions, instances and clusters in a simulated installation."""

    functions: int
    """The number of functions, all of which are deployed."""
    warm: int
    """How many of the functions have instances. The others are scaled to zero."""
    instances_each: int
    clusters: int

    def over(self, divisor: int) -> "Size":
        return Size(self.functions // divisor, self.warm // divisor, self.instances_each, self.clusters // divisor or 1)

    def __str__(self) -> str:
        return f"{self.functions:,} functions, {self.warm * self.instances_each:,} instances, {self.clusters} clusters"


def specimens(directory: Path) -> dict:
    """Return one record of each class, as a real control plane stores them for a function with a running instance."""

    async def read() -> dict:
        store = SqliteStore(up.data_dir / _STORE)
        found = {
            kind: record
            for kind, service in _OWNERS.items()
            async for record in Keyspace(store, schema_of(service)).table(kind).scan()
            if kind is not Cluster or record.name == cluster.name
        }
        await store.close()
        return found

    directory.mkdir()
    with Up(directory) as up:
        cluster = PlayedCluster(up.plane, gpu=GPU["gpu"], capacity=256)
        cluster.run()[0].until_status("ACTIVE")
    return asyncio.run(read())


async def fill(data_dir: Path, specimen: dict, size: Size) -> list[tuple[HostIdentity, Offer]]:
    """Fill a new store with copies of the sample records, and return each cluster's agent identity and offer."""
    records, claims, clusters, agents = defaultdict(list), defaultdict(dict), [], []
    for n in range(size.clusters):
        identity, name = HostIdentity(uuid4(), tokens.new_signing_key()), f"sim-{n}"
        fields = {"name": name, "group_name": name, "jwks": jwks_of(identity.key), "seen_at": utc_now()}
        clusters.append(cluster := specimen[Cluster].changed(id=identity.cluster_id, **fields))
        agents.append((identity, Offer(agent_version="1", runtimes=cluster.runtimes, gpus=cluster.gpus)))
    homes, (claim,) = itertools.cycle(clusters), specimen[Ledger].claims.values()
    for n in range(size.functions):
        count = size.instances_each if n < size.warm else 0
        *_, workload = copies = _deployed(specimen, count)
        for record in copies:
            records[type(record)].append(record)
        for slot, home in zip(range(count), homes, strict=False):
            place = {"workload_id": workload.id, "slot": slot}
            instance = specimen[Instance].changed(cluster_id=home.id, backend=home.name, location=home.name, **place)
            records[Instance].append(instance)
            claims[home.id][instance.id] = claim.changed(version_id=workload.version_id, **place)
    records[Cluster] = clusters
    records[Ledger] = [Ledger(cluster_id=id, serial=len(held), claims=held) for id, held in claims.items()]
    data_dir.mkdir(mode=0o700, parents=True)
    store = SqliteStore(data_dir / _STORE)
    for kind, service in _OWNERS.items():
        await Keyspace(store, schema_of(service)).migrate()
        codec = Codec(service, kind)
        await store.load(codec.layout, [codec.encode(it.changed(revision=revisions.after())) for it in records[kind]])
    await store.close()
    return agents


def _deployed(specimen: dict, count: int) -> tuple[Version, FunctionOwner, Rollout, Workload]:
    """Return the records of one new deployed function that wants `count` instances."""
    function_id, version_id, deployment_id, workload_id = (uuid4() for _ in range(4))
    ids, bounds = {"function_id": function_id, "version_id": version_id}, {"min_instances": count, "max_instances": 100}
    deployment, spec = specimen[Version].deployment, specimen[Workload].spec
    specs = [deployment.specs[0].changed(gpu_specification_id=workload_id, **bounds)]
    deployment = deployment.changed(id=deployment_id, specs=specs)
    spec = spec.changed(deployment_id=deployment_id, launch=spec.launch.changed(**ids), **bounds)
    return (
        specimen[Version].changed(function_id=function_id, id=version_id, deployment=deployment),
        specimen[FunctionOwner].changed(function_id=function_id),
        specimen[Rollout].changed(
            bucket=bucket_of(deployment_id), deployment_id=deployment_id, workload_ids=[workload_id], **ids
        ),
        specimen[Workload].changed(
            bucket=bucket_of(version_id), version_id=version_id, id=workload_id, spec=spec, wanted=count
        ),
    )


class Agents:
    """Fake agents that run no instances, and report every assignment as done at once.

    They send heartbeats and poll as often as real agents, and through the same code.
    """

    def __init__(self, offers: list[tuple[HostIdentity, Offer]]) -> None:
        self.polling = False
        """Whether the agents poll for assignments. While this is False, they only send heartbeats."""
        self.have_polled: set[UUID] = set()
        self.failures = 0
        self._offers = offers
        self._trust = ssl.create_default_context()

    @property
    def all_have_polled(self) -> bool:
        return len(self.have_polled) == len(self._offers)

    @contextmanager
    def running(self, url: str):
        """Run the agents against the control plane at `url`, in a background thread."""
        stop = threading.Event()

        async def run() -> None:
            async with background(*(self._agent(url, *each) for each in self._offers)):
                await asyncio.to_thread(stop.wait)

        thread = threading.Thread(target=asyncio.run, args=[run()])
        thread.start()
        try:
            yield self
        finally:
            stop.set()
            thread.join()

    async def _agent(self, url: str, identity: HostIdentity, offer: Offer) -> None:
        async def offered(_) -> Offer:
            return offer

        async def obey(cluster_id: UUID) -> None:
            try:
                await _obey(roster)
                self.have_polled.add(cluster_id)
            except Unavailable:
                self.failures += 1

        async def due() -> list[UUID]:
            return await roster.due() if self.polling else []

        transport = Replicas([url], httpx.AsyncHTTPTransport(verify=self._trust))
        async with httpx.AsyncClient(transport=transport, timeout=None, trust_env=False) as http:
            id, link = identity.cluster_id, AgentLink(http, identity.token)
            roster = Roster(id, link)
            heartbeat = Heartbeat(id, link, roster, SimpleNamespace(offer=offered), offer.status)
            heartbeat.locate(Location())
            await asyncio.sleep(random.uniform(0, HEARTBEAT_SECONDS))
            await asyncio.gather(heartbeat.loop.run(), Loop("Polling", obey, due, every=POLL_SECONDS, workers=1).run())


async def _obey(roster: Roster) -> None:
    """Report each pending instance as running, and each terminating instance as ended."""
    done = {InstanceState.PENDING: InstanceState.RUNNING, InstanceState.TERMINATING: InstanceState.ENDED}
    for assignment in (await roster.read()).assignments:
        if state := done.get(assignment.state):
            await roster.report(assignment.instance_id, Report(state=state))
