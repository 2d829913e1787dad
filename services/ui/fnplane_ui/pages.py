"""The files that a browser runs, and the headers that hold it to them."""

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
    """They are few and small. A tag of the content is the same on every replica, as a file's time would not be."""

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
    return RedirectResponse("/ui/")


@routes.get("/ui/static/{name:path}", dependencies=PUBLIC)
async def get_file(name: str, request: Request) -> Response:
    return part(request, Files).answer(request, name)


@routes.get("/ui/{page:path}", dependencies=PUBLIC)
async def get_page(page: str, request: Request) -> Response:
    """Every page is the same file, whose script reads the address."""
    return part(request, Files).answer(request, "index.html")


def guarded(app: ASGIApp) -> ASGIApp:
    async def with_headers(scope: Scope, receive: Receive, send: Send) -> None:
        async def add(message: Message) -> None:
            if "status" in message:
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await app(scope, receive, add)

    return with_headers
