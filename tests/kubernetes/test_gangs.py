"""Tests of charts that span nodes.

The API server and the scheduler are real. The nodes and the add-ons' resource definitions are fakes.
"""

import pytest

from tests.e2e.plane import ok
from tests.kubernetes.charts import function_of, namespaces, template, until_nothing_is_left, workload
from tests.kubernetes.rig import IMAGE, until
from tests.kubernetes.test_scheduling import A100, A100_LABELS, configure, nodes, until_offered

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

UNPULLED = "127.0.0.1:5000/model:1"
PAIR = A100 | {"instanceType": "NCP.GPU.A100_4x.x2"}
CLIQUE, INDEX = "nvidia.com/gpu.clique", "dra.nvcf.nvidia.io/required-nvlink-domain-index"
GROVE = {"group": "grove.io", "version": "v1alpha1", "kind": "PodCliqueSet"}
KINDS = [
    ("resource.nvidia.com", "v1beta1", "ComputeDomain", "computedomains", "Namespaced"),
    ("grove.io", "v1alpha1", "PodCliqueSet", "podcliquesets", "Namespaced"),
    ("grove.io", "v1alpha1", "ClusterTopologyBinding", "clustertopologybindings", "Cluster"),
    ("kai.scheduler", "v1alpha1", "Topology", "topologies", "Cluster"),
]


@pytest.fixture(scope="module", autouse=True)
def add_ons(joined):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for group, version, kind, plural, scope in KINDS:
        versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
        spec = {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": versions}
        definition = {"kind": "CustomResourceDefinition", "metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        joined.cluster.create({"apiVersion": "apiextensions.k8s.io/v1", **definition})
    yield
    joined.override({})


def hand_out_channels(rig, home):
    """Create the ResourceClaimTemplate that a ComputeDomain's controller would create, but with no devices."""
    (domain,) = until(lambda: rig.cluster.get("computedomains", namespace=home))
    meta = {"name": domain["spec"]["channel"]["resourceClaimTemplate"]["name"], "namespace": home}
    claims = {"kind": "ResourceClaimTemplate", "metadata": meta, "spec": {"spec": {"devices": {}}}}
    rig.cluster.create({"apiVersion": "resource.k8s.io/v1", **claims})


def test_a_gang_keeps_to_one_clique_and_to_nodes_of_its_own(rig):
    configure(rig, ["NVLinkOptimized", "HostIsolation"], schedulingTimeout="PT5M")
    pods = template("front", UNPULLED, gpus=2, metadata={"annotations": {INDEX: "0"}})
    function = function_of(rig, workload("Deployment", "front", pods, replicas=4))
    with (
        nodes(rig, "a1", "a2", labels=A100_LABELS | {CLIQUE: "a"}),
        nodes(rig, "b1", "b2", labels=A100_LABELS | {CLIQUE: "b"}),
        nodes(rig, "loose"),
    ):
        until_offered(rig, "A100", 20)
        ok(function.try_deploy(**PAIR))
        (home,) = until(lambda: namespaces(rig, function))
        hand_out_channels(rig, home)

        def placed():
            found = [it for it in rig.cluster.get("pods", namespace=home) if "nodeName" in it["spec"]]
            return len(found) == 4 and found

        gang = until(placed)
        assert sorted(it["spec"]["nodeName"] for it in gang) in (["a1", "a1", "a2", "a2"], ["b1", "b1", "b2", "b2"])
        assert all(it["spec"]["containers"][0]["resources"]["claims"] == [{"name": "nvcf-cd-index-0"}] for it in gang)
        assert rig.view()["gpuUsage"]["A100"]["allocated"] == 8
    until_nothing_is_left(rig)  # The cleanup must finish although no kubelet confirms that the pods have ended.


def test_kai_and_grove_are_given_what_they_read(rig):
    assert rig.command("cluster", "install", rig.handoff, "--image", IMAGE, *rig.allowed_hosts).returncode == 0
    assert rig.cluster.get("topologies", "nvcf-mnnvl-topology")["spec"]["levels"][0] == {"nodeLabel": CLIQUE}
    assert rig.cluster.get("clustertopologybindings")[0]["spec"]["levels"][0]["key"] == CLIQUE

    policy = {"name": "Default", "extraKubernetesTypes": [GROVE]}
    switches = {"helmValidationPolicy": policy, "gpuProfiling": {"functionIds": ["*"]}}
    configure(rig, gates=["KAIScheduler", "NvSnapCheckpointRestore"], **switches)
    clique = {"name": "leader", "spec": {"replicas": 2, "podSpec": template("front", UNPULLED, gpus=4)["spec"]}}
    spec = {"template": {"cliques": [clique]}}
    gang = function_of(
        rig, {"apiVersion": "grove.io/v1alpha1", "kind": GROVE["kind"], "metadata": {"name": "g"}, "spec": spec}
    )
    with nodes(rig, "k1", "k2", "k3"):
        until_offered(rig, "A100", 12)
        container = rig.function(containerImage=UNPULLED)
        ok(gang.try_deploy(**PAIR, helmValidationPolicy=policy))
        ok(container.try_deploy(**A100))
        (home,), (pod,) = until(lambda: namespaces(rig, gang)), until(lambda: rig.pods(container))
        (applied,) = until(lambda: rig.cluster.get("podcliquesets", namespace=home))[0]["spec"]["template"]["cliques"]
        for meta, pod_spec in ((applied, applied["spec"]["podSpec"]), (pod["metadata"], pod["spec"])):
            assert (pod_spec["schedulerName"], meta["labels"]["kai.scheduler/queue"]) == (
                "kai-scheduler",
                "default-queue",
            )
            assert meta["labels"]["nvidia-nsight-profile"] == "enabled"
            assert meta["annotations"]["nvsnap.io/checkpoint-on-warm"] == "true"
    until_nothing_is_left(rig)
