"""The interface between the agent's reconcile loop and the host or Kubernetes cluster that runs instances."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol
from uuid import UUID

from prometheus_client.metrics_core import Metric

from fnplane_agent.instances.base import Instance
from fnplane_agent.instances.identity import ClusterLocation
from fnplane_contracts.agents import AgentOffer, Assignment
from fnplane_core.bus import Bus
from fnplane_core.clients.credentials import Credential


@dataclass(frozen=True)
class ClusterMembership:
    """What the agent needs in order to act for its cluster.

    That is the cluster's id, its credential for the control plane, and a way to open a message bus connection for each
    instance.
    """

    cluster_id: UUID
    token: Credential
    worker_bus: Callable[[Assignment], AbstractAsyncContextManager[Bus]]


class ClusterDriver(Protocol):
    """Runs instances on one host or one Kubernetes cluster, and reports the capacity that is available there.

    A driver creates new instances, and takes over those that an earlier run of the agent left.
    """

    @property
    def keeps_instances(self) -> bool:
        """Whether function instances keep running when the agent stops."""

    async def watch(self, on_new_offer: Callable[[], None]) -> None:
        """Run the driver's background work, and call `on_new_offer` when the cluster's capacity or health changes."""

    async def offer(self, location: ClusterLocation) -> AgentOffer:
        """Return the cluster's capacity, runtimes and health. Raises `Unavailable` until those are known."""

    async def adopt(self, assigned: Mapping[str, Assignment], location: ClusterLocation) -> list[Instance]:
        """Return the instances, running or ended, that an earlier run of the agent left, so as to take them over.

        Repeated calls never return the same instance twice. Raises `Unavailable` if the cluster's state is not known
        yet.
        """

    def create(self, assignment: Assignment, location: ClusterLocation) -> Instance:
        """Return a new instance that is not started yet. Raises `StartFailed` if the cluster cannot run it."""

    def metrics(self) -> Iterable[Metric]:
        """Return the driver's own Prometheus metrics, which the agent serves with its others."""
