"""Gives an agent the bus address, and the signed assertions with which its instances reach other services."""

from uuid import UUID

from fnplane_core.bus import logins
from fnplane_core.clients import ess, reval, tasks
from fnplane_core.clients.agent_link import Purpose
from fnplane_core.clients.apikeys import ApiKeysClient
from fnplane_core.clients.credentials import Grant
from fnplane_core.errors import NotFound
from fnplane_core.identity.origins import ClusterAssertion, Origin
from fnplane_core.wire import Wire
from fnplane_core.workloads import Launch
from fnplane_icms.agents.service import Agents
from fnplane_icms.clusters.store import Cluster


class WorkerAssertion(Wire):
    """The claims of the token with which an instance's worker logs in to the bus."""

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
                "This control plane has no bus that agents can reach. "
                "Start it with --bus spawn, or set FNPLANE_AGENT_BUS."
            )
        return self._bus_url

    async def assertion(self, cluster: Cluster, instance_id: str, purpose: Purpose) -> Grant:
        """Return a signed token that grants one of the cluster's instances the access that `purpose` needs."""
        launch = await self._agents.launch_of(cluster, instance_id)
        if purpose is Purpose.BUS:
            worker = WorkerAssertion(cluster_id=cluster.id, version_id=launch.version_id, instance_id=instance_id)
            return await self._notary.notarize(logins.WORKER_AUDIENCE, worker)
        # A task's assertion names no account, so a task that is stopped by its account's withdrawal can still upload
        # its files.
        account = None if purpose is Purpose.TASK else launch.account
        if account and cluster.is_refused_by(account):
            raise NotFound(f"The account of instance {instance_id} has withdrawn from this cluster.")
        audience, rights = _rights(launch, instance_id, purpose)
        origin = Origin(
            cluster_id=cluster.id, key_generation=cluster.key_generation, instance_id=instance_id, account=account
        )
        return await self._notary.notarize(audience, ClusterAssertion(origin=origin, **rights.model_dump(mode="json")))


def _rights(launch: Launch, instance_id: str, purpose: Purpose) -> tuple[str, Wire]:
    """Return the audience of the assertion for `purpose`, and what the assertion permits at that service."""
    if purpose is Purpose.TASK:
        if launch.task is None:
            raise NotFound(f"Instance {instance_id} is not a task's.")
        return tasks.AUDIENCE, tasks.TaskAssertion(account=launch.account, task_id=launch.version_id)
    if purpose is Purpose.RENDER:
        if launch.chart is None:
            raise NotFound(f"Instance {instance_id} is not a chart's.")
        return reval.AUDIENCE, reval.ChartAssertion(helm_chart=launch.chart.url)
    if purpose is Purpose.MODELS:
        paths = sorted({it.secrets_path(launch.account) for it in launch.artifacts})
    elif purpose is Purpose.PULL and launch.chart_secrets_path:
        paths = [launch.chart_secrets_path, *launch.chart_pull_paths.values()]
    else:
        path = launch.pull_secrets_path if purpose is Purpose.PULL else launch.secrets_path
        paths = ([path] if path else []) + (launch.telemetry_paths if purpose is Purpose.SECRETS else [])
    return ess.AUDIENCE, ess.SecretsAssertion(secret_paths=paths)
