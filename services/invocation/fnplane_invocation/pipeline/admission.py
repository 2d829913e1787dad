"""Decides who a request's caller is, and which versions of a function that caller may reach."""

import time
from dataclasses import dataclass, field

from fnplane_contracts.errors import Unavailable
from fnplane_contracts.routing import Route
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.identity.authenticator import Authenticator
from fnplane_core.server.draining import DRAINING_HEADER, DrainState
from fnplane_invocation.pipeline import requests
from fnplane_invocation.pipeline.context import RequestContext
from fnplane_invocation.pipeline.names import NamedTarget, NameTable
from fnplane_invocation.pipeline.route_table import CallTarget, RouteTable
from fnplane_relay.protocol.frames import Headers

Target = CallTarget | NamedTarget

CACHE_SECONDS = 1
"""How long a decision is reused. The caches behind it refresh themselves only when they are read."""


@dataclass(frozen=True, slots=True)
class _Credential:
    """The cached decisions about one `Authorization` header."""

    epoch: int
    caller: Principal
    identity_headers: Headers
    routes: dict[tuple[Target, str | None], list[Route]] = field(default_factory=dict)
    """The versions that may serve a call, by its target and its LLM model."""


class Admission:
    """Authenticates and authorizes calls, and caches the decisions by credential and target.

    The authenticator, the name table and the route table share one epoch. A change to any key, name or route raises
    it, which invalidates every cached decision. Refusals are not cached here.
    """

    def __init__(self, authenticator: Authenticator, names: NameTable, routes: RouteTable, drain: DrainState) -> None:
        self._authenticator = authenticator
        self._epoch = authenticator.epoch
        self._names = names
        self._routes = routes
        self._drain = drain
        self._credentials: dict[bytes, _Credential] = {}

    def cached(self, context: RequestContext, target: Target) -> list[Route] | None:
        """Do as `admit` does without a `model` if the decision is cached, and otherwise return None."""
        if self._is_too_late(context) or not (credential := self._cached_credential(context)):
            return None
        return credential.routes.get((target, None))

    def cached_caller(self, context: RequestContext) -> Principal | None:
        """Do as `authenticate` does for a new call if the decision is cached, and otherwise return None."""
        return None if self._is_too_late(context) or not self._cached_credential(context) else context.caller

    async def admit(self, context: RequestContext, target: Target, model: str | None = None) -> list[Route]:
        """Authenticate a call, and return the versions that may serve it. Raise an error that says why if none may.

        If `model` is given, only versions that serve that LLM qualify.
        """
        credential = await self._credential(context, is_poll=False)
        if not (routes := credential.routes.get((target, model))):
            ids = await self.resolve(credential.caller, target)
            routes = await self._routes.eligible_routes(credential.caller, ids, model)
            credential.routes[target, model] = routes
        return routes

    async def authenticate(self, context: RequestContext, *, is_poll: bool = False) -> Principal:
        """Return a request's caller, after checking that its credential may invoke functions.

        While this replica or the gateway in front of it is shutting down, new calls are rejected with `Unavailable`.
        Polls for the results of earlier calls are still accepted.
        """
        return (await self._credential(context, is_poll=is_poll)).caller

    async def resolve(self, caller: Principal, target: Target) -> CallTarget:
        """Return the ids that a call is addressed to. If it gives a function's name, look that up."""
        return await self._names.resolve(caller, target) if isinstance(target, NamedTarget) else target

    async def clear(self) -> None:
        """Forget all decisions. Call this every `CACHE_SECONDS`."""
        self._credentials.clear()

    async def _credential(self, context: RequestContext, *, is_poll: bool) -> _Credential:
        if not is_poll and self._is_too_late(context):
            raise draining_error()
        if credential := self._cached_credential(context):
            return credential
        # The epoch is read first, so that a change during the lookup makes the entry invalid from the start.
        epoch, authorization = self._epoch.number, context.headers.get(b"authorization", b"")
        caller = await self._authenticator.authenticate(authorization.decode("latin-1"))
        caller.require(Scope.INVOKE_FUNCTION)
        credential = self._credentials[authorization] = _Credential(epoch, caller, requests.identity_headers(caller))
        context.caller, context.identity_headers = caller, credential.identity_headers
        return credential

    def _cached_credential(self, context: RequestContext) -> _Credential | None:
        credential = self._credentials.get(context.headers.get(b"authorization", b""))
        if credential and credential.epoch == self._epoch.number and credential.caller.expires_at > time.time():
            context.caller, context.identity_headers = credential.caller, credential.identity_headers
            return credential
        return None

    def _is_too_late(self, context: RequestContext) -> bool:
        return context.arrived >= self._drain.began_at or DRAINING_HEADER in context.headers


def draining_error() -> Unavailable:
    return Unavailable("The call did not run: this server is stopping. Send it again.")
