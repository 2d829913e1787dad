"""The loops that export an instance's logs, metrics and spans in batches.

Each loop holds at most one batch and a bounded queue in memory. The loops run on the same asyncio event loop that
relays the function's calls. They therefore pause between batches, so as not to slow those calls down.
"""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass

from prometheus_client.metrics_core import Metric

from fnplane_agent.logs.reading import LogLine
from fnplane_agent.telemetry.otlp import OtlpEncoder
from fnplane_agent.telemetry.sender import OtlpSender
from fnplane_agent.telemetry.sources import LogSource
from fnplane_contracts.telemetries import Signal
from fnplane_core.loops import background, backoff
from fnplane_relay.protocol.tracing import OwnerSpan

_BATCH_LINES, _BATCH_CHARS, _BATCH_SPANS = 500, 256 * 1024, 250
_IDLE_SECONDS, _BUSY_SECONDS, _CLOSING_SECONDS = 1, 0.1, 0.02
_METRICS_SECONDS, _MAX_RETRY_SECONDS = 15, 10


@dataclass(frozen=True)
class BatchProcessors:
    """The three loops that export one instance's logs, metrics and spans.

    Once the event `closing` is set, each loop sends what is left without retrying, and returns. The rest of the log is
    sent only if the callback `has_ended` says that the instance has ended.
    """

    sender: OtlpSender
    encoder: OtlpEncoder
    closing: asyncio.Event
    has_ended: Callable[[], bool]

    async def export_metrics(self, collect: Callable[[], Iterable[Metric]]) -> None:
        """Export the metrics periodically, and more often at first so that a wrong endpoint is noticed quickly.

        The values are cumulative, so a lost batch needs no retry.
        """
        for iteration in itertools.count(1):
            is_last = self.closing.is_set()
            await self.sender.send(Signal.METRICS, self.encoder.metrics(collect()))
            if is_last:
                return
            await self._pause(backoff(iteration, first=1, maximum=_METRICS_SECONDS))

    async def export_spans(self, finished_spans: deque[OwnerSpan]) -> None:
        """Take trace spans from the queue `finished_spans` as they arrive, and export them in batches."""
        while finished_spans or not self.closing.is_set():
            batch = [finished_spans.popleft() for _ in range(min(len(finished_spans), _BATCH_SPANS))]
            if batch and not await self._send_with_retries(Signal.TRACES, self.encoder.spans(batch)):
                return
            await self._pause(_BUSY_SECONDS if len(batch) == _BATCH_SPANS else _IDLE_SECONDS)

    async def export_logs(self, log: LogSource) -> None:
        """Export the lines of an instance's log in batches.

        A batch that the endpoint permanently rejects is dropped.

        The position in the log is saved only after the lines before it have been sent. A crash of the agent may
        therefore cause some lines to be sent twice, but causes none to be skipped.
        """
        queue, all_read = asyncio.Queue[LogLine](_BATCH_LINES), asyncio.Event()
        sent = saved = log.load_cursor()
        save_at = 0.0

        async def read() -> None:
            async with aclosing(log.follow(sent)) as lines:
                async for line in lines:
                    await queue.put(line)
            all_read.set()

        async with background(read()):
            while not (self.closing.is_set() and (not self.has_ended() or (all_read.is_set() and queue.empty()))):
                is_busy, batch = queue.full(), _take_batch(queue)
                if batch:
                    if not await self._send_with_retries(Signal.LOGS, self.encoder.logs(batch)):
                        break
                    sent = batch[-1].cursor
                if sent != saved and time.monotonic() >= save_at:
                    await log.save_cursor(saved := sent)
                    save_at = time.monotonic() + log.save_interval_seconds
                await self._pause(_BUSY_SECONDS if is_busy or not queue.empty() else _IDLE_SECONDS)
        if sent != saved:
            await log.save_cursor(sent)

    async def _send_with_retries(self, signal: Signal, body: bytes) -> bool:
        """Send a batch of telemetry, and retry until it is accepted or permanently rejected. Then return True.

        If the exporter is shutting down (the event `closing` is set), make only one more attempt, and return False if
        that attempt fails.
        """
        failures = 0
        while True:
            is_last = self.closing.is_set()
            if (is_done := await self.sender.send(signal, body)) or is_last:
                return is_done
            failures += 1
            await self._pause(backoff(failures, first=0.5, maximum=_MAX_RETRY_SECONDS))

    async def _pause(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.closing.wait()
            await asyncio.sleep(_CLOSING_SECONDS)


def _take_batch(queue: asyncio.Queue[LogLine]) -> list[LogLine]:
    batch, size = [], 0
    while size < _BATCH_CHARS and not queue.empty():
        batch.append(line := queue.get_nowait())
        size += len(line.text)
    return batch
