"""Passes a page's requests to the API with its user's credential, streamed both ways."""

import re
from urllib.parse import unquote

from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from fnplane_core.errors import NotFound
from fnplane_ui.guards import require_own_page, session_of
from fnplane_ui.plane import Plane

_ID = rb"[0-9a-f-]{36}"
_CALL = re.compile(rb"/ui/call/(?P<function>%b)(?:\.(?P<version>%b))?(?P<path>/.*)" % (_ID, _ID))
_API = re.compile(
    rb"/ui/api(?P<path>/health|/v2/nvcf/.*|/v1/(nvct|accounts)/.*|/v1/keys(/.*)?"
    rb"|/v1/(chat/completions|completions|responses|embeddings))"
)
_DOWNLOAD = re.compile(rb"/ui/api/v1/nvct/(accounts/[\w.-]+/)?tasks/%b/results/%b/content" % (_ID, _ID))
"""Fetched by a link, which cannot carry the console's mark. It is always an attachment."""

_TO_API = (b"accept", b"content-type", b"content-length", b"transfer-encoding", b"key-", b"nvcf-")
_TO_PAGE = (b"content-type", b"content-length", b"content-encoding", b"content-disposition", b"retry-after", b"nvcf-")
"""The beginnings of names. So a function never sees our cookies, and cannot set one or send the browser elsewhere."""
_INERT = (b"content-security-policy", b"sandbox; default-src 'none'")


class Relay:
    def __init__(self, plane: Plane) -> None:
        self._plane = plane

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, asked = Request(scope), scope["raw_path"]
        require_own_page(request, marked=not (request.method == "GET" and _DOWNLOAD.fullmatch(asked)))
        token = session_of(request).token
        if not (target := _CALL.fullmatch(asked) or _API.fullmatch(asked)):
            raise NotFound("The console does not use that route.")
        named = target.groupdict()
        own = {
            b"host": self._plane.host.encode(),
            b"authorization": f"Bearer {token}".encode(),
            b"function-id": named.get("function"),
            b"function-version-id": named.get("version"),
        }
        passed_on = [it for it in scope["headers"] if it[0].startswith(_TO_API) and it[0] != b"accept-encoding"]
        inner = {key: scope[key] for key in ("type", "asgi", "http_version", "method", "scheme", "query_string")} | {
            "path": unquote(target["path"].decode("latin-1")),
            "raw_path": target["path"],
            "headers": [*passed_on, *((name, value) for name, value in own.items() if value)],
        }

        async def answer(message: Message) -> None:
            if "status" in message:
                kept = [header for header in message["headers"] if header[0].lower().startswith(_TO_PAGE)]
                message = {**message, "headers": [*kept, _INERT, (b"x-accel-buffering", b"no")]}
            await send(message)

        await self._plane.app(inner, receive, answer)
