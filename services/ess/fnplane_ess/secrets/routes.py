"""The routes that write, read, list and delete secrets.

A secret's URL starts with the entity that owns the secret, which is a function, an account or a task.
"""

from typing import Annotated, Literal
from uuid import UUID

from fastapi import Depends, Header, Path, Query, Request, Response
from pydantic import ValidationError

from fnplane_contracts.assertions import SecretsAssertion
from fnplane_contracts.enums import CaseInsensitiveEnum
from fnplane_contracts.errors import Forbidden, Invalid, NotFound
from fnplane_contracts.scopes import Scope
from fnplane_contracts.secrets import (
    ASSERTION_HEADER,
    NAMESPACE,
    NAMESPACE_HEADER,
    ListedKeys,
    ListResponse,
    SecretReadResponse,
    SecretWriteRequest,
    SecretWriteResponse,
)
from fnplane_core.clients.icms import AssertionRevocationChecker
from fnplane_core.identity import Principal
from fnplane_core.identity.issuers import TokenIssuer
from fnplane_core.service import Guard, get_component, provided, requires, router
from fnplane_core.service.guards import ScopeGuard
from fnplane_ess.secrets.service import SecretAddress, SecretService

routes = router("/v1/{entity_type}/{entity_id}")


class SecretQueryType(CaseInsensitiveEnum):
    """What a GET request asks for: a secret, its versions, or the contents of a folder."""

    FETCH_SECRET = "FETCH_SECRET"
    LIST_VERSIONS = "LIST_VERSIONS"
    LIST_SECRETS = "LIST_SECRETS"


class ReaderGuard(Guard):
    """Admits a caller who may read secrets.

    The caller sends either a token whose scopes allow reading secrets, or an assertion: a signed token that lists the
    secret paths that its holder may fetch. If both are sent, the assertion is ignored. This guard returns the
    assertion's paths, and the route must check the requested path against them.
    """

    async def admit(self, request: Request) -> Principal | SecretsAssertion:
        assertion = request.headers.get(ASSERTION_HEADER)
        if assertion is None or "authorization" in request.headers:
            return await ScopeGuard(Scope.READ_SECRETS, Scope.ADMINISTER_SECRETS).admit(request)
        claims = await get_component(request, TokenIssuer).verify(assertion)
        await get_component(request, AssertionRevocationChecker).require_unrevoked(assertion, claims)
        try:
            return SecretsAssertion.model_validate(claims.get("assertion"))
        except ValidationError as error:
            raise Forbidden("The assertion names no secretPaths.") from error


async def _entity(
    entity_type: Annotated[
        Literal["functions", "accounts", "tasks"], Path(description="The kind of entity that owns the secrets.")
    ],
    entity_id: Annotated[
        str, Path(pattern=r"^[A-Za-z0-9_.-]+$", max_length=128, description="The id of the function, account or task.")
    ],
    namespace: Annotated[
        Literal["nvcf"], Header(alias=NAMESPACE_HEADER, description="The namespace, which is always `nvcf`.")
    ],
) -> str:
    return f"{entity_type}/{entity_id}"


Entity = Annotated[str, Depends(_entity)]


async def _folder_address(
    entity: Entity,
    path: Annotated[
        str,
        Path(
            pattern=r"^([A-Za-z0-9_.-]+/?)*/*$",
            max_length=512,
            description="The path of a secret or folder in the entity.",
        ),
    ],
) -> SecretAddress:
    return SecretAddress(entity, path.rstrip("/"))


FolderPath = Annotated[SecretAddress, Depends(_folder_address)]


async def _secret_address(address: FolderPath) -> SecretAddress:
    if not address.path:
        raise Invalid("path: a secret's path cannot be empty.")
    return address


SecretPath = Annotated[SecretAddress, Depends(_secret_address)]
SecretServiceDep = Annotated[SecretService, provided(SecretService)]
Reader = Annotated[Principal | SecretsAssertion, Depends(ReaderGuard())]
QueryType = Annotated[
    SecretQueryType, Query(description="Whether to fetch a secret, list its versions or list a folder.")
]
CAN_WRITE = [requires(Scope.ADMINISTER_SECRETS)]


@routes.put("/{path:path}", dependencies=CAN_WRITE)
async def write_secret(body: SecretWriteRequest, address: SecretPath, secrets: SecretServiceDep) -> SecretWriteResponse:
    """Write a new version of a secret.

    For a conditional write, set `options.cas` to a version id. The write then succeeds only if that is the secret's
    latest version. To require that the secret does not exist yet, use the all-zero UUID.
    """
    return SecretWriteResponse(data=await secrets.write(address, body.data, body.options.cas if body.options else None))


@routes.get("/{path:path}")
async def read_secret(
    reader: Reader,
    address: FolderPath,
    secrets: SecretServiceDep,
    response: Response,
    query_type: QueryType = SecretQueryType.FETCH_SECRET,
    version: Annotated[UUID | None, Query(description="The version to fetch. The default is the latest.")] = None,
) -> SecretReadResponse | ListResponse:
    """Fetch a secret, list its versions or list a folder, as `query_type` selects.

    The caller needs the scope `ess:secrets-consumer` or `ess:secrets-admin`. An instance can instead send an assertion,
    which is a signed token that lists secret paths. An assertion permits only fetching the latest version of those
    secrets.
    """
    if isinstance(reader, SecretsAssertion):
        allowed = reader.namespace == NAMESPACE and str(address) in reader.secret_paths
        if not allowed or query_type is not SecretQueryType.FETCH_SECRET or version:
            raise Forbidden("An assertion allows only fetching the latest version of the paths that it names.")
    if query_type is SecretQueryType.LIST_SECRETS:
        return ListResponse(data=ListedKeys(keys=await secrets.list_children(address)))
    if query_type is SecretQueryType.LIST_VERSIONS:
        return ListResponse(data=ListedKeys(keys=await secrets.list_versions(await _secret_address(address))))
    response.headers["cache-control"] = "no-store"
    return SecretReadResponse(data=await secrets.read(await _secret_address(address), version))


@routes.delete("/{path:path}", dependencies=CAN_WRITE, status_code=204)
async def delete_secret(address: SecretPath, secrets: SecretServiceDep) -> None:
    """Delete a secret with all of its versions."""
    await secrets.delete(address)


@routes.get("")
async def list_entity(
    reader: Reader,
    entity: Entity,
    secrets: SecretServiceDep,
    response: Response,
    query_type: QueryType = SecretQueryType.FETCH_SECRET,
) -> SecretReadResponse | ListResponse:
    """List the top-level secrets and folders of an entity (a function, account or task).

    Set `query_type` to `LIST_SECRETS`. The caller needs the scope `ess:secrets-consumer` or `ess:secrets-admin`.
    """
    return await read_secret(reader, SecretAddress(entity, ""), secrets, response, query_type)


@routes.head(
    "",
    dependencies=[requires(Scope.READ_SECRETS, Scope.ADMINISTER_SECRETS, Scope.ADMINISTER_ENTITIES)],
    response_class=Response,
)
async def check_entity(entity: Entity, secrets: SecretServiceDep) -> None:
    """Check whether a function, account or task has any secrets. The status is 404 if it has none."""
    if not await secrets.list_children(SecretAddress(entity, "")):
        raise NotFound(f"{entity} has no secrets.")


@routes.delete("", dependencies=[requires(Scope.ADMINISTER_ENTITIES)], status_code=204)
async def delete_entity(entity: Entity, secrets: SecretServiceDep) -> None:
    """Delete all secrets of a function, account or task."""
    await secrets.delete_entity(entity)
