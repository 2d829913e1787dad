"""The routes that write, read, list and delete secrets. An entity is a function, an account or a task."""

from typing import Annotated, Literal
from uuid import UUID

from fastapi import Depends, Header, Path, Request, Response
from pydantic import BaseModel, ValidationError

from fnplane_core.clients import ess
from fnplane_core.clients.ess import Fetched, SecretsAssertion, Write, Written
from fnplane_core.errors import Forbidden, Invalid, NotFound
from fnplane_core.identity import Principal, Scope
from fnplane_core.identity.issuers import Issuer
from fnplane_core.identity.origins import Revocations
from fnplane_core.service import Guard, part, provided, requires, router
from fnplane_core.service.guards import ScopeGuard
from fnplane_core.wire import Choice
from fnplane_ess.secrets.service import Address, Secrets

routes = router("/v1/{entity_type}/{entity_id}")


class Query(Choice):
    """What a GET request asks for: a secret, its versions, or the contents of a folder."""

    FETCH_SECRET = "FETCH_SECRET"
    LIST_VERSIONS = "LIST_VERSIONS"
    LIST_SECRETS = "LIST_SECRETS"


class Keys(BaseModel):
    keys: list[str]
    """The paths in the folder, or the ids of the secret's versions."""


class Listed(BaseModel):
    data: Keys
    """The result of the listing."""


class ReaderGuard(Guard):
    """Admits a service token or, if there is none, an assertion that names the paths which its holder may fetch."""

    async def admit(self, request: Request) -> Principal | SecretsAssertion:
        assertion = request.headers.get(ess.ASSERTION_HEADER)
        if assertion is None or "authorization" in request.headers:
            return await ScopeGuard(Scope.READ_SECRETS, Scope.ADMINISTER_SECRETS).admit(request)
        claims = await part(request, Issuer).verify(assertion)
        await part(request, Revocations).require_unrevoked(assertion, claims)
        try:
            return SecretsAssertion.model_validate(claims.get("assertion"))
        except ValidationError as error:
            raise Forbidden("The assertion names no secretPaths.") from error


async def _entity(
    entity_type: Literal["functions", "accounts", "tasks"],
    entity_id: Annotated[str, Path(pattern=r"^[A-Za-z0-9_.-]+$", max_length=128)],
    namespace: Annotated[Literal["nvcf"], Header(alias=ess.NAMESPACE_HEADER)],
) -> str:
    return f"{entity_type}/{entity_id}"


Entity = Annotated[str, Depends(_entity)]


async def _folder(
    entity: Entity, path: Annotated[str, Path(pattern=r"^([A-Za-z0-9_.-]+/?)*/*$", max_length=512)]
) -> Address:
    return Address(entity, path.rstrip("/"))


Folder = Annotated[Address, Depends(_folder)]


async def _secret(address: Folder) -> Address:
    if not address.path:
        raise Invalid("path: a secret's path cannot be empty.")
    return address


AtPath = Annotated[Address, Depends(_secret)]
TheSecrets = Annotated[Secrets, provided(Secrets)]
Reader = Annotated[Principal | SecretsAssertion, Depends(ReaderGuard())]
CAN_WRITE = [requires(Scope.ADMINISTER_SECRETS)]


@routes.put("/{path:path}", dependencies=CAN_WRITE)
async def write_secret(body: Write, address: AtPath, secrets: TheSecrets) -> Written:
    """Write a new version of a secret. With `options.cas`, the write succeeds only if that is the latest version."""
    return Written(data=await secrets.write(address, body.data, body.options.cas if body.options else None))


@routes.get("/{path:path}")
async def read_secret(
    reader: Reader,
    address: Folder,
    secrets: TheSecrets,
    response: Response,
    query_type: Query = Query.FETCH_SECRET,
    version: UUID | None = None,
) -> Fetched | Listed:
    """Fetch a secret, list its versions or list a folder, as `query_type` selects.

    An assertion permits only fetching the latest version of the paths that it names.
    """
    if isinstance(reader, SecretsAssertion):
        allowed = reader.namespace == ess.NAMESPACE and str(address) in reader.secret_paths
        if not allowed or query_type is not Query.FETCH_SECRET or version:
            raise Forbidden("An assertion allows only fetching the latest version of the paths that it names.")
    if query_type is Query.LIST_SECRETS:
        return Listed(data=Keys(keys=await secrets.children(address)))
    if query_type is Query.LIST_VERSIONS:
        return Listed(data=Keys(keys=await secrets.versions(await _secret(address))))
    response.headers["cache-control"] = "no-store"
    return Fetched(data=await secrets.read(await _secret(address), version))


@routes.delete("/{path:path}", dependencies=CAN_WRITE, status_code=204)
async def delete_secret(address: AtPath, secrets: TheSecrets) -> None:
    """Delete a secret with all of its versions."""
    await secrets.delete(address)


@routes.get("")
async def list_entity(
    reader: Reader, entity: Entity, secrets: TheSecrets, response: Response, query_type: Query = Query.FETCH_SECRET
) -> Fetched | Listed:
    """List the secrets and folders at an entity's top level. Set `query_type` to `LIST_SECRETS`."""
    return await read_secret(reader, Address(entity, ""), secrets, response, query_type)


@routes.head(
    "",
    dependencies=[requires(Scope.READ_SECRETS, Scope.ADMINISTER_SECRETS, Scope.ADMINISTER_ENTITIES)],
    response_class=Response,
)
async def check_entity(entity: Entity, secrets: TheSecrets) -> None:
    """Check whether an entity has any secrets. The status is 404 if it has none."""
    if not await secrets.children(Address(entity, "")):
        raise NotFound(f"{entity} has no secrets.")


@routes.delete("", dependencies=[requires(Scope.ADMINISTER_ENTITIES)], status_code=204)
async def delete_entity(entity: Entity, secrets: TheSecrets) -> None:
    """Delete all of an entity's secrets."""
    await secrets.delete_entity(entity)
