"""A verified caller."""

from dataclasses import dataclass
from typing import Annotated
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


@dataclass(frozen=True, slots=True)
class Principal:
    subject: str
    account: str
    """Empty for a service, which acts for no account."""
    scopes: frozenset[str]
    expires_at: float
    resources: frozenset[tuple[str, str]] | None = None
    """The types and ids that an API key covers. None for a token, which covers its whole account."""

    @property
    def is_admin(self) -> bool:
        return Scope.ACCOUNT_SETUP in self.scopes

    def require(self, *any_of: Scope) -> None:
        if self.scopes.isdisjoint(any_of):
            raise Forbidden(f"This needs the scope {' or '.join(any_of)}.")

    def covers(self, function_id: UUID | None = None, version_id: UUID | None = None) -> bool:
        """Whether this reaches a version, a whole function, or with no ids every function of its own account."""
        if self.resources is None or ("account-functions", "*") in self.resources:
            return True
        named = {("function", f"{function_id}/{version}") for version in ("*", version_id) if function_id and version}
        return not self.resources.isdisjoint(named)

    def require_cover(self, function_id: UUID | None = None, version_id: UUID | None = None) -> None:
        if not self.covers(function_id, version_id):
            target = f"function {function_id}" if function_id else "new functions"
            raise Forbidden(f"The resources of this API key do not cover {target}.")
