"""Gives a pod the models and resources (sets of downloaded files) that its instance needs.

The pod gets a cache volume, an init container that downloads the files into that volume, and mounts of the files.
"""

from collections.abc import Collection
from pathlib import Path

from fnplane_agent.artifacts.cache import CONTAINER_MOUNT_ROOT, directory_variables, mount_paths
from fnplane_contracts.launches import Launch
from fnplane_kube.client import Manifest
from fnplane_kube.manifests import env_entries, extended
from fnplane_kube.options import ModelCacheOptions

MODELS_INIT_CONTAINER = "fnplane-models"
CACHE_CLAIM = "model-cache"
CACHE_DIR = Path("/var/cache/fnplane")
"""The path at which fnplane's own containers mount the whole model cache volume.

A tenant's containers mount only the subdirectories that hold their own models and resources.
"""

CACHE_MOUNT = {"name": "fnplane-models", "mountPath": str(CACHE_DIR)}
SHARED_VOLUME = {"name": CACHE_MOUNT["name"], "persistentVolumeClaim": {"claimName": CACHE_CLAIM}}


def with_models(
    spec: Manifest, launch: Launch, worker: Manifest, readers: Collection[str], options: ModelCacheOptions
) -> Manifest:
    """Return a copy of a pod spec that downloads and mounts the instance's models and other files.

    An added init container downloads the files. It is based on the container spec `worker`, which must have the
    instance's credentials. The files are mounted in the containers that `readers` names.

    The files are normally stored in the cluster's shared model cache, which only pods in the cache's namespace can
    mount. For any other pod, pass `options` with the cache disabled. The files then go to an `emptyDir` volume.
    """
    if not launch.artifacts:
        return spec
    mounts = [
        {
            "name": CACHE_MOUNT["name"],
            "mountPath": str(CONTAINER_MOUNT_ROOT / mount_path),
            "subPath": str(cache_path),
            "readOnly": True,
        }
        for mount_path, cache_path in mount_paths(launch).items()
    ]
    limit = env_entries({"FNPLANE_MAX_MODEL_BYTES": str(options.max_model_bytes)})
    fetcher = extended(worker, env=limit, volumeMounts=[CACHE_MOUNT]) | {
        "name": MODELS_INIT_CONTAINER,
        "args": ["fetch-models"],
    }
    volume = SHARED_VOLUME if options.enabled else {"name": CACHE_MOUNT["name"], "emptyDir": {}}

    def with_mounts(field: str) -> list[Manifest]:
        env = env_entries(directory_variables(launch))
        listed = spec.get(field) or ()
        return [
            extended(container, env=env, volumeMounts=mounts) if container["name"] in readers else container
            for container in listed
        ]

    # The download runs first, as the kubelet would create an empty directory for a `subPath` that does not exist yet.
    containers = {"initContainers": [fetcher, *with_mounts("initContainers")], "containers": with_mounts("containers")}
    return extended(spec, volumes=[volume]) | containers
