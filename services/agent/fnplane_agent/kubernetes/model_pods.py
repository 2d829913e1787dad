"""What a pod needs to have its models and resources: a volume, a container that fills it, and mounts."""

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
"""Where our own containers see the whole volume. A tenant's see only their entries."""

CACHE_MOUNT = {"name": "fnplane-models", "mountPath": str(CACHE)}
SHARED_VOLUME = {"name": CACHE_MOUNT["name"], "persistentVolumeClaim": {"claimName": CLAIM}}


def with_models(
    spec: Manifest, launch: Launch, worker: Manifest, readers: Collection[str], options: ModelCacheOptions
) -> Manifest:
    """The pod's spec, with the launch's artifacts mounted in the containers named in `readers`.

    `worker` is a container that can speak for the instance, as its sidecar does. A copy of it downloads them.
    A pod that is not in the claim's namespace must be given `options` that are not enabled.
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

    # It comes first, as the kubelet would make an empty directory for a `subPath` that does not exist yet.
    containers = {"initContainers": [fetcher, *reading("initContainers")], "containers": reading("containers")}
    return _extended(spec, volumes=[volume]) | containers


def _extended(manifest: Manifest, **lists: list[Manifest]) -> Manifest:
    return manifest | {name: [*(manifest.get(name) or ()), *more] for name, more in lists.items()}
