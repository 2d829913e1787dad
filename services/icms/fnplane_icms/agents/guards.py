"""Authentication for the HTTP routes that a cluster calls.

The routes accept the cluster's agent. Some routes about one instance also accept that instance's worker.
"""

from fastapi import Request

from fnplane_contracts.agents import AssertionPurpose
from fnplane_contracts.errors import Conflict, Forbidden
from fnplane_contracts.scopes import Scope
from fnplane_core.identity import Principal
from fnplane_core.identity.authenticator import parse_bearer
from fnplane_core.identity.clusters import AUDIENCE_PREFIX, WORKER_AUDIENCE_PREFIX
from fnplane_core.identity.keys import KEY_PREFIX
from fnplane_core.service import Guard, get_component
from fnplane_core.service.guards import ScopeGuard
from fnplane_icms.agents import identity
from fnplane_icms.agents.identity import TokenMismatch
from fnplane_icms.agents.liveness import LivenessMonitor
from fnplane_icms.inventory.store import Cluster, ClusterStore


class AgentGuard(Guard):
    """Accepts a request only from the agent of the cluster that the URL names, and counts it as a heartbeat."""

    async def admit(self, request: Request) -> Cluster:
        token = _token(request)
        cluster = identity.verify_agent(
            token, await get_component(request, ClusterStore).get(identity.cluster_id_of(token))
        )
        return await get_component(request, LivenessMonitor).record_heartbeat(
            _require_cluster_in_path(request, cluster)
        )

    def owner_of(self, request: Request, caller: Cluster) -> str:
        return f"/clusters/{caller.id}"


class InstanceGuard(AgentGuard):
    """Accepts a request from a cluster's agent, or from the worker of the instance that the URL names.

    One route with this guard issues assertions. Only the agent may request an assertion for reading registry
    credentials or for rendering a Helm chart.
    """

    async def admit(self, request: Request) -> Cluster:
        token = identity.require_size_limit(_token(request))
        if not identity.audience_suffixes(token, WORKER_AUDIENCE_PREFIX):
            return await super().admit(request)
        claimed_cluster = await get_component(request, ClusterStore).get(
            identity.cluster_id_of(token, WORKER_AUDIENCE_PREFIX)
        )
        cluster = _require_cluster_in_path(
            request, identity.verify_worker(token, claimed_cluster, request.path_params["instance_id"])
        )
        if request.path_params.get("purpose") not in (
            None,
            AssertionPurpose.BUS,
            AssertionPurpose.SECRETS,
            AssertionPurpose.TASK,
            AssertionPurpose.MODELS,
        ):
            raise Forbidden("A worker can request only its bus login, secrets, models and task reporting token.")
        return cluster


class AgentOrManagerGuard(Guard):
    """Accepts a request from the cluster's agent, or from a caller with the cluster management scope.

    This guard is used on the agent routes that NVCF's API also has, so it follows NVCF in one detail. A token that has
    a valid signature but names the wrong cluster or issuer gets status 409 instead of 401.
    """

    async def admit(self, request: Request) -> Cluster | Principal:
        token = _token(request)
        if token.startswith(KEY_PREFIX) or not identity.audience_suffixes(token, AUDIENCE_PREFIX):
            return await ScopeGuard(Scope.CLUSTER_MANAGEMENT).admit(request)
        try:
            return await AgentGuard().admit(request)
        except TokenMismatch as error:
            raise Conflict(str(error)) from error

    def owner_of(self, request: Request, caller: Cluster) -> str:
        return AgentGuard().owner_of(request, caller)


def _token(request: Request) -> str:
    return parse_bearer(request.headers.get("authorization"))


def _require_cluster_in_path(request: Request, cluster: Cluster) -> Cluster:
    if request.path_params["cluster_id"].lower() != str(cluster.id):
        raise TokenMismatch("The token's audience (aud) is not the cluster in the path.")
    return cluster
