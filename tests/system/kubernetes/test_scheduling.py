"""Tests of where the real scheduler puts pods, and of the agent's options for pods.

Most tests add fake nodes, which have no kubelet. A pod can be placed on such a node, but never starts there.
"""

from collections import Counter

import pytest

from tests.support.kubernetes.fake_nodes import A100, A100_LABELS, configure_agent, fake_nodes, until_offered
from tests.support.kubernetes.rig import H100, until
from tests.support.plane import Plane, bearer, ok

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


def until_placed(rig, function, count):
    def placed():
        pods = [pod for pod in rig.pods(function) if "nodeName" in pod["spec"]]
        return len(pods) == count and pods

    return until(placed)


def occupy_node(rig, namespace, node, labels):
    """Create a namespace, and in it a pod with these labels that is bound to `node`.

    The pod stands in for another instance that already occupies the node.
    """
    rig.cluster.kubectl("create", "namespace", namespace)
    until(lambda: rig.cluster.get("serviceaccounts", namespace=namespace))
    spec = {"nodeName": node, "containers": [{"name": "a", "image": "a"}]}
    metadata = {"name": "stranger", "namespace": namespace, "labels": labels}
    rig.cluster.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})


def test_host_isolation_gives_each_instance_a_node_of_its_own(rig):
    configure_agent(rig, ["HostIsolation"])
    with fake_nodes(rig, "h1", "h2", "h3"):
        occupy_node(rig, "other-instance", "h3", {"fnplane/instance": "other"})
        until_offered(rig, "A100", 12)
        pair = rig.function()
        ok(pair.try_deploy(**A100, minInstances=2, maxInstances=2, attributes=["HostIsolation"]))
        assert {pod["spec"]["nodeName"] for pod in until_placed(rig, pair, 2)} == {"h1", "h2"}

        third = rig.function().deploy("DEPLOYING", **A100)
        error = until(lambda: "No node" in (current := third.health_error()) and current)
        assert third.deployment()["functionStatus"] == "DEPLOYING"
        assert "3 node(s) didn't match pod anti-affinity rules" in error


def test_account_isolation_keeps_accounts_off_each_others_nodes(rig):
    configure_agent(rig, ["AccountIsolation"])
    path = f"/v1/accounts/nvcf-default/clusters/{rig.view()['clusterId']}"
    ok(rig.plane.http.put(path, json=rig.view() | {"authorizedNCAIds": ["team-b"], "gpus": []}))
    key = rig.plane.key("register_function", "deploy_function", "delete_function", account="team-b")["value"]
    team_b = Plane(rig.plane.url, rig.directory, bootstrap_secret=rig.bootstrap_secret, verify=rig.trust)
    team_b.http.headers.update(bearer(key))
    with fake_nodes(rig, "a1", "a2", "a3"):
        occupy_node(rig, "other-account", "a3", {"nca-id": "nca-team-c-nca"})
        until_offered(rig, "A100", 12)
        other_function, own_function = (
            team_b.register({"name": "b", "inferenceUrl": "/", "containerImage": "b"}),
            rig.function(),
        )
        ok(other_function.try_deploy(**A100))
        (other_pod,) = until_placed(rig, other_function, 1)
        ok(own_function.try_deploy(**A100, minInstances=5, maxInstances=5))
        (free,) = {"a1", "a2"} - {other_pod["spec"]["nodeName"]}
        assert Counter(pod["spec"]["nodeName"] for pod in until_placed(rig, own_function, 4)) == {free: 4}
        assert "anti-affinity" in until(own_function.health_error)
        team_b.clear()
    team_b.close()


