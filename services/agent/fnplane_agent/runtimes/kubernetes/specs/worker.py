"""Builds the spec of the worker container, which is fnplane's own container in an instance's pods.

For a function, the worker relays calls. It runs as a sidecar or, for a Helm chart, in a pod of its own. For a task, it
runs as a sidecar that reports progress and uploads results.
"""

from fnplane_agent.runtimes.kubernetes.sidecars import contract
from fnplane_agent.runtimes.kubernetes.specs.plan import InstancePlan, grace_seconds, upload_timeout
from fnplane_core.identity.clusters import WORKER_AUDIENCE_PREFIX
from fnplane_kube.client import Manifest
from fnplane_kube.manifests import as_manifest, env_entries, pod_ip_env_entry, restricted_security_context
from fnplane_kube.names import WORKER

SIDECAR_CONTAINER = "utils"
CA_CONFIG_MAP = "fnplane-trust"
"""The name of the ConfigMap with the CA certificates that workers trust."""

_DAY_SECONDS = 24 * 3600


def container(plan: InstancePlan, name: str, mounts: list[Manifest], *options: str) -> Manifest:
    """Return the spec of a container that runs `fnplane worker`, with `options` as its command-line arguments.

    The container mounts the volumes that this module's `volumes` function returns, so the caller must add those to the
    pod.
    """
    stop_capabilities = ("KILL", "SETUID") if plan.launch.uploads else ()  # See `sidecars.processes`.
    return {
        "name": name,
        "image": plan.settings.worker_image,
        "imagePullPolicy": "IfNotPresent",
        "args": ["worker", *options],
        "env": [pod_ip_env_entry("FNPLANE_HOST"), *env_entries(plan.worker_environment)],
        "resources": as_manifest(plan.settings.pods.worker_resources),
        # The worker reads and removes the function's output files, which any user may own.
        "securityContext": restricted_security_context("DAC_OVERRIDE", *stop_capabilities)
        | {"runAsUser": 0, "runAsNonRoot": False, "readOnlyRootFilesystem": True},
        "volumeMounts": [
            *mounts,
            {"name": "fnplane-private", "mountPath": str(contract.PRIVATE_DIR), "readOnly": True},
            {"name": "fnplane-spill", "mountPath": "/tmp"},
        ],
    }


def volumes(plan: InstancePlan) -> list[Manifest]:
    """Return the two volumes that fnplane's worker container mounts.

    One is empty scratch space. The other is a projected volume with the worker's service account token, its
    configuration and the control plane's CA certificates.
    """
    audience = f"{WORKER_AUDIENCE_PREFIX}{plan.settings.cluster_id}"
    annotation = {"fieldPath": f"metadata.annotations['{contract.CONFIG_ANNOTATION}']"}
    # The kubelet renews a token at least daily, but stops once the pod is being deleted.
    lifetime = _DAY_SECONDS + _termination_seconds(plan) if plan.launch.uploads else 3600
    private_sources = [
        {"serviceAccountToken": {"path": contract.TOKEN_FILE, "audience": audience, "expirationSeconds": lifetime}},
        {"downwardAPI": {"items": [{"path": contract.CONFIG_FILE, "fieldRef": annotation}]}},
        {"configMap": {"name": CA_CONFIG_MAP, "optional": True}},
    ]
    return [
        {"name": "fnplane-spill", "emptyDir": {}},
        {"name": "fnplane-private", "projected": {"sources": private_sources}},
    ]


def pod_spec(plan: InstancePlan) -> Manifest:
    """Return the pod spec fields that are common to a single-pod instance and to a Helm chart's worker pod.

    The pod must be named after its instance's id, because the control plane identifies the instance by the pod's name.
    """
    return {
        "restartPolicy": "Never",
        **termination_fields(plan),
        "serviceAccountName": WORKER,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
        "imagePullSecrets": [{"name": name} for name in plan.settings.worker_pull_secrets],
        "tolerations": plan.tolerations,
    }


def termination_fields(plan: InstancePlan) -> Manifest:
    """Return the pod spec fields that give the worker time to finish when the pod is deleted.

    They set the termination grace period. If the pod runs a task that uploads files, they also make its containers
    share one process namespace. The worker can then stop the task's processes and finish the uploads.
    """
    shared = {"shareProcessNamespace": True} if plan.launch.uploads else {}
    return {"terminationGracePeriodSeconds": _termination_seconds(plan), **shared}


def _termination_seconds(plan: InstancePlan) -> int:
    return grace_seconds(plan.assignment) + int(upload_timeout(plan.launch).total_seconds())


def probe_fields(port: int) -> Manifest:
    """Return the container fields for the worker's metrics port and readiness probe."""
    return {
        "ports": [{"name": "worker-metrics", "containerPort": port}],
        "readinessProbe": {
            "httpGet": {"path": "/ready", "port": port},
            "periodSeconds": 1,
            "timeoutSeconds": 5,
            "failureThreshold": 1,
        },
    }
