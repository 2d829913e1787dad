"""Routers that apply authorization, body limits and auditing to each route.

Also provides the dependencies through which a route handler gets its service's objects.
"""

from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from inspect import iscoroutinefunction, unwrap
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute

from fnplane_contracts.errors import DomainError, Forbidden, NotFound, Unauthenticated
from fnplane_core.identity import Principal
from fnplane_core.pacing import OWNER, take_turn
from fnplane_core.service.admin_routes import SCOPES_EXTENSION, admin_route_of
from fnplane_core.service.audit_log import AuditLog
from fnplane_core.service.auditing import UNAUDITED_SCOPES, run_audited
from fnplane_core.service.bodies import (
    RESERVATION,
    BodyLimits,
    JsonRequest,
    check_query,
    declared_size,
    parse_json,
    read_body,
)
from fnplane_core.service.budget import Reservation
from fnplane_core.service.deferred_routes import DeferredRoute
from fnplane_core.service.guards import SENDER, Guard, ScopeGuard, allow_anyone, owner_of_principal
from fnplane_core.service.listings import with_paced_encoding
from fnplane_core.service.throttle import Throttle

T = TypeVar("T")

_ANONYMOUS = "/anonymous"
_MAX_PUBLIC_BYTES = 32 * 1024
_STREAM_BUFFER_BYTES = 1024 * 1024
_UNAUDITED_HANDLERS: set[object] = set()
_UNMETERED_HANDLERS: set[object] = set()
_LISTING_HANDLERS: set[object] = set()


def unaudited(handler: T) -> T:
    """Keep a route out of the audit log, because it changes nothing or is one small step of an audited operation."""
    _UNAUDITED_HANDLERS.add(handler)
    return handler


def unmetered(handler: T) -> T:
    """Exempt a route from the limit on an account's request rate, because one operation needs thousands of requests."""
    _UNMETERED_HANDLERS.add(handler)
    return handler


def listing(handler: T) -> T:
    """Mark a route that may read thousands of rows. Only two such requests of one account run at a time."""
    _LISTING_HANDLERS.add(handler)
    return handler


class GuardedRoute(APIRoute):
    """A route that runs its guard (its authorization check) before anything else.

    It also writes an audit log entry for each management request that makes a change, and enforces the limits on a
    request's query and body, and on an account's requests.
    """

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        options["response_model_exclude_none"] = True
        if options.get("status_code") == 204:
            options["response_class"] = Response  # Otherwise the empty response would claim to be JSON.
        if options.get("status_code") is None and iscoroutinefunction(endpoint):
            endpoint = with_paced_encoding(endpoint)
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
        guard, handler = self.guard, unwrap(self.endpoint)
        is_public = guard is None or not guard.needs_credential
        handle = super().get_route_handler()

        has_scope_guard = isinstance(guard, ScopeGuard)
        is_management = handler not in _UNAUDITED_HANDLERS and not (
            isinstance(guard, ScopeGuard) and UNAUDITED_SCOPES.issuperset(guard.any_of)
        )

        async def run_route(request: Request, refusal: DomainError | None) -> Response:
            if refusal:
                raise refusal
            check_query(request)
            return await handle(await self._read_json(request, guard) if self.body_field else request)

        async def run_for_user(request: Request, user: Principal, refusal: DomainError | None) -> Response:
            audit_log = request.app.state.components.get(AuditLog)
            throttle, takes_token = get_component(request, Throttle), handler not in _UNMETERED_HANDLERS
            async with throttle.admitting(OWNER.get(), takes_token=takes_token, lists=handler in _LISTING_HANDLERS):
                if audit_log and is_management and request.method not in ("GET", "HEAD"):
                    run = partial(run_route, request, refusal)
                    return await run_audited(audit_log, request, user, run, admitted=not refusal)
                return await run_route(request, refusal)

        async def guarded(request: Request) -> Response:
            if admin_route_of(request.scope) and not has_scope_guard:
                raise HTTPException(404)
            caller = refusal = None
            try:
                caller = request.scope["fnplane.caller"] = await guard.admit(request) if guard else None
            except (Forbidden, NotFound) as error:
                refusal = error
            except Unauthenticated:
                await take_turn()
                raise
            sender = request.scope.get(SENDER, caller)
            if isinstance(sender, Principal):
                owner = owner_of_principal(sender)
            else:
                owner = guard.owner_of(request, caller) if guard and not (is_public or refusal) else _ANONYMOUS
            # Within one process, a request from another service runs in the task of the code that sent it.
            outer_owner = OWNER.set(owner)
            try:
                with Reservation(get_component(request, BodyLimits).budget, owner) as reservation:
                    request.scope[RESERVATION] = reservation
                    if not (self.body_field or refusal):
                        reservation.add(_stream_buffer_size(request))
                    # Only users are throttled and audited. Services have no account, and agents and workers are not
                    # principals.
                    is_user = isinstance(sender, Principal) and sender.account
                    if is_user or owner == _ANONYMOUS:
                        await take_turn()
                    return await (run_for_user(request, sender, refusal) if is_user else run_route(request, refusal))
            finally:
                OWNER.reset(outer_owner)

        return guarded

    async def _read_json(self, request: Request, guard: Guard | None) -> JsonRequest:
        assert self.body_field
        limits, sender = get_component(request, BodyLimits), request.scope.get(SENDER)
        if isinstance(sender, Principal) and not sender.account:
            limits = limits.allowing(limits.size)  # A service may list every instance of the installation.
        elif guard and sender is None:
            limits = limits.allowing(guard.allowed_json_values)
        if not (guard and guard.needs_credential) and limits.size > _MAX_PUBLIC_BYTES:
            body = await read_body(request, _MAX_PUBLIC_BYTES, "the limit without a credential")
        else:
            body = await read_body(request, limits.size)
        document = await parse_json(body, self.body_field.field_info.annotation, limits) if body else None
        return JsonRequest(request, body, document)


def _stream_buffer_size(request: Request) -> int:
    """Return the memory to reserve for a body that the route's handler streams."""
    is_chunked = "transfer-encoding" in request.headers
    return _STREAM_BUFFER_BYTES if is_chunked else min(declared_size(request), _STREAM_BUFFER_BYTES)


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
