"""The stored records of tasks and their results, and an index of all tasks that a background loop scans."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from uuid import UUID

from pydantic import JsonValue
from sqlmodel import Field

from fnplane_contracts.base import ExtensibleModel
from fnplane_contracts.enums import CaseInsensitiveEnum
from fnplane_contracts.errors import NotFound
from fnplane_contracts.task_definition import TaskDefinition
from fnplane_contracts.task_reports import TaskProgress
from fnplane_core.store import BUCKETS, CachedProjection, Keyspace, Record, bucket_of

NEVER = datetime(9999, 1, 1, tzinfo=UTC)


class TaskStatus(CaseInsensitiveEnum):
    """The status of a task. Every status but QUEUED, LAUNCHED and RUNNING is final."""

    QUEUED = "QUEUED"
    LAUNCHED = "LAUNCHED"
    RUNNING = "RUNNING"
    COMPLETED = "COMPLETED"
    ERRORED = "ERRORED"
    CANCELED = "CANCELED"
    EXCEEDED_MAX_QUEUED_DURATION = "EXCEEDED_MAX_QUEUED_DURATION"
    EXCEEDED_MAX_RUNTIME_DURATION = "EXCEEDED_MAX_RUNTIME_DURATION"

    @property
    def is_final(self) -> bool:
        return self not in (TaskStatus.QUEUED, TaskStatus.LAUNCHED, TaskStatus.RUNNING)


class StatusChange(ExtensibleModel):
    """One change of a task's status, which users see as an event."""

    status: TaskStatus
    at: datetime
    error: str | None = None


class StatusTimer(ExtensibleModel):
    """The saved measurement of how long a task has had its current status. The `timers` module maintains it."""

    changes: int | None = None
    """How many times the task's status had changed when this timer started. None if it has not started.

    The timer measures how long the task has had one status. If the task's count of changes is now higher, the timer
    belongs to an earlier status and does not apply.
    """
    seconds: float = 0
    """How many seconds the task had spent in its status when this timer was saved."""
    boot: str = ""
    """The kernel boot id of the machine that saved this record.

    The monotonic time in `started` is valid only on a machine with the same boot id.
    """
    started: float = 0
    """When the timer started, as a reading of a machine's monotonic clock.

    The reading is meaningful only on that machine, until it reboots. The field `boot` holds the machine's boot id.
    """


class Task(Record):
    """A stored task. Its status, its events and its count of results are in one row, so that they change atomically."""

    table_name = "task"
    partition_key = ("account",)
    clustering_key = ("id",)

    account: str
    id: UUID
    definition: TaskDefinition
    created_at: datetime
    updated_at: datetime | None = None
    changes: list[StatusChange] = Field(default_factory=list)
    waiting: str | None = None
    """Why the task has no running instance yet."""
    heard_at: datetime | None = None
    """When the task's worker last reported. Reports after the task has ended do not count."""
    latest: TaskProgress | None = None
    """The latest progress report, without its metadata."""
    results: int = 0
    """How many results (recorded progress steps, with any output files) the task has.

    Each result is a separate row with a `number`, counted from 0. Users see a row only if its `number` is below this
    count, so a result becomes visible when this count is increased.
    """
    secret_names: list[str] = Field(default_factory=list)
    secrets_revision: int = 0
    timer: StatusTimer | None = None
    has_exited: bool = False
    """Whether the task's program has exited, after which the runtime limit no longer applies."""
    awaits_files: bool = False
    """Whether the task has ended, but its instance may still be uploading the task's output files."""
    has_unstored_files: bool = False
    storage_error: str | None = None

    @property
    def status(self) -> TaskStatus:
        return self.changes[-1].status if self.changes else TaskStatus.QUEUED

    @property
    def results_pending(self) -> bool:
        """Whether the task may still add results (recorded progress steps, with any output files).

        This is true until the task has ended and its instance can upload no more files.
        """
        return self.awaits_files or not self.status.is_final

    @property
    def secrets_path(self) -> str:
        return secrets_path(self.id)


