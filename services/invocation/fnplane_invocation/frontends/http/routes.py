"""The FastAPI routes for `pexec`, `exec`, name lookups, result downloads and usage.

The routes for calls and polls hand the connection to the HTTP frontend without reading the request body.
"""

from collections.abc import Awaitable, Callable
from typing import Annotated, Generic, TypeVar
from uuid import UUID

from fastapi import Depends, Path, Query, Request, Response
from starlette.types import Receive, Send
from starlette.types import Scope as AsgiScope

from fnplane_contracts.accounts import AccountId
from fnplane_contracts.base import ApiModel
from fnplane_contracts.errors import Forbidden, NotFound
from fnplane_contracts.scopes import Scope
from fnplane_contracts.usage import USAGE_PATH, UsageLines, UsagePeriod
from fnplane_core.identity import Principal
from fnplane_core.service import Guard, get_component, provided, requires, router
from fnplane_core.service.openapi import INVOCATION_RESPONSES
from fnplane_invocation.frontends.http.frontend import HttpFrontend
from fnplane_invocation.pipeline.calls import CallPipeline, Endpoint
from fnplane_invocation.pipeline.context import RequestContext
from fnplane_invocation.pipeline.meter import UsageMeter
from fnplane_invocation.pipeline.names import NamedTarget, NameTable
from fnplane_invocation.pipeline.route_table import CallTarget
from fnplane_invocation.pipeline.usage_flush import UsageFlusher
from fnplane_invocation.polling import archives
from fnplane_invocation.polling.archives import ArchiveStore

T = TypeVar("T")

routes = router(responses=INVOCATION_RESPONSES)
lookups = router()
results = router()
internal = router()

CAN_INVOKE = [requires(Scope.INVOKE_FUNCTION)]
HttpFrontendDep = Annotated[HttpFrontend, provided(HttpFrontend)]
FunctionId = Annotated[UUID, Path(alias="functionId")]
VersionId = Annotated[UUID, Path(alias="versionId")]
RequestId = Annotated[UUID, Path(alias="requestId")]


class HandlerResponse(Response, Generic[T]):
    """A response that passes the whole request to the pipeline, with a handler of the HTTP frontend.

    The handler's name is the `endpoint` label in the metrics.
    """

    def __init__(self, handler: Callable[[RequestContext, T], Awaitable[None]], argument: T) -> None:
        super().__init__()
        self._endpoint, self._argument = Endpoint(handler.__name__, handler), argument

    async def __call__(self, scope: AsgiScope, receive: Receive, send: Send) -> None:
        context = RequestContext(scope, receive, send, dict(scope["headers"]))
        await get_component(Request(scope), CallPipeline).serve(self._endpoint, context, self._argument)


@routes.post("/v2/nvcf/pexec/functions/{functionId}", dependencies=CAN_INVOKE)
async def pexec_function(function_id: FunctionId, frontend: HttpFrontendDep) -> Response:
    """Call a function, on any of its versions that accepts calls.

    The body is posted to the version's `inferenceUrl`. If a call that is not streamed is still running after
    `NVCF-POLL-SECONDS`, the response is 202, and its `NVCF-REQID` header has the request id to poll.
    """
    return HandlerResponse(frontend.pexec, CallTarget(function_id, None))


@routes.post("/v2/nvcf/pexec/functions/{functionId}/versions/{versionId}", dependencies=CAN_INVOKE)
async def pexec_version(function_id: FunctionId, version_id: VersionId, frontend: HttpFrontendDep) -> Response:
    """Call a specific version of a function.

    The body is posted to the version's `inferenceUrl`. If a call that is not streamed is still running after
    `NVCF-POLL-SECONDS`, the response is 202, and its `NVCF-REQID` header has the request id to poll.
    """
    return HandlerResponse(frontend.pexec, CallTarget(function_id, version_id))


@routes.get("/v2/nvcf/pexec/status/{requestId}", dependencies=CAN_INVOKE)
async def pexec_status(request_id: RequestId, frontend: HttpFrontendDep) -> Response:
    """Poll for the result of a call that returned 202.

    The response is another 202 while the call is running, and then the final result, which stays available for an hour.
    """
    return HandlerResponse(frontend.pexec_status, request_id)


@routes.post("/v2/nvcf/exec/functions/{functionId}", dependencies=CAN_INVOKE, deprecated=True)
async def exec_function(function_id: FunctionId, frontend: HttpFrontendDep) -> Response:
    """Call a function, with the request and the response wrapped in JSON. Deprecated: use `pexec`.

    The call goes to any version that accepts calls.
    """
    return HandlerResponse(frontend.exec, CallTarget(function_id, None))


@routes.post("/v2/nvcf/exec/functions/{functionId}/versions/{versionId}", dependencies=CAN_INVOKE, deprecated=True)
async def exec_version(function_id: FunctionId, version_id: VersionId, frontend: HttpFrontendDep) -> Response:
    """Call a specific version, with the request and the response wrapped in JSON. Deprecated: use `pexec`."""
    return HandlerResponse(frontend.exec, CallTarget(function_id, version_id))


@routes.get("/v2/nvcf/exec/status/{requestId}", dependencies=CAN_INVOKE, deprecated=True)
async def exec_status(request_id: RequestId, frontend: HttpFrontendDep) -> Response:
    """Poll for the result of a call that returned 202, and get it wrapped in JSON. Deprecated: use `pexec`."""
    return HandlerResponse(frontend.exec_status, request_id)


class ResolvedName(ApiModel):
    function_id: UUID
    """The id of the function that has the name."""


@lookups.get("/v2/nvcf/pexec/names/{functionName}")
async def resolve_name(
    name: Annotated[str, Path(alias="functionName", description="`NAME`, or `NAME@ACCOUNT` for a shared function.")],
    caller: Annotated[Principal, requires(Scope.INVOKE_FUNCTION)],
    names: Annotated[NameTable, provided(NameTable)],
) -> ResolvedName:
    """Get the id of the function that `/f/NAME` calls, to use in the routes that need an id.

    If the credential may call several functions of that name, the response is 409 and lists their ids.
    """
    return ResolvedName(function_id=(await names.resolve(caller, NamedTarget(name))).function_id)


class ResultLinkGuard(Guard):
    """Authorizes the download of a large result by the secret token in its URL. No other credential is needed.

    As a FastAPI dependency, it gives the route the size of the result's zip archive.
    """

    async def admit(self, request: Request) -> int:
        try:
            return await get_component(request, ArchiveStore).size(request.path_params["token"])
        except NotFound as error:
            raise Forbidden(str(error)) from error


@results.get(archives.PATH + "/{token}/{name}")
async def download_result(
    token: Annotated[str, Path(description="The link's secret token, which identifies the result.")],
    name: Annotated[str, Path(description="The file name under which to save the archive.")],
    size: Annotated[int, Depends(ResultLinkGuard())],
    results: Annotated[ArchiveStore, provided(ArchiveStore)],
) -> Response:
    """Download a large result as a zip archive.

    A call with a large result redirects here with a 302. The link needs no credential, and is valid for an hour.
    """
    return results.download(token, size)


@internal.get(USAGE_PATH, dependencies=[requires(Scope.COLLECT_USAGE)])
async def collect_usage(
    account: AccountId,
    period: Annotated[UsagePeriod, Query()],
    meter: Annotated[UsageMeter, provided(UsageMeter)],
    flusher: Annotated[UsageFlusher, provided(UsageFlusher)],
) -> UsageLines:
    """Return an account's request and token counts for a period, by function version. For internal use by `api`."""
    await flusher.flush_others()
    return UsageLines(lines=await meter.lines(account, period))
