"""Repairs restored rows before any service starts.

Tasks that had not ended must not run again. Also, a backup that is not a snapshot can hold a row without its index
entry, or the reverse, in combinations that no crash would leave. The repairs turn those into states that the services'
reconcilers handle. They rely on the order in which the `rows` module reads the tables. Every step is idempotent.
"""

import secrets
from collections.abc import AsyncIterator, Collection
from datetime import datetime
from uuid import UUID, uuid5

from fnplane.backup.survey import as_stored, scan
from fnplane_api.accounts.store import Account
from fnplane_api.doubts import SETTLED_AFTER
from fnplane_api.registries.store import RegistryCredentials, RegistryInDoubt
from fnplane_api.sharing.store import Sharing, SharingLead
from fnplane_api.store import Rollout, Version
from fnplane_api.telemetries.store import AccountTelemetries
from fnplane_apikeys.keys.store import ApiKey, KeyDigest
from fnplane_core.clock import utc_now
from fnplane_core.quota import QuotaLedger
from fnplane_core.store import Record, Store, bucket_of
from fnplane_core.store.port import REVISION
from fnplane_core.store.record import Codec, R
from fnplane_core.workloads import InstanceState
from fnplane_icms.clusters.ledger import Ledger
from fnplane_icms.clusters.store import Cluster, ClusterName
from fnplane_icms.fleet.allowance import GpuAllowance
from fnplane_icms.fleet.store import Instance, Workload
from fnplane_tasks import model
from fnplane_tasks.store import Errand, Status, Task, TaskResult


class Tables:
    """Reads and writes one service's restored tables, which may have an older release's columns.

    Each row that this class writes gets a revision that starts with `revision_prefix`, so that a repeated restore
    recognises the row as its own.
    """

    def __init__(self, store: Store, service: str, mark: str) -> None:
        self._store = store
        self._service = service
        self._mark = mark

    def scan(self, record: type[R]) -> AsyncIterator[R]:
        return scan(self._store, self._service, record)

    async def save(self, record: Record) -> None:
        """Replace a record that was read from the store, or insert a new record unless its key already exists."""
        if layout := await as_stored(self._store, self._service, type(record)):
            cells = Codec(self._service, type(record)).encode(record) | {REVISION: self._mark + secrets.token_hex(6)}
            row = {name: cells[name] for name in layout.columns}
            if record.revision:
                await self._store.replace(layout, row, if_revision=record.revision)
            else:
                await self._store.insert(layout, row)

    async def delete(self, record: Record) -> None:
        codec = Codec(self._service, type(record))
        await self._store.delete(codec.layout, codec.key(record), if_revision=record.revision)


