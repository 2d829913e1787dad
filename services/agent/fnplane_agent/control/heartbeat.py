"""Reports the cluster's capacity and health to the control plane, periodically and whenever they change."""

import random
import sysconfig
from collections import Counter
from contextlib import suppress
from uuid import UUID

from fnplane_agent.control.assignments import AssignmentPoller
from fnplane_agent.instances.identity import ClusterLocation
from fnplane_agent.runtimes.driver import ClusterDriver
from fnplane_contracts.agents import HEARTBEAT_SECONDS, AgentOffer, MaintenanceMode
from fnplane_contracts.errors import DomainError, Unavailable
from fnplane_core.clients.base import CredentialRefused
from fnplane_core.clients.icms import IcmsAgentClient
from fnplane_core.loops import Reconciler

_FORCED_HEARTBEAT_EVERY = 30


def explain_error(error: DomainError) -> str:
    """Return the message for a failed heartbeat, with advice if the agent's credential was refused.

    The advice is to register the cluster again. On Kubernetes, registration gives the control plane the public keys
    with which it verifies the agent's tokens. An administrator who registers with the wrong kube context sends the keys
    of another cluster. Registration cannot detect that mistake, so it first shows as a refused heartbeat.
    """
    if not isinstance(error, CredentialRefused):
        return str(error)
    return (
        f"{error} To fix it, run `fnplane cluster register NAME --replace-key`; "
        "for Kubernetes, with the --context of this very cluster."
    )


class ClusterHeartbeat:
    """Sends heartbeats to the control plane. Each describes the cluster's GPUs, runtimes and health."""

    def __init__(
        self,
        cluster_id: UUID,
        icms: IcmsAgentClient,
        poller: AssignmentPoller,
        driver: ClusterDriver,
        maintenance_mode: MaintenanceMode,
    ) -> None:
        self.loop = Reconciler("The heartbeat", self._send, self._cluster_ids, every=HEARTBEAT_SECONDS, workers=1)
        self.offer: AgentOffer | None = None
        """The cluster's GPUs, runtimes and health, as sent in the last heartbeat that the control plane accepted."""
        self.error: str | None = "The agent has not reached icms yet."
        self.results: Counter[str] = Counter()
        self._cluster_id = cluster_id
        self._icms = icms
        self._poller = poller
        self._skip_counter = random.randrange(_FORCED_HEARTBEAT_EVERY)
        self._driver = driver
        self._maintenance_mode = maintenance_mode
        self._shutdown_fields: dict[str, str] = {}
        self.location: ClusterLocation | None = None

    def send_soon(self) -> None:
        self.loop.wake(self._cluster_id)

    def set_location(self, location: ClusterLocation) -> None:
        """Remember the region, group and attributes that the control plane has on record for the cluster.

        Attributes are labels on the cluster. Some of them, such as one that gives each instance a node of its own,
        change how many instances fit. If the attributes have changed, a heartbeat is therefore sent at once to report
        the new capacity.
        """
        if self.location and location.attributes != self.location.attributes:
            self.send_soon()
        self.location = location

    async def announce_shutdown(self) -> None:
        """Tell the control plane that the agent is stopping, so that it places no more instances here.

        Without this, placement would continue until the control plane noticed the missing heartbeats.
        """
        self._shutdown_fields = {"trouble": "Its agent has stopped."}
        with suppress(DomainError):
            await self._send(self._cluster_id)

    async def check(self) -> None:
        """Raise `Unavailable` unless the last heartbeat succeeded and reported that the cluster is healthy.

        This also raises before the first heartbeat.
        """
        if self.error:
            raise Unavailable(self.error)

    async def _cluster_ids(self) -> list[UUID]:
        return [self._cluster_id]

    async def _send(self, cluster_id: UUID) -> None:
        try:
            # The offer depends on the attributes that the cluster was registered with, so fetch those first.
            self.location = self.location or ClusterLocation.from_assignments(await self._icms.assignments(cluster_id))
            offer = (await self._driver.offer(self.location)).changed(
                status=self._maintenance_mode,
                bundle_python=sysconfig.get_python_version(),
                sets_secret_variables=True,
                **self._shutdown_fields,
            )
            if self._should_skip(offer):
                return
            await self._icms.offer(cluster_id, offer)
        except DomainError as error:
            self.error = explain_error(error)
            self.results["failure"] += 1
            raise Unavailable(self.error) from error
        self.results["success"] += 1
        self.offer, self.error = offer, offer.trouble

    def _should_skip(self, offer: AgentOffer) -> bool:
        """Return whether this heartbeat can be skipped, because it would only repeat the previous one.

        Besides heartbeats, the agent regularly polls the control plane for the instances to run. A control plane with
        many clusters asks agents to poll less often, and then accepts those polls as proof that an agent is alive. Only
        in that mode are heartbeats skipped. Even then, an unchanged heartbeat is sent occasionally.
        """
        self._skip_counter = (self._skip_counter + 1) % _FORCED_HEARTBEAT_EVERY
        return self._poller.is_throttled and offer == self.offer and not self.error and self._skip_counter > 0
