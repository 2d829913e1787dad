"""Reads a container's log directly from the file that Podman writes.

The agent uses Podman's log API only if it cannot read this file, because that API has two faults in Podman 4. It drops
lines from a live stream when the container exits, and its `tail` option scrambles lines that were written in several
parts.

The file has Kubernetes' CRI log format. Each record is `<time> <stream> <flag> <data>` and a newline. The flag is `F`
if the data ends a line, and `P` if the line goes on. When the file reaches its size limit, Podman replaces it with a
new, empty file, so a reader must then reopen it.
"""

import asyncio
import os
from bisect import bisect_left
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from fnplane_agent.logs.reading import TimestampedRecord, parse_timestamp_ns

_POLL_SECONDS = 0.2
_RECORDS_PER_YIELD = 200  # Yield to the event loop often, because workers may share it.
_STREAMS = {b"stdout": 1, b"stderr": 2}


async def read_log(
    path: Path, since: int, last: int | None, has_ended: Callable[[], bool]
) -> AsyncGenerator[TimestampedRecord, None]:
    """Yield the records of a Podman log file, until the container has ended or the file is removed.

    Records from before the Unix time `since` (in seconds) are skipped. If `last` is given, skip ahead to roughly the
    final `last` records that exist now.
    """
    with suppress(FileNotFoundError):
        file, rest = await asyncio.to_thread(path.open, "rb"), b""
        try:
            for iteration in count():
                # Check both before reading, so that the read includes everything that was written until then.
                is_final, is_replaced = has_ended(), _is_replaced(file)
                *records, rest = (rest + file.read()).split(b"\n")
                first, skipped = (0, None) if iteration else _find_start(records, since, last)
                for index, record in enumerate(records[first:], 1):
                    if stamped := _parse_record(record, skipped):
                        yield stamped
                        skipped = None
                    if index % _RECORDS_PER_YIELD == 0:
                        await asyncio.sleep(0)
                if is_replaced:
                    file.close()
                    file, rest = await asyncio.to_thread(path.open, "rb"), b""
                elif is_final:
                    return
                else:
                    await asyncio.sleep(_POLL_SECONDS)
        finally:
            file.close()


def _is_replaced(file: BinaryIO) -> bool:
    return os.fstat(file.fileno()).st_nlink == 0


def _find_start(records: list[bytes], since: int, last: int | None) -> tuple[int, int]:
    """Return the index of the first log record to read, and how many earlier records have the same timestamp.

    Reading starts at the Unix time `since`. If `last` is given, it starts no more than roughly that many records before
    the end. That can be among records with one timestamp, as Podman stamps all the output that it reads at once alike.
    """
    first = bisect_left(records, since * 10**9, key=_time_of)
    if last and len(records) - last > first:
        # Start the tail at the beginning of a line, but go back no more than `last` further records to find one.
        starts = range(len(records) - last, max(first, len(records) - 2 * last), -1)
        first = next((index for index in starts if records[index - 1].split(b" ", 3)[2:3] == [b"F"]), starts.stop)
        return first, first - bisect_left(records, _time_of(records[first]), hi=first, key=_time_of)
    return first, 0


def _time_of(record: bytes) -> int:
    return parse_timestamp_ns(record.partition(b" ")[0])


def _parse_record(record: bytes, skipped: int | None) -> TimestampedRecord | None:
    """Parse one record of the CRI format. Return None for a record that a full disk has truncated."""
    match record.split(b" ", 3):
        case [stamp, stream, flag, data] if stream in _STREAMS:
            newline = b"\n" if flag == b"F" else b""
            return TimestampedRecord(b"%s %s%s" % (stamp, data, newline), _STREAMS[stream], skipped=skipped)
    return None
