"""Defines the principal, which is an authenticated caller with its permissions.

Also defines the interface through which authentication looks up accounts.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol
from uuid import UUID

from fnplane_contracts.errors import Forbidden
from fnplane_contracts.scopes import Scope


class CredentialSource(NamedTuple):
    """The account, API key and issuer that a credential depends on.

    The credential stops working if the account is deleted, the key is revoked or the issuer is no longer trusted.

    A caller can use one credential to obtain a delegated token, a short-lived token for calling functions. That token
    has the same source as the original credential, so any of these events invalidates both.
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
    """The resources that an API key or a delegated token may access, as pairs of a type and an id.

    None for any other token, which is limited by its account and scopes but not to particular resources.
    """
    client_id: str = ""
    """The `client_id` value in the request that created the caller's delegated token.

    A delegated token is a short-lived token for calling functions. This field is empty if the caller used any other
    kind of credential.
    """
    generation: int = 0
    """The number of earlier accounts, now deleted, that had the same id as the caller's account.

    It keeps a deleted account's credentials from working for a new account that reuses the id.
    """
    key: str = ""
    """A hash that identifies the API key with which the caller authenticated, or empty if there is none.

    If the caller used a delegated token (a short-lived token for calling functions), this identifies the key with which
    that token was obtained.
    """
    issuer: str = ""
    """The external identity provider that issued the caller's token, or empty if there is none.

    If the caller used a delegated token (a short-lived token for calling functions), this is the issuer of the original
    token with which the delegated one was obtained.
    """
    parent: "Principal | None" = None
    """The current identity and permissions of the API key with which the caller's delegated token was obtained.

    A delegated token is a short-lived token for calling functions. It may access only what that key may still access.
    This field is None unless the caller used a delegated token that came from an API key.
    """

    @property
    def origin(self) -> CredentialSource:
        """Where the caller's credential comes from: its account, its subject, and any API key or external issuer."""
        return CredentialSource(self.account, self.generation, self.subject, self.key, self.issuer)

    @property
    def is_admin(self) -> bool:
        return Scope.ACCOUNT_SETUP in self.scopes

    def require(self, *any_of: Scope) -> None:
        """Raise `Forbidden` unless the caller holds at least one of the scopes."""
        if self.scopes.isdisjoint(any_of):
            raise Forbidden(f"This needs the scope {' or '.join(any_of)}.")

    def covers(self, function_id: UUID | None = None, version_id: UUID | None = None, *, shared: bool = False) -> bool:
        """Return whether the caller's credential may access a function, according to its list of resources.

        With `function_id` and `version_id`, this checks access to one version. With only `function_id`, it checks
        access to all of that function's versions. With neither, it checks access to all functions. Set `shared` to
        check functions that another account owns and has shared with the caller's account.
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
        """Raise `Forbidden` unless the caller's credential may access the given function or version.

        A credential can be restricted to certain functions. The arguments are the same as those of `covers`.
        """
        if not self.covers(function_id, version_id, shared=shared):
            target = f"function {function_id}" if function_id else "new functions"
            credential = "delegated token" if self.client_id else "API key"
            hint = (
                ", which is another account's: that takes authorized-functions" if shared and not self.client_id else ""
            )
            raise Forbidden(f"The resources of this {credential} do not cover {target}{hint}.")

    def refuse_uncovered(self, function_id: UUID, version_id: UUID | None, owner: str | None) -> None:
        """Raise `Forbidden` if the caller's credential is limited to a list of functions that omits this one.

        An API key or a delegated token can have such a list. When a function lookup finds nothing for a caller, use
        this method to choose the error. If the method does not raise, report "not found".

        `owner` is the account that owns the function. Pass None if the function does not exist. Also pass None if it
        belongs to another account that has not shared it with the caller. Both cases then get the same response, so a
        caller cannot discover other accounts' functions.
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
        """Return an account's generation: the number of earlier accounts, now deleted, that had the same id.

        Return None if the latest account with this id is deleted too.

        When checking a token, pass the token's issue time as `issued_at`. The result is then also None if an account
        with this id was deleted after that time, because the token may have been issued for that deleted account.
        """

    async def account_of(self, client_id: str) -> str | None:
        """Return the account that an OAuth client of an external identity provider belongs to.

        Return None if the client is unknown, and "" if it has been removed from its account.
        """
