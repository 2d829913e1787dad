"""Stores the Kubernetes objects that were rendered from an instance's Helm chart.

The chart is then never rendered again for that instance, so later changes to the published chart do not affect the
instance.
"""

import base64
import gzip
from collections.abc import Sequence
from typing import Any, Self

import yaml

from fnplane_agent.instances.base import StartFailed
from fnplane_agent.runtimes.kubernetes.specs.manifests import secret
from fnplane_contracts.base import ApiModel
from fnplane_kube.client import Manifest
from fnplane_kube.objects import Secret

SECRET_SUFFIX = "-chart"

_FILE = "release.json.gz"
_MAX_BYTES = 2**20
_WORKLOAD_CONFIG = ("ConfigMap", "nvcf-workload-config")


class ChartRelease(ApiModel):
    """The Kubernetes objects of one chart instance, after rendering and after the agent's own changes to them."""

    objects: list[dict[str, Any]]
    by_worker: bool = False
    """Whether the function's health check alone decides whether the instance is healthy.

    If false, the chart's Kubernetes objects must also be ready.
    """

    @classmethod
    def from_objects(cls, objects: Sequence[Manifest]) -> Self:
        """Build a release from a chart's rendered objects.

        A chart can include a ConfigMap named `nvcf-workload-config`, which holds options for the agent. Those options
        are read here, and the ConfigMap is left out of the objects to create.
        """
        configs = [config for config in objects if (config["kind"], config["metadata"]["name"]) == _WORKLOAD_CONFIG]
        return cls(
            objects=[manifest for manifest in objects if manifest not in configs],
            by_worker=any(map(_uses_worker_readiness, configs)),
        )

    @classmethod
    def from_secret(cls, stored: Secret) -> Self:
        return cls.model_validate_json(gzip.decompress(base64.b64decode(stored.data[_FILE])))

    def to_secret(self, meta: Manifest) -> Manifest:
        """Return a Secret that stores the chart's rendered objects in compressed form.

        A ConfigMap is not used, because the objects may include the chart's own Secrets.
        """
        compressed = gzip.compress(self.model_dump_json().encode())
        if len(compressed) > _MAX_BYTES:
            raise StartFailed("The chart's objects take more than 1 MiB when compressed. Move its data to an image.")
        return secret(meta, {_FILE: compressed})


def _uses_worker_readiness(config: Manifest) -> bool:
    try:
        parsed = yaml.safe_load((config.get("data") or {}).get("config.yaml") or "") or {}
        return (parsed.get("featureFlags") or {}).get("StatusByWorkerReadiness") is True
    except (yaml.YAMLError, AttributeError, RecursionError):
        raise StartFailed(
            f"config.yaml of the ConfigMap {_WORKLOAD_CONFIG[1]} must be YAML with a map featureFlags."
        ) from None
