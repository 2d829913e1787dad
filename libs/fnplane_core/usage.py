"""What accounts use, by the hour. `invocation` counts calls, `icms` counts GPUs, and `api` adds the two up."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Self
from uuid import UUID

from pydantic import AwareDatetime, Field, model_validator

from fnplane_core.errors import Invalid
from fnplane_core.wire import Wire

KEPT = timedelta(days=400)
HOUR = timedelta(hours=1)
MOST_LINES = 100_000
_EPOCH = datetime.fromtimestamp(0, UTC)
_Hour = Annotated[int, Field(ge=0, le=10**7)]


def hour_of(time: datetime) -> int:
    return (time - _EPOCH) // HOUR


def start_of(hour: int) -> datetime:
    return _EPOCH + hour * HOUR


class Period(Wire):
    """The hours from `first` up to `end`, which is not among them."""

    first: _Hour
    end: _Hour
    by_hour: bool = False
    generation: int = 0
    """Which of the accounts that have had the id. Calls are counted by this number."""
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None
    """That account's lifetime. GPU time counts for the account in whose lifetime its instance was placed."""

    @model_validator(mode="after")
    def _is_bounded(self) -> Self:
        if not 0 <= self.end - self.first <= KEPT // HOUR + 1:
            raise ValueError(f"must run forwards, for at most {KEPT.days} days")
        return self

    def is_in_lifetime(self, time: datetime) -> bool:
        return (self.since is None or self.since <= time) and (self.until is None or time < self.until)


class Line(Wire):
    """What one account has used of one version. A task's id stands for both ids."""

    function_id: UUID
    version_id: UUID
    hour: int | None = None
    is_task: bool = False
    shared: bool = False
    """The function is another account's."""
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    gpu_seconds: float = 0

    def __add__(self, other: "Line") -> "Line":
        return self.changed(
            requests=self.requests + other.requests,
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            gpu_seconds=self.gpu_seconds + other.gpu_seconds,
        )


class Totals(dict[tuple[int | None, UUID], Line]):
    """One line for each version and, where lines have one, hour."""

    def add(self, lines: Iterable[Line]) -> None:
        for line in lines:
            key = line.hour, line.version_id
            self[key] = self[key] + line if key in self else line
            if len(self) > MOST_LINES:
                raise Invalid(f"That is more than {MOST_LINES} rows of usage. Ask for a shorter period.")
