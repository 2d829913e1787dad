"""The sources of an instance's telemetry: its log, its metrics and its spans."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Self

from prometheus_client.metrics_core import GaugeMetricFamily, Metric

from fnplane_agent.instances.identity import ClusterLocation
from fnplane_agent.instances.metrics import worker_metrics
from fnplane_agent.instances.monitor import InstanceMonitor
from fnplane_agent.logs.reading import FollowLog
from fnplane_contracts.agents import Assignment
from fnplane_core.clock import age
from fnplane_core.files import write_atomically
from fnplane_relay.protocol.tracing import OwnerSpan


@dataclass(frozen=True)
class LogSource:
    """A log to export, with the callbacks that load and save how far it has been exported."""

    follow: FollowLog
    load_cursor: Callable[[], str]
    """A callback that returns the saved position up to which the log has already been exported.

    It returns "" if there is no saved position, and the export then starts at the beginning.
    """
    save_cursor: Callable[[str], Awaitable[None]]
    save_interval_seconds: float = 0

    @classmethod
    def with_cursor_file(cls, path: Path, follow: FollowLog) -> Self:
        """Return a `LogSource` that uses the file at `path` to save how far the log has been exported."""

        async def save(cursor: str) -> None:
            with suppress(OSError):
                write_atomically(path, cursor, durable=False)

        return cls(follow, lambda: path.read_text() if path.exists() else "", save)


@dataclass(frozen=True)
class MetricsAndSpans:
    """An instance's metrics and traces: a callback that collects the metrics, and a queue of finished spans."""

    metrics: Callable[[], Iterable[Metric]]
    spans: deque[OwnerSpan]

    @classmethod
    def from_monitor(cls, monitor: InstanceMonitor) -> Self:
        return cls(lambda: worker_metrics([monitor]), monitor.sampler.ended if monitor.sampler else deque())


class TaskTelemetry:
    """The metrics and traces of a task: a gauge of its running time, and one span that covers its whole run."""

    def __init__(self, assignment: Assignment, started_at: datetime) -> None:
        self.source = MetricsAndSpans(self._metrics, deque())
        self._launch = assignment.launch
        self._started_at = started_at

    def end(self, *, succeeded: bool) -> None:
        """Queue the trace span that covers the task's whole run, if trace sampling selects this task.

        The trace id is the task's id, so that the trace is easy to find and the task can add spans of its own.
        """
        task_id, telemetries = self._launch.id.bytes, self._launch.telemetries
        if telemetries and int.from_bytes(task_id[-4:]) < telemetries.sample_ratio * 2**32:
            span = OwnerSpan(
                "run task", task_id, b"", task_id[:8], {}, int(self._started_at.timestamp() * 10**9), self.source.spans
            )
            span.end(0, completed=succeeded)

    def _metrics(self) -> Iterable[Metric]:
        yield GaugeMetricFamily(
            "nvct_task_running_seconds", "Time since the task started", age(self._started_at).total_seconds()
        )


def resource_attributes(assignment: Assignment, location: ClusterLocation) -> dict[str, str]:
    """Return the OTLP resource attributes that identify an instance."""
    launch = assignment.launch
    return launch.ids | {
        "service.name": launch.name,
        "service.instance.id": assignment.instance_id,
        "nca_id": launch.account,
        "instance_type": assignment.instance_type,
        "backend": location.backend,
        "cloud.region": location.region,
    }
