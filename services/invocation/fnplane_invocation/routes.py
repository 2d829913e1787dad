"""The FastAPI routes for `pexec`, `exec`, result downloads and usage.

The routes for calls and polls hand the connection to the HTTP frontend without reading the request body.
"""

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
    """A response that delegates the whole request to a handler of the HTTP frontend."""

    def __init__(self, door: Door, form: Form[T], subject: T) -> None:
        super().__init__()
        self._door, self._form, self._subject = door, form, subject

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._door.serve(self._form, self._subject, Relay(scope, receive, send, dict(scope["headers"])))


@routes.post("/v2/nvcf/pexec/functions/{functionId}", dependencies=CAN_INVOKE)
async def pexec_function(function_id: FunctionId, door: TheDoor) -> Response:
    """Call a function, on any of its versions that accepts calls.

    The body is posted to the version's `inferenceUrl`. If the call is still running after `NVCF-POLL-SECONDS`, the
    response is 202, and its `NVCF-REQID` header has the request id to poll.
    """
    return Relayed(door, door.forms.pexec, Target(function_id, None))


@routes.post("/v2/nvcf/pexec/functions/{functionId}/versions/{versionId}", dependencies=CAN_INVOKE)
async def pexec_version(function_id: FunctionId, version_id: VersionId, door: TheDoor) -> Response:
    """Call a specific version of a function.

    The body is posted to the version's `inferenceUrl`. If the call is still running after `NVCF-POLL-SECONDS`, the
    response is 202, and its `NVCF-REQID` header has the request id to poll.
    """
    return Relayed(door, door.forms.pexec, Target(function_id, version_id))


@routes.get("/v2/nvcf/pexec/status/{requestId}", dependencies=CAN_INVOKE)
async def pexec_status(request_id: RequestId, door: TheDoor) -> Response:
    """Poll for the result of a call that returned 202.

    The response is another 202 while the call is running, and then the final result, which stays available for an hour.
    """
    return Relayed(door, door.forms.pexec_status, request_id)


@routes.post("/v2/nvcf/exec/functions/{functionId}", dependencies=CAN_INVOKE, deprecated=True)
async def exec_function(function_id: FunctionId, door: TheDoor) -> Response:
    """Call a function, with the request and the response wrapped in JSON. Deprecated: use `pexec`.

    The call goes to any version that accepts calls.
    """
    return Relayed(door, door.forms.exec, Target(function_id, None))


@routes.post("/v2/nvcf/exec/functions/{functionId}/versions/{versionId}", dependencies=CAN_INVOKE, deprecated=True)
async def exec_version(function_id: FunctionId, version_id: VersionId, door: TheDoor) -> Response:
    """Call a specific version, with the request and the response wrapped in JSON. Deprecated: use `pexec`."""
    return Relayed(door, door.forms.exec, Target(function_id, version_id))


@routes.get("/v2/nvcf/exec/status/{requestId}", dependencies=CAN_INVOKE, deprecated=True)
async def exec_status(request_id: RequestId, door: TheDoor) -> Response:
    """Poll for the result of a call that returned 202, and get it wrapped in JSON. Deprecated: use `pexec`."""
    return Relayed(door, door.forms.exec_status, request_id)


class LinkGuard(Guard):
    """Authorizes a download by the token in its link, with no other credential, and provides the archive's size."""

    async def admit(self, request: Request) -> int:
        try:
            return await part(request, Archives).size(request.path_params["token"])
        except NotFound as error:
            raise Forbidden(str(error)) from error


@results.get(archives.PATH + "/{token}/{name}")
async def download_result(
    token: str, name: str, size: Annotated[int, Depends(LinkGuard())], kept: Annotated[Archives, provided(Archives)]
) -> Response:
    """Download a large result as a zip archive.

    A call with a large result redirects here with a 302. The link needs no credential, and is valid for an hour.
    """
    return kept.download(token, size)


@internal.get(usage.PATH, dependencies=[requires(identity.Scope.COLLECT_USAGE)])
async def collect_usage(
    account: identity.AccountId, period: Annotated[Period, Query()], meter: Annotated[Meter, provided(Meter)]
) -> usage.Lines:
    """Return an account's request and token counts for a period, by function version. For internal use by `api`."""
    return usage.Lines(lines=await meter.lines(account, period))
