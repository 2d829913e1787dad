"""Tests of the validation rules for a chart's objects, each with a chart that breaks only that rule.

docs/reference/chart-validation.md numbers the rules. The rules on fetching and rendering a chart are tested in
test_sources.py and test_rendering.py.
"""

import pytest

from tests.support.plane import ok, refused
from tests.support.registries import add_credential, encode_credentials
from tests.support.reval.charts import chart_of, push_chart
from tests.support.reval.objects import config_map, deployment, pod_spec, service
from tests.support.tasks import ON_CPU, TASKS

pytestmark = pytest.mark.real

ENTRY = {"helmChartServiceName": "entry", "helmChartServicePort": 8000}
GANG = {"apiVersion": "grove.io/v1alpha1", "kind": "PodCliqueSet", "metadata": {"name": "gang"}}
GANGS = {"allowedExtraKubernetesTypes": [{"group": "grove.io", "version": "v1alpha1", "kind": "PodCliqueSet"}]}
POD = "Deployment model: spec.template.spec."
MAIN = f"{POD}containers[main]."
SECURITY = f"{MAIN}securityContext."
TOKEN = {"name": "v", "projected": {"sources": [{"secret": {"name": "a"}}, {"serviceAccountToken": {"path": "t"}}]}}
MANDATORY = [
    (9, {"hostIPC": True}, f"{POD}hostIPC"),
    (9, {"hostNetwork": True}, f"{POD}hostNetwork"),
    (9, {"hostPID": True}, f"{POD}hostPID"),
    (9, {"automountServiceAccountToken": True}, f"{POD}automountServiceAccountToken"),
    (9, {"container": {"ports": [{"name": "http", "containerPort": 1, "hostPort": 1}]}}, f"{MAIN}ports[1].hostPort"),
    (10, {"volumes": [{"name": "v", "emptyDir": {}, "hostPath": {"path": "/"}}]}, f"{POD}volumes[v].hostPath"),
    (10, {"volumes": [TOKEN]}, f"{POD}volumes[v].projected.sources has serviceAccountToken"),
    (12, {"security": {"privileged": True}}, f"{SECURITY}privileged"),
    (6, {"hostPID": "true"}, f"{POD}hostPID is not true or false"),
    (6, {"containers": []}, f"{POD}containers is empty"),
    (6, {"container": {"ports": [{"containerPort": "80"}]}}, f"{POD}containers[0].ports[0].containerPort"),
]
OPTIONAL = [
    (8, {"container": {"image": None}}, f"{MAIN}image"),
    (11, {"security": {"capabilities": {"drop": ["CHOWN"]}}}, f"{SECURITY}capabilities.drop"),
    (11, {"security": {"capabilities": {"drop": ["ALL"], "add": ["IPC_LOCK"]}}}, f"{SECURITY}capabilities.add"),
    (12, {"security": {"allowPrivilegeEscalation": True}}, f"{SECURITY}allowPrivilegeEscalation"),
    (12, {"security": {"procMount": "Unmasked"}}, f"{SECURITY}procMount"),
    (12, {"security": {"readOnlyRootFilesystem": None}}, f"{SECURITY}readOnlyRootFilesystem"),
    (13, {"security": {"runAsNonRoot": False}, "securityContext": {"runAsNonRoot": True}}, f"{SECURITY}runAsNonRoot"),
    (13, {"securityContext": {"runAsUser": 0}}, f"{SECURITY}runAsUser"),
    (14, {"security": {"seccompProfile": {"type": "Unconfined"}}}, f"{SECURITY}seccompProfile"),
    (14, {"securityContext": {"appArmorProfile": {"type": "Unconfined"}}}, f"{SECURITY}appArmorProfile"),
    (15, {"security": {"seLinuxOptions": {"role": "sysadm_r"}}}, f"{SECURITY}seLinuxOptions has"),
    (15, {"securityContext": {"seLinuxOptions": {"type": "spc_t"}}}, f"{SECURITY}seLinuxOptions.type"),
]


@pytest.fixture(scope="module")
def image(site):
    site.page("/v2/model/manifests/1", lambda _: (200, {}, b"{}"))
    return f"{site.host}/model:1"


def test_a_careful_chart_passes_every_rule(strict_reval, image):
    inheriting = {"security": {"runAsNonRoot": None}, "securityContext": {"runAsNonRoot": True}}
    assert len(strict_reval.objects(chart_of(deployment(image, **inheriting), service()), **ENTRY)) == 2


@pytest.mark.parametrize(("rule", "changes", "message"), MANDATORY)
def test_mandatory_pod_rule_is_always_enforced(reval, strict_reval, image, rule, changes, message):
    for each in (reval, strict_reval):
        assert each.only_error(chart_of(deployment(image, **changes), service()), **ENTRY).startswith(message)


@pytest.mark.parametrize(("rule", "changes", "message"), OPTIONAL)
def test_optional_pod_rule_is_enforced_only_when_enabled(reval, strict_reval, image, rule, changes, message):
    chart = chart_of(deployment(image, **changes), service())
    assert strict_reval.only_error(chart, **ENTRY).startswith(message)
    assert len(reval.objects(chart, **ENTRY)) == 2


