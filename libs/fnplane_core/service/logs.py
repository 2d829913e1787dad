"""Serving the log of a function's version or of a task, which `icms` keeps."""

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
_MOST_READS_A_SECOND = 50  # Of all followers together.
_PAUSE_PER_READING_SECOND = 3
_LAST_TIME = datetime.max.replace(tzinfo=UTC)  # West of Greenwich, a later one can be written.
_Time = Annotated[AwareDatetime, AfterValidator(lambda time: min(time, _LAST_TIME))]

AS_JSON_LINES: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {_MEDIA_TYPE: {}}}}}
"""A log route's options."""


class LogSettings(Settings):
    max_log_readers: PositiveInt = 200
    max_log_readers_per_account: PositiveInt = 32


class _Asked(BaseModel):
    tail: int = Field(1000, ge=0, le=MOST_TAIL, description="How many of the latest lines to begin with.")
    since: _Time | None = Field(None, description="Of those, only the ones after this time.")
    follow: bool = False


LogQuery = Annotated[_Asked, Query()]


@dataclass(frozen=True)
class Subject:
    """Whose log is read."""

    account: str
    version_id: UUID
    is_over: Callable[[Principal], Awaitable[bool]]
    """Given the caller as now admitted: whether no more lines can come. It raises if they may no longer be read."""


class LogReaders:
    """Nothing is held for a slow follower but its place. What has left the store meanwhile is marked as dropped."""

    def __init__(self, icms: IcmsClient, bus: Bus, settings: LogSettings) -> None:
        self._icms = icms
        self._bus = bus
        self._settings = settings
        self._readers: Counter[str] = Counter()

    def respond(self, request: Request, subject: Subject, asked: LogQuery) -> Response:
        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            with self._seat(subject.account):
                async with aclosing(self._lines(request, subject, asked)) as lines:
                    first = await anext(lines)  # Until here, an error is still the status.
                    headers = {"cache-control": "no-store", "x-accel-buffering": "no"}
                    if asked.follow:
                        scope[ENDLESS], headers[ENDLESS_HEADER] = True, "true"
                    await StreamingResponse(_after(first, lines), 200, headers, _MEDIA_TYPE)(scope, receive, send)

        return _Served(serve)

    @contextmanager
    def _seat(self, account: str) -> Iterator[None]:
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
        """Followers get their lines later and in larger pieces, and do not crowd out other work."""
        share = self._readers.total() / _MOST_READS_A_SECOND
        return max(_LEAST_PAUSE_SECONDS, share, min(reading_seconds, _LOOK_SECONDS) * _PAUSE_PER_READING_SECOND)


class _Served(Response):
    def __init__(self, serve: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._serve = serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(scope, receive, send)


async def _after(first: str, rest: AsyncIterator[str]) -> AsyncIterator[str]:
    yield first
    async for each in rest:
        yield each
