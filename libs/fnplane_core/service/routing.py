"""Routers that apply authorization, body limits and auditing to each route.

Also provides the dependencies through which a route handler gets its service's objects.
"""

from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute

from fnplane_contracts.errors import DomainError, Forbidden, NotFound
from fnplane_core.identity import Principal
from fnplane_core.service.admin_routes import SCOPES_EXTENSION, admin_route_of
from fnplane_core.service.audit_log import AuditLog
from fnplane_core.service.auditing import UNAUDITED_SCOPES, run_audited
from fnplane_core.service.bodies import BodyLimits, JsonRequest, read_body
from fnplane_core.service.deferred_routes import DeferredRoute
from fnplane_core.service.guards import SENDER, Guard, ScopeGuard, allow_anyone

T = TypeVar("T")

_UNAUDITED_HANDLERS: set[object] = set()


def unaudited(handler: T) -> T:
    """Keep a route out of the audit log, because it changes nothing or is one small step of an audited operation."""
    _UNAUDITED_HANDLERS.add(handler)
    return handler


class GuardedRoute(APIRoute):
    """A route that runs its guard (its authorization check) before anything else.

    It also writes an audit log entry for each management request that makes a change, and enforces the limits on a
    body's size and nesting depth.
    """

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        options["response_model_exclude_none"] = True
        if options.get("status_code") == 204:
            options["response_class"] = Response  # Otherwise the empty response would claim to be JSON.
        super().__init__(path, endpoint, **options)
        if isinstance(guard := self.guard, ScopeGuard):
            self.openapi_extra = {SCOPES_EXTENSION: list(guard.any_of), **(self.openapi_extra or {})}

    @property
    def guard(self) -> Guard | None:
        """The guard that decides who may use this route, or None if the route is public.

        Raises `TypeError` unless the route either declares exactly one guard or is marked `PUBLIC`.
        """
        calls = list(_dependencies(self.dependant))
        guards = [call for call in calls if isinstance(call, Guard)]
        if len(guards) + calls.count(allow_anyone) != 1:
            raise TypeError(f"The route {self.path} must name one guard, or be PUBLIC.")
        return guards[0] if guards else None

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        guard = self.guard
        handle = super().get_route_handler()

        has_scope_guard = isinstance(guard, ScopeGuard)
        is_management = self.endpoint not in _UNAUDITED_HANDLERS and not (
            isinstance(guard, ScopeGuard) and UNAUDITED_SCOPES.issuperset(guard.any_of)
        )

        async def run_route(request: Request, refusal: DomainError | None) -> Response:
            if refusal:
                raise refusal
            if self.body_field:
                limits = get_component(request, BodyLimits)
                request = JsonRequest(request, await read_body(request, limits.size), limits.depth)
            return await handle(request)

        async def guarded(request: Request) -> Response:
            if admin_route_of(request.scope) and not has_scope_guard:
                raise HTTPException(404)
            caller = refusal = None
            try:
                caller = request.scope["fnplane.caller"] = await guard.admit(request) if guard else None
            except (Forbidden, NotFound) as error:
                refusal = error
            sender, audit_log = request.scope.get(SENDER, caller), request.app.state.components.get(AuditLog)
            # Audit only users. Services have no account, and agents and workers are not principals.
            is_user = isinstance(sender, Principal) and sender.account
            if audit_log and is_user and is_management and request.method not in ("GET", "HEAD"):
                return await run_audited(
                    audit_log, request, sender, partial(run_route, request, refusal), admitted=not refusal
                )
            return await run_route(request, refusal)

        return guarded


def _dependencies(dependant: Dependant) -> Iterator[object]:
    for dependency in dependant.dependencies:
        yield dependency.call
        yield from _dependencies(dependency)


def router(prefix: str = "", *, responses: dict[int | str, dict[str, Any]] | None = None) -> APIRouter:
    """Return a router in which each route must declare a guard (an authorization check) or be marked `PUBLIC`."""
    route_class: Any = partial(DeferredRoute, GuardedRoute)
    return APIRouter(prefix=prefix, route_class=route_class, responses=responses)


def get_component(request: Request, kind: type[T]) -> T:
    """Return the service's single instance of a class, from the `components` that its app was built with."""
    component: T = request.app.state.components[kind]
    return component


def provided(kind: type[object]) -> Any:
    """Return a dependency that injects the service's instance of a class: `Annotated[Kind, provided(Kind)]`."""

    async def provide(request: Request) -> object:
        return get_component(request, kind)

    return Depends(provide)
