"""Who may use the routes of a cluster: its agent, and for some assertions the worker of one instance."""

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
    """Admits only the agent of the cluster in the path, which counts as hearing from it."""

    async def admit(self, request: Request) -> Cluster:
        token = _token(request)
        cluster = identity.verify_agent(token, await part(request, ClusterStore).get(identity.cluster_named_by(token)))
        return await part(request, Hearing).heard(_in_path(request, cluster))


class InstanceGuard(AgentGuard):
    """Also admits the worker in the pod of the instance in the path."""

    async def admit(self, request: Request) -> Cluster:
        token = identity.require_short(_token(request))
        if not identity.named_by(token, WORKER_AUDIENCE_PREFIX):
            return await super().admit(request)
        named = await part(request, ClusterStore).get(identity.cluster_named_by(token, WORKER_AUDIENCE_PREFIX))
        cluster = _in_path(request, identity.verify_worker(token, named, request.path_params["instance_id"]))
        if request.path_params.get("purpose") not in (None, Purpose.BUS, Purpose.SECRETS, Purpose.TASK, Purpose.MODELS):
            raise Forbidden("A worker can ask only for its bus login, its secrets, its models and leave to report.")
        return cluster


class AgentOrManagerGuard(Guard):
    """For NVCF's own agent routes, where a sound token of the wrong cluster or issuer is a conflict."""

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
