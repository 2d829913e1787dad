"""Chooses the service that handles each request to the gateway.

A request that names a function, in its `function-id` header, its host name or a `/f/NAME` path, goes to `invocation`.
Otherwise, if the host name starts with a subdomain that NVCF uses for a service, that service gets the request. For any
other host name, a request with the `X-ESS-Namespace` header goes to `ess`, and the path decides the rest.
"""

import asyncio
import re
from collections.abc import Awaitable, Mapping, Sequence
from functools import lru_cache

import httpx2 as httpx
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from fnplane_contracts.errors import Unavailable
from fnplane_contracts.hosts import host_name
from fnplane_contracts.services import CORE_SERVICES, NAMED_CALL_PREFIX, SERVICE_BY_SUBDOMAIN, service_for_path
from fnplane_core.clients.base import ServiceClient
from fnplane_core.service.problems import as_problem

_UNROUTED_SERVICES = (*(name for name, service in CORE_SERVICES.items() if not service.paths), "agent")
"""The services without an API. Their host names serve only `/metrics` and `/debug`."""
_FUNCTION_HOST = re.compile(rb"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\.")
_HEALTH_PATHS = ("/health", "/ready")
_PEXEC_PREFIX = "/v2/nvcf/pexec/"
_MAX_HOST_BYTES = 260  # The longest DNS name and a port.


def service_for(scope: Scope, domain: str | None) -> str | None:
    """Return the name of the service to which the gateway should forward a request.

    Return None for a health check of the whole control plane, which the gateway answers itself. Every function call
    passes through here, so calls are recognised first.
    """
    path: str = scope["path"]
    if path.startswith(NAMED_CALL_PREFIX) or b"function-id" in (headers := dict(scope["headers"])):
        return "invocation"
    if scope["method"] == "OPTIONS" and b"function-id" in headers.get(b"access-control-request-headers", b"").lower():
        return "invocation"  # A browser's preflight request only lists the headers that its call will have.
    service, label = _classify_host(headers.get(b"host", b"")[:_MAX_HOST_BYTES], domain)
    if service:
        return service
    if label in _UNROUTED_SERVICES and (path == "/metrics" or path.startswith("/debug/")):
        return label
    if b"x-ess-namespace" in headers:
        return "ess"
    if path.startswith(_PEXEC_PREFIX):
        return "invocation"
    if path in _HEALTH_PATHS and label != "api":
        return None
    return service_for_path(path) or "invocation"  # Only `invocation` knows the vanity hosts and their paths.


def names_function(scope: Scope) -> bool:
    """Return whether a request names a function in its `function-id` header or its host name."""
    headers = dict(scope["headers"])
    return b"function-id" in headers or bool(_FUNCTION_HOST.match(headers.get(b"host", b"")))


def is_readiness_probe(scope: Scope) -> bool:
    """Return whether a request is a readiness probe. A call to a function's own `/ready` path has a credential."""
    return scope["path"] == "/ready" and b"authorization" not in dict(scope["headers"])


@lru_cache(maxsize=4096)
def _classify_host(header: bytes, domain: str | None) -> tuple[str | None, str]:
    """Return the service that a `Host` header selects, if any, and the host name's first label."""
    if _FUNCTION_HOST.match(header):
        return "invocation", ""
    host = host_name(header.decode("latin-1"))
    # The control plane's own domain may look like a service's, as in sis.example.com.
    label = "" if host == domain else host.partition(".")[0]
    return SERVICE_BY_SUBDOMAIN.get(label), label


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

    async def health(scope: Scope, receive: Receive, send: Send) -> None:
        # While some services have not started, probing the others would only slow the start down.
        probed = [service for service in services if service not in apps] or services
        results = await asyncio.gather(*(ReadinessClient(http, service).check() for service in probed))
        errors = {service: message for service, message in zip(probed, results, strict=True) if message}
        body = JSONResponse({"status": "DOWN", "services": errors}, 503) if errors else JSONResponse({"status": "UP"})
        await body(scope, receive, send)

    return create_router(apps, health, domain)


def create_router(apps: Mapping[str, ASGIApp], health: ASGIApp, domain: str | None) -> ASGIApp:
    """Return an ASGI app that passes each request to one of `apps`, and the control plane's health checks to `health`.

    The app is a plain function that returns the chosen app's coroutine, so it adds no frame to a call's every await.
    """
    domain = domain and domain.lower()

    def app(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if (service := service_for(scope, domain)) is None:
            return health(scope, receive, send)
        target = apps.get(service) or as_problem(Unavailable(f"{service} is not running here."), scope["path"])
        return target(scope, receive, send)

    return app
