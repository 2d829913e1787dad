"""Tests of docker-compose.yaml and the Dockerfiles on a real Docker engine.

The tests share one control plane, so each must leave it running.
"""

import io
import json
import os
import shlex
import zipfile
from contextlib import closing, contextmanager

import httpx2 as httpx
import pytest

from tests.support.compose.images import ROOT
from tests.support.console import ConsoleClient
from tests.support.distributed_stack import status_of
from tests.support.folders import UserFolder
from tests.support.plane import PROBE, Plane, bearer, ok, refused
from tests.support.polling import start_pending_call
from tests.support.servers.package_index import wheel
from tests.support.servers.programs import install_debian_packages
from tests.support.waiting import DEADLINE, until

# The timeout is long because the first test also waits for the downloads and the image builds.
pytestmark = [pytest.mark.real, pytest.mark.timeout(1800)]

URL = "http://127.0.0.1:8080"
PASSPHRASE = "correct horse battery staple"
CLUSTERS = "/v1/accounts/nvcf-default/clusters"
ECHO = {
    "name": "echo",
    "inferenceUrl": "/echo",
    "containerImage": "process:///examples/echo",
    "containerArgs": "python server.py",
}


@pytest.fixture(autouse=True)
def _on_engine_host(engine):
    with engine.as_localhost():
        yield


def bootstrap_secret(compose):
    return compose("exec", "-T", "apikeys", "cat", "/secrets/fnplane_bootstrap_secret")


@pytest.fixture
def plane(compose, tmp_path):
    with closing(Plane(URL, tmp_path, bootstrap_secret=bootstrap_secret(compose))) as plane:
        yield plane


def container(compose, service):
    return compose("ps", "--all", "--quiet", service)


def test_key_function_and_secret_survive_down_and_up(engine, compose, plane):
    def agent_processes():
        return engine.docker("top", container(compose, "agent")).splitlines()[1:]

    def function_secrets():
        return ok(plane.anonymous.post(function.pexec_path, headers=bearer(key)))["secrets"]

    def running_instances():
        return {instance["instanceId"] for instance in function.instances("RUNNING")}

    key = plane.key("invoke_function")["value"]
    compose("exec", "-T", "agent", "sh", "-c", "cat > /home/fnplane/probe.py", input=PROBE.read_text())
    definition = {"name": "probe", "inferenceUrl": "/inspect", "secrets": [{"name": "TOKEN", "value": "hunter2"}]}
    definition |= {"containerImage": "process:///home/fnplane", "containerArgs": "python probe.py"}
    function = plane.register(definition).deploy(minInstances=2, maxInstances=2)
    until(lambda: len(running_instances()) == 2)
    assert sum("probe.py" in line for line in agent_processes()) == 2
    assert function_secrets() == {"TOKEN": "hunter2"}
    before = running_instances()
    (cluster,) = ok(plane.http.get(CLUSTERS))

    compose("down")
    assert engine.docker("ps", "--all", "--quiet") == ""
    compose.up()

    assert [it["clusterId"] for it in ok(plane.http.get(CLUSTERS))] == [cluster["clusterId"]]
    until(lambda: len(running_instances() - before) == 2)
    assert function_secrets() == {"TOKEN": "hunter2"}

    function.undeploy()
    until(lambda: function.instances() == [])
    until(lambda: not any("probe.py" in line or "supervisor.py" in line for line in agent_processes()))


def test_examples_run_and_a_second_up_recreates_nothing(compose, plane):
    function = plane.register(ECHO).deploy()
    agent = container(compose, "agent")
    compose.up()
    assert container(compose, "agent") == agent
    assert ok(function.call("/echo", json={"message": "héllo"})) == {"message": "héllo"}
    function.undeploy()


def test_uploaded_folder_runs_with_its_packages(plane, tmp_path):
    with closing(UserFolder(plane, tmp_path)) as folder:
        folder.write(*(built := wheel("greeter")))
        folder.write("requirements.txt", f"--no-index\n./{built[0]}")
        folder.write("run.sh", "#!/bin/sh\nexec python main.py\n")
        (folder.directory / "run.sh").chmod(0o755)
        folder.describe(command="./run.sh")
        folder.deploy(env={"FNPLANE_SERVER": URL, "FNPLANE_TOKEN": plane.token, "XDG_CONFIG_HOME": str(tmp_path)})
        assert folder.evaluate("__import__('greeter').__file__").startswith("/home/fnplane/bundles/")


