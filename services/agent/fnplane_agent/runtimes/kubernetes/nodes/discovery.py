"""Discovers the GPUs of a Kubernetes node.

The information comes from the labels and resources that NVIDIA's GPU Operator puts on the node, or from the
ResourceSlices of DRA (Dynamic Resource Allocation).
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass

from lightkube.utils.quantity import parse_quantity

from fnplane_agent.gpus import CPU, short_gpu_name
from fnplane_contracts.workloads import Isolation
from fnplane_kube.objects import Device, Node, ResourceSlice
from fnplane_kube.options import PASSTHROUGH, TIME_SLICING

DRA_DRIVER = "gpu.nvidia.com"
GPU_PRESENT_LABEL = "nvidia.com/gpu.present"

_PRODUCT_LABEL = "nvidia.com/gpu.product"
_PRODUCT_OVERRIDE_LABEL = "nvca.nvcf.nvidia.io/gpu.product"
_KATA_NODE = ("nvidia.com/gpu.workload.config", "vm-passthrough")
_MAX_NAME_LENGTH = 22

NodeSelector = tuple[tuple[str, str | None], ...]
"""The label values that a node must have. A value of None means that the node must lack the label."""


@dataclass(frozen=True)
class NodeDevices:
    """A node's devices of one kind. On a node without GPUs, the devices are its CPU cores."""

    name: str
    count: int
    selector: NodeSelector
    resource: str | None = None
    """The name by which a container requests these devices, or None if they are CPU cores.

    This is normally the name of a Kubernetes extended resource, such as `nvidia.com/gpu`. If the node offers the
    devices through DRA (Dynamic Resource Allocation), it is the name of a DRA device class instead. The field
    `claim_filter` is set in that case.
    """
    claim_filter: str | None = None
    """The CEL expression that selects these devices in a DRA ResourceClaim."""
    memory_mib: int | None = None
    driver: str | None = None
    is_shared: bool = False
    """Whether each device is only a share of a GPU, as with time-slicing.

    A pod that requests two such devices gets no more GPU capacity than a pod that requests one.
    """
    is_usable: bool = True
    """Whether pods can request these devices now.

    This is false while the node's device plugin is down, as after a reboot. The node's labels then still show that it
    has the devices, but Kubernetes cannot allocate them.
    """


def allocatable(node: Node, resource: str) -> float:
    return float(parse_quantity(node.status.allocatable.get(resource)) or 0)


def gpu_name(product: str) -> str:
    """Return NVCF's name for a GPU product, including its MIG profile if it has one.

    For example, `NVIDIA-H200-MIG-7g.141gb` becomes `H200-MIG-7g-141gb`.
    """
    card, _, profile = product.removesuffix("-SHARED").partition("-MIG-")
    return short_gpu_name(card) + (f"-MIG-{re.sub(r'[^A-Za-z0-9]', '-', profile)}" if profile else "")


def discover_node_devices(node: Node, slices: Iterable[ResourceSlice], attributes: Set[str]) -> list[NodeDevices]:
    """Return the devices that a node has for instances.

    The GPUs come from the first of three sources that lists any: the device plugin's resources, DRA (Dynamic Resource
    Allocation), and the node's GPU labels. GPUs that are known only from the labels are marked as not usable now. For a
    node without GPUs, the devices are its CPU cores.
    """
    labels, dra_devices = node.metadata.labels, _current_devices(slices)
    if plugin_devices := list(_from_device_plugin(node, attributes)):
        return plugin_devices
    if dra_devices:
        return [] if Isolation.KATA in attributes else list(_from_resource_slices(dra_devices))
    if labels.get(GPU_PRESENT_LABEL) == "true" or _PRODUCT_LABEL in labels:
        return list(_from_device_plugin(node, attributes, by_labels=True))
    return [
        NodeDevices(
            CPU,
            int(allocatable(node, "cpu")),
            ((GPU_PRESENT_LABEL, labels.get(GPU_PRESENT_LABEL)), (_PRODUCT_LABEL, None)),
        )
    ]


