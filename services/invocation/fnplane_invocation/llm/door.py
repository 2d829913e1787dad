"""Serves the routes of the OpenAI API. Like the HTTP frontend, it is written as raw ASGI."""

import asyncio
import random
import time

from starlette.types import ASGIApp, Receive, Scope, Send

from fnplane_core.clients.api import ApiClient
from fnplane_core.errors import DomainError, Invalid, NotFound, TimedOut
from fnplane_core.hosts import host_name
from fnplane_core.identity import Principal
from fnplane_invocation.calls import Calls
from fnplane_invocation.directory import Target
from fnplane_invocation.door import Door, for_browsers
from fnplane_invocation.llm import answers, errors, prompts
from fnplane_invocation.llm.prompts import SESSION, Endpoint
from fnplane_invocation.llm.service import Models, Order
from fnplane_invocation.relay import Relay
from fnplane_relay.link import Broken

MODELS = "/v1/models"
ENDPOINTS = {endpoint.value: endpoint for endpoint in Endpoint}
_AUTHORIZATION_SECONDS = 2
_PROBES = {"/healthz": "/health", "/readyz": "/ready"}


def model_entry(id: str, created: int, owner: str) -> dict[str, object]:
    return {"id": id, "object": "model", "created": created, "owned_by": owner}


def listing(path: str, models: dict[str, dict[str, object]]) -> bytes:
    """Return the JSON body for `GET /v1/models` or `GET /v1/models/{id}`, depending on `path`."""
    if path == MODELS:
        return prompts.encode({"object": "list", "data": [models[id] for id in sorted(models)]})
    if model := models.get(path.removeprefix(f"{MODELS}/")):
        return prompts.encode(model)
    raise NotFound("There is no such model.")


class LlmDoor:
    """Parses and authenticates OpenAI API requests, and passes them to the `LlmProxy`."""

    def __init__(self, door: Door, calls: Calls, models: Models, api: ApiClient, max_body_bytes: int) -> None:
        self._door = door
        self._calls = calls
        self._models = models
        self._api = api
        self._max_body_bytes = max_body_bytes

    def in_front_of(self, others: ASGIApp) -> ASGIApp:
        """Return an app that serves the OpenAI routes, and passes all other requests to `inner`."""

        async def ours(scope: Scope, receive: Receive, send: Send) -> None:
            await self._door.serve(self.llm, None, Relay(scope, receive, send, dict(scope["headers"])))

        opened = for_browsers(ours)

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            path = scope["path"]
            if path in ENDPOINTS or (path.startswith("/v1/") and (path.startswith(MODELS) or _is_our_host(scope))):
                await opened(scope, receive, send)
            else:
                await others({**scope, "path": _PROBES[path]} if path in _PROBES else scope, receive, send)

        return app

    async def llm(self, relay: Relay, known: tuple[bytes, Target, str] | None) -> None:
        """Handle one OpenAI API request.

        A vanity host passes `resolved`: the body that it has already read, the target function and the model name.
        These override the `model` in the body.
        """
        request_id = relay.headers.get(b"x-request-id") or b"req_%032x" % random.getrandbits(128)
        headers, method, path = [(b"x-request-id", request_id)], relay.scope["method"], relay.scope["path"]
        endpoint, streams = ENDPOINTS.get(path), False
        try:
            if endpoint and method == "POST":
                order = await self._order(relay, endpoint, known, request_id, headers)
                streams = order.prompt.streams
                await self._models.answer(relay, order)
            elif method == "GET" and (path == MODELS or path.startswith(f"{MODELS}/")):
                await answers.send_json(relay, 200, headers, await self._list(relay))
            else:
                raise errors.Failure(405 if endpoint else 404, f"There is no route {method} {path}.")
        except (Broken, DomainError) as error:
            await answers.fail(relay, errors.as_failure(error), headers, streams=streams)
        finally:
            if endpoint:
                tally = self._models.metrics.of(endpoint, relay.route.function if relay.route else "")
                tally.by_status[relay.status or 499].observe(time.monotonic() - relay.arrived)

    async def _order(
        self,
        relay: Relay,
        endpoint: Endpoint,
        known: tuple[bytes, Target, str] | None,
        request_id: bytes,
        headers: list[tuple[bytes, bytes]],
    ) -> Order:
        body = known[0] if known else await self._calls.read_body(relay, self._max_body_bytes)
        if not relay.headers.get(b"content-type", b"").lower().startswith(b"application/json"):
            raise Invalid("The request must have the Content-Type application/json.")
        fields, model = prompts.fields_of(body)
        target, name = known[1:] if known else prompts.split_model(model)
        caller = await self._caller(relay)
        if b"x-priority" in relay.headers:
            raise Invalid("X-Priority cannot be sent: the function's llmInvocationConfig decides it.")
        prompt = prompts.read(endpoint, body, fields, name, relay.headers.get(SESSION, b""))
        return Order(caller, target, name, model, prompt, request_id, headers)

    async def _caller(self, relay: Relay) -> Principal:
        """Authenticate the caller, with a timeout.

        Only a credential that this replica has not cached can be slow. After a timeout its check continues in the
        background, so that a retry can succeed.
        """
        try:
            async with asyncio.timeout(_AUTHORIZATION_SECONDS):
                return await self._calls.caller(relay)
        except TimeoutError:
            raise TimedOut(f"The credential could not be checked within {_AUTHORIZATION_SECONDS} s.") from None

    async def _list(self, relay: Relay) -> bytes:
        caller = await self._caller(relay)
        models = {
            id: model_entry(id, int(route.llm.created_at.timestamp()), route.account)
            for route in await self._api.llm_routes(caller.account)
            if route.llm and route.status.takes_calls and route.weight != 0
            if caller.covers(route.function_id, route.version_id, shared=route.account != caller.account)
            for id in (f"{route.function}/{name}" for name in route.llm.models)
        }
        return listing(relay.scope["path"], models)


def _is_our_host(scope: Scope) -> bool:
    return host_name(dict(scope["headers"]).get(b"host", b"").decode("latin-1")).startswith("llm.")
