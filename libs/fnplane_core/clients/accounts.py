"""What other services ask `api` about an account."""

from fnplane_core.clients.base import Client
from fnplane_core.identity import DEFAULT_ACCOUNT
from fnplane_core.wire import Wire


class Limits(Wire):
    max_functions_allowed: int = 1000
    max_tasks_allowed: int = 1000
    max_telemetries_allowed: int = 50
    max_registry_credentials_allowed: int = 50
    max_gpus_allowed: int | None = None


class Found(Wire):
    nca_id: str | None = None


class FoundAccount(Found):
    generation: int = 0
    deleted: bool = False


class AccountsClient(Client):
    service = "api"

    async def limits(self, account: str) -> Limits:
        return await self._ask(Limits, "GET", f"/internal/v1/accounts/{account}/limits")

    async def is_managed(self, id: str) -> bool:
        return (await self._ask(Found, "GET", "/internal/v1/accounts", params={"id": id})).nca_id is not None

    async def generation(self, id: str, issued_at: float | None = None) -> int | None:
        if id == DEFAULT_ACCOUNT:  # It cannot be deleted.
            return 0
        params = {"id": id} if issued_at is None else {"id": id, "issuedAt": issued_at}
        found = await self._ask(FoundAccount, "GET", "/internal/v1/accounts", params=params)
        return None if found.deleted else found.generation

    async def account_of(self, client_id: str) -> str | None:
        return (await self._ask(Found, "GET", "/internal/v1/clients", params={"id": client_id})).nca_id
