"""Tests of what the control plane's chart renders, and which values it rejects.

They also cover how the chart's setup job, `fnplane-prepare`, handles certificates.
"""

import json
from datetime import timedelta
from urllib.parse import urlsplit

import pytest
import yaml
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.hashes import SHA256

from fnplane_api.bundles.runtime_choice import BaseImageSettings
from fnplane_contracts.errors import Misconfigured
from fnplane_core.clock import utc_now
from fnplane_core.service.scaffold import ServiceSettings
from fnplane_launcher import catalog
from fnplane_launcher.control_plane.serve import ServeSettings
from fnplane_launcher.jobs import certificates, pki
from fnplane_launcher.jobs.openbao_bootstrap import OpenBaoBootstrapSettings
from fnplane_launcher.jobs.settings import PrepareSettings
from tests.support.helm.cli import HELM_VERSIONS, of_kind, template
from tests.support.helm.control_plane import EXISTING, GATEWAYS, PROFILES, render

pytestmark = pytest.mark.real

NOW = utc_now()
AUTHORITY = pki.new_ca(NOW)
NATS = "nats.nats-system.svc.cluster.local"


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


def settings_of(kind, workload):
    """Return the settings that a rendered Kubernetes workload, such as a Deployment, gives its first container.

    The settings class `kind` parses them from the container's environment variables.
    """
    variables = {it["name"]: it["value"].replace("$$", "$") for it in pod_of(workload)["containers"][0]["env"]}
    with pytest.MonkeyPatch.context() as environment:
        for name, value in variables.items():
            environment.setenv(name, value)
        return kind()


@pytest.mark.parametrize("profile", PROFILES)
def test_both_helms_render_the_same_and_the_programs_can_read_it(profile):
    manifests, other = (render(PROFILES[profile], version=version) for version in HELM_VERSIONS)
    assert sorted(map(json.dumps, manifests)) == sorted(map(json.dumps, other))
    deployments, jobs = of_kind(manifests, "Deployment"), of_kind(manifests, "Job")
    assert settings_of(PrepareSettings, jobs["fnplane-prepare"]).plan.holders.keys() >= {*catalog.SERVICES, "nats"}
    assert {name for name in jobs if name.startswith("migrate-")} == {
        f"migrate-{it}" for it in catalog.STATEFUL_SERVICES
    }
    if "keeper" in deployments:
        assert settings_of(OpenBaoBootstrapSettings, deployments["keeper"]).logins.keys() == {
            "apikeys",
            "ess",
            "backup",
        }

    services = {
        f"{it['metadata']['name']}.{it['metadata']['namespace']}" for it in manifests if it["kind"] == "Service"
    }
    for name in catalog.SERVICES:
        settings = settings_of(ServeSettings, deployments[name])
        for field, default in ServeSettings.model_fields.items():
            if field.endswith("_url") and default.default:
                assert getattr(settings, field) == default.default
                assert default.default.removeprefix("http://").partition(".svc")[0] in services
    assert not of_kind(manifests, "Secret")


def test_the_default_base_image_of_folders_can_be_set():
    values = {"api": {"baseImage": "mirror.example/python:{python}", "basePython": "3.10"}}
    settings = settings_of(BaseImageSettings, of_kind(render(values), "Deployment")["api"])
    assert (settings.base_image, settings.base_python) == ("mirror.example/python:{python}", "3.10")


def test_production_example_tolerates_losing_one_replica_of_anything():
    manifests = render(PROFILES["production"])
    assert {name: it["spec"]["replicas"] for name, it in of_kind(manifests, "StatefulSet").items()} == dict.fromkeys(
        EXISTING, 3
    )
    for name in (*catalog.SERVICES, "gateway"):
        spec = of_kind(manifests, "Deployment")[name]["spec"]
        assert (spec["replicas"], spec["strategy"]["rollingUpdate"]["maxUnavailable"]) == (2, 0)
    assert of_kind(manifests, "PodDisruptionBudget").keys() == {*catalog.SERVICES, "gateway", *EXISTING}
    assert settings_of(ServeSettings, of_kind(manifests, "Deployment")["api"]).store_replication["datacenter1"] == 3


