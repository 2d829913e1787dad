"""Builds the pod of a container instance, and the Secrets and ResourceClaim that go with it."""

import base64
import json
from collections.abc import Mapping, Sequence

from fnplane_agent.instances.secrets import RegistryLogin
from fnplane_agent.runtimes.kubernetes.sidecars import contract
from fnplane_agent.runtimes.kubernetes.sidecars.contract import SidecarConfig
from fnplane_agent.runtimes.kubernetes.specs import worker
from fnplane_agent.runtimes.kubernetes.specs.bundle_volumes import cache_annotations, with_bundle
from fnplane_agent.runtimes.kubernetes.specs.model_volumes import MODELS_INIT_CONTAINER, with_models
from fnplane_agent.runtimes.kubernetes.specs.plan import VISIBLE_DEVICES, InstancePlan, object_metadata
from fnplane_contracts.workloads import canonical_registry, registry_of, split_command
from fnplane_kube.client import Manifest
from fnplane_kube.manifests import env_entries, escape_expansion, restricted_security_context
from fnplane_kube.names import MANAGED
from fnplane_kube.objects import Namespace, Pod

SECRETS_INIT_CONTAINER = "secrets"
SCHEDULING_GATE = {"name": "fnplane/belongings"}


def instance_pod(plan: InstancePlan, namespace: Namespace, credentials: Sequence[RegistryLogin]) -> Manifest:
    """Return the manifest of an instance's pod.

    In two cases the pod has a scheduling gate, which keeps it from being scheduled until the agent removes the gate.
    The first is a pod that needs Secrets or a ResourceClaim. Those objects name the pod as their Kubernetes owner, so
    they can be created only after the pod. The second is a task's pod, which must not run before the control plane has
    recorded the task's start.
    """
    instance_id, launch = plan.assignment.instance_id, plan.launch
    sidecar_config = SidecarConfig.for_instance(plan.assignment, plan.location)
    pull_secrets = [
        f"{instance_id}-pull-{number}" for number in range(len(credentials))
    ] + plan.settings.worker_pull_secrets
    shared_mounts = [_outputs_mount(plan), {"name": "secrets", "mountPath": str(contract.SECRETS_DIR)}]
    has_secrets = launch.secrets_path or launch.telemetries
    is_gated = credentials or launch.secret_environment or plan.uses_dra or launch.runs_once
    spec = {
        **worker.pod_spec(plan),
        **plan.scheduler,
        "imagePullSecrets": [{"name": name} for name in pull_secrets],
        "runtimeClassName": plan.runtime_class,
        "affinity": plan.affinity,
        "schedulingGates": [SCHEDULING_GATE] if is_gated else [],
        "resourceClaims": [{"name": "gpus", "resourceClaimName": instance_id}] if plan.uses_dra else [],
        "initContainers": [worker.container(plan, SECRETS_INIT_CONTAINER, shared_mounts, "--secrets-only")]
        if has_secrets
        else [],
        # The kubelet starts containers in order, so the sidecar's startup timeout begins after the function's image has
        # been pulled.
        "containers": [
            _main_container(plan, sidecar_config),
            worker.container(plan, worker.SIDECAR_CONTAINER, shared_mounts)
            | worker.probe_fields(sidecar_config.worker_port),
        ],
        "volumes": [
            {"name": "outputs", "emptyDir": {}},
            {"name": "secrets", "emptyDir": {"medium": "Memory"}},
            {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": plan.shape.resources.get("memory")}},
            *worker.volumes(plan),
            *plan.named_volumes(),
        ],
    }
    spec = with_bundle(spec, plan)
    fetcher = worker.container(plan, MODELS_INIT_CONTAINER, [])
    spec = with_models(spec, launch, fetcher, (plan.container_name,), plan.settings.pods.model_cache)
    meta = object_metadata(
        instance_id,
        labels=MANAGED | plan.labels,
        annotations=plan.annotations
        | cache_annotations(plan)
        | {contract.CONFIG_ANNOTATION: sidecar_config.model_dump_json()},
        ownerReferences=[namespace.owner_reference],  # `kubectl drain` refuses to evict a pod with no controller.
    )
    return {"apiVersion": "v1", "kind": "Pod", "metadata": meta, "spec": spec}


def owned_objects(
    plan: InstancePlan, pod: Pod, credentials: Sequence[RegistryLogin], variables: Mapping[str, str]
) -> list[Manifest]:
    """Return the pod's pull secrets, the Secret with its secret `variables`, and its DRA ResourceClaim.

    The pod owns them, so they are deleted with it.
    """
    instance_id, owned = pod.metadata.name, {"ownerReferences": [pod.owner_reference]}
    registry, image_host = registry_of(plan.launch.image), plan.launch.image.partition("/")[0]
    hosts = [registry, *([image_host] if canonical_registry(image_host) == registry else [])]  # Docker Hub has aliases.
    objects = [
        pull_secret(object_metadata(f"{instance_id}-pull-{number}", **owned), hosts, entry)
        for number, entry in enumerate(credentials)
    ]
    if variables:
        values = {name: value.encode() for name, value in variables.items()}
        objects.append(secret(object_metadata(_variables_secret_name(plan), **owned), values))
    if plan.uses_dra:
        filters = dict.fromkeys(f"({devices.claim_filter})" for devices in plan.shape.node_devices)
        exactly = {
            "deviceClassName": plan.shape.node_devices[0].resource,
            "count": plan.assignment.gpu_count,
            "selectors": [{"cel": {"expression": " || ".join(filters)}}],
        }
        claim = {
            "metadata": object_metadata(instance_id, **owned),
            "spec": {"devices": {"requests": [{"name": "gpus", "exactly": exactly}]}},
        }
        objects.append({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", **claim})
    return objects


def pull_secret(meta: Manifest, hosts: Sequence[str], credentials: RegistryLogin) -> Manifest:
    """Return an image pull Secret that uses the same credentials for each of `hosts`."""
    auths = {host: {"username": credentials.user, "password": credentials.password} for host in hosts}
    files = {".dockerconfigjson": json.dumps({"auths": auths}).encode()}
    return secret(meta, files) | {"type": "kubernetes.io/dockerconfigjson"}


def secret(meta: Manifest, files: Mapping[str, bytes]) -> Manifest:
    data = {name: base64.b64encode(content).decode() for name, content in files.items()}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": meta, "data": data}


def _variables_secret_name(plan: InstancePlan) -> str:
    return f"{plan.assignment.instance_id}-variables"


def _environment(plan: InstancePlan, *, has_gpus: bool) -> list[Manifest]:
    """Return the main container's `env`. For a secret it has only a reference to the pod's Secret, not the value."""
    secrets = [name for name in plan.launch.secret_environment if name != VISIBLE_DEVICES]
    plain = {name: value for name, value in plan.environment(has_gpus=has_gpus).items() if name not in secrets}
    references = [
        {"name": name, "valueFrom": {"secretKeyRef": {"name": _variables_secret_name(plan), "key": name}}}
        for name in secrets
    ]
    return [*env_entries(plain), *references]


def _outputs_mount(plan: InstancePlan) -> Manifest:
    return {"name": "outputs", "mountPath": plan.outputs_dir}


def _main_container(plan: InstancePlan, sidecar_config: SidecarConfig) -> Manifest:
    devices, extras = plan.shape.node_devices[0], plan.shape.extras
    gpu_request = {devices.resource: str(plan.assignment.gpu_count)} if devices.resource and not plan.uses_dra else {}
    amounts = plan.shape.resources | extras.resources | gpu_request
    return {
        "name": plan.container_name,
        "image": plan.launch.image,
        "imagePullPolicy": plan.settings.pods.image_pull_policy,
        "args": [escape_expansion(word) for word in split_command(plan.launch.args)],
        "env": _environment(plan, has_gpus=bool(gpu_request)),
        "resources": {"requests": amounts, "limits": amounts, "claims": [{"name": "gpus"}] * plan.uses_dra},
        "securityContext": restricted_security_context("NET_BIND_SERVICE", *extras.capabilities),
        "lifecycle": plan.lifecycle(sidecar_config.worker_port),
        "volumeMounts": [
            _outputs_mount(plan),
            {"name": "secrets", "mountPath": str(contract.SECRETS_DIR), "readOnly": True},
            {"name": "shm", "mountPath": "/dev/shm"},
            *plan.named_mounts(),
        ],
    }
