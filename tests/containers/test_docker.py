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

import httpx
import psutil
import pytest

from tests.containers.assets import check_assets
from tests.containers.box import add_login
from tests.containers.conftest import DENIED, OPEN_PORT, PLANE, TELEMETRY_PORT
from tests.containers.engine import Engine, Podman
from tests.containers.exports import check_exports
from tests.containers.logs import check_a_functions_log, check_the_flood, start_a_flood
from tests.containers.stand_in import job_image, stand_in
from tests.e2e.artifacts import FILES, check_containers, in_bucket
from tests.e2e.logs import BAR, check_prints_and_bars
from tests.e2e.network import ip
from tests.e2e.otlp import Sink
from tests.e2e.plane import ok, refused
from tests.e2e.tasks import CHECKPOINTS, ON_CPU, SAVES_ON_SIGTERM, STAYS, Task, check_the_example, python
from tests.servers.origins import Origin
from tests.waiting import DEADLINE, throughout, until

pytestmark = pytest.mark.real

H100 = {"gpu": "H100", "instanceType": "NCP.GPU.H100_1x"}
EXAMPLES = Path(__file__).parents[3] / "examples"
NET_BIND_SERVICE = 1 << 10
DNS_PORT = 53

on_one_engine = pytest.mark.parametrize("shared_rig", [Engine], ids=["docker"], indirect=True)


def shell(function, command):
    return ok(function.call("/shell", params={"command": command}))


def archive_of(plane, response):
    assert response.status_code == 302, response.text
    with zipfile.ZipFile(io.BytesIO(ok(plane.anonymous.get(response.headers["location"])))) as archive:
        return {name: archive.read(name) for name in archive.namelist() if not name.endswith(".response")}


def test_a_private_image_is_deployed_on_a_gpu_called_scaled_to_zero_and_woken(rig):
    function = rig.function(secrets=[{"name": "TOKEN", "value": "hunter2"}], containerArgs="--model 'a b; $(id)'")
    seen = ok(function.deploy(**H100).call())
    assert (seen["secrets"], seen["argv"]) == ({"TOKEN": "hunter2"}, ["--model", "a b; $(id)"])
    assert (seen["uid"], seen["capabilities"], seen["no_new_privileges"]) == (0, NET_BIND_SERVICE, True)
    assert seen["environment"].items() >= {"NVIDIA_VISIBLE_DEVICES": "0", "NVCF_BACKEND": "box"}.items()
    assert seen["headers"]["nvcf-large-output-dir"] == f"/var/inf/response/{seen['headers']['nvcf-reqid']}"
    assert [event["reason"] for event in function.events() if "Pull" in event["reason"]] == ["Pulling", "Pulled"]

    inspected = rig.agent_host.engine.inspect(rig.container(function))
    assert "hunter2" not in json.dumps(inspected)
    assert not inspected["NetworkSettings"]["Ports"]
    limits = inspected["HostConfig"]
    assert 400 << 20 < limits["Memory"] == seen["shm_bytes"] < 512 << 20
    assert (limits["CpuQuota"] > 0, limits["PidsLimit"] > 0) == (True, True)
    assert not [
        it for it in psutil.Process(rig.agent_host.agent.process.pid).net_connections() if it.status == "LISTEN"
    ]

    function.patch(minInstances=0, scaleToZeroAfter="PT1S")
    until(lambda: not function.instances() and not rig.leftovers())
    woken = ok(function.call())
    assert (woken["boot"] != seen["boot"], woken["secrets"]) == (True, {"TOKEN": "hunter2"})


