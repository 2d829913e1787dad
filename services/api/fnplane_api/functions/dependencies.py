"""Paths and FastAPI dependencies shared by the routes that act on a function or a version."""

from typing import Annotated, Any
from uuid import UUID

from fastapi import Depends, Path, Response

from fnplane_api.functions.service import FunctionService
from fnplane_api.versions.store import FunctionVersion
from fnplane_contracts.base import ApiModel
from fnplane_contracts.scopes import Scope
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.identity import Principal
from fnplane_core.service import provided, requires

FUNCTION_PATH = "/functions/{functionId}"
VERSION_PATH = FUNCTION_PATH + "/versions/{versionId}"
MONITORING_SCOPES = (Scope.LIST_FUNCTIONS, Scope.LIST_FUNCTIONS_DETAILS, Scope.DEPLOY_FUNCTION)

FunctionId = Annotated[UUID, Path(alias="functionId")]
VersionId = Annotated[UUID, Path(alias="versionId")]
FunctionServiceDep = Annotated[FunctionService, provided(FunctionService)]
IcmsDep = Annotated[IcmsClient, provided(IcmsClient)]
CanMonitor = Annotated[Principal, requires(*MONITORING_SCOPES)]


def version_in_path(guard: Any) -> Any:
    """Return a dependency that authorizes the caller with `guard` and loads the version named in the URL path.

    The version must belong to the caller's account. If the caller's credential is restricted to some functions, this
    version must be among them. Use the dependency as `Annotated[FunctionVersion, version_in_path(requires(...))]`.
    """

    async def find(
        caller: Annotated[Principal, guard],
        function_id: FunctionId,
        version_id: VersionId,
        functions: FunctionServiceDep,
    ) -> FunctionVersion:
        return await functions.get(caller, function_id, version_id)

    return Depends(find)


def response_with_nulls(view: ApiModel) -> Response:
    """Return a JSON response that keeps null fields, for models in which null has a meaning.

    Other responses omit null fields.
    """
    return Response(view.model_dump_json(), media_type="application/json")
