"""The room for one kind of GPU over all clusters, with the backup that reservations on unhealthy ones are owed."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from uuid import UUID

from fnplane_core.workloads import Gpu
from fnplane_icms.clusters.ledger import Ledger
from fnplane_icms.clusters.store import Cluster


@dataclass(frozen=True)
class Capacity:
    gpu_name: str
    clusters: list[Cluster]
    ledgers: Mapping[UUID, Ledger]
    """Of all the clusters that have this GPU."""
    now: datetime

    @cached_property
    def owed(self) -> Counter[str]:
        """By account, the backup GPUs that it may still take."""
        return self._owed()

    def held_from(self, account: str, cluster: Cluster) -> int:
        """The GPUs of a cluster that are set aside as the backup of other accounts."""
        return sum(count for (id, holder), count in self._held.items() if id == cluster.id and holder != account)

    def free(self, account: str, cluster: Cluster, gpu: Gpu) -> int:
        return self.ledgers[cluster.id].free(gpu, account, self.now, self.held_from(account, cluster))

    def unused(self, account: str, cluster: Cluster, gpu: Gpu) -> int:
        """What is left of an account's reservations on a cluster."""
        return self.ledgers[cluster.id].unused(gpu.name, self.now)[account]

    @cached_property
    def _held(self) -> dict[tuple[UUID, str], int]:
        """Taken in a fixed order, so that every controller sets the same GPUs aside."""
        held, owed = {}, self.owed.copy()
        by_owner: dict[str, Counter[str]] = {}
        for cluster, gpu, ledger in self._pools:
            if owed and cluster.takes_instances:
                spare = max(0, ledger.idle(gpu) - ledger.unused(gpu.name, self.now).total())
                if cluster.account not in by_owner:
                    by_owner[cluster.account] = self._owed(cluster.account)
                owed_here = by_owner[cluster.account]
                for account in sorted(filter(cluster.admits, owed)):
                    count = held[cluster.id, account] = min(spare, owed[account], owed_here[account])
                    spare -= count
                    owed[account] -= count
                    owed_here[account] -= count
        return held

    def _owed(self, owner: str | None = None) -> Counter[str]:
        """With an `owner`, counts only the backup that may be kept on that account's clusters."""
        owed: Counter[str] = Counter()
        if not any(cluster.is_unhealthy for cluster in self.clusters):
            return owed
        for cluster, gpu, ledger in self._pools:
            if cluster.is_unhealthy:
                # Otherwise an account could hold anyone's GPUs, by reserving those of a cluster that it made up.
                is_binding = owner in (None, cluster.account)
                valid = [it for it in ledger.reservations if cluster.is_open_to(it.account)]
                counted = ledger.changed(reservations=[it for it in valid if is_binding or it.by_admin])
                backed = counted.reserved(gpu.name, self.now, backup=True)
                # A cluster that only cannot start instances keeps those that it has.
                owed.update(backed if cluster.lost else backed & ledger.unused(gpu.name, self.now))
            if not cluster.lost:
                for claim in ledger.claims_on(gpu.name):
                    owed[claim.account] -= claim.gpu_count if claim.backup else 0
        return +owed

    @cached_property
    def _pools(self) -> list[tuple[Cluster, Gpu, Ledger]]:
        clusters = sorted(self.clusters, key=lambda cluster: (cluster.name, cluster.id))
        return [(it, gpu, self.ledgers[it.id]) for it in clusters if (gpu := it.gpu(self.gpu_name))]
