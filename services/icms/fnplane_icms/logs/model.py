"""The format of stored log lines, and the rules for merging and pruning logs.

Each line is stored as the JSON that readers receive. That JSON starts with a fixed-width timestamp, so lines can be
sorted without parsing them.
"""

from collections import Counter
from collections.abc import Container, Iterable
from datetime import UTC, datetime, timedelta
from heapq import merge
from typing import Protocol, TypeVar

from pydantic_core import to_json

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TIME_SLICE = slice(len('{"time":"'), len('{"time":"2000-01-01T00:00:00.000000Z'))
_MAX_ENDED_INSTANCES, _MAX_SOURCES_PER_INSTANCE = 20, 100

TOO_FAST_NOTICE = "Lines were dropped here, as they came faster than they can be sent."
TOO_OLD_NOTICE = "Earlier lines were dropped, as only the latest are kept."
TOO_SLOW_NOTICE = "{} lines were dropped here, as they were not read in time."
TOO_MUCH_NOTICE = "Earlier lines were dropped, as the response has reached its size limit."


class Log(Protocol):
    """The fields of an instance's log that are needed to format its lines as JSON and to delete old logs."""

    @property
    def instance_id(self) -> str: ...
    @property
    def source(self) -> str: ...
    @property
    def written_at(self) -> datetime: ...


L = TypeVar("L", bound=Log)


def format_time(time: datetime) -> str:
    return max(time, _EPOCH).astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def time_of(line: bytes) -> bytes:
    return line[_TIME_SLICE]


def render(log: Log, microseconds: int, text: str | None) -> bytes:
    """Return one log line as JSON. If `text` is None, the line is a notice that the agent dropped some lines."""
    time = format_time(_EPOCH + timedelta(microseconds=microseconds))
    return _notice(log, time, TOO_FAST_NOTICE) if text is None else _line(log, time, text)


def notice_before(line: bytes, log: Log, text: str) -> bytes:
    """Return a log line that reports that lines were dropped. It has the same timestamp as `line`."""
    return _notice(log, time_of(line).decode(), text)


def merge_by_time(*logs: Iterable[bytes]) -> list[bytes]:
    """Merge logs by timestamp. Lines within one log keep their order, even if its clock was set back."""
    return list(merge(*logs, key=time_of))


def logs_to_prune(logs: Iterable[L], live: Container[str]) -> list[L]:
    """Return the logs to delete. `live` holds the ids of the instances that have not ended.

    Two limits apply. Of the ended instances, only the 20 that wrote most recently keep their logs. Also, any instance
    keeps at most 100 logs, those that were written most recently. That can matter because an instance has a separate
    log for each of its containers.
    """
    ended, sources, pruned = set[str](), Counter[str](), []
    for log in sorted(logs, key=lambda log: log.written_at, reverse=True):
        if log.instance_id not in live and len(ended) < _MAX_ENDED_INSTANCES:
            ended.add(log.instance_id)
        sources[log.instance_id] += 1
        if sources[log.instance_id] > _MAX_SOURCES_PER_INSTANCE or not (
            log.instance_id in live or log.instance_id in ended
        ):
            pruned.append(log)
    return pruned


def _notice(log: Log, time: str, text: str) -> bytes:
    return _line(log, time, f"[fnplane] {text}", dropped=True)


def _line(log: Log, time: str, text: str, **extra_fields: object) -> bytes:
    """Encode one line as JSON. Non-ASCII characters are escaped, because some clients treat U+2028 as a line break."""
    source = {"source": log.source} if log.source else {}
    return (
        to_json(
            {"time": time, "instanceId": log.instance_id, **source, "line": text, **extra_fields}, ensure_ascii=True
        )
        + b"\n"
    )
