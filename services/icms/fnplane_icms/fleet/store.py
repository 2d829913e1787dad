"""Stored records of workloads (groups of identical instances), their instances and their events."""

import hashlib
import re
import secrets
import time
from datetime import datetime, timedelta
from enum import StrEnum
from typing import NamedTuple, Self
from uuid import UUID

from sqlmodel import Field

from fnplane_contracts.fleet import WorkloadSpec
from fnplane_contracts.images import ImagePin
from fnplane_contracts.readiness import StartOutcome
from fnplane_contracts.workloads import Failure, InstanceState, WorkloadEvent
from fnplane_core.store import BUCKETS, CachedProjection, Keyspace, Record, bucket_of
from fnplane_icms.fleet.gpu_holds import GpuHold

EVENT_RETENTION_DAYS = 7
MAX_EVENTS = 1000
_INSTANCE_ID = re.compile(r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})-([0-9]{1,10})-[0-9]+")


class Workload(Record):
    """The desired state of a group of identical instances: one GPU specification of a deployment, or one task.

    A removed workload is kept as a tombstone for a day, so that a late write cannot recreate it.
    """

    table_name = "workload"
    partition_key = ("bucket",)
    clustering_key = ("version_id", "id")

    bucket: int
    version_id: UUID
    id: UUID
    spec: WorkloadSpec | None = None
    """The specification of what the workload's instances run.

    It is None only if a request to remove the workload arrived before any request to create it.
    """
    wanted: int = 0
    """The desired number of instances."""
    scaled_at: datetime | None = None
    removed: bool = False
    unplaced: str | None = None
    """Why no cluster can take the next instance that is needed, or None if no instance is waiting for one.

    For example, no cluster has free GPUs, or the account has reached its GPU limit.
    """
    hopeless: bool = False
    """Whether no registered cluster could run the workload, even with all of that cluster's GPUs free."""

    @property
    def is_task(self) -> bool:
        return self.spec is not None and self.spec.is_task

    @property
    def restart_revision(self) -> int:
        return self.spec.launch.restart_revision if self.spec else 0


class DeploymentPins(Record):
    """The images that a deployment's tag is pinned to. All workloads of the deployment share the row.

    The row is deleted when the workloads' removal is complete.
    """

    table_name = "image_pin"
    partition_key = ("deployment_id",)

    deployment_id: UUID
    pins: list[ImagePin] = Field(default_factory=list)


class WorkloadSummary(NamedTuple):
    """The fields of a workload (a group of identical instances) that periodic scans of all workloads read."""

    version_id: UUID
    revision: str
    is_above_minimum: bool

    @classmethod
    def of(cls, workload: Workload) -> Self:
        above = workload.spec is not None and workload.wanted > workload.spec.min_instances
        return cls(workload.version_id, workload.revision, above)


class Displacement(StrEnum):
    """Why an instance has to move: its cluster is lost, or is being drained."""

    LOST = "LOST"
    DRAINED = "DRAINED"


class InstanceRecord(Record):
    """The record of one instance of a workload (a group of identical instances).

    The table has one row for each numbered position in a workload, and the `slot` field holds that number. When an
    instance is replaced, its replacement overwrites the same row and increases `generation` by one.
    """

    table_name = "instance"
    partition_key = ("workload_id",)
    clustering_key = ("slot",)

    workload_id: UUID
    slot: int
    generation: int = 1
    state: InstanceState = InstanceState.PENDING
    cluster_id: UUID | None = None
    backend: str = ""
    location: str = ""
    created_at: datetime
    updated_at: datetime
    ready_at: datetime | None = None
    last_probe: str | None = None
    """The address and result of the latest failed health check that was reported."""
    last_event: str | None = None
    """The message of the runtime's latest event before the instance was ready, such as a download's progress."""
    last_start: StartOutcome | None = None
    """How the latest finished start in this position went. Replacements inherit it until their own start finishes."""
    failure: Failure | None = None
    """Why this instance failed.

    An instance that replaces a failed one inherits that instance's value, and keeps it until it becomes ready.
    """
    failures: int = 0
    """The number of consecutive failures of this instance and of the earlier instances that it replaces.

    If an instance fails at least 10 seconds after it became ready, the count starts again at 1.
    """
    retry_at: datetime | None = None
    """The earliest time at which a replacement for this failed instance may be placed on a cluster.

    It is set when an instance fails to start, or when several in a row crash soon after becoming ready. It is cleared
    once a replacement is ready.
    """
    failed_on: list[UUID] = Field(default_factory=list)
    """The ids of the clusters on which this instance and its predecessors failed, with the most recent last.

    A predecessor is an earlier instance that this one replaces. Only the current run of consecutive failures is
    covered.
    """
    has_fallback: bool = False
    """Whether another cluster could have taken this instance when it was placed.

    Such a cluster had free capacity, and the earlier attempts had not failed on it (`failed_on`). If there was one, a
    failure of this instance does not yet mean that the deployment cannot run anywhere.
    """
    displaced: Displacement | None = None
    restart_revision: int = 0
    """The workload's `restart_revision` when the instance was placed."""
    hands_over: bool = False
    """Whether the instance was stopped to make room for its replacement, which then gets its GPUs."""
    runtime_events: int = 0
    completed: bool = False
    """Whether the instance is a task that has exited with code 0 without having been told to stop."""

    @property
    def id(self) -> str:
        """The instance's id. It is deterministic, so two controllers that add the same instance give it the same id."""
        return f"{self.workload_id}-{self.slot}-{self.generation}"

    @property
    def is_up(self) -> bool:
        """Whether the instance is pending, starting or running (healthy or not), as opposed to terminating or ended."""
        return self.state not in (InstanceState.TERMINATING, InstanceState.ENDED)

    @property
    def is_displaced(self) -> bool:
        return self.is_up and self.displaced is not None

    @property
    def counts_as_wanted(self) -> bool:
        """Whether the instance counts towards the number that its task or GPU specification should have.

        It does not count if it is terminating, has ended, or must move off a lost or draining cluster.
        """
        return self.is_up and self.displaced is None


