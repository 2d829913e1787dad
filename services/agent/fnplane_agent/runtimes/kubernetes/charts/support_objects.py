"""Builds the objects that the agent adds to a chart: namespace, quota, role bindings, worker pod and so on.

The objects outside the chart's namespace have it as their owner, so deleting the namespace removes everything.
"""

from collections.abc import Iterable, Mapping

from fnplane_agent.runtimes.kubernetes.sidecars import contract
from fnplane_agent.runtimes.kubernetes.sidecars.contract import SidecarConfig
from fnplane_agent.runtimes.kubernetes.specs import network, worker
from fnplane_agent.runtimes.kubernetes.specs.plan import InstancePlan, object_metadata
from fnplane_kube.client import Manifest
from fnplane_kube.names import AGENT, AGENT_NAMESPACE, CHART_LABEL, MANAGED, chart_namespace
from fnplane_kube.objects import Namespace

GPU_RESOURCE = "nvidia.com/gpu"
SECRETS_NAME = "fnplane-secrets"
AGENT_ROLES = ("nvca-charts", "nvca-chart-extras")

_OBJECT_LIMITS = {
    "pods": "100",
    "persistentvolumeclaims": "100",
    "services.nodeports": "0",
    "services.loadbalancers": "0",
}
_RBAC = "rbac.authorization.k8s.io"


def chart_labels(plan: InstancePlan) -> dict[str, str]:
    """Return the labels of a chart's namespace and pods.

    An admission policy requires every pod in the namespace to have the labels that isolation depends on.
    """
    return plan.labels | {CHART_LABEL: plan.assignment.instance_id}


def namespace_manifest(plan: InstancePlan) -> Manifest:
    """Return a chart's namespace, annotated with the config from which a later agent adopts the instance."""
    meta = {
        "name": chart_namespace(plan.assignment.instance_id),
        "labels": MANAGED | chart_labels(plan),
        "annotations": {
            contract.CONFIG_ANNOTATION: SidecarConfig.for_instance(plan.assignment, plan.location).model_dump_json()
        },
    }
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": meta}


def namespaced_metadata(owner: Namespace, name: str) -> Manifest:
    """Return the metadata of an object inside the chart's namespace."""
    return object_metadata(name, namespace=owner.metadata.name)


def worker_namespace_metadata(owner: Namespace, suffix: str = "") -> Manifest:
    """Return the metadata of a chart's object in the workers' shared namespace, which the chart cannot access."""
    instance_id = owner.metadata.labels[CHART_LABEL]
    return object_metadata(
        f"{instance_id}{suffix}", labels={CHART_LABEL: instance_id}, ownerReferences=[owner.owner_reference]
    )


def agent_role_binding(owner: Namespace, role: str) -> Manifest:
    return {
        "apiVersion": f"{_RBAC}/v1",
        "kind": "RoleBinding",
        "metadata": namespaced_metadata(owner, role),
        "roleRef": {"apiGroup": _RBAC, "kind": "ClusterRole", "name": role},
        "subjects": [{"kind": "ServiceAccount", "name": AGENT, "namespace": AGENT_NAMESPACE}],
    }


def resource_quota(plan: InstancePlan, owner: Namespace, gpu_resource_names: Iterable[str]) -> Manifest:
    """Return a ResourceQuota that limits the chart to its instance's GPUs, and limits its number of objects.

    `gpu_resource_names` lists every resource under which the cluster's nodes offer GPUs.
    All but the instance type's own are limited to 0.
    """
    own_resource = plan.shape.node_devices[0].resource
    gpus = {
        f"requests.{resource}": str(plan.assignment.gpu_count if resource == own_resource else 0)
        for resource in {GPU_RESOURCE, *gpu_resource_names}
    }
    spec = {"hard": gpus | _OBJECT_LIMITS}
    return {
        "apiVersion": "v1",
        "kind": "ResourceQuota",
        "metadata": namespaced_metadata(owner, "fnplane-quota"),
        "spec": spec,
    }


def service_account(owner: Namespace) -> Manifest:
    """Return the `default` ServiceAccount. Kubernetes would create it too, but too late for the first pod."""
    meta = namespaced_metadata(owner, "default")
    return {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": meta, "automountServiceAccountToken": False}


def ca_config_map(owner: Namespace, authorities: Mapping[str, str]) -> Manifest:
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": namespaced_metadata(owner, worker.CA_CONFIG_MAP),
        "data": authorities,
    }


def worker_network_policy(owner: Namespace) -> Manifest:
    """Return the network policy that lets the chart's worker pod connect to the chart's namespace."""
    return network.policy_manifest(
        worker_namespace_metadata(owner), network.worker_policy(owner.metadata.labels[CHART_LABEL])
    )


def worker_pod(plan: InstancePlan, owner: Namespace, sidecar_config: SidecarConfig) -> Manifest:
    """Return the worker pod that forwards calls to a chart's Service.

    It runs no tenant code, so it has no isolation labels and does not keep other accounts' pods off its node.
    """
    outputs = {"name": "outputs", "mountPath": str(contract.OUTPUTS_DIR)}
    spec = worker.pod_spec(plan) | {
        "containers": [
            worker.container(plan, worker.SIDECAR_CONTAINER, [outputs])
            | worker.probe_fields(sidecar_config.worker_port)
        ],
        "volumes": [{"name": "outputs", "emptyDir": {}}, *worker.volumes(plan)],
    }
    meta = worker_namespace_metadata(owner) | {
        "annotations": {contract.CONFIG_ANNOTATION: sidecar_config.model_dump_json()}
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": meta, "spec": spec}
