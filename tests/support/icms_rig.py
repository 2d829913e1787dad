"""Runs `icms` in process on a real store, with a manual clock. The test acts as the agents."""

from datetime import timedelta
from types import SimpleNamespace
from uuid import uuid4

from fnplane_agent.gpus import GpuInventory, fake_devices
from fnplane_contracts.agents import AgentOffer, InstanceReport
from fnplane_contracts.enums import RuntimeKind
from fnplane_contracts.workloads import InstanceState
from fnplane_core.bus.memory import MemoryBus
from fnplane_core.store import Keyspace
from fnplane_icms.agents.liveness import LivenessMonitor
from fnplane_icms.agents.service import AgentService
from fnplane_icms.fleet.controller import InstanceController
from fnplane_icms.fleet.gpu_quotas import GpuQuotas
from fnplane_icms.fleet.service import WorkloadService
from fnplane_icms.fleet.store import FleetStore
from fnplane_icms.inventory.store import Cluster, ClusterStore
from fnplane_icms.reservations.schemas import NewReservation
from fnplane_icms.reservations.service import ReservationService
from fnplane_icms.schema import SCHEMA
from fnplane_relay.protocol.load import LoadAggregator
from tests.support.builders import NOW, workload_spec


class IcmsRig:
    """The services and stores of `icms`, wired together, with shortcuts for common steps.

    No background loop runs. The controller acts only when a test calls `settle()`, or a method that calls it, such as
    `deploy()` or `view()`. The clock moves only when the test moves it.
    """

    def __init__(self, store):
        self.now, self.store = NOW, store
        self.stepped = timedelta(0)
        self.keyspace = Keyspace(store, SCHEMA)
        self.clusters, self.fleet = ClusterStore(self.keyspace), FleetStore(self.keyspace)
        self.gpu_quotas = GpuQuotas(self.keyspace, self.clusters)
        self.controller = self.replica()
        self.workloads = WorkloadService(self.fleet, self.clusters, self.controller, self.clock)
        self.agents = AgentService(self.clusters, self.fleet, self.controller, self.clock)
        self.liveness = LivenessMonitor(self.clusters, self.controller, timedelta(seconds=120))

    def clock(self):
        return self.now

    def monotonic(self):
        return (self.now - self.stepped - NOW).total_seconds()

    def step_clock(self, by):
        """Make the wall clock jump while the monotonic clock stands still.

        To simulate time passing on both clocks, add to `self.now` instead.
        """
        self.now += by
        self.stepped += by

    def replica(self, clock=None):
        """Return a new controller on the same store, as another replica would have."""
        bus = MemoryBus()
        return InstanceController(
            self.fleet,
            self.clusters,
            self.gpu_quotas,
            bus,
            LoadAggregator(bus),
            clock or self.clock,
            monotonic=self.monotonic,
        )

    async def cluster(self, name, gpus, **fields):
        """Register a cluster with this many H100s, open to every account unless `fields` says otherwise."""
        defaults = {"group_id": uuid4(), "group_name": name, "provider": "NCP", "region": "r", "jwks": "", "issuer": ""}
        offer = {"runtimes": [RuntimeKind.PROCESS], "gpus": GpuInventory(fake_devices({"H100": gpus})).offer()}
        cluster = Cluster(
            id=uuid4(), account="team", name=name, agent_version="1", seen_at=self.now, **defaults, **offer
        )
        access = dict.fromkeys(("authorized_accounts", "approved_accounts"), fields.get("authorized_accounts", ["*"]))
        return await self.clusters.add(cluster.changed(**access | fields))

    async def offer(self, cluster, **fields):
        offer = AgentOffer(agent_version="1", runtimes=cluster.runtimes, gpus=cluster.gpus, **fields)
        await self.agents.record_offer(await self.clusters.get(cluster.id), offer)

    async def reserve(self, cluster, account, count, *, by_admin=True, **fields):
        request = NewReservation(nca_id=account, gpu_type="H100", reserved_gpu_count=count, **fields)
        return await ReservationService(self.clusters, self.controller, self.clock).add(
            cluster, request, by_admin=by_admin
        )

    async def deploy(self, count, account="team", *, on=()):
        """Deploy a new version with `count` instances, and return the ids of the version and its workload.

        Every instance on the clusters in `on` is then reported as running, including those of earlier deployments.
        """
        wanted = workload_spec(count)
        ids = await self.put(wanted.changed(launch=wanted.launch.changed(account=account)))
        await self.settle(ids)
        for cluster in on:
            await self.report_all(cluster, InstanceState.RUNNING)
        return ids

    async def view(self, ids):
        await self.settle(ids)
        (view,) = await self.workloads.fleet(ids.version)
        return view

    async def placements(self, ids):
        """Run the controller, and return each instance's cluster and state as sorted text: "a:RUNNING b:PENDING"."""
        return " ".join(sorted(f"{it.location}:{it.state}" for it in (await self.view(ids)).instances))

    async def pass_time(self, seconds, *heartbeating):
        """Advance the clock by `seconds`, rounded down to whole steps of ten seconds.

        After each step, the clusters in `heartbeating` send a heartbeat, and `icms` checks for clusters that have gone
        silent.
        """
        for _ in range(seconds // 10):
            self.now += timedelta(seconds=10)
            for cluster in heartbeating:
                await self.liveness.record_heartbeat(await self.clusters.get(cluster.id))
            await self.liveness.check()

    async def put(self, spec):
        ids = SimpleNamespace(version=spec.launch.id, workload=uuid4())
        await self.workloads.put(ids.version, ids.workload, spec)
        return ids

    async def settle(self, ids, controller=None):
        """Reconcile a version until the controller no longer asks for an immediate rerun."""
        while await (controller or self.controller).reconcile(ids.version) == 0:
            pass

    async def assigned(self, cluster):
        return {each.instance_id: each.state for each in (await self.agents.assignments(cluster)).assignments}

    async def claims(self, cluster):
        return set((await self.clusters.ledger(cluster.id)).claims)

    async def report_all(self, cluster, state, failure=None):
        for id in await self.assigned(cluster):
            await self.agents.record_report(cluster, id, InstanceReport(state=state, failure=failure))
