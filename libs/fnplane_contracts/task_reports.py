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
    """A task's progress, and its result at that point: a name, metadata and any uploaded archive of files."""

    percent: Percent
    """How much of the task is done, in percent."""
    name: Annotated[Text, Field(max_length=256)] = ""
    """The name that the task gave to this progress report.

    The report is stored as one of the task's results, under this name. If the result has files, its id is appended to
    the name.
    """
    metadata: dict[str, JsonValue] = Field(default_factory=dict)
    """The metadata that the task attached to its progress."""
    archive: UUID | None = None
    """The id of the uploaded zip archive that holds the task's output files, if there is one."""
    as_of: Integer = 0
    """When any of the files in the uploaded archive was last modified, in nanoseconds since 1970.

    Only the task workers of fnplane 0.1 send this field.
    """
    digest: Annotated[Text, Field(max_length=64)] = ""
    """A hash of the paths, inodes, sizes and timestamps of the files in the uploaded archive.

    A worker compares such hashes to skip files that are already stored and have not changed since.
    """
    part: Annotated[Integer, Field(ge=1)] = 1
    """Which part of a task's result this upload is, counting from 1.

    A result is a set of output files, which is uploaded as an archive. If the files are too large for one archive, they
    are split over several, called parts.
    """
    is_rest: bool = False
    """Whether this report is for the task's final upload, of the output files that were not yet stored.

    The worker makes that upload by itself when the task ends. The task has reported no new progress, so the report's
    `percent` is ignored.
    """


class TaskReport(ApiModel):
    """A worker's report on its task. A report with no field set is only a heartbeat."""

    progress: TaskProgress | None = None
    """The task's new progress, if any.

    It is ignored if the same report says that the task has failed (`problem`) or has finished its work (`lingers`).
    """
    problem: Annotated[Text, Field(max_length=1000)] | None = None
    """An error that the worker found. Reporting one ends the task with the status ERRORED."""
    lingers: bool = False
    """True if the task has finished its work, although its instance has not exited yet.

    The instance stays up because the task's program is still running, or because its output files cannot be stored yet.
    The `tasks` service then marks the task as COMPLETED without waiting for the exit.
    """
    has_exited: bool = False
    """Whether the task's program has exited.

    The worker may still be uploading the task's output files, but that time does not count towards the task's maximum
    runtime.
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
    """Whether the task was deleted.

    If so, the worker gives up uploading the task's output files. Otherwise it keeps retrying, even if the task has
    ended.
    """
    latest: TaskProgress | None = None
    """The latest recorded progress, without its metadata."""
    uploaded: dict[str, int] = Field(default_factory=dict)
    """The task's stored results (named archives of output files), so that a worker that is starting can skip them.

    Each key is a result's name. The value is 0 unless a worker of fnplane 0.1 uploaded the archive. In that case it is
    the latest modification time of the archive's files, in nanoseconds since 1970. Current workers use only the names.
    """
    digests: list[str] = Field(default_factory=list)
    """The digests of the archives of output files that are already stored for the task.

    They are sent to a worker that is starting, so that it does not upload those archives again.
    """
    recorded: UUID | None = None
    """Confirms that an uploaded archive of output files is now saved as one of the task's results.

    The value is the archive id that the worker gave in its report. It is absent if no archive was saved.
    """
    most_bytes: int | None = None
    """The maximum size, in bytes, of one uploaded archive of a task's output files."""
