"""Reads delegated tokens, which are short-lived tokens that can only call the functions they name.

The `apikeys` service signs such a token at the request of the `api` service. Only the `invocation` service accepts it.
"""

from pydantic import ValidationError

from fnplane_contracts.assertions import Delegation
from fnplane_contracts.errors import Unauthenticated
from fnplane_contracts.scopes import Scope
from fnplane_core.identity.principal import Principal
from fnplane_core.identity.tokens import Claims

AUDIENCE = "nvcf-api"
_ISSUING_SERVICE = "api"


def delegated_principal(claims: Claims) -> Principal:
    """Return the caller that a delegated token stands for, given the token's verified claims.

    A delegated token is a short-lived token that can only call the functions it names. The `apikeys` service also signs
    tokens for other purposes, and this function raises `Unauthenticated` if the claims come from one of those.
    """
    error = Unauthenticated("The assertion is not a delegated token.")
    if claims["sub"] != _ISSUING_SERVICE:
        raise error
    try:
        delegation = Delegation.model_validate(claims.get("assertion"))
    except ValidationError:
        raise error from None
    ids = (f"{it.function_id}/{it.function_version_id or '*'}" for it in delegation.intended_functions)
    return Principal(
        subject=delegation.subject,
        account=delegation.nca_id,
        scopes=frozenset({Scope.INVOKE_FUNCTION}),
        expires_at=delegation.expires_at,
        resources=frozenset(("function", id) for id in ids),
        client_id=delegation.client_id,
        generation=delegation.generation,
        key=delegation.key,
        issuer=delegation.issuer,
    )
