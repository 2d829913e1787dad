"""HTTP routes that report queue depths, summed over all `invocation` replicas, and a call's position in its queue."""

from typing import Annotated
from uuid import UUID

from fastapi import Path

from fnplane_api.functions.dependencies import FUNCTION_PATH, VERSION_PATH, FunctionId, FunctionServiceDep, VersionId
from fnplane_api.versions.store import FunctionVersion
from fnplane_contracts.base import ApiModel
from fnplane_contracts.errors import Invalid, NotFound, Unavailable
from fnplane_contracts.routing import FunctionStatus
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.service import provided, requires, router
from fnplane_relay.protocol.load import LoadAggregator

routes = router("/v2/nvcf/queues")

LoadAggregatorDep = Annotated[LoadAggregator, provided(LoadAggregator)]


class QueueView(ApiModel):
    function_id: UUID
    """The function's id."""
    function_version_id: UUID
    """The version's id."""
    function_name: str
    """The function's name."""
    function_status: FunctionStatus
    """The version's deployment status."""
    queue_depth: int
    """The number of calls that are waiting for an instance."""
    size: int
    """The same as `queueDepth`, under the name that nvcf-cli reads."""


class QueueList(ApiModel):
    function_id: UUID
    """The function's id."""
    queues: list[QueueView]
    """One queue for each deployed version."""


class PositionView(ApiModel):
    function_id: UUID
    """The id of the function that was called."""
    function_version_id: UUID
    """The id of the version that the call is queued for."""
    position_in_queue: int
    """The number of calls ahead of this one in the queue of the `invocation` replica that holds it.

    Calls that are queued at other replicas are not counted.
    """
    position: int
    """The same as `positionInQueue`, under the name that nvcf-cli reads."""


@routes.get("/{requestId}/position")
async def get_position(
    request_id: Annotated[UUID, Path(alias="requestId")],
    caller: Annotated[Principal, requires(Scope.QUEUE_DETAILS)],
    functions: FunctionServiceDep,
    load_aggregator: LoadAggregatorDep,
) -> PositionView:
    """Get a call's position in its queue. Returns 400 if the call is no longer queued."""
    position = await load_aggregator.position(request_id)
    if position is None or position.account != caller.account:
        raise NotFound(f"There is no request {request_id}.")
    await functions.usable_versions(caller, position.function_id, position.version_id)
    if position.ahead is None:
        raise Invalid(f"Request {request_id} is no longer in the queue.")
    return PositionView(
        function_id=position.function_id,
        function_version_id=position.version_id,
        position_in_queue=position.ahead,
        position=position.ahead,
    )


@routes.get(FUNCTION_PATH)
async def get_function_queues(
    function_id: FunctionId,
    caller: Annotated[Principal, requires(Scope.QUEUE_DETAILS)],
    functions: FunctionServiceDep,
    load_aggregator: LoadAggregatorDep,
) -> QueueList:
    """Get the queue depth of each of a function's deployed versions. Returns 404 if none is deployed.

    A version whose status is `ERROR` counts as not deployed.
    """
    return await _queue_list(await functions.usable_versions(caller, function_id), load_aggregator)


@routes.get(VERSION_PATH)
async def get_version_queue(
    function_id: FunctionId,
    version_id: VersionId,
    caller: Annotated[Principal, requires(Scope.QUEUE_DETAILS)],
    functions: FunctionServiceDep,
    load_aggregator: LoadAggregatorDep,
) -> QueueList:
    """Get the queue depth of a version. Returns 404 if the version is not deployed, or its status is `ERROR`."""
    return await _queue_list(await functions.usable_versions(caller, function_id, version_id), load_aggregator)


async def _queue_list(versions: list[FunctionVersion], load_aggregator: LoadAggregator) -> QueueList:
    deployed = [version for version in versions if version.deployment and version.status is not FunctionStatus.ERROR]
    if not deployed:
        raise NotFound(f"Function {versions[0].function_id} has no such queue: nothing is deployed.")
    await load_aggregator.refresh()
    queues = []
    for version in deployed:
        if (load := load_aggregator.load(version.id)) is None:
            raise Unavailable("No invocation service is reporting its queues.")
        queues.append(
            QueueView(
                function_id=version.function_id,
                function_version_id=version.id,
                function_name=version.definition.name,
                function_status=version.status,
                queue_depth=load.queued,
                size=load.queued,
            )
        )
    return QueueList(function_id=versions[0].function_id, queues=queues)
