"""HTTP routes that register, list, update and delete functions and their versions."""

from typing import Annotated

from fastapi import Depends, Query
from pydantic import BeforeValidator

from fnplane_api.functions.dependencies import (
    FUNCTION_PATH,
    VERSION_PATH,
    FunctionId,
    FunctionServiceDep,
    IcmsDep,
    VersionId,
    version_in_path,
)
from fnplane_api.functions.schemas import FunctionIds, FunctionList, FunctionResponse, FunctionView, view_for
from fnplane_api.telemetries.routes import TelemetryServiceDep
from fnplane_api.versions.store import FunctionVersion
from fnplane_contracts.api.function_requests import FunctionUpdate, NewFunction
from fnplane_contracts.api.functions import Visibility
from fnplane_contracts.definitions import as_secret_data
from fnplane_contracts.errors import Invalid
from fnplane_contracts.fleet import WorkloadEvents
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.pacing import paced
from fnplane_core.service import requires, router
from fnplane_core.service.routing import listing

routes = router("/v2/nvcf")

CanRegister = Annotated[Principal, requires(Scope.REGISTER_FUNCTION)]
CanList = Annotated[Principal, requires(Scope.LIST_FUNCTIONS, Scope.LIST_FUNCTIONS_DETAILS)]
CanUpdate = Annotated[Principal, requires(Scope.UPDATE_FUNCTION)]
VersionToUpdate = Annotated[FunctionVersion, version_in_path(requires(Scope.UPDATE_FUNCTION))]
VersionToDelete = Annotated[FunctionVersion, version_in_path(requires(Scope.DELETE_FUNCTION))]
VersionToInspect = Annotated[
    FunctionVersion, version_in_path(requires(Scope.LIST_FUNCTIONS_DETAILS, Scope.DEPLOY_FUNCTION))
]


def _split_at_commas(values: list[str]) -> list[str]:
    return [part for value in values for part in value.split(",") if part]


async def _visible_versions(
    caller: CanList,
    functions: FunctionServiceDep,
    visibility: Annotated[
        list[Visibility],
        Query(
            default_factory=list,
            description="Which functions to list: the account's own (`private`), those shared with it "
            "(`authorized`), or those shared with everyone (`public`). Separate several with commas. "
            "The default is all.",
        ),
        BeforeValidator(_split_at_commas),
    ],
) -> tuple[Principal, list[FunctionVersion]]:
    return caller, await functions.visible_to(caller, set(visibility or Visibility))


async def _function_list(caller: Principal, versions: list[FunctionVersion]) -> FunctionList:
    return FunctionList(functions=[view_for(caller.account, version) async for version in paced(versions)])


VisibleVersions = Annotated[tuple[Principal, list[FunctionVersion]], Depends(_visible_versions)]


@routes.post("/functions")
async def register_function(
    body: NewFunction, caller: CanRegister, functions: FunctionServiceDep, telemetries: TelemetryServiceDep
) -> FunctionResponse:
    """Create a function with its first version. The version takes no calls until it is deployed."""
    return await _register(None, body, caller, functions, telemetries)


@routes.post(FUNCTION_PATH + "/versions")
async def add_version(
    function_id: FunctionId,
    body: NewFunction,
    caller: CanRegister,
    functions: FunctionServiceDep,
    telemetries: TelemetryServiceDep,
) -> FunctionResponse:
    """Add a version to an existing function. The version takes no calls until it is deployed.

    All versions of an LLM function share their routing methods, token rate limits and priorities. Those that this
    request sets are applied to the earlier versions at once. Those that it omits are copied from the earlier versions.
    """
    return await _register(function_id, body, caller, functions, telemetries)


async def _register(
    function_id: FunctionId | None,
    body: NewFunction,
    caller: Principal,
    functions: FunctionServiceDep,
    telemetries: TelemetryServiceDep,
) -> FunctionResponse:
    async with telemetries.holding(caller.account, body.telemetries):
        version = await functions.register(
            caller, body.to_definition(), as_secret_data(body.secrets or []), function_id
        )
    return FunctionResponse(function=FunctionView.of(version, with_secrets=True))