def test_only_the_bootstrap_secret_gets_an_admin_token(compose, plane):
    refused(plane.anonymous.post("/v1/admin/keys"), 401, "Send the bootstrap secret")
    refused(plane.anonymous.get("/metrics"), 401, "Send an API key or a token")
    install_debian_packages({"curl": "curl"})
    docs = (ROOT / "docs/how-to/compose.md").read_text().splitlines()
    (line,) = (it.removeprefix("docker compose ") for it in docs if "| curl" in it)
    ok(plane.anonymous.get(CLUSTERS, headers=bearer(json.loads(compose.shell(line))["value"])))


def test_console_is_served_and_accepts_the_bootstrap_secret(compose):
    with ConsoleClient(URL) as page:
        ok(page.get("/ui/static/js/main.js"))
        refused(page.post("/ui/session", json={}), 401, "Open admin is off")
        page.sign_in(bootstrap_secret(compose))
        ok(page.get(f"/ui/api{CLUSTERS}"))


def test_a_large_result_is_kept_behind_a_link(plane):
    function = plane.register(ECHO).deploy()
    body = os.urandom(6 * 1024 * 1024)
    response = function.pexec(content=body, headers={"content-type": "application/octet-stream"})
    assert response.status_code == 302, response.text
    with zipfile.ZipFile(io.BytesIO(ok(plane.anonymous.get(response.headers["location"])))) as archive:
        assert [archive.read(name) for name in archive.namelist()] == [body]
    function.undeploy()


def test_a_slow_call_is_polled_for(plane):
    streaming = {"name": "streaming", "inferenceUrl": "/stream", "containerImage": "process:///examples/streaming"}
    function = plane.register(ECHO | streaming).deploy()
    accepted = start_pending_call(function, json={"text": "word " * 50})
    assert ok(function.poll(accepted)).count(b"data:") == 50
    function.undeploy()


def test_reval_image_can_render_a_chart(compose):
    script = "cd /tmp && helm create chart && helm template chart"
    assert "kind: Deployment" in compose("exec", "-T", "reval", "sh", "-c", script)


def test_openbao_is_unsealed_again_after_it_restarts(engine, compose):
    def unseal_count():
        return compose("logs", "unsealer").count("Unsealed")

    before = unseal_count()
    engine.docker("restart", container(compose, "openbao"))
    until(lambda: unseal_count() > before)
    until(lambda: "200" in vault_statuses(compose, "apikeys", "apikeys/signing-keys"))


def vault_statuses(compose, service, *entries):
    """Log in to OpenBao as `service`, and try to read each path in `entries`.

    Return the HTTP status of each read, as a string.
    """
    program = f"""
import httpx2 as httpx, pathlib
login = {{it: pathlib.Path(f"/secrets/fnplane_vault_{{it}}").read_text() for it in ("role_id", "secret_id")}}
auth = httpx.post("http://openbao:8200/v1/auth/approle/login", json=login, timeout=60).json().get("auth") or {{}}
for entry in {entries!r}:
    url = f"http://openbao:8200/v1/secret/data/fnplane/{{entry}}"
    print(httpx.get(url, headers={{"X-Vault-Token": auth.get("client_token", "none")}}, timeout=60).status_code)
"""
    return compose.python(service, program).split()


def test_a_service_reads_only_its_own_keys(compose):
    entries = ("apikeys/signing-keys", "ess/master-keys")
    assert vault_statuses(compose, "apikeys", *entries) == ["200", "403"]
    assert vault_statuses(compose, "ess", *entries)[0] == "403"


def test_cassandra_refuses_its_factory_password_and_another_services_tables(compose):
    program = """
import pathlib, urllib.parse
from cassandra.auth import PlainTextAuthProvider
from cassandra.cluster import Cluster
own = urllib.parse.urlsplit(pathlib.Path("/secrets/fnplane_store").read_text())
options = {"connect_timeout": 60, "control_connection_timeout": 60, "schema_metadata_enabled": False}
for login in [("cassandra", "cassandra"), (own.username, own.password)]:
    try:
        with Cluster(["cassandra"], auth_provider=PlainTextAuthProvider(*login), **options) as cluster:
            cluster.connect().execute("SELECT * FROM fnplane_icms.instance_event", timeout=60)
    except Exception as error:
        print(error)
"""
    factory, neighbour = compose.python("api", program).splitlines()
    assert "Bad credentials" in factory
    assert "api has no SELECT permission" in neighbour