def test_kata_runs_on_passthrough_nodes_in_its_runtime_class(rig):
    configure_agent(rig, ["KataRuntimeIsolation"])
    kata = {"metadata": {"name": "kata-qemu-nvidia-gpu"}, "handler": "kata"}
    rig.cluster.create({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", **kata})
    labels = A100_LABELS | {"nvidia.com/gpu.workload.config": "vm-passthrough"}
    with fake_nodes(rig, "vm", labels=labels, resources={"nvidia.com/pgpu": "2"}), fake_nodes(rig, "plain"):
        until_offered(rig, "A100", 2)
        function = rig.function()
        ok(function.try_deploy(**A100))
        (pod,) = until_placed(rig, function, 1)
        assert (pod["spec"]["nodeName"], pod["spec"]["runtimeClassName"]) == ("vm", "kata-qemu-nvidia-gpu")
        assert pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/pgpu"] == "1"


class TestWithOptions:
    """Tests that share one agent configuration, because each change of it restarts the agent."""

    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def options(shared_rig):
        weights = shared_rig.directory / "weights"
        weights.mkdir()
        (weights / "model.bin").write_text("tensors")
        volumes = [
            {"name": "weights", "hostPath": str(weights), "accounts": ["nvcf-default"]},
            {"name": "claimed", "claim": "models", "accounts": ["*"], "writable": True},
            {"name": "private", "hostPath": str(weights), "accounts": ["team-b"]},
        ]
        source = {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(weights)}, "accessModes": ["ReadWriteMany"]}
        shared_rig.cluster.create(
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "models"}, "spec": source}
        )
        claim = {
            "accessModes": ["ReadWriteMany"],
            "resources": {"requests": {"storage": "1Gi"}},
            "volumeName": "models",
        }
        metadata = {"name": "models", "namespace": "nvcf-backend"}
        shared_rig.cluster.create(
            {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": claim}
        )
        rdma = {
            "resources": {"rdma/ib": 1},
            "annotations": {"k8s.v1.cni.cncf.io/networks": "ib"},
            "capabilities": ["IPC_LOCK"],
        }
        policy = {"policyTypes": ["Egress"], "egress": [{"to": [{"ipBlock": {"cidr": "10.9.0.0/16"}}]}]}
        configure_agent(
            shared_rig,
            volumes=volumes,
            instanceTypes={"NCP.GPU.A100_4x": rdma},
            networkPolicy={"customPolicies": {"storage": policy}},
        )

    def test_named_volumes_are_mounted_only_for_allowed_accounts(self, rig):
        mounts = [{"name": "weights", "mountPath": "/weights"}, {"name": "claimed", "mountPath": "/cache"}]
        function = rig.function().deploy(**H100, volumes=mounts)
        assert ok(function.call("/read", params={"path": "/weights/model.bin"})) == "tensors"
        assert "Read-only" in ok(function.call("/write", params={"path": "/weights/x"}), 500)["error"]
        assert ok(function.call("/write", params={"path": "/cache/x", "text": "abc"})) == 3
        denied = rig.function().deploy("ERROR", **H100, volumes=[{"name": "private", "mountPath": "/weights"}])
        assert "private" in denied.health_error()

    def test_a_type_with_extra_devices_goes_where_they_are(self, rig):
        with fake_nodes(rig, "slow"), fake_nodes(rig, "fast", resources={"nvidia.com/gpu": "4", "rdma/ib": "8"}):
            until_offered(rig, "A100", 8)
            function = rig.function()
            ok(function.try_deploy(**A100 | {"instanceType": "NCP.GPU.A100_4x"}))
            (pod,) = until_placed(rig, function, 1)
            assert (pod["spec"]["nodeName"], pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"]) == (
                "fast",
                "ib",
            )
            assert "IPC_LOCK" in pod["spec"]["containers"][0]["securityContext"]["capabilities"]["add"]

    def test_dra_devices_are_discovered_and_claimed(self, rig):
        products = ["NVIDIA L4", "NVIDIA B200", "NVIDIA B200"]
        devices = [
            {"name": f"gpu-{n}", "attributes": {"type": {"string": "gpu"}, "productName": {"string": product}}}
            for n, product in enumerate(products)
        ]
        pool = {"name": "dra", "generation": 1, "resourceSliceCount": 1}
        for kind, spec in {
            "DeviceClass": {"selectors": [{"cel": {"expression": "device.driver == 'gpu.nvidia.com'"}}]},
            "ResourceSlice": {"driver": "gpu.nvidia.com", "nodeName": "dra", "pool": pool, "devices": devices},
        }.items():
            rig.cluster.create(
                {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": "gpu.nvidia.com"}, "spec": spec}
            )
        with fake_nodes(rig, "dra", labels={}, resources={}):
            until_offered(rig, "B200", 2)
            function = rig.function()
            ok(function.try_deploy(**A100 | {"gpu": "B200", "instanceType": "NCP.GPU.B200_2x"}))
            until_placed(rig, function, 1)
            (claim,) = rig.cluster.get("resourceclaims")
            assert {it["device"] for it in claim["status"]["allocation"]["devices"]["results"]} == {"gpu-1", "gpu-2"}
        until(lambda: not rig.cluster.get("resourceclaims"))

    def test_a_node_without_gpus_offers_its_cores(self, rig):
        with fake_nodes(rig, "cores", labels={}, resources={}):
            until_offered(rig, "CPU", 32)
            function = rig.function()
            ok(function.try_deploy(clusters=[rig.view()["clusterName"]], drainTimeout="PT1S"))
            (pod,) = until_placed(rig, function, 1)
            assert pod["spec"]["nodeName"] == "cores"
            assert {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"} in pod["spec"]["containers"][0]["env"]

    def test_network_policies_allow_only_the_internet_and_the_control_plane(self, rig):
        policies = {it["metadata"]["name"]: it["spec"] for it in rig.cluster.get("networkpolicies")}
        _, internet = policies["allow-egress-internet-no-internal-no-api"]["egress"]
        assert {"169.254.0.0/16", "10.0.0.0/8", "fe80::/10"} <= {
            it for to in internet["to"] for it in to["ipBlock"]["except"]
        }
        egress_rules = policies["allow-egress-control-plane"]["egress"]
        assert [(rule["to"], rule["ports"][0]["port"]) for rule in egress_rules] == [
            ([{"ipBlock": {"cidr": "10.77.0.1/32"}}], port) for port in (8443, 4222)
        ]
        assert policies["nvcf-custom-storage"]["egress"] == [{"to": [{"ipBlock": {"cidr": "10.9.0.0/16"}}]}]


def test_a_cordoned_cluster_keeps_its_instances_and_a_drained_one_does_not(rig):
    function = rig.function().deploy(**H100)
    boot = ok(function.call())["boot"]
    configure_agent(rig, gates=["CordonMaintenance"])
    assert rig.view()["status"] == "CORDON"
    assert "nvcf-custom-storage" not in rig.cluster.kubectl("get", "networkpolicies", "--all-namespaces")
    late = rig.function()
    ok(late.try_deploy(**H100))
    assert "cordon" in until(late.health_error).lower()
    assert ok(function.call())["boot"] == boot

    configure_agent(rig, gates=["CordonAndDrainMaintenance"])
    until(lambda: not rig.cluster.get("pods"))
    rig.override({})
    late.until_status("ACTIVE")
