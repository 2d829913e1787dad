"""Serves requests to vanity hosts, which are custom host names that a configuration file maps to functions.

Each request is matched to an entry of that file. It is then handled as a plain proxied call, a `pexec` call or an LLM
call.
"""

import asyncio
from functools import partial

from starlette.responses import Response
from starlette.types import Scope

from fnplane_contracts.errors import DomainError, Invalid, NotFound, TooLarge
from fnplane_contracts.hosts import host_name
from fnplane_core.clock import Clock
from fnplane_core.server.problem_details import problem_response
from fnplane_core.service.problems import STATUS_BY_ERROR
from fnplane_invocation.frontends.http.frontend import HttpFrontend
from fnplane_invocation.frontends.llm.frontend import (
    ENDPOINTS,
    MODELS_PATH,
    LlmFrontend,
    model_entry,
    models_response_body,
)
from fnplane_invocation.frontends.vanity import bodies, shadows
from fnplane_invocation.frontends.vanity.file import VanityFile, VirtualHost
from fnplane_invocation.frontends.vanity.model import JsonEntry, ModelEntry, VanityEntry
from fnplane_invocation.frontends.vanity.response_overrides import with_overrides
from fnplane_invocation.pipeline import parsing, requests
from fnplane_invocation.pipeline.calls import CallPipeline, Endpoint
from fnplane_invocation.pipeline.classifier import NOT_A_CALL, Match
from fnplane_invocation.pipeline.context import CallerDisconnected, RequestContext
from fnplane_invocation.polling import archives

_POLL_SECONDS = 300
_MAX_BODY_BYTES = 25 * 1024 * 1024
_OFFLINE_HEADERS = {"retry-after": "10800"}
_STATUS_PATH = "/v1/status/"
_SERVICE_PATHS = ("/health", "/ready", "/info")
_OVERRIDDEN_HEADERS = frozenset({b"function-id", b"function-version-id", shadows.SHADOW_HEADER[0]})