def test_functions_cannot_reach_control_plane_secrets_or_open_admin(engine, compose):
    (gateway,) = json.loads(engine.docker("inspect", container(compose, "gateway")))
    address = gateway["NetworkSettings"]["Networks"]["fnplane_plane"]["IPAddress"]
    program = f"""
import httpx2 as httpx, os
print(os.getuid(), *os.listdir("/secrets"))
http = httpx.Client(timeout=httpx.Timeout(60, connect=5))
for host in ("agent-gateway", "{address}"):
    try:
        print(http.post(f"http://{{host}}:8080/v1/admin/keys", headers={{"host": "localhost"}}).status_code)
    except (httpx.ConnectError, httpx.ConnectTimeout):
        print("unreachable")
"""
    assert compose.python("agent", program).splitlines() == ["10001 fnplane_cluster_key", "404", "unreachable"]


def test_only_gateway_and_grpc_ports_are_published_and_only_on_loopback(engine, compose):
    containers = json.loads(engine.docker("inspect", *compose("ps", "--quiet").split()))
    published = [it for each in containers for ports in each["NetworkSettings"]["Ports"].values() for it in ports or ()]
    assert sorted((it["HostIp"], it["HostPort"]) for it in published) == [("127.0.0.1", "10081"), ("127.0.0.1", "8080")]


def test_open_admin_is_refused_off_loopback(compose):
    public = {"FNPLANE_PUBLISH_HOST": "0.0.0.0", "FNPLANE_OPEN_ADMIN": "true"}
    result = compose.attempt("run", "--rm", "-T", "secrets", variables=public)
    assert result.returncode == 1
    assert "Set FNPLANE_OPEN_ADMIN=false" in result.stdout + result.stderr


def test_open_admin_can_be_turned_on(compose):
    compose.up(FNPLANE_OPEN_ADMIN="true")
    assert ok(httpx.post(f"{URL}/v1/admin/keys", timeout=DEADLINE, trust_env=False))["value"]
    with ConsoleClient(URL) as page:
        page.sign_in()


def test_live_backup_restores_after_every_volume_is_lost(compose, plane, tmp_path):
    function = plane.register(ECHO | {"secrets": [{"name": "TOKEN", "value": "hunter2"}]}).deploy()
    key = plane.key("invoke_function")["value"]
    large = function.pexec(content=os.urandom(6 * 1024 * 1024), headers={"content-type": "application/octet-stream"})
    result = ok(plane.anonymous.get(large.headers["location"]))

    file = shlex.quote(str(tmp_path / "plane.backup"))
    # After a slow start, `invocation` creates its tables on first use, and a backup that overlaps a migration is
    # refused. So migrate first.
    compose("exec", "-T", "invocation", "fnplane", "migrate", "invocation")
    compose.shell(f"run --rm -T --no-deps backup backup - > {file}", FNPLANE_PASSPHRASE=PASSPHRASE)
    compose("down", "--volumes")
    compose.shell(f"run --rm -T backup restore - < {file}", FNPLANE_PASSPHRASE=PASSPHRASE)
    compose.up()

    until(lambda: plane.anonymous.post(function.pexec_path, json=[1], headers=bearer(key)).content == b"[1]")
    assert ok(plane.anonymous.get(large.headers["location"])) == result


@contextmanager
def run_example(engine, base_image, name):
    """Build and run an example's image, and yield an HTTP client for the container."""
    tag = f"localhost/{name}"
    engine.docker("build", "--build-arg", f"BASE_IMAGE={base_image}", "--tag", tag, ROOT / "examples" / name)
    started = engine.docker("run", "--detach", "--publish", "127.0.0.1::8000", tag)
    try:
        url = f"http://{engine.docker('port', started, '8000')}"
        until(lambda: status_of(f"{url}/v2/health/ready") == 200)
        with httpx.Client(base_url=url, timeout=DEADLINE, trust_env=False) as http:
            yield http
    finally:
        engine.docker("rm", "--force", started)


def test_the_echo_example_runs_as_a_container(engine, base_image):
    with run_example(engine, base_image, "echo") as http:
        assert ok(http.post("/echo", json={"message": "héllo"})) == {"message": "héllo"}


def test_the_streaming_example_runs_as_a_container(engine, base_image):
    with run_example(engine, base_image, "streaming") as http:
        events = http.post("/stream", json={"text": "one two"}).text
    assert events == 'data: {"word": "one"}\n\ndata: {"word": "two"}\n\n'
