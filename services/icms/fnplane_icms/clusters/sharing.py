"""Manages offers of a cluster to other accounts, and those accounts' consent to run on it."""

from uuid import UUID

from fnplane_contracts.clusters import ClusterOffer
from fnplane_contracts.errors import NotFound
from fnplane_icms.clusters.worker_allowlist import WorkerAllowlist
from fnplane_icms.fleet.controller import InstanceController
from fnplane_icms.inventory.store import Cluster, ClusterStore, includes_account


def with_offers(cluster: Cluster, accounts: list[str], approving: list[str]) -> Cluster:
    """Return a copy of the cluster's record in which the cluster is offered to exactly `accounts`.

    An account must normally accept the offer before it can use the cluster. The accounts in `approving` are recorded as
    approved by an admin, and need not accept. If an account is not in `accounts`, the copy forgets whether it was
    approved, and whether it had accepted or declined the offer.
    """
    approved = cluster.approved_accounts
    still_approved = {account_id for account_id in approved if includes_account(accounts, account_id)} | {
        account_id for account_id in accounts if includes_account(approved, account_id)
    }
    return cluster.changed(
        authorized_accounts=accounts,
        approved_accounts=sorted(still_approved.union(approving)),
        consents={
            account: consent for account, consent in cluster.consents.items() if includes_account(accounts, account)
        },
    )


class ClusterSharing:
    """Lists the clusters that are offered to an account, and records its acceptance or withdrawal."""

    def __init__(self, store: ClusterStore, controller: InstanceController, workers: WorkerAllowlist) -> None:
        self._store = store
        self._controller = controller
        self._workers = workers

    async def offers(self, account: str) -> list[ClusterOffer]:
        return [
            _offer_view(cluster, account)
            for cluster in await self._store.all()
            if _is_offered_by_another(cluster, account)
        ]

    async def accept(self, account: str, cluster_id: UUID) -> ClusterOffer:
        cluster = await self._set_consent(account, cluster_id, consent=True)
        self._controller.capacity_changed()
        self._controller.notifier.workers_changed()
        return _offer_view(cluster, account)

    async def withdraw(self, account: str, cluster_id: UUID) -> ClusterOffer:
        """End an account's use of a cluster that is shared with it.

        The account's GPU reservations on that cluster are deleted, and its instances there are then stopped.
        """
        cluster = await self._set_consent(account, cluster_id, consent=False)
        await self._store.drop_reservations(cluster_id, account)
        await self._controller.cluster_changed(cluster_id)
        await self._workers.propagate()
        return _offer_view(cluster, account)

    async def remove_account(self, account: str) -> None:
        """Remove a deleted account from every cluster, so that the next account with its id inherits nothing."""

        def without_account(cluster: Cluster) -> Cluster:
            return cluster.changed(
                authorized_accounts=[other for other in cluster.authorized_accounts if other != account],
                approved_accounts=[other for other in cluster.approved_accounts if other != account],
                consents={other: consent for other, consent in cluster.consents.items() if other != account},
            )

        for cluster in await self._store.all():
            if without_account(cluster) != cluster:
                await self._store.update(cluster.id, without_account)
            await self._store.drop_reservations(cluster.id, account)
        self._controller.capacity_changed()

    async def _set_consent(self, account: str, cluster_id: UUID, *, consent: bool) -> Cluster:
        def with_consent(cluster: Cluster) -> Cluster:
            if not _is_offered_by_another(cluster, account):  # Do not reveal that the cluster exists.
                raise NotFound(f"There is no cluster {cluster_id}.")
            return cluster.changed(consents=cluster.consents | {account: consent})

        return await self._store.update(cluster_id, with_consent)


def _is_offered_by_another(cluster: Cluster, account: str) -> bool:
    return cluster.account != account and cluster.is_offered_to(account)


def _offer_view(cluster: Cluster, account: str) -> ClusterOffer:
    return ClusterOffer(
        cluster_id=cluster.id,
        cluster_name=cluster.name,
        cluster_group_name=cluster.group_name,
        nca_id=cluster.account,
        region=cluster.region,
        status=cluster.status,
        gpu_types=[gpu.name for gpu in cluster.gpus],
        consent=cluster.consent_of(account),
    )
