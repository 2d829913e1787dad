"""Reads a log stream, and resumes it after the control plane restarts or a token is renewed."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from fnplane.client.errors import TimedOut, Unavailable, Unreachable
from fnplane.client.models import LogLine
from fnplane.client.session import ApiSession, require_success, split_lines

_RETRY_SECONDS, _PAUSE_SECONDS = 120, 1
_MAX_TAIL = 10_000
_OVERLAP = timedelta(seconds=10)
"""How far back a reconnecting log stream starts, measured from the newest line that it has received.

One instance's lines can reach the control plane later than another's newer lines. Without this overlap, the stream
would miss those late lines.
"""


async def read_log(
    session: ApiSession, path: str, tail: int | None, follow: bool, has_ended: Callable[[], Awaitable[bool]]
) -> AsyncGenerator[LogLine]:
    """Yield the last `tail` lines of the log at the API path `path`.

    With `follow`, keep yielding new lines, and reconnect as needed without repeating any. If reconnecting fails for
    `_RETRY_SECONDS`, raise the error.

    A closed stream does not prove that the log has ended, because the control plane also closes a stream when the
    caller's credential expires. So when a followed stream closes, this calls `has_ended`, and reconnects unless that
    returns true.
    """
    params: dict[str, Any] = {"tail": tail, "follow": follow}
    latest_by_source: dict[tuple[str, str | None], datetime] = {}
    earliest, give_up_at = datetime.now(UTC) if tail == 0 else None, 0.0
    while True:
        already_yielded, did_connect = dict(latest_by_source), False
        try:
            async with session.open_stream("GET", path, params=params) as response:
                await require_success(response)
                did_connect = True
                async for text in split_lines(response.aiter_bytes()):
                    if not text:
                        continue
                    line = LogLine.of(session.parse_json(text))
                    source = (line.instance_id, line.source)
                    if source not in already_yielded or line.time > already_yielded[source]:
                        latest_by_source[source], earliest = line.time, earliest or line.time
                        yield line
            if not follow or await has_ended():
                return
        except (Unreachable, Unavailable, TimedOut):
            give_up_at = time.monotonic() + _RETRY_SECONDS if did_connect else give_up_at
            if not follow or time.monotonic() > give_up_at:
                raise
        since = earliest and max([earliest, *(timestamp - _OVERLAP for timestamp in latest_by_source.values())])
        params |= {"tail": _MAX_TAIL, "since": since and since.isoformat()}
        await session.sleep(_PAUSE_SECONDS)
