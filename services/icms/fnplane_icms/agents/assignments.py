"""Builds the list of instances that a cluster should run.

Agents poll every few seconds, so a long list is built only when it has changed.
"""

import asyncio
from collections import defaultdict
from uuid import UUID

from fnplane_core.clients.agent_link import Assignment, Assignments
from fnplane_core.errors import Unavailable
from fnplane_core.workloads import InstanceState
from fnplane_icms.clusters.ledger import Claim, Ledger
from fnplane_icms.clusters.store import Cluster, ClusterStore
from fnplane_icms.fleet.controller import Controller
from fnplane_icms.fleet.store import FleetStore

_LONG_LISTS_AT_ONCE = 4
_PATIENCE_SECONDS = 5


class Assigner:
    def __init__(self, clusters: ClusterStore, fleet: FleetStore, controller: Controller) -> None:
        self._clusters = clusters
        self._fleet = fleet
        self._controller = controller
        self._turns = asyncio.Semaphore(_LONG_LISTS_AT_ONCE)

    async def assignments(self, cluster: Cluster, known: int | None = None) -> Assignments:
        """Return the cluster's assignments, or only `unchanged` if a long list still has the serial `known_serial`.

        An agent sends `known_serial` only for a list that was marked `steady`.
        """
        ledger = await self._clusters.ledger(cluster.id)
        unchanged = ledger.is_long and ledger.serial == known
        gather = self._gather_in_turn if ledger.is_long else self._gather
        gathered = [] if unchanged else await gather(ledger)
        assignments = [it.changed(is_foreign=it.launch.account != cluster.account) for it in gathered]
        return Assignments(
            serial=ledger.serial,
            backend=cluster.group_name,
            region=cluster.region,
            assignments=assignments,
            attributes=cluster.attributes,
            unchanged=unchanged,
            # A claim is written before its instance record, and writing the record does not raise the serial. So the
            # agent may cache the list only once every claim has a record.
            steady=ledger.is_long and len(assignments) == len(ledger.claims),
        )

    async def _gather_in_turn(self, ledger: Ledger) -> list[Assignment]:
        """Build a long list, limiting how many are built at once. Raise `Unavailable` if the wait is too long.

        If many agents were served at once, every request would time out and be retried, and none would finish.
        """
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await self._turns.acquire()
        except TimeoutError:
            raise Unavailable("Too many clusters are fetching their assignments at once.") from None
        try:
            return await self._gather(ledger)
        finally:
            self._turns.release()

    async def _gather(self, ledger: Ledger) -> list[Assignment]:
        by_workload: dict[UUID, dict[str, Claim]] = defaultdict(dict)
        for id, claim in ledger.claims.items():
            by_workload[claim.workload_id][id] = claim
        found: dict[str, Assignment] = {}
        for claims in by_workload.values():
            found |= await self._of_workload(ledger.cluster_id, claims)
        for id in ledger.claims.keys() - found.keys():
            self._controller.claim_rounds.doubt((ledger.cluster_id, id))
        return [found[id] for id in ledger.claims if id in found]

    async def _of_workload(self, cluster_id: UUID, claims: dict[str, Claim]) -> dict[str, Assignment]:
        first, *others = claims.values()
        # Read the instances before the specification. Whoever changes the specification after our read then finds these
        # instances, and raises the cluster's serial.
        records = await self._fleet.instances.list(first.workload_id, *([] if others else [first.slot]))
        spec = await self._fleet.spec_of(first.version_id, first.workload_id)
        return {
            record.id: Assignment(
                instance_id=record.id,
                state=record.state,
                launch=spec.launch,
                gpu=claim.gpu,
                gpu_count=claim.gpu_count,
                instance_type=claim.instance_type,
            )
            for record in records
            if spec and record.cluster_id == cluster_id and record.state is not InstanceState.ENDED
            if (claim := claims.get(record.id))
        }
