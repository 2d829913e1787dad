"""Who an agent is, what its cluster should run, and what it says has happened."""

from uuid import UUID

from fnplane_core.clients.agent_link import Assignment, Assignments, Offer, Report
from fnplane_core.clock import Clock
from fnplane_core.errors import NotFound, Unauthenticated
from fnplane_core.identity import tokens
from fnplane_core.identity.clusters import AGENT_SUBJECT, AUDIENCE_PREFIX
from fnplane_core.store import bucket_of
from fnplane_core.workloads import InstanceState, Launch, WorkloadSpec
from fnplane_icms.clusters.store import Claim, Cluster, ClusterStore
from fnplane_icms.fleet import model
from fnplane_icms.fleet.controller import Controller
from fnplane_icms.fleet.store import FleetStore, Instance

_EVENTS = {
    InstanceState.STARTING: ("Started", "Waiting for its health check to pass."),
    InstanceState.RUNNING: ("Ready", "Its health check passes, and it takes calls."),
    InstanceState.UNHEALTHY: ("Unhealthy", "Its health check fails, so it gets no new calls."),
    InstanceState.TERMINATING: ("Terminating", "Draining and stopping, as its agent is shutting down."),
    InstanceState.ENDED: ("Stopped", "It is gone, and its GPUs are free."),
}


def verify_agent(token: str, cluster: Cluster | None) -> Cluster:
    """The keys are those registered for the cluster. They are never fetched, and many clusters may share an issuer."""
    if cluster is None:
        raise Unauthenticated("There is no such cluster. Register it again.")
    keys = tokens.parse_key_set(cluster.jwks)
    claims = tokens.verify(token, keys, issuer=cluster.issuer, audience=f"{AUDIENCE_PREFIX}{cluster.id}")
    if claims["sub"] != AGENT_SUBJECT:
        raise Unauthenticated(f"The token's subject must be {AGENT_SUBJECT}.")
    return cluster


class Agents:
    def __init__(self, clusters: ClusterStore, fleet: FleetStore, controller: Controller, clock: Clock) -> None:
        self._clusters = clusters
        self._fleet = fleet
        self._controller = controller
        self._clock = clock

    async def authenticate(self, token: str, cluster_id: UUID) -> Cluster:
        return verify_agent(token, await self._clusters.get(cluster_id))

    async def offer(self, cluster: Cluster, offer: Offer) -> None:
        await self._clusters.change(
            cluster.id,
            agent_version=offer.agent_version,
            runtimes=offer.runtimes,
            gpus=offer.gpus,
            seen_at=self._clock(),
        )
        self._controller.room_changed()

    async def assignments(self, cluster: Cluster) -> Assignments:
        ledger = await self._clusters.ledger(cluster.id)
        assignments = []
        specs: dict[UUID, WorkloadSpec | None] = {}
        states: dict[str, InstanceState] = {}
        for id, claim in ledger.claims.items():
            if claim.workload_id not in specs:
                specs[claim.workload_id] = await self._spec(claim)
                records = await self._fleet.instances.list(claim.workload_id)
                states |= {record.id: record.state for record in records if record.cluster_id == cluster.id}
            if (spec := specs[claim.workload_id]) and states.get(id, InstanceState.ENDED) is not InstanceState.ENDED:
                assignments.append(
                    Assignment(
                        instance_id=id,
                        state=states[id],
                        launch=spec.launch,
                        gpu=claim.gpu,
                        gpu_count=claim.gpu_count,
                        instance_type=claim.instance_type,
                    )
                )
        return Assignments(
            serial=ledger.serial, backend=cluster.group_name, region=cluster.region, assignments=assignments
        )

    async def report(self, cluster: Cluster, instance_id: str, report: Report) -> None:
        """A report of an instance that is not, or no longer, this cluster's changes nothing."""
        claim = (await self._clusters.ledger(cluster.id)).claims.get(instance_id)
        if claim is None:
            return
        while True:
            before = await self._fleet.instances.get(claim.workload_id, claim.slot)
            if before is None or before.id != instance_id or before.cluster_id != cluster.id:
                return
            after = model.after_report(before, report, self._clock())
            if after == before or await self._fleet.instances.replace(after):
                break
        if after != before:
            await self._controller.note(claim.version_id, instance_id, *_describe(after))
        if after.state is InstanceState.ENDED:
            await self._clusters.release(cluster.id, instance_id, claim)
            self._controller.room_changed()
        if not after.counts:
            self._controller.loop.wake(claim.version_id)
        if spec := await self._spec(claim):
            self._controller.announce(spec)

    async def write_off(self, cluster: Cluster) -> None:
        """Take the instances of a silent cluster to have ended, as its agent will never say so."""
        if not cluster.is_connected(self._clock()):
            for instance_id in (await self._clusters.ledger(cluster.id)).claims:
                await self.report(cluster, instance_id, Report(state=InstanceState.ENDED))

    async def launch_of(self, cluster: Cluster, instance_id: str) -> Launch:
        claim = (await self._clusters.ledger(cluster.id)).claims.get(instance_id)
        if claim and (spec := await self._spec(claim)):
            return spec.launch
        raise NotFound(f"Cluster {cluster.name} has no instance {instance_id}.")

    async def _spec(self, claim: Claim) -> WorkloadSpec | None:
        workload = await self._fleet.workloads.get(bucket_of(claim.version_id), claim.version_id, claim.workload_id)
        return workload.spec if workload else None


def _describe(instance: Instance) -> tuple[str, str]:
    if instance.state is not InstanceState.ENDED or instance.failure is None:
        return _EVENTS[instance.state]
    wait = (instance.retry_at - instance.updated_at).total_seconds() if instance.retry_at else 0
    cause = f"{instance.failure.cause} Backing off for {wait:.0f} s." if wait else instance.failure.cause
    return "Failed", str(instance.failure.changed(cause=cause))
