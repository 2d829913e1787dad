"""Tests of Helm charts as functions and tasks, under a real kubelet."""

import json

import pytest

from tests.support.containers.stand_in import job_image
from tests.support.kubernetes.charts import (
    chart_namespaces,
    job,
    pod_template,
    publish_chart,
    register_chart_function,
    service,
    until_nothing_is_left,
    workload,
)
from tests.support.kubernetes.rig import H100, TELEMETRY_PORT, until
from tests.support.otlp import OtlpSink, add_telemetry, telemetry_refs
from tests.support.plane import ok
from tests.support.reval.charts import package_chart, push_chart
from tests.support.second_machine import PLANE_ADDRESS
from tests.support.tasks import CHECKPOINTS, SAVES_ON_SIGTERM, Task, check_example_task, python_arguments

pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

AS_AGENT = ("--as", "system:serviceaccount:nvca-system:nvca")


def test_two_pod_chart_serves_survives_source_change_and_agent_restart_and_is_cleaned_up(rig):
    forged = {"labels": {"app": "back", "nca-id": "nca-other-nca", "fnplane/instance": "other"}}
    back = workload("StatefulSet", "back", pod_template("back", rig.image, gpus=1, metadata=forged), serviceName="back")
    front = workload("Deployment", "front", pod_template("front", rig.image), noSuchField=True)
    function = register_chart_function(
        rig, front, back, service("back"), secrets=[{"name": "TOKEN", "value": "s3cr3t"}]
    )
    first = ok(function.deploy(**H100).call())
    assert first["secrets"] == {"TOKEN": "s3cr3t"}
    assert first["environment"]["NVCF_FUNCTION_VERSION_ID"] == function.version_id
    assert first["environment"]["NVIDIA_VISIBLE_DEVICES"] == "void"

    (namespace,) = chart_namespaces(rig, function)
    id, pods = namespace.removeprefix("sr-"), rig.cluster.get("pods", namespace=namespace)
    assert [(it["metadata"]["labels"]["nca-id"], it["metadata"]["labels"]["fnplane/instance"]) for it in pods] == [
        ("nca-nvcf-default-nca", id)
    ] * 2
    assert "s3cr3t" not in json.dumps(pods)
    assert (
        rig.cluster.get("quota", "fnplane-quota", namespace=namespace)["spec"]["hard"]["requests.nvidia.com/gpu"] == "1"
    )
    assert {it["metadata"]["name"] for it in rig.cluster.get("networkpolicies", namespace=namespace)} >= {
        "allow-egress-internet-no-internal-no-api",
        "allow-egress-intra-namespace",
        "allow-ingress-own-instance",
    }
    assert "labels of its instance" in rig.cluster.attempt("label", "pod", "back-0", "nca-id-", "-n", namespace).stderr
    assert "labels of its instance" in rig.cluster.attempt("run", "stray", "--image", "a", "-n", namespace).stderr
    rig.cluster.kubectl("create", "clusterrole", "more-kinds", "--verb=get,create", "--resource=daemonsets")
    may_create = ["auth", "can-i", "create", "daemonsets", *AS_AGENT, "--namespace", namespace]
    assert rig.cluster.attempt(*may_create).returncode
    rig.cluster.kubectl("label", "clusterrole", "more-kinds", "fnplane/for-charts=true")
    until(lambda: rig.cluster.attempt(*may_create).returncode == 0)
    rig.cluster.kubectl("delete", "clusterrole", "more-kinds")

    push_chart(rig.charts, package_chart({"templates/broken.yaml": "{{ fail }}"}), function.chart.split("/", 3)[3])
    # Simulate an agent that died before it recorded the installation.
    agent = rig.agent_pod()["metadata"]["name"]
    rig.cluster.kubectl("delete", "pod", agent, "--namespace", "nvca-system", "--wait=false")
    rig.cluster.kubectl("annotate", "namespace", namespace, "fnplane/installed-")
    ok(rig.plane.http.put(f"/v2/nvcf/secrets/{function.ids}", json={"secrets": [{"name": "A", "value": "new"}]}), 204)
    until(lambda: ok(function.call())["secrets"].get("A") == "new")
    until(lambda: rig.agent_pod()["metadata"]["name"] != agent)
    rig.until_healthy()
    until(lambda: function.instances("RUNNING"))
    assert (ok(function.call())["boot"], chart_namespaces(rig, function)) == (first["boot"], [namespace])

    exec_arguments = ["exec", "--namespace", namespace, "deployment/front", "--"]
    rig.cluster.kubectl(*exec_arguments, "python3", "-S", "-c", "import os; os.mkfifo('/tmp/pipe')")
    held = function.call_soon("/read", params={"path": "/tmp/pipe"})
    feed = "exec 3>/tmp/pipe; touch /tmp/begun; until [ -e /tmp/go ]; do sleep .1; done; echo drained >&3"
    rig.plane.threads.submit(rig.cluster.kubectl, *exec_arguments, "sh", "-c", feed)
    until(lambda: rig.cluster.attempt(*exec_arguments, "ls", "/tmp/begun").returncode == 0)
    function.undeploy()
    until(lambda: "deletionTimestamp" in rig.cluster.get("pod", id)["metadata"])
    rig.cluster.kubectl(*exec_arguments, "touch", "/tmp/go")
    assert ok(held.result()) == "drained\n"
    until_nothing_is_left(rig)


