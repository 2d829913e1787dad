"""Tests of the operator, its chart and the `fnplane cluster` commands."""

import json

import pytest
import yaml
from joserfc.jwk import KeySet

from fnplane_core.identity.tokens import new_signing_key
from tests.support.bundles import Bundle
from tests.support.commands import error_line
from tests.support.helm.cli import CHARTS, HELM_VERSIONS, install_helm, run
from tests.support.kubernetes.charts import chart_namespaces, pod_template, register_chart_function, workload
from tests.support.kubernetes.rig import BACKEND, CLUSTER_NAME, H100, IMAGE, NEXT_IMAGE, until
from tests.support.plane import ok
from tests.support.servers.certificates import make_certificates

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]


def test_registering_shows_the_context_and_writes_the_handoff_file(rig):
    assert "Using the context test, whose server is https://127.0.0.1:6443." in rig.registered.stderr
    assert "Warning" not in rig.registered.stderr
    before, view = rig.handoff.read_text(), rig.view()
    values = yaml.safe_load(before)
    assert (values["clusterID"], values["clusterGroupID"]) == (view["clusterId"], view["clusterGroupId"])
    assert values["selfManaged"]["icmsServiceURL"] == rig.plane.url

    assert "--replace-key" in rig.register().stderr
    assert "belong to another cluster" in rig.register(name="twin").stderr
    assert "nowhere" in error_line(rig.register("--context", "nowhere"))
    rig.cluster.kubectl("create", "namespace", "sis")
    rig.cluster.kubectl("create", "service", "clusterip", "api", "--tcp", "8080", "--namespace", "sis")
    again = rig.register("--replace-key")
    assert "this cluster hosts a control plane" in again.stderr
    assert (again.returncode, rig.handoff.read_text()) == (0, before)


def test_mismatched_keys_appear_in_the_status_with_the_fix(rig):
    foreign_keys = json.dumps(KeySet([new_signing_key()]).as_dict(private=False))
    ok(rig.plane.http.put(f"/v1/nvca/clusters/{rig.view()['clusterId']}/jwks", json={"jwks": foreign_keys}))
    rig.cluster.kubectl(
        "annotate", *BACKEND, "-n", "nvca-operator", "nvca.nvcf.nvidia.io/forcedRolloutAt=1", "--overwrite"
    )
    # Wait for this message, because a new agent is at first unhealthy only for not having reached the control plane.
    status = until(lambda: "keys do not match the registered ones" in (current := rig.status())["message"] and current)
    assert status["agentStatus"] == "unhealthy"
    assert "--replace-key" in status["message"]
    assert rig.register("--replace-key").returncode == 0
    rig.until_healthy()


def test_an_upgrade_and_a_forced_rollout_disturb_no_instance_and_no_call(rig):
    function = rig.function().deploy(**H100, maxRequestConcurrency=2)
    boots, agents = {ok(function.call())["boot"]}, [rig.agent_pod()]
    long_timeout = {"headers": {"nvcf-poll-seconds": "300"}, "timeout": 300}  # The call must last through two rollouts.
    held = function.call_soon("/shell", params={"command": "until [ -e /tmp/go ]; do sleep .1; done"}, **long_timeout)

    def is_replaced():
        boots.add(ok(function.call())["boot"])
        pods = [it for it in rig.cluster.get("pods", namespace="nvca-system") if it["status"]["phase"] == "Running"]
        is_new = len(pods) == 1 and pods[0]["metadata"]["name"] != agents[-1]["metadata"]["name"]
        return is_new and rig.status()["agentStatus"] == "healthy" and pods[0]

    rig.override({"version": "2"}, until_healthy=False)
    agents.append(until(is_replaced))
    assert (agents[-1]["spec"]["containers"][0]["image"], rig.status()["version"]) == (NEXT_IMAGE, "2")
    rig.cluster.kubectl(
        "annotate", *BACKEND, "-n", "nvca-operator", "nvca.nvcf.nvidia.io/forcedRolloutAt=2", "--overwrite"
    )
    until(is_replaced)

    ok(function.call("/write", params={"path": "/tmp/go"}))
    assert ok(held.result())["code"] == 0
    assert len(boots) == len(function.events("Scheduled")) == 1
    until(lambda: rig.status()["gpuUsage"] == {"H100": {"capacity": 4, "allocated": 1, "available": 3}})
    agent = "/api/v1/namespaces/nvca-system/services/nvca:8000/proxy"
    assert json.loads(rig.cluster.kubectl("get", "--raw", f"{agent}/info"))["service"] == "fnplane-agent"
    metrics = rig.cluster.kubectl("get", "--raw", f"{agent}/metrics").splitlines()
    (free,) = (it for it in metrics if it.startswith('nvca_instance_type_allocatable{instance_type="NCP.GPU.H100_1x"'))
    assert f'nvca_cluster_name="{CLUSTER_NAME}"' in free
    assert free.endswith(" 3.0")


