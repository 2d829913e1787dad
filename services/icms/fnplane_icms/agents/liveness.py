"""Detects that a cluster's agent has gone silent, and that it has come back.

A cluster's record holds the time of its last heartbeat in `seen_at`. An `icms` replica does not compare that time with
its own clock, so the replicas' clocks need not agree. Instead, it measures how long it has seen the value stay the
same. Time in which the replica was not running, or could not read the database, does not count as silence.
"""

import logging
from datetime import datetime, timedelta
from uuid import UUID

from fnplane_contracts.agents import HEARTBEAT_SECONDS, POLL_SECONDS
from fnplane_icms.fleet.controller import InstanceController
from fnplane_icms.inventory.store import Cluster, ClusterStore

log = logging.getLogger(__name__)

_TARGET_POLLS_PER_SECOND = 5
_MAX_POLL_DELAY_SECONDS = 30


class LivenessMonitor:
    """Records agents' heartbeats, and marks a cluster as lost when its agent has been silent for `timeout`."""

    def __init__(self, clusters: ClusterStore, controller: InstanceController, timeout: timedelta) -> None:
        self.interval = timeout / 24
        self._clusters = clusters
        self._controller = controller
        self._timeout = timeout
        self._renew_after = min(timeout / 6, timedelta(seconds=HEARTBEAT_SECONDS))
        self._heartbeats = controller.heartbeats
        self._connected = 0
        self._checked_at = controller.monotonic()
        self._silent_for: dict[tuple[UUID, datetime], timedelta] = {}

    async def record_heartbeat(self, cluster: Cluster) -> Cluster:
        """Record a request from the cluster's agent as a heartbeat, and return the updated cluster.

        Requests are ignored until the agent has first reported its capacity. To limit database writes, a heartbeat is
        then stored only if one of these holds:

        - The stored heartbeat is getting old.
        - The cluster was marked as lost, or no agent has connected since its keys were revoked.
        - The wall clock has jumped since the stored heartbeat.
        """
        if cluster.seen_at is None:
            return cluster
        self._silent_for.pop((cluster.id, cluster.seen_at), None)
        is_back = cluster.lost or cluster.awaits_agent
        has_stepped = self._heartbeats.clock_steps(cluster) != cluster.clock_steps
        if (
            not (is_back or has_stepped)
            and self._heartbeats.seconds_since_heartbeat(cluster) < self._renew_after.total_seconds()
        ):
            return cluster
        renewed = await self._clusters.update_as_agent(cluster, self._heartbeats.with_heartbeat)
        if is_back:
            log.info("Cluster %s is back", cluster.name)
            await self._controller.cluster_changed(cluster.id)
        return renewed

    def poll_delay_seconds(self, cluster: Cluster) -> float:
        """Return how many seconds the agent should wait between polls for its instances, or 0 for its default interval.

        The delay grows with the number of connected agents, to limit the total rate of polls. A long delay does not
        hold up changes, because a notification on the bus makes the agent poll at once.
        """
        delay = min(
            self._connected / _TARGET_POLLS_PER_SECOND, _MAX_POLL_DELAY_SECONDS, self._timeout.total_seconds() / 4
        )
        return delay if cluster.seen_at and delay > POLL_SECONDS else 0

    async def check(self) -> None:
        """Mark the clusters that have been silent for too long as lost. Call this method once every `self.interval`."""
        clusters, now = await self._clusters.all(), self._controller.monotonic()
        self._heartbeats.observe(clusters)
        elapsed = min(timedelta(seconds=now - self._checked_at), 2 * self.interval)
        self._checked_at = now
        connected = {(stored.id, stored.seen_at): stored for stored in clusters if stored.seen_at and not stored.lost}
        self._connected = len(connected)
        self._silent_for = {
            key: self._silent_for[key] + elapsed if key in self._silent_for else timedelta(0) for key in connected
        }
        # Another replica may have heard from the agent for up to `_renew_after` without storing a heartbeat.
        limit = self._timeout + self._renew_after
        for cluster in [connected[key] for key, silent in self._silent_for.items() if silent >= limit]:
            if await self._clusters.replace(cluster.changed(lost=True)):
                log.warning("Cluster %s is lost, as it has been silent since %s", cluster.name, cluster.seen_at)
                await self._controller.cluster_changed(cluster.id)
