"""Reads a log stream, and resumes it after the control plane restarts or a token is renewed."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from fnplane.client.errors import TimedOut, Unavailable, Unreachable
from fnplane.client.link import Link, lines_of, require_success
from fnplane.client.models import LogLine

_RETRY_SECONDS, _PAUSE_SECONDS = 120, 1
_MOST_TAIL = 10_000
_OVERLAP = timedelta(seconds=10)
"""How far back to resume, because one instance's lines can reach the control plane later than another's."""


async def read_log(
    link: Link, path: str, tail: int | None, follow: bool, has_ended: Callable[[], Awaitable[bool]]
) -> AsyncGenerator[LogLine]:
    """Yield the lines of the log at `path`. With `follow`, reconnect as needed without repeating lines.

    The control plane also closes a stream when its credential expires, so a closed stream is final only if `has_ended`
    returns true.
    """
    params: dict[str, Any] = {"tail": tail, "follow": follow}
    latest: dict[tuple[str, str | None], datetime] = {}
    floor, give_up_at = datetime.now(UTC) if tail == 0 else None, 0.0
    while True:
        given, is_open = dict(latest), False
        try:
            async with link.opening("GET", path, params=params) as response:
                await require_success(response)
                is_open = True
                async for text in lines_of(response.aiter_bytes()):
                    if not text:
                        continue
                    line = LogLine.of(link.parse(text))
                    if (writer := (line.instance_id, line.source)) not in given or line.time > given[writer]:
                        latest[writer], floor = line.time, floor or line.time
                        yield line
            if not follow or await has_ended():
                return
        except (Unreachable, Unavailable, TimedOut):
            give_up_at = time.monotonic() + _RETRY_SECONDS if is_open else give_up_at
            if not follow or time.monotonic() > give_up_at:
                raise
        since = floor and max([floor, *(it - _OVERLAP for it in latest.values())])
        params |= {"tail": _MOST_TAIL, "since": since and since.isoformat()}
        await link.sleep(_PAUSE_SECONDS)
