"""Checks whether a Kubernetes cluster can run fnplane's agent.

The checks count GPUs with the agent's own rules, so they report the GPUs that the agent would find.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from fnplane.admin.cluster.kubectl import Kubectl
from fnplane.admin.doctor import Finding
from fnplane_agent.gpus import CPU
from fnplane_agent.runtimes.kubernetes.nodes.catalog import InstanceTypeCatalog
from fnplane_agent.runtimes.kubernetes.nodes.discovery import discover_node_devices
from fnplane_contracts.errors import Misconfigured
from fnplane_kube.names import OPERATOR_NAMESPACE
from fnplane_kube.objects import Node, ResourceSlice
from fnplane_kube.options import PodOptions

_MIN_VERSION = (1, 30)
_REQUEST_TIMEOUT = "--request-timeout=20s"
_BACKEND_CRD = "nvcfbackends.nvcf.nvidia.io"
_POLICY_PLUGINS = re.compile(r"calico|cilium|antrea|kube-router|weave|ovn|canal|anetd|aws-node|azure-npm|kindnet")


def check_cluster(name: str | None) -> Iterator[Finding]:
    """Check the cluster of the kube context `name`, or of the current context, and yield each result."""
    try:
        kubectl = Kubectl.select_and_print(name)
        release = kubectl.run_json("get", "--raw", "/version", _REQUEST_TIMEOUT)["gitVersion"]
    except Misconfigured as error:
        yield Finding("fail", "connection", str(error), "`kubectl get nodes` must work, in the same context.")
        return
    yield check_version(release)
    checks: dict[str, Callable[[Kubectl], Iterator[Finding]]] = {
        "rights": _check_permissions,
        "keys": _check_signing_keys,
        "nodes": _check_nodes,
        "network": _check_network_plugin,
        "agent": _check_agent,
    }
    for subject, check in checks.items():
        try:
            yield from check(kubectl)
        except Misconfigured as error:
            yield Finding("fail", subject, str(error), "Use a context of one of the cluster's admins.")


def check_version(release: str) -> Finding:
    """Check whether a Kubernetes version is recent enough for the agent, and return the result."""
    if tuple(map(int, re.findall(r"\d+", release)[:2])) >= _MIN_VERSION:
        return Finding("ok", "version", f"Kubernetes is {release}.")
    return Finding(
        "fail", "version", f"Kubernetes is {release}.", "Upgrade it to {}.{} or later.".format(*_MIN_VERSION)
    )


def check_node_gpus(nodes: list[Node], slices: list[ResourceSlice]) -> Iterator[Finding]:
    """Check the nodes' GPUs, and yield the results.

    The results say which GPUs the agent would make available. For each node whose GPUs the agent could not use, they
    say why.
    """
    catalog = InstanceTypeCatalog(nodes, slices, set(), PodOptions())
    for node in (item for item in nodes if item.metadata.name not in catalog.usable_nodes):
        devices = discover_node_devices(
            node, [item for item in slices if item.spec.node_name == node.metadata.name], set()
        )
        if devices and all(device.name == CPU for device in devices):
            continue
        if not any(device.is_usable for device in devices):
            cause, fix = "no device plugin offers them", "See the GPU Operator's pods on that node."
        elif not node.status.is_ready or node.spec.unschedulable:
            cause, fix = "it is cordoned or not ready", "See `kubectl describe node`."
        elif node.spec.taints:
            cause = f"it has the taints {', '.join(taint.key for taint in node.spec.taints)}"
            fix = "Remove them, or list them in agentConfig.workload.tolerations."
        else:
            continue
        yield Finding("warn", "nodes", f"The GPUs of {node.metadata.name} cannot be used: {cause}.", fix)
    gpus = [f"{gpu.capacity} {gpu.name}" for gpu in catalog.gpus({}) if gpu.capacity and gpu.name != CPU]
    if gpus:
        yield Finding("ok", "nodes", f"The agent would offer {', '.join(gpus)}.")
    elif catalog.usable_nodes:
        fix = "For GPUs, install NVIDIA's GPU Operator, which labels their nodes."
        yield Finding("warn", "nodes", "The agent would offer no GPU, only CPU.", fix)
    else:
        yield Finding("fail", "nodes", "No node can take an instance.", "Add a node, or uncordon or untaint one.")


def _list_objects(kubectl: Kubectl, *arguments: str) -> list[dict[str, Any]]:
    return list(kubectl.run_json("get", *arguments, "--output=json", _REQUEST_TIMEOUT)["items"])


def _check_permissions(kubectl: Kubectl) -> Iterator[Finding]:
    try:
        kubectl.run("auth", "can-i", "*", "*", "--all-namespaces", _REQUEST_TIMEOUT)
    except Misconfigured:
        text = "This user is not an admin of the cluster."
        yield Finding(
            "fail", "rights", text, "Installing creates cluster roles and admission policies, so use an admin."
        )
    else:
        yield Finding("ok", "rights", "This user may install.")


def _check_signing_keys(kubectl: Kubectl) -> Iterator[Finding]:
    issuer = kubectl.run_json("get", "--raw", "/.well-known/openid-configuration", _REQUEST_TIMEOUT)["issuer"]
    kubectl.run("get", "--raw", "/openid/v1/jwks", _REQUEST_TIMEOUT)
    yield Finding("ok", "keys", f"It publishes the keys of its tokens, as {issuer}.")


def _check_nodes(kubectl: Kubectl) -> Iterator[Finding]:
    has_slices = ResourceSlice.api_version in kubectl.run("api-versions", _REQUEST_TIMEOUT).split()
    slices = [
        ResourceSlice.model_validate(item) for item in (_list_objects(kubectl, "resourceslices") if has_slices else ())
    ]
    yield from check_node_gpus([Node.model_validate(item) for item in _list_objects(kubectl, "nodes")], slices)


def _check_network_plugin(kubectl: Kubectl) -> Iterator[Finding]:
    """Look for a network plugin that is known to enforce Kubernetes network policies.

    This does not prove that policies are enforced. That would require starting pods, and `fnplane doctor` only reads.
    """
    names = (daemonset["metadata"]["name"] for daemonset in _list_objects(kubectl, "daemonsets", "--all-namespaces"))
    if plugin := next(filter(_POLICY_PLUGINS.search, names), None):
        yield Finding("ok", "network", f"It runs {plugin}, which can enforce network policies.")
    else:
        text = "No network plugin that is known to enforce policies was found."
        yield Finding("warn", "network", text, "If yours does not, instances can reach each other and the cluster.")


def _check_agent(kubectl: Kubectl) -> Iterator[Finding]:
    has_crd = kubectl.find("customresourcedefinition", _BACKEND_CRD, _REQUEST_TIMEOUT)
    backends = _list_objects(kubectl, _BACKEND_CRD, f"--namespace={OPERATOR_NAMESPACE}") if has_crd else []
    for name, status in ((backend["metadata"]["name"], backend.get("status", {})) for backend in backends):
        if status.get("agentStatus") == "healthy" and not status.get("refused"):
            yield Finding("ok", "agent", f"It already runs as {name}, and its agent is healthy.")
        else:
            text = f"It already runs as {name}, but is unhealthy. {status.get('message', '')}".strip()
            yield Finding("fail", "agent", text, f"See the pods in {OPERATOR_NAMESPACE} and nvca-system.")
    if not backends:
        yield Finding("ok", "agent", "No agent is installed yet. Next: `fnplane cluster register`.")
