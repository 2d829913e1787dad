"""Tracks clusters' heartbeats, and measures how far the wall clock jumps between them.

An instance's GPU time is measured on the wall clock, because the instance can outlive the `icms` process that started
it. A jump of that clock must not count as GPU time. Each cluster's record therefore keeps a running total of the jumps,
which every heartbeat updates. An instance's GPU time is corrected by the change in that total since the instance was
given its GPUs.
"""

from collections.abc import Callable
from datetime import datetime
from uuid import UUID

from fnplane_contracts.agents import HEARTBEAT_SECONDS
from fnplane_core.clock import Clock
from fnplane_icms.inventory.store import Cluster

_MIN_STEP_SECONDS = 2
_STALE_READ_SECONDS = 45  # A newly seen heartbeat can be this much older than the replica's previous read.
_SILENT_AFTER_SECONDS = 2 * HEARTBEAT_SECONDS + 5  # A heartbeat is not stored if the stored one is recent.
_HEARTBEATS_KEPT = 8  # A request may still hold a cluster record that has since been replaced.


class HeartbeatTracker:
    """Notes the time of each cluster's heartbeats on the monotonic clock as well as on the wall clock.

    Comparing the two reveals steps (jumps) of the wall clock.
    """

    def __init__(self, clock: Clock, monotonic: Callable[[], float]) -> None:
        self._clock = clock
        self._monotonic = monotonic
        self._latest: dict[UUID, dict[datetime, float]] = {}
        """For each cluster id, maps the wall-clock times of recent heartbeats (`seen_at`) to their monotonic times."""
        self._observed_at: float | None = None

    def observe(self, clusters: list[Cluster]) -> None:
        """Note each cluster's latest heartbeat, and forget deleted clusters.

        Call this every few seconds, and pass every cluster that exists.
        """
        for cluster in clusters:
            self.seconds_since_heartbeat(cluster)
        self._latest = {cluster.id: self._latest[cluster.id] for cluster in clusters if cluster.id in self._latest}
        self._observed_at = self._monotonic()

    def seconds_since_heartbeat(self, cluster: Cluster) -> float:
        """Return the seconds since the cluster's last heartbeat, or 0 if it has never sent one.

        The time is measured on the monotonic clock.
        """
        if cluster.seen_at is None:
            return 0
        latest, now = self._latest.setdefault(cluster.id, {}), self._monotonic()
        if cluster.seen_at not in latest:
            age = max(0, (self._clock() - cluster.seen_at).total_seconds())
            if self._observed_at is not None and age > now - self._observed_at + _STALE_READ_SECONDS:
                age = now - self._observed_at  # It was written since our last read, whatever the writer's clock said.
            if len(latest) >= _HEARTBEATS_KEPT:
                del latest[next(iter(latest))]
            latest[cluster.seen_at] = now - age
        return now - latest[cluster.seen_at]

    def is_silent(self, cluster: Cluster) -> bool:
        """Return whether the cluster's agent has missed two heartbeats, which is long before it counts as lost."""
        return cluster.lost or self.seconds_since_heartbeat(cluster) > _SILENT_AFTER_SECONDS

    def clock_steps(self, cluster: Cluster) -> float:
        """Return the net seconds by which the control plane's clock has jumped since a cluster's first heartbeat.

        The cluster's record holds the total up to its latest heartbeat. This method adds any jump since then.
        """
        if cluster.seen_at is None:
            return cluster.clock_steps
        step = (self._clock() - cluster.seen_at).total_seconds() - self.seconds_since_heartbeat(cluster)
        return cluster.clock_steps + (step if abs(step) >= _MIN_STEP_SECONDS else 0)

    def with_heartbeat(self, cluster: Cluster) -> Cluster:
        """Return a copy of the cluster's record that shows a heartbeat received now, and is not marked as lost."""
        steps = self.clock_steps(cluster)
        return cluster.changed(seen_at=self._clock(), clock_steps=steps, lost=False, awaits_agent=False)
