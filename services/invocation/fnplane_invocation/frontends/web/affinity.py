"""Routes the calls of a session to one instance."""

import asyncio
import math
from collections.abc import Container
from dataclasses import dataclass
from hashlib import blake2b
from typing import TypeVar
from uuid import UUID

from fnplane_contracts.routing import Route
from fnplane_core.identity import Principal
from fnplane_invocation.frontends.web.sessions import Session
from fnplane_invocation.pipeline.route_table import CallTarget, RouteTable
from fnplane_relay.dispatcher import Dispatcher, WorkerState

K = TypeVar("K")
T = TypeVar("T")

_ABSENCE_SECONDS = 10
"""How long a call waits for its session's instance, if that exists but takes no calls, as while its agent restarts."""
_FIRST_PROBE_SECONDS, _MAX_PROBE_SECONDS = 0.002, 0.5
_MAX_REMEMBERED = 10_000


@dataclass(slots=True)
class SessionPolicy:
    """Chooses the instance that has a session's tag. Without one, it chooses by a hash of the session's id."""

    session: Session
    preferred: WorkerState | None = None
    """The tagged instance's worker, if it has been found."""
    instances: Container[str] = ()
    """The ids of the instances that exist."""
    _last_seen: float = 0

    def choose(self, workers: list[WorkerState], waited: float) -> WorkerState | None:
        if self.preferred:
            instance_id = self.preferred.address.instance
            if worker := next((it for it in workers if it.address.instance == instance_id), None):
                self._last_seen = waited
                return worker
            if instance_id in self.instances and waited - self._last_seen < _ABSENCE_SECONDS:
                return None
        if not self.session.id:
            return max(workers, key=lambda worker: worker.free)
        return max(workers, key=lambda worker: _score(self.session.id, worker.address.instance))

    def on_offered(self, worker: WorkerState) -> None:
        pass


class SessionRouter:
    """Chooses the version and the instance for a call in a session, from what this replica already knows."""

    def __init__(self, route_table: RouteTable, dispatcher: Dispatcher, instances: Container[str]) -> None:
        self._instances = instances
        self._route_table = route_table
        self._dispatcher = dispatcher
        self._last_routes: dict[str, Route] = {}
        """The versions that have had sessions. An instance still drains after its version has lost its route."""
        self._missing: dict[bytes, None] = {}
        """The tags whose instances did not report in time, and so are not waited for again."""

    def remember(self, route: Route) -> None:
        """Note that a version has a session."""
        _remember(self._last_routes, route.version, route)

    async def route(
        self, caller: Principal, version_id: UUID | None, routes: list[Route], session: Session
    ) -> tuple[Route, SessionPolicy]:
        """Return the version and the policy for a call that would otherwise go to any of `routes`.

        `version_id` is the version that the caller named, if any.
        """
        if session.tag and version_id in (None, session.version_id):
            route = await self._tagged_route(caller, CallTarget(routes[0].function_id, session.version_id))
            if route and (worker := await self._find_worker(route.version, session)):
                self.remember(route)
                return route, SessionPolicy(session, worker, self._instances)
        if not session.id:
            return self._route_table.pick(routes), SessionPolicy(session)
        warm = [route for route in routes if route.is_warm(self._dispatcher.has_workers(route.version))] or routes
        # This is weighted rendezvous hashing: each version gets its share of the ids.
        route = max(warm, key=lambda it: (it.weight or 1) / -math.log(_score(session.id, it.version)))
        return route, SessionPolicy(session)

    async def _tagged_route(self, caller: Principal, target: CallTarget) -> Route | None:
        """Return the version that a tag names, if the caller may call it. A caller can make up any tag."""
        route = await self._route_table.deployed_route(target) or self._last_routes.get(str(target.version_id))
        if route and route.function_id == target.function_id and route.is_open_to(caller.account):
            is_covered = caller.covers(route.function_id, route.version_id, shared=route.account != caller.account)
            return route if is_covered else None
        return None

    async def _find_worker(self, version: str, session: Session) -> WorkerState | None:
        """Return the worker of a session's instance. While the instance exists, ask for it at growing intervals."""
        instance_id, waited = session.instance_id, 0.0
        while instance_id in self._instances:
            if workers := [it for it in self._dispatcher.known_workers(version) if it.address.instance == instance_id]:
                return max(reversed(workers), key=lambda worker: worker.accepting)  # The newest, after a restart.
            if waited >= _ABSENCE_SECONDS or session.tag in self._missing:
                _remember(self._missing, session.tag, None)
                break
            self._dispatcher.discover_workers(version)
            await asyncio.sleep(pause := min(waited, _MAX_PROBE_SECONDS) or _FIRST_PROBE_SECONDS)
            waited += pause
        return None


def _remember(entries: dict[K, T], key: K, value: T) -> None:
    entries[key] = value
    if len(entries) > _MAX_REMEMBERED:
        del entries[next(iter(entries))]


def _score(session_id: bytes, candidate: str) -> float:
    """Hash a session's id and a candidate to a number between 0 and 1, exclusive."""
    return (int.from_bytes(blake2b(session_id + candidate.encode(), digest_size=6).digest()) + 1) / (2**48 + 1)
