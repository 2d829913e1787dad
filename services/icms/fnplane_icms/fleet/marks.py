"""A number for each version that changes with its workloads, its instances' claims and the fate of their clusters.

By these the sweeps, here and in `api`, find a change of which no notice reached them. Every replica gets the same.
"""

import zlib
from collections import defaultdict
from uuid import UUID

from fnplane_icms.clusters.store import ClusterStore
from fnplane_icms.fleet import model
from fnplane_icms.fleet.store import FleetStore


class Marks:
    def __init__(self, store: FleetStore, clusters: ClusterStore) -> None:
        self._store = store
        self._clusters = clusters
        self._latest: dict[UUID, int] | None = None

    async def take(self) -> dict[UUID, int]:
        marks: dict[UUID, int] = defaultdict(int)
        for outline in await self._store.outlines():
            marks[outline.version_id] += zlib.crc32(outline.revision.encode())
        clusters = await self._clusters.all()
        ledgers = await self._clusters.ledgers(clusters)
        for cluster in clusters:
            fate = zlib.crc32(f"{cluster.id} {model.displacement(cluster)}".encode())
            for id, claim in ledgers[cluster.id].claims.items():
                marks[claim.version_id] += zlib.crc32(id.encode(), fate) + (not cluster.trusts(claim))
        self._latest = dict(marks)
        return self._latest

    async def latest(self) -> dict[UUID, int]:
        """As of the controller's last sweep."""
        return await self.take() if self._latest is None else self._latest
