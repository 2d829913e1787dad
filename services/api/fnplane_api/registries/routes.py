from typing import Annotated
from uuid import UUID

from fastapi import Path, Query

from fnplane_api.registries.model import ArtifactType
from fnplane_api.registries.schemas import (
    WELL_KNOWN,
    CredentialList,
    CredentialPatch,
    CredentialView,
    NewCredential,
    OneCredential,
    Provisioner,
    RecognizedRegistries,
    Registry,
)
from fnplane_api.registries.service import Registries
from fnplane_core.identity import Principal, Scope
from fnplane_core.service import provided, requires, router

routes = router("/v2/nvcf")

ALL = "/registry-credentials"
ONE = ALL + "/{registryCredentialId}"
CredentialId = Annotated[UUID, Path(alias="registryCredentialId")]
CanManage = Annotated[Principal, requires(Scope.MANAGE_REGISTRY_CREDENTIALS)]
TheRegistries = Annotated[Registries, provided(Registries)]


@routes.post(ALL)
async def add_credential(body: NewCredential, caller: CanManage, registries: TheRegistries) -> OneCredential:
    """It is used from the next pull on, by deployments that already exist too."""
    credential = await registries.add(caller.account, body)
    return OneCredential(registry_credential=CredentialView.of(caller.account, credential))


@routes.get(ALL)
async def list_credentials(
    caller: CanManage,
    registries: TheRegistries,
    kinds: Annotated[list[ArtifactType] | None, Query(alias="artifactType")] = None,
    provisioners: Annotated[list[Provisioner] | None, Query(alias="provisionedBy")] = None,
) -> CredentialList:
    views = [CredentialView.of(caller.account, credential) for credential in await registries.all(caller.account)]
    views = [view for view in views if not kinds or set(kinds) & set(view.artifact_types)]
    return CredentialList(
        registry_credentials=[it for it in views if it.provisioned_by in (provisioners or Provisioner)]
    )


@routes.get(ONE)
async def get_credential(id: CredentialId, caller: CanManage, registries: TheRegistries) -> OneCredential:
    credential = await registries.get(caller.account, id)
    return OneCredential(registry_credential=CredentialView.of(caller.account, credential))


@routes.patch(ONE)
async def patch_credential(
    id: CredentialId, body: CredentialPatch, caller: CanManage, registries: TheRegistries
) -> OneCredential:
    """A secret replaces the name and the value. Artifact types are added."""
    credential = await registries.patch(caller.account, id, body)
    return OneCredential(registry_credential=CredentialView.of(caller.account, credential))


@routes.delete(ONE, status_code=204)
async def delete_credential(id: CredentialId, caller: CanManage, registries: TheRegistries) -> None:
    await registries.delete(caller.account, id)


@routes.get("/recognized-registries")
async def list_recognized_registries(caller: CanManage) -> RecognizedRegistries:
    """Some well-known ones. Any other host can be used too."""
    listed = {
        kind: [Registry(name=it, hostname=host) for host, it in names.items()] for kind, names in WELL_KNOWN.items()
    }
    return RecognizedRegistries(recognized_registries=listed)
