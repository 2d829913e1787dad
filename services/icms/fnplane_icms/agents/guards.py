"""Guards for a cluster's routes. They admit its agent, and on some routes the worker of a single instance."""

from fastapi import Request

from fnplane_core.clients.agent_link import Purpose
from fnplane_core.errors import Conflict, Forbidden
from fnplane_core.identity import Principal, Scope
from fnplane_core.identity.authenticator import bearer_of
from fnplane_core.identity.clusters import AUDIENCE_PREFIX, WORKER_AUDIENCE_PREFIX
from fnplane_core.identity.keys import KEY_PREFIX
from fnplane_core.service import Guard, part
from fnplane_core.service.guards import ScopeGuard
from fnplane_icms.agents import identity
from fnplane_icms.agents.hearing import Hearing
from fnplane_icms.agents.identity import Misdirected
from fnplane_icms.clusters.store import Cluster, ClusterStore


class AgentGuard(Guard):
    """Admits only the agent of the cluster in the path, and counts the request as a heartbeat."""

    async def admit(self, request: Request) -> Cluster:
        token = _token(request)
        cluster = identity.verify_agent(token, await part(request, ClusterStore).get(identity.cluster_named_by(token)))
        return await part(request, Hearing).heard(_in_path(request, cluster))


class InstanceGuard(AgentGuard):
    """Admits the cluster's agent, or the worker that runs in the pod of the instance in the path."""

    async def admit(self, request: Request) -> Cluster:
        token = identity.require_short(_token(request))
        if not identity.named_by(token, WORKER_AUDIENCE_PREFIX):
            return await super().admit(request)
        named = await part(request, ClusterStore).get(identity.cluster_named_by(token, WORKER_AUDIENCE_PREFIX))
        cluster = _in_path(request, identity.verify_worker(token, named, request.path_params["instance_id"]))
        if request.path_params.get("purpose") not in (None, Purpose.BUS, Purpose.SECRETS, Purpose.TASK, Purpose.MODELS):
            raise Forbidden("A worker can request only its bus login, secrets, models and task reporting token.")
        return cluster


class AgentOrManagerGuard(Guard):
    """Admits the cluster's agent, or a caller with the cluster management scope.

    It is for NVCF's agent routes, on which a validly signed token for the wrong cluster or issuer gets 409.
    """

    async def admit(self, request: Request) -> Cluster | Principal:
        token = _token(request)
        if token.startswith(KEY_PREFIX) or not identity.named_by(token, AUDIENCE_PREFIX):
            return await ScopeGuard(Scope.CLUSTER_MANAGEMENT).admit(request)
        try:
            return await AgentGuard().admit(request)
        except Misdirected as error:
            raise Conflict(str(error)) from error


def _token(request: Request) -> str:
    return bearer_of(request.headers.get("authorization"))


def _in_path(request: Request, cluster: Cluster) -> Cluster:
    if request.path_params["cluster_id"].lower() != str(cluster.id):
        raise Misdirected("The token's audience (aud) is not the cluster in the path.")
    return cluster
