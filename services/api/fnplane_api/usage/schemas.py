"""Request and response models of the usage route."""

from datetime import UTC, datetime
from typing import Annotated, Literal, Self
from uuid import UUID

from pydantic import AfterValidator, Field, NonNegativeInt

from fnplane_contracts.base import ApiModel
from fnplane_contracts.errors import Invalid
from fnplane_contracts.usage import USAGE_RETENTION, UsageLine, UsagePeriod, hour_of, start_of_hour
from fnplane_core.pacing import paced

UtcTime = Annotated[datetime, AfterValidator(lambda time: time if time.tzinfo else time.replace(tzinfo=UTC))]


class UsageQuery(ApiModel):
    start: UtcTime | None = Field(None, alias="from")
    """The start of the period, in UTC unless it has an offset.

    By default, the start of the calendar month in which the period ends.
    """
    end: UtcTime | None = Field(None, alias="to")
    """The end of the period, in UTC unless it has an offset. By default, now."""
    by: Literal["hour"] | None = None
    """Set to `hour` to get one entry for each hour instead of totals."""
    generation: NonNegativeInt | None = None
    """For admins, when an account id has been reused: which account's usage to read.

    The first account that had the id is 0. The default is the latest account.
    """

    def period(self, now: datetime) -> UsagePeriod:
        """Return the query's period, widened to whole hours and cut to the hours whose usage is still stored.

        By default the period ends now, and starts at the beginning of the month that contains its end.
        """
        if self.start and self.end and self.start > self.end:
            raise Invalid("from must not be later than to.")
        oldest = now - USAGE_RETENTION
        last = hour_of(min(max(self.end, oldest) - datetime.resolution, now) if self.end else now)
        first = hour_of(max(self.start or start_of_hour(last).replace(day=1, hour=0), oldest))
        return UsagePeriod(first=min(first, last + 1), end=last + 1, by_hour=self.by is not None)


class VersionUsage(ApiModel):
    function_id: UUID
    """The function's id."""
    function_version_id: UUID
    """The version's id."""
    hour: datetime | None = None
    """The start of the hour that this entry covers. It is present only with `by=hour`."""
    requests: int
    """The number of calls that the account made to the version. A call counts only if an instance responded to it."""
    gpu_seconds: float
    """The time for which the version's instances held GPUs, in seconds, multiplied by the number of GPUs."""
    input_tokens: int
    """The number of LLM prompt tokens in the account's calls."""
    output_tokens: int
    """The number of LLM tokens that were generated for the account's calls."""

    @classmethod
    def of(cls, line: UsageLine) -> Self:
        return cls(
            function_id=line.function_id,
            function_version_id=line.version_id,
            hour=start_of_hour(line.hour) if line.hour else None,
            requests=line.requests,
            gpu_seconds=round(line.gpu_seconds, 3),
            input_tokens=line.input_tokens,
            output_tokens=line.output_tokens,
        )


class TaskUsage(ApiModel):
    task_id: UUID
    """The task's id."""
    hour: datetime | None = None
    """The start of the hour that this entry covers. It is present only with `by=hour`."""
    gpu_seconds: float
    """The time for which the task held GPUs, in seconds, multiplied by the number of GPUs."""

    @classmethod
    def of(cls, line: UsageLine) -> Self:
        hour = start_of_hour(line.hour) if line.hour else None
        return cls(task_id=line.version_id, hour=hour, gpu_seconds=round(line.gpu_seconds, 3))


class UsageResponse(ApiModel):
    start: datetime = Field(serialization_alias="from")
    """The start of the first hour that was counted."""
    end: datetime = Field(serialization_alias="to")
    """The end of the last hour that this usage report covers."""
    usage: list[VersionUsage]
    """The usage of each function version."""
    tasks: list[TaskUsage]
    """The usage of each task."""

    @classmethod
    async def of(cls, period: UsagePeriod, lines: list[UsageLine]) -> Self:
        return cls(
            start=start_of_hour(period.first),
            end=start_of_hour(period.end),
            usage=[VersionUsage.of(line) async for line in paced(lines) if not line.is_task],
            tasks=[TaskUsage.of(line) async for line in paced(lines) if line.is_task],
        )
