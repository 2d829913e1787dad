"""Tests of the `docker` runtime, on Docker and on Podman, on a host that only makes outbound connections."""

import io
import json
import os
import shlex
import socket
import subprocess
import zipfile
from contextlib import ExitStack, nullcontext
from pathlib import Path

import httpx2 as httpx
import psutil
import pytest

from tests.support.artifacts import FILES, check_container_artifacts, private_bucket_artifacts
from tests.support.containers.agent_host import add_registry_credential
from tests.support.containers.checks import (
    check_assets,
    check_exports,
    check_function_log,
    check_log_flood,
    start_log_flood,
)
from tests.support.containers.engine import DockerEngine, PodmanEngine
from tests.support.containers.rig import CONTROL_PLANE_ADDRESS, DENIED_ADDRESS, OPEN_PORT, TELEMETRY_PORT
from tests.support.containers.stand_in import job_image, stand_in_image
from tests.support.live_files import contents
from tests.support.logs import PROGRESS_BAR_PROGRAM, check_prints_and_progress_bar
from tests.support.network import ip
from tests.support.otlp import OtlpSink
from tests.support.plane import ok, refused
from tests.support.secret_checks import check_secret_variables
from tests.support.servers.file_server import FileServer
from tests.support.summaries import until_summary
from tests.support.tasks import (
    CHECKPOINTS,
    ON_CPU,
    SAVES_ON_SIGTERM,
    SURVIVES_SIGTERM,
    Task,
    check_example_task,
    python_arguments,
)
from tests.support.waiting import DEADLINE, throughout, until

pytestmark = pytest.mark.real

H100 = {"gpu": "H100", "instanceType": "NCP.GPU.H100_1x"}
EXAMPLES = Path(__file__).parents[3] / "examples"
NET_BIND_SERVICE = 1 << 10
DNS_PORT = 53

on_one_engine = pytest.mark.parametrize("shared_rig", [DockerEngine], ids=["docker"], indirect=True)


def shell(function, command):
    return ok(function.call("/shell", params={"command": command}))


def download_outputs(plane, response):
    assert response.status_code == 302, response.text
    with zipfile.ZipFile(io.BytesIO(ok(plane.anonymous.get(response.headers["location"])))) as archive:
        return {name: archive.read(name) for name in archive.namelist() if not name.endswith(".response")}


def test_private_image_is_deployed_called_scaled_to_zero_and_woken(rig):
    function = rig.function(secrets=[{"name": "TOKEN", "value": "hunter2"}], containerArgs="--model 'a b; $(id)'")
    observed = ok(function.deploy(**H100).call())
    assert (observed["secrets"], observed["argv"]) == ({"TOKEN": "hunter2"}, ["--model", "a b; $(id)"])
    assert (observed["uid"], observed["capabilities"], observed["no_new_privileges"]) == (0, NET_BIND_SERVICE, True)
    assert observed["environment"].items() >= {"NVIDIA_VISIBLE_DEVICES": "0", "NVCF_BACKEND": "box"}.items()
    assert observed["headers"]["nvcf-large-output-dir"] == f"/var/inf/response/{observed['headers']['nvcf-reqid']}"
    assert [event["reason"] for event in function.events() if "Pull" in event["reason"]] == ["Pulling", "Pulled"]

    inspected = rig.agent_host.engine.inspect(rig.container(function))
    assert "hunter2" not in json.dumps(inspected)
    assert not inspected["NetworkSettings"]["Ports"]
    limits = inspected["HostConfig"]
    assert 400 << 20 < limits["Memory"] == observed["shm_bytes"] < 512 << 20
    assert (limits["CpuQuota"] > 0, limits["PidsLimit"] > 0) == (True, True)
    assert not [
        it for it in psutil.Process(rig.agent_host.agent.process.pid).net_connections() if it.status == "LISTEN"
    ]

    function.patch(minInstances=0, scaleToZeroAfter="PT1S")
    until(lambda: not function.instances() and not rig.leftovers())
    woken = ok(function.call())
    assert (woken["boot"] != observed["boot"], woken["secrets"]) == (True, {"TOKEN": "hunter2"})


def test_server_on_the_containers_loopback_is_reported_while_it_starts(rig):
    function = rig.function(environment={"BIND": "127.0.0.1"})
    ok(function.try_deploy(**H100))
    found = until_summary(function, "STARTING", "REFUSED", "must listen on 0.0.0.0:8000, not on 127.0.0.1")
    assert "/v2/health/ready" in found["message"]


