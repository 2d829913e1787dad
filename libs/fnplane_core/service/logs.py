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

from fnplane_core.bus import Bus
from fnplane_core.clients.icms import LOGS_CHANGED, MOST_TAIL, IcmsClient, LogQuestion
from fnplane_core.errors import DomainError, Overloaded, Unavailable
from fnplane_core.identity import Principal
from fnplane_core.service.client import ENDLESS, ENDLESS_HEADER
from fnplane_core.settings import Settings

_MEDIA_TYPE = "application/x-ndjson"
_LEAST_PAUSE_SECONDS, _LOOK_SECONDS = 0.1, 2
_MOST_READS_A_SECOND = 50  # For all followers together.
_PAUSE_PER_READING_SECOND = 3
_LAST_TIME = datetime.max.replace(tzinfo=UTC)  # With a negative UTC offset, a client can write a later time.
_Time = Annotated[AwareDatetime, AfterValidator(lambda time: min(time, _LAST_TIME))]

AS_JSON_LINES: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {_MEDIA_TYPE: {}}}}}
"""The route options that describe a JSON Lines response in OpenAPI."""


class LogSettings(Settings):
    """The limits on reading logs."""

    max_log_readers: PositiveInt = 200
    """The maximum number of open log requests at one replica. Further requests get status 429."""
    max_log_readers_per_account: PositiveInt = 32
    """The maximum number of one account's open log requests at one replica. Further requests get status 429."""


class _Asked(BaseModel):
    """The query parameters of a log route."""

    tail: int = Field(1000, ge=0, le=MOST_TAIL, description="How many of the latest lines to begin with.")
    since: _Time | None = Field(None, description="Return only the lines after this time.")
    follow: bool = False
    """Whether to keep the response open, and stream new lines as they arrive."""


LogQuery = Annotated[_Asked, Query()]


@dataclass(frozen=True)
class Subject:
    """The function version or task whose log is read."""

    account: str
    version_id: UUID
    is_over: Callable[[Principal], Awaitable[bool]]
    """Returns whether the log has ended, given the re-authenticated caller. It raises if the caller lost access."""


class LogReaders:
    """Serves log requests, within the limits on concurrent readers.

    Only a cursor is kept for a slow follower. Lines that leave the store before it reads them are marked as dropped.
    """

    def __init__(self, icms: IcmsClient, bus: Bus, settings: LogSettings) -> None:
        self._icms = icms
        self._bus = bus
        self._settings = settings
        self._readers: Counter[str] = Counter()

    def respond(self, request: Request, subject: Subject, asked: LogQuery) -> Response:
        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            with self._seat(subject.account):
                async with aclosing(self._lines(request, subject, asked)) as lines:
                    first = await anext(lines)  # An error up to this point still becomes the HTTP status.
                    headers = {"cache-control": "no-store", "x-accel-buffering": "no"}
                    if asked.follow:
                        scope[ENDLESS], headers[ENDLESS_HEADER] = True, "true"
                    await StreamingResponse(_after(first, lines), 200, headers, _MEDIA_TYPE)(scope, receive, send)

        return _Served(serve)

    @contextmanager
    def _seat(self, account: str) -> Iterator[None]:
        """Count the block as one of the account's open log requests, or raise `Overloaded` at a limit."""
        if self._readers[account] >= (most := self._settings.max_log_readers_per_account):
            raise Overloaded(f"The account has {most} logs open, which is FNPLANE_MAX_LOG_READERS_PER_ACCOUNT.")
        if self._readers.total() >= (most := self._settings.max_log_readers):
            raise Overloaded(f"{most} logs are open, which is FNPLANE_MAX_LOG_READERS.")
        self._readers[account] += 1
        try:
            yield
        finally:
            self._readers -= Counter([account])

    async def _lines(self, request: Request, subject: Subject, asked: LogQuery) -> AsyncGenerator[str, None]:
        """Yield the log's latest lines and, when following, new lines until the log ends or the caller loses access."""
        changed = asyncio.Event()
        subscription = LOGS_CHANGED.listen(self._bus, lambda _: changed.set(), only=subject.version_id)
        try:
            read = await self._icms.logs(subject.version_id, LogQuestion(tail=asked.tail, since=asked.since))
            yield read.lines
            is_over, has_ended, look_at = not asked.follow, False, 0.0
            while not is_over or read.has_more:
                changed.clear()
                began, lines = time.monotonic(), "\n"  # An empty line keeps the connection alive.
                try:
                    if began >= look_at:
                        look_at = began + _LOOK_SECONDS
                        has_ended = await subject.is_over(await request.scope["route"].guard.admit(request))
                    read = await self._icms.logs(subject.version_id, LogQuestion(cursor=read.cursor))
                    lines, is_over = read.lines or lines, has_ended
                except Unavailable:
                    pass
                except DomainError:
                    return
                pause = self._pause_after(time.monotonic() - began)
                yield lines
                if not is_over or read.has_more:
                    await asyncio.sleep(pause)
                if not (is_over or read.has_more):
                    with suppress(TimeoutError):
                        await asyncio.wait_for(changed.wait(), look_at - time.monotonic())
        finally:
            subscription.cancel()

    def _pause_after(self, reading_seconds: float) -> float:
        """Return how long a follower pauses between reads.

        The pause grows with the number of readers and the time that a read took. Under load, followers get their lines
        later and in larger batches, and do not crowd out other work.
        """
        share = self._readers.total() / _MOST_READS_A_SECOND
        return max(_LEAST_PAUSE_SECONDS, share, min(reading_seconds, _LOOK_SECONDS) * _PAUSE_PER_READING_SECOND)


class _Served(Response):
    """A response that hands the request to an ASGI callable."""

    def __init__(self, serve: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._serve = serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(scope, receive, send)


async def _after(first: str, rest: AsyncIterator[str]) -> AsyncIterator[str]:
    yield first
    async for each in rest:
        yield each
