"""Matches a request on a vanity host to its entry, and passes it to the direct, `pexec` or LLM handler."""

import asyncio

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fnplane_core.clock import Clock
from fnplane_core.errors import DomainError, Invalid, NotFound, TooLarge
from fnplane_core.hosts import host_name
from fnplane_core.service.problems import STATUS, problem
from fnplane_invocation import archives, requests
from fnplane_invocation.calls import Calls
from fnplane_invocation.directory import Directory
from fnplane_invocation.door import Door, for_browsers
from fnplane_invocation.llm.door import ENDPOINTS, MODELS, LlmDoor, listing, model_entry
from fnplane_invocation.relay import CallerGone, Relay
from fnplane_invocation.vanity import bodies, shadows
from fnplane_invocation.vanity.amendments import amending
from fnplane_invocation.vanity.file import Site, VanityFile
from fnplane_invocation.vanity.model import Entry, JsonEntry, ModelEntry

_POLL_SECONDS = 300
_BODY_BYTES = 25 * 1024 * 1024
_OFFLINE = {"retry-after": "10800"}
_STATUS = "/v1/status/"
_OF_THE_SERVICE = ("/health", "/ready", "/info")
_OVERRIDDEN = frozenset({b"function-id", b"function-version-id", shadows.HEADER[0]})


