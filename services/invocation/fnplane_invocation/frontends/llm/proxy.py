"""Proxies one LLM request to an instance, with load balancing, token limits, retries and usage metering."""

import asyncio
import time
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass

from fnplane_contracts.errors import DomainError, Invalid
from fnplane_contracts.llm import RoutingMethod
from fnplane_contracts.routing import Route, ServedModel
from fnplane_core.identity import Principal
from fnplane_invocation.frontends.llm.metrics import LlmMetrics
from fnplane_invocation.frontends.llm.prompts import SESSION_HEADER, OpenAiEndpoint, Prompt
from fnplane_invocation.frontends.llm.response_writer import RETRYABLE_HEADER, ResponseWriter
from fnplane_invocation.frontends.llm.routing import LlmBalancingPolicy, RoutingState
from fnplane_invocation.frontends.llm.stream_parsers import TokenUsage
from fnplane_invocation.frontends.llm.token_limits import TokenCharge, TokenLimiter
from fnplane_invocation.pipeline import requests
from fnplane_invocation.pipeline.calls import CallPipeline, CallSpec
from fnplane_invocation.pipeline.context import CallerDisconnected, RequestContext
from fnplane_invocation.pipeline.meter import UsageMeter
from fnplane_invocation.pipeline.route_table import CallTarget, RouteTable
from fnplane_invocation.ratelimit.request_limits import account_key
from fnplane_invocation.settings import FrontendSettings
from fnplane_relay.dispatcher import Dispatcher
from fnplane_relay.protocol.frames import CallMode, Headers, ResponseStart

_POLL_SECONDS = 1200  # A model may take this long to load.
_MAX_RETRIES = 2
_DROPPED_HEADERS = frozenset({b"x-request-id", b"accept", b"accept-encoding", b"content-length", b"content-type"})


@dataclass(slots=True)
class LlmRequest:
    """An authenticated and parsed OpenAI API request."""

    caller: Principal
    target: CallTarget
    server_model: str
    """The model name that the model server knows."""
    client_model: str
    """The model name that the client sent."""
    prompt: Prompt
    request_id: bytes
    response_headers: Headers
    """The headers that the platform adds to the response, whether that is a success or an error."""


