"""Finds and edits the pod templates inside a Kubernetes object."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fnplane_kube.client import Manifest


@dataclass(frozen=True)
class ChartPodTemplate:
    """The metadata and spec of a pod template inside a Kubernetes object, such as a Deployment.

    The two dicts are not copies, so editing them edits that object.
    """

    metadata: Manifest
    spec: Manifest

    @property
    def containers(self) -> list[Manifest]:
        return [*ensure_list(self.spec, "initContainers"), *ensure_list(self.spec, "containers")]


def find_pod_templates(value: Any) -> Iterator[ChartPodTemplate]:
    """Yield every pod template in a manifest, or in a list of manifests. A Pod counts as its own template.

    A template is recognised by its structure, so templates inside custom resources are found too. That includes the
    custom resources of NVIDIA Grove, whose layout differs: the pod spec is at `spec.podSpec`, and the labels sit beside
    `spec` instead of under `metadata`.
    """
    spec = value.get("spec") if isinstance(value, dict) else None
    if _is_pod_spec(spec):
        yield ChartPodTemplate(ensure_dict(value, "metadata"), value["spec"])
    elif isinstance(spec, dict) and _is_pod_spec(spec.get("podSpec")):
        yield ChartPodTemplate(value.get("metadata", value), spec["podSpec"])
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from find_pod_templates(child)


def ensure_dict(parent: Manifest, *path: str) -> Manifest:
    """Return the nested dict that the keys in `path` lead to, creating any level that is missing or null.

    Helm templates often render an empty section as null.
    """
    for name in path:
        parent[name] = parent.get(name) or {}
        parent = parent[name]
    return parent


def ensure_list(parent: Manifest, name: str) -> list[Any]:
    """Return the list under `name`, creating it if it is missing or null."""
    items: list[Any] = parent.get(name) or []
    parent[name] = items
    return items


def _is_pod_spec(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("containers"), list)
