"""Manages the shared volume that caches models for a cluster's pods: picks its storage, and evicts entries."""

import asyncio
import json
import logging
from collections.abc import Callable, Iterable

from lightkube.generic_resource import create_namespaced_resource

from fnplane_agent.instance import StartFailed
from fnplane_agent.kubernetes.catalog import GPU_TAINT
from fnplane_agent.kubernetes.model_pods import CACHE_MOUNT, CLAIM, SHARED_VOLUME
from fnplane_agent.kubernetes.settings import KubernetesSettings
from fnplane_agent.models.cache import keys_of
from fnplane_core.artifacts import sweep_seconds
from fnplane_core.clock import utc_now
from fnplane_core.errors import DomainError, Unavailable
from fnplane_core.kubernetes.client import Kubernetes, Manifest
from fnplane_core.kubernetes.manifests import confined, plain, variables
from fnplane_core.kubernetes.model_options import ModelCacheOptions
from fnplane_core.kubernetes.names import MANAGED, WORKER, WORKLOAD_NAMESPACE
from fnplane_core.kubernetes.objects import Object, Pod
from fnplane_core.loops import repeat
from fnplane_core.wire import Wire
from fnplane_core.workloads import Launch

log = logging.getLogger(__name__)

_METADATA = {"name": CLAIM, "namespace": WORKLOAD_NAMESPACE, "labels": MANAGED}
_SWEEPER = "model-cache-sweeper"
_SWEEP_PATIENCE_SECONDS = 1800

create_namespaced_resource("nvcf.nvidia.io", "v1", "ModelCacheBinding", "modelcachebindings")


class StorageClass(Object):
    api_version = "storage.k8s.io/v1"

    provisioner: str


class Storage(Wire):
    """The storage class and size that were chosen for the model cache."""

    storage_class_name: str
    provisioner: str
    size: str
    access_mode: str = "ReadWriteMany"
    claim_name: str = CLAIM


class ModelCacheBinding(Object):
    """A custom resource that records the model cache's storage, and owns its PersistentVolumeClaim.

    The storage is chosen only once, because a claim cannot move to another storage class.
    """

    api_version = "nvcf.nvidia.io/v1"

    spec: Storage

    def owning(self, name: str) -> Manifest:
        """Return the metadata of an object that this binding owns, and that is deleted with it."""
        return _METADATA | {"name": name, "ownerReferences": [self.as_owner]}


class ModelCache:
    """Creates the model cache's volume on first use, and periodically removes its unused entries."""

    def __init__(self, kubernetes: Kubernetes, settings: KubernetesSettings, options: ModelCacheOptions) -> None:
        self._kubernetes = kubernetes
        self._settings = settings
        self._options = options

    async def prepare(self, launch: Launch) -> None:
        """Create the cache's volume claim if the launch needs it. Call this before creating the launch's pod.

        Raises `StartFailed` if the cluster has no suitable storage class.
        """
        if not (launch.artifacts and self._options.enabled):
            return
        binding = await self._binding() or await self._bind()
        storage = binding.spec
        spec = {
            "accessModes": [storage.access_mode],
            "storageClassName": storage.storage_class_name,
            "resources": {"requests": {"storage": storage.size}},
        }
        meta = binding.owning(CLAIM)
        await self._kubernetes.apply(
            {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": meta, "spec": spec}
        )

    async def keep_swept(self, running: Callable[[], Iterable[Launch]]) -> None:
        """Periodically evict unused entries. The agent does not mount the volume, so it runs a pod for each sweep."""

        async def sweep() -> None:
            try:
                if binding := await self._binding():
                    await self._run(self._sweeper(binding, keys_of(running())))
            except DomainError as error:
                raise Unavailable(str(error)) from error

        if self._options.enabled:
            await repeat("Sweeping the model cache", sweep, every=sweep_seconds(self._options.idle_timeout))

    async def _binding(self) -> ModelCacheBinding | None:
        return await self._kubernetes.get(ModelCacheBinding, CLAIM, WORKLOAD_NAMESPACE)

    async def _bind(self) -> ModelCacheBinding:
        """Choose the first configured storage class that exists and supports ReadWriteMany, and record the choice."""
        faults = []
        for name in self._options.storage_classes:
            if (found := await self._kubernetes.get(StorageClass, name)) is None:
                faults.append(f"the cluster has no storage class {name}")
            elif not self._options.can_share(found.provisioner):
                faults.append(f"the catalog does not list {found.provisioner}, of class {name}, as ReadWriteMany")
            else:
                storage = Storage(storage_class_name=name, provisioner=found.provisioner, size=self._options.size)
                kind = {"apiVersion": ModelCacheBinding.api_version, "kind": "ModelCacheBinding"}
                made = await self._kubernetes.apply({**kind, "metadata": _METADATA, "spec": plain(storage)})
                return ModelCacheBinding.model_validate(made)
        raise StartFailed(f"The model cache has no storage: {'; '.join(faults)}. See agentConfig.workload.modelCache.")

    async def _run(self, sweeper: Manifest) -> None:
        kubernetes = self._kubernetes
        await kubernetes.delete(Pod, _SWEEPER, WORKLOAD_NAMESPACE, grace=0)  # An earlier agent may have left one.
        await kubernetes.apply(sweeper)
        for _ in range(_SWEEP_PATIENCE_SECONDS):
            await asyncio.sleep(1)
            pod = await kubernetes.get(Pod, _SWEEPER, WORKLOAD_NAMESPACE)
            if pod is None or pod.status.phase in ("Succeeded", "Failed"):
                break
        if pod and pod.status.phase != "Succeeded":
            log.warning("The model cache was not swept: pod %s is %s", _SWEEPER, pod.status.phase)
        else:
            await kubernetes.delete(Pod, _SWEEPER, WORKLOAD_NAMESPACE)

    def _sweeper(self, binding: ModelCacheBinding, in_use: set[str]) -> Manifest:
        """Return a pod that evicts the idle entries that are not in `in_use`.

        The cutoff time is fixed now, so a pod that starts late still keeps any entry that has been used meanwhile.
        """
        settings, since = self._settings, utc_now() - self._options.idle_timeout
        container = {
            "name": "sweeper",
            "image": settings.worker_image,
            "imagePullPolicy": "IfNotPresent",
            "args": ["evict-models"],
            "env": variables({"FNPLANE_IN_USE": json.dumps(sorted(in_use)), "FNPLANE_UNUSED_SINCE": since.isoformat()}),
            "resources": plain(settings.pods.worker_resources),
            "securityContext": confined("DAC_OVERRIDE") | {"runAsUser": 0, "readOnlyRootFilesystem": True},
            "volumeMounts": [CACHE_MOUNT],
        }
        spec = {
            "restartPolicy": "Never",
            "serviceAccountName": WORKER,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
            "imagePullSecrets": [{"name": name} for name in settings.worker_pull_secrets],
            "tolerations": [plain(each) for each in (GPU_TAINT, *settings.pods.tolerations)],
            "containers": [container],
            "volumes": [SHARED_VOLUME],
        }
        meta = binding.owning(_SWEEPER)
        return {"apiVersion": "v1", "kind": "Pod", "metadata": meta, "spec": spec}
