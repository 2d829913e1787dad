"""What the agent puts around a chart. The namespace owns the part that is outside it, so one deletion removes all."""

from collections.abc import Iterable, Mapping

from fnplane_agent.kubernetes import brief, network, worker
from fnplane_agent.kubernetes.brief import Brief
from fnplane_agent.kubernetes.plan import Plan, metadata
from fnplane_core.kubernetes.client import Manifest
from fnplane_core.kubernetes.names import AGENT, AGENT_NAMESPACE, CHART_LABEL, MANAGED, chart_namespace
from fnplane_core.kubernetes.objects import Namespace

GPU = "nvidia.com/gpu"
SECRETS = "fnplane-secrets"
ROLES = ("nvca-charts", "nvca-chart-extras")

_MOST_OBJECTS = {
    "pods": "100",
    "persistentvolumeclaims": "100",
    "services.nodeports": "0",
    "services.loadbalancers": "0",
}
_RBAC = "rbac.authorization.k8s.io"


def labels(plan: Plan) -> dict[str, str]:
    """An admission policy holds every pod in the namespace to those that isolation rests on."""
    return plan.labels | {CHART_LABEL: plan.assignment.instance_id}


def namespace(plan: Plan) -> Manifest:
    meta = {
        "name": chart_namespace(plan.assignment.instance_id),
        "labels": MANAGED | labels(plan),
        "annotations": {brief.ANNOTATION: Brief.of(plan.assignment, plan.location).model_dump_json()},
    }
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": meta}


def inside(home: Namespace, name: str) -> Manifest:
    return metadata(name, namespace=home.metadata.name)


def outside(home: Namespace, suffix: str = "") -> Manifest:
    """Metadata for the namespace that workers share, where the chart cannot reach."""
    id = home.metadata.labels[CHART_LABEL]
    return metadata(f"{id}{suffix}", labels={CHART_LABEL: id}, ownerReferences=[home.as_owner])


def agents_rights(home: Namespace, role: str) -> Manifest:
    return {
        "apiVersion": f"{_RBAC}/v1",
        "kind": "RoleBinding",
        "metadata": inside(home, role),
        "roleRef": {"apiGroup": _RBAC, "kind": "ClusterRole", "name": role},
        "subjects": [{"kind": "ServiceAccount", "name": AGENT, "namespace": AGENT_NAMESPACE}],
    }


def quota(plan: Plan, home: Namespace, devices: Iterable[str]) -> Manifest:
    """`devices` are all the resources by which the cluster's nodes offer GPUs."""
    own = plan.shape.stocks[0].resource
    gpus = {f"requests.{each}": str(plan.assignment.gpu_count if each == own else 0) for each in {GPU, *devices}}
    spec = {"hard": gpus | _MOST_OBJECTS}
    return {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": inside(home, "fnplane-quota"), "spec": spec}


def service_account(home: Namespace) -> Manifest:
    """Kubernetes would make it too, but later than the first pod needs it."""
    meta = inside(home, "default")
    return {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": meta, "automountServiceAccountToken": False}


def trust(home: Namespace, authorities: Mapping[str, str]) -> Manifest:
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": inside(home, worker.TRUST), "data": authorities}


def workers_way_in(home: Namespace) -> Manifest:
    return network.policy(outside(home), network.of_worker(home.metadata.labels[CHART_LABEL]))


def worker_pod(plan: Plan, home: Namespace, told: Brief) -> Manifest:
    """It runs nothing of the tenant's, so it has no isolation labels, and keeps no node from anyone."""
    outputs = {"name": "outputs", "mountPath": str(brief.OUTPUTS)}
    spec = worker.pod_spec(plan) | {
        "containers": [worker.container(plan, worker.SIDECAR, [outputs]) | worker.probed(told.worker_port)],
        "volumes": [{"name": "outputs", "emptyDir": {}}, *worker.volumes(plan)],
    }
    meta = outside(home) | {"annotations": {brief.ANNOTATION: told.model_dump_json()}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": meta, "spec": spec}
