"""Rewrites a chart's rendered objects for one instance. The cluster's settings override the chart's."""

import copy
from collections.abc import Sequence

from lightkube.utils.quantity import parse_quantity

from fnplane_agent import identity
from fnplane_agent.instance import StartFailed
from fnplane_agent.kubernetes import brief, worker
from fnplane_agent.kubernetes.brief import Brief
from fnplane_agent.kubernetes.charts import nvlink
from fnplane_agent.kubernetes.charts.refusals import claims, faults
from fnplane_agent.kubernetes.charts.surroundings import GPU, SECRETS, labels
from fnplane_agent.kubernetes.charts.templates import Template, entries, section, templates
from fnplane_agent.kubernetes.model_pods import MODELS_INIT, with_models
from fnplane_agent.kubernetes.plan import KAI_QUEUE, PREFERRED, REQUIRED, VISIBLE, Plan, grace_seconds
from fnplane_agent.logs import UNBUFFERED
from fnplane_core.kubernetes.client import Manifest
from fnplane_core.kubernetes.manifests import variables
from fnplane_core.kubernetes.names import chart_namespace
from fnplane_core.kubernetes.options import NVLINK
from fnplane_core.workloads import Launch

WORKER = "fnplane-worker"
"""The name of the sidecar container that is added to each pod of a task."""

_OURS = (
    *("fnplane/", "nvsnap.io/", "k8s.v1.cni.cncf.io/", "cdi.k8s.io/", "nvidia-nsight-profile"),
    *("kai.scheduler/queue", "priorityClassName"),
)
_RIGHTS = ("Role", "RoleBinding")
_NEEDED_FIRST = ("ServiceAccount", "ConfigMap", "Secret", "PersistentVolumeClaim", "Service")
_RESULTS = {"name": "fnplane-results", "mountPath": identity.RESULTS}
_GRACE_SECONDS = 30


def rewritten(plan: Plan, rendered: Sequence[Manifest], pull_secrets: Sequence[str]) -> list[Manifest]:
    """Return validated and rewritten copies of a chart's objects, in the order to apply them.

    Roles and RoleBindings are dropped, as a chart's pods get no access to the Kubernetes API. Raises `StartFailed`.
    """
    assert plan.launch.chart
    namespace = chart_namespace(plan.assignment.instance_id)
    objects = [copy.deepcopy(each) for each in rendered if each["kind"] not in _RIGHTS]
    for each in objects:
        kind, name = each["kind"], each["metadata"]["name"]
        try:
            if fault := next(faults(each, plan.launch.chart.policy.name), None):
                raise StartFailed(f"The chart's {kind} {name} {fault}")
            kept = {key: _without_ours(section(each["metadata"], key)) for key in ("labels", "annotations")}
            each["metadata"] = kept | {"name": name, "namespace": namespace}
            _rewrite_object(each)
            for pod in templates(each):
                _rewrite_pod(plan, pod, pull_secrets)
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError):
            raise StartFailed(f"The chart's {kind} {name} has a pod specification that is not well formed.") from None
    _hide_gpus_from_environments(objects)
    objects.sort(key=lambda each: each["kind"] not in _NEEDED_FIRST)
    return [nvlink.compute_domain(namespace), *objects] if NVLINK in plan.attributes else objects


def has_workers(launch: Launch) -> bool:
    """Return whether the chart's pods get fnplane's own containers, which connect to the control plane."""
    return bool(launch.task or launch.artifacts)


def _without_ours(given: Manifest) -> Manifest:
    return {key: value for key, value in given.items() if not key.startswith(_OURS)}


def _rewrite_object(each: Manifest) -> None:
    if each["kind"] == "Job":
        section(each, "spec").pop("ttlSecondsAfterFinished", None)  # Keep the Job, the only record of how it ended.
    if each["kind"] == "PodGroup":
        section(each, "spec").pop("priorityClassName", None)
        each["spec"]["queue"] = KAI_QUEUE
    for claim in claims(each):
        section(claim, "metadata").pop("finalizers", None)


def _hide_gpus_from_environments(objects: list[Manifest]) -> None:
    """Remove `NVIDIA_VISIBLE_DEVICES` from the chart's ConfigMaps and Secrets.

    A container could load that variable through `envFrom`, also by means of a prefix, and so get every GPU.
    """
    sources = [it for pod in templates(objects) for each in pod.containers for it in each.get("envFrom") or ()]
    keys = {VISIBLE.removeprefix(str(source.get("prefix") or "")) for source in sources if isinstance(source, dict)}
    for each in objects:
        for part in ("data", "stringData", "binaryData") if each["kind"] in ("ConfigMap", "Secret") else ():
            if isinstance(each.get(part), dict):
                each[part] = {key: value for key, value in each[part].items() if key not in keys}


