"""Builds the list of instances that a cluster should run.

Each cluster's agent polls for its list every few seconds. To save work, the list of a cluster with many instances (see
`Ledger.is_long`) is built only if it has changed since the agent's last poll. Even then, an agent asks only
for a summary, and then for the few assignments that the summary shows to be new or changed.
"""

import asyncio
from collections import defaultdict
from uuid import UUID

from fnplane_contracts.agents import Assignment, Assignments
from fnplane_contracts.errors import Unavailable
from fnplane_contracts.workloads import InstanceState
from fnplane_core.loops import for_each
from fnplane_icms.fleet.controller import InstanceController
from fnplane_icms.fleet.store import FleetStore
from fnplane_icms.inventory.ledger import Claim, Ledger
from fnplane_icms.inventory.store import Cluster, ClusterStore

_MAX_CONCURRENT_LONG_LISTS = 4
_QUEUE_TIMEOUT_SECONDS = 5
_CONCURRENT_READS = 8


class AssignmentLister:
    """Builds a cluster's assignments: the list of instances that its agent should run.

    The list combines two sources. The cluster's ledger, a record of which instances hold the cluster's GPUs, says which
    instances to include. Each instance's own record gives its state.
    """

    def __init__(self, clusters: ClusterStore, fleet: FleetStore, controller: InstanceController) -> None:
        self._clusters = clusters
        self._fleet = fleet
        self._controller = controller
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_LONG_LISTS)

    async def assignments(
        self, cluster: Cluster, known_serial: int | None = None, *, summary: bool = False, ids: list[str] | None = None
    ) -> Assignments:
        """Return the list of instances that a cluster should run.

        The agent of a cluster with many instances may cache this list. For such a cluster, the result has a serial
        number that changes when the list does. The agent sends the number of its cached list as `known_serial`. If that
        number is still current, the result has `unchanged` set and lists no instances.

        The result's `steady` flag tells the agent that it may cache the list. The flag is not set while an instance
        that is still being placed is missing from the list.

        With `summary`, a long list is replaced by its `serials`. With `ids`, only those instances are listed.
        """
        ledger = await self._clusters.ledger(cluster.id)
        unchanged = ledger.is_long and ledger.serial == known_serial
        serials = ledger.assignment_serials() if summary and ledger.is_long and not unchanged else None
        listed = ledger
        if ids is not None:
            listed = ledger.changed(claims={id: ledger.claims[id] for id in ids if id in ledger.claims})
        gather = self._gather_throttled if listed.is_long else self._gather
        gathered = [] if unchanged or serials else await gather(listed)
        assignments = [
            assignment.changed(is_foreign=assignment.launch.account != cluster.account) for assignment in gathered
        ]
        return Assignments(
            serial=ledger.serial,
            backend=cluster.group_name,
            region=cluster.region,
            assignments=assignments,
            attributes=cluster.attributes,
            unchanged=unchanged,
            serials=serials,
            # A claim is written before its instance record, and writing the record does not raise the serial. So the
            # agent may cache the list only once every claim has a record.
            steady=ledger.is_long and len(assignments) == len(ledger.claims),
        )

    async def _gather_throttled(self, ledger: Ledger) -> list[Assignment]:
        """Build the assignments of a cluster with many instances, waiting while too many such lists are being built.

        Raise `Unavailable` if the wait is too long. Without this limit, many simultaneous requests would slow each
        other until all of them timed out and were retried.
        """
        try:
            async with asyncio.timeout(_QUEUE_TIMEOUT_SECONDS):
                await self._semaphore.acquire()
        except TimeoutError:
            raise Unavailable("Too many clusters are fetching their assignments at once.") from None
        try:
            return await self._gather(ledger)
        finally:
            self._semaphore.release()

    async def _gather(self, ledger: Ledger) -> list[Assignment]:
        by_workload: dict[UUID, dict[str, Claim]] = defaultdict(dict)
        for id, claim in ledger.claims.items():
            by_workload[claim.workload_id][id] = claim
        by_instance: dict[str, Assignment] = {}

        async def add(claims: dict[str, Claim]) -> None:
            by_instance.update(await self._gather_workload(ledger.cluster_id, claims))

        # On a busy event loop each read waits for its turn, so hundreds in a row would outlast the agent's deadline.
        await for_each(by_workload.values(), add, at_once=_CONCURRENT_READS)
        for id in ledger.claims.keys() - by_instance.keys():
            self._controller.claim_resync.mark_due((ledger.cluster_id, id))
        return [by_instance[id] for id in ledger.claims if id in by_instance]

    async def _gather_workload(self, cluster_id: UUID, claims: dict[str, Claim]) -> dict[str, Assignment]:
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
