"""Table tests of how the agent rewrites a chart's objects and interprets their status."""

from datetime import timedelta
from uuid import uuid4

import pytest

from fnplane_agent.instances.base import StartFailed
from fnplane_agent.instances.identity import ClusterLocation
from fnplane_agent.runtimes.kubernetes.charts import status
from fnplane_agent.runtimes.kubernetes.charts.release import ChartRelease
from fnplane_agent.runtimes.kubernetes.charts.rewrite import rewrite_objects
from fnplane_agent.runtimes.kubernetes.settings import KubernetesSettings
from fnplane_agent.runtimes.kubernetes.specs.plan import PREFERRED_AFFINITY, REQUIRED_AFFINITY, plan_class
from fnplane_contracts.agents import Assignment
from fnplane_kube.objects import Event, Pod, Secret
from tests.support.kubernetes.objects import NOW, catalog_of, meta, node

VERSION = uuid4()


def plan(kind="NCP.GPU.H100_8x.x2", attributes=(), launch=(), nodes=(), **options):
    shape = catalog_of(*nodes or (node("a"), node("b")), **options).shapes[kind]
    ids = {"account": "team", "functionId": VERSION, "versionId": VERSION, "functionName": "f"}
    health = {"uri": "/", "port": 8000, "timeout": "PT1S", "expectedStatus": 200}
    ids |= {} if "task" in launch else {"port": 8000, "health": health}
    launch = ids | {"image": "", "chart": {"url": "oci://a/b:1"}, "drainTimeout": "PT10S"} | dict(launch)
    hardware = {"gpu": "H100", "gpuCount": shape.type.gpu_count, "instanceType": kind}
    assignment = Assignment.model_validate({"instanceId": "i", "state": "PENDING", "launch": launch} | hardware)
    settings = KubernetesSettings(cluster_id=uuid4(), cluster_token_file="t", worker_image="w", pods=options)
    return plan_class(assignment.launch)(assignment, ClusterLocation(), shape, set(attributes), settings, {})


def pod(name="p", container=(), metadata=(), **spec):
    containers = [{"name": "main", "image": "a"} | dict(container)]
    return {"kind": "Pod", "metadata": {"name": name} | dict(metadata), "spec": {"containers": containers} | spec}


def clique(source_pod):
    return {"kind": "PodClique", "metadata": {"name": "c"}, "spec": {"podSpec": source_pod["spec"]}}


def test_whole_nodes_of_one_size_make_types_that_span_them():
    shapes = catalog_of(node("a"), node("b"), node("c"), node("small", resources={"gpu": 4})).shapes
    spanning = {name: it.type.gpu_count for name, it in shapes.items() if it.nodes > 1}
    assert spanning == {"NCP.GPU.H100_8x.x2": 16, "NCP.GPU.H100_8x.x3": 24}


