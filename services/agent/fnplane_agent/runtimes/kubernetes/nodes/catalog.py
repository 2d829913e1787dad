"""Derives a cluster's instance types from its nodes, with the resources that a pod of each type requests."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace

from lightkube.utils.quantity import parse_quantity

from fnplane_agent.gpus import CPU
from fnplane_agent.runtimes.kubernetes.nodes.discovery import (
    GPU_PRESENT_LABEL,
    NodeDevices,
    NodeSelector,
    allocatable,
    discover_node_devices,
)
from fnplane_contracts.workloads import Gpu, InstanceType, Isolation
from fnplane_kube.objects import Node, ResourceSlice, Taint
from fnplane_kube.options import InstanceTypeExtras, PodOptions, Toleration

GPU_TOLERATION = Toleration(key="nvidia.com/gpu", operator="Exists", effect="NoSchedule")
ACCOUNT_LABEL = "nca-id"

_SCHEDULE_LABEL = "nvca.nvcf.nvidia.io/schedule"
_CONDITION_TAINT_PREFIX = "node.kubernetes.io/"  # Taints that Kubernetes adds and removes as a node's state changes.
_DIVIDED_RESOURCES = {"cpu": (1000, "m"), "memory": (2**-20, "Mi"), "ephemeral-storage": (2**-20, "Mi")}


@dataclass(frozen=True)
class InstanceShape:
    """An instance type, with the node selectors and resource requests that its pods need."""

    type: InstanceType
    node_devices: list[NodeDevices]
    selectors: list[NodeSelector]
    """Label selectors for the nodes that can run this instance type. A node must match at least one."""
    resources: dict[str, str]
    """The CPU, memory and ephemeral storage to set as the requests and limits of the user's container.

    These apply only to an instance that is a single pod. A Helm chart sets its own.
    """
    extras: InstanceTypeExtras
    nodes: int = 1
    """The number of nodes that one instance spans. Only a Helm chart can use more than one."""


@dataclass(frozen=True)
class _NodeCapacity:
    """The devices of one kind (such as H100 GPUs) on one node, and whether new pods can use them."""

    node: Node
    devices: NodeDevices
    fraction: float
    """The share of the node's CPU, memory and storage that a pod gets for each device (such as a GPU) that it uses."""
    is_schedulable: bool
    """Whether new pods can use these devices. False if the node is cordoned, or it or its device plugin is down.

    The GPUs of such a node do not count as capacity of the cluster. The agent still reports the instance types that the
    node provides. A deployment that needs one of those types then waits for the node to return, instead of failing.
    """


