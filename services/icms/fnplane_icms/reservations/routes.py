"""HTTP routes that create, list and delete GPU reservations."""

from typing import Annotated
from uuid import UUID

from fastapi import Depends, Response

from fnplane_core.service import provided, router
from fnplane_icms.clusters.store import Cluster
from fnplane_icms.dependencies import ACCOUNT, ByAdmin, Manager, TheClusters
from fnplane_icms.reservations.schemas import NewReservation, ReservationList, ReservationView
from fnplane_icms.reservations.service import Reservations

routes = router()
of_account = router(ACCOUNT)

ALL = "/clusters/{cluster_id}/reservations"
ONE = ALL + "/{reservation_id}"


async def _owned(cluster_id: UUID, account: Manager, clusters: TheClusters) -> Cluster:
    return await clusters.get(account, cluster_id)


Owned = Annotated[Cluster, Depends(_owned)]
TheReservations = Annotated[Reservations, provided(Reservations)]


@of_account.post(ALL)
async def reserve(
    body: NewReservation, cluster: Owned, by_admin: ByAdmin, reservations: TheReservations
) -> ReservationView:
    """Reserve some of a cluster's GPUs for one account.

    No instance is stopped for a reservation: GPUs that other accounts are using are reserved as they become free.
    Returns 409 if the cluster's reservations would exceed its capacity at any time.
    """
    return await reservations.add(cluster, body, by_admin=by_admin)


@of_account.get(ALL)
async def list_reservations(cluster: Owned, reservations: TheReservations) -> ReservationList:
    """List the current and future reservations on one of the account's clusters."""
    return ReservationList(reservations=await reservations.on(cluster))


@of_account.get(ONE)
async def get_reservation(reservation_id: UUID, cluster: Owned, reservations: TheReservations) -> ReservationView:
    """Get a reservation that has not ended."""
    return await reservations.get(cluster, reservation_id)


@of_account.delete(ONE, response_class=Response)
async def delete_reservation(reservation_id: UUID, cluster: Owned, reservations: TheReservations) -> None:
    """Delete a reservation. Instances that use its GPUs keep running."""
    await reservations.delete(cluster, reservation_id)


@of_account.get("/reservations")
async def list_held_reservations(account: Manager, reservations: TheReservations) -> ReservationList:
    """List the current and future reservations that the account holds, on any cluster."""
    return ReservationList(reservations=await reservations.held_by(account))


routes.include_router(of_account, prefix="/v1")
routes.include_router(of_account, prefix="/v1/si")
