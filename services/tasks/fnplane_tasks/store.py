"""Tasks, their results, and the index by which the loop finds them."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from uuid import UUID

from pydantic import JsonValue
from sqlmodel import Field

from fnplane_core.clients.tasks import Progress
from fnplane_core.errors import NotFound
from fnplane_core.store import BUCKETS, Digest, Keyspace, Record, bucket_of
from fnplane_core.wire import Choice, Document
from fnplane_tasks.definition import Definition

NEVER = datetime(9999, 1, 1, tzinfo=UTC)


class Status(Choice):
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
        return self not in (Status.QUEUED, Status.LAUNCHED, Status.RUNNING)


class Change(Document):
    status: Status
    at: datetime
    error: str | None = None


class Timer(Document):
    """How long a task has had its status. See `timers`."""

    changes: int | None = None
    """How many changes of status the task had had when this was started. None before its first start."""
    seconds: float = 0
    boot: str = ""
    started: float = 0
    """On the monotonic clock of that boot."""


class Task(Record):
    """Its status, its events and the count of its results are one row, so that they change together."""

    partition_key = ("account",)
    clustering_key = ("id",)

    account: str
    id: UUID
    definition: Definition
    created_at: datetime
    updated_at: datetime | None = None
    changes: list[Change] = Field(default_factory=list)
    waiting: str | None = None
    """Why it has no GPUs yet."""
    heard_at: datetime | None = None
    latest: Progress | None = None
    results: int = 0
    secret_names: list[str] = Field(default_factory=list)
    secrets_revision: int = 0
    timer: Timer | None = None
    has_exited: bool = False
    awaits_files: bool = False
    """It has ended, and its instance is still there to store what it wrote."""
    has_unstored_files: bool = False
    storage_error: str | None = None

    @property
    def status(self) -> Status:
        return self.changes[-1].status if self.changes else Status.QUEUED

    @property
    def results_pending(self) -> bool:
        return self.awaits_files or not self.status.is_final

    @property
    def secrets_path(self) -> str:
        return secrets_path(self.id)


def secrets_path(task_id: UUID) -> str:
    return f"tasks/{task_id}/secrets"


class TaskResult(Record):
    """Written once, before its task counts it. It is shown only when it has been counted."""

    partition_key = ("task_id",)
    clustering_key = ("number",)

    task_id: UUID
    number: int
    id: UUID
    name: str
    facts: dict[str, JsonValue]
    has_archive: bool = False
    as_of: int = 0
    digest: str = ""
    part: int = 1
    created_at: datetime


class Errand(Record):
    """Written before all else of a task and removed after it, so that whatever a crash leaves is found."""

    partition_key = ("bucket",)
    clustering_key = ("task_id",)

    bucket: int
    task_id: UUID
    account: str
    since: datetime
    rests_until: datetime | None = None
    """Set once the task has ended and its instance is gone: when it expires."""
    kept_since: datetime | None = None
    """The task's end, if it has expired and is kept for its files. It then rests until `NEVER`."""
    erasing: bool = False

    def has_expired(self, now: datetime, retention: timedelta | None) -> bool:
        if self.kept_since and retention is not None:
            return self.kept_since + retention <= now
        return self.rests_until is not None and self.rests_until <= now


class TaskStore:
    def __init__(self, keyspace: Keyspace) -> None:
        self.tasks = keyspace.table(Task)
        self.results = keyspace.table(TaskResult)
        self.errands = keyspace.table(Errand)
        self._all_errands = Digest(self.errands, lambda errand: errand)

    async def get(self, account: str, id: UUID) -> Task:
        return _found(await self.tasks.get(account, id), id)

    async def change(self, account: str, id: UUID, change: Callable[[Task], Task]) -> Task:
        return await self.tasks.update((account, id), lambda task: change(_found(task, id)))

    async def results_of(self, task: Task) -> list[TaskResult]:
        return [result for result in await self.results.list(task.id) if result.number < task.results]

    async def errand(self, task_id: UUID) -> Errand | None:
        return await self.errands.get(bucket_of(task_id), task_id)

    async def due(self, now: datetime, retention: timedelta | None) -> list[UUID]:
        errands = await self._all_errands.list((bucket,) for bucket in BUCKETS)
        return [it.task_id for it in errands if it.erasing or it.rests_until is None or it.has_expired(now, retention)]


def _found(task: Task | None, id: UUID) -> Task:
    if task is None:
        raise NotFound(f"There is no task {id}.")
    return task
