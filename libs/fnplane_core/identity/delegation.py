"""Verifies delegated tokens. `api` has the notary sign these assertions, and only `invocation` accepts them."""

from uuid import UUID

from pydantic import ValidationError

from fnplane_core.errors import Unauthenticated
from fnplane_core.identity.principal import Principal
from fnplane_core.identity.scopes import Scope
from fnplane_core.identity.tokens import Claims
from fnplane_core.wire import Wire

AUDIENCE = "nvcf-api"
_MADE_BY = "api"


class IntendedFunction(Wire):
    """A function that a delegated token may call."""

    function_id: UUID
    """The function's id."""
    function_version_id: UUID | None = None
    """The version's id. If absent, the token may call every version."""


class Delegation(Wire):
    """The content of a delegated token."""

    nca_id: str
    """The account that the token acts for."""
    subject: str
    """The subject of the requesting credential. The token shares its rate limit, and cannot pose as another user."""
    client_id: str
    """The id of the client that the token was created for."""
    intended_functions: list[IntendedFunction]
    """The functions that the token may call."""
    expires_at: int
    """The exact expiry in Unix seconds. The `exp` claim differs, as it is counted from the moment of signing."""
    generation: int = 0
    """The generation of the requesting credential's account. Deleting that account revokes the token."""
    key: str = ""
    """The reference of the requesting API key, if any. Revoking that key revokes the token."""
    issuer: str = ""
    """The external issuer of the requesting token, if any. Ceasing to trust it revokes the token."""


def delegate_of(claims: Claims) -> Principal:
    """Return the principal for a verified assertion, or raise `Unauthenticated` if it is no delegated token."""
    refusal = Unauthenticated("The assertion is not a delegated token.")
    if claims["sub"] != _MADE_BY:
        raise refusal
    try:
        given = Delegation.model_validate(claims.get("assertion"))
    except ValidationError:
        raise refusal from None
    ids = (f"{it.function_id}/{it.function_version_id or '*'}" for it in given.intended_functions)
    return Principal(
        subject=given.subject,
        account=given.nca_id,
        scopes=frozenset({Scope.INVOKE_FUNCTION}),
        expires_at=given.expires_at,
        resources=frozenset(("function", id) for id in ids),
        client_id=given.client_id,
        generation=given.generation,
        key=given.key,
        issuer=given.issuer,
    )
