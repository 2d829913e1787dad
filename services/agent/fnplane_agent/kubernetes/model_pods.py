"""Adds models and resources to a pod: a cache volume, an init container that fills it, and the mounts."""

from collections.abc import Collection
from pathlib import Path

from fnplane_agent.models.cache import places
from fnplane_agent.models.paths import IN_CONTAINERS, directory_variables
from fnplane_core.kubernetes.client import Manifest
from fnplane_core.kubernetes.manifests import variables
from fnplane_core.kubernetes.model_options import ModelCacheOptions
from fnplane_core.workloads import Launch

MODELS_INIT = "fnplane-models"
CLAIM = "model-cache"
CACHE = Path("/var/cache/fnplane")
"""Where fnplane's own containers mount the whole cache volume. A tenant's containers mount only their entries."""

CACHE_MOUNT = {"name": "fnplane-models", "mountPath": str(CACHE)}
SHARED_VOLUME = {"name": CACHE_MOUNT["name"], "persistentVolumeClaim": {"claimName": CLAIM}}


def with_models(
    spec: Manifest, launch: Launch, worker: Manifest, readers: Collection[str], options: ModelCacheOptions
) -> Manifest:
    """Return the pod spec with the launch's models and resources mounted in the containers named in `readers`.

    `worker` is a container with the instance's credentials, like the sidecar. A copy of it does the download. For a pod
    outside the namespace of the cache's claim, `options` must have the shared cache disabled.
    """
    if not launch.artifacts:
        return spec
    mounts = [
        {"name": CACHE_MOUNT["name"], "mountPath": str(IN_CONTAINERS / seen), "subPath": str(kept), "readOnly": True}
        for seen, kept in places(launch).items()
    ]
    limit = variables({"FNPLANE_MAX_MODEL_BYTES": str(options.max_model_bytes)})
    fetcher = _extended(worker, env=limit, volumeMounts=[CACHE_MOUNT]) | {"name": MODELS_INIT, "args": ["fetch-models"]}
    volume = SHARED_VOLUME if options.enabled else {"name": CACHE_MOUNT["name"], "emptyDir": {}}

    def reading(containers: str) -> list[Manifest]:
        env = variables(directory_variables(launch))
        listed = spec.get(containers) or ()
        return [_extended(it, env=env, volumeMounts=mounts) if it["name"] in readers else it for it in listed]

    # The download runs first, as the kubelet would create an empty directory for a `subPath` that does not exist yet.
    containers = {"initContainers": [fetcher, *reading("initContainers")], "containers": reading("containers")}
    return _extended(spec, volumes=[volume]) | containers


def _extended(manifest: Manifest, **lists: list[Manifest]) -> Manifest:
    """Return a copy of the manifest with items appended to the named lists."""
    return manifest | {name: [*(manifest.get(name) or ()), *more] for name, more in lists.items()}
