"""Builds the worker's container, for a function's pod, a chart's worker pod, or a pod of a chart's task."""

from fnplane_agent.kubernetes import brief
from fnplane_agent.kubernetes.plan import Plan, grace_seconds, upload_time
from fnplane_core.identity.clusters import WORKER_AUDIENCE_PREFIX
from fnplane_core.kubernetes.client import Manifest
from fnplane_core.kubernetes.manifests import confined, own_address, plain, variables
from fnplane_core.kubernetes.names import WORKER

SIDECAR = "utils"
TRUST = "fnplane-trust"
"""The name of the ConfigMap with the CA certificates that workers trust."""

_DAY_SECONDS = 24 * 3600


def container(plan: Plan, name: str, mounts: list[Manifest], *options: str) -> Manifest:
    """Return a container that runs `fnplane worker` with `options`. Its pod must include `volumes(plan)`."""
    outliving = ("KILL", "SETUID") if plan.launch.uploads else ()  # See `sidecars.processes`.
    return {
        "name": name,
        "image": plan.settings.worker_image,
        "imagePullPolicy": "IfNotPresent",
        "args": ["worker", *options],
        "env": [own_address("FNPLANE_HOST"), *variables(plan.worker_environment)],
        "resources": plain(plan.settings.pods.worker_resources),
        # The worker reads and removes the function's output files, which any user may own.
        "securityContext": confined("DAC_OVERRIDE", *outliving)
        | {"runAsUser": 0, "runAsNonRoot": False, "readOnlyRootFilesystem": True},
        "volumeMounts": [
            *mounts,
            {"name": "fnplane-private", "mountPath": str(brief.PRIVATE), "readOnly": True},
            {"name": "fnplane-spill", "mountPath": "/tmp"},
        ],
    }


def volumes(plan: Plan) -> list[Manifest]:
    """Return the worker's volumes: scratch space, and a projection of its token, config and CA certificates."""
    audience = f"{WORKER_AUDIENCE_PREFIX}{plan.settings.cluster_id}"
    annotation = {"fieldPath": f"metadata.annotations['{brief.ANNOTATION}']"}
    # The kubelet renews a token at least daily, but stops once the pod is being deleted.
    lifetime = _DAY_SECONDS + _stop_seconds(plan) if plan.launch.uploads else 3600
    private = [
        {"serviceAccountToken": {"path": brief.TOKEN, "audience": audience, "expirationSeconds": lifetime}},
        {"downwardAPI": {"items": [{"path": brief.BRIEF, "fieldRef": annotation}]}},
        {"configMap": {"name": TRUST, "optional": True}},
    ]
    return [{"name": "fnplane-spill", "emptyDir": {}}, {"name": "fnplane-private", "projected": {"sources": private}}]


def pod_spec(plan: Plan) -> Manifest:
    """Return the base spec of a pod with a worker. The control plane identifies the instance by the pod's name."""
    return {
        "restartPolicy": "Never",
        **stopping(plan),
        "serviceAccountName": WORKER,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
        "imagePullSecrets": [{"name": name} for name in plan.settings.worker_pull_secrets],
        "tolerations": plan.tolerations,
    }


def stopping(plan: Plan) -> Manifest:
    """Return the pod spec fields that give the worker time to finish when the pod is deleted."""
    shared = {"shareProcessNamespace": True} if plan.launch.uploads else {}
    return {"terminationGracePeriodSeconds": _stop_seconds(plan), **shared}


def _stop_seconds(plan: Plan) -> int:
    return grace_seconds(plan.assignment) + int(upload_time(plan.launch).total_seconds())


def probed(port: int) -> Manifest:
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
