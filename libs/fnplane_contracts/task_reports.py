"""The reports that a task's worker sends to `tasks`. They must stay compatible with the previous release's workers."""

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
    """Sent by 0.1 workers: the latest change time of a file in the archive, in nanoseconds since 1970."""
    digest: Annotated[Text, Field(max_length=64)] = ""
    """A digest that identifies the archive's files as they were when archived."""
    part: Annotated[Integer, Field(ge=1)] = 1
    """The archive's part number. Files that do not fit in one archive continue in the next part."""
    is_rest: bool = False
    """Whether the archive holds leftover files that no report named. If so, the task did not report `percent`."""


class TaskReport(ApiModel):
    """A worker's report on its task. A report with no field set is only a heartbeat."""

    progress: TaskProgress | None = None
    """The task's new progress, if there is any."""
    problem: Annotated[Text, Field(max_length=1000)] | None = None
    """An error that the worker found. Reporting one ends the task with the status ERRORED."""
    lingers: bool = False
    """Whether a complete task's instance stays, because its program still runs or its files cannot be stored."""
    has_exited: bool = False
    """Whether the task's program has exited. That ends its run time, however long its files take to store."""
    has_unstored_files: bool | None = None
    """True when a worker that uploads files starts, and false once it has stored the last file."""
    storage_error: Annotated[Text, Field(max_length=1000)] | None = None
    """Why the task's files cannot be stored right now."""


class TaskReportAck(ApiModel):
    """The response to a worker's report, with the task's current state."""

    is_final: bool
    """Whether the task has reached a final status."""
    is_deleted: bool = False
    """Whether the task was deleted. Only then may the worker give up storing its files."""
    latest: TaskProgress | None = None
    """The latest recorded progress, without its metadata."""
    uploaded: dict[str, int] = Field(default_factory=dict)
    """For a worker that is starting: the `asOf` of the latest archive, by result name."""
    digests: list[str] = Field(default_factory=list)
    """For a worker that is starting: the digests of the stored archives."""
    recorded: UUID | None = None
    """The id of the reported archive, if it is now among the task's results."""
    most_bytes: int | None = None
    """The maximum size of one archive, in bytes."""