def test_chart_cannot_set_its_ids_or_namespace_or_bypass_the_scheduler():
    original = pod(
        container={"env": [{"name": "NVCF_NCA_ID", "value": "x"}, {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]},
        metadata={
            "namespace": "nvcf-backend",
            "finalizers": ["for/ever"],
            "labels": {"nca-id": "x", "app": "a"},
            "annotations": {"nvsnap.io/restore-from": "theirs"},
        },
        nodeName="n",
        schedulerName="lax",
        tolerations=[{"operator": "Exists"}],
        affinity={
            "nodeAffinity": {REQUIRED_AFFINITY: {"nodeSelectorTerms": [{"matchExpressions": [{"key": "zone"}]}]}}
        },
    )
    (result,) = rewrite_objects(plan(attributes=["AccountIsolation"]), [original], ["pull"])
    fields, spec = result["metadata"], result["spec"]
    assert (fields["namespace"], fields["annotations"], "finalizers" in fields) == ("sr-i", {}, False)
    assert fields["labels"].items() >= {"nca-id": "nca-team-nca", "fnplane/instance": "i", "app": "a"}.items()
    assert not {"nodeName", "schedulerName"} & spec.keys()
    assert all(it["key"] for it in spec["tolerations"])
    (term,) = spec["affinity"]["nodeAffinity"][REQUIRED_AFFINITY]["nodeSelectorTerms"]
    assert {"zone", "nvidia.com/gpu.product"} <= {it["key"] for it in term["matchExpressions"]}
    assert (
        spec["affinity"]["podAntiAffinity"][REQUIRED_AFFINITY][0]["labelSelector"]["matchExpressions"][0]["key"]
        == "nca-id"
    )
    env = [(it["name"], it["value"]) for it in spec["containers"][0]["env"]]
    assert len(dict(env)) == len(env)
    assert {("NVCF_NCA_ID", "team"), ("NVIDIA_VISIBLE_DEVICES", "void")} <= set(env)
    assert (spec["imagePullSecrets"], spec["terminationGracePeriodSeconds"]) == ([{"name": "pull"}], 12)


def test_python_is_unbuffered_unless_the_chart_says_otherwise():
    for source, value in [([], "1"), ([{"name": "PYTHONUNBUFFERED", "value": "0"}], "0")]:
        (result,) = rewrite_objects(plan(), [pod(container={"env": source})], [])
        assert [it["value"] for it in result["spec"]["containers"][0]["env"] if it["name"] == "PYTHONUNBUFFERED"] == [
            value
        ]


def test_a_chart_reaches_neither_more_gpus_nor_other_namespaces_nor_another_queue():
    sources = [{"configMapRef": {"name": "c"}}, {"configMapRef": {"name": "c"}, "prefix": "NVIDIA_"}]
    everywhere = {"topologyKey": "kubernetes.io/os", "namespaceSelector": {}, "namespaces": ["nvcf-backend"]}
    original = pod(container={"envFrom": sources}, affinity={"podAntiAffinity": {REQUIRED_AFFINITY: [everywhere]}})
    data = {"NVIDIA_VISIBLE_DEVICES": "all", "VISIBLE_DEVICES": "all", "A": "1"}
    owner = {
        "kind": "StatefulSet",
        "metadata": {"name": "s", "labels": {"kai.scheduler/queue": "vip", "priorityClassName": "top"}},
        "spec": {"template": original, "volumeClaimTemplates": [{"metadata": {"finalizers": ["for/ever"]}}]},
    }
    config, result = rewrite_objects(
        plan(), [{"kind": "ConfigMap", "metadata": {"name": "c"}, "data": data}, owner], []
    )
    spec = result["spec"]["template"]["spec"]
    assert (config["data"], result["metadata"]["labels"]) == ({"A": "1"}, {})
    assert spec["affinity"]["podAntiAffinity"][REQUIRED_AFFINITY] == [{"topologyKey": "kubernetes.io/os"}]
    assert result["spec"]["volumeClaimTemplates"][0]["metadata"] == {}
    assert spec["securityContext"] == {"seccompProfile": {"type": "RuntimeDefault"}}


def test_gpu_requests_use_the_resource_name_of_the_instance_type():
    shared = node(resources={"gpu.shared": 4})
    requesting_pod = pod(container={"resources": {"limits": {"nvidia.com/gpu": 1}, "requests": None}})
    (result,) = rewrite_objects(plan("NCP.GPU.H100-SHARED_1x", nodes=[shared]), [requesting_pod], [])
    assert result["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu.shared": 1}


def test_pods_only_prefer_one_clique_unless_they_name_an_index():
    indexed = pod("b", metadata={"annotations": {"dra.nvcf.nvidia.io/required-nvlink-domain-index": "1"}})
    domain, loose, bound = rewrite_objects(plan(attributes=["NVLinkOptimized"]), [pod(), indexed], [])
    assert domain["kind"] == "ComputeDomain"
    assert loose["spec"]["affinity"]["podAffinity"][PREFERRED_AFFINITY][-1]["weight"] == 100
    assert not loose["spec"]["affinity"]["podAffinity"][REQUIRED_AFFINITY]
    assert bound["spec"]["affinity"]["podAffinity"][REQUIRED_AFFINITY][0]["topologyKey"] == "nvidia.com/gpu.clique"


def test_a_version_with_a_checkpoint_is_restored_from_it():
    (result,) = rewrite_objects(plan(checkpoints=True, restoreFrom={VERSION: "abc"}), [pod()], [])
    assert result["metadata"]["annotations"] == {"nvsnap.io/restore-from": "abc"}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"kind": "Secret", "metadata": {"name": "fnplane-secrets"}}, "reserved"),
        ({"kind": "ConfigMap", "metadata": {"name": "../x"}}, "not valid"),
        ({"kind": "NetworkPolicy", "metadata": {"name": "open"}}, "for the cluster to set"),
        (pod(container={"volumeMounts": [{"name": "fnplane-private"}]}), "reserved"),
        ({"kind": "Service", "metadata": {"name": "s"}, "spec": {"externalIPs": ["10.0.0.1"]}}, "externalIPs"),
        (
            clique(pod(volumes=[{"name": "root", "hostPath": {"path": "/"}}])),
            "PodClique c has a volume of type hostPath",
        ),
        (clique(pod(container={"securityContext": {"privileged": True}})), "a privileged container"),
        (pod(container={"securityContext": {"capabilities": {"add": ["cap_sys_module"]}}}), "capability SYS_MODULE"),
        (pod(container={"securityContext": {"capabilities": {"add": ["ALL"]}}}), "capability ALL"),
        (pod(securityContext={"seccompProfile": {"type": "Unconfined"}}), "Unconfined seccompProfile"),
        (pod(container={"readinessProbe": {"httpGet": {"host": "10.0.0.1"}, "periodSeconds": 1}}), "names a host"),
        (pod(container={"lifecycle": {"postStart": {"tcpSocket": {"host": "a"}}}}), "names a host"),
        (pod(volumes=[{"name": "v", "secret": {"secretName": "fnplane-pull-0"}}]), "reserved"),
        ({"kind": "PersistentVolumeClaim", "metadata": {"name": "c"}, "spec": {"volumeName": "v"}}, "another's"),
        (clique(pod(hostNetwork=True)), "hostNetwork"),
        (pod(container={"env": "A=1"}), "Pod p has a pod specification that is not well formed"),
        (pod(container={"resources": {"limits": {"nvidia.com/gpu": "many"}}}), "not well formed"),
    ],
)
def test_unsafe_or_malformed_object_is_refused(source, message):
    with pytest.raises(StartFailed, match=message):
        rewrite_objects(plan(), [source], [])


