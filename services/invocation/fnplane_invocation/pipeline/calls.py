"""The pipeline that every call goes through, whichever frontend parsed it: admit, dispatch, record."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from starlette.requests import ClientDisconnect

from fnplane_contracts.errors import DomainError, Forbidden
from fnplane_contracts.routing import Route
from fnplane_core.server.draining import DrainState
from fnplane_core.server.proxies import caller_headers
from fnplane_core.service.budget import BodyBudget
from fnplane_invocation.pipeline import requests, responses
from fnplane_invocation.pipeline.admission import Admission, Target, draining_error
from fnplane_invocation.pipeline.context import CLIENT_CLOSED_REQUEST, CallerDisconnected, RequestContext
from fnplane_invocation.pipeline.metrics import CallMetrics
from fnplane_invocation.pipeline.request_ids import request_ids
from fnplane_invocation.pipeline.revocations import RevocationMonitor
from fnplane_invocation.pipeline.route_table import MovableCall, RouteTable
from fnplane_invocation.ratelimit.request_limits import RequestRateLimiter
from fnplane_relay.dispatcher import AssetCall, AssetSource, BalancingPolicy, Call, Dispatcher
from fnplane_relay.protocol import tracing
from fnplane_relay.protocol.frames import CHUNK_BYTES, CallMode, Headers, RequestStart, ResponseStart
from fnplane_relay.protocol.link import CallAborted

T = TypeVar("T")
CallError = CallAborted | DomainError

_DRAIN_POLL_SECONDS = 0.1


async def send_problem(context: RequestContext, error: CallError) -> None:
    """Report an error as a problem document, unless the response has already begun."""
    if not context.status:
        await context.respond(responses.error_response(error, context.scope["path"]))


@dataclass(frozen=True, slots=True)
class Endpoint(Generic[T]):
    """What a frontend supplies for one kind of request: a handler that parses it, and an error format."""

    name: str
    """The `endpoint` label in the metrics."""
    handle: Callable[[RequestContext, T], Awaitable[None]]
    send_error: Callable[[RequestContext, CallError], Awaitable[None]] = send_problem


@dataclass(slots=True)
class CallSpec:
    """A parsed request: which function to call, and what to send to it."""

    target: Target
    mode: CallMode
    method: str
    path: bytes | None
    """The path and query. None stands for the `inferenceUrl` of the version that serves the call."""
    headers: Headers
    """The client's headers. The pipeline removes those that a function must not get."""
    body: bytes | None = None
    """The whole body, or None to stream it from the client."""
    default_timeout_seconds: int = requests.DEFAULT_POLL_SECONDS
    """The seconds to wait for the response to begin, unless the context's `NVCF-POLL-SECONDS` header gives them."""
    assets: list[AssetSource] | None = None
    model: str | None = None
    """The LLM that the call is for, if it came through the LLM frontend."""
    policy: BalancingPolicy | None = None
    charge: Callable[[Route], Awaitable[None]] | None = None
    """Applies the frontend's own limits, each time that the call is assigned to a version."""
    prepare: Callable[[Call], None] | None = None
    """Completes the call just before it is submitted."""