def test_any_user_in_a_container_has_live_secrets_and_outputs_and_nothing_of_the_hosts(rig, tmp_path):
    image = rig.public.push(stand_in(user="999", environment={"HOME": "/tmp"}), "acme/unprivileged:1")
    health = {"protocol": "HTTP", "uri": "/", "port": 9000, "timeout": "PT10S", "expectedStatusCode": 200}
    function = rig.function(
        image,
        secrets=[{"name": "A", "value": "old"}],
        environment={"NVIDIA_VISIBLE_DEVICES": "all", "LISTEN_ON": "9000"},
        inferenceUrl="/shell",
        inferencePort=9000,
        health=health,
    ).deploy()
    seen = ok(function.call())
    assert (seen["uid"], seen["secrets"], seen["environment"]["NVIDIA_VISIBLE_DEVICES"]) == (999, {"A": "old"}, "void")
    ok(rig.plane.http.put(f"/v2/nvcf/secrets/{function.ids}", json={"secrets": [{"name": "A", "value": "new"}]}), 204)
    until(lambda: ok(function.call())["secrets"] == {"A": "new"})
    assert "Read-only" in shell(function, "touch /var/secrets/more")["output"]
    (home,) = (rig.agent_host.data_dir / "containers").iterdir()
    assert home.stat().st_mode & 0o077 == 0

    (tmp_path / "private").write_text("the host's")
    command = f"mkdir a; echo ours > a/result; ln -s {tmp_path} folder; ln -s {tmp_path}/private file; mkfifo pipe"
    response = function.pexec(headers={"x-options": json.dumps({"command": command})})
    assert archive_of(rig.plane, response) == {"a/result": b"ours\n"}
    assert (tmp_path / "private").read_text() == "the host's"


def test_accounts_share_no_image_network_or_volume(rig):
    mounts = [{"name": "weights", "mountPath": "/models"}, {"name": "scratch", "mountPath": "/scratch"}]
    ours = rig.function(by_digest := f"{rig.image.removesuffix(':1')}@{rig.private.digests[rig.image]}")
    ours.deploy(volumes=mounts)
    assert shell(ours, "cat /models/config.json && echo kept > /scratch/note") == {"code": 0, "output": "{}"}
    assert (rig.agent_host.directory.parent / "scratch" / "note").read_text() == "kept\n"
    assert "Read-only" in shell(ours, "touch /models/more")["output"]
    assert "theirs" in rig.function().try_deploy(volumes=[{"name": "theirs", "mountPath": "/m"}]).text

    inspected = rig.agent_host.engine.inspect(rig.container(ours))
    (network,) = inspected["NetworkSettings"]["Networks"].values()
    with rig.other_account() as stranger:
        copies = [rig.function(name, plane=stranger) for name in (rig.image, by_digest)]
        for copy in copies:
            ok(copy.try_deploy())
        theirs = rig.function(rig.public.push(stand_in(), "acme/public:1"), plane=stranger).deploy()
        where = {"host": network["IPAddress"], "port": 8000}
        assert [ok(it.call("/connect", params=where)) for it in (ours, theirs)] == [True, False]
        for copy in copies:
            assert "cannot be pulled without credentials" in copy.until_status("ERROR").trouble()


@pytest.mark.parametrize("shared_rig", [Podman], ids=["podman"], indirect=True)
def test_no_account_pulls_with_the_hosts_own_login(rig):
    with rig.agent_host.engine.logged_in(rig.private.host, "dev", "s3cret-pull"), rig.other_account() as stranger:
        transport = httpx.HTTPTransport(uds=rig.agent_host.engine.url.removeprefix("unix://"))
        # First confirm that a pull without credentials does fall back to the host's.
        with httpx.Client(transport=transport, timeout=DEADLINE) as engine:
            pulled = engine.post("http://localhost/images/create", params={"fromImage": rig.image})
        assert pulled.is_success
        assert '"error"' not in pulled.text
        assert "cannot be pulled without credentials" in rig.function(plane=stranger).deploy("ERROR").trouble()


