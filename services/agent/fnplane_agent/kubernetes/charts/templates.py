"""Finding the pods that an object describes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fnplane_core.kubernetes.client import Manifest


@dataclass(frozen=True)
class Template:
    """Parts of the object, to be changed in place."""

    metadata: Manifest
    spec: Manifest

    @property
    def containers(self) -> list[Manifest]:
        return [*entries(self.spec, "initContainers"), *entries(self.spec, "containers")]


def templates(value: Any) -> Iterator[Template]:
    """By their shape, so that those in custom resources are found too. Grove's have labels beside their `spec`."""
    spec = value.get("spec") if isinstance(value, dict) else None
    if _is_pod_spec(spec):
        yield Template(section(value, "metadata"), value["spec"])
    elif isinstance(spec, dict) and _is_pod_spec(spec.get("podSpec")):
        yield Template(value.get("metadata", value), spec["podSpec"])
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from templates(each)


def section(parent: Manifest, *path: str) -> Manifest:
    """Made if it is missing or, as Helm often leaves it, null."""
    for name in path:
        parent[name] = parent.get(name) or {}
        parent = parent[name]
    return parent


def entries(parent: Manifest, name: str) -> list[Any]:
    found: list[Any] = parent.get(name) or []
    parent[name] = found
    return found


def _is_pod_spec(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("containers"), list)
