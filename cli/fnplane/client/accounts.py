"""The client's methods for accounts, and for an account's usage, API keys and clusters."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime

from fnplane.client.errors import Error, Forbidden
from fnplane.client.models import Account, Caller, Cluster, ClusterOffer, InstanceType, Json, Key, Usage
from fnplane.client.session import ApiSession, path_segment

DEFAULT_OWNER = "svc@nvcf-api.local"
"""The default `owner` when creating or listing API keys. Keys are listed for one owner at a time.

NVIDIA's `nvcf-cli` uses the same owner name, so each tool lists the keys that the other created.
"""
FUNCTIONS_SERVICE = "nvidia-cloud-functions-ncp-service-id-aketm"
TASKS_SERVICE = "nvidia-cloud-tasks-ncp-service-id-nvcttasks"


class AccountMethods:
    """The methods that manage accounts, and an account's usage, API keys and clusters."""

    _session: ApiSession

    async def caller(self) -> Caller:
        """Return who the client's credential belongs to: its subject (user or service), account and scopes."""
        try:
            return Caller.of(await self._session.request_json("GET", "/v2/nvcf/caller"))
        except Forbidden as forbidden:  # The credential may be an API key that covers only tasks.
            with suppress(Error):
                return Caller.of(await self._session.request_json("GET", "/v1/nvct/caller"))
            raise forbidden

    async def usage(
        self, *, start: datetime | None = None, end: datetime | None = None, hourly: bool = False
    ) -> list[Usage]:
        """Return the requests, GPU time and LLM tokens that each function version and task has used.

        Usage is counted in whole hours from `start` to `end`, which by default cover the current month. A time without
        a time zone is taken as local time. With `hourly`, each hour's usage is a separate item.
        """
        times = {name: _iso_timestamp(time) for name, time in (("from", start), ("to", end)) if time}
        params = times | {"by": "hour" if hourly else None}
        response = await self._session.request_json(
            "GET", f"{self._session.account_root('/v2/nvcf')}/usage", params=params
        )
        return [Usage.of(item) for item in (*response["usage"], *response.get("tasks", ()))]

    async def instance_types(self) -> list[InstanceType]:
        """List the instance types that the account can deploy on.

        Raises `Forbidden` if the client's credential is an API key.
        """
        try:
            by_gpu = await self._session.request_json(
                "GET", f"/v1/si/accounts/{await self._account_segment()}/instanceTypes"
            )
            return [InstanceType.of(item) for types in by_gpu.values() for item in types]
        except Forbidden:
            response = await self._session.request_json(
                "GET", f"{self._session.account_root('/v2/nvcf')}/clusterGroups"
            )
        gpus = (gpu for group in response["clusterGroups"] for gpu in group["gpus"])
        types = {item["name"]: item | {"gpuName": gpu["name"]} for gpu in gpus for item in gpu["instanceTypes"]}
        return [InstanceType.of(item) for item in types.values()]

    async def create_key(
        self,
        name: str,
        scopes: Iterable[str],
        *,
        expires_at: datetime,
        function_ids: Iterable[str] = (),
        owner: str = DEFAULT_OWNER,
    ) -> Key:
        """Create an API key. The returned `Key` has the key's full value, which cannot be fetched again.

        `scopes` says what the key may do, and `function_ids` limits the key to those functions. If `function_ids` is
        empty, the key covers the account's tasks, its own functions and the functions shared with it.
        """
        function_resources, scopes = [("function", f"{id}/*") for id in function_ids], list(scopes)
        resources_by_service = {
            FUNCTIONS_SERVICE: function_resources or [("account-functions", "*"), ("authorized-functions", "*")]
        }
        resources_by_service |= {} if function_resources else {TASKS_SERVICE: [("account-tasks", "*")]}
        policies = [
            {"aud": service, "scopes": scopes, "resources": [{"type": kind, "id": id} for kind, id in resources]}
            for service, resources in resources_by_service.items()
        ]
        body = {
            "description": name,
            "expires_at": _iso_timestamp(expires_at),
            "audience_service_ids": list(resources_by_service),
            "authorizations": {"policies": policies},
        }
        return Key.of(
            await self._session.request_json("POST", "/v1/keys", json=body, headers=self._key_owner_headers(owner))
        )

    async def keys(self, *, owner: str = DEFAULT_OWNER) -> list[Key]:
        """List the API keys that belong to `owner`, the user name that was given when they were created."""
        response = await self._session.request_json("GET", "/v1/keys", headers=self._key_owner_headers(owner))
        return [Key.of(item) for item in response["keys"]]

    async def revoke_key(self, key: Key) -> None:
        """Revoke an API key."""
        await self._session.request_json(
            "DELETE", f"/v1/keys/{path_segment(key.id)}", headers=self._key_owner_headers(key.raw["owner_id"])
        )

    async def clusters(self) -> list[Cluster]:
        """List the account's own clusters, and the other accounts' clusters that it may use."""
        path, params = f"/v1/accounts/{await self._account_segment()}/clusters", {"includeAuthorizedClusters": True}
        return [Cluster.of(item) for item in await self._session.request_json("GET", path, params=params)]

    async def open_cluster(self, cluster: Cluster, accounts: Iterable[str]) -> None:
        """Replace the list of other accounts that a cluster is offered to. "*" means all accounts.

        Unless the caller is an admin, each account must accept the offer before it can use the cluster.
        """
        await self._session.request_json("PATCH", _cluster_path(cluster), json={"authorizedNCAIds": list(accounts)})

    async def delete_cluster(self, cluster: Cluster) -> None:
        """Delete a cluster's registration. Raises `Conflict` if it has instances and its agent is connected."""
        await self._session.request_json("DELETE", _cluster_path(cluster))

    async def cluster_offers(self) -> list[ClusterOffer]:
        """List the clusters that other accounts offer to this one."""
        response = await self._session.request_json(
            "GET", f"/v1/accounts/{await self._account_segment()}/clusterOffers"
        )
        return [ClusterOffer.of(item) for item in response["offers"]]

    async def accept_cluster(self, offer: ClusterOffer) -> ClusterOffer:
        """Accept another account's offer of a cluster, so that this account's instances may run there.

        Accept only if you trust the cluster's owner, who can read those instances' secrets, requests and responses.
        """
        return ClusterOffer.of(await self._session.request_json("PUT", await self._consent_path(offer)))

    async def withdraw_from_cluster(self, offer: ClusterOffer) -> ClusterOffer:
        """Stop using a cluster that another account offers.

        This account's instances on that cluster are stopped, and no new ones are placed there.
        """
        return ClusterOffer.of(await self._session.request_json("DELETE", await self._consent_path(offer)))

    async def accounts(self) -> list[Account]:
        """List all accounts. Only an admin may do this."""
        return [
            Account.of(item) for item in (await self._session.request_json("GET", "/v2/nvcf/accounts"))["cloudAccounts"]
        ]

    async def create_account(self, id: str, settings: Json) -> Account:
        """Create an account. `settings` is the API's JSON request body, with `name` and any limits."""
        return Account.of(
            (await self._session.request_json("POST", f"/v2/nvcf/accounts/{path_segment(id)}", json=settings))[
                "account"
            ]
        )

    async def update_account(self, id: str, changes: Json) -> Account:
        """Change an account's name or limits. `changes` is the API's JSON request body."""
        return Account.of(
            (await self._session.request_json("PATCH", f"/v2/nvcf/accounts/{path_segment(id)}", json=changes))[
                "account"
            ]
        )

    async def delete_account(self, id: str) -> None:
        """Delete an account. It must have no functions, tasks or clusters, and no functions shared with it."""
        await self._session.request_json("DELETE", f"/v2/nvcf/accounts/{path_segment(id)}")

    async def _account_segment(self) -> str:
        return path_segment(self._session.context.account or (await self.caller()).account)

    async def _consent_path(self, offer: ClusterOffer) -> str:
        return f"/v1/accounts/{await self._account_segment()}/clusterOffers/{path_segment(offer.id)}/consent"

    def _key_owner_headers(self, owner: str) -> dict[str, bytes]:
        headers = {"key-issuer-id": FUNCTIONS_SERVICE, "key-owner-id": owner}
        headers |= {"key-owner-account": self._session.context.account} if self._session.context.account else {}
        return {name: value.encode(errors="replace") for name, value in headers.items()}


def _iso_timestamp(time: datetime) -> str:
    return (time if time.tzinfo else time.astimezone()).isoformat()


def _cluster_path(cluster: Cluster) -> str:
    return f"/v1/accounts/{path_segment(cluster.account)}/clusters/{path_segment(cluster.id)}"
