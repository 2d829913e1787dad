"""Serves the routes of the OpenAI API."""

import asyncio
import random
import time
from functools import partial

from fnplane_contracts.errors import DomainError, Invalid, NotFound, TimedOut
from fnplane_contracts.hosts import host_name
from fnplane_core.clients.api import ApiClient
from fnplane_core.identity import Principal
from fnplane_core.pacing import paced
from fnplane_core.service.guards import owner_of_principal
from fnplane_core.service.throttle import Throttle
from fnplane_invocation.frontends.llm import errors, prompts, sending
from fnplane_invocation.frontends.llm.prompts import SESSION_HEADER, OpenAiEndpoint
from fnplane_invocation.frontends.llm.proxy import LlmProxy, LlmRequest
from fnplane_invocation.pipeline import parsing, requests
from fnplane_invocation.pipeline.calls import CallPipeline, Endpoint
from fnplane_invocation.pipeline.classifier import NOT_A_CALL, Match
from fnplane_invocation.pipeline.context import CLIENT_CLOSED_REQUEST, RequestContext
from fnplane_invocation.pipeline.route_table import CallTarget
from fnplane_relay.protocol.link import CallAborted

MODELS_PATH = "/v1/models"
ENDPOINTS = {endpoint.value: endpoint for endpoint in OpenAiEndpoint}
_AUTH_TIMEOUT_SECONDS = 2
_PROBE_ALIASES = {"/healthz": "/health", "/readyz": "/ready"}


def model_entry(id: str, created: int, owner: str) -> dict[str, object]:
    return {"id": id, "object": "model", "created": created, "owned_by": owner}


def models_response_body(path: str, models: dict[str, dict[str, object]]) -> bytes:
    """Return the JSON body for `GET /v1/models` or `GET /v1/models/{id}`, depending on `path`."""
    if path == MODELS_PATH:
        return prompts.encode({"object": "list", "data": [models[id] for id in sorted(models)]})
    if model := models.get(path.removeprefix(f"{MODELS_PATH}/")):
        return prompts.encode(model)
    raise NotFound("There is no such model.")


