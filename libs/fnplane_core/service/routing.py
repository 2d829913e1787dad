"""Routers whose routes cannot skip their guard or the body limits, and how a route gets its service's parts."""

from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, Request, Response
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute

from fnplane_core.service.bodies import BodyLimits, JsonRequest, read_body
from fnplane_core.service.guards import Guard, anyone

T = TypeVar("T")


class GuardedRoute(APIRoute):
    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        options["response_model_exclude_none"] = True
        if options.get("status_code") == 204:
            options["response_class"] = Response  # Or it would claim to be JSON.
        super().__init__(path, endpoint, **options)

    @property
    def guard(self) -> Guard | None:
        """None for a public route."""
        calls = list(_dependencies(self.dependant))
        guards = [call for call in calls if isinstance(call, Guard)]
        if len(guards) + calls.count(anyone) != 1:
            raise TypeError(f"The route {self.path} must name one guard, or be PUBLIC.")
        return guards[0] if guards else None

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        guard = self.guard
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            if guard:
                request.scope["fnplane.caller"] = await guard.admit(request)
            if self.body_field:
                limits = part(request, BodyLimits)
                request = JsonRequest(request, await read_body(request, limits.size), limits.depth)
            return await handle(request)

        return guarded


def _dependencies(dependant: Dependant) -> Iterator[object]:
    for dependency in dependant.dependencies:
        yield dependency.call
        yield from _dependencies(dependency)


def router(prefix: str = "") -> APIRouter:
    return APIRouter(prefix=prefix, route_class=GuardedRoute)


def part(request: Request, kind: type[T]) -> T:
    """The one object of that class that the service was built with."""
    found: T = request.app.state.parts[kind]
    return found


def provided(kind: type[object]) -> Any:
    """For `Annotated[Kind, provided(Kind)]`."""

    async def provide(request: Request) -> object:
        return part(request, kind)

    return Depends(provide)
