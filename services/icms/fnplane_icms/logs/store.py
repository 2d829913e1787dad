"""Stored records of instance logs.

Each log is one row that holds its latest lines, and a ring buffer of pages that hold earlier lines. Lines are numbered
from 0.
"""

import zlib
from collections.abc import AsyncGenerator
from datetime import datetime
from uuid import UUID

from sqlmodel import Field

from fnplane_core.store import Keyspace, Record

_RING_PAGES, _MIN_PAGE_BYTES = 16, 32 * 1024


class InstanceLog(Record):
    """The log of one instance, or of one of its containers.

    This row holds the latest lines. Earlier lines are moved into `LogPage` rows, called pages, to which this row
    refers. A page is written first, and this row is updated afterwards. A crash between the two writes is harmless:
    nothing refers to the new page, and the next attempt overwrites it.
    """

    table_name = "instance_log"
    partition_key = ("version_id",)
    clustering_key = ("instance_id", "source")

    version_id: UUID
    instance_id: str
    source: str
    """The pod and container that the log comes from, if the instance is a Helm chart."""
    id: UUID
    cluster_id: UUID
    written_at: datetime
    batch_id: str = ""
    place: str = ""
    """How far the agent has read in the instance's original log on the cluster, so that it can resume there."""
    line_count: int = 0
    page_count: int = 0
    starts: list[int] = Field(default_factory=lambda: [0])
    """The number of the first line in each stored page (a row that holds a block of older log lines), oldest first.

    The list has one extra entry at its end. That is the number of the first line in `latest`, the field that holds the
    newest lines, which are not in a page yet.
    """
    latest: bytes = b""


class LogPage(Record):
    """A compressed block of an instance log's older lines.

    Each log has a fixed number of pages, numbered by `slot`. Once all are in use, a new page overwrites the oldest.
    """

    table_name = "log_page"
    partition_key = ("log_id", "slot")

    log_id: UUID
    slot: int
    start: int
    packed: bytes


class LogStore:
    """The database tables that hold instances' logs. A log's older lines are in compressed blocks, called pages."""

    def __init__(self, keyspace: Keyspace) -> None:
        self.logs = keyspace.table(InstanceLog)
        self._pages = keyspace.table(LogPage)

    async def append(self, log: InstanceLog, lines: list[bytes]) -> bool:
        """Append lines to an instance's log, and save the log's record, `log`.

        Any other changes that the caller made to `log` are saved too. Return False if another writer has changed the
        stored record since `log` was read.
        """
        text, count = b"".join([*_unpack(log.latest), *lines]), log.line_count + len(lines)
        log = log.changed(line_count=count, latest=zlib.compress(text, 1))
        if len(text) >= _MIN_PAGE_BYTES:
            slot, start = log.page_count % _RING_PAGES, log.starts[-1]
            page = LogPage(log_id=log.id, slot=slot, start=start, packed=log.latest, keep_until=log.keep_until)
            await self._pages.update((log.id, slot), lambda _: page)
            log = log.changed(latest=b"", page_count=log.page_count + 1, starts=[*log.starts[-_RING_PAGES:], count])
        return await self.logs.save(log) is not None

    async def pages_newest_first(self, log: InstanceLog) -> AsyncGenerator[tuple[int, list[bytes]], None]:
        """Yield a log's retained lines in blocks (pages), newest block first.

        Each item is a pair: the line number at which the block starts, and the block's lines.
        """
        for index in reversed(range(len(log.starts))):
            if (lines := await self.page(log, index)) is None:
                return
            yield log.starts[index], lines

    async def page(self, log: InstanceLog, index: int) -> list[bytes] | None:
        """Return one block of a log's lines. `index` counts the blocks from the oldest.

        The last block holds the latest lines, and is part of `log` itself. Each earlier block is read from a separate
        row. Return None if that row has expired, or if newer lines have overwritten it since `log` was read.
        """
        if (back := len(log.starts) - 1 - index) == 0:
            return _unpack(log.latest)
        page = await self._pages.get(log.id, (log.page_count - back) % _RING_PAGES)
        return _unpack(page.packed) if page and page.start == log.starts[index] else None

    async def remove(self, log: InstanceLog) -> None:
        if await self.logs.delete(log):
            for slot in range(min(log.page_count, _RING_PAGES)):
                await self._pages.discard(log.id, slot)


def _unpack(packed: bytes) -> list[bytes]:
    return zlib.decompress(packed).splitlines(keepends=True) if packed else []