class LlmFrontend:
    """Parses and authenticates OpenAI API requests, and passes them to the `LlmProxy`."""

    def __init__(
        self, pipeline: CallPipeline, proxy: LlmProxy, api: ApiClient, throttle: Throttle, max_body_bytes: int
    ) -> None:
        self._admission = pipeline.admission
        self._proxy = proxy
        self._api = api
        self._throttle = throttle
        self._max_body_bytes = max_body_bytes
        self._endpoint = Endpoint("llm", self.llm)

    def classify(self, context: RequestContext) -> Match | None:
        """Recognize OpenAI's routes, and the paths at which NVCF's LLM gateway has its health checks."""
        path = context.scope["path"]
        if path in ENDPOINTS or (path.startswith("/v1/") and (path.startswith(MODELS_PATH) or _is_llm_host(context))):
            return self._endpoint, None
        if path in _PROBE_ALIASES:
            context.scope = {**context.scope, "path": _PROBE_ALIASES[path]}
            return NOT_A_CALL
        return None

    async def llm(self, context: RequestContext, resolved: tuple[bytes, CallTarget, str] | None) -> None:
        """Handle one request to the OpenAI-compatible API.

        Normally `resolved` is None, and the `model` field of the body says which function to call. For a request to a
        vanity host (a custom host name with its own model names), the vanity frontend has already read the body and
        chosen the function. It passes `resolved` as a tuple of the body, the function and the model name, and the
        `model` field is then not used for routing.
        """
        request_id = context.headers.get(b"x-request-id") or b"req_%032x" % random.getrandbits(128)
        headers, method, path = [(b"x-request-id", request_id)], context.scope["method"], context.scope["path"]
        endpoint, streams = ENDPOINTS.get(path), False
        try:
            if endpoint and method == "POST":
                request = await self._parse_request(context, endpoint, resolved, request_id, headers)
                streams = request.prompt.streams
                await self._proxy.handle(context, request)
            elif method == "GET" and (path == MODELS_PATH or path.startswith(f"{MODELS_PATH}/")):
                await sending.send_json(context, 200, headers, await self._list_models(context))
            else:
                raise errors.LlmError(405 if endpoint else 404, f"There is no route {method} {path}.")
        except (CallAborted, DomainError) as error:
            await sending.send_error(context, error, headers, streams=streams)
        finally:
            if endpoint:
                endpoint_metrics = self._proxy.metrics.for_endpoint(
                    endpoint, context.route.function if context.route else ""
                )
                status = context.status or CLIENT_CLOSED_REQUEST
                endpoint_metrics.by_status[status].observe(time.monotonic() - context.arrived)

    async def _parse_request(
        self,
        context: RequestContext,
        endpoint: OpenAiEndpoint,
        resolved: tuple[bytes, CallTarget, str] | None,
        request_id: bytes,
        headers: list[tuple[bytes, bytes]],
    ) -> LlmRequest:
        authenticate = partial(self._authenticate, context)
        body = resolved[0] if resolved else await context.read_body(self._max_body_bytes, authenticate)
        if not context.headers.get(b"content-type", b"").lower().startswith(b"application/json"):
            raise Invalid("The request must have the Content-Type application/json.")
        session = context.headers.get(SESSION_HEADER, b"")
        model, prompt = await parsing.parse(prompts.parse_request, body, endpoint, resolved and resolved[2], session)
        target, name = resolved[1:] if resolved else _split_model(model)
        caller = await authenticate()
        if b"x-priority" in context.headers:
            raise Invalid("X-Priority cannot be sent: the function's llmInvocationConfig decides it.")
        if isinstance(prompt, Invalid):
            raise Invalid(str(prompt))  # Raising the variable would form a cycle with this frame, and keep the body.
        return LlmRequest(caller, target, name, model, prompt, request_id, headers)

    async def _authenticate(self, context: RequestContext) -> Principal:
        """Authenticate the caller, and raise `TimedOut` if that takes too long.

        Authentication is slow only if this replica has not cached the credential. After a timeout, the lookup continues
        in the background and fills the cache, so that the caller's retry can succeed.
        """
        if caller := self._admission.cached_caller(context):
            return caller
        try:
            async with asyncio.timeout(_AUTH_TIMEOUT_SECONDS):
                return await self._admission.authenticate(context)
        except TimeoutError:
            raise TimedOut(f"The credential could not be checked within {_AUTH_TIMEOUT_SECONDS} s.") from None

    async def _list_models(self, context: RequestContext) -> bytes:
        caller = await self._authenticate(context)
        async with self._throttle.admitting(owner_of_principal(caller), lists=True):  # `api` reads all the functions.
            routes = await self._api.llm_routes(caller.account)
        models = {
            id: model_entry(id, int(route.llm.created_at.timestamp()), route.account)
            async for route in paced(routes)
            if route.llm and route.status.takes_calls and route.weight != 0
            if caller.covers(route.function_id, route.version_id, shared=route.account != caller.account)
            for id in (f"{route.function}/{name}" for name in route.llm.models)
        }
        return models_response_body(context.scope["path"], models)


def _split_model(model: str) -> tuple[CallTarget, str]:
    """Split a request's `model`, of the form `<function id>/<model name>`, into the function and the model name."""
    prefix, _, name = model.partition("/")
    function_id = requests.parse_uuid(prefix[:37].encode())
    if not (function_id and name):
        raise Invalid("`model` must be <function id>/<model name>. GET /v1/models lists them.")
    return CallTarget(function_id, None), name


def _is_llm_host(context: RequestContext) -> bool:
    return host_name(context.headers.get(b"host", b"").decode("latin-1")).startswith("llm.")
