"""The routes that name their function or request in the path. Each hands its connection, unread, to the door."""

from typing import Annotated, Generic, TypeVar
from uuid import UUID

from fastapi import Depends, Path, Query, Request, Response
from starlette.types import Receive, Scope, Send

from fnplane_core import identity
from fnplane_core.clients import usage
from fnplane_core.errors import Forbidden, NotFound
from fnplane_core.service import Guard, part, provided, requires, router
from fnplane_core.service.openapi import RELAYED
from fnplane_core.usage import Period
from fnplane_invocation import archives
from fnplane_invocation.archives import Archives
from fnplane_invocation.directory import Target
from fnplane_invocation.door import Door, Form
from fnplane_invocation.meter import Meter
from fnplane_invocation.relay import Relay

T = TypeVar("T")

routes = router(responses=RELAYED)
results = router()
internal = router()

CAN_INVOKE = [requires(identity.Scope.INVOKE_FUNCTION)]
TheDoor = Annotated[Door, provided(Door)]
FunctionId = Annotated[UUID, Path(alias="functionId")]
VersionId = Annotated[UUID, Path(alias="versionId")]
RequestId = Annotated[UUID, Path(alias="requestId")]


class Relayed(Response, Generic[T]):
    def __init__(self, door: Door, form: Form[T], subject: T) -> None:
        super().__init__()
        self._door, self._form, self._subject = door, form, subject

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._door.serve(self._form, self._subject, Relay(scope, receive, send, dict(scope["headers"])))


@routes.post("/v2/nvcf/pexec/functions/{functionId}", dependencies=CAN_INVOKE)
async def pexec_function(function_id: FunctionId, door: TheDoor) -> Response:
    """Post the body to the `inferenceUrl` of any version that takes calls."""
    return Relayed(door, door.forms.pexec, Target(function_id, None))


@routes.post("/v2/nvcf/pexec/functions/{functionId}/versions/{versionId}", dependencies=CAN_INVOKE)
async def pexec_version(function_id: FunctionId, version_id: VersionId, door: TheDoor) -> Response:
    """Post the body to the version's `inferenceUrl`. A call still running after `NVCF-POLL-SECONDS` answers 202."""
    return Relayed(door, door.forms.pexec, Target(function_id, version_id))


@routes.get("/v2/nvcf/pexec/status/{requestId}", dependencies=CAN_INVOKE)
async def pexec_status(request_id: RequestId, door: TheDoor) -> Response:
    """After a 202: another 202, or the final answer, which can be fetched again for an hour."""
    return Relayed(door, door.forms.pexec_status, request_id)


@routes.post("/v2/nvcf/exec/functions/{functionId}", dependencies=CAN_INVOKE, deprecated=True)
async def exec_function(function_id: FunctionId, door: TheDoor) -> Response:
    return Relayed(door, door.forms.exec, Target(function_id, None))


@routes.post("/v2/nvcf/exec/functions/{functionId}/versions/{versionId}", dependencies=CAN_INVOKE, deprecated=True)
async def exec_version(function_id: FunctionId, version_id: VersionId, door: TheDoor) -> Response:
    """As `pexec`, with the request and the answer wrapped in JSON."""
    return Relayed(door, door.forms.exec, Target(function_id, version_id))


@routes.get("/v2/nvcf/exec/status/{requestId}", dependencies=CAN_INVOKE, deprecated=True)
async def exec_status(request_id: RequestId, door: TheDoor) -> Response:
    return Relayed(door, door.forms.exec_status, request_id)


class LinkGuard(Guard):
    """The link is its own credential. Gives the size of what it leads to."""

    async def admit(self, request: Request) -> int:
        try:
            return await part(request, Archives).size(request.path_params["token"])
        except NotFound as error:
            raise Forbidden(str(error)) from error


@results.get(archives.PATH + "/{token}/{name}")
async def download_result(
    token: str, name: str, size: Annotated[int, Depends(LinkGuard())], kept: Annotated[Archives, provided(Archives)]
) -> Response:
    """Where a 302 leads, for an hour."""
    return kept.download(token, size)


@internal.get(usage.PATH, dependencies=[requires(identity.Scope.COLLECT_USAGE)])
async def collect_usage(
    account: identity.AccountId, period: Annotated[Period, Query()], meter: Annotated[Meter, provided(Meter)]
) -> usage.Lines:
    return usage.Lines(lines=await meter.lines(account, period))
