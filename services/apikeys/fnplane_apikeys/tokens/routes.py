"""The routes that issue tokens and assertions, and publish and rotate the signing keys."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request, Response
from fastapi.security import HTTPBasic, HTTPBasicCredentials
from pydantic import BaseModel
from starlette.datastructures import QueryParams

from fnplane_apikeys.admin_access import BootstrapGuard
from fnplane_apikeys.tokens.service import TokenSigner
from fnplane_contracts.apikeys import AccessToken, AdminToken, NotarizeRequest, NotarizeResponse
from fnplane_contracts.errors import Invalid, Unauthenticated
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.service import PUBLIC, Guard, get_component, provided, requires, router
from fnplane_core.service.bodies import BodyLimits, read_body

_MAX_NOTARIZED_BYTES = 4096

routes = router()

TokenSignerDep = Annotated[TokenSigner, provided(TokenSigner)]


class ClientGuard(Guard):
    """Admits a service that sends its client id and secret with HTTP Basic authentication, and returns the id."""

    _basic = HTTPBasic()
    model, scheme_name = _basic.model, "client"

    async def admit(self, request: Request) -> str:
        try:
            credentials: HTTPBasicCredentials | None = await self._basic(request)
        except HTTPException:
            credentials = None
        if credentials is None or not get_component(request, TokenSigner).is_valid_client(
            credentials.username, credentials.password
        ):
            raise Unauthenticated("The client id or its secret is missing or wrong.")
        return credentials.username


@routes.post("/v1/admin/keys", dependencies=[Depends(BootstrapGuard())])
async def issue_admin_token(tokens: TokenSignerDep, response: Response) -> AdminToken:
    """Exchange the bootstrap secret for an admin token, which holds every scope for 12 hours.

    If `FNPLANE_OPEN_ADMIN` is on, a local caller needs no secret.
    """
    response.headers["cache-control"] = "no-store"
    return await tokens.issue_admin_token()


@routes.post("/v1/oauth/token")
async def issue_service_token(
    client_id: Annotated[str, Depends(ClientGuard())], request: Request, tokens: TokenSignerDep, response: Response
) -> AccessToken:
    """Issue a token to one of fnplane's services, through OAuth's client credentials grant.

    The service sends its name and its secret with basic authentication.
    """
    form = QueryParams(await read_body(request, get_component(request, BodyLimits).size))
    if form.get("grant_type") != "client_credentials":
        raise Invalid("grant_type must be client_credentials.")
    response.headers["cache-control"] = "no-store"
    return await tokens.issue_service_token(client_id)


@routes.get("/.well-known/jwks.json", dependencies=PUBLIC)
async def list_signing_keys(tokens: TokenSignerDep) -> dict[str, Any]:
    """Get the public keys that verify this control plane's tokens, as a JSON Web Key Set."""
    return dict((await tokens.public_keys()).as_dict(private=False))


class NextSigningKey(BaseModel):
    """A new signing key that has not yet started to sign."""

    kid: str
    """The id of the new signing key."""
    signs_from: datetime
    """When the new key starts to sign tokens."""


@routes.post("/v1/admin/signing-keys/rotate", dependencies=[requires(Scope.ROTATE_KEYS)])
async def rotate_signing_key(tokens: TokenSignerDep) -> NextSigningKey:
    """Create a new signing key, which takes over after a short delay. Existing tokens stay valid until they expire."""
    key = await tokens.rotate()
    return NextSigningKey(kid=key.id, signs_from=key.active_from)


@routes.post("/sign")
async def notarize(
    body: NotarizeRequest, caller: Annotated[Principal, requires(Scope.NOTARY_SIGN)], tokens: TokenSignerDep
) -> NotarizeResponse:
    """Issue an assertion: a signed token that contains the request's `data` and names the caller.

    The assertion is valid for 3 hours by default, and for at most 12.
    """
    if len(body.model_dump_json().encode()) > _MAX_NOTARIZED_BYTES:
        raise Invalid(f"The body must be at most {_MAX_NOTARIZED_BYTES} bytes.")
    return NotarizeResponse(assertion=await tokens.notarize(caller.subject, body))
