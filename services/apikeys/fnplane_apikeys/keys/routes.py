"""The routes with which owners manage their API keys, and with which services check those keys."""

from typing import Annotated
from uuid import UUID

from fastapi import Depends, Header, Path, Response

from fnplane_apikeys.admin_access import TokenOrOpenAdminGuard
from fnplane_apikeys.keys import model, schemas
from fnplane_apikeys.keys.schemas import KeyList, KeyView, ServiceId, ServiceView
from fnplane_apikeys.keys.service import KeyService, OwnerScope
from fnplane_contracts.accounts import AccountId
from fnplane_contracts.apikeys import KeyEvaluationRequest, KeyEvaluationResponse
from fnplane_contracts.errors import Forbidden, NotFound
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.service import provided, router

CAN_MANAGE = Depends(TokenOrOpenAdminGuard(Scope.MANAGE_KEYS))
CAN_CHECK = Depends(TokenOrOpenAdminGuard(Scope.CHECK_KEYS))
MAX_OWNER_ID_CHARS = 256

routes = router("/v1")

KeyServiceDep = Annotated[KeyService, provided(KeyService)]
IssuerHeader = Annotated[
    ServiceId, Header(alias="Key-Issuer-Id", description="The id of the service that issues the keys.")
]
OwnerAccountHeader = Annotated[
    AccountId | None,
    Header(
        alias="Key-Owner-Account",
        description="The owner's account, by default the caller's. Only an admin can name another.",
    ),
]
OwnerHeader = Annotated[
    str,
    Header(
        alias="Key-Owner-Id", min_length=1, max_length=MAX_OWNER_ID_CHARS, description="The name of the keys' owner."
    ),
]
Namespace = Annotated[str, Path(description="Where the key is used: `nvcf` for functions, or `nvct` for tasks.")]


async def _owner_in_headers(
    caller: Annotated[Principal, CAN_MANAGE],
    issuer: IssuerHeader,
    owner_id: OwnerHeader,
    account: OwnerAccountHeader = None,
) -> OwnerScope:
    if account not in (None, caller.account) and not caller.is_admin:
        raise Forbidden("Key-Owner-Account: only an admin can name another account.")
    return OwnerScope(caller, account or caller.account, owner_id, issuer)


OwnerInHeaders = Annotated[OwnerScope, Depends(_owner_in_headers)]


@routes.post("/keys")
async def create_key(body: schemas.NewKey, owner: OwnerInHeaders, keys: KeyServiceDep, response: Response) -> KeyView:
    """Create an API key. This is the only response that contains the key's full value."""
    key, value = await keys.create(
        owner,
        description=body.description,
        expires_at=body.expires_at,
        authorizations=body.authorizations,
        audiences=body.audience_service_ids,
    )
    response.headers["cache-control"] = "no-store"
    return KeyView.of(key, keys.clock()).model_copy(update={"value": value})


@routes.get("/keys")
async def list_keys(owner: OwnerInHeaders, keys: KeyServiceDep) -> KeyList:
    """List the API keys that the service in `Key-Issuer-Id` issued to the owner in `Key-Owner-Id`.

    Both are request headers. The keys' values are masked, and their permissions (`authorizations`) are left out.
    """
    return KeyList.of(await keys.list_keys(owner), keys.clock())


@routes.get("/keys/{key_id}")
async def get_key(key_id: UUID, owner: OwnerInHeaders, keys: KeyServiceDep) -> KeyView:
    """Get one API key, with its value masked."""
    return KeyView.of(await keys.get(owner, key_id), keys.clock())


@routes.delete("/keys/{key_id}", status_code=204)
async def revoke_key(key_id: UUID, owner: OwnerInHeaders, keys: KeyServiceDep) -> None:
    """Revoke an API key permanently."""
    await keys.revoke(await keys.get(owner, key_id))


@routes.put("/keys/{key_id}/authorizations")
async def authorize_key(
    key_id: UUID, body: schemas.AuthorizationsUpdate, owner: OwnerInHeaders, keys: KeyServiceDep
) -> KeyView:
    """Replace the permissions (`authorizations`) of an active API key."""
    return KeyView.of(await keys.set_authorizations(owner, key_id, body.authorizations), keys.clock())


@routes.post("/introspect", dependencies=[CAN_CHECK])
async def introspect_key(
    body: schemas.IntrospectionRequest, keys: KeyServiceDep, response: Response
) -> schemas.IntrospectionResponse:
    """Get an API key's owner and permissions, if the key is active and valid for the given service."""
    key = await keys.introspect(body.key, body.audience_service_id)
    response.headers["cache-control"] = "max-age=360"
    return schemas.IntrospectionResponse(
        owner_id=key.owner_id, key_id=key.id, issuer_service_id=key.issuer, authorizations=key.authorizations
    )


@routes.post("/namespaces/{namespace}/evaluations/apikey.allow", dependencies=[CAN_CHECK])
async def evaluate_key(namespace: Namespace, body: KeyEvaluationRequest, keys: KeyServiceDep) -> KeyEvaluationResponse:
    """Validate an API key for functions (namespace `nvcf`) or tasks (`nvct`), and get its permissions.

    A key's permissions are a list of policies, each for one service. The key must have a policy for the service that
    the namespace selects, and only the first such policy is returned. An invalid key also gets status 200, with
    `allowed` set to false.
    """
    result = await keys.evaluate(body.input.api_key, model.audience_of(namespace))
    return KeyEvaluationResponse(namespace=namespace, rule_name="apikey.allow", result=result)


@routes.get("/services", dependencies=[CAN_MANAGE])
async def list_services() -> schemas.ServiceList:
    """List the services that an API key can be issued for."""
    return schemas.ServiceList(services=[await get_service(id) for id in model.SERVICES])


@routes.get("/services/{service_id}", dependencies=[CAN_MANAGE])
async def get_service(service_id: Annotated[str, Path(description="The service's id.")]) -> ServiceView:
    """Get one service that an API key can be issued for, with the limits on its keys."""
    if service_id not in model.SERVICES:
        raise NotFound("There is no such service.")
    return ServiceView(service_id=service_id, service_name=model.SERVICES[service_id])
