"""Launches, reads, cancels and deletes tasks on behalf of users."""

from contextlib import suppress
from dataclasses import dataclass
from uuid import UUID, uuid4

from fnplane_contracts.api.bundles import BundleHold
from fnplane_contracts.charts import task_values
from fnplane_contracts.clusters import require_offered_type
from fnplane_contracts.definitions import as_secret_data
from fnplane_contracts.errors import DomainError, Forbidden, Invalid, NotFound, Unavailable
from fnplane_contracts.scopes import Scope
from fnplane_contracts.secrets import SecretData
from fnplane_contracts.workloads import Placement
from fnplane_core.clients.api import AccountsClient, BundlesClient
from fnplane_core.clients.ess import EssClient
from fnplane_core.clients.icms import IcmsClient
from fnplane_core.clock import Clock
from fnplane_core.identity import Principal
from fnplane_core.service.chart_admission import ChartAdmission
from fnplane_core.service.image_resolver import ImageResolver
from fnplane_core.store import bucket_of
from fnplane_core.store.quota import Quota, QuotaExceeded, QuotaUse, quota_reached_error
from fnplane_tasks import lifecycle
from fnplane_tasks.archives import ResultArchives
from fnplane_tasks.reconciler import TaskReconciler
from fnplane_tasks.store import StatusTimer, Task, TaskIndexEntry, TaskStatus, TaskStore
from fnplane_tasks.tasks.schemas import NewTask


def _may_access(caller: Principal, id: UUID | None) -> bool:
    """Return whether the caller's credential gives access to the task with this id.

    An API key can be limited to specific tasks. If `id` is None, return whether the credential covers all of the
    account's tasks, which is required to create one.
    """
    return caller.resources is None or not caller.resources.isdisjoint({("account-tasks", "*"), ("task", str(id))})


@dataclass(frozen=True)
class TaskService:
    """Launches, reads, cancels and deletes tasks. A caller can reach only the tasks that its credential covers."""

    store: TaskStore
    quota: Quota
    reconciler: TaskReconciler
    archives: ResultArchives
    accounts: AccountsClient
    bundles: BundlesClient
    icms: IcmsClient
    ess: EssClient
    charts: ChartAdmission
    images: ImageResolver
    clock: Clock

    async def launch(self, caller: Principal, request: NewTask) -> Task:
        """Validate and store a new task, and count it against the account's quota.

        Then wake the background loop that has the `icms` service run the task.
        """
        if not _may_access(caller, None):
            raise Forbidden("The resources of this API key do not cover new tasks.")
        if request.is_process:
            caller.require(Scope.RUN_PROCESS)
        if request.uploads:
            self.archives.require_blob_store()
        account, secrets = caller.account, as_secret_data(request.secrets or [])
        limit = (await self.accounts.limits(account)).max_tasks_allowed
        clusters = await self.icms.clusters_open_to(account)
        gpu, instance_type = require_offered_type(
            "gpuSpecification", Placement.from_request(request.gpu_specification), clusters
        )
        definition = request.to_definition(gpu.name, instance_type.name)
        if chart := definition.chart:
            admitted = await self.charts.admit(account, chart, values=task_values(account, uuid4(), definition.name))
            definition = definition.changed(image_registries=admitted.registries)
        resolved = await self.images.resolve(account, definition.container_image or "")
        definition, now = definition.changed(image_digest=resolved.digest), self.clock()
        task = Task(
            account=account,
            id=uuid4(),
            definition=definition,
            created_at=now,
            secret_names=list(secrets),
            timer=StatusTimer(),
        )
        entry = TaskIndexEntry(bucket=bucket_of(task.id), task_id=task.id, account=account, since=now)
        await self.store.index.insert(entry)
        try:
            await self._claim_quota(task, limit)
            if secrets:
                await self.ess.write(task.secrets_path, secrets)
            await self._hold_telemetries(task)
            if bundle := definition.bundle:
                await self.bundles.hold(account, task.id, BundleHold(bundle=bundle, secret_names=task.secret_names))
        except DomainError:
            await self.quota.release(account, str(task.id))  # The reconciler removes everything else.
            raise
        await self.store.tasks.insert(task)
        self.reconciler.loop.wake(task.id)
        await self._release_bundle(task, is_gone=False)
        return task

    async def get(self, caller: Principal, id: UUID) -> Task:
        if not _may_access(caller, id):
            raise Forbidden(f"The resources of this API key do not cover task {id}.")
        return await self.store.get(caller.account, id)

    async def visible_to(self, caller: Principal) -> list[Task]:
        return [task for task in await self.store.tasks.list(caller.account) if _may_access(caller, task.id)]

    async def cancel(self, task: Task) -> Task:
        canceled = await self.store.update(
            task.account,
            task.id,
            lambda current: lifecycle.with_status(_require_unfinished(current), TaskStatus.CANCELED, self.clock()),
        )
        self.reconciler.loop.wake(task.id)
        return canceled

    async def delete(self, task: Task) -> None:
        """Hide a task from the API, and stop counting it against the account's quota.

        A background loop then stops the task's instance and removes the rest of its data.
        """
        entry = TaskIndexEntry(bucket=bucket_of(task.id), task_id=task.id, account=task.account, since=task.created_at)
        await self.store.index.update((entry.bucket, task.id), lambda _: entry.changed(erasing=True))
        await self.store.tasks.discard(task.account, task.id)
        with suppress(Unavailable):
            await self.quota.release(task.account, str(task.id))
        self.reconciler.loop.wake(task.id)
        await self._release_bundle(task, is_gone=True)

    async def merge_secrets(self, task: Task, secrets: SecretData) -> None:
        """Add or replace a task's secrets by name, and make its instance fetch them again."""

        def revise(current: Task) -> Task:
            names = list(dict.fromkeys([*current.secret_names, *secrets]))
            return current.changed(secret_names=names, secrets_revision=current.secrets_revision + 1)

        if not _require_unfinished(task).secret_names:
            raise Invalid("secrets: a task that began with none cannot be given any.")
        if variables := secrets.keys() & set(task.definition.secret_environment or ()):
            try:
                task.definition.changed(secret_environment=list(variables)).check_secret_values(secrets)
            except ValueError as error:
                raise Invalid(f"{error}.") from None
        await self.ess.merge(task.secrets_path, secrets, create=False)
        await self.store.update(task.account, task.id, revise)
        self.reconciler.loop.wake(task.id)

    async def _release_bundle(self, task: Task, *, is_gone: bool) -> None:
        if task.definition.bundle:
            with suppress(Unavailable):  # A hold expires, and unused bundles are also looked for periodically.
                await self.bundles.release(task.account, task.id, task.definition.bundle.digest, is_gone=is_gone)

    async def _hold_telemetries(self, task: Task) -> None:
        """Mark the task's telemetry endpoints as in use. Raise Invalid if one does not exist."""
        if task.definition.telemetries:
            try:
                await self.reconciler.telemetries.hold(task.account, task.id, task.definition.telemetries)
            except NotFound as error:
                raise Invalid(str(error)) from None

    async def _claim_quota(self, task: Task, limit: int) -> None:
        try:
            await self.quota.claim(task.account, str(task.id), QuotaUse(since=task.created_at), limit)
        except QuotaExceeded:
            raise quota_reached_error(task.account, "tasks", limit) from None


def _require_unfinished(task: Task) -> Task:
    if task.status.is_final:
        raise Invalid(f"Task {task.id} has already ended, as {task.status}.")
    return task
