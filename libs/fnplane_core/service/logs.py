"""Streams the log of a function version or a task, which `icms` stores, to a client."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any
from uuid import UUID

from fastapi import Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import AfterValidator, AwareDatetime, BaseModel, Field, PositiveInt
from starlette.types import Receive, Scope, Send

from fnplane_contracts.errors import DomainError, Overloaded, Unavailable
from fnplane_contracts.fleet import MAX_TAIL_LINES, LogReadRequest
from fnplane_core.bus import Bus
from fnplane_core.bus.notices import LOGS_CHANGED
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.identity import Principal
from fnplane_core.server.connection_info import ENDLESS, ENDLESS_HEADER
from fnplane_core.settings import Settings

_MEDIA_TYPE = "application/x-ndjson"
_MIN_PAUSE_SECONDS, _RECHECK_SECONDS = 0.1, 2
_MAX_READS_PER_SECOND = 50  # For all followers together.
_PAUSE_PER_READING_SECOND = 3
_MAX_TIME = datetime.max.replace(tzinfo=UTC)  # With a negative UTC offset, a client can write a later time.
_Time = Annotated[AwareDatetime, AfterValidator(lambda time: min(time, _MAX_TIME))]

AS_JSON_LINES: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {_MEDIA_TYPE: {}}}}}
"""The route options that describe a JSON Lines response in OpenAPI."""


class LogSettings(Settings):
    """The limits on reading logs."""

    max_log_readers: PositiveInt = 200
    """The maximum number of open log requests at one replica. Further requests get status 429."""
    max_log_readers_per_account: PositiveInt = 32
    """The maximum number of one account's open log requests at one replica. Further requests get status 429."""


class _LogParameters(BaseModel):
    """The query parameters of the HTTP routes that return a function version's or a task's log."""

    tail: int = Field(1000, ge=0, le=MAX_TAIL_LINES, description="How many of the latest lines to begin with.")
    since: _Time | None = Field(None, description="Return only the lines after this time.")
    follow: bool = False
    """Whether to keep the response open, and stream new lines as they arrive."""


LogQuery = Annotated[_LogParameters, Query()]


@dataclass(frozen=True)
class LogTarget:
    """The function version or task whose log is read."""

    account: str
    version_id: UUID
    is_over: Callable[[Principal], Awaitable[bool]]
    """An async function that returns whether the log has ended, so that streaming it to a client can stop.

    It is called periodically while the log is being streamed. Its argument is the client's identity, freshly
    authenticated each time. The function raises an error if the client may no longer read the log.
    """


class LogReaders:
    """Serves requests to read or follow a log, within the limits on concurrent readers.

    No lines are buffered for a client that follows a log slowly: only its position in the log is kept. If lines are
    deleted before the client reaches them, it is told that lines were dropped.
    """

    def __init__(self, icms: IcmsClient, bus: Bus, settings: LogSettings) -> None:
        self._icms = icms
        self._bus = bus
        self._settings = settings
        self._readers: Counter[str] = Counter()

    def respond(self, request: Request, target: LogTarget, query: LogQuery) -> Response:
        """Return an HTTP response that streams the log of a function version or task as JSON Lines."""

        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            with self._reader_slot(target.account):
                async with aclosing(self._lines(request, target, query)) as lines:
                    first = await anext(lines)  # An error up to this point still becomes the HTTP status.
                    headers = {"cache-control": "no-store", "x-accel-buffering": "no"}
                    if query.follow:
                        scope[ENDLESS], headers[ENDLESS_HEADER] = True, "true"
                    await StreamingResponse(_prepend(first, lines), 200, headers, _MEDIA_TYPE)(scope, receive, send)

        return _AsgiResponse(serve)

    @contextmanager
    def _reader_slot(self, account: str) -> Iterator[None]:
        """Count one open log request for the account, for the duration of a `with` block.

        Raise `Overloaded` if the account, or all accounts together, already have the maximum number of open log
        requests.
        """
        if self._readers[account] >= (limit := self._settings.max_log_readers_per_account):
            raise Overloaded(f"The account has {limit} logs open, which is FNPLANE_MAX_LOG_READERS_PER_ACCOUNT.")
        if self._readers.total() >= (limit := self._settings.max_log_readers):
            raise Overloaded(f"{limit} logs are open, which is FNPLANE_MAX_LOG_READERS.")
        self._readers[account] += 1
        try:
            yield
        finally:
            self._readers -= Counter([account])

    async def _lines(self, request: Request, target: LogTarget, query: LogQuery) -> AsyncGenerator[str, None]:
        """Yield the log's latest lines and, when following, new lines until the log ends or the caller loses access."""
        changed = asyncio.Event()
        subscription = LOGS_CHANGED.listen(self._bus, lambda _: changed.set(), only=target.version_id)
        try:
            page = await self._icms.logs(target.version_id, LogReadRequest(tail=query.tail, since=query.since))
            yield page.lines
            is_over, has_ended, recheck_at = not query.follow, False, 0.0
            while not is_over or page.has_more:
                changed.clear()
                started_at, lines = time.monotonic(), "\n"  # An empty line keeps the connection alive.
                try:
                    if started_at >= recheck_at:
                        recheck_at = started_at + _RECHECK_SECONDS
                        has_ended = await target.is_over(await request.scope["route"].guard.admit(request))
                    page = await self._icms.logs(target.version_id, LogReadRequest(cursor=page.cursor))
                    lines, is_over = page.lines or lines, has_ended
                except Unavailable:
                    pass
                except DomainError:
                    return
                pause = self._pause_after(time.monotonic() - started_at)
                yield lines
                if not is_over or page.has_more:
                    await asyncio.sleep(pause)
                if not (is_over or page.has_more):
                    with suppress(TimeoutError):
                        await asyncio.wait_for(changed.wait(), recheck_at - time.monotonic())
        finally:
            subscription.cancel()

    def _pause_after(self, reading_seconds: float) -> float:
        """Return how many seconds to pause before reading more lines for a client that follows a log.

        The pause grows with the number of open log requests, and with the time that the last read took. Under load,
        clients therefore get their lines later and in larger batches, and do not crowd out other work.
        """
        share = self._readers.total() / _MAX_READS_PER_SECOND
        return max(_MIN_PAUSE_SECONDS, share, min(reading_seconds, _RECHECK_SECONDS) * _PAUSE_PER_READING_SECOND)


class _AsgiResponse(Response):
    """A response that hands the request to an ASGI callable."""

    def __init__(self, serve: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._serve = serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(scope, receive, send)


async def _prepend(first: str, rest: AsyncIterator[str]) -> AsyncIterator[str]:
    yield first
    async for chunk in rest:
        yield chunk
