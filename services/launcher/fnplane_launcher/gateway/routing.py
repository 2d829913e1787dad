"""Chooses the service that handles each request to the gateway.

A request that names a function, in its `function-id` header, its host name or a `/f/NAME` path, goes to `invocation`.
Otherwise, if the host name starts with a subdomain that NVCF uses for a service, that service gets the request. For any
other host name, a request with the `X-ESS-Namespace` header goes to `ess`, and the path decides the rest.
"""

import asyncio
import re
from collections.abc import Mapping, Sequence

import httpx2 as httpx
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from fnplane_contracts.errors import Unavailable
from fnplane_contracts.hosts import host_name
from fnplane_contracts.services import CORE_SERVICES, NAMED_CALL_PREFIX, SERVICE_BY_SUBDOMAIN, service_for_path
from fnplane_core.clients.base import ServiceClient
from fnplane_core.service.problems import as_problem

_METRICS_ONLY_SERVICES = (*(name for name, service in CORE_SERVICES.items() if not service.paths), "agent")
_FUNCTION_HOST = re.compile(rb"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\.")
_HEALTH_PATHS = ("/health", "/ready")


def service_for(scope: Scope, domain: str | None) -> str | None:
    """Return the name of the service to which the gateway should forward a request.

    Return None for a health check of the whole control plane, which the gateway answers itself.
    """
    if scope["path"].startswith(NAMED_CALL_PREFIX):
        return "invocation"
    headers = dict(scope["headers"])
    if b"function-id" in headers or _FUNCTION_HOST.match(headers.get(b"host", b"")):
        return "invocation"
    host = host_name(headers.get(b"host", b"").decode("latin-1"))
    # The control plane's own domain may look like a service's, as in sis.example.com.
    label = "" if host == domain else host.partition(".")[0]
    if label in SERVICE_BY_SUBDOMAIN:
        return SERVICE_BY_SUBDOMAIN[label]
    if label in _METRICS_ONLY_SERVICES and scope["path"] == "/metrics":
        return label
    if b"x-ess-namespace" in headers:
        return "ess"
    if scope["path"] in _HEALTH_PATHS and label != "api":
        return None
    return service_for_path(scope["path"]) or "invocation"  # Only `invocation` knows the vanity hosts and their paths.


class ReadinessClient(ServiceClient):
    """Calls one service's readiness probe."""

    def __init__(self, http: httpx.AsyncClient, service: str) -> None:
        super().__init__(http)
        self.service = service

    async def check(self) -> str | None:
        """Return the reason why the service is not ready, or None if it is ready."""
        try:
            await self._send("GET", "/ready")
        except Unavailable as error:
            return str(error)
        return None


def create_gateway(
    apps: Mapping[str, ASGIApp], http: httpx.AsyncClient, services: Sequence[str], domain: str | None
) -> ASGIApp:
    """Return an ASGI app that routes each request to one of `apps`, the services' apps by name.

    The app answers `/health` and `/ready` itself, unless the request's host name or headers select a service. It
    reports healthy only if every service in `services` is ready.
    """
    domain = domain and domain.lower()

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if service := service_for(scope, domain):
            target = apps.get(service) or as_problem(Unavailable(f"{service} is not running here."), scope["path"])
            await target(scope, receive, send)
            return
        results = await asyncio.gather(*(ReadinessClient(http, service).check() for service in services))
        errors = {service: message for service, message in zip(services, results, strict=True) if message}
        health = JSONResponse({"status": "DOWN", "services": errors}, 503) if errors else JSONResponse({"status": "UP"})
        await health(scope, receive, send)

    return app
