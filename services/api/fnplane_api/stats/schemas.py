"""Response models of the stats route."""

from datetime import UTC, datetime
from typing import Any, Self
from uuid import UUID

from fnplane_api.stats.model import Point
from fnplane_contracts.base import ApiModel
from fnplane_relay.protocol.call_stats import CallStats


class CallsView(ApiModel):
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
            **_call_fields(point.sample.call_stats),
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
        total = CallStats()
        for point in points:
            total.merge(point.sample.call_stats)
        return cls(
            **_call_fields(total),
            function_version_id=version_id,
            points=[PointView.of(point) for point in points],
        )


class FunctionStats(ApiModel):
    step_seconds: int
    """The length of each step, in seconds."""
    versions: list[VersionStats]
    """The stats of each version: totals for the whole period, and a point for each step."""


def _call_fields(call_stats: CallStats) -> dict[str, Any]:
    percentiles = {"p50_ms": call_stats.percentile_ms(50), "p95_ms": call_stats.percentile_ms(95)}
    return {"calls": call_stats.calls, "errors": call_stats.errors, **percentiles}
