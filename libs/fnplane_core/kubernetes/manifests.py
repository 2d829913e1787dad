"""Parts that the manifests of several pods share."""

from collections.abc import Mapping

from fnplane_core.kubernetes.client import Manifest
from fnplane_core.wire import Wire


def confined(*capabilities: str) -> Manifest:
    return {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"], "add": list(capabilities)}}


def variables(environment: Mapping[str, str]) -> list[Manifest]:
    return [{"name": name, "value": literal(value)} for name, value in environment.items()]


def own_address(name: str) -> Manifest:
    """A variable with the pod's address, which is right to listen on in IPv4 and IPv6 clusters alike."""
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}


def literal(text: str) -> str:
    """In arguments and variables, Kubernetes would expand `$(NAME)` and halve `$$`."""
    return text.replace("$", "$$")


def plain(option: Wire) -> Manifest:
    return option.model_dump(mode="json", exclude_none=True)


def leaving_lost_nodes(after_seconds: int) -> list[Manifest]:
    """Tolerations in place of Kubernetes' own, which are of five minutes."""
    keys = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
    return [
        {"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": after_seconds} for key in keys
    ]
