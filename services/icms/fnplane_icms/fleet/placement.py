"""Chooses a cluster for an instance, or explains why no cluster can take it."""

from collections import Counter
from collections.abc import Iterable, Set
from dataclasses import dataclass
from datetime import timedelta
from uuid import UUID

from fnplane_core.clients.agent_link import HEARTBEAT_SECONDS
from fnplane_core.clients.icms import Consent
from fnplane_core.identity import DEFAULT_ACCOUNT
from fnplane_core.workloads import Gpu, InstanceState, InstanceType, RuntimeKind, WorkloadSpec, find_instance_type
from fnplane_icms.clusters.store import Cluster, covers
from fnplane_icms.fleet.capacity import Capacity
from fnplane_icms.fleet.store import Instance

_MOST_CLUSTERS_NAMED = 5
_QUIET_AFTER = timedelta(seconds=2 * HEARTBEAT_SECONDS)


@dataclass(frozen=True)
class Site:
    """A cluster that could run a workload if it has free capacity, with the matching GPU and instance type."""

    cluster: Cluster
    gpu: Gpu
    instance_type: InstanceType


@dataclass(frozen=True)
class Unplaced:
    """Why an instance could not be placed. `hopeless` means that no registered cluster could run it even if idle."""

    reason: str
    hopeless: bool = False


def sites(spec: WorkloadSpec, clusters: list[Cluster]) -> list[Site] | Unplaced:
    """Return the clusters that could run the workload if they had capacity, or the reason that there are none."""
    wanted, account = spec.placement, spec.launch.account
    offering = [
        Site(cluster, *offer)
        for cluster in clusters
        if cluster.admits(account, spec.launch.runtimes)
        and (offer := find_instance_type(cluster.gpus, wanted.gpu, wanted.instance_type))
    ]
    if not offering:
        return Unplaced(f"No cluster offers {wanted.instance_type}.", hopeless=True)
    lookalikes = _lookalikes(spec, [cluster for cluster in clusters if cluster.is_open_to(account)])
    passing = [site for site in offering if not _mismatch(spec, site.cluster, lookalikes)]
    if not passing:
        filters = "backend, clusters, regions, availabilityZones, attributes and volumes"
        why = _listed((site, _mismatch(spec, site.cluster, lookalikes)) for site in offering)
        return Unplaced(f"No cluster that offers {wanted.instance_type} matches the {filters}; {why}.", hopeless=True)
    able = [site for site in passing if not spec.launch.runtimes.isdisjoint(site.cluster.runtimes)]
    if not able:
        kind = "processes" if RuntimeKind.PROCESS in spec.launch.runtimes else "container images"
        kind = "charts" if spec.launch.chart else kind
        had = _listed((site, f"has {' and '.join(site.cluster.runtimes) or 'none'}") for site in passing)
        return Unplaced(f"No cluster with {wanted.instance_type} has a runtime for {kind}; {had}.", hopeless=True)
    return able


def with_closed_clusters(unplaced: Unplaced, spec: WorkloadSpec, clusters: list[Cluster]) -> Unplaced:
    """Extend the reason with the clusters that would fit and are offered to the account, but do not admit it.

    If there are any, the result is not `hopeless`, so the instance waits instead of failing.
    """
    wanted, account = spec.placement, spec.launch.account
    closed = [
        (Site(cluster, *offer), _why_closed(cluster, account))
        for cluster in clusters
        if cluster.is_offered_to(account)
        and not cluster.admits(account, spec.launch.runtimes)
        and not _mismatch(spec, cluster)
        if (offer := find_instance_type(cluster.gpus, wanted.gpu, wanted.instance_type))
    ]
    if not closed:
        return unplaced
    reason = f"No cluster that it may use offers {wanted.instance_type}." if unplaced.hopeless else unplaced.reason
    return Unplaced(f"{reason} Of the other accounts' clusters, {_listed(closed)}.")


def _why_closed(cluster: Cluster, account: str) -> str:
    if cluster.is_open_to(account):
        return f"runs containers only for its owner ({(cluster.firewall_trouble or '').rstrip('.')})"
    state = "has withdrawn from it" if cluster.consent_of(account) is Consent.WITHDRAWN else "has not accepted it"
    return f"is offered by {cluster.account}, but this account {state} (`fnplane cluster accept {cluster.id}`)"


def _lookalikes(spec: WorkloadSpec, clusters: list[Cluster]) -> set[UUID]:
    """Return the ids of clusters that match a name in the specification, but are not the ones that it refers to.

    Owners choose their own cluster and group names, so names can collide. A name refers to the account's own clusters,
    and to those that an admin runs for it. If none of these has the name, it refers to another account's cluster,
    provided that only one account uses the name.
    """
    wanted, account = spec.placement, spec.launch.account
    namesakes = [[it for it in clusters if it.name == name] for name in {*wanted.clusters, *wanted.zones}]
    namesakes.append([it for it in clusters if it.group_name == wanted.backend])
    found: set[UUID] = set()
    for group in namesakes:
        others = [it for it in group if it.account != account and not _is_run_by_admin(it, account)]
        if len(others) < len(group) or len({it.account for it in others}) > 1:
            found.update(it.id for it in others)
    return found


def _is_run_by_admin(cluster: Cluster, account: str) -> bool:
    return cluster.account == DEFAULT_ACCOUNT and covers(cluster.approved_accounts, account)