class InstanceEvent(Record):
    """A stored event in the history of a version's instances."""

    table_name = "instance_event"
    partition_key = ("version_id", "day")
    clustering_key = ("sequence",)

    version_id: UUID
    day: int
    sequence: str
    time: datetime
    instance_id: str | None = None
    reason: str
    message: str


class FleetStore:
    """The tables of workloads, instances, image pins, events and used GPU time."""

    def __init__(self, keyspace: Keyspace) -> None:
        self.workloads = keyspace.table(Workload)
        self.instances = keyspace.table(InstanceRecord)
        self.image_pins = keyspace.table(DeploymentPins)
        self.holds = keyspace.table(GpuHold)
        self._events = keyspace.table(InstanceEvent)
        self._summaries = CachedProjection(self.workloads, WorkloadSummary.of)

    async def workloads_of(self, version_id: UUID) -> list[Workload]:
        return await self.workloads.list(bucket_of(version_id), version_id)

    async def instance(self, id: str) -> InstanceRecord | None:
        parts = _INSTANCE_ID.fullmatch(id)
        occupant = await self.instances.get(UUID(parts[1]), int(parts[2])) if parts else None
        return occupant if occupant and occupant.id == id else None

    async def workload(self, version_id: UUID, workload_id: UUID) -> Workload | None:
        return await self.workloads.get(bucket_of(version_id), version_id, workload_id)

    async def spec_of(self, version_id: UUID, workload_id: UUID) -> WorkloadSpec | None:
        workload = await self.workload(version_id, workload_id)
        return workload.spec if workload else None

    async def pins_of(self, spec: WorkloadSpec) -> list[ImagePin]:
        """Return the images that a workload's deployment is pinned to."""
        stored = await self.image_pins.get(spec.deployment_id)
        return stored.pins if stored else spec.image_pins

    async def summaries(self) -> list[WorkloadSummary]:
        return await self._summaries.list((bucket,) for bucket in BUCKETS)

    async def add_event(self, version_id: UUID, event: WorkloadEvent, key: str | None = None) -> bool:
        """Store an event in a function version's or task's history, and return whether it was stored.

        The optional `key` identifies the event, so that a repeat is not stored twice. An event is a repeat if an event
        on the same day has the same `key`.
        """
        unique = hashlib.sha256(key.encode()).hexdigest()[:32] if key else f"{time.time_ns()}-{secrets.token_hex(3)}"
        stored = await self._events.insert(
            InstanceEvent(
                version_id=version_id,
                day=event.time.toordinal(),
                sequence=unique,
                time=event.time,
                instance_id=event.instance_id,
                reason=event.reason,
                message=event.message,
                keep_until=event.time + timedelta(days=EVENT_RETENTION_DAYS),
            )
        )
        return stored is not None

    async def events(self, version_id: UUID, now: datetime) -> list[WorkloadEvent]:
        """Return a version's latest events, up to `MAX_EVENTS`, oldest first."""
        events: list[InstanceEvent] = []
        for days_ago in range(EVENT_RETENTION_DAYS + 1):
            if len(events) < MAX_EVENTS:
                events[:0] = await self._events.list(version_id, now.toordinal() - days_ago)
        events.sort(key=lambda event: event.time)
        return [
            WorkloadEvent(time=event.time, instance_id=event.instance_id, reason=event.reason, message=event.message)
            for event in events[-MAX_EVENTS:]
        ]
