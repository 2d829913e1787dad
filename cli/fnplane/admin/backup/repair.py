"""Repairs the rows of a restored backup before any service starts.

There are two kinds of repair. First, tasks that had not ended are marked as failed, so that they do not run again.

Second, related tables are made to agree. If the store cannot provide a snapshot, a backup reads one table after another
while the services keep writing. It can therefore hold a row without its index entry, or an index entry without its row.
The services correct only the mismatches that a crash can cause. This module corrects the others, or changes the rows so
that the services will correct them. Which mismatches are possible depends on the order in which the `rows` module reads
the tables, so the repairs rely on that order.

Every repair is safe to repeat.
"""

import secrets
from collections.abc import AsyncIterator, Collection
from datetime import datetime
from uuid import UUID, uuid5

from fnplane_api.accounts.store import Account
from fnplane_api.registries.store import RegistryCredentials, RegistryIntent
from fnplane_api.secrets.store import RecordMarker, SecretsIntent
from fnplane_api.telemetries.store import AccountTelemetries
from fnplane_api.versions.sharing import Sharing, SharingIndex
from fnplane_api.versions.store import DeploymentIndex, FunctionVersion
from fnplane_api.write_intents import STALE_AFTER
from fnplane_apikeys.keys.store import ApiKey, KeyDigest
from fnplane_contracts.workloads import InstanceState
from fnplane_core.clock import utc_now
from fnplane_core.store import Record, Store, bucket_of
from fnplane_core.store.interface import REVISION, Cell
from fnplane_core.store.quota import QuotaLedger
from fnplane_core.store.record import R, RecordCodec
from fnplane_icms.fleet.gpu_quotas import GpuQuota
from fnplane_icms.fleet.store import InstanceRecord, Workload
from fnplane_icms.inventory.ledger import Ledger
from fnplane_icms.inventory.store import Cluster, ClusterName
from fnplane_launcher.raw_store import scan_records, stored_layout
from fnplane_tasks import lifecycle
from fnplane_tasks.store import Task, TaskIndexEntry, TaskResult, TaskStatus


class RestoredTables:
    """Reads and writes one service's tables during a restore. The tables may have an older release's columns.

    Every row that this class writes gets a revision that starts with `revision_prefix`. The prefix lets an interrupted
    restore be run again. A restore refuses a store that holds data from anywhere but the backup, and the prefix shows
    that these rows came from the first attempt.
    """

    def __init__(self, store: Store, service: str, revision_prefix: str) -> None:
        self._store = store
        self._service = service
        self._revision_prefix = revision_prefix

    def scan(self, record: type[R]) -> AsyncIterator[R]:
        return scan_records(self._store, self._service, record)

    async def iterate(self, record: type[R], *partition: Cell) -> AsyncIterator[R]:
        if layout := await stored_layout(self._store, self._service, record):
            codec = RecordCodec(self._service, record)
            async for page in self._store.select(layout, partition):
                for row in page:
                    yield codec.decode(row)

    async def save(self, record: Record) -> None:
        """Write `record` to the restored database.

        If the record was read from the database, its row is replaced. Otherwise it is inserted, unless a row with its
        key already exists.
        """
        if layout := await stored_layout(self._store, self._service, type(record)):
            cells = RecordCodec(self._service, type(record)).encode(record) | {
                REVISION: self._revision_prefix + secrets.token_hex(6)
            }
            row = {name: cells[name] for name in layout.columns}
            if record.revision:
                await self._store.replace(layout, row, if_revision=record.revision)
            else:
                await self._store.insert(layout, row)

    async def delete(self, record: Record) -> None:
        codec = RecordCodec(self._service, type(record))
        await self._store.delete(codec.layout, codec.key(record), if_revision=record.revision)