def ranked(
    sites: list[Site], capacity: Capacity, account: str, instance: Instance, siblings: list[Instance]
) -> list[Site] | Unplaced:
    """Return the candidates that have capacity for an instance, best first, or the reason that there are none.

    The order prefers a cluster that already has the instance's claim, then one where the slot has not failed, one with
    a recent heartbeat, one with reserved GPUs, the fewest sibling instances, and the most free GPUs.
    """
    id, crowding = instance.id, Counter(it.cluster_id for it in siblings if it.state is not InstanceState.ENDED)

    def is_claimed(site: Site) -> bool:
        """Return whether an earlier placement attempt already claimed GPUs for the instance on this cluster."""
        return id in capacity.ledgers[site.cluster.id].claims

    def rank(site: Site, free: int) -> tuple[int, ...]:
        cluster = site.cluster
        return (
            not is_claimed(site),
            instance.failed_on.index(cluster.id) if cluster.id in instance.failed_on else -1,
            cluster.seen_at is None or abs(capacity.now - cluster.seen_at) > _QUIET_AFTER,
            not capacity.unused(account, cluster, site.gpu),
            crowding[cluster.id],
            -free,
        )

    rooms = [(site, capacity.free(account, site.cluster, site.gpu)) for site in sites if site.cluster.takes_instances]
    if roomy := [(site, free) for site, free in rooms if free >= site.instance_type.gpu_count or is_claimed(site)]:
        return [site for site, _ in sorted(roomy, key=lambda room: rank(*room))]
    lacks = [(site, _lack(site, capacity, account)) for site in sites]
    return Unplaced(f"An instance needs {sites[0].instance_type.gpu_count} {sites[0].gpu.name}; {_listed(lacks)}.")


def tied_down(
    sites: list[Site], capacity: Capacity, account: str, wanted: int, instances: list[Instance]
) -> Unplaced | None:
    """Return a reason to wait if the next instance belongs to a reservation on an unhealthy cluster, or else None.

    A reservation that has opted out of backup pins as many instances as it can hold. Those wait for its cluster, and
    are not placed elsewhere.
    """
    waiting = {site.cluster.id: site for site in sites if site.cluster.is_unhealthy}
    shares = {id: share for id, site in waiting.items() if (share := _unbacked(site, capacity, account, instances))}
    elsewhere = sum(instance.counts and instance.cluster_id not in shares for instance in instances)
    if not shares or elsewhere < wanted - sum(shares.values()):
        return None
    why = _listed((waiting[id], _lack(waiting[id], capacity, account)) for id in shares)
    return Unplaced(f"An instance waits for its reservation, which has opted out of backup; {why}.")


def _unbacked(site: Site, capacity: Capacity, account: str, instances: list[Instance]) -> int:
    """Return how many of a workload's instances fit in the account's reservations without backup on this cluster.

    The reserved GPUs are assigned to the account's oldest claims first.
    """
    ledger, ours = capacity.ledgers[site.cluster.id], {instance.workload_id for instance in instances}
    left, share = ledger.reserved(site.gpu.name, capacity.now, backup=False)[account], 0
    for claim in sorted(ledger.claims_on(site.gpu.name, account), key=lambda claim: claim.made_at):
        if claim.gpu_count <= left:
            left -= claim.gpu_count
            share += claim.workload_id in ours
    return share + left // site.instance_type.gpu_count


def _lack(site: Site, capacity: Capacity, account: str) -> str:
    """Return a phrase that says why a candidate cannot take an instance now."""
    cluster, gpu, ledger = site.cluster, site.gpu, capacity.ledgers[site.cluster.id]
    if not cluster.is_connected:
        return "is not connected"
    if cluster.problem:
        return f"is unhealthy ({cluster.problem.rstrip('.')})"
    if not cluster.takes_instances:
        return "is cordoned"
    free = capacity.free(account, cluster, gpu)
    if gpu.max_instances is not None and len(ledger.claims_on(gpu.name)) >= gpu.max_instances:
        return "has no free node, and gives each instance one to itself"
    kept = ledger.idle(gpu) - free
    return f"has {free} free" + (f" and {kept} reserved for other accounts" if kept else "")


def _mismatch(spec: WorkloadSpec, cluster: Cluster, lookalikes: Set[UUID] = frozenset()) -> str | None:
    """Return a phrase that says which placement filter the cluster fails, or None if it passes them all."""
    wanted = spec.placement
    if cluster.id in lookalikes:
        return f"of account {cluster.account} shares the name asked for with another account's cluster"
    if wanted.backend not in (None, cluster.group_name):
        return f"is of backend {cluster.group_name}"
    # Each cluster is its own zone.
    if any(names and cluster.name not in names for names in (wanted.clusters, wanted.zones)):
        return "is not among those named"
    if wanted.regions and cluster.region not in map(str.lower, wanted.regions):
        return f"is in region {cluster.region}"
    if missing := set(wanted.attributes) - cluster.effective_attributes:
        return f"lacks the attribute {min(missing)}"
    if missing := {mount.name for mount in spec.launch.volumes} - set(cluster.volumes_for(spec.launch.account)):
        return f"offers this account no volume {min(missing)}"
    return None


def _listed(facts: Iterable[tuple[Site, str | None]]) -> str:
    told = sorted(f"cluster {site.cluster.name} {fact}" for site, fact in facts)
    more = len(told) - _MOST_CLUSTERS_NAMED
    return ", ".join(told[:_MOST_CLUSTERS_NAMED]) + (f", and {more} more" if more > 0 else "")
