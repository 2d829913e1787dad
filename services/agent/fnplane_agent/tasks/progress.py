"""Reads and validates the progress file that a task writes."""

import asyncio
import json
import math
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from datetime import timedelta
from typing import Annotated
from uuid import UUID

from pydantic import AwareDatetime, Field, JsonValue, ValidationError

from fnplane_contracts.base import ApiModel, Text, iso_duration
from fnplane_contracts.task_reports import MAX_PROGRESS_BYTES, TaskProgress
from fnplane_relay.worker.outputs import open_output

FILE_NAME = "progress"
POLL_SECONDS = 0.05

_PARTIAL_WRITE_SECONDS = 1


class InvalidProgress(Exception):
    """A task's progress file breaks a rule. The message names the rule, and never quotes the file's content."""


class TaskProgressFile(ApiModel):
    """The JSON content of a task's progress file."""

    percent_complete: Annotated[int, Field(ge=0, le=100, strict=True)]
    last_updated_at: AwareDatetime
    task_id: str = ""
    name: Annotated[Text, Field(max_length=256)] = ""
    metadata: dict[str, JsonValue] = Field(default_factory=dict)

    @property
    def progress(self) -> TaskProgress:
        return TaskProgress(percent=self.percent_complete, name=self.name, metadata=self.metadata)


async def follow(
    directory: str, task_id: UUID, timeout: timedelta, has_exited: Callable[[], bool]
) -> AsyncIterator[TaskProgressFile]:
    """Poll the file in which a task reports its progress, and yield the parsed content when progress changes.

    A change means a new value of the `name` or `percentComplete` field. Polling ends when the task exits. It is not an
    error if the task never writes the file.

    Raises `InvalidProgress` if the file stays invalid, or if the task is below 100% and the file's `lastUpdatedAt`
    field keeps the same value for longer than `timeout`. Neither check applies while the disk is full. The value of
    `lastUpdatedAt` is never compared with the system clock, because the clock may jump.
    """
    latest: TaskProgressFile | None = None
    seen, is_last = None, False
    invalid_since, updated_at = math.inf, time.monotonic()
    while not is_last:
        is_last, now, previous = has_exited(), time.monotonic(), latest
        try:
            if (text := read(directory)) is not None and text != seen:
                seen, latest = text, parse(text, task_id)
            invalid_since = math.inf
        except InvalidProgress:
            invalid_since = math.inf if _is_disk_full(directory) else min(invalid_since, now)
            if now - invalid_since >= (0 if is_last else _PARTIAL_WRITE_SECONDS):
                raise
        if latest is None or previous is None or latest.last_updated_at != previous.last_updated_at:
            updated_at = now
        elif latest.percent_complete < 100 and not is_last and now - updated_at > timeout.total_seconds():
            if not _is_disk_full(directory):
                raise InvalidProgress(f"lastUpdatedAt has not changed for {iso_duration(timeout)}")
            updated_at = now
        if latest and (
            previous is None or (latest.name, latest.percent_complete) != (previous.name, previous.percent_complete)
        ):
            yield latest
        await asyncio.sleep(0 if is_last else POLL_SECONDS)


def _is_disk_full(directory: str) -> bool:
    """Return whether the disk that holds `directory` is out of bytes or inodes.

    A task cannot update its progress file on a full disk. The caller uses this to avoid failing a task for an invalid
    or outdated progress file in that case.
    """
    with suppress(OSError):
        disk = os.statvfs(directory)
        return bool((disk.f_blocks and not disk.f_bavail) or (disk.f_files and not disk.f_favail))
    return False


def read(directory: str) -> bytes | None:
    """Return the bytes of a task's progress file, or None if there is no such file.

    Reading stops one byte past the size limit, which is enough for the caller to see that a file is too large.
    """
    try:
        with open_output(directory, FILE_NAME) as file:
            return file.read(MAX_PROGRESS_BYTES + 1)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InvalidProgress(f"it cannot be read ({error.strerror})") from error


def parse(text: bytes, task_id: UUID) -> TaskProgressFile:
    """Parse and validate the content of a task's progress file. Raises `InvalidProgress`."""
    if len(text) > MAX_PROGRESS_BYTES:
        raise InvalidProgress(f"it is larger than {MAX_PROGRESS_BYTES} bytes")
    try:
        progress_file = TaskProgressFile.model_validate_json(
            json.dumps(json.loads(text, parse_constant=_finite_or_none, parse_float=_finite_or_none))
        )
    except ValidationError as error:
        first = error.errors()[0]
        raise InvalidProgress(": ".join([*map(str, first["loc"][:1]), first["msg"]])) from None
    except (ValueError, RecursionError) as error:
        raise InvalidProgress(f"it is not JSON ({error})") from None
    if progress_file.task_id.lower() not in ("", str(task_id)):
        raise InvalidProgress("taskId is not this task's")
    if progress_file.name and progress_file.percent_complete == 0:
        raise InvalidProgress("percentComplete must be at least 1 once there is a name")
    return progress_file


def _finite_or_none(text: str) -> float | None:
    """Parse a number from a task's progress file, and return None in place of NaN or infinity.

    JSON does not allow those values, but a Python task may write them, for example when a training loss diverges.
    """
    return number if math.isfinite(number := float(text)) else None
