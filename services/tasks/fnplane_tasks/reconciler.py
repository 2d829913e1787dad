"""The background loop that has the `icms` service run each unfinished task, and deletes expired tasks."""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from uuid import UUID

from fnplane_contracts.errors import NotFound, Unavailable
from fnplane_contracts.fleet import WorkloadSpec
from fnplane_contracts.images import by_digest
from fnplane_contracts.launches import TaskLaunch, TaskOptions
from fnplane_contracts.workloads import Placement
from fnplane_core.clients.api import AccountsClient, TelemetriesClient
from fnplane_core.clients.ess import EssClient
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.clock import Clock
from fnplane_core.loops import Reconciler
from fnplane_core.store.expiry import ExpiryClock
from fnplane_core.store.quota import Quota
from fnplane_tasks import lifecycle
from fnplane_tasks.archives import ResultArchives
from fnplane_tasks.store import NEVER, Task, TaskIndexEntry, TaskStore, secrets_path
from fnplane_tasks.timers import StatusTimers

_RESYNC_SECONDS = 30
_REQUEUE_NOW = 0.0
_ORPHAN_GRACE = timedelta(minutes=5)
_DEFAULT_RETENTION = timedelta(days=7)


@dataclass
class TaskReconciler:
    """Drives each task through its life, in the background.

    It asks the `icms` service to start the task's instance, and follows the instance's state. It has the instance
    stopped when the task ends, and deletes the task when the task expires.
    """

    store: TaskStore
    quota: Quota
    archives: ResultArchives
    accounts: AccountsClient
    icms: IcmsClient
    ess: EssClient
    telemetries: TelemetriesClient
    retention: timedelta | None
    """How long a task is kept after it ends.

    If None, a task with stored files is kept until a user deletes it, and any other task is kept for 7 days.
    """
    clock: Clock
    _expiry_clock: ExpiryClock = field(default_factory=ExpiryClock)
    _timers: StatusTimers = field(default_factory=StatusTimers)

    @cached_property
    def loop(self) -> Reconciler[UUID]:
        return Reconciler("Running tasks", self.reconcile, self._due_task_ids, every=_RESYNC_SECONDS)

    async def reconcile(self, task_id: UUID) -> float | None:
        """Do whatever a task needs next: start it, update its status, stop it or delete it.

        Return the seconds after which to call this again, or None to wait for a change or the next periodic check.
        """
        try:
            return await self._reconcile(task_id)
        except Unavailable:
            self._timers.interrupt(task_id)
            raise

    async def _reconcile(self, task_id: UUID) -> float | None:
        entry, now = await self.store.get_index_entry(task_id), self._expiry_clock.now()
        if entry is None:
            return None
        task = await self.store.tasks.get(entry.account, task_id)
        if entry.erasing or (task is None and now - entry.since > _ORPHAN_GRACE):
            await self.erase(entry)
        elif task and not task.status.is_final:
            return await self._sync_workload(task)
        elif task and (entry.rests_until is None or task.awaits_files):
            return await self._stop(task, entry)
        elif task and entry.has_expired(now, self.retention):
            await self._expire(task, entry)
        return None

    async def erase(self, entry: TaskIndexEntry) -> None:
        """Delete a task with its instance, secrets and results, and remove it from the index of all tasks.

        This is idempotent.
        """
        id = entry.task_id
        await self.store.tasks.discard(entry.account, id)
        await self._release_quota_and_secrets(entry)
        await self.icms.remove_workload(id, id)
        await self.telemetries.release(entry.account, id)
        await self.archives.remove(entry.account, id)
        for result in await self.store.results.list(id):
            await self.store.results.delete(result)
        await self.store.index.discard(entry.bucket, id)

    async def _due_task_ids(self) -> list[UUID]:
        self._timers.keep_only(due := await self.store.due_task_ids(self._expiry_clock.now(), self.retention))
        return due

    async def _stop(self, task: Task, entry: TaskIndexEntry) -> float | None:
        """Stop an ended task's instance, and set the time at which the task expires and may be deleted.

        If the task uploads files, that time is set only after the instance is gone.
        """
        await self.icms.remove_workload(task.id, task.id)
        if task.definition.telemetries:
            await self.telemetries.release(task.account, task.id)
        if task.awaits_files:
            if any(workload.instances for workload in await self.icms.fleet(task.id)):
                return None  # `icms` sends a notification when the instance has ended.
            await self.store.tasks.replace(lifecycle.mark_instance_gone(task))
            return _REQUEUE_NOW
        rests_until = task.changes[-1].at + (_DEFAULT_RETENTION if self.retention is None else self.retention)
        await self.store.index.replace(entry.changed(rests_until=rests_until))
        return None

    async def _expire(self, task: Task, entry: TaskIndexEntry) -> None:
        """Handle an ended task whose expiry time has come: delete it, or keep it for the sake of its output files.

        A task with stored files is kept, unless a retention period is configured and has passed. A kept task stops
        counting against its account's quota. Its secrets are deleted, and so are any uploaded archives that were never
        recorded as its results.
        """
        retained = entry.changed(rests_until=NEVER, kept_since=task.changes[-1].at)
        archive_ids = {result.id for result in await self.store.results_of(task) if result.has_archive}
        if archive_ids and not retained.has_expired(self._expiry_clock.now(), self.retention):
            await self._release_quota_and_secrets(entry)
            await self.archives.remove_orphans(task.account, task.id, archive_ids)
            await self.store.index.replace(retained)
        else:
            await self.erase(entry)

    async def _release_quota_and_secrets(self, entry: TaskIndexEntry) -> None:
        """Stop counting a task against its account's quota, and delete its secrets."""
        await self.quota.release(entry.account, str(entry.task_id))
        with suppress(NotFound):
            await self.ess.delete(secrets_path(entry.task_id))

    async def _sync_workload(self, task: Task) -> float | None:
        """Ask the `icms` service to run a task that has not ended, if necessary, and update the task's status.

        The status is derived from the state of the task's instance. If the task has exceeded its time limit, this
        method ends it.
        """
        # `icms` remembers that an ended task's workload was removed and ignores a late put, so a task never runs twice.
        workload = next(iter(await self.icms.fleet(task.id)), None)
        # `api` is called only until the workload exists, so that a running task is still tracked while `api` is down.
        generation = (
            workload.spec.launch.account_generation if workload else await self.accounts.generation(task.account)
        )
        if generation is None:  # The account was deleted while the task was being launched.
            return None
        spec = _workload_spec(task, generation)
        if workload is None or workload.spec.generation < spec.generation:
            await self.icms.put_workload(task.id, spec)  # `icms` then sends a notification.
            return None
        now, seconds_left = self.clock(), None
        updated = lifecycle.apply_workload(task, workload, now)
        if limit := lifecycle.time_limit(updated):
            updated, seconds_left = self._timers.check(updated, limit, now)
            if seconds_left <= 0:
                updated = lifecycle.mark_timed_out(updated, limit, now)
        if updated != task:
            await self.store.tasks.replace(updated)
            return _REQUEUE_NOW
        return seconds_left


def _workload_spec(task: Task, account_generation: int) -> WorkloadSpec:
    """Return the specification that asks the `icms` service to run a task as exactly one instance."""
    definition, gpu_spec = task.definition, task.definition.gpu_specification
    program = definition.launch_fields(task.account, definition.chart)
    program["image"] = by_digest(program["image"], definition.image_digest)
    return WorkloadSpec(
        deployment_id=task.id,
        generation=task.secrets_revision + 1,
        min_instances=1,
        max_instances=1,
        launch=TaskLaunch(
            **program,
            account_generation=account_generation,
            id=task.id,
            drain_timeout=definition.termination_grace_period_duration,
            secrets_path=task.secrets_path if task.secret_names else None,
            secrets_revision=task.secrets_revision,
            volumes=gpu_spec.volumes or [],
            options=TaskOptions(uploads=definition.uploads),
        ),
        placement=Placement.from_request(gpu_spec),
    )