@pytest.mark.parametrize(
    ("tls", "secured"),
    [
        ({"mode": "selfSigned"}, True),
        ({"mode": "certManager"}, True),
        ({"mode": "certManager", "certManager": {"issuerName": "a"}, "trustBundle": pki.to_pem(AUTHORITY.chain)}, True),
        ({"mode": "existingSecret", "existingSecret": "wildcard"}, True),
        ({"mode": "plaintext"}, False),
    ],
)
def test_every_client_of_the_bundled_servers_dials_a_name_of_their_certificates(tls, secured):
    manifests = render({"tls": tls, "openbao": {"replicaCount": 3}})
    workloads = of_kind(manifests, "Deployment") | of_kind(manifests, "Job")
    plan, bootstrap = (
        settings_of(PrepareSettings, workloads["fnplane-prepare"]).plan,
        settings_of(OpenBaoBootstrapSettings, workloads["keeper"]),
    )
    clients = (*catalog.STATEFUL_SERVICES, *(f"migrate-{it}" for it in catalog.STATEFUL_SERVICES), "backup")
    assert {settings_of(ServeSettings, workloads[name]).store_tls for name in clients} == {secured}
    urls = [*bootstrap.members, *(settings_of(ServeSettings, workloads[name]).vault for name in bootstrap.logins)]
    assert {urlsplit(url).scheme for url in urls} == {"https" if secured else "http"}
    assert bool(plan.tls.servers) == bool(of_kind(manifests, "CronJob")) == secured
    if secured:
        dialed = {"cassandra": [f"//{plan.cassandra_hosts}"], "openbao": urls}
        for server, addresses in (dialed | {"nats": [f"//{it}" for it in plan.nats_routes]}).items():
            files = certificates.member_files({}, plan.tls.servers[server], AUTHORITY, NOW)
            pair = pki.KeyPair.parse({"tls.crt": files["member.crt"], "tls.key": files["member.key"]}, server)
            for address in addresses:
                pair.verify(urlsplit(address).hostname, AUTHORITY.chain, NOW, server)
            assert certificates.member_files(files, plan.tls.servers[server], AUTHORITY, NOW) == files


def test_cassandra_ring_encrypts_syncs_replicates_credentials_and_is_repaired():
    manifests = render(PROFILES["production"])
    config = yaml.safe_load(of_kind(manifests, "ConfigMap")["cassandra"]["data"]["cassandra.yaml"])
    assert (config["commitlog_sync"], config["default_keyspace_rf"]) == ("batch", 3)
    members = {"internode_encryption": "all", "require_client_auth": True, "optional": False}
    assert config["server_encryption_options"].items() >= members.items()
    _, repair = pod_of(of_kind(manifests, "StatefulSet")["cassandra"])["containers"]
    assert "nodetool repair" in repair["command"][-1]


def test_metrics_ports_admit_only_monitoring_and_service_ports_only_the_control_plane():
    manifests = render({})
    policies = of_kind(manifests, "NetworkPolicy")
    monitoring = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
    for name in catalog.SERVICES:
        sources = {rule["ports"][0]["port"]: rule.get("from") for rule in policies[name]["spec"]["ingress"]}
        assert sources["metrics"] == [monitoring]
        assert [it["podSelector"]["matchLabels"] for it in sources["http"]] == [
            {"app.kubernetes.io/part-of": "fnplane"}
        ]
    assert "metrics" not in {it["spec"]["ports"][0]["targetPort"] for it in manifests if it["kind"] == "Service"}


