"""What every form of call goes through: its caller's credential, its version's rate limit, and the dispatcher."""

import random
from uuid import uuid4

from fnplane_core.clients.api import Route
from fnplane_core.identity import Principal, Scope
from fnplane_core.identity.authenticator import Authenticator
from fnplane_invocation import requests
from fnplane_invocation.directory import Directory, Target
from fnplane_invocation.metrics import Metrics
from fnplane_invocation.rates import Rates
from fnplane_invocation.relay import Relay
from fnplane_relay import tracing
from fnplane_relay.dispatcher import Call, Dispatcher
from fnplane_relay.frames import CHUNK_BYTES, Headers, Mode, Open


class Calls:
    def __init__(
        self,
        authenticator: Authenticator,
        directory: Directory,
        dispatcher: Dispatcher,
        rates: Rates,
        metrics: Metrics,
        region: str,
        trace_ratio: float,
    ) -> None:
        self._authenticator = authenticator
        self._directory = directory
        self._dispatcher = dispatcher
        self._rates = rates
        self._metrics = metrics
        self._region = (b"nvcf-invocation-region", region.encode())
        self._trace_ratio = trace_ratio if tracing.is_exported() else None

    async def caller(self, relay: Relay) -> Principal:
        caller = await self._authenticator.authenticate(relay.headers.get(b"authorization", b"").decode("latin-1"))
        caller.require(Scope.INVOKE_FUNCTION)
        return caller

    async def admit(self, relay: Relay, caller: Principal, target: Target) -> Route:
        route = relay.route = await self._directory.choose(caller, target)
        self._metrics.count_call(route, caller.account)
        if route.rate_limit:
            await self._rates.spend(route, route.rate_limit, caller)
        return route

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
        """With `request_id`, the function is told that this continues an earlier call."""
        id = str(uuid4())
        headers = requests.forwarded_headers(given, target, caller, request_id or id.encode())
        headers.append(self._region)
        if mode is Mode.STREAM:
            headers.append(requests.PASS_THROUGH)
        return Open(id, 0, b"", True, id, method, target, headers, mode, patience, patience)

    async def submit(
        self, relay: Relay, caller: Principal, route: Route, request: Open, body: bytes | None = None
    ) -> Call:
        """The body is the caller's own, streamed, unless one is given."""
        call, rest = Call(request, caller.account), b""
        if body is None:
            request.body, request.end = await relay.start_of_body()
        else:
            request.body, rest = body[:CHUNK_BYTES], body[CHUNK_BYTES:]
            request.end, call.buffered_bytes = not rest, len(rest)
        if self._trace_ratio is not None and self._is_sampled(relay.headers, self._trace_ratio):
            self._trace(relay, route, request)

        def on_linger() -> None:
            relay.listen(rest)
            self._directory.watch(route)

        call.on_linger = on_linger
        relay.attach(call)
        self._dispatcher.submit(route.version, call)
        relay.request_id = call.request_id.encode()
        if not request.end:
            relay.listen(rest)
        return call

    def keep_awake(self, version: str) -> None:
        """Count as load a request that does not pass through the dispatcher."""
        self._dispatcher.wake(version)

    @staticmethod
    def _is_sampled(headers: dict[bytes, bytes], ratio: float) -> bool:
        """A caller's own decision, the lowest bit of its trace flags, is followed."""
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
