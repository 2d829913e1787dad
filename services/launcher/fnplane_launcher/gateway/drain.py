"""Changes how a standalone gateway handles two kinds of request while it shuts down gracefully.

New function calls are rejected. Long polls for the results of earlier calls are answered before the gateway's port
closes.
"""

import asyncio
import re
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fnplane_core.loops import background
from fnplane_core.server.draining import DRAINING_HEADER, DrainState
from fnplane_invocation.pipeline.requests import direct_target

_POLL_PATH = re.compile(r"/(v2/nvcf/p?exec|v1)/status/[^/]{36}")
_POLL_SECONDS_HEADER = b"nvcf-poll-seconds"


def with_drain_handling(gateway: ASGIApp, drain: DrainState) -> ASGIApp:
    """Wrap the gateway's ASGI app so that it shuts down gracefully.

    Once shutdown has begun, the wrapper adds a header to each request, which tells the `invocation` service to reject
    new function calls. When the port is about to close, any request that is still long-polling for a call's result gets
    an immediate response.
    """

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if drain.begun.is_set():
            scope["headers"] = [*scope["headers"], (DRAINING_HEADER, b"true")]
        if (
            scope["method"] == "GET"
            and _POLL_PATH.fullmatch(scope["path"])
            and not direct_target(dict(scope["headers"]))
        ):
            await _forward_poll(gateway, drain, scope, receive, send)
        else:
            await gateway(scope, receive, send)

    return app


async def _forward_poll(gateway: ASGIApp, drain: DrainState, scope: Scope, receive: Receive, send: Send) -> None:
    """Forward a request that long-polls for a call's result.

    If the gateway's port is closing and no response has started, cancel the forwarded request and send it again with a
    wait time of zero. The caller then gets an immediate response instead of a dropped connection.
    """
    has_response = False

    async def send_response(message: Message) -> None:
        nonlocal has_response
        has_response = True
        await send(message)

    async def interrupt(wait: asyncio.Timeout) -> None:
        await drain.closing.wait()
        if not has_response:
            wait.reschedule(0)

    with drain.not_waiting(), suppress(TimeoutError):
        async with asyncio.timeout(None) as wait, background(interrupt(wait)):
            await gateway(scope, receive, send_response)
    if not has_response:
        headers = [header for header in scope["headers"] if header[0] != _POLL_SECONDS_HEADER]
        await gateway({**scope, "headers": [*headers, (_POLL_SECONDS_HEADER, b"0")]}, receive, send)
