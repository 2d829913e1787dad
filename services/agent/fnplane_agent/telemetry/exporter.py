"""The entry point for exporting an instance's telemetry. The OTLP code is imported only when it is needed."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing, suppress

from fnplane_agent.identity import Location
from fnplane_agent.secrets import SecretSource
from fnplane_agent.telemetry.sources import Log, Measures, resource_of
from fnplane_core.clients.agent_link import Assignment, RuntimeEvent
from fnplane_core.outbound import Outbound
from fnplane_core.telemetries import Signal, Telemetries

logger = logging.getLogger(__name__)

FLUSH_SECONDS = 5


class Exporter:
    """Exports one instance's logs, metrics and traces. Does nothing if the instance has no telemetry endpoint."""

    def __init__(
        self,
        assignment: Callable[[], Assignment],
        location: Location,
        secrets: SecretSource,
        outbound: Outbound,
        note: Callable[[RuntimeEvent], None],
    ) -> None:
        self._assignment = assignment
        self._location = location
        self._secrets = secrets
        self._outbound = outbound
        self._note = note
        self._closing, self._closed = asyncio.Event(), asyncio.Event()
        self._has_ended = False

    async def run(self, log: Log | None, measures: Measures | None) -> None:
        """Export until `flush` is called. An error is logged, and never ends the instance."""
        assignment = self._assignment()
        try:
            if telemetries := assignment.launch.telemetries:
                await self._export(telemetries, log, measures)
        except Exception:
            logger.exception("The telemetry of instance %s has stopped", assignment.instance_id)
        self._closed.set()

    async def flush(self, *, has_ended: bool, seconds: float = FLUSH_SECONDS) -> None:
        """Send what is still buffered and stop, waiting at most `seconds`.

        If the instance has not ended, the rest of its log is left for the next agent.
        """
        self._has_ended = has_ended
        self._closing.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._closed.wait()

    async def _export(self, telemetries: Telemetries, log: Log | None, measures: Measures | None) -> None:
        from fnplane_agent.telemetry.courier import Courier
        from fnplane_agent.telemetry.otlp import Encoder
        from fnplane_agent.telemetry.pumps import Pumps

        courier = Courier(self._assignment, self._secrets, self._outbound, self._note)
        encoder = Encoder(resource_of(self._assignment(), self._location))
        pumps = Pumps(courier, encoder, self._closing, lambda: self._has_ended)
        async with aclosing(courier), asyncio.TaskGroup() as group:
            await courier.refresh()
            if log and Signal.LOGS in telemetries.ids:
                group.create_task(pumps.logs(log))
            if measures and Signal.METRICS in telemetries.ids:
                group.create_task(pumps.metrics(measures.metrics))
            if measures and Signal.TRACES in telemetries.ids:
                group.create_task(pumps.spans(measures.spans))
