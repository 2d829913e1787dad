"""Tests of Helm charts whose instances span several nodes.

The Kubernetes API server and scheduler are real. The nodes are fakes, and so are the custom resource definitions that
add-ons such as NVIDIA's driver would install.
"""

import pytest

from tests.support.kubernetes.charts import (
    chart_namespaces,
    pod_template,
    register_chart_function,
    until_nothing_is_left,
    workload,
)
from tests.support.kubernetes.fake_nodes import A100, A100_LABELS, configure_agent, fake_nodes, until_offered
from tests.support.kubernetes.rig import IMAGE, until
from tests.support.plane import ok

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

NEVER_PULLED_IMAGE = "127.0.0.1:5000/model:1"
TWO_NODE_TYPE = A100 | {"instanceType": "NCP.GPU.A100_4x.x2"}
CLIQUE, INDEX = "nvidia.com/gpu.clique", "dra.nvcf.nvidia.io/required-nvlink-domain-index"
GROVE = {"group": "grove.io", "version": "v1alpha1", "kind": "PodCliqueSet"}
KINDS = [
    ("resource.nvidia.com", "v1beta1", "ComputeDomain", "computedomains", "Namespaced"),
    ("grove.io", "v1alpha1", "PodCliqueSet", "podcliquesets", "Namespaced"),
    ("grove.io", "v1alpha1", "ClusterTopologyBinding", "clustertopologybindings", "Cluster"),
    ("kai.scheduler", "v1alpha1", "Topology", "topologies", "Cluster"),
]


@pytest.fixture(scope="module", autouse=True)
def add_ons(shared_rig):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for group, version, kind, plural, scope in KINDS:
        versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
        spec = {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": versions}
        definition = {"kind": "CustomResourceDefinition", "metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        shared_rig.cluster.create({"apiVersion": "apiextensions.k8s.io/v1", **definition})
    yield
    shared_rig.override({})


def create_channel_template(rig, namespace):
    """Create the ResourceClaimTemplate that the pods of a multi-node chart need, but with no devices in it.

    On a real cluster, NVIDIA's driver creates this template for the chart's ComputeDomain object.
    """
    (domain,) = until(lambda: rig.cluster.get("computedomains", namespace=namespace))
    meta = {"name": domain["spec"]["channel"]["resourceClaimTemplate"]["name"], "namespace": namespace}
    claims = {"kind": "ResourceClaimTemplate", "metadata": meta, "spec": {"spec": {"devices": {}}}}
    rig.cluster.create({"apiVersion": "resource.k8s.io/v1", **claims})


def test_gang_stays_in_one_clique_on_dedicated_nodes(rig):
    configure_agent(rig, ["NVLinkOptimized", "HostIsolation"], schedulingTimeout="PT5M")
    pods = pod_template("front", NEVER_PULLED_IMAGE, gpus=2, metadata={"annotations": {INDEX: "0"}})
    function = register_chart_function(rig, workload("Deployment", "front", pods, replicas=4))
    with (
        fake_nodes(rig, "a1", "a2", labels=A100_LABELS | {CLIQUE: "a"}),
        fake_nodes(rig, "b1", "b2", labels=A100_LABELS | {CLIQUE: "b"}),
        fake_nodes(rig, "loose"),
    ):
        until_offered(rig, "A100", 20)
        ok(function.try_deploy(**TWO_NODE_TYPE))
        (namespace,) = until(lambda: chart_namespaces(rig, function))
        create_channel_template(rig, namespace)

        def placed():
            scheduled = [it for it in rig.cluster.get("pods", namespace=namespace) if "nodeName" in it["spec"]]
            return len(scheduled) == 4 and scheduled

        gang = until(placed)
        assert sorted(it["spec"]["nodeName"] for it in gang) in (["a1", "a1", "a2", "a2"], ["b1", "b1", "b2", "b2"])
        assert all(it["spec"]["containers"][0]["resources"]["claims"] == [{"name": "nvcf-cd-index-0"}] for it in gang)
        assert rig.view()["gpuUsage"]["A100"]["allocated"] == 8
    until_nothing_is_left(rig)  # The cleanup must finish although no kubelet confirms that the pods have ended.


def test_pods_carry_the_fields_that_kai_and_grove_need(rig):
    assert rig.command("cluster", "install", rig.handoff, "--image", IMAGE, *rig.allowed_hosts).returncode == 0
    assert rig.cluster.get("topologies", "nvcf-mnnvl-topology")["spec"]["levels"][0] == {"nodeLabel": CLIQUE}
    assert rig.cluster.get("clustertopologybindings")[0]["spec"]["levels"][0]["key"] == CLIQUE

    policy = {"name": "Default", "extraKubernetesTypes": [GROVE]}
    options = {"helmValidationPolicy": policy, "gpuProfiling": {"functionIds": ["*"]}}
    configure_agent(rig, gates=["KAIScheduler", "NvSnapCheckpointRestore"], **options)
    clique = {
        "name": "leader",
        "spec": {"replicas": 2, "podSpec": pod_template("front", NEVER_PULLED_IMAGE, gpus=4)["spec"]},
    }
    spec = {"template": {"cliques": [clique]}}
    gang = register_chart_function(
        rig, {"apiVersion": "grove.io/v1alpha1", "kind": GROVE["kind"], "metadata": {"name": "g"}, "spec": spec}
    )
    with fake_nodes(rig, "k1", "k2", "k3"):
        until_offered(rig, "A100", 12)
        container = rig.function(containerImage=NEVER_PULLED_IMAGE)
        ok(gang.try_deploy(**TWO_NODE_TYPE, helmValidationPolicy=policy))
        ok(container.try_deploy(**A100))
        (namespace,), (pod,) = until(lambda: chart_namespaces(rig, gang)), until(lambda: rig.pods(container))
        (applied,) = until(lambda: rig.cluster.get("podcliquesets", namespace=namespace))[0]["spec"]["template"][
            "cliques"
        ]
        for meta, pod_spec in ((applied, applied["spec"]["podSpec"]), (pod["metadata"], pod["spec"])):
            assert (pod_spec["schedulerName"], meta["labels"]["kai.scheduler/queue"]) == (
                "kai-scheduler",
                "default-queue",
            )
            assert meta["labels"]["nvidia-nsight-profile"] == "enabled"
            assert meta["annotations"]["nvsnap.io/checkpoint-on-warm"] == "true"
    until_nothing_is_left(rig)
