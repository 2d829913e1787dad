"""Proxies one LLM request to an instance, with load balancing, token limits, retries and usage metering."""

import time
from contextlib import suppress
from dataclasses import dataclass

from fnplane_core.clients.api import Route, ServedModel
from fnplane_core.errors import DomainError, Invalid
from fnplane_core.identity import Principal
from fnplane_core.llm import RoutingMethod
from fnplane_invocation import requests
from fnplane_invocation.calls import Calls
from fnplane_invocation.directory import Directory, Target
from fnplane_invocation.llm.answers import RETRYABLE, Answer
from fnplane_invocation.llm.limits import Charge, TokenLimits
from fnplane_invocation.llm.metrics import LlmMetrics
from fnplane_invocation.llm.prompts import SESSION, Endpoint, Prompt
from fnplane_invocation.llm.routing import Choice, Router
from fnplane_invocation.llm.transcripts import Usage
from fnplane_invocation.meter import Meter
from fnplane_invocation.rates import counted_as
from fnplane_invocation.relay import CallerGone, Relay
from fnplane_invocation.settings import DoorSettings
from fnplane_relay.dispatcher import Dispatcher
from fnplane_relay.frames import Head, Headers, Mode

_POLL_SECONDS = 1200  # A model may take this long to load.
_MOST_RETRIES = 2
_WITHHELD = frozenset({b"x-request-id", b"accept", b"accept-encoding", b"content-length", b"content-type"})


@dataclass(slots=True)
class Order:
    """An authenticated and parsed OpenAI API request."""

    caller: Principal
    target: Target
    name: str
    """The model name that the model server knows."""
    model: str
    """The model name that the client sent."""
    prompt: Prompt
    request_id: bytes
    headers: Headers
    """The headers that the platform adds to the response, whether that is a success or an error."""


