"""The HTTP clients with which other services call the `api` service.

The clients look up accounts, assets, bundles and deployed function versions. They also prevent the deletion of a bundle
or a telemetry (a saved destination for logs, metrics or traces) that a task uses.
"""

from uuid import UUID

from fnplane_contracts.accounts import DEFAULT_ACCOUNT, AccountGenerationLookup, AccountLimits, AccountLookup
from fnplane_contracts.api.bundles import BundleHold
from fnplane_contracts.routing import AssetContent, NamedFunction, NameList, Route, RouteList
from fnplane_contracts.telemetries import Telemetries
from fnplane_core.clients.base import ServiceClient, unavailable_if_too_old


class AccountsClient(ServiceClient):
    """Looks up accounts and their limits in `api`. It implements `AccountDirectory`."""

    service = "api"

    async def limits(self, account: str) -> AccountLimits:
        return await self._request_model(AccountLimits, "GET", f"/internal/v1/accounts/{account}/limits")

    async def is_managed(self, id: str) -> bool:
        lookup = await self._request_model(AccountLookup, "GET", "/internal/v1/accounts", params={"id": id})
        return lookup.nca_id is not None

    async def generation(self, id: str, issued_at: float | None = None) -> int | None:
        if id == DEFAULT_ACCOUNT:  # The default account cannot be deleted.
            return 0
        params = {"id": id} if issued_at is None else {"id": id, "issuedAt": issued_at}
        lookup = await self._request_model(AccountGenerationLookup, "GET", "/internal/v1/accounts", params=params)
        return None if lookup.deleted else lookup.generation

    async def account_of(self, client_id: str) -> str | None:
        return (
            await self._request_model(AccountLookup, "GET", "/internal/v1/clients", params={"id": client_id})
        ).nca_id


class ApiClient(ServiceClient):
    """The client with which `invocation` asks `api` about assets and routes.

    A route is what `invocation` needs to know in order to call one deployed function version.
    """

    service = "api"

    async def routes(self, function_id: UUID) -> list[Route]:
        return (await self._request_model(RouteList, "GET", f"/internal/v1/routes/{function_id}")).routes

    async def function_names(self, account: str, *, shared: bool) -> list[NamedFunction]:
        """Return the names of an account's functions or, with `shared`, of those that it shares with others."""
        params = {"account": account, "shared": shared}
        with unavailable_if_too_old("The api service must be upgraded before a function can be called by name."):
            return (await self._request_model(NameList, "GET", "/internal/v1/function-names", params=params)).functions

    async def llm_routes(self, account: str) -> list[Route]:
        return (
            await self._request_model(RouteList, "GET", "/internal/v1/llm-routes", params={"account": account})
        ).routes

    async def asset_blob(self, account: str, id: UUID) -> str:
        """Return the secret token with which an asset's content can be read from the blob store."""
        return (
            await self._request_model(AssetContent, "GET", f"/internal/v1/assets/{id}", params={"account": account})
        ).blob


class TelemetriesClient(ServiceClient):
    """The client with which the `tasks` service asks `api` not to delete a task's telemetries.

    A telemetry is a saved destination for logs, metrics or traces.
    """

    service = "api"

    async def hold(self, account: str, task_id: UUID, telemetries: Telemetries) -> None:
        """Prevent a task's telemetries from being deleted, until `release` is called.

        A telemetry is a saved destination for logs, metrics or traces. Raises `NotFound` for an unknown telemetry.
        Raises `Invalid` for one that does not accept the kind of data that the task would send it, such as logs.
        """
        await self._send("PUT", f"/internal/v1/accounts/{account}/telemetry-holds/{task_id}", telemetries)

    async def release(self, account: str, task_id: UUID) -> None:
        """Allow a task's telemetries (its destinations for logs, metrics and traces) to be deleted again.

        Safe to repeat.
        """
        await self._send("DELETE", f"/internal/v1/accounts/{account}/telemetry-holds/{task_id}")


class BundlesClient(ServiceClient):
    """The client with which `icms` reads bundles, and `tasks` reports that a task names one."""

    service = "api"

    async def read(self, account: str, digest: str, chunk: str | None) -> bytes:
        """Return the chunk of a bundle that has the hash `chunk`, or the bundle's manifest if `chunk` is None."""
        path = f"/internal/v1/accounts/{account}/bundles/{digest}" + (f"/chunks/{chunk}" if chunk else "")
        return (await self._send("GET", path, deadline=60, timeout=60)).content

    async def hold(self, account: str, task_id: UUID, hold: BundleHold) -> None:
        """Keep a new task's bundle until `release` is called. Raises `Invalid` if the bundle cannot be used."""
        with unavailable_if_too_old("The api service must be upgraded before a task can have a bundle."):
            await self._send(
                "PUT", f"/internal/v1/accounts/{account}/bundles/{hold.bundle.digest}/holds/{task_id}", hold
            )

    async def release(self, account: str, task_id: UUID, digest: str, *, is_gone: bool = False) -> None:
        """Report that a task has been stored or, with `is_gone`, that it has been deleted. Safe to repeat."""
        path = f"/internal/v1/accounts/{account}/bundles/{digest}/holds/{task_id}"
        await self._send("DELETE", path, params={"isGone": is_gone})
