"""Proxies a page's requests to the API with the signed-in user's credential, streaming in both directions."""

import asyncio
import re
from contextlib import suppress
from urllib.parse import unquote

from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from fnplane_contracts.errors import NotFound, Unauthenticated, Unavailable
from fnplane_core.loops import background
from fnplane_ui.control_plane import ControlPlaneApi
from fnplane_ui.cookies import SessionCookie
from fnplane_ui.guards import require_download_session, require_session

_ID = rb"[0-9a-f-]{36}"
_CALL_PATH = re.compile(rb"/ui/call/(?P<function>%b)(?:\.(?P<version>%b))?(?P<path>/.*)" % (_ID, _ID))
_API_PATH = re.compile(
    rb"/ui/api(?P<path>/health|/v2/nvcf/.*|/v1/(nvct|accounts)/.*|/v1/keys(/.*)?"
    rb"|/v1/(chat/completions|completions|responses|embeddings))"
)
_INVOCATION_PATH = re.compile(rb"/ui/(call/|api/v2/nvcf/p?exec/|api/v1/(chat|completions|responses|embeddings))")
DOWNLOAD_PATH = r"^/ui/api/v1/nvct/(accounts/[A-Za-z0-9_.-]+/)?tasks/[0-9a-f-]{36}/results/[0-9a-f-]{36}/content$"
"""Matches the URL path that downloads the output files of a task.

Other console requests authenticate with a secret in a header, but a browser cannot add a header when it follows a
download link. A request for this path therefore carries an encrypted ticket in its query instead. The response is
always sent as an attachment.
"""
_DELEGATION_PATH = "/ui/api/v2/nvcf/tokens"
"""The URL path that issues short-lived tokens for calling functions.

The console does not proxy it, because such a token would still work after the user had signed out.
"""
_SESSION_CHECK_SECONDS = 1

_REQUEST_HEADER_PREFIXES = (
    b"accept",
    b"content-type",
    b"content-length",
    b"transfer-encoding",
    b"idempotency-key",
    b"key-",
    b"nvcf-",
)
_RESPONSE_HEADER_PREFIXES = (
    b"content-type",
    b"content-length",
    b"content-encoding",
    b"content-disposition",
    b"retry-after",
    b"nvcf-",
)
"""The prefixes of the names of the response headers that are forwarded to the browser.

`_REQUEST_HEADER_PREFIXES` does the same for requests. All other headers are dropped. A function therefore never sees
the console's cookies, and cannot set a cookie or redirect the browser.
"""
_SANDBOX_HEADER = (b"content-security-policy", b"sandbox; default-src 'none'")


class ApiProxy:
    """An ASGI app that proxies the console's requests to an allowed set of the control plane's API routes.

    If the user's session ends during a request, the request is aborted. For a management request that changes
    something, the abort waits until the response has started, so that the change is not left half done.
    """

    def __init__(self, control_plane: ControlPlaneApi) -> None:
        self._control_plane = control_plane

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, raw_path = Request(scope), scope["raw_path"]
        is_link = request.method == "GET" and re.fullmatch(DOWNLOAD_PATH, scope["path"])
        session = await (require_download_session if is_link else require_session)(request)
        target = _CALL_PATH.fullmatch(raw_path) or _API_PATH.fullmatch(raw_path)
        if target is None or scope["path"].startswith(_DELEGATION_PATH):
            raise NotFound("The console does not use that route.")
        groups = target.groupdict()
        added_headers = {
            b"host": self._control_plane.host.encode(),
            b"authorization": f"Bearer {session.token}".encode(),
            b"function-id": groups.get("function"),
            b"function-version-id": groups.get("version"),
        }
        forwarded_headers = [
            header
            for header in scope["headers"]
            if header[0].startswith(_REQUEST_HEADER_PREFIXES) and header[0] != b"accept-encoding"
        ]
        upstream_scope = {key: scope[key] for key in ("type", "asgi", "http_version", "method", "scheme")} | {
            "client": scope.get("client"),
            "query_string": b"" if is_link else scope["query_string"],
            "path": unquote(target["path"].decode("latin-1")),
            "raw_path": target["path"],
            "headers": [*forwarded_headers, *((name, value) for name, value in added_headers.items() if value)],
        }
        response_started = asyncio.Event()

        async def send_filtered(message: Message) -> None:
            if "status" in message:
                response_started.set()
                allowed_headers = [
                    header for header in message["headers"] if header[0].lower().startswith(_RESPONSE_HEADER_PREFIXES)
                ]
                message = {**message, "headers": [*allowed_headers, _SANDBOX_HEADER, (b"x-accel-buffering", b"no")]}
            await send(message)

        async def end_with_session() -> None:
            if request.method != "GET" and not _INVOCATION_PATH.match(raw_path):
                await response_started.wait()  # Never interrupt a management write halfway.
            await self._wait_for_session_end(session)

        try:
            async with background(end_with_session()):
                await self._control_plane.app(upstream_scope, receive, send_filtered)
        except Unauthenticated:
            # If the response has started, returning drops the connection, so it cannot look complete.
            if not response_started.is_set():
                raise

    async def _wait_for_session_end(self, session: SessionCookie) -> None:
        """Poll the session, and raise `Unauthenticated` once it has ended.

        If the API is unavailable, keep polling, so that an outage does not abort the request that is being proxied.
        """
        while True:
            await asyncio.sleep(_SESSION_CHECK_SECONDS)
            with suppress(Unavailable):
                await self._control_plane.check_session(session.id)
