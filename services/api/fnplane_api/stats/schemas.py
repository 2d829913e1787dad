"""Response models of the stats route."""

from datetime import UTC, datetime
from typing import Any, Self
from uuid import UUID

from fnplane_api.stats.model import Point
from fnplane_contracts.base import ApiModel
from fnplane_relay.protocol.call_stats import CallStats


class CallsView(ApiModel):
    calls: int
    """The number of calls that ended in one interval of a time series or, in a total, in the whole period."""
    errors: int
    """The number of calls that failed.

    In a point of a time series, this covers that point's interval. In a version's totals, it covers the whole period.

    A call counts as failed if it got status 429 or 5xx, got a gRPC server error, or its response broke off. Other 4xx
    statuses do not count.
    """
    p50_ms: float | None = None
    """The median call latency in milliseconds, or null if there were no calls."""
    p95_ms: float | None = None
    """The 95th percentile of call latency in milliseconds, or null if there were no calls."""


class PointView(CallsView):
    time: datetime
    """The start of the time interval that this point covers."""
    queued: int
    """The highest number of queued calls during this interval of the time series."""
    in_flight: int
    """The highest number of calls that ran at once during this interval of the time series."""
    instances: int
    """The number of running instances at the end of this point's time interval."""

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
    """A time series with one point for each `stepSeconds`, oldest first.

    The last point's interval is still in progress.
    """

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
    """The seconds between consecutive points in each version's time series."""
    versions: list[VersionStats]
    """The stats of each version: totals for the whole period, and a time series with a point every `stepSeconds`."""


def _call_fields(call_stats: CallStats) -> dict[str, Any]:
    percentiles = {"p50_ms": call_stats.percentile_ms(50), "p95_ms": call_stats.percentile_ms(95)}
    return {"calls": call_stats.calls, "errors": call_stats.errors, **percentiles}
