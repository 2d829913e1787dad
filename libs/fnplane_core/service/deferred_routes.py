"""Routes that are built when the first request matches them.

FastAPI takes about a millisecond to analyse a route's signature. It does so when the route is declared, and again for
each router that includes it. `fnplane up` has hundreds of routes, and needs a dozen to start.
"""

import re
import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from fastapi import APIRouter
from fastapi.routing import APIRoute
from pydantic.warnings import UnsupportedFieldAttributeWarning
from starlette.routing import BaseRoute, Match, compile_path
from starlette.types import Receive, Scope, Send

from fnplane_core.imports import hidden
from fnplane_core.warmup import postpone

# FastAPI causes this warning, and hides it while it creates a field's adapter. A deferred model's is built later.
warnings.filterwarnings("ignore", category=UnsupportedFieldAttributeWarning)


class DeferredRoute(BaseRoute):
    """Stands in a router for the route `kind(path, endpoint, **options)`, and builds it on first use."""

    def __init__(self, kind: type[APIRoute], path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        self.path = self.path_format = path
        self.name = options["name"] or endpoint.__name__
        self._kind = kind
        self._endpoint = endpoint
        self._options = options
        self._fixed_start = path.partition("{")[0]

    @cached_property
    def built(self) -> APIRoute:
        with hidden("pydantic.v1"):  # FastAPI would import it only to check that no model comes from it.
            return self._kind(self.path, self._endpoint, **self._options)

    def under(self, prefix: str) -> "DeferredRoute":
        return DeferredRoute(self._kind, prefix + self.path, self._endpoint, **self._options)

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        path = scope["path"]
        if scope["type"] != "http" or not (path.startswith(self._fixed_start) and self._pattern.match(path)):
            return Match.NONE, {}
        if scope["method"] not in self._options["methods"]:
            return Match.PARTIAL, {"route": self}
        return self.built.matches(scope)

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.built.handle(scope, receive, send)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return compile_path(self.path)[0]


def include(target: APIRouter, source: APIRouter, *, prefix: str = "") -> None:
    """Add the routes of `source` to `target`. Use this in place of `include_router`, which needs built routes."""
    for route in source.routes:
        assert isinstance(route, DeferredRoute)
        target.routes.append(route.under(prefix) if prefix else route)


def build_later(router: APIRouter) -> None:
    """Have the process's warm-up build a router's routes."""
    for route in router.routes:
        postpone(partial(_built, route))


def build_now(router: APIRouter) -> None:
    """Replace a router's routes with built ones, for code that inspects them, as OpenAPI's generator does."""
    router.routes[:] = map(_built, router.routes)


def _built(route: BaseRoute) -> BaseRoute:
    return route.built if isinstance(route, DeferredRoute) else route