@pytest.mark.parametrize(
    ("rule", "objects", "message"),
    [
        (7, [service(), GANG], "unsupported types: grove.io/v1alpha1.PodCliqueSet (PodCliqueSet gang)"),
        (7, [service(), config_map("a") | {"kind": "Namespace"}], "unsupported types: core/v1.Namespace"),
        (16, [service(type="NodePort")], "Service entry: spec.type is NodePort"),
        (16, [service(externalIPs=["192.0.2.1"])], "Service entry: spec.externalIPs"),
        (17, [service("other")], "helmChartServiceName: the chart has no Service entry. Add it, or name one"),
        (18, [service(ports=[{"port": 9000}])], "Service entry: spec.ports has no port 8000"),
        (19, [service(ports=[{"port": 8000}])], "Service entry: spec.ports[8000].targetPort is 8000"),
        (19, [service(selector={"app": "other"})], "Service entry: spec.selector matches no pod"),
    ],
)
def test_object_rule_is_enforced(reval, image, rule, objects, message):
    assert reval.only_error(chart_of(deployment(image), *objects), **ENTRY).startswith(message)


def test_an_image_must_exist_and_may_need_a_credential(reval, strict_reval, registry, site):
    assert f"{MAIN}image {site.host}/no:1 cannot be pulled" in strict_reval.only_error(
        chart_of(deployment(f"{site.host}/no:1"))
    )
    assert "not a valid reference" in strict_reval.only_error(chart_of(deployment(f"{site.host}/UPPER")))
    chart = chart_of(deployment(push_chart(registry, b"any", "acme/model:1").removeprefix("oci://")))
    assert "CONTAINER registry credential" in reval.only_error(chart, validateImages=True)
    assert strict_reval.objects(chart, validateImages=False)
    auths = {
        "k8sSecrets": [{"auths": {f"https://{registry.host}/v1/": {"auth": encode_credentials("dev:open sesame")}}}]
    }
    assert strict_reval.objects(chart, imageRegistryAuthConfig=auths)


def test_a_task_whose_images_are_checked_gets_its_accounts_credentials(strict_reval, registry, site):
    image = push_chart(registry, b"any", "acme/job:1").removeprefix("oci://")
    task = {"name": "job", "gpuSpecification": ON_CPU, "helmChart": site.serve(chart_of(deployment(image)))}
    refused(strict_reval.plane.http.post(TASKS, json=task), 400, "cannot be pulled")
    add_credential(strict_reval.plane, registry.host, value="dev:open sesame")
    assert ok(strict_reval.plane.http.post(TASKS, json=task))["task"]["imageRegistries"] == [registry.host]


def test_pods_are_found_in_every_kind_and_init_containers_too(reval):
    template = {"spec": pod_spec("a", initContainers=[{"name": "first", "securityContext": {"privileged": True}}])}
    specs = {
        ("v1", "Pod"): template["spec"],
        **{("apps/v1", kind): {"template": template} for kind in ("Deployment", "ReplicaSet", "StatefulSet")},
        ("batch/v1", "Job"): {"template": template},
        ("batch/v1", "CronJob"): {"jobTemplate": {"spec": {"template": template}}},
    }
    objects = [{"apiVersion": a, "kind": k, "metadata": {"name": "x"}, "spec": spec} for (a, k), spec in specs.items()]
    errors = ok(reval.submit(chart_of(*objects)))["validationErrors"]
    assert [it.split()[0] for it in errors] == sorted(kind for _, kind in specs)
    assert all("initContainers[first].securityContext.privileged" in it for it in errors)


def test_a_chart_is_valid_if_any_policy_passes_it(reval):
    policies = [
        {"id": "plain", "name": "Default"},
        {"id": "free", "name": "Unrestricted"},
        {"id": "gangs", "name": "Default"} | GANGS,
        {"id": "both", "name": "Unrestricted"} | GANGS,
    ]

    def passing_policies(*objects):
        result = ok(reval.submit(chart_of(*objects), "validate", validationPolicies=policies, **ENTRY))
        ids = [it["id"] for it in result["validationPolicies"] if it["valid"]]
        assert (result["valid"], "output" in result) == (bool(ids), False)
        return ids

    assert passing_policies(GANG) == ["gangs", "both"]
    assert passing_policies(GANG, service(ports=[])) == ["both"]
    assert passing_policies(deployment("a", hostPID=True), service()) == ["free", "both"]
    assert passing_policies(GANG | {"kind": "Other"}) == []
    core = {"id": "a", "name": "Default", "allowedExtraKubernetesTypes": [{"version": "v1", "kind": "Node"}]}
    for bad, message in [({"name": "Default"}, "id"), ({"id": "a", "name": "Lax"}, "name"), (core, "group")]:
        refused(reval.submit(chart_of(GANG), "validate", validationPolicies=[bad]), 400, message)


def test_default_policy_removes_placement_and_identity_from_a_pod(reval):
    removed_fields = {"nodeSelector": {"a": "b"}, "nodeName": "a", "serviceAccountName": "s", "priorityClassName": "p"}
    written = deployment("a", affinity={"nodeAffinity": {}, "podAffinity": {}}, **removed_fields)
    rewritten = deployment(
        "a",
        affinity={"podAffinity": {}},
        automountServiceAccountToken=False,
        security={"allowPrivilegeEscalation": False},
    )
    assert reval.objects(chart_of(written)) == [rewritten]
    assert reval.objects(chart_of(written), validationPolicy={"name": "Unrestricted"}) == [written]


def test_sanitized_objects_still_find_their_pods(strict_reval, image):
    written = deployment(image)
    written["metadata"] |= {"labels": {"team": "a", "other": "b"}, "ownerReferences": [{}], "annotations": {"a": "b"}}
    entry, model = strict_reval.objects(chart_of(written, service()), **ENTRY)
    assert model["metadata"] == {"name": "model", "labels": {"team": "a"}, "annotations": {}}
    labels = model["spec"]["template"]["metadata"]["labels"]
    assert labels == model["spec"]["selector"]["matchLabels"] | entry["spec"]["selector"]
    assert [key[:21] for key in labels] == ["autogen-label-control", "autogen-label-service"]
