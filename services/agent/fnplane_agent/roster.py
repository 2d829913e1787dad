"""A cluster's assignments: when to ask for them, and fetching a long list only when `icms` says that it has changed."""

import random
import time
from collections.abc import Callable
from uuid import UUID

from fnplane_core.clients.agent_link import AgentLink, Assignments, Report

_READS_PER_FULL_ONE = 60  # For a crash of `icms` between making a change and raising the serial.


class Roster:
    def __init__(self, cluster_id: UUID, link: AgentLink, clock: Callable[[], float] = time.monotonic) -> None:
        self.is_paced = False
        """At the last read, `icms` answered and asked for a rest."""
        self._cluster_id = cluster_id
        self._link = link
        self._clock = clock
        self._known: Assignments | None = None
        self._reads = random.randrange(_READS_PER_FULL_ONE)  # So that clusters do not all ask at once.
        self._rest_until = 0.0

    async def due(self) -> list[UUID]:
        """The cluster's id, if it is time to poll."""
        return [] if self.is_paced and self._clock() < self._rest_until else [self._cluster_id]

    async def read(self) -> Assignments:
        self._reads += 1
        if self._reads % _READS_PER_FULL_ONE == 0:
            self._known = None
        known, was_paced, self.is_paced = self._known, self.is_paced, False
        listed = await self._link.assignments(self._cluster_id, known.serial if known else None)
        self.is_paced = bool(listed.rest_seconds)
        # After an outage all agents come back together, so a first rest is of random length.
        self._rest_until = self._clock() + listed.rest_seconds * (1 if was_paced else random.random())
        if known and listed.unchanged:
            listed = listed.changed(assignments=known.assignments, steady=True, unchanged=False)
        self._known = listed if listed.steady else None
        return listed

    async def report(self, instance_id: str, report: Report) -> None:
        self._known = None
        await self._link.report(self._cluster_id, instance_id, report)
