"""Choosing a cluster for an instance, or saying why there is none."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from fnplane_core.workloads import Gpu, InstanceType, RuntimeKind, WorkloadSpec, find_instance_type
from fnplane_icms.clusters.store import Cluster, Ledger

_MOST_CLUSTERS_NAMED = 5


@dataclass(frozen=True)
class Site:
    """A cluster that could run a workload, given room."""

    cluster: Cluster
    gpu: Gpu
    instance_type: InstanceType

    def free(self, ledger: Ledger) -> int:
        return max(0, self.gpu.capacity - ledger.used(self.gpu.name))


@dataclass(frozen=True)
class Unplaced:
    reason: str
    hopeless: bool = False


def sites(spec: WorkloadSpec, clusters: list[Cluster]) -> list[Site] | Unplaced:
    wanted = spec.placement
    offering = [
        Site(cluster, *offer)
        for cluster in clusters
        if cluster.is_open_to(spec.launch.account)
        and (offer := find_instance_type(cluster.gpus, wanted.gpu, wanted.instance_type))
    ]
    if not offering:
        return Unplaced(f"No cluster offers {wanted.instance_type}.", hopeless=True)
    passing = [site for site in offering if _passes_filters(spec, site.cluster)]
    if not passing:
        filters = "backend, clusters, regions, availabilityZones and attributes"
        return Unplaced(f"No cluster that offers {wanted.instance_type} matches the {filters}.", hopeless=True)
    able = [site for site in passing if not spec.launch.runtimes.isdisjoint(site.cluster.runtimes)]
    if not able:
        kind = "processes" if RuntimeKind.PROCESS in spec.launch.runtimes else "container images"
        had = _listed(
            [f"cluster {it.cluster.name} has {' and '.join(it.cluster.runtimes) or 'none'}" for it in passing]
        )
        return Unplaced(f"No cluster with {wanted.instance_type} has a runtime for {kind}; {had}.", hopeless=True)
    return able


def choose(
    sites: list[Site], ledgers: Mapping[UUID, Ledger], workload_id: UUID, instance_id: str, now: datetime
) -> Site | Unplaced:
    """Spread a workload over clusters, and among equals take the emptiest."""
    for site in sites:
        if instance_id in ledgers[site.cluster.id].claims:  # A controller got this far before.
            return site

    def crowding(site: Site) -> tuple[int, int]:
        ledger = ledgers[site.cluster.id]
        return sum(claim.workload_id == workload_id for claim in ledger.claims.values()), -site.free(ledger)

    def has_room(site: Site) -> bool:
        return site.cluster.is_connected(now) and site.free(ledgers[site.cluster.id]) >= site.instance_type.gpu_count

    if roomy := list(filter(has_room, sites)):
        return min(roomy, key=crowding)
    lacks = [
        f"cluster {site.cluster.name} "
        + (f"has {site.free(ledgers[site.cluster.id])} free" if site.cluster.is_connected(now) else "is not connected")
        for site in sites
    ]
    return Unplaced(f"An instance needs {sites[0].instance_type.gpu_count} {sites[0].gpu.name}; {_listed(lacks)}.")


def _passes_filters(spec: WorkloadSpec, cluster: Cluster) -> bool:
    wanted = spec.placement
    return (
        wanted.backend in (None, cluster.group_name)
        and all(cluster.name in names for names in (wanted.clusters, wanted.zones) if names)  # A cluster is a zone.
        and (not wanted.regions or cluster.region in map(str.lower, wanted.regions))
        and set(wanted.attributes) <= {*cluster.attributes, *cluster.custom_attributes}
    )


def _listed(facts: list[str]) -> str:
    more = len(facts) - _MOST_CLUSTERS_NAMED
    return ", ".join(facts[:_MOST_CLUSTERS_NAMED]) + (f", and {more} more" if more > 0 else "")