class Models:
    """Sends LLM requests to model servers, and returns their responses to the callers."""

    def __init__(
        self,
        settings: DoorSettings,
        calls: Calls,
        directory: Directory,
        dispatcher: Dispatcher,
        limits: TokenLimits,
        router: Router,
        meter: Meter,
    ) -> None:
        self._meter = meter
        self._router = router
        self.metrics = LlmMetrics()
        self._settings = settings
        self._calls = calls
        self._directory = directory
        self._dispatcher = dispatcher
        self._limits = limits

    async def answer(self, relay: Relay, order: Order) -> None:
        """Route a request, reserve its tokens, send it to an instance, and write the response to the caller."""
        prompt, patience = order.prompt, requests.poll_seconds(relay.headers, _POLL_SECONDS)
        routes = await self._directory.serving(order.caller, order.target, order.name)
        model, function_id = self._model(routes[0], order), routes[0].function
        pool = f"{function_id}/{order.name}"
        choice = Choice(self._router, self._method(model), pool, prompt)
        route = await self._version(routes, choice)
        await self._calls.admit_to(relay, order.caller, order.target, route)
        if prompt.session:
            order.headers.append((SESSION, prompt.session))
        reservation = None
        if model.token_limit:
            bucket, tokens = f"{counted_as(order.caller)}/{pool}", prompt.input_tokens + prompt.output_tokens
            reservation = await self._limits.reserve(Charge(bucket, model.token_limit, tokens))
            order.headers += reservation.headers
        tally, settled = self.metrics.of(prompt.endpoint, function_id), False

        def on_first() -> None:
            choice.first_token()
            if prompt.streams:
                tally.first_tokens.observe(time.monotonic() - relay.arrived)

        def on_last(usage: Usage | None, unreported_output: int = 0) -> None:
            nonlocal settled
            if usage and not settled:
                tally.tokens["prompt", prompt.streams] += usage.input
                tally.tokens["completion", prompt.streams] += usage.output
            if not settled and (usage or unreported_output):
                self._bill(relay, usage or Usage(prompt.input_tokens, unreported_output))
            if reservation and not settled:
                used = sum(usage) if usage else prompt.input_tokens + answer.transcript.events
                self._limits.settle(reservation, used)
            settled = True

        answer = Answer(relay, prompt, order.model, order.headers, self._settings.max_buffered_bytes, on_first, on_last)
        try:
            head = await self._ask(relay, order, route, choice, patience)
            for _ in range(_MOST_RETRIES):
                if head.status in (429, 503) and (RETRYABLE, b"true") in head.headers:
                    relay.detach()
                    choice.avoid()
                    route = await self._version(await self._untried(routes, choice), choice)
                    left = max(1, round(relay.arrived + patience - time.monotonic()))
                    head = await self._ask(relay, order, route, choice, left)
            await answer.give(head)
        except (CallerGone, DomainError) as error:
            # Charge an estimate, or disconnecting before the usage report would make the response free.
            if isinstance(error, CallerGone) or relay.revoked:
                on_last(answer.transcript.usage, answer.transcript.events)
            raise
        finally:
            on_last(answer.transcript.usage)
            choice.leave()

    async def forget_unused(self) -> None:
        self._router.forget_unused()
        self.metrics.forget_unused()

    def _bill(self, relay: Relay, usage: Usage) -> None:
        if relay.route and relay.is_billed:
            count = self._meter.of(relay.account, relay.route, relay.generation)
            count.input_tokens += usage.input
            count.output_tokens += usage.output

    def _model(self, route: Route, order: Order) -> ServedModel:
        assert route.llm
        model, endpoint = route.llm.models[order.name], order.prompt.endpoint
        if endpoint not in model.endpoints and (endpoint is Endpoint.RESPONSES or self._settings.llm_enforce_uris):
            raise Invalid(f"The model's llmConfig.uris do not include {endpoint}.")
        return model

    def _method(self, model: ServedModel) -> RoutingMethod:
        method = self._settings.llm_default_routing_method
        if model.routing_method:
            with suppress(ValueError):
                method = RoutingMethod(model.routing_method)
        if method not in self._settings.llm_routing_methods:
            raise Invalid(f"The model's routingMethod, {method}, is not allowed here (FNPLANE_LLM_ROUTING_METHODS).")
        return method

    async def _version(self, routes: list[Route], choice: Choice) -> Route:
        """Choose the version whose queue the call will join.

        Without a traffic split, the instances of all versions are balanced as one pool, and the chosen instance decides
        the version.
        """
        if len(routes) == 1:
            return routes[0]
        # `pick` also requests an instance for a version that has scaled to zero, which could otherwise never join the
        # pool.
        picked = self._directory.pick(routes)
        if picked.weight is not None:
            return picked
        for route in routes:
            if route.keeps_instances and not self._dispatcher.has_workers(route.version):
                self._dispatcher.wake(route.version)
        workers = await self._dispatcher.pool([route.version for route in routes])
        chosen = choice.choose(workers, 0) if workers else None
        return next(route for route in routes if route.version == chosen.address.version) if chosen else picked

    async def _untried(self, routes: list[Route], choice: Choice) -> list[Route]:
        """Return the routes with an instance, even a busy one, that has not declined the prompt, or else all routes."""
        workers = await self._dispatcher.pool([route.version for route in routes])
        versions = {worker.address.version for worker in choice.untried(workers)}
        return [route for route in routes if route.version in versions] or routes

    async def _ask(self, relay: Relay, order: Order, route: Route, choice: Choice, patience: int) -> Head:
        prompt = order.prompt
        headers = [header for header in relay.scope["headers"] if header[0].replace(b"_", b"-") not in _WITHHELD]
        target = prompt.endpoint.encode()
        if query := relay.scope["query_string"]:
            target += b"?" + query
        headers.append((b"x-request-id", order.request_id))
        request = self._calls.request(order.caller, "POST", target, headers, Mode.STREAM, patience)
        request.headers.append((b"content-length", b"%d" % len(prompt.body)))
        relay.route = route
        await self._calls.submit(relay, order.caller, route, request, prompt.body, choice, model=order.name)
        return await relay.head()
