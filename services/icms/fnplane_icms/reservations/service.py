"""Creates and deletes reservations of a cluster's GPUs.

One database row for each cluster holds both its reservations and the GPUs that its instances use. A new reservation
therefore cannot race with the placement of an instance, or with another reservation.
"""

from datetime import datetime
from uuid import UUID, uuid4

from fnplane_contracts.errors import Conflict, Invalid, NotFound
from fnplane_core.clock import Clock
from fnplane_icms.fleet.controller import InstanceController
from fnplane_icms.inventory.ledger import Ledger, Reservation
from fnplane_icms.inventory.store import Cluster, ClusterStore
from fnplane_icms.reservations.schemas import NewReservation, ReservationView

_MAX_PER_CLUSTER = 200


class ReservationService:
    """Creates, lists and deletes reservations, which keep some of a cluster's GPUs for one account."""

    def __init__(self, store: ClusterStore, controller: InstanceController, clock: Clock) -> None:
        self._store = store
        self._controller = controller
        self._clock = clock

    async def add(self, cluster: Cluster, request: NewReservation, *, by_admin: bool) -> ReservationView:
        now, account, gpu = self._clock(), request.nca_id or cluster.account, cluster.gpu(request.gpu_type)
        if not cluster.is_offered_to(account):
            raise Invalid(f"ncaId: {account} is not among the authorizedNCAIds of cluster {cluster.name}.")
        if not cluster.is_open_to(account):
            raise Invalid(f"ncaId: {account} has not accepted cluster {cluster.name}.")
        if gpu is None:
            offered = ", ".join(gpu.name for gpu in cluster.gpus) or "none"
            raise Invalid(f"gpuType: cluster {cluster.name} has no {request.gpu_type}. It has: {offered}.")
        new = Reservation(
            id=uuid4(),
            name=request.name,
            account=account,
            gpu=gpu.name,
            gpu_count=request.reserved_gpu_count,
            start=request.start_time or now,
            end=request.end_time,
            backup=not request.reservation_back_up_disabled,
            immediate=request.start_time is None,
            by_admin=by_admin,
        )
        if new.has_ended(max(now, new.start)):
            raise Invalid("endTime must be in the future, and after startTime.")

        def add(ledger: Ledger) -> Ledger:
            others = [reservation for reservation in ledger.reservations if not reservation.has_ended(now)]
            if len(others) >= _MAX_PER_CLUSTER:
                raise Invalid(f"A cluster can have {_MAX_PER_CLUSTER} reservations.")
            if (taken := _peak_reserved(ledger, new, now)) + new.gpu_count > gpu.capacity:
                capacity_text = f"cluster {cluster.name} has {gpu.capacity} {gpu.name}"
                raise Conflict(f"reservedGpuCount: {capacity_text}, of which {taken} are reserved in that time.")
            return ledger.changed(reservations=[*others, new])

        ledger = await self._store.change_ledger(cluster.id, add)
        self._controller.capacity_changed()
        return _views(ledger, now)[-1]

    async def list_on(self, cluster: Cluster) -> list[ReservationView]:
        """Return the cluster's reservations that have not ended."""
        return _views(await self._store.ledger(cluster.id), self._clock())

    async def get(self, cluster: Cluster, id: UUID) -> ReservationView:
        for view in await self.list_on(cluster):
            if view.reservation_id == id:
                return view
        raise NotFound(f"Cluster {cluster.name} has no reservation {id}.")

    async def held_by(self, account: str) -> list[ReservationView]:
        clusters = [cluster for cluster in await self._store.all() if cluster.is_open_to(account)]
        return [view for cluster in clusters for view in await self.list_on(cluster) if view.nca_id == account]

    async def delete(self, cluster: Cluster, id: UUID) -> None:
        await self.get(cluster, id)
        await self._store.change_ledger(
            cluster.id,
            lambda ledger: ledger.changed(
                reservations=[reservation for reservation in ledger.reservations if reservation.id != id]
            ),
        )
        self._controller.capacity_changed()


def _peak_reserved(ledger: Ledger, new: Reservation, now: datetime) -> int:
    """Return the highest number of GPUs that are already reserved at any moment of the new reservation's period.

    The number rises only when a reservation starts, so only start times are checked.
    """
    starts = {max(now, reservation.start) for reservation in [new, *ledger.reservations]}
    return max(ledger.reserved(new.gpu, moment).total() for moment in starts if new.is_active(moment))


def _views(ledger: Ledger, now: datetime) -> list[ReservationView]:
    """Return the API's description of each reservation that has not ended.

    If an account has several reservations, the GPUs that it is using are attributed to the oldest reservation first.
    """
    unattributed = {
        (reservation.gpu, reservation.account): ledger.used(reservation.gpu, reservation.account)
        for reservation in ledger.reservations
    }
    views = []
    for reservation in ledger.reservations:
        if reservation.has_ended(now):
            continue
        used = (
            min(reservation.gpu_count, unattributed[reservation.gpu, reservation.account])
            if reservation.is_active(now)
            else 0
        )
        unattributed[reservation.gpu, reservation.account] -= used
        views.append(
            ReservationView(
                reservation_id=reservation.id,
                cluster_id=ledger.cluster_id,
                nca_id=reservation.account,
                name=reservation.name,
                gpu_type=reservation.gpu,
                reserved_gpu_count=reservation.gpu_count,
                available_gpu_count=reservation.gpu_count - used,
                start_time=reservation.start,
                end_time=reservation.end,
                reservation_back_up_disabled=not reservation.backup,
                active=reservation.is_active(now),
            )
        )
    return views
