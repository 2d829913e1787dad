"""Table-driven tests of the Kubernetes runtime's logic, such as which GPUs a node offers and why a pod failed.

They need no cluster. tests/system/kubernetes tests the runtime on a real one.
"""

from datetime import timedelta

import pytest

from fnplane_agent.runtimes.kubernetes.pods import pod_status
from fnplane_agent.runtimes.kubernetes.specs.network import base_policies
from fnplane_kube.objects import Event, Pod, ResourceSlice
from fnplane_kube.options import NetworkOptions
from tests.support.kubernetes.objects import H100, NOW, catalog_of, meta, node


def offered(catalog):
    return {
        gpu.name: (gpu.capacity, [kind.gpu_count for kind in gpu.instance_types], shape.node_devices[0].resource)
        for gpu in catalog.gpus({})
        for shape in [catalog.shapes[gpu.instance_types[0].name]]
    }


MIXED = {"mig-1g.10gb.product": f"{H100}-MIG-1g.10gb"}
NO_CAPACITY = {"H100": (0, [1], "nvidia.com/gpu")}
OVERRIDE = {"nvca.nvcf.nvidia.io/gpu.product": "GH200"}


@pytest.mark.parametrize(
    ("candidate", "attributes", "expected"),
    [
        (node(resources={"gpu": 6}), [], {"H100": (6, [1, 2, 4, 6], "nvidia.com/gpu")}),
        (node(labels=OVERRIDE, resources={"gpu": 1}), [], {"GH200": (1, [1], "nvidia.com/gpu")}),
        (
            node(product="NVIDIA-H200-MIG-7g.141gb", resources={"gpu": 2}),
            [],
            {"H200-MIG-7g-141gb": (2, [1, 2], "nvidia.com/gpu")},
        ),
        (
            node(labels=MIXED, resources={"gpu": 1, "mig-1g.10gb": 3}),
            [],
            {"H100": (1, [1], "nvidia.com/gpu"), "H100-MIG-1g-10gb": (3, [1, 2, 3], "nvidia.com/mig-1g.10gb")},
        ),
        (node(product=f"{H100}-SHARED"), [], {"H100-SHARED": (8, [1], "nvidia.com/gpu")}),
        (node(resources={"gpu": 0, "gpu.shared": 8}), [], {"H100-SHARED": (8, [1], "nvidia.com/gpu.shared")}),
        (node(resources={"gpu.shared": 8}), ["TimeSlicingGPUEnabled"], {"H100": (8, [1], "nvidia.com/gpu.shared")}),
        (node(resources={"pgpu": 1}), ["PassthroughGPUEnabled"], {"H100": (1, [1], "nvidia.com/pgpu")}),
        (node(resources={"pgpu": 1}), ["KataRuntimeIsolation"], {}),
        (node(product=None, cpu="3900m"), [], {"CPU": (3, [1, 2, 3], None)}),
        (node(resources={"gpu": 0}), [], {}),
        (node(resources={"gpu": 0}, labels={"gpu.count": "1"}), [], NO_CAPACITY),
        (node(resources={"gpu": 1}, ready="Unknown"), [], NO_CAPACITY),
        (node(resources={"gpu": 1}, unschedulable=True), [], NO_CAPACITY),
        (
            node(resources={"gpu": 1}, taints=[{"key": "node.kubernetes.io/disk-pressure", "effect": "NoSchedule"}]),
            [],
            NO_CAPACITY,
        ),
        (node(taints=[{"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"}]), [], {}),
        (
            node(resources={"gpu": 1}, taints=[{"key": "nvidia.com/gpu", "value": "yes", "effect": "NoSchedule"}]),
            [],
            {"H100": (1, [1], "nvidia.com/gpu")},
        ),
    ],
)
def test_node_offers_the_expected_gpus(candidate, attributes, expected):
    assert offered(catalog_of(candidate, attributes=attributes)) == expected


def test_under_mps_each_replica_has_its_part_of_the_memory():
    mps = node(product=f"{H100}-SHARED", labels={"gpu.sharing-strategy": "mps", "gpu.replicas": "4"})
    assert catalog_of(mps).shapes["NCP.GPU.H100-SHARED_1x"].type.gpu_memory == "20Gi"


def test_resource_share_fits_the_smallest_node_with_enough_gpus():
    shapes = catalog_of(node("big", cpu="160"), node("small", resources={"gpu": 2}, cpu="10")).shapes
    assert [shapes[f"NCP.GPU.H100_{count}x"].resources["cpu"] for count in (1, 2, 4)] == ["4400m", "8900m", "71900m"]
    assert [name for name, shape in shapes.items() if shape.type.default] == ["NCP.GPU.H100_1x"]


def test_a_node_too_small_for_shares_still_offers_its_gpus():
    assert "cpu" not in catalog_of(node(resources={"gpu": 128}, cpu="4")).shapes["NCP.GPU.H100_1x"].resources
    assert catalog_of(node(), enforceShares=False).shapes["NCP.GPU.H100_1x"].resources == {}


