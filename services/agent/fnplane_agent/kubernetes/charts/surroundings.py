"""Builds the objects that the agent adds to a chart: namespace, quota, role bindings, worker pod and so on.

The chart's namespace owns those that are outside it, so deleting the namespace removes everything.
"""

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
    """Return the labels of a chart's namespace and pods.

    An admission policy requires every pod in the namespace to have the labels that isolation depends on.
    """
    return plan.labels | {CHART_LABEL: plan.assignment.instance_id}


def namespace(plan: Plan) -> Manifest:
    meta = {
        "name": chart_namespace(plan.assignment.instance_id),
        "labels": MANAGED | labels(plan),
        "annotations": {brief.ANNOTATION: Brief.of(plan.assignment, plan.location).model_dump_json()},
    }
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": meta}


def inside(home: Namespace, name: str) -> Manifest:
    """Return the metadata of an object inside the chart's namespace."""
    return metadata(name, namespace=home.metadata.name)


def outside(home: Namespace, suffix: str = "") -> Manifest:
    """Return the metadata of a chart's object in the workers' shared namespace, which the chart cannot access."""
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
    """Return a ResourceQuota that limits the chart to its instance's GPUs, and limits its number of objects.

    `gpu_resource_names` lists every resource under which the cluster's nodes offer GPUs. The others are limited to 0.
    """
    own = plan.shape.stocks[0].resource
    gpus = {f"requests.{each}": str(plan.assignment.gpu_count if each == own else 0) for each in {GPU, *devices}}
    spec = {"hard": gpus | _MOST_OBJECTS}
    return {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": inside(home, "fnplane-quota"), "spec": spec}


def service_account(home: Namespace) -> Manifest:
    """Return the `default` ServiceAccount. Kubernetes would create it too, but too late for the first pod."""
    meta = inside(home, "default")
    return {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": meta, "automountServiceAccountToken": False}


def trust(home: Namespace, authorities: Mapping[str, str]) -> Manifest:
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": inside(home, worker.TRUST), "data": authorities}


def workers_way_in(home: Namespace) -> Manifest:
    """Return the network policy that lets the chart's worker pod connect to the chart's namespace."""
    return network.policy(outside(home), network.of_worker(home.metadata.labels[CHART_LABEL]))


def worker_pod(plan: Plan, home: Namespace, told: Brief) -> Manifest:
    """Return the worker pod that forwards calls to a chart's Service.

    It runs no tenant code, so it has no isolation labels and does not keep other accounts' pods off its node.
    """
    outputs = {"name": "outputs", "mountPath": str(brief.OUTPUTS)}
    spec = worker.pod_spec(plan) | {
        "containers": [worker.container(plan, worker.SIDECAR, [outputs]) | worker.probed(told.worker_port)],
        "volumes": [{"name": "outputs", "emptyDir": {}}, *worker.volumes(plan)],
    }
    meta = outside(home) | {"annotations": {brief.ANNOTATION: told.model_dump_json()}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": meta, "spec": spec}
