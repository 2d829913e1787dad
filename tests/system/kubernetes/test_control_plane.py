"""Tests of installing and upgrading fnplane's Helm charts on a real cluster.

The tests share one control plane, so each must leave it running.
"""

import json
import socket
import subprocess
import threading
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta

import httpx2 as httpx
import pytest
import yaml

from fnplane_core.clock import utc_now
from fnplane_core.store.cassandra_session import CassandraAddress
from fnplane_launcher import catalog
from fnplane_launcher.jobs import pki
from fnplane_launcher.jobs.kubernetes import manifest
from tests.support.commands import environment
from tests.support.helm import control_plane
from tests.support.helm.cli import HELM_VERSIONS, of_kind, rendered_objects
from tests.support.helm.profiles import render_observability
from tests.support.kubernetes import cert_manager, scraping
from tests.support.kubernetes.cluster import NODE_ADDRESS
from tests.support.kubernetes.rig import NEXT_IMAGE, until
from tests.support.kubernetes.stack import GATEWAY_PORT, GRPC_PORT, NATS_PORT, URL, HelmStack, as_list
from tests.support.plane import CONTAINER, ok, refused
from tests.support.waiting import DEADLINE

pytestmark = [pytest.mark.real, pytest.mark.timeout(1800)]

RECEIPT = ("configmap", "nvcf-upgrade-receipt")
SERVICES = "app.kubernetes.io/component in (control-plane, gateway)"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with HelmStack(tmp_path_factory.mktemp("stack")) as stack:
        stack.cluster.create(as_list(control_plane.external_crds()))
        stack.cluster.kubectl("create", "namespace", cert_manager.NAMESPACE)
        stack.bring_up()
        yield stack


@contextmanager
def steady_calls(stack):
    """Send calls and management requests during the block, and then assert that they succeeded.

    The callers reuse their connections and never retry. The only error that is tolerated is that Cassandra is
    unavailable, which can happen on a busy machine.
    """
    outcomes, stop = Counter(), threading.Event()

    def keep_requesting(method, path, **options):
        while not stop.wait(0.05):
            try:
                response = stack.plane.http.request(method, path, **options)
                outcomes[method if response.status_code == 200 else f"{response.status_code} {response.text}"] += 1
            except httpx.HTTPError as error:
                outcomes[f"{method}: {error!r}"] += 1

    callers = [
        stack.plane.threads.submit(keep_requesting, "POST", f"/v2/nvcf/pexec/{stack.echo}", json={"hello": "again"}),
        stack.plane.threads.submit(keep_requesting, "GET", f"/v2/nvcf/{stack.echo}"),
    ]
    try:
        yield
    finally:
        stop.set()
        for caller in callers:
            caller.result()
    # On a busy machine the store may be too slow for a management request, even without an upgrade. Calls do not use
    # the store.
    assert {it for it in outcomes if "Cassandra cannot be used" not in it} == {"POST", "GET"}, outcomes


def pod_uids(stack, selector):
    return {pod["metadata"]["uid"] for pod in stack.get_all("pods", selector)}


def generated_secrets(stack):
    resources = stack.get_all("secrets", "app.kubernetes.io/managed-by=fnplane-stack")
    return {(it["metadata"]["namespace"], it["metadata"]["name"]): it.get("data") for it in resources}


def served_certificate(stack, port):
    """Return the DER certificate that is served on one of the node's ports."""
    with socket.create_connection((NODE_ADDRESS, port), DEADLINE) as connection:
        if port == NATS_PORT:
            assert json.loads(connection.makefile().readline().removeprefix("INFO"))["tls_required"]
        with stack.trust.wrap_socket(connection, server_hostname=NODE_ADDRESS) as secured:
            return secured.getpeercert(binary_form=True)