def test_a_container_reaches_only_what_is_allowed_and_only_the_agent_reaches_it(rig):
    box, function = rig.agent_host, rig.function().deploy()
    (network,) = box.engine.inspect(rig.container(function))["NetworkSettings"]["Networks"].values()
    address, closed_port = network["IPAddress"], OPEN_PORT + 1

    def reaches(host, port):
        return ok(function.call("/connect", params={"host": host, "port": port}))

    def connects(user, timeout=5):
        dial = ["timeout", str(timeout), "bash", "-c", f": </dev/tcp/{address}/8000"]
        return subprocess.run(dial, user=user, cwd="/", capture_output=True).returncode == 0

    def check():
        assert reaches(PLANE, closed_port)
        for host in (DENIED, box.address):
            assert [reaches(host, port) for port in (closed_port, OPEN_PORT, DNS_PORT)] == [False, True, True]
        assert not reaches(network["Gateway"], closed_port)
        assert not connects("root")  # This comes from the control plane's host, which has a route to the container.
        with box.engine.as_localhost():
            assert [connects("root", DEADLINE), connects("nobody")] == [True, False]

    with ExitStack() as stack:
        for host in (nullcontext, box.engine.as_localhost):
            with host():
                for port in (closed_port, OPEN_PORT, DNS_PORT):
                    stack.enter_context(socket.create_server(("", port)))
        ip("route", "add", address, "via", box.address)
        stack.callback(ip, "route", "delete", address)
        check()
        with box.engine.stopped():
            pass
        check()
    (rules,) = box.engine.firewall()
    assert all(f"daddr {link_local} goto refuse" in rules for link_local in ("169.254.0.0/16", "fe80::/10"))


@on_one_engine
def test_an_agent_without_a_firewall_takes_only_its_owners_containers(rig, tmp_path):
    (tmp_path / "nft").write_text("#!/bin/sh\necho Operation not supported >&2; exit 1")
    (tmp_path / "nft").chmod(0o755)
    agent, image = rig.agent_host.agent, rig.public.push(stand_in(), "acme/public:1")
    usual = agent.settings
    agent.settings = usual | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with rig.other_account() as stranger:
        theirs = rig.function(image, plane=stranger)
        try:
            restart(rig.agent_host, "H100")
            until(lambda: rig.agent_host.cluster().get("firewallTrouble"))
            ok(theirs.try_deploy(**H100))
            ok(rig.function(image).deploy(**H100).call())
            assert "Operation not supported" in until(theirs.trouble)
            assert not theirs.events("Scheduled")
        finally:
            agent.settings = usual
            restart(rig.agent_host, "H100")
        theirs.until_status("ACTIVE")


def test_each_failure_shows_with_its_cause(rig):
    missing, exits = rig.function(f"{rig.public.host}/acme/missing:1"), rig.function(environment={"EXIT_AT_BOOT": "3"})
    unbuilt, greedy = rig.function("localhost/unbuilt"), rig.function()
    for function in (missing, exits, unbuilt, greedy):
        ok(function.try_deploy(**H100))
    assert f"{rig.public.host}/acme/missing:1 cannot be pulled" in missing.until_status("ERROR").trouble()
    assert "The host has no image localhost/unbuilt" in unbuilt.until_status("ERROR").trouble()
    cause, *log = exits.until_status("ERROR").trouble().splitlines()
    assert cause == "The function exited with code 3. Last log lines:"
    assert sorted(log) == ["loading the model", "weights are missing"]

    refused(greedy.until_status("ACTIVE").call("/eat"), 500)
    trouble = until(greedy.trouble)
    assert all(words in trouble for words in ("ran out of memory", "code 137", "eating memory")), trouble


def test_each_credential_is_tried_and_a_cached_image_serves_only_while_the_registry_is_down(rig):
    credentials = "/v2/nvcf/registry-credentials"
    for credential in ok(rig.plane.http.get(credentials))["registryCredentials"]:
        ok(rig.plane.http.delete(f"{credentials}/{credential['registryCredentialId']}"), 204)
    add_login(rig.plane, rig.private, "former", "wrong-password")
    try:
        trouble = rig.function().deploy("ERROR").trouble()
    finally:
        add_login(rig.plane, rig.private, "dev", "s3cret-pull")
    assert ("the password" in trouble, "wrong-password" in trouble) == (True, False), trouble
    rig.function().deploy()

    rig.private.stop()
    try:
        assert "as it was last pulled" in rig.function().deploy().events("Pulled")[0]["message"]
        with rig.other_account() as stranger:
            assert "cannot be pulled" in rig.function(plane=stranger).deploy("ERROR").trouble()
    finally:
        rig.private.start()


