"""Applies what agents report: their cluster's capacity, and their instances' states and events."""

from datetime import UTC, timedelta

from fnplane_contracts.agents import AgentOffer, InstanceReport, RuntimeEvent
from fnplane_contracts.errors import NotFound
from fnplane_contracts.fleet import WorkloadSpec
from fnplane_contracts.images import FoundImage, ImagePin
from fnplane_contracts.launches import Launch
from fnplane_contracts.workloads import InstanceState, WorkloadEvent
from fnplane_core.clock import Clock
from fnplane_icms.agents.assignments import AssignmentLister
from fnplane_icms.fleet import model
from fnplane_icms.fleet.controller import InstanceController
from fnplane_icms.fleet.image_pins import ImagePins
from fnplane_icms.fleet.store import EVENT_RETENTION_DAYS, FleetStore, InstanceRecord
from fnplane_icms.inventory.ledger import Claim
from fnplane_icms.inventory.store import Cluster, ClusterStore

_MAX_RUNTIME_EVENTS = 200
_STATE_EVENTS = {
    InstanceState.STARTING: ("Started", "Waiting for its health check to pass."),
    InstanceState.RUNNING: ("Ready", "Its health check passes, and it takes calls."),
    InstanceState.UNHEALTHY: ("Unhealthy", "Its health check fails, so it gets no new calls."),
    InstanceState.TERMINATING: (
        "Terminating",
        "Draining and stopping, as its agent is shutting down or its pod is evicted.",
    ),
    InstanceState.ENDED: ("Stopped", "It is gone, and its GPUs are free."),
}


