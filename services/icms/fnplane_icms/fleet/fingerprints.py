"""Computes a fingerprint (a checksum) of each function version's or task's state.

The fingerprint changes when the desired state changes, when an instance takes or releases GPUs, and when an instance's
cluster changes state. Such changes are normally announced on the bus, but a notification can be lost. The `icms` and
`api` services therefore also compare each fingerprint periodically with its previous value. Every replica computes the
same values.
"""

import zlib
from collections import defaultdict
from uuid import UUID

from fnplane_icms.fleet import model
from fnplane_icms.fleet.store import FleetStore
from fnplane_icms.inventory.store import ClusterStore


class Fingerprints:
    """Computes a checksum of each function version's desired state and instances, and caches the latest result.

    Comparing a checksum with its previous value reveals a change whose notification was lost.
    """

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
        """Return the most recently computed checksum of each function version's state, by version id.

        A background loop recomputes the checksums periodically. If it has not run yet, compute them now.
        """
        return await self.compute() if self._latest is None else self._latest