def test_every_pod_is_ready_and_meets_the_restricted_standard(stack):
    pods = [pod for pod in stack.get_all("pods") if pod["status"]["phase"] != "Succeeded"]
    names = {pod["metadata"]["labels"]["app.kubernetes.io/name"] for pod in pods}
    assert names >= {*catalog.SERVICES, "gateway", "cassandra", "nats", "openbao", "keeper", "backup"}
    assert ok(stack.plane.http.get("/health")) == {"status": "UP"}
    signing_in = {"json": {"credential": stack.plane.token}, "headers": {"fnplane-console": "1", "origin": URL}}
    # The console itself calls the gateway to check the credential.
    ok(stack.plane.anonymous.post("/ui/session", **signing_in), 204)

    namespaces = {pod["metadata"]["namespace"] for pod in pods} & set(control_plane.NAMESPACES)
    enforced = stack.cluster.attempt("label", "namespace", *namespaces, "pod-security.kubernetes.io/enforce=restricted")
    assert (enforced.returncode, enforced.stderr) == (0, "")  # kubectl warns about any pod that violates the standard.
    assert "fnplane-prepare" not in stack.cluster.kubectl("get", "clusterrolebindings")


def test_the_store_and_the_vault_take_only_tls_and_a_renewed_certificate_needs_no_restart(stack):
    authority = pki.KeyPair.parse(stack.secret("fnplane-authority", "nvcf"), "It")
    servers = pod_uids(stack, "app.kubernetes.io/component=server")
    plan = control_plane.plan_of(control_plane.render({}))
    aged = {}
    for server in ("cassandra", "openbao"):
        name, namespace = f"fnplane-{server}", plan["holders"][server]
        assert stack.certificate_of(server) == stack.secret(name, namespace)["member.crt"]
        assert not stack.accepts_plaintext(server)
        pair = pki.renew_if_due(None, authority, plan["tls"]["servers"][server], utc_now() - timedelta(days=31)).files
        aged[server] = {"member.crt": pair["tls.crt"], "member.key": pair["tls.key"]}
        stack.cluster.patch("secret", name, changes={"stringData": aged[server]}, namespace=namespace)

    stack.cluster.kubectl("create", "job", "renew-now", "--from", "cronjob/fnplane-renew", "--namespace", "nvcf")
    stack.cluster.kubectl("wait", "job/renew-now", "--for", "condition=complete", "--timeout", "3m", "-n", "nvcf")
    renewed = {server: stack.secret(f"fnplane-{server}", plan["holders"][server])["member.crt"] for server in aged}
    assert all(renewed[server] != aged[server]["member.crt"] for server in aged)
    until(lambda: stack.certificate_of("openbao") == renewed["openbao"])

    def in_cassandra(*command):
        return stack.cluster.kubectl("exec", "cassandra-0", "--namespace", "cassandra-system", "--", *command)

    until(lambda: in_cassandra("cat", "/tls/member.pem").endswith(renewed["cassandra"]))
    in_cassandra("nodetool", "reloadssl")  # Cassandra would reload the certificate by itself within ten minutes.
    assert stack.certificate_of("cassandra") == renewed["cassandra"]
    assert pod_uids(stack, "app.kubernetes.io/component=server") == servers


def test_the_collector_scrapes_each_service_at_a_port_that_callers_do_not_reach(stack):
    resources = rendered_objects(
        render_observability({"monitors": {"interval": "1s"}, "observability": {"profile": "control"}})
    )
    collector = yaml.safe_load(of_kind(resources, "ConfigMap")["nvcf-observability"]["data"]["collector.yaml"])
    with scraping.prometheus(stack.cluster, resources, collector) as query:
        until(lambda: {it["service"] for it in query("max_over_time(up[5m]) == 1")} == {*catalog.SERVICES, "ui"})
        # Without this series, the autoscaler's PromQL source makes no changes.
        assert query("last_over_time(fnplane_dispatcher_up[5m])")
    refused(stack.plane.anonymous.get("/metrics"), 401, "Send an API key or a token")
    refused(
        httpx.get(f"http://{stack.address_of('invocation')}:8080/metrics", timeout=DEADLINE, trust_env=False),
        401,
        "Send an API key or a token",
    )