def test_blobs_get_a_kept_claim_by_default_and_its_pods_share_a_node_only_if_needed():
    def on_one_node(manifests):
        pods = {name: pod_of(it) for name, it in of_kind(manifests, "Deployment").items()}
        return {name for name, pod in pods.items() if "podAffinity" in pod.get("affinity", {})}

    manifests = render({"api": {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}}}})
    claim = of_kind(manifests, "PersistentVolumeClaim")["blobs"]
    assert claim["spec"]["accessModes"] == ["ReadWriteOnce"]
    assert claim["metadata"]["annotations"] == {"helm.sh/resource-policy": "keep"}
    assert on_one_node(manifests) == {"api", "tasks", "invocation", "backup"}
    assert pod_of(of_kind(manifests, "Deployment")["api"])["affinity"].keys() == {"nodeAffinity", "podAffinity"}
    assert not on_one_node(render(PROFILES["production"]))
    elsewhere = render({"blobs": {"url": "s3://bucket"}})
    assert not on_one_node(elsewhere)
    assert not of_kind(elsewhere, "PersistentVolumeClaim")


def test_existing_servers_replace_the_bundled_ones():
    manifests = render(PROFILES["existing"])
    assert not {it["metadata"].get("namespace") for it in manifests} & {
        "cassandra-system",
        "nats-system",
        "vault-system",
    }
    settings = settings_of(ServeSettings, of_kind(manifests, "Deployment")["apikeys"])
    assert (settings.vault, settings.vault_kubernetes_role, settings.store_tls) == ("https://bao.example", None, True)
    assert settings.bus.get_secret_value() == "tls://nats.example:4222"


def test_each_route_leads_to_a_service_and_can_be_switched_off():
    manifests = render(PROFILES["routed"], "--set", "ingress.gatewayApi.routes.reval.enabled=false")
    ports = {
        (it["metadata"]["namespace"], it["metadata"]["name"], it["spec"]["ports"][0]["port"])
        for it in manifests
        if it["kind"] == "Service"
    }
    hosts, named_call_hosts = {}, {}
    for route in (it for it in manifests if it["kind"].endswith("Route")):
        (backend,) = route["spec"]["rules"][0]["backendRefs"]
        assert (route["metadata"]["namespace"], backend["name"], backend["port"]) in ports
        is_for_names = route["spec"]["rules"][0].get("matches") == [{"path": {"type": "PathPrefix", "value": "/f"}}]
        (named_call_hosts if is_for_names else hosts).update(
            dict.fromkeys(route["spec"].get("hostnames", ()), f"{backend['name']}.{route['metadata']['namespace']}")
        )
    other_hosts = (f"{label}.example.com" for label in ("api", "tasks", "api-keys", "sis", "nvcf-ui"))
    assert dict.fromkeys(other_hosts, "invocation.nvcf").items() <= named_call_hosts.items()
    assert named_call_hosts.keys() <= hosts.keys() - {"example.com", "vanity.example.com"}
    assert (hosts["sis.example.com"], hosts["*.invocation.example.com"]) == ("api.sis", "invocation.nvcf")
    assert hosts["example.com"] == "gateway.nvcf"
    assert "reval.example.com" not in hosts
    assert of_kind(manifests, "TCPRoute").keys() == {"grpc", "nats"}
    newer = render(PROFILES["routed"], "--api-versions", "gateway.networking.k8s.io/v1/TCPRoute")
    assert {it["apiVersion"] for it in of_kind(newer, "TCPRoute").values()} == {"gateway.networking.k8s.io/v1"}


