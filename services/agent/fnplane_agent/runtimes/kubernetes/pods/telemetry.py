"""The telemetry that the agent exports for an instance that is a single pod.

The agent exports the log of the user's container. For a task, it also exports a running-time metric and one trace span.
A function's metrics and traces are exported by the pod's sidecar instead.
"""

import asyncio

from fnplane_agent.runtimes.kubernetes.pods.container_log import ContainerLog
from fnplane_agent.telemetry.exporter import TelemetryExporter
from fnplane_agent.telemetry.sources import TaskTelemetry
from fnplane_contracts.agents import Assignment
from fnplane_contracts.launches import TaskLaunch
from fnplane_core.clock import utc_now


class PodTelemetry:
    """Runs the telemetry exporter of one pod, starting when the pod's main container starts."""

    def __init__(self, assignment: Assignment, exporter: TelemetryExporter, log: ContainerLog) -> None:
        self._assignment = assignment
        self._exporter = exporter
        self._log = log
        self._started = asyncio.Event()
        self._task_telemetry: TaskTelemetry | None = None
        self._is_flushed = False

    def check_started(self) -> None:
        """Begin exporting the pod's telemetry if its main container has started."""
        if not self._started.is_set() and (state := self._log.started_state):
            if isinstance(self._assignment.launch, TaskLaunch):
                self._task_telemetry = TaskTelemetry(self._assignment, state.started_at or utc_now())
            self._started.set()

    async def run(self) -> None:
        await self._started.wait()
        await self._exporter.run(self._log.for_export(), self._task_telemetry.source if self._task_telemetry else None)

    async def flush(self, *, has_ended: bool, succeeded: bool = False) -> None:
        """Export the pod's telemetry that is still buffered, and stop exporting. A second call does nothing."""
        if self._started.is_set() and not self._is_flushed:
            self._is_flushed = True
            if self._task_telemetry and has_ended:
                self._task_telemetry.end(succeeded=succeeded)
            await self._exporter.flush(has_ended=has_ended)
