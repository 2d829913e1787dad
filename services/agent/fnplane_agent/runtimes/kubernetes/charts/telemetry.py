"""The telemetry that the agent exports for an instance that is a Helm chart.

The agent exports the log of each container, except init containers. For a task, it also exports a running-time metric
and one trace span.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any

from fnplane_agent.runtimes.kubernetes.pods.container_log import ContainerLog
from fnplane_agent.telemetry.exporter import TelemetryExporter
from fnplane_agent.telemetry.sources import LogSource, MetricsAndSpans, TaskTelemetry
from fnplane_contracts.agents import Assignment
from fnplane_contracts.launches import TaskLaunch
from fnplane_contracts.telemetries import Signal
from fnplane_core.clock import utc_now
from fnplane_core.loops import task_group
from fnplane_kube.objects import Pod

_TASK_KEY = ("", "")


class ChartTelemetry:
    """Exports the logs of an instance that runs a Helm chart, with one exporter for each container.

    If the instance is a task, one more exporter sends a gauge of the task's running time, and a trace span that covers
    its whole run.
    """

    def __init__(
        self,
        assignment: Assignment,
        new_exporter: Callable[[], TelemetryExporter],
        container_log: Callable[[str, str], ContainerLog],
    ) -> None:
        self._assignment = assignment
        self._new_exporter = new_exporter
        self._container_log = container_log
        self._exporters: dict[tuple[str, str], TelemetryExporter] = {}
        """The running exporters, keyed by pod uid and container name."""
        self._jobs = asyncio.Queue[Callable[[], Coroutine[Any, Any, None]]]()
        self._task_telemetry: TaskTelemetry | None = None

    async def run(self) -> None:
        async with task_group() as group:
            while True:
                group.create_task((await self._jobs.get())())

    def sync_pods(self, pods: Iterable[Pod]) -> None:
        """Make the running telemetry exporters match the containers in the chart's current pods.

        Start an exporter for each container that has started. When a container is gone, have its exporter send what it
        has buffered and stop.
        """
        if (telemetries := self._assignment.launch.telemetries) is None:
            return
        present = {(pod.metadata.uid, it.name) for pod in pods for it in pod.status.container_statuses}
        for key in present - self._exporters.keys():
            if started := (log := self._container_log(*key)).started_state:
                if Signal.LOGS in telemetries.ids:
                    self._start_exporter(key, log.for_export(), None)
                if isinstance(self._assignment.launch, TaskLaunch) and self._task_telemetry is None:
                    self._task_telemetry = TaskTelemetry(self._assignment, started.started_at or utc_now())
                    self._start_exporter(_TASK_KEY, None, self._task_telemetry.source)
        for key in self._exporters.keys() - present - {_TASK_KEY}:
            self._jobs.put_nowait(partial(self._exporters.pop(key).flush, has_ended=True))

    async def flush(self, *, has_ended: bool, succeeded: bool = False) -> None:
        """Export the telemetry that is still buffered, and stop every exporter.

        If the instance is a task that has ended, also export the trace span that covers its whole run.
        """
        exporters, self._exporters = self._exporters, {}
        if self._task_telemetry and has_ended and exporters:
            self._task_telemetry.end(succeeded=succeeded)
        await asyncio.gather(*(each.flush(has_ended=has_ended) for each in exporters.values()))

    def _start_exporter(self, key: tuple[str, str], log: LogSource | None, source: MetricsAndSpans | None) -> None:
        self._exporters[key] = exporter = self._new_exporter()
        self._jobs.put_nowait(partial(exporter.run, log, source))
