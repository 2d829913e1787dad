"""Serves the console's static files, and sets the security headers that let a browser run nothing else."""

import hashlib
from pathlib import Path

from fastapi import Request, Response
from fastapi.responses import RedirectResponse
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fnplane_core.errors import NotFound
from fnplane_core.service import PUBLIC, part, router

routes = router()

_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}


class Files:
    """The console's static files, held in memory because they are few and small.

    Each ETag is a hash of the content, which unlike a modification time is the same on every replica.
    """

    def __init__(self) -> None:
        root = Path(__file__).with_name("static")
        self._files = {str(it.relative_to(root)): it.read_bytes() for it in root.rglob("*") if it.suffix in _TYPES}

    def answer(self, request: Request, name: str) -> Response:
        if (content := self._files.get(name)) is None:
            raise NotFound("The console has no such file.")
        headers = {"etag": f'"{hashlib.sha256(content).hexdigest()[:32]}"', "cache-control": "no-cache"}
        if headers["etag"] in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(content, headers=headers, media_type=_TYPES[Path(name).suffix])


@routes.get("/", dependencies=PUBLIC)
@routes.get("/ui", dependencies=PUBLIC)
async def go_home() -> Response:
    """Redirect to the console's home page."""
    return RedirectResponse("/ui/")


@routes.get("/ui/static/{name:path}", dependencies=PUBLIC)
async def get_file(name: str, request: Request) -> Response:
    """Get one of the console's scripts, style sheets or images."""
    return part(request, Files).answer(request, name)


@routes.get("/ui/{page:path}", dependencies=PUBLIC)
async def get_page(page: str, request: Request) -> Response:
    """Get a console page. Every page is the same HTML file, whose script chooses what to show from the URL."""
    return part(request, Files).answer(request, "index.html")


def guarded(app: ASGIApp) -> ASGIApp:
    """Wrap an app so that each response gets every security header that it has not set itself."""

    async def with_headers(scope: Scope, receive: Receive, send: Send) -> None:
        async def add(message: Message) -> None:
            if "status" in message:
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await app(scope, receive, add)

    return with_headers
