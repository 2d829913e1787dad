"""Holds the results of calls that returned 202, from when they finish until the control plane has stored them."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from fnplane_core.loops import backoff
from fnplane_relay.protocol.frames import Abort, ResultReady
from fnplane_relay.protocol.link import CallAborted
from fnplane_relay.worker.exchange import Exchange
from fnplane_relay.worker.results import BufferedResult

_RETENTION_SECONDS = 3600
_MAX_RESULTS = 256
_MAX_BYTES = 64 * 1024 * 1024
_MAX_BACKOFF_SECONDS = 15


@dataclass
class _Entry:
    result: BufferedResult
    held_seconds: float
    finished_at: float = field(default_factory=time.monotonic)
    announce_at: float = 0
    times_sent: int = 0
    sending: dict[asyncio.Task[None], Exchange] = field(default_factory=dict)


class UnstoredResults:
    """Keeps the results of finished calls that returned 202, until the control plane has stored them.

    Each result is announced on the bus repeatedly, until a replica of the `invocation` service has fetched and stored
    it. A result that is not stored within an hour is discarded. A result that waits here does not count towards the
    worker's concurrency limit, unless too many results are waiting or they are too large (see `add`).
    """

    def __init__(self, announce: Callable[[ResultReady], object]) -> None:
        self._announce = announce
        self._entries: dict[str, _Entry] = {}
        self._removed = asyncio.Event()

    async def add(self, request_id: str, result: BufferedResult, held_seconds: float, poll: Exchange | None) -> None:
        """Keep a finished call's result until the control plane has stored it.

        If a poll is waiting, the result is sent to it. Otherwise the result is announced on the bus, so that the
        control plane fetches it.

        If too many results are already being kept, this method waits until there is room. A call occupies one of the
        worker's slots until this method returns. So the worker admits fewer new calls meanwhile, which stops more
        results from piling up.
        """
        self._entries[request_id] = _Entry(result, held_seconds)
        if poll and poll.link:
            self.send(poll)
        else:
            self._announce(ResultReady(request_id, 0))
            self._entries[request_id].announce_at = time.monotonic() + 1
        while request_id in self._entries and self._is_full:
            await self._removed.wait()

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._entries

    def send(self, poll: Exchange) -> None:
        """Start sending a call's result in response to a poll.

        Normally the result is discarded once it has been sent. But a poll with `stores_result` set comes from a control
        plane service that is about to store the result. In that case the result is kept until the service confirms that
        it is stored.
        """
        entry = self._entries[poll.request.request_id]
        task = poll.task = asyncio.create_task(self._send(entry, poll))
        task.add_done_callback(partial(self._on_sent, entry))
        entry.sending[task] = poll

    def remove(self, request_id: str) -> None:
        if entry := self._entries.pop(request_id, None):
            for poll in entry.sending.values():
                poll.abort(Abort(poll.id, "The instance no longer has the result."))
            entry.result.close()
            self._removed.set()
            self._removed.clear()

    def tick(self) -> None:
        """Remind the control plane to fetch the call results that this worker holds, and discard expired ones.

        Call this once a second. A result gets no reminder while it is being sent, or shortly afterwards.
        """
        now = time.monotonic()
        for request_id, entry in list(self._entries.items()):
            if now - entry.finished_at > _RETENTION_SECONDS:
                self.remove(request_id)
            elif not entry.sending and now >= entry.announce_at:
                self._announce(ResultReady(request_id, now - entry.finished_at))

    async def wait_until_stored(self) -> None:
        while self._entries:
            await self._removed.wait()

    def close(self) -> None:
        for request_id in list(self._entries):
            self.remove(request_id)

    @property
    def _is_full(self) -> bool:
        return len(self._entries) > _MAX_RESULTS or sum(it.result.size for it in self._entries.values()) > _MAX_BYTES

    async def _send(self, entry: _Entry, poll: Exchange) -> None:
        with suppress(CallAborted):
            await poll.send_result(entry.result, entry.held_seconds)
            if not poll.request.stores_result:
                self.remove(poll.request.request_id)

    @staticmethod
    def _on_sent(entry: _Entry, task: asyncio.Task[None]) -> None:
        """After a call's result has been sent, postpone its next announcement on the bus.

        The worker keeps announcing a result until the control plane has fetched and stored it. The delay gives the
        control plane time to store it. The delay grows with each attempt, because a large result is expensive to send
        again.
        """
        del entry.sending[task]
        entry.times_sent += 1
        entry.announce_at = time.monotonic() + backoff(entry.times_sent, first=1, maximum=_MAX_BACKOFF_SECONDS)
