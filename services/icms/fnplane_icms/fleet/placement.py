"""Chooses a cluster for an instance, or explains why no cluster can take it."""

from collections import Counter
from collections.abc import Iterable, Set
from dataclasses import dataclass
from datetime import timedelta
from uuid import UUID

from fnplane_contracts.accounts import DEFAULT_ACCOUNT
from fnplane_contracts.agents import HEARTBEAT_SECONDS
from fnplane_contracts.clusters import ClusterConsent
from fnplane_contracts.enums import RuntimeKind
from fnplane_contracts.fleet import WorkloadSpec
from fnplane_contracts.workloads import Gpu, InstanceState, InstanceType, find_instance_type
from fnplane_icms.fleet.capacity import Capacity
from fnplane_icms.fleet.store import InstanceRecord
from fnplane_icms.inventory.store import Cluster, includes_account

_MAX_CLUSTERS_NAMED = 5
_QUIET_AFTER = timedelta(seconds=2 * HEARTBEAT_SECONDS)


@dataclass(frozen=True)
class Candidate:
    """A cluster that could run a workload if it has free capacity, with the matching GPU and instance type."""

    cluster: Cluster
    gpu: Gpu
    instance_type: InstanceType


@dataclass(frozen=True)
class Unplaced:
    """Why an instance could not be placed on a cluster.

    If `hopeless` is set, waiting for free GPUs would not help: no registered cluster could run the instance even if
    that cluster were empty.
    """

    reason: str
    hopeless: bool = False


def find_candidates(spec: WorkloadSpec, clusters: list[Cluster]) -> list[Candidate] | Unplaced:
    """Return the clusters that meet the requirements of a deployment or task, or the reason that none does.

    Free capacity is not checked, and neither is whether a cluster is healthy and accepts instances now.
    """
    wanted, account = spec.placement, spec.launch.account
    offering = [
        Candidate(cluster, *offer)
        for cluster in clusters
        if cluster.admits(account, spec.launch.runtimes)
        and (offer := find_instance_type(cluster.gpus, wanted.gpu, wanted.instance_type))
    ]
    if not offering:
        return Unplaced(f"No cluster offers {wanted.instance_type}.", hopeless=True)
    collisions = _name_collisions(spec, [cluster for cluster in clusters if cluster.is_open_to(account)])
    passing = [candidate for candidate in offering if not _mismatch_reason(spec, candidate.cluster, collisions)]
    if not passing:
        filters = "backend, clusters, regions, availabilityZones, attributes and volumes"
        reasons = _format_reasons(
            (candidate, _mismatch_reason(spec, candidate.cluster, collisions)) for candidate in offering
        )
        return Unplaced(
            f"No cluster that offers {wanted.instance_type} matches the {filters}; {reasons}.", hopeless=True
        )
    runnable = [candidate for candidate in passing if not spec.launch.runtimes.isdisjoint(candidate.cluster.runtimes)]
    if not runnable:
        kind = "processes" if RuntimeKind.PROCESS in spec.launch.runtimes else "container images"
        kind = "charts" if spec.launch.chart else kind
        runtimes = _format_reasons(
            (candidate, f"has {' and '.join(candidate.cluster.runtimes) or 'none'}") for candidate in passing
        )
        return Unplaced(f"No cluster with {wanted.instance_type} has a runtime for {kind}; {runtimes}.", hopeless=True)
    if spec.launch.bundle and not (runnable := [it for it in runnable if it.cluster.bundle_python]):
        return Unplaced(f"The agents with {wanted.instance_type} are too old to run a bundle.", hopeless=True)
    if spec.launch.secret_environment and not (runnable := [it for it in runnable if it.cluster.sets_secret_variables]):
        reason = f"The agents with {wanted.instance_type} are too old to set secrets as environment variables."
        return Unplaced(reason, hopeless=True)
    return runnable


