"""The worker's container: beside a function, beside a chart's Service, or in a pod of a chart's task."""

from fnplane_agent.kubernetes import brief
from fnplane_agent.kubernetes.plan import Plan, grace_seconds, upload_time
from fnplane_core.identity.clusters import WORKER_AUDIENCE_PREFIX
from fnplane_core.kubernetes.client import Manifest
from fnplane_core.kubernetes.manifests import confined, own_address, plain, variables
from fnplane_core.kubernetes.names import WORKER

SIDECAR = "utils"
TRUST = "fnplane-trust"
"""The ConfigMap with the authorities that workers trust."""

_DAY_SECONDS = 24 * 3600


def container(plan: Plan, name: str, mounts: list[Manifest], *options: str) -> Manifest:
    """Its pod needs `volumes`."""
    outliving = ("KILL", "SETUID") if plan.launch.uploads else ()  # See `processes`.
    return {
        "name": name,
        "image": plan.settings.worker_image,
        "imagePullPolicy": "IfNotPresent",
        "args": ["worker", *options],
        "env": [own_address("FNPLANE_HOST"), *variables(plan.worker_environment)],
        "resources": plain(plan.settings.pods.worker_resources),
        # It reads and removes the function's outputs, which may be any user's.
        "securityContext": confined("DAC_OVERRIDE", *outliving)
        | {"runAsUser": 0, "runAsNonRoot": False, "readOnlyRootFilesystem": True},
        "volumeMounts": [
            *mounts,
            {"name": "fnplane-private", "mountPath": str(brief.PRIVATE), "readOnly": True},
            {"name": "fnplane-spill", "mountPath": "/tmp"},
        ],
    }


def volumes(plan: Plan) -> list[Manifest]:
    audience = f"{WORKER_AUDIENCE_PREFIX}{plan.settings.cluster_id}"
    annotation = {"fieldPath": f"metadata.annotations['{brief.ANNOTATION}']"}
    # The kubelet renews a token at least daily, but not once its pod is being deleted.
    lifetime = _DAY_SECONDS + _stop_seconds(plan) if plan.launch.uploads else 3600
    private = [
        {"serviceAccountToken": {"path": brief.TOKEN, "audience": audience, "expirationSeconds": lifetime}},
        {"downwardAPI": {"items": [{"path": brief.BRIEF, "fieldRef": annotation}]}},
        {"configMap": {"name": TRUST, "optional": True}},
    ]
    return [{"name": "fnplane-spill", "emptyDir": {}}, {"name": "fnplane-private", "projected": {"sources": private}}]


def pod_spec(plan: Plan) -> Manifest:
    """For a pod whose name proves to the plane whose worker it has."""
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
    """Return the fields of a pod's specification that let its worker finish when the pod is deleted."""
    shared = {"shareProcessNamespace": True} if plan.launch.uploads else {}
    return {"terminationGracePeriodSeconds": _stop_seconds(plan), **shared}


def _stop_seconds(plan: Plan) -> int:
    return grace_seconds(plan.assignment) + int(upload_time(plan.launch).total_seconds())


def probed(port: int) -> Manifest:
    return {
        "ports": [{"name": "worker-metrics", "containerPort": port}],
        "readinessProbe": {
            "httpGet": {"path": "/ready", "port": port},
            "periodSeconds": 1,
            "timeoutSeconds": 5,
            "failureThreshold": 1,
        },
    }
