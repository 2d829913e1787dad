from datetime import UTC, datetime
from typing import Any, Self
from uuid import UUID

from fnplane_api.stats.model import Point
from fnplane_core.wire import Wire
from fnplane_relay.figures import Figures


class CallsView(Wire):
    calls: int
    errors: int
    p50_ms: float | None = None
    p95_ms: float | None = None


class PointView(CallsView):
    time: datetime
    queued: int
    in_flight: int
    instances: int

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
    points: list[PointView]

    @classmethod
    def of(cls, version_id: UUID, points: list[Point]) -> Self:
        whole = Figures()
        for point in points:
            whole.add(point.sample.figures)
        return cls(**_of_calls(whole), function_version_id=version_id, points=[PointView.of(it) for it in points])


class Stats(Wire):
    step_seconds: int
    versions: list[VersionStats]


def _of_calls(figures: Figures) -> dict[str, Any]:
    percentiles = {"p50_ms": figures.milliseconds(50), "p95_ms": figures.milliseconds(95)}
    return {"calls": figures.calls, "errors": figures.errors, **percentiles}
