"""Computes the free capacity for one GPU type across all clusters.

If an account has reserved GPUs on a cluster that becomes unhealthy, GPUs on healthy clusters are set aside for that
account instead, unless the reservation opts out. These are called backup GPUs, and they do not count as free for other
accounts.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from uuid import UUID

from fnplane_contracts.workloads import Gpu
from fnplane_icms.inventory.ledger import Ledger
from fnplane_icms.inventory.store import Cluster


@dataclass(frozen=True)
class Capacity:
    """A snapshot of the capacity for one GPU type, on all clusters."""

    gpu_name: str
    clusters: list[Cluster]
    ledgers: Mapping[UUID, Ledger]
    """For each cluster that has this GPU type, the record of which GPUs are used or reserved, by cluster id."""
    now: datetime

    @cached_property
    def backup_owed(self) -> Counter[str]:
        """How many more substitute GPUs each account is entitled to, by account.

        When an account has reserved GPUs on an unhealthy cluster, it gets substitutes on other clusters, unless the
        reservation opts out. If the cluster is lost (its agent has gone silent), every reserved GPU needs a substitute.
        On any other unhealthy cluster the instances keep running, so only the unused reserved GPUs need one.
        Substitutes that the account already uses are subtracted.
        """
        return self._compute_backup_owed()

    def held_for_others(self, account: str, cluster: Cluster) -> int:
        """Return how many of a cluster's GPUs are set aside for accounts other than `account`.

        GPUs are set aside for an account when it has reserved GPUs on another cluster, and that cluster is unhealthy.
        """
        return sum(count for (id, holder), count in self._backup_held.items() if id == cluster.id and holder != account)

    def free(self, account: str, cluster: Cluster, gpu: Gpu) -> int:
        """Return how many of a cluster's GPUs the account's next instance could use."""
        return self.ledgers[cluster.id].free(gpu, account, self.now, self.held_for_others(account, cluster))

    def unused_reserved(self, account: str, cluster: Cluster, gpu: Gpu) -> int:
        """Return how many GPUs the account has reserved on a cluster but is not using."""
        return self.ledgers[cluster.id].unused_reserved(gpu.name, self.now)[account]

    @cached_property
    def _backup_held(self) -> dict[tuple[UUID, str], int]:
        """The numbers of GPUs that healthy clusters set aside to replace reserved GPUs on unhealthy clusters.

        The dictionary's keys are pairs: a healthy cluster's id, and the account that has the reservation. Clusters and
        accounts are processed in a fixed order, so that every `icms` replica computes the same result.
        """
        held, owed = {}, self.backup_owed.copy()
        by_owner: dict[str, Counter[str]] = {}
        for cluster, gpu, ledger in self._pools:
            if owed and cluster.takes_instances:
                spare = max(0, ledger.idle(gpu) - ledger.unused_reserved(gpu.name, self.now).total())
                if cluster.account not in by_owner:
                    by_owner[cluster.account] = self._compute_backup_owed(cluster.account)
                owed_here = by_owner[cluster.account]
                for account in sorted(filter(cluster.admits, owed)):
                    count = held[cluster.id, account] = min(spare, owed[account], owed_here[account])
                    spare -= count
                    owed[account] -= count
                    owed_here[account] -= count
        return held

    def _compute_backup_owed(self, owner: str | None = None) -> Counter[str]:
        """Return how many more GPUs each account needs as substitutes for its reserved GPUs on unhealthy clusters.

        Substitutes that the account's instances already use are not counted. If `owner` is given, count only the
        reservations for which that cluster owner may have to supply substitutes. Those are the reservations on its own
        clusters, and the reservations that an admin made on any cluster.
        """
        owed: Counter[str] = Counter()
        if not any(cluster.is_unhealthy for cluster in self.clusters):
            return owed
        for cluster, gpu, ledger in self._pools:
            if cluster.is_unhealthy:
                # Only an admin's reservation binds other owners' clusters. Otherwise an account could hold anyone's
                # GPUs by reserving those of a fake cluster.
                is_binding = owner in (None, cluster.account)
                valid = [reservation for reservation in ledger.reservations if cluster.is_open_to(reservation.account)]
                counted = ledger.changed(
                    reservations=[reservation for reservation in valid if is_binding or reservation.by_admin]
                )
                backed = counted.reserved(gpu.name, self.now, backup=True)
                # A cluster that is unhealthy but not lost keeps its running instances, so only unused GPUs need backup.
                owed.update(backed if cluster.lost else backed & ledger.unused_reserved(gpu.name, self.now))
            if not cluster.lost:
                for claim in ledger.claims_on(gpu.name):
                    owed[claim.account] -= claim.gpu_count if claim.backup else 0
        return +owed

    @cached_property
    def _pools(self) -> list[tuple[Cluster, Gpu, Ledger]]:
        clusters = sorted(self.clusters, key=lambda cluster: (cluster.name, cluster.id))
        return [(cluster, gpu, self.ledgers[cluster.id]) for cluster in clusters if (gpu := cluster.gpu(self.gpu_name))]
