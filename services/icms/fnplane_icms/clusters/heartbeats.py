"""Measuring the steps that the wall clock takes between a cluster's heartbeats.

GPU time spans restarts and replicas, so the steps that one process has seen are not enough. Each heartbeat adds the
step since the one before to the cluster's record, and a claim notes the sum when it is made.
"""

from collections.abc import Callable
from datetime import datetime
from uuid import UUID

from fnplane_core.clock import Clock
from fnplane_icms.clusters.store import Cluster

_SMALLEST_STEP_SECONDS = 2
_STALE_READ_SECONDS = 45  # A heartbeat that is new to a replica can be this much older than its last look.
_HEARTBEATS_KEPT = 8  # A request may still hold a record that has since been replaced.


class Heartbeats:
    def __init__(self, clock: Clock, monotonic: Callable[[], float]) -> None:
        self._clock = clock
        self._monotonic = monotonic
        self._latest: dict[UUID, dict[datetime, float]] = {}
        """By cluster, the monotonic time of each of its latest `seen_at`."""
        self._observed_at: float | None = None

    def observe(self, clusters: list[Cluster]) -> None:
        """Call with every cluster, every few seconds."""
        for cluster in clusters:
            self.silence(cluster)
        self._latest = {it.id: self._latest[it.id] for it in clusters if it.id in self._latest}
        self._observed_at = self._monotonic()

    def silence(self, cluster: Cluster) -> float:
        """Returns the seconds since its `seen_at`."""
        if cluster.seen_at is None:
            return 0
        latest, now = self._latest.setdefault(cluster.id, {}), self._monotonic()
        if cluster.seen_at not in latest:
            age = max(0, (self._clock() - cluster.seen_at).total_seconds())
            if self._observed_at is not None and age > now - self._observed_at + _STALE_READ_SECONDS:
                age = now - self._observed_at  # It was written since then, whatever its writer's clock said.
            if len(latest) >= _HEARTBEATS_KEPT:
                del latest[next(iter(latest))]
            latest[cluster.seen_at] = now - age
        return now - latest[cluster.seen_at]

    def clock_steps(self, cluster: Cluster) -> float:
        """Returns its `clock_steps`, with any step since its `seen_at`."""
        if cluster.seen_at is None:
            return cluster.clock_steps
        step = (self._clock() - cluster.seen_at).total_seconds() - self.silence(cluster)
        return cluster.clock_steps + (step if abs(step) >= _SMALLEST_STEP_SECONDS else 0)

    def renewed(self, cluster: Cluster) -> Cluster:
        """Returns the cluster as it is once its agent has been heard now."""
        steps = self.clock_steps(cluster)
        return cluster.changed(seen_at=self._clock(), clock_steps=steps, lost=False, awaits_agent=False)
