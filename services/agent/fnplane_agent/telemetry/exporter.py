"""The entry point for exporting an instance's telemetry. The OTLP code is imported only when it is needed."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing, suppress

from fnplane_agent.instances.identity import ClusterLocation
from fnplane_agent.instances.secrets import SecretSource
from fnplane_agent.telemetry.sources import LogSource, MetricsAndSpans, resource_attributes
from fnplane_contracts.agents import Assignment, RuntimeEvent
from fnplane_contracts.telemetries import Signal, Telemetries
from fnplane_core.net.egress import EgressGuard

logger = logging.getLogger(__name__)

FLUSH_SECONDS = 5


class TelemetryExporter:
    """Exports one instance's logs, metrics and traces. Does nothing if the instance has no telemetry endpoint."""

    def __init__(
        self,
        assignment: Callable[[], Assignment],
        location: ClusterLocation,
        secrets: SecretSource,
        egress_guard: EgressGuard,
        record_event: Callable[[RuntimeEvent], None],
    ) -> None:
        self._assignment = assignment
        self._location = location
        self._secrets = secrets
        self._egress_guard = egress_guard
        self._record_event = record_event
        self._closing, self._closed = asyncio.Event(), asyncio.Event()
        self._has_ended = False

    async def run(self, log: LogSource | None, source: MetricsAndSpans | None) -> None:
        """Export the instance's telemetry until `flush` is called.

        An unexpected error stops the export. It is logged and not raised, so that it never ends the instance.
        """
        assignment = self._assignment()
        try:
            if telemetries := assignment.launch.telemetries:
                await self._export(telemetries, log, source)
        except Exception:
            logger.exception("The telemetry of instance %s has stopped", assignment.instance_id)
        self._closed.set()

    async def flush(self, *, has_ended: bool, seconds: float = FLUSH_SECONDS) -> None:
        """Send the telemetry that is still buffered and stop exporting, waiting at most `seconds`.

        If the instance has not ended, as when only the agent is stopping, its remaining log is not sent now. The agent
        sends it after restarting.
        """
        self._has_ended = has_ended
        self._closing.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._closed.wait()

    async def _export(self, telemetries: Telemetries, log: LogSource | None, source: MetricsAndSpans | None) -> None:
        from fnplane_agent.telemetry.otlp import OtlpEncoder
        from fnplane_agent.telemetry.processors import BatchProcessors
        from fnplane_agent.telemetry.sender import OtlpSender

        sender = OtlpSender(self._assignment, self._secrets, self._egress_guard, self._record_event)
        encoder = OtlpEncoder(resource_attributes(self._assignment(), self._location))
        processors = BatchProcessors(sender, encoder, self._closing, lambda: self._has_ended)
        async with aclosing(sender), asyncio.TaskGroup() as group:
            await sender.refresh_destinations()
            if log and Signal.LOGS in telemetries.ids:
                group.create_task(processors.export_logs(log))
            if source and Signal.METRICS in telemetries.ids:
                group.create_task(processors.export_metrics(source.metrics))
            if source and Signal.TRACES in telemetries.ids:
                group.create_task(processors.export_spans(source.spans))
