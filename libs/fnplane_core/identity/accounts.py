"""The interface for looking up accounts. `api` implements it from its store, and other services by calling `api`."""

from typing import Protocol


class AccountDirectory(Protocol):
    """Looks up the facts about accounts that authentication needs."""

    async def is_managed(self, id: str) -> bool:
        """Return whether an admin can act for the account, as is the case until a deleted account's cleanup is done."""

    async def generation(self, id: str, issued_at: float | None = None) -> int | None:
        """Return how many deleted accounts had this id before the current one, or None if that one is deleted too.

        If `issued_at` gives a token's issue time, also return None if an account with this id was deleted after it.
        """

    async def account_of(self, client_id: str) -> str | None:
        """Return an external client's account: None for an unknown client, and "" for one that was removed."""
