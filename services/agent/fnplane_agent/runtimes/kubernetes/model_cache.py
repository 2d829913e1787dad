"""Manages the shared volume on which a cluster's pods cache the models that they download.

This module chooses the volume's storage class, and deletes cached models that are no longer used.
"""

import asyncio
import json
import logging
from collections.abc import Callable, Iterable

from lightkube.generic_resource import create_namespaced_resource

from fnplane_agent.artifacts.cache import cache_keys
from fnplane_agent.instances.base import StartFailed
from fnplane_agent.runtimes.kubernetes.nodes.catalog import GPU_TOLERATION
from fnplane_agent.runtimes.kubernetes.settings import KubernetesSettings
from fnplane_agent.runtimes.kubernetes.specs.model_volumes import CACHE_CLAIM, CACHE_MOUNT, SHARED_VOLUME
from fnplane_contracts.artifacts import sweep_seconds
from fnplane_contracts.base import ApiModel
from fnplane_contracts.errors import DomainError, Unavailable
from fnplane_contracts.launches import Launch
from fnplane_core.clock import utc_now
from fnplane_core.loops import repeat
from fnplane_kube.client import KubernetesClient, Manifest
from fnplane_kube.manifests import as_manifest, env_entries, restricted_security_context
from fnplane_kube.names import MANAGED, WORKER, WORKLOAD_NAMESPACE
from fnplane_kube.objects import Object, Pod
from fnplane_kube.options import ModelCacheOptions

log = logging.getLogger(__name__)

_METADATA = {"name": CACHE_CLAIM, "namespace": WORKLOAD_NAMESPACE, "labels": MANAGED}
_SWEEPER_POD = "model-cache-sweeper"
_SWEEP_TIMEOUT_SECONDS = 1800

create_namespaced_resource("nvcf.nvidia.io", "v1", "ModelCacheBinding", "modelcachebindings")


class StorageClass(Object):
    """A Kubernetes StorageClass. Only its `provisioner` is modelled, because the model cache needs no more."""

    api_version = "storage.k8s.io/v1"

    provisioner: str


class ModelCacheStorage(ApiModel):
    """The storage class and size that were chosen for the model cache."""

    storage_class_name: str
    provisioner: str
    size: str
    access_mode: str = "ReadWriteMany"
    claim_name: str = CACHE_CLAIM


class ModelCacheBinding(Object):
    """A custom resource that records which storage class and size were chosen for the model cache's volume.

    The choice is made only once, because an existing PersistentVolumeClaim cannot move to another storage class. This
    resource is the Kubernetes owner of that claim, so deleting the resource deletes the claim too.
    """

    api_version = "nvcf.nvidia.io/v1"

    spec: ModelCacheStorage

    def owned_metadata(self, name: str) -> Manifest:
        """Return the metadata for a Kubernetes object named `name`, with this custom resource as its owner.

        Kubernetes then deletes that object when this resource is deleted.
        """
        return _METADATA | {"name": name, "ownerReferences": [self.owner_reference]}