def test_bad_specification_is_refused_by_field_and_the_agent_keeps_running(rig):
    agent, before = rig.agent_pod()["metadata"]["name"], rig.backend()["spec"].get("overrides", {})
    for overrides, field in [
        ({"agentConfig": {"resources": {"limits": {"memory": "lots"}}}}, "spec.agentConfig.resources.limits.memory"),
        ({"agentConfig": {"nodeSelector": {"a": "not a label"}}}, "nodeSelector"),
        ({"clusterConfig": {"attributes": ["HostIsolation", "AccountIsolation"]}}, "exclude each other"),
    ]:
        rig.override(overrides, until_healthy=False)
        status = until(lambda: (current := rig.status())["agentStatus"] == "healthy" and current)
        assert status["refused"]
        assert field in status["message"]
    successor = make_certificates(rig.directory / "successor").ca_file.read_text()
    bundle = rig.up.certificates.ca_file.read_text() + successor
    rig.override(before | {"agentConfig": before.get("agentConfig", {}) | {"caBundle": bundle}})
    assert rig.cluster.get("configmap", "nvca", namespace="nvca-system")["data"]["ca.crt"] == bundle
    rig.override(before)
    assert rig.agent_pod()["metadata"]["name"] == agent


def test_command_and_chart_each_install_and_uninstall_leaving_only_claims(rig):
    function = rig.function().deploy(**H100)
    bundle = Bundle({"note": "cached"}).upload(rig.plane.http)
    folder = rig.function(**bundle.program("python3 -S /dev/null", rig.image))
    folder.try_deploy(**H100, drainTimeout="PT1S")
    until(lambda: rig.cached_bundles(f"trees/{bundle.digest}/note"))
    folder.undeploy()
    chart = register_chart_function(rig, workload("Deployment", "front", pod_template("front", rig.image))).deploy(
        **H100
    )
    claim = {"accessModes": ["ReadOnlyMany"], "resources": {"requests": {"storage": "1Gi"}}}
    metadata = {"name": "kept", "namespace": "nvcf-backend"}
    rig.cluster.create({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": claim})
    removed = rig.command("cluster", "uninstall")
    assert removed.returncode == 0, removed.stderr

    assert not function.instances()
    assert not chart.instances()
    assert not rig.cached_bundles("*/*")
    assert not chart_namespaces(rig)
    chart.undeploy()
    assert not rig.cluster.get("pods,networkpolicies,roles,secrets")
    assert "kept" in [each["metadata"]["name"] for each in rig.cluster.get("persistentvolumeclaims")]
    rest = rig.cluster.kubectl("get", "namespaces,clusterroles,clusterrolebindings,customresourcedefinitions")
    assert "nvca" not in rest
    assert "nvcfbackends" not in rest

    _install_and_uninstall_with_helm(rig, function)
    function.undeploy()  # A pod that is stopped just as it starts would miss its SIGTERM, and outlive the test.
    assert rig.command("cluster", "install", rig.handoff, "--image", IMAGE, *rig.allowed_hosts).returncode == 0


def _install_and_uninstall_with_helm(rig, function):
    program = install_helm(HELM_VERSIONS[-1])
    values = {"image": {"repository": IMAGE.split(":")[0], "tag": "1"}, "agent": {"allowedHosts": [rig.registry.host]}}
    install = ["upgrade", "--install", "compute", CHARTS / "compute-plane", "--create-namespace"]
    install += ["--values", rig.handoff, "--values", "-"]

    def helm(*arguments):
        with rig.host.entered():
            return run(program, *arguments, "-n", "nvca-operator", input=json.dumps(values), **rig.cluster.variables)

    installed = helm(*install)
    assert installed.returncode == 0, installed.stderr
    rig.until_healthy()
    until(lambda: function.instances("RUNNING"))

    before = rig.backend()["spec"]
    assert "already runs as gpu-a" in helm(*install, "--set", "clusterName=gpu-b").stderr
    broken_bundle = rig.directory / "torn.pem"
    lines = rig.up.certificates.ca_file.read_text().splitlines(keepends=True)
    broken_bundle.write_text("".join(lines[:2] + lines[3:]))
    refused = helm(*install, "--set-file", f"selfManaged.caBundle={broken_bundle}")
    assert refused.returncode
    assert "caBundle: must be certificates in PEM" in refused.stdout + refused.stderr
    assert "/agent/resources/limits/memory" in helm(*install, "--set", "agent.resources.limits.memory=lots").stderr
    assert rig.backend()["spec"] == before
    ok(function.call())
    assert helm(*install, "--set", "agent.resources.limits.memory=2Gi").returncode == 0
    assert rig.status()["agentConfig"]["resources"]["limits"] == {"memory": "2Gi"}

    # A refused specification must not keep the agent from draining.
    rig.override({"misspelt": True}, until_healthy=False)
    assert rig.status()["refused"]
    removed = helm("uninstall", "compute")
    assert removed.returncode == 0, removed.stderr
    assert not function.instances()
    assert not rig.cluster.get("pods,networkpolicies,roles")
    assert not rig.cluster.get("nvcfbackends,deployments,roles", namespace="nvca-operator")
    assert not rig.cluster.get("deployments,pods", namespace="nvca-system")
    assert "nvca" not in rig.cluster.kubectl("get", "clusterroles,clusterrolebindings,validatingadmissionpolicies")
    assert "kept" in [each["metadata"]["name"] for each in rig.cluster.get("persistentvolumeclaims")]