def test_non_root_user_gets_live_secrets_and_outputs_but_no_host_files(rig, tmp_path):
    image = rig.public.push(stand_in_image(user="999", environment={"HOME": "/tmp"}), "acme/unprivileged:1")
    health = {"protocol": "HTTP", "uri": "/", "port": 9000, "timeout": "PT10S", "expectedStatusCode": 200}
    function = rig.function(
        image,
        secrets=[{"name": "A", "value": "old"}],
        environment={"NVIDIA_VISIBLE_DEVICES": "all", "LISTEN_ON": "9000"},
        inferenceUrl="/shell",
        inferencePort=9000,
        health=health,
    ).deploy()
    observed = ok(function.call())
    assert (observed["uid"], observed["secrets"], observed["environment"]["NVIDIA_VISIBLE_DEVICES"]) == (
        999,
        {"A": "old"},
        "void",
    )
    ok(rig.plane.http.put(f"/v2/nvcf/secrets/{function.ids}", json={"secrets": [{"name": "A", "value": "new"}]}), 204)
    until(lambda: ok(function.call())["secrets"] == {"A": "new"})
    assert "Read-only" in shell(function, "touch /var/secrets/more")["output"]
    (home,) = (rig.agent_host.data_dir / "containers").iterdir()
    assert home.stat().st_mode & 0o077 == 0

    (tmp_path / "private").write_text("the host's")
    command = f"mkdir a; echo ours > a/result; ln -s {tmp_path} folder; ln -s {tmp_path}/private file; mkfifo pipe"
    response = function.pexec(headers={"x-options": json.dumps({"command": command})})
    assert download_outputs(rig.plane, response) == {"a/result": b"ours\n"}
    assert (tmp_path / "private").read_text() == "the host's"


def test_secrets_are_variables_and_rotate_without_failing_a_call(rig):
    def check_saved_state(function):
        records = contents(rig.agent_host.data_dir, "containers/*/instance.json")
        assert records
        assert b"old-value" not in b"".join(records)

    check_secret_variables(rig.function, check_saved_state, **H100)


def test_accounts_share_no_image_network_or_volume(rig):
    mounts = [{"name": "weights", "mountPath": "/models"}, {"name": "scratch", "mountPath": "/scratch"}]
    own_function = rig.function(by_digest := f"{rig.image.removesuffix(':1')}@{rig.private.digests[rig.image]}")
    own_function.deploy(volumes=mounts)
    assert shell(own_function, "cat /models/config.json && echo kept > /scratch/note") == {"code": 0, "output": "{}"}
    assert (rig.agent_host.directory.parent / "scratch" / "note").read_text() == "kept\n"
    assert "Read-only" in shell(own_function, "touch /models/more")["output"]
    assert "theirs" in rig.function().try_deploy(volumes=[{"name": "theirs", "mountPath": "/m"}]).text

    inspected = rig.agent_host.engine.inspect(rig.container(own_function))
    (network,) = inspected["NetworkSettings"]["Networks"].values()
    with rig.other_account() as other_account:
        copies = [rig.function(name, plane=other_account) for name in (rig.image, by_digest)]
        for copy in copies:
            ok(copy.try_deploy())
        other_function = rig.function(rig.public.push(stand_in_image(), "acme/public:1"), plane=other_account).deploy()
        target = {"host": network["IPAddress"], "port": 8000}
        assert [ok(it.call("/connect", params=target)) for it in (own_function, other_function)] == [True, False]
        for copy in copies:
            assert "cannot be pulled without credentials" in copy.until_status("ERROR").health_error()


@pytest.mark.parametrize("shared_rig", [PodmanEngine], ids=["podman"], indirect=True)
def test_no_account_pulls_with_the_hosts_registry_credentials(rig):
    with rig.agent_host.engine.logged_in(rig.private.host, "dev", "s3cret-pull"), rig.other_account() as other_account:
        transport = httpx.HTTPTransport(uds=rig.agent_host.engine.url.removeprefix("unix://"))
        # First confirm that a pull without credentials does fall back to the host's.
        with httpx.Client(transport=transport, timeout=DEADLINE) as engine:
            pulled = engine.post("http://localhost/images/create", params={"fromImage": rig.image})
        assert pulled.is_success
        assert '"error"' not in pulled.text
        assert (
            "cannot be pulled without credentials" in rig.function(plane=other_account).deploy("ERROR").health_error()
        )


