"""Builds the pod of a container instance, and the Secrets and ResourceClaim that go with it."""

import base64
import json
import shlex
from collections.abc import Mapping, Sequence

from fnplane_agent import identity
from fnplane_agent.kubernetes import brief, worker
from fnplane_agent.kubernetes.brief import Brief
from fnplane_agent.kubernetes.model_pods import MODELS_INIT, with_models
from fnplane_agent.kubernetes.plan import Plan, metadata
from fnplane_agent.secrets import RegistryLogin
from fnplane_core.kubernetes.client import Manifest
from fnplane_core.kubernetes.manifests import confined, literal, variables
from fnplane_core.kubernetes.names import MANAGED
from fnplane_core.kubernetes.objects import Namespace, Pod
from fnplane_core.workloads import canonical_registry, registry_of

FUNCTION, TASK, SECRETS_INIT = "inference", "task", "secrets"
GATE = {"name": "fnplane/belongings"}


def pod(plan: Plan, namespace: Namespace, logins: Sequence[RegistryLogin]) -> Manifest:
    """Return the pod for an instance.

    A pod that needs `owned_objects` gets a scheduling gate, as those can be created only after their owner exists. A
    task's pod is always gated.
    """
    id, launch, told = plan.assignment.instance_id, plan.launch, Brief.of(plan.assignment, plan.location)
    pull_secrets = [f"{id}-pull-{number}" for number in range(len(logins))] + plan.settings.worker_pull_secrets
    shared = [_outputs(plan), {"name": "secrets", "mountPath": str(brief.SECRETS)}]
    has_secrets = launch.secrets_path or launch.telemetries
    spec = {
        **worker.pod_spec(plan),
        **plan.scheduler,
        "imagePullSecrets": [{"name": name} for name in pull_secrets],
        "runtimeClassName": plan.runtime_class,
        "affinity": plan.affinity,
        "schedulingGates": [GATE] if logins or plan.is_claimed or launch.task else [],
        "resourceClaims": [{"name": "gpus", "resourceClaimName": id}] if plan.is_claimed else [],
        "initContainers": [worker.container(plan, SECRETS_INIT, shared, "--secrets-only")] if has_secrets else [],
        # The kubelet starts containers in order, so the sidecar's startup timeout begins after the function's image has
        # been pulled.
        "containers": [
            _function(plan, told),
            worker.container(plan, worker.SIDECAR, shared) | worker.probed(told.worker_port),
        ],
        "volumes": [
            {"name": "outputs", "emptyDir": {}},
            {"name": "secrets", "emptyDir": {"medium": "Memory"}},
            {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": plan.shape.shares.get("memory")}},
            *worker.volumes(plan),
            *plan.named_volumes(),
        ],
    }
    fetcher = worker.container(plan, MODELS_INIT, [])
    spec = with_models(spec, launch, fetcher, (FUNCTION, TASK), plan.settings.pods.model_cache)
    meta = metadata(
        id,
        labels=MANAGED | plan.labels,
        annotations=plan.annotations | {brief.ANNOTATION: told.model_dump_json()},
        ownerReferences=[namespace.as_owner],  # `kubectl drain` refuses to evict a pod with no controller.
    )
    return {"apiVersion": "v1", "kind": "Pod", "metadata": meta, "spec": spec}


def belongings(plan: Plan, pod: Pod, logins: Sequence[RegistryLogin]) -> list[Manifest]:
    """Return the pod's pull secrets and DRA ResourceClaim. The pod owns them, so they are deleted with it."""
    id, owned = pod.metadata.name, {"ownerReferences": [pod.as_owner]}
    registry, written = registry_of(plan.launch.image), plan.launch.image.partition("/")[0]
    hosts = [registry, *([written] if canonical_registry(written) == registry else [])]  # Docker Hub has aliases.
    made = [pull_secret(metadata(f"{id}-pull-{number}", **owned), hosts, it) for number, it in enumerate(logins)]
    if plan.is_claimed:
        filters = dict.fromkeys(f"({stock.claim_filter})" for stock in plan.shape.stocks)
        exactly = {
            "deviceClassName": plan.shape.stocks[0].resource,
            "count": plan.assignment.gpu_count,
            "selectors": [{"cel": {"expression": " || ".join(filters)}}],
        }
        claim = {
            "metadata": metadata(id, **owned),
            "spec": {"devices": {"requests": [{"name": "gpus", "exactly": exactly}]}},
        }
        made.append({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", **claim})
    return made


def pull_secret(meta: Manifest, hosts: Sequence[str], login: RegistryLogin) -> Manifest:
    auths = {host: {"username": login.user, "password": login.password} for host in hosts}
    files = {".dockerconfigjson": json.dumps({"auths": auths}).encode()}
    return secret(meta, files) | {"type": "kubernetes.io/dockerconfigjson"}


def secret(meta: Manifest, files: Mapping[str, bytes]) -> Manifest:
    data = {name: base64.b64encode(content).decode() for name, content in files.items()}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": meta, "data": data}


def _outputs(plan: Plan) -> Manifest:
    return {"name": "outputs", "mountPath": identity.RESULTS if plan.launch.task else str(brief.OUTPUTS)}


def _function(plan: Plan, told: Brief) -> Manifest:
    stock, extras = plan.shape.stocks[0], plan.shape.extras
    by_plugin = {stock.resource: str(plan.assignment.gpu_count)} if stock.resource and not plan.is_claimed else {}
    amounts = plan.shape.shares | extras.resources | by_plugin
    drained = {"preStop": {"httpGet": {"path": "/drained", "port": told.worker_port}}}
    return {
        "name": TASK if plan.launch.task else FUNCTION,
        "image": plan.launch.image,
        "imagePullPolicy": plan.settings.pods.image_pull_policy,
        "args": [literal(word) for word in shlex.split(plan.launch.args)],
        "env": variables(plan.environment(has_gpus=bool(by_plugin))),
        "resources": {"requests": amounts, "limits": amounts, "claims": [{"name": "gpus"}] * plan.is_claimed},
        "securityContext": confined("NET_BIND_SERVICE", *extras.capabilities),
        # This hook delays the function's SIGTERM until its calls have finished, even in an eviction.
        "lifecycle": None if plan.launch.task else drained,
        "volumeMounts": [
            _outputs(plan),
            {"name": "secrets", "mountPath": str(brief.SECRETS), "readOnly": True},
            {"name": "shm", "mountPath": "/dev/shm"},
            *plan.named_mounts(),
        ],
    }
