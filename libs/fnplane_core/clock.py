"""Wall-clock time, as something that can be passed in."""

from collections.abc import Callable
from datetime import UTC, datetime

Clock = Callable[[], datetime]


def utc_now() -> datetime:
    return as_stored(datetime.now(UTC))


def as_stored(time: datetime) -> datetime:
    """In UTC and to the millisecond, which is what every store can keep."""
    return time.astimezone(UTC).replace(microsecond=time.microsecond // 1000 * 1000)
