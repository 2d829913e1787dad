"""Manages the caches of bundles and Python environments that a cluster's nodes keep on their own disks.

A network volume would not do. Importing a large package reads thousands of small files, and an environment needs links,
file owners and the CPU architecture of the node that installed it.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from datetime import timedelta

from fnplane_agent.bundles.download import NO_ROOM
from fnplane_agent.runtimes.kubernetes.settings import KubernetesSettings
from fnplane_agent.runtimes.kubernetes.sidecars.contract import SidecarConfig
from fnplane_agent.runtimes.kubernetes.specs.bundle_volumes import (
    BUNDLE_INIT_CONTAINER,
    CACHE_ANNOTATION,
    ENTRIES_ANNOTATION,
)
from fnplane_contracts.artifacts import sweep_seconds
from fnplane_contracts.errors import DomainError, Unavailable
from fnplane_contracts.launches import Launch
from fnplane_core.clock import age, utc_now
from fnplane_core.loops import Reconciler
from fnplane_kube.client import KubernetesClient
from fnplane_kube.informer import Informer
from fnplane_kube.names import WORKLOAD_NAMESPACE
from fnplane_kube.node_caches import (
    INDEX,
    Eviction,
    NodeCache,
    Sweeper,
    delete_sweepers,
    ensure_index,
    node_caches,
    save_node_cache,
)
from fnplane_kube.objects import ConfigMap, Node, Pod

_SWEEP_TIMEOUT = timedelta(minutes=30)
_MAX_RESYNC_SECONDS = 60
# A full node keeps only what is in use. This margin spares a new pod's entries if its node's clock is behind.
_FULL_IDLE_TIMEOUT = timedelta(minutes=1)
_MAX_PREFERRED_NODES, _MAX_REMEMBERED_NAMES = 8, 10_000


class NodeBundleCaches:
    """Notes each node on which a pod has cached a bundle, and sweeps that node's cache until it is empty.

    The nodes are recorded in a ConfigMap, so they are swept after their pods are gone, after the agent has restarted,
    and after the cache has been turned off or moved.
    """

    def __init__(
        self, kubernetes: KubernetesClient, settings: KubernetesSettings, pods: Informer[Pod], nodes: Informer[Node]
    ) -> None:
        self._kubernetes = kubernetes
        self._settings = settings
        self._pods = pods
        self._nodes = nodes
        self._sweep_seconds = sweep_seconds(settings.pods.bundle_cache.idle_timeout)
        self._caches: dict[str, NodeCache] | None = None
        self._loading = asyncio.Lock()
        self._used_paths = defaultdict[str, set[str]](set)
        """For each node, the cache directories that pods have used since the node was last reconciled."""
        self._out_of_room: set[str] = set()
        """The nodes on which a bundle did not fit since they were last swept."""
        self._recent_nodes: dict[tuple[str, str], list[str]] = {}
        """The nodes that ran each function or task last, by account and name. The latest comes first."""
        every = min(self._sweep_seconds, _MAX_RESYNC_SECONDS)
        self.loop = Reconciler("Sweeping a node's bundle cache", self._reconcile, self._node_names, every=every)

    def on_pod(self, pod: Pod) -> None:
        """Note that a pod uses its node's cache, if it does."""
        if not ((node := pod.spec.node_name) and (path := pod.metadata.annotations.get(CACHE_ANNOTATION))):
            return
        self._used_paths[node].add(path)
        if _found_no_room(pod):
            self._out_of_room.add(node)
        self.loop.wake(node)
        if config := SidecarConfig.from_annotation(pod):
            launch = config.assignment.launch
            others = [name for name in self._recent_nodes.pop((launch.tenant, launch.name), []) if name != node]
            self._recent_nodes[launch.tenant, launch.name] = [node, *others][:_MAX_PREFERRED_NODES]
        if len(self._recent_nodes) > _MAX_REMEMBERED_NAMES:
            del self._recent_nodes[next(iter(self._recent_nodes))]

    def likely_nodes(self, launch: Launch) -> list[str]:
        """Return the nodes that probably have most of a launch's bundle, as they ran this or an earlier version."""
        return self._recent_nodes.get((launch.tenant, launch.name), []) if launch.bundle else []

    async def _node_names(self) -> Iterable[str]:
        return list(await self._load())

    async def _load(self) -> dict[str, NodeCache]:
        async with self._loading:
            if self._caches is None:
                try:
                    index = await self._kubernetes.get(ConfigMap, INDEX, WORKLOAD_NAMESPACE)
                    await delete_sweepers(self._kubernetes, index)
                except DomainError as error:
                    raise Unavailable(str(error)) from error
                self._caches = node_caches(index)
            return self._caches

    async def _reconcile(self, node: str) -> None:
        caches = await self._load()
        if not (self._pods.has_synced and self._nodes.has_synced):
            raise Unavailable("The cluster's pods and nodes have not been listed yet.")
        used = self._used_paths.pop(node, set())
        cache = caches.get(node) or NodeCache(paths=[], swept_at=utc_now())
        cache = cache.changed(paths=sorted({*cache.paths, *used}) if node in self._nodes.items else [])
        try:
            await self._save(node, cache)
        except DomainError as error:
            self._used_paths[node] |= used
            raise Unavailable(str(error)) from error
        if not (cache.paths and (found := self._nodes.items.get(node)) and found.status.is_ready):
            return
        has_pressure, had_no_room = found.status.condition("DiskPressure").status == "True", node in self._out_of_room
        interval = min(self._sweep_seconds, _MAX_RESYNC_SECONDS) if has_pressure else self._sweep_seconds
        if had_no_room or age(cache.swept_at).total_seconds() >= interval or cache.swept_at > utc_now():
            self._out_of_room.discard(node)
            try:
                is_full = has_pressure or had_no_room
                paths = [path for path in cache.paths if not await self._sweep(node, path, is_full=is_full)]
                await self._save(node, NodeCache(paths=paths, swept_at=utc_now()))
            except DomainError as error:
                raise Unavailable(str(error)) from error

    async def _save(self, node: str, cache: NodeCache) -> None:
        caches = await self._load()
        if cache.paths and caches.get(node) != cache:
            await save_node_cache(self._kubernetes, node, cache)
            caches[node] = cache
        elif not cache.paths and node in caches:
            await save_node_cache(self._kubernetes, node, None)
            del caches[node]

    async def _sweep(self, node: str, path: str, *, is_full: bool) -> bool:
        """Evict what is idle from one of a node's caches, and return whether the cache needs no more sweeps."""
        settings, index = self._settings, await ensure_index(self._kubernetes)
        sweeper = Sweeper(self._kubernetes, index, settings.worker_image, settings.worker_pull_secrets, _SWEEP_TIMEOUT)
        if self._pods.error:
            raise Unavailable(self._pods.error)
        in_use = {
            entry
            for pod in self._pods.items.values()
            if (pod.spec.node_name, pod.metadata.annotations.get(CACHE_ANNOTATION)) == (node, path)
            for entry in pod.metadata.annotations.get(ENTRIES_ANNOTATION, "").split()
        }
        idle_timeout = settings.pods.bundle_cache.idle_timeout
        if is_full:
            idle_timeout = min(idle_timeout, _FULL_IDLE_TIMEOUT)
        eviction = Eviction(in_use, utc_now(), idle_timeout, is_urgent=is_full)
        return await sweeper.sweep(node, path, eviction) and not in_use


def _found_no_room(pod: Pod) -> bool:
    fetchers = (status for status in pod.status.init_container_statuses if status.name == BUNDLE_INIT_CONTAINER)
    return any(state.message.startswith(NO_ROOM) for status in fetchers for state in status.state.values())
