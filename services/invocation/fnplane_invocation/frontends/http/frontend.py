"""Parses function calls over plain HTTP.

There are three ways to call. A direct call is proxied to the function unchanged. The other two are NVCF's `pexec` and
`exec` APIs, which respond 202 if a call is slow. Each of those has a second endpoint, for polling for the result.
"""

import re
from functools import lru_cache, partial
from uuid import UUID

from starlette.responses import RedirectResponse

from fnplane_core.pacing import take_turn
from fnplane_invocation.frontends.http import envelope
from fnplane_invocation.frontends.web import mcp
from fnplane_invocation.frontends.web.proxy import WebProxy
from fnplane_invocation.pipeline import parsing, requests
from fnplane_invocation.pipeline.admission import Target
from fnplane_invocation.pipeline.assets import AssetResolver
from fnplane_invocation.pipeline.calls import CallPipeline, CallSpec, Endpoint
from fnplane_invocation.pipeline.classifier import Match
from fnplane_invocation.pipeline.context import BUFFER_SETTING, RequestContext
from fnplane_invocation.pipeline.route_table import CallTarget
from fnplane_invocation.polling.archives import ArchiveStore
from fnplane_invocation.polling.pending import PendingCallManager
from fnplane_invocation.polling.results import ArchivedResult
from fnplane_relay.protocol.frames import CHUNK_BYTES, MAX_INLINE_BYTES, CallMode, Outcome, ResponseStart
from fnplane_relay.protocol.headers import request_target

_STREAM_POLL_SECONDS = 1200
_ASSETS_HEADER = b"nvcf-input-asset-references"
_EVENT_STREAM = b"text/event-stream"
_REFUSED = re.compile(rb";\s*q=0(\.0*)?\s*(;|$)")
_PEXEC_PATH = re.compile(rb"/v2/nvcf/pexec/functions/(.{36})(?:/versions/(.{36}))?")
_MAX_PEXEC_PATH_BYTES = 128


