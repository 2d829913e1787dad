"""What an agent is given so that its instances can reach the bus and their secrets."""

from uuid import UUID

from fnplane_core.bus import logins
from fnplane_core.clients import ess
from fnplane_core.clients.agent_link import Purpose
from fnplane_core.clients.apikeys import ApiKeysClient
from fnplane_core.clients.credentials import Grant
from fnplane_core.errors import NotFound
from fnplane_core.wire import Wire
from fnplane_icms.agents.service import Agents
from fnplane_icms.clusters.store import Cluster


class WorkerAssertion(Wire):
    cluster_id: UUID
    version_id: UUID
    instance_id: str


class Access:
    def __init__(self, agents: Agents, notary: ApiKeysClient, bus_url: str | None) -> None:
        self._agents = agents
        self._notary = notary
        self._bus_url = bus_url

    def bus_url(self) -> str:
        if self._bus_url is None:
            raise NotFound(
                "This plane has no bus that agents can reach. Start it with --bus spawn, or set FNPLANE_AGENT_BUS."
            )
        return self._bus_url

    async def assertion(self, cluster: Cluster, instance_id: str, purpose: Purpose) -> Grant:
        launch = await self._agents.launch_of(cluster, instance_id)
        if purpose is Purpose.SECRETS:
            paths = [launch.secrets_path] if launch.secrets_path else []
            return await self._notary.notarize(ess.AUDIENCE, ess.SecretsAssertion(secret_paths=paths))
        worker = WorkerAssertion(cluster_id=cluster.id, version_id=launch.version_id, instance_id=instance_id)
        return await self._notary.notarize(logins.WORKER_AUDIENCE, worker)
