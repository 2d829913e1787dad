"""The tables of the `icms` service, and their migrations."""

from functools import partial
from uuid import UUID

from fnplane_contracts.accounts import DEFAULT_ACCOUNT
from fnplane_core.service.audit_log import AUDIT_RECORDS
from fnplane_core.store import Keyspace, Migration, Schema
from fnplane_core.store.quota import QuotaLedger
from fnplane_icms.fleet.gpu_holds import GpuHold
from fnplane_icms.fleet.gpu_quotas import GpuQuota, ReleasedAccount
from fnplane_icms.fleet.store import DeploymentPins, InstanceEvent, InstanceRecord, Workload
from fnplane_icms.inventory.ledger import Ledger
from fnplane_icms.inventory.store import Cluster, ClusterName
from fnplane_icms.logs.store import InstanceLog, LogPage


async def _backfill_claim_accounts(keyspace: Keyspace) -> None:
    accounts = {
        workload.id: workload.spec.launch.account async for workload in keyspace.table(Workload).scan() if workload.spec
    }
    ledgers = keyspace.table(Ledger)
    async for ledger in ledgers.scan():
        await ledgers.update((ledger.cluster_id,), partial(_with_accounts, accounts, ledger.cluster_id))


def _with_accounts(accounts: dict[UUID, str], cluster_id: UUID, ledger: Ledger | None) -> Ledger:
    ledger = ledger or Ledger(cluster_id=cluster_id)
    claims = {
        id: claim.changed(account=accounts.get(claim.workload_id, claim.account)) for id, claim in ledger.claims.items()
    }
    return ledger.changed(claims=claims)


async def _backfill_approved_accounts(keyspace: Keyspace) -> None:
    """Migrate the default account's clusters, by recording their existing offers as approved by an admin.

    A cluster's owner can offer it to other accounts. Each of them must accept the offer before using the cluster,
    unless an admin has approved the offer. Earlier schema versions did not record whether an admin made an offer.
    Admins work in the default account, so this migration assumes that an admin made that account's offers. All other
    offers must still be accepted.
    """
    clusters = keyspace.table(Cluster)
    async for stored in clusters.scan():
        cluster: Cluster | None = stored
        while cluster and cluster.account == DEFAULT_ACCOUNT and cluster.authorized_accounts:
            if await clusters.replace(cluster.changed(approved_accounts=cluster.authorized_accounts)):
                break
            cluster = await clusters.get(cluster.shelf, cluster.id)


SCHEMA = Schema(
    "icms",
    (
        Migration(1, adds=(Cluster, ClusterName, Ledger, Workload, InstanceRecord, InstanceEvent)),
        # Workload is listed because the earliest version 1 stores lack `scaled_at`, and the backfill reads that table.
        Migration(
            2,
            adds=(
                Cluster,
                Ledger,
                Workload,
                InstanceRecord,
                GpuQuota,
                GpuHold,
                QuotaLedger,
                InstanceLog,
                LogPage,
                *AUDIT_RECORDS,
            ),
            backfill=_backfill_claim_accounts,
        ),
        Migration(3, adds=(Cluster, ReleasedAccount), backfill=_backfill_approved_accounts),
        Migration(4, adds=(Cluster, DeploymentPins, InstanceRecord, Ledger)),
    ),
)
