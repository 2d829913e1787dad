"""Rewrites a chart's rendered objects for one instance. The cluster's settings override the chart's."""

import copy
from collections.abc import Sequence

from lightkube.utils.quantity import parse_quantity

from fnplane_agent.instances import identity
from fnplane_agent.instances.base import StartFailed
from fnplane_agent.instances.identity import DEFAULT_VARIABLES
from fnplane_agent.runtimes.kubernetes.charts import nvlink
from fnplane_agent.runtimes.kubernetes.charts.support_objects import GPU_RESOURCE, SECRETS_NAME, chart_labels
from fnplane_agent.runtimes.kubernetes.charts.templates import (
    ChartPodTemplate,
    ensure_dict,
    ensure_list,
    find_pod_templates,
)
from fnplane_agent.runtimes.kubernetes.charts.validation import find_violations, volume_claims
from fnplane_agent.runtimes.kubernetes.sidecars import contract
from fnplane_agent.runtimes.kubernetes.sidecars.contract import SidecarConfig
from fnplane_agent.runtimes.kubernetes.specs import worker
from fnplane_agent.runtimes.kubernetes.specs.model_volumes import MODELS_INIT_CONTAINER, with_models
from fnplane_agent.runtimes.kubernetes.specs.plan import (
    KAI_QUEUE,
    PREFERRED_AFFINITY,
    REQUIRED_AFFINITY,
    VISIBLE_DEVICES,
    InstancePlan,
    TaskPlan,
    grace_seconds,
)
from fnplane_contracts.launches import Launch, TaskLaunch
from fnplane_kube.client import Manifest
from fnplane_kube.manifests import env_entries
from fnplane_kube.names import chart_namespace
from fnplane_kube.options import NVLINK

TASK_SIDECAR = "fnplane-worker"
"""The name of the sidecar container that is added to each pod of a task."""

_RESERVED_KEY_PREFIXES = (
    *("fnplane/", "nvsnap.io/", "k8s.v1.cni.cncf.io/", "cdi.k8s.io/", "nvidia-nsight-profile"),
    *("kai.scheduler/queue", "priorityClassName"),
)
_RBAC_KINDS = ("Role", "RoleBinding")
_APPLIED_FIRST_KINDS = ("ServiceAccount", "ConfigMap", "Secret", "PersistentVolumeClaim", "Service")
_RESULTS_MOUNT = {"name": "fnplane-results", "mountPath": identity.TASK_RESULTS_DIR}
_DEFAULT_GRACE_SECONDS = 30


def rewrite_objects(plan: InstancePlan, rendered: Sequence[Manifest], pull_secrets: Sequence[str]) -> list[Manifest]:
    """Validate a chart's rendered objects, and return copies that are adapted to this instance and cluster.

    The copies are in the order in which to apply them. Roles and RoleBindings are dropped, because a chart's pods get
    no access to the Kubernetes API. Raises `StartFailed` if the chart has an object that is not allowed.
    """
    assert plan.launch.chart
    namespace = chart_namespace(plan.assignment.instance_id)
    objects = [copy.deepcopy(manifest) for manifest in rendered if manifest["kind"] not in _RBAC_KINDS]
    for manifest in objects:
        kind, name = manifest["kind"], manifest["metadata"]["name"]
        try:
            if violation := next(find_violations(manifest, plan.launch.chart.policy.name), None):
                raise StartFailed(f"The chart's {kind} {name} {violation}")
            metadata = {
                key: _without_reserved_keys(ensure_dict(manifest["metadata"], key)) for key in ("labels", "annotations")
            }
            manifest["metadata"] = metadata | {"name": name, "namespace": namespace}
            _rewrite_object(manifest)
            for pod in find_pod_templates(manifest):
                _rewrite_pod(plan, pod, pull_secrets)
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError):
            raise StartFailed(f"The chart's {kind} {name} has a pod specification that is not well formed.") from None
    _strip_visible_devices_keys(objects)
    objects.sort(key=lambda manifest: manifest["kind"] not in _APPLIED_FIRST_KINDS)
    return [nvlink.compute_domain(namespace), *objects] if NVLINK in plan.attributes else objects


def needs_worker_containers(launch: Launch) -> bool:
    """Return whether fnplane adds its own containers to the chart's pods.

    It adds a sidecar for a task, and an init container if there are models or resources to download. Both connect to
    the control plane.
    """
    return isinstance(launch, TaskLaunch) or bool(launch.artifacts)


def _without_reserved_keys(values: Manifest) -> Manifest:
    return {key: value for key, value in values.items() if not key.startswith(_RESERVED_KEY_PREFIXES)}


