"""Applies what agents report: their cluster's capacity, and their instances' states and events."""

from datetime import UTC, timedelta

from fnplane_core.clients.agent_link import Offer, Report, RuntimeEvent
from fnplane_core.clock import Clock
from fnplane_core.errors import NotFound
from fnplane_core.workloads import Event, InstanceState, Launch, WorkloadSpec
from fnplane_icms.agents.assignments import Assigner
from fnplane_icms.clusters.ledger import Claim
from fnplane_icms.clusters.store import Cluster, ClusterStore
from fnplane_icms.fleet import model
from fnplane_icms.fleet.controller import Controller
from fnplane_icms.fleet.store import EVENT_DAYS, FleetStore, Instance

_MOST_RUNTIME_EVENTS = 200
_EVENTS = {
    InstanceState.STARTING: ("Started", "Waiting for its health check to pass."),
    InstanceState.RUNNING: ("Ready", "Its health check passes, and it takes calls."),
    InstanceState.UNHEALTHY: ("Unhealthy", "Its health check fails, so it gets no new calls."),
    InstanceState.TERMINATING: (
        "Terminating",
        "Draining and stopping, as its agent is shutting down or its pod is evicted.",
    ),
    InstanceState.ENDED: ("Stopped", "It is gone, and its GPUs are free."),
}


class Agents:
    def __init__(self, clusters: ClusterStore, fleet: FleetStore, controller: Controller, clock: Clock) -> None:
        self._clusters = clusters
        self._fleet = fleet
        self._controller = controller
        self._clock = clock
        self.assignments = Assigner(clusters, fleet, controller).assignments

    async def offer(self, cluster: Cluster, offer: Offer) -> None:
        # An agent that reports an error may not know its GPUs and runtimes. Keep the stored ones, so that deployments
        # are not judged impossible to place.
        known = cluster if offer.trouble else offer

        def record(stored: Cluster) -> Cluster:
            return self._controller.heartbeats.renewed(stored).changed(
                agent_version=offer.agent_version,
                runtimes=offer.runtimes or known.runtimes,
                gpus=offer.gpus or known.gpus,
                willingness=offer.status,
                trouble=offer.trouble or None,
                firewall_trouble=offer.firewall_trouble or None,
                offered_attributes=offer.attributes,
                volumes=offer.volumes,
                k8s_version=offer.k8s_version or known.k8s_version,
            )

        offered = await self._clusters.update_as_agent(cluster, record)
        if offered.willingness is not cluster.willingness:
            await self._controller.cluster_changed(cluster.id)
        elif offered.changed(seen_at=cluster.seen_at, revision=cluster.revision) != cluster:
            self._controller.room_changed()

    async def report(self, cluster: Cluster, instance_id: str, report: Report) -> None:
        """Apply an agent's report of an instance's state.

        Ignore it if the instance is not, or no longer, on this cluster.
        """
        claim = (await self._clusters.ledger(cluster.id)).claims.get(instance_id)
        if claim is None:
            return
        spec = await self._spec(claim)
        after_report = model.after_task_report if spec and spec.launch.task else model.after_report
        while True:
            before = await self._own_record(cluster, instance_id, claim)
            if before is None:
                return
            after = after_report(before, report, self._clock())
            if after.state is InstanceState.ENDED:  # Meter first, as an ENDED record may be deleted at once.
                await self._controller.meter.end(cluster, instance_id, claim)
            if after == before or await self._fleet.instances.replace(after):
                break
        if after != before:
            await self._controller.news.note(claim.version_id, instance_id, *_describe(after))
        if after.state is InstanceState.ENDED:
            await self._clusters.release(cluster.id, instance_id, claim)
            self._controller.room_changed()
            self._controller.news.workers_changed()
        if not after.counts:
            self._controller.loop.wake(claim.version_id)
        if spec:
            self._controller.news.announce(spec)

    async def add_events(self, cluster: Cluster, instance_id: str, events: list[RuntimeEvent]) -> None:
        """Store an instance's runtime events.

        Duplicates are dropped. So are events past a limit for each instance, so that a noisy pod cannot crowd out the
        events of other instances.
        """
        claim = (await self._clusters.ledger(cluster.id)).claims.get(instance_id)
        instance = await self._own_record(cluster, instance_id, claim) if claim else None
        if claim is None or instance is None:
            raise NotFound(f"Cluster {cluster.name} has no instance {instance_id}.")
        now, added = self._clock(), 0
        for given in events:
            time = given.time if given.time.tzinfo else given.time.replace(tzinfo=UTC)
            if instance.runtime_events + added < _MOST_RUNTIME_EVENTS and now - time < timedelta(days=EVENT_DAYS):
                shown = min(time, now).astimezone(UTC)
                event = Event(time=shown, instance_id=instance_id, reason=given.reason, message=given.message)
                added += await self._fleet.note(
                    claim.version_id, event, f"{instance_id} {time.timestamp()} {given.key}"
                )
        while added and instance:
            if await self._fleet.instances.replace(instance.changed(runtime_events=instance.runtime_events + added)):
                return
            instance = await self._own_record(cluster, instance_id, claim)

    async def write_off(self, cluster: Cluster) -> None:
        """Mark a cluster's instances as ended if no agent is connected to report that. Otherwise do nothing."""
        if cluster.awaits_agent or not cluster.is_connected:
            for instance_id in (await self._clusters.ledger(cluster.id)).claims:
                await self.report(cluster, instance_id, Report(state=InstanceState.ENDED))

    async def launch_of(self, cluster: Cluster, instance_id: str) -> Launch:
        """Return the launch of an instance on this cluster, or raise `NotFound` if the caller may not have it."""
        claim = (await self._clusters.ledger(cluster.id)).claims.get(instance_id)
        # A claim with a newer key generation was made after this caller's key was revoked. A claim without a matching
        # instance record lost a placement race to another cluster.
        if (
            claim
            and claim.key_generation <= cluster.key_generation
            and await self._own_record(cluster, instance_id, claim)
            and (spec := await self._spec(claim))
        ):
            return spec.launch
        raise NotFound(f"Cluster {cluster.name} has no instance {instance_id}.")

    async def _spec(self, claim: Claim) -> WorkloadSpec | None:
        return await self._fleet.spec_of(claim.version_id, claim.workload_id)

    async def _own_record(self, cluster: Cluster, instance_id: str, claim: Claim) -> Instance | None:
        record = await self._fleet.instances.get(claim.workload_id, claim.slot)
        return record if record and (record.id, record.cluster_id) == (instance_id, cluster.id) else None


def _describe(instance: Instance) -> tuple[str, str]:
    """Return the reason and the message of the event for an instance's new state."""
    if instance.state is not InstanceState.ENDED or instance.failure is None:
        return _EVENTS[instance.state]
    wait = (instance.retry_at - instance.updated_at).total_seconds() if instance.retry_at else 0
    cause = f"{instance.failure.cause} Backing off for {wait:.0f} s." if wait else instance.failure.cause
    return "Failed", str(instance.failure.changed(cause=cause))
