"""Detects that a cluster's agent has gone silent, and that it has come back.

Each replica measures, on its monotonic clock, how long it has observed a cluster's `seen_at` stay unchanged. Time in
which the replica was not running or could not read the store therefore does not count as silence, and the replicas'
clocks need not agree.
"""

import logging
from datetime import datetime, timedelta
from uuid import UUID

from fnplane_core.clients.agent_link import HEARTBEAT_SECONDS, POLL_SECONDS
from fnplane_icms.clusters.store import Cluster, ClusterStore
from fnplane_icms.fleet.controller import Controller

log = logging.getLogger(__name__)

_POLLS_PER_SECOND = 5
_LONGEST_REST_SECONDS = 30


class Hearing:
    def __init__(self, clusters: ClusterStore, controller: Controller, silence: timedelta) -> None:
        self.interval = silence / 24
        self._clusters = clusters
        self._controller = controller
        self._silence = silence
        self._renewal = min(silence / 6, timedelta(seconds=HEARTBEAT_SECONDS))
        self._heartbeats = controller.heartbeats
        self._connected = 0
        self._looked_at = controller.monotonic()
        self._silent: dict[tuple[UUID, datetime], timedelta] = {}

    async def heard(self, cluster: Cluster) -> Cluster:
        """Record a request from the cluster's agent as a heartbeat, and return the updated cluster.

        Requests before the agent's first offer are ignored. To limit writes, `seen_at` is stored only if it is due for
        renewal, the cluster is coming back, or the wall clock has stepped.
        """
        if cluster.seen_at is None:
            return cluster
        self._silent.pop((cluster.id, cluster.seen_at), None)
        is_back = cluster.lost or cluster.awaits_agent
        has_stepped = self._heartbeats.clock_steps(cluster) != cluster.clock_steps
        if not (is_back or has_stepped) and self._heartbeats.silence(cluster) < self._renewal.total_seconds():
            return cluster
        renewed = await self._clusters.update_as_agent(cluster, self._heartbeats.renewed)
        if is_back:
            log.info("Cluster %s is back", cluster.name)
            await self._controller.cluster_changed(cluster.id)
        return renewed

    def rest_seconds(self, cluster: Cluster) -> float:
        """Return how long the agent should wait between polls, or 0 for its default interval.

        The delay grows with the number of connected agents. Changes still reach an agent at once, through the bus.
        """
        rest = min(self._connected / _POLLS_PER_SECOND, _LONGEST_REST_SECONDS, self._silence.total_seconds() / 4)
        return rest if cluster.seen_at and rest > POLL_SECONDS else 0

    async def look(self) -> None:
        """Mark the clusters that have been silent for too long as lost. Call it once every `interval`."""
        clusters, now = await self._clusters.all(), self._controller.monotonic()
        self._heartbeats.observe(clusters)
        watched = min(timedelta(seconds=now - self._looked_at), 2 * self.interval)
        self._looked_at = now
        connected = {(it.id, it.seen_at): it for it in clusters if it.seen_at and not it.lost}
        self._connected = len(connected)
        self._silent = {key: self._silent[key] + watched if key in self._silent else timedelta(0) for key in connected}
        for cluster in [connected[key] for key, silent in self._silent.items() if silent >= self._silence]:
            if await self._clusters.replace(cluster.changed(lost=True)):
                log.warning("Cluster %s is lost, as it has been silent since %s", cluster.name, cluster.seen_at)
                await self._controller.cluster_changed(cluster.id)