@routes.get("/functions")
@listing
async def list_functions(visible: VisibleVersions) -> FunctionList:
    """List the functions that the caller can see, with one entry for each version.

    `visibility` selects the account's own functions (`private`), those shared with it (`authorized`), or those shared
    with everyone (`public`). By default, all three kinds are listed.
    """
    return await _function_list(*visible)


@routes.get("/functions/ids")
@listing
async def list_function_ids(visible: VisibleVersions) -> FunctionIds:
    """List the ids of the functions that the caller can see.

    `visibility` selects the account's own functions (`private`), those shared with it (`authorized`), and `public`
    ones. By default, all three are listed.
    """
    _, versions = visible
    return FunctionIds(function_ids=list(dict.fromkeys(version.function_id for version in versions)))


@routes.get(FUNCTION_PATH + "/versions")
@listing
async def list_versions(function_id: FunctionId, caller: CanList, functions: FunctionServiceDep) -> FunctionList:
    """List the versions of a function that the caller can see, oldest first."""
    return await _function_list(caller, await functions.usable_versions(caller, function_id))


@routes.get(VERSION_PATH)
async def get_version(
    function_id: FunctionId,
    version_id: VersionId,
    caller: CanList,
    functions: FunctionServiceDep,
    icms: IcmsDep,
    include_secrets: Annotated[
        bool, Query(alias="includeSecrets", description="Whether to include the names of the secrets.")
    ] = True,
) -> FunctionResponse:
    """Get a function version.

    If the caller's account owns the function and the caller has the scope `list_functions_details`, the response also
    has the version's instances and the names of its secrets. If that caller has `deploy_function` too, the response
    also has the version's annotations.
    """
    (version,) = await functions.usable_versions(caller, function_id, version_id)
    if Scope.LIST_FUNCTIONS_DETAILS not in caller.scopes or version.account != caller.account:
        return FunctionResponse(function=view_for(caller.account, version))
    view = FunctionView.of(version, await icms.fleet(version.id), with_secrets=include_secrets)
    annotations = version.definition.annotations if Scope.DEPLOY_FUNCTION in caller.scopes else None
    return FunctionResponse(function=view.changed(annotations=annotations))


@routes.put(VERSION_PATH)
@routes.put("/metadata" + VERSION_PATH, deprecated=True)
async def update_version(
    function_id: FunctionId,
    version_id: VersionId,
    body: FunctionUpdate,
    caller: CanUpdate,
    functions: FunctionServiceDep,
) -> FunctionResponse:
    """Update a version's tags, annotations, rate limit or LLM settings.

    `modelUpdates` and `llmInvocationConfig` change every version of the function.
    """
    version = await functions.get(caller, function_id, version_id)
    if shared := body.shared_llm_settings():
        await functions.update_llm_settings(caller, version, shared)
    return FunctionResponse(function=FunctionView.of(await functions.update_definition(version, **body.changes())))


@routes.put("/ratelimit" + VERSION_PATH, status_code=204, deprecated=True)
async def set_rate_limit(body: FunctionUpdate, version: VersionToUpdate, functions: FunctionServiceDep) -> None:
    """Set a version's rate limit. This route is deprecated: use `PUT` on the version instead."""
    if body.shared_llm_settings():
        raise Invalid(f"modelUpdates and llmInvocationConfig are changed with PUT /v2/nvcf{VERSION_PATH}.")
    await functions.update_definition(version, **body.changes())


@routes.delete("/ratelimit" + VERSION_PATH, status_code=204)
async def remove_rate_limit(version: VersionToUpdate, functions: FunctionServiceDep) -> None:
    """Remove a version's rate limit."""
    await functions.update_definition(version, rate_limit=None)


@routes.delete(VERSION_PATH, status_code=204)
async def delete_version(version: VersionToDelete, functions: FunctionServiceDep) -> None:
    """Delete a function version, with its deployment and its secrets."""
    await functions.delete(version)


@routes.get("/events" + VERSION_PATH)
async def list_instance_events(version: VersionToInspect, icms: IcmsDep) -> WorkloadEvents:
    """List the events of a version's instances: the latest 1,000 from the last 7 days, oldest first."""
    return WorkloadEvents(events=await icms.events(version.id))
