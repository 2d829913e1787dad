"""What every service may need to know of accounts. `api` reads it from its store, and the others ask `api`."""

from typing import Protocol


class AccountDirectory(Protocol):
    async def exists(self, id: str) -> bool: ...

    async def account_of(self, client_id: str) -> str | None: ...
