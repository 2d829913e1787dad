"""The reports that a task's worker sends to the `tasks` service.

The worker is fnplane's helper that runs beside the task's program. These models must stay compatible with the workers
of the previous release.
"""

from typing import Annotated
from uuid import UUID

from pydantic import Field, JsonValue

from fnplane_contracts.base import ApiModel, Integer, Text

TASK_WORKER_PATH = "/v1/nvct/worker"
MAX_PROGRESS_BYTES = 64 * 1024

Percent = Annotated[int, Field(ge=0, le=100)]


class TaskProgress(ApiModel):
    """A task's progress, and the result that it has produced at that point."""

    percent: Percent
    """How much of the task is done, in percent."""
    name: Annotated[Text, Field(max_length=256)] = ""
    """The name of the result."""
    metadata: dict[str, JsonValue] = Field(default_factory=dict)
    """The metadata that the task attached to its progress."""
    archive: UUID | None = None
    """The id of the archive that was uploaded with the result's files."""
    as_of: Integer = 0
    """The time of the latest change to any file in the archive, in nanoseconds since 1970.

    Only workers of fnplane 0.1 send it.
    """
    digest: Annotated[Text, Field(max_length=64)] = ""
    """A hash that identifies the archived files and their state when the archive was made."""
    part: Annotated[Integer, Field(ge=1)] = 1
    """The number of this archive within its result. A result that is too large for one archive is split into parts."""
    is_rest: bool = False
    """Whether this is the final upload of leftover files, which none of the task's progress reports named.

    If so, `percent` was not reported by the task, and is ignored.
    """


class TaskReport(ApiModel):
    """A worker's report on its task. A report with no field set is only a heartbeat."""

    progress: TaskProgress | None = None
    """The task's new progress, if there is any."""
    problem: Annotated[Text, Field(max_length=1000)] | None = None
    """An error that the worker found. Reporting one ends the task with the status ERRORED."""
    lingers: bool = False
    """True if the task has completed but its instance stays up. This marks the task as COMPLETED.

    The instance stays up because the task's program is still running, or because its files cannot be stored yet.
    """
    has_exited: bool = False
    """Whether the task's program has exited.

    The task's run time stops counting at that point, even if its files take longer to store.
    """
    has_unstored_files: bool | None = None
    """Whether the task may have result files that are not stored yet.

    A worker that uploads files sends true when it starts, and false after it has stored the last file.
    """
    storage_error: Annotated[Text, Field(max_length=1000)] | None = None
    """Why the task's files cannot be stored right now."""


class TaskReportAck(ApiModel):
    """The response to a worker's report, with the task's current state."""

    is_final: bool
    """Whether the task has reached a final status."""
    is_deleted: bool = False
    """Whether the task was deleted. The worker keeps trying to store the task's files unless this is true."""
    latest: TaskProgress | None = None
    """The latest recorded progress, without its metadata."""
    uploaded: dict[str, int] = Field(default_factory=dict)
    """For each result name, the time of the latest file change in its stored archive, in nanoseconds since 1970.

    It is sent to a worker that is starting, so that the worker can skip files that are already stored.
    """
    digests: list[str] = Field(default_factory=list)
    """The digests of the archives that are already stored.

    They are sent to a worker that is starting, so that it does not upload those archives again.
    """
    recorded: UUID | None = None
    """The id of the archive that the worker's report named, if that archive is now saved as one of the task's results.
    """
    most_bytes: int | None = None
    """The maximum size of one archive, in bytes."""
