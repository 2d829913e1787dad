"""The handlers for calling a function over HTTP.

There are three ways to call. A direct call is proxied to the function unchanged. The other two are NVCF's `pexec` and
`exec` APIs, which respond 202 if a call is slow. Each of those two APIs has a second handler, which serves the client's
polls for the result.
"""

from uuid import UUID

import msgspec
from starlette.requests import Request
from starlette.responses import RedirectResponse

from fnplane_core.service.bodies import read_body
from fnplane_invocation.frontends.http import envelope
from fnplane_invocation.pipeline import requests
from fnplane_invocation.pipeline.assets import AssetResolver
from fnplane_invocation.pipeline.calls import CallPipeline
from fnplane_invocation.pipeline.context import RequestContext
from fnplane_invocation.pipeline.names import NamedTarget, with_named_location
from fnplane_invocation.pipeline.route_table import CallTarget
from fnplane_invocation.polling.archives import ArchiveStore
from fnplane_invocation.polling.pending import PendingCallManager
from fnplane_invocation.polling.results import ArchivedResult
from fnplane_relay.protocol.frames import CallMode, Outcome, ResponseStart
from fnplane_relay.protocol.headers import request_target

_STREAM_POLL_SECONDS = 1200
_ASSETS_HEADER = b"nvcf-input-asset-references"


class HttpHandlers:
    """The handlers of the HTTP frontend.

    Renaming a handler changes the metrics, because its name is used as the `endpoint` label.
    """

    def __init__(
        self,
        pipeline: CallPipeline,
        pending: PendingCallManager,
        archives: ArchiveStore,
        assets: AssetResolver,
        max_buffered_bytes: int,
    ) -> None:
        self._pipeline = pipeline
        self._pending = pending
        self._archives = archives
        self._assets = assets
        self._max_buffered_bytes = max_buffered_bytes

    async def direct(
        self, context: RequestContext, target: CallTarget | NamedTarget, body: bytes | None = None
    ) -> None:
        """Proxy a request to the function with its own method and path, and stream the response back."""
        pipeline, scope = self._pipeline, context.scope
        caller = await pipeline.authenticate(context)
        timeout_seconds = requests.poll_seconds(context.headers)
        route = await pipeline.admit(context, caller, target)
        request = pipeline.build_request(
            caller, scope["method"], request_target(scope), scope["headers"], CallMode.STREAM, timeout_seconds
        )
        call = await pipeline.submit(context, caller, route, request, body)
        response = await self._pending.first_response(context, call)
        if isinstance(target, NamedTarget) and 300 <= response.status < 400:
            response = msgspec.structs.replace(response, headers=with_named_location(response.headers, target.name))
        await context.stream_response(response)

    async def pexec(self, context: RequestContext, target: CallTarget, body: bytes | None = None) -> None:
        """Serve a call through NVCF's `pexec` API, by posting its body to the function's `inferenceUrl`.

        The function's response is collected in full before it is returned, unless the caller asks for it to be
        streamed.
        """
        pipeline, headers = self._pipeline, context.headers
        caller = await pipeline.authenticate(context)
        timeout_seconds = _pexec_timeout(context)
        assets = None
        if _ASSETS_HEADER in headers:
            references = b",".join(value for name, value in context.scope["headers"] if name == _ASSETS_HEADER)
            assets = await self._assets.resolve(caller.account, requests.asset_ids(references.split(b",")))
        route = await pipeline.admit(context, caller, target)
        streams = _accepts_event_stream(context) or headers.get(requests.PASS_THROUGH_HEADER[0], b"").lower() == b"true"
        mode = CallMode.STREAM if streams else CallMode.COLLECT
        request = pipeline.build_request(
            caller, "POST", route.inference_url.encode(), context.scope["headers"], mode, timeout_seconds
        )
        call = await pipeline.submit(context, caller, route, request, body, assets=assets, to_inference_url=True)
        await self._respond_pexec(context, await self._pending.first_response(context, call))

    async def pexec_status(self, context: RequestContext, request_id: UUID) -> None:
        caller = await self._pipeline.authenticate(context, is_poll=True)
        await self._respond_pexec(
            context, await self._pending.poll(context, caller, request_id, _pexec_timeout(context))
        )

    async def exec(self, context: RequestContext, target: CallTarget) -> None:
        """Post a request to the function's `inferenceUrl`, through NVCF's deprecated `exec` API.

        The caller wraps the request in a JSON envelope, and gets the response in one.
        """
        pipeline = self._pipeline
        caller = await pipeline.authenticate(context)
        raw_body = await read_body(
            Request(context.scope, context.receive), self._max_buffered_bytes, "FNPLANE_MAX_BUFFERED_BYTES"
        )
        body, timeout_seconds, asset_ids = envelope.unwrap(raw_body)
        del raw_body
        assets = await self._assets.resolve(caller.account, asset_ids)
        route = await pipeline.admit(context, caller, target)
        length_header = [(b"content-length", b"%d" % len(body))]
        request = pipeline.build_request(
            caller, "POST", route.inference_url.encode(), length_header, CallMode.COLLECT, timeout_seconds
        )
        call = await pipeline.submit(context, caller, route, request, body, assets=assets, to_inference_url=True)
        del body  # The queue's byte limit accounts for only one copy of the body.
        await self._respond_exec(context, await self._pending.first_response(context, call))

    async def exec_status(self, context: RequestContext, request_id: UUID) -> None:
        caller = await self._pipeline.authenticate(context, is_poll=True)
        timeout_seconds = requests.poll_seconds(context.headers)
        await self._respond_exec(
            context, await self._pending.poll(context, caller, request_id, timeout_seconds, collected=True)
        )

    async def _respond_pexec(self, context: RequestContext, response: ResponseStart | ArchivedResult) -> None:
        if isinstance(response, ArchivedResult) or response.outcome is Outcome.ARCHIVE:
            await context.respond(RedirectResponse(await self._download_link(context, response), 302))
        else:
            await context.stream_response(response)

    async def _respond_exec(self, context: RequestContext, response: ResponseStart | ArchivedResult) -> None:
        request_id = context.request_id.decode()
        if isinstance(response, ArchivedResult) or response.outcome is Outcome.ARCHIVE:
            await context.respond(envelope.wrap_link(request_id, await self._download_link(context, response)))
        else:
            body = response.body if response.end else b"".join([chunk async for chunk in context.body(response)])
            await context.respond(envelope.wrap(request_id, response, body))

    async def _download_link(self, context: RequestContext, response: ResponseStart | ArchivedResult) -> str:
        if isinstance(response, ArchivedResult):
            return self._archives.link(context, response.token)
        return await self._archives.store(context, response)


def _accepts_event_stream(context: RequestContext) -> bool:
    return context.headers.get(b"accept") == b"text/event-stream"


def _pexec_timeout(context: RequestContext) -> int:
    return requests.poll_seconds(
        context.headers, _STREAM_POLL_SECONDS if _accepts_event_stream(context) else requests.DEFAULT_POLL_SECONDS
    )
