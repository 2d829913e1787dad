"""Tests of Helm charts as functions and tasks, under a real kubelet."""

import json

import pytest

from tests.containers.stand_in import job_image
from tests.e2e.otlp import Sink, add_telemetry, using
from tests.e2e.plane import ok
from tests.e2e.tasks import CHECKPOINTS, SAVES_ON_SIGTERM, Task, check_the_example, python
from tests.e2e.test_second_machine import PLANE
from tests.kubernetes.charts import (
    function_of,
    job,
    namespaces,
    publish,
    service,
    template,
    until_nothing_is_left,
    workload,
)
from tests.kubernetes.rig import H100, TELEMETRY_PORT, until
from tests.reval.charts import package, push_chart

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

AS_AGENT = ("--as", "system:serviceaccount:nvca-system:nvca")


def test_a_chart_of_two_pods_serves_outlives_its_source_and_its_agent_and_leaves_nothing(rig):
    forged = {"labels": {"app": "back", "nca-id": "nca-other-nca", "fnplane/instance": "other"}}
    back = workload("StatefulSet", "back", template("back", rig.image, gpus=1, metadata=forged), serviceName="back")
    front = workload("Deployment", "front", template("front", rig.image), noSuchField=True)
    function = function_of(rig, front, back, service("back"), secrets=[{"name": "TOKEN", "value": "s3cr3t"}])
    first = ok(function.deploy(**H100).call())
    assert first["secrets"] == {"TOKEN": "s3cr3t"}
    assert first["environment"]["NVCF_FUNCTION_VERSION_ID"] == function.version_id
    assert first["environment"]["NVIDIA_VISIBLE_DEVICES"] == "void"

    (home,) = namespaces(rig, function)
    id, pods = home.removeprefix("sr-"), rig.cluster.get("pods", namespace=home)
    assert [(it["metadata"]["labels"]["nca-id"], it["metadata"]["labels"]["fnplane/instance"]) for it in pods] == [
        ("nca-nvcf-default-nca", id)
    ] * 2
    assert "s3cr3t" not in json.dumps(pods)
    assert rig.cluster.get("quota", "fnplane-quota", namespace=home)["spec"]["hard"]["requests.nvidia.com/gpu"] == "1"
    assert {it["metadata"]["name"] for it in rig.cluster.get("networkpolicies", namespace=home)} >= {
        "allow-egress-internet-no-internal-no-api",
        "allow-egress-intra-namespace",
        "allow-ingress-own-instance",
    }
    assert "labels of its instance" in rig.cluster.attempt("label", "pod", "back-0", "nca-id-", "-n", home).stderr
    assert "labels of its instance" in rig.cluster.attempt("run", "stray", "--image", "a", "-n", home).stderr
    rig.cluster.kubectl("create", "clusterrole", "more-kinds", "--verb=get,create", "--resource=daemonsets")
    may_create = ["auth", "can-i", "create", "daemonsets", *AS_AGENT, "--namespace", home]
    assert rig.cluster.attempt(*may_create).returncode
    rig.cluster.kubectl("label", "clusterrole", "more-kinds", "fnplane/for-charts=true")
    until(lambda: rig.cluster.attempt(*may_create).returncode == 0)
    rig.cluster.kubectl("delete", "clusterrole", "more-kinds")

    push_chart(rig.charts, package({"templates/broken.yaml": "{{ fail }}"}), function.chart.split("/", 3)[3])
    # Simulate an agent that died before it recorded the installation.
    agent = rig.agent_pod()["metadata"]["name"]
    rig.cluster.kubectl("delete", "pod", agent, "--namespace", "nvca-system", "--wait=false")
    rig.cluster.kubectl("annotate", "namespace", home, "fnplane/installed-")
    ok(rig.plane.http.put(f"/v2/nvcf/secrets/{function.ids}", json={"secrets": [{"name": "A", "value": "new"}]}), 204)
    until(lambda: ok(function.call())["secrets"].get("A") == "new")
    until(lambda: rig.agent_pod()["metadata"]["name"] != agent)
    rig.until_healthy()
    until(lambda: function.instances("RUNNING"))
    assert (ok(function.call())["boot"], namespaces(rig, function)) == (first["boot"], [home])

    inside = ["exec", "--namespace", home, "deployment/front", "--"]
    rig.cluster.kubectl(*inside, "python3", "-S", "-c", "import os; os.mkfifo('/tmp/pipe')")
    held = function.call_soon("/read", params={"path": "/tmp/pipe"})
    feed = "exec 3>/tmp/pipe; touch /tmp/begun; until [ -e /tmp/go ]; do sleep .1; done; echo drained >&3"
    rig.plane.threads.submit(rig.cluster.kubectl, *inside, "sh", "-c", feed)
    until(lambda: rig.cluster.attempt(*inside, "ls", "/tmp/begun").returncode == 0)
    function.undeploy()
    until(lambda: "deletionTimestamp" in rig.cluster.get("pod", id)["metadata"])
    rig.cluster.kubectl(*inside, "touch", "/tmp/go")
    assert ok(held.result()) == "drained\n"
    until_nothing_is_left(rig)


