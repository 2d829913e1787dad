"""Reports the cluster's capacity and health to the control plane, periodically and whenever they change."""

import random
from collections import Counter
from contextlib import suppress
from uuid import UUID

from fnplane_agent.identity import Location
from fnplane_agent.roster import Roster
from fnplane_agent.site import Site
from fnplane_core.clients.agent_link import HEARTBEAT_SECONDS, AgentLink, Offer, Willingness
from fnplane_core.clients.base import CredentialRefused
from fnplane_core.errors import DomainError, Unavailable
from fnplane_core.loops import Loop

_MOST_SPARED_BEATS = 30


def explained(error: DomainError) -> str:
    """Return an error's message, with advice added if the control plane refused the cluster's credential.

    Registering a cluster with keys from the wrong kube context succeeds, so the mistake first shows here.
    """
    if not isinstance(error, CredentialRefused):
        return str(error)
    return (
        f"{error} To fix it, run `fnplane cluster register NAME --replace-key`; "
        "for Kubernetes, with the --context of this very cluster."
    )


class Heartbeat:
    """Sends the cluster's offer, which lists its GPUs, runtimes and health, to the control plane."""

    def __init__(self, cluster_id: UUID, link: AgentLink, roster: Roster, site: Site, willingness: Willingness) -> None:
        self.loop = Loop("The heartbeat", self._beat, self._own_cluster, every=HEARTBEAT_SECONDS, workers=1)
        self.offer: Offer | None = None
        """The last offer that the control plane accepted."""
        self.trouble: str | None = "The agent has not reached icms yet."
        self.results: Counter[str] = Counter()
        self._cluster_id = cluster_id
        self._link = link
        self._roster = roster
        self._spared = random.randrange(_MOST_SPARED_BEATS)
        self._site = site
        self._willingness = willingness
        self._farewell: dict[str, str] = {}
        self.location: Location | None = None

    def hurry(self) -> None:
        self.loop.wake(self._cluster_id)

    def locate(self, location: Location) -> None:
        """Store the cluster's location, and send a heartbeat at once if its attributes have changed."""
        if self.location and location.attributes != self.location.attributes:
            self.hurry()
        self.location = location

    async def say_farewell(self) -> None:
        """Tell the control plane that the agent is stopping, so that it places no more instances here.

        Without this, placement would continue until the control plane noticed the missing heartbeats.
        """
        self._farewell = {"trouble": "Its agent has stopped."}
        with suppress(DomainError):
            await self._beat(self._cluster_id)

    async def check(self) -> None:
        """Raise `Unavailable` if the last heartbeat failed, or reported that the cluster is unhealthy."""
        if self.trouble:
            raise Unavailable(self.trouble)

    async def _own_cluster(self) -> list[UUID]:
        return [self._cluster_id]

    async def _beat(self, cluster_id: UUID) -> None:
        try:
            # The offer depends on the attributes that the cluster was registered with, so fetch those first.
            self.location = self.location or Location.of(await self._link.assignments(cluster_id))
            offer = (await self._site.offer(self.location)).changed(status=self._willingness, **self._farewell)
            if self._spares(offer):
                return
            await self._link.offer(cluster_id, offer)
        except DomainError as error:
            self.trouble = explained(error)
            self.results["failure"] += 1
            raise Unavailable(self.trouble) from error
        self.results["success"] += 1
        self.offer, self.trouble = offer, offer.trouble

    def _spares(self, offer: Offer) -> bool:
        """Return whether this heartbeat can be skipped because the offer is unchanged.

        A control plane with many clusters counts assignment polls as heartbeats, and wants an unchanged offer rarely.
        """
        self._spared = (self._spared + 1) % _MOST_SPARED_BEATS
        return self._roster.is_paced and offer == self.offer and not self.trouble and self._spared > 0
