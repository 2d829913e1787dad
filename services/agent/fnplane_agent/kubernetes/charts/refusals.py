"""The agent's own checks on a chart's rendered objects, in addition to those of the `reval` service."""

import json
import re
from collections.abc import Iterator

from fnplane_agent.kubernetes.charts.templates import Template, entries, section, templates
from fnplane_core.charts import PolicyName
from fnplane_core.kubernetes.client import Manifest

_OURS = "fnplane-"
_NAME = re.compile(rf"(?!{_OURS})[a-z0-9][a-z0-9.-]*")
_FENCES = ("NetworkPolicy", "ResourceQuota")
_VOLUMES = {"name", "configMap", "downwardAPI", "emptyDir", "persistentVolumeClaim", "projected", "secret"}
_HOOKS = ("livenessProbe", "readinessProbe", "startupProbe")
# The capabilities of Kubernetes' baseline Pod Security Standard, plus IPC_LOCK, which RDMA needs.
_CAPABILITIES = {
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "IPC_LOCK", "KILL", "MKNOD", "NET_BIND_SERVICE"),
    *("SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
}


def faults(each: Manifest, policy: PolicyName) -> Iterator[str]:
    """Yield the reasons to refuse an object. Each completes a sentence that starts with the object's name."""
    kind, name = each["kind"], each["metadata"]["name"]
    if kind in _FENCES:
        yield "is for the cluster to set. Remove it."
    if not _NAME.fullmatch(name) or (kind, name) == ("ServiceAccount", "default"):
        yield "has a name that is reserved or not valid. Choose another."
    if kind == "Service" and section(each, "spec").get("externalIPs"):
        yield "has externalIPs, which would take others' traffic. Remove them."
    for claim in claims(each) if policy is PolicyName.DEFAULT else ():
        spec = section(claim, "spec")
        if spec.get("volumeName") or spec.get("selector") or (spec.get("dataSourceRef") or {}).get("namespace"):
            yield "claims a volume that exists, which may be another's. Name only a storage class."
    for pod in templates(each):
        if f"{_OURS}pull-" in json.dumps(pod.spec):
            yield f"refers to a Secret whose name begins with {_OURS}pull-, which is reserved."
        if any(mount["name"].startswith(_OURS) for it in pod.containers for mount in entries(it, "volumeMounts")):
            yield f"mounts a volume whose name begins with {_OURS}, which is reserved."
        if policy is PolicyName.DEFAULT:  # `reval` does not check the pod templates inside custom resources.
            yield from (f"has {it}, which the policy Default does not allow." for it in _holds_on_the_node(pod))


def claims(each: Manifest) -> list[Manifest]:
    """Return the object if it is a PersistentVolumeClaim, or its claim templates if it is a StatefulSet."""
    if each["kind"] == "StatefulSet":
        return entries(section(each, "spec"), "volumeClaimTemplates")
    return [each] if each["kind"] == "PersistentVolumeClaim" else []


def _holds_on_the_node(pod: Template) -> Iterator[str]:
    """Yield a phrase for each setting that would give a pod access to its node, or priority on it."""
    yield from (field for field in ("hostIPC", "hostNetwork", "hostPID", "priorityClassName") if pod.spec.get(field))
    for volume in entries(pod.spec, "volumes"):
        yield from (f"a volume of type {kind}" for kind in volume.keys() - _VOLUMES if volume[kind] is not None)
    yield from _unconfined(pod.spec.get("securityContext") or {})
    for key, value in (pod.metadata.get("annotations") or {}).items():
        if key.startswith("container.apparmor.") and value == "unconfined":
            yield "an unconfined AppArmor profile"
    for container in pod.containers:
        yield from _unconfined(container.get("securityContext") or {})
        # The kubelet sends probes and hooks from the node, which bypasses every network policy.
        for hook in (*map(container.get, _HOOKS), *(container.get("lifecycle") or {}).values()):
            if any(isinstance(action, dict) and action.get("host") for action in (hook or {}).values()):
                yield "a probe or hook that names a host"
        if any(port.get("hostPort") for port in container.get("ports") or ()):
            yield "a hostPort"


def _unconfined(context: Manifest) -> Iterator[str]:
    if context.get("privileged"):
        yield "a privileged container"
    added = {name.upper().removeprefix("CAP_") for name in (context.get("capabilities") or {}).get("add") or ()}
    yield from (f"the capability {name}" for name in sorted(added - _CAPABILITIES))
    for profile in ("seccompProfile", "appArmorProfile"):
        if (context.get(profile) or {}).get("type") == "Unconfined":
            yield f"an Unconfined {profile}"
    if context.get("seLinuxOptions") or context.get("procMount") not in (None, "Default"):
        yield "seLinuxOptions or a procMount"
