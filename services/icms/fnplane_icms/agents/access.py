"""Gives a cluster's agent the message bus's URL, and assertions for the cluster's instances.

An assertion is a signed token that gives one instance access to one service, such as the bus or the secret store.
"""

from uuid import UUID

from fnplane_contracts.agents import AssertionPurpose
from fnplane_contracts.assertions import (
    ESS_AUDIENCE,
    REVAL_AUDIENCE,
    TASKS_AUDIENCE,
    AssertionOrigin,
    ChartAssertion,
    ClusterAssertion,
    SecretsAssertion,
    TaskAssertion,
    TokenGrant,
)
from fnplane_contracts.base import ApiModel
from fnplane_contracts.errors import NotFound
from fnplane_contracts.launches import Launch, TaskLaunch
from fnplane_core.bus import auth_callout
from fnplane_core.clients.apikeys import ApiKeysClient
from fnplane_icms.agents.service import AgentService
from fnplane_icms.inventory.store import Cluster


class WorkerAssertion(ApiModel):
    """The claims of the token with which an instance's worker logs in to the bus."""

    cluster_id: UUID
    version_id: UUID
    instance_id: str


class InstanceAccess:
    """Gives agents the message bus's URL, and access tokens for their instances.

    The tokens are called assertions, and the `apikeys` service signs them.
    """

    def __init__(self, agents: AgentService, notary: ApiKeysClient, bus_url: str | None) -> None:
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

    async def issue_assertion(self, cluster: Cluster, instance_id: str, purpose: AssertionPurpose) -> TokenGrant:
        """Return a signed token that gives one of the cluster's instances a single kind of access.

        `purpose` selects the kind, such as logging in to the bus or reading the instance's secrets.
        """
        launch = await self._agents.launch_of(cluster, instance_id)
        if purpose is AssertionPurpose.BUS:
            worker = WorkerAssertion(cluster_id=cluster.id, version_id=launch.id, instance_id=instance_id)
            return await self._notary.notarize(auth_callout.WORKER_AUDIENCE, worker)
        # A task's assertion names no account, so a task that is stopped by its account's withdrawal can still upload
        # its files.
        account = None if purpose is AssertionPurpose.TASK else launch.account
        if account and cluster.is_refused_by(account):
            raise NotFound(f"The account of instance {instance_id} has withdrawn from this cluster.")
        audience, permissions = _permissions(launch, instance_id, purpose)
        origin = AssertionOrigin(
            cluster_id=cluster.id, key_generation=cluster.key_generation, instance_id=instance_id, account=account
        )
        return await self._notary.notarize(
            audience, ClusterAssertion(origin=origin, **permissions.model_dump(mode="json"))
        )


def _permissions(launch: Launch, instance_id: str, purpose: AssertionPurpose) -> tuple[str, ApiModel]:
    """Return the audience and the permissions to put in an instance's access token for this `purpose`.

    The audience names the service that will accept the token.
    """
    if purpose is AssertionPurpose.TASK:
        if not isinstance(launch, TaskLaunch):
            raise NotFound(f"Instance {instance_id} is not a task's.")
        return TASKS_AUDIENCE, TaskAssertion(account=launch.account, task_id=launch.id)
    if purpose is AssertionPurpose.RENDER:
        if launch.chart is None:
            raise NotFound(f"Instance {instance_id} is not a chart's.")
        return REVAL_AUDIENCE, ChartAssertion(helm_chart=launch.chart.url)
    if purpose is AssertionPurpose.MODELS:
        paths = sorted({artifact.secrets_path(launch.account) for artifact in launch.artifacts})
    elif purpose is AssertionPurpose.PULL and launch.chart_secrets_path:
        paths = [launch.chart_secrets_path, *launch.chart_pull_paths.values()]
    else:
        path = launch.pull_secrets_path if purpose is AssertionPurpose.PULL else launch.secrets_path
        paths = ([path] if path else []) + (launch.telemetry_paths if purpose is AssertionPurpose.SECRETS else [])
    return ESS_AUDIENCE, SecretsAssertion(secret_paths=paths)