def explain_closed_clusters(unplaced: Unplaced, spec: WorkloadSpec, clusters: list[Cluster]) -> Unplaced:
    """Extend the reason why an instance was not placed, by naming suitable clusters that it may not use yet.

    These are clusters that other accounts offer to the instance's account. Such a cluster is unusable until the account
    accepts the offer, or after the account withdraws its acceptance. It also runs no containers for other accounts
    while its agent's firewall is broken.

    These obstacles can go away. So if any cluster is named, the result's `hopeless` flag is False, and the instance
    waits instead of failing.
    """
    wanted, account = spec.placement, spec.launch.account
    closed = [
        (Candidate(cluster, *offer), _closed_reason(cluster, account))
        for cluster in clusters
        if cluster.is_offered_to(account)
        and not cluster.admits(account, spec.launch.runtimes)
        and not _mismatch_reason(spec, cluster)
        if (offer := find_instance_type(cluster.gpus, wanted.gpu, wanted.instance_type))
    ]
    if not closed:
        return unplaced
    reason = f"No cluster that it may use offers {wanted.instance_type}." if unplaced.hopeless else unplaced.reason
    return Unplaced(f"{reason} Of the other accounts' clusters, {_format_reasons(closed)}.")


def _closed_reason(cluster: Cluster, account: str) -> str:
    if cluster.is_open_to(account):
        return f"runs containers only for its owner ({(cluster.firewall_trouble or '').rstrip('.')})"
    state = (
        "has withdrawn from it" if cluster.consent_of(account) is ClusterConsent.WITHDRAWN else "has not accepted it"
    )
    return f"is offered by {cluster.account}, but this account {state} (`fnplane cluster accept {cluster.id}`)"


def _name_collisions(spec: WorkloadSpec, clusters: list[Cluster]) -> set[UUID]:
    """Return the ids of the clusters to exclude because they match a requested name only by coincidence.

    A deployment can request clusters or a cluster group by name, but unrelated accounts can use the same name. A name
    refers first to the deploying account's own clusters, and to clusters of the built-in account `nvcf-default` that an
    admin has approved for it. If none of those has the name, it refers to another account's clusters, provided that
    only one account uses the name. All other clusters with the name are excluded.
    """
    wanted, account = spec.placement, spec.launch.account
    groups = [[cluster for cluster in clusters if cluster.name == name] for name in {*wanted.clusters, *wanted.zones}]
    groups.append([cluster for cluster in clusters if cluster.group_name == wanted.backend])
    collisions: set[UUID] = set()
    for group in groups:
        others = [cluster for cluster in group if cluster.account != account and not _is_run_by_admin(cluster, account)]
        if len(others) < len(group) or len({cluster.account for cluster in others}) > 1:
            collisions.update(cluster.id for cluster in others)
    return collisions


def _is_run_by_admin(cluster: Cluster, account: str) -> bool:
    return cluster.account == DEFAULT_ACCOUNT and includes_account(cluster.approved_accounts, account)


def rank_candidates(
    candidates: list[Candidate],
    capacity: Capacity,
    account: str,
    instance: InstanceRecord,
    siblings: list[InstanceRecord],
) -> list[Candidate] | Unplaced:
    """Return the candidate clusters that can take an instance now, best first, or the reason that there are none.

    A cluster must be healthy, must accept instances, and must have room. These preferences decide the order, and an
    earlier one outranks a later one. Prefer a cluster:

    - on which an earlier attempt has already allocated GPUs for this instance;
    - on which the instances that this one replaces have not failed;
    - that has sent a heartbeat recently;
    - on which the account has unused reserved GPUs;
    - that runs fewer instances of the same workload;
    - that has more free GPUs.
    """
    id = instance.id
    sibling_counts = Counter(sibling.cluster_id for sibling in siblings if sibling.state is not InstanceState.ENDED)

    def is_claimed(candidate: Candidate) -> bool:
        """Return whether an earlier placement attempt already claimed GPUs for the instance on this cluster."""
        return id in capacity.ledgers[candidate.cluster.id].claims

    def rank(candidate: Candidate, free: int) -> tuple[int, ...]:
        cluster = candidate.cluster
        return (
            not is_claimed(candidate),
            instance.failed_on.index(cluster.id) if cluster.id in instance.failed_on else -1,
            cluster.seen_at is None or abs(capacity.now - cluster.seen_at) > _QUIET_AFTER,
            not capacity.unused_reserved(account, cluster, candidate.gpu),
            sibling_counts[cluster.id],
            -free,
        )

    free_gpus = [
        (candidate, capacity.free(account, candidate.cluster, candidate.gpu))
        for candidate in candidates
        if candidate.cluster.takes_instances
    ]
    if fitting := [
        (candidate, free)
        for candidate, free in free_gpus
        if free >= candidate.instance_type.gpu_count or is_claimed(candidate)
    ]:
        return [candidate for candidate, _ in sorted(fitting, key=lambda pair: rank(*pair))]
    shortages = [(candidate, _no_capacity_reason(candidate, capacity, account)) for candidate in candidates]
    return Unplaced(
        f"An instance needs {candidates[0].instance_type.gpu_count} {candidates[0].gpu.name}; "
        f"{_format_reasons(shortages)}."
    )


