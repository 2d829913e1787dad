"""Derives a cluster's instance types from its nodes, with the resources that a pod of each type requests."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace

from lightkube.utils.quantity import parse_quantity

from fnplane_agent.gpus import CPU
from fnplane_agent.kubernetes.discovery import PRESENT, Selector, Stock, amount, stocks
from fnplane_core.kubernetes.objects import Node, ResourceSlice, Taint
from fnplane_core.kubernetes.options import Extras, PodOptions, Toleration
from fnplane_core.workloads import Gpu, InstanceType, Isolation

GPU_TAINT = Toleration(key="nvidia.com/gpu", operator="Exists", effect="NoSchedule")
ACCOUNT_LABEL = "nca-id"

_CHOSEN = "nvca.nvcf.nvidia.io/schedule"
_CONDITION = "node.kubernetes.io/"  # Taints that Kubernetes adds and removes as a node's state changes.
_SHARED = {"cpu": (1000, "m"), "memory": (2**-20, "Mi"), "ephemeral-storage": (2**-20, "Mi")}


@dataclass(frozen=True)
class Shape:
    """An instance type, with the node selectors and resource requests that its pods need."""

    type: InstanceType
    stocks: list[Stock]
    selectors: list[Selector]
    """Alternative label selectors. A pod's node must match at least one."""
    shares: dict[str, str]
    """The CPU, memory and ephemeral storage that a pod of this type gets."""
    extras: Extras
    nodes: int = 1
    """The number of nodes that one instance spans. Only a Helm chart can use more than one."""


@dataclass(frozen=True)
class _Holding:
    """One node's devices of one kind, and whether pods can be scheduled on them."""

    node: Node
    stock: Stock
    part: float
    """The fraction of the node's CPU, memory and storage that goes with each device."""
    is_open: bool
    """False for a node that is cordoned or down, and so adds no capacity.

    The node's instance types are still offered, so that deployments wait for it.
    """