def _from_device_plugin(node: Node, attributes: Set[str], *, by_labels: bool = False) -> Iterator[NodeDevices]:
    labels = node.metadata.labels
    required: NodeSelector = (_KATA_NODE,) if Isolation.KATA in attributes else ()
    if labels.get(GPU_PRESENT_LABEL) != "true" or any(labels.get(key) != value for key, value in required):
        return
    passthrough = not attributes.isdisjoint({Isolation.KATA, PASSTHROUGH})
    resource_pattern = r"nvidia\.com/pgpu" if passthrough else r"nvidia\.com/(gpu|mig-[\w.-]+?)(\.shared)?"
    for resource in sorted(node.status.allocatable):
        # With the mixed MIG strategy, each profile is a separate resource with its own labels.
        prefix = resource.removesuffix(".shared") if "/mig-" in resource else "nvidia.com/gpu"
        if re.fullmatch(resource_pattern, resource) and (
            count := _parse_int(labels.get(f"{prefix}.count")) if by_labels else int(allocatable(node, resource))
        ):
            product_labels = [f"{prefix}.product", *([] if "/mig-" in resource else [_PRODUCT_OVERRIDE_LABEL])]
            if product := labels.get(product_labels[-1]) or labels.get(product_labels[0]):
                is_shared = resource.endswith(".shared") or labels.get(product_labels[0], "").endswith("-SHARED")
                memory = _parse_int(labels.get(f"{prefix}.memory"))
                if is_shared and labels.get(f"{prefix}.sharing-strategy") == "mps":
                    memory //= _parse_int(labels.get(f"{prefix}.replicas")) or 1
                # A shared GPU gets a different name, so that a request for a GPU gets a whole one. The exception is a
                # cluster that is declared as time-sliced.
                suffix = "-SHARED" if is_shared and TIME_SLICING not in attributes else ""
                driver = [labels.get(f"nvidia.com/cuda.driver.{part}") for part in ("major", "minor", "rev")]
                yield NodeDevices(
                    name=gpu_name(product)[: _MAX_NAME_LENGTH - len(suffix)] + suffix,
                    count=count,
                    selector=(*((key, labels.get(key)) for key in product_labels), *required),
                    resource=resource,
                    memory_mib=memory or None,
                    driver=".".join(filter(None, driver)) or None,
                    is_shared=is_shared,
                    is_usable=not by_labels,
                )


def _current_devices(slices: Iterable[ResourceSlice]) -> list[Device]:
    """Return the devices in these DRA ResourceSlices, ignoring slices that a newer generation has replaced."""
    specs = [each.spec for each in slices]
    return [
        device
        for spec in specs
        if all(other.pool.generation <= spec.pool.generation for other in specs if other.pool.name == spec.pool.name)
        for device in spec.devices
    ]


def _from_resource_slices(devices: list[Device]) -> Iterator[NodeDevices]:
    counts: Counter[tuple[str, str, str, int, str]] = Counter(
        (
            device.attribute("type"),
            device.attribute("productName"),
            device.attribute("profile"),
            int(parse_quantity(device.capacity.get("memory", {}).get("value")) or 0) // 2**20,
            device.attribute("driverVersion"),
        )
        for device in devices
        # MIG devices that are created on demand overlap each other and their GPU, so they cannot be counted.
        if device.attribute("type") == "gpu" or (device.attribute("type") == "mig" and not device.consumes_counters)
    )
    for (kind, product, profile, memory, driver), count in counts.items():
        required_attributes = {"productName": product} | ({"profile": profile} if profile else {})
        yield NodeDevices(
            name=gpu_name(f"{product}-MIG-{profile}" if profile else product)[:_MAX_NAME_LENGTH],
            count=count,
            selector=(),
            resource=f"{kind}.nvidia.com",
            claim_filter=" && ".join(
                f"device.attributes[{DRA_DRIVER!r}].{name} == {value!r}" for name, value in required_attributes.items()
            ),
            memory_mib=memory or None,
            driver=driver or None,
        )


def _parse_int(label: str | None) -> int:
    return int(label) if label and label.isdecimal() else 0
