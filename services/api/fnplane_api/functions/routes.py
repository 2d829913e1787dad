from typing import Annotated

from fastapi import Depends, Query
from pydantic import BeforeValidator

from fnplane_api.dependencies import FUNCTION, VERSION, FunctionId, Icms, TheFunctions, VersionId, version_in_path
from fnplane_api.functions.schemas import (
    FunctionIds,
    FunctionList,
    FunctionUpdate,
    FunctionView,
    NewFunction,
    OneFunction,
    Visibility,
)
from fnplane_api.secrets.schemas import as_data
from fnplane_api.store import Version
from fnplane_core.clients.icms import Events
from fnplane_core.errors import NotFound
from fnplane_core.identity import Principal, Scope
from fnplane_core.service import requires, router

routes = router("/v2/nvcf")

CanRegister = Annotated[Principal, requires(Scope.REGISTER_FUNCTION)]
CanList = Annotated[Principal, requires(Scope.LIST_FUNCTIONS, Scope.LIST_FUNCTIONS_DETAILS)]
ToUpdate = Annotated[Version, version_in_path(requires(Scope.UPDATE_FUNCTION))]
ToDelete = Annotated[Version, version_in_path(requires(Scope.DELETE_FUNCTION))]
ToInspect = Annotated[Version, version_in_path(requires(Scope.LIST_FUNCTIONS_DETAILS, Scope.DEPLOY_FUNCTION))]


def _split_at_commas(values: list[str]) -> list[str]:
    return [part for value in values for part in value.split(",") if part]


async def _visible(
    caller: CanList,
    functions: TheFunctions,
    visibility: Annotated[list[Visibility], Query(default_factory=list), BeforeValidator(_split_at_commas)],
) -> list[Version]:
    return await functions.visible_to(caller) if not visibility or Visibility.PRIVATE in visibility else []


Visible = Annotated[list[Version], Depends(_visible)]


@routes.post("/functions")
async def register_function(body: NewFunction, caller: CanRegister, functions: TheFunctions) -> OneFunction:
    return await _register(None, body, caller, functions)


@routes.post(FUNCTION + "/versions")
async def add_version(
    function_id: FunctionId, body: NewFunction, caller: CanRegister, functions: TheFunctions
) -> OneFunction:
    return await _register(function_id, body, caller, functions)


async def _register(
    function_id: FunctionId | None, body: NewFunction, caller: Principal, functions: TheFunctions
) -> OneFunction:
    if body.telemetries:
        raise NotFound("telemetries: this account has no telemetry with that id.")
    version = await functions.register(caller, body.to_definition(), as_data(body.secrets or []), function_id)
    return OneFunction(function=FunctionView.of(version, with_secrets=True))


@routes.get("/functions")
async def list_functions(versions: Visible) -> FunctionList:
    """One entry for each version."""
    return FunctionList(functions=[FunctionView.of(version) for version in versions])


@routes.get("/functions/ids")
async def list_function_ids(versions: Visible) -> FunctionIds:
    return FunctionIds(function_ids=list(dict.fromkeys(version.function_id for version in versions)))


@routes.get(FUNCTION + "/versions")
async def list_versions(function_id: FunctionId, caller: CanList, functions: TheFunctions) -> FunctionList:
    return await list_functions(await functions.versions(caller, function_id))


@routes.get(VERSION)
async def get_version(
    function_id: FunctionId,
    version_id: VersionId,
    caller: CanList,
    functions: TheFunctions,
    icms: Icms,
    include_secrets: Annotated[bool, Query(alias="includeSecrets")] = True,
) -> OneFunction:
    """With the scope `list_functions_details`, its instances and the names of its secrets too."""
    version = await functions.get(caller, function_id, version_id)
    if Scope.LIST_FUNCTIONS_DETAILS not in caller.scopes:
        return OneFunction(function=FunctionView.of(version))
    return OneFunction(function=FunctionView.of(version, await icms.fleet(version.id), with_secrets=include_secrets))


@routes.put(VERSION)
@routes.put("/metadata" + VERSION, deprecated=True)
async def update_version(body: FunctionUpdate, version: ToUpdate, functions: TheFunctions) -> OneFunction:
    return OneFunction(function=FunctionView.of(await functions.redefine(version, **body.changes())))


@routes.put("/ratelimit" + VERSION, status_code=204, deprecated=True)
async def set_rate_limit(body: FunctionUpdate, version: ToUpdate, functions: TheFunctions) -> None:
    await functions.redefine(version, **body.changes())


@routes.delete("/ratelimit" + VERSION, status_code=204)
async def remove_rate_limit(version: ToUpdate, functions: TheFunctions) -> None:
    await functions.redefine(version, rate_limit=None)


@routes.delete(VERSION, status_code=204)
async def delete_version(version: ToDelete, functions: TheFunctions) -> None:
    """Its deployment goes with it."""
    await functions.delete(version)


@routes.get("/events" + VERSION)
async def list_instance_events(version: ToInspect, icms: Icms) -> Events:
    """The latest 1,000 of the last 7 days, oldest first."""
    return Events(events=await icms.events(version.id))
