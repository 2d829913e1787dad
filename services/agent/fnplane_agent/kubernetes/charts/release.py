"""Stores a chart instance's rendered objects, so that later changes at the chart's URL cannot affect it."""

import base64
import gzip
from collections.abc import Sequence
from typing import Any, Self

import yaml

from fnplane_agent.instance import StartFailed
from fnplane_agent.kubernetes.manifests import secret
from fnplane_core.kubernetes.client import Manifest
from fnplane_core.kubernetes.objects import Secret
from fnplane_core.wire import Wire

SUFFIX = "-chart"

_FILE = "release.json.gz"
_MOST_BYTES = 2**20
_CONFIG = ("ConfigMap", "nvcf-workload-config")


class Release(Wire):
    """The rendered and rewritten Kubernetes objects of one chart instance."""

    objects: list[dict[str, Any]]
    by_worker: bool = False
    """Whether the worker's health check alone decides the instance's health, ignoring the objects' status."""

    @classmethod
    def of(cls, objects: Sequence[Manifest]) -> Self:
        """Build a release. The `nvcf-workload-config` ConfigMap configures the agent, so it is read and left out."""
        configs = [each for each in objects if (each["kind"], each["metadata"]["name"]) == _CONFIG]
        return cls(objects=[it for it in objects if it not in configs], by_worker=any(map(_is_by_worker, configs)))

    @classmethod
    def read(cls, stored: Secret) -> Self:
        return cls.model_validate_json(gzip.decompress(base64.b64decode(stored.data[_FILE])))

    def stored(self, meta: Manifest) -> Manifest:
        """Return the release compressed into a Secret. A ConfigMap would expose any Secrets that the chart has."""
        packed = gzip.compress(self.model_dump_json().encode())
        if len(packed) > _MOST_BYTES:
            raise StartFailed("The chart's objects take more than 1 MiB when compressed. Move its data to an image.")
        return secret(meta, {_FILE: packed})


def _is_by_worker(config: Manifest) -> bool:
    try:
        given = yaml.safe_load((config.get("data") or {}).get("config.yaml") or "") or {}
        return (given.get("featureFlags") or {}).get("StatusByWorkerReadiness") is True
    except (yaml.YAMLError, AttributeError, RecursionError):
        raise StartFailed(f"config.yaml of the ConfigMap {_CONFIG[1]} must be YAML with a map featureFlags.") from None
