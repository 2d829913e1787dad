"""The routes that name their function in the path."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated
from uuid import UUID

from fastapi import Path, Response
from starlette.types import Receive, Scope, Send

from fnplane_core import identity
from fnplane_core.identity import Principal
from fnplane_core.service import provided, requires, router
from fnplane_invocation.directory import Target
from fnplane_invocation.door import Door

routes = router("/v2/nvcf/pexec")

CanInvoke = Annotated[Principal, requires(identity.Scope.INVOKE_FUNCTION)]
TheDoor = Annotated[Door, provided(Door)]
FunctionId = Annotated[UUID, Path(alias="functionId")]
VersionId = Annotated[UUID, Path(alias="versionId")]


class Relayed(Response):
    """Hands the connection, with its body unread, to the door."""

    def __init__(self, relay: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._relay = relay

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._relay(scope, receive, send)


@routes.post("/functions/{functionId}", response_class=Response)
async def invoke_function(function_id: FunctionId, caller: CanInvoke, door: TheDoor) -> Relayed:
    """Post the body to the `inferenceUrl` of any version that takes calls."""
    return Relayed(partial(door.pexec, caller, Target(function_id, None)))


@routes.post("/functions/{functionId}/versions/{versionId}", response_class=Response)
async def invoke_version(function_id: FunctionId, version_id: VersionId, caller: CanInvoke, door: TheDoor) -> Relayed:
    """Post the body to the version's `inferenceUrl`."""
    return Relayed(partial(door.pexec, caller, Target(function_id, version_id)))
