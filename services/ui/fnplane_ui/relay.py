"""Proxies a page's requests to the API with the signed-in user's credential, streaming in both directions."""

import asyncio
import re
from contextlib import suppress
from urllib.parse import unquote

from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from fnplane_core.errors import NotFound, Unauthenticated, Unavailable
from fnplane_core.loops import background
from fnplane_ui.cookies import Session
from fnplane_ui.guards import session_of, session_of_link
from fnplane_ui.plane import Plane

_ID = rb"[0-9a-f-]{36}"
_CALL = re.compile(rb"/ui/call/(?P<function>%b)(?:\.(?P<version>%b))?(?P<path>/.*)" % (_ID, _ID))
_API = re.compile(
    rb"/ui/api(?P<path>/health|/v2/nvcf/.*|/v1/(nvct|accounts)/.*|/v1/keys(/.*)?"
    rb"|/v1/(chat/completions|completions|responses|embeddings))"
)
_ANY_CALL = re.compile(rb"/ui/(call/|api/v2/nvcf/p?exec/|api/v1/(chat|completions|responses|embeddings))")
DOWNLOAD = r"^/ui/api/v1/nvct/(accounts/[A-Za-z0-9_.-]+/)?tasks/[0-9a-f-]{36}/results/[0-9a-f-]{36}/content$"
"""The path of a task result. A browser fetches it by a link, without the proof header, and always as an attachment."""
_DELEGATION = "/ui/api/v2/nvcf/tokens"
"""The path that issues delegated tokens. It is not proxied, because such a token would outlive the session."""
_CHECK_SECONDS = 1

_TO_API = (b"accept", b"content-type", b"content-length", b"transfer-encoding", b"key-", b"nvcf-")
_TO_PAGE = (b"content-type", b"content-length", b"content-encoding", b"content-disposition", b"retry-after", b"nvcf-")
"""The prefixes of the header names that are forwarded in each direction.

All other headers are dropped, so a function never sees the console's cookies, and cannot set one or redirect the
browser.
"""
_INERT = (b"content-security-policy", b"sandbox; default-src 'none'")


class Relay:
    """An ASGI app that proxies the allowed API routes, and aborts a request if its session ends."""

    def __init__(self, plane: Plane) -> None:
        self._plane = plane

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, asked = Request(scope), scope["raw_path"]
        is_link = request.method == "GET" and re.fullmatch(DOWNLOAD, scope["path"])
        session = await (session_of_link if is_link else session_of)(request)
        target = _CALL.fullmatch(asked) or _API.fullmatch(asked)
        if target is None or scope["path"].startswith(_DELEGATION):
            raise NotFound("The console does not use that route.")
        named = target.groupdict()
        own = {
            b"host": self._plane.host.encode(),
            b"authorization": f"Bearer {session.token}".encode(),
            b"function-id": named.get("function"),
            b"function-version-id": named.get("version"),
        }
        passed_on = [it for it in scope["headers"] if it[0].startswith(_TO_API) and it[0] != b"accept-encoding"]
        inner = {key: scope[key] for key in ("type", "asgi", "http_version", "method", "scheme")} | {
            "query_string": b"" if is_link else scope["query_string"],
            "path": unquote(target["path"].decode("latin-1")),
            "raw_path": target["path"],
            "headers": [*passed_on, *((name, value) for name, value in own.items() if value)],
        }
        answering = asyncio.Event()

        async def answer(message: Message) -> None:
            if "status" in message:
                answering.set()
                kept = [header for header in message["headers"] if header[0].lower().startswith(_TO_PAGE)]
                message = {**message, "headers": [*kept, _INERT, (b"x-accel-buffering", b"no")]}
            await send(message)

        async def end_with_session() -> None:
            if request.method != "GET" and not _ANY_CALL.match(asked):
                await answering.wait()  # Never interrupt a management write halfway.
            await self._watch(session)

        try:
            async with background(end_with_session()):
                await self._plane.app(inner, receive, answer)
        except Unauthenticated:
            # If the response has started, returning drops the connection, so it cannot look complete.
            if not answering.is_set():
                raise

    async def _watch(self, session: Session) -> None:
        """Poll the session, and raise `Unauthenticated` once it has ended. An outage does not abort the request."""
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            with suppress(Unavailable):
                await self._plane.check_session(session.id)
