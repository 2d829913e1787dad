"""Polls the control plane for a cluster's assignments: the list of instances that it should run.

A long list is cached, and only the assignments that have changed are downloaded again.
"""

import random
import time
from collections.abc import Callable
from uuid import UUID

from fnplane_contracts.agents import MAX_ASSIGNMENTS_BY_ID, POLL_SECONDS, Assignment, Assignments, InstanceReport
from fnplane_core.clients.icms import IcmsAgentClient

# In case `icms` crashed after changing an assignment, but before raising its serial number.
_FULL_READ_EVERY = 60
_MIN_SECONDS_BETWEEN_FULL_READS = _FULL_READ_EVERY * POLL_SECONDS / 2


class AssignmentPoller:
    """Fetches and caches the list of instances that one cluster should run.

    The control plane's responses can tell the poller to poll less often.
    """

    def __init__(self, cluster_id: UUID, icms: IcmsAgentClient, clock: Callable[[], float] = time.monotonic) -> None:
        self.is_throttled = False
        """Whether the control plane has asked the agent to poll less often.

        This reflects only the response to the latest poll, and is False if that poll failed.
        """
        self._cluster_id = cluster_id
        self._icms = icms
        self._clock = clock
        self._summary: Assignments | None = None
        """The latest response, if it has `serials`."""
        self._cached: dict[str, tuple[int, Assignment]] = {}
        """The assignments of a long list, by instance id, each with the serial that it had when it was fetched."""
        self._full_read_at = clock()
        self._reads = random.randrange(_FULL_READ_EVERY)  # Stagger the clusters' full reads.
        self._next_poll_at = 0.0

    async def due_clusters(self) -> list[UUID]:
        """Return `[cluster id]` if it is time to ask the control plane which instances to run, or else `[]`.

        The result is a list because the agent's reconcile loop expects a list of the ids that need work.
        """
        return [] if self.is_throttled and self._clock() < self._next_poll_at else [self._cluster_id]

    async def read(self) -> Assignments:
        """Ask the control plane which instances this cluster should run (its assignments), and return the list.

        Of a long list, only the assignments that are new or have changed are fetched. If that fails part way, the next
        call continues where this one stopped.
        """
        self._reads += 1
        # Many reads in a short time mean that instances are starting, which is the worst moment to fetch them all.
        if self._reads >= _FULL_READ_EVERY and self._clock() - self._full_read_at >= _MIN_SECONDS_BETWEEN_FULL_READS:
            self._cached, self._reads, self._full_read_at = {}, 0, self._clock()
        summary, was_throttled, self.is_throttled = self._summary, self.is_throttled, False
        listing = await self._icms.assignments(self._cluster_id, summary.serial if summary else None)
        self.is_throttled = bool(listing.rest_seconds)
        # After an outage all agents reconnect together, so the first wait has a random length.
        self._next_poll_at = self._clock() + listing.rest_seconds * (1 if was_throttled else random.random())
        if summary and listing.unchanged:
            listing = listing.changed(serials=summary.serials, unchanged=False)
        if listing.serials is None:
            self._summary, self._cached = None, {}
            return listing
        self._summary = listing
        return listing.changed(assignments=await self._fetch_changed(listing.serials), serials=None)

    async def report(self, instance_id: str, report: InstanceReport) -> None:
        """Report an instance's state to the control plane, and discard its cached assignment, which has the old one."""
        self._cached.pop(instance_id, None)
        await self._icms.report(self._cluster_id, instance_id, report)

    async def _fetch_changed(self, serials: dict[str, int]) -> list[Assignment]:
        """Bring the cache up to date with the instances and serials of a summary, and return all the assignments.

        An instance that is still being placed has no assignment yet. It stays out of the cache, so every call asks for
        it again.
        """
        self._cached = {id: entry for id, entry in self._cached.items() if entry[0] == serials.get(id)}
        missing = [id for id in serials if id not in self._cached]
        for start in range(0, len(missing), MAX_ASSIGNMENTS_BY_ID):
            batch = missing[start : start + MAX_ASSIGNMENTS_BY_ID]
            # A replica of the previous release responds with the whole list, which may have newer instances too.
            for assignment in await self._icms.assignments_of(self._cluster_id, batch):
                if (serial := serials.get(assignment.instance_id)) is not None:
                    self._cached[assignment.instance_id] = serial, assignment
        return [self._cached[id][1] for id in serials if id in self._cached]
