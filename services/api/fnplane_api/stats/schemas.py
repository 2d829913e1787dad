"""Response models of the stats route."""

from datetime import UTC, datetime
from typing import Any, Self
from uuid import UUID

from fnplane_api.stats.model import Point
from fnplane_core.wire import Wire
from fnplane_relay.figures import Figures


class CallsView(Wire):
    calls: int
    """The number of calls."""
    errors: int
    """The number of calls that failed."""
    p50_ms: float | None = None
    """The median call latency in milliseconds, or null if there were no calls."""
    p95_ms: float | None = None
    """The 95th percentile of call latency in milliseconds, or null if there were no calls."""


class PointView(CallsView):
    time: datetime
    """When the step began."""
    queued: int
    """The highest number of queued calls during the step."""
    in_flight: int
    """The highest number of running calls during the step."""
    instances: int
    """The number of running instances at the end of the step."""

    @classmethod
    def of(cls, point: Point) -> Self:
        return cls(
            **_of_calls(point.sample.figures),
            time=datetime.fromtimestamp(point.began_at, UTC),
            queued=point.sample.queued,
            in_flight=point.sample.running,
            instances=point.instances,
        )


class VersionStats(CallsView):
    function_version_id: UUID
    """The version's id."""
    points: list[PointView]
    """One point for each step, oldest first. The last step is still in progress."""

    @classmethod
    def of(cls, version_id: UUID, points: list[Point]) -> Self:
        whole = Figures()
        for point in points:
            whole.add(point.sample.figures)
        return cls(**_of_calls(whole), function_version_id=version_id, points=[PointView.of(it) for it in points])


class Stats(Wire):
    step_seconds: int
    """The length of each step, in seconds."""
    versions: list[VersionStats]
    """The stats of each version: totals for the whole period, and a point for each step."""


def _of_calls(figures: Figures) -> dict[str, Any]:
    percentiles = {"p50_ms": figures.milliseconds(50), "p95_ms": figures.milliseconds(95)}
    return {"calls": figures.calls, "errors": figures.errors, **percentiles}
