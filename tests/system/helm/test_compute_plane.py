"""Tests of what the compute plane's chart renders, and which values it rejects.

tests/system/kubernetes/test_operator.py installs the chart.
"""

import json
from datetime import UTC, datetime

import pytest
import yaml
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding

from fnplane.admin.cluster.handoff import HandoffFile
from fnplane.admin.cluster.install import install
from fnplane_operator.backend import effective_spec
from fnplane_operator.hooks import check
from tests.support.helm.cli import HELM_VERSIONS, of_kind, rendered_objects
from tests.support.helm.profiles import HANDOFF, render_compute_plane
from tests.support.servers.certificates import make_certificates

POLICY = {"podSelector": {}, "egress": [{"ports": [{"port": 53, "protocol": "UDP"}]}]}


@pytest.fixture
def handoff(tmp_path):
    bundle = make_certificates(tmp_path).ca_file.read_text()
    values = HANDOFF | {"selfManaged": HANDOFF["selfManaged"] | {"caBundle": bundle}}
    HandoffFile.model_validate(values).write(tmp_path / "handoff.yaml")
    return tmp_path / "handoff.yaml"


@pytest.mark.real
@pytest.mark.parametrize("version", HELM_VERSIONS)
async def test_chart_installs_the_same_objects_as_the_command(version, handoff, capsys):
    await install(handoff, {"image": "registry.lan/fnplane:7", "image_pull_secret": "login", "dry_run": True})
    values = {"image": {"repository": "registry.lan/fnplane", "tag": 7}, "imagePullSecrets": [{"name": "login"}]}
    rendered = rendered_objects(
        render_compute_plane(values, "--values", handoff, "--include-crds", "--no-hooks", version=version)
    )

    def comparable(manifests):
        return {
            (each["kind"], each["metadata"].get("namespace"), each["metadata"]["name"]): (
                effective_spec(each["spec"]) if each["kind"] == "NVCFBackend" else each
            )
            for each in manifests
            if each["kind"] != "Namespace"
        }

    assert comparable(rendered) == comparable(yaml.safe_load_all(capsys.readouterr().out))


@pytest.mark.real
@pytest.mark.parametrize("version", HELM_VERSIONS)
def test_values_reach_the_operator_and_the_agent(version, tmp_path):
    full_policy = {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": "x"},
        "spec": POLICY,
    }
    (tmp_path / "dns.yaml").write_text(f"# For DNS.\n---\n{yaml.safe_dump(full_policy)}")
    self_managed = {"icmsServiceURL": "http://plane", "allowPlaintext": True, "featureGateValues": ["KAIScheduler"]}
    workload = {
        "enforceShares": False,
        "workerResources": {"requests": {"cpu": 0.5, "memory": "1000M"}, "limits": {"cpu": "600m", "memory": "1Gi"}},
        "modelCache": {"enabled": True, "storageClasses": ["nfs"], "maxModelBytes": 2**41},
    }
    values = HANDOFF | {
        "selfManaged": self_managed | {"nvcaVersion": "0.0.9", "clusterAttributes": ["HostIsolation"]},
        "agent": {"workerDegradationPeriod": "1h", "workload": workload},
        "networkPolicy": {"clusterNetworkCIDRs": [], "customPolicies": {"inline": POLICY}},
        "nodeSelector": {"pool": "system"},
        "topology": {"grove": True},
    }
    options = ["--set-file", f"networkPolicy.customPolicies.dns={tmp_path / 'dns.yaml'}"]
    manifests = rendered_objects(
        render_compute_plane(values, *options, "--api-versions", "kai.scheduler/v1alpha1/Topology", version=version)
    )

    written = of_kind(manifests, "NVCFBackend")["gpu-a"]["spec"]
    assert json.loads(of_kind(manifests, "ConfigMap")["nvca-check"]["data"]["spec.json"]) == written
    spec = effective_spec(written)
    assert (spec.image, spec.cluster_config.attributes) == ("fnplane:0.0.9", ["HostIsolation"])
    assert (spec.pod_options.kai_scheduler, spec.pod_options.enforce_shares) == (True, False)
    assert (spec.pod_options.worker_resources.requests.cpu, spec.pod_options.model_cache.max_model_bytes) == (
        "0.5",
        2**41,
    )
    assert spec.pod_options.network_policy.custom_policies == {"dns": POLICY, "inline": POLICY}
    assert spec.pod_options.network_policy.cluster_network_cidrs == []
    assert of_kind(manifests, "Topology")
    assert of_kind(manifests, "ClusterTopologyBinding")
    pods = [each["spec"]["template"]["spec"] for each in manifests if each["kind"] in ("Deployment", "Job")]
    assert [pod["nodeSelector"] for pod in pods] == [{"pool": "system"}] * 3