@on_one_engine
def test_a_pull_is_cancelled_by_a_stop_and_does_not_count_against_the_deadline(rig):
    dropped, patient = rig.function(), rig.function()
    rig.private.pause()
    try:
        for function in (dropped, patient):
            ok(function.try_deploy(startupTimeout="PT4S"))
        until(lambda: dropped.events("Pulling") and patient.events("Pulling"))
        dropped.undeploy()
        until(lambda: not dropped.instances())
        throughout(4, lambda: not patient.events("Failed"))
    finally:
        rig.private.resume()
    until(lambda: patient.deployment()["functionStatus"] != "DEPLOYING")
    assert patient.events("Pulled")
    assert not dropped.events("Pulled")


def test_a_new_agent_adopts_what_runs_reports_what_died_and_removes_only_its_own_strays(rig):
    box, engine = rig.agent_host, rig.agent_host.engine
    kept, dying = rig.function(), rig.function()
    ok(dying.try_deploy(**H100))
    boot = ok(kept.deploy(**H100).call())["boot"]
    doomed = rig.container(dying.until_status("ACTIVE"))
    box.agent.kill()
    engine.docker("kill", "--signal", "TERM", doomed)
    # Make the leftovers of a crash in the middle of a start, and a similar container that belongs to another cluster.
    stray, foreign = (
        engine.docker("create", "--label", f"fnplane.cluster={cluster}", rig.image)
        for cluster in (box.cluster()["clusterId"], "another")
    )
    (half_made := box.data_dir / "containers" / "fnplane-half-made" / "secrets").mkdir(parents=True)
    box.start_agent()

    assert ok(kept.call())["boot"] == boot
    assert "exited with code 0" in until(lambda: dying.events("Failed"))[0]["message"]
    gpus = {ok(function.call())["environment"]["NVIDIA_VISIBLE_DEVICES"] for function in (kept, dying)}
    assert gpus == {"0", "1"}
    until(lambda: stray[:12] not in engine.containers() and not half_made.exists())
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
    refused(function.call("/crash"), 500)
    assert "code 7" in until(lambda: function.events("Failed"))[0]["message"]


def test_a_real_gpu_is_given_or_the_function_does_not_start(rig, tmp_path):
    (tmp_path / "pynvml.py").write_text((Path(__file__).parents[2] / "support/containers/fake_nvml.py").read_text())
    agent = rig.agent_host.agent
    usual = agent.settings
    agent.settings = {name: it for name, it in usual.items() if name != "fake_gpus"} | {"PYTHONPATH": tmp_path}
    l4 = {"gpu": "L4", "instanceType": "NCP.GPU.L4_1x"}
    try:
        restart(rig.agent_host, "L4")
        trouble = rig.function().deploy("ERROR", **l4).trouble()
        assert "could not be started" in trouble
        assert "gpu" in trouble
        if isinstance(rig.agent_host.engine, Podman):
            node = {"path": "/dev/nvidia0", "hostPath": os.devnull}
            devices = [{"name": "GPU-0", "containerEdits": {"deviceNodes": [node]}}]
            specification = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}
            with rig.agent_host.engine.stopped():
                (rig.agent_host.engine.directory / "cdi" / "nvidia.json").write_text(json.dumps(specification))
            assert shell(rig.function().deploy(**l4), "ls /dev/nvidia*")["output"] == "/dev/nvidia0\n"
    finally:
        agent.settings = usual
        restart(rig.agent_host, "H100")


def restart(box, gpu):
    """Restart the agent, and wait until its cluster offers this GPU type."""
    box.agent.stop()
    box.start_agent()
    until(lambda: gpu in [it["name"] for it in box.cluster()["gpus"]])


