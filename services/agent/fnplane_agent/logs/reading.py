"""The types and helpers for reading an instance's log in the same way on every runtime.

A cursor is an opaque string that marks a position in a log, and stays valid across restarts of the agent.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, Protocol

from fnplane_contracts.errors import Unavailable
from fnplane_core.loops import backoff

MAX_LINE_BYTES = 16 * 1024
_RECONNECT_SECONDS, _MAX_RECONNECT_SECONDS = 0.5, 4


@dataclass(frozen=True, slots=True)
class LogLine:
    """One line of an instance's log, with its secrets masked."""

    time_ns: int
    text: str
    cursor: str
    """The position just after this line, from which this agent or a later one can resume reading."""
    is_after_gap: bool = False
    """Whether lines before this one were skipped, or have been rotated out of the log."""


class LogFragment(NamedTuple):
    """A raw line with its newline, or a part of a line, as the runtime stored it. Secrets are not masked yet."""

    time_ns: int
    data: bytes
    cursor: str
    is_after_gap: bool = False
    stream: int = 0
    """The stream that the fragment was written to: 1 for stdout, 2 for stderr, or 0 if the runtime merges them."""
    is_preview: bool = False
    """Whether this fragment is a provisional copy of a line that the instance has not finished writing.

    Such copies let readers see a progress bar while it is being drawn. The same text arrives again later, in a fragment
    for which this is False.
    """


class TimestampedRecord(NamedTuple):
    """A log fragment as container engines and kubelets return it: a timestamp, a space, and the data."""

    data: bytes
    stream: int = 0
    is_preview: bool = False
    skipped: int | None = None
    """On the first record of a log's tail, how many records with the same timestamp precede it, if that is known.

    A cursor counts the records that share a timestamp, so it must count those that the tail left out too.
    """


class FollowLog(Protocol):
    """The type of a callable that streams an instance's log from a saved position. Every runtime provides one."""

    def __call__(self, cursor: str, last: int | None = None) -> AsyncGenerator[LogLine, None]:
        """Yield the log's lines after the position `cursor`, until the instance has ended and all are read.

        An empty cursor starts at the oldest line that the runtime still has. If `last` is given, skip ahead to roughly
        the final `last` lines that exist now, and continue from there.

        Lines are not buffered. A slow reader misses any lines that log rotation deletes before it reaches them.
        """


class LineSplitter:
    """Splits a byte stream into lines, and an overlong line into pieces of `MAX_LINE_BYTES`."""

    def __init__(self) -> None:
        self.rest = b""
        self.continues = False
        """Whether the current piece of text continues a line that was cut for being too long.

        While a caller iterates over the `feed` method, the current piece is the one just yielded. After that, it is the
        `rest` attribute, which holds the text that has not been yielded yet.
        """

    def feed(self, chunk: bytes) -> Iterator[tuple[bytes, int]]:
        """Add a chunk of the stream, and yield each line that is now complete, including its newline.

        An overlong line is yielded in pieces, and only its last piece has the newline.

        Each line or piece is paired with the number of bytes that follow it in the data received so far. The caller can
        subtract that number from its read offset to find where the line ends.
        """
        data, start = self.rest + chunk, 0
        while (end := data.find(b"\n", start, start + MAX_LINE_BYTES + 1) + 1) or len(data) - start > MAX_LINE_BYTES:
            is_cut, end = not end, end or utf8_boundary(data, start + MAX_LINE_BYTES)
            yield data[start:end], len(data) - end
            start, self.continues = end, is_cut
        self.rest = data[start:]


def utf8_boundary(data: bytes, end: int) -> int:
    """Return the nearest offset at or before `end` that does not split a UTF-8 character."""
    return next((offset for offset in range(end, end - 4, -1) if data[offset] & 0xC0 != 0x80), end)


async def follow_timestamped(
    read: Callable[[int, int | None], AsyncGenerator[TimestampedRecord, None]],
    has_ended: Callable[[], bool],
    cursor: str,
    last: int | None = None,
) -> AsyncGenerator[LogFragment, None]:
    """Stream a container's log from a container engine or a kubelet, and reconnect without repeating lines.

    The callback `read(since, last)` opens one connection, which may drop at any point. It yields the log's timestamped
    records from the Unix time `since` (in seconds). If `last` is given, it skips all but that many of the existing
    lines.

    `cursor` is the position to resume from. It consists of a timestamp and the number of lines already read with that
    timestamp. The number is needed because some engines round timestamps to whole seconds, so many lines can share one.
    """
    latest, count = map(int, (cursor or "0:0").split(":"))
    clock, empty_attempts = asyncio.get_running_loop().time, 0
    while True:
        started_at = clock()
        is_last, start, repeats = has_ended(), latest, 0 if last else count
        with suppress(Unavailable):
            async with aclosing(read(start // 10**9, last)) as stream:
                async for record in stream:
                    timestamp, _, data = record.data.partition(b" ")
                    time = parse_timestamp_ns(timestamp)
                    if record.is_preview:
                        yield LogFragment(max(time, latest), data, "", is_preview=True)
                        continue
                    if time < start:
                        # The tail reaches back past the cursor, so nothing was skipped.
                        last, repeats = (None, count) if last and time > 0 else (last, repeats)
                        continue
                    if last and record.skipped is not None:
                        if time == start and record.skipped <= count:  # The tail reaches back to the cursor.
                            last, repeats = None, count - record.skipped
                        else:
                            latest, count = time, record.skipped
                    if time == start and repeats:
                        repeats -= 1
                        continue
                    latest, count = (time, 1) if time > latest else (latest, count + (time == latest))
                    yield LogFragment(time, data, f"{latest}:{count}", last is not None, record.stream)
                    last, empty_attempts = None, 0
            if is_last:
                return
        # Back off, as a node may be unreachable for long. A stream that lasted a while is reopened at once.
        empty_attempts += 1
        retry_at = started_at + backoff(empty_attempts, first=_RECONNECT_SECONDS, maximum=_MAX_RECONNECT_SECONDS)
        while clock() < retry_at and has_ended() == is_last:  # noqa: ASYNC110  # No event signals the end.
            await asyncio.sleep(0.1)


def parse_timestamp_ns(timestamp: bytes) -> int:
    """Return an ISO 8601 timestamp as Unix nanoseconds, or -1 if it is malformed."""
    try:
        return round(datetime.fromisoformat(timestamp.decode()).timestamp() * 10**6) * 1000
    except (ValueError, OverflowError):
        return -1  # The record is not the function's output, or is the remainder of a truncated line.
