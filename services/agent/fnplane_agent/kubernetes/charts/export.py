"""The telemetry that the agent exports for a chart: each container's log, and a task's metric and span."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any

from fnplane_agent.kubernetes.log import PodLog
from fnplane_agent.telemetry.exporter import Exporter
from fnplane_agent.telemetry.sources import Log, Measures, TaskRun
from fnplane_core.clients.agent_link import Assignment
from fnplane_core.clock import utc_now
from fnplane_core.kubernetes.objects import Pod
from fnplane_core.loops import task_group
from fnplane_core.telemetries import Signal

_RUN = ("", "")


class ChartExport:
    """Runs one telemetry exporter for each container of a chart, and one for a task as a whole."""

    def __init__(
        self, assignment: Assignment, new_exporter: Callable[[], Exporter], log_of: Callable[[str, str], PodLog]
    ) -> None:
        self._assignment = assignment
        self._new_exporter = new_exporter
        self._log_of = log_of
        self._exporters: dict[tuple[str, str], Exporter] = {}
        """The running exporters, keyed by pod uid and container name."""
        self._jobs = asyncio.Queue[Callable[[], Coroutine[Any, Any, None]]]()
        self._run: TaskRun | None = None

    async def run(self) -> None:
        async with task_group() as group:
            while True:
                group.create_task((await self._jobs.get())())

    def look(self, pods: Iterable[Pod]) -> None:
        """Start exporters for the containers that have started, and flush those of containers that are gone."""
        if (telemetries := self._assignment.launch.telemetries) is None:
            return
        present = {(pod.metadata.uid, it.name) for pod in pods for it in pod.status.container_statuses}
        for key in present - self._exporters.keys():
            if started := (log := self._log_of(*key)).started:
                if Signal.LOGS in telemetries.ids:
                    self._start(key, log.for_export(), None)
                if self._assignment.launch.task and self._run is None:
                    self._run = TaskRun(self._assignment, started.started_at or utc_now())
                    self._start(_RUN, None, self._run.measures)
        for key in self._exporters.keys() - present - {_RUN}:
            self._jobs.put_nowait(partial(self._exporters.pop(key).flush, has_ended=True))

    async def flush(self, *, has_ended: bool, succeeded: bool = False) -> None:
        exporters, self._exporters = self._exporters, {}
        if self._run and has_ended and exporters:
            self._run.end(succeeded=succeeded)
        await asyncio.gather(*(each.flush(has_ended=has_ended) for each in exporters.values()))

    def _start(self, key: tuple[str, str], log: Log | None, measures: Measures | None) -> None:
        self._exporters[key] = exporter = self._new_exporter()
        self._jobs.put_nowait(partial(exporter.run, log, measures))