class HttpFrontend:
    """The endpoints for direct calls, `pexec` and `exec`."""

    def __init__(
        self,
        pipeline: CallPipeline,
        web: WebProxy,
        pending: PendingCallManager,
        archives: ArchiveStore,
        assets: AssetResolver,
        max_buffered_bytes: int,
    ) -> None:
        self._pipeline = pipeline
        self._admission = pipeline.admission
        self._web = web
        self._pending = pending
        self._archives = archives
        self._assets = assets
        self._max_buffered_bytes = max_buffered_bytes
        self._direct, self._pexec = Endpoint("direct", self.direct), Endpoint("pexec", self.pexec)

    def classify(self, context: RequestContext) -> Match | None:
        """Recognize direct calls and `pexec` calls. Polls and `exec` calls come through the service's own routes.

        A request that names a function in its `function-id` header or its host name goes to that function, whatever its
        path. So does one whose path starts with `/f/NAME`.
        """
        scope = context.scope
        if call := requests.direct_call(scope, context.headers):
            direct_target, context.scope = call
            return self._direct, direct_target
        if scope["method"] == "POST" and (target := _pexec_target(scope["raw_path"][:_MAX_PEXEC_PATH_BYTES])):
            return self._pexec, target
        return None

    async def direct(self, context: RequestContext, target: Target, body: bytes | None = None) -> None:
        """Proxy a request to the function with its own method and path, and stream the response back."""
        scope = context.scope
        spec = CallSpec(target, CallMode.STREAM, scope["method"], request_target(scope), scope["headers"], body)
        if not (response := await self._web.call(context, spec)):
            return
        # MCP acknowledges every notification with 202. Nobody polls for that, so it is not worth a write to the store.
        if response.status == 202 and not mcp.is_later_message(context):
            response = await self._pending.make_pollable(context, response)
        await context.stream_response(response)

    async def pexec(self, context: RequestContext, target: CallTarget, body: bytes | None = None) -> None:
        """Post a request's body to the function's `inferenceUrl`, as NVCF's `pexec` API does.

        The function's response is collected in full before it is returned, unless the caller asks for a stream.
        """
        headers = context.headers
        spec = CallSpec(target, CallMode.COLLECT, "POST", None, context.scope["headers"], body)
        if _accepts_event_stream(context):
            spec.mode, spec.default_timeout_seconds = CallMode.STREAM, _STREAM_POLL_SECONDS
        elif headers.get(requests.PASS_THROUGH_HEADER[0], b"").lower() == b"true":
            spec.mode = CallMode.STREAM
        if _ASSETS_HEADER in headers:
            caller = await self._admission.authenticate(context)
            references = b",".join(value for name, value in spec.headers if name == _ASSETS_HEADER)
            spec.assets = await self._assets.resolve(caller.account, requests.asset_ids(references.split(b",")))
        await self._respond_pexec(context, await self._call(context, spec))

    async def pexec_status(self, context: RequestContext, request_id: UUID) -> None:
        caller = await self._admission.authenticate(context, is_poll=True)
        default = _STREAM_POLL_SECONDS if _accepts_event_stream(context) else requests.DEFAULT_POLL_SECONDS
        response = await self._pending.poll(
            context, caller, request_id, requests.poll_seconds(context.headers, default)
        )
        await self._respond_pexec(context, response)

    async def exec(self, context: RequestContext, target: CallTarget) -> None:
        """Post a request to the function's `inferenceUrl`, through NVCF's deprecated `exec` API.

        The caller wraps the request in a JSON envelope, and gets the response in one. Its other headers are dropped.
        """
        caller = await self._admission.authenticate(context)
        admit = partial(self._admission.admit, context, target)
        spec = CallSpec(target, CallMode.COLLECT, "POST", None, [])
        spec.body, seconds, asset_ids = await parsing.parse(
            envelope.unwrap, await context.read_body(self._max_buffered_bytes, admit, unadmitted_bytes=CHUNK_BYTES)
        )
        spec.headers.append((b"content-length", b"%d" % len(spec.body)))
        spec.assets = await self._assets.resolve(caller.account, asset_ids)
        context.headers[b"nvcf-poll-seconds"] = b"%d" % seconds
        await self._respond_exec(context, await self._call(context, spec))

    async def exec_status(self, context: RequestContext, request_id: UUID) -> None:
        caller = await self._admission.authenticate(context, is_poll=True)
        timeout_seconds = requests.poll_seconds(context.headers)
        await self._respond_exec(
            context, await self._pending.poll(context, caller, request_id, timeout_seconds, collected=True)
        )

    async def _call(self, context: RequestContext, spec: CallSpec) -> ResponseStart:
        """Send a `pexec` or `exec` call through the pipeline, and make it pollable if the response is a 202."""
        response = await self._pipeline.call(context, spec)
        return await self._pending.make_pollable(context, response) if response.status == 202 else response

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
            body = response.body
            if not response.end:
                limit = max(self._max_buffered_bytes, MAX_INLINE_BYTES)
                body = await context.reserve().read(context.body(response), 0, limit, BUFFER_SETTING)
            if len(body) > parsing.SMALL_BYTES:
                await take_turn()
            await context.respond(envelope.wrap(request_id, response, body))

    async def _download_link(self, context: RequestContext, response: ResponseStart | ArchivedResult) -> str:
        if isinstance(response, ArchivedResult):
            return self._archives.link(context, response.token)
        return await self._archives.store(context, response)


@lru_cache(4096)
def _pexec_target(path: bytes) -> CallTarget | None:
    """Return the ids in the path of a `pexec` call, or None if `path` is not one."""
    if not (match := _PEXEC_PATH.fullmatch(path)):
        return None
    function_id, version_id = requests.parse_uuid(match[1]), requests.parse_uuid(match[2] or b"")
    return CallTarget(function_id, version_id) if function_id and (version_id or not match[2]) else None


def _accepts_event_stream(context: RequestContext) -> bool:
    """Return whether an `Accept` header lists server-sent events, alone or among other types."""
    if b"accept" not in context.headers:
        return False
    accepted = b",".join([value for name, value in context.scope["headers"] if name == b"accept"]).lower()
    return _EVENT_STREAM in accepted and any(
        item.partition(b";")[0].strip() == _EVENT_STREAM and not _REFUSED.search(item) for item in accepted.split(b",")
    )