def _rewrite_object(manifest: Manifest) -> None:
    if manifest["kind"] == "Job":
        # Keep the Job, the only record of how it ended.
        ensure_dict(manifest, "spec").pop("ttlSecondsAfterFinished", None)
    if manifest["kind"] == "PodGroup":
        ensure_dict(manifest, "spec").pop("priorityClassName", None)
        manifest["spec"]["queue"] = KAI_QUEUE
    for claim in volume_claims(manifest):
        ensure_dict(claim, "metadata").pop("finalizers", None)


def _strip_visible_devices_keys(objects: list[Manifest]) -> None:
    """Remove the keys from the chart's ConfigMaps and Secrets that could set `NVIDIA_VISIBLE_DEVICES`.

    A container could load such a key through `envFrom`, and so get every GPU of its node. `envFrom` can also add a
    prefix to each key, and that is taken into account. For example, if a container uses the prefix `NVIDIA_`, the key
    `VISIBLE_DEVICES` is removed.
    """
    sources = [
        source
        for pod in find_pod_templates(objects)
        for container in pod.containers
        for source in container.get("envFrom") or ()
    ]
    keys = {
        VISIBLE_DEVICES.removeprefix(str(source.get("prefix") or "")) for source in sources if isinstance(source, dict)
    }
    for manifest in objects:
        for part in ("data", "stringData", "binaryData") if manifest["kind"] in ("ConfigMap", "Secret") else ():
            if isinstance(manifest.get(part), dict):
                manifest[part] = {key: value for key, value in manifest[part].items() if key not in keys}


def _rewrite_pod(plan: InstancePlan, pod: ChartPodTemplate, pull_secrets: Sequence[str]) -> None:
    for part, added in (("labels", chart_labels(plan)), ("annotations", plan.annotations)):
        pod.metadata[part] = _without_reserved_keys(ensure_dict(pod.metadata, part)) | added
    pod.metadata.pop("finalizers", None)
    ensure_dict(pod.spec, "securityContext").setdefault("seccompProfile", {"type": "RuntimeDefault"})
    _apply_scheduling(plan, pod.spec)
    ensure_list(pod.spec, "imagePullSecrets").extend({"name": name} for name in pull_secrets)
    volumes, mounts = _volumes(plan)
    ensure_list(pod.spec, "volumes").extend(volumes)
    with_gpus = [container for container in pod.containers if _rewrite_gpu_resources(plan, container)]
    for container in pod.containers:
        # The chart may override the `DEFAULT_VARIABLES` defaults, but no other injected variable.
        overridden = {variable["name"] for variable in ensure_list(container, "env")} & DEFAULT_VARIABLES.keys()
        injected = {
            name: value
            for name, value in plan.environment(has_gpus=container in with_gpus).items()
            if name not in overridden
        }
        # Helm allows a variable to be set twice. The last value wins.
        chart_env = {
            variable["name"]: variable
            for variable in ensure_list(container, "env")
            if variable["name"] not in (*injected, VISIBLE_DEVICES)
        }
        ensure_list(ensure_dict(container, "securityContext", "capabilities"), "drop").append("NET_RAW")
        # The injected variables come first, so that the chart's variables can refer to them.
        container["env"] = [*env_entries(injected), *chart_env.values()]
        container["imagePullPolicy"] = plan.settings.pods.image_pull_policy
        ensure_list(container, "volumeMounts").extend(mounts)
    if NVLINK in plan.attributes:
        nvlink.join_compute_domain(pod, with_gpus, chart_namespace(plan.assignment.instance_id))
    if needs_worker_containers(plan.launch):
        _add_worker_containers(plan, pod)


def _apply_scheduling(plan: InstancePlan, spec: Manifest) -> None:
    """Apply the instance's scheduling rules to one of the chart's pod specs.

    The chart's own affinity rules and node selector can further restrict which nodes the pod runs on, but cannot allow
    any other node. The chart's tolerations, node name, scheduler and runtime class are discarded. The pod's termination
    grace period is capped at the instance's.
    """
    for name in ("nodeName", "schedulerName", "runtimeClassName"):
        spec.pop(name, None)
    spec |= plan.scheduler | ({"runtimeClassName": plan.runtime_class} if plan.runtime_class else {})
    spec["tolerations"] = plan.tolerations
    requested_grace = spec.get("terminationGracePeriodSeconds")
    spec["terminationGracePeriodSeconds"] = min(
        _DEFAULT_GRACE_SECONDS if requested_grace is None else requested_grace, grace_seconds(plan.assignment)
    )
    instance_affinity, chart_affinity = plan.affinity, ensure_dict(spec, "affinity")
    for kind in ("podAffinity", "podAntiAffinity"):
        # Anti-affinity is symmetric, so a term that selected other namespaces could keep their pods off a node.
        weighted = [
            ensure_dict(weighted_term, "podAffinityTerm")
            for weighted_term in ensure_list(ensure_dict(chart_affinity, kind), PREFERRED_AFFINITY)
        ]
        for term in (*ensure_list(ensure_dict(chart_affinity, kind), REQUIRED_AFFINITY), *weighted):
            term.pop("namespaces", None)
            term.pop("namespaceSelector", None)
        for strength, terms in instance_affinity[kind].items():
            ensure_list(ensure_dict(chart_affinity, kind), strength).extend(terms)
    required = ensure_dict(chart_affinity, "nodeAffinity", REQUIRED_AFFINITY)
    clique = [nvlink.CLIQUE_REQUIREMENT] if NVLINK in plan.attributes else []
    required["nodeSelectorTerms"] = [
        term
        | {"matchExpressions": [*ensure_list(term, "matchExpressions"), *instance_term["matchExpressions"], *clique]}
        for term in ensure_list(required, "nodeSelectorTerms") or [{}]
        for instance_term in instance_affinity["nodeAffinity"][REQUIRED_AFFINITY]["nodeSelectorTerms"]
    ]


