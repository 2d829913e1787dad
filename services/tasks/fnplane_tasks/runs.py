"""The loop that keeps a workload in `icms` for each task until it ends, and in time removes all that is left of it."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from uuid import UUID

from fnplane_core.artifacts import artifacts_of
from fnplane_core.clients.ess import EssClient
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.clients.telemetries import TelemetriesClient
from fnplane_core.clock import Clock
from fnplane_core.errors import NotFound
from fnplane_core.loops import Loop
from fnplane_core.quota import Quota
from fnplane_core.workloads import Launch, Placement, TaskLaunch, WorkloadSpec, pull_secrets_path, registry_of
from fnplane_tasks import model
from fnplane_tasks.archives import Archives
from fnplane_tasks.definition import Strategy
from fnplane_tasks.store import Errand, Task, TaskStore, secrets_path

_SWEEP_SECONDS = 30
_AT_ONCE = 0.0
_UNSTORED_GRACE = timedelta(minutes=5)


@dataclass
class Runs:
    store: TaskStore
    quota: Quota
    archives: Archives
    icms: IcmsClient
    ess: EssClient
    telemetries: TelemetriesClient
    kept_for: timedelta
    clock: Clock

    @cached_property
    def loop(self) -> Loop[UUID]:
        return Loop("Running tasks", self.reconcile, lambda: self.store.due(self.clock()), every=_SWEEP_SECONDS)

    async def reconcile(self, task_id: UUID) -> float | None:
        errand, now = await self.store.errand(task_id), self.clock()
        if errand is None:
            return None
        task = await self.store.tasks.get(errand.account, task_id)
        is_abandoned = task is None and now - errand.since > _UNSTORED_GRACE
        if errand.erasing or is_abandoned or (errand.rests_until and errand.rests_until <= now):
            await self.erase(errand)
        elif task and not task.status.is_final:
            return await self._follow(task)
        elif task and errand.rests_until is None:
            await self.icms.remove_workload(task_id, task_id)
            if task.definition.telemetries:
                await self.telemetries.release(task.account, task_id)
            await self.store.errands.replace(errand.changed(rests_until=task.changes[-1].at + self.kept_for))
        return None

    async def erase(self, errand: Errand) -> None:
        """Safe to repeat."""
        id = errand.task_id
        await self.store.tasks.discard(errand.account, id)
        await self.quota.release(errand.account, str(id))
        await self.icms.remove_workload(id, id)
        with suppress(NotFound):
            await self.ess.delete(secrets_path(id))
        await self.telemetries.release(errand.account, id)
        await self.archives.remove(id)
        for result in await self.store.results.list(id):
            await self.store.results.delete(result)
        await self.store.errands.discard(errand.bucket, id)

    async def _follow(self, task: Task) -> float | None:
        # Its removal, once the task has ended, outlasts a late put: `icms` remembers it. So a task is placed once.
        workload, spec = next(iter(await self.icms.fleet(task.id)), None), _workload(task)
        if workload is None or workload.spec.generation < spec.generation:
            await self.icms.put_workload(task.id, spec)  # `icms` then wakes us.
            return None
        now = self.clock()
        if (updated := model.followed(task, workload, now)) != task:
            await self.store.tasks.replace(updated)
            return _AT_ONCE
        deadline = model.next_deadline(task)
        return None if deadline is None else (deadline - now).total_seconds() + 0.01


def _workload(task: Task) -> WorkloadSpec:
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
            task=TaskLaunch(uploads=definition.result_handling_strategy is Strategy.UPLOAD),
        ),
        placement=Placement.of_request(where),
    )
