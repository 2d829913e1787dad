"""Tests of a chart's path from a deployment or a task to the objects that the cluster's agent receives."""

import json

import pytest
import yaml

from fnplane_core.workloads import chart_secrets_path
from tests.e2e.commands import Up
from tests.e2e.plane import bearer, ok, refused
from tests.e2e.played import PlayedCluster
from tests.e2e.registries import add, login
from tests.e2e.tasks import ON_CPU, TASKS, Task
from tests.reval.charts import chart_of, package, push_chart
from tests.reval.objects import deployment, service
from tests.waiting import until

pytestmark = pytest.mark.real

VALUES = {"big": 1000000, "float": "1e5", "octal": "012", "word": "on", "gone": None, "deep": {"gone": None}}
SHOW = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: values}\ndata: {values: {{ toJson .Values | quote }} }\n"


@pytest.fixture
def cluster(reval):
    cluster = PlayedCluster(reval.plane)
    cluster.offer(runtimes=["kubernetes"])
    yield cluster
    reval.plane.clear()


def function_of(url, **fields):
    return {"containerImage": None, "helmChart": url, "helmChartServiceName": "entry"} | fields


def test_a_private_chart_is_deployed_and_its_agent_can_have_only_that_one_rendered(reval, registry, cluster):
    plane, objects = reval.plane, yaml.safe_dump_all([deployment("images.example/model:1"), service()])
    defaults = "gone: here\ndeep: {gone: here, kept: 1}"
    url = push_chart(
        registry, package({"templates/a.yaml": objects, "templates/b.yaml": SHOW, "values.yaml": defaults})
    )
    refused(plane.register({"name": "a", "inferenceUrl": "/"} | function_of(url)).try_deploy(), 400, "HELM registry")
    add(plane, registry.host, "stale", "dev:wrong", "HELM")
    add(plane, registry.host, "right", "dev:open sesame", "HELM")
    function, assignment = cluster.run(function_of(url), configuration=VALUES)
    assert function.deployment()["deploymentSpecifications"][0]["configuration"] == VALUES
    chart = assignment["launch"]["chart"]
    assert (chart["url"], chart["configuration"], chart["registries"]) == (url, VALUES, ["images.example"])

    logins = ok(cluster.read(assignment, "pull", chart_secrets_path("nvcf-default", registry.host)))["data"]["data"]
    assert sorted(logins.values()) == sorted([login("dev:wrong"), login("dev:open sesame")])
    grant = ok(cluster.ask("POST", f"/instances/{assignment['instanceId']}/assertions/render"))
    auths = {"k8sSecrets": [{"auths": {registry.host: {"auth": it}}} for it in logins.values()]}

    def ask(route, url):
        body = {"helmChart": url, "configuration": chart["configuration"], "helmRegistryAuthConfig": auths}
        return plane.anonymous.post(f"/v1/{route}", json=body, headers=bearer(grant["token"]))

    (shown,) = (it for it in ok(ask("render", url))["output"] if it["kind"] == "ConfigMap")
    expected = {"big": 1000000, "float": "1e5", "octal": "012", "word": "on", "deep": {"kept": 1}}
    assert json.loads(shown["data"]["values"]) == expected
    refused(ask("render", f"{url}-other"), 403, "another chart")
    refused(ask("validate", url), 401)
    assert "sesame" not in reval.up.output


def test_a_deployment_is_held_to_its_policy(reval, site, cluster):
    url = site.serve(chart_of(deployment("a", hostPID=True), service()))
    function = reval.plane.register({"name": "a", "inferenceUrl": "/"} | function_of(url))
    refused(function.try_deploy(), 400, "Deployment model: spec.template.spec.hostPID is true")
    refused(function.try_deploy(helmValidationPolicy={"name": "Lax"}), 400, "helmValidationPolicy.name")
    refused(function.try_deploy(volumes=[{"name": "a", "mountPath": "/a"}]), 400, "volumes")
    ok(function.try_deploy(helmValidationPolicy={"name": "Unrestricted"}))
    until(lambda: "charts" in function.trouble())


def test_a_task_is_validated_with_the_values_that_it_will_get(reval, site, cluster):
    job = 'apiVersion: v1\nkind: ConfigMap\nmetadata: {name: {{ required "no name" .Values.nvctTaskName }} }\n'
    url = site.serve(package({"templates/a.yaml": job + "{{ if .Values.bad }}{{ fail .Values.bad }}{{ end }}"}))
    where = {"gpu": cluster.gpu, "instanceType": f"T.{cluster.gpu}_1x", "configuration": VALUES}
    task = Task(reval.plane, {"helmChart": url, "gpuSpecification": where, "imageRegistries": ["any.example"]})
    assert task.get()["gpuSpecification"]["configuration"] == VALUES
    (assignment,) = until(lambda: cluster.assignments("PENDING"))
    chart = assignment["launch"]["chart"]
    assert (chart["url"], chart["configuration"], chart["registries"]) == (url, VALUES, [])
    bad = {"name": "job", "helmChart": url, "gpuSpecification": ON_CPU | {"configuration": {"bad": "too few GPUs"}}}
    refused(reval.plane.http.post(TASKS, json=bad), 400, "too few GPUs")


def test_without_helm_a_chart_is_a_503_that_says_so(tmp_path):
    with Up(tmp_path, PATH=tmp_path) as up:
        plane, url = up.plane, "oci://127.0.0.1:1/a:1"
        ok(plane.http.get("/health"))
        refused(plane.http.post("/v1/render", json={"helmChart": url}), 503, "helm")
        refused(plane.register({"name": "a", "inferenceUrl": "/"} | function_of(url)).try_deploy(), 503, "helm")
        task = {"name": "job", "helmChart": url, "gpuSpecification": ON_CPU}
        refused(plane.http.post(TASKS, json=task), 503, "helm")