def test_a_backup_is_taken_while_the_plane_serves(stack):
    script = "FNPLANE_PASSPHRASE=$(cat) python3 -m fnplane backup -"
    result = subprocess.run(
        ["kubectl", "exec", "-i", "-n", "nvcf", "deploy/backup", "--", "sh", "-c", script],
        input=b"correct horse battery staple\n",
        env=environment(**stack.cluster.variables),
        capture_output=True,
        timeout=4 * DEADLINE,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout


def test_an_upgrade_rolls_every_service_and_changes_the_certificate_and_no_call_fails(stack):
    services, servers = pod_uids(stack, SERVICES), pod_uids(stack, "app.kubernetes.io/component=server")
    secrets, key = generated_secrets(stack), stack.plane.key("invoke_function")["value"]

    with steady_calls(stack):
        stack.assert_success(stack.install("--set", "tls.mode=certManager", image=NEXT_IMAGE))
        issued = {it["metadata"]["namespace"]: cert_manager.issue(stack, it) for it in stack.get_all("certificates")}
        for port, namespace in [(GATEWAY_PORT, "nvcf"), (GRPC_PORT, "nvcf"), (NATS_PORT, "nats-system")]:
            until(
                lambda port=port, namespace=namespace: served_certificate(stack, port) == issued[namespace],
                within=5 * DEADLINE,
            )
        until(lambda: not pod_uids(stack, SERVICES) & services)

    assert len(pod_uids(stack, SERVICES)) == len(services) == len([*catalog.SERVICES, "gateway", "ui"])
    assert pod_uids(stack, "app.kubernetes.io/component=server") == servers
    changed = {secret_key[1] for secret_key, it in generated_secrets(stack).items() if it != secrets.get(secret_key)}
    # The OpenBao secret changes because it now holds the authority.
    assert changed == {"fnplane-tls", "fnplane-issuer-trust", "fnplane-openbao"}
    headers = {"authorization": f"Bearer {key}"}
    assert ok(stack.plane.anonymous.post(f"/v2/nvcf/pexec/{stack.echo}", json=[1], headers=headers)) == [1]
    assert stack.cluster.get(*RECEIPT, namespace="nvcf")["data"]["image"] == NEXT_IMAGE
    completed = stack.cluster.get("events", "--all-namespaces", "--field-selector", "reason=Completed")
    jobs = [it["involvedObject"]["name"] for it in sorted(completed, key=lambda it: it["lastTimestamp"])]
    migrated = [name.removeprefix("migrate-") for name in jobs if name.startswith("migrate-")]
    assert migrated == ["apikeys", "ess", "icms", "api", "tasks", "invocation"]


def test_refused_upgrade_path_or_trust_bundle_changes_nothing(stack):
    def state():
        resources = stack.get_all("deployments,statefulsets,secrets")
        return [it["metadata"].get("generation") or it["metadata"]["resourceVersion"] for it in resources]

    def refusal(*options, **install_options):
        result = stack.install(*options, image="localhost/never:1", **install_options)
        assert result.returncode == 1, result
        return result.stdout + result.stderr

    before, receipt = state(), stack.cluster.get(*RECEIPT, namespace="nvcf")["data"]
    for version, helm in zip(("0.0.9", "0.3.0"), HELM_VERSIONS, strict=True):
        stack.cluster.patch(*RECEIPT, changes={"data": {"stackVersion": version}}, namespace="nvcf")
        assert f"version {version} is installed" in refusal(helm=helm)
    stack.cluster.patch(*RECEIPT, changes={"data": receipt}, namespace="nvcf")
    assert "cassandra.replicaCount: the ring has 1" in refusal("--set", "cassandra.replicaCount=3")

    (bundle := stack.directory / "cut.pem").write_text((stack.directory / "ca.crt").read_text()[:300])
    result = stack.install("--set-file", f"tls.trustBundle={bundle}", "--set", "global.env.FNPLANE_LOG_LEVEL=debug")
    assert result.returncode == 1
    job_log = stack.cluster.kubectl("logs", "job/fnplane-prepare", "--namespace", "nvcf")
    assert job_log == "fnplane: tls.trustBundle must be whole certificates in PEM.\n"
    assert state() == before


def test_a_rollback_that_would_drop_members_changes_nothing(stack):
    def helm(*arguments):
        return stack.attempt("helm", *arguments, "--namespace", "nvcf")

    def scale_openbao(members):
        stack.cluster.kubectl("scale", "statefulset/openbao", "--replicas", members, "--namespace", "vault-system")

    running = [it for it in json.loads(helm("history", "fnplane", "-o", "json").stdout) if it["status"] == "deployed"]
    before = pod_uids(stack, SERVICES)
    scale_openbao(2)  # No volume is left for the second member, so it never starts.
    assert helm("rollback", "fnplane", 1).returncode == 1
    job_log = stack.cluster.kubectl("logs", "job/fnplane-rollback", "--namespace", "nvcf")
    assert job_log.startswith("fnplane: openbao has 2 members, and that revision has 1.")
    scale_openbao(1)
    stack.assert_success(helm("rollback", "fnplane", running[0]["revision"]))
    assert pod_uids(stack, SERVICES) == before


def test_openbao_is_unsealed_again_after_a_restart(stack):
    function = stack.plane.register(CONTAINER | {"secrets": [{"name": "TOKEN", "value": "hunter2"}]})
    assert function.registered["secrets"] == ["TOKEN"]
    stack.cluster.kubectl("delete", "pod", "openbao-0", "--namespace", "vault-system")

    def is_ready():
        pods = stack.get_all("pods", "app.kubernetes.io/name=openbao")
        return {each["ready"] for pod in pods for each in pod["status"].get("containerStatuses", ())} == {True}

    until(is_ready)
    # Rotation reads the keys from the vault and writes a new one.
    until(lambda: stack.plane.http.post("/v1/sys/keys/rotate").is_success)


def test_credentials_of_existing_servers_and_a_supplied_certificate_are_checked_and_distributed(stack):
    """Check how the chart's setup job, `fnplane-prepare`, handles credentials and a certificate that the user supplies.

    Only that job is run, and the chart is not installed. The job reads and writes its objects in a separate Kubernetes
    namespace, so that it does not disturb the shared control plane.
    """

    def create_secret(name, files):
        stack.cluster.create(manifest("Secret", name, "elsewhere", stringData=files))

    def prepare():
        return stack.attempt("env", f"FNPLANE_PLAN={json.dumps(plan)}", "python", "-m", "fnplane_launcher.jobs.prepare")

    plan = control_plane.plan_of(control_plane.render(control_plane.PROFILES["existing"]))
    plan |= {"namespace": "elsewhere", "trusting": ["elsewhere"]}
    plan["holders"], plan["tls"]["namespaces"] = dict.fromkeys(plan["holders"], "elsewhere"), {"elsewhere": ""}
    stack.cluster.kubectl("create", "namespace", "elsewhere")
    authority = pki.new_ca(utc_now())
    create_secret(
        "wildcard",
        pki.renew_if_due(None, authority, ["*.example.com"], utc_now()).files | {"ca.crt": pki.to_pem(authority.chain)},
    )
    create_secret("cassandra-login", {"username": "plane", "password": "p@ss: w/rd,\n"})

    assert "the Secret elsewhere/bao-login must exist, and hold role_id and secret_id, or token" in prepare().stderr
    assert len(stack.cluster.get("secrets", namespace="elsewhere")) == 2
    create_secret("bao-login", {"token": "s.token"})
    stack.assert_success(prepare())

    files = stack.secret("fnplane-ess", "elsewhere")
    store = CassandraAddress.parse(files["fnplane_store"])
    assert (store.hosts, store.password) == ((("a.example", 9142), ("b.example", 9142)), "p@ss: w/rd,")
    assert files["fnplane_vault_token"] == "s.token"
    trusted = stack.cluster.get("configmap", "fnplane-trust", namespace="elsewhere")["data"]
    assert trusted["ca.crt"] == pki.to_pem(authority.chain)


@pytest.mark.parametrize("helm", HELM_VERSIONS)
def test_the_api_server_accepts_every_profile(stack, helm):
    wanted = [{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": it}} for it in control_plane.NAMESPACES]
    stack.cluster.kubectl("apply", "--server-side", "--filename", "-", input=as_list(wanted))
    resources = [it for values in control_plane.PROFILES.values() for it in control_plane.render(values, version=helm)]
    stack.assert_accepts(resources)
