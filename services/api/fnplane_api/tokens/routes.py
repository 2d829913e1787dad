"""HTTP routes that issue delegated tokens."""

from typing import Annotated

from fastapi import Depends, Response
from pydantic import BaseModel, Field

from fnplane_api.dependencies import FUNCTION, VERSION, FunctionId, VersionId
from fnplane_api.tokens.service import DelegatedTokens
from fnplane_core.identity import Principal, Scope
from fnplane_core.identity.delegation import IntendedFunction
from fnplane_core.service import provided, requires, router
from fnplane_core.wire import Text, Wire


async def _never_cached(response: Response) -> None:
    response.headers["cache-control"] = "no-store"


routes = router("/v2/nvcf/tokens")

UNCACHED = [Depends(_never_cached)]
CanInvoke = Annotated[Principal, requires(Scope.INVOKE_FUNCTION)]
TheTokens = Annotated[DelegatedTokens, provided(DelegatedTokens)]


class ForClient(Wire):
    client_id: Annotated[Text, Field(min_length=1, max_length=256, pattern=r"\S")]
    """Any name for the token's recipient. It is passed to the function with each call."""


class ForFunctions(ForClient):
    functions: Annotated[list[IntendedFunction], Field(min_length=1, max_length=4)]
    """The functions or versions that the token may call, at most 4."""


class Issued(BaseModel):
    access_token: str
    """The bearer token."""
    expires_in: int
    """The token's lifetime, in seconds."""


@routes.post("/functions", dependencies=UNCACHED)
async def delegate_functions(body: ForFunctions, caller: CanInvoke, tokens: TheTokens) -> Issued:
    """Issue a token that can only call and poll the listed functions.

    It expires after 10 minutes, or when the caller's own credential expires if that is sooner.
    """
    grant = await tokens.issue(caller, body.client_id, body.functions)
    return Issued(access_token=grant.token, expires_in=grant.seconds)


@routes.post(FUNCTION, dependencies=UNCACHED)
async def delegate_function(function_id: FunctionId, body: ForClient, caller: CanInvoke, tokens: TheTokens) -> Issued:
    """Issue a token that can only call and poll this function.

    It expires after 10 minutes, or when the caller's own credential expires if that is sooner.
    """
    intended = IntendedFunction(function_id=function_id)
    return await delegate_functions(ForFunctions(client_id=body.client_id, functions=[intended]), caller, tokens)


@routes.post(VERSION, dependencies=UNCACHED)
async def delegate_version(
    function_id: FunctionId, version_id: VersionId, body: ForClient, caller: CanInvoke, tokens: TheTokens
) -> Issued:
    """Issue a token that can only call and poll this function version.

    It expires after 10 minutes, or when the caller's own credential expires if that is sooner.
    """
    intended = IntendedFunction(function_id=function_id, function_version_id=version_id)
    return await delegate_functions(ForFunctions(client_id=body.client_id, functions=[intended]), caller, tokens)