class Repairs:
    """Applies the repairs to the restored tables of all services."""

    def __init__(self, store: Store, mark: str, taken_at: datetime) -> None:
        self._api, self._apikeys, self._icms, self._tasks = (
            Tables(store, service, mark) for service in ("api", "apikeys", "icms", "tasks")
        )
        self._taken_at = taken_at

    async def end_tasks(self, deleted: Collection[UUID]) -> int:
        """Mark each unfinished task as ERRORED, and return how many there were.

        Also schedule the tasks in `deleted` for erasure.
        """
        why = (
            f"The control plane was restored from a backup of {self._taken_at:%F %T} UTC, "
            "when this task had not ended. It may have run since, so it is not run again."
        )
        unfinished = [task async for task in self._tasks.scan(Task) if not task.status.is_final]
        ids = {task.id for task in unfinished}
        async for errand in self._tasks.scan(Errand):
            if errand.task_id in deleted:
                await self._tasks.save(errand.changed(erasing=True))
            elif errand.task_id in ids and errand.rests_until:
                await self._tasks.save(errand.changed(rests_until=None))
        for task in unfinished:
            await self._tasks.save(model.moved(task, Status.ERRORED, utc_now(), why))
        # The task reconciler would also remove the workloads, but an agent might be assigned the instance first.
        workloads = {it.id: it async for it in self._icms.scan(Workload) if it.is_task}
        for workload in workloads.values():
            await self._remove(workload)
        async for instance in self._icms.scan(Instance):
            if instance.workload_id in workloads and instance.is_up:
                await self._icms.save(instance.changed(state=InstanceState.TERMINATING, updated_at=utc_now()))
        return len(unfinished)

    async def join_tables(self) -> None:
        """Fix the inconsistencies between tables that the backup read at different times."""
        await self._keys()
        await self._gpu_limits()
        await self._registries()
        await self._sharing()
        await self._deployments()
        await self._clusters()
        await self._instances()
        await self._task_leftovers()

    async def _keys(self) -> None:
        """Delete the API keys that have no digest row."""
        digests = {it.digest async for it in self._apikeys.scan(KeyDigest)}
        async for key in self._apikeys.scan(ApiKey):
            if key.digest not in digests:  # The key was being revoked.
                await self._apikeys.delete(key)

    async def _gpu_limits(self) -> None:
        """Raise each account's GPU limit serial above that in `icms`, which ignores a limit with no higher serial."""
        serials = {it.account: it.serial async for it in self._icms.scan(GpuAllowance)}
        async for account in self._api.scan(Account):
            if (serial := serials.get(account.id, 0)) > account.gpu_limit_serial:
                await self._api.save(account.changed(gpu_limit_serial=serial + 1))

    async def _registries(self) -> None:
        """Make `api` publish every registry's credentials again, because the backup may have caught them mid-change."""
        since = self._taken_at - SETTLED_AFTER
        async for row in self._api.scan(RegistryCredentials):
            for credential in row.credentials:
                id, registry = uuid5(credential.id, "restore"), credential.registry
                await self._api.save(
                    RegistryInDoubt(
                        bucket=bucket_of(id), id=id, account=row.account, registry=registry, value_ids=[], since=since
                    )
                )

    async def _sharing(self) -> None:
        """Add the missing index entry for each account that a function is shared with."""
        leads = {(it.party, it.function_id) async for it in self._api.scan(SharingLead)}
        async for sharing in self._api.scan(Sharing):
            for party in set(sharing.parties).union(*sharing.version_parties.values()):
                if (party, sharing.function_id) not in leads:
                    lead = SharingLead(party=party, function_id=sharing.function_id, written_at=self._taken_at)
                    await self._api.save(lead)

    async def _deployments(self) -> None:
        """Create any missing rollout row, and remove the workloads whose deployment no longer exists."""
        rollouts, deployed = {it.deployment_id async for it in self._api.scan(Rollout)}, set()
        async for version in self._api.scan(Version):
            if deployment := version.deployment:
                deployed.add(deployment.id)
                if deployment.id not in rollouts:
                    rollout = Rollout(
                        bucket=bucket_of(deployment.id),
                        deployment_id=deployment.id,
                        account=version.account,
                        function_id=version.function_id,
                        version_id=version.id,
                        workload_ids=[spec.gpu_specification_id for spec in deployment.specs],
                        created_at=deployment.created_at,
                    )
                    await self._api.save(rollout)
        async for workload in self._icms.scan(Workload):
            if workload.spec and workload.spec.deployment_id not in deployed:
                await self._remove(workload)

    async def _clusters(self) -> None:
        """Restore each cluster's name index entry, and delete the ledgers of clusters that no longer exist."""
        clusters = {it.id: it async for it in self._icms.scan(Cluster)}
        names = {(it.account, it.name): it async for it in self._icms.scan(ClusterName)}
        for cluster in clusters.values():
            wanted = ClusterName(account=cluster.account, name=cluster.name, cluster_id=cluster.id)
            name = names.get((cluster.account, cluster.name))
            if name is None or name.cluster_id not in clusters:
                await self._icms.save(wanted.changed(revision=name.revision) if name else wanted)
        async for ledger in self._icms.scan(Ledger):
            if ledger.cluster_id not in clusters:
                await self._icms.delete(ledger)

    async def _instances(self) -> None:
        """Delete instances that have no workload, and end those that have no claim in their cluster's ledger.

        An instance without a claim is never sent to an agent. The reverse case, a claim without an instance, needs no
        repair because the controller's sweep frees it.
        """
        workloads = {it.id async for it in self._icms.scan(Workload)}
        claims = {(it.cluster_id, id) async for it in self._icms.scan(Ledger) for id in it.claims}
        async for instance in self._icms.scan(Instance):
            if instance.workload_id not in workloads:
                await self._icms.delete(instance)
            elif instance.state is not InstanceState.ENDED and (instance.cluster_id, instance.id) not in claims:
                await self._icms.save(instance.changed(state=InstanceState.ENDED, updated_at=utc_now()))

    async def _task_leftovers(self) -> None:
        """Clean up after tasks that have no index entry, as the `tasks` service could not otherwise find their data."""
        accounts = {it.id: it.account async for it in self._tasks.scan(Task)}
        async for ledger in self._tasks.scan(QuotaLedger):
            accounts |= {UUID(id): ledger.account for id in ledger.uses}
        async for row in self._api.scan(AccountTelemetries):
            accounts |= {UUID(id): row.account for id, hold in row.holds.items() if hold.until is None}
        indexed = {it.task_id async for it in self._tasks.scan(Errand)}
        async for result in self._tasks.scan(TaskResult):
            if result.task_id not in accounts and result.task_id not in indexed:
                await self._tasks.delete(result)
        for id in accounts.keys() - indexed:
            errand = Errand(bucket=bucket_of(id), task_id=id, account=accounts[id], since=self._taken_at, erasing=True)
            await self._tasks.save(errand)

    async def _remove(self, workload: Workload) -> None:
        if not workload.removed:
            await self._icms.save(workload.changed(removed=True, wanted=0))
