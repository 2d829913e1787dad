"""Builds the objects that the agent adds to a chart: namespace, quota, role bindings, worker pod and so on.

Some of these objects live outside the chart's namespace. They name that namespace as their Kubernetes owner, so
deleting the namespace deletes them too.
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
    """Return the labels to put on a chart's namespace and on each of its pods.

    The rules that keep different accounts' pods apart select pods by these labels, so a pod without them would escape
    those rules. To prevent that, an admission policy rejects any pod in the namespace that lacks the labels.
    """
    return plan.labels | {CHART_LABEL: plan.assignment.instance_id}


def namespace_manifest(plan: InstancePlan) -> Manifest:
    """Return the manifest of a chart's namespace.

    An annotation on the namespace describes the instance, so that a restarted agent can take the instance over.
    """
    meta = {
        "name": chart_namespace(plan.assignment.instance_id),
        "labels": MANAGED | chart_labels(plan),
        "annotations": {
            contract.CONFIG_ANNOTATION: SidecarConfig.for_instance(plan.assignment, plan.location).model_dump_json()
        },
    }
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": meta}


def namespaced_metadata(owner: Namespace, name: str) -> Manifest:
    """Build the metadata (name, namespace and labels) of a new Kubernetes object in a chart's namespace.

    `owner` is that Namespace.
    """
    return object_metadata(name, namespace=owner.metadata.name)


def worker_namespace_metadata(owner: Namespace, suffix: str = "") -> Manifest:
    """Return the metadata for an object that belongs to a chart instance, but that the chart must not access.

    An example is the worker pod, which relays calls to the chart. The metadata places the object in the namespace that
    all instances share, instead of in the chart's own namespace.
    """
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
    """Return a ResourceQuota that limits a chart's GPUs and its number of Kubernetes objects.

    `gpu_resource_names` lists every resource name under which the cluster's nodes offer GPUs, such as `nvidia.com/gpu`.
    The instance's type uses one of those names, and the quota for that name is the instance's GPU count. The quota for
    every other name is 0.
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
    """Return the manifest of the `default` ServiceAccount of a chart's namespace.

    Kubernetes creates this ServiceAccount by itself, but only after a delay. The agent creates it at once, because the
    chart's first pod would be rejected without it.
    """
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
    """Return the NetworkPolicy that lets a Helm chart instance's worker pod connect to the chart's pods.

    The worker pod runs outside the chart's namespace.
    """
    return network.policy_manifest(
        worker_namespace_metadata(owner), network.worker_policy(owner.metadata.labels[CHART_LABEL])
    )


def worker_pod(plan: InstancePlan, owner: Namespace, sidecar_config: SidecarConfig) -> Manifest:
    """Return the manifest of the worker pod, which relays calls to a chart's Service.

    This pod runs no tenant code. It therefore lacks the labels that keep different tenants on different nodes, and can
    share a node with any account's pods.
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
