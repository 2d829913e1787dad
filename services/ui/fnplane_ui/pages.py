"""Serves the console's static files, with security headers that let only the console's own scripts run."""

import hashlib
from pathlib import Path

from fastapi import Request, Response
from fastapi.responses import RedirectResponse
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fnplane_contracts.errors import NotFound
from fnplane_core.service import PUBLIC, get_component, router

routes = router()

_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_SECURITY_HEADERS = {
    "content-security-policy": _CONTENT_SECURITY_POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}


class StaticAssets:
    """The console's static files, held in memory because they are few and small.

    Each ETag is a hash of the content, which unlike a modification time is the same on every replica.
    """

    def __init__(self) -> None:
        root = Path(__file__).with_name("static")
        self._files = {
            str(file.relative_to(root)): file.read_bytes() for file in root.rglob("*") if file.suffix in _MEDIA_TYPES
        }

    def respond(self, request: Request, name: str) -> Response:
        if (content := self._files.get(name)) is None:
            raise NotFound("The console has no such file.")
        headers = {"etag": f'"{hashlib.sha256(content).hexdigest()[:32]}"', "cache-control": "no-cache"}
        if headers["etag"] in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(content, headers=headers, media_type=_MEDIA_TYPES[Path(name).suffix])


@routes.get("/", dependencies=PUBLIC)
@routes.get("/ui", dependencies=PUBLIC)
async def go_home() -> Response:
    """Redirect to the console's home page."""
    return RedirectResponse("/ui/")


@routes.get("/ui/static/{name:path}", dependencies=PUBLIC)
async def get_file(name: str, request: Request) -> Response:
    """Get one of the console's scripts, style sheets or images."""
    return get_component(request, StaticAssets).respond(request, name)


@routes.get("/ui/{page:path}", dependencies=PUBLIC)
async def get_page(page: str, request: Request) -> Response:
    """Get a console page. Every page is the same HTML file, whose script chooses what to show from the URL."""
    return get_component(request, StaticAssets).respond(request, "index.html")


def with_security_headers(app: ASGIApp) -> ASGIApp:
    """Wrap an app so that each response gets every security header that it has not set itself."""

    async def with_headers(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if "status" in message:
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await app(scope, receive, send_with_headers)

    return with_headers