def test_only_labelled_nodes_count_once_any_node_has_the_schedule_label():
    chosen = catalog_of(node("a"), node("b", labels={"nvca.nvcf.nvidia.io/schedule": "true"}))
    assert chosen.usable_nodes == {"b"}
    assert ("nvca.nvcf.nvidia.io/schedule", "true") in chosen.shapes["NCP.GPU.H100_1x"].selectors[0]


def test_instances_on_a_cordoned_node_take_no_room_from_the_others():
    (gpu,) = catalog_of(node("a"), node("b", unschedulable=True), attributes=["HostIsolation"]).gpus({"H100": [4]})
    assert (gpu.capacity, gpu.max_instances) == (12, 2)


def test_only_the_latest_slices_of_a_pool_count():
    def slice_of(generation, *devices):
        spec = {"nodeName": "n", "pool": {"name": "n", "generation": generation}, "devices": devices}
        return ResourceSlice.model_validate({"metadata": meta(), "spec": spec})

    def device(kind, **more):
        attributes = {"type": kind, "productName": "NVIDIA A30"} | ({"profile": "1g.6gb"} if kind == "mig" else {})
        return {"attributes": {name: {"string": value} for name, value in attributes.items()}} | more

    slices = [
        slice_of(1, device("gpu")),
        slice_of(2, device("gpu"), device("mig"), device("mig", consumesCounters=[1])),
    ]
    assert offered(catalog_of(node(product=None), slices=slices)) == {
        "A30": (1, [1], "gpu.nvidia.com"),
        "A30-MIG-1g-6gb": (1, [1], "mig.nvidia.com"),
    }


def container(name, **state):
    return {"name": name, "state": state}


UNSCHEDULABLE = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "0/3 nodes"}
PULL_UNAVAILABLE = container("task", waiting={"reason": "ErrImagePull", "message": "HEAD: 503 Service Unavailable"})
SIDECAR_EXITED = container("utils", terminated={"exitCode": 3, "message": "It was never healthy."})


@pytest.mark.parametrize(
    ("status", "seconds", "cause"),
    [
        ({"conditions": [UNSCHEDULABLE]}, 9, None),
        ({"conditions": [UNSCHEDULABLE]}, 10, "No node takes the pod: 0/3 nodes"),
        ({"containerStatuses": [container("inference", waiting={"reason": "ContainerCreating"})]}, 3600, None),
        ({"initContainerStatuses": [container("secrets", terminated={"exitCode": 0})]}, 0, None),
        ({"containerStatuses": [container("inference", terminated={"exitCode": 0})]}, 0, "function exited with code 0"),
        ({"containerStatuses": [SIDECAR_EXITED]}, 0, "It was never healthy."),
        (
            {"containerStatuses": [SIDECAR_EXITED, container("inference", terminated={"exitCode": 3})]},
            0,
            "function exited",
        ),
        ({"containerStatuses": [container("utils", waiting={"reason": "ErrImagePull"})]}, 0, "worker's image"),
        ({"containerStatuses": [PULL_UNAVAILABLE]}, 59, None),
        ({"containerStatuses": [PULL_UNAVAILABLE]}, 60, "503 Service Unavailable"),
        ({"phase": "Failed", "reason": "Evicted", "message": "The disk is full."}, 0, "(Evicted): The disk is full."),
    ],
)
def test_pod_status_maps_to_its_failure_cause(status, seconds, cause):
    pod = Pod.model_validate({"metadata": meta(), "status": status})
    failed = pod_status.find_failure(pod, None, NOW + timedelta(seconds=seconds), timedelta(seconds=10))
    assert cause in failed.cause if cause else failed is None


def test_persistent_mount_failure_fails_the_pod_unless_it_clears():
    def event(reason, seconds):
        fields = {"reason": reason, "message": "no such directory", "lastTimestamp": NOW + timedelta(seconds=seconds)}
        return Event.model_validate({"metadata": meta(), "involvedObject": {}} | fields)

    pod, later = Pod.model_validate({"metadata": meta()}), NOW + timedelta(seconds=90)
    blocker = pod_status.update_blocker(
        pod_status.update_blocker(None, event("FailedMount", 0)), event("FailedMount", 60)
    )
    assert "no such directory" in pod_status.find_failure(pod, blocker, later, timedelta(0)).cause
    assert pod_status.update_blocker(blocker, event("Pulling", 70)) is None


def test_closing_every_network_leaves_no_rule_that_allows_all():
    closed = base_policies(NetworkOptions(cluster_network_cidrs=["0.0.0.0/0", "::/0"]), [])
    (rule,) = (rule for policy in closed.values() for rule in policy.get("egress", ()))
    # Only DNS is left. A rule with no peers, or with the block 0.0.0.0/0, would allow everything.
    assert rule["to"] == [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "kube-system"}}}]
    assert {port["port"] for port in rule["ports"]} == {53}
