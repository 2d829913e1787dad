"""The steps that every call goes through: authentication, routing, rate limiting and dispatch."""

import asyncio
import random
from functools import partial
from uuid import uuid4

from fnplane_contracts.errors import Forbidden, Overloaded, TooLarge, Unavailable
from fnplane_contracts.routing import Route
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.identity.authenticator import Authenticator
from fnplane_core.server.draining import DRAINING_HEADER, DrainState
from fnplane_invocation.pipeline import requests
from fnplane_invocation.pipeline.context import CallerDisconnected, RequestContext
from fnplane_invocation.pipeline.metrics import CallMetrics
from fnplane_invocation.pipeline.names import NamedTarget, NameTable
from fnplane_invocation.pipeline.route_table import CallTarget, MovableCall, RouteTable
from fnplane_invocation.ratelimit.request_limits import RequestRateLimiter
from fnplane_relay.dispatcher import AssetCall, AssetSource, BalancingPolicy, Call, Dispatcher
from fnplane_relay.protocol import tracing
from fnplane_relay.protocol.frames import CHUNK_BYTES, CallMode, Headers, RequestStart

_MAX_UNAUTHENTICATED_BYTES = 1024 * 1024
_DRAIN_POLL_SECONDS = 0.1


class CallPipeline:
    """Authenticates, routes, rate limits and queues function calls, whichever protocol they arrived in."""

    def __init__(
        self,
        authenticator: Authenticator,
        names: NameTable,
        route_table: RouteTable,
        dispatcher: Dispatcher,
        rate_limiter: RequestRateLimiter,
        metrics: CallMetrics,
        region: str,
        trace_ratio: float,
        drain: DrainState,
    ) -> None:
        self._authenticator = authenticator
        self._names = names
        self._route_table = route_table
        self._dispatcher = dispatcher
        self._rate_limiter = rate_limiter
        self._metrics = metrics
        self._drain = drain
        self._region_header = (b"nvcf-invocation-region", region.encode())
        self._trace_ratio = trace_ratio if tracing.is_exported() else None

    async def authenticate(self, context: RequestContext, *, is_poll: bool = False) -> Principal:
        """Authenticate a request, check that its credential may invoke functions, and return the caller.

        While this replica or the gateway in front of it is shutting down, new calls are rejected with `Unavailable`.
        Polls for the results of earlier calls are still accepted.
        """
        if not is_poll and (context.arrived >= self._drain.began_at or DRAINING_HEADER in context.headers):
            raise _draining_error()
        caller = await self._authenticator.authenticate(context.headers.get(b"authorization", b"").decode("latin-1"))
        caller.require(Scope.INVOKE_FUNCTION)
        context.caller = caller
        return caller

    async def read_body(self, context: RequestContext, limit: int) -> bytes:
        """Read the whole request body, for frontends that have not authenticated the caller yet.

        If more than 1 MiB arrives, this method authenticates the caller before it reads on, so that an anonymous client
        cannot fill memory. Raises `TooLarge` if the body exceeds `limit` bytes.
        """
        parts, size, authenticated = [], 0, False
        expected = int(context.headers.get(b"content-length", 0))
        while max(size, expected) <= limit:
            if size > _MAX_UNAUTHENTICATED_BYTES and not authenticated:
                authenticated = bool(await self.authenticate(context))
            message = await context.receive()
            if message["type"] != "http.request":
                raise CallerDisconnected
            parts.append(message["body"])
            size += len(message["body"])
            if not message["more_body"] and size <= limit:
                return b"".join(parts)
        raise TooLarge(f"The body is larger than {limit} bytes (FNPLANE_MAX_BUFFERED_BYTES).")

    async def resolve(self, caller: Principal, target: CallTarget | NamedTarget) -> CallTarget:
        """Return the ids that a call is addressed to. If it gives a function's name, look that up."""
        return await self._names.resolve(caller, target) if isinstance(target, NamedTarget) else target

    async def admit(self, context: RequestContext, caller: Principal, target: CallTarget | NamedTarget) -> Route:
        """Choose the function version for a call, and apply that version's rate limit.

        Return the version's `Route`, which has what is needed to send calls to it. Raises `Forbidden` if the version
        has a limit on LLM tokens, because only the LLM frontend can enforce that limit. That frontend calls
        `admit_to_route` instead.
        """
        target = await self.resolve(caller, target)
        route = _require_no_token_limit(await self._route_table.choose(caller, target))
        await self.admit_to_route(context, caller, target, route)
        return route

    async def reauthorize(self, caller: Principal, route: Route) -> Route:
        """Check that the caller may make a further call in an open sticky session.

        Return the latest `Route` of the session's function version, which describes that version's deployment. A
        further call in a session does not count against the function's rate limit.
        """
        return _require_no_token_limit(await self._route_table.reauthorize(caller, route))

    async def admit_to_route(
        self, context: RequestContext, caller: Principal, target: CallTarget, route: Route
    ) -> None:
        """Accept a call for a function version that has already been chosen, and that `route` describes.

        This records `route` in the request's `context`, counts the call in the metrics, and applies the version's rate
        limit.
        """
        context.route, context.account, context.names_version = route, caller.account, target.version_id is not None
        self._metrics.count_call(route, caller.account)
        if route.rate_limit:
            await self._rate_limiter.spend(route, route.rate_limit, caller)

    def build_request(
        self,
        caller: Principal,
        method: str,
        target: bytes,
        client_headers: Headers,
        mode: CallMode,
        timeout_seconds: int,
        request_id: bytes = b"",
    ) -> RequestStart:
        """Build the first bus message of a call, which carries its method, path and headers to the instance.

        The function receives a request id in the `nvcf-reqid` header. Normally a new id is generated. If the message
        forwards a client's poll for the result of an earlier call, pass that call's id as `request_id`, so that the
        function knows which call is meant.
        """
        call_id = str(uuid4())
        headers = requests.forwarded_headers(client_headers, target, caller, request_id or call_id.encode())
        headers.append(self._region_header)
        if mode is CallMode.STREAM:
            headers.append(requests.PASS_THROUGH_HEADER)
        return RequestStart(
            call_id, 0, b"", True, call_id, method, target, headers, mode, timeout_seconds, timeout_seconds
        )

    async def submit(
        self,
        context: RequestContext,
        caller: Principal,
        route: Route,
        request: RequestStart,
        body: bytes | None = None,
        policy: BalancingPolicy | None = None,
        assets: list[AssetSource] | None = None,
        *,
        model: str | None = None,
        to_inference_url: bool = False,
    ) -> Call:
        """Hand a call to the dispatcher, which queues it until an instance is free, and return the call.

        If `body` is given, it is the request body. Otherwise the body is streamed from the client. If the call has
        input assets, this returns only after they have been sent to the instance.
        """
        account, priority, rest = caller.account, route.priority_of(caller.account) or 0, b""
        asset_call = AssetCall(request, account, assets, priority=priority) if assets else None
        call = asset_call or Call(request, account, priority=priority)
        call.policy = policy
        if route.llm:
            request.headers = requests.llm_headers(request.headers, route.priority_of(account))
        if body is None:
            request.body, request.end = await context.read_first_chunk()
        else:
            request.body, rest = body[:CHUNK_BYTES], body[CHUNK_BYTES:]
            request.end, call.buffered_bytes = not rest, len(rest)
        self.trace_if_sampled(context, route, request)

        def on_slow() -> None:
            context.watch_client(rest)
            self._route_table.watch(route)
            if not context.names_version:
                move = partial(self._move, context, call, to_inference_url)
                self._route_table.movable[call] = MovableCall(caller, model, move)
                context.on_close = partial(self._route_table.movable.pop, call)

        call.on_slow = on_slow
        context.attach(call)
        self._dispatcher.submit(route.version, call)
        context.request_id = call.request_id.encode()
        if not request.end:
            context.watch_client(rest)
        if asset_call:
            await asset_call.send_assets()
        return call

    def _move(self, context: RequestContext, call: Call, to_inference_url: bool, route: Route) -> None:
        """Move a queued call to the queue of another version of its function.

        No instance has accepted the call yet, so moving it cannot make it run twice.
        """
        assert call.pool
        call.pool.finish(call)
        call.pool, context.route = None, route
        if to_inference_url:
            call.request.target = route.inference_url.encode()
        self._route_table.watch(route)
        try:
            self._dispatcher.submit(route.version, call)
        except Overloaded as error:
            call.fail(error)

    def trace_if_sampled(self, context: RequestContext, route: Route, request: RequestStart) -> None:
        """Start the call's trace span, if the call is sampled and has no span yet."""
        if self._trace_ratio is not None and not context.span and self._is_sampled(context.headers, self._trace_ratio):
            self._start_span(context, route, request)

    async def reject_queued_on_drain(self) -> None:
        """Wait until this replica is shutting down, then reject the calls that are still queued after a short delay.

        This goes on rejecting queued calls until it is cancelled. Once would not be enough, because a call that was
        already sent to an instance returns to the queue if the instance refuses it.
        """
        await self._drain.begun.wait()
        await asyncio.sleep(self._drain.queue_seconds)
        while True:
            for version in self._dispatcher.pools:
                self._dispatcher.fail_queued(version, lambda _: _draining_error())
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    def record_demand(self, version: str) -> None:
        """Tell the autoscaler that a function version is in use, although no call is queued for it.

        The autoscaler normally measures demand by the calls that pass through the queue. A client's poll that is
        forwarded to the function bypasses the queue, so it would otherwise not count as demand.
        """
        self._dispatcher.request_instance(version)

    @staticmethod
    def _is_sampled(headers: dict[bytes, bytes], ratio: float) -> bool:
        """Return whether to trace a call.

        If the call has a `traceparent` header, follow its sampled flag. Otherwise trace the call with probability
        `ratio`.
        """
        parent = headers.get(b"traceparent")
        return parent[-1] in b"13579bdf" if parent else random.random() < ratio

    @staticmethod
    def _start_span(context: RequestContext, route: Route, request: RequestStart) -> None:
        parent = {name.decode("latin-1"): value.decode("latin-1") for name, value in context.headers.items()}
        context.span, request.headers = tracing.start_span("invoke function", parent, request.headers, tracing.SERVER)
        attributes = {
            "function_id": str(route.function_id),
            "function_version_id": route.version,
            "faas.invocation_id": request.request_id,
        }
        context.span.set_attributes(attributes)
        request.trace = tracing.trace_context(context.span)


def _draining_error() -> Unavailable:
    return Unavailable("The call did not run: this server is stopping. Send it again.")


def _require_no_token_limit(route: Route) -> Route:
    if route.llm and route.llm.limits_tokens:
        raise Forbidden("This function has a tokenRateLimit, so it takes calls only on OpenAI's routes.")
    return route