def waiting_for_reservation(
    candidates: list[Candidate], capacity: Capacity, account: str, wanted: int, instances: list[InstanceRecord]
) -> Unplaced | None:
    """Return why the next instance must wait for an unhealthy cluster, or None if it may be placed elsewhere.

    An account that reserves GPUs on a cluster can opt out of using substitute GPUs on other clusters. If the reserved
    cluster then becomes unhealthy, as many instances as fit in the reservation wait for it to recover. Only additional
    instances are placed on other clusters.
    """
    waiting = {candidate.cluster.id: candidate for candidate in candidates if candidate.cluster.is_unhealthy}
    shares = {
        id: share
        for id, candidate in waiting.items()
        if (share := _instances_without_backup(candidate, capacity, account, instances))
    }
    elsewhere = sum(instance.counts_as_wanted and instance.cluster_id not in shares for instance in instances)
    if not shares or elsewhere < wanted - sum(shares.values()):
        return None
    reasons = _format_reasons((waiting[id], _no_capacity_reason(waiting[id], capacity, account)) for id in shares)
    return Unplaced(f"An instance waits for its reservation, which has opted out of backup; {reasons}.")


def _instances_without_backup(
    candidate: Candidate, capacity: Capacity, account: str, instances: list[InstanceRecord]
) -> int:
    """Return how many instances of a workload (a group of identical instances) must stay on this cluster.

    A GPU reservation with `backup` turned off does not allow other clusters' GPUs to substitute for the reserved ones.
    The result is the number of the workload's instances that fit in the account's reservations of that kind on this
    cluster. The account's other workloads compete for the same GPUs, and the oldest instances get them first.
    """
    ledger, workload_ids = capacity.ledgers[candidate.cluster.id], {instance.workload_id for instance in instances}
    left, share = ledger.reserved(candidate.gpu.name, capacity.now, backup=False)[account], 0
    for claim in sorted(ledger.claims_on(candidate.gpu.name, account), key=lambda claim: claim.made_at):
        if claim.gpu_count <= left:
            left -= claim.gpu_count
            share += claim.workload_id in workload_ids
    return share + left // candidate.instance_type.gpu_count


def _no_capacity_reason(candidate: Candidate, capacity: Capacity, account: str) -> str:
    """Return a phrase, such as "is cordoned", that says why a candidate cluster cannot take an instance now."""
    cluster, gpu, ledger = candidate.cluster, candidate.gpu, capacity.ledgers[candidate.cluster.id]
    if not cluster.is_connected:
        return "is not connected"
    if cluster.error:
        return f"is unhealthy ({cluster.error.rstrip('.')})"
    if not cluster.takes_instances:
        return "is cordoned"
    free = capacity.free(account, cluster, gpu)
    if gpu.max_instances is not None and len(ledger.claims_on(gpu.name)) >= gpu.max_instances:
        return "has no free node, and gives each instance one to itself"
    withheld = ledger.idle(gpu) - free
    return f"has {free} free" + (f" and {withheld} reserved for other accounts" if withheld else "")


def _mismatch_reason(spec: WorkloadSpec, cluster: Cluster, collisions: Set[UUID] = frozenset()) -> str | None:
    """Return a phrase that says why the cluster does not suit a deployment or task, or None if it does.

    The checks cover the requested cluster names, cluster group, regions, attributes and volumes.
    """
    wanted = spec.placement
    if cluster.id in collisions:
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


def _format_reasons(reasons: Iterable[tuple[Candidate, str | None]]) -> str:
    phrases = sorted(f"cluster {candidate.cluster.name} {reason}" for candidate, reason in reasons)
    more = len(phrases) - _MAX_CLUSTERS_NAMED
    return ", ".join(phrases[:_MAX_CLUSTERS_NAMED]) + (f", and {more} more" if more > 0 else "")
