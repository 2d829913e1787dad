"""`/metrics`, and who may read it. Its series name every account and function."""

import secrets
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from pydantic import SecretStr
from starlette.types import ASGIApp, Receive, Scope, Send

from fnplane_core.errors import Forbidden, NotFound
from fnplane_core.identity.authenticator import Authenticator, bearer_of
from fnplane_core.service.guards import Guard
from fnplane_core.service.problems import as_problem
from fnplane_core.service.routing import part, provided, router

_PRIVATE_PORT = "fnplane.private_port"

routes = router()


@dataclass(frozen=True)
class Metrics:
    registry: CollectorRegistry
    token: SecretStr | None
    """What a scraper may send in place of an admin token, which would expire."""


class ScraperGuard(Guard):
    async def admit(self, request: Request) -> None:
        if _PRIVATE_PORT in request.scope:
            return
        authorization, token = request.headers.get("authorization"), part(request, Metrics).token
        if token and secrets.compare_digest(bearer_of(authorization).encode(), token.get_secret_value().encode()):
            return
        if not (await part(request, Authenticator).authenticate(authorization)).is_admin:
            raise Forbidden("Metrics need an admin token, or the value of FNPLANE_METRICS_TOKEN.")


@routes.get("/metrics", dependencies=[Depends(ScraperGuard())], response_class=Response)
async def metrics(served: Annotated[Metrics, provided(Metrics)]) -> Response:
    return Response(generate_latest(served.registry), media_type=CONTENT_TYPE_LATEST)


def on_private_port(app: ASGIApp) -> ASGIApp:
    """Wrap an app for a port that no caller can reach. A scrape there needs no credential."""

    async def marked(scope: Scope, receive: Receive, send: Send) -> None:
        await app({**scope, _PRIVATE_PORT: True}, receive, send)

    return marked


def only_metrics(app: ASGIApp) -> ASGIApp:
    """Wrap an app for a private port that serves its metrics and nothing else."""
    private = on_private_port(app)

    async def scrape(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] != "/metrics":
            await as_problem(NotFound("This port serves only /metrics."), scope["path"])(scope, receive, send)
            return
        # With no credential, the request cannot be a call of a function's own /metrics.
        headers = [header for header in scope["headers"] if header[0] == b"host"]
        await private({**scope, "headers": headers}, receive, send)

    return scrape
