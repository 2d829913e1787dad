"""One port in front of every service: by NVCF's host names or, on any other host, by path."""

import re
from collections.abc import Mapping

import httpx
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from fnplane_core.hosts import host_name

_BY_FIRST_LABEL = {"api-keys": "apikeys", "invocation": "invocation", "sis": "icms"}
_BY_PATH = {
    "apikeys": r"/v1/(admin|service-admin|keys|introspect|namespaces|services|oauth)\b|/\.well-known/",
    "icms": r"/v1/(accounts|si|nvca|agent)/",
    "invocation": r"/v2/nvcf/(pexec|exec)/",
}
_PATHS = re.compile("|".join(f"(?P<{service}>{pattern})" for service, pattern in _BY_PATH.items()))
_FUNCTION_HOST = re.compile(rb"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\.")
_WHOLE_PLANE = ("/health", "/ready")


def service_for(scope: Scope) -> str | None:
    """None if the request asks after the health of the whole plane."""
    host = b""
    for name, value in scope["headers"]:
        if name == b"function-id":
            return "invocation"
        if name == b"host":
            host = value
    if _FUNCTION_HOST.match(host):
        return "invocation"
    label = host_name(host.decode("latin-1")).partition(".")[0]
    if label in _BY_FIRST_LABEL:
        return _BY_FIRST_LABEL[label]
    if match := _PATHS.match(scope["path"]):
        return match.lastgroup
    return None if scope["path"] in _WHOLE_PLANE and label != "api" else "api"


async def unready(http: httpx.AsyncClient, services: list[str]) -> dict[str, str]:
    """The services that are not ready, and why."""
    troubles = {}
    for service in services:
        try:
            response = await http.get(f"http://{service}/ready")
            if not response.is_success:
                troubles[service] = response.json()["detail"]
        except httpx.TransportError:
            troubles[service] = "It does not answer."
    return troubles


def gateway(apps: Mapping[str, ASGIApp], http: httpx.AsyncClient) -> ASGIApp:
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if service := service_for(scope):
            await apps[service](scope, receive, send)
        elif troubles := await unready(http, list(apps)):
            await JSONResponse({"status": "DOWN", "services": troubles}, 503)(scope, receive, send)
        else:
            await JSONResponse({"status": "UP"})(scope, receive, send)

    return app