def secrets_path(task_id: UUID) -> str:
    return f"tasks/{task_id}/secrets"


class TaskResult(Record):
    """One result of a task: a progress report from the task, with any output files that were uploaded for it.

    Adding a result takes two writes. This row is written first, and then the count in `Task.results` is increased.
    Users see the result only after the second write.
    """

    table_name = "task_result"
    partition_key = ("task_id",)
    clustering_key = ("number",)

    task_id: UUID
    number: int
    id: UUID
    name: str
    facts: dict[str, JsonValue]
    """The result's metadata, including `percentComplete`."""
    has_archive: bool = False
    as_of: int = 0
    digest: str = ""
    part: int = 1
    created_at: datetime


class TaskIndexEntry(Record):
    """An entry in the index of all tasks, which the background loop scans for tasks that need work.

    The entry is written before the task's other data, and is deleted after that data. Whatever a crash leaves of a task
    can therefore be found and cleaned up.
    """

    table_name = "errand"
    partition_key = ("bucket",)
    clustering_key = ("task_id",)

    bucket: int
    task_id: UUID
    account: str
    since: datetime
    """When the task was created."""
    rests_until: datetime | None = None
    """When the task expires. The background loop skips the task until then, unless a user deletes it.

    This is None until the task has ended and its instance can upload no more files.
    """
    kept_since: datetime | None = None
    """When the task ended, if the task is being kept past its normal expiry time. Otherwise None.

    A task is kept in this way because it has stored output files, and its `rests_until` is then `NEVER`. If a retention
    period is configured, the task is deleted when that period has passed since it ended.
    """
    erasing: bool = False
    """Whether a user has deleted the task, so that its remaining data must be removed."""

    def has_expired(self, now: datetime, retention: timedelta | None) -> bool:
        if self.kept_since and retention is not None:
            return self.kept_since + retention <= now
        return self.rests_until is not None and self.rests_until <= now


class TaskStore:
    """The database tables that hold tasks, their results, and an index of all accounts' tasks."""

    def __init__(self, keyspace: Keyspace) -> None:
        self.tasks = keyspace.table(Task)
        self.results = keyspace.table(TaskResult)
        self.index = keyspace.table(TaskIndexEntry)
        self._index_cache = CachedProjection(self.index, lambda entry: entry)

    async def get(self, account: str, id: UUID) -> Task:
        return _require_task(await self.tasks.get(account, id), id)

    async def update(self, account: str, id: UUID, change: Callable[[Task], Task]) -> Task:
        """Apply `change` to the stored task atomically and return the result, or raise NotFound."""
        return await self.tasks.update((account, id), lambda task: change(_require_task(task, id)))

    async def results_of(self, task: Task) -> list[TaskResult]:
        """Return the results of a task that users may see.

        Adding a result takes two writes: first the result's own row, then the task's count of results (`task.results`).
        A row that this count does not include yet is left out, because it is still being added or its addition failed.
        """
        return [result for result in await self.results.list(task.id) if result.number < task.results]

    async def get_index_entry(self, task_id: UUID) -> TaskIndexEntry | None:
        return await self.index.get(bucket_of(task_id), task_id)

    async def due_task_ids(self, now: datetime, retention: timedelta | None) -> list[UUID]:
        """Return the ids of the tasks that the background loop must process.

        Those are the tasks that are active, are past their retention period, or are being deleted.
        """
        entries = await self._index_cache.list((bucket,) for bucket in BUCKETS)
        return [
            entry.task_id
            for entry in entries
            if entry.erasing or entry.rests_until is None or entry.has_expired(now, retention)
        ]


def _require_task(task: Task | None, id: UUID) -> Task:
    if task is None:
        raise NotFound(f"There is no task {id}.")
    return task
