"""Lists the GPUs and instance types that an account can deploy on.

Free capacity is counted by the same rules that are used to choose a cluster for a new instance.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from fnplane_contracts.cluster_groups import is_usable_for, node_type
from fnplane_contracts.workloads import InstanceState
from fnplane_core.clock import Clock
from fnplane_icms.fleet.capacity import Capacity
from fnplane_icms.fleet.placement import Candidate
from fnplane_icms.fleet.store import FleetStore
from fnplane_icms.inventory.store import ClusterStore
from fnplane_icms.listings.schemas import (
    ClusterInstanceUsage,
    GpuInstanceUsage,
    InstanceCounts,
    InstanceTypeCounts,
    InstanceTypeDetails,
    ListingFilters,
    RegionUsage,
)


@dataclass(frozen=True)
class AvailableCapacity(Candidate):
    """One instance type on one cluster, with its free capacity for an account."""

    instances: int
    """How many more instances of this type the cluster has room for now, ignoring the account's GPU limit."""


class ListingService:
    """Lists the capacity that is available to an account, and counts the account's instances."""

    def __init__(self, clusters: ClusterStore, fleet: FleetStore, clock: Clock) -> None:
        self._clusters = clusters
        self._fleet = fleet
        self._clock = clock

    async def available_capacity(self, account: str, filters: ListingFilters) -> list[AvailableCapacity]:
        """Return the free capacity of each instance type on each cluster that the account may use.

        Only results that match `filters` are returned. A cluster is left out unless it is healthy and accepts instances
        now. A type that has no free capacity is included, unless the filters exclude it.
        """
        clusters = await self._clusters.all()
        ledgers = await self._clusters.ledgers(clusters)
        names = {gpu.name for cluster in clusters for gpu in cluster.gpus}
        capacities = {name: Capacity(name, clusters, ledgers, self._clock()) for name in names}
        entries = []
        for cluster in clusters:
            if not (cluster.admits(account) and cluster.takes_instances):
                continue
            for gpu in cluster.gpus:
                free = capacities[gpu.name].free(account, cluster, gpu)
                nodes = (gpu.max_instances or gpu.capacity) - len(ledgers[cluster.id].claims_on(gpu.name))
                entries += [
                    AvailableCapacity(cluster, gpu, instance_type, max(0, min(free // instance_type.gpu_count, nodes)))
                    for instance_type in gpu.instance_types
                ]
        return [entry for entry in entries if _matches_filters(entry, filters)]

    async def instance_types(self, account: str, filters: ListingFilters) -> dict[str, list[InstanceTypeDetails]]:
        grouped: dict[str, dict[str, list[AvailableCapacity]]] = defaultdict(lambda: defaultdict(list))
        for entry in await self.available_capacity(account, filters):
            grouped[entry.gpu.name][entry.instance_type.name].append(entry)
        return {
            gpu: [_instance_type_details(entries) for entries in types.values()]
            for gpu, types in sorted(grouped.items())
        }

    async def usage(self, account: str) -> list[GpuInstanceUsage]:
        """Count the account's instances by GPU, instance type, region and cluster.

        An instance that has not started yet counts as pending, and any other as active.
        """
        tree: dict[str, dict[str, dict[str, list[ClusterInstanceUsage]]]] = defaultdict(
            lambda: defaultdict(lambda: defaultdict(list))
        )
        for cluster in await self._clusters.all():
            claimed, pending = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
            for claim in (await self._clusters.ledger(cluster.id)).claims.values():
                if claim.account == account:
                    record = await self._fleet.instances.get(claim.workload_id, claim.slot)
                    claimed[claim.gpu, claim.instance_type] += 1
                    pending[claim.gpu, claim.instance_type] += record is None or record.state is InstanceState.PENDING
            for (gpu, instance_type), count in claimed.items():
                status = InstanceCounts(
                    active_instances=count - pending[gpu, instance_type], pending_instances=pending[gpu, instance_type]
                )
                used = ClusterInstanceUsage(cluster_id=cluster.id, cluster_group_name=cluster.group_name, status=status)
                tree[gpu][instance_type][cluster.region].append(used)
        return [
            GpuInstanceUsage(
                gpu_name=gpu,
                instances=[_type_usage(instance_type, regions) for instance_type, regions in sorted(types.items())],
            )
            for gpu, types in sorted(tree.items())
        ]


def _type_usage(name: str, regions: dict[str, list[ClusterInstanceUsage]]) -> InstanceTypeCounts:
    used = [RegionUsage(region_name=region, clusters=regions[region]) for region in sorted(regions)]
    return InstanceTypeCounts(instance_name=name, regions=used)


def _matches_filters(entry: AvailableCapacity, filters: ListingFilters) -> bool:
    cluster = entry.cluster
    return (
        _is_among(cluster.region, filters.regions)
        and _is_among(cluster.name, filters.clusters)
        and _is_among(cluster.group_name, filters.backends)
        and _is_among(entry.gpu.name, filters.gpus)
        and _is_among(entry.instance_type.name, filters.instance_type)
        and is_usable_for(entry.instance_type, filters.instance_type_usage)
        and set(filters.attributes) <= cluster.effective_attributes
        and (entry.instances > 0 or not filters.capacity_validation)
    )


def _is_among(name: str, names: Iterable[str]) -> bool:
    return not names or name.lower() in map(str.lower, names)


def _instance_type_details(entries: list[AvailableCapacity]) -> InstanceTypeDetails:
    instance_type, clusters = entries[0].instance_type, [entry.cluster for entry in entries]
    return InstanceTypeDetails.model_validate(
        instance_type.model_dump(exclude={"default"})
        | {
            "defaultable": instance_type.default,
            "nodeType": node_type(instance_type),
            "gpuName": entries[0].gpu.name,
            "availableCapacity": sum(entry.instances for entry in entries),
            "clusters": sorted({cluster.name for cluster in clusters}),
            "regions": sorted({cluster.region for cluster in clusters}),
            "attributes": sorted({name for cluster in clusters for name in cluster.effective_attributes}),
        }
    )
