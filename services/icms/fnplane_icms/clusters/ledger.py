"""Who uses a cluster's GPUs, and for whom they are reserved."""

from collections import Counter
from datetime import datetime
from math import ceil
from uuid import UUID

from sqlmodel import Field

from fnplane_core.store import Record
from fnplane_core.wire import Document
from fnplane_core.workloads import Gpu

_SHORT_LIST = 10


class Claim(Document):
    """The GPUs of one instance, and the way to its record."""

    version_id: UUID
    workload_id: UUID
    slot: int
    generation: int
    gpu: str
    gpu_count: int
    instance_type: str
    made_at: datetime
    account: str = ""
    backup: bool = False
    """It stands in for reserved GPUs of a cluster that was unhealthy."""
    key_generation: int = 0
    """The cluster's when the claim was made."""
    clock_steps: float = 0
    """The cluster's when the claim was made."""


class Reservation(Document):
    id: UUID
    name: str
    account: str
    gpu: str
    gpu_count: int
    start: datetime
    end: datetime | None = None
    backup: bool = True
    immediate: bool = False
    """It was made with no start time, so it has started even if the clock is then set back."""
    by_admin: bool = True
    """If not, its backup is kept only on the clusters of the same owner."""

    def has_ended(self, now: datetime) -> bool:
        return self.end is not None and self.end <= now

    def is_active(self, now: datetime) -> bool:
        return (self.immediate or self.start <= now) and not self.has_ended(now)


class Ledger(Record):
    """One row, so that racing writers cannot both take the last GPU. It is also a cluster's list of instances."""

    partition_key = ("cluster_id",)

    cluster_id: UUID
    serial: int = 0
    claims: dict[str, Claim] = Field(default_factory=dict)
    """By instance id. A claim is made before its instance's record and released after the instance is gone."""
    reservations: list[Reservation] = Field(default_factory=list)

    @property
    def is_long(self) -> bool:
        """Too long to gather its assignments at each poll. Its serial then rises with any change to them."""
        return len(self.claims) > _SHORT_LIST

    def claims_on(self, gpu: str, account: str | None = None) -> list[Claim]:
        return [claim for claim in self.claims.values() if claim.gpu == gpu and account in (None, claim.account)]

    def used(self, gpu: str, account: str | None = None) -> int:
        return sum(claim.gpu_count for claim in self.claims_on(gpu, account))

    def idle(self, gpu: Gpu) -> int:
        return max(0, gpu.capacity - self.used(gpu.name))

    def reserved(self, gpu: str, now: datetime, *, backup: bool | None = None) -> Counter[str]:
        """By account. `backup` counts only the reservations with it, or only those without."""
        counts: Counter[str] = Counter()
        for reservation in self.reservations:
            if reservation.gpu == gpu and reservation.is_active(now) and backup in (None, reservation.backup):
                counts[reservation.account] += reservation.gpu_count
        return counts

    def unused(self, gpu: str, now: datetime) -> Counter[str]:
        """By account, the GPUs that it has reserved and does not use."""
        reserved = self.reserved(gpu, now)
        return reserved and reserved - Counter({account: self.used(gpu, account) for account in reserved})

    def free(self, gpu: Gpu, account: str, now: datetime, held: int = 0) -> int:
        """How many GPUs an account's next instance could have, with `held` more kept from it as others' backup."""
        unused = self.unused(gpu.name, now)
        own = unused.pop(account, 0)
        kept = unused.total() + held
        if gpu.max_instances is not None and gpu.capacity:
            # Each instance takes a whole node, so keeping GPUs means keeping the nodes that they are on.
            nodes_kept = 0 if own else ceil(kept * gpu.max_instances / gpu.capacity)
            if len(self.claims_on(gpu.name)) + nodes_kept >= gpu.max_instances:
                return 0
        idle = self.idle(gpu)
        return max(idle - kept, min(idle, own))
