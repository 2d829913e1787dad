"""Table tests of the Kubernetes runtime's rules. tests/system/kubernetes tests them on a real cluster."""

from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest

from fnplane.cluster.handoff import Handoff
from fnplane_agent.kubernetes import verdict
from fnplane_agent.kubernetes.catalog import Catalog
from fnplane_agent.kubernetes.network import policies
from fnplane_core.errors import Invalid, Misconfigured
from fnplane_core.kubernetes.objects import Event, Node, Pod, ResourceSlice
from fnplane_core.kubernetes.options import NetworkOptions, PodOptions
from fnplane_operator.backend import effective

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


def catalog(*nodes, slices=(), attributes=(), **options):
    return Catalog(nodes, slices, set(attributes), PodOptions.model_validate(options))


def offered(catalog):
    return {
        gpu.name: (gpu.capacity, [kind.gpu_count for kind in gpu.instance_types], shape.stocks[0].resource)
        for gpu in catalog.gpus({})
        for shape in [catalog.shapes[gpu.instance_types[0].name]]
    }


MIXED = {"mig-1g.10gb.product": f"{H100}-MIG-1g.10gb"}
CLOSED = {"H100": (0, [1], "nvidia.com/gpu")}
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
        (node(resources={"gpu": 0}, labels={"gpu.count": "1"}), [], CLOSED),
        (node(resources={"gpu": 1}, ready="Unknown"), [], CLOSED),
        (node(resources={"gpu": 1}, unschedulable=True), [], CLOSED),
        (
            node(resources={"gpu": 1}, taints=[{"key": "node.kubernetes.io/disk-pressure", "effect": "NoSchedule"}]),
            [],
            CLOSED,
        ),
        (node(taints=[{"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"}]), [], {}),
        (
            node(resources={"gpu": 1}, taints=[{"key": "nvidia.com/gpu", "value": "yes", "effect": "NoSchedule"}]),
            [],
            {"H100": (1, [1], "nvidia.com/gpu")},
        ),
    ],
)
def test_what_a_node_offers(candidate, attributes, expected):
    assert offered(catalog(candidate, attributes=attributes)) == expected


def test_under_mps_each_replica_has_its_part_of_the_memory():
    mps = node(product=f"{H100}-SHARED", labels={"gpu.sharing-strategy": "mps", "gpu.replicas": "4"})
    assert catalog(mps).shapes["NCP.GPU.H100-SHARED_1x"].type.gpu_memory == "20Gi"


def test_a_share_fits_the_least_node_that_has_the_gpus_for_it():
    shapes = catalog(node("big", cpu="160"), node("small", resources={"gpu": 2}, cpu="10")).shapes
    assert [shapes[f"NCP.GPU.H100_{count}x"].shares["cpu"] for count in (1, 2, 4)] == ["4400m", "8900m", "71900m"]
    assert [name for name, shape in shapes.items() if shape.type.default] == ["NCP.GPU.H100_1x"]


def test_a_node_too_small_for_shares_still_offers_its_gpus():
    assert "cpu" not in catalog(node(resources={"gpu": 128}, cpu="4")).shapes["NCP.GPU.H100_1x"].shares
    assert catalog(node(), enforceShares=False).shapes["NCP.GPU.H100_1x"].shares == {}


def test_once_a_node_is_chosen_only_chosen_nodes_count():
    chosen = catalog(node("a"), node("b", labels={"nvca.nvcf.nvidia.io/schedule": "true"}))
    assert chosen.usable_nodes == {"b"}
    assert ("nvca.nvcf.nvidia.io/schedule", "true") in chosen.shapes["NCP.GPU.H100_1x"].selectors[0]


def test_instances_on_a_cordoned_node_take_no_room_from_the_others():
    (gpu,) = catalog(node("a"), node("b", unschedulable=True), attributes=["HostIsolation"]).gpus({"H100": [4]})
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
    assert offered(catalog(node(product=None), slices=slices)) == {
        "A30": (1, [1], "gpu.nvidia.com"),
        "A30-MIG-1g-6gb": (1, [1], "mig.nvidia.com"),
    }


def container(name, **state):
    return {"name": name, "state": state}


UNSCHEDULABLE = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "0/3 nodes"}
UNREACHED = container("task", waiting={"reason": "ErrImagePull", "message": "HEAD: 503 Service Unavailable"})
GAVE_UP = container("utils", terminated={"exitCode": 3, "message": "It was never healthy."})