def test_a_container_reaches_only_what_is_allowed_and_only_the_agent_reaches_it(rig):
    agent_host, function = rig.agent_host, rig.function().deploy()
    (network,) = agent_host.engine.inspect(rig.container(function))["NetworkSettings"]["Networks"].values()
    address, closed_port = network["IPAddress"], OPEN_PORT + 1

    def reaches(host, port):
        return ok(function.call("/connect", params={"host": host, "port": port}))

    def connects(user, timeout=5):
        dial = ["timeout", str(timeout), "bash", "-c", f": </dev/tcp/{address}/8000"]
        return subprocess.run(dial, user=user, cwd="/", capture_output=True).returncode == 0

    def check():
        assert reaches(CONTROL_PLANE_ADDRESS, closed_port)
        for host in (DENIED_ADDRESS, agent_host.address):
            assert [reaches(host, port) for port in (closed_port, OPEN_PORT, DNS_PORT)] == [False, True, True]
        assert not reaches(network["Gateway"], closed_port)
        assert not connects("root")  # This comes from the control plane's host, which has a route to the container.
        with agent_host.engine.as_localhost():
            assert [connects("root", DEADLINE), connects("nobody")] == [True, False]

    with ExitStack() as stack:
        for host in (nullcontext, agent_host.engine.as_localhost):
            with host():
                for port in (closed_port, OPEN_PORT, DNS_PORT):
                    stack.enter_context(socket.create_server(("", port)))
        ip("route", "add", address, "via", agent_host.address)
        stack.callback(ip, "route", "delete", address)
        check()
        with agent_host.engine.stopped():
            pass
        check()
    (rules,) = agent_host.engine.firewall()
    assert all(f"daddr {link_local} goto refuse" in rules for link_local in ("169.254.0.0/16", "fe80::/10"))


@on_one_engine
def test_agent_without_a_firewall_runs_only_its_owners_containers(rig, tmp_path):
    (tmp_path / "nft").write_text("#!/bin/sh\necho Operation not supported >&2; exit 1")
    (tmp_path / "nft").chmod(0o755)
    agent, image = rig.agent_host.agent, rig.public.push(stand_in_image(), "acme/public:1")
    original = agent.settings
    agent.settings = original | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with rig.other_account() as other_account:
        other_function = rig.function(image, plane=other_account)
        try:
            restart_and_wait_for_gpu(rig.agent_host, "H100")
            until(lambda: rig.agent_host.cluster().get("firewallTrouble"))
            ok(other_function.try_deploy(**H100))
            ok(rig.function(image).deploy(**H100).call())
            assert "Operation not supported" in until(other_function.health_error)
            assert not other_function.events("Scheduled")
        finally:
            agent.settings = original
            restart_and_wait_for_gpu(rig.agent_host, "H100")
        other_function.until_status("ACTIVE")


def test_each_failure_shows_with_its_cause(rig):
    missing, exits = rig.function(f"{rig.public.host}/acme/missing:1"), rig.function(environment={"EXIT_AT_BOOT": "3"})
    unbuilt, memory_hog = rig.function("localhost/unbuilt"), rig.function()
    for function in (missing, exits, unbuilt, memory_hog):
        ok(function.try_deploy(**H100))
    assert f"{rig.public.host}/acme/missing:1 cannot be pulled" in missing.until_status("ERROR").health_error()
    assert "The host has no image localhost/unbuilt" in unbuilt.until_status("ERROR").health_error()
    cause, *log = exits.until_status("ERROR").health_error().splitlines()
    assert cause == "The function exited with code 3. Last log lines:"
    assert sorted(log) == ["loading the model", "weights are missing"]

    refused(memory_hog.until_status("ACTIVE").call("/eat"), 500, "The function failed")
    # Read the event, because the replacement's start soon clears the deployment's error.
    error = until(lambda: memory_hog.events("Failed"))[0]["message"]
    assert all(words in error for words in ("ran out of memory", "code 137", "eating memory")), error


def test_each_credential_is_tried_and_a_cached_image_serves_only_while_the_registry_is_down(rig):
    credentials = "/v2/nvcf/registry-credentials"
    for credential in ok(rig.plane.http.get(credentials))["registryCredentials"]:
        ok(rig.plane.http.delete(f"{credentials}/{credential['registryCredentialId']}"), 204)
    add_registry_credential(rig.plane, rig.private, "former", "wrong-password")
    try:
        error = rig.function().deploy("ERROR").health_error()
    finally:
        add_registry_credential(rig.plane, rig.private, "dev", "s3cret-pull")
    assert ("the password" in error, "wrong-password" in error) == (True, False), error
    rig.function().deploy()

    rig.private.stop()
    try:
        assert "as it was last pulled" in rig.function().deploy().events("Pulled")[0]["message"]
        with rig.other_account() as other_account:
            assert "cannot be pulled" in rig.function(plane=other_account).deploy("ERROR").health_error()
    finally:
        rig.private.start()


