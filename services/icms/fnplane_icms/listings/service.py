"""Builds the listings, from the same capacity calculation that placement uses."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from fnplane_core.clients.cluster_groups import node_type, suits
from fnplane_core.clock import Clock
from fnplane_core.workloads import InstanceState
from fnplane_icms.clusters.store import ClusterStore
from fnplane_icms.fleet.capacity import Capacity
from fnplane_icms.fleet.placement import Site
from fnplane_icms.fleet.store import FleetStore
from fnplane_icms.listings.schemas import ClusterUsage, Counts, Filters, GpuUsage, RegionUsage, TypeDetails, TypeUsage


@dataclass(frozen=True)
class Opening(Site):
    """One instance type on one cluster, with its free capacity for an account."""

    room: int
    """How many more instances the account could start."""


class Listings:
    def __init__(self, clusters: ClusterStore, fleet: FleetStore, clock: Clock) -> None:
        self._clusters = clusters
        self._fleet = fleet
        self._clock = clock

    async def openings(self, account: str, filters: Filters) -> list[Opening]:
        """Return a filtered list of the instance types on each cluster that accepts the account's instances."""
        clusters = await self._clusters.all()
        ledgers = await self._clusters.ledgers(clusters)
        names = {gpu.name for cluster in clusters for gpu in cluster.gpus}
        capacities = {name: Capacity(name, clusters, ledgers, self._clock()) for name in names}
        found = []
        for cluster in (it for it in clusters if it.admits(account) and it.takes_instances):
            for gpu in cluster.gpus:
                free = capacities[gpu.name].free(account, cluster, gpu)
                nodes = (gpu.max_instances or gpu.capacity) - len(ledgers[cluster.id].claims_on(gpu.name))
                found += [
                    Opening(cluster, gpu, kind, max(0, min(free // kind.gpu_count, nodes)))
                    for kind in gpu.instance_types
                ]
        return [opening for opening in found if _passes(opening, filters)]

    async def instance_types(self, account: str, filters: Filters) -> dict[str, list[TypeDetails]]:
        alike: dict[str, dict[str, list[Opening]]] = defaultdict(lambda: defaultdict(list))
        for opening in await self.openings(account, filters):
            alike[opening.gpu.name][opening.instance_type.name].append(opening)
        return {gpu: [_details(openings) for openings in types.values()] for gpu, types in sorted(alike.items())}

    async def usage(self, account: str) -> list[GpuUsage]:
        """Count the account's instances by GPU, instance type, region and cluster.

        Those not started yet are pending.
        """
        tree: dict[str, dict[str, dict[str, list[ClusterUsage]]]] = defaultdict(
            lambda: defaultdict(lambda: defaultdict(list))
        )
        for cluster in await self._clusters.all():
            claimed, pending = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
            for claim in (await self._clusters.ledger(cluster.id)).claims.values():
                if claim.account == account:
                    record = await self._fleet.instances.get(claim.workload_id, claim.slot)
                    claimed[claim.gpu, claim.instance_type] += 1
                    pending[claim.gpu, claim.instance_type] += record is None or record.state is InstanceState.PENDING
            for (gpu, kind), count in claimed.items():
                status = Counts(active_instances=count - pending[gpu, kind], pending_instances=pending[gpu, kind])
                used = ClusterUsage(cluster_id=cluster.id, cluster_group_name=cluster.group_name, status=status)
                tree[gpu][kind][cluster.region].append(used)
        return [
            GpuUsage(gpu_name=gpu, instances=[_type_usage(kind, regions) for kind, regions in sorted(types.items())])
            for gpu, types in sorted(tree.items())
        ]


def _type_usage(name: str, regions: dict[str, list[ClusterUsage]]) -> TypeUsage:
    used = [RegionUsage(region_name=region, clusters=regions[region]) for region in sorted(regions)]
    return TypeUsage(instance_name=name, regions=used)


def _passes(opening: Opening, filters: Filters) -> bool:
    cluster = opening.cluster
    return (
        _is_among(cluster.region, filters.regions)
        and _is_among(cluster.name, filters.clusters)
        and _is_among(cluster.group_name, filters.backends)
        and _is_among(opening.gpu.name, filters.gpus)
        and _is_among(opening.instance_type.name, filters.instance_type)
        and suits(opening.instance_type, filters.instance_type_usage)
        and set(filters.attributes) <= cluster.effective_attributes
        and (opening.room > 0 or not filters.capacity_validation)
    )


def _is_among(name: str, names: Iterable[str]) -> bool:
    return not names or name.lower() in map(str.lower, names)


def _details(openings: list[Opening]) -> TypeDetails:
    kind, clusters = openings[0].instance_type, [opening.cluster for opening in openings]
    return TypeDetails.model_validate(
        kind.model_dump(exclude={"default"})
        | {
            "defaultable": kind.default,
            "nodeType": node_type(kind),
            "gpuName": openings[0].gpu.name,
            "availableCapacity": sum(opening.room for opening in openings),
            "clusters": sorted({cluster.name for cluster in clusters}),
            "regions": sorted({cluster.region for cluster in clusters}),
            "attributes": sorted({name for cluster in clusters for name in cluster.effective_attributes}),
        }
    )