class RestoreRepairer:
    """Repairs a restored backup's rows: it marks unfinished tasks as failed, and makes related tables agree."""

    def __init__(self, store: Store, revision_prefix: str, taken_at: datetime) -> None:
        self._api, self._apikeys, self._icms, self._tasks = (
            RestoredTables(store, service, revision_prefix) for service in ("api", "apikeys", "icms", "tasks")
        )
        self._taken_at = taken_at

    async def fail_unfinished_tasks(self, deleted: Collection[UUID]) -> int:
        """Mark each unfinished task in a restored backup as ERRORED, and return how many there were.

        All tasks' instances are also marked as terminating, so that no agent starts them.

        `deleted` holds the ids of tasks that were deleted while the backup was being taken. Those tasks are marked for
        deletion, and the `tasks` service later erases their data.
        """
        reason = (
            f"The control plane was restored from a backup of {self._taken_at:%F %T} UTC, "
            "when this task had not ended. It may have run since, so it is not run again."
        )
        unfinished = [task async for task in self._tasks.scan(Task) if not task.status.is_final]
        unfinished_ids = {task.id for task in unfinished}
        async for index_entry in self._tasks.scan(TaskIndexEntry):
            if index_entry.task_id in deleted:
                await self._tasks.save(index_entry.changed(erasing=True))
            elif index_entry.task_id in unfinished_ids and index_entry.rests_until:
                await self._tasks.save(index_entry.changed(rests_until=None))
        for task in unfinished:
            await self._tasks.save(lifecycle.with_status(task, TaskStatus.ERRORED, utc_now(), reason))
        # The task reconciler would also remove the workloads, but an agent might be assigned the instance first.
        workloads = {row.id: row async for row in self._icms.scan(Workload) if row.is_task}
        for workload in workloads.values():
            await self._remove_workload(workload)
        async for instance in self._icms.scan(InstanceRecord):
            if instance.workload_id in workloads and instance.is_up:
                await self._icms.save(instance.changed(state=InstanceState.TERMINATING, updated_at=utc_now()))
        return len(unfinished)

    async def make_tables_consistent(self) -> None:
        """Repair restored tables that disagree with each other, because the backup read them at different times."""
        await self._repair_api_keys()
        await self._repair_gpu_limits()
        await self._repair_registries()
        await self._repair_function_secrets()
        await self._repair_sharing_index()
        await self._repair_deployments()
        await self._repair_clusters()
        await self._repair_instances()
        await self._repair_orphaned_task_data()

    async def _repair_api_keys(self) -> None:
        """Delete each restored API key that was being revoked while the backup was taken.

        A key is stored as two rows: the key itself, and an index entry for finding it by its hash. Revoking the key
        deletes both. So a key that has no index entry was only partly revoked.
        """
        digests = {row.digest async for row in self._apikeys.scan(KeyDigest)}
        async for key in self._apikeys.scan(ApiKey):
            if key.digest not in digests:  # The key was being revoked.
                await self._apikeys.delete(key)

    async def _repair_gpu_limits(self) -> None:
        """Make sure that the `icms` service will accept each account's restored GPU limit from the `api` service.

        `api` owns the limit, and sends it to `icms` with a serial number that grows with each change. `icms` ignores a
        limit whose serial number is lower than the one that it already has. A backup can hold a higher number in `icms`
        than in `api`. In that case, this method raises the number in `api` above the one in `icms`.
        """
        serials = {row.account: row.serial async for row in self._icms.scan(GpuQuota)}
        async for account in self._api.scan(Account):
            if (serial := serials.get(account.id, 0)) > account.gpu_limit_serial:
                await self._api.save(account.changed(gpu_limit_serial=serial + 1))

    async def _repair_registries(self) -> None:
        """Make the `api` service refresh its copies of all registry credentials when it next starts.

        `api` copies each account's registry credentials into secrets, which agents read to pull images. If the backup
        was taken while a credential was being changed, those copies may not match the credential.
        """
        since = self._taken_at - STALE_AFTER
        async for row in self._api.scan(RegistryCredentials):
            for credential in row.credentials:
                id, registry = uuid5(credential.id, "restore"), credential.registry
                await self._api.save(
                    RegistryIntent(
                        bucket=bucket_of(id), id=id, account=row.account, registry=registry, value_ids=[], since=since
                    )
                )

    async def _repair_function_secrets(self) -> None:
        """Make the `api` service check each function's record of its secrets when it next starts.

        The record is read after the versions. So it may be newer than their copies, or its function may be missing.
        """
        since = self._taken_at - STALE_AFTER
        async for marker in self._api.scan(RecordMarker):
            id = uuid5(marker.function_id, "restore")
            await self._api.save(
                SecretsIntent(
                    bucket=bucket_of(id),
                    id=id,
                    version_id=id,
                    account=marker.account,
                    function_id=marker.function_id,
                    since=since,
                )
            )

    async def _repair_sharing_index(self) -> None:
        """Add any missing entries to the index through which an account finds the functions shared with it."""
        indexed = {(row.party, row.function_id) async for row in self._api.scan(SharingIndex)}
        async for sharing in self._api.scan(Sharing):
            for party in set(sharing.parties).union(*sharing.version_parties.values()):
                if (party, sharing.function_id) not in indexed:
                    index_entry = SharingIndex(party=party, function_id=sharing.function_id, written_at=self._taken_at)
                    await self._api.save(index_entry)

    async def _repair_deployments(self) -> None:
        """Make the restored deployments agree with the records that depend on them.

        Each deployment that is missing from the index of deployments gets an entry there. Each workload (the `icms`
        service's record of a group of instances to run) is removed if its deployment no longer exists.
        """
        indexed, deployed = {row.deployment_id async for row in self._api.scan(DeploymentIndex)}, set()
        async for version in self._api.scan(FunctionVersion):
            if deployment := version.deployment:
                deployed.add(deployment.id)
                if deployment.id not in indexed:
                    index_entry = DeploymentIndex(
                        bucket=bucket_of(deployment.id),
                        deployment_id=deployment.id,
                        account=version.account,
                        function_id=version.function_id,
                        version_id=version.id,
                        workload_ids=[spec.gpu_specification_id for spec in deployment.specs],
                        created_at=deployment.created_at,
                    )
                    await self._api.save(index_entry)
        async for workload in self._icms.scan(Workload):
            if workload.spec and workload.spec.deployment_id not in deployed:
                await self._remove_workload(workload)

    async def _repair_clusters(self) -> None:
        """Make the restored clusters agree with the records that depend on them.

        Each cluster gets back its entry in the index of cluster names. Each ledger (the record of who holds a cluster's
        GPUs) is deleted if its cluster no longer exists.
        """
        clusters = {row.id: row async for row in self._icms.scan(Cluster)}
        names = {(row.account, row.name): row async for row in self._icms.scan(ClusterName)}
        for cluster in clusters.values():
            wanted = ClusterName(account=cluster.account, name=cluster.name, cluster_id=cluster.id)
            name = names.get((cluster.account, cluster.name))
            if name is None or name.cluster_id not in clusters:
                await self._icms.save(wanted.changed(revision=name.revision) if name else wanted)
        async for ledger in self._icms.scan(Ledger):
            if ledger.cluster_id not in clusters:
                await self._icms.delete(ledger)

    async def _repair_instances(self) -> None:
        """Clean up restored instance records that could never run.

        An instance is deleted if its workload (the record of the group of instances that it belongs to) is missing. An
        instance is marked as ended if it has no claim (its entry in the cluster's record of allocated GPUs), because an
        instance without a claim is never sent to an agent.

        A claim without an instance needs no repair, because the periodic clean-up in the `icms` service frees it.
        """
        workloads = {row.id async for row in self._icms.scan(Workload)}
        claims = {(row.cluster_id, id) async for row in self._icms.scan(Ledger) for id in row.claims}
        async for instance in self._icms.scan(InstanceRecord):
            if instance.workload_id not in workloads:
                await self._icms.delete(instance)
            elif instance.state is not InstanceState.ENDED and (instance.cluster_id, instance.id) not in claims:
                await self._icms.save(instance.changed(state=InstanceState.ENDED, updated_at=utc_now()))

    async def _repair_orphaned_task_data(self) -> None:
        """Arrange the erasure of restored data that belongs to a task which is missing from the index of tasks.

        The `tasks` service finds data to erase only through that index. So each missing task gets an index entry that
        marks it for erasure. Such an entry needs the task's account. If no restored row names that account, this method
        deletes the task's results itself.
        """
        accounts = {task.id: task.account async for task in self._tasks.scan(Task)}
        async for ledger in self._tasks.scan(QuotaLedger):
            accounts |= {UUID(id): ledger.account for id in ledger.uses}
        async for row in self._api.scan(AccountTelemetries):
            accounts |= {UUID(id): row.account for id, hold in row.holds.items() if hold.until is None}
        indexed = {entry.task_id async for entry in self._tasks.scan(TaskIndexEntry)}
        async for result in self._tasks.scan(TaskResult):
            if result.task_id not in accounts and result.task_id not in indexed:
                await self._tasks.delete(result)
        for id in accounts.keys() - indexed:
            index_entry = TaskIndexEntry(
                bucket=bucket_of(id), task_id=id, account=accounts[id], since=self._taken_at, erasing=True
            )
            await self._tasks.save(index_entry)

    async def _remove_workload(self, workload: Workload) -> None:
        if not workload.removed:
            await self._icms.save(workload.changed(removed=True, wanted=0))
