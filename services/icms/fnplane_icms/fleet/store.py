"""Workloads, instances and their events."""

import hashlib
import re
import secrets
import time
from datetime import datetime, timedelta
from enum import StrEnum
from typing import NamedTuple, Self
from uuid import UUID

from sqlmodel import Field

from fnplane_core.store import BUCKETS, Digest, Keyspace, Record, bucket_of
from fnplane_core.workloads import Event, Failure, InstanceState, WorkloadSpec
from fnplane_icms.usage.store import GpuHold

EVENT_DAYS = 7
MOST_EVENTS = 1000
_INSTANCE_ID = re.compile(r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})-([0-9]{1,10})-[0-9]+")


class Workload(Record):
    """A removed one stays for a day, so that a late write cannot bring it back."""

    partition_key = ("bucket",)
    clustering_key = ("version_id", "id")

    bucket: int
    version_id: UUID
    id: UUID
    spec: WorkloadSpec | None = None
    """None only if it was removed before it was ever put."""
    wanted: int = 0
    scaled_at: datetime | None = None
    removed: bool = False
    unplaced: str | None = None
    """Why the next instance has nowhere to go."""
    hopeless: bool = False
    """No registered cluster could ever take it."""

    @property
    def is_task(self) -> bool:
        return self.spec is not None and self.spec.launch.task is not None


class Outline(NamedTuple):
    """What the sweeps need of a workload."""

    version_id: UUID
    revision: str
    is_above_minimum: bool

    @classmethod
    def of(cls, workload: Workload) -> Self:
        above = workload.spec is not None and workload.wanted > workload.spec.min_instances
        return cls(workload.version_id, workload.revision, above)


class Displacement(StrEnum):
    """Why an instance has to move."""

    LOST = "LOST"
    DRAINED = "DRAINED"


class Instance(Record):
    """The latest occupant of one of a workload's slots. Its successor replaces the row, with the next generation."""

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
    failure: Failure | None = None
    """Its own, or until it is ready its predecessor's."""
    failures: int = 0
    """In a row, in this slot."""
    retry_at: datetime | None = None
    """Set while the slot's instances fail to start: when the next may be tried."""
    failed_on: list[UUID] = Field(default_factory=list)
    """The clusters of those failures, the latest last."""
    has_fallback: bool = False
    """When it was placed, there was room on another cluster too, where this slot had not failed."""
    displaced: Displacement | None = None
    runtime_events: int = 0
    completed: bool = False
    """A task has exited with code 0."""

    @property
    def id(self) -> str:
        """Derived, so that two controllers that fill the same slot make the same instance."""
        return f"{self.workload_id}-{self.slot}-{self.generation}"

    @property
    def is_up(self) -> bool:
        """Or on its way up."""
        return self.state not in (InstanceState.TERMINATING, InstanceState.ENDED)

    @property
    def is_displaced(self) -> bool:
        return self.is_up and self.displaced is not None

    @property
    def counts(self) -> bool:
        """Whether it is one of the wanted instances."""
        return self.is_up and self.displaced is None


class InstanceEvent(Record):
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
    def __init__(self, keyspace: Keyspace) -> None:
        self.workloads = keyspace.table(Workload)
        self.instances = keyspace.table(Instance)
        self.holds = keyspace.table(GpuHold)
        self._events = keyspace.table(InstanceEvent)
        self._outlines = Digest(self.workloads, Outline.of)

    async def workloads_of(self, version_id: UUID) -> list[Workload]:
        return await self.workloads.list(bucket_of(version_id), version_id)

    async def instance(self, id: str) -> Instance | None:
        parts = _INSTANCE_ID.fullmatch(id)
        occupant = await self.instances.get(UUID(parts[1]), int(parts[2])) if parts else None
        return occupant if occupant and occupant.id == id else None

    async def spec_of(self, version_id: UUID, workload_id: UUID) -> WorkloadSpec | None:
        workload = await self.workloads.get(bucket_of(version_id), version_id, workload_id)
        return workload.spec if workload else None

    async def outlines(self) -> list[Outline]:
        return await self._outlines.list((bucket,) for bucket in BUCKETS)

    async def note(self, version_id: UUID, event: Event, key: str | None = None) -> bool:
        """False if an event of that day already has the key."""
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
                keep_until=event.time + timedelta(days=EVENT_DAYS),
            )
        )
        return stored is not None

    async def events(self, version_id: UUID, now: datetime) -> list[Event]:
        """The latest, oldest first."""
        found: list[InstanceEvent] = []
        for days_ago in range(EVENT_DAYS + 1):
            if len(found) < MOST_EVENTS:
                found[:0] = await self._events.list(version_id, now.toordinal() - days_ago)
        found.sort(key=lambda event: event.time)
        return [
            Event(time=event.time, instance_id=event.instance_id, reason=event.reason, message=event.message)
            for event in found[-MOST_EVENTS:]
        ]
