"""A cluster's GPU ledger: which instances hold its GPUs, and which accounts they are reserved for."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from math import ceil
from typing import Self
from uuid import UUID

from sqlmodel import Field

from fnplane_contracts.base import ExtensibleModel
from fnplane_contracts.workloads import Gpu
from fnplane_core.store import Record

NO_GPU = "CPU"
"""The GPU name of an instance that uses no GPU.

Such an instance is not charged any GPU time, and does not count against its account's GPU limit.
"""
_MAX_SHORT_LIST = 10


class Claim(ExtensibleModel):
    """The allocation of some of a cluster's GPUs to one instance.

    It includes the ids that are needed to find that instance's record in the store.
    """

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
    """Whether these GPUs are substitutes for GPUs that the account has reserved on another cluster.

    That other cluster was unhealthy when the instance was placed.
    """
    key_generation: int = 0
    """How many times the cluster's authentication keys had been revoked when the instance was given its GPUs.

    If the cluster's count is now higher, the keys have been revoked since. The instance is then no longer trusted to
    receive calls.
    """
    clock_steps: float = 0
    """The cluster's running total of wall clock jumps, in seconds, when this instance was given its GPUs.

    The cluster's current total minus this value is how far the clock has jumped since then. That amount is subtracted
    from the instance's GPU time, so that a jump is not counted as usage.
    """


class Reservation(ExtensibleModel):
    """Sets aside some of a cluster's GPUs for one account, during a period of time."""

    id: UUID
    name: str
    account: str
    gpu: str
    gpu_count: int
    start: datetime
    end: datetime | None = None
    backup: bool = True
    """Whether substitute GPUs are set aside on other clusters while the reserved GPUs' cluster is unhealthy."""
    immediate: bool = False
    """Whether the reservation was created without a start time, and so began at once.

    Such a reservation counts as started even if the clock is later set back to before its creation.
    """
    by_admin: bool = True
    """Whether an admin created the reservation.

    While the reserved cluster is unhealthy, GPUs on other clusters may be set aside as substitutes. For an admin's
    reservation, the substitutes may be on any owner's clusters. For any other reservation, they must be on clusters
    that have the same owner as the reserved one.
    """

    def has_ended(self, now: datetime) -> bool:
        return self.end is not None and self.end <= now

    def is_active(self, now: datetime) -> bool:
        return (self.immediate or self.start <= now) and not self.has_ended(now)


class AssignmentSerials(ExtensibleModel):
    """Records, for each instance on a cluster, the ledger's serial at which its assignment last changed."""

    as_of: int
    """The ledger's serial when this was written.

    A replica of release 0.1.0 raises the ledger's serial without updating this record. The two then differ, and any
    assignment may have changed.
    """
    default: int
    """The serial of the instances that are not in `by_instance`."""
    by_instance: dict[str, int] = Field(default_factory=dict)


class Ledger(Record):
    """Records which instances hold one cluster's GPUs (claims), and which accounts have reserved them.

    Every instance on the cluster has a claim, so the claims also list the cluster's instances. Claims and reservations
    are stored in one row, so that concurrent writers cannot both take the last GPU.
    """

    table_name = "ledger"
    partition_key = ("cluster_id",)

    cluster_id: UUID
    serial: int = 0
    claims: dict[str, Claim] = Field(default_factory=dict)
    """Each instance's hold on the cluster's GPUs, by instance id.

    A claim is added before the instance's own record is written, and is removed after the instance ends.
    """
    reservations: list[Reservation] = Field(default_factory=list)
    serials: AssignmentSerials | None = None
    """Which assignments changed when, so that the agent fetches only those. It is kept only while `is_long` is true."""

    @property
    def is_long(self) -> bool:
        """Whether the cluster has so many instances that listing them on every poll of its agent is too costly.

        For such a cluster, this record's `serial` field increases with every change to the list of instances. The agent
        sends the last value that it saw, and gets the list only if the value has changed.
        """
        return len(self.claims) > _MAX_SHORT_LIST

    def assignment_serials(self) -> dict[str, int]:
        """Return a number for each instance, by id, that changes whenever `icms` changes the instance's assignment."""
        serials = self._valid_serials
        return {id: serials.by_instance.get(id, serials.default) for id in self.claims}

    def with_next_serial(self, claims: dict[str, Claim], changed_ids: Iterable[str] = ()) -> Self:
        """Return a copy with these claims and a higher serial, in which the given instances count as changed."""
        serial, before = self.serial + 1, self._valid_serials
        changes = before.by_instance | dict.fromkeys(changed_ids, serial)
        kept = {id: at for id, at in changes.items() if id in claims}
        serials = before.changed(as_of=serial, by_instance=kept) if len(claims) > _MAX_SHORT_LIST else None
        return self.changed(claims=claims, serial=serial, serials=serials)

    @property
    def _valid_serials(self) -> AssignmentSerials:
        if self.serials and self.serials.as_of == self.serial:
            return self.serials
        return AssignmentSerials(as_of=self.serial, default=self.serial)

    def claims_on(self, gpu: str, account: str | None = None) -> list[Claim]:
        return [claim for claim in self.claims.values() if claim.gpu == gpu and account in (None, claim.account)]

    def used(self, gpu: str, account: str | None = None) -> int:
        return sum(claim.gpu_count for claim in self.claims_on(gpu, account))

    def idle(self, gpu: Gpu) -> int:
        """Return how many of the cluster's GPUs of this type no instance is using.

        Unused reserved GPUs are included.
        """
        return max(0, gpu.capacity - self.used(gpu.name))

    def reserved(self, gpu: str, now: datetime, *, backup: bool | None = None) -> Counter[str]:
        """Return how many GPUs of one type are reserved at the time `now`, by account.

        A reservation's `backup` flag says whether other clusters may substitute for this one while it is unhealthy. If
        the argument `backup` is True or False, count only the reservations whose flag has that value.
        """
        counts: Counter[str] = Counter()
        for reservation in self.reservations:
            if reservation.gpu == gpu and reservation.is_active(now) and backup in (None, reservation.backup):
                counts[reservation.account] += reservation.gpu_count
        return counts

    def unused_reserved(self, gpu: str, now: datetime) -> Counter[str]:
        """Return the number of GPUs that each account has reserved but is not using."""
        reserved = self.reserved(gpu, now)
        return reserved and reserved - Counter({account: self.used(gpu, account) for account in reserved})

    def free(self, gpu: Gpu, account: str, now: datetime, held: int = 0) -> int:
        """Return how many of the cluster's GPUs of one type the account's next instance could use.

        Idle GPUs that other accounts have reserved on this cluster are not counted. `held` is a number of further GPUs
        to leave out. Those are set aside for other accounts as substitutes for their reserved GPUs on unhealthy
        clusters.
        """
        unused = self.unused_reserved(gpu.name, now)
        own = unused.pop(account, 0)
        withheld = unused.total() + held
        if gpu.max_instances is not None and gpu.capacity:
            # Each instance takes a whole node, so withholding GPUs means withholding the nodes that they are on.
            nodes_withheld = 0 if own else ceil(withheld * gpu.max_instances / gpu.capacity)
            if len(self.claims_on(gpu.name)) + nodes_withheld >= gpu.max_instances:
                return 0
        idle = self.idle(gpu)
        return max(idle - withheld, min(idle, own))