class VanityFrontend:
    """Serves custom (vanity) host names, by turning each request into a call to the function configured for it."""

    def __init__(
        self,
        file: VanityFile,
        http: HttpFrontend,
        llm: LlmFrontend,
        pipeline: CallPipeline,
        clock: Clock,
    ) -> None:
        self.shadows = shadows.ShadowRunner()
        self._file = file
        self._http = http
        self._llm = llm
        self._pipeline = pipeline
        self._clock = clock
        self._endpoint, self._shadow = Endpoint("vanity", self.vanity), Endpoint("shadow", self.shadow)

    def classify(self, context: RequestContext) -> Match | None:
        """Recognize requests to a vanity host. Health checks and result downloads there are not function calls."""
        if not (host := self._file.hosts.get(host_name(context.headers.get(b"host", b"").decode("latin-1")))):
            return None
        path = context.scope["path"]
        return NOT_A_CALL if path in _SERVICE_PATHS or path.startswith(archives.PATH) else (self._endpoint, host)

    async def vanity(self, context: RequestContext, host: VirtualHost) -> None:
        """Handle one request to a custom (vanity) host name.

        A POST calls the function that is configured for the request. `GET /v1/status/{id}` polls for a slow call's
        result. `GET /v1/models` lists the host's LLM models, if any are configured.
        """
        method, path = context.scope["method"], context.scope["path"]
        if (
            method == "GET"
            and path.startswith(_STATUS_PATH)
            and (request_id := requests.parse_uuid(path[len(_STATUS_PATH) :][:37].encode()))
        ):
            context.headers.setdefault(b"nvcf-poll-seconds", b"%d" % _POLL_SECONDS)
            await self._http.pexec_status(context, request_id)
            return
        try:
            if method == "GET" and host.models and (path == MODELS_PATH or path.startswith(f"{MODELS_PATH}/")):
                await context.respond(
                    Response(models_response_body(path, self._list_models(host)), media_type="application/json")
                )
                return
            entry, body = await self._find_entry(context, host)
        except (Invalid, NotFound) as error:
            await context.respond(problem_response(STATUS_BY_ERROR[type(error)], str(error), path, source=None))
            return
        if entry.is_past_eol(self._clock()):
            await context.respond(
                problem_response(410, f"This reached its end of life at {entry.end_of_life}.", path, source=None)
            )
            return
        context.send = with_overrides(context.send, entry)
        if entry.offline_message:
            await context.respond(
                problem_response(503, entry.offline_message, path, source=None, headers=_OFFLINE_HEADERS)
            )
            return
        shadow_tasks: list[asyncio.Task[None]] = []
        if body and isinstance(entry, JsonEntry) and entry.shadow_model_names:
            original_scope = context.scope

            def start_shadows() -> None:
                context.on_submitted = None  # A retry starts no further copies.
                shadow_tasks.extend(self._start_shadows(original_scope, host, entry, body))

            context.on_submitted = start_shadows
        try:
            await self._forward(context, entry, body)
        except (CallerDisconnected, asyncio.CancelledError, DomainError):
            # Keep the shadow calls once the response has started: a client may disconnect as soon as it has the last
            # event.
            for task in () if context.status else shadow_tasks:
                task.cancel()
            raise

    async def _find_entry(self, context: RequestContext, host: VirtualHost) -> tuple[VanityEntry, bytes | None]:
        """Find the entry that says which function serves this request, in the file that configures vanity hosts.

        Return the entry and the request body. The body is read only if its `model` field is needed to find the entry.
        Otherwise None is returned in place of the body.
        """
        method, path = context.scope["method"], context.scope["path"]
        if method == "POST" and (entry := host.paths.get(context.scope["raw_path"].decode("latin-1"))):
            return entry, None
        if method != "POST" or path not in host.models:
            raise NotFound(f"There is no route {method} {path}.")
        try:
            body = await context.read_body(_MAX_BODY_BYTES, partial(self._pipeline.admission.authenticate, context))
        except TooLarge:
            raise Invalid(f"The body is larger than {_MAX_BODY_BYTES} bytes.") from None
        name = await parsing.parse(bodies.read_model, body, context.headers.get(b"content-type", b""))
        if model := host.models[path].get(name):
            return model, body
        raise NotFound(f"There is no such model for {path}. GET {MODELS_PATH} lists them.")

    def _list_models(self, host: VirtualHost) -> dict[str, dict[str, object]]:
        names = (
            name
            for models in host.models.values()
            for name, entry in models.items()
            if not entry.is_past_eol(self._clock())
        )
        return {name: model_entry(name, 0, name.partition("/")[0] if "/" in name else "system") for name in names}

    def _start_shadows(
        self, scope: Scope, host: VirtualHost, entry: JsonEntry, body: bytes
    ) -> list[asyncio.Task[None]]:
        if not shadows.is_sampled(entry, dict(scope["headers"])[b"authorization"]):
            return []
        shadow_entries = (host.models[scope["path"]][name] for name in entry.shadow_model_names)
        return [
            self.shadows.start(
                self._pipeline.serve(self._shadow, _shadow_context(scope), (shadow_entry, body)), len(body)
            )
            for shadow_entry in shadow_entries
            if not (shadow_entry.offline_message or shadow_entry.is_past_eol(self._clock()))
            and self.shadows.has_capacity(len(body))
        ]

    async def shadow(self, context: RequestContext, entry_and_body: tuple[ModelEntry, bytes]) -> None:
        """Send a copy of a client's OpenAI API request to a shadow model, and discard the response.

        A shadow model is a second model that is configured to get copies of the requested model's traffic.
        """
        entry, body = entry_and_body
        body = await parsing.parse(bodies.replace_model, body, entry.model_name)
        await self._forward(context, entry, body, [shadows.SHADOW_HEADER])

    async def _forward(
        self,
        context: RequestContext,
        entry: VanityEntry,
        body: bytes | None,
        extra_headers: list[tuple[bytes, bytes]] | None = None,
    ) -> None:
        added = [*entry.headers, *(extra_headers or ())]
        if body is not None:
            added.append((b"content-length", b"%d" % len(body)))
        if b"nvcf-poll-seconds" not in context.headers:
            seconds = entry.session_timeout if isinstance(entry, ModelEntry) else 0
            added.append((b"nvcf-poll-seconds", b"%d" % (seconds or _POLL_SECONDS)))
        dropped = _OVERRIDDEN_HEADERS.union(name for name, _ in added)
        headers = [header for header in context.scope["headers"] if header[0] not in dropped] + added
        path = entry.outgoing_path_override.encode() if entry.outgoing_path_override else context.scope["raw_path"]
        context.scope, context.headers = {**context.scope, "headers": headers, "raw_path": path}, dict(headers)
        if body and isinstance(entry, ModelEntry) and (name := await self._llm_model(context, entry)):
            await self._llm.llm(context, (body, entry.target, name))
        elif entry.use_pexec:
            await self._http.pexec(context, entry.target, body)
        else:
            await self._http.direct(context, entry.target, body)

    async def _llm_model(self, context: RequestContext, entry: ModelEntry) -> str | None:
        """If a vanity host's request is for an LLM function, return the model's name in that function. Else None.

        `entry` is the configuration that maps the request to a function. When this returns a name, the request is
        handed to the LLM frontend instead of being proxied as it is, so that the model's load balancing and token
        limits apply.
        """
        if (path := context.scope["path"]) not in ENDPOINTS:
            return None
        route, *_ = await self._pipeline.admission.admit(context, entry.target)
        if route.llm is None:
            return None
        if entry.use_pexec or entry.outgoing_path_override not in (None, path):
            field = "usePexec" if entry.use_pexec else "outgoingPathOverride"
            raise Invalid(
                f"This model is an LLM function, so an administrator must take {field} out of its vanity entry."
            )
        return next(iter(route.llm.models)) if len(route.llm.models) == 1 else entry.model_name


def _shadow_context(scope: Scope) -> RequestContext:
    """Return a request context for a shadow call: a copy of a client's request, sent to a second model.

    No client is attached, so the context never reports a disconnect, and it discards the response.
    """
    context = RequestContext(scope, shadows.receive_nothing, shadows.discard_message, dict(scope["headers"]))
    context.is_billed = False  # The administrator asked for the copy, not the client.
    return context