class Catalog:
    """A snapshot of the instance types and GPU capacity that a cluster's nodes provide."""

    def __init__(
        self, nodes: Iterable[Node], slices: Iterable[ResourceSlice], attributes: Set[str], options: PodOptions
    ) -> None:
        self.shapes: dict[str, Shape] = {}
        self.usable_nodes: set[str] = set()
        self.unschedulable: Counter[str] = Counter()
        """The number of devices on nodes that cannot take pods now, keyed by GPU name."""
        self.gpu_nodes = self.unclassified_nodes = 0
        self._options = options
        self._exclusive = Isolation.HOST in attributes
        self._holdings: dict[str, list[_Holding]] = defaultdict(list)

        nodes, slices_of = list(nodes), defaultdict(list)
        for each in slices:
            slices_of[each.spec.node_name].append(each)
        chosen = [node for node in nodes if node.metadata.labels.get(_CHOSEN) == "true"]
        self._only: Selector = ((_CHOSEN, "true"),) if chosen else ()
        for node in chosen or nodes:
            self._add(node, stocks(node, slices_of[node.metadata.name], attributes))
        for name, holdings in self._holdings.items():
            # A pod requests a single resource name. If nodes expose one GPU model under several, use the name with the
            # most devices.
            ways = Counter(it.stock.resource for it in holdings for _ in range(it.stock.count if it.is_open else 1))
            holdings[:] = [it for it in holdings if it.stock.resource == max(ways, key=ways.__getitem__)]
            self.usable_nodes |= {it.node.metadata.name for it in holdings if it.is_open}
            self.shapes |= {shape.type.name: shape for shape in self._shapes(name, holdings)}

    def gpus(self, held_elsewhere: Mapping[str, list[int]]) -> list[Gpu]:
        """Return the capacity and instance types of each GPU model, for the cluster's heartbeat.

        `held_elsewhere` lists the GPU count of each instance on a node that adds no capacity, such as a cordoned one.
        The control plane subtracts those instances from the capacity, so their GPUs are added to it here.
        """
        return [
            Gpu(
                name=name,
                capacity=sum(it.stock.count for it in holdings) + sum(held),
                instance_types=[shape.type for shape in self.shapes.values() if shape.stocks[0].name == name],
                max_instances=len({it.node.metadata.name for it in holdings}) + len(held) if self._exclusive else None,
            )
            for name, known in sorted(self._holdings.items())
            for holdings, held in [([it for it in known if it.is_open], held_elsewhere.get(name, []))]
        ]

    def _add(self, node: Node, found: list[Stock]) -> None:
        found = [stock for stock in found if stock.count]
        if node.metadata.labels.get(PRESENT) == "true" or any(stock.name != CPU for stock in found):
            self.gpu_nodes += 1
            self.unclassified_nodes += not any(stock.is_usable for stock in found)
        if all(map(self._bears, node.spec.taints)):
            is_open = node.status.is_ready and not node.spec.unschedulable
            is_open &= not any(
                it.key.startswith(_CONDITION) and it.effect != "PreferNoSchedule" for it in node.spec.taints
            )
            for stock in found:
                part = (1 - self._options.node_reserve) / sum(it.count for it in found)
                self._holdings[stock.name].append(_Holding(node, stock, part, is_open and stock.is_usable))
                self.unschedulable[stock.name] += 0 if is_open else stock.count

    def _bears(self, taint: Taint) -> bool:
        """Return whether a node with this taint belongs in the catalog. Condition and account taints are accepted."""
        return (
            taint.effect == "PreferNoSchedule"
            or taint.key == ACCOUNT_LABEL
            or taint.key.startswith(_CONDITION)
            or any(
                it.key in ("", taint.key)
                and it.effect in ("", taint.effect)
                and (it.operator == "Exists" or it.value == taint.value)
                for it in (GPU_TAINT, *self._options.tolerations)
            )
        )

    def _shapes(self, name: str, holdings: list[_Holding]) -> Iterable[Shape]:
        """Yield the shapes of one GPU model: powers of two, whole nodes, and multiples of whole nodes."""
        sizes = {1 if it.stock.is_shared else it.stock.count for it in holdings}
        value = f"NCP.{CPU}" if name == CPU else f"NCP.GPU.{name}"
        for count in sorted(sizes | {2**power for power in range(max(sizes).bit_length())}):
            extras = self._options.instance_types.get(f"{value}_{count}x", Extras())
            able = [it for it in holdings if it.stock.count >= count and _has(it.node, extras.resources)]
            if able:
                labels, stock, shares = able[0].node.metadata.labels, able[0].stock, self._shares(able, count)
                memory = min(it.stock.memory_mib or 0 for it in able) * count
                kind = InstanceType(
                    name=f"{value}_{count}x",
                    value=value,
                    description=f"{count} x {name}",
                    default=count == 1,
                    gpu_count=count,
                    gpu_memory=f"{round(memory / 1024)}Gi" if memory else None,
                    system_memory=shares.get("memory"),
                    storage=shares.get("ephemeral-storage"),
                    driver_version=stock.driver,
                    cpu_arch=labels.get("kubernetes.io/arch"),
                    os=labels.get("kubernetes.io/os"),
                )
                selectors = list(dict.fromkeys(it.stock.selector + self._only for it in able))
                shape = Shape(kind, [it.stock for it in able], selectors, shares, extras)
                yield shape
                if name != CPU and not stock.is_shared and stock.claim_filter is None:
                    whole = sum(it.stock.count == count for it in able)
                    yield from (_spanning(shape, nodes) for nodes in range(2, whole + 1))

    def _shares(self, able: list[_Holding], count: int) -> dict[str, str]:
        """Return the CPU, memory and storage for `count` devices, sized to fit the smallest eligible node.

        The worker sidecar's requests are subtracted. A resource of which the sidecar would take most gets no limit.
        """
        shares = {}
        for resource, (scale, unit) in _SHARED.items() if self._options.enforce_shares else ():
            overhead = float(parse_quantity(getattr(self._options.worker_resources.requests, resource, None)) or 0)
            left = min(amount(it.node, resource) * it.part for it in able) * count - overhead
            if left > overhead:
                shares[resource] = f"{int(left * scale)}{unit}"
        return shares


def _spanning(shape: Shape, nodes: int) -> Shape:
    """Return a shape that spans several nodes. Its hardware fields still describe a single node."""
    one = shape.type
    kind = one.changed(
        name=f"{one.name}.x{nodes}",
        description=f"{nodes} nodes of {one.description}",
        default=False,
        gpu_count=one.gpu_count * nodes,
    )
    return replace(shape, type=kind, nodes=nodes)


def _has(node: Node, resources: Mapping[str, str]) -> bool:
    return all(amount(node, name) >= (parse_quantity(wanted) or 0) for name, wanted in resources.items())
