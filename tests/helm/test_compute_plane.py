"""Tests of what the compute plane's chart renders and refuses.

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

from fnplane.cluster.handoff import Handoff
from fnplane.cluster.install import install
from fnplane_operator.backend import effective
from fnplane_operator.hooks import check
from tests.helm.profiles import HANDOFF, compute_plane
from tests.helm.stacks import objects, of_kind
from tests.kubernetes.helm import HELMS
from tests.servers.certificates import make_certificates

POLICY = {"podSelector": {}, "egress": [{"ports": [{"port": 53, "protocol": "UDP"}]}]}


@pytest.fixture
def handoff(tmp_path):
    bundle = make_certificates(tmp_path).ca_file.read_text()
    values = HANDOFF | {"selfManaged": HANDOFF["selfManaged"] | {"caBundle": bundle}}
    Handoff.model_validate(values).write(tmp_path / "handoff.yaml")
    return tmp_path / "handoff.yaml"


@pytest.mark.real
@pytest.mark.parametrize("version", HELMS)
async def test_the_chart_installs_what_the_command_does(version, handoff, capsys):
    await install(handoff, {"image": "registry.lan/fnplane:7", "image_pull_secret": "login", "dry_run": True})
    values = {"image": {"repository": "registry.lan/fnplane", "tag": 7}, "imagePullSecrets": [{"name": "login"}]}
    rendered = objects(compute_plane(values, "--values", handoff, "--include-crds", "--no-hooks", version=version))

    def comparable(found):
        return {
            (each["kind"], each["metadata"].get("namespace"), each["metadata"]["name"]): (
                effective(each["spec"]) if each["kind"] == "NVCFBackend" else each
            )
            for each in found
            if each["kind"] != "Namespace"
        }

    assert comparable(rendered) == comparable(yaml.safe_load_all(capsys.readouterr().out))


@pytest.mark.real
@pytest.mark.parametrize("version", HELMS)
def test_values_reach_the_operator_and_the_agent(version, tmp_path):
    whole = {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "x"}, "spec": POLICY}
    (tmp_path / "dns.yaml").write_text(f"# For DNS.\n---\n{yaml.safe_dump(whole)}")
    plane = {"icmsServiceURL": "http://plane", "allowPlaintext": True, "featureGateValues": ["KAIScheduler"]}
    workload = {
        "enforceShares": False,
        "workerResources": {"requests": {"cpu": 0.5, "memory": "1000M"}, "limits": {"cpu": "600m", "memory": "1Gi"}},
        "modelCache": {"enabled": True, "storageClasses": ["nfs"], "maxModelBytes": 2**41},
    }
    values = HANDOFF | {
        "selfManaged": plane | {"nvcaVersion": "0.0.9", "clusterAttributes": ["HostIsolation"]},
        "agent": {"workerDegradationPeriod": "1h", "workload": workload},
        "networkPolicy": {"clusterNetworkCIDRs": [], "customPolicies": {"inline": POLICY}},
        "nodeSelector": {"pool": "system"},
        "topology": {"grove": True},
    }
    options = ["--set-file", f"networkPolicy.customPolicies.dns={tmp_path / 'dns.yaml'}"]
    found = objects(
        compute_plane(values, *options, "--api-versions", "kai.scheduler/v1alpha1/Topology", version=version)
    )

    written = of_kind(found, "NVCFBackend")["gpu-a"]["spec"]
    assert json.loads(of_kind(found, "ConfigMap")["nvca-check"]["data"]["spec.json"]) == written
    spec = effective(written)
    assert (spec.image, spec.cluster_config.attributes) == ("fnplane:0.0.9", ["HostIsolation"])
    assert (spec.pods.kai_scheduler, spec.pods.enforce_shares) == (True, False)
    assert (spec.pods.worker_resources.requests.cpu, spec.pods.model_cache.max_model_bytes) == ("0.5", 2**41)
    assert spec.pods.network_policy.custom_policies == {"dns": POLICY, "inline": POLICY}
    assert spec.pods.network_policy.cluster_network_cidrs == []
    assert of_kind(found, "Topology")
    assert of_kind(found, "ClusterTopologyBinding")
    pods = [each["spec"]["template"]["spec"] for each in found if each["kind"] in ("Deployment", "Job")]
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
    refused = compute_plane(HANDOFF, "--set", setting)
    assert refused.returncode
    assert message in refused.stderr


def _authority(bits, last_year):
    key, name = rsa.generate_private_key(65537, bits), x509.Name.from_rfc4514_string("CN=old")
    years = [datetime(year, 1, 1, tzinfo=UTC) for year in (2000, last_year)]
    made = x509.CertificateBuilder(name, name, key.public_key(), 1, *years).sign(key, SHA256())
    return made.public_bytes(Encoding.PEM).decode()


def test_an_insecure_or_broken_trust_bundle_is_refused(tmp_path):
    files, expired = make_certificates(tmp_path), _authority(2048, 2001)
    good, spec = files.ca_file.read_text(), Handoff.model_validate(HANDOFF).backend_spec()

    def checked(**config):
        image = {"version": "1", "nvcaImageConfig": {"repository": "fnplane"}}
        (tmp_path / "spec").write_text(json.dumps(spec | image | {"agentConfig": config}))
        check(tmp_path / "spec")

    checked(caBundle=f"# Retired\n{expired}{good}")
    checked(natsURL="nats://bus", allowPlaintext=True)
    for bundle, complaint in [
        (good + files.key_file.read_text(), "holds a private key"),
        (good + good[:200], "cut short"),
        (good[:100] + good[165:], "cannot be read"),
        (good + _authority(1024, 2100), "CN=old has a key of only 1024 bits"),
        (expired, "expired"),
    ]:
        with pytest.raises(SystemExit, match=f"spec.agentConfig.caBundle: .*{complaint}"):
            checked(caBundle=bundle)
    with pytest.raises(SystemExit, match="would go to nats://bus in clear"):
        checked(natsURL="nats://user:password@bus")