class VanityDoor:
    def __init__(
        self, file: VanityFile, door: Door, llm: LlmDoor, calls: Calls, directory: Directory, clock: Clock
    ) -> None:
        self.shadows = shadows.Shadows()
        self._file = file
        self._door = door
        self._llm = llm
        self._calls = calls
        self._directory = directory
        self._clock = clock

    def in_front_of(self, others: ASGIApp, fixed_routes: ASGIApp) -> ASGIApp:
        """Return an app that serves the vanity hosts, and passes requests for other hosts to `inner`.

        On a vanity host, health checks and result downloads go to `service_routes`.
        """

        async def ours(scope: Scope, receive: Receive, send: Send) -> None:
            relay = shadows.Shadowed(scope, receive, send, dict(scope["headers"]))
            await self._door.serve(self.vanity, scope["fnplane.site"], relay)

        opened = for_browsers(ours)

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            site = self._file.sites.get(host_name(dict(scope["headers"]).get(b"host", b"").decode("latin-1")))
            if site is None:
                await others(scope, receive, send)
            elif scope["path"] in _OF_THE_SERVICE or scope["path"].startswith(archives.PATH):
                await fixed_routes(scope, receive, send)
            else:
                await opened({**scope, "fnplane.site": site}, receive, send)

        return app

    async def vanity(self, relay: Relay, site: Site) -> None:
        """Handle one request to a vanity host."""
        method, path = relay.scope["method"], relay.scope["path"]
        if (
            method == "GET"
            and path.startswith(_STATUS)
            and (id := requests.uuid_of(path[len(_STATUS) :][:37].encode()))
        ):
            relay.headers.setdefault(b"nvcf-poll-seconds", b"%d" % _POLL_SECONDS)
            await self._door.forms.pexec_status(relay, id)
            return
        try:
            if method == "GET" and site.models and (path == MODELS or path.startswith(f"{MODELS}/")):
                await relay.respond(Response(listing(path, self._listed(site)), media_type="application/json"))
                return
            entry, body = await self._find(relay, site)
        except (Invalid, NotFound) as error:
            await relay.respond(problem(STATUS[type(error)], str(error), path, source=None))
            return
        if entry.has_ended(self._clock()):
            await relay.respond(
                problem(410, f"This reached its end of life at {entry.end_of_life}.", path, source=None)
            )
            return
        relay.send = amending(relay.send, entry)
        if entry.offline_message:
            await relay.respond(problem(503, entry.offline_message, path, source=None, headers=_OFFLINE))
            return
        copies: list[asyncio.Task[None]] = []
        if body and isinstance(entry, JsonEntry) and entry.shadow_model_names:
            assert isinstance(relay, shadows.Shadowed)
            as_it_came = relay.scope
            relay.on_admitted = lambda: copies.extend(self._mirror(as_it_came, site, entry, body))
        try:
            await self._forward(relay, entry, body)
        except (CallerGone, DomainError):
            # Keep the shadow calls once the response has started: a client may disconnect as soon as it has the last
            # event.
            for copy in () if relay.status else copies:
                copy.cancel()
            raise

    async def _find(self, relay: Relay, site: Site) -> tuple[Entry, bytes | None]:
        """Return the entry that matches the request, and the request body if it had to be read to find the model."""
        method, path = relay.scope["method"], relay.scope["path"]
        if method == "POST" and (entry := site.paths.get(relay.scope["raw_path"].decode("latin-1"))):
            return entry, None
        if method != "POST" or path not in site.models:
            raise NotFound(f"There is no route {method} {path}.")
        try:
            body = await self._calls.read_body(relay, _BODY_BYTES)
        except TooLarge:
            raise Invalid(f"The body is larger than {_BODY_BYTES} bytes.") from None
        if model := site.models[path].get(bodies.model_in(body, relay.headers.get(b"content-type", b""))):
            return model, body
        raise NotFound(f"There is no such model for {path}. GET {MODELS} lists them.")

    def _listed(self, site: Site) -> dict[str, dict[str, object]]:
        names = (
            name for models in site.models.values() for name, it in models.items() if not it.has_ended(self._clock())
        )
        return {name: model_entry(name, 0, name.partition("/")[0] if "/" in name else "system") for name in names}

    def _mirror(self, scope: Scope, site: Site, entry: JsonEntry, body: bytes) -> list[asyncio.Task[None]]:
        if not shadows.is_sampled(entry, dict(scope["headers"])[b"authorization"]):
            return []
        others = (site.models[scope["path"]][name] for name in entry.shadow_model_names)
        return [
            self.shadows.start(self._door.serve(self.shadow, (other, body), _unheard(scope)), len(body))
            for other in others
            if not (other.offline_message or other.has_ended(self._clock())) and self.shadows.has_room(len(body))
        ]

    async def shadow(self, relay: Relay, copied: tuple[ModelEntry, bytes]) -> None:
        """Handle one shadow call, by sending a copy of a request body to another model."""
        entry, body = copied
        await self._forward(relay, entry, bodies.for_model(body, entry.model_name), [shadows.HEADER])

    async def _forward(
        self, relay: Relay, entry: Entry, body: bytes | None, marks: list[tuple[bytes, bytes]] | None = None
    ) -> None:
        added = [*entry.headers, *(marks or ())]
        if body is not None:
            added.append((b"content-length", b"%d" % len(body)))
        if b"nvcf-poll-seconds" not in relay.headers:
            seconds = entry.session_timeout if isinstance(entry, ModelEntry) else 0
            added.append((b"nvcf-poll-seconds", b"%d" % (seconds or _POLL_SECONDS)))
        dropped = _OVERRIDDEN.union(name for name, _ in added)
        headers = [header for header in relay.scope["headers"] if header[0] not in dropped] + added
        path = entry.outgoing_path_override.encode() if entry.outgoing_path_override else relay.scope["raw_path"]
        relay.scope, relay.headers = {**relay.scope, "headers": headers, "raw_path": path}, dict(headers)
        if body and isinstance(entry, ModelEntry) and (name := await self._llm_model(relay, entry)):
            await self._llm.llm(relay, (body, entry.target, name))
        elif entry.use_pexec:
            await self._door.forms.pexec(relay, entry.target, body)
        else:
            await self._door.forms.direct(relay, entry.target, body)

    async def _llm_model(self, relay: Relay, entry: ModelEntry) -> str | None:
        """Return the model name to use if the entry points to an LLM function, and otherwise None.

        Such a request goes through the LLM frontend, so that the model's routing method and token limits apply.
        """
        if (path := relay.scope["path"]) not in ENDPOINTS:
            return None
        route, *_ = await self._directory.serving(await self._calls.caller(relay), entry.target)
        if route.llm is None:
            return None
        if entry.use_pexec or entry.outgoing_path_override not in (None, path):
            field = "usePexec" if entry.use_pexec else "outgoingPathOverride"
            raise Invalid(f"This model is an LLM function, so the operator must take {field} out of its vanity entry.")
        return next(iter(route.llm.models)) if len(route.llm.models) == 1 else entry.model_name


def _unheard(scope: Scope) -> Relay:
    """Return a request context with no client: it never disconnects, and it discards the response."""
    return shadows.Copy(scope, shadows.never_leaves, shadows.reads_nothing, dict(scope["headers"]))
