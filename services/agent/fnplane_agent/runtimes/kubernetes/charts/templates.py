"""Finds and edits the pod templates inside a Kubernetes object."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fnplane_kube.client import Manifest


@dataclass(frozen=True)
class ChartPodTemplate:
    """References to a pod's metadata and spec inside an object. Changing them changes the object."""

    metadata: Manifest
    spec: Manifest

    @property
    def containers(self) -> list[Manifest]:
        return [*ensure_list(self.spec, "initContainers"), *ensure_list(self.spec, "containers")]


def find_pod_templates(value: Any) -> Iterator[ChartPodTemplate]:
    """Yield every pod template in a manifest, or in a list of manifests.

    Templates are recognised by structure, so those in custom resources are found too. Grove's custom resources have a
    `podSpec`, with the labels next to `spec` and no `metadata`.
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
    """Return the nested dict at `path`, creating each level that is missing or, as Helm often leaves it, null."""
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