class AgentService:
    """Stores what agents report: their clusters' capacity, and their instances' states and events.

    It wakes the instance controller when a report may require instances to be placed or replaced.
    """

    def __init__(self, clusters: ClusterStore, fleet: FleetStore, controller: InstanceController, clock: Clock) -> None:
        self._clusters = clusters
        self._fleet = fleet
        self._controller = controller
        self._clock = clock
        self._image_pins = ImagePins(fleet, controller.notifier)
        self.assignments = AssignmentLister(clusters, fleet, controller).assignments

    async def record_offer(self, cluster: Cluster, offer: AgentOffer) -> None:
        """Store the runtimes, GPUs and status that a cluster's agent reports, and count that as a heartbeat."""
        # An agent that reports an error may not know its GPUs and runtimes. Keep the stored ones, so that deployments
        # are not judged impossible to place.
        fallback = cluster if offer.trouble else offer

        def record(stored: Cluster) -> Cluster:
            return self._controller.heartbeats.with_heartbeat(stored).changed(
                agent_version=offer.agent_version,
                runtimes=offer.runtimes or fallback.runtimes,
                gpus=offer.gpus or fallback.gpus,
                willingness=offer.status,
                trouble=offer.trouble or None,
                firewall_trouble=offer.firewall_trouble or None,
                offered_attributes=offer.attributes,
                volumes=offer.volumes,
                bundle_python=offer.bundle_python,
                sets_secret_variables=offer.sets_secret_variables,
                k8s_version=offer.k8s_version or fallback.k8s_version,
            )

        offered = await self._clusters.update_as_agent(cluster, record)
        if offered.willingness is not cluster.willingness:
            await self._controller.cluster_changed(cluster.id)
        elif offered.changed(seen_at=cluster.seen_at, revision=cluster.revision) != cluster:
            self._controller.capacity_changed()

    async def record_report(self, cluster: Cluster, instance_id: str, report: InstanceReport) -> None:
        """Apply an agent's report of an instance's state.

        Ignore it if the instance is not, or no longer, on this cluster.
        """
        claim = (await self._clusters.ledger(cluster.id)).claims.get(instance_id)
        if claim is None:
            return
        spec = await self._spec(claim)
        after_report = model.after_task_report if spec and spec.is_task else model.after_report
        while True:
            before = await self._instance_on_cluster(cluster, instance_id, claim)
            if before is None:
                return
            after = after_report(before, report, self._clock())
            if after.state is InstanceState.ENDED:  # Meter first, as an ENDED record may be deleted at once.
                await self._controller.meter.record_end(cluster, instance_id, claim)
            if after == before or await self._fleet.instances.replace(after):
                break
        if after != before:
            await self._controller.notifier.record_event(claim.version_id, instance_id, *_state_event(after))
        if after.state is InstanceState.ENDED:
            await self._controller.placer.release(cluster.id, after, claim)
            self._controller.capacity_changed()
            self._controller.notifier.workers_changed()
        # An instance that has become ready may be the replacement that an outdated one waits for.
        if not after.counts_as_wanted or (after.state is not before.state and spec and spec.launch.restart_revision):
            self._controller.loop.wake(claim.version_id)
        if spec:
            self._controller.notifier.workload_changed(spec)

    async def add_events(self, cluster: Cluster, instance_id: str, events: list[RuntimeEvent]) -> None:
        """Store events that the runtime, such as Kubernetes, reported for an instance.

        Duplicate events are dropped. Each instance can store only a limited number of events, so that a noisy pod
        cannot crowd out the events of other instances. Even an event beyond that limit updates what the instance is
        shown to be waiting for.
        """
        claim = (await self._clusters.ledger(cluster.id)).claims.get(instance_id)
        instance = await self._instance_on_cluster(cluster, instance_id, claim) if claim else None
        if claim is None or instance is None:
            raise NotFound(f"Cluster {cluster.name} has no instance {instance_id}.")
        now, added = self._clock(), 0
        for reported in events:
            time = reported.time if reported.time.tzinfo else reported.time.replace(tzinfo=UTC)
            if instance.runtime_events + added < _MAX_RUNTIME_EVENTS and now - time < timedelta(
                days=EVENT_RETENTION_DAYS
            ):
                event_time = min(time, now).astimezone(UTC)
                event = WorkloadEvent(
                    time=event_time, instance_id=instance_id, reason=reported.reason, message=reported.message
                )
                added += await self._fleet.add_event(
                    claim.version_id, event, f"{instance_id} {time.timestamp()} {reported.key}"
                )
        while instance:
            after = model.after_events(instance, events).changed(runtime_events=instance.runtime_events + added)
            if after == instance or await self._fleet.instances.replace(after):
                return
            instance = await self._instance_on_cluster(cluster, instance_id, claim)

    async def end_abandoned_instances(self, cluster: Cluster) -> None:
        """Mark all of a cluster's instances as ended if the cluster has no connected agent, or else do nothing.

        Normally the agent reports that an instance has ended, but without an agent that report never comes. A cluster
        has no connected agent if no heartbeats are arriving from it, or if no agent has contacted `icms` since the
        cluster's keys were revoked.
        """
        if cluster.awaits_agent or not cluster.is_connected:
            for instance_id in (await self._clusters.ledger(cluster.id)).claims:
                await self.record_report(cluster, instance_id, InstanceReport(state=InstanceState.ENDED))

    async def launch_of(self, cluster: Cluster, instance_id: str) -> Launch:
        """Return the description of what an instance runs, for a request from a cluster's agent or worker.

        Raise `NotFound` if the instance is not on that cluster.

        The cluster's key can be revoked while the request is in progress. An instance that was placed after the
        revocation also raises `NotFound`, so that the holder of the revoked key learns nothing about it.
        """
        _, spec = await self._find(cluster, instance_id)
        return spec.launch

    async def image_pin(self, cluster: Cluster, instance_id: str) -> ImagePin | None:
        """Return the image that an instance must run, or None if its deployment has no pin yet."""
        _, spec = await self._find(cluster, instance_id)
        return await self._image_pins.get(spec, cluster.id)

    async def record_image(self, cluster: Cluster, instance_id: str, found: FoundImage) -> ImagePin | None:
        """Record the image that an instance got for its tag, and return the image that it must run."""
        claim, spec = await self._find(cluster, instance_id)
        return await self._image_pins.report(spec, claim.workload_id, cluster.id, found)

    async def _find(self, cluster: Cluster, instance_id: str) -> tuple[Claim, WorkloadSpec]:
        claim = (await self._clusters.ledger(cluster.id)).claims.get(instance_id)
        # A claim with a newer key generation was made after this caller's key was revoked. A claim without a matching
        # instance record lost a placement race to another cluster.
        if (
            claim
            and claim.key_generation <= cluster.key_generation
            and await self._instance_on_cluster(cluster, instance_id, claim)
            and (spec := await self._spec(claim))
        ):
            return claim, spec
        raise NotFound(f"Cluster {cluster.name} has no instance {instance_id}.")

    async def _spec(self, claim: Claim) -> WorkloadSpec | None:
        return await self._fleet.spec_of(claim.version_id, claim.workload_id)

    async def _instance_on_cluster(self, cluster: Cluster, instance_id: str, claim: Claim) -> InstanceRecord | None:
        record = await self._fleet.instances.get(claim.workload_id, claim.slot)
        return record if record and (record.id, record.cluster_id) == (instance_id, cluster.id) else None


def _state_event(instance: InstanceRecord) -> tuple[str, str]:
    """Describe an instance's new state for its event history, as a short reason (such as `Failed`) and a message."""
    if instance.state is not InstanceState.ENDED or instance.failure is None:
        return _STATE_EVENTS[instance.state]
    wait = (instance.retry_at - instance.updated_at).total_seconds() if instance.retry_at else 0
    cause = f"{instance.failure.cause} Backing off for {wait:.0f} s." if wait else instance.failure.cause
    return "Failed", str(instance.failure.changed(cause=cause))
