"""Tracks which nodes have a cache of bundles, and runs the pods that delete from those caches.

The agent uses it to evict what is idle, and the operator to empty the caches when it uninstalls the agent.
"""

import asyncio
import hashlib
import json
import logging
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta

from fnplane_contracts.base import ApiModel, iso_duration
from fnplane_contracts.errors import Invalid
from fnplane_kube.client import KubernetesClient, Manifest
from fnplane_kube.manifests import env_entries, restricted_security_context
from fnplane_kube.names import BUNDLE_CACHE_DIR, BUNDLE_CACHE_EMPTY, MANAGED, WORKER, WORKLOAD_NAMESPACE
from fnplane_kube.objects import ConfigMap, Pod

log = logging.getLogger(__name__)

INDEX = "bundle-cache"
"""The name of the ConfigMap that maps each node that has a cache to its `NodeCache`, as JSON."""

_NOT_SWEPT = "The bundle cache %s of node %s was not swept. %s"
_POLL_SECONDS = 1


class NodeCache(ApiModel):
    """Where a node caches bundles, and when its unused entries were last deleted."""

    paths: list[str]
    """The directories on the node. There is more than one only if the option `hostPath` has been changed."""
    swept_at: datetime


def node_caches(index: ConfigMap | None) -> dict[str, NodeCache]:
    return {node: NodeCache.model_validate_json(text) for node, text in index.data.items()} if index else {}


async def save_node_cache(kubernetes: KubernetesClient, node: str, cache: NodeCache | None) -> None:
    """Record a node's cache in the index, or remove the node if `cache` is None."""
    await kubernetes.patch(await ensure_index(kubernetes), {"data": {node: cache and cache.model_dump_json()}})


async def ensure_index(kubernetes: KubernetesClient) -> ConfigMap:
    meta = {"name": INDEX, "namespace": WORKLOAD_NAMESPACE, "labels": MANAGED}
    return ConfigMap.model_validate(await kubernetes.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": meta}))


async def delete_sweepers(kubernetes: KubernetesClient, index: ConfigMap | None) -> None:
    """Delete the pods that an agent has left by stopping in the middle of a sweep."""
    for node, cache in node_caches(index).items():
        for path in cache.paths:
            await kubernetes.delete(Pod, _sweeper_name(node, path), WORKLOAD_NAMESPACE, grace=0)


def _sweeper_name(node: str, path: str) -> str:
    return f"bundle-sweeper-{hashlib.sha256(f'{node}:{path}'.encode()).hexdigest()[:16]}"


@dataclass(frozen=True)
class Eviction:
    """What to delete from a cache: the entries that are not `in_use`, and were idle for `idle_timeout` at `listed_at`.

    `listed_at` is when `in_use` was collected. A sweeper that starts late therefore keeps whatever was used since.
    """

    in_use: Set[str]
    listed_at: datetime
    idle_timeout: timedelta
    is_urgent: bool
    """Whether to sweep with a critical pod, the only kind that a kubelet admits under disk pressure.

    Routine sweeps do not, because such a pod preempts another if the node already runs as many pods as it can.
    """


@dataclass(frozen=True)
class Sweeper:
    """Runs `fnplane evict-bundles` on a node, in a pod that has fnplane's `image` and belongs to the `index`."""

    kubernetes: KubernetesClient
    index: ConfigMap
    image: str
    pull_secrets: Sequence[str]
    timeout: timedelta

    async def sweep(self, node: str, path: str, eviction: Eviction) -> bool:
        """Delete unused entries from the cache at `path` on a node, and return whether the cache is now empty."""
        name = _sweeper_name(node, path)
        await self.kubernetes.delete(Pod, name, WORKLOAD_NAMESPACE, grace=0)  # An earlier agent may have left one.
        try:
            pod: Pod | None = Pod.model_validate(await self.kubernetes.apply(self._pod(name, node, path, eviction)))
        except Invalid as refusal:
            log.warning(_NOT_SWEPT, path, node, refusal)
            return False
        with suppress(TimeoutError):
            async with asyncio.timeout(self.timeout.total_seconds()):
                while pod and pod.status.phase not in ("Succeeded", "Failed"):
                    await asyncio.sleep(_POLL_SECONDS)
                    pod = await self.kubernetes.get(Pod, name, WORKLOAD_NAMESPACE)
        await self.kubernetes.delete(Pod, name, WORKLOAD_NAMESPACE, grace=0)
        if pod is None:
            return False
        messages = [state.message for status in pod.status.container_statuses for state in status.state.values()]
        if pod.status.phase != "Succeeded":
            cause = " ".join(filter(None, [f"Its pod is {pod.status.phase}.", pod.status.message, *messages]))
            log.warning(_NOT_SWEPT, path, node, cause)
        return messages == [BUNDLE_CACHE_EMPTY]

    def _pod(self, name: str, node: str, path: str, eviction: Eviction) -> Manifest:
        variables = {
            "FNPLANE_IN_USE": json.dumps(sorted(eviction.in_use)),
            "FNPLANE_LISTED_AT": eviction.listed_at.isoformat(),
            "FNPLANE_IDLE_TIMEOUT": iso_duration(eviction.idle_timeout),
        }
        container = {
            "name": "sweeper",
            "image": self.image,
            "imagePullPolicy": "IfNotPresent",
            "args": ["evict-bundles"],
            "env": env_entries(variables),
            # It requests nothing, so that it neither is refused by a full node nor keeps an instance off that node.
            "resources": {"requests": {"cpu": "0", "memory": "0"}, "limits": {"memory": "1Gi"}},
            # An environment's files belong to its image's user.
            "securityContext": restricted_security_context("DAC_OVERRIDE", "FOWNER")
            | {"runAsUser": 0, "readOnlyRootFilesystem": True},
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [{"name": "cache", "mountPath": BUNDLE_CACHE_DIR}],
        }
        spec = {
            "nodeName": node,  # This bypasses the scheduler, which would refuse a cordoned node.
            "restartPolicy": "Never",
            "serviceAccountName": WORKER,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
            "imagePullSecrets": [{"name": secret} for secret in self.pull_secrets],
            "tolerations": [{"operator": "Exists"}],
            "containers": [container],
            "volumes": [{"name": "cache", "hostPath": {"path": path, "type": "DirectoryOrCreate"}}],
        }
        if eviction.is_urgent:
            spec["priorityClassName"] = "system-node-critical"
        owners = [self.index.owner_reference]
        meta = {"name": name, "namespace": WORKLOAD_NAMESPACE, "labels": MANAGED, "ownerReferences": owners}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": meta, "spec": spec}
