"""Choosing the version for a call, from routes that are cached so that a warm call asks nobody."""

import random
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from uuid import UUID

from fnplane_core.cache import Cache
from fnplane_core.clients.api import ApiClient, FunctionStatus, Route
from fnplane_core.errors import DomainError, Invalid, NotFound, Unavailable
from fnplane_core.identity import Principal
from fnplane_core.loops import Loop
from fnplane_relay.dispatcher import Dispatcher

_RECHECK_SECONDS = 1.0
_RETRY_AFTER_FAILURE = 5


@dataclass(frozen=True, slots=True)
class Target:
    function_id: UUID
    version_id: UUID | None


class Directory:
    def __init__(self, api: ApiClient, dispatcher: Dispatcher) -> None:
        self.loop = Loop("Checking on queued calls", self._check_waiting, self._awaited, every=_RECHECK_SECONDS)
        self._api = api
        self._dispatcher = dispatcher
        self._routes: Cache[UUID, list[Route]] = Cache()
        self._awaited_versions: dict[UUID, set[UUID]] = {}

    async def choose(self, caller: Principal, target: Target) -> Route:
        routes = await self._of(target.function_id)
        named = [it for it in routes if it.account == caller.account and target.version_id in (None, it.version_id)]
        allowed = [route for route in named if caller.covers(route.function_id, route.version_id)]
        if not allowed:
            caller.require_cover(target.function_id, target.version_id)
        serving = [route for route in allowed if route.status.takes_calls and not self._is_failing(route)]
        if not serving:
            raise self._refusal(target, allowed)
        return serving[0] if len(serving) == 1 else self._pick(serving)

    def watch(self, route: Route) -> None:
        """A call may be waiting for this version."""
        self._awaited_versions.setdefault(route.function_id, set()).add(route.version_id)

    def watched_function(self, version_id: UUID) -> UUID | None:
        return next((id for id, versions in self._awaited_versions.items() if version_id in versions), None)

    def changed(self, function_id: UUID) -> None:
        self._routes.invalidate(function_id)
        if function_id in self._awaited_versions:
            self.loop.wake(function_id)

    async def close(self) -> None:
        await self._routes.close()

    async def _of(self, function_id: UUID) -> list[Route]:
        return await self._routes.get(function_id, partial(self._api.routes, function_id))

    def _pick(self, routes: list[Route]) -> Route:
        """At random, but a version at zero that may never start gets no call that another could serve. It is woken."""
        picked = random.choice(routes)
        warm = [route for route in routes if route.keeps_instances or self._dispatcher.has_workers(route.version)]
        if picked in warm or not warm:
            return picked
        self._dispatcher.wake(picked.version)
        return random.choice(warm)

    def _is_failing(self, route: Route) -> bool:
        # A worker on the bus is fresher news than the route.
        return route.failure is not None and not self._dispatcher.has_workers(route.version)

    @staticmethod
    def _refusal(target: Target, routes: list[Route]) -> DomainError:
        for route in routes:
            if route.status is FunctionStatus.DEGRADED:
                return Invalid(f"Version {route.version_id} is DEGRADED. {route.failure or 'No instance is running.'}")
            if route.status.takes_calls:
                detail = f"No instance of version {route.version_id} will start. {route.failure}"
                return Unavailable(detail, retry_after=_RETRY_AFTER_FAILURE)
        which = f"Version {target.version_id} of function" if target.version_id else "Function"
        if routes:
            return NotFound(f"{which} {target.function_id} takes no calls: it is {routes[0].status}.")
        return NotFound(f"{which} {target.function_id} does not exist or is not deployed.")

    async def _awaited(self) -> list[UUID]:
        """The watched functions that still have calls under way."""
        lanes = self._dispatcher.lanes
        self._awaited_versions = {
            function_id: active
            for function_id, versions in self._awaited_versions.items()
            if (active := {id for id in versions if str(id) in lanes and lanes[str(id)].calls})
        }
        return list(self._awaited_versions)

    async def _check_waiting(self, function_id: UUID) -> None:
        """Tell queued callers at once if their version has gone or cannot start, not when their time runs out."""
        with suppress(Unavailable):
            routes = {route.version_id: route for route in await self._of(function_id)}
            for version_id in self._awaited_versions.get(function_id, ()):
                route = routes.get(version_id)
                if route is None or not (route.status.takes_calls or route.draining) or self._is_failing(route):
                    refusal = partial(self._refusal, Target(function_id, version_id), [route] if route else [])
                    self._dispatcher.fail_waiting(str(version_id), refusal)
