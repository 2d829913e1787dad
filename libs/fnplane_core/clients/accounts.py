"""The clients of `api`, for routes, assets, accounts and telemetries."""

from fnplane_core.clients.base import Client
from fnplane_core.identity import DEFAULT_ACCOUNT
from fnplane_core.wire import Wire


class Limits(Wire):
    """The quotas of an account."""

    max_functions_allowed: int = 1000
    """The maximum number of functions."""
    max_tasks_allowed: int = 1000
    """The maximum number of tasks."""
    max_telemetries_allowed: int = 50
    """The maximum number of telemetries."""
    max_registry_credentials_allowed: int = 50
    """The maximum number of registry credentials."""
    max_gpus_allowed: int | None = None
    """The maximum number of GPUs in use at once. Absent if there is no limit."""


class Found(Wire):
    """The result of looking up an account by its id, or by the id of one of its clients."""

    nca_id: str | None = None
    """The account's id. Absent if none was found, and empty for a client that was removed from its account."""


class FoundAccount(Found):
    """The result of looking up an account by its id, with the account's generation."""

    generation: int = 0
    """How many deleted accounts had this id before the current one."""
    deleted: bool = False
    """Whether the account is deleted, or was deleted after the given `issuedAt`."""


class AccountsClient(Client):
    """Looks up accounts and their limits in `api`. It implements `AccountDirectory`."""

    service = "api"

    async def limits(self, account: str) -> Limits:
        return await self._ask(Limits, "GET", f"/internal/v1/accounts/{account}/limits")

    async def is_managed(self, id: str) -> bool:
        return (await self._ask(Found, "GET", "/internal/v1/accounts", params={"id": id})).nca_id is not None

    async def generation(self, id: str, issued_at: float | None = None) -> int | None:
        if id == DEFAULT_ACCOUNT:  # The default account cannot be deleted.
            return 0
        params = {"id": id} if issued_at is None else {"id": id, "issuedAt": issued_at}
        found = await self._ask(FoundAccount, "GET", "/internal/v1/accounts", params=params)
        return None if found.deleted else found.generation

    async def account_of(self, client_id: str) -> str | None:
        return (await self._ask(Found, "GET", "/internal/v1/clients", params={"id": client_id})).nca_id
