"""Polls the control plane for a cluster's assignments: the list of instances that it should run.

The list is cached, so most polls do not download it again unless it has changed.
"""

import random
import time
from collections.abc import Callable
from uuid import UUID

from fnplane_contracts.agents import Assignments, InstanceReport
from fnplane_core.clients.icms import IcmsAgentClient

_FULL_READ_EVERY = 60  # In case `icms` crashed after changing the list, but before raising its serial number.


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
        self._cached: Assignments | None = None
        self._reads = random.randrange(_FULL_READ_EVERY)  # Stagger the clusters' full reads.
        self._next_poll_at = 0.0

    async def due_clusters(self) -> list[UUID]:
        """Return `[cluster id]` if it is time to ask the control plane which instances to run, or else `[]`.

        The result is a list because the agent's reconcile loop expects a list of the ids that need work.
        """
        return [] if self.is_throttled and self._clock() < self._next_poll_at else [self._cluster_id]

    async def read(self) -> Assignments:
        """Ask the control plane which instances this cluster should run (its assignments), and return the list.

        If the control plane replies that the list is unchanged, return the cached copy.
        """
        self._reads += 1
        if self._reads % _FULL_READ_EVERY == 0:
            self._cached = None
        cached, was_throttled, self.is_throttled = self._cached, self.is_throttled, False
        listing = await self._icms.assignments(self._cluster_id, cached.serial if cached else None)
        self.is_throttled = bool(listing.rest_seconds)
        # After an outage all agents reconnect together, so the first wait has a random length.
        self._next_poll_at = self._clock() + listing.rest_seconds * (1 if was_throttled else random.random())
        if cached and listing.unchanged:
            listing = listing.changed(assignments=cached.assignments, steady=True, unchanged=False)
        self._cached = listing if listing.steady else None
        return listing

    async def report(self, instance_id: str, report: InstanceReport) -> None:
        """Report an instance's state to the control plane, and discard the cached list of the cluster's instances.

        That list includes each instance's state, so the report makes it out of date.
        """
        self._cached = None
        await self._icms.report(self._cluster_id, instance_id, report)