def test_the_services_trust_the_pods_in_front_of_them_and_a_public_gateway_trusts_nobody():
    def variables(manifests, name):
        (container,) = pod_of(of_kind(manifests, "Deployment")[name])["containers"]
        return {it["name"]: it.get("value") for it in container["env"]}

    direct, routed = render({}), render(PROFILES["routed"], "--set", "global.functionDomain=apps.example.net")
    assert not variables(direct, "gateway").get("FNPLANE_TRUSTED_PROXIES")
    for manifests, name in [(direct, "invocation"), (routed, "invocation"), (routed, "gateway")]:
        assert "10.0.0.0/8" in variables(manifests, name)["FNPLANE_TRUSTED_PROXIES"].split(",")
    assert variables(direct, "invocation")["FNPLANE_FUNCTION_DOMAIN"] == "invocation.localhost"
    assert variables(routed, "invocation")["FNPLANE_FUNCTION_DOMAIN"] == "apps.example.net"
    assert "*.apps.example.net" in of_kind(routed, "HTTPRoute")["invocation"]["spec"]["hostnames"]


def test_section_overrides_the_defaults_and_strings_are_not_reinterpreted():
    special_text = 'a: "b" $(HOME) $$ {{ c }}\n'
    values = {
        "defaults": {"replicaCount": 2, "env": {"FNPLANE_DEBUG_ROUTES": True, "FNPLANE_MAX_BODY_BYTES": 2097152}},
        "api": {"replicaCount": 0, "env": {"FNPLANE_DEBUG_ROUTES": False, "FNPLANE_CLIENT_SECRET": special_text}},
        "nvctApi": {"jwt": {"issuerUri": "https://tasks.example"}},
    }
    values["api"]["jwt"] = {"issuerUri": "https://id.example", "jwkSetUri": "https://id.example/keys"}
    deployments = of_kind(render(values), "Deployment")
    api, ess, tasks = (settings_of(ServiceSettings, deployments[name]) for name in ("api", "ess", "tasks"))
    assert [deployments[name]["spec"]["replicas"] for name in ("api", "ess")] == [0, 2]
    assert (api.debug_routes, ess.debug_routes, api.max_body_bytes) == (False, True, 2097152)
    assert api.client_secret.get_secret_value() == special_text
    assert [it.jwks_url for it in ess.trusted_issuers] == ["https://id.example/keys"]
    assert [it.issuer for it in tasks.trusted_issuers] == ["https://tasks.example"]


def test_workers_are_set_only_for_invocation():
    deployments = of_kind(render({"invocation": {"workers": 4}}), "Deployment")
    assert [settings_of(ServeSettings, deployments[name]).workers for name in ("invocation", "api")] == [4, None]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("api.replicas=2", "replicas"),
        ("api.workers=2", "workers"),
        ("invocation.workers=0", "invocation/workers"),
        ("cassandra.existing.host=a", "host"),
        ("icms.resources.limits.memory=lots", "icms/resources/limits/memory"),
        ("icms.resources.limits.memory=512m", "icms/resources/limits/memory"),
        ("openbao.storageSize=10GB", "openbao/storageSize"),
        ("ess.resources.requests.memory=0.6Gi", "ess.resources.requests.memory"),
        ("cassandra.heap=2G", "cassandra.heap"),
        ("api.podDisruptionBudget.enabled=true", "api.podDisruptionBudget"),
        ("nats.podDisruptionBudget.enabled=true,nats.podDisruptionBudget.minAvailable=2", "nats.podDisruptionBudget"),
        ("reval.strategy.maxSurge=0", "reval.strategy"),
        ("nats.mode=existing", "nats.existing.url"),
        ("openbao.existing.url=https://bao.example", "openbao.existing.url"),
        ("openbao.existing.pkiPath=other/sign/role", "openbao.existing.pkiPath"),
        ("cassandra.existing.tls=false", "cassandra.existing.tls"),
        ("openbao.mode=existing,openbao.existing.url=http://bao.example", "openbao.existing.url means plain text"),
        ("blobs.storageClass=files,blobs.url=s3://bucket", "blobs.storageClass"),
        ("api.podDisruptionBudget.enabled=true,api.podDisruptionBudget.maxUnavailable=1", "Set blobs.size"),
        ("invocation.nodeSelector.pool=edge", "differing nodeSelectors"),
        ("cassandra.acceptPlaintext=true,tls.mode=plaintext", "cassandra.acceptPlaintext"),
        ("tls.existingSecret=mine", "tls.existingSecret"),
        ("tls.mode=certManager,tls.certManager.issuerName=mine", "tls.trustBundle"),
        ("tls.trustBundle=ca.pem", "tls.trustBundle"),
        ("global.workerEndpoints.nats=nats://nats.example", "global.workerEndpoints.nats"),
        ("ingress.gatewayApi.enabled=true,gateway.service.type=LoadBalancer", "gateway.service.type"),
        ("ingress.gatewayApi.enabled=true,ingress.gatewayApi.gateways.grpc.name=", "gateways.grpc"),
        ("apikeys.openAdmin=true,global.domain=example.com", "apikeys.openAdmin"),
        ("api.env.FNPLANE_BUS=nats://other", "api.env.FNPLANE_BUS"),
        ("blobs.size=1Gi,blobs.url=s3://bucket", "blobs"),
    ],
)
def test_a_bad_value_is_named(settings, message):
    result = template("control-plane", "nvcf", {"ingress": {"gatewayApi": {"gateways": GATEWAYS}}}, "--set", settings)
    assert result.returncode == 1
    assert message in result.stderr


