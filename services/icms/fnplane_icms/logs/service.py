"""Stores the log lines that agents send, and reads a version's latest lines or those after a cursor."""

import asyncio
import random
from contextlib import aclosing
from datetime import datetime, timedelta
from itertools import accumulate
from uuid import UUID, uuid4

from fnplane_contracts.agents import LogBatch
from fnplane_contracts.errors import NotFound
from fnplane_contracts.fleet import LogReadRequest, LogReadResponse
from fnplane_contracts.workloads import InstanceState
from fnplane_core.bus import Bus
from fnplane_core.bus.notices import LOGS_CHANGED
from fnplane_core.clock import Clock
from fnplane_icms.fleet.store import FleetStore
from fnplane_icms.inventory.store import Cluster, ClusterStore
from fnplane_icms.logs import model
from fnplane_icms.logs.store import InstanceLog, LogStore

_MAX_TAIL_BYTES = 4 * 1024 * 1024
_MAX_FOLLOW_BYTES = 1024 * 1024


class LogService:
    """Appends to instances' logs, prunes old logs, and merges a version's logs for reading."""

    def __init__(
        self, store: LogStore, clusters: ClusterStore, fleet: FleetStore, bus: Bus, retention: timedelta, clock: Clock
    ) -> None:
        self._store = store
        self._clusters = clusters
        self._fleet = fleet
        self._bus = bus
        self._retention = retention
        self._clock = clock

    async def add(self, cluster: Cluster, instance_id: str, batch: LogBatch) -> str:
        """Append a batch of lines, which an agent has sent, to an instance's stored log.

        Return the position from which the agent should continue reading the instance's output.
        """
        while True:
            log = await self._store.logs.get(batch.version_id, instance_id, batch.source)
            if log is None or log.cluster_id != cluster.id:
                log = await self._new_log(cluster, instance_id, batch, log)
            if not batch.lines or batch.id == log.batch_id:
                return log.place
            now = self._clock()
            log = log.changed(batch_id=batch.id, place=batch.place, written_at=now, keep_until=now + self._retention)
            if await self._store.append(log, [model.render(log, *line) for line in batch.lines]):
                break
        LOGS_CHANGED.send(self._bus, batch.version_id)
        if not log.revision:
            await self._prune(batch.version_id)
        return log.place

    async def read(self, version_id: UUID, request: LogReadRequest) -> LogReadResponse:
        logs = await self._store.logs.list(version_id)
        if request.cursor is None:
            lines, cursor = (
                await self._tail(logs, request.tail, request.since),
                {log.id: log.line_count for log in logs},
            )
        else:
            cursor = {log.id: request.cursor.get(log.id, 0) for log in logs}
            lines = await self._read_after_cursor(logs, cursor)
        has_more = any(cursor[log.id] < log.line_count for log in logs)
        return LogReadResponse(lines=b"".join(lines).decode(), cursor=cursor, has_more=has_more)

    async def _new_log(self, cluster: Cluster, id: str, batch: LogBatch, log: InstanceLog | None) -> InstanceLog:
        """Return a new, unsaved record for an instance's log.

        Raise `NotFound` if the instance is not on the cluster that sent the lines, or if the stored log came from
        another cluster.
        """
        claim = (await self._clusters.ledger(cluster.id)).claims.get(id)
        if claim is None or claim.version_id != batch.version_id or log:
            raise NotFound(f"Cluster {cluster.name} has no instance {id}.")
        return InstanceLog(
            version_id=claim.version_id,
            instance_id=id,
            source=batch.source,
            id=uuid4(),
            cluster_id=cluster.id,
            written_at=self._clock(),
        )

    async def _prune(self, version_id: UUID) -> None:
        logs = await self._store.logs.list(version_id)
        if model.logs_to_prune(logs, ()):
            live = {
                instance.id
                for workload in await self._fleet.workloads_of(version_id)
                for instance in await self._fleet.instances.list(workload.id)
                if instance.state is not InstanceState.ENDED
            }
            for log in model.logs_to_prune(logs, live):
                await self._store.remove(log)

    async def _tail(self, logs: list[InstanceLog], count: int, since: datetime | None) -> list[bytes]:
        """Return the latest `count` lines after `since` across all the logs, within the response size limit."""
        lines, min_time = list[bytes](), model.format_time(since).encode() if since else b""
        cut_from: InstanceLog | None = None
        for log in sorted(logs, key=lambda log: log.written_at, reverse=True) if count else ():
            if log_lines := await self._last_lines(log, count, min_time):
                lines = model.merge_by_time(log_lines, lines)[-count:]
                fitting = sum(size <= _MAX_TAIL_BYTES for size in accumulate(map(len, reversed(lines))))
                if fitting < len(lines):
                    lines, cut_from = lines[-fitting:], log
                if cut_from or len(lines) == count:
                    min_time = model.time_of(lines[0])
            await asyncio.sleep(0)
        if cut_from and len(lines) < count:
            lines.insert(0, model.notice_before(lines[0], cut_from, model.TOO_MUCH_NOTICE))
        return lines

    async def _last_lines(self, log: InstanceLog, count: int, min_time: bytes) -> list[bytes]:
        """Return a log's latest lines after `min_time`, up to `count` lines or enough to fill a response."""
        lines, size, start = list[bytes](), 0, 0
        async with aclosing(self._store.pages_newest_first(log)) as pages:
            async for start, page in pages:  # noqa: B007  # `start` is read after the loop.
                later = [line for line in page if model.time_of(line) > min_time]
                lines, size = later + lines, size + sum(map(len, later))
                if len(later) < len(page) or len(lines) >= count or size > _MAX_TAIL_BYTES:
                    return lines[-count:]
        return [model.notice_before(lines[0], log, model.TOO_OLD_NOTICE), *lines] if start and lines else lines

    async def _read_after_cursor(self, logs: list[InstanceLog], cursor: dict[UUID, int]) -> list[bytes]:
        """Return the log lines after `cursor`, and update `cursor` in place to point past them.

        A function version has one log for each instance or container, and their new lines may not all fit in one
        response. The logs are therefore read in random order, so that the same log is not left out every time.
        """
        lines_by_log, size = [], 0
        for log in random.sample(logs, len(logs)):
            log_lines = list[bytes]()
            for index, (start, end) in enumerate(zip(log.starts, [*log.starts[1:], log.line_count], strict=True)):
                seen = cursor[log.id]
                if seen < end and size < _MAX_FOLLOW_BYTES and (page := await self._store.page(log, index)):
                    if seen < start:
                        log_lines.append(model.notice_before(page[0], log, model.TOO_SLOW_NOTICE.format(start - seen)))
                    log_lines += (unseen := page[max(0, seen - start) :])
                    cursor[log.id], size = end, size + sum(map(len, unseen))
            lines_by_log.append(log_lines)
        return model.merge_by_time(*lines_by_log)
