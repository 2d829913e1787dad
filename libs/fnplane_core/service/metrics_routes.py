"""The `/metrics` route and its access control.

The metrics' labels reveal every account and function. The route therefore needs a credential, except on a private port
(one that users cannot reach).
"""

import secrets
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry
from pydantic import SecretStr
from starlette.types import ASGIApp, Receive, Scope, Send

from fnplane_contracts.errors import Forbidden, NotFound
from fnplane_core.identity.authenticator import Authenticator, parse_bearer
from fnplane_core.service.exposition import render
from fnplane_core.service.guards import Guard
from fnplane_core.service.problems import as_problem
from fnplane_core.service.routing import get_component, provided, router

PRIVATE_PORT = "fnplane.private_port"
"""The ASGI scope key that marks a request as having arrived on a port that users cannot reach."""
METRICS_OVERRIDE = "fnplane.metrics_override"
"""The ASGI scope key of an async function whose text `/metrics` serves instead of this process's own metrics."""

routes = router()


@dataclass(frozen=True)
class MetricsSource:
    """The Prometheus metrics that `/metrics` serves, and an optional static token with which to read them."""

    registry: CollectorRegistry
    token: SecretStr | None
    """A static token that a scraper may send instead of an admin token, which would expire."""


class ScraperGuard(Guard):
    """Decides who may read `/metrics`.

    On a private port (one that users cannot reach), anyone may. Elsewhere, a request needs an admin token or the value
    of `FNPLANE_METRICS_TOKEN`.
    """

    async def admit(self, request: Request) -> None:
        if PRIVATE_PORT in request.scope:
            return
        authorization, token = request.headers.get("authorization"), get_component(request, MetricsSource).token
        if token and secrets.compare_digest(parse_bearer(authorization).encode(), token.get_secret_value().encode()):
            return
        if not (await get_component(request, Authenticator).authenticate(authorization)).is_admin:
            raise Forbidden("Metrics need an admin token, or the value of FNPLANE_METRICS_TOKEN.")


@routes.get("/metrics", dependencies=[Depends(ScraperGuard())], response_class=Response)
async def metrics(request: Request, served: Annotated[MetricsSource, provided(MetricsSource)]) -> Response:
    """Return the service's metrics in Prometheus's text format.

    Needs an admin token or the metrics token, except on a private port (one that users cannot reach).
    """
    override = request.scope.get(METRICS_OVERRIDE)
    return Response(await override() if override else await render(served.registry), media_type=CONTENT_TYPE_LATEST)


def on_private_port(app: ASGIApp) -> ASGIApp:
    """Wrap an app for a port that users cannot reach. Scraping `/metrics` there needs no credential."""

    async def marked(scope: Scope, receive: Receive, send: Send) -> None:
        await app({**scope, PRIVATE_PORT: True}, receive, send)

    return marked


def only_metrics(app: ASGIApp) -> ASGIApp:
    """Wrap an app for a private port that serves only `/metrics`."""
    private_app = on_private_port(app)

    async def scrape(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] != "/metrics":
            await as_problem(NotFound("This port serves only /metrics."), scope["path"])(scope, receive, send)
            return
        # Drop the credential, so that the request cannot be taken as a call to a function's own /metrics.
        headers = [header for header in scope["headers"] if header[0] == b"host"]
        await private_app({**scope, "headers": headers}, receive, send)

    return scrape
