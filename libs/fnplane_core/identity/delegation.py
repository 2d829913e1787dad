"""Delegated tokens: assertions that `api` has the notary sign, and that only `invocation` accepts."""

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
    function_id: UUID
    function_version_id: UUID | None = None
    """None for every version."""


class Delegation(Wire):
    nca_id: str
    subject: str
    """Of the credential that asked. Its tokens share its rate limit, and cannot pose as another user."""
    client_id: str
    intended_functions: list[IntendedFunction]
    expires_at: int
    """Exact, where `exp` is counted from the moment of signing."""
    generation: int = 0
    key: str = ""
    issuer: str = ""
    """These three are those of the credential that asked, so that the token ends when that is revoked."""


def delegate_of(claims: Claims) -> Principal:
    """The holder of a verified assertion."""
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
