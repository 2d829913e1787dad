"""The steps that every call goes through: authentication, routing, rate limiting and dispatch."""

import asyncio
import random
from functools import partial
from uuid import uuid4

from fnplane_core.clients.api import Route
from fnplane_core.errors import Forbidden, Overloaded, TooLarge, Unavailable
from fnplane_core.identity import Principal, Scope
from fnplane_core.identity.authenticator import Authenticator
from fnplane_core.service.draining import DRAINING_HEADER, Drain
from fnplane_invocation import requests
from fnplane_invocation.directory import Directory, Movable, Target
from fnplane_invocation.metrics import Metrics
from fnplane_invocation.rates import Rates
from fnplane_invocation.relay import CallerGone, Relay
from fnplane_relay import tracing
from fnplane_relay.dispatcher import Attachment, Call, Dispatcher, LadenCall, Steering
from fnplane_relay.frames import CHUNK_BYTES, Headers, Mode, Open

_STRANGERS_BYTES = 1024 * 1024
_LOOK_SECONDS = 0.1


class Calls:
    """Authenticates, admits and submits calls on behalf of all frontends."""

    def __init__(
        self,
        authenticator: Authenticator,
        directory: Directory,
        dispatcher: Dispatcher,
        rates: Rates,
        metrics: Metrics,
        region: str,
        trace_ratio: float,
        drain: Drain,
    ) -> None:
        self._authenticator = authenticator
        self._directory = directory
        self._dispatcher = dispatcher
        self._rates = rates
        self._metrics = metrics
        self._drain = drain
        self._region = (b"nvcf-invocation-region", region.encode())
        self._trace_ratio = trace_ratio if tracing.is_exported() else None

    async def caller(self, relay: Relay, *, is_poll: bool = False) -> Principal:
        """Authenticate a request, require the scope to invoke functions, and return the caller.

        While this replica or its gateway is draining, every request except a poll is rejected.
        """
        if not is_poll and (relay.arrived >= self._drain.began_at or DRAINING_HEADER in relay.headers):
            raise _stopping()
        caller = await self._authenticator.authenticate(relay.headers.get(b"authorization", b"").decode("latin-1"))
        caller.require(Scope.INVOKE_FUNCTION)
        relay.caller = caller
        return caller

    async def read_body(self, relay: Relay, limit: int) -> bytes:
        """Read the whole request body, for frontends that need it before they authenticate the caller.

        The caller is authenticated as soon as more than 1 MiB is buffered. Raises `TooLarge` above `limit` bytes.
        """
        parts, size, known = [], 0, False
        expected = int(relay.headers.get(b"content-length", 0))
        while max(size, expected) <= limit:
            if size > _STRANGERS_BYTES and not known:
                known = bool(await self.caller(relay))
            message = await relay.receive()
            if message["type"] != "http.request":
                raise CallerGone
            parts.append(message["body"])
            size += len(message["body"])
            if not message["more_body"] and size <= limit:
                return b"".join(parts)
        raise TooLarge(f"The body is larger than {limit} bytes (FNPLANE_MAX_BUFFERED_BYTES).")

    async def admit(self, relay: Relay, caller: Principal, target: Target) -> Route:
        """Choose the function version for a call, apply its rate limit, and return its route."""
        route = _unmetered(await self._directory.choose(caller, target))
        await self.admit_to(relay, caller, target, route)
        return route

    async def readmit(self, caller: Principal, route: Route) -> Route:
        """Authorize another call in a sticky session, and return the current route. No rate limit is charged."""
        return _unmetered(await self._directory.current(caller, route))

    async def admit_to(self, relay: Relay, caller: Principal, target: Target, route: Route) -> None:
        """Record the route that was chosen for a call, count the call, and apply the version's rate limit."""
        relay.route, relay.account, relay.names_version = route, caller.account, target.version_id is not None
        self._metrics.count_call(route, caller.account)
        if route.rate_limit:
            await self._rates.spend(route, route.rate_limit, caller)

    def request(
        self,
        caller: Principal,
        method: str,
        target: bytes,
        given: Headers,
        mode: Mode,
        patience: int,
        request_id: bytes = b"",
    ) -> Open:
        """Build the frame that starts a call.

        Pass `request_id` to tell the function that this continues an earlier call.
        """
        id = str(uuid4())
        headers = requests.forwarded_headers(given, target, caller, request_id or id.encode())
        headers.append(self._region)
        if mode is Mode.STREAM:
            headers.append(requests.PASS_THROUGH)
        return Open(id, 0, b"", True, id, method, target, headers, mode, patience, patience)

    async def submit(
        self,
        relay: Relay,
        caller: Principal,
        route: Route,
        request: Open,
        body: bytes | None = None,
        steering: Steering | None = None,
        assets: list[Attachment] | None = None,
        *,
        model: str | None = None,
        to_inference_url: bool = False,
    ) -> Call:
        """Submit a call to the dispatcher, and return it.

        The client's request body is streamed, unless `body` is given. If there are assets, this returns only after they
        have been sent.
        """
        account, priority, rest = caller.account, route.priority_of(caller.account) or 0, b""
        laden = LadenCall(request, account, assets, priority=priority) if assets else None
        call = laden or Call(request, account, priority=priority)
        call.steering = steering
        if route.llm:
            request.headers = requests.for_llm(request.headers, route.priority_of(account))
        if body is None:
            request.body, request.end = await relay.start_of_body()
        else:
            request.body, rest = body[:CHUNK_BYTES], body[CHUNK_BYTES:]
            request.end, call.buffered_bytes = not rest, len(rest)
        self.sample(relay, route, request)

        def on_linger() -> None:
            relay.listen(rest)
            self._directory.watch(route)
            if not relay.names_version:
                move = partial(self._move, relay, call, to_inference_url)
                self._directory.movable[call] = Movable(caller, model, move)
                relay.on_close = partial(self._directory.movable.pop, call)

        call.on_linger = on_linger
        relay.attach(call)
        self._dispatcher.submit(route.version, call)
        relay.request_id = call.request_id.encode()
        if not request.end:
            relay.listen(rest)
        if laden:
            await laden.send_assets()
        return call

    def _move(self, relay: Relay, call: Call, to_inference_url: bool, route: Route) -> None:
        """Move a queued call to another version's queue. No instance has admitted it, so it cannot run twice."""
        assert call.lane
        call.lane.finish(call)
        call.lane, relay.route = None, route
        if to_inference_url:
            call.request.target = route.inference_url.encode()
        self._directory.watch(route)
        try:
            self._dispatcher.submit(route.version, call)
        except Overloaded as error:
            call.fail(error)

    def sample(self, relay: Relay, route: Route, request: Open) -> None:
        """Start the call's trace span, if the call is sampled and has no span yet."""
        if self._trace_ratio is not None and not relay.span and self._is_sampled(relay.headers, self._trace_ratio):
            self._trace(relay, route, request)

    async def refuse_queued_at_stop(self) -> None:
        """Once the replica drains, keep rejecting queued calls, including those that workers refuse later."""
        await self._drain.begun.wait()
        await asyncio.sleep(self._drain.queue_seconds)
        while True:
            for version in self._dispatcher.lanes:
                self._dispatcher.fail_waiting(version, lambda _: _stopping())
            await asyncio.sleep(_LOOK_SECONDS)

    def keep_awake(self, version: str) -> None:
        """Report load on a version for a request that bypasses the dispatcher's queue."""
        self._dispatcher.wake(version)

    @staticmethod
    def _is_sampled(headers: dict[bytes, bytes], ratio: float) -> bool:
        """Return whether to trace a call: by the sampled flag of its `traceparent`, or else at random by `ratio`."""
        parent = headers.get(b"traceparent")
        return parent[-1] in b"13579bdf" if parent else random.random() < ratio

    @staticmethod
    def _trace(relay: Relay, route: Route, request: Open) -> None:
        parent = {name.decode("latin-1"): value.decode("latin-1") for name, value in relay.headers.items()}
        relay.span, request.headers = tracing.begin("invoke function", parent, request.headers, tracing.SERVER)
        ids = {
            "function_id": str(route.function_id),
            "function_version_id": route.version,
            "faas.invocation_id": request.request_id,
        }
        relay.span.set_attributes(ids)
        request.trace = tracing.context_of(relay.span)


def _stopping() -> Unavailable:
    return Unavailable("The call did not run: this server is stopping. Send it again.")


def _unmetered(route: Route) -> Route:
    if route.llm and route.llm.limits_tokens:
        raise Forbidden("This function has a tokenRateLimit, so it takes calls only on OpenAI's routes.")
    return route
