"""What the routes of every feature ask for."""

from typing import Annotated, Any
from uuid import UUID

from fastapi import Depends, Path

from fnplane_api.functions.service import Functions
from fnplane_api.store import Version
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.identity import Principal
from fnplane_core.service import provided

FUNCTION = "/functions/{functionId}"
VERSION = FUNCTION + "/versions/{versionId}"

FunctionId = Annotated[UUID, Path(alias="functionId")]
VersionId = Annotated[UUID, Path(alias="versionId")]
TheFunctions = Annotated[Functions, provided(Functions)]
Icms = Annotated[IcmsClient, provided(IcmsClient)]


def version_in_path(guard: Any) -> Any:
    """For `Annotated[Version, version_in_path(requires(...))]`: the version, if it is the caller's and is covered."""

    async def find(
        caller: Annotated[Principal, guard], function_id: FunctionId, version_id: VersionId, functions: TheFunctions
    ) -> Version:
        return await functions.get(caller, function_id, version_id)

    return Depends(find)
