"""Checks whether a Kubernetes cluster can run the agent. GPUs are counted with the agent's own rules."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from fnplane.checkup import Finding
from fnplane.cluster.kubectl import Context
from fnplane_agent.gpus import CPU
from fnplane_agent.kubernetes.catalog import Catalog
from fnplane_agent.kubernetes.discovery import stocks
from fnplane_core.errors import Misconfigured
from fnplane_core.kubernetes.names import OPERATOR_NAMESPACE
from fnplane_core.kubernetes.objects import Node, ResourceSlice
from fnplane_core.kubernetes.options import PodOptions

_OLDEST = (1, 30)
_SOON = "--request-timeout=20s"
_BACKENDS = "nvcfbackends.nvcf.nvidia.io"
_ENFORCERS = re.compile(r"calico|cilium|antrea|kube-router|weave|ovn|canal|anetd|aws-node|azure-npm|kindnet")


def check_cluster(name: str | None) -> Iterator[Finding]:
    """Yield the findings for the kube context `name`, or for the current context."""
    try:
        context = Context.announced(name)
        release = context.json("get", "--raw", "/version", _SOON)["gitVersion"]
    except Misconfigured as error:
        yield Finding("fail", "connection", str(error), "`kubectl get nodes` must work, in the same context.")
        return
    yield of_release(release)
    checks: dict[str, Callable[[Context], Iterator[Finding]]] = {
        "rights": _rights,
        "keys": _keys,
        "nodes": _nodes,
        "network": _network,
        "agent": _installed,
    }
    for subject, check in checks.items():
        try:
            yield from check(context)
        except Misconfigured as error:
            yield Finding("fail", subject, str(error), "Use a context of one of the cluster's admins.")


def of_release(release: str) -> Finding:
    if tuple(map(int, re.findall(r"\d+", release)[:2])) >= _OLDEST:
        return Finding("ok", "version", f"Kubernetes is {release}.")
    return Finding("fail", "version", f"Kubernetes is {release}.", "Upgrade it to {}.{} or later.".format(*_OLDEST))


def of_nodes(nodes: list[Node], slices: list[ResourceSlice]) -> Iterator[Finding]:
    """Yield the GPUs that the agent would offer, and the reason for each node whose GPUs it could not use."""
    catalog = Catalog(nodes, slices, set(), PodOptions())
    for node in (it for it in nodes if it.metadata.name not in catalog.usable_nodes):
        found = stocks(node, [it for it in slices if it.spec.node_name == node.metadata.name], set())
        if found and all(stock.name == CPU for stock in found):
            continue
        if not any(stock.is_usable for stock in found):
            cause, mend = "no device plugin offers them", "See the GPU Operator's pods on that node."
        elif not node.status.is_ready or node.spec.unschedulable:
            cause, mend = "it is cordoned or not ready", "See `kubectl describe node`."
        elif node.spec.taints:
            cause = f"it has the taints {', '.join(taint.key for taint in node.spec.taints)}"
            mend = "Remove them, or list them in agentConfig.workload.tolerations."
        else:
            continue
        yield Finding("warn", "nodes", f"The GPUs of {node.metadata.name} cannot be used: {cause}.", mend)
    gpus = [f"{gpu.capacity} {gpu.name}" for gpu in catalog.gpus({}) if gpu.capacity and gpu.name != CPU]
    if gpus:
        yield Finding("ok", "nodes", f"The agent would offer {', '.join(gpus)}.")
    elif catalog.usable_nodes:
        mend = "For GPUs, install NVIDIA's GPU Operator, which labels their nodes."
        yield Finding("warn", "nodes", "The agent would offer no GPU, only CPU.", mend)
    else:
        yield Finding("fail", "nodes", "No node can take an instance.", "Add a node, or uncordon or untaint one.")


def _items(context: Context, *what: str) -> list[dict[str, Any]]:
    return list(context.json("get", *what, "--output=json", _SOON)["items"])


def _rights(context: Context) -> Iterator[Finding]:
    try:
        context.run("auth", "can-i", "*", "*", "--all-namespaces", _SOON)
    except Misconfigured:
        text = "This user is not an admin of the cluster."
        yield Finding(
            "fail", "rights", text, "Installing creates cluster roles and admission policies, so use an admin."
        )
    else:
        yield Finding("ok", "rights", "This user may install.")


def _keys(context: Context) -> Iterator[Finding]:
    issuer = context.json("get", "--raw", "/.well-known/openid-configuration", _SOON)["issuer"]
    context.run("get", "--raw", "/openid/v1/jwks", _SOON)
    yield Finding("ok", "keys", f"It publishes the keys of its tokens, as {issuer}.")


def _nodes(context: Context) -> Iterator[Finding]:
    has_slices = ResourceSlice.api_version in context.run("api-versions", _SOON).split()
    slices = [ResourceSlice.model_validate(it) for it in (_items(context, "resourceslices") if has_slices else ())]
    yield from of_nodes([Node.model_validate(it) for it in _items(context, "nodes")], slices)


def _network(context: Context) -> Iterator[Finding]:
    """Look for a network plugin that is known to enforce network policies.

    Proving enforcement would need running pods, and the doctor starts none.
    """
    names = (it["metadata"]["name"] for it in _items(context, "daemonsets", "--all-namespaces"))
    if plugin := next(filter(_ENFORCERS.search, names), None):
        yield Finding("ok", "network", f"It runs {plugin}, which can enforce network policies.")
    else:
        text = "No network plugin that is known to enforce policies was found."
        yield Finding("warn", "network", text, "If yours does not, instances can reach each other and the cluster.")


def _installed(context: Context) -> Iterator[Finding]:
    is_defined = context.find("customresourcedefinition", _BACKENDS, _SOON)
    backends = _items(context, _BACKENDS, f"--namespace={OPERATOR_NAMESPACE}") if is_defined else []
    for name, status in ((it["metadata"]["name"], it.get("status", {})) for it in backends):
        if status.get("agentStatus") == "healthy" and not status.get("refused"):
            yield Finding("ok", "agent", f"It already runs as {name}, and its agent is healthy.")
        else:
            text = f"It already runs as {name}, but is unhealthy. {status.get('message', '')}".strip()
            yield Finding("fail", "agent", text, f"See the pods in {OPERATOR_NAMESPACE} and nvca-system.")
    if not backends:
        yield Finding("ok", "agent", "No agent is installed yet. Next: `fnplane cluster register`.")
