"""Registers, updates, describes and deletes clusters."""

from collections.abc import Callable
from typing import Any
from uuid import UUID, uuid4, uuid5

from fnplane_contracts.clusters import ClusterUpdate, ClusterView
from fnplane_contracts.errors import Conflict, Invalid, NotFound
from fnplane_core.clock import Clock
from fnplane_core.identity.clusters import ClusterKeys, ClusterRegistration
from fnplane_core.identity.tokens import parse_key_set
from fnplane_icms.clusters.sharing import with_offers
from fnplane_icms.clusters.worker_allowlist import WorkerAllowlist
from fnplane_icms.fleet.controller import InstanceController
from fnplane_icms.inventory.ledger import Ledger
from fnplane_icms.inventory.store import Cluster, ClusterStore

_GROUP_ID_NAMESPACE = UUID("5f1d3a52-6c0b-4a57-9d53-0c6a3f1f7e21")

MAX_CLUSTERS = 100


class ClusterService:
    """Registers, reads, updates and deletes clusters, and manages the keys that authenticate their agents."""

    def __init__(
        self, store: ClusterStore, controller: InstanceController, workers: WorkerAllowlist, clock: Clock
    ) -> None:
        self._store = store
        self._controller = controller
        self._workers = workers
        self._clock = clock

    async def register(self, account: str, request: ClusterRegistration, *, by_admin: bool) -> Cluster:
        if request.nca_id != account:
            raise Invalid("ncaId must be the account in the path.")
        # nvcf-cli looks for the words "already exists".
        name_taken = Invalid(f"clusterName: a cluster named {request.cluster_name} already exists.")
        names = [other.name for other in await self._store.all() if other.account == account]
        if request.cluster_name in names:
            raise name_taken
        if len(names) >= MAX_CLUSTERS and not by_admin:
            raise Invalid(f"The account has {len(names)} clusters. Only an admin can register more.")
        await self._require_unique_keys(request.jwks, None)
        identity: dict[str, Any] = {
            "account": account,
            "name": request.cluster_name,
            "jwks": request.jwks,
            "issuer": request.oidc_issuer,
        }
        new, accounts = Cluster(id=uuid4(), **_record_fields(account, request) | identity), request.authorized_nca_ids
        cluster = await self._store.add(with_offers(new, accounts, accounts if by_admin else []))
        if cluster is None:
            raise name_taken
        try:
            await self._require_unique_keys(request.jwks, cluster.id)
        except Conflict:  # A concurrent request registered the same keys.
            await self._store.remove(cluster)
            raise
        return cluster

    async def get(self, account: str | None, id: UUID) -> Cluster:
        """Return a cluster, or raise `NotFound`. If `account` is not None, the cluster must belong to it."""
        cluster = await self._store.get(id)
        if cluster is None or account not in (None, cluster.account):
            raise NotFound(f"There is no cluster {id}.")
        return cluster

    async def update(self, cluster: Cluster, request: ClusterUpdate, *, by_admin: bool) -> None:
        """Replace a cluster's settings, including the list of other accounts that it is offered to.

        An account must normally accept the offer before it can use the cluster. An account that an admin adds to the
        list need not accept. That exemption covers only newly added accounts, because every update repeats the whole
        list, including accounts that the admin did not choose.
        """
        accounts, fields = request.authorized_nca_ids, _record_fields(cluster.account, request)
        added = [it for it in accounts if it not in cluster.authorized_accounts] if by_admin else []
        await self._change(cluster, lambda it: with_offers(it, accounts, added).changed(**fields))

    async def offer_to(self, cluster: Cluster, accounts: list[str], *, by_admin: bool) -> None:
        """Replace the list of other accounts that are invited to use the cluster.

        If an admin makes the request, these accounts can use the cluster without accepting the offer. An account that
        has chosen to stop using the cluster is not opted in again by being listed. Raise `Conflict` if an account that
        would be removed has instances or GPU reservations on the cluster.
        """
        await self._change(cluster, lambda current: with_offers(current, accounts, accounts if by_admin else []))

    async def _change(self, cluster: Cluster, change: Callable[[Cluster], Cluster]) -> None:
        ledger, now = await self._store.ledger(cluster.id), self._clock()
        accounts_in_use = {claim.account for claim in ledger.claims.values() if claim.account}
        accounts_in_use |= {
            reservation.account for reservation in ledger.reservations if not reservation.has_ended(now)
        }
        if excluded := [account for account in sorted(accounts_in_use) if not change(cluster).is_offered_to(account)]:
            raise Conflict(f"authorizedNCAIds: account {excluded[0]} has instances or reservations on this cluster.")
        await self._store.update(cluster.id, change)
        self._controller.notifier.notify_agent(cluster.id)
        self._controller.capacity_changed()

    async def replace_keys(self, cluster: Cluster, request: ClusterKeys, *, by_agent: bool) -> None:
        """Replace the public keys that verify the tokens with which a cluster authenticates.

        If a user removes a key, the cluster's existing workers get no more calls. The assertions that the cluster
        obtained earlier, for reading secrets and reporting on tasks, are also revoked. Neither happens if the request
        sets `keep_instances`, or comes from the cluster's own agent.
        """
        issuer = (request.oidc_issuer or "").strip() or cluster.issuer
        if not issuer:
            raise Invalid("oidcIssuer: the cluster has none yet, so it must be given.")

        before = cluster

        def replace(current: Cluster) -> Cluster:
            nonlocal before
            before = current
            after = before.changed(jwks=request.jwks, issuer=issuer)
            if by_agent or request.keep_instances or _thumbprints(before.jwks) <= _thumbprints(request.jwks):
                return after
            return after.changed(key_generation=before.key_generation + 1, awaits_agent=before.seen_at is not None)

        await self._require_unique_keys(request.jwks, cluster.id)
        store = self._store
        replaced = await (store.update_as_agent(cluster, replace) if by_agent else store.update(cluster.id, replace))
        try:
            await self._require_unique_keys(request.jwks, cluster.id)
        except Conflict:  # A concurrent request registered the same keys.
            # Roll back. If the record has been written since, the new keys may have been used, so restore the old keys
            # but keep the revocation.
            if not await store.replace(before.changed(revision=replaced.revision)):
                await store.change(cluster.id, jwks=before.jwks, issuer=before.issuer)
            raise
        if replaced.key_generation != cluster.key_generation:
            await self._controller.cluster_changed(cluster.id)
            await self._workers.propagate()

    async def remove(self, cluster: Cluster) -> None:
        if claims := (await self._store.ledger(cluster.id)).claims:
            raise Conflict(f"Cluster {cluster.name} still has {len(claims)} instances.")
        await self._store.remove(cluster)
        await self._workers.propagate()

    async def names_owned_by(self, account: str) -> list[str]:
        return sorted(cluster.name for cluster in await self._store.all() if cluster.account == account)

    async def open_to(self, account: str) -> list[ClusterView]:
        clusters = [cluster for cluster in await self._store.all() if cluster.is_open_to(account)]
        ledgers = await self._store.ledgers(clusters)
        return [self._view(cluster, ledgers[cluster.id], account) for cluster in clusters]

    async def view(self, cluster: Cluster, account: str) -> ClusterView:
        return self._view(cluster, await self._store.ledger(cluster.id), account)

    @staticmethod
    def _view(cluster: Cluster, ledger: Ledger, account: str) -> ClusterView:
        usage = {
            gpu.name: {"capacity": gpu.capacity, "allocated": ledger.used(gpu.name), "available": ledger.idle(gpu)}
            for gpu in cluster.gpus
        }
        pending = [offered for offered in cluster.authorized_accounts if not cluster.is_open_to(offered)]
        return ClusterView(
            cluster_id=cluster.id,
            cluster_name=cluster.name,
            cluster_group_id=cluster.group_id,
            cluster_group_name=cluster.group_name,
            cluster_description=cluster.description,
            cluster_source=cluster.source,
            nca_id=cluster.account,
            authorized_nca_ids=cluster.authorized_accounts,
            pending_nca_ids=pending if account == cluster.account else [],
            cloud_provider=cluster.provider,
            region=cluster.region,
            nvca_version=cluster.agent_version,
            k8s_version=cluster.k8s_version,
            capabilities=cluster.capabilities,
            attributes=cluster.attributes,
            custom_attributes=cluster.custom_attributes,
            enforced_attributes=cluster.offered_attributes,
            status=cluster.status,
            trouble=cluster.error,
            firewall_trouble=cluster.firewall_trouble,
            nvca_last_connected=cluster.seen_at,
            gpus=cluster.gpus,
            gpu_usage=usage,
            runtimes=cluster.runtimes,
            bundle_python=cluster.bundle_python,
            volumes=cluster.volumes_for(account),
        )

    async def _require_unique_keys(self, jwks: str, own_id: UUID | None) -> None:
        """Raise `Conflict` if another cluster authenticates with any of the public keys in `jwks`.

        Two clusters with the same key could impersonate each other.
        """
        thumbprints = _thumbprints(jwks)
        if any(other.id != own_id and thumbprints & _thumbprints(other.jwks) for other in await self._store.all()):
            raise Conflict("jwks: these keys belong to another cluster.")


def _record_fields(account: str, request: ClusterUpdate) -> dict[str, Any]:
    return {
        "group_id": uuid5(_GROUP_ID_NAMESPACE, f"{account}/{request.cluster_group_name}"),
        "group_name": request.cluster_group_name,
        "description": request.cluster_description,
        "provider": request.cloud_provider,
        "region": request.region,
        "capabilities": request.capabilities,
        "attributes": request.attributes,
        "custom_attributes": request.custom_attributes,
        "source": request.cluster_source,
        "agent_version": request.nvca_version,
    }


def _thumbprints(jwks: str) -> set[str]:
    return {key.thumbprint() for key in parse_key_set(jwks)} if jwks else set()
