"""Builds nodes and GPU catalogs for tests that need no cluster."""

from datetime import UTC, datetime

from fnplane_agent.runtimes.kubernetes.nodes.catalog import InstanceTypeCatalog
from fnplane_kube.objects import Node
from fnplane_kube.options import PodOptions

NOW = datetime(2026, 1, 1, tzinfo=UTC)
H100 = "NVIDIA-H100-SXM4-80GB"


def meta(name="x", **more):
    return {"name": name, "creationTimestamp": NOW} | more


def node(name="n", product=H100, resources=(("gpu", 8),), labels=(), cpu="64", ready="True", **spec):
    gpu_labels = {"gpu.present": "true", "gpu.product": product, "gpu.memory": "81559"} if product else {}
    labels = {key if "/" in key else f"nvidia.com/{key}": it for key, it in (gpu_labels | dict(labels)).items()}
    allocatable = {f"nvidia.com/{key}": str(count) for key, count in dict(resources if product else {}).items()}
    status = {
        "allocatable": allocatable | {"cpu": cpu, "memory": "1000Gi"},
        "conditions": [{"type": "Ready", "status": ready}],
    }
    return Node.model_validate({"metadata": meta(name, labels=labels), "spec": spec, "status": status})


def catalog_of(*nodes, slices=(), attributes=(), **options):
    return InstanceTypeCatalog(nodes, slices, set(attributes), PodOptions.model_validate(options))
