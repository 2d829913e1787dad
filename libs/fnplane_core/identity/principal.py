"""A verified caller."""

from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple
from uuid import UUID

from pydantic import StringConstraints

from fnplane_core.errors import Forbidden
from fnplane_core.identity.scopes import Scope
from fnplane_core.wire import Document

DEFAULT_ACCOUNT = "nvcf-default"
ADMIN_CLIENT = "ncp"

AccountId = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=128)]


class Resource(Document):
    """Something that an API key's policy covers."""

    type: str
    id: str


class Origin(NamedTuple):
    """The revocable things behind a credential. A delegated token has those of the credential that asked for it."""

    account: str
    generation: int
    subject: str
    key: str
    issuer: str


@dataclass(frozen=True, slots=True)
class Principal:
    subject: str
    account: str
    """Empty for a service, which acts for no account."""
    scopes: frozenset[str]
    expires_at: float
    resources: frozenset[tuple[str, str]] | None = None
    """The types and ids that a key or a delegated token covers. None for other tokens, which cover their account."""
    client_id: str = ""
    """Whom a delegated token was made for."""
    generation: int = 0
    """How many deleted accounts had the same id before this one."""
    key: str = ""
    """The reference of the API key that this is, or that delegated this token."""
    issuer: str = ""
    """The outside issuer of this token, or of the token that delegated it."""
    parent: "Principal | None" = None
    """The key that delegated this token, as it is now. The token covers no more than that does."""

    @property
    def origin(self) -> Origin:
        return Origin(self.account, self.generation, self.subject, self.key, self.issuer)

    @property
    def is_admin(self) -> bool:
        return Scope.ACCOUNT_SETUP in self.scopes

    def require(self, *any_of: Scope) -> None:
        if self.scopes.isdisjoint(any_of):
            raise Forbidden(f"This needs the scope {' or '.join(any_of)}.")

    def covers(self, function_id: UUID | None = None, version_id: UUID | None = None, *, shared: bool = False) -> bool:
        """Whether this reaches a version, a whole function, or with no ids every function.

        They are its own account's, or with `shared` those of others that its account may use.
        """
        if self.parent and not self.parent.covers(function_id, version_id, shared=shared):
            return False
        if self.resources is None or ("authorized-functions" if shared else "account-functions", "*") in self.resources:
            return True
        named = {("function", f"{function_id}/{version}") for version in ("*", version_id) if function_id and version}
        return not self.resources.isdisjoint(named)

    def require_cover(
        self, function_id: UUID | None = None, version_id: UUID | None = None, *, shared: bool = False
    ) -> None:
        if not self.covers(function_id, version_id, shared=shared):
            target = f"function {function_id}" if function_id else "new functions"
            credential = "delegated token" if self.client_id else "API key"
            why = (
                ", which is another account's: that takes authorized-functions" if shared and not self.client_id else ""
            )
            raise Forbidden(f"The resources of this {credential} do not cover {target}{why}.")

    def refuse_uncovered(self, function_id: UUID, version_id: UUID | None, owner: str | None) -> None:
        """For a lookup that gave nothing. `owner` is None unless the account may use the function.

        So a function that is closed to the account looks just like one that does not exist.
        """
        if self.parent:
            for each in (replace(self, parent=None), self.parent):
                each.refuse_uncovered(function_id, version_id, owner)
        elif owner is not None or not self.covers(shared=True):
            self.require_cover(function_id, version_id, shared=owner not in (None, self.account))
