"""The reconciler that keeps a workload in `icms` for each unfinished task, and purges tasks after their end."""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from uuid import UUID

from fnplane_core.artifacts import artifacts_of
from fnplane_core.clients.accounts import AccountsClient
from fnplane_core.clients.ess import EssClient
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.clients.telemetries import TelemetriesClient
from fnplane_core.clock import Clock
from fnplane_core.errors import NotFound, Unavailable
from fnplane_core.loops import Loop
from fnplane_core.quota import Quota
from fnplane_core.store.expiry import ExpiryClock
from fnplane_core.workloads import Launch, Placement, TaskLaunch, WorkloadSpec, pull_secrets_path, registry_of
from fnplane_tasks import model
from fnplane_tasks.archives import Archives
from fnplane_tasks.store import NEVER, Errand, Task, TaskStore, secrets_path
from fnplane_tasks.timers import Timers

_SWEEP_SECONDS = 30
_AT_ONCE = 0.0
_UNSTORED_GRACE = timedelta(minutes=5)
_EXPIRY = timedelta(days=7)


@dataclass
class Runs:
    """Drives each task from its launch to its purge."""

    store: TaskStore
    quota: Quota
    archives: Archives
    accounts: AccountsClient
    icms: IcmsClient
    ess: EssClient
    telemetries: TelemetriesClient
    retention: timedelta | None
    """How long after its end any task is purged. If None, only the tasks without stored files are purged."""
    clock: Clock
    _expiry: ExpiryClock = field(default_factory=ExpiryClock)
    _timers: Timers = field(default_factory=Timers)

    @cached_property
    def loop(self) -> Loop[UUID]:
        return Loop("Running tasks", self.reconcile, self._due, every=_SWEEP_SECONDS)

    async def reconcile(self, task_id: UUID) -> float | None:
        """Take a task's next step. Return the seconds until its next pass, or None to wait for a change or a resync."""
        try:
            return await self._reconcile(task_id)
        except Unavailable:
            self._timers.interrupt(task_id)
            raise

    async def _reconcile(self, task_id: UUID) -> float | None:
        errand, now = await self.store.errand(task_id), self._expiry.now()
        if errand is None:
            return None
        task = await self.store.tasks.get(errand.account, task_id)
        if errand.erasing or (task is None and now - errand.since > _UNSTORED_GRACE):
            await self.erase(errand)
        elif task and not task.status.is_final:
            return await self._follow(task)
        elif task and (errand.rests_until is None or task.awaits_files):
            return await self._stop(task, errand)
        elif task and errand.has_expired(now, self.retention):
            await self._expire(task, errand)
        return None

    async def erase(self, errand: Errand) -> None:
        """Delete a task with its workload, secrets, results and index entry. This is idempotent."""
        id = errand.task_id
        await self.store.tasks.discard(errand.account, id)
        await self._release(errand)
        await self.icms.remove_workload(id, id)
        await self.telemetries.release(errand.account, id)
        await self.archives.remove(id)
        for result in await self.store.results.list(id):
            await self.store.results.delete(result)
        await self.store.errands.discard(errand.bucket, id)

    async def _due(self) -> list[UUID]:
        self._timers.keep_only(due := await self.store.due(self._expiry.now(), self.retention))
        return due

    async def _stop(self, task: Task, errand: Errand) -> float | None:
        """Stop an ended task's instance.

        Once the instance has stored its files and exited, schedule the task's expiry.
        """
        await self.icms.remove_workload(task.id, task.id)
        if task.definition.telemetries:
            await self.telemetries.release(task.account, task.id)
        if task.awaits_files:
            if any(workload.instances for workload in await self.icms.fleet(task.id)):
                return None  # `icms` sends a notification when the instance has ended.
            await self.store.tasks.replace(model.without_instance(task))
            return _AT_ONCE
        rests_until = task.changes[-1].at + (_EXPIRY if self.retention is None else self.retention)
        await self.store.errands.replace(errand.changed(rests_until=rests_until))
        return None

    async def _expire(self, task: Task, errand: Errand) -> None:
        """Purge an expired task, unless it is kept for its files.

        A kept task loses only its place in the quota, its secrets and its orphaned uploads.
        """
        kept = errand.changed(rests_until=NEVER, kept_since=task.changes[-1].at)
        archives = {result.id for result in await self.store.results_of(task) if result.has_archive}
        if archives and not kept.has_expired(self._expiry.now(), self.retention):
            await self._release(errand)
            await self.archives.remove_others(task.id, archives)
            await self.store.errands.replace(kept)
        else:
            await self.erase(errand)

    async def _release(self, errand: Errand) -> None:
        """Stop counting a task against its account's quota, and delete its secrets."""
        await self.quota.release(errand.account, str(errand.task_id))
        with suppress(NotFound):
            await self.ess.delete(secrets_path(errand.task_id))

    async def _follow(self, task: Task) -> float | None:
        """Create or update an unfinished task's workload, and update the task from that workload and its time limit."""
        # `icms` remembers that an ended task's workload was removed and ignores a late put, so a task never runs twice.
        workload = next(iter(await self.icms.fleet(task.id)), None)
        # `api` is called only until the workload exists, so that a running task is still tracked while `api` is down.
        generation = (
            workload.spec.launch.account_generation if workload else await self.accounts.generation(task.account)
        )
        if generation is None:  # The account was deleted while the task was being launched.
            return None
        spec = _workload(task, generation)
        if workload is None or workload.spec.generation < spec.generation:
            await self.icms.put_workload(task.id, spec)  # `icms` then sends a notification.
            return None
        now, seconds_left = self.clock(), None
        updated = model.followed(task, workload, now)
        if limit := model.time_limit(updated):
            updated, seconds_left = self._timers.check(updated, limit, now)
            if seconds_left <= 0:
                updated = model.timed_out(updated, limit, now)
        if updated != task:
            await self.store.tasks.replace(updated)
            return _AT_ONCE
        return seconds_left


def _workload(task: Task, account_generation: int) -> WorkloadSpec:
    """Return the single-instance workload that runs a task. The task's id serves as its function and version id."""
    definition, where = task.definition, task.definition.gpu_specification
    image, chart = definition.container_image or "", definition.chart
    pull_secrets = pull_secrets_path(task.account, registry_of(image))
    return WorkloadSpec(
        deployment_id=task.id,
        generation=task.secrets_revision + 1,
        min_instances=1,
        max_instances=1,
        launch=Launch(
            account=task.account,
            account_generation=account_generation,
            function_id=task.id,
            version_id=task.id,
            function_name=definition.name,
            image=image,
            chart=chart,
            args=definition.container_args or "",
            environment={variable.key: variable.value for variable in definition.container_environment or ()},
            drain_timeout=definition.termination_grace_period_duration,
            secrets_path=task.secrets_path if task.secret_names else None,
            secrets_revision=task.secrets_revision,
            pull_secrets_path=None if definition.is_process or chart else pull_secrets,
            artifacts=artifacts_of(definition.models, definition.resources),
            volumes=where.volumes or [],
            telemetries=definition.telemetries,
            task=TaskLaunch(uploads=definition.uploads),
        ),
        placement=Placement.of_request(where),
    )
