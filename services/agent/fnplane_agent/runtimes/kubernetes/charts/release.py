"""Stores a chart instance's rendered objects, so that later changes at the chart's URL cannot affect it."""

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
    """The rendered and rewritten Kubernetes objects of one chart instance."""

    objects: list[dict[str, Any]]
    by_worker: bool = False
    """Whether the worker's health check alone decides the instance's health, ignoring the objects' status."""

    @classmethod
    def from_objects(cls, objects: Sequence[Manifest]) -> Self:
        """Build a release. The `nvcf-workload-config` ConfigMap configures the agent, so it is read and left out."""
        configs = [config for config in objects if (config["kind"], config["metadata"]["name"]) == _WORKLOAD_CONFIG]
        return cls(
            objects=[manifest for manifest in objects if manifest not in configs],
            by_worker=any(map(_uses_worker_readiness, configs)),
        )

    @classmethod
    def from_secret(cls, stored: Secret) -> Self:
        return cls.model_validate_json(gzip.decompress(base64.b64decode(stored.data[_FILE])))

    def to_secret(self, meta: Manifest) -> Manifest:
        """Return the release compressed into a Secret. A ConfigMap would expose any Secrets that the chart has."""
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
