"""Polls the control plane for a cluster's assignments, and downloads the list only when it has changed."""

import random
import time
from collections.abc import Callable
from uuid import UUID

from fnplane_core.clients.agent_link import AgentLink, Assignments, Report

_READS_PER_FULL_ONE = 60  # In case `icms` crashed between making a change and raising the serial.


class Roster:
    """Fetches and caches one cluster's assignments, at the rate that the control plane asks for."""

    def __init__(self, cluster_id: UUID, link: AgentLink, clock: Callable[[], float] = time.monotonic) -> None:
        self.is_paced = False
        """Whether the last poll succeeded, and its response asked the agent to wait before the next."""
        self._cluster_id = cluster_id
        self._link = link
        self._clock = clock
        self._known: Assignments | None = None
        self._reads = random.randrange(_READS_PER_FULL_ONE)  # Stagger the clusters' full reads.
        self._rest_until = 0.0

    async def due(self) -> list[UUID]:
        """Return a list with the cluster's id if it is time to poll, and otherwise an empty list."""
        return [] if self.is_paced and self._clock() < self._rest_until else [self._cluster_id]

    async def read(self) -> Assignments:
        """Return the current assignments, from the cache if the control plane says that they are unchanged."""
        self._reads += 1
        if self._reads % _READS_PER_FULL_ONE == 0:
            self._known = None
        known, was_paced, self.is_paced = self._known, self.is_paced, False
        listed = await self._link.assignments(self._cluster_id, known.serial if known else None)
        self.is_paced = bool(listed.rest_seconds)
        # After an outage all agents reconnect together, so the first wait has a random length.
        self._rest_until = self._clock() + listed.rest_seconds * (1 if was_paced else random.random())
        if known and listed.unchanged:
            listed = listed.changed(assignments=known.assignments, steady=True, unchanged=False)
        self._known = listed if listed.steady else None
        return listed

    async def report(self, instance_id: str, report: Report) -> None:
        """Report an instance's state, and drop the cached list, which the report makes stale."""
        self._known = None
        await self._link.report(self._cluster_id, instance_id, report)
