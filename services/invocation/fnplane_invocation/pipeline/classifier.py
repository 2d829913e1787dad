"""The service's ASGI app, which finds the frontend for each request.

It is raw ASGI, because a FastAPI route would cost several times as much as the rest of a call.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from fnplane_core.server.connection_info import UPGRADE
from fnplane_invocation.pipeline import cors
from fnplane_invocation.pipeline.calls import CallPipeline, Endpoint
from fnplane_invocation.pipeline.context import RequestContext

Match = tuple[Endpoint[Any] | None, Any]
"""The endpoint that serves a request, and the argument for its handler."""
NOT_A_CALL: Match = (None, None)
"""Sends a request to the service's own routes, such as `/health`, without asking the remaining frontends."""
Frontend = Callable[[RequestContext], Match | None]
"""Returns None for a request that it does not recognize. Otherwise it may also replace the context's `scope`."""


def create_app(frontends: Sequence[Frontend], pipeline: CallPipeline, service_routes: ASGIApp) -> ASGIApp:
    """Return an app that gives each request to the first frontend that recognizes it, or else to `service_routes`."""

    def app(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        headers = dict(scope["headers"])
        if b"origin" in headers and UPGRADE not in scope:
            if cors.is_preflight(scope, headers):
                return cors.preflight_response(scope, headers)(scope, receive, send)
            send = cors.allowing(scope, headers, send)
        context = RequestContext(scope, receive, send, headers)
        for classify in frontends:
            if match := classify(context):
                if endpoint := match[0]:
                    return pipeline.serve(endpoint, context, match[1])
                break
        return service_routes(context.scope, receive, send)

    return app