@on_one_engine
def test_stop_cancels_a_pull_and_pull_time_does_not_count_against_startup_timeout(rig):
    dropped, waiting_function = rig.function(), rig.function()
    rig.private.pause()
    try:
        for function in (dropped, waiting_function):
            ok(function.try_deploy(startupTimeout="PT4S"))
        until(lambda: dropped.events("Pulling") and waiting_function.events("Pulling"))
        dropped.undeploy()
        until(lambda: not dropped.instances())
        throughout(4, lambda: not waiting_function.events("Failed"))
    finally:
        rig.private.resume()
    until(lambda: waiting_function.deployment()["functionStatus"] != "DEPLOYING")
    assert waiting_function.events("Pulled")
    assert not dropped.events("Pulled")


def test_restarted_agent_adopts_containers_reports_deaths_and_removes_only_its_own_strays(rig):
    agent_host, engine = rig.agent_host, rig.agent_host.engine
    kept, dying = rig.function(), rig.function()
    ok(dying.try_deploy(**H100))
    boot = ok(kept.deploy(**H100).call())["boot"]
    dying_container = rig.container(dying.until_status("ACTIVE"))
    agent_host.agent.kill()
    engine.docker("kill", "--signal", "TERM", dying_container)
    # Make the leftovers of a crash in the middle of a start, and a similar container that belongs to another cluster.
    stray, foreign = (
        engine.docker("create", "--label", f"fnplane.cluster={cluster}", rig.image)
        for cluster in (agent_host.cluster()["clusterId"], "another")
    )
    (partial_dir := agent_host.data_dir / "containers" / "fnplane-half-made" / "secrets").mkdir(parents=True)
    agent_host.start_agent()

    assert ok(kept.call())["boot"] == boot
    assert "exited with code 0" in until(lambda: dying.events("Failed"))[0]["message"]
    gpus = {ok(function.call())["environment"]["NVIDIA_VISIBLE_DEVICES"] for function in (kept, dying)}
    assert gpus == {"0", "1"}
    until(lambda: stray[:12] not in engine.containers() and not partial_dir.exists())
    engine.docker("rm", foreign)


def test_an_engine_that_is_down_is_reported_and_ends_no_instance(rig):
    function = rig.function().deploy()
    boot = ok(function.call())["boot"]
    with rig.agent_host.engine.stopped():
        assert "does not answer" in until(lambda: rig.agent_host.cluster().get("trouble"))
        rig.agent_host.agent.stop()  # Restart the agent while the engine is down, as when both are upgraded at once.
        rig.agent_host.start_agent()
        assert ok(function.call())["boot"] == boot
    until(lambda: not rig.agent_host.cluster().get("trouble"))
    assert (ok(function.call())["boot"], function.events("Failed")) == (boot, [])
    refused(function.call("/crash"), 500, "The function failed")
    assert "code 7" in until(lambda: function.events("Failed"))[0]["message"]


def test_function_gets_its_real_gpu_or_fails_to_start(rig, tmp_path):
    (tmp_path / "pynvml.py").write_text((Path(__file__).parents[2] / "support/containers/fake_nvml.py").read_text())
    agent = rig.agent_host.agent
    original = agent.settings
    agent.settings = {name: it for name, it in original.items() if name != "fake_gpus"} | {"PYTHONPATH": tmp_path}
    l4 = {"gpu": "L4", "instanceType": "NCP.GPU.L4_1x"}
    try:
        restart_and_wait_for_gpu(rig.agent_host, "L4")
        error = rig.function().deploy("ERROR", **l4).health_error()
        assert "could not be started" in error
        assert "gpu" in error
        if isinstance(rig.agent_host.engine, PodmanEngine):
            node = {"path": "/dev/nvidia0", "hostPath": os.devnull}
            devices = [{"name": "GPU-0", "containerEdits": {"deviceNodes": [node]}}]
            specification = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}
            with rig.agent_host.engine.stopped():
                (rig.agent_host.engine.directory / "cdi" / "nvidia.json").write_text(json.dumps(specification))
            assert shell(rig.function().deploy(**l4), "ls /dev/nvidia*")["output"] == "/dev/nvidia0\n"
    finally:
        agent.settings = original
        restart_and_wait_for_gpu(rig.agent_host, "H100")


def restart_and_wait_for_gpu(agent_host, gpu):
    """Restart the agent, and wait until its cluster offers this GPU type."""
    agent_host.agent.stop()
    agent_host.start_agent()
    until(lambda: gpu in [it["name"] for it in agent_host.cluster()["gpus"]])


