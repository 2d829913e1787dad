"""The agent's checks on a chart's rendered objects.

They add to the checks of `reval`, the control plane's service that renders and validates Helm charts.
"""

import json
import re
from collections.abc import Iterator

from fnplane_agent.runtimes.kubernetes.charts.templates import (
    ChartPodTemplate,
    ensure_dict,
    ensure_list,
    find_pod_templates,
)
from fnplane_contracts.charts import ChartPolicyName
from fnplane_kube.client import Manifest

_RESERVED_PREFIX = "fnplane-"
_ALLOWED_NAME = re.compile(rf"(?!{_RESERVED_PREFIX})[a-z0-9][a-z0-9.-]*")
_CLUSTER_MANAGED_KINDS = ("NetworkPolicy", "ResourceQuota")
_ALLOWED_VOLUME_KEYS = {"name", "configMap", "downwardAPI", "emptyDir", "persistentVolumeClaim", "projected", "secret"}
_PROBES = ("livenessProbe", "readinessProbe", "startupProbe")
# The capabilities of Kubernetes' baseline Pod Security Standard, plus IPC_LOCK, which RDMA needs.
_ALLOWED_CAPABILITIES = {
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "IPC_LOCK", "KILL", "MKNOD", "NET_BIND_SERVICE"),
    *("SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
}


def find_violations(manifest: Manifest, policy: ChartPolicyName) -> Iterator[str]:
    """Yield each reason why one of a chart's objects is not allowed.

    A reason is worded to follow the object's name in an error message, such as "has a name that is reserved".
    """
    kind, name = manifest["kind"], manifest["metadata"]["name"]
    if kind in _CLUSTER_MANAGED_KINDS:
        yield "is for the cluster to set. Remove it."
    if not _ALLOWED_NAME.fullmatch(name) or (kind, name) == ("ServiceAccount", "default"):
        yield "has a name that is reserved or not valid. Choose another."
    if kind == "Service" and ensure_dict(manifest, "spec").get("externalIPs"):
        yield "has externalIPs, which would take others' traffic. Remove them."
    for claim in volume_claims(manifest) if policy is ChartPolicyName.DEFAULT else ():
        spec = ensure_dict(claim, "spec")
        if spec.get("volumeName") or spec.get("selector") or (spec.get("dataSourceRef") or {}).get("namespace"):
            yield "claims a volume that exists, which may be another's. Name only a storage class."
    for pod in find_pod_templates(manifest):
        if f"{_RESERVED_PREFIX}pull-" in json.dumps(pod.spec):
            yield f"refers to a Secret whose name begins with {_RESERVED_PREFIX}pull-, which is reserved."
        if any(
            mount["name"].startswith(_RESERVED_PREFIX)
            for container in pod.containers
            for mount in ensure_list(container, "volumeMounts")
        ):
            yield f"mounts a volume whose name begins with {_RESERVED_PREFIX}, which is reserved."
        if policy is ChartPolicyName.DEFAULT:  # `reval` does not check the pod templates inside custom resources.
            yield from (f"has {it}, which the policy Default does not allow." for it in _node_privileges(pod))


def volume_claims(manifest: Manifest) -> list[Manifest]:
    """Return the volume claims that one Kubernetes object declares.

    For a PersistentVolumeClaim, the list holds the object itself. For a StatefulSet, it holds the
    `volumeClaimTemplates`. For any other kind, it is empty.
    """
    if manifest["kind"] == "StatefulSet":
        return ensure_list(ensure_dict(manifest, "spec"), "volumeClaimTemplates")
    return [manifest] if manifest["kind"] == "PersistentVolumeClaim" else []


def _node_privileges(pod: ChartPodTemplate) -> Iterator[str]:
    """Yield a short description of each setting in a chart's pod that is forbidden because it is privileged.

    Such a setting would give the pod access to its node, as `hostNetwork` does, or scheduling priority over other pods.
    """
    yield from (field for field in ("hostIPC", "hostNetwork", "hostPID", "priorityClassName") if pod.spec.get(field))
    for volume in ensure_list(pod.spec, "volumes"):
        yield from (
            f"a volume of type {kind}" for kind in volume.keys() - _ALLOWED_VOLUME_KEYS if volume[kind] is not None
        )
    yield from _security_context_violations(pod.spec.get("securityContext") or {})
    for key, value in (pod.metadata.get("annotations") or {}).items():
        if key.startswith("container.apparmor.") and value == "unconfined":
            yield "an unconfined AppArmor profile"
    for container in pod.containers:
        yield from _security_context_violations(container.get("securityContext") or {})
        # The kubelet sends probes and hooks from the node, which bypasses every network policy.
        for hook in (*map(container.get, _PROBES), *(container.get("lifecycle") or {}).values()):
            if any(isinstance(action, dict) and action.get("host") for action in (hook or {}).values()):
                yield "a probe or hook that names a host"
        if any(port.get("hostPort") for port in container.get("ports") or ()):
            yield "a hostPort"


def _security_context_violations(context: Manifest) -> Iterator[str]:
    if context.get("privileged"):
        yield "a privileged container"
    added = {name.upper().removeprefix("CAP_") for name in (context.get("capabilities") or {}).get("add") or ()}
    yield from (f"the capability {name}" for name in sorted(added - _ALLOWED_CAPABILITIES))
    for profile in ("seccompProfile", "appArmorProfile"):
        if (context.get(profile) or {}).get("type") == "Unconfined":
            yield f"an Unconfined {profile}"
    if context.get("seLinuxOptions") or context.get("procMount") not in (None, "Default"):
        yield "seLinuxOptions or a procMount"
