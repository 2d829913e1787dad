"""Publishes changes: notifications on the bus for other services and agents, and events in a version's history."""

from uuid import UUID

from fnplane_contracts.fleet import WorkloadSpec
from fnplane_contracts.workloads import WorkloadEvent
from fnplane_core.bus import Bus, notices
from fnplane_core.bus.notices import WORKERS_CHANGED
from fnplane_core.clock import Clock
from fnplane_icms.fleet.store import FleetStore


class ChangeNotifier:
    """Sends change notifications on the bus, and records instance events."""

    def __init__(self, store: FleetStore, bus: Bus, clock: Clock) -> None:
        self._store = store
        self._bus = bus
        self._clock = clock

    def workload_changed(self, spec: WorkloadSpec) -> None:
        """Announce on the bus that a workload (a group of identical instances) has changed.

        If the workload runs a task, the `tasks` service is notified. Otherwise the `api` service and the autoscaler are
        notified.
        """
        if spec.is_task:
            notices.TASK_CHANGED.send(self._bus, spec.launch.id)
            return
        notices.FLEET_CHANGED.send(self._bus, spec.launch.id)
        notices.DEPLOYMENT_CHANGED.send(self._bus, spec.deployment_id)

    def notify_agent(self, cluster_id: UUID | None) -> None:
        if cluster_id:
            notices.ASSIGNMENTS_CHANGED.send(self._bus, cluster_id)

    def workers_changed(self) -> None:
        """Tell the `invocation` replicas to refetch the list of workers that they may send calls to."""
        self._bus.publish(WORKERS_CHANGED, b"")

    async def record_event(self, version_id: UUID, instance_id: str | None, reason: str, message: str) -> None:
        event = WorkloadEvent(time=self._clock(), instance_id=instance_id, reason=reason, message=message)
        await self._store.add_event(version_id, event)
