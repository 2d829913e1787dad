"""The changes that the `Default` validation policy makes to a chart's objects.

The platform, and not the chart, decides which nodes and service account the pods use.
"""

import hashlib
import secrets
from typing import Any

from fnplane_core.clients.reval import Object
from fnplane_reval.objects import Decoded, stateful_part

_PLATFORM_FIELDS = ("nodeSelector", "nodeName", "serviceAccountName", "serviceAccount", "priorityClassName", "priority")
_CONTROLLER_LABEL = "autogen-label-controller"


def confine(workload: Decoded) -> None:
    """Remove a pod template's node placement, service account and priority, and set safe defaults.

    Unless the chart sets them, the service account token is not mounted, and a container with a security context may
    not escalate its privileges.
    """
    spec = workload.raw_pod["spec"]
    for field in _PLATFORM_FIELDS:
        spec.pop(field, None)
    (spec.get("affinity") or {}).pop("nodeAffinity", None)
    if spec.get("automountServiceAccountToken") is None:
        spec["automountServiceAccountToken"] = False
    for container in (*spec["containers"], *(spec.get("initContainers") or ())):
        context = container.get("securityContext")
        if context and context.get("allowPrivilegeEscalation") is None and not _must_escalate(context):
            context["allowPrivilegeEscalation"] = False


def sanitize(objects: list[Decoded], labels: frozenset[str], annotations: frozenset[str]) -> None:
    """Remove owner references, and every label and annotation except the given ones.

    Controllers and Services then select their pods by generated labels.
    """
    for it in objects:
        for holder in (it.raw, it.raw_pod) if it.pod else (it.raw,):
            metadata = _map_at(holder, "metadata")
            metadata.pop("ownerReferences", None)
            for field, kept in (("labels", labels), ("annotations", annotations)):
                metadata[field] = {key: value for key, value in _map_at(metadata, field).items() if key in kept}
        if it.pod and it.type.startswith("apps/"):
            own = {_CONTROLLER_LABEL: secrets.token_hex(8)}
            it.raw["spec"]["selector"] = {"matchLabels": own}
            it.raw_pod["metadata"]["labels"] |= own
        elif it.pod and it.type.startswith("batch/"):
            job = it.raw["spec"]["jobTemplate"]["spec"] if it.head.kind == "CronJob" else it.raw["spec"]
            job.pop("selector", None)
            job.pop("manualSelector", None)
    for it in objects:
        if it.service and (selector := it.service.selector):
            digest = hashlib.sha256(it.head.metadata.name.encode()).hexdigest()[:10]
            tie = {f"autogen-label-service-{digest}": secrets.token_hex(8)}
            selected = [each for each in objects if each.is_selected_by(selector)]
            for workload in selected:
                workload.raw_pod["metadata"]["labels"] |= tie
            if selected:  # Otherwise it may select a custom resource's pods, which keep their labels.
                it.raw["spec"]["selector"] = tie | stateful_part(selector)


def _must_escalate(context: Object) -> bool:
    """Return whether Kubernetes would reject `allowPrivilegeEscalation: false` in this security context."""
    added = (context.get("capabilities") or {}).get("add") or ()
    return bool(context.get("privileged")) or "CAP_SYS_ADMIN" in added or "SYS_ADMIN" in added


def _map_at(holder: Object, field: str) -> dict[str, Any]:
    """Return the map in a field, first setting the field to an empty map if it is missing or null."""
    found: dict[str, Any] = holder.get(field) or {}
    holder[field] = found
    return found
