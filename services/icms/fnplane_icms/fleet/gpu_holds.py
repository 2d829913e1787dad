"""The stored record of the GPU time that an ended instance used."""

from collections.abc import Iterator
from datetime import datetime
from uuid import UUID

from fnplane_contracts.usage import HOUR, UsageLine, UsagePeriod, hour_of, start_of_hour
from fnplane_core.store import Record


class GpuHold(Record):
    """A usage record: the period for which one instance held its GPUs.

    The records are stored and read by month. If the period spans several months, a copy of the record is stored in
    each.
    """

    table_name = "gpu_hold"
    partition_key = ("account", "month")
    clustering_key = ("instance_id",)

    account: str
    month: int
    instance_id: str
    function_id: UUID
    version_id: UUID
    is_task: bool
    gpus: int
    began_at: datetime
    ended_at: datetime

    def lines(self, period: UsagePeriod) -> Iterator[UsageLine]:
        """Yield the GPU seconds that this instance used within `period`, as rows of a usage report.

        There is one row for each hour if `period.by_hour` is set, and otherwise a single row.
        """
        start, end = max(self.began_at, start_of_hour(period.first)), min(self.ended_at, start_of_hour(period.end))
        while start < end:
            until = min(end, start_of_hour(hour_of(start)) + HOUR) if period.by_hour else end
            yield UsageLine(
                function_id=self.function_id,
                version_id=self.version_id,
                hour=hour_of(start) if period.by_hour else None,
                is_task=self.is_task,
                gpu_seconds=self.gpus * (until - start).total_seconds(),
            )
            start = until


def months(start: datetime, end: datetime) -> range:
    """Return the months from `start` to `end` inclusive, each numbered as `year * 12 + month`."""
    return range(start.year * 12 + start.month, end.year * 12 + end.month + 1)
