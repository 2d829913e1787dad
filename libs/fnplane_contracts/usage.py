"""Hourly usage of accounts. `invocation` counts calls, `icms` counts GPU time, and `api` combines the two."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Self
from uuid import UUID

from pydantic import AwareDatetime, Field, model_validator

from fnplane_contracts.base import ApiModel
from fnplane_contracts.errors import Invalid

USAGE_RETENTION = timedelta(days=400)
HOUR = timedelta(hours=1)
MAX_USAGE_LINES = 100_000
USAGE_PATH = "/internal/v1/usage/{account}"
_EPOCH = datetime.fromtimestamp(0, UTC)
_Hour = Annotated[int, Field(ge=0, le=10**7)]


def hour_of(time: datetime) -> int:
    """Convert a time to the number of whole hours since the Unix epoch."""
    return (time - _EPOCH) // HOUR


def start_of_hour(hour: int) -> datetime:
    return _EPOCH + hour * HOUR


class UsagePeriod(ApiModel):
    """A range of hours to report usage for."""

    first: _Hour
    """The first hour to report usage for, in hours since 1970."""
    end: _Hour
    """The hour at which the usage period ends, in hours since 1970. This hour itself is not included."""
    by_hour: bool = False
    """Whether to report each hour separately."""
    generation: int = 0
    """The number of earlier accounts, now deleted, that had the same id as this account.

    Calls are recorded under this number, so that an account's usage excludes the calls of earlier accounts with its id.
    """
    since: AwareDatetime | None = None
    """When the previous account with this id was deleted. It is absent if the id was never used before.

    An instance that was placed on a cluster before this time belonged to the deleted account, so its GPU time is left
    out.
    """
    until: AwareDatetime | None = None
    """When the account whose usage is requested was deleted. Absent if it is the latest account with the id."""

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if not 0 <= self.end - self.first <= USAGE_RETENTION // HOUR + 1:
            raise ValueError(f"must run forwards, for at most {USAGE_RETENTION.days} days")
        return self

    def is_in_lifetime(self, time: datetime) -> bool:
        return (self.since is None or self.since <= time) and (self.until is None or time < self.until)


class UsageLine(ApiModel):
    """One account's calls, LLM tokens and GPU time for one function version or task."""

    function_id: UUID
    """The id of the function or task."""
    version_id: UUID
    """The id of the version. For a task, it is the task's id."""
    hour: int | None = None
    """The hour, in hours since 1970. Absent in a total for the whole period."""
    is_task: bool = False
    """Whether this usage is for a task rather than a function version."""
    shared: bool = False
    """Whether the function belongs to another account."""
    requests: int = 0
    """The number of calls that the account made to a function version, and that an instance responded to.

    The count covers one hour if `hour` is set. Otherwise it covers the whole period of the usage report.
    """
    input_tokens: int = 0
    """The number of LLM input tokens."""
    output_tokens: int = 0
    """The number of LLM output tokens."""
    gpu_seconds: float = 0
    """The GPU time, as the number of GPUs multiplied by seconds."""

    def __add__(self, other: "UsageLine") -> "UsageLine":
        return self.changed(
            requests=self.requests + other.requests,
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            gpu_seconds=self.gpu_seconds + other.gpu_seconds,
        )


class UsageTotals(dict[tuple[int | None, UUID], UsageLine]):
    """Running totals of usage: one total for each version, or for each version and hour if the usage is hourly."""

    def add(self, lines: Iterable[UsageLine]) -> None:
        for line in lines:
            key = line.hour, line.version_id
            self[key] = self[key] + line if key in self else line
            if len(self) > MAX_USAGE_LINES:
                raise Invalid(f"That is more than {MAX_USAGE_LINES} rows of usage. Ask for a shorter period.")


class UsageLines(ApiModel):
    """The usage that one service has recorded for an account: calls in `invocation`, or GPU time in `icms`."""

    lines: list[UsageLine]
    """The usage totals: one entry for each function version or, if requested, for each version and hour."""