class LlmProxy:
    """Sends LLM requests to model servers, and returns their responses to the callers."""

    def __init__(
        self,
        settings: FrontendSettings,
        pipeline: CallPipeline,
        route_table: RouteTable,
        dispatcher: Dispatcher,
        token_limiter: TokenLimiter,
        routing_state: RoutingState,
        meter: UsageMeter,
    ) -> None:
        self._meter = meter
        self._routing_state = routing_state
        self.metrics = LlmMetrics()
        self._settings = settings
        self._pipeline = pipeline
        self._route_table = route_table
        self._dispatcher = dispatcher
        self._token_limiter = token_limiter

    async def handle(self, context: RequestContext, llm_request: LlmRequest) -> None:
        """Send an LLM request to an instance, and write the response to the caller.

        If the model has a token rate limit, the request's estimated tokens are first reserved against that limit.
        """
        prompt, timeout_seconds = llm_request.prompt, requests.poll_seconds(context.headers, _POLL_SECONDS)
        routes = await self._pipeline.admission.admit(context, llm_request.target, llm_request.server_model)
        model, function_id = self._served_model(routes[0], llm_request), routes[0].function
        pool = f"{function_id}/{llm_request.server_model}"
        policy = LlmBalancingPolicy(self._routing_state, self._routing_method(model), pool, prompt)
        route = await self._choose_version(routes, policy)
        if prompt.session:
            llm_request.response_headers.append((SESSION_HEADER, prompt.session))
        reservation = None

        async def reserve_tokens(route: Route) -> None:
            nonlocal reservation
            if not reservation and (limit := self._served_model(route, llm_request).token_limit):
                bucket, tokens = f"{account_key(llm_request.caller)}/{pool}", prompt.input_tokens + prompt.output_tokens
                reservation = await self._token_limiter.reserve(TokenCharge(bucket, limit, tokens))
                llm_request.response_headers += reservation.headers

        def send(route: Route) -> Awaitable[ResponseStart]:
            spec = _call_spec(context, llm_request)
            spec.policy, spec.charge = policy, reserve_tokens
            return self._pipeline.call(context, spec, route)

        endpoint_metrics, settled = self.metrics.for_endpoint(prompt.endpoint, function_id), False

        def on_first_token() -> None:
            policy.on_first_token()
            if prompt.streams:
                endpoint_metrics.time_to_first_token.observe(time.monotonic() - context.arrived)

        def on_complete(usage: TokenUsage | None, unreported_output: int = 0) -> None:
            nonlocal settled
            if usage and not settled:
                endpoint_metrics.tokens["prompt", prompt.streams] += usage.input
                endpoint_metrics.tokens["completion", prompt.streams] += usage.output
            if not settled and (usage or unreported_output):
                self._record_usage(context, usage or TokenUsage(prompt.input_tokens, unreported_output))
            if reservation and not settled:
                used = sum(usage) if usage else prompt.input_tokens + writer.parser.events
                self._token_limiter.settle(reservation, used)
            settled = True

        writer = ResponseWriter(
            context,
            prompt,
            llm_request.client_model,
            llm_request.response_headers,
            self._settings.max_buffered_bytes,
            on_first_token,
            on_complete,
        )
        try:
            response = await send(route)
            for _ in range(_MAX_RETRIES):
                if response.status in (429, 503) and (RETRYABLE_HEADER, b"true") in response.headers:
                    context.detach()
                    policy.exclude_last_worker()
                    route = await self._choose_version(await self._untried_routes(routes, policy), policy)
                    seconds_left = max(1, round(context.arrived + timeout_seconds - time.monotonic()))
                    context.headers[b"nvcf-poll-seconds"] = b"%d" % seconds_left
                    response = await send(route)
            await writer.send(response)
        except (CallerDisconnected, asyncio.CancelledError, DomainError) as error:
            # Charge an estimate, or disconnecting before the usage report would make the response free.
            if context.revoked or not isinstance(error, DomainError):
                on_complete(writer.parser.usage, writer.parser.events)
            raise
        finally:
            on_complete(writer.parser.usage)
            policy.release()

    async def remove_unused(self) -> None:
        self._routing_state.remove_unused()
        self.metrics.remove_unused()

    def _record_usage(self, context: RequestContext, usage: TokenUsage) -> None:
        if context.route and context.is_billed:
            count = self._meter.counter(context.account, context.route, context.generation)
            count.input_tokens += usage.input
            count.output_tokens += usage.output

    def _served_model(self, route: Route, llm_request: LlmRequest) -> ServedModel:
        assert route.llm
        model, endpoint = route.llm.models[llm_request.server_model], llm_request.prompt.endpoint
        if endpoint not in model.endpoints and (
            endpoint is OpenAiEndpoint.RESPONSES or self._settings.llm_enforce_uris
        ):
            raise Invalid(f"The model's llmConfig.uris do not include {endpoint}.")
        return model

    def _routing_method(self, model: ServedModel) -> RoutingMethod:
        method = self._settings.llm_default_routing_method
        if model.routing_method:
            with suppress(ValueError):
                method = RoutingMethod(model.routing_method)
        if method not in self._settings.llm_routing_methods:
            raise Invalid(f"The model's routingMethod, {method}, is not allowed here (FNPLANE_LLM_ROUTING_METHODS).")
        return method

    async def _choose_version(self, routes: list[Route], policy: LlmBalancingPolicy) -> Route:
        """Choose the version of the function that will serve an LLM call.

        If the function splits traffic between its versions, choose by the weights of that split. Otherwise ask the load
        balancer for the best instance among those of all versions, and return that instance's version.
        """
        if len(routes) == 1:
            return routes[0]
        # `pick` also requests an instance for a version that has scaled to zero, which could otherwise never join the
        # pool.
        picked = self._route_table.pick(routes)
        if picked.weight is not None:
            return picked
        for route in routes:
            if route.keeps_instances and not self._dispatcher.has_workers(route.version):
                self._dispatcher.request_instance(route.version)
        workers = await self._dispatcher.available_workers([route.version for route in routes])
        chosen = policy.choose(workers, 0) if workers else None
        return next(route for route in routes if route.version == chosen.address.version) if chosen else picked

    async def _untried_routes(self, routes: list[Route], policy: LlmBalancingPolicy) -> list[Route]:
        """Return the function versions on which to retry a prompt that an instance has declined to serve.

        `routes` has one item for each candidate version. A version is kept if it has an instance that has not declined
        this prompt yet, even if that instance is busy. If that leaves no version, all of `routes` are returned.
        """
        workers = await self._dispatcher.available_workers([route.version for route in routes])
        versions = {worker.address.version for worker in policy.untried(workers)}
        return [route for route in routes if route.version in versions] or routes


def _call_spec(context: RequestContext, llm_request: LlmRequest) -> CallSpec:
    prompt, scope = llm_request.prompt, context.scope
    headers = [header for header in scope["headers"] if header[0].replace(b"_", b"-") not in _DROPPED_HEADERS]
    headers += ((b"x-request-id", llm_request.request_id), (b"content-length", b"%d" % len(prompt.body)))
    path = prompt.endpoint.encode() + (b"?" + query if (query := scope["query_string"]) else b"")
    return CallSpec(
        llm_request.target,
        CallMode.STREAM,
        "POST",
        path,
        headers,
        prompt.body,
        _POLL_SECONDS,
        model=llm_request.server_model,
    )
