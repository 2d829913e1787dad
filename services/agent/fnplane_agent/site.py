"""What the agent's loop needs of the place where instances run: one machine, or a Kubernetes cluster."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol
from uuid import UUID

from prometheus_client.metrics_core import Metric

from fnplane_agent.identity import Location
from fnplane_agent.instance import Instance
from fnplane_core.bus import Bus
from fnplane_core.clients.agent_link import Assignment, Offer
from fnplane_core.clients.credentials import Credential


@dataclass(frozen=True)
class Membership:
    """Which cluster this is, and how its agent and workers reach the control plane."""

    cluster_id: UUID
    token: Credential
    worker_bus: Callable[[Assignment], AbstractAsyncContextManager[Bus]]


class Site(Protocol):
    @property
    def keeps_instances(self) -> bool:
        """Whether they go on when the agent stops."""

    async def watch(self, on_new_offer: Callable[[], None]) -> None:
        """Do the site's background work, if it has any."""

    async def offer(self, location: Location) -> Offer:
        """Raises `Unavailable` until it knows what it has."""

    async def adopt(self, assigned: Mapping[str, Assignment], location: Location) -> list[Instance]:
        """What an earlier agent left and no call has returned yet, running or ended. Raises `Unavailable`."""

    def create(self, assignment: Assignment, location: Location) -> Instance:
        """Raises `StartFailed` if it does not fit."""

    def metrics(self) -> Iterable[Metric]: ...
