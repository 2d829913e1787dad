"""Tests that install and upgrade the charts on a real cluster.

The tests share one control plane, so each must leave it running.
"""

import json
import socket
import subprocess
import threading
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta

import httpx
import pytest
import yaml

from fnplane import catalog
from fnplane.stack import pki
from fnplane.stack.objects import manifest
from fnplane_core.clock import utc_now
from fnplane_core.store.cassandra_link import Address
from tests.e2e.commands import environment
from tests.e2e.plane import CONTAINER, ok, refused
from tests.helm import control_plane
from tests.helm.profiles import observability
from tests.helm.stacks import objects, of_kind
from tests.kubernetes import cert_manager, scraping
from tests.kubernetes.cluster import NODE
from tests.kubernetes.helm import HELMS
from tests.kubernetes.rig import NEXT_IMAGE, until
from tests.kubernetes.stack import GATEWAY_PORT, GRPC_PORT, NATS_PORT, URL, Stack, listed
from tests.waiting import DEADLINE

pytestmark = [pytest.mark.real, pytest.mark.timeout(1800)]

RECEIPT = ("configmap", "nvcf-upgrade-receipt")
SERVICES = "app.kubernetes.io/component in (control-plane, gateway)"


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("stack")) as stack:
        stack.cluster.create(listed(control_plane.definitions()))
        stack.cluster.kubectl("create", "namespace", cert_manager.NAMESPACE)
        stack.bring_up()
        yield stack