def test_the_workload_config_is_read_and_not_applied():
    flags = {"config.yaml": "featureFlags:\r\n  StatusByWorkerReadiness: true\r\n"}
    release = ChartRelease.from_objects(
        [pod(), {"kind": "ConfigMap", "metadata": {"name": "nvcf-workload-config"}, "data": flags}]
    )
    assert (release.objects, release.by_worker) == ([pod()], True)
    assert ChartRelease.from_secret(Secret.model_validate(release.to_secret(meta()))) == release


def crashing(restarts):
    states = {"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": {"terminated": {"exitCode": 3}}}
    return {"containerStatuses": [{"name": "main", "restartCount": restarts} | states]}


def unschedulable(message):
    return {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}]}


@pytest.mark.parametrize(
    ("state", "owners", "cause"),
    [
        (crashing(1), [], None),
        (crashing(3), [], "The container main of Pod x keeps ending, last with code 3."),
        ({"phase": "Failed", "reason": "Evicted", "message": "Disk."}, [], "Kubernetes ended Pod x (Evicted): Disk."),
        ({"phase": "Failed", "reason": "Evicted"}, [{"uid": "1"}], None),
        (unschedulable("Full."), [], "Pod x: No node takes the pod: Full."),
        (unschedulable("pod has unbound immediate PersistentVolumeClaims"), [], None),
    ],
)
def test_pod_status_decides_whether_the_instance_fails(state, owners, cause):
    source = Pod.model_validate({"metadata": meta(ownerReferences=owners), "status": state})
    pod_failure = status.find_pod_failure([source], {}, NOW + timedelta(seconds=30), timedelta(seconds=10))
    assert (pod_failure and pod_failure.failure.cause) == cause


@pytest.mark.parametrize(("lasted", "age", "ends"), [(0, 11, False), (10, 11, True), (10, 600, False)])
def test_only_a_persistent_create_failure_ends_an_instance(lasted, age, ends):
    fields = {"involvedObject": {"name": "p-abc"}, "lastTimestamp": NOW + timedelta(seconds=lasted)}
    event = Event.model_validate({"metadata": meta(), "reason": "FailedCreate"} | fields)
    assert bool(status.find_creation_failure([event], [pod()], NOW + timedelta(seconds=age))) is ends
