"""Tests of functions and tasks that run as pods, under a real kubelet."""

import base64
import json
import shlex
import zipfile
from io import BytesIO
from urllib.parse import quote

import pytest

from tests.support.containers.checks import check_assets
from tests.support.containers.stand_in import job_image
from tests.support.kubernetes.rig import CLUSTER_NAME, H100, REGISTRY_USERS, until
from tests.support.plane import ok
from tests.support.secret_checks import as_variables, check_secret_variables
from tests.support.summaries import until_summary
from tests.support.tasks import (
    CHECKPOINTS,
    SAVES_ON_SIGTERM,
    SURVIVES_SIGTERM,
    Task,
    check_example_task,
    python_arguments,
)

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

NET_BIND_SERVICE = 1 << 10


def test_private_image_scales_to_zero_and_back(rig):
    rig.until_healthy()
    until(lambda: rig.view()["gpuUsage"].get("H100", {}).get("capacity") == 4)
    assert (rig.view()["status"], rig.view()["k8sVersion"][:5]) == ("READY", "v1.34")
    function = rig.function(secrets=[{"name": "TOKEN", "value": "s3cr3t"}])
    function.deploy(**H100, minInstances=0, scaleToZeroAfter="PT5S")

    first = ok(function.call())
    assert first["secrets"] == {"TOKEN": "s3cr3t"}
    assert (first["environment"]["NVCF_BACKEND"], first["headers"]["nvcf-instancetype"]) == (
        CLUSTER_NAME,
        H100["instanceType"],
    )
    until(lambda: not function.instances() and not rig.pods(function))
    until(lambda: not rig.cluster.get("secrets"))
    assert {"PodScheduled", "PodPulled", "PodKilling", "Stopped"} <= {event["reason"] for event in function.events()}

    second = ok(function.call())
    assert second["boot"] != first["boot"]
    assert second["secrets"] == {"TOKEN": "s3cr3t"}


def test_a_pod_gives_a_stock_image_what_it_needs_and_no_more(rig):
    environment = {"PRICE": "$$5 $(NVCF_REGION)", "NVIDIA_VISIBLE_DEVICES": "none"}
    function = rig.function(
        inferenceUrl="/shell?command=" + quote("mkdir d; head -c 6000000 /dev/zero >d/a; chmod 700 d d/a"),
        containerArgs="--template '$(HOME) $$x'",
        containerEnvironment=[{"key": key, "value": value} for key, value in environment.items()],
        secrets=[{"name": "TOKEN", "value": "s3cr3t"}],
    ).deploy(**H100)
    observed, (pod,) = ok(function.call()), rig.pods(function)

    assert (observed["uid"], observed["capabilities"], observed["no_new_privileges"]) == (0, NET_BIND_SERVICE, True)
    assert (observed["argv"], observed["environment"]["PRICE"]) == (["--template", "$(HOME) $$x"], environment["PRICE"])
    assert observed["shm_bytes"] > 500 * 2**20
    assert observed["headers"]["nvcf-large-output-dir"].startswith("/var/inf/response/")
    for command in ("touch /var/secrets/x", "ls /var/run/secrets/kubernetes.io", "ls /var/run/fnplane"):
        assert ok(function.call("/shell", params={"command": command}))["code"] != 0

    inference = pod["spec"]["containers"][0]
    assert inference["resources"]["requests"] == inference["resources"]["limits"]
    assert inference["resources"]["limits"].keys() == {"cpu", "memory", "ephemeral-storage", "nvidia.com/gpu"}
    assert "NVIDIA_VISIBLE_DEVICES" not in [each["name"] for each in inference["env"]]
    assert not [text for text in ("s3cr3t", REGISTRY_USERS["dev"], "eyJ") if text in json.dumps(pod)]

    files = function.pexec()
    assert files.status_code == 302
    archive = rig.plane.http.get(files.headers["location"])
    assert zipfile.ZipFile(BytesIO(archive.content)).read("d/a") == bytes(6_000_000)

    new = {"secrets": [{"name": "TOKEN", "value": "new"}]}
    ok(rig.plane.http.put(f"/v2/nvcf/secrets/{function.ids}", json=new), 204)
    until(lambda: ok(function.call())["secrets"] == {"TOKEN": "new"})
    assert "nvcf_worker_service_request_total{" in _sidecar_metrics(rig, pod)
    assert ok(function.call())["boot"] == observed["boot"]


def _sidecar_metrics(rig, pod):
    path = f"/api/v1/namespaces/nvcf-backend/pods/{pod['metadata']['name']}:18010/proxy/metrics"
    return rig.cluster.kubectl("get", "--raw", path)


def test_a_drained_node_finishes_its_calls_and_its_instance_comes_back(rig):
    function = rig.function().deploy(**H100)
    (pod,) = rig.pods(function)
    held = function.call_soon("/shell", params={"command": "touch /tmp/begun; until [ -e /tmp/go ]; do sleep .1; done"})
    exec_arguments = ["exec", "--namespace", "nvcf-backend", pod["metadata"]["name"], "--container", "inference", "--"]
    until(lambda: rig.cluster.attempt(*exec_arguments, "ls", "/tmp/begun").returncode == 0)
    try:
        selected = ["--pod-selector", "fnplane/instance", "--skip-wait-for-delete-timeout", "1"]
        rig.cluster.attempt("drain", "real", "--delete-emptydir-data", "--timeout", "2s", *selected)
        until(lambda: function.events("Terminating") and function.events("NodeNodeNotSchedulable"))
        rig.cluster.kubectl(*exec_arguments, "touch", "/tmp/go")
        assert ok(held.result())["code"] == 0
        until(lambda: not rig.pods(function))
    finally:
        rig.cluster.kubectl("uncordon", "real")
    until(lambda: function.instances("RUNNING"))
    assert ok(function.call())["hostname"] != pod["metadata"]["name"]