@pytest.mark.parametrize(
    ("status", "seconds", "cause"),
    [
        ({"conditions": [UNSCHEDULABLE]}, 9, None),
        ({"conditions": [UNSCHEDULABLE]}, 10, "No node takes the pod: 0/3 nodes"),
        ({"containerStatuses": [container("inference", waiting={"reason": "ContainerCreating"})]}, 3600, None),
        ({"initContainerStatuses": [container("secrets", terminated={"exitCode": 0})]}, 0, None),
        ({"containerStatuses": [container("inference", terminated={"exitCode": 0})]}, 0, "function exited with code 0"),
        ({"containerStatuses": [GAVE_UP]}, 0, "It was never healthy."),
        ({"containerStatuses": [GAVE_UP, container("inference", terminated={"exitCode": 3})]}, 0, "function exited"),
        ({"containerStatuses": [container("utils", waiting={"reason": "ErrImagePull"})]}, 0, "worker's image"),
        ({"containerStatuses": [UNREACHED]}, 59, None),
        ({"containerStatuses": [UNREACHED]}, 60, "503 Service Unavailable"),
        ({"phase": "Failed", "reason": "Evicted", "message": "The disk is full."}, 0, "(Evicted): The disk is full."),
    ],
)
def test_when_a_pod_has_failed(status, seconds, cause):
    pod = Pod.model_validate({"metadata": meta(), "status": status})
    failed = verdict.failure(pod, None, NOW + timedelta(seconds=seconds), timedelta(seconds=10))
    assert cause in failed.cause if cause else failed is None


def test_a_mount_that_keeps_failing_fails_the_pod_unless_it_mends():
    def event(reason, seconds):
        fields = {"reason": reason, "message": "no such directory", "lastTimestamp": NOW + timedelta(seconds=seconds)}
        return Event.model_validate({"metadata": meta(), "involvedObject": {}} | fields)

    pod, later = Pod.model_validate({"metadata": meta()}), NOW + timedelta(seconds=90)
    snag = verdict.snag_after(verdict.snag_after(None, event("FailedMount", 0)), event("FailedMount", 60))
    assert "no such directory" in verdict.failure(pod, snag, later, timedelta(0)).cause
    assert verdict.snag_after(snag, event("Pulling", 70)) is None


def test_closing_every_network_leaves_no_rule_that_allows_all():
    closed = policies(NetworkOptions(cluster_network_cidrs=["0.0.0.0/0", "::/0"]), [])
    assert all(rule["to"] for policy in closed.values() for rule in policy.get("egress", ()))


SPEC = {
    "version": "1",
    "nvcaImageConfig": {"repository": "r"},
    "clusterConfig": {"clusterID": str(uuid4())},
    "icmsConfig": {"icmsServiceURL": "https://plane"},
    "agentConfig": {"natsURL": "tls://bus"},
}


def test_overrides_are_laid_over_the_rest():
    gates = ["CordonMaintenance", "-EnforceContainerFunctionResourceLimits", "-KAIScheduler"]
    overrides = {"agentConfig": {"workerDegradationPeriod": "1h30m"}, "featureGate": {"values": gates}, "version": "2"}
    spec = effective(SPEC | {"overrides": overrides})
    assert (spec.image, spec.maintenance, spec.pods.enforce_shares) == ("r:2", "cordon", False)
    assert (spec.agent_config.nats_url, spec.agent_config.worker_degradation_period.seconds) == ("tls://bus", 5400)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"featureGate": {"values": ["CordonMaintenanse"]}}, "spec.featureGate.values: CordonMaintenanse is not one"),
        ({"agentConfig": {"natsUrl": "tls://bus"}}, "spec.agentConfig.natsUrl"),
        ({"agentConfig": {"volumes": [{"name": "a", "accounts": ["*"]}]}}, "either a hostPath or a claim"),
        ({"agentConfig": {"workload": {"workerResources": {"requests": {"cpu": "1 core"}}}}}, "must be a quantity"),
        (
            {"agentConfig": {"workload": {"workerResources": {"requests": {"memory": "2Gi"}}}}},
            "more than limits.memory",
        ),
        ({"agentConfig": {"workload": {"tolerations": [{"value": "a"}]}}}, "tolerations.0: a toleration has a key"),
        ({"agentConfig": {"workload": {"instanceTypes": {"H100_8x": {}}}}}, "instanceTypes.H100_8x"),
        (["version"], "spec"),
    ],
)
def test_a_specification_is_refused_by_field(overrides, message):
    with pytest.raises(Invalid, match=message):
        effective(SPEC | {"overrides": overrides})


HANDOFF = f"""clusterID: {uuid4()}
clusterGroupID: {uuid4()}
ncaID: 0123
region: no
selfManaged:
  identitySource: psat
  icmsServiceURL: https://plane
  natsURL: ""
  natsHostOverride: ""
  revalServiceURL: https://reval
"""


def test_a_handoff_file_is_read_as_people_save_it(tmp_path):
    (tmp_path / "a").write_bytes(HANDOFF.replace("\n", "\r\n").encode("utf-8-sig"))
    spec = effective(SPEC | Handoff.read(tmp_path / "a").backend_spec())
    assert (spec.account_config.nca_id, spec.cluster_config.region, spec.agent_config.nats_url) == ("0123", "no", None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "its content"),
        ("a: [", "is not YAML.*line 1"),
        (HANDOFF.replace("clusterID", "clusterId"), "clusterID: Field required"),
        (HANDOFF.replace("psat", "spire"), "selfManaged.identitySource"),
        (HANDOFF.replace('natsHostOverride: ""', "natsHostOverride: bus"), "natsHostOverride: is not supported"),
    ],
)
def test_a_bad_handoff_file_is_refused_by_field(tmp_path, text, message):
    (tmp_path / "a").write_text(text)
    with pytest.raises(Misconfigured, match=message):
        Handoff.read(tmp_path / "a")
