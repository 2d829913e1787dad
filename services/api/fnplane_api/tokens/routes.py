"""HTTP routes that issue delegated tokens: short-lived tokens that can call only the functions that they name."""

from typing import Annotated

from fastapi import Depends, Response
from pydantic import BaseModel, Field

from fnplane_api.functions.dependencies import FUNCTION_PATH, VERSION_PATH, FunctionId, VersionId
from fnplane_api.tokens.service import DelegatedTokens
from fnplane_contracts.assertions import MAX_DELEGATION_SECONDS, IntendedFunction
from fnplane_contracts.base import ApiModel, Integer, Text
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.service import provided, requires, router


async def _never_cached(response: Response) -> None:
    response.headers["cache-control"] = "no-store"


routes = router("/v2/nvcf/tokens")

UNCACHED = [Depends(_never_cached)]
CanInvoke = Annotated[Principal, requires(Scope.INVOKE_FUNCTION)]
DelegatedTokensDep = Annotated[DelegatedTokens, provided(DelegatedTokens)]


class TokenRequest(ApiModel):
    client_id: Annotated[Text, Field(min_length=1, max_length=256, pattern=r"\S")]
    """Any name for the token's recipient. It is passed to the function with each call."""
    expires_in: Annotated[Integer, Field(ge=1, le=MAX_DELEGATION_SECONDS)] = 600
    """The token's lifetime in seconds, at most 12 hours."""


class MultiFunctionTokenRequest(TokenRequest):
    functions: Annotated[list[IntendedFunction], Field(min_length=1, max_length=4)]
    """The functions or versions that the token may call, at most 4."""


class DelegatedTokenResponse(BaseModel):
    access_token: str
    """The bearer token."""
    expires_in: int
    """The token's lifetime, in seconds."""


@routes.post("/functions", dependencies=UNCACHED)
async def delegate_functions(
    body: MultiFunctionTokenRequest, caller: CanInvoke, tokens: DelegatedTokensDep
) -> DelegatedTokenResponse:
    """Issue a token that can only call and poll the listed functions.

    It expires after `expiresIn`, or when the caller's own credential expires if that is sooner.
    """
    grant = await tokens.issue(caller, body.client_id, body.functions, body.expires_in)
    return DelegatedTokenResponse(access_token=grant.token, expires_in=grant.seconds)


@routes.post(FUNCTION_PATH, dependencies=UNCACHED)
async def delegate_function(
    function_id: FunctionId, body: TokenRequest, caller: CanInvoke, tokens: DelegatedTokensDep
) -> DelegatedTokenResponse:
    """Issue a token that can only call and poll this function.

    It expires after `expiresIn`, or when the caller's own credential expires if that is sooner.
    """
    intended = IntendedFunction(function_id=function_id)
    return await delegate_functions(MultiFunctionTokenRequest(**dict(body), functions=[intended]), caller, tokens)


@routes.post(VERSION_PATH, dependencies=UNCACHED)
async def delegate_version(
    function_id: FunctionId, version_id: VersionId, body: TokenRequest, caller: CanInvoke, tokens: DelegatedTokensDep
) -> DelegatedTokenResponse:
    """Issue a token that can only call and poll this function version.

    It expires after `expiresIn`, or when the caller's own credential expires if that is sooner.
    """
    intended = IntendedFunction(function_id=function_id, function_version_id=version_id)
    return await delegate_functions(MultiFunctionTokenRequest(**dict(body), functions=[intended]), caller, tokens)
