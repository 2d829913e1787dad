"""The routes that issue tokens and assertions, and publish and rotate the signing keys."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request, Response
from fastapi.security import HTTPBasic, HTTPBasicCredentials
from pydantic import BaseModel
from starlette.datastructures import QueryParams

from fnplane_apikeys.admission import BootstrapGuard
from fnplane_apikeys.tokens.service import Tokens
from fnplane_core.clients.apikeys import AccessToken, AdminToken, Notarize, Notarized
from fnplane_core.errors import Invalid, Unauthenticated
from fnplane_core.identity import Principal, Scope
from fnplane_core.service import PUBLIC, Guard, part, provided, requires, router
from fnplane_core.service.bodies import BodyLimits, read_body

_MOST_NOTARIZED_BYTES = 4096

routes = router()

TheTokens = Annotated[Tokens, provided(Tokens)]


class ClientGuard(Guard):
    """Admits a service by its client id and secret, sent as OAuth's `client_secret_basic`, and returns the id."""

    _basic = HTTPBasic()
    model, scheme_name = _basic.model, "client"

    async def admit(self, request: Request) -> str:
        try:
            given: HTTPBasicCredentials | None = await self._basic(request)
        except HTTPException:
            given = None
        if given is None or not part(request, Tokens).knows_client(given.username, given.password):
            raise Unauthenticated("The client id or its secret is missing or wrong.")
        return given.username


@routes.post("/v1/admin/keys", dependencies=[Depends(BootstrapGuard())])
async def issue_admin_token(tokens: TheTokens, response: Response) -> AdminToken:
    """Exchange the bootstrap secret for an admin token, which holds every scope for 12 hours.

    Under open admin, a local caller needs no secret.
    """
    response.headers["cache-control"] = "no-store"
    return await tokens.for_admin()


@routes.post("/v1/oauth/token")
async def issue_service_token(
    client_id: Annotated[str, Depends(ClientGuard())], request: Request, tokens: TheTokens, response: Response
) -> AccessToken:
    """Issue a token to one of fnplane's services, through OAuth's client credentials grant."""
    form = QueryParams(await read_body(request, part(request, BodyLimits).size))
    if form.get("grant_type") != "client_credentials":
        raise Invalid("grant_type must be client_credentials.")
    response.headers["cache-control"] = "no-store"
    return await tokens.for_service(client_id)


@routes.get("/.well-known/jwks.json", dependencies=PUBLIC)
async def list_signing_keys(tokens: TheTokens) -> dict[str, Any]:
    """Get the public keys that verify this control plane's tokens, as a JSON Web Key Set."""
    return dict((await tokens.public_keys()).as_dict(private=False))


class NextKey(BaseModel):
    kid: str
    """The id of the new signing key."""
    signs_from: datetime
    """When the new key starts to sign tokens."""


@routes.post("/v1/admin/signing-keys/rotate", dependencies=[requires(Scope.ROTATE_KEYS)])
async def rotate_signing_key(tokens: TheTokens) -> NextKey:
    """Create a new signing key, which takes over after a short delay. Existing tokens stay valid until they expire."""
    key = await tokens.rotate()
    return NextKey(kid=key.id, signs_from=key.active_from)


@routes.post("/sign")
async def notarize(
    body: Notarize, caller: Annotated[Principal, requires(Scope.NOTARY_SIGN)], tokens: TheTokens
) -> Notarized:
    """Sign an assertion that the caller vouches for `data`. The assertion is valid for up to 3 hours."""
    if len(body.model_dump_json().encode()) > _MOST_NOTARIZED_BYTES:
        raise Invalid(f"The body must be at most {_MOST_NOTARIZED_BYTES} bytes.")
    return Notarized(assertion=await tokens.notarize(caller.subject, body))
