"""HTTP routes that manage an account's registry credentials."""

from typing import Annotated
from uuid import UUID

from fastapi import Path, Query

from fnplane_api.registries.model import ArtifactType
from fnplane_api.registries.schemas import (
    WELL_KNOWN_REGISTRIES,
    CredentialList,
    CredentialPatch,
    CredentialResponse,
    CredentialView,
    NewCredential,
    Provisioner,
    RecognizedRegistries,
    RecognizedRegistry,
)
from fnplane_api.registries.service import RegistryService
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.service import provided, requires, router

routes = router("/v2/nvcf")

CREDENTIALS_PATH = "/registry-credentials"
CREDENTIAL_PATH = CREDENTIALS_PATH + "/{registryCredentialId}"
CredentialId = Annotated[UUID, Path(alias="registryCredentialId")]
CanManage = Annotated[Principal, requires(Scope.MANAGE_REGISTRY_CREDENTIALS)]
RegistryServiceDep = Annotated[RegistryService, provided(RegistryService)]


@routes.post(CREDENTIALS_PATH)
async def add_credential(body: NewCredential, caller: CanManage, registries: RegistryServiceDep) -> CredentialResponse:
    """Add a credential for a private registry.

    It is used from the next pull on, including by existing deployments. The registry is not contacted to check it.
    """
    credential = await registries.add(caller.account, body)
    return CredentialResponse(registry_credential=CredentialView.of(caller.account, credential))


@routes.get(CREDENTIALS_PATH)
async def list_credentials(
    caller: CanManage,
    registries: RegistryServiceDep,
    kinds: Annotated[
        list[ArtifactType] | None,
        Query(alias="artifactType", description="List only credentials for these artifact types."),
    ] = None,
    provisioners: Annotated[
        list[Provisioner] | None,
        Query(alias="provisionedBy", description="List only credentials that these provisioners added."),
    ] = None,
) -> CredentialList:
    """List the account's registry credentials, optionally filtered by artifact type or by creator (`SYSTEM` or `USER`).

    `SYSTEM` credentials were created together with the account. `USER` credentials were added later.
    """
    views = [CredentialView.of(caller.account, credential) for credential in await registries.all(caller.account)]
    views = [view for view in views if not kinds or set(kinds) & set(view.artifact_types)]
    return CredentialList(
        registry_credentials=[view for view in views if view.provisioned_by in (provisioners or Provisioner)]
    )


@routes.get(CREDENTIAL_PATH)
async def get_credential(id: CredentialId, caller: CanManage, registries: RegistryServiceDep) -> CredentialResponse:
    """Get a registry credential. Its secret value is never returned."""
    credential = await registries.get(caller.account, id)
    return CredentialResponse(registry_credential=CredentialView.of(caller.account, credential))


@routes.patch(CREDENTIAL_PATH)
async def patch_credential(
    id: CredentialId, body: CredentialPatch, caller: CanManage, registries: RegistryServiceDep
) -> CredentialResponse:
    """Update a registry credential.

    `secret` replaces both the credential's name and its value. The types in `artifactTypeEnums` are added to the
    credential's existing artifact types.
    """
    credential = await registries.patch(caller.account, id, body)
    return CredentialResponse(registry_credential=CredentialView.of(caller.account, credential))


@routes.delete(CREDENTIAL_PATH, status_code=204)
async def delete_credential(id: CredentialId, caller: CanManage, registries: RegistryServiceDep) -> None:
    """Delete a registry credential.

    The request is refused if the credential was created with the account, or if a function uses the registry and has no
    other credential for it.
    """
    await registries.delete(caller.account, id)


@routes.get("/recognized-registries")
async def list_recognized_registries(caller: CanManage) -> RecognizedRegistries:
    """List some well-known registries, by artifact type. Credentials can be added for any other host too."""
    by_type = {
        kind: [RecognizedRegistry(name=name, hostname=host) for host, name in names.items()]
        for kind, names in WELL_KNOWN_REGISTRIES.items()
    }
    return RecognizedRegistries(recognized_registries=by_type)
