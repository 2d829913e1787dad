"""Workloads, instances and their events."""

import secrets
import time
from datetime import datetime, timedelta
from uuid import UUID

from fnplane_core.store import BUCKETS, Keyspace, Record, bucket_of
from fnplane_core.workloads import Event, Failure, InstanceState, WorkloadSpec

EVENT_DAYS = 7
MOST_EVENTS = 1000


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

    @property
    def id(self) -> str:
        """Derived, so that two controllers that fill the same slot make the same instance."""
        return f"{self.workload_id}-{self.slot}-{self.generation}"

    @property
    def counts(self) -> bool:
        """Whether it is one of the wanted instances."""
        return self.state not in (InstanceState.TERMINATING, InstanceState.ENDED)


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
        self._events = keyspace.table(InstanceEvent)

    async def workloads_of(self, version_id: UUID) -> list[Workload]:
        return await self.workloads.list(bucket_of(version_id), version_id)

    async def all_workloads(self) -> list[Workload]:
        return [workload for bucket in BUCKETS for workload in await self.workloads.list(bucket)]

    async def note(self, version_id: UUID, event: Event) -> None:
        await self._events.insert(
            InstanceEvent(
                version_id=version_id,
                day=event.time.toordinal(),
                sequence=f"{time.time_ns()}-{secrets.token_hex(3)}",
                time=event.time,
                instance_id=event.instance_id,
                reason=event.reason,
                message=event.message,
                keep_until=event.time + timedelta(days=EVENT_DAYS),
            )
        )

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