def test_pod_failures_appear_in_health_info(rig):
    missing = rig.function(containerImage=rig.image.replace("model", "absent"))
    exits = rig.function(containerEnvironment=[{"key": "EXIT_AT_BOOT", "value": "3"}])
    wrong_port = rig.function(inferencePort=8001)
    ok(missing.try_deploy(**H100))
    ok(exits.try_deploy(**H100))
    # The timeout must also leave time for the worker to reach the bus.
    ok(wrong_port.try_deploy(**H100, startupTimeout="PT8S"))
    for function, *fragments in [
        (missing, "image cannot be pulled", "not found"),
        (exits, "exited with code 3", "weights are missing"),
        (wrong_port, "startupTimeout of PT8S: nothing listens", "loading the model"),
    ]:
        error = function.until_status("ERROR").health_error()
        assert all(each in error for each in fragments), error


def test_sidecar_reports_a_failing_health_check_while_the_pod_starts(rig):
    function = rig.function(inferencePort=8001)
    ok(function.try_deploy(**H100))
    until(lambda: function.events("ProbeFailed"))
    until_summary(function, "STARTING", "REFUSED", "nothing listens at http://127.0.0.1:8001/v2/health/ready")


def test_a_wrong_password_shows_even_for_an_image_that_the_node_has(rig):
    path = f"/v2/nvcf/registry-credentials/{rig.credential['registryCredentialId']}"

    def set_password(password):
        value = base64.b64encode(f"dev:{password}".encode()).decode()
        ok(rig.plane.http.patch(path, json={"secret": {"name": "dev", "value": value}}))

    set_password("wrong")
    try:
        assert "401 Unauthorized" in rig.function().deploy("ERROR", **H100).health_error()
    finally:
        set_password(REGISTRY_USERS["dev"])


def test_out_of_memory_function_is_reported_and_replaced(rig):
    function = rig.function().deploy(**H100)
    boot = ok(function.call())["boot"]
    assert function.call("/eat").status_code == 500
    error = until(function.health_error)
    assert "ran out of memory" in error
    assert "eating memory" in error
    assert ok(function.call())["boot"] != boot


def test_a_task_runs_as_a_pod_and_outlives_its_agent(rig):
    with rig.host.entered():
        image = rig.registry.push(job_image(), "acme/job:1")
    job = {"containerImage": image, "gpuSpecification": H100}
    held = "print(open('/var/secrets/secrets.json').read()); report(5); wait('/tmp/go'); sys.exit(4)"
    failing = Task(
        rig.plane,
        job | {"containerArgs": shlex.join(python_arguments(held)), "secrets": [{"name": "A", "value": "seen"}]},
    )
    check_example_task(Task(rig.plane, job))

    (instance,) = failing.until("RUNNING")["instances"]
    rig.cluster.kubectl("delete", "pods", "--all", "--namespace", "nvca-system", "--wait=false")
    exec_arguments = ["exec", "--namespace", "nvcf-backend", instance["instanceId"], "--container", "task", "--"]
    rig.cluster.attempt(*exec_arguments, "touch", "/tmp/go")
    assert failing.error() == 'The task exited with code 4. Last log lines:\n{"A": "***"}'
    rig.until_healthy()


def test_a_pods_files_are_kept_when_its_task_is_canceled_killed_or_evicted(rig):
    with rig.host.entered():
        image = rig.registry.push(job_image(), "acme/job:1")
    job = {
        "containerImage": image,
        "gpuSpecification": H100,
        "containerArgs": shlex.join(python_arguments(SAVES_ON_SIGTERM)),
    }
    canceled, killed, evicted = (
        Task(rig.plane, job),
        Task(rig.plane, job | SURVIVES_SIGTERM),
        Task(rig.plane, job | SURVIVES_SIGTERM),
    )
    for task in (canceled, killed):
        task.until("RUNNING")
        task.cancel()
    (instance,) = evicted.until("RUNNING")["instances"]
    rig.cluster.kubectl("delete", "pod", instance["instanceId"], "--namespace", "nvcf-backend", "--wait=false")
    evicted.until("ERRORED")
    for task in (canceled, killed, evicted):
        assert (task.files(), task.get().get("resultsError")) == (CHECKPOINTS, None)


def test_a_pod_finds_a_calls_assets(rig):
    check_assets(rig.function().deploy(**H100))


def test_secrets_are_variables_that_no_pod_specification_holds(rig):
    def check_pod(function):
        (pod,) = rig.pods(function)
        assert "secretKeyRef" in json.dumps(pod)
        assert "old-value" not in json.dumps(pod)

    check_secret_variables(rig.function, check_pod, **H100)
    arguments = shlex.join(python_arguments("import os; assert os.environ['TOKEN'][::-1] == 'hsifdrows'"))
    program = {"containerImage": rig.push_image(job_image(), "acme/job:variables"), "containerArgs": arguments}
    Task(rig.plane, program | {"gpuSpecification": H100} | as_variables(TOKEN="swordfish")).until("COMPLETED")
    rig.plane.clear()
    until(lambda: not [it for it in rig.cluster.get("secrets") if it["metadata"]["name"].endswith("-variables")])
