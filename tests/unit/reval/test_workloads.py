"""Tests that follow a Helm chart from a deployment or task request to the objects that the cluster's agent gets."""

import json

import pytest
import yaml

from fnplane_contracts.workloads import chart_secrets_path
from tests.support.commands import Up
from tests.support.fake_agent import FakeCluster
from tests.support.plane import bearer, ok, refused
from tests.support.registries import add_credential, encode_credentials
from tests.support.reval.charts import chart_of, package_chart, push_chart
from tests.support.reval.objects import deployment, service
from tests.support.tasks import ON_CPU, TASKS, Task
from tests.support.waiting import until

pytestmark = pytest.mark.real

VALUES = {"big": 1000000, "float": "1e5", "octal": "012", "word": "on", "gone": None, "deep": {"gone": None}}
VALUES_TEMPLATE = (
    "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: values}\ndata: {values: {{ toJson .Values | quote }} }\n"
)


@pytest.fixture
def cluster(reval):
    cluster = FakeCluster(reval.plane)
    cluster.offer(runtimes=["kubernetes"])
    yield cluster
    reval.plane.clear()


def chart_fields(url, **fields):
    return {"containerImage": None, "helmChart": url, "helmChartServiceName": "entry"} | fields


def test_private_chart_is_deployed_and_its_agent_may_render_only_that_chart(reval, registry, cluster):
    plane, objects = reval.plane, yaml.safe_dump_all([deployment("images.example/model:1"), service()])
    defaults = "gone: here\ndeep: {gone: here, kept: 1}"
    url = push_chart(
        registry,
        package_chart({"templates/a.yaml": objects, "templates/b.yaml": VALUES_TEMPLATE, "values.yaml": defaults}),
    )
    refused(plane.register({"name": "a", "inferenceUrl": "/"} | chart_fields(url)).try_deploy(), 400, "HELM registry")
    add_credential(plane, registry.host, "stale", "dev:wrong", "HELM")
    add_credential(plane, registry.host, "right", "dev:open sesame", "HELM")
    function, assignment = cluster.run(chart_fields(url), configuration=VALUES)
    assert function.deployment()["deploymentSpecifications"][0]["configuration"] == VALUES
    chart = assignment["launch"]["chart"]
    assert (chart["url"], chart["configuration"], chart["registries"]) == (url, VALUES, ["images.example"])

    credentials = ok(cluster.read(assignment, "pull", chart_secrets_path("nvcf-default", registry.host)))["data"][
        "data"
    ]
    assert sorted(credentials.values()) == sorted(
        [encode_credentials("dev:wrong"), encode_credentials("dev:open sesame")]
    )
    grant = ok(cluster.ask("POST", f"/instances/{assignment['instanceId']}/assertions/render"))
    auths = {"k8sSecrets": [{"auths": {registry.host: {"auth": it}}} for it in credentials.values()]}

    def post_as_agent(route, url, **values):
        body = {"helmChart": url, "configuration": chart["configuration"] | values, "helmRegistryAuthConfig": auths}
        return plane.anonymous.post(f"/v1/{route}", json=body, headers=bearer(grant["token"]))

    (values_map,) = (it for it in ok(post_as_agent("render", url))["output"] if it["kind"] == "ConfigMap")
    expected = {"big": 1000000, "float": "1e5", "octal": "012", "word": "on", "deep": {"kept": 1}}
    assert json.loads(values_map["data"]["values"]) == expected
    assert ok(post_as_agent("render", url, ids=[0] * 21_000))["valid"]  # Release 0.1.0 stored values this long.
    refused(post_as_agent("render", f"{url}-other"), 403, "another chart")
    refused(post_as_agent("validate", url), 401, "issuer is not trusted")
    assert "sesame" not in reval.up.output


def test_a_deployment_is_held_to_its_policy(reval, site, cluster):
    url = site.serve(chart_of(deployment("a", hostPID=True), service()))
    function = reval.plane.register({"name": "a", "inferenceUrl": "/"} | chart_fields(url))
    refused(function.try_deploy(), 400, "Deployment model: spec.template.spec.hostPID is true")
    refused(function.try_deploy(helmValidationPolicy={"name": "Lax"}), 400, "helmValidationPolicy.name")
    refused(function.try_deploy(volumes=[{"name": "a", "mountPath": "/a"}]), 400, "volumes")
    ok(function.try_deploy(helmValidationPolicy={"name": "Unrestricted"}))
    until(lambda: "charts" in function.health_error())


def test_a_task_is_validated_with_the_values_that_it_will_get(reval, site, cluster):
    job = 'apiVersion: v1\nkind: ConfigMap\nmetadata: {name: {{ required "no name" .Values.nvctTaskName }} }\n'
    url = site.serve(package_chart({"templates/a.yaml": job + "{{ if .Values.bad }}{{ fail .Values.bad }}{{ end }}"}))
    gpu_specification = {"gpu": cluster.gpu, "instanceType": f"T.{cluster.gpu}_1x", "configuration": VALUES}
    task = Task(
        reval.plane, {"helmChart": url, "gpuSpecification": gpu_specification, "imageRegistries": ["any.example"]}
    )
    assert task.get()["gpuSpecification"]["configuration"] == VALUES
    (assignment,) = until(lambda: cluster.assignments("PENDING"))
    chart = assignment["launch"]["chart"]
    assert (chart["url"], chart["configuration"], chart["registries"]) == (url, VALUES, [])
    bad = {"name": "job", "helmChart": url, "gpuSpecification": ON_CPU | {"configuration": {"bad": "too few GPUs"}}}
    refused(reval.plane.http.post(TASKS, json=bad), 400, "too few GPUs")


def test_chart_requests_get_503_without_helm(tmp_path):
    with Up(tmp_path, PATH=tmp_path) as up:
        plane, url = up.plane, "oci://127.0.0.1:1/a:1"
        ok(plane.http.get("/health"))
        refused(plane.http.post("/v1/render", json={"helmChart": url}), 503, "helm")
        refused(plane.register({"name": "a", "inferenceUrl": "/"} | chart_fields(url)).try_deploy(), 503, "helm")
        task = {"name": "job", "helmChart": url, "gpuSpecification": ON_CPU}
        refused(plane.http.post(TASKS, json=task), 503, "helm")