@on_one_engine
def test_stock_vllm_and_triton_definitions_deploy(rig):
    functions = {}
    for name, image in {"vllm": stand_in_image(), "triton": stand_in_image(entrypoint=[])}.items():
        definition = json.loads((EXAMPLES / name / "function.json").read_text())
        rig.plane.register(definition)
        functions[name] = rig.plane.register(definition | {"containerImage": rig.public.push(image, f"stock/{name}:1")})
        deployment = json.loads((EXAMPLES / name / "deployment.json").read_text())
        ok(rig.plane.http.post(functions[name].deployment_path, json=deployment))
    for function in functions.values():
        observed = ok(function.until_status("ACTIVE").call())
        assert any("/models" in word for word in observed["argv"])
        assert shell(function, "cat /models/config.json /root/.cache/kernels")["output"] == "{}compiled"


def test_a_task_runs_in_a_container(rig):
    job = {"containerImage": rig.private.push(job_image(), "acme/job:1")}
    failing = Task(rig.plane, job | {"containerArgs": "-S -c 'print(1 / 0)'"})
    killed = Task(rig.plane, job | SURVIVES_SIGTERM | {"containerArgs": shlex.join(python_arguments(SAVES_ON_SIGTERM))})
    killed.until("RUNNING")
    killed.cancel()
    check_example_task(Task(rig.plane, job | {"containerEnvironment": [{"key": "EPOCH_SECONDS", "value": "0.2"}]}))
    assert killed.files() == CHECKPOINTS
    assert failing.error().startswith("The task exited with code 1.")
    assert "ZeroDivisionError" in failing.error()


def test_an_agent_that_cannot_override_permissions_stores_and_removes_a_tasks_private_files(rig):
    program = "os.umask(0o077); (results / 'last').mkdir(); (results / 'last' / 'weights').write_text('trained')"
    job = {
        "containerImage": rig.public.push(job_image(), "acme/job:1"),
        "containerArgs": shlex.join(python_arguments(program)),
    }
    agent = rig.agent_host.agent
    original = agent.command
    agent.command = ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner", *original]
    try:
        restart_and_wait_for_gpu(rig.agent_host, "H100")
        task = Task(rig.plane, job | {"resultHandlingStrategy": "UPLOAD"})
        task.until("COMPLETED")
        assert [task.download(result) for result in task.results()] == [{"last/weights": b"trained"}]
        until(lambda: not rig.leftovers())
    finally:
        agent.command = original
        restart_and_wait_for_gpu(rig.agent_host, "H100")


def test_assets_are_readable_by_any_user_and_read_only_even_for_root(rig):
    image = rig.public.push(stand_in_image(user="999", environment={"HOME": "/tmp"}), "acme/unprivileged:1")
    check_assets(rig.function(image).deploy())
    assert "Read-only" in shell(rig.function().deploy(), "ln -s / /var/inf/inputAssets/out")["output"]


def test_telemetry_reaches_its_owner_and_only_hosts_that_are_allowed(rig):
    def restart_agent():
        rig.agent_host.agent.stop()
        rig.agent_host.start_agent()

    with OtlpSink(CONTROL_PLANE_ADDRESS, TELEMETRY_PORT) as sink:
        check_exports(rig, sink, restart_agent, H100)


def test_container_log_can_be_followed_and_outlives_the_container(rig):
    flood = start_log_flood(rig, rig.public.push(job_image(), "acme/job:1"), H100)
    check_function_log(rig, H100)
    check_log_flood(rig, flood)


def test_a_plain_print_shows_at_once_and_a_progress_bar_by_its_latest_state(rig):
    def release(task):
        (results,) = rig.agent_host.data_dir.glob("containers/*/output")
        (results / "go").touch()

    # On Docker, the agent sees only what is drawn after it has attached to the container, so redraw the paused bar.
    program = PROGRESS_BAR_PROGRAM.replace("time.sleep(0.02)", r'sys.stderr.write("\r50% done"); time.sleep(0.5)')
    arguments = shlex.join(python_arguments(f"os.chdir(results){program}"))
    job = {"containerImage": rig.public.push(job_image(), "acme/job:1"), "containerArgs": arguments}
    check_prints_and_progress_bar(rig.plane, Task(rig.plane, job), release)


@pytest.mark.timeout(600)
def test_models_are_downloaded_once_and_mounted_read_only(rig):
    # The telemetry port is the only spare port that the agent may reach.
    with FileServer(FILES, address=(CONTROL_PLANE_ADDRESS, TELEMETRY_PORT)) as origin:
        check_container_artifacts(
            rig,
            origin,
            private_bucket_artifacts(rig.plane, origin),
            ON_CPU,
            rig.private.push(job_image(), "acme/job:1"),
        )
