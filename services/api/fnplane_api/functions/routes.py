"""HTTP routes that register, list, update and delete functions and their versions."""

from typing import Annotated

from fastapi import Depends, Query
from pydantic import BeforeValidator

from fnplane_api.dependencies import FUNCTION, VERSION, FunctionId, Icms, TheFunctions, VersionId, version_in_path
from fnplane_api.functions.model import Visibility
from fnplane_api.functions.schemas import (
    FunctionIds,
    FunctionList,
    FunctionUpdate,
    FunctionView,
    NewFunction,
    OneFunction,
    view_for,
)
from fnplane_api.store import Version
from fnplane_api.telemetries.routes import TheDestinations
from fnplane_core.clients.icms import Events
from fnplane_core.definitions import as_data
from fnplane_core.errors import Invalid
from fnplane_core.identity import Principal, Scope
from fnplane_core.service import requires, router

routes = router("/v2/nvcf")

CanRegister = Annotated[Principal, requires(Scope.REGISTER_FUNCTION)]
CanList = Annotated[Principal, requires(Scope.LIST_FUNCTIONS, Scope.LIST_FUNCTIONS_DETAILS)]
CanUpdate = Annotated[Principal, requires(Scope.UPDATE_FUNCTION)]
ToUpdate = Annotated[Version, version_in_path(requires(Scope.UPDATE_FUNCTION))]
ToDelete = Annotated[Version, version_in_path(requires(Scope.DELETE_FUNCTION))]
ToInspect = Annotated[Version, version_in_path(requires(Scope.LIST_FUNCTIONS_DETAILS, Scope.DEPLOY_FUNCTION))]


def _split_at_commas(values: list[str]) -> list[str]:
    return [part for value in values for part in value.split(",") if part]


async def _visible(
    caller: CanList,
    functions: TheFunctions,
    visibility: Annotated[list[Visibility], Query(default_factory=list), BeforeValidator(_split_at_commas)],
) -> FunctionList:
    return _listed(caller, await functions.visible_to(caller, set(visibility or Visibility)))


def _listed(caller: Principal, versions: list[Version]) -> FunctionList:
    return FunctionList(functions=[view_for(caller.account, version) for version in versions])


Visible = Annotated[FunctionList, Depends(_visible)]


@routes.post("/functions")
async def register_function(
    body: NewFunction, caller: CanRegister, functions: TheFunctions, destinations: TheDestinations
) -> OneFunction:
    """Create a function with its first version. The version takes no calls until it is deployed."""
    return await _register(None, body, caller, functions, destinations)


@routes.post(FUNCTION + "/versions")
async def add_version(
    function_id: FunctionId,
    body: NewFunction,
    caller: CanRegister,
    functions: TheFunctions,
    destinations: TheDestinations,
) -> OneFunction:
    """Add a version to an existing function. The version takes no calls until it is deployed."""
    return await _register(function_id, body, caller, functions, destinations)


async def _register(
    function_id: FunctionId | None,
    body: NewFunction,
    caller: Principal,
    functions: TheFunctions,
    destinations: TheDestinations,
) -> OneFunction:
    async with destinations.holding(caller.account, body.telemetries):
        version = await functions.register(caller, body.to_definition(), as_data(body.secrets or []), function_id)
    return OneFunction(function=FunctionView.of(version, with_secrets=True))


@routes.get("/functions")
async def list_functions(visible: Visible) -> FunctionList:
    """List the functions that the caller can see, with one entry for each version.

    `visibility` selects the account's own functions (`private`), those shared with it (`authorized`), and `public`
    ones. By default, all three are listed.
    """
    return visible


@routes.get("/functions/ids")
async def list_function_ids(visible: Visible) -> FunctionIds:
    """List the ids of the functions that the caller can see. `visibility` filters them as in the function list."""
    return FunctionIds(function_ids=list(dict.fromkeys(version.id for version in visible.functions)))


@routes.get(FUNCTION + "/versions")
async def list_versions(function_id: FunctionId, caller: CanList, functions: TheFunctions) -> FunctionList:
    """List the versions of a function that the caller can see, oldest first."""
    return _listed(caller, await functions.usable(caller, function_id))


@routes.get(VERSION)
async def get_version(
    function_id: FunctionId,
    version_id: VersionId,
    caller: CanList,
    functions: TheFunctions,
    icms: Icms,
    include_secrets: Annotated[bool, Query(alias="includeSecrets")] = True,
) -> OneFunction:
    """Get a function version.

    An owner with the scope `list_functions_details` also gets the version's instances and the names of its secrets.
    With `deploy_function` as well, the owner gets its annotations.
    """
    (version,) = await functions.usable(caller, function_id, version_id)
    if Scope.LIST_FUNCTIONS_DETAILS not in caller.scopes or version.account != caller.account:
        return OneFunction(function=view_for(caller.account, version))
    view = FunctionView.of(version, await icms.fleet(version.id), with_secrets=include_secrets)
    annotations = version.definition.annotations if Scope.DEPLOY_FUNCTION in caller.scopes else None
    return OneFunction(function=view.changed(annotations=annotations))


@routes.put(VERSION)
@routes.put("/metadata" + VERSION, deprecated=True)
async def update_version(
    function_id: FunctionId, version_id: VersionId, body: FunctionUpdate, caller: CanUpdate, functions: TheFunctions
) -> OneFunction:
    """Update a version's tags, annotations, rate limit or LLM settings.

    `modelUpdates` and `llmInvocationConfig` change every version of the function.
    """
    version = await functions.get(caller, function_id, version_id)
    if shared := body.shared():
        await functions.share(caller, version, shared)
    return OneFunction(function=FunctionView.of(await functions.redefine(version, **body.changes())))


@routes.put("/ratelimit" + VERSION, status_code=204, deprecated=True)
async def set_rate_limit(body: FunctionUpdate, version: ToUpdate, functions: TheFunctions) -> None:
    """Set a version's rate limit. This route is deprecated: use `PUT` on the version instead."""
    if body.shared():
        raise Invalid(f"modelUpdates and llmInvocationConfig are changed with PUT /v2/nvcf{VERSION}.")
    await functions.redefine(version, **body.changes())


@routes.delete("/ratelimit" + VERSION, status_code=204)
async def remove_rate_limit(version: ToUpdate, functions: TheFunctions) -> None:
    """Remove a version's rate limit."""
    await functions.redefine(version, rate_limit=None)


@routes.delete(VERSION, status_code=204)
async def delete_version(version: ToDelete, functions: TheFunctions) -> None:
    """Delete a function version, with its deployment and its secrets."""
    await functions.delete(version)


@routes.get("/events" + VERSION)
async def list_instance_events(version: ToInspect, icms: Icms) -> Events:
    """List the events of a version's instances: the latest 1,000 from the last 7 days, oldest first."""
    return Events(events=await icms.events(version.id))
