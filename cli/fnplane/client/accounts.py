"""What belongs to an account as a whole: its usage, keys and clusters, and the accounts themselves."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime

from fnplane.client.errors import Error, Forbidden
from fnplane.client.link import Link, segment
from fnplane.client.models import Account, Caller, Cluster, ClusterOffer, InstanceType, Json, Key, Usage

DEFAULT_OWNER = "svc@nvcf-api.local"
"""As in NVCF's own command, so that each sees the other's keys."""
FUNCTIONS_SERVICE = "nvidia-cloud-functions-ncp-service-id-aketm"
TASKS_SERVICE = "nvidia-cloud-tasks-ncp-service-id-nvcttasks"


class Accounts:
    _link: Link

    async def caller(self) -> Caller:
        """Whom the credential stands for."""
        try:
            return Caller.of(await self._link.ask("GET", "/v2/nvcf/caller"))
        except Forbidden as refused:  # It may be a key for tasks alone.
            with suppress(Error):
                return Caller.of(await self._link.ask("GET", "/v1/nvct/caller"))
            raise refused

    async def usage(
        self, *, start: datetime | None = None, end: datetime | None = None, hourly: bool = False
    ) -> list[Usage]:
        """For each version and task, in whole hours; by default this month's. A time without a zone is local."""
        times = {name: _stamp(time) for name, time in (("from", start), ("to", end)) if time}
        params = times | {"by": "hour" if hourly else None}
        found = await self._link.ask("GET", f"{self._link.within('/v2/nvcf')}/usage", params=params)
        return [Usage.of(it) for it in (*found["usage"], *found.get("tasks", ()))]

    async def instance_types(self) -> list[InstanceType]:
        """What can be deployed on. An API key may not ask."""
        try:
            by_gpu = await self._link.ask("GET", f"/v1/si/accounts/{await self._account()}/instanceTypes")
            return [InstanceType.of(kind) for kinds in by_gpu.values() for kind in kinds]
        except Forbidden:
            groups = (await self._link.ask("GET", f"{self._link.within('/v2/nvcf')}/clusterGroups"))["clusterGroups"]
        gpus = (gpu for group in groups for gpu in group["gpus"])
        kinds = {kind["name"]: kind | {"gpuName": gpu["name"]} for gpu in gpus for kind in gpu["instanceTypes"]}
        return [InstanceType.of(kind) for kind in kinds.values()]

    async def create_key(
        self,
        name: str,
        scopes: Iterable[str],
        *,
        expires_at: datetime,
        function_ids: Iterable[str] = (),
        owner: str = DEFAULT_OWNER,
    ) -> Key:
        """With `function_ids` it covers only those, and otherwise every function and task of the account."""
        only, scopes = [("function", f"{id}/*") for id in function_ids], list(scopes)
        covered = {FUNCTIONS_SERVICE: only or [("account-functions", "*"), ("authorized-functions", "*")]}
        covered |= {} if only else {TASKS_SERVICE: [("account-tasks", "*")]}
        policies = [
            {"aud": service, "scopes": scopes, "resources": [{"type": kind, "id": id} for kind, id in resources]}
            for service, resources in covered.items()
        ]
        body = {
            "description": name,
            "expires_at": _stamp(expires_at),
            "audience_service_ids": list(covered),
            "authorizations": {"policies": policies},
        }
        return Key.of(await self._link.ask("POST", "/v1/keys", json=body, headers=self._holding(owner)))

    async def keys(self, *, owner: str = DEFAULT_OWNER) -> list[Key]:
        return [Key.of(it) for it in (await self._link.ask("GET", "/v1/keys", headers=self._holding(owner)))["keys"]]

    async def revoke_key(self, key: Key) -> None:
        await self._link.ask("DELETE", f"/v1/keys/{segment(key.id)}", headers=self._holding(key.raw["owner_id"]))

    async def clusters(self) -> list[Cluster]:
        """The account's own, and those open to it."""
        path, params = f"/v1/accounts/{await self._account()}/clusters", {"includeAuthorizedClusters": True}
        return [Cluster.of(it) for it in await self._link.ask("GET", path, params=params)]

    async def open_cluster(self, cluster: Cluster, accounts: Iterable[str]) -> None:
        """Replace the other accounts that it is offered to. "*" is everyone. Unless an admin asks, each must accept."""
        await self._link.ask("PATCH", _path_of(cluster), json={"authorizedNCAIds": list(accounts)})

    async def delete_cluster(self, cluster: Cluster) -> None:
        await self._link.ask("DELETE", _path_of(cluster))

    async def cluster_offers(self) -> list[ClusterOffer]:
        """List the clusters that other accounts offer to this one."""
        found = await self._link.ask("GET", f"/v1/accounts/{await self._account()}/clusterOffers")
        return [ClusterOffer.of(it) for it in found["offers"]]

    async def accept_cluster(self, offer: ClusterOffer) -> ClusterOffer:
        """Let the account's instances run on that cluster. Its owner can then read their secrets and calls."""
        return ClusterOffer.of(await self._link.ask("PUT", await self._consent_path(offer)))

    async def withdraw_from_cluster(self, offer: ClusterOffer) -> ClusterOffer:
        """Stop the account's instances on that cluster, and place no more there."""
        return ClusterOffer.of(await self._link.ask("DELETE", await self._consent_path(offer)))

    async def accounts(self) -> list[Account]:
        return [Account.of(it) for it in (await self._link.ask("GET", "/v2/nvcf/accounts"))["cloudAccounts"]]

    async def create_account(self, id: str, settings: Json) -> Account:
        """`settings` has the API's `name`, and any limits."""
        return Account.of((await self._link.ask("POST", f"/v2/nvcf/accounts/{segment(id)}", json=settings))["account"])

    async def update_account(self, id: str, changes: Json) -> Account:
        return Account.of((await self._link.ask("PATCH", f"/v2/nvcf/accounts/{segment(id)}", json=changes))["account"])

    async def delete_account(self, id: str) -> None:
        await self._link.ask("DELETE", f"/v2/nvcf/accounts/{segment(id)}")

    async def _account(self) -> str:
        return segment(self._link.context.account or (await self.caller()).account)

    async def _consent_path(self, offer: ClusterOffer) -> str:
        return f"/v1/accounts/{await self._account()}/clusterOffers/{segment(offer.id)}/consent"

    def _holding(self, owner: str) -> dict[str, bytes]:
        headers = {"key-issuer-id": FUNCTIONS_SERVICE, "key-owner-id": owner}
        headers |= {"key-owner-account": self._link.context.account} if self._link.context.account else {}
        return {name: value.encode(errors="replace") for name, value in headers.items()}


def _stamp(time: datetime) -> str:
    return (time if time.tzinfo else time.astimezone()).isoformat()


def _path_of(cluster: Cluster) -> str:
    return f"/v1/accounts/{segment(cluster.account)}/clusters/{segment(cluster.id)}"