@on_one_engine
def test_the_shapes_of_the_stock_vllm_and_triton_definitions_deploy(rig):
    functions = {}
    for name, image in {"vllm": stand_in(), "triton": stand_in(entrypoint=[])}.items():
        definition = json.loads((EXAMPLES / name / "function.json").read_text())
        rig.plane.register(definition)
        functions[name] = rig.plane.register(definition | {"containerImage": rig.public.push(image, f"stock/{name}:1")})
        deployment = json.loads((EXAMPLES / name / "deployment.json").read_text())
        ok(rig.plane.http.post(functions[name].deployment_path, json=deployment))
    for function in functions.values():
        seen = ok(function.until_status("ACTIVE").call())
        assert any("/models" in word for word in seen["argv"])
        assert shell(function, "cat /models/config.json /root/.cache/kernels")["output"] == "{}compiled"


def test_a_task_runs_in_a_container(rig):
    job = {"containerImage": rig.private.push(job_image(), "acme/job:1")}
    failing = Task(rig.plane, job | {"containerArgs": "-S -c 'print(1 / 0)'"})
    killed = Task(rig.plane, job | STAYS | {"containerArgs": shlex.join(python(SAVES_ON_SIGTERM))})
    killed.until("RUNNING")
    killed.cancel()
    check_the_example(Task(rig.plane, job | {"containerEnvironment": [{"key": "EPOCH_SECONDS", "value": "0.2"}]}))
    assert killed.files() == CHECKPOINTS
    assert failing.error().startswith("The task exited with code 1.")
    assert "ZeroDivisionError" in failing.error()


def test_an_agent_that_cannot_override_permissions_stores_and_removes_a_tasks_private_files(rig):
    program = "os.umask(0o077); (results / 'last').mkdir(); (results / 'last' / 'weights').write_text('trained')"
    job = {"containerImage": rig.public.push(job_image(), "acme/job:1"), "containerArgs": shlex.join(python(program))}
    agent = rig.agent_host.agent
    usual = agent.command
    agent.command = ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner", *usual]
    try:
        restart(rig.agent_host, "H100")
        task = Task(rig.plane, job | {"resultHandlingStrategy": "UPLOAD"})
        task.until("COMPLETED")
        assert [task.download(result) for result in task.results()] == [{"last/weights": b"trained"}]
        until(lambda: not rig.leftovers())
    finally:
        agent.command = usual
        restart(rig.agent_host, "H100")


def test_any_user_in_a_container_reads_its_assets_and_not_even_root_writes_beside_them(rig):
    image = rig.public.push(stand_in(user="999", environment={"HOME": "/tmp"}), "acme/unprivileged:1")
    check_assets(rig.function(image).deploy())
    assert "Read-only" in shell(rig.function().deploy(), "ln -s / /var/inf/inputAssets/out")["output"]


def test_telemetry_reaches_its_owner_and_only_hosts_that_are_allowed(rig):
    def restart_agent():
        rig.agent_host.agent.stop()
        rig.agent_host.start_agent()

    with Sink(PLANE, TELEMETRY_PORT) as sink:
        check_exports(rig, sink, restart_agent, H100)


def test_a_containers_log_is_followed_and_outlasts_it(rig):
    flood = start_a_flood(rig, rig.public.push(job_image(), "acme/job:1"), H100)
    check_a_functions_log(rig, H100)
    check_the_flood(rig, flood)


def test_a_plain_print_shows_at_once_and_a_progress_bar_by_its_latest_state(rig):
    def release(task):
        (results,) = rig.agent_host.data_dir.glob("containers/*/output")
        (results / "go").touch()

    arguments = shlex.join(python(f"os.chdir(results); time.sleep(1){BAR}"))
    job = {"containerImage": rig.public.push(job_image(), "acme/job:1"), "containerArgs": arguments}
    check_prints_and_bars(rig.plane, Task(rig.plane, job), release)


@pytest.mark.timeout(600)
def test_models_are_downloaded_once_and_mounted_read_only(rig):
    # The telemetry port is the only spare port that the agent may reach.
    with Origin(FILES, address=(PLANE, TELEMETRY_PORT)) as origin:
        check_containers(rig, origin, in_bucket(rig.plane, origin), ON_CPU, rig.private.push(job_image(), "acme/job:1"))