def _rewrite_gpu_resources(plan: InstancePlan, container: Manifest) -> bool:
    """Adapt a chart container's GPU request to this cluster, and return whether it requests any GPU.

    Charts request `nvidia.com/gpu`. That is renamed to the resource under which the cluster's nodes offer the
    instance's GPUs, such as a MIG profile.

    The cluster can also configure extra resources and Linux capabilities for an instance type. Those are added only to
    a container that requests as many GPUs as the instance has on each of its nodes.
    """
    resource, extras = plan.shape.node_devices[0].resource or GPU_RESOURCE, plan.shape.extras
    limits, requests = ensure_dict(container, "resources", "limits"), ensure_dict(container, "resources", "requests")
    for amounts in (limits, requests):
        if GPU_RESOURCE in amounts:
            amounts[resource] = amounts.pop(GPU_RESOURCE)
    count = parse_quantity(str(limits.get(resource) or 0)) or 0
    if count * plan.shape.nodes == plan.shape.type.gpu_count:
        limits |= extras.resources
        requests |= extras.resources
        if extras.capabilities:
            ensure_list(ensure_dict(container, "securityContext", "capabilities"), "add").extend(extras.capabilities)
    return count > 0


def _volumes(plan: InstancePlan) -> tuple[list[Manifest], list[Manifest]]:
    """Return two lists: the volumes to add to each of the chart's pods, and the mounts to add to each container."""
    volumes: list[Manifest] = [{"name": SECRETS_NAME, "secret": {"secretName": SECRETS_NAME}}]
    mounts: list[Manifest] = [{"name": SECRETS_NAME, "mountPath": str(contract.SECRETS_DIR), "readOnly": True}]
    if isinstance(plan, TaskPlan):
        volumes.append({"name": _RESULTS_MOUNT["name"], "emptyDir": {}})
        mounts.append(_RESULTS_MOUNT)
    return volumes, mounts


def _add_worker_containers(plan: InstancePlan, pod: ChartPodTemplate) -> None:
    """Add fnplane's own containers to one of a Helm chart's pods.

    A task's pod gets a sidecar that reports progress and uploads results. If the instance needs models or other sets of
    files, the pod gets an init container that downloads them.
    """
    sidecar_config = SidecarConfig.for_instance(plan.assignment, plan.location)
    chart_containers = [container["name"] for container in pod.containers]
    pod.metadata["annotations"][contract.CONFIG_ANNOTATION] = sidecar_config.model_dump_json()
    ensure_list(pod.spec, "volumes").extend(worker.volumes(plan))
    pod.spec.pop("serviceAccount", None)
    pod.spec["serviceAccountName"] = "default"  # The control plane accepts only this account's token.
    # A native sidecar starts first and stops last, so it has the grace period to upload what is left.
    if isinstance(plan, TaskPlan):
        probe = {
            "httpGet": {"path": "/ready", "port": sidecar_config.worker_port},
            "periodSeconds": 1,
            "failureThreshold": 300,
        }
        sidecar = worker.container(plan, TASK_SIDECAR, [_RESULTS_MOUNT]) | {
            "restartPolicy": "Always",
            "startupProbe": probe,
        }
        if plan.launch.uploads:
            sidecar["lifecycle"] = {"preStop": {"httpGet": {"path": "/stopping", "port": sidecar_config.worker_port}}}
        ensure_list(pod.spec, "initContainers").insert(0, sidecar)
        pod.spec.update(worker.termination_fields(plan))
    uncached = plan.settings.pods.model_cache.changed(enabled=False)  # The cache's claim is in another namespace.
    pod.spec.update(
        with_models(
            pod.spec, plan.launch, worker.container(plan, MODELS_INIT_CONTAINER, []), chart_containers, uncached
        )
    )
