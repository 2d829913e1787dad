"""How many calls wait, over all `invocation` replicas, and where one of them stands."""

from typing import Annotated
from uuid import UUID

from fastapi import Path

from fnplane_api.dependencies import FUNCTION, VERSION, FunctionId, TheFunctions, VersionId
from fnplane_api.store import Version
from fnplane_core.clients.api import FunctionStatus
from fnplane_core.errors import Invalid, NotFound, Unavailable
from fnplane_core.identity import Principal, Scope
from fnplane_core.service import provided, requires, router
from fnplane_core.wire import Wire
from fnplane_relay.load import LoadBoard

routes = router("/v2/nvcf/queues")

Board = Annotated[LoadBoard, provided(LoadBoard)]


class QueueView(Wire):
    function_id: UUID
    function_version_id: UUID
    function_name: str
    function_status: FunctionStatus
    queue_depth: int
    size: int
    """The same as `queue_depth`, under the name that nvcf-cli reads."""


class Queues(Wire):
    function_id: UUID
    queues: list[QueueView]


class PositionView(Wire):
    function_id: UUID
    function_version_id: UUID
    position_in_queue: int
    """The calls ahead of it."""
    position: int
    """The same, under the name that nvcf-cli reads."""


@routes.get("/{requestId}/position")
async def get_position(
    request_id: Annotated[UUID, Path(alias="requestId")],
    caller: Annotated[Principal, requires(Scope.QUEUE_DETAILS)],
    functions: TheFunctions,
    board: Board,
) -> PositionView:
    found = await board.position(request_id)
    if found is None or found.account != caller.account:
        raise NotFound(f"There is no request {request_id}.")
    await functions.usable(caller, found.function_id, found.version_id)
    if found.ahead is None:
        raise Invalid(f"Request {request_id} is no longer in the queue.")
    return PositionView(
        function_id=found.function_id,
        function_version_id=found.version_id,
        position_in_queue=found.ahead,
        position=found.ahead,
    )


@routes.get(FUNCTION)
async def get_function_queues(
    function_id: FunctionId,
    caller: Annotated[Principal, requires(Scope.QUEUE_DETAILS)],
    functions: TheFunctions,
    board: Board,
) -> Queues:
    return await _queues(await functions.usable(caller, function_id), board)


@routes.get(VERSION)
async def get_version_queue(
    function_id: FunctionId,
    version_id: VersionId,
    caller: Annotated[Principal, requires(Scope.QUEUE_DETAILS)],
    functions: TheFunctions,
    board: Board,
) -> Queues:
    return await _queues(await functions.usable(caller, function_id, version_id), board)


async def _queues(versions: list[Version], board: LoadBoard) -> Queues:
    deployed = [version for version in versions if version.deployment and version.status is not FunctionStatus.ERROR]
    if not deployed:
        raise NotFound(f"Function {versions[0].function_id} has no such queue: nothing is deployed.")
    await board.refresh()
    queues = []
    for version in deployed:
        if (load := board.load(version.id)) is None:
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
    return Queues(function_id=versions[0].function_id, queues=queues)