def _rewrite_pod(plan: Plan, pod: Template, pull_secrets: Sequence[str]) -> None:
    for part, ours in (("labels", labels(plan)), ("annotations", plan.annotations)):
        pod.metadata[part] = _without_ours(section(pod.metadata, part)) | ours
    pod.metadata.pop("finalizers", None)
    section(pod.spec, "securityContext").setdefault("seccompProfile", {"type": "RuntimeDefault"})
    _place(plan, pod.spec)
    entries(pod.spec, "imagePullSecrets").extend({"name": name} for name in pull_secrets)
    volumes, mounts = _volumes(plan)
    entries(pod.spec, "volumes").extend(volumes)
    with_gpus = [container for container in pod.containers if _give_gpus(plan, container)]
    for container in pod.containers:
        # The chart may override this default.
        chosen = {each["name"] for each in entries(container, "env")} & UNBUFFERED.keys()
        ids = {name: it for name, it in plan.environment(has_gpus=container in with_gpus).items() if name not in chosen}
        # Helm allows a variable to be set twice. The last value wins.
        own = {each["name"]: each for each in entries(container, "env") if each["name"] not in (*ids, VISIBLE)}
        entries(section(container, "securityContext", "capabilities"), "drop").append("NET_RAW")
        container["env"] = [*variables(ids), *own.values()]  # Injected first, so the chart's can refer to them.
        container["imagePullPolicy"] = plan.settings.pods.image_pull_policy
        entries(container, "volumeMounts").extend(mounts)
    if NVLINK in plan.attributes:
        nvlink.join(pod, with_gpus, chart_namespace(plan.assignment.instance_id))
    if has_workers(plan.launch):
        _add_workers(plan, pod)


def _place(plan: Plan, spec: Manifest) -> None:
    """Apply the instance's scheduling rules to a pod spec. The chart can only narrow the choice of nodes."""
    for name in ("nodeName", "schedulerName", "runtimeClassName"):
        spec.pop(name, None)
    spec |= plan.scheduler | ({"runtimeClassName": plan.runtime_class} if plan.runtime_class else {})
    spec["tolerations"] = plan.tolerations
    asked = spec.get("terminationGracePeriodSeconds")
    spec["terminationGracePeriodSeconds"] = min(
        _GRACE_SECONDS if asked is None else asked, grace_seconds(plan.assignment)
    )
    ours, theirs = plan.affinity, section(spec, "affinity")
    for kind in ("podAffinity", "podAntiAffinity"):
        # Anti-affinity is symmetric, so a term that selected other namespaces could keep their pods off a node.
        weighted = [section(it, "podAffinityTerm") for it in entries(section(theirs, kind), PREFERRED)]
        for term in (*entries(section(theirs, kind), REQUIRED), *weighted):
            term.pop("namespaces", None)
            term.pop("namespaceSelector", None)
        for strength, terms in ours[kind].items():
            entries(section(theirs, kind), strength).extend(terms)
    required = section(theirs, "nodeAffinity", REQUIRED)
    clique = [nvlink.IN_A_CLIQUE] if NVLINK in plan.attributes else []
    required["nodeSelectorTerms"] = [
        term | {"matchExpressions": [*entries(term, "matchExpressions"), *also["matchExpressions"], *clique]}
        for term in entries(required, "nodeSelectorTerms") or [{}]
        for also in ours["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]
    ]


def _give_gpus(plan: Plan, container: Manifest) -> bool:
    """Rename a container's `nvidia.com/gpu` request to the resource that the instance type really uses.

    A container that takes all of the instance's GPUs on a node also gets the type's extra resources and capabilities.
    Return whether the container requests any GPU.
    """
    resource, extras = plan.shape.stocks[0].resource or GPU, plan.shape.extras
    limits, requests = section(container, "resources", "limits"), section(container, "resources", "requests")
    for amounts in (limits, requests):
        if GPU in amounts:
            amounts[resource] = amounts.pop(GPU)
    count = parse_quantity(str(limits.get(resource) or 0)) or 0
    if count * plan.shape.nodes == plan.shape.type.gpu_count:
        limits |= extras.resources
        requests |= extras.resources
        if extras.capabilities:
            entries(section(container, "securityContext", "capabilities"), "add").extend(extras.capabilities)
    return count > 0


def _volumes(plan: Plan) -> tuple[list[Manifest], list[Manifest]]:
    """Return the volumes to add to every pod, and their mounts to add to every container."""
    volumes: list[Manifest] = [{"name": SECRETS, "secret": {"secretName": SECRETS}}]
    mounts: list[Manifest] = [{"name": SECRETS, "mountPath": str(brief.SECRETS), "readOnly": True}]
    if plan.launch.task:
        volumes.append({"name": _RESULTS["name"], "emptyDir": {}})
        mounts.append(_RESULTS)
    return volumes, mounts


def _add_workers(plan: Plan, pod: Template) -> None:
    """Add a task's sidecar, and the init container that downloads models, to a pod that needs them."""
    told, readers = Brief.of(plan.assignment, plan.location), [each["name"] for each in pod.containers]
    pod.metadata["annotations"][brief.ANNOTATION] = told.model_dump_json()
    entries(pod.spec, "volumes").extend(worker.volumes(plan))
    pod.spec.pop("serviceAccount", None)
    pod.spec["serviceAccountName"] = "default"  # The control plane accepts only this account's token.
    # A native sidecar starts first and stops last, so it has the grace period to upload what is left.
    if plan.launch.task:
        probe = {"httpGet": {"path": "/ready", "port": told.worker_port}, "periodSeconds": 1, "failureThreshold": 300}
        sidecar = worker.container(plan, WORKER, [_RESULTS]) | {"restartPolicy": "Always", "startupProbe": probe}
        if plan.launch.uploads:
            sidecar["lifecycle"] = {"preStop": {"httpGet": {"path": "/stopping", "port": told.worker_port}}}
        entries(pod.spec, "initContainers").insert(0, sidecar)
        pod.spec.update(worker.stopping(plan))
    uncached = plan.settings.pods.model_cache.changed(enabled=False)  # The cache's claim is in another namespace.
    pod.spec.update(with_models(pod.spec, plan.launch, worker.container(plan, MODELS_INIT, []), readers, uncached))