def test_a_chart_task_completes_or_says_why_not(rig):
    with rig.host.entered():
        image = rig.registry.push(job_image(), "acme/job:1")
    example = publish(rig, job("train", template("train", image, gpus=1)))
    says = python("print(os.environ['NAME'], open('/var/secrets/secrets.json').read()); sys.exit(4)")
    named = [{"name": "NAME", "value": "{{ .Values.nvctTaskName }}"}]
    broken = publish(rig, job("train", template("train", image, args=says, env=named)))

    failing = Task(rig.plane, {"helmChart": broken, "gpuSpecification": H100, "secrets": [{"name": "A", "value": "b"}]})
    check_the_example(Task(rig.plane, {"helmChart": example, "gpuSpecification": H100}))
    error = failing.error()
    assert error.startswith("Job train has failed")
    assert error.endswith('ended with code 4. Last log lines:\njob {"A": "b"}')
    until_nothing_is_left(rig)


def test_a_chart_tasks_files_are_kept_from_a_pod_that_is_killed_and_from_one_that_only_served(rig):
    with rig.host.entered():
        image = rig.registry.push(job_image(), "acme/job:1")
    stays = template("train", image, args=python(SAVES_ON_SIGTERM), env=[{"name": "STAYS", "value": "1"}])
    # The grace period is long enough for the namespace controller to find the pod still running, and to postpone its
    # next pass.
    brief = {"gpuSpecification": H100, "terminationGracePeriodDuration": "PT12S"}
    killed = Task(rig.plane, {"helmChart": publish(rig, job("train", stays))} | brief)
    server = workload("Deployment", "server", template("server", image, args=python(SAVES_ON_SIGTERM)))
    client = job("train", template("train", image, args=python("wait('/tmp/go')")))
    served = Task(rig.plane, {"helmChart": publish(rig, server, client), "gpuSpecification": H100})

    killed.until("RUNNING")
    killed.cancel()
    (instance,) = served.until("RUNNING")["instances"]
    inside = ["exec", "--namespace", f"sr-{instance['instanceId']}", "job/train", "--container", "main", "--"]
    until(
        lambda: rig.cluster.attempt(*inside, "touch", "/tmp/go").returncode == 0 or served.get()["status"] != "RUNNING"
    )
    served.until("COMPLETED")
    assert (killed.files(), served.files()) == (CHECKPOINTS, CHECKPOINTS)
    until_nothing_is_left(rig)


def test_what_keeps_a_chart_from_serving_shows_in_its_health_info(rig):
    def front(image=rig.image, **more):
        return workload("Deployment", "front", template("front", image, **more))

    unrestricted = {"helmValidationPolicy": {"name": "Unrestricted"}}
    cases = [
        (function_of(rig, front(rig.image.replace("model", "absent"))), {}, "image cannot be pulled"),
        (function_of(rig, front(gpus=2)), {}, "exceeded quota"),
        (function_of(rig, front(workingDir=7)), {}, "The chart's Deployment front is refused"),
        (function_of(rig, front()), unrestricted, "does not allow the policy Unrestricted"),
    ]
    for function, more, _ in cases:
        ok(function.try_deploy(**H100, **more))
    for function, _, words in cases:
        assert words in until(function.trouble)
    rig.plane.clear()
    until_nothing_is_left(rig)


def test_the_agents_rights_over_namespaces_end_at_its_own(rig):
    for attempt in (
        ("create", "namespace", "other"),
        ("label", "namespace", "default", "fnplane/chart=x"),
        ("create", "rolebinding", "x", "--clusterrole=nvca-charts", "--user=x", "--namespace=default"),
        ("delete", "pod", rig.agent_pod()["metadata"]["name"], "--namespace=nvca-system"),
    ):
        assert "only the namespaces of its" in rig.cluster.attempt(*attempt, *AS_AGENT, "--dry-run=server").stderr


def test_a_charts_log_and_calls_reach_its_telemetry(rig):
    with Sink(PLANE, TELEMETRY_PORT) as sink:
        front = workload("Deployment", "front", template("front", rig.image))
        function = function_of(rig, front, telemetries=using(add_telemetry(rig.plane, sink.url))).deploy(**H100)
        ok(function.call("/say", params={"words": "hello"}))
        until(lambda: sink.lines() == ["loading the model", "hello"] and sink.calls_counted(function) == 1)
        assert "t0ken" in ok(function.call("/read", params={"path": "/var/secrets/accounts-secrets.json"}))
