"""Chooses the function version for each call.

A route describes one deployed version: its status, who may call it, and its share of the traffic. Routes come from the
`api` service and are cached, so most calls need no request to that service.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import NamedTuple
from uuid import UUID

from fnplane_contracts.errors import DomainError, Invalid, NotFound, Overloaded, Unavailable
from fnplane_contracts.routing import FunctionStatus, Route
from fnplane_core.cache import Cache, Epoch
from fnplane_core.clients.api import ApiClient
from fnplane_core.identity import Principal
from fnplane_core.loops import Reconciler
from fnplane_invocation.pipeline.lookup_limit import LookupLimit
from fnplane_relay.dispatcher import Call, Dispatcher

_RECHECK_SECONDS = 1.0
_MAX_RECHECKS = 10
_RETRY_AFTER_FAILURE = 5


class CallTarget(NamedTuple):
    """The function that a call is addressed to, and the version if the caller named one."""

    function_id: UUID
    version_id: UUID | None


@dataclass(frozen=True, slots=True)
class MovableCall:
    """A call that named no version, and so can be moved to another version while it is queued."""

    caller: Principal
    model: str | None
    move: Callable[[Route], Awaitable[None]]
    """Takes the call out of its queue, either to the queue of the given version or with an error."""


class RouteTable:
    """Chooses the function version for each call, from a cache of routes.

    A route describes one deployed version of a function. When a function's routes change, its queued calls are moved to
    another version or rejected, as needed.
    """

    def __init__(self, api: ApiClient, dispatcher: Dispatcher, epoch: Epoch) -> None:
        self.reconciler = Reconciler(
            "Checking on queued calls", self._reconcile, self._refresh_watched, every=_RECHECK_SECONDS
        )
        self.movable: dict[Call, MovableCall] = {}
        """The calls that are allowed to move to another version of their function.

        A call is moved only while it is queued, although it stays in this dict after it starts to run. Code outside
        `RouteTable` adds each call. That code must also remove the call, because `RouteTable` never does.
        """
        self._api = api
        self._dispatcher = dispatcher
        self._routes: Cache[UUID, list[Route]] = Cache(epoch=epoch)
        self._watched_versions: dict[UUID, set[UUID]] = {}
        self._lookups = LookupLimit()
        self._has_reached_api = False

    async def check(self) -> None:
        """A readiness check that fails until this replica's first successful request to the `api` service.

        A new replica has not cached any functions or credentials, so it cannot serve calls before then.
        """
        if not self._has_reached_api:
            await self._api.routes(UUID(int=0))
            self._has_reached_api = True

    async def eligible_routes(self, caller: Principal, target: CallTarget, model: str | None = None) -> list[Route]:
        """Return a `Route` for each deployed version of the function that could serve the call.

        If no version can, raise an error that says why. If `model` is given, only versions that serve that LLM qualify.
        """
        function_id, account = target.function_id, caller.account
        if function_id not in self._routes:
            async with self._lookups.turn(account):
                if self._lookups.is_spent(account):
                    raise Overloaded("Your calls have named too many unknown functions in one second.")
                routes = await self._routes_of(function_id)
        else:
            routes = await self._routes_of(function_id)
        try:
            return self._filter_eligible(caller, target, routes, model)
        except DomainError:
            if self._lookups.is_spent(account):
                raise
            self._lookups.count_refusal(account, function_id)
        # The caller may have seen a change, such as ACTIVE, before its notification reached this replica.
        routes = await self._routes.get_latest(function_id, partial(self._api.routes, function_id))
        return self._filter_eligible(caller, target, routes, model)

    async def has_traffic_split(self, function_id: UUID) -> bool:
        return any(route.weight is not None for route in await self._routes_of(function_id))

    def _filter_eligible(
        self, caller: Principal, target: CallTarget, routes: list[Route], model: str | None = None
    ) -> list[Route]:
        account = caller.account
        accessible = [
            route for route in routes if target.version_id in (None, route.version_id) and route.is_open_to(account)
        ]
        allowed = [
            route
            for route in accessible
            if caller.covers(route.function_id, route.version_id, shared=route.account != account)
        ]
        if not allowed:
            caller.refuse_uncovered(
                target.function_id, target.version_id, accessible[0].account if accessible else None
            )
        elif model is not None and not (
            allowed := [route for route in allowed if route.llm and model in route.llm.models]
        ):
            raise NotFound(f"Function {target.function_id} has no such model. GET /v1/models lists them.")
        if allowed and target.version_id is None and not (allowed := [route for route in allowed if route.draw_weight]):
            raise NotFound(
                f"The traffic split of function {target.function_id} gives no weight to a deployed version that "
                "this call could go to. Name a version, or change the split."
            )
        eligible = [route for route in allowed if route.accepts_calls(self._has_workers(route))]
        if not eligible:
            raise self._rejection(account, target, allowed)
        return eligible

    async def reauthorize(self, caller: Principal, route: Route) -> Route:
        """Check that the caller of an open sticky session may still call its function version.

        Return the latest `Route`, which describes that version's deployment. Only the caller's access is checked, and
        not the deployment's status, so a session can continue while its version is being undeployed.
        """
        route = await self._accessible_route(caller, CallTarget(route.function_id, route.version_id)) or route
        caller.require_covers(route.function_id, route.version_id, shared=route.account != caller.account)
        return route

    async def authorize_poll(self, caller: Principal, target: CallTarget, *, shared: bool) -> None:
        """Check that a caller who polls for a call's result still has access to that call's function version.

        Raises an error if the caller does not.
        """
        if shared:
            await self._accessible_route(caller, target)
        caller.require_covers(target.function_id, target.version_id, shared=shared)

    async def is_open_to(self, account: str, target: CallTarget) -> bool:
        """Return whether the account still has access to a function version.

        This decides whether the account's calls that are in progress may continue. For a version that is no longer
        deployed, the result is True, so that undeploying a version does not end those calls.
        """
        routes = await self._routes_of(target.function_id)
        return all(route.is_open_to(account) for route in routes if route.version_id == target.version_id)

    async def deployed_route(self, target: CallTarget) -> Route | None:
        """Return a version's `Route`, whatever its status and weight, or None if the version is not deployed."""
        routes = await self._routes_of(target.function_id)
        return next((route for route in routes if route.version_id == target.version_id), None)

    async def _accessible_route(self, caller: Principal, target: CallTarget) -> Route | None:
        """Return the `Route` of a function version, or raise if it is no longer shared with the caller's account.

        Return None if the version is no longer deployed. That is not an error, because calls that are in progress may
        still finish.
        """
        route = await self.deployed_route(target)
        if route and not route.is_open_to(caller.account):
            raise self._rejection(caller.account, target, [])
        return route

    def watch(self, route: Route) -> None:
        """Start checking the deployment of this function version periodically, while it has calls on this replica.

        If a check finds that the version can no longer serve its queued calls, they are moved to another version or
        rejected.
        """
        self._watched_versions.setdefault(route.function_id, set()).add(route.version_id)

    def watched_function(self, version_id: UUID) -> UUID | None:
        """Return the id of the function that a version belongs to, or None if it is not known.

        This class knows the function only while it is periodically checking the version. Those checks start with a call
        to `watch`, and end when the version has no calls left on this replica.
        """
        return next((id for id, versions in self._watched_versions.items() if version_id in versions), None)

    def evict(self, function_id: UUID) -> None:
        """Drop a function's cached routes, so that not even an outage of `api` lets a call use them."""
        self._routes.invalidate(function_id)

    def invalidate(self, function_id: UUID) -> None:
        """Reload the state of a function's versions, and recheck whether its queued calls can be served.

        Calls wait for the new state. If `api` goes down before it has sent that, they are routed by the old one.
        """
        self._routes.reload(function_id, partial(self._api.routes, function_id))
        if function_id in self._watched_versions:
            self.reconciler.wake(function_id)

    async def close(self) -> None:
        await self._routes.close()

    async def _routes_of(self, function_id: UUID) -> list[Route]:
        return await self._routes.get(function_id, partial(self._api.routes, function_id))

    def pick(self, routes: list[Route]) -> Route:
        """Choose the function version for a call, at random by the versions' traffic weights.

        Without a traffic split, all versions have the same weight.

        A version is warm if it has instances, or is configured to always keep some. If the version that is drawn is not
        warm, an instance for it might never start. So if any other version is warm, the draw is repeated among the warm
        versions. An instance is still requested for the version that was drawn first, so that it can serve later calls.
        """
        if len(routes) == 1:
            return routes[0]
        picked = _weighted_choice(routes)
        warm = [route for route in routes if route.is_warm(self._has_workers(route))]
        if picked in warm or not warm:
            return picked
        self._dispatcher.request_instance(picked.version)
        return _weighted_choice(warm)

    def _has_workers(self, route: Route) -> bool:
        return self._dispatcher.has_workers(route.version)

    @staticmethod
    def _rejection(account: str, target: CallTarget, routes: list[Route]) -> DomainError:
        """Return the error that explains why none of these function versions can serve a call."""
        for route in routes:
            cause = route.failure if route.account == account else "Its owner can see why."
            if route.status is FunctionStatus.DEGRADED:
                return Invalid(f"Version {route.version_id} is DEGRADED. {cause or 'No instance is running.'}")
            if route.status.takes_calls:
                detail = f"No instance of version {route.version_id} will start. {cause}"
                return Unavailable(detail, retry_after=_RETRY_AFTER_FAILURE)
        subject = f"Version {target.version_id} of function" if target.version_id else "Function"
        if routes:
            return NotFound(f"{subject} {target.function_id} takes no calls: it is {routes[0].status}.")
        return NotFound(f"{subject} {target.function_id} does not exist or is not deployed.")

    async def _refresh_watched(self) -> list[UUID]:
        """Return the ids of the functions whose deployments still need to be checked periodically.

        A function version is checked only while it has calls on this replica. This method first drops the versions that
        have none left. If many functions remain, they take turns, so that their checks do not flood the `api` service.
        """
        pools = self._dispatcher.pools
        self._watched_versions = {
            function_id: active
            for function_id, versions in self._watched_versions.items()
            if (active := {id for id in versions if str(id) in pools and pools[str(id)].calls})
        }
        due = list(islice(self._watched_versions, _MAX_RECHECKS))
        for function_id in due:
            self._watched_versions[function_id] = self._watched_versions.pop(function_id)
        return due

    async def _reconcile(self, function_id: UUID) -> None:
        with suppress(Unavailable):
            await self._move_or_fail_queued(function_id, await self._routes_of(function_id))
            watched = map(str, self._watched_versions.get(function_id, ()))
            # Calls queued for a version with no worker may be the only sign that a change notification was lost.
            if any(self._queued_calls(version) and not self._dispatcher.has_workers(version) for version in watched):
                await self._routes.refresh(function_id, partial(self._api.routes, function_id))
                await self._move_or_fail_queued(function_id, await self._routes_of(function_id))

    async def _move_or_fail_queued(self, function_id: UUID, routes: list[Route]) -> None:
        """Move or reject a function's queued calls, according to the current state of its versions.

        A call that did not ask for a particular version is moved if another version can serve it sooner. A call that is
        not moved is rejected if its version is no longer deployed, cannot start instances, or is no longer shared with
        the caller's account.
        """
        by_id = {route.version_id: route for route in routes}
        for version_id in list(self._watched_versions.get(function_id, ())):
            watched = CallTarget(function_id, version_id)
            # A move waits for a rate limit's counter, and more calls may enter the queue meanwhile.
            while by_id.keys() - {version_id} and (moves := self._moves(watched, routes)):
                await asyncio.gather(*moves)
            self._dispatcher.fail_queued(
                str(version_id), partial(self._error_for_queued, watched, by_id.get(version_id))
            )

    def _moves(self, watched: CallTarget, routes: list[Route]) -> list[Awaitable[None]]:
        """Return a move for each of a version's queued calls that another version should serve."""
        better_for, moves = cache(partial(self._better_routes, watched, routes)), []
        for call in self._queued_calls(str(watched.version_id)):
            call.mark_slow()
            if (movable := self.movable.get(call)) and (better := better_for(movable.caller, movable.model)):
                moves.append(movable.move(self.pick(better)))
        return moves

    def _queued_calls(self, version: str) -> list[Call]:
        pool = self._dispatcher.pools.get(version)
        return list(pool.queue) if pool else []

    def _better_routes(
        self, watched: CallTarget, routes: list[Route], caller: Principal, model: str | None
    ) -> list[Route]:
        """Return the function versions to which a queued call could move, or an empty list if it should stay.

        A call must move if its current version can no longer serve it. Otherwise it moves only if its current version
        has no instance. It can then go to any version that has an instance. If the current version may scale to zero,
        the call can also go to a version that always keeps an instance running.
        """
        try:
            eligible = self._filter_eligible(caller, CallTarget(watched.function_id, None), routes, model)
        except DomainError:
            return []
        if model is None:
            eligible = [route for route in eligible if not (route.llm and route.llm.limits_tokens)]
        current = next((route for route in eligible if route.version_id == watched.version_id), None)
        if current is None:
            return eligible
        has_workers = self._dispatcher.has_workers
        warmer = [
            route
            for route in eligible
            if has_workers(route.version) or (route.keeps_instances and not current.keeps_instances)
        ]
        return [] if has_workers(current.version) else warmer

    def _error_for_queued(self, target: CallTarget, route: Route | None, account: str) -> DomainError | None:
        if route is None or not route.is_open_to(account):
            return self._rejection(account, target, [])
        if not (route.status.takes_calls or route.draining) or route.is_failing(self._has_workers(route)):
            return self._rejection(account, target, [route])
        return None


def _weighted_choice(routes: list[Route]) -> Route:
    return random.choices(routes, [route.weight or 1 for route in routes])[0]