def test_chart_task_completes_or_reports_its_error(rig):
    with rig.host.entered():
        image = rig.registry.push(job_image(), "acme/job:1")
    example = publish_chart(rig, job("train", pod_template("train", image, gpus=1)))
    print_and_fail = python_arguments(
        "print(os.environ['NAME'], open('/var/secrets/secrets.json').read()); sys.exit(4)"
    )
    name_variable = [{"name": "NAME", "value": "{{ .Values.nvctTaskName }}"}]
    broken = publish_chart(rig, job("train", pod_template("train", image, args=print_and_fail, env=name_variable)))

    failing = Task(rig.plane, {"helmChart": broken, "gpuSpecification": H100, "secrets": [{"name": "A", "value": "b"}]})
    check_example_task(Task(rig.plane, {"helmChart": example, "gpuSpecification": H100}))
    error = failing.error()
    assert error.startswith("Job train has failed")
    assert error.endswith('ended with code 4. Last log lines:\njob {"A": "b"}')
    until_nothing_is_left(rig)


def test_chart_task_files_are_kept_from_killed_pods_and_from_server_pods(rig):
    with rig.host.entered():
        image = rig.registry.push(job_image(), "acme/job:1")
    stubborn_pod = pod_template(
        "train", image, args=python_arguments(SAVES_ON_SIGTERM), env=[{"name": "STAYS", "value": "1"}]
    )
    # The grace period is long enough for the namespace controller to find the pod still running, and to postpone its
    # next pass.
    short_grace = {"gpuSpecification": H100, "terminationGracePeriodDuration": "PT12S"}
    killed = Task(rig.plane, {"helmChart": publish_chart(rig, job("train", stubborn_pod))} | short_grace)
    server = workload("Deployment", "server", pod_template("server", image, args=python_arguments(SAVES_ON_SIGTERM)))
    client = job("train", pod_template("train", image, args=python_arguments("wait('/tmp/go')")))
    served = Task(rig.plane, {"helmChart": publish_chart(rig, server, client), "gpuSpecification": H100})

    killed.until("RUNNING")
    killed.cancel()
    (instance,) = served.until("RUNNING")["instances"]
    exec_arguments = ["exec", "--namespace", f"sr-{instance['instanceId']}", "job/train", "--container", "main", "--"]
    until(
        lambda: (
            rig.cluster.attempt(*exec_arguments, "touch", "/tmp/go").returncode == 0
            or served.get()["status"] != "RUNNING"
        )
    )
    served.until("COMPLETED")
    assert (killed.files(), served.files()) == (CHECKPOINTS, CHECKPOINTS)
    until_nothing_is_left(rig)


def test_chart_failures_appear_in_health_info(rig):
    def front(image=rig.image, **more):
        return workload("Deployment", "front", pod_template("front", image, **more))

    unrestricted = {"helmValidationPolicy": {"name": "Unrestricted"}}
    cases = [
        (register_chart_function(rig, front(rig.image.replace("model", "absent"))), {}, "image cannot be pulled"),
        (register_chart_function(rig, front(gpus=2)), {}, "exceeded quota"),
        (register_chart_function(rig, front(workingDir=7)), {}, "The chart's Deployment front is refused"),
        (register_chart_function(rig, front()), unrestricted, "does not allow the policy Unrestricted"),
    ]
    for function, more, _ in cases:
        ok(function.try_deploy(**H100, **more))
    for function, _, message in cases:
        assert message in until(function.health_error)
    rig.plane.clear()
    until_nothing_is_left(rig)


def test_agent_can_change_only_its_own_namespaces(rig):
    for attempt in (
        ("create", "namespace", "other"),
        ("label", "namespace", "default", "fnplane/chart=x"),
        ("create", "rolebinding", "x", "--clusterrole=nvca-charts", "--user=x", "--namespace=default"),
        ("delete", "pod", rig.agent_pod()["metadata"]["name"], "--namespace=nvca-system"),
    ):
        assert "only the namespaces of its" in rig.cluster.attempt(*attempt, *AS_AGENT, "--dry-run=server").stderr


def test_a_charts_log_and_calls_reach_its_telemetry(rig):
    with OtlpSink(PLANE_ADDRESS, TELEMETRY_PORT) as sink:
        front = workload("Deployment", "front", pod_template("front", rig.image))
        function = register_chart_function(
            rig, front, telemetries=telemetry_refs(add_telemetry(rig.plane, sink.url))
        ).deploy(**H100)
        ok(function.call("/say", params={"words": "hello"}))
        until(lambda: sink.lines() == ["loading the model", "hello"] and sink.response_count(function) == 1)
        assert "t0ken" in ok(function.call("/read", params={"path": "/var/secrets/accounts-secrets.json"}))
