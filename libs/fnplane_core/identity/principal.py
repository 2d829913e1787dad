"""The principal, which is an authenticated caller with its scopes and resources, and the lookup of its account."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol
from uuid import UUID

from fnplane_contracts.errors import Forbidden
from fnplane_contracts.scopes import Scope


class CredentialSource(NamedTuple):
    """The account, API key and issuer behind a credential, each of which can be revoked.

    A delegated token has the source of the credential that requested it.
    """

    account: str
    generation: int
    subject: str
    key: str
    issuer: str


@dataclass(frozen=True, slots=True)
class Principal:
    """An authenticated caller: a user, an admin or another service."""

    subject: str
    account: str
    """The account that the caller acts for. Empty for a service."""
    scopes: frozenset[str]
    expires_at: float
    resources: frozenset[tuple[str, str]] | None = None
    """The (type, id) pairs that an API key or delegated token covers.

    None for other tokens, which cover their account.
    """
    client_id: str = ""
    """The client that a delegated token was created for. Empty for other credentials."""
    generation: int = 0
    """How many deleted accounts had the same id before the caller's account."""
    key: str = ""
    """The reference of the caller's API key, or of the key that requested this delegated token."""
    issuer: str = ""
    """The external issuer of the caller's token, or of the token that requested this delegated token."""
    parent: "Principal | None" = None
    """The current principal of the API key that requested this delegated token. It limits the token's access."""

    @property
    def origin(self) -> CredentialSource:
        """The account, API key and issuer behind the caller's credential."""
        return CredentialSource(self.account, self.generation, self.subject, self.key, self.issuer)

    @property
    def is_admin(self) -> bool:
        return Scope.ACCOUNT_SETUP in self.scopes

    def require(self, *any_of: Scope) -> None:
        """Raise `Forbidden` unless the caller holds at least one of the scopes."""
        if self.scopes.isdisjoint(any_of):
            raise Forbidden(f"This needs the scope {' or '.join(any_of)}.")

    def covers(self, function_id: UUID | None = None, version_id: UUID | None = None, *, shared: bool = False) -> bool:
        """Return whether the caller's resources include a version, a whole function or, with no ids, all functions.

        Set `shared` for functions that another account owns, and has shared with the caller's account.
        """
        if self.parent and not self.parent.covers(function_id, version_id, shared=shared):
            return False
        if self.resources is None or ("authorized-functions" if shared else "account-functions", "*") in self.resources:
            return True
        matching = {
            ("function", f"{function_id}/{version}") for version in ("*", version_id) if function_id and version
        }
        return not self.resources.isdisjoint(matching)

    def require_covers(
        self, function_id: UUID | None = None, version_id: UUID | None = None, *, shared: bool = False
    ) -> None:
        """Raise `Forbidden` unless `covers` is true for the same arguments."""
        if not self.covers(function_id, version_id, shared=shared):
            target = f"function {function_id}" if function_id else "new functions"
            credential = "delegated token" if self.client_id else "API key"
            hint = (
                ", which is another account's: that takes authorized-functions" if shared and not self.client_id else ""
            )
            raise Forbidden(f"The resources of this {credential} do not cover {target}{hint}.")

    def refuse_uncovered(self, function_id: UUID, version_id: UUID | None, owner: str | None) -> None:
        """After a function lookup found nothing, raise `Forbidden` if the caller's resources are the reason.

        `owner` must be None unless the caller's account may use the function. That way, a function that is not shared
        with the account looks the same as one that does not exist.
        """
        if self.parent:
            for principal in (replace(self, parent=None), self.parent):
                principal.refuse_uncovered(function_id, version_id, owner)
        elif owner is not None or not self.covers(shared=True):
            self.require_covers(function_id, version_id, shared=owner not in (None, self.account))


class AccountDirectory(Protocol):
    """Looks up the facts about accounts that authentication needs.

    `api` implements it from its store, and other services by calling `api`.
    """

    async def is_managed(self, id: str) -> bool:
        """Return whether an admin can act for the account: it exists, or is deleted but not yet cleaned up."""

    async def generation(self, id: str, issued_at: float | None = None) -> int | None:
        """Return how many deleted accounts had this id before the current one, or None if the current one is deleted.

        If `issued_at` gives a token's issue time, also return None if an account with this id was deleted after it.
        """

    async def account_of(self, client_id: str) -> str | None:
        """Return an external client's account: None for an unknown client, and "" for one that was removed."""
