from datetime import UTC, datetime
from typing import Annotated, Literal, Self
from uuid import UUID

from pydantic import AfterValidator, Field, NonNegativeInt

from fnplane_core.errors import Invalid
from fnplane_core.usage import KEPT, Line, Period, hour_of, start_of
from fnplane_core.wire import Wire

Time = Annotated[datetime, AfterValidator(lambda time: time if time.tzinfo else time.replace(tzinfo=UTC))]


class Asked(Wire):
    start: Time | None = Field(None, alias="from")
    end: Time | None = Field(None, alias="to")
    by: Literal["hour"] | None = None
    generation: NonNegativeInt | None = None

    def period(self, now: datetime) -> Period:
        """The hours that it touches, as far as they are kept. By default it begins with the month in which it ends."""
        if self.start and self.end and self.start > self.end:
            raise Invalid("from must not be later than to.")
        oldest = now - KEPT
        last = hour_of(min(max(self.end, oldest) - datetime.resolution, now) if self.end else now)
        first = hour_of(max(self.start or start_of(last).replace(day=1, hour=0), oldest))
        return Period(first=min(first, last + 1), end=last + 1, by_hour=self.by is not None)


class VersionUsage(Wire):
    function_id: UUID
    function_version_id: UUID
    hour: datetime | None = None
    requests: int
    gpu_seconds: float
    input_tokens: int
    output_tokens: int

    @classmethod
    def of(cls, line: Line) -> Self:
        return cls(
            function_id=line.function_id,
            function_version_id=line.version_id,
            hour=start_of(line.hour) if line.hour else None,
            requests=line.requests,
            gpu_seconds=round(line.gpu_seconds, 3),
            input_tokens=line.input_tokens,
            output_tokens=line.output_tokens,
        )


class TaskUsage(Wire):
    task_id: UUID
    hour: datetime | None = None
    gpu_seconds: float

    @classmethod
    def of(cls, line: Line) -> Self:
        hour = start_of(line.hour) if line.hour else None
        return cls(task_id=line.version_id, hour=hour, gpu_seconds=round(line.gpu_seconds, 3))


class Usage(Wire):
    start: datetime = Field(serialization_alias="from")
    end: datetime = Field(serialization_alias="to")
    """The whole hours that were counted."""
    usage: list[VersionUsage]
    tasks: list[TaskUsage]

    @classmethod
    def of(cls, period: Period, lines: list[Line]) -> Self:
        return cls(
            start=start_of(period.first),
            end=start_of(period.end),
            usage=[VersionUsage.of(line) for line in lines if not line.is_task],
            tasks=[TaskUsage.of(line) for line in lines if line.is_task],
        )
