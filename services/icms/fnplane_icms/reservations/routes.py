"""HTTP routes that create, list and delete GPU reservations."""

from typing import Annotated
from uuid import UUID

from fastapi import Depends, Response

from fnplane_core.service import include, provided, router
from fnplane_icms.clusters.dependencies import ClusterServiceDep
from fnplane_icms.dependencies import ACCOUNT_PATH, CallerIsAdmin, ManagedAccount
from fnplane_icms.inventory.store import Cluster
from fnplane_icms.reservations.schemas import NewReservation, ReservationList, ReservationView
from fnplane_icms.reservations.service import ReservationService

routes = router()
account_routes = router(ACCOUNT_PATH)

RESERVATIONS_PATH = "/clusters/{cluster_id}/reservations"
RESERVATION_PATH = RESERVATIONS_PATH + "/{reservation_id}"


async def _owned_cluster(cluster_id: UUID, account: ManagedAccount, clusters: ClusterServiceDep) -> Cluster:
    return await clusters.get(account, cluster_id)


OwnedCluster = Annotated[Cluster, Depends(_owned_cluster)]
ReservationServiceDep = Annotated[ReservationService, provided(ReservationService)]


@account_routes.post(RESERVATIONS_PATH)
async def reserve(
    body: NewReservation, cluster: OwnedCluster, by_admin: CallerIsAdmin, reservations: ReservationServiceDep
) -> ReservationView:
    """Reserve some of a cluster's GPUs for one account.

    No instance is stopped for a reservation: GPUs that other accounts are using are reserved as they become free.
    Returns 409 if the cluster's reservations would exceed its capacity at any time.
    """
    return await reservations.add(cluster, body, by_admin=by_admin)


@account_routes.get(RESERVATIONS_PATH)
async def list_reservations(cluster: OwnedCluster, reservations: ReservationServiceDep) -> ReservationList:
    """List the current and future reservations on one of the account's clusters."""
    return ReservationList(reservations=await reservations.list_on(cluster))


@account_routes.get(RESERVATION_PATH)
async def get_reservation(
    reservation_id: UUID, cluster: OwnedCluster, reservations: ReservationServiceDep
) -> ReservationView:
    """Get a reservation that has not ended."""
    return await reservations.get(cluster, reservation_id)


@account_routes.delete(RESERVATION_PATH, response_class=Response)
async def delete_reservation(reservation_id: UUID, cluster: OwnedCluster, reservations: ReservationServiceDep) -> None:
    """Delete a reservation. Instances that use its GPUs keep running."""
    await reservations.delete(cluster, reservation_id)


@account_routes.get("/reservations")
async def list_held_reservations(account: ManagedAccount, reservations: ReservationServiceDep) -> ReservationList:
    """List the current and future reservations that the account holds, on any cluster."""
    return ReservationList(reservations=await reservations.held_by(account))


include(routes, account_routes, prefix="/v1")
include(routes, account_routes, prefix="/v1/si")
