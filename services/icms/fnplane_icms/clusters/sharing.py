"""Manages offers of a cluster to other accounts, and those accounts' consent to run on it."""

from uuid import UUID

from fnplane_core.clients.icms import ClusterOffer
from fnplane_core.errors import NotFound
from fnplane_icms.clusters.store import Cluster, ClusterStore, covers
from fnplane_icms.clusters.workers import Workers
from fnplane_icms.fleet.controller import Controller


def offered_to(cluster: Cluster, accounts: list[str], approving: list[str]) -> Cluster:
    """Return the cluster offered to exactly `accounts`, with an admin's approval added for those in `approving`.

    An account that is no longer offered the cluster loses its approval and its consent.
    """
    earlier = cluster.approved_accounts
    kept = {it for it in earlier if covers(accounts, it)} | {it for it in accounts if covers(earlier, it)}
    return cluster.changed(
        authorized_accounts=accounts,
        approved_accounts=sorted(kept.union(approving)),
        consents={account: given for account, given in cluster.consents.items() if covers(accounts, account)},
    )


class Sharing:
    def __init__(self, store: ClusterStore, controller: Controller, workers: Workers) -> None:
        self._store = store
        self._controller = controller
        self._workers = workers

    async def offers(self, account: str) -> list[ClusterOffer]:
        return [_offer(cluster, account) for cluster in await self._store.all() if _is_offer(cluster, account)]

    async def accept(self, account: str, cluster_id: UUID) -> ClusterOffer:
        cluster = await self._answer(account, cluster_id, consent=True)
        self._controller.room_changed()
        self._controller.news.workers_changed()
        return _offer(cluster, account)

    async def withdraw(self, account: str, cluster_id: UUID) -> ClusterOffer:
        """End the account's use of the cluster. The controller then stops the account's instances there."""
        cluster = await self._answer(account, cluster_id, consent=False)
        await self._store.drop_reservations(cluster_id, account)
        await self._controller.cluster_changed(cluster_id)
        await self._workers.enforce()
        return _offer(cluster, account)

    async def forget(self, account: str) -> None:
        """Remove a deleted account from every cluster, so that the next account with its id inherits nothing."""

        def without(cluster: Cluster) -> Cluster:
            return cluster.changed(
                authorized_accounts=[it for it in cluster.authorized_accounts if it != account],
                approved_accounts=[it for it in cluster.approved_accounts if it != account],
                consents={it: given for it, given in cluster.consents.items() if it != account},
            )

        for cluster in await self._store.all():
            if without(cluster) != cluster:
                await self._store.update(cluster.id, without)
            await self._store.drop_reservations(cluster.id, account)
        self._controller.room_changed()

    async def _answer(self, account: str, cluster_id: UUID, *, consent: bool) -> Cluster:
        def answer(cluster: Cluster) -> Cluster:
            if not _is_offer(cluster, account):  # Do not reveal that the cluster exists.
                raise NotFound(f"There is no cluster {cluster_id}.")
            return cluster.changed(consents=cluster.consents | {account: consent})

        return await self._store.update(cluster_id, answer)


def _is_offer(cluster: Cluster, account: str) -> bool:
    return cluster.account != account and cluster.is_offered_to(account)


def _offer(cluster: Cluster, account: str) -> ClusterOffer:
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