class CallPipeline:
    """Admits, dispatches and records function calls."""

    def __init__(
        self,
        admission: Admission,
        route_table: RouteTable,
        dispatcher: Dispatcher,
        rate_limiter: RequestRateLimiter,
        revocations: RevocationMonitor,
        metrics: CallMetrics,
        budget: BodyBudget,
        region: str,
        trace_ratio: float,
    ) -> None:
        self.admission = admission
        self._route_table = route_table
        self._dispatcher = dispatcher
        self._rate_limiter = rate_limiter
        self._revocations = revocations
        self._metrics = metrics
        self._budget = budget
        self._request_ids = request_ids()
        self._region_header = (b"nvcf-invocation-region", region.encode())
        self._trace_ratio = trace_ratio if tracing.is_exported() else None

    async def serve(self, endpoint: Endpoint[T], context: RequestContext, argument: T) -> None:
        """Run an endpoint's handler for one request, report its errors in the endpoint's format, and record it.

        The request is ended if its caller loses access while it runs. A failure after the response has begun leaves it
        unfinished, so the server cuts the connection and a truncated response cannot look complete.
        """
        self._metrics.open[context] = endpoint.name
        self._revocations.add(context)
        context.budget = self._budget
        try:
            await endpoint.handle(context, argument)
        except (CallerDisconnected, ClientDisconnect):
            context.status = context.status or CLIENT_CLOSED_REQUEST
        except asyncio.CancelledError:  # A stream on the gRPC port has ended, or the shutdown's time is up.
            context.status = context.status or CLIENT_CLOSED_REQUEST
            raise
        except (CallAborted, DomainError) as error:
            context.failed = bool(context.status)
            await endpoint.send_error(context, error)
        finally:
            self._revocations.remove(context)
            context.close()
            if context.reservation:
                context.reservation.release()
            self._metrics.record(context)
            if context.span:
                tracing.end_span(context.span, context.status)

    async def call(self, context: RequestContext, spec: CallSpec, route: Route | None = None) -> ResponseStart:
        """Send a call to an instance of its function, and return the start of the response.

        The version is drawn by the traffic split, unless `route` is one that the frontend has chosen among those that
        `admission` returned.
        """
        if route is None:
            routes = self.admission.cached(context, spec.target) or await self.admission.admit(context, spec.target)
            route = self._route_table.pick(routes)
        timeout_seconds = requests.poll_seconds(context.headers, spec.default_timeout_seconds)
        await self.assign(context, route, spec)
        path = spec.path or route.inference_url.encode()
        request = self.build_request(context, spec.method, path, spec.headers, spec.mode, timeout_seconds)
        priority = None
        if route.llm:
            priority = route.priority_of(context.account)
            request.headers = requests.llm_headers(request.headers, priority)
        asset_call = AssetCall(request, context.account, spec.assets, priority=priority or 0) if spec.assets else None
        call = asset_call or Call(request, context.account, priority=priority or 0)
        rest: bytes | memoryview = b""
        if spec.body is None:
            request.body, request.end = await context.read_first_chunk()
        else:
            # The queue's limit on bytes counts one copy of the body, so the spec gives up its own.
            request.body, rest, spec.body = spec.body[:CHUNK_BYTES], memoryview(spec.body)[CHUNK_BYTES:], None
            request.end, call.buffered_bytes = not rest, len(rest)
        if self._trace_ratio is not None:
            self.trace_if_sampled(context, route, request)
        call.policy, call.on_slow = spec.policy, partial(self._on_slow, context, spec, call, rest)
        if spec.prepare:
            spec.prepare(call)
        context.attach(call)
        self._dispatcher.submit(route.version, call)
        context.request_id = call.request_id.encode()
        if not request.end:
            context.watch_client(rest)
        if asset_call:
            await asset_call.send_assets()
        if context.on_submitted:
            context.on_submitted()
        return await context.read_response_start()

    async def assign(self, context: RequestContext, route: Route, spec: CallSpec | None = None) -> None:
        """Make `route` the version that serves a request, and count the request against that version's limits.

        Only the LLM frontend can count tokens, so a version that limits them refuses calls that name no model.
        """
        assert context.caller
        if route.llm and not (spec and spec.model):
            require_no_token_limit(route)
        previous, context.route, context.account = context.route, route, context.caller.account
        context.first_route = context.first_route or route
        if route.rate_limit and route is not previous:
            await self._rate_limiter.spend(route, route.rate_limit, context.caller)
        if spec and spec.charge:
            await spec.charge(route)

    def build_request(
        self,
        context: RequestContext,
        method: str,
        path: bytes,
        client_headers: Headers,
        mode: CallMode,
        timeout_seconds: int,
        request_id: bytes = b"",
    ) -> RequestStart:
        """Build the first frame of a call, which carries its method, path and headers to the instance.

        The function gets a new id in `nvcf-reqid`. To forward a poll, pass the earlier call's id as `request_id`.
        """
        id = next(self._request_ids)
        headers = requests.forwarded_headers(client_headers, path)
        if b"content-type" not in dict(headers):
            headers.append((b"content-type", b"application/json"))
        headers += ((b"nvcf-reqid", request_id or id.encode()), *context.identity_headers, self._region_header)
        headers += caller_headers(context.scope)
        if mode is CallMode.STREAM:
            headers.append(requests.PASS_THROUGH_HEADER)
        return RequestStart(id, 0, b"", True, id, method, path, headers, mode, timeout_seconds, timeout_seconds)

    def trace_if_sampled(self, context: RequestContext, route: Route, request: RequestStart) -> None:
        """Start the call's span, if it has none yet and is sampled. A `traceparent` header decides the sampling."""
        if self._trace_ratio is None or context.span:
            return
        traceparent = context.headers.get(b"traceparent")
        if traceparent[-1] in b"13579bdf" if traceparent else random.random() < self._trace_ratio:
            parent = {name.decode("latin-1"): value.decode("latin-1") for name, value in context.headers.items()}
            span, request.headers = tracing.start_span("invoke function", parent, request.headers, tracing.SERVER)
            ids = {"function_id": route.function, "function_version_id": route.version}
            span.set_attributes(ids | {"faas.invocation_id": request.request_id})
            context.span, request.trace = span, tracing.trace_context(span)

    async def reject_queued_on_drain(self, drain: DrainState) -> None:
        """Wait until this replica is shutting down, then reject the calls that are still queued after a short delay.

        This goes on rejecting queued calls until it is cancelled. Once would not be enough, because a call that was
        already sent to an instance returns to the queue if the instance refuses it.
        """
        await drain.begun.wait()
        await asyncio.sleep(drain.queue_seconds)
        while True:
            for version in self._dispatcher.pools:
                self._dispatcher.fail_queued(version, lambda _: draining_error())
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    def _on_slow(self, context: RequestContext, spec: CallSpec, call: Call, rest: bytes | memoryview) -> None:
        """Do what a quick call can skip: watch for its client to leave, and for changes to its function."""
        assert context.route
        assert context.caller
        context.watch_client(rest)
        self._route_table.watch(context.route)
        if spec.target.version_id is None:
            move = partial(self._move, context, spec, call)
            self._route_table.movable[call] = MovableCall(context.caller, spec.model, move)
            context.on_close = partial(self._route_table.movable.pop, call)

    async def _move(self, context: RequestContext, spec: CallSpec, call: Call, route: Route) -> None:
        """Move a queued call to another version's queue. No instance has accepted it, so it cannot run twice."""
        current, refusal = context.route, None
        try:
            await self.assign(context, route, spec)
        except DomainError as error:
            refusal = error
        if not call.pool or call.link:  # The call left the queue while the limits were checked.
            context.route = current
        elif refusal:
            call.close(refusal)
        else:
            call.request.target = spec.path or route.inference_url.encode()
            self._route_table.watch(route)
            self._dispatcher.move(call, route.version)


def require_no_token_limit(route: Route) -> Route:
    if route.llm and route.llm.limits_tokens:
        raise Forbidden("This function has a tokenRateLimit, so it takes calls only on OpenAI's routes.")
    return route