@pytest.mark.real
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("agent.workload.workerResorces.limits.cpu=1", "workerResorces"),
        ("agent.resources.limits.memory=lots", "/agent/resources/limits/memory"),
        ("resources.requests.memory=1G", "resources: requests.memory is more than limits.memory"),
        ("agent.workload.instanceTypes.H100.capabilities={IPC_LOCK}", "/agent/workload/instanceTypes"),
        ("agent.volumes[0].name=a,agent.volumes[0].accounts={*}", "agent.volumes: a needs either"),
        ("clusterID=7-up", "/clusterID"),
        ("selfManaged.icmsServiceURL=", "fnplane cluster register"),
        ("selfManaged.natsURL=nats://bus", "selfManaged.natsURL: credentials would cross the network in clear"),
        ("selfManaged.natsHostOverride=bus", "natsHostOverride"),
        ("selfManaged.caBundle=/etc/ca.pem", "selfManaged.caBundle: it must be whole certificates"),
        ("selfManaged.caBundle=-----BEGIN PRIVATE KEY-----", "selfManaged.caBundle: it holds a private key"),
        ("selfManaged.clusterAttributes={HostIsolation,AccountIsolation}", "exclude each other"),
        ("selfManaged.featureGateValues={KaiScheduler}", "/selfManaged/featureGateValues"),
        ("networkPolicy.clusterNetworkCIDRs={10/8}", "clusterNetworkCIDRs"),
        ("networkPolicy.customPolicies.a=dns.yaml", "customPolicies.a: not a YAML mapping"),
        ("networkPolicy.customPolicies.a=egres: 1", "customPolicies.a: a NetworkPolicy's spec has no field egres"),
        ("networkPolicy.customPolicies.a=egress:\n---\ningress:", "customPolicies.a: give one policy"),
    ],
)
def test_a_bad_value_fails_the_render_by_name(setting, message):
    refused = render_compute_plane(HANDOFF, "--set", setting)
    assert refused.returncode
    assert message in refused.stderr


def _self_signed_certificate(bits, last_year):
    key, name = rsa.generate_private_key(65537, bits), x509.Name.from_rfc4514_string("CN=old")
    years = [datetime(year, 1, 1, tzinfo=UTC) for year in (2000, last_year)]
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *years).sign(key, SHA256())
    return certificate.public_bytes(Encoding.PEM).decode()


def test_an_insecure_or_broken_trust_bundle_is_refused(tmp_path):
    files, expired = make_certificates(tmp_path), _self_signed_certificate(2048, 2001)
    good, spec = files.ca_file.read_text(), HandoffFile.model_validate(HANDOFF).backend_spec()

    def check_config(**config):
        image = {"version": "1", "nvcaImageConfig": {"repository": "fnplane"}}
        (tmp_path / "spec").write_text(json.dumps(spec | image | {"agentConfig": config}))
        check(tmp_path / "spec")

    check_config(caBundle=f"# Retired\n{expired}{good}")
    check_config(natsURL="nats://bus", allowPlaintext=True)
    for bundle, message in [
        (good + files.key_file.read_text(), "holds a private key"),
        (good + good[:200], "cut short"),
        (good[:100] + good[165:], "cannot be read"),
        (good + _self_signed_certificate(1024, 2100), "CN=old has a key of only 1024 bits"),
        (expired, "expired"),
    ]:
        with pytest.raises(SystemExit, match=f"spec.agentConfig.caBundle: .*{message}"):
            check_config(caBundle=bundle)
    with pytest.raises(SystemExit, match="would go to nats://bus in clear"):
        check_config(natsURL="nats://user:password@bus")
