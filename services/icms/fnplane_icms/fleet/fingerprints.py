"""Computes a fingerprint for each version, which changes with its workloads, its claims and their clusters' state.

The periodic resyncs here and in `api` compare fingerprints to detect changes whose notification was lost. Every replica
computes the same values.
"""

import zlib
from collections import defaultdict
from uuid import UUID

from fnplane_icms.fleet import model
from fnplane_icms.fleet.store import FleetStore
from fnplane_icms.inventory.store import ClusterStore


class Fingerprints:
    """Computes every version's fingerprint, and caches the latest result."""

    def __init__(self, store: FleetStore, clusters: ClusterStore) -> None:
        self._store = store
        self._clusters = clusters
        self._latest: dict[UUID, int] | None = None

    async def compute(self) -> dict[UUID, int]:
        fingerprints: dict[UUID, int] = defaultdict(int)
        for summary in await self._store.summaries():
            fingerprints[summary.version_id] += zlib.crc32(summary.revision.encode())
        clusters = await self._clusters.all()
        ledgers = await self._clusters.ledgers(clusters)
        for cluster in clusters:
            cluster_state = zlib.crc32(f"{cluster.id} {model.displacement(cluster)}".encode())
            for id, claim in ledgers[cluster.id].claims.items():
                fingerprints[claim.version_id] += zlib.crc32(id.encode(), cluster_state) + (not cluster.trusts(claim))
        self._latest = dict(fingerprints)
        return self._latest

    async def latest(self) -> dict[UUID, int]:
        """Return the fingerprints from the controller's last resync, or compute them if there has been none."""
        return await self.compute() if self._latest is None else self._latest
