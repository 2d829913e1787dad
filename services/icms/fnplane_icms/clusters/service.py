"""Registers, updates, describes and deletes clusters."""

from collections.abc import Callable
from typing import Any
from uuid import UUID, uuid4, uuid5

from fnplane_core.clients.icms import ClusterKeys, ClusterUpdate, ClusterView, Registration
from fnplane_core.clock import Clock
from fnplane_core.errors import Conflict, Invalid, NotFound
from fnplane_core.identity.tokens import parse_key_set
from fnplane_icms.clusters.ledger import Ledger
from fnplane_icms.clusters.sharing import offered_to
from fnplane_icms.clusters.store import Cluster, ClusterStore
from fnplane_icms.clusters.workers import Workers
from fnplane_icms.fleet.controller import Controller

_GROUPS = UUID("5f1d3a52-6c0b-4a57-9d53-0c6a3f1f7e21")


class Clusters:
    def __init__(self, store: ClusterStore, controller: Controller, workers: Workers, clock: Clock) -> None:
        self._store = store
        self._controller = controller
        self._workers = workers
        self._clock = clock

    async def register(self, account: str, given: Registration, *, by_admin: bool) -> Cluster:
        if given.nca_id != account:
            raise Invalid("ncaId must be the account in the path.")
        # nvcf-cli looks for the words "already exists".
        taken = Invalid(f"clusterName: a cluster named {given.cluster_name} already exists.")
        if any((other.account, other.name) == (account, given.cluster_name) for other in await self._store.all()):
            raise taken
        await self._require_own_keys(given.jwks, None)
        identity: dict[str, Any] = {
            "account": account,
            "name": given.cluster_name,
            "jwks": given.jwks,
            "issuer": given.oidc_issuer,
        }
        new, accounts = Cluster(id=uuid4(), **_fields(account, given) | identity), given.authorized_nca_ids
        cluster = await self._store.add(offered_to(new, accounts, accounts if by_admin else []))
        if cluster is None:
            raise taken
        try:
            await self._require_own_keys(given.jwks, cluster.id)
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

    async def update(self, cluster: Cluster, given: ClusterUpdate, *, by_admin: bool) -> None:
        """Replace a cluster's settings.

        An admin's update approves only the accounts that it adds, because clients send back the whole list that they
        read.
        """
        accounts, fields = given.authorized_nca_ids, _fields(cluster.account, given)
        added = [it for it in accounts if it not in cluster.authorized_accounts] if by_admin else []
        await self._change(cluster, lambda it: offered_to(it, accounts, added).changed(**fields))

    async def open(self, cluster: Cluster, accounts: list[str], *, by_admin: bool) -> None:
        """Replace the accounts that the cluster is offered to. An admin's request also approves all of them."""
        await self._change(cluster, lambda it: offered_to(it, accounts, accounts if by_admin else []))

    async def _change(self, cluster: Cluster, change: Callable[[Cluster], Cluster]) -> None:
        ledger, now = await self._store.ledger(cluster.id), self._clock()
        users = {claim.account for claim in ledger.claims.values() if claim.account}
        users |= {reservation.account for reservation in ledger.reservations if not reservation.has_ended(now)}
        if shut_out := [account for account in sorted(users) if not change(cluster).is_offered_to(account)]:
            raise Conflict(f"authorizedNCAIds: account {shut_out[0]} has instances or reservations on this cluster.")
        await self._store.update(cluster.id, change)
        self._controller.news.tell_agent(cluster.id)
        self._controller.room_changed()

    async def replace_keys(self, cluster: Cluster, given: ClusterKeys, *, by_agent: bool) -> None:
        """Replace the cluster's public keys.

        If a manager, not the agent, removes a key, this also revokes everything that was obtained with the old keys,
        unless the request sets `keep_instances`.
        """
        issuer = (given.oidc_issuer or "").strip() or cluster.issuer
        if not issuer:
            raise Invalid("oidcIssuer: the cluster has none yet, so it must be given.")

        before = cluster

        def replace(current: Cluster) -> Cluster:
            nonlocal before
            before = current
            after = before.changed(jwks=given.jwks, issuer=issuer)
            if by_agent or given.keep_instances or _thumbprints(before.jwks) <= _thumbprints(given.jwks):
                return after
            return after.changed(key_generation=before.key_generation + 1, awaits_agent=before.seen_at is not None)

        await self._require_own_keys(given.jwks, cluster.id)
        store = self._store
        replaced = await (store.update_as_agent(cluster, replace) if by_agent else store.update(cluster.id, replace))
        try:
            await self._require_own_keys(given.jwks, cluster.id)
        except Conflict:  # A concurrent request registered the same keys.
            # Roll back. If the record has been written since, the new keys may have been used, so restore the old keys
            # but keep the revocation.
            if not await store.replace(before.changed(revision=replaced.revision)):
                await store.change(cluster.id, jwks=before.jwks, issuer=before.issuer)
            raise
        if replaced.key_generation != cluster.key_generation:
            await self._controller.cluster_changed(cluster.id)
            await self._workers.enforce()

    async def remove(self, cluster: Cluster) -> None:
        if claims := (await self._store.ledger(cluster.id)).claims:
            raise Conflict(f"Cluster {cluster.name} still has {len(claims)} instances.")
        await self._store.remove(cluster)
        await self._workers.enforce()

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
        pending = [it for it in cluster.authorized_accounts if not cluster.is_open_to(it)]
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
            trouble=cluster.problem,
            firewall_trouble=cluster.firewall_trouble,
            nvca_last_connected=cluster.seen_at,
            gpus=cluster.gpus,
            gpu_usage=usage,
            runtimes=cluster.runtimes,
            volumes=cluster.volumes_for(account),
        )

    async def _require_own_keys(self, jwks: str, own_id: UUID | None) -> None:
        """Raise `Conflict` if another cluster has any of these keys, because each could then impersonate the other."""
        ours = _thumbprints(jwks)
        if any(other.id != own_id and ours & _thumbprints(other.jwks) for other in await self._store.all()):
            raise Conflict("jwks: these keys belong to another cluster.")


def _fields(account: str, given: ClusterUpdate) -> dict[str, Any]:
    return {
        "group_id": uuid5(_GROUPS, f"{account}/{given.cluster_group_name}"),
        "group_name": given.cluster_group_name,
        "description": given.cluster_description,
        "provider": given.cloud_provider,
        "region": given.region,
        "capabilities": given.capabilities,
        "attributes": given.attributes,
        "custom_attributes": given.custom_attributes,
        "source": given.cluster_source,
        "agent_version": given.nvca_version,
    }


def _thumbprints(jwks: str) -> set[str]:
    return {key.thumbprint() for key in parse_key_set(jwks)} if jwks else set()