class ModelCache:
    """Creates the model cache's volume on first use, and periodically removes its unused entries."""

    def __init__(self, kubernetes: KubernetesClient, settings: KubernetesSettings, options: ModelCacheOptions) -> None:
        self._kubernetes = kubernetes
        self._settings = settings
        self._options = options

    async def prepare(self, launch: Launch) -> None:
        """Create the model cache's PersistentVolumeClaim, if an instance has models or resources to cache.

        Call this before creating the instance's pod. It does nothing if the cache is disabled. Raises `StartFailed` if
        the cluster has no suitable storage class.
        """
        if not (launch.artifacts and self._options.enabled):
            return
        binding = await self._get_binding() or await self._create_binding()
        storage = binding.spec
        spec = {
            "accessModes": [storage.access_mode],
            "storageClassName": storage.storage_class_name,
            "resources": {"requests": {"storage": storage.size}},
        }
        meta = binding.owned_metadata(CACHE_CLAIM)
        await self._kubernetes.apply(
            {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": meta, "spec": spec}
        )

    async def run_sweeps(self, running: Callable[[], Iterable[Launch]]) -> None:
        """Periodically delete the unused entries of the model cache.

        The agent does not mount the cache's volume, so each time it starts a short-lived pod to do the deleting.
        """

        async def sweep() -> None:
            try:
                if binding := await self._get_binding():
                    await self._run_sweeper(self._sweeper_pod(binding, cache_keys(running())))
            except DomainError as error:
                raise Unavailable(str(error)) from error

        if self._options.enabled:
            await repeat("Sweeping the model cache", sweep, every=sweep_seconds(self._options.idle_timeout))

    async def _get_binding(self) -> ModelCacheBinding | None:
        return await self._kubernetes.get(ModelCacheBinding, CACHE_CLAIM, WORKLOAD_NAMESPACE)

    async def _create_binding(self) -> ModelCacheBinding:
        """Choose the storage class of the model cache's volume, and record it in a new `ModelCacheBinding` object.

        The choice is the first configured class that exists and supports ReadWriteMany.
        """
        problems = []
        for name in self._options.storage_classes:
            if (storage_class := await self._kubernetes.get(StorageClass, name)) is None:
                problems.append(f"the cluster has no storage class {name}")
            elif not self._options.can_share(storage_class.provisioner):
                problems.append(
                    f"the catalog does not list {storage_class.provisioner}, of class {name}, as ReadWriteMany"
                )
            else:
                storage = ModelCacheStorage(
                    storage_class_name=name, provisioner=storage_class.provisioner, size=self._options.size
                )
                kind = {"apiVersion": ModelCacheBinding.api_version, "kind": "ModelCacheBinding"}
                created = await self._kubernetes.apply({**kind, "metadata": _METADATA, "spec": as_manifest(storage)})
                return ModelCacheBinding.model_validate(created)
        raise StartFailed(
            f"The model cache has no storage: {'; '.join(problems)}. See agentConfig.workload.modelCache."
        )

    async def _run_sweeper(self, sweeper: Manifest) -> None:
        kubernetes = self._kubernetes
        await kubernetes.delete(Pod, _SWEEPER_POD, WORKLOAD_NAMESPACE, grace=0)  # An earlier agent may have left one.
        await kubernetes.apply(sweeper)
        for _ in range(_SWEEP_TIMEOUT_SECONDS):
            await asyncio.sleep(1)
            pod = await kubernetes.get(Pod, _SWEEPER_POD, WORKLOAD_NAMESPACE)
            if pod is None or pod.status.phase in ("Succeeded", "Failed"):
                break
        if pod and pod.status.phase != "Succeeded":
            log.warning("The model cache was not swept: pod %s is %s", _SWEEPER_POD, pod.status.phase)
        else:
            await kubernetes.delete(Pod, _SWEEPER_POD, WORKLOAD_NAMESPACE)

    def _sweeper_pod(self, binding: ModelCacheBinding, in_use: set[str]) -> Manifest:
        """Return the manifest of a pod that deletes unused entries from the model cache.

        The pod deletes each entry that was last used before a cutoff time, unless the entry is named in `in_use`. The
        cutoff is computed now, and not when the pod runs. So even if the pod starts late, it keeps any entry that an
        instance has begun to use since `in_use` was collected.
        """
        settings, since = self._settings, utc_now() - self._options.idle_timeout
        container = {
            "name": "sweeper",
            "image": settings.worker_image,
            "imagePullPolicy": "IfNotPresent",
            "args": ["evict-models"],
            "env": env_entries(
                {"FNPLANE_IN_USE": json.dumps(sorted(in_use)), "FNPLANE_UNUSED_SINCE": since.isoformat()}
            ),
            "resources": as_manifest(settings.pods.worker_resources),
            "securityContext": restricted_security_context("DAC_OVERRIDE")
            | {"runAsUser": 0, "readOnlyRootFilesystem": True},
            "volumeMounts": [CACHE_MOUNT],
        }
        spec = {
            "restartPolicy": "Never",
            "serviceAccountName": WORKER,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
            "imagePullSecrets": [{"name": name} for name in settings.worker_pull_secrets],
            "tolerations": [as_manifest(toleration) for toleration in (GPU_TOLERATION, *settings.pods.tolerations)],
            "containers": [container],
            "volumes": [SHARED_VOLUME],
        }
        meta = binding.owned_metadata(_SWEEPER_POD)
        return {"apiVersion": "v1", "kind": "Pod", "metadata": meta, "spec": spec}