def test_generated_certificate_is_kept_until_it_ages_or_its_names_or_authority_change():
    names = [NATS, "*.example.com", "10.0.0.1"]
    first = pki.KeyPair.parse(pki.renew_if_due(None, AUTHORITY, names, NOW).files, "It")
    for name in (NATS, "api.example.com", "10.0.0.1"):
        first.verify(name, AUTHORITY.chain, NOW, "It")
    assert pki.renew_if_due(first, AUTHORITY, names, NOW + timedelta(days=1)) is first
    assert pki.renew_if_due(first, AUTHORITY, names, NOW + timedelta(days=31)) is not first
    assert pki.renew_if_due(first, AUTHORITY, names[:1], NOW) is not first
    assert pki.renew_if_due(first, pki.new_ca(NOW), names, NOW) is not first


def test_a_certificate_that_clients_would_refuse_is_refused():
    pair = pki.renew_if_due(None, AUTHORITY, [NATS], NOW)
    late, other_authority = NOW + timedelta(days=800), pki.new_ca(NOW)
    for name, authority, now in [
        ("other.example", AUTHORITY, NOW),
        (NATS, other_authority, NOW),
        (NATS, AUTHORITY, late),
    ]:
        with pytest.raises(Misconfigured, match=f"It must be valid now, name {name}"):
            pair.verify(name, authority.chain, now, "It")
    with pytest.raises(Misconfigured, match="is not the key of"):
        pki.KeyPair.parse(pair.files | {"tls.key": other_authority.files["tls.key"]}, "It")
    with pytest.raises(Misconfigured, match="It must exist"):
        pki.KeyPair.parse({}, "It")


def test_an_insecure_or_broken_bundle_is_refused():
    good, key, name = AUTHORITY.files["tls.crt"], rsa.generate_private_key(65537, 1024), AUTHORITY.chain[0].subject
    weak = x509.CertificateBuilder(name, name, key.public_key(), 1, NOW, NOW + timedelta(days=1)).sign(key, SHA256())
    assert pki.parse_ca_bundle(f"# Ours\r\n{good}".replace("\n", "\r\n"), NOW, "It") == AUTHORITY.chain
    for added, flaw in [
        (AUTHORITY.files["tls.key"], "holds a private key"),
        (good[:200], "must be whole certificates"),
        (pki.to_pem([weak]), "too short"),
        (pki.renew_if_due(None, AUTHORITY, [NATS], NOW).files["tls.crt"], "is not an authority"),
        (pki.new_ca(NOW - timedelta(days=8000)).files["tls.crt"], "has expired"),
    ]:
        with pytest.raises(Misconfigured, match=flaw):
            pki.parse_ca_bundle(good + added, NOW, "It")