class InstanceTypeCatalog:
    """A snapshot of the instance types and GPU capacity that a cluster's nodes provide."""

    def __init__(
        self, nodes: Iterable[Node], slices: Iterable[ResourceSlice], attributes: Set[str], options: PodOptions
    ) -> None:
        self.shapes: dict[str, InstanceShape] = {}
        self.usable_nodes: set[str] = set()
        self.unschedulable: Counter[str] = Counter()
        """The number of devices on nodes that cannot take pods now, keyed by GPU name."""
        self.gpu_nodes = self.unclassified_nodes = 0
        self._options = options
        self._exclusive = Isolation.HOST in attributes
        self._capacities: dict[str, list[_NodeCapacity]] = defaultdict(list)

        nodes, slices_by_node = list(nodes), defaultdict(list)
        for each in slices:
            slices_by_node[each.spec.node_name].append(each)
        opted_in = [node for node in nodes if node.metadata.labels.get(_SCHEDULE_LABEL) == "true"]
        self._opt_in_selector: NodeSelector = ((_SCHEDULE_LABEL, "true"),) if opted_in else ()
        for node in opted_in or nodes:
            self._add_node(node, discover_node_devices(node, slices_by_node[node.metadata.name], attributes))
        for name, capacities in self._capacities.items():
            # A pod requests a single resource name. If nodes expose one GPU model under several, use the name with the
            # most devices.
            devices_by_resource = Counter(
                capacity.devices.resource
                for capacity in capacities
                for _ in range(capacity.devices.count if capacity.is_schedulable else 1)
            )
            capacities[:] = [
                capacity
                for capacity in capacities
                if capacity.devices.resource == max(devices_by_resource, key=devices_by_resource.__getitem__)
            ]
            self.usable_nodes |= {capacity.node.metadata.name for capacity in capacities if capacity.is_schedulable}
            self.shapes |= {shape.type.name: shape for shape in self._build_shapes(name, capacities)}

    def gpus(self, on_unusable_nodes: Mapping[str, list[int]]) -> list[Gpu]:
        """Return the capacity and instance types of each GPU model, for the cluster's heartbeat.

        The capacity is the GPUs of the nodes that can take new pods, plus the GPUs still in use on other nodes, such as
        cordoned ones. The second part is needed because the control plane computes the free GPUs by subtracting every
        instance's GPUs from the capacity.

        `on_unusable_nodes` gives that second part. For each GPU model, it lists the GPU count of each instance on those
        other nodes.
        """
        return [
            Gpu(
                name=name,
                capacity=sum(capacity.devices.count for capacity in capacities) + sum(gpu_counts),
                instance_types=[shape.type for shape in self.shapes.values() if shape.node_devices[0].name == name],
                max_instances=len({capacity.node.metadata.name for capacity in capacities}) + len(gpu_counts)
                if self._exclusive
                else None,
            )
            for name, all_capacities in sorted(self._capacities.items())
            for capacities, gpu_counts in [
                ([capacity for capacity in all_capacities if capacity.is_schedulable], on_unusable_nodes.get(name, []))
            ]
        ]

    def _add_node(self, node: Node, node_devices: list[NodeDevices]) -> None:
        node_devices = [devices for devices in node_devices if devices.count]
        if node.metadata.labels.get(GPU_PRESENT_LABEL) == "true" or any(
            devices.name != CPU for devices in node_devices
        ):
            self.gpu_nodes += 1
            self.unclassified_nodes += not any(devices.is_usable for devices in node_devices)
        if all(map(self._tolerates, node.spec.taints)):
            is_schedulable = node.status.is_ready and not node.spec.unschedulable
            is_schedulable &= not any(
                taint.key.startswith(_CONDITION_TAINT_PREFIX) and taint.effect != "PreferNoSchedule"
                for taint in node.spec.taints
            )
            for devices in node_devices:
                fraction = (1 - self._options.node_reserve) / sum(it.count for it in node_devices)
                self._capacities[devices.name].append(
                    _NodeCapacity(node, devices, fraction, is_schedulable and devices.is_usable)
                )
                self.unschedulable[devices.name] += 0 if is_schedulable else devices.count

    def _tolerates(self, taint: Taint) -> bool:
        """Return whether a node with this taint is still considered when listing the cluster's instance types.

        The result is true if instances' pods tolerate the taint, or if its effect is only `PreferNoSchedule`. It is
        also true if the taint reserves the node for a single account, or if Kubernetes added the taint for a temporary
        condition, such as an unready node.
        """
        return (
            taint.effect == "PreferNoSchedule"
            or taint.key == ACCOUNT_LABEL
            or taint.key.startswith(_CONDITION_TAINT_PREFIX)
            or any(
                toleration.key in ("", taint.key)
                and toleration.effect in ("", taint.effect)
                and (toleration.operator == "Exists" or toleration.value == taint.value)
                for toleration in (GPU_TOLERATION, *self._options.tolerations)
            )
        )

    def _build_shapes(self, name: str, capacities: list[_NodeCapacity]) -> Iterable[InstanceShape]:
        """Yield the instance types for one GPU model, each with the requirements of its pods.

        There are types for 1, 2, 4 and so on GPUs, for all the GPUs of one node, and for several whole nodes. GPUs that
        are shared, as with time-slicing, get only the one-GPU type. GPUs offered through DRA (Dynamic Resource
        Allocation) get no multi-node types.

        If `name` is `CPU`, the types count CPU cores instead of GPUs, and none of them is multi-node.
        """
        sizes = {1 if capacity.devices.is_shared else capacity.devices.count for capacity in capacities}
        value = f"NCP.{CPU}" if name == CPU else f"NCP.GPU.{name}"
        for count in sorted(sizes | {2**power for power in range(max(sizes).bit_length())}):
            extras = self._options.instance_types.get(f"{value}_{count}x", InstanceTypeExtras())
            eligible = [
                capacity
                for capacity in capacities
                if capacity.devices.count >= count and _has_resources(capacity.node, extras.resources)
            ]
            if eligible:
                labels, devices = eligible[0].node.metadata.labels, eligible[0].devices
                resources = self._fair_share(eligible, count)
                memory = min(capacity.devices.memory_mib or 0 for capacity in eligible) * count
                instance_type = InstanceType(
                    name=f"{value}_{count}x",
                    value=value,
                    description=f"{count} x {name}",
                    default=count == 1,
                    gpu_count=count,
                    gpu_memory=f"{round(memory / 1024)}Gi" if memory else None,
                    system_memory=resources.get("memory"),
                    storage=resources.get("ephemeral-storage"),
                    driver_version=devices.driver,
                    cpu_arch=labels.get("kubernetes.io/arch"),
                    os=labels.get("kubernetes.io/os"),
                )
                selectors = list(
                    dict.fromkeys(capacity.devices.selector + self._opt_in_selector for capacity in eligible)
                )
                shape = InstanceShape(
                    instance_type, [capacity.devices for capacity in eligible], selectors, resources, extras
                )
                yield shape
                if name != CPU and not devices.is_shared and devices.claim_filter is None:
                    full_nodes = sum(capacity.devices.count == count for capacity in eligible)
                    yield from (_multi_node_shape(shape, nodes) for nodes in range(2, full_nodes + 1))

    def _fair_share(self, eligible: list[_NodeCapacity], count: int) -> dict[str, str]:
        """Return the CPU, memory and storage to give an instance that has `count` of a node's GPUs or cores.

        The amounts are proportional. For example, an instance with a quarter of a node's GPUs gets a quarter of its
        memory, not counting the part that the `node_reserve` option withholds. The requests of the pod's sidecar are
        then subtracted. If the `eligible` nodes differ in size, the smallest amount is used, so that the pod fits on
        any of them.

        If the sidecar would take half or more of the instance's share of a resource, the result omits that resource,
        which leaves it unlimited. The result is empty if the option `enforce_shares` is off.
        """
        resources = {}
        for resource, (scale, unit) in _DIVIDED_RESOURCES.items() if self._options.enforce_shares else ():
            overhead = float(parse_quantity(getattr(self._options.worker_resources.requests, resource, None)) or 0)
            remaining = min(allocatable(it.node, resource) * it.fraction for it in eligible) * count - overhead
            if remaining > overhead:
                resources[resource] = f"{int(remaining * scale)}{unit}"
        return resources


def _multi_node_shape(shape: InstanceShape, nodes: int) -> InstanceShape:
    """Return an instance type that consists of `nodes` whole nodes of the given single-node type.

    The GPU count is the total over all nodes. The other hardware fields, such as memory, still describe one node.
    """
    single_node = shape.type
    instance_type = single_node.changed(
        name=f"{single_node.name}.x{nodes}",
        description=f"{nodes} nodes of {single_node.description}",
        default=False,
        gpu_count=single_node.gpu_count * nodes,
    )
    return replace(shape, type=instance_type, nodes=nodes)


def _has_resources(node: Node, resources: Mapping[str, str]) -> bool:
    return all(allocatable(node, name) >= (parse_quantity(wanted) or 0) for name, wanted in resources.items())
