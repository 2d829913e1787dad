"""Handles calls and result polls while a standalone gateway drains before it stops."""

import asyncio
import re
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fnplane_core.loops import background
from fnplane_core.service.draining import DRAINING_HEADER, Drain
from fnplane_invocation.requests import direct_target

_POLL = re.compile(r"/(v2/nvcf/p?exec|v1)/status/[^/]{36}")
_POLL_SECONDS = b"nvcf-poll-seconds"


def draining(gateway: ASGIApp, drain: Drain) -> ASGIApp:
    """Wrap a gateway to drain gracefully.

    During the drain, a request header tells `invocation` to reject new calls. Polls that are still waiting when the
    drain ends get an immediate response.
    """

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if drain.begun.is_set():
            scope["headers"] = [*scope["headers"], (DRAINING_HEADER, b"true")]
        if scope["method"] == "GET" and _POLL.fullmatch(scope["path"]) and not direct_target(dict(scope["headers"])):
            await _poll(gateway, drain, scope, receive, send)
        else:
            await gateway(scope, receive, send)

    return app


async def _poll(gateway: ASGIApp, drain: Drain, scope: Scope, receive: Receive, send: Send) -> None:
    """Forward a poll. If it has no response when the gateway's port closes, send it again with a wait of zero."""
    has_answer = False

    async def send_answer(message: Message) -> None:
        nonlocal has_answer
        has_answer = True
        await send(message)

    async def interrupt(wait: asyncio.Timeout) -> None:
        await drain.closing.wait()
        if not has_answer:
            wait.reschedule(0)

    with drain.not_waiting(), suppress(TimeoutError):
        async with asyncio.timeout(None) as wait, background(interrupt(wait)):
            await gateway(scope, receive, send_answer)
    if not has_answer:
        headers = [header for header in scope["headers"] if header[0] != _POLL_SECONDS]
        await gateway({**scope, "headers": [*headers, (_POLL_SECONDS, b"0")]}, receive, send)
