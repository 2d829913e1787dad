"""Builds the manifest fragments that several kinds of pod share."""

from collections.abc import Mapping

from fnplane_contracts.base import ApiModel
from fnplane_kube.client import Manifest


def restricted_security_context(*capabilities: str) -> Manifest:
    """Return a container security context with no privilege escalation and only the given capabilities."""
    return {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"], "add": list(capabilities)}}


def env_entries(environment: Mapping[str, str]) -> list[Manifest]:
    """Build a container's `env` list, with the values escaped so that Kubernetes does not expand them."""
    return [{"name": name, "value": escape_expansion(value)} for name, value in environment.items()]


def pod_ip_env_entry(name: str) -> Manifest:
    """Return an `env` entry that holds the pod's IP address.

    A server can listen on that address whether the cluster uses IPv4 or IPv6.
    """
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}


def escape_expansion(text: str) -> str:
    """Escape `$` in an argument or variable. Kubernetes would otherwise expand `$(NAME)` and turn `$$` into `$`."""
    return text.replace("$", "$$")


def as_manifest(option: ApiModel) -> Manifest:
    """Convert a pydantic model to a dict for use in a Kubernetes manifest, omitting fields that are None."""
    return option.model_dump(mode="json", exclude_none=True)


def lost_node_tolerations(after_seconds: int) -> list[Manifest]:
    """Return tolerations that evict a pod from a lost node after `after_seconds`, not the default five minutes."""
    keys = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
    return [
        {"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": after_seconds} for key in keys
    ]


def extended(manifest: Manifest, **lists: list[Manifest]) -> Manifest:
    """Return a copy of a Kubernetes manifest with items appended to some of its list fields.

    Each keyword argument names a field, and gives the items to append to it.
    """
    return manifest | {name: [*(manifest.get(name) or ()), *extra] for name, extra in lists.items()}
