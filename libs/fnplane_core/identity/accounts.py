"""What every service may need to know of accounts. `api` reads it from its store, and the others ask `api`."""

from typing import Protocol


class AccountDirectory(Protocol):
    async def is_managed(self, id: str) -> bool:
        """Whether an admin can act for the account."""

    async def generation(self, id: str, issued_at: float | None = None) -> int | None:
        """Return how many deleted accounts had this id before the present one, or None if that is deleted too.

        Given the time at which a token was issued, also return None if an account has been deleted since.
        """

    async def account_of(self, client_id: str) -> str | None: ...