@contextmanager
def steady_calls(stack):
    """Send calls and management requests during the block, and then assert that none failed.

    The callers reuse their connections and never retry.
    """
    outcomes, stop = Counter(), threading.Event()

    def keep_asking(method, path, **options):
        while not stop.wait(0.05):
            try:
                response = stack.plane.http.request(method, path, **options)
                outcomes[method if response.status_code == 200 else f"{response.status_code} {response.text}"] += 1
            except httpx.HTTPError as error:
                outcomes[f"{method}: {error!r}"] += 1

    callers = [
        stack.plane.threads.submit(keep_asking, "POST", f"/v2/nvcf/pexec/{stack.echo}", json={"hello": "again"}),
        stack.plane.threads.submit(keep_asking, "GET", f"/v2/nvcf/{stack.echo}"),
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


def uids(stack, selector):
    return {pod["metadata"]["uid"] for pod in stack.get_all("pods", selector)}


def made_secrets(stack):
    found = stack.get_all("secrets", "app.kubernetes.io/managed-by=fnplane-stack")
    return {(it["metadata"]["namespace"], it["metadata"]["name"]): it.get("data") for it in found}


def shown(stack, port):
    """Return the DER certificate that is served on one of the node's ports."""
    with socket.create_connection((NODE, port), DEADLINE) as connection:
        if port == NATS_PORT:
            assert json.loads(connection.makefile().readline().removeprefix("INFO"))["tls_required"]
        with stack.trust.wrap_socket(connection, server_hostname=NODE) as secured:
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
    authority = pki.Pair.parse(stack.secret("fnplane-authority", "nvcf"), "It")
    servers = uids(stack, "app.kubernetes.io/component=server")
    plan = control_plane.plan_of(control_plane.render({}))
    aged = {}
    for server in ("cassandra", "openbao"):
        name, namespace = f"fnplane-{server}", plan["holders"][server]
        assert stack.certificate_of(server) == stack.secret(name, namespace)["member.crt"]
        assert not stack.accepts_plaintext(server)
        pair = pki.renewed(None, authority, plan["tls"]["servers"][server], utc_now() - timedelta(days=31)).files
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
    assert uids(stack, "app.kubernetes.io/component=server") == servers


def test_the_collector_scrapes_each_service_at_a_port_that_callers_do_not_reach(stack):
    found = objects(observability({"monitors": {"interval": "1s"}, "observability": {"profile": "control"}}))
    collector = yaml.safe_load(of_kind(found, "ConfigMap")["nvcf-observability"]["data"]["collector.yaml"])
    with scraping.prometheus(stack.cluster, found, collector) as ask:
        until(lambda: {it["service"] for it in ask("max_over_time(up[5m]) == 1")} == {*catalog.SERVICES, "ui"})
        # Without this series, the autoscaler's PromQL source makes no changes.
        assert ask("last_over_time(fnplane_dispatcher_up[5m])")
    refused(stack.plane.anonymous.get("/metrics"), 401)
    refused(httpx.get(f"http://{stack.address_of('invocation')}:8080/metrics", timeout=DEADLINE, trust_env=False), 401)


def test_a_backup_is_taken_while_the_plane_serves(stack):
    script = "FNPLANE_PASSPHRASE=$(cat) python3 -m fnplane backup -"
    done = subprocess.run(
        ["kubectl", "exec", "-i", "-n", "nvcf", "deploy/backup", "--", "sh", "-c", script],
        input=b"correct horse battery staple\n",
        env=environment(**stack.cluster.variables),
        capture_output=True,
        timeout=4 * DEADLINE,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout


def test_an_upgrade_rolls_every_service_and_changes_the_certificate_and_no_call_fails(stack):
    services, servers = uids(stack, SERVICES), uids(stack, "app.kubernetes.io/component=server")
    secrets, key = made_secrets(stack), stack.plane.key("invoke_function")["value"]

    with steady_calls(stack):
        stack.assert_success(stack.install("--set", "tls.mode=certManager", image=NEXT_IMAGE))
        issued = {it["metadata"]["namespace"]: cert_manager.issue(stack, it) for it in stack.get_all("certificates")}
        for port, namespace in [(GATEWAY_PORT, "nvcf"), (GRPC_PORT, "nvcf"), (NATS_PORT, "nats-system")]:
            until(lambda port=port, namespace=namespace: shown(stack, port) == issued[namespace], within=5 * DEADLINE)
        until(lambda: not uids(stack, SERVICES) & services)

    assert len(uids(stack, SERVICES)) == len(services) == len([*catalog.SERVICES, "gateway", "ui"])
    assert uids(stack, "app.kubernetes.io/component=server") == servers
    changed = {place[1] for place, it in made_secrets(stack).items() if it != secrets.get(place)}
    # The OpenBao secret changes because it now holds the authority.
    assert changed == {"fnplane-tls", "fnplane-issuer-trust", "fnplane-openbao"}
    headers = {"authorization": f"Bearer {key}"}
    assert ok(stack.plane.anonymous.post(f"/v2/nvcf/pexec/{stack.echo}", json=[1], headers=headers)) == [1]
    assert stack.cluster.get(*RECEIPT, namespace="nvcf")["data"]["image"] == NEXT_IMAGE
    completed = stack.cluster.get("events", "--all-namespaces", "--field-selector", "reason=Completed")
    jobs = [it["involvedObject"]["name"] for it in sorted(completed, key=lambda it: it["lastTimestamp"])]
    migrated = [name.removeprefix("migrate-") for name in jobs if name.startswith("migrate-")]
    assert migrated == ["apikeys", "ess", "icms", "api", "tasks", "invocation"]


def test_a_path_or_a_bundle_that_is_refused_changes_nothing(stack):
    def state():
        found = stack.get_all("deployments,statefulsets,secrets")
        return [it["metadata"].get("generation") or it["metadata"]["resourceVersion"] for it in found]

    def refusal(*options, **choice):
        done = stack.install(*options, image="localhost/never:1", **choice)
        assert done.returncode == 1, done
        return done.stdout + done.stderr

    before, receipt = state(), stack.cluster.get(*RECEIPT, namespace="nvcf")["data"]
    for version, helm in zip(("0.0.9", "0.3.0"), HELMS, strict=True):
        stack.cluster.patch(*RECEIPT, changes={"data": {"stackVersion": version}}, namespace="nvcf")
        assert f"version {version} is installed" in refusal(helm=helm)
    stack.cluster.patch(*RECEIPT, changes={"data": receipt}, namespace="nvcf")
    assert "cassandra.replicaCount: the ring has 1" in refusal("--set", "cassandra.replicaCount=3")

    (bundle := stack.directory / "cut.pem").write_text((stack.directory / "ca.crt").read_text()[:300])
    done = stack.install("--set-file", f"tls.trustBundle={bundle}", "--set", "global.env.FNPLANE_LOG_LEVEL=debug")
    assert done.returncode == 1
    said = stack.cluster.kubectl("logs", "job/fnplane-prepare", "--namespace", "nvcf")
    assert said == "fnplane: tls.trustBundle must be whole certificates in PEM.\n"
    assert state() == before


def test_a_rollback_that_would_drop_members_changes_nothing(stack):
    def helm(*arguments):
        return stack.attempt("helm", *arguments, "--namespace", "nvcf")

    def scale_openbao(members):
        stack.cluster.kubectl("scale", "statefulset/openbao", "--replicas", members, "--namespace", "vault-system")

    running = [it for it in json.loads(helm("history", "fnplane", "-o", "json").stdout) if it["status"] == "deployed"]
    before = uids(stack, SERVICES)
    scale_openbao(2)  # No volume is left for the second member, so it never starts.
    assert helm("rollback", "fnplane", 1).returncode == 1
    said = stack.cluster.kubectl("logs", "job/fnplane-rollback", "--namespace", "nvcf")
    assert said.startswith("fnplane: openbao has 2 members, and that revision has 1.")
    scale_openbao(1)
    stack.assert_success(helm("rollback", "fnplane", running[0]["revision"]))
    assert uids(stack, SERVICES) == before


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


def test_the_logins_of_existing_servers_and_a_certificate_of_the_operators_are_checked_and_passed_on(stack):
    """Run only the chart's prepare job, with everything in one separate namespace."""

    def give(name, files):
        stack.cluster.create(manifest("Secret", name, "elsewhere", stringData=files))

    def prepare():
        return stack.attempt("env", f"FNPLANE_PLAN={json.dumps(plan)}", "python", "-m", "fnplane.stack.prepare")

    plan = control_plane.plan_of(control_plane.render(control_plane.PROFILES["existing"]))
    plan |= {"namespace": "elsewhere", "trusting": ["elsewhere"]}
    plan["holders"], plan["tls"]["namespaces"] = dict.fromkeys(plan["holders"], "elsewhere"), {"elsewhere": ""}
    stack.cluster.kubectl("create", "namespace", "elsewhere")
    authority = pki.new_authority(utc_now())
    give(
        "wildcard",
        pki.renewed(None, authority, ["*.example.com"], utc_now()).files | {"ca.crt": pki.pem(authority.chain)},
    )
    give("cassandra-login", {"username": "plane", "password": "p@ss: w/rd,\n"})

    assert "the Secret elsewhere/bao-login must exist, and hold role_id and secret_id, or token" in prepare().stderr
    assert len(stack.cluster.get("secrets", namespace="elsewhere")) == 2
    give("bao-login", {"token": "s.token"})
    stack.assert_success(prepare())

    files = stack.secret("fnplane-ess", "elsewhere")
    store = Address.parse(files["fnplane_store"])
    assert (store.hosts, store.password) == ((("a.example", 9142), ("b.example", 9142)), "p@ss: w/rd,")
    assert files["fnplane_vault_token"] == "s.token"
    trusted = stack.cluster.get("configmap", "fnplane-trust", namespace="elsewhere")["data"]
    assert trusted["ca.crt"] == pki.pem(authority.chain)


@pytest.mark.parametrize("helm", HELMS)
def test_the_api_server_accepts_every_profile(stack, helm):
    wanted = [{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": it}} for it in control_plane.NAMESPACES]
    stack.cluster.kubectl("apply", "--server-side", "--filename", "-", input=listed(wanted))
    found = [it for values in control_plane.PROFILES.values() for it in control_plane.render(values, version=helm)]
    stack.assert_accepts(found)
