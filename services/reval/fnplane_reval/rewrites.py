"""The changes that the `Default` validation policy makes to a chart's objects.

The platform, and not the chart, decides which nodes and service account the pods use.
"""

import hashlib
import secrets
from typing import Any

from fnplane_contracts.chart_validation import RenderedObject
from fnplane_reval.objects import DecodedObject, stateful_set_labels

_PLATFORM_FIELDS = ("nodeSelector", "nodeName", "serviceAccountName", "serviceAccount", "priorityClassName", "priority")
_CONTROLLER_LABEL = "autogen-label-controller"


def confine_pod(workload: DecodedObject) -> None:
    """Remove a pod template's node placement, service account and priority, and set two safe defaults.

    The first default is `automountServiceAccountToken: false`. The second is `allowPrivilegeEscalation: false`. That
    one is set in each container that has a security context, unless Kubernetes would reject the value there. If the
    chart sets either field itself, the chart's value is kept.
    """
    spec = workload.raw_pod["spec"]
    for field in _PLATFORM_FIELDS:
        spec.pop(field, None)
    (spec.get("affinity") or {}).pop("nodeAffinity", None)
    if spec.get("automountServiceAccountToken") is None:
        spec["automountServiceAccountToken"] = False
    for container in (*spec["containers"], *(spec.get("initContainers") or ())):
        context = container.get("securityContext")
        if context and context.get("allowPrivilegeEscalation") is None and not _needs_privilege_escalation(context):
            context["allowPrivilegeEscalation"] = False


def sanitize_metadata(objects: list[DecodedObject], labels: frozenset[str], annotations: frozenset[str]) -> None:
    """Remove owner references, labels and annotations from a Helm chart's Kubernetes objects.

    Only the keys that are listed in `labels` and `annotations` are kept. Controllers (such as Deployments) and Services
    select their pods by label, so removing labels would break them. The pods therefore get new, generated labels, and
    the selectors are rewritten to use those.
    """
    for obj in objects:
        for holder in (obj.raw, obj.raw_pod) if obj.pod else (obj.raw,):
            metadata = _ensure_map(holder, "metadata")
            metadata.pop("ownerReferences", None)
            for field, preserved in (("labels", labels), ("annotations", annotations)):
                metadata[field] = {
                    key: value for key, value in _ensure_map(metadata, field).items() if key in preserved
                }
        if obj.pod and obj.type.startswith("apps/"):
            controller_label = {_CONTROLLER_LABEL: secrets.token_hex(8)}
            obj.raw["spec"]["selector"] = {"matchLabels": controller_label}
            obj.raw_pod["metadata"]["labels"] |= controller_label
        elif obj.pod and obj.type.startswith("batch/"):
            job = obj.raw["spec"]["jobTemplate"]["spec"] if obj.header.kind == "CronJob" else obj.raw["spec"]
            job.pop("selector", None)
            job.pop("manualSelector", None)
    for obj in objects:
        if obj.service and (selector := obj.service.selector):
            digest = hashlib.sha256(obj.header.metadata.name.encode()).hexdigest()[:10]
            service_label = {f"autogen-label-service-{digest}": secrets.token_hex(8)}
            selected = [candidate for candidate in objects if candidate.is_selected_by(selector)]
            for workload in selected:
                workload.raw_pod["metadata"]["labels"] |= service_label
            if selected:  # Otherwise it may select a custom resource's pods, which keep their labels.
                obj.raw["spec"]["selector"] = service_label | stateful_set_labels(selector)


def _needs_privilege_escalation(context: RenderedObject) -> bool:
    """Return whether Kubernetes would reject `allowPrivilegeEscalation: false` in this security context."""
    added = (context.get("capabilities") or {}).get("add") or ()
    return bool(context.get("privileged")) or "CAP_SYS_ADMIN" in added or "SYS_ADMIN" in added


def _ensure_map(holder: RenderedObject, field: str) -> dict[str, Any]:
    """Return the map in a field, first setting the field to an empty map if it is missing or null."""
    value: dict[str, Any] = holder.get(field) or {}
    holder[field] = value
    return value
